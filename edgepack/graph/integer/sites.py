"""Which values of a float graph to quantise, so that its int8 layers and all between them fuse."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from scipy.cluster.hierarchy import DisjointSet

from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.rules import Fusion, Scope, fusions, is_class_map, only_moves


class Group(NamedTuple):
    """These values share their parameters, as a concatenation and its inputs do."""

    sites: list[str]
    sources: list[str]
    """The rounding happens to these values, and the others are made of their elements."""


@dataclass(frozen=True)
class Sites:
    """Nodes go by their outputs' names."""

    readers: dict[str, set[str]]
    """This has each value to quantise, with the readers of its int8 form. Any other reads float32."""
    groups: list[Group]
    targets: dict[str, str]
    """This has each layer that gives int8, with the source of a group that its result becomes."""


class _Finder:
    def __init__(self, graph: Graph, layers: Collection[str], floats: Collection[str]) -> None:
        self.graph, self.layers = graph, layers
        self.scope = Scope(graph, layers, lambda name: not self.is_private(name))
        self.integer: set[str] = set()
        """These values can come from integer layers with no float32 on the way."""
        for node in graph.nodes:
            if node.output in layers or (node.output not in floats and self.follows(node)):
                self.integer.add(node.output)

    def is_private(self, name: str) -> bool:
        return name in self.integer and bool(self.graph.sole_consumer(name))

    def can_read(self, names: Collection[str]) -> bool:
        """Return whether all are integer, or else one is and a layer has one of them rounded anyway."""
        readers = (node.output for name in names for node in self.graph.consumers[name])
        return self.integer.issuperset(names) or (
            not self.integer.isdisjoint(names) and any(name in self.layers for name in readers)
        )

    def fusion(self, node: Node) -> Fusion | None:
        for each in fusions(self.scope, node):
            first, operands = each.nodes[0].output, each.reads
            if self.can_read((first, *operands[1:]) if first in self.layers else operands):
                return each
        return None

    def follows(self, node: Node) -> bool:
        return self.can_read(node.inputs) if only_moves(node) else self.fusion(node) is not None

    def takes_bounds(self, name: str) -> bool:
        """Return whether the node that makes the value can clamp it too."""
        if not self.is_private(name):
            return False
        node = self.graph.producers[name]
        return node.op != "pad" and (not only_moves(node) or all(map(self.takes_bounds, node.inputs)))

    def reads_enlarged_scores(self, node: Node) -> bool:
        """Return whether the node finds the classes of a resized map, which in float32 would be huge."""
        return is_class_map(self.graph, node) and bool(
            self.graph.made_by(node.inputs[0], "resize") and node.inputs[0] in self.integer
        )

    def find(self) -> Sites:
        graph, readers = self.graph, dict[str, set[str]]()
        passing: dict[
            str, str | None
        ] = {}  # Values that are rounded like their reader; by a clamp, its output.
        targets: dict[str, str] = {}
        names, moved = [*graph.inputs, *graph.producers], set[str]()
        shared = DisjointSet(names)

        def read(name: str, nodes: Collection[Node]) -> None:
            readers.setdefault(name, set()).update(node.output for node in nodes if name in node.inputs)

        for node in reversed(graph.nodes):
            name = node.output
            if name in self.layers or self.reads_enlarged_scores(node):
                read(node.inputs[0], [node])
            if name not in self.integer or not (name in readers or name in passing):
                continue
            passes, clamped = name in passing or node.op == "concat", passing.get(name)
            if only_moves(node):
                moved.add(name)
                if not passes:  # It is quantised like its input.
                    del readers[name]
                for each in node.inputs:
                    shared.merge(each, name)
                    if passes and self.is_private(each):
                        passing[each] = clamped
                    else:
                        read(each, [node])
            elif node.op == "clamp" and self.takes_bounds(node.inputs[0]):
                passing[node.inputs[0]] = clamped or name
            elif fusion := self.fusion(node):
                if (first := fusion.nodes[0].output) in self.layers:
                    targets[first] = clamped or name
                for each in fusion.reads:
                    read(each, fusion.nodes)
        for name in self.integer.intersection(readers):  # Nothing has it in float32.
            readers[name] = {each.output for each in graph.consumers[name]}
        groups = {shared[name]: Group([], []) for name in readers}
        for name in (name for name in names if shared[name] in groups):
            groups[shared[name]].sites.extend({name} & readers.keys())
            groups[shared[name]].sources.extend({name} - moved)
        return Sites(readers, list(groups.values()), targets)


def quantisation_sites(graph: Graph, layers: Collection[str], floats: Collection[str] = ()) -> Sites:
    """`layers` and `floats` are the outputs of the int8 layers, and of other nodes that stay in float32."""
    return _Finder(graph, layers, floats).find()
