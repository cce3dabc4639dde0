"""Recurrent layers over a fixed length, written out step by step. Gates are in PyTorch's order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.vocabulary import require
from edgepack.graph.writer import Operand, Value

MAX_STEPS = 512
"""The length is limited since each step becomes code of its own."""


@dataclass(frozen=True)
class Cell:
    kind: str
    """This is lstm, gru, tanh or relu; or `reset_first` for a GRU that resets before the product."""
    suffix: str
    """This tells the cell's linear layers from those of the other cells."""
    input_weight: Tensor
    state_weight: Tensor
    input_bias: Tensor | None = None
    state_bias: Tensor | None = None


def _linear(b: Builder, name: str, weight: Tensor, bias: Tensor | None) -> Callable[[Value], Value]:
    """Return a function that applies one linear layer, which keeps one copy of its weights."""
    layer, tensors = f"{b.layer}.{name}", {"weight": weight, "bias": bias}
    for role, tensor in tensors.items():
        require(tensor is None or isinstance(tensor, Tensor), f"its {role} is computed from the input")
        if tensor is not None and not b.name_of(tensor):
            b.label(tensor, f"{layer}.{role}", True)

    def apply(x: Value) -> Value:
        outer, b.layer = b.layer, layer
        y = b.emit("linear", x, tensors=tensors)
        b.layer = outer
        return y

    return apply


def _stepper(b: Builder, cell: Cell) -> Callable[..., list[Value]]:
    """Return a function from a step's share of the gates, and the state, to the next state."""
    weight, bias, size = cell.state_weight, cell.state_bias, cell.state_weight.shape[1]
    if cell.kind == "reset_first":
        candidate = _linear(b, f"hn{cell.suffix}", weight[-size:], None if bias is None else bias[-size:])
        weight, bias = weight[:-size], None if bias is None else bias[:-size]
    from_state = _linear(b, f"hh{cell.suffix}", weight, bias)

    def lstm(x: Value, h: Value, c: Value) -> list[Value]:
        gates = b.split(b.emit("add", x, from_state(h)), 2, size)
        enter, keep, new, show = map(b.emit, ("sigmoid", "sigmoid", "tanh", "sigmoid"), gates)
        c = b.emit("add", b.emit("mul", keep, c), b.emit("mul", enter, new))
        return [b.emit("mul", show, b.emit("tanh", c)), c]

    def gru(x: Value, h: Value) -> list[Value]:
        xs, hs = b.split(x, 2, size), b.split(from_state(h), 2, size)
        reset, keep = (b.emit("sigmoid", b.emit("add", xs[i], hs[i])) for i in range(2))
        past = b.emit("mul", reset, hs[2]) if cell.kind == "gru" else candidate(b.emit("mul", reset, h))
        new = b.emit("tanh", b.emit("add", xs[2], past))
        return [b.emit("add", new, b.emit("mul", keep, b.emit("sub", h, new)))]

    def plain(x: Value, h: Value) -> list[Value]:
        total = b.emit("add", x, from_state(h))
        return [b.emit("tanh", total) if cell.kind == "tanh" else b.clamp(total, 0, None)]

    return lstm if cell.kind == "lstm" else plain if cell.kind in ("tanh", "relu") else gru


def recur(
    b: Builder, cell: Cell, x: Value, state: Sequence[Operand], backwards: bool = False
) -> tuple[Value, list[Value]]:
    """Return each step's output, and the last state. x is [steps, batch, n]; a state is [1, batch, m]."""
    require(x.ndim == 3, f"its input {list(x.shape)} is not a batch of sequences")
    require(
        x.shape[0] <= MAX_STEPS, f"it has over {MAX_STEPS} steps; feed it in parts, and pass the state on"
    )
    shares = b.split(_linear(b, f"ih{cell.suffix}", cell.input_weight, cell.input_bias)(x), 0, 1)
    step, order = _stepper(b, cell), -1 if backwards else 1
    current = [b.expand(part, (1, x.shape[1], cell.state_weight.shape[1])) for part in state]
    outputs = []
    for share in shares[::order]:
        current = step(share, *current)
        outputs.append(current[0])
    return b.concat(outputs[::order], 0), current
