"""Whether `optimize` keeps its promise without labels, for detectors, a segmenter and a denoiser.

    python -m benchmarks.task_promises yolo11n.onnx --pictures unlabelled --labelled coco/data.yaml
    python -m benchmarks.task_promises yolox_nano.onnx --yolox --pictures unlabelled --labelled coco/data.yaml
    python -m benchmarks.task_promises segmenter
    python -m benchmarks.task_promises denoiser

Every point of the frontier is built for this machine, and scored on labelled examples that the search never
saw. The segmenter and the denoiser are trained here, on scikit-image's photographs.
"""

import argparse
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import edgepack
from benchmarks.tables import markdown
from edgepack.boards.select import find_target
from edgepack.formats.accuracy import Drop
from edgepack.formats.frontier import Frontier
from edgepack.methods.core.context import Context
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.optimizing import optimize_with_frontier
from edgepack.optimizing.judge import Judge
from edgepack.optimizing.points import compare_program
from edgepack.optimizing.sizes import Sizes, parse_frames
from edgepack.training.api import private_copy
from edgepack.training.data import Data, read_data
from edgepack.training.recipe import Recipe
from edgepack.util.formatting import number

YOLOX = {"task": "yolox", "bgr": True, "mean": 0, "std": 1 / 255}


def _patches(pictures: list[np.ndarray], count: int, side: int) -> Tensor:
    """`[count, pictures, channels, side, side]`, from 0 to 1."""
    found = []
    for picture in pictures:
        windows = torch.tensor(np.atleast_3d(picture)).unfold(0, side, 1).unfold(1, side, 1)
        found.append(windows[tuple(torch.randint(size, (count,)) for size in windows.shape[:2])])
    return torch.stack(found, 1) / 255


def textures(count: int, side: int) -> tuple[Tensor, Tensor]:
    """Patchworks of brick, grass and gravel, and which of those each pixel shows."""
    patches = _patches([skimage.data.brick(), skimage.data.grass(), skimage.data.gravel()], count, side)
    masks = F.interpolate(torch.rand(count, 3, 3, 3), side, mode="bicubic").argmax(1)
    return patches[:, :, 0].gather(1, masks[:, None]), masks


def noisy_photographs(count: int, side: int) -> tuple[Tensor, Tensor]:
    """Patches with noise of 25 levels, and without."""
    clean = _patches([skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()], count, side)
    clean = clean[torch.arange(count), torch.arange(count) % 3]
    return clean + 25 / 255 * torch.randn_like(clean), clean


def _layers(*widths: int) -> list[nn.Module]:
    pairs = pairwise(widths)
    return [part for a, b in pairs for part in (nn.Conv2d(a, b, 3, 1, 1), nn.BatchNorm2d(b), nn.ReLU())]


class Denoiser(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.noise = nn.Sequential(*_layers(3, *[width] * 4), nn.Conv2d(width, 3, 3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x - 0.1 * self.noise(x)


def segmenter(width: int) -> nn.Module:
    halved = [*_layers(1, width), nn.MaxPool2d(2), *_layers(*[width] * 5)]
    return nn.Sequential(*halved, nn.Conv2d(width, 3, 1), nn.Upsample(scale_factor=2, mode="bilinear"))


TRAINED: dict[str, tuple[str, Callable[[int], nn.Module], Callable[[int, int], tuple[Tensor, Tensor]]]] = {
    "segmenter": ("segment", segmenter, textures),
    "denoiser": ("image", Denoiser, noisy_photographs),
}


def trained(name: str, width: int, side: int, count: int, epochs: int) -> tuple[Model, Any, Any]:
    """The model, with inputs alone to optimize on, and others with their targets."""
    task, network, examples = TRAINED[name]
    torch.manual_seed(0)
    data, stated = TensorDataset(*examples(count, side)), {"task": task}
    settings = {
        "example_input": data.tensors[0][:1],
        "epochs": epochs,
        "batch_size": 16,
        "from_scratch": True,
    }
    module = edgepack.train(network(width), data, preprocessing=stated, precision="float32", **settings)
    return open_model(module), TensorDataset(examples(400, side)[0]), TensorDataset(*examples(1000, side))


def true_drops(original: Model, labelled: Any, frontier: Frontier, folder: Path) -> list[Drop]:
    """What each point's program loses on the labels."""
    if camera := parse_frames(frontier.frames):
        original.preprocessing = original.preprocessing.model_copy(update={"cut_to": camera})
    data = read_data(labelled, original)
    samples, host = data.whole or data.test, find_target("host")
    assert samples
    context = Context(original, [], [], None, Data(samples, None, data.preprocessing), Recipe(epochs=0))
    judge = Judge(Sizes(context, camera, keeps_size=False), samples)
    print(
        f"The original scores {judge.evaluator.baseline.score.as_scores()} on {len(judge.samples)} examples."
    )
    return [
        compare_program(open_model(folder / point.file), point.view, host, judge)[0].drop()
        for point in frontier.points
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--yolox", action="store_true")
    parser.add_argument("--pictures")
    parser.add_argument("--labelled")
    parser.add_argument("--frames")
    parser.add_argument("--latency")
    parser.add_argument("--minutes", type=float, default=0)
    parser.add_argument("--board", default="pi4")
    parser.add_argument("--points", type=int, default=4)
    parser.add_argument("--out", type=Path, default=Path("build/promises"))
    args = parser.parse_args()
    if args.model in TRAINED:
        original, pictures, labelled = trained(args.model, width=32, side=32, count=3200, epochs=3)
    else:
        original = private_copy(open_model(args.model), YOLOX if args.yolox else None)
        pictures, labelled = args.pictures, args.labelled
    folder = args.out / Path(args.model).stem
    settings = {name: getattr(args, name) for name in ("points", "frames", "latency", "minutes")}
    settings |= {"data": pictures, "folder": folder, "emulate": True}
    frontier = optimize_with_frontier(original, args.board, **settings).frontier
    rows = []
    for point, true in zip(frontier.points, true_drops(original, labelled, frontier, folder), strict=True):
        name = ", ".join(point.stages) + " (chosen)" * (point.number == frontier.chosen)
        truth = f"{true.value:.2f} ± {true.high - true.value:.2f}"
        rows.append([name, number(point.ms), f"{point.drop.value:.2f}", f"{point.drop.high:.2f}", truth])
    title = f"{original.name}, {number(frontier.original.ms)} ms in float32 ({frontier.timing})"
    print(markdown(title, ["Point", "ms", "Estimated loss", "At most", "True loss"], rows))


if __name__ == "__main__":
    main()
