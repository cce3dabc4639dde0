"""Walk a .tflite file's operators, and round each result as the file's scales say."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.discrete import typed_input
from edgepack.graph.graph import Graph, Shape, channels_first
from edgepack.graph.integer.rules import only_moves
from edgepack.graph.ops import run_graph
from edgepack.graph.vocabulary import MAX_WHOLE, Unsupported, require
from edgepack.graph.writer import Unknown, Value
from edgepack.importers.ends import Ends
from edgepack.importers.litert.detection import POST_PROCESS, post_process
from edgepack.importers.litert.layout import Held, LayoutBuilder
from edgepack.importers.litert.rules import RULES, Rule
from edgepack.importers.litert.schema import DAMAGE, File, FileTensor, Operator
from edgepack.importers.quantisation import Quantisation
from edgepack.importers.shapes import fix_input_shapes

_COMPUTED = ("float32", "int32", "int64", "bool", "uint8", "int8")
_WRAPPING = ("ADD", "SUB", "MUL", "NEG", "ABS", "SUM", "MEAN", "SQUARE", "CONV_2D", "DEPTHWISE_CONV_2D")
_UNPACKING = ("DEQUANTIZE", "DENSIFY")


def quantisation_of(tensor: FileTensor) -> Quantisation | None:
    if not tensor.is_quantised:
        return None
    scales, zeros = (torch.from_numpy(each.copy()) for each in (tensor.scales, tensor.zeros))
    found = Quantisation.of(scales, zeros if len(zeros) else None, getattr(torch, tensor.dtype, torch.int32))
    limits = torch.iinfo(found.dtype)
    require(limits.min <= found.zero <= limits.max, f"its zero point is {found.zero}")
    return found


def _is_picture(shape: Shape) -> bool:
    return channels_first(shape) != shape


class Importer:
    def __init__(self, file: File, outputs: Sequence[str]) -> None:
        self.file, self.builder = file, LayoutBuilder()
        self.ends = Ends(self.builder, outputs)
        self.contents: dict[FileTensor, Held | Tensor | Unknown] = {}
        self.rounded: dict[Value, Quantisation] = {}

    def run(self, shapes: Sequence[Shape] | None, source: str) -> Graph:
        file, builder = self.file, self.builder
        refusals: list[tuple[str, str]] = []
        names = [each.name or f"input{at}" for at, each in enumerate(file.inputs)]
        declared = {name: each.sizes for name, each in zip(names, file.inputs, strict=True)}
        fixed = fix_input_shapes(declared, shapes, refusals)
        builder.layer = "input"
        for tensor, (name, shape) in zip(file.inputs, fixed.items(), strict=True):
            try:
                self.contents[tensor] = Unknown() if shape is None else self.input(tensor, shape)
            except Unsupported as error:
                self.contents[tensor] = Unknown()
                refusals.append((f"an input ({error})", name))
        for refusal, where in refusals:
            builder.refuse(refusal, where)
            self.ends.can_cut = False
        for index, operator in enumerate(file.operators):
            builder.layer = f"{'custom' if operator.is_custom else operator.name.lower()}_{index}"
            self.execute(operator)
        builder.layer = "output"
        ports = names, [each.name or f"output{at}" for at, each in enumerate(file.outputs)]
        return self.ends.finish([self.result(self.read(each)) for each in file.outputs], source, ports)

    def input(self, tensor: FileTensor, shape: Shape) -> Held:
        """Add an input. A quantised one takes the file's integers."""
        require(tensor.dtype in _COMPUTED, f"it is of {tensor.dtype}")
        if quantisation := quantisation_of(tensor):
            x = quantisation.real(self.builder, self.builder.input(shape), _is_picture(shape))
            self.rounded[x] = quantisation
            return Held.as_it_is(x)
        return Held.as_it_is(typed_input(self.builder, shape, getattr(torch, tensor.dtype)))

    def result(self, content: Any) -> Any:
        return self.builder.arranged(content) if isinstance(content, Held) else content

    def read(self, tensor: FileTensor | None) -> Any:
        if tensor is None:
            return None
        if tensor not in self.contents:
            self.contents[tensor] = self.constant(tensor)
        return self.contents[tensor]

    def constant(self, tensor: FileTensor) -> Tensor:
        if (data := tensor.data) is None:
            is_number = tensor.dtype in (*_COMPUTED, "float16")
            raise Unsupported(
                "it reads a value that nothing has written" if is_number else f"it reads {tensor.dtype}"
            )
        if not tensor.is_quantised:
            stored = torch.from_numpy(data.astype(np.float32 if "float" in tensor.dtype else np.int64))
            require(not stored.isnan().any(), "it reads a constant that is NaN")
            return stored
        count = len(tensor.scales)
        axis = (
            tensor.axis if data.ndim > 1 else 0
        )  # A depthwise layer's bias may state the axis of its weights.
        require(count == 1 or data.shape[axis : axis + 1] == (count,), "its scales do not fit its weights")
        shape = [count if at == axis else 1 for at in range(data.ndim)] if count > 1 else []
        scales = torch.from_numpy(tensor.scales.copy())
        zeros = np.broadcast_to(tensor.zeros if len(tensor.zeros) else 0, count).reshape(shape)
        whole = torch.from_numpy(np.asarray(data.astype(np.int64) - zeros, np.float32))
        return self.builder.in_steps(whole * scales.reshape(shape), scales)

    def execute(self, operator: Operator) -> None:
        builder, inputs = self.builder, []
        try:
            inputs = list(map(self.read, operator.inputs))
            results = self.apply(operator, inputs)
            require(len(results) == len(operator.outputs), f"it has {len(operator.outputs)} outputs")
        except DAMAGE as error:
            builder.refuse_call(f"{'the custom operator ' * operator.is_custom}{operator.name:.80}", error)
            guesses = (builder.guess(each.sizes or None) for each in operator.outputs)
            results = [Held.as_it_is(each) if isinstance(each, Value) else each for each in guesses]
        self.contents.update(zip(operator.outputs, results, strict=True))

        def values(contents: Sequence[Any]) -> list[Any]:
            return [each.value if isinstance(each, Held) else each for each in contents]

        self.ends.follow(values(inputs), values(results))
        for at, (tensor, content) in enumerate(zip(operator.outputs, results, strict=True)):
            layer = builder.layer if at == 0 else f"{builder.layer}:{at}"
            for name in () if isinstance(content, Tensor) else (tensor.name, layer):
                # Only a value that the model ends at is brought into the file's order.
                end = self.result(content) if name in self.ends.wanted else values([content])[0]
                self.ends.name(name, end, own=name == layer)

    def apply(self, operator: Operator, inputs: list[Any]) -> list[Any]:
        rule = ({POST_PROCESS: post_process} if operator.is_custom else RULES).get(operator.name)
        if rule is None:
            raise Unsupported()
        if any(isinstance(each, Unknown) for each in inputs):
            return [Unknown() for _ in operator.outputs]
        if not any(isinstance(each, Held) for each in inputs):
            return inputs if operator.name in _UNPACKING else self.folded(rule, operator, inputs)
        for output in operator.outputs:
            require(output.dtype in _COMPUTED, f"it gives {output.dtype}")
            is_narrow = output.dtype.endswith("int8") and not output.is_quantised
            require(not (is_narrow and operator.name in _WRAPPING), f"it computes in {output.dtype}")
        if operator.name == "CAST" and operator.inputs[0] and (own := quantisation_of(operator.inputs[0])):
            inputs = [inputs[0].like(own.integers(self.builder, inputs[0].value))]
        results = rule(self.builder, operator, *inputs)
        pairs = zip(results if isinstance(results, list) else [results], operator.outputs, strict=True)
        return [self.quantised(each, tensor) if isinstance(each, Held) else each for each, tensor in pairs]

    def quantised(self, held: Held, tensor: FileTensor) -> Held:
        if not (quantisation := quantisation_of(tensor)):
            return held
        if not self.is_rounded(held.value, quantisation):
            is_entry = held.order == (0, 1, 2, 3) and _is_picture(held.shape) and not self.rounded
            held = held.like(quantisation.onto(self.builder, held.value, is_entry))
        self.rounded[held.value] = quantisation
        return held

    def is_rounded(self, value: Value, quantisation: Quantisation) -> bool:
        """Return whether the value holds only elements of values that are rounded so."""
        waiting, seen = [value], set[Value]()
        while waiting:
            each = waiting.pop()
            node = self.builder.producers.get(each.name)
            if each in self.rounded or not (node and only_moves(node)):
                if self.rounded.get(each) != quantisation:
                    return False
            elif each not in seen:
                seen.add(each)
                waiting += self.builder.operands(node)
        return True

    def folded(self, rule: Rule, operator: Operator, inputs: list[Any]) -> list[Tensor]:
        """Compute an operator on constants, which is mostly arithmetic on shapes."""
        builder = LayoutBuilder()
        builder.input((1,))
        found = rule(builder, operator, *inputs)
        results = [builder.arranged(each) for each in (found if isinstance(found, list) else [found])]
        graph = builder.finish(results, operator.name)
        require(sum(map(prod, graph.shapes.values())) <= 4 * MAX_WHOLE, "its result is too large")
        computed = []
        for each, tensor in zip(run_graph(graph, torch.zeros(1)), operator.outputs, strict=True):
            if quantisation := quantisation_of(tensor):
                each = quantisation.qparams.dequantise(quantisation.qparams.quantise(each))
            computed.append(each if quantisation or "float" in tensor.dtype else each.long())
        return computed
