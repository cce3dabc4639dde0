"""This move removes channels from a group, and makes the layers that read them do without.

A layer that loses an input can rebuild much of it from its other inputs, so a channel costs only what they
cannot predict. That is Optimal Brain Surgeon (Hassibi and Stork, 1993) on whole channels, in the norm of
`moments`: with H the inverse of the inputs' moment, and A the weights times the root of the gradients',
dropping the features s costs `tr(A_s H_ss^-1 A_s^T)`. Without examples, a channel costs its share of its
readers' weights.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.forms import PRUNE
from edgepack.graph.graph import Graph
from edgepack.methods.fitting.moments import AllMoments, Moments
from edgepack.methods.fitting.probing import PROBED_SHARE, Probe, part_of
from edgepack.methods.fitting.refitting import Edit, Origin
from edgepack.methods.layers import Layer, Option
from edgepack.methods.search.channels import Channels, Group
from edgepack.methods.search.moves import Curve

_NARROWEST = 1 / 8
_AT_ONCE = 1 / 48
"""This share of a group goes at once. With more, two channels that stand in for each other could both go."""


def sizes(width: int, step: int) -> list[int]:
    """List the widths that a group may keep, falling: whole vectors, in a dozen or two steps."""
    step *= 2 if width >= 8 * step else 1
    while width >= 24 * step:
        step *= 2
    return [size for size in range((width - 1) // step * step, 0, -step) if size >= _NARROWEST * width]


class _Reader:
    """This is what a layer still reads of one group. Without moments, no input stands in for another."""

    def __init__(self, weight: Tensor, moments: Moments | None, read: np.ndarray, group: Group) -> None:
        weight, inverse = weight.flatten(1), None
        if moments:
            weight = moments.gradients.root(torch.float32).times(weight[None])[0]
            if (moment := moments.inputs.shrunk()[0]).ndim == 1:
                weight = weight * moment.sqrt().float()
            else:
                weight, inverse = weight.to(moment), torch.cholesky_inverse(torch.linalg.cholesky(moment))
        else:
            weight = weight / weight.norm().clamp(min=1e-20)
        numbers = read.repeat(weight.shape[1] // len(read))
        features = np.concatenate([np.flatnonzero(numbers == channel) for channel in group.channels])
        self.size, self.weights = len(features) // len(group.channels), weight[:, features]
        self.inverse = None if inverse is None else inverse[features][:, features]

    def costs(self) -> Tensor:
        pieces = self.weights.T.unflatten(0, (-1, self.size))
        if self.inverse is None:
            return pieces.square().sum((1, 2))
        blocks = self.inverse.view(len(pieces), self.size, -1, self.size).diagonal(dim1=0, dim2=2)
        return torch.linalg.solve(blocks.movedim(2, 0), pieces @ pieces.mT).diagonal(dim1=1, dim2=2).sum(1)

    def drop(self, gone: Tensor) -> float:
        """Remove the channels of this mask, and return the error."""
        gone = gone.repeat_interleave(self.size)
        lost, self.weights = self.weights[:, gone], self.weights[:, ~gone]
        if self.inverse is None:
            return float(lost.square().sum())
        rows, rest = self.inverse[gone], (~gone).nonzero()[:, 0]
        solved = torch.linalg.solve(rows[:, gone], torch.cat([rows[:, rest], lost.T], 1))
        self.inverse = self.inverse.index_select(0, rest).index_select(1, rest)
        self.inverse.addmm_(rows[:, rest].T, solved[:, : len(rest)], alpha=-1)
        self.weights.addmm_(lost, solved[:, : len(rest)], alpha=-1)
        return max(float((lost.T * solved[:, len(rest) :]).sum()), 0.0)


class Cut:
    """A setting is how many channels the group loses."""

    def __init__(self, channels: Channels, group: Group, layers: Sequence[Layer], step: int) -> None:
        self.channels, self.group, width = channels, group, len(group.channels)
        self.settings = [width - size for size in sizes(width, step)]
        self._times = {
            layer: [int(np.sum(channels.of_value.get(end) == group.channels[0])) for end in layer.ends]
            for layer in layers
            if layer.forms
        }
        """Each of the group's channels is this often in a layer's input, and in its output."""
        self.layers = [layer for layer, times in self._times.items() if any(times)]
        self._readers = [x for x in self.layers if self._times[x][0] and x.name in channels.readers]
        self.moments = [(layer.weight_key, False) for layer in self._readers]

    def option(self, layer: Layer, before: Option, setting: int) -> Option:
        (inputs, outputs), (read, made) = before.widths or layer.widths, self._times[layer]
        return layer.option(PRUNE, None, widths=(inputs - read * setting, outputs - made * setting))

    def curves(self, moments: AllMoments) -> Iterator[Curve]:
        """Put the channels in the order in which they go, a few at a time."""
        self._moments = {layer: moments.get((layer.weight_key, False)) for layer in self._readers}
        channels, left, width = self.channels, self.group.channels, len(self.group.channels)
        readers = [
            _Reader(channels.graph.tensors[layer.weight_key], own, channels.readers[layer.name], self.group)
            for layer, own in self._moments.items()
        ]
        self._order, errors, error = left.copy(), dict[int, float](), 0.0
        while True:
            costs = sum((reader.costs() for reader in readers), torch.zeros(len(left)))
            done = width - len(left)
            self._order[done:] = left[costs.argsort(stable=True).numpy()]
            if not (later := [count for count in self.settings if count > done]):
                break
            gone = np.isin(left, self._order[: min(later[0], done + max(int(_AT_ONCE * width), 1))])
            error += sum(reader.drop(torch.from_numpy(gone)) for reader in readers)
            if width - len(left := left[~gone]) in later:
                errors[later[0]] = error
        probed = min(errors, key=lambda count: abs(1 - count / width - PROBED_SHARE), default=None)
        yield Curve(errors, probed, self._probe)

    def _gone(self, edit: Edit, value: str, count: int) -> np.ndarray:
        """Mark those of the channels that a value still has which go."""
        return np.isin(self.channels.of_value[value][edit.origin(value).kept], self._order[:count])

    def _rebuilding(self, edit: Edit, count: int) -> Graph:
        """Make each reader do without the channels that go, by rebuilding them from the others."""
        graph = edit.graph.copy()
        for layer, moments in self._moments.items():
            weight, gone = graph.tensors[layer.weight_key], self._gone(edit, layer.ends[0], count)
            stays = torch.from_numpy(~gone).repeat_interleave(weight[0].numel() // len(gone))
            new = weight.flatten(1) * stays
            if moments and moments.inputs.matrix.ndim == 3:
                rows = moments.inputs.keeping(edit.origin(layer.ends[0]).kept, layer.widths[0]).shrunk()[0][
                    stays
                ]
                lost = rows[:, ~stays] @ weight.flatten(1)[:, ~stays].T.to(rows)
                new[:, stays] += torch.cholesky_solve(lost, torch.linalg.cholesky(rows[:, stays])).T.float()
            graph.tensors[layer.weight_key] = new.view(weight.shape)
        return graph

    def _probe(self, count: int) -> Probe:
        graph = self._rebuilding(Edit(self.channels.graph), count)
        return [
            part_of(graph, node.inputs[0], node.output) for layer in self._readers for node in layer.nodes
        ]

    def apply(self, edit: Edit, setting: int) -> Edit:
        channels, origins = Channels(self._rebuilding(edit, setting)), dict(edit.origins)
        made = next(layer.ends[1] for layer in self.layers if layer.name in self.group.layers)
        kept = channels.all_kept()
        kept[channels.of_value[made][self._gone(edit, made, setting)]] = False
        for name, numbers in channels.of_value.items():
            if not kept[numbers].all():
                value, before = edit.origin(name)
                origins[name] = Origin(
                    value, np.arange(len(self.channels.of_value[value]))[before][kept[numbers]]
                )
        return Edit(channels.narrowed(kept), origins)


def cuts(graph: Graph, layers: Sequence[Layer], step: int) -> tuple[Channels, list[Cut]]:
    """Trace the channels, and make a move of each group. One too narrow for the step has no settings."""
    channels = Channels(graph, untouched=[layer.name for layer in layers if layer.obstacle])
    return channels, [Cut(channels, group, layers, step) for group in channels.groups]
