"""Translate ONNX's quantised operators. The QOperator form is rewritten in the QDQ form, and then read.

What a QuantizeLinear gives is held as the real values that its integers stand for, with their `Quantisation`.
"""

from typing import Any

import torch
from onnx import helper
from torch import Tensor

from edgepack.graph.vocabulary import require
from edgepack.graph.writer import Value
from edgepack.importers.onnx_rule import Attrs
from edgepack.importers.onnx_types import PICKING, RESHAPING, TYPES

MOVES = (*RESHAPING, *PICKING, "Resize")
"""These operators do to their first input's real values what they do to its integers."""
_PLAIN = {
    **{f"QLinear{op}": op for op in ("Conv", "MatMul", "Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax")},
    **{f"QLinear{op}": op for op in ("AveragePool", "GlobalAveragePool", "Concat")},
    "QGemm": "Gemm",
}


def as_qdq(node: Any, opset: int) -> list[Any]:
    """Return the QDQ nodes that compute the same as a QOperator node, and any other node by itself."""
    op = _PLAIN.get(node.op_type)
    if op is None or node.domain not in ("", "ai.onnx", "com.microsoft") or len(node.output) != 1:
        return [node]
    attrs = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    if attrs.pop("channels_last", 0) or (op == "Softmax" and (attrs.pop("opset", 13) < 13) != (opset < 13)):
        return [node]
    given, bias, stem = [*node.input, *[""] * 9], "", node.output[0]
    count = 2 if op in ("Conv", "MatMul", "Add", "Mul", "Gemm") else 1
    operands, target = [given[3 * i : 3 * i + 3] for i in range(count)], given[3 * count : 3 * count + 2]
    if op == "Concat":
        operands, target = [given[i : i + 3] for i in range(2, len(node.input), 3)], given[:2]
    elif op == "Conv":
        bias = given[8]
    elif op == "Gemm":
        bias, target = given[6], given[7:9]
        attrs["beta"] = attrs.get("alpha", 1.0)
    axis = -1 if op == "MatMul" or (op == "Gemm" and not attrs.get("transB")) else 0
    names = [f"{stem}/{number}" for number in range(len(operands))]
    nodes = [
        helper.make_node("DequantizeLinear", operand, [name], axis=axis)
        for operand, name in zip(operands, names, strict=True)
    ]
    if bias:
        names.append(f"{stem}/bias")
        nodes.append(helper.make_node("Mul", [operands[0][1], operands[1][1]], [f"{stem}/step"]))
        nodes.append(helper.make_node("DequantizeLinear", [bias, f"{stem}/step"], names[-1:], axis=-1))
    nodes.append(helper.make_node(op, names, [f"{stem}/real" if target[0] else stem], node.name, **attrs))
    if target[0]:
        # Where no zero point says so, the result has the type of the first operand.
        nodes.append(
            helper.make_node("QuantizeLinear", [f"{stem}/real", target[0], target[1]], [stem], node.name)
        )
        if not target[1]:
            nodes[-1].attribute.append(helper.make_attribute("like", operands[0][0]))
    return nodes


def target_type(a: Attrs, zero: Value | Tensor | None, otherwise: torch.dtype) -> torch.dtype:
    """Return the type of a QuantizeLinear's result. Types under 8 bits and 8-bit floats count as float32."""
    if isinstance(zero, Tensor):
        return zero.dtype
    return TYPES.get(a["output_dtype"], torch.float32) if a.get("output_dtype") else otherwise


def _spread(a: Attrs, x: Tensor, part: Tensor | None) -> Tensor:
    """Return a scale or a zero point, shaped to broadcast against x."""
    if part is None or part.numel() == 1:
        return torch.zeros(()) if part is None else part.reshape(()).float()
    axis = a.get("axis", 1) % x.ndim
    if block := a.get("block_size"):
        return part.float().index_select(axis, torch.arange(x.shape[axis]) // block)
    require(part.shape == x.shape[axis : axis + 1], "its scales do not fit its input")
    return part.float().view(-1, *[1] * (x.ndim - axis - 1))


def quantise_fixed(a: Attrs, x: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype) -> Tensor:
    require(not dtype.is_floating_point, "it gives neither 8-bit nor 16-bit integers")
    limits = torch.iinfo(dtype)
    qvalues = (x / _spread(a, x, scale)).round() + _spread(a, x, zero)
    return qvalues.clamp(limits.min, limits.max).to(dtype)


def dequantise_fixed(a: Attrs, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return (x.float() - _spread(a, x, zero)) * _spread(a, x, scale)
