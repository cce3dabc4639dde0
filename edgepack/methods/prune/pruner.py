"""Which channels to remove, and what the layers that read them become.

A layer that loses an input can rebuild much of it from its other inputs, so a channel costs only what they
cannot predict. That is Optimal Brain Surgeon (Hassibi and Stork, 1993) on whole channels, in the norm of
`moments`: with H the inverse of the inputs' moment, and A the weights times the root of the gradients',
dropping the features s costs `tr(A_s H_ss^-1 A_s^T)`.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from edgepack.graph.graph import Graph
from edgepack.methods.fitting.matrices import in_form
from edgepack.methods.fitting.moments import Moments
from edgepack.methods.fitting.probing import PROBED_SHARE, Probe, correction
from edgepack.methods.layers import Layer
from edgepack.methods.search.channels import Channels, Group
from edgepack.methods.search.removals import Removals, without
from edgepack.util.progress import track

_NARROWEST = 1 / 8
_AT_ONCE = 1 / 48
"""Of a group. With more, two channels that stand in for each other could both go."""


def sizes(width: int, step: int) -> list[int]:
    """The widths that a group may keep, falling: whole vectors, in a dozen or two steps."""
    step *= 2 if width >= 8 * step else 1
    while width >= 24 * step:
        step *= 2
    return [size for size in range((width - 1) // step * step, 0, -step) if size >= _NARROWEST * width]


def _features(read: np.ndarray, count: int, channels: np.ndarray) -> Tensor:
    """`[channels, features of each]`, of a layer that reads these numbers as `count` features."""
    numbers = read.repeat(count // len(read))
    return torch.from_numpy(np.stack([np.flatnonzero(numbers == channel) for channel in channels]))


class _Reader:
    """What is left of one layer's inputs from one group. Without an `inverse`, none stands in for another."""

    def __init__(self, weighted: Tensor, inverse: Tensor | None, features: Tensor) -> None:
        flat, self.size = features.flatten(), features.shape[1]
        self.weights = weighted[:, flat]
        self.inverse = None if inverse is None else inverse[flat][:, flat]

    def costs(self) -> Tensor:
        pieces = self.weights.T.unflatten(0, (-1, self.size))
        if self.inverse is None:
            return pieces.square().sum((1, 2))
        blocks = (
            self.inverse.view(len(pieces), self.size, -1, self.size).diagonal(dim1=0, dim2=2).movedim(2, 0)
        )
        return torch.linalg.solve(blocks, pieces @ pieces.mT).diagonal(dim1=1, dim2=2).sum(1)

    def drop(self, gone: Tensor) -> float:
        """`gone` is a mask of the channels. Returns the error."""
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


class Pruner:
    def __init__(self, graph: Graph, layers: Sequence[Layer], step: int) -> None:
        self.channels = Channels(graph, untouched=[layer.name for layer in layers if layer.obstacle])
        self.layers, groups = {layer.name: layer for layer in layers}, self.channels.groups
        self.sizes = {group: own for group in groups if (own := sizes(len(group.channels), step))}
        self.readers = {
            group: [name for name, read in self.channels.readers.items() if group.channels[0] in read]
            for group in groups
        }
        self.errors: dict[Group, dict[int, float]] = {}
        """By how many channels go."""
        self.merit = np.zeros(self.channels.count)
        self._moments: Mapping[tuple[str, str], Moments] = {}

    @property
    def wanted(self) -> list[tuple[str, str]]:
        """The moments that `rank` takes."""
        return list(dict.fromkeys((name, "channel") for names in self.readers.values() for name in names))

    def _measured(self, name: str) -> tuple[Tensor, Tensor | None]:
        """The layer's weights in the norm of the outputs' error, and the inverse moment of its inputs."""
        weight, moments = (
            self.layers[name].dense.weight.detach().flatten(1),
            self._moments.get((name, "channel")),
        )
        if not moments:
            return weight / weight.norm().clamp(min=1e-20), None
        weight = moments.gradients.root(moments.images, torch.float32).times(weight[None])[0]
        moment = moments.inputs.shrunk(moments.inputs.count)[0]
        if moment.ndim == 1:
            return weight * moment.sqrt().float(), None
        return weight.to(moment), torch.cholesky_inverse(torch.linalg.cholesky(moment))

    def rank(self, moments: Mapping[tuple[str, str], Moments]) -> None:
        """Without moments, every layer's relative error counts the same."""
        self._moments = moments
        for group, names in track(self.readers.items(), "Ranking channels"):
            readers = []
            for name in names:
                weight, inverse = self._measured(name)
                features = _features(self.channels.readers[name], weight.shape[1], group.channels)
                readers.append(_Reader(weight, inverse, features))
            left, error, self.errors[group] = group.channels, 0.0, {}
            width, stops = len(left), self.sizes.get(group, [])
            while True:
                costs = sum((reader.costs() for reader in readers), torch.zeros(len(left)))
                self.merit[left[costs.argsort(stable=True).numpy()]] = np.arange(width - len(left), width)
                if not (later := [size for size in stops if size < len(left)]):
                    break
                count = min(len(left) - later[0], max(int(_AT_ONCE * width), 1))
                gone = self.merit[left] < width - len(left) + count
                error += sum(reader.drop(torch.from_numpy(gone)) for reader in readers)
                if len(left := left[~gone]) in stops:
                    self.errors[group][width - len(left)] = error

    def kept(self, removals: Removals) -> np.ndarray:
        return without(self.channels, removals, self.merit)

    def _rebuilding(self, name: str, kept: np.ndarray) -> Tensor:
        """The layer's weight, reading only the kept channels, from which it rebuilds the others."""
        weight, moments = self.layers[name].dense.weight.detach(), self._moments.get((name, "channel"))
        mask = kept[self.channels.readers[name]]
        stays = torch.from_numpy(mask).repeat_interleave(weight[0].numel() // len(mask))
        new = weight.flatten(1) * stays
        if moments and moments.inputs.sum.ndim == 3 and not mask.all():
            rows = moments.inputs.shrunk(moments.inputs.count)[0][stays]
            lost = rows[:, ~stays] @ weight.flatten(1)[:, ~stays].T.to(rows)
            new[:, stays] += torch.cholesky_solve(lost, torch.linalg.cholesky(rows[:, stays])).T.float()
        return new.view(weight.shape)

    def narrowed(self, kept: np.ndarray) -> Graph:
        """The graph with these channels."""
        keys = {name: self.layers[name].nodes[0].tensors["weight"] for name, _ in self.wanted}
        return self.channels.narrowed(kept, {key: self._rebuilding(name, kept) for name, key in keys.items()})

    def _probed(self, group: Group) -> int:
        return min(self.errors[group], key=lambda count: abs(1 - count / len(group.channels) - PROBED_SHARE))

    def probes(self) -> dict[Group, Probe]:
        def reader(name: str, kept: np.ndarray) -> nn.Module:
            dense = self.layers[name].dense
            return in_form(dense, "dense", 0, weight=self._rebuilding(name, kept))

        cuts = {group: self.kept({group.layers: self._probed(group)}) for group in self.sizes}
        return {
            group: {name: reader(name, kept) for name in self.readers[group]} for group, kept in cuts.items()
        }

    def correct(self, found: Mapping[Group, float]) -> None:
        """By what the `probes` did."""
        for group in self.sizes:
            errors = self.errors[group]
            gain = correction(found[group], errors[self._probed(group)])
            self.errors[group] = {count: gain * error for count, error in errors.items()}

    def kept_of(self, kept: np.ndarray, value: str) -> Tensor | slice:
        """For `refitted`."""
        mask = kept[self.channels.of_value.get(value, [])]
        return slice(None) if mask.all() else torch.from_numpy(mask)
