"""Least squares from the first layer up, so that each layer gives what the original's gave, from the input
that the changed layers before it now make.

What counts is the value after the layer's batch norm, its residual and its ReLU. So a layer also makes up for
the error in its shortcut (He et al., ICCV 2017), and spends nothing on outputs that the ReLU discards (Zhang
et al., CVPR 2015).
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from edgepack.graph.affine import following_affine
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR, at_places, by_place, channel_axis, run_split_node, windows
from edgepack.graph.names import Names
from edgepack.methods.fitting.batches import Calibration, live_values
from edgepack.util.progress import track

_HELD_VALUES = 1 << 26
"""Of each network, over all examples: 256 MB. Later layers have smaller maps, and so get more examples."""
_VECTORS, _PER_FEATURE = 12_000, 12
_WIDEST = 2400
"""A layer that reads more gets only a new bias: it would take long, and far more examples."""
_ROUNDS = 3


class _Run:
    """One batch on its way through a graph."""

    def __init__(self, graph: Graph, batch: Sequence[Tensor]) -> None:
        self.graph, self.done, self.values = graph, 0, dict(zip(graph.inputs, batch, strict=True))

    def up_to(self, count: int) -> dict[str, Tensor]:
        """The values that are still needed after this many nodes."""
        for node in self.graph.nodes[self.done : count]:
            operands = (self.values[name] for name in node.inputs)
            self.values[node.output] = run_split_node(self.graph, node, *operands)
            for name in self.graph.last_read_by(node):
                del self.values[name]
        self.done = count
        return self.values


class _FitTarget:
    """What follows a layer: `clamp(scale * y + shift + shortcut)`, as far as it has those."""

    def __init__(self, graph: Graph, node: Node, earlier: Collection[str]) -> None:
        taken, affine = following_affine(graph, node, channel_axis(graph, node))
        self.scale, self.shift = (torch.from_numpy(each).float() for each in affine)
        name, self.shortcut = [node, *taken][-1].output, None
        if add := graph.sole_consumer(name, "add"):
            other = add.inputs[add.inputs[0] == name]
            if other in earlier and graph.shapes[other] == graph.shapes[name]:
                name, self.shortcut = add.output, other
        clamp = graph.sole_consumer(name, "clamp")
        self.floor = clamp.attrs["min"] if clamp else None

    def at(
        self, node: Node, y: Tensor, values: dict[str, Tensor], pick: Callable[[Tensor], Tensor]
    ) -> Tensor:
        found = pick(by_place(node, y)) * self.scale + self.shift
        return found + pick(by_place(node, values[self.shortcut])) if self.shortcut else found


def _change(features: Tensor, ours: Tensor, theirs: Tensor, floor: float | None) -> tuple[Tensor, Tensor]:
    """Of the weights and the bias, by ridge regression. `features` is `[groups, places, n]`."""
    groups, count, size = features.shape
    mean = features.mean(1, keepdim=True)
    features = features - mean
    gram = (features.mT @ features).double()
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += (1e-5 + size / count) * diagonal + 1e-6 * diagonal.mean() + 1e-20
    root, now = torch.linalg.cholesky(gram), ours
    for _ in range(1 if floor is None else _ROUNDS):
        wanted = theirs if floor is None else torch.where(theirs > floor, theirs, now.clamp(max=floor))
        error = (wanted - ours).view(count, groups, -1).transpose(0, 1)
        weights = torch.cholesky_solve((features.mT @ error).double(), root).float()
        shift = error.mean(1, keepdim=True)
        now = ours + (features @ weights + shift).transpose(0, 1).flatten(1)
    return weights.mT.flatten(0, 1), (shift - mean @ weights).flatten()


@torch.no_grad()
def refitted(
    graph: Graph,
    original: Graph,
    inputs: Calibration,
    changed: Collection[str],
    kept: Callable[[str], Tensor | slice],
    untouched: Collection[str] = (),
) -> Graph:
    """With new last factors and biases in the `changed` layers and all after them, but for the `untouched`.

    Both graphs name their values alike. `kept` gives those of a value's channels that `graph` still has.
    """
    ours, theirs = inputs.prepared(graph), inputs.prepared(original)
    places = {node.output: index for index, node in enumerate(theirs.nodes)}
    after = graph.dependents(node.output for node in graph.nodes if node.layer in changed)
    uses = Counter(key for node in graph.nodes for key in node.tensors.values())
    keys, held = Names(set(graph.tensors)), live_values(theirs)
    generator, runs, biases = torch.Generator().manual_seed(0), list[tuple[_Run, _Run]](), {}
    batches = iter(inputs)

    def is_fitted(node: Node) -> bool:
        own = node.op == FACTOR and all(uses[key] == 1 for key in node.tensors.values())
        return own and node.output in after and node.output in places and node.layer not in untouched

    def fit(index: int, node: Node) -> None:
        factor, weight, place = (
            node.attrs["factor"],
            ours.tensors[node.tensors["weight"]],
            places[node.output],
        )
        size, earlier = weight[0].numel(), {*ours.inputs, *(each.output for each in ours.nodes[:index])}
        aim, columns = _FitTarget(ours, node, earlier), list[list[Tensor]]()
        for our_run, their_run in runs:
            values, their_values = our_run.up_to(index), their_run.up_to(place + 1)
            x, y = values[node.inputs[0]], their_values[node.output]
            view = windows(node, x)
            chosen = torch.randperm(prod(view.shape[:3]), generator=generator)
            chosen = chosen[: -(-max(_VECTORS, _PER_FEATURE * min(size, _WIDEST)) // len(runs))]

            def pick(each: Tensor, chosen: Tensor = chosen) -> Tensor:
                return at_places(each, chosen)

            wanted = aim.at(node, y, their_values, lambda each: pick(each)[:, kept(node.output)])
            read = pick(view) if size <= _WIDEST else torch.zeros(len(chosen), factor.groups)
            columns.append([read, aim.at(node, run_split_node(ours, node, x), values, pick), wanted])
        read, now, wanted = map(torch.cat, zip(*columns, strict=True))
        if len(read) < 16:
            return
        # With fewer equations, the weights are better as they are.
        whole = size <= _WIDEST and len(read) >= 2 * size
        features = read.view(len(read), factor.groups, -1).transpose(0, 1)
        weights, shift = _change(features if whole else 0 * features[..., :1], now, wanted, aim.floor)
        gains = torch.where(aim.scale.abs() > 1e-3 * aim.scale.abs().max(), 1 / aim.scale, 0)
        if whole:
            ours.tensors[node.tensors["weight"]] = weight + (weights * gains[:, None]).view(weight.shape)
        key = biases[node.output] = node.tensors.get("bias") or keys.new(f"{node.layer}.bias")
        ours.tensors[key] = ours.tensors.get(key, 0) + shift * gains
        node.tensors["bias"] = key

    for index, node in track(
        [each for each in enumerate(ours.nodes) if is_fitted(each[1])], "Refitting layers"
    ):
        room = max(_HELD_VALUES // held[places[node.output] + 1 if node is not ours.nodes[-1] else -1], 1)
        del runs[room:]
        while len(runs) < room and (batch := next(batches, None)):
            runs.append((_Run(ours, batch), _Run(theirs, batch)))
        fit(index, node)
    nodes = [
        replace(node, tensors=node.tensors | {"bias": biases[node.output]}) if node.output in biases else node
        for node in graph.nodes
    ]
    return replace(graph, nodes=nodes, tensors=ours.tensors).live()
