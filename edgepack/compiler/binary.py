"""From binary layers to kernels on packed bits, with batch norm and sign folded into thresholds."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from edgepack.compiler.epilogue import find_epilogue
from edgepack.compiler.relax import Var
from edgepack.compiler.steps import Constant, Step
from edgepack.compiler.values import Values
from edgepack.graph.affine import affine_of
from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.ops import run_node
from edgepack.graph.vocabulary import Trait, having
from edgepack.kernels.conv.binary import MAX_PRODUCTS, BinaryConv, PackSigns, words
from edgepack.kernels.schedules import Chain, choose_kernel
from edgepack.kernels.stages import Conv
from edgepack.util.dtype import BIT, FLOAT32
from edgepack.util.errors import EdgepackError


def check_widths(graph: Graph) -> None:
    for node in graph.nodes:
        if (
            node.op == "binary_conv2d"
            and (products := graph.tensors[node.tensors["weight"]][0].numel()) > MAX_PRODUCTS
        ):
            raise EdgepackError(
                f"{node.layer}: each output of this binary layer sums {products} products, and the limit is "
                f"{MAX_PRODUCTS}; split its input channels between two layers"
            )


def only_signs_matter(values: Values, name: str) -> bool:
    return name not in values.graph.outputs and all(
        node.op == "binary_conv2d" for node in values.graph.consumers[name]
    )


def _bits_shape(values: Values, name: str) -> tuple[int, ...]:
    batch, channels, height, width = values.graph.shapes[name]
    return batch, height, width, words(channels)


def lower_signs(values: Values, node: Node, name: str) -> Var:
    """Pack the signs of `name`. `node` is the batch norm that makes it, or the layer that reads it."""
    batch, channels, height, width = values.graph.shapes[name]
    source = node.inputs[0]
    affine = affine_of(values.graph, node, source) or (np.ones(channels), np.zeros(channels))
    kernel = PackSigns(values.core, batch * height * width, channels)
    operands = [values.image(source), Constant(partial(kernel.constants, *affine))]
    bits = values.function.call(Step(kernel, "layout", [node]), operands, _bits_shape(values, name), BIT)
    values.define(name, "bits", bits)
    return bits


def _path_to_signs(values: Values, name: str) -> list[Node] | None:
    """Return the nodes from a value to the next binary layers, if each treats a channel's elements alike."""
    path = []
    while not only_signs_matter(values, name):
        node = values.graph.sole_consumer(name)
        if node is None or not (
            node.op in (*having(Trait.POINTWISE), "prelu") or affine_of(values.graph, node, name)
        ):
            return None
        path.append(node)
        name = node.output
    return path


def _thresholds(
    values: Values, node: Node, path: list[Node], products: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return, for each channel, whether to negate its filter, and the least sum that then sets its bit.

    They are read off PyTorch's own result for every possible sum. The result is None if some channel's bit is
    no step.
    """
    sums = torch.arange(-products, products + 1, dtype=torch.float32)
    x = (values.graph.tensors[node.tensors["scale"]].reshape(-1, 1) * sums)[None, :, :, None]
    for each in path:
        operands = [
            torch.from_numpy(values.constants[name]) if name in values.constants else x
            for name in each.inputs
        ]
        x = run_node(values.graph, each, *operands)
    bits = (x[0, :, :, 0] >= 0).numpy()
    if ((bits[:, 1:] != bits[:, :-1]).sum(axis=1) > 1).any():
        return None
    return bits[:, 0] & ~bits[:, -1], products + 1 - bits.sum(axis=1)


def lower_binary(values: Values, node: Node, lower: Callable[[Node], None]) -> None:
    weight, shape = values.array(node, "weight"), values.graph.shapes[node.inputs[0]]
    bits = values.get(node.inputs[0], "bits")
    if bits is None:
        bits = lower_signs(values, node, node.inputs[0])
    window = form_of(values.graph, node).window
    conv = Conv(window, shape[1], words(shape[1]), len(weight), dtype=BIT, out_dtype=BIT)
    path = _path_to_signs(values, node.output)
    residual: Var = "zeros"
    if path is not None and (found := _thresholds(values, node, path, weight[0].size)):
        nodes, weight = [node, *path], weight ^ found[0][:, None, None, None]
        table = partial(BinaryConv.thresholds, least=found[1])
        form, out_shape = "bits", _bits_shape(values, node.output)
    else:
        after = find_epilogue(values, node, lower)
        nodes, scale = [node, *after.nodes], values.array(node, "scale").ravel() * after.scale
        conv = replace(
            conv, out_dtype=FLOAT32, residual=after.residual is not None, activation=after.activation
        )
        slopes = None
        if not after.activation and (prelu := values.graph.sole_consumer(after.output, "prelu")):
            conv, slopes = replace(conv, slopes=True), np.resize(values.array(prelu, "weight"), len(weight))
            nodes.append(prelu)
        table = partial(BinaryConv.scales, scale=scale, shift=after.shift, slopes=slopes)
        residual = values.image(after.residual) if after.residual else residual
        form, out_shape = "image", values.image_shape(values.graph.shapes[node.output])
    kernel, _ = choose_kernel(values.core, Chain(shape[0], (conv,)))
    (stage,) = kernel.stages
    assert isinstance(stage, BinaryConv)
    constants = Constant(partial(stage.pack, weight)), Constant(partial(table, stage, weight))
    step, operands = Step(kernel, "conv", nodes, dtype=BIT, trace=0), [bits, residual, "zeros", *constants]
    values.fuse(nodes)
    values.define(nodes[-1].output, form, values.function.call(step, operands, out_shape, conv.out_dtype))
