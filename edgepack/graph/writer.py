"""Writing a graph node by node: checked shapes and named tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from edgepack.graph.forms import tensor_dtype
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.graph.names import Names
from edgepack.graph.refusals import Refusals
from edgepack.graph.stored import Stored, check_stored
from edgepack.graph.vocabulary import Unsupported, Use, check_shape, output_shape, require
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

MAX_NODES = 50_000
FAULTS = (Unsupported, RuntimeError, ArithmeticError, LookupError, TypeError, ValueError, AttributeError)
"""A rule raises these on arguments that it cannot take, which a file is free to hold."""


@dataclass(frozen=True)
class Value:
    """A value is computed when the model runs. A tensor that is known beforehand is a plain `Tensor`."""

    name: str
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        require(-self.ndim <= axis < self.ndim, f"its input {list(self.shape)} has no axis {axis}")
        return axis % self.ndim


Operand = Value | Tensor | float


@dataclass(frozen=True)
class Unknown:
    """This stands for what follows from a refused operator, or for a result that a graph cannot give.

    The latter, such as the indices of a pool, has a `refusal`, which counts only if the result is used.
    """

    refusal: str = ""
    layer: str = ""


class Writer:
    def __init__(self) -> None:
        self.layer = ""
        self.producers: dict[str, Node] = {}
        self._graph = Graph([], [], [], {}, {})
        self._keys = Names()
        self._labels: dict[int, tuple[Tensor, str, bool]] = {}
        self._refusals = Refusals()
        self._steps: dict[int, tuple[Tensor, Tensor]] = {}
        self._too_wide: dict[str, None] = {}
        self._guessed: set[str] = set()
        self._filled_up: set[str] = set()

    def refuse(self, refusal: str, layer: str | None = None) -> None:
        """Note something that cannot be imported, and go on: `finish` reports all of them together."""
        self._refusals.add(refusal, self.layer if layer is None else layer)

    def refuse_call(self, operator: str, error: Exception) -> None:
        reason = str(error).partition("\n")[0]
        self.refuse(f"{operator} ({reason})" if reason else operator)

    def forget_refusals(self) -> None:
        self._refusals = Refusals()

    def is_sound(self, content: object) -> bool:
        """Return whether the content follows from nothing that was refused."""
        return (
            content.name not in self._guessed
            if isinstance(content, Value)
            else not isinstance(content, Unknown)
        )

    def is_filled_up(self, content: object) -> bool:
        """Return whether the content follows from a `suppress`, whose last rows stand for no box."""
        return isinstance(content, Value) and content.name in self._filled_up

    def use(self, content: Any) -> Any:
        if isinstance(content, Unknown) and content.refusal:
            self.refuse(content.refusal, content.layer)
        return content

    def guess(self, shape: Sequence[Any] | None) -> Value | Unknown:
        """Go on past a refused operator from the shape that the exporter saw, to find later faults too."""
        try:
            value = Unknown() if shape is None else self.placeholder(shape)
        except Unsupported:
            return Unknown()
        self._guessed.update([value.name] if isinstance(value, Value) else [])
        return value

    def withheld(self, operator: str) -> Unknown:
        """Return a stand-in for a result beyond those that the operator's rule gave."""
        return Unknown(f"{operator} (only its first result is supported)", self.layer)

    def finish(self, outputs: Sequence[Operand], source: str, cut: str = "") -> Graph:
        """Return the graph of all that the outputs depend on, or raise one error that names every refusal.

        `cut` is the option that would end the graph before all that.
        """
        self._refusals.raise_any(source, cut)
        graph = self._graph
        if not outputs or not graph.inputs:
            raise EdgepackError(f"{source} must take at least one tensor and return at least one")
        self.layer = "output"
        for output in outputs:
            value = self.value(output)
            # Each output is a buffer of its own, written by some operator.
            if value.name in graph.inputs + graph.outputs or self.producers[value.name].op == "constant":
                value = self.emit("reshape", value, shape=value.shape)
            graph.outputs.append(value.name)
        if self._too_wide:
            note(
                f"The weights of {len(self._too_wide)} layer(s), such as {next(iter(self._too_wide))}, are "
                "not 8-bit values with a scale for each filter. They are kept exactly, in float32."
            )
        return graph.live()

    def placeholder(self, shape: Sequence[int]) -> Value:
        value = Value(f"v{len(self._graph.shapes)}", check_shape(shape))
        self._graph.shapes[value.name] = value.shape
        return value

    def input(self, shape: Sequence[int]) -> Value:
        value = self.placeholder(shape)
        self._graph.inputs.append(value.name)
        return value

    def operands(self, node: Node) -> list[Value]:
        return [Value(name, self._graph.shapes[name]) for name in node.inputs]

    def known(self, value: Value) -> Tensor | None:
        """Return the tensor behind a `constant` node's value, or None for any other value."""
        node = self.producers.get(value.name)
        if node is None or node.op != "constant":
            return None
        key = node.tensors["value"]
        return self.label(self._graph.tensors[key], key, node.attrs["trainable"])

    def label(self, tensor: Tensor, name: str, trainable: bool) -> Tensor:
        """Give a tensor the name that it has in the user's model."""
        self._labels[id(tensor)] = (tensor, name, trainable)
        return tensor

    def name_of(self, tensor: object) -> str | None:
        return self._labels[id(tensor)][1] if id(tensor) in self._labels else None

    def derived(self, original: Tensor, rearranged: Tensor) -> Tensor:
        """Give a reshaped or transposed parameter the name and the scales of the original."""
        if id(original) in self._labels and rearranged.numel() == original.numel():
            self.label(rearranged, *self._labels[id(original)][1:])
        if id(original) in self._steps:
            self.in_steps(rearranged, self._steps[id(original)][1])
        return rearranged

    def in_steps(self, tensor: Tensor, steps: Tensor) -> Tensor:
        """Say that a tensor is whole multiples of these scales, so that a layer can hold it as int8."""
        require(steps.isfinite().all(), "its scale is NaN or infinite")
        require(tensor.isfinite().all(), "its scale makes a weight NaN or infinite")
        self._steps[id(tensor)] = tensor, steps.flatten().float()
        return tensor

    def _as_stored(self, weight: Any) -> Any:
        """Return the weight as integers if it came with scales and loses nothing so, or else as it is."""
        if id(weight) not in self._steps:
            return weight
        steps = self._steps[id(weight)][1]
        if len(steps) in (1, len(weight)):
            stored = Stored.exactly(weight, steps.expand(len(weight)))
            if stored:
                if name := self.name_of(weight):
                    self.label(stored.qvalues, name, False)
                return stored
        self._too_wide[self.layer] = None
        return weight

    def _store(self, op: str, role: str, tensor: object, as_it_is: bool = False) -> str:
        if not isinstance(tensor, Tensor):
            raise Unsupported(f"its {role} is computed from the input")
        name = self.name_of(tensor)
        tensor = (
            tensor.detach() if as_it_is else tensor.detach().to(getattr(torch, tensor_dtype(op, role).array))
        )
        stored = self._graph.tensors.get(name or "")
        if name and stored is not None and stored.dtype == tensor.dtype and torch.equal(stored, tensor):
            return name
        key = self._keys.new(name or f"{self.layer}.{role}")
        self._graph.tensors[key] = tensor.clone(memory_format=torch.contiguous_format)
        return key

    def emit(
        self,
        op: str,
        *inputs: Operand,
        shape: Sequence[int] = (),
        tensors: dict[str, Any] | None = None,
        **attrs: Any,
    ) -> Value:
        require(len(self._graph.nodes) < MAX_NODES, f"the model has over {MAX_NODES:,} operators")
        values = [self.value(operand) for operand in inputs]
        keys: dict[str, str] = {}
        for role, given in (tensors or {}).items():
            given = self._as_stored(given) if role == "weight" and op in ("conv2d", "linear") else given
            if isinstance(given, Stored):
                keys |= {
                    name: self._store(op, name, t, name == role) for name, t in given.by_role(role).items()
                }
            elif given is not None:
                keys[role] = self._store(op, role, given)
        tensor_shapes = {role: tuple(self._graph.tensors[key].shape) for role, key in keys.items()}
        use = Use(op, [value.shape for value in values], attrs, tensor_shapes, tuple(shape))
        output = self.placeholder(output_shape(use))
        node = Node(op, self.layer, tuple(value.name for value in values), output.name, attrs, keys)
        check_stored(self._graph, node)
        self._graph.nodes.append(node)
        self.producers[output.name] = node
        if not self._guessed.isdisjoint(node.inputs):
            self._guessed.add(output.name)
        if op == "suppress" or not self._filled_up.isdisjoint(node.inputs):
            self._filled_up.add(output.name)
        return output

    def value(self, operand: Operand) -> Value:
        if isinstance(operand, Value):
            return operand
        tensor = operand if isinstance(operand, Tensor) else torch.tensor(float(operand))
        trainable = id(tensor) in self._labels and self._labels[id(tensor)][2]
        return self.emit("constant", tensors={"value": tensor}, trainable=trainable)
