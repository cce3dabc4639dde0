"""Build the block that keeps a real signal beside each convolution that is about to become binary.

    y = PReLU(norm(conv(sign(norm(x)))) + x)

The shortcut is Bi-Real Net's (Liu et al., ECCV 2018). The rest is ReActNet (Liu et al., ECCV 2020): the first
norm's bias is its learned threshold, and the biases of the norms on either side of the PReLU are its shifts.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.names import Names
from edgepack.graph.vocabulary import Trait, having

_SLOPE = 0.25
_BETWEEN = (*having(Trait.RECTIFIES), "dropout", "batch_norm")


def new_norm(graph: Graph, names: Names, wanted: str, value: str) -> Node:
    """Make a batch norm on the value that changes nothing yet. The graph gets its shape and tensors."""
    name, shape = names.new(wanted), graph.shapes[value]
    starts = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
    tensors = {role: names.new(f"{name}.{role}") for role in starts}
    graph.tensors.update({tensors[role]: torch.full(shape[1:2], start) for role, start in starts.items()})
    graph.shapes[name] = shape
    return Node("batch_norm", name, (value,), name, {"eps": 1e-5, "momentum": 0.1}, tensors)


def with_real_paths(graph: Graph, chosen: Collection[str]) -> Graph:
    """Put a block round each of these layers, which are still float convolutions."""
    return _Blocks(graph, [n for n in graph.nodes if n.layer in chosen and n.op == "conv2d"]).run()


class _Blocks:
    def __init__(self, graph: Graph, convs: list[Node]) -> None:
        self.old, self.new, self.convs = graph, graph.copy(), convs
        self.names = Names({*graph.shapes, *graph.tensors, *(node.layer for node in graph.nodes)})
        self.nodes = dict(graph.producers)
        self.ends = {self._end(conv).output: conv for conv in convs}

    def _end(self, conv: Node) -> Node:
        """Find the convolution's own batch norm, unless that is the next one's, or else the convolution."""
        norm = self.old.sole_consumer(conv.output, "batch_norm")
        return norm if norm and self.old.sole_consumer(norm.output) not in self.convs else conv

    def _norm_before(self, conv: Node) -> Node | None:
        norm = self.old.made_by(conv.inputs[0], "batch_norm")
        return norm if norm and norm.output not in self.ends and self.old.sole_consumer(norm.output) else None

    def _source(self, conv: Node) -> str:
        return (self._norm_before(conv) or conv).inputs[0]

    def _previous(self, conv: Node) -> Node | None:
        """Find the chosen convolution that feeds only this one, with a map of its size and width."""
        name = conv.inputs[0]
        while self.old.sole_consumer(name) and self.old.shapes[name] == self.old.shapes[conv.output]:
            if name in self.ends or not (node := self.old.made_by(name, *_BETWEEN)):
                return self.ends.get(name)
            name = node.inputs[0]
        return None

    def run(self) -> Graph:
        old = self.old
        # A residual block's shortcut moves to its first convolution, and each later one goes round its own.
        shortcuts = {conv.output: self._source(conv) for conv in self.convs}
        sums: dict[str, Node] = {}
        for end, conv in self.ends.items():
            add = old.sole_consumer(end, "add")
            other = add and add.inputs[add.inputs[0] == end]
            if not (add and other) or add in sums.values() or old.made_by(other, "constant"):
                continue
            if old.shapes[other] == old.shapes[end]:
                first = conv
                while earlier := self._previous(first):
                    first = earlier
                sums[conv.output], shortcuts[first.output] = add, other
        for conv in self.convs:
            self._block(conv, shortcuts[conv.output], sums.get(conv.output))
        between = old.dependents(self.ends) & old.sources(conv.inputs[0] for conv in self.convs)
        for node in old.nodes:
            if node.output in between and node.op in having(Trait.RECTIFIES) and node.op != "prelu":
                self._as_prelu(node)
        return replace(self.new, nodes=self._in_order()).live()

    def _add(self, op: str, conv: Node, inputs: tuple[str, ...], shape: Shape, **attrs: Any) -> str:
        name = self.names.new(f"{conv.layer}_shortcut")
        self.nodes[name], self.new.shapes[name] = Node(op, name, inputs, name, attrs), shape
        return name

    def _norm(self, wanted: str, value: str) -> str:
        node = new_norm(self.new, self.names, wanted, value)
        self.nodes[node.output] = node
        return node.output

    def _block(self, conv: Node, shortcut: str, add: Node | None) -> None:
        end, shape = self._end(conv), self.old.shapes[conv.output]
        if not self._norm_before(conv):
            self.nodes[conv.output] = replace(conv, inputs=(self._norm(f"{conv.layer}_norm", *conv.inputs),))
        # What read the end now reads the sum, so the end takes another name.
        branch = self.names.new(f"{end.output}_branch")
        self.nodes[branch], self.new.shapes[branch] = replace(self.nodes[end.output], output=branch), shape
        if end is conv:
            branch = self._norm(f"{conv.layer}_scale", branch)
        if add:
            inputs = (end.output if each == end.output else shortcut for each in add.inputs)
            self.nodes[add.output] = replace(add, inputs=tuple(inputs))
        elif fitted := self._fitted(conv, shortcut):
            branch = self._add("add", conv, (branch, fitted), shape)
        self.nodes[end.output] = replace(self.nodes.pop(branch), output=end.output)

    def _fitted(self, conv: Node, name: str) -> str | None:
        """Pool the value to the convolution's size, and repeat or cut its channels to as many."""
        (batch, channels, *size), (_, width, *out) = self.new.shapes[name], self.old.shapes[conv.output]
        if size != out:
            stride = list(conv.attrs["stride"])
            if [-(-n // step) for n, step in zip(size, stride, strict=True)] != out:
                return None
            window = {"kernel": stride, "stride": stride, "padding": [0] * 4, "ceil_mode": True}
            rest = {"count_include_pad": False, "divisor": None}
            name = self._add("avg_pool2d", conv, (name,), (batch, channels, *out), **window, **rest)
        if (copies := -(-width // channels)) > 1:
            name = self._add("concat", conv, (name,) * copies, (batch, copies * channels, *out), axis=1)
        if copies * channels > width:
            name = self._add(
                "slice", conv, (name,), (batch, width, *out), axis=1, start=0, stop=width, step=1
            )
        return name

    def _as_prelu(self, node: Node) -> None:
        layer = self.names.new(f"{node.layer}_prelu")
        key = self.names.new(f"{layer}.weight")
        self.new.tensors[key] = torch.full(self.old.shapes[node.output][1:2], _SLOPE)
        self.nodes[node.output] = Node("prelu", layer, node.inputs, node.output, {}, {"weight": key})

    def _in_order(self) -> list[Node]:
        """Order the nodes with each shortcut before its branch, so that the branch's kernel can add it."""
        placed: dict[str, Node] = {}

        def place(name: str) -> None:
            if name in self.nodes and name not in placed:
                for each in reversed(self.nodes[name].inputs):
                    place(each)
                placed[name] = self.nodes[name]

        ends = {conv.output for conv in self.convs} - set(self.ends)
        for node in self.old.nodes:
            if node.output not in ends:
                place(node.output)
        return list(placed.values())
