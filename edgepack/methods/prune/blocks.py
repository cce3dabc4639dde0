"""This move drops a residual block, so that `x + branch(x)` becomes `x`.

That saves whole kernels, and so more time than its MACs say. The layers after it are refitted, and make up at
least for the branch's mean. So its error is that of the branch's variance.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.moments import AllMoments
from edgepack.methods.fitting.probing import Probe, part_of
from edgepack.methods.fitting.refitting import Edit
from edgepack.methods.layers import Layer, Option
from edgepack.methods.search.moves import Curve

DROPPED = Option("dropped", None, 0, 0)


@dataclass
class _Statistics:
    """This measures the channels of all blocks in one pass, when the first needs them."""

    graph: Graph
    inputs: Calibration
    axes: dict[str, int]
    """These values are measured, and have their channels along these axes."""

    @cached_property
    def found(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return each value's mean and variance, in a shape that broadcasts to it."""
        powers = defaultdict[str, list[Tensor]](list)

        def watch(name: str, x: Tensor) -> None:
            if name in self.axes:
                others = [axis for axis in range(x.ndim) if axis != self.axes[name] % x.ndim]
                powers[name].append(torch.stack([y.mean(others, keepdim=True) for y in (x, x * x)]).cpu())

        self.inputs.observe(self.inputs.prepared(self.graph), "Measuring residual blocks", watch)
        means = {name: torch.stack(each).mean(0) for name, each in powers.items()}
        return {name: (mean, (square - mean**2).clamp(min=0)) for name, (mean, square) in means.items()}


class DropBlock:
    """The `add` node joins the value `source` and the `branch`, which the `layers` compute from it."""

    settings = (True,)

    def __init__(self, add: Node, source: str, layers: Sequence[Layer], statistics: _Statistics) -> None:
        self.add, self.source, self.layers, self.statistics = add, source, layers, statistics
        self.branch, last = add.inputs[add.inputs[0] == source], layers[-1]
        self.moments = [(last.weight_key, False)]
        statistics.axes |= dict.fromkeys((self.branch, last.ends[1]), 1 if last.form.on_images else -1)

    def option(self, layer: Layer, before: Option, setting: bool) -> Option:
        return DROPPED

    def curves(self, moments: AllMoments) -> Iterator[Curve]:
        variances = self.statistics.found[self.layers[-1].ends[1]][1].flatten()
        error = moments[self.moments[0]].gradients.diagonal.flatten() @ variances
        yield Curve({True: float(error)}, True, self._probe)

    def _probe(self, setting: bool) -> Probe:
        part, mean = (
            part_of(self.statistics.graph, self.source, self.add.output),
            self.statistics.found[self.branch][0],
        )
        constant = Node("constant", self.add.layer, (), self.branch, {"trainable": False}, {"value": "mean"})
        shapes = part.shapes | {self.branch: tuple(mean.shape)}
        return [replace(part, nodes=[constant, self.add], shapes=shapes, tensors={"mean": mean})]

    def apply(self, edit: Edit, setting: bool) -> Edit:
        graph = edit.graph
        if not (add := graph.producers.get(self.add.output)):  # The network ends before it.
            return edit
        source, gone = add.inputs[add.inputs[0] == self.branch], [add]
        before, after = graph.made_by(source, "clamp"), graph.sole_consumer(add.output, "clamp")
        if before and after and before.attrs == after.attrs and after.output not in graph.outputs:
            gone.append(after)  # The source has been through the same ReLU.
        result = gone[-1].output
        nodes = [node.renamed(result, source) for node in graph.nodes if node not in gone]
        shorter, origins = replace(graph, nodes=nodes).live(), dict(edit.origins)
        # Standing for the block's result, it lets the next block make up for the difference.
        if len(shorter.consumers[source]) == len(graph.consumers[result]):
            origins[source] = edit.origin(result)
        return Edit(shorter, origins)


def _branch(graph: Graph, add: Node, source: str) -> list[Node]:
    """List the nodes that compute the sum's other input, if they need only `source` and serve no other."""
    variable, end = graph.dependents(graph.inputs), add.inputs[add.inputs[0] == source]
    inside = (graph.sources([end]) - graph.sources([source])) & variable
    nodes = [node for node in graph.nodes if node.output in inside]
    read = {name for node in nodes for name in node.inputs} & variable
    readers = {node.output for name in inside for node in graph.consumers[name]}
    is_closed = read - inside == {source} and readers - inside == {add.output}
    return nodes if is_closed and inside.isdisjoint((*graph.inputs, *graph.outputs)) else []


def block_drops(graph: Graph, layers: Sequence[Layer], inputs: Calibration) -> list[DropBlock]:
    """Make a move of each residual block whose shortcut is the identity, and whose layers are free."""
    statistics, moves = _Statistics(graph, inputs, {}), []
    for add in (node for node in graph.nodes if node.op == "add" and node.output not in graph.outputs):
        for source in (name for name in add.inputs if graph.shapes[name] == graph.shapes[add.output]):
            names = {node.output for node in _branch(graph, add, source)}
            own = [layer for layer in layers if any(node.output in names for node in layer.nodes)]
            if own and all(not layer.obstacle and len(layer.nodes) == 1 for layer in own):
                moves.append(DropBlock(add, source, own, statistics))
    return moves
