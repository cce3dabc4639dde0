"""An ONNX file in MNN's format, by the converter and the quantiser in MNN's wheel."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from benchmarks.onnx_forms import has_token_layers
from benchmarks.peers import host_packages
from benchmarks.sysroot import call
from edgepack.util.errors import EdgepackError

_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _tool(command: list[str], out: Path, cwd: Path) -> None:
    """Not through the wheel's commands, which report their use to its makers."""
    code = f"import _tools; _tools.{command[0]}({command!r})"
    printed = call(sys.executable, "-c", code, env=os.environ | {"PYTHONPATH": str(host_packages())}, cwd=cwd)
    if not out.exists():
        raise EdgepackError(f"{command[0]} wrote nothing: {printed[-300:]}")
    # It names each file at random, and the counts are kept by the file's checksum.
    out.write_bytes(_UUID.sub(lambda found: re.sub(rb"\w", b"0", found[0]), out.read_bytes()))


def write_mnn(source: Path, calibration: np.ndarray, folder: Path) -> None:
    model = onnx.load(source)
    forms = {"fp32": []} | ({"dynamic": ["--weightQuantBits", "8"]} if has_token_layers(model) else {})
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for form, options in forms.items():
            out = folder / f"{form}.mnn"
            command = ["mnnconvert", "-f", "ONNX", "--modelFile", str(source), "--MNNModel", str(out)]
            _tool([*command, "--keepInputFormat=1", *options], out, scratch)
        for index, x in enumerate(calibration):
            (sample := scratch / "samples" / f"input_{index}").mkdir(parents=True)
            x.tofile(sample / "in0.txt", "\n", "%.5g")
            ends = {
                "inputs": [{"name": "in0", "shape": x.shape}],
                "outputs": [y.name for y in model.graph.output],
            }
            (sample / "input.json").write_text(json.dumps(ends))
        settings = {
            "input_type": "sequence",
            "path": f"{scratch}/samples/",
            "used_sample_num": len(calibration),
        }
        (scratch / "settings.json").write_text(json.dumps(settings))
        out = folder / "int8.mnn"
        _tool(["mnnquant", str(folder / "fp32.mnn"), str(out), "settings.json"], out, scratch)
