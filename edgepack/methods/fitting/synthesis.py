"""Make calibration inputs from a trained network's batch norms, after ZeroQ (Cai et al., CVPR 2020).

Each batch norm remembers the mean and variance that the training data gave its input. Gradient descent turns
noise into inputs that give the same ones, and so excite every layer much as real data does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import inf, prod, sqrt
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from edgepack.data.samples import Batch, Reader, Samples
from edgepack.graph.counts import weighted_nodes
from edgepack.graph.graph import Graph, Shape
from edgepack.models.model import Model, model_digest
from edgepack.models.rebuild import RebuiltModule
from edgepack.training.data import example_shapes
from edgepack.training.devices import from_first_process, prefer_channels_last
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

_STEPS, _RATE = 32, 0.3
_BATCH_VALUES = 8 * 3 * 224 * 224
_VIEWS = 4
_LAYERS_A_NORM = 4  # With fewer batch norms, most of the network has no say in the inputs.

_last: dict[tuple[str, int], "Synthetic"] = {}
"""The last inputs are kept for a sweep, which compresses one model many times."""


def takes_any_batch(model: Model) -> bool:
    """Tell whether the model gives one output for each example, however many there are."""
    try:
        return bool(example_shapes(model)[0])
    except EdgepackError:
        return False


def obstacle(model: Model) -> str | None:
    """Tell why no inputs can be synthesised for the model, if so."""
    graph = model.graph
    means = [graph.tensors[node.tensors["running_mean"]] for node in graph.nodes if node.op == "batch_norm"]
    norms, layers = sum(bool(mean.any()) for mean in means), len(weighted_nodes(graph))
    if len(model.input_shapes) > 1:
        return f"has {len(model.input_shapes)} inputs"
    if norms * _LAYERS_A_NORM < layers:
        return f"has {'too few' if norms else 'no'} batch norms (an export may have folded them away)"
    return None if takes_any_batch(model) else "runs on one batch size only"


def synthetic(model: Model, seed: int) -> "Synthetic":
    if (key := (model_digest(model), seed)) not in _last:
        _last.clear()
        _last[key] = Synthetic(model.graph, model.input_shapes[0], seed)
    return _last[key]


@dataclass
class Synthetic:
    graph: Graph
    shape: Shape
    seed: int

    @cached_property
    def calibration(self) -> Samples:
        return self._samples(2 if self._batch_size >= 16 else 4, 0, "Synthesising calibration inputs")

    @cached_property
    def unseen(self) -> Samples:
        """These inputs start from other noise than those that calibrate."""
        return self._samples(1, 1, "Synthesising inputs to check on")

    @property
    def _batch_size(self) -> int:
        return int(np.clip(_BATCH_VALUES // prod(self.shape[1:]), 2, 32))

    def _samples(self, batches: int, draw: int, title: str) -> Samples:
        module: nn.Module = RebuiltModule(self.graph).requires_grad_(False)
        size, shape = self._batch_size, self.shape[1:]
        noise = torch.from_numpy(
            np.random.default_rng([self.seed, draw]).normal(size=(batches, size, *shape))
        )
        inputs = torch.cat([_descend(module, batch, title) for batch in noise.float()])
        if not inputs.isfinite().all():
            raise EdgepackError("the model's activations hold NaN or infinity; check the checkpoint")
        reader = _Views(from_first_process(inputs))
        return Samples(reader, np.arange(len(inputs) * (_VIEWS if len(shape) > 1 else 1)))


class _Views(Reader):
    """This reads the inputs, and then shifted and mirrored copies, which cost no descent."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        for indices in batches:
            yield (
                torch.stack([self._view(*divmod(index, len(self.inputs))) for index in indices.tolist()]),
                None,
            )

    def _view(self, view: int, index: int) -> Tensor:
        x = self.inputs[index]
        x = x.flip(-1) if view % 2 and x.ndim == 3 else x
        shifts = [view * (1 + size // 64 * 2) for size in x.shape[1:]]
        return x.roll(shifts, list(range(1, x.ndim))) if view else x


class _Statistics(torch.autograd.Function):
    """This finds each channel's mean and variance by batch norm's kernels, far faster than `var_mean`."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(x, None, None, 0.0)
        context.save_for_backward(x, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        x, mean = context.saved_tensors
        of_mean, of_variance = (gradient * len(mean) / x.numel() for gradient in gradients)
        return F.batch_norm(x, mean, torch.ones_like(mean), 2 * of_variance, of_mean, eps=1e-12)


def _low_pass(shape: Sequence[int], slope: float) -> Callable[[Tensor], Tensor]:
    """Weight each spatial frequency f by `f ** -slope`. Photographs have a slope of a little over 1."""
    sizes, axes = shape[2:], list(range(2, len(shape)))
    if not sizes:
        return lambda x: x
    frequencies = torch.meshgrid(
        *map(torch.fft.fftfreq, sizes[:-1]), torch.fft.rfftfreq(sizes[-1]), indexing="ij"
    )
    weights = torch.stack(frequencies).norm(dim=0).clamp(min=1 / max(sizes)) ** -slope
    weights /= weights.square().mean().sqrt()
    return lambda x: torch.fft.irfftn(torch.fft.rfftn(x, dim=axes) * weights, sizes, axes)


@torch.enable_grad()
def _descend(module: nn.Module, noise: Tensor, title: str) -> Tensor:
    gaps: list[tuple[Tensor, float]] = []

    def compare(norm: Any, args: tuple[Tensor, ...]) -> None:
        if args[0].requires_grad and norm.running_mean.any():
            mean, variance = _Statistics.apply(args[0])
            wanted = norm.running_var + norm.eps
            gap = (mean - norm.running_mean) ** 2 / wanted + (
                ((variance + norm.eps) / wanted).sqrt() - 1
            ) ** 2
            # A large map's statistics vary less between real batches, so they count for more. Otherwise the
            # deep layers are satisfied with fine noise that no real input has.
            gaps.append(((gap.mean() + 1e-12).sqrt(), sqrt(prod(args[0].shape[2:]))))

    prefer_channels_last(module, noise)
    hooks = [p.register_forward_pre_hook(compare) for p in module.modules() if isinstance(p, _BatchNorm)]

    def mismatch(x: Tensor) -> Tensor:
        gaps.clear()
        module(x)
        return torch.stack([gap * weight for gap, weight in gaps]).sum() / sum(weight for _, weight in gaps)

    # It starts with a photograph's spectrum and mostly grey, and moves fastest at low frequencies.
    smooth, shared = _low_pass(noise.shape, 0.5), 0.9 * noise[:, :1].flip(0) if noise.ndim == 4 else noise
    latent = _low_pass(noise.shape, 0.8)(0.35 * noise + shared).requires_grad_()
    # The model may expect normalised values, or pixels from 0 to 1, to 255 or to 65535.
    few = smooth(latent)[: max(len(noise) // 8, 2)].detach().requires_grad_()
    ranges = product((2.0**power for power in range(-6, 15)), (0, 2))
    scale, offset = min(ranges, key=lambda each: mismatch(each[0] * (few + each[1])).nan_to_num(inf).item())
    optimizer = torch.optim.Adam([latent], betas=(0.5, 0.9))
    for step in track(range(_STEPS), title):
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / _STEPS)
        optimizer.zero_grad()
        mismatch(scale * (smooth(latent) + offset)).backward()
        optimizer.step()
    for hook in hooks:
        hook.remove()
    return scale * (smooth(latent).detach() + offset)
