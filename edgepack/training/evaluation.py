"""Scoring a model on examples."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.training import devices
from edgepack.training.balance import is_class_scores
from edgepack.training.joined import inputs_of
from edgepack.training.losses import IGNORED, task_loss, tensors_of
from edgepack.training.quantised import is_quantised_module
from edgepack.training.samples import Samples, batch_size_for, is_class_index
from edgepack.training.upscaling import TileReader
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

Metric = Callable[[Any, Tensor], Tensor | float]
"""From a batch's outputs and targets to their mean score. Higher is better."""


@dataclass(frozen=True)
class Scores:
    """Those that do not apply are None. Accuracies run from 0 to 1."""

    examples: int
    top1: float | None = None
    top5: float | None = None
    loss: float | None = None
    """Cross-entropy, or for real targets the mean squared error."""
    psnr: float | None = None
    """For real targets, in dB against a peak of 1."""
    metric: float | None = None
    """The caller's own."""
    bicubic_psnr: float | None = None
    """For super-resolution: what bicubic enlargement scores on the same tiles."""

    @property
    def name(self) -> str:
        """Of the figure that searches and summaries go by."""
        return next(name for name in ("metric", "top1", "psnr") if getattr(self, name) is not None)

    @property
    def value(self) -> float:
        return getattr(self, self.name)

    def as_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __str__(self) -> str:
        forms = {
            "top1": "top-1 {:.2%}",
            "top5": "top-5 {:.2%}",
            "psnr": "PSNR {:.2f} dB",
            "bicubic_psnr": "bicubic {:.2f} dB",
            "metric": "metric {:.4g}",
        }
        return ", ".join(forms[name].format(value) for name, value in self.as_dict().items() if name in forms)


def tally(batches: Iterable[tuple[Any, Tensor | None]], metric: Metric | None = None) -> Scores:
    """From batches of outputs and targets, whatever computed the outputs."""
    sums: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    examples, real = 0, False
    for outputs, targets in batches:
        if targets is None:
            raise EdgepackError(
                "the data has no labels to score against; give a folder for each class, or an .npz with y"
            )
        examples, real = examples + len(targets), not metric and targets.is_floating_point()
        if not all(output.isfinite().all() for output in tensors_of(outputs)):
            raise EdgepackError("the model's output holds NaN or infinity; check its weights and the data")
        weight = len(targets) if metric or real else int((targets != IGNORED).sum())
        if weight:
            figures = {"metric": metric(outputs, targets)} if metric else _standard(outputs, targets)
            for name, value in figures.items():
                sums[name] += float(value) * weight  # type: ignore[assignment]
                counts[name] += weight
    if not sums:
        raise EdgepackError("the data has no labelled example to score; check its targets")
    means = {name: sums[name] / counts[name] for name in sums}
    if real and not metric:
        means["psnr"] = -10 * math.log10(max(means["loss"], 1e-20))
    return Scores(examples, **means)


def scores_on(
    samples: Samples, batches: Iterable[tuple[Any, Tensor | None]], metric: Metric | None
) -> Scores:
    """`tally` for these samples. Enlarged pictures are compared as pixels, and with bicubic."""
    reader = samples.reader
    if metric or not isinstance(reader, TileReader):
        return tally(batches, metric)

    def of_pictures(pairs: Iterable[tuple[Any, Any]]) -> Scores:
        return tally((reader.as_pixels(tensors_of(ours)[0]), reader.as_pixels(true)) for ours, true in pairs)

    return replace(of_pictures(batches), bicubic_psnr=of_pictures(reader.bicubic(samples.indices)).psnr)


def _standard(outputs: Any, targets: Tensor) -> dict[str, Any]:
    figures = {"loss": task_loss(outputs, targets)}
    if not targets.is_floating_point():
        output = tensors_of(outputs)[0]
        output = output.flatten(1) if is_class_index(targets) else output
        hits = output.topk(min(5, output.shape[1]), dim=1).indices == targets.unsqueeze(1)
        counted = (targets != IGNORED).sum().item()
        figures["top1"] = hits[:, 0].sum().item() / counted  # type: ignore[assignment]
        if output.shape[1] > 5:
            figures["top5"] = hits.sum().item() / counted  # type: ignore[assignment]
    return figures


def predictions(
    module: nn.Module, samples: Samples, device: str | torch.device | None = None, title: str | None = None
) -> Iterator[tuple[Any, Tensor | None]]:
    """Batches of float32 outputs and their targets, from a copy of the module in eval mode."""
    where = devices.pick_device(device)
    if is_quantised_module(module):  # Its exact integer arithmetic is defined on the CPU.
        where = torch.device("cpu")
    module = copy.deepcopy(module).to(where).eval()
    devices.prefer_channels_last(module, samples.example()[0].to(where))
    size = batch_size_for(samples) * (1 if where.type == "cpu" else 8)
    batches = samples.batches(size)
    for inputs, targets in track(batches, title, samples.batch_count(size)) if title else batches:
        with torch.no_grad():
            outputs = module(*inputs_of(inputs.to(where)))
        yield outputs, None if targets is None else targets.to(where)


def score(
    module: nn.Module,
    samples: Samples,
    *,
    metric: Metric | None = None,
    device: str | torch.device | None = None,
    title: str | None = None,
) -> Scores:
    return scores_on(samples, predictions(module, samples, device, title), metric)


class Judge:
    """Ranks rivals for a search, with or without labels. Call it for a key: the higher, the better.

    The key is the score, then closeness to the original's outputs, which breaks the many ties. Without
    labels, the original's answers stand in for them.
    """

    def __init__(
        self, original: nn.Module, samples: Samples, metric: Metric | None, device: str | torch.device | None
    ) -> None:
        self.samples, self.metric, self.device = samples, metric, device
        self.reference = [tensors_of(outputs)[0] for outputs, _ in predictions(original, samples, device)]
        self.energy = sum(float(output.square().sum()) for output in self.reference) or 1.0

    def __call__(self, module: nn.Module) -> tuple[float, float]:
        error, scored = 0.0, []
        batches = predictions(module, self.samples, self.device)
        for (outputs, targets), reference in zip(batches, self.reference, strict=True):
            error += float((tensors_of(outputs)[0] - reference).square().sum())
            if targets is not None:
                scored.append(tally([(outputs, targets)], self.metric))
            elif is_class_scores(reference):
                scored.append(tally([(outputs, reference.flatten(1).argmax(1))]))
        closeness = 1 / (1 + error / self.energy)
        if not scored:
            return closeness, closeness
        return round(sum(s.value * s.examples for s in scored) / len(self.samples), 12), closeness
