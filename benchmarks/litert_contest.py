"""The contest of a network that comes only as a .tflite file, which every engine runs as it is."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from matplotlib.cbook import get_sample_data

from benchmarks import peers
from benchmarks.contest import Choice, Contest
from benchmarks.convert import relative_error
from benchmarks.file_contest import GIVEN
from benchmarks.litert_layers import leading_layers
from benchmarks.sysroot import made_once
from benchmarks.tables import Entrant
from benchmarks.write_xnnpack import xnnpack
from edgepack.hardware.profile import Profile
from edgepack.importers.litert.schema import FileTensor, parse
from edgepack.models.inputs import picture_shape, read_inputs
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.tasks.task import tensors_of
from edgepack.util.digests import array_digest, checksum, digest

LEADING = "all but its last operators"
"""The form of XNNPACK's entrant."""


def _kept(array: np.ndarray) -> str:
    return str(made_once(f"input-{digest(array_digest(array))}", lambda to: array.tofile(to / "x")) / "x")


class LiteRTContest(Contest):
    def __init__(self, path: Path, optimized: Path | None, choice: Choice, folder: Path) -> None:
        super().__init__(path.stem, choice, folder)
        self.path, self.optimized, self.imported = path, optimized, open_model(path)
        is_quantised = any(node.op == "quantise" for node in self.imported.graph.nodes)
        self.precision: peers.Precision = "int8" if is_quantised else "fp32"

    @cached_property
    def inputs(self) -> list[np.ndarray]:
        """A photograph, or noise if the file does not say how it takes one."""
        steps = self.imported.preprocessing
        takes_one = steps and steps.normalises and picture_shape(self.imported)
        return read_inputs(
            self.imported, [get_sample_data("grace_hopper.jpg", asfileobj=False)] * bool(takes_one)
        )

    def make_model(self, precision: str) -> Model:
        return open_model(self.optimized / f"{self.name}.epk") if self.optimized else self.imported

    def own_entrants(self, profile: Profile) -> list[Entrant]:
        return [Entrant("edgepack", self.precision)] * ("edgepack" in self.choice.engines)

    def peer_entrants(self, profile: Profile) -> list[Entrant]:
        stand_in = [Entrant("xnnpack", self.precision, LEADING)] * (profile.isa == "armv7")
        return [Entrant("litert", self.precision, GIVEN), *stand_in]

    def _values(self, tensors: list[FileTensor]) -> list[np.ndarray]:
        """What edgepack computes for these tensors of the file."""
        module = open_model(self.path, outputs=[each.name for each in tensors]).module
        return [each.detach().numpy() for each in tensors_of(module(*map(torch.from_numpy, self.inputs)))]

    def task(self, entrant: Entrant, profile: Profile) -> peers.Task:
        (x,), (given,) = self.inputs, parse(self.path.read_bytes()).inputs
        if entrant.engine == "litert":  # Its driver takes real values.
            real = (x - np.float32(given.zeros[0])) * given.scales[0] if given.is_quantised else x
            return peers.Task("litert", str(self.path), None, _kept(real), x.shape, 1, self.precision)
        network, source, _ = leading_layers(self.path)
        if source.name != given.name:
            x = np.rint(self._values([source])[0] / source.scales[0] + source.zeros[0])
        calls, constants = xnnpack(network)

        def write(folder: Path) -> None:
            (folder / "calls").write_text(calls)
            (folder / "constants").write_bytes(constants)

        folder = made_once(f"xnnpack-{digest(calls, checksum(self.path))}", write)
        files = str(folder / "calls"), str(folder / "constants"), _kept(x.astype(source.dtype))
        return peers.Task("xnnpack", *files, x.shape, 1, self.precision)

    def error(self, task: peers.Task, outputs: np.ndarray) -> float:
        """LiteRT is set against its own run on this machine, and XNNPACK against edgepack."""
        if task.peer == "litert":
            return relative_error(outputs, peers.time_on_host(task, 0, 1).outputs)
        expected = self._values(leading_layers(self.path)[2])
        return relative_error(outputs, np.concatenate([each.ravel() for each in expected]))
