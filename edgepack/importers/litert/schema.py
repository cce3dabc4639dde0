"""The tensors and operators of a .tflite file, as plain data that is checked against the file's size."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags
from tflite.utils import BUILTIN_OPCODE2NAME

from edgepack.graph.graph import Shape
from edgepack.graph.vocabulary import MAX_AXES, MAX_ELEMENTS, require
from edgepack.graph.writer import FAULTS, MAX_NODES

DAMAGE = (*FAULTS, struct.error, AssertionError, MemoryError)
"""Reading a damaged flatbuffer raises one of these."""
_NEW_CODE = 10
_MAX_NAME = 1 << 16
_SPARSEST = 1000
"""The tensors hold at most this many elements for each byte of the file."""


def _names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


_TYPES, _OPTIONS, _INDICES = map(_names, (tflite.TensorType, tflite.BuiltinOptions, tflite.SparseIndexVector))
_NUMBERS = ("float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool")


@dataclass(frozen=True, eq=False)
class FileTensor:
    name: str
    dtype: str
    sizes: tuple[int | None, ...]
    """A size is None where the file leaves it open."""
    data: np.ndarray | None
    """A constant has its stored numbers here, with the zeros of a sparse one filled in."""
    scales: np.ndarray
    zeros: np.ndarray
    axis: int
    """A tensor has no scale, one, or one for each entry of this axis."""

    @property
    def is_quantised(self) -> bool:
        return len(self.scales) > 0 and "int" in self.dtype


@dataclass(frozen=True, eq=False)
class Operator:
    name: str
    is_custom: bool
    inputs: list[FileTensor | None]
    outputs: list[FileTensor]
    table: Any = None
    custom_options: bytes = b""

    def option(self, name: str, default: Any = 0) -> Any:
        """Return an option by its accessor's name in the schema. An operator may have no options at all."""
        return default if self.table is None else getattr(self.table, name)()


@dataclass(frozen=True)
class File:
    inputs: list[FileTensor]
    outputs: list[FileTensor]
    operators: list[Operator]
    metadata: dict[str, bytes] = field(default_factory=dict)


def _listed(table: Any, name: str, most: int = MAX_NODES) -> list[Any]:
    count = getattr(table, f"{name}Length")()
    require(count <= most, f"it lists {count:,} {name.lower()}, and the limit is {most:,}")
    return list(map(getattr(table, name), range(count)))


def _vector(table: Any, name: str, dtype: str) -> np.ndarray:
    is_empty = table is None or not getattr(table, f"{name}Length")()
    return np.zeros(0, dtype) if is_empty else getattr(table, f"{name}AsNumpy")()


def _text(stored: bytes | None) -> str:
    return (stored or b"")[:_MAX_NAME].decode(errors="replace")


def _member(kind: str | None, union: Any) -> Any:
    """Return a union's table as the schema's class of this name."""
    if union is None or kind in (None, "NONE"):
        return None
    table = getattr(tflite, str(kind))()
    table.Init(union.Bytes, union.Pos)
    return table


def _dense(sparsity: Any, shape: Shape, values: np.ndarray) -> np.ndarray:
    """Fill in a sparse tensor, each of whose levels is dense or in compressed rows. Blocks add levels."""
    order, blocked = (_listed(sparsity, name, 2 * MAX_AXES) for name in ("TraversalOrder", "BlockMap"))
    levels = dict(zip(order, _listed(sparsity, "DimMetadata", 2 * MAX_AXES), strict=True))
    places = np.zeros((1, 0), np.int64)
    for level in levels.values():
        if level.Format() == tflite.DimensionType.DENSE:
            require(len(places) * level.DenseSize() <= prod(shape), "a sparse tensor exceeds its shape")
            counts, indices = level.DenseSize(), np.tile(np.arange(level.DenseSize()), len(places))
        else:
            segments, indices = (
                _vector(_member(_INDICES.get(kind), union), "Values", "int32").astype(np.int64)
                for kind, union in (
                    (level.ArraySegmentsType(), level.ArraySegments()),
                    (level.ArrayIndicesType(), level.ArrayIndices()),
                )
            )
            counts = np.diff(segments)
            require(counts.sum() == len(indices), "a sparse tensor's rows do not add up")
        places = np.column_stack([places.repeat(counts, 0), indices])
    index = dict(zip(order, places.T, strict=True))
    for inner, axis in enumerate(blocked, len(shape)):
        index[axis] = index[axis] * levels[inner].DenseSize() + index[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(index[axis] for axis in range(len(shape)))] = values
    return dense


def _tensor(stored: Any, buffer: Callable[[int], np.ndarray], spend: Callable[[int], None]) -> FileTensor:
    name, dtype = _text(stored.Name()), _TYPES.get(stored.Type(), "an unknown type").lower()
    shape, signature = (tuple(_listed(stored, each, MAX_AXES)) for each in ("Shape", "ShapeSignature"))
    require(min(shape, default=0) >= 0, f"the tensor {name!r:.80} has a negative size")
    data = None
    if dtype in _NUMBERS and (len(raw := buffer(stored.Buffer())) or stored.Sparsity() or 0 in shape):
        spend(prod(shape))
        values = raw.view(dtype) if dtype != "bool" else raw != 0
        data = _dense(stored.Sparsity(), shape, values) if stored.Sparsity() else values.reshape(shape)
    steps = stored.Quantization()
    scales, zeros = _vector(steps, "Scale", "float32"), _vector(steps, "ZeroPoint", "int64")
    if steps and steps.DetailsType():
        dtype, data = f"{dtype} in blocks", None
    sizes = tuple(None if signature[at : at + 1] == (-1,) else size for at, size in enumerate(shape))
    return FileTensor(name, dtype, sizes, data, scales, zeros, steps.QuantizedDimension() if steps else 0)


def parse(content: bytes) -> File:
    """Return a file's main graph, or raise one of `DAMAGE`."""
    require(content[4:8] == b"TFL3", "it does not begin as one does")
    model, left = tflite.Model.GetRootAs(content), min(MAX_ELEMENTS, _SPARSEST * len(content))
    require(model.SubgraphsLength(), "it holds no graph")
    graph = model.Subgraphs(0)

    def buffer(index: int) -> np.ndarray:
        require(index < model.BuffersLength(), "it refers to a buffer that it does not have")
        stored = model.Buffers(index)
        if stored.Offset() > 1:  # Newer converters put the weights after the flatbuffer.
            return np.frombuffer(content, np.uint8, stored.Size(), stored.Offset())
        return _vector(stored, "Data", "uint8")

    def spend(elements: int) -> None:
        nonlocal left
        left -= elements
        require(left >= 0, "its weights are over 2 GiB, or far more than it can hold")

    tensors = [_tensor(each, buffer, spend) for each in _listed(graph, "Tensors", 4 * MAX_NODES)]

    def at(indices: Sequence[int]) -> list[FileTensor]:
        require(all(0 <= index < len(tensors) for index in indices), "it refers to a tensor that it lacks")
        return [tensors[index] for index in indices]

    codes, operators = _listed(model, "OperatorCodes"), []
    for stored in _listed(graph, "Operators"):
        code = codes[stored.OpcodeIndex()]
        # A converter may fill in either field, and the package's `BuiltinCode` trusts the old one.
        number = max(code.DeprecatedBuiltinCode(), code._tab.GetSlot(_NEW_CODE, 0, Int32Flags))
        is_custom = number == tflite.BuiltinOperator.CUSTOM
        name = _text(code.CustomCode()) if is_custom else BUILTIN_OPCODE2NAME.get(number)
        inputs = [None if index == -1 else at([index])[0] for index in _listed(stored, "Inputs")]
        outputs = at(_listed(stored, "Outputs"))
        spend(len(inputs) + len(outputs))
        table = _member(_OPTIONS.get(stored.BuiltinOptionsType()), stored.BuiltinOptions())
        options = _vector(stored, "CustomOptions", "uint8")[:_MAX_NAME].tobytes()
        operators.append(Operator(name or f"operator {number}", is_custom, inputs, outputs, table, options))
    metadata = {
        _text(each.Name()): buffer(each.Buffer()).tobytes() for each in _listed(model, "Metadata", 64)
    }
    return File(at(_listed(graph, "Inputs")), at(_listed(graph, "Outputs")), operators, metadata)
