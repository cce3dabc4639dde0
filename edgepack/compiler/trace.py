"""What a program rounded its float32 values to: the signs that binary layers read, int8, and choices.

One rounding that tips the other way changes everything after it, so comparing the final outputs alone would
fail right programs, or, with a limit wide enough for that, pass wrong ones. Instead a program writes those
values out. Each is checked against what PyTorch computes from the program's earlier ones, and replaces that.
"""

import math

import numpy as np
import torch
from torch import Tensor

from edgepack.compiler.choices import Choice, is_choice
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.hardware.core import INT8_BLOCKS, round_up
from edgepack.kernels.conv.binary import unpack_bits, words
from edgepack.nn.integer import HIGH, LOW, CentredRounding
from edgepack.util.dtype import BIT
from edgepack.util.errors import EdgepackError

REMEDY = "build it again; if it still differs, report the model as a fault in edgepack"
_ROUNDING = 1e-4
"""Float32 arithmetic may have moved any value of a tensor by this share of its largest."""


def is_traced(graph: Graph, node: Node) -> bool:
    """Return whether the program records the node. It skips a quantised input, which is alike everywhere."""
    is_rounding = node.op == "quantise" and node.inputs[0] not in graph.inputs
    return is_rounding or node.op == "binary_conv2d" or is_choice(graph, node)


def rounding_of(node: Node) -> CentredRounding:
    assert node.qparams
    return node.integer if isinstance(node.integer, CentredRounding) else CentredRounding(0, node.qparams)


def traced_layout(node: Node, shape: Shape) -> str:
    """Return the layout in which a `quantise` node of this shape is traced, as `Values` names it."""
    if node.attrs.get("as_rows") or len(shape) not in (2, 4):
        return "plain"
    return "tight" if shape[1] <= 3 else "image"


def _stored_shape(graph: Graph, node: Node, block: int) -> Shape:
    """Return the shape of the node's part of the trace, in bytes."""
    if is_choice(graph, node):
        return (4 * math.prod(graph.shapes[node.output]),)
    shape = graph.shapes[node.inputs[0]]
    if node.qparams and traced_layout(node, shape) == "plain":
        return shape
    channels = shape[1] if traced_layout(node, shape) == "tight" else round_up(shape[1], block)
    return shape[0], *shape[2:], channels if node.qparams else words(shape[1]) * BIT.word_bytes


class Trace:
    def __init__(self, graph: Graph, data: bytes) -> None:
        """Read the trace of a program for `graph`, which is in its integer form."""
        traced = [node for node in graph.live().nodes if is_traced(graph, node)]
        roundings = [node for node in traced if not is_choice(graph, node)]
        # The length tells the padding of int8, which differs between processors, and whether the program is
        # of a release that traced no choices.
        layouts = [
            (nodes, [_stored_shape(graph, node, block) for node in nodes])
            for nodes in (traced, roundings)
            for block in INT8_BLOCKS
        ]
        nodes, shapes = next(
            (each for each in layouts if sum(map(math.prod, each[1])) == len(data)), layouts[0]
        )
        unread = np.frombuffer(data, np.int8)
        self._stored: dict[str, np.ndarray] = {}
        self.layers: dict[str, Tensor] = {}
        """These values have been checked."""
        self.choices: dict[str, Choice] = {}
        for node, shape in zip(nodes, shapes, strict=True):
            own, unread = np.split(unread, [math.prod(shape)])
            if own.size < math.prod(shape):
                raise EdgepackError(f"the program's trace ends before {node.layer}; {REMEDY}")
            if is_choice(graph, node):
                chosen = np.frombuffer(own.tobytes(), "<f4").reshape(graph.shapes[node.output])
                self.choices[node.output] = Choice(node, torch.tensor(chosen))
            else:
                self._stored[node.output] = own.reshape(shape)

    def wrong_choice(self) -> str | None:
        for choice in self.choices.values():
            if not choice.is_right():
                return f"{choice.node.layer}: its choice of rows differs from PyTorch's; {REMEDY}"
        return None

    def __call__(self, node: Node, x: Tensor) -> Tensor:
        """Return the program's signs (1 and -1) or int8 values for x. The first x given is checked."""
        if node.output not in self.layers:
            self.layers[node.output] = (self._qvalues if node.qparams else self._signs)(node, x)
        return self.layers[node.output].to(torch.float32 if node.qparams else x.dtype)

    def _signs(self, node: Node, x: Tensor) -> Tensor:
        packed = self._stored[node.output].view(BIT.word)
        bits = torch.from_numpy(unpack_bits(packed, x.shape[1])).permute(0, 3, 1, 2)
        _require_none((bits != (x >= 0)) & ~(x.abs() <= _ROUNDING * x.abs().max()), node, "input bits")
        return bits.to(torch.int8) * 2 - 1

    def _qvalues(self, node: Node, x: Tensor) -> Tensor:
        assert node.qparams
        qvalues = torch.tensor(self._stored[node.output])
        if traced_layout(node, x.shape) != "plain":
            qvalues = qvalues.movedim(-1, 1)[:, : x.shape[1]]
        rounding = rounding_of(node)
        wanted = (x - rounding.centre) / rounding.qparams.scale
        slack = _ROUNDING * wanted.nan_to_num(0, 0, 0).abs().max()
        _require_none(
            (qvalues - (wanted + node.zero).clamp(LOW, HIGH)).abs() > 0.5 + slack, node, "int8 values"
        )
        return qvalues


def _require_none(wrong: Tensor, node: Node, what: str) -> None:
    if wrong.any():
        raise EdgepackError(
            f"{node.layer}: {int(wrong.sum())} of its {wrong.numel()} {what} differ from PyTorch's by more "
            f"than rounding; {REMEDY}"
        )
