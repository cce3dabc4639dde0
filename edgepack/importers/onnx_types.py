"""Track ONNX's integer and boolean values, which a graph holds as floats where that changes no result."""

from collections.abc import Sequence

import onnx
import torch

from edgepack.graph.vocabulary import require
from edgepack.importers import onnx_discrete
from edgepack.importers.onnx_rule import Attrs

_P = onnx.TensorProto
TYPES = {
    **dict.fromkeys((_P.FLOAT, _P.FLOAT16, _P.DOUBLE), torch.float32),
    **{_P.BOOL: torch.bool, _P.UINT8: torch.uint8, _P.INT8: torch.int8, _P.INT16: torch.int16},
    **{_P.INT32: torch.int32, _P.INT64: torch.int64},
}

_TESTS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal", "IsNaN")
RESHAPING = (
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Identity"),
    *("Shape", "Size"),
)
PICKING = ("MaxPool", "DepthToSpace", "SpaceToDepth")
_MOVING = (*RESHAPING, "Expand", "Tile", "GatherElements", "GatherND", "Concat", "Pad", "Cast", "CastLike")
_WRAPPING = ("Add", "Sub", "Mul", "Neg", "Abs", "ReduceSum")
_EXACT = (*PICKING, "Div", "Max", "Min", "Clip", "Relu", "ReduceMax", "ReduceMin")
ROW_BY_ROW = (*_MOVING, *_TESTS, "Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Clip", "Where", "Sigmoid")
"""These operators may follow a non-maximum suppression, as its padding rows stay out of the real ones."""


def operand_type(op: str, types: Sequence[torch.dtype]) -> torch.dtype:
    return types[1] if op == "Where" else types[0]


def require_exact(op: str, a: Attrs, types: Sequence[torch.dtype]) -> None:
    dtype = operand_type(op, types)
    require(op != "CastLike" or types[1].is_floating_point, "it casts to integers; use Cast")
    if not dtype.is_floating_point:
        nearest = op == "Resize" and a.get("mode", "nearest") == "nearest"
        exact = op in (*_MOVING, *_EXACT, *onnx_discrete.RULES) or (op in _WRAPPING and dtype.itemsize >= 4)
        require(exact or nearest, f"it computes in {str(dtype).removeprefix('torch.')}; cast to float first")


def result_type(op: str, a: Attrs, types: Sequence[torch.dtype], index: int) -> torch.dtype:
    if op in ("ArgMax", "ArgMin", "NonMaxSuppression") or (op, index) == ("TopK", 1):
        return torch.int64
    if op in ("Cast", "CastLike"):
        return TYPES[a["to"]] if op == "Cast" else types[1]
    return torch.bool if op in _TESTS else operand_type(op, types)
