"""Read .onnx files into a graph. This needs the optional `onnx` package."""

import ast
import heapq
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from graphlib import TopologicalSorter
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from torch import Tensor

from edgepack.graph.builder import Builder
from edgepack.graph.discrete import typed_input
from edgepack.graph.graph import Graph, Shape
from edgepack.graph.names import LayerNames
from edgepack.graph.vocabulary import MAX_BYTES, MAX_ELEMENTS, Unsupported, require
from edgepack.graph.writer import FAULTS, Unknown, Value
from edgepack.importers import onnx_discrete, onnx_recurrent, onnx_reference
from edgepack.importers.ends import Ends
from edgepack.importers.onnx_check import Checker
from edgepack.importers.onnx_quantised import MOVES, as_qdq, dequantise_fixed, quantise_fixed, target_type
from edgepack.importers.onnx_rule import Attrs
from edgepack.importers.onnx_rules import RESIZES, RULES, apply_rule, require_known
from edgepack.importers.onnx_types import ROW_BY_ROW, TYPES, operand_type, require_exact, result_type
from edgepack.importers.quantisation import Quantisation
from edgepack.importers.shapes import fix_input_shapes, stated_shapes
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

# Beyond the rules, these are computed when all their inputs are known: mostly arithmetic on shapes.
_FOLDABLE = re.compile("Constant|ConstantOfShape|Range|Sin|Cos|ReduceProd")
_DATA_DEPENDENT = ("NonZero", "Compress", "Unique", "Loop", "Scan")
_UNCHECKED = {*onnx_discrete.RULES, *onnx_recurrent.RULES}
"""These operators are not checked, since `Checker`'s noise in shrunken shapes is no valid input for them."""
_WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "PRelu")


def read_graph(
    path: Path, shapes: Sequence[Shape] | None = None, outputs: Sequence[str] = ()
) -> tuple[Graph, bool, dict[str, str]]:
    """Return the graph, whether its first input is bytes, and the metadata. `shapes` fixes dynamic axes."""
    try:
        require(path.stat().st_size <= MAX_BYTES, "it is over the limit of 2 GiB")
        model = onnx.load(path, format="protobuf", load_external_data=False)
        require(model.graph.node, "it holds no graph")
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        importer = _Importer(model, path, outputs)
        graph = importer.run(shapes, metadata)
        return graph, importer.types.get(graph.inputs[0]) == torch.uint8, metadata
    except OSError as error:
        raise EdgepackError(
            f"cannot read {error.filename or path}: {error.strerror}; check the path"
        ) from error
    except (DecodeError, onnx.checker.ValidationError, MemoryError, *FAULTS) as error:
        raise EdgepackError(
            f"cannot read {path} as an ONNX model: {error}. "
            "Export it again, and keep any external data beside it."
        ) from error


def _sizes(value: Any) -> list[int | None]:
    return [axis.dim_value if axis.dim_value > 0 else None for axis in value.type.tensor_type.shape.dim]


def _to_tensor(array: Any) -> Tensor:
    array = np.asarray(array)
    return torch.from_numpy(np.array(array, dtype=None if array.dtype.kind in "iub" else np.float32))


def _attribute(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _scope(node: Any) -> str:
    """Return the path of the PyTorch module that made a node, where the exporter recorded it."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and len(entry.value) < 4096:
            with suppress(ValueError, SyntaxError, LookupError, TypeError):
                return str(ast.literal_eval(entry.value)[-2])
    if not node.name.startswith("/"):
        return ""
    # /layer1/layer1.0/conv1/Conv: a numbered child repeats the end of its parent's path.
    path: list[str] = []
    for level in node.name.split("/")[1:-1]:
        parts = level.split(".")
        shared = next((n for n in range(len(parts) - 1, 0, -1) if path[-n:] == parts[:n]), 0)
        path += parts[shared:]
    return ".".join(path)


def _branches(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for branch in _branches(node):
            yield from _all_nodes(branch)


def _read_by(node: Any) -> set[str]:
    """Return the names that a node reads, with those that its branches read from around them."""
    names = set(node.input)
    for branch in _branches(node):
        names.update((value.name for value in branch.output), *map(_read_by, branch.node))
    return names


def _in_order(nodes: Sequence[Any]) -> list[Any]:
    """Sort each node after those that it reads, and otherwise as in the file, where casts may come last."""
    writers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sorter = TopologicalSorter(
        {i: {writers[x] for x in _read_by(n) - set(n.output) if x in writers} for i, n in enumerate(nodes)}
    )
    sorter.prepare()
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        ordered.append(nodes[ready[0]])
        sorter.done(heapq.heappop(ready))
    return ordered


class _Importer:
    def __init__(self, model: Any, path: Path, outputs: Sequence[str]) -> None:
        self.model, self.path = model, path
        self.builder = Builder()
        self.ends = Ends(self.builder, outputs)
        self.values: dict[str, Any] = {"": None}
        self.types: dict[str, torch.dtype] = {}
        """It holds the types of the values that are computed when the model runs."""
        self.qparams: dict[str, Quantisation] = {}
        """It holds the parameters of the integers that are kept as the real values that they stand for."""
        self.varying: set[str] = set()
        """These values depend on the values of an input."""
        self.dequantised: set[str] = set()
        self.owners: dict[str, object] = {}
        self.elements = 0
        self.opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=1)
        self.checker = Checker(self.opset)
        self.names = LayerNames(set(map(_scope, _all_nodes(model.graph))))
        self.declared = {value.name: _sizes(value) for value in model.graph.value_info}

    def run(self, shapes: Sequence[Shape] | None, metadata: Mapping[str, str]) -> Graph:
        graph, builder = self.model.graph, self.builder
        self.store(graph)
        inputs = self.inputs(shapes)
        refusals = [("an input of an unknown type", v.name) for v in inputs if v.name not in self.types]
        declared = {value.name: _sizes(value) for value in inputs}
        fixed = fix_input_shapes(declared, shapes or stated_shapes(declared, metadata), refusals)
        builder.layer = "input"
        for name, shape in fixed.items():
            if shape is not None and name in self.types:
                self.values[name] = typed_input(builder, shape, self.types[name])
        for refusal, where in refusals:
            builder.refuse(refusal, where)
            self.ends.can_cut = False
        outputs = self.walk(graph)
        for name, content in self.values.items():
            self.ends.name(name, content, own=True)
        return self.ends.finish(outputs, str(self.path), (list(fixed), [v.name for v in graph.output]))

    def store(self, graph: Any) -> None:
        self.elements += sum(abs(prod(t.dims)) for t in graph.initializer)
        require(self.elements <= MAX_ELEMENTS, "its weights are over 2 GiB")
        for stored in graph.initializer:
            # onnx refuses external data that lies outside the model's folder.
            tensor = _to_tensor(onnx.numpy_helper.to_array(stored, str(self.path.parent)))
            self.values[stored.name] = self.stored(stored.name, tensor)

    def inputs(self, shapes: Sequence[Shape] | None) -> list[Any]:
        """Return the inputs. Unread ones stay only if they are floats of known shape, or are in `shapes`."""
        graph, wanted = self.model.graph, set(self.ends.wanted)
        inputs = [value for value in graph.input if value.name not in self.values]
        for value in inputs:
            self.values[value.name] = Unknown()
            self.varying.add(value.name)
            if (kind := value.type.tensor_type.elem_type) in TYPES:
                self.types[value.name] = TYPES[kind]
        nodes = _in_order(graph.node)
        by_values = wanted and wanted <= {name for node in nodes for name in node.output}
        read = wanted if by_values else {value.name for value in graph.output}
        for node in reversed(nodes):
            if not read.isdisjoint(node.output):
                read |= _read_by(node)

        def stays(value: Any) -> bool:
            plain = self.types.get(value.name) == torch.float32 and None not in _sizes(value)[1:]
            return value.name in read or (len(shapes) == len(inputs) if shapes else plain)

        kept = list(filter(stays, inputs)) or inputs
        if left := [value.name for value in inputs if value not in kept]:
            note(f"Nothing reads the input {', '.join(left)}, so the model goes without it.")
        return kept

    def walk(self, graph: Any) -> list[Any]:
        builder = self.builder
        for node in (part for whole in _in_order(graph.node) for part in as_qdq(whole, self.opset)):
            try:
                results = self.execute(node)
            except FAULTS as error:
                builder.refuse_call(node.op_type, error)
                results = [builder.guess(self.declared.get(name)) for name in node.output]
            for index, name in enumerate(node.output):
                if name:
                    self.values[name] = (
                        results[index] if index < len(results) else builder.withheld(node.op_type)
                    )
            written = [self.values[name] for name in node.output if name]
            self.ends.follow([self.values.get(name) for name in sorted(_read_by(node))], written)
            if written and isinstance(written[0], Value | Unknown):
                self.ends.name(builder.layer, written[0])
        return [self.read(value.name) for value in graph.output]

    def branch(self, node: Any, attrs: Attrs, condition: Any) -> list[Any]:
        """Translate an `If` whose condition follows from shapes and constants as the branch that it takes."""
        if isinstance(condition, Unknown):
            return [Unknown() for _ in node.output]
        require(isinstance(condition, Tensor), "a dynamic branch: it depends on the input's values")
        taken = attrs["then_branch" if condition else "else_branch"]
        self.store(taken)
        results = self.walk(taken)
        for name, inner in zip(node.output, taken.output, strict=True):
            self.types[name] = self.dtype(inner.name)
            if inner.name in self.varying:
                self.varying.add(name)
        return results

    def read(self, name: str) -> Any:
        content = self.builder.use(self.values[name])
        return self.qparams[name].integers(self.builder, content) if name in self.qparams else content

    def quantise_or_dequantise(self, node: Any, attrs: Attrs) -> Any:
        builder, source, target = self.builder, node.input[0], node.output[0]
        x, scale, zero = (builder.use(self.values[name]) for name in [*node.input, ""][:3])
        if any(isinstance(each, Unknown) for each in (x, scale, zero)):
            return Unknown()
        fixed = not any(isinstance(each, Value) for each in (x, scale, zero))
        if node.op_type == "QuantizeLinear":
            dtype = target_type(attrs, zero, self.dtype(attrs["like"]) if "like" in attrs else torch.uint8)
            if fixed:
                return builder.derived(x, quantise_fixed(attrs, x, scale, zero, dtype))
            qparams = Quantisation.of(scale, zero, dtype)
            builder.layer = builder.producers[x.name].layer if x.name in builder.producers else "input"
            result = qparams.onto(builder, x)
            self.qparams[target], self.types[target] = qparams, dtype
            return result
        if fixed:
            real = builder.in_steps(dequantise_fixed(attrs, x, scale, zero), scale)
            self.dequantised.add(target)
            return self.stored((builder.name_of(x) or target).removesuffix("_quantized"), real)
        qparams = Quantisation.of(scale, zero, self.dtype(source))
        return x if self.qparams.get(source) == qparams else qparams.real(builder, self.read(source))

    def dtype(self, name: str) -> torch.dtype:
        content = self.values[name]
        return content.dtype if isinstance(content, Tensor) else self.types.get(name, torch.float32)

    def name_layer(self, node: Any) -> str:
        # The weight's name comes first: a convolution fused with its batch norm may carry the latter's scope.
        if node.op_type in _WEIGHTED and len(node.input) > 1:
            dequantised = (
                self.builder.name_of(self.values[node.input[1]])
                if node.input[1] in self.dequantised
                else None
            )
            if (weight := dequantised or node.input[1]).endswith(".weight"):
                return weight.removesuffix(".weight")
        scope = _scope(node)
        own_name = not scope and node.name and not node.name.startswith(("/", "node_"))
        return self.names.of(scope, node.name if own_name else node.op_type.lower())

    def execute(self, node: Any) -> list[Any]:
        builder, op = self.builder, node.op_type
        builder.layer = node.name or op
        require(all(name in self.values for name in node.input), "it reads a value that nothing has written")
        attrs = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        standard = node.domain in ("", "ai.onnx")
        if standard and op == "If":
            return self.branch(node, attrs, *map(self.read, node.input))
        varies = op not in ("Shape", "Size") and not self.varying.isdisjoint(node.input)
        if varies:
            self.varying.update(filter(None, node.output))
        if op in ("QuantizeLinear", "DequantizeLinear") and (standard or node.domain == "com.microsoft"):
            return [self.quantise_or_dequantise(node, attrs)]
        qparams = self.qparams.get(node.input[0]) if standard and node.input else None
        inputs = [self.read(name) for name in node.input[1:]]
        if qparams and op == "Clip" and not any(isinstance(each, Value | Unknown) for each in inputs):
            self.qparams[node.output[0]], self.types[node.output[0]] = qparams, qparams.dtype
            return [qparams.clipped(builder, self.values[node.input[0]], inputs)]
        same_type = qparams and op == "Cast" and TYPES.get(attrs.get("to", 0)) == qparams.dtype
        stays_quantised = (
            qparams and (op in MOVES or same_type) and not any(isinstance(x, Value | Unknown) for x in inputs)
        )
        inputs[:0] = [self.values[name] if stays_quantised else self.read(name) for name in node.input[:1]]
        foldable = standard and (op in RULES or (not varies and _FOLDABLE.fullmatch(op)))
        if foldable and any(isinstance(x, Unknown) for x in inputs):
            return [Unknown() for _ in node.output]
        fixed = bool(foldable) and not any(isinstance(x, Value) for x in inputs)
        if fixed and op in RESIZES and onnx_reference.leaves_gaps(attrs):
            fixed, inputs[0] = False, builder.value(inputs[0])
        if not fixed and op not in ("Shape", "Size", "CastLike"):
            builder.layer = self.name_layer(node)
        if not fixed and (not standard or op not in RULES):
            raise Unsupported("a dynamic shape or branch" if op in _DATA_DEPENDENT else "")
        outputs = max((index + 1 for index, name in enumerate(node.output) if name), default=1)
        require_known(op, attrs, len(inputs), outputs, self.opset, fixed)
        if fixed and op == "Identity":
            return [self.stored(node.output[0], builder.derived(inputs[0], inputs[0].detach()))]
        if fixed and op not in ("Shape", "Size"):
            return self.fold(node, attrs, inputs)
        if op in _WEIGHTED:
            inputs = self.untied(node, inputs)
        types = list(map(self.dtype, node.input))
        require_exact(op, attrs, types)
        if any(map(builder.is_filled_up, inputs)):
            require(op in ROW_BY_ROW, "a dynamic shape: it follows a non-maximum suppression")
        results = apply_rule(
            builder, op, attrs, inputs, self.opset, len(node.output), operand_type(op, types)
        )
        made = {name: result_type(op, attrs, types, index) for index, name in enumerate(node.output) if name}
        self.types.update(made)
        if qparams and stays_quantised and isinstance(results[0], Value):
            self.qparams.update(dict.fromkeys(list(made)[: len(results)], qparams))
        varied = [dtype for dtype, x in zip(types, inputs, strict=True) if isinstance(x, Value)]
        floats = all(dtype.is_floating_point for dtype in (*varied, *made.values()))
        if isinstance(results[0], Value) and floats and op not in _UNCHECKED:
            self.checker.check(op, attrs, inputs, results)
        return results

    def stored(self, name: str, tensor: Tensor) -> Tensor:
        return self.builder.label(tensor, name, trainable=name.endswith(("weight", "bias")))

    def untied(self, node: Any, inputs: list[Any]) -> list[Any]:
        """Untie equal vectors that an exporter stored once, such as zero biases, so they train apart."""
        owner = tuple(node.input[1:]) if node.op_type in ("Conv", "ConvTranspose", "Gemm") else node.output[0]
        return [
            x.detach()
            if isinstance(x, Tensor)
            and x.ndim == 1
            and self.owners.setdefault(name, (owner, i)) != (owner, i)
            else x
            for i, (name, x) in enumerate(zip(node.input, inputs, strict=True))
        ]

    def fold(self, node: Any, attrs: Attrs, inputs: list[Any]) -> list[Tensor]:
        if node.op_type in ("ConstantOfShape", "Expand", "Tile"):
            require(prod(inputs[-1].tolist()) <= MAX_ELEMENTS, "its result is too large")
        require(not any(a.t.external_data for a in node.attribute), "its value is stored externally")
        arrays = [None if x is None else x.numpy() for x in inputs]
        computed = onnx_reference.evaluate(node.op_type, attrs, arrays, self.opset, len(node.output))
        results = [_to_tensor(result) for result in computed]
        if node.op_type in ("Transpose", "Reshape", "Unsqueeze", "Squeeze", "Cast"):
            self.builder.derived(inputs[0], results[0])
        return results
