"""Cross-layer equalisation finds gains that bring each value's channels to one range, and cancel out.

A channel that is multiplied by a gain where it is made, and divided by it where it is read, leaves the
function as it was if all between is homogeneous (Nagel et al., 2019). Weights have a scale for each filter,
so the gains go by the ranges of the activations, which have one scale for all channels.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import log

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR, channel_axis
from edgepack.graph.vocabulary import Trait, having
from edgepack.methods.int8.ranges import bounds_of
from edgepack.methods.int8.rows import MAKES, READS, RowTracer
from edgepack.methods.int8.statistics import ChannelRanges, Statistics
from edgepack.methods.search.channels import FIXED, Tracer

_SLACK = 0.1
"""A value may have this share more rounding error than the least possible, for the sake of smaller gains."""
_MAX_GAIN = 1024.0
_STEPS = 60
GAINS = "\0gains"
"""This ends the name of a constant of ones, one for each channel, that is there to take gains."""
_HOMOGENEOUS = ("leaky_relu", "prelu", "abs", "dropout")


class _Scalable(Tracer):
    """This labels the channels that must share a gain. The fixed ones must have none."""

    def __init__(self, graph: Graph) -> None:
        self.uses = Counter(key for node in graph.nodes for key in node.tensors.values())
        super().__init__(graph, ())

    def _follow(self, node: Node) -> np.ndarray | None:
        shapes, attrs = self.graph.shapes, node.attrs
        labels = self.values.get(node.inputs[0])
        if node.op in ("mul", "div"):
            return self._gated(node)
        if labels is None or any(name not in self.values for name in node.inputs):
            return None
        if node.op == FACTOR:
            return self._through_factor(node, labels) if channel_axis(self.graph, node) == 1 else None
        if node.op == "batch_norm":
            if len(node.tensors) < 4:
                return None
            made = self._fresh(len(labels))
            self._attach(node.tensors["running_mean"], MAKES, labels)
            self._attach(node.tensors["weight"], READS, labels)
            self._attach(node.tensors["weight"], MAKES, made)
            self._attach(node.tensors["bias"], MAKES, made)
            return made
        if node.op == "clamp":
            return labels if (attrs["min"] or 0) <= 0 <= (attrs["max"] or 0) else None
        if node.op == "slice" and attrs["axis"] == 1:
            return labels[attrs["start"] :: attrs["step"]][: shapes[node.output][1]]
        if node.op in _HOMOGENEOUS:
            return labels
        if node.op in having(Trait.BROADCASTS):
            alike = all(shapes[name][1] == shapes[node.output][1] for name in node.inputs)
            ranks = {len(shapes[name]) for name in node.inputs}
            return self._tie(labels, self.values[node.inputs[1]]) if alike and len(ranks) == 1 else None
        bends = node.op in (*having(Trait.POINTWISE), *having(Trait.MODULE), "softmax", "log_softmax")
        return None if bends or attrs.get("value") else super()._follow(node)

    def _through_factor(self, node: Node, read: np.ndarray) -> np.ndarray:
        factor, weight = node.attrs["factor"], node.tensors["weight"]
        made = self._fresh(factor.shape[0])
        for key in node.tensors.values():
            self._attach(key, MAKES, made)
        if factor.shared or self.uses[weight] > 1:
            self._fix(*node.inputs)
        else:
            self._attach(weight, READS, read)
        return np.tile(made, factor.out_channels // len(made))

    def _gated(self, node: Node) -> np.ndarray | None:
        """A product is linear in one operand while the other, such as an excitation, stays as it is."""
        graph, key = self.graph, self.constants.get(node.inputs[1])
        is_planar = len(graph.shapes[node.inputs[1]]) == len(graph.shapes[node.output]) - 1
        if key and node.inputs[1].endswith(GAINS) and is_planar:
            self._attach(key, MAKES, made := self._fresh(graph.shapes[node.output][1]))
            self._fix(node.inputs[0])
            return made
        for data, gate in (node.inputs, node.inputs[::-1]) if node.op == "mul" else (node.inputs,):
            whole = data in self.values and graph.shapes[data] == graph.shapes[node.output]
            if whole and not graph.made_by(data, "sigmoid", "hardsigmoid"):
                self._fix(gate)
                return self.values[data]
        return None


@torch.enable_grad()
def _largest_gains(
    graph: Graph,
    spreads: Mapping[str, ChannelRanges],
    ranges: Sequence[int],
    labels: Mapping[str, Tensor],
    count: int,
) -> Tensor:
    """Return the gains that fill the values' ranges. Values with one number in `ranges` share theirs.

    An end of a range moves out where that lowers the rounding error, as when one value's small channels are
    another's large ones.
    """
    sizes = torch.tensor([len(spread.exposure) for spread in spreads.values()])
    owners = torch.tensor(ranges).unique(return_inverse=True)[1].repeat_interleave(sizes)
    channels = torch.cat([labels[name] for name in spreads])
    limits = (
        torch.tensor([bounds_of(graph, name) for name in spreads])
        .abs()
        .double()
        .T.repeat_interleave(sizes, 1)
    )
    reaches = torch.cat([torch.stack([s.reach(s.lows), s.reach(s.highs)]) for s in spreads.values()], 1)
    reaches = reaches.double().minimum(limits)
    exposures = torch.cat([spread.exposure for spread in spreads.values()]).double()
    least, widest = (
        x.new_zeros(2, int(owners.max()) + 1)
        .scatter_reduce(1, owners.expand(2, -1), x, "amax")
        .clamp(min=1e-30)
        for x in (reaches, limits)
    )
    most = torch.full((count,), _MAX_GAIN, dtype=torch.float64).index_fill(0, torch.tensor(FIXED), 1)

    def gains(ends: Tensor) -> Tensor:
        return most.scatter_reduce(
            0,
            channels,
            (ends[:, owners].minimum(limits.clamp(min=1e-30)) / reaches.clamp(min=1e-40)).amin(0),
            "amin",
        )

    growth = torch.zeros_like(least, requires_grad=True)
    room = (widest / least).log().clamp(0, log(_MAX_GAIN))
    average, square = torch.zeros(2, *growth.shape, dtype=torch.float64)
    for step in range(_STEPS):  # Adam, whose steps do not depend on how much a value matters.
        ends = least * growth.exp()
        (slope,) = torch.autograd.grad(
            (exposures * (ends.sum(0)[owners] / gains(ends)[channels]) ** 2).sum(), growth
        )
        average, square = average.lerp(slope, 0.5), square.lerp(slope**2, 0.3)
        change = 0.3 * (1 - step / _STEPS) * average / (square.sqrt() + 1e-30)
        growth.data = (growth.data - change).clamp(min=0).minimum(room)
    return gains(least * growth.detach().exp()).float()


def equalised(
    graph: Graph, statistics: Statistics, groups: Sequence[Sequence[str]], narrowest: Mapping[str, float]
) -> tuple[Graph, Statistics]:
    """Return the graph and its statistics with gains that are at least 1, and take no value past its clamp.

    Each of the `groups` lists values that are rounded to one range. A value in `narrowest` is so coarse that
    its channels count as reaching at least that high.

    A channel grows only while its rounding matters, since its readers' weights shrink and it loses headroom.
    One behind a ReLU6 only grows while it stayed below 6 in calibration, and is then clamped no
    lower than where its integers would end anyway.
    """
    rounded = {name: number for number, group in enumerate(groups) for name in group}
    planar = {name for name, spread in statistics.spreads.items() if not spread.by_rows}
    graph, statistics = _with_gains(_Scalable(graph), planar, statistics, rounded, narrowest)
    if len(planar) == len(statistics.spreads):
        return graph, statistics
    rows = {name for name in statistics.spreads if name not in planar or len(graph.shapes.get(name, ())) == 2}
    return _with_gains(RowTracer(graph, rounded.keys() - rows), rows, statistics, rounded, narrowest)


def _with_gains(
    tracer: _Scalable | RowTracer,
    measured: Collection[str],
    statistics: Statistics,
    rounded: Mapping[str, int],
    narrowest: Mapping[str, float],
) -> tuple[Graph, Statistics]:
    """Equalise a tracer's channels. The `measured` values have their statistics along its axis."""
    graph, numbers = tracer.graph, tracer.numbers()
    labels = {name: torch.from_numpy(numbers[x]) for name, x in tracer.values.items() if name in measured}
    clamped = {n.output for n in graph.nodes if n.op == "clamp" and (n.attrs["min"] or n.attrs["max"])}
    ranged = {name: statistics.spreads[name] for name in labels if name in rounded or name in clamped}
    ranged = {n: s if n in rounded else replace(s, exposure=0 * s.exposure) for n, s in ranged.items()}
    if not ranged:
        return graph, statistics
    ranged |= {
        n: replace(s, highs=s.highs.clamp(min=narrowest[n])) for n, s in ranged.items() if n in narrowest
    }
    ranges = [rounded.get(name, -1 - index) for index, name in enumerate(ranged)]
    allowed = _largest_gains(graph, ranged, ranges, labels, int(numbers.max()) + 1)
    wanted = torch.ones_like(allowed)
    for name, spread in ranged.items():
        tolerated = _SLACK * (spread.exposure / allowed[labels[name]] ** 2).mean()
        wanted.scatter_reduce_(0, labels[name], (spread.exposure / tolerated).sqrt().nan_to_num(1), "amax")
    gains = allowed.minimum(wanted)

    tensors, covariances = dict(graph.tensors), dict(statistics.covariances)
    counts = {
        node.tensors["weight"]: node.attrs["factor"].groups for node in graph.nodes if node.op == FACTOR
    }
    for (key, side), found in tracer.axes.items():
        own = gains[numbers[found]]
        if side == MAKES:
            tensors[key] = _times(tensors[key], own[:, None, None, None])
        elif key in counts:
            tensors[key] = _times(tensors[key], 1 / own.view(counts[key], 1, -1, 1), len(tensors[key]))
            covariances[key] = covariances[key].scaled(own)
        else:
            tensors[key] = tensors[key] / own
    spreads = {
        name: spread.scaled(gains[labels[name]]) if name in labels else spread
        for name, spread in statistics.spreads.items()
    }
    return replace(graph, tensors=tensors), Statistics(spreads, covariances)


def _times(tensor: Tensor, gains: Tensor, filters: int = 0) -> Tensor:
    """Multiply a tensor by gains of the shape `[groups, 1, channels a group, 1]`."""
    groups, _, depth, _ = gains.shape
    return (tensor.reshape(groups, max(filters // groups, 1), depth, -1) * gains).reshape(tensor.shape)
