"""What the Frigate server adds to a detection in 320x320 pixels, measured on this machine.

    python -m benchmarks.frigate [MODEL]

A request's whole round trip, from Frigate's array to its rows, takes turns with the wrapper's own `answer`.
The default model is a single layer that fills all 20 rows, so that its own time adds little noise.
"""

import argparse
import json
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
import zmq
from PIL import Image
from skimage import data
from torch import nn

import edgepack
from edgepack.boards.local import benchmark_lock
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model

SIDE, LIMIT_MS = 320, 1.0
LAYOUTS = {"nhwc": (0, 1, 2, 3), "nchw": (0, 3, 1, 2), "hwnc": (1, 2, 0, 3), "hwcn": (1, 2, 3, 0)}
DTYPES = ("int", "float", "float_denorm")


class Client:
    """This makes requests as Frigate 0.17 does, in `detectors/plugins/zmq_ipc.py`."""

    def __init__(self, socket: zmq.Socket) -> None:
        self.socket = socket

    def ask(self, header: object, *parts: bytes) -> bytes:
        self.socket.send_multipart(
            [header if isinstance(header, bytes) else json.dumps(header).encode(), *parts]
        )
        (reply,) = self.socket.recv_multipart()
        return reply

    def detect(self, tensor: np.ndarray) -> np.ndarray:
        header = {"shape": list(tensor.shape), "dtype": tensor.dtype.name, "model_type": "ssd"}
        return np.frombuffer(self.ask(header, tensor.tobytes(order="C")), np.float32).reshape(20, 6)


def as_configured(pixels: np.ndarray, input_tensor: str = "nhwc", input_dtype: str = "int") -> np.ndarray:
    """Return the array that Frigate sends with these settings."""
    tensor = pixels[None].transpose(LAYOUTS[input_tensor])
    tensor = tensor if input_dtype == "int" else tensor.astype(np.float32)
    return tensor / 255 if input_dtype == "float" else tensor


@contextmanager
def serving(folder: Path, endpoint: str, *options: object) -> Iterator[tuple[Client, subprocess.Popen]]:
    """Run a build's server for the block. The process's `stderr` has what it says once it listens."""
    command = [sys.executable, folder / "edgepack_frigate.py", "--endpoint", endpoint, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            said = []
            while not said or not said[-1].startswith("Listening on"):
                said.append(process.stderr.readline())
                if not said[-1]:
                    raise RuntimeError(f"the server did not start: {''.join(said)}")
            with zmq.Context() as context, context.socket(zmq.REQ) as socket:
                socket.rcvtimeo, socket.linger = 30_000, 0
                socket.connect(said[-1].split(maxsplit=2)[2].strip())
                yield Client(socket), process
        finally:
            process.terminate()


class Cells(nn.Module):
    """Each of 25 cells is a box, with scores of 0.5 or more."""

    def __init__(self) -> None:
        super().__init__()
        self.scores = nn.Conv2d(3, 3, 1, 64)
        y, x = torch.meshgrid(*[torch.arange(32.0, SIDE, 64)] * 2, indexing="ij")
        self.register_buffer("boxes", torch.stack([x, y, 0 * x + 48, 0 * y + 48])[None])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.boxes, self.scores(x).relu().sigmoid()], 1).flatten(2)


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", help="a detector that states its preprocessing")
    parser.add_argument("--rounds", type=int, default=1000)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    steps = Preprocessing(mean=(0,), std=(1,), task="yolov8", classes=("a", "b", "c"))
    model = args.model or Model(Cells().eval(), [(1, 3, SIDE, SIDE)], preprocessing=steps)
    pixels = np.asarray(Image.fromarray(data.astronaut()).resize((SIDE, SIDE)))
    with tempfile.TemporaryDirectory() as scratch:
        folder = edgepack.build(model, "host", Path(scratch, "out")).directory
        with (
            runpy.run_path(str(folder / "edgepack_model.py"))["Model"](args.threads) as wrapped,
            serving(folder, f"ipc://{scratch}/socket", "--threads", args.threads) as (client, _),
            benchmark_lock(),
        ):
            alone = partial(wrapped.answer, pixels, "rgb", top=20, min_score=0.4)
            print("| `input_tensor` | `input_dtype` | Wrapper, ms | Round trip, ms | Added: median, 90th |")
            print("|---|---|---|---|---|")
            for layout, dtype in ((layout, dtype) for dtype in DTYPES[:2] for layout in ("nhwc", "nchw")):
                calls = alone, partial(client.detect, as_configured(pixels, layout, dtype))
                times = np.array([list(map(milliseconds, calls)) for _ in range(args.rounds)])
                (own, whole), (added, high) = np.median(times, 0), np.quantile(np.diff(times), (0.5, 0.9))
                over = f" (over {LIMIT_MS:g} ms)" if added > LIMIT_MS else ""
                print(f"| {layout} | {dtype} | {own:.2f} | {whole:.2f} | {added:.2f}, {high:.2f}{over} |")


if __name__ == "__main__":
    main()
