"""All that calibration learns of a float network, in one pass that holds a few inputs at a time."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR, at_places, run_split_node, windows
from edgepack.graph.ops import run_graph
from edgepack.methods.fitting.batches import Calibration
from edgepack.tasks.task import Task
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

_PEAKS = 64
_TAIL = 4
_DIFFERENTIATED = 48
"""Gradients vary far less between inputs than peaks do, so only this many are run backwards."""
_BLOCK = 576
"""A wider layer's inputs are taken as independent blocks, so its covariance takes linear time and memory."""
_VECTORS = 8192


@dataclass(frozen=True)
class ChannelRanges:
    """Of one value, by the channels along its axis 1. Errors are those of `Statistics`."""

    highs: Tensor
    """`[peaks, channels]`, falling and not negative: the maxima in the examples where they are largest."""
    lows: Tensor
    """The same of the negated value."""
    elements: int
    """Of one channel of one example."""
    examples: int
    sensitivity: Tensor
    """The error from independent noise of variance 1 in each element of the channel."""
    exposure: Tensor
    """The same without the elements that are 0, which rounding leaves alone."""

    def reach(self, peaks: Tensor) -> Tensor:
        """How far each channel's `highs` or `lows` may go in use, going by its tail."""
        return 2 * peaks[0] - peaks[:_TAIL].mean(0)

    def scaled(self, gains: Tensor) -> "ChannelRanges":
        return replace(
            self,
            highs=self.highs * gains,
            lows=self.lows * gains,
            sensitivity=self.sensitivity / gains**2,
            exposure=self.exposure / gains**2,
        )


@dataclass(frozen=True)
class Covariance:
    """Of the vectors that a tensor's filters read."""

    matrix: Tensor
    """`[groups * blocks, features / blocks, features / blocks]`."""
    count: int

    def scaled(self, gains: Tensor) -> "Covariance":
        """`gains` has one for each input channel."""
        blocks, size, _ = self.matrix.shape
        gains = gains.repeat_interleave(blocks * size // len(gains)).view(blocks, size)
        return Covariance(self.matrix * gains[:, :, None] * gains[:, None], self.count)


@dataclass(frozen=True)
class Statistics:
    """An error is the square of the relative error that something leaves in the network's outputs, to first
    order and as the task weights them. So errors add up."""

    spreads: dict[str, ChannelRanges]
    """By value."""
    covariances: dict[str, Covariance]
    """By weight tensor."""


def _by_channel(x: Tensor) -> Tensor:
    """`[examples, channels, elements]`."""
    return x.reshape(-1, 1, 1) if x.ndim < 2 else x.flatten(2) if x.ndim > 2 else x[..., None]


class _Peaks:
    def __init__(self) -> None:
        self.found: list[Tensor] = []
        self.examples = 0

    def add(self, x: Tensor) -> None:
        x = _by_channel(x)
        self.found.append(torch.stack([x.amax(2), -x.amin(2)]))
        self.examples += len(x)
        if len(self.found) * len(x) > 3 * _PEAKS:
            self.found = [self.largest()]

    def largest(self) -> Tensor:
        found = torch.cat(self.found, 1)
        return found.topk(min(_PEAKS, found.shape[1]), 1).values.clamp(min=0)


def _block_depth(depth: int, taps: int) -> int:
    """The most input channels that divide the depth and fit a block; whole runs of weights where possible."""
    fitting = [n for n in range(1, min(depth, max(_BLOCK // taps, 1)) + 1) if depth % n == 0]
    return max(fitting, key=lambda n: (n == depth or n % 16 == 0, n))


class _Patches:
    """A running covariance of a random choice of them. The mean is left out, as biases are corrected."""

    def __init__(self, batches: int, generator: torch.Generator) -> None:
        self.batches, self.generator = batches, generator
        self.waiting: list[Tensor] = []
        self.origin = self.sum = self.products = torch.zeros(())
        self.count = 0

    def add(self, node: Node, x: Tensor) -> None:
        factor = node.attrs["factor"]
        _, depth, *kernel = factor.shape
        taps = prod(kernel)
        size = _block_depth(depth, taps) * taps
        wanted = -(-_VECTORS // self.batches)
        view = windows(node, x)
        vectors = at_places(view, torch.randperm(prod(view.shape[:3]), generator=self.generator)[:wanted])
        if factor.shared:
            vectors = F.pad(vectors.reshape(len(vectors) * factor.groups, -1), (0, factor.unread * taps))
        self.waiting.append(vectors.reshape(len(vectors), -1, size))
        if sum(map(len, self.waiting)) >= 256:
            self._take()

    def _take(self) -> None:
        vectors, self.waiting = torch.cat(self.waiting).transpose(0, 1).contiguous(), []
        if not self.count:  # Sums about a point near the mean do not cancel.
            self.origin = vectors.mean(1, keepdim=True)
        vectors = vectors - self.origin
        self.sum, self.products = self.sum + vectors.sum(1), self.products + vectors.mT @ vectors
        self.count += vectors.shape[1]

    def covariance(self) -> Covariance:
        if self.waiting:
            self._take()
        mean = self.sum / self.count
        return Covariance(self.products / self.count - mean[:, :, None] * mean[:, None], self.count)


@torch.inference_mode(False)
def observe(graph: Graph, task: Task, inputs: Calibration, seed: int, margin: float) -> Statistics:
    """`graph` is one that `inputs` prepared."""
    # No grid goes between a layer and its clamp, so there only the sensitivity is needed.
    unseen = {n.output for n in graph.nodes if n.op == FACTOR and graph.sole_consumer(n.output, "clamp")}
    ranged = {*graph.inputs, *graph.producers} - unseen
    generator = torch.Generator().manual_seed(seed)
    peaks = {name: _Peaks() for name in ranged}
    patches: dict[str, _Patches] = defaultdict(lambda: _Patches(len(inputs), generator))
    energies: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, 1))
    backward = min(-(-_DIFFERENTIATED // inputs.size), len(inputs))

    def add_gradient(name: str, x: Tensor, gradient: Tensor) -> None:
        squares = _by_channel(gradient).square()
        whole = squares.sum((0, 2))
        exposed = squares.mul_(_by_channel(x).sign().abs_()).sum((0, 2)) if name in ranged else whole
        energies[name] = energies[name] + torch.stack([whole, exposed]) / backward

    def seen(name: str, x: Tensor) -> Tensor:
        if name in ranged:
            peaks[name].add(x.detach())
        if x.requires_grad:
            x.register_hook(partial(add_gradient, name, x.detach()))
        return x

    def watch(graph: Graph, node: Node, *operands: Tensor) -> Tensor:
        if node.op == FACTOR:
            patches[node.tensors["weight"]].add(node, operands[0].detach())
        y = run_split_node(graph, node, *operands)
        return seen(node.output, y.view_as(y) if any(y is x for x in operands) else y)

    for index, batch in enumerate(track(inputs, "Measuring activations", len(inputs))):
        leaves = [x.clone().requires_grad_(index < backward) for x in batch]
        with torch.enable_grad():
            outputs = run_graph(graph, *map(seen, graph.inputs, leaves), compute=watch)
            if index < backward:
                torch.autograd.grad(task.projection(outputs, generator), leaves, allow_unused=True)
            del outputs  # Its hooks hold every activation.

    # Elsewhere an infinity may be meant, as in a mask.
    finite = {name for node in graph.nodes if node.op == FACTOR for name in (*node.inputs, node.output)}
    spreads = {}
    for name in (*graph.inputs, *graph.producers):
        shape = graph.shapes[name]
        channels = shape[1] if len(shape) > 1 else 1
        highs, lows = margin * peaks[name].largest() if name in ranged else torch.zeros(2, 1, channels)
        if highs.isnan().any() or (name in finite and not (highs + lows).isfinite().all()):
            where = graph.producers[name].layer if name in graph.producers else "the input"
            raise EdgepackError(
                f"{where} gives NaN or infinity in calibration; check the weights and the data"
            )
        examples = peaks[name].examples if name in ranged else 1
        sensitivity, exposure = energies[name].nan_to_num(0, 0, 0).expand(2, channels)
        spreads[name] = ChannelRanges(
            highs.clamp(max=1e30), lows.clamp(max=1e30), prod(shape[2:]), examples, sensitivity, exposure
        )
    return Statistics(spreads, {key: patches.pop(key).covariance() for key in list(patches)})
