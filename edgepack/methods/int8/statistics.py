"""Measure all that int8 needs of a float network, in one pass that holds a few inputs at a time."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR, at_places, windows
from edgepack.methods.fitting.batches import Calibration, random_places
from edgepack.methods.fitting.moments import Moment, RunningMoment
from edgepack.methods.int8.rows import row_values
from edgepack.tasks.task import Task
from edgepack.util.errors import EdgepackError

_PEAKS = 64
_TAIL = 4
_DIFFERENTIATED = 48
"""Gradients vary far less between inputs than peaks do, so only this many are run backwards."""
_BLOCK = 576
"""A wider layer's inputs are taken as independent blocks, so its covariance takes linear time and memory."""
_VECTORS = 8192


@dataclass(frozen=True)
class ChannelRanges:
    """These describe one value, by its channels. Errors are those of `Statistics`."""

    highs: Tensor
    """These are `[peaks, channels]`, falling and not negative: the largest of the examples' maxima."""
    lows: Tensor
    """These are the `highs` of the negated value."""
    elements: int
    """One channel of one example has this many elements."""
    examples: int
    sensitivity: Tensor
    """Independent noise of variance 1 in each element of a channel causes this error."""
    exposure: Tensor
    """This is the sensitivity without the elements that are 0, which rounding leaves alone."""
    by_rows: bool = False
    """If true, the channels are along the last of over two axes, and otherwise along axis 1."""

    def reach(self, peaks: Tensor) -> Tensor:
        """Estimate how far each channel's `highs` or `lows` may go in use, going by its tail."""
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
class Statistics:
    """An error is the square of the relative error that something leaves in the network's outputs, to first
    order and as the task weights them. So errors add up."""

    spreads: dict[str, ChannelRanges]
    covariances: dict[str, Moment]
    """These are of what each weight tensor reads, block by block. Bias correction sees to the means."""


def _by_channel(x: Tensor) -> Tensor:
    """View a value as `[examples, channels, elements]`."""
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
    """Find the most input channels that divide the depth and fit a block, in whole runs where possible."""
    fitting = [n for n in range(1, min(depth, max(_BLOCK // taps, 1)) + 1) if depth % n == 0]
    return max(fitting, key=lambda n: (n == depth or n % 16 == 0, n))


def _add_patches(
    moment: RunningMoment, node: Node, x: Tensor, count: int, generator: torch.Generator
) -> None:
    factor, view = node.attrs["factor"], windows(node, x)
    depth, taps = factor.shape[1], prod(factor.shape[2:])
    vectors = at_places(view, random_places(view, count, generator))
    if factor.shared:
        vectors = F.pad(vectors.reshape(len(vectors) * factor.groups, -1), (0, factor.unread * taps))
    moment.add(vectors.reshape(len(vectors), -1, _block_depth(depth, taps) * taps))


def collect_statistics(graph: Graph, task: Task, inputs: Calibration, margin: float) -> Statistics:
    """Measure a float graph. Its peaks are multiplied by `margin`."""
    graph, generator = inputs.prepared(graph), torch.Generator().manual_seed(inputs.seed)
    # Nothing is rounded between a layer and its clamp, so there only the sensitivity is needed.
    unseen = {n.output for n in graph.nodes if n.op == FACTOR and graph.sole_consumer(n.output, "clamp")}
    peaks = {name: _Peaks() for name in graph.consumers if name not in unseen}
    patches: dict[str, RunningMoment] = defaultdict(lambda: RunningMoment(centred=True))
    energies: dict[str, Tensor] = defaultdict(lambda: torch.zeros(()))
    backward = min(-(-_DIFFERENTIATED // inputs.size), len(inputs))
    rows = row_values(graph)

    def add_gradient(name: str, x: Tensor, gradient: Tensor) -> None:
        squares = _by_channel(gradient.movedim(-1, 1) if name in rows else gradient).square()
        whole = squares.sum((0, 2))
        exposed = squares.mul_(_by_channel(x).sign().abs_()).sum((0, 2)) if name in peaks else whole
        energies[name] = energies[name] + torch.stack([whole, exposed]) / backward

    def watch(name: str, x: Tensor) -> Callable[[Tensor], None]:
        planar = x.movedim(-1, 1) if name in rows else x
        if name in peaks:
            peaks[name].add(planar)
        for node in (node for node in graph.consumers[name] if node.op == FACTOR):
            _add_patches(patches[node.tensors["weight"]], node, x, -(-_VECTORS // len(inputs)), generator)
        return partial(add_gradient, name, planar)

    inputs.observe(graph, "Measuring activations", watch, task.projection, backward)
    # Elsewhere an infinity may be meant, as in a mask.
    finite = {name for node in graph.nodes if node.op == FACTOR for name in (*node.inputs, node.output)}
    ranges = {}
    for name in graph.consumers:
        shape = graph.shapes[name]
        shape = (shape[0], shape[-1], *shape[1:-1]) if name in rows else shape
        channels = shape[1] if len(shape) > 1 else 1
        highs, lows = margin * peaks[name].largest().cpu() if name in peaks else torch.zeros(2, 1, channels)
        if highs.isnan().any() or (name in finite and not (highs + lows).isfinite().all()):
            where = graph.producers[name].layer if name in graph.producers else "the input"
            raise EdgepackError(
                f"{where} gives NaN or infinity in calibration; check the weights and the data"
            )
        examples = peaks[name].examples if name in peaks else 1
        sensitivity, exposure = energies[name].cpu().nan_to_num(0, 0, 0).expand(2, channels)
        highs, lows = highs.clamp(max=1e30), lows.clamp(max=1e30)
        ranges[name] = ChannelRanges(
            highs, lows, prod(shape[2:]), examples, sensitivity, exposure, name in rows
        )
    return Statistics(ranges, {key: patches.pop(key).result() for key in list(patches)})
