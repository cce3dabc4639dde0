"""Refit layers by least squares from the first up, so that each gives what the original's gave, from the
input that the changed layers before it now make.

What counts is the value after the layer's batch norm, its residual and its activation. So a layer also makes
up for the error in its shortcut (He et al., ICCV 2017), and spends nothing on outputs that the activation
discards (Zhang et al., CVPR 2015). Of a factorised layer only the last factor is fitted, and of an int8 layer
only the bias. Matching its plain mean would not do: where activations are sparse, each correction calls for a
larger one.

A batch norm behind any other layer is recalibrated. Estimating its statistics afresh would replace what
training learned, from many more pictures, by what a few hundred say. So they move only by as much as the
change moved its input, and a network that was not changed keeps them.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import Tensor

from edgepack.graph.affine import following_affine
from edgepack.graph.distributions import is_expectation
from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import (
    FACTOR,
    at_places,
    by_place,
    channel_axis,
    run_split_node,
    split,
    windows,
)
from edgepack.graph.names import Names
from edgepack.graph.ops import Walk, run_node
from edgepack.graph.patterns import self_gated
from edgepack.graph.stored import stored_roles
from edgepack.graph.vocabulary import Trait, having
from edgepack.methods.fitting.batches import Calibration, live_values, places_for, random_places
from edgepack.methods.fitting.moments import Kept, shrinkage
from edgepack.util.dtype import FLOAT32
from edgepack.util.memory import budget
from edgepack.util.progress import track

_HELD_SHARE = 0.1
"""Each network's values take this share of the budget of memory, so later layers get more examples."""
_WIDEST = 2400
"""A layer that reads more gets only a shift: its weights would take long, and far more examples."""
_MIN_VALUES = 16
"""With fewer values a channel, a correction would be mostly noise."""
_BIAS_EXAMPLES = 128
_ROUNDS = 3
"""So many times, the places that the activation discards are found anew."""
_NUDGE = 0.05


Pull = Callable[[Tensor], tuple[Tensor, Tensor]]
"""A pull gives each value's gap to its goal, times how much that counts, and how much it counts."""


class Origin(NamedTuple):
    """A value stands for this value of the original, of which these channels remain."""

    value: str
    kept: Kept = slice(None)


@dataclass(frozen=True)
class Edit:
    """This is a changed graph, with the origin of each value that is not the original's of the same name."""

    graph: Graph
    origins: Mapping[str, Origin] = field(default_factory=dict)

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin(name))


class _Ending:
    """A layer ends in `activation(scale * y + shift + shortcut)`, with any shortcut that is `known`."""

    def __init__(self, graph: Graph, node: Node, known: Collection[str]) -> None:
        taken, affine = following_affine(graph, node, channel_axis(graph, node))
        self.scale, self.shift = (torch.from_numpy(each).float() for each in affine)
        name, self.shortcut = [node, *taken][-1].output, None
        if add := graph.sole_consumer(name, "add"):
            other = add.inputs[add.inputs[0] == name]
            if other in known and graph.shapes[other] == graph.shapes[name]:
                name, self.shortcut = add.output, other
        if rounding := graph.sole_consumer(name, "quantise"):
            name = rounding.output
        gated = filter(None, (self_gated(graph, each) for each in graph.consumers[name]))
        self.graph, self.activation = graph, graph.sole_consumer(name, *having(Trait.POINTWISE))
        self.activation = self.activation or next((each for each in gated if each.inputs == (name,)), None)

    def pull(self, theirs: Tensor) -> Pull | None:
        """Return how far the activation's inputs must move to give what `theirs` give, if there is one."""
        node = self.activation
        if not node or (node.op == "clamp" and node.attrs["min"] is None):
            return None
        if node.op == "clamp":
            goal = theirs.clamp(min=(floor := node.attrs["min"]))
            return lambda now: ((goal - now) * (counts := now.maximum(theirs) > floor), counts)

        def slope(x: Tensor) -> Tensor:
            above, below = (run_node(self.graph, node, x + step) for step in (_NUDGE, -_NUDGE))
            return ((above - below).abs() / (2 * _NUDGE)).clamp(max=1)

        wanted, steepness = run_node(self.graph, node, theirs), slope(theirs)

        def pull(now: Tensor) -> tuple[Tensor, Tensor]:
            counts = steepness.maximum(slope(now))
            gaps = (wanted - run_node(self.graph, node, now)).abs().copysign(theirs - now)
            return gaps * counts, counts.square()

        return pull


def _regression(features: Tensor, ours: Tensor, theirs: Tensor, pull: Pull | None) -> tuple[Tensor, Tensor]:
    """Find the weights and the shift to add, so that `ours` comes close to `theirs`, both `[places, n]`.

    `features` is `[places, groups, features]`. The ridge is stronger where there are few places, and also
    holds the weights of features that are seldom active there.
    """
    count, groups, size = features.shape
    mean = features.mean(0)[:, None]
    features = features.transpose(0, 1) - mean
    gram = (features.mT @ features).cpu().double()
    diagonal = gram.diagonal(dim1=1, dim2=2)
    floor = shrinkage(size, count) * diagonal.mean(1, keepdim=True) + 1e-6 * diagonal.mean() + 1e-20
    diagonal += (1e-5 + size / count) * diagonal + floor
    root, now = torch.linalg.cholesky(gram), ours
    for _ in range(_ROUNDS if pull else 1):
        wanted = now + pull(now)[0] if pull else theirs
        error = (wanted - ours).view(count, groups, -1).transpose(0, 1)
        weights = torch.cholesky_solve((features.mT @ error).cpu().double(), root).float().to(ours.device)
        shift = error.mean(1, keepdim=True)
        now = ours + (features @ weights + shift).transpose(0, 1).flatten(1)
    for _ in range(_ROUNDS if pull else 0):  # Newton's steps settle a sparse channel's shift.
        gaps, counts = pull(now)  # type: ignore[misc]
        step = gaps.sum(0) / counts.sum(0).clamp(min=1)
        now, shift = now + step, shift + step.view(shift.shape)
    return weights.mT.flatten(0, 1).cpu(), (shift - mean @ weights).flatten().cpu()


def _differs(graph: Graph, node: Node, original: Graph) -> bool:
    is_same = node == original.producers.get(node.output)
    return not (is_same and all(graph.tensors[key] is original.tensors[key] for key in node.tensors.values()))


def _with_own_biases(graph: Graph, outputs: Collection[str]) -> Graph:
    """Give each layer that writes one of these values a bias that no other node has."""
    result, keys, nodes = graph.copy(), Names(set(graph.tensors)), []
    uses = Counter(key for node in graph.nodes for key in node.tensors.values())
    for node in graph.nodes:
        if node.output in outputs and uses[old := node.tensors.get("bias", "")] != 1:
            key = keys.new(f"{node.layer}.bias")
            result.tensors[key] = graph.tensors.get(old, torch.zeros(form_of(graph, node).out_channels))
            node = replace(node, tensors=node.tensors | {"bias": key})
        nodes.append(node)
    return replace(result, nodes=nodes).live()


class _Refitter:
    def __init__(self, edit: Edit, original: Graph, inputs: Calibration, frozen: Collection[str]) -> None:
        graph, flat = edit.graph, split(edit.graph)
        self.edit, self.inputs, self.generator = edit, inputs, torch.Generator().manual_seed(inputs.seed)
        uses = Counter(key for node in graph.nodes for key in node.tensors.values())
        changed = graph.dependents(node.output for node in graph.nodes if _differs(graph, node, original))
        # Changed, an expectation would no longer be decoded in its head's last kernel.
        frozen = {*frozen, *(node.tensors["weight"] for node in graph.nodes if is_expectation(graph, node))}
        free = {key for key, count in uses.items() if count == 1 and key not in frozen}
        paired = {name for name in changed if edit.origin(name).value in original.producers}
        layers = [node for node in flat.nodes if node.op == FACTOR and node.output in paired]
        norms = [n for n in flat.nodes if n.output in paired and n.tensors.get("running_mean") in free]
        self.weights = {node.output for node in layers if node.tensors["weight"] in free}
        """These layers get new weights, and others with a free bias only a shift."""
        own = self.weights.intersection(node.output for node in layers if channel_axis(flat, node) == 1)
        self.norms = {n.inputs[0]: n for n in norms if n.inputs[0] in own and flat.sole_consumer(n.inputs[0])}
        """These batch norms take up their layers' shifts, in place of biases."""
        self.free = self.weights | {node.output for node in layers if node.tensors.get("bias") in free}
        self.free |= {norm.output for norm in norms if norm.inputs[0] not in self.norms}
        self.graph = _with_own_biases(graph, self.weights - self.norms.keys())
        self.flat, self.ours, self.theirs = split(self.graph), *map(inputs.prepared, (self.graph, original))
        self.walks: list[list[Walk]] = []

    def run(self) -> Graph:
        places = {node.output: index for index, node in enumerate(self.theirs.nodes)}
        held, waiting = live_values(self.theirs), self.inputs.walks(self.ours, self.theirs)
        chosen = [(index, node) for index, node in enumerate(self.flat.nodes) if node.output in self.free]
        for index, node in track(chosen, "Refitting layers"):
            place = places[self.edit.origin(node.output).value]
            room = max(int(_HELD_SHARE * budget() / FLOAT32.nbytes(held[place])), 1)
            self.walks = [*self.walks[:room], *islice(waiting, max(room - len(self.walks), 0))]
            fit = self._layer if node.op == FACTOR else self._norm
            for key, tensor in fit(node, index, place).items():
                self.graph.tensors[key], self.ours.tensors[key] = tensor, tensor.to(self.inputs.device)
        return self.graph

    def _layer(self, node: Node, index: int, place: int) -> dict[str, Tensor]:
        """Return the new tensors of our node at `index`, which stands for the original's at `place`."""
        values, theirs = self.walks[0][0].up_to(index), self.walks[0][1].up_to(place + 1)
        known = [name for name in values if self.edit.origin(name).value in theirs]
        ending, tensors = _Ending(self.flat, node, known), self.flat.tensors
        scale, shift = ending.scale.to(self.inputs.device), ending.shift.to(self.inputs.device)
        size = (weight := tensors[node.tensors["weight"]])[0].numel()
        unknowns = size if size <= _WIDEST and node.output in self.weights else 0
        width = unknowns * node.attrs["factor"].groups + 4 * len(weight)  # Outputs are held many times.
        count = ceil(places_for(unknowns, width) / len(self.walks))

        def sampled(values: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> list[Tensor]:
            view = windows(node, x := values[node.inputs[0]])
            chosen = random_places(view, count, self.generator)

            def pick(value: Tensor, kept: Kept = slice(None)) -> Tensor:
                return at_places(by_place(node, value), chosen)[:, kept]

            name, kept = self.edit.origin(node.output)
            now, wanted = pick(run_split_node(self.ours, node, x)) * scale, pick(theirs[name], kept) * scale
            if ending.shortcut:
                name, kept = self.edit.origin(ending.shortcut)
                now, wanted = now + pick(values[ending.shortcut]), wanted + pick(theirs[name], kept)
            return [at_places(view, chosen) if unknowns else now[:, :1], now + shift, wanted + shift]

        rows = (sampled(ours.up_to(index), theirs.up_to(place + 1)) for ours, theirs in self.walks)
        read, now, wanted = map(torch.cat, zip(*rows, strict=True))
        if len(read) < _MIN_VALUES:
            return {}
        # With fewer equations, the weights are better as they are.
        is_known = len(read) >= 2 * unknowns > 0
        features = read.view(len(read), -1, size) if is_known else 0 * read[:, :1, None]
        change, offset = _regression(features, now, wanted, ending.pull(wanted))
        gains = torch.where(ending.scale.abs() > 1e-3 * ending.scale.abs().max(), 1 / ending.scale, 0)
        norm = self.norms.get(node.output)
        key, sign = (norm.tensors["running_mean"], -1) if norm else (node.tensors["bias"], 1)
        found = {key: tensors[key] + sign * offset * gains}
        if is_known:
            found[node.tensors["weight"]] = weight + (change * gains[:, None]).view(weight.shape)
        return found

    def _norm(self, node: Node, index: int, place: int) -> dict[str, Tensor]:
        """Return the statistics with which a batch norm's output has the original's mean and variance."""
        source, their_source = node.inputs[0], self.theirs.nodes[place].inputs[0]
        shape, kept = self.ours.shapes[source], self.edit.origin(node.output).kept
        is_paired = self.theirs.nodes[place].op == node.op  # It may stand for a dropped block's sum.
        if not is_paired or len(self.walks) * prod(shape) < 2 * _MIN_VALUES * shape[1]:
            return {}
        mean, variance = _channel_statistics(ours.up_to(index)[source] for ours, _ in self.walks)
        theirs = _channel_statistics(theirs.up_to(place)[their_source] for _, theirs in self.walks)
        keys, eps = (node.tensors["running_mean"], node.tensors["running_var"]), node.attrs["eps"]
        running_mean, running_variance = (self.flat.tensors[key] for key in keys)
        ratio = (variance + eps) / (theirs[1][kept] + eps)
        return {
            keys[0]: mean + (running_mean - theirs[0][kept]) * ratio.sqrt(),
            keys[1]: ((running_variance + eps) * ratio - eps).clamp(min=0),
        }


def _channel_statistics(batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and variance over batches of one size, on the CPU."""
    # Batch norm's own kernel is many times faster than `var_mean` over these axes.
    found = [torch.native_batch_norm(x, None, None, None, None, True, 0.0, 1e-20)[1:] for x in batches]
    means, inverse_deviations = (torch.stack(each).cpu() for each in zip(*found, strict=True))
    return means.mean(0), (inverse_deviations**-2).mean(0) + means.var(0, correction=0)


@torch.no_grad()
def refitted(edit: Edit, original: Graph, inputs: Calibration, frozen: Collection[str] = ()) -> Graph:
    """Refit the layers that differ from the original's and all after them, but for `frozen` tensors.

    A refitted layer with neither a bias nor a batch norm gets a bias.
    """
    return _Refitter(edit, original, inputs, frozen).run()


def with_corrected_biases(graph: Graph, original: Graph, inputs: Calibration, add: bool = True) -> Graph:
    """Refit only the biases of the layers with stored weights. Without `add`, one that has none gets none."""
    layers = {n.output for n in graph.nodes if stored_roles(graph, n) and (add or "bias" in n.tensors)}
    graph, few = _with_own_biases(graph, layers), inputs.first(max(_BIAS_EXAMPLES // inputs.size, 1))
    biases = {graph.producers[name].tensors["bias"] for name in layers}
    added = (n for n in graph.nodes if n.op == "quantise" and n.output not in original.shapes)
    origins = {node.output: Origin(node.inputs[0]) for node in added}
    return refitted(Edit(graph, origins), original, few, graph.tensors.keys() - biases)
