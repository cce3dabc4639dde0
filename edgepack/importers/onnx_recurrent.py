"""Translate ONNX's recurrent layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.recurrent import Cell, recur
from edgepack.graph.vocabulary import require
from edgepack.graph.writer import Value
from edgepack.importers.onnx_rule import Attrs, Rule, option

_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}
"""This gives the place in ONNX of each of PyTorch's gates."""
_KINDS = {"sigmoid tanh tanh": "lstm", "sigmoid tanh": "gru", "tanh": "tanh", "relu": "relu"}
_USUAL = {"LSTM": [b"Sigmoid", b"Tanh", b"Tanh"], "GRU": [b"Sigmoid", b"Tanh"], "RNN": [b"Tanh"]}


def _recurrent(
    op: str, b: Builder, a: Attrs, x: Value, from_input: Tensor, from_state: Tensor, *inputs: Any
) -> list[Value]:
    bias, lengths, *rest = (*inputs, *[None] * 5)[:5]
    stored = (from_input, from_state, bias, rest[2])
    require(not any(isinstance(each, Value) for each in stored), "its weights are computed from the input")
    require(rest[2] is None or not rest[2].any(), "peepholes are not supported")
    layout, direction, width = a.get("layout", 0), a.get("direction", "forward"), len(_USUAL[op])
    x = b.transpose(b.value(x), 0, layout)
    require(set(option({}, "lengths", lengths, [])) <= {x.shape[0]}, "its sequences differ in length")
    require(len(from_input) == 1 + (direction == "bidirectional"), "its weights do not fit its direction")
    states = [
        0 if each is None else b.transpose(b.value(each), 0, layout) for each in rest[: 1 + (op == "LSTM")]
    ]

    def reordered(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (len(_GATES[op]), -1))[_GATES[op]].flatten(0, 1)

    sequences, last = [], []
    for number in range(len(from_input)):
        activations = a.get("activations", _USUAL[op] * 2)[number * width :][:width]
        kind = _KINDS.get(b" ".join(activations).decode().lower(), "")
        require(kind and len(activations) == width, "its activations are not the usual ones")
        kind = "reset_first" if kind == "gru" and not a.get("linear_before_reset") else kind
        tensors = [
            from_input[number],
            from_state[number],
            *(() if bias is None else torch.chunk(bias[number], 2)),
        ]
        first = [b.slice(s, 0, number, number + 1) if isinstance(s, Value) else s for s in states]
        backwards = direction == "reverse" or number == 1
        cell = Cell(kind, "_reverse" if number else "", *map(reordered, tensors))
        sequence, final = recur(b, cell, x, first, backwards)
        sequences.append(b.unsqueeze(sequence, 1))
        last.append(final)
    whole = b.permute(b.concat(sequences, 1), [2, 0, 1, 3] if layout else range(4))
    return [whole, *(b.transpose(b.concat(part, 0), 0, layout) for part in zip(*last, strict=True))]


_SHARED = "hidden_size activations direction=forward|reverse|bidirectional layout=0|1"
RULES = {
    op: Rule(partial(_recurrent, op), f"{_SHARED} {own}", 7)
    for op, own in {"LSTM": "input_forget=0", "GRU": "linear_before_reset", "RNN": ""}.items()
}
