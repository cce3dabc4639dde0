"""Translate ATen's recurrent layers and cells. `aten_rules.py` says what a rule is."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.recurrent import Cell, recur
from edgepack.graph.vocabulary import require
from edgepack.graph.writer import Operand, Value


def _parts(b: Builder, state: Operand | list[Operand]) -> list[Value]:
    return list(map(b.value, state if isinstance(state, list) else [state]))


def _layers(kind: str, b: Builder, x: Value, state: Any, weights: list[Tensor], *options: Any) -> list[Value]:
    has_bias, layers, _dropout, _training, bidirectional, batch_first = options
    directions, each = 1 + bidirectional, 2 + 2 * has_bias
    require(len(weights) == layers * directions * each, "proj_size is not supported")
    x, parts, last = b.transpose(x, 0, int(batch_first)), _parts(b, state), []
    for layer in range(layers):
        sequences = []
        for backwards in range(directions):
            number = layer * directions + backwards
            suffix = f"_l{layer}_reverse" if backwards else f"_l{layer}"
            cell = Cell(kind, suffix, *weights[number * each :][:each])
            first = [b.slice(part, 0, number, number + 1) for part in parts]
            sequence, final = recur(b, cell, x, first, bool(backwards))
            sequences.append(sequence)
            last.append(final)
        x = b.concat(sequences, 2)
    return [b.transpose(x, 0, int(batch_first)), *(b.concat(part, 0) for part in zip(*last, strict=True))]


def _cell(kind: str, b: Builder, x: Operand, state: Any, *weights: Tensor) -> list[Value]:
    _, final = recur(b, Cell(kind, "", *weights), b.unsqueeze(x, 0), _parts(b, state))
    return [b.squeeze(part, [0]) for part in final]


_KINDS = {"lstm": "lstm", "gru": "gru", "rnn_tanh": "tanh", "rnn_relu": "relu"}
RULES: dict[str, Callable[..., Any]] = {
    **{f"{name}.input": partial(_layers, kind) for name, kind in _KINDS.items()},
    **{f"{name}_cell": partial(_cell, kind) for name, kind in _KINDS.items()},
}
