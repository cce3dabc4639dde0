"""Join the tables of an integer form, and move each to the layer that can look it up as it writes.

A converter rounds after every operator, so its SiLU is a sigmoid's table and then a product, and each input
of a concatenation is rounded again. All of that is one function of one 8-bit value, and no bit changes.
"""

from dataclasses import replace

import numpy as np
import torch

from edgepack.graph.graph import Graph, Node
from edgepack.graph.vocabulary import Trait, having
from edgepack.nn.integer import HIGH, LOW, Product, Sum, Table

_EVERY = torch.arange(LOW, HIGH + 1).float()
_MAX_DEPTH = 32


class _Joiner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph.copy()
        self.nodes: dict[str, list[Node]] = {}
        """Each value has the nodes that now stand in its producer's place. The last one writes it."""

    def private(self, name: str) -> Node | None:
        """Return the node that writes a value, if only one node reads that."""
        is_private = len({id(node) for node in self.graph.consumers[name]}) == 1
        return (
            self.nodes[name][-1]
            if is_private and name not in self.graph.outputs and name in self.nodes
            else None
        )

    def as_table(self, node: Node) -> Node:
        """Return the node as one table, if all that it reads are functions of one value."""
        if not isinstance(node.integer, Sum | Product):
            return node
        sources, operands = set(), []
        for name in node.inputs:
            maker = self.private(name)
            table = maker.integer if maker and isinstance(maker.integer, Table) else None
            sources.add(maker.inputs[0] if maker and table else name)
            operands.append(table(_EVERY) if table else _EVERY)
        if len(sources) > 1:
            return node
        entries = node.integer(*operands).to(torch.int8).numpy()
        return replace(node, op="table", inputs=tuple(sources), attrs={}, integer=Table(entries))

    def absorbs(self, name: str, table: Node, depth: int = 0) -> bool:
        """Make the value's producer apply the table too, if that can save a pass over the value."""
        maker = self.private(name)
        assert isinstance(table.integer, Table)
        if maker and isinstance(maker.integer, Table):
            entries = table.integer(maker.integer(_EVERY)).to(torch.int8).numpy()
            self.nodes[name][-1] = replace(maker, integer=Table(entries), qparams=table.qparams)
            return True
        if not (maker and not maker.integer and maker.op in (*having(Trait.VIEW), "concat")):
            return False
        inputs = set(maker.inputs)
        if depth > _MAX_DEPTH or maker.op == "slice" or not all(map(self.private, inputs)):
            return False
        for each in inputs:
            if not self.absorbs(each, table, depth + 1):
                before = f"{each}\0before"
                self.graph.shapes[before] = self.graph.shapes[each]
                self.nodes[each][-1] = replace(self.nodes[each][-1], output=before)
                self.nodes[each].append(replace(table, inputs=(before,), output=each))
        self.nodes[name][-1] = replace(maker, qparams=table.qparams)
        return True

    def joined(self) -> Graph:
        for node in self.graph.nodes:
            own = self.as_table(node)
            if (
                isinstance(own.integer, Table)
                and own.inputs == node.inputs
                and self.absorbs(own.inputs[0], own)
            ):
                *earlier, last = self.nodes.pop(own.inputs[0])
                self.nodes[node.output] = [*earlier, replace(last, output=node.output)]
            else:
                self.nodes[node.output] = [own]
        return replace(self.graph, nodes=[_plainest(n) for each in self.nodes.values() for n in each]).live()


def _plainest(node: Node) -> Node:
    """A table that changes no integer only gives them another scale."""
    is_identity = isinstance(node.integer, Table) and np.array_equal(node.integer.entries, _EVERY)
    return replace(node, op="reshape", integer=None) if is_identity else node


def with_joined_tables(graph: Graph) -> Graph:
    return _Joiner(graph).joined()
