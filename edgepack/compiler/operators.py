"""Every operator but the convolutions: its layout, and the kernel or definition that computes it."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tvm import tirx

from edgepack.compiler.binary import lower_signs, only_signs_matter
from edgepack.compiler.indexing import ELEMENTWISE, lower_chooser
from edgepack.compiler.relax import Var, shape_of
from edgepack.compiler.steps import Step
from edgepack.compiler.values import Origin, Values, nchw
from edgepack.graph.affine import affine_of
from edgepack.graph.graph import Node, Shape
from edgepack.graph.ops import resize_taps
from edgepack.graph.vocabulary import Trait, having
from edgepack.graph.window import Window
from edgepack.kernels.codegen.activations import Activation, VectorMath
from edgepack.kernels.codegen.builder import Expr
from edgepack.kernels.depthwise.window import AveragePool, MaxPool
from edgepack.kernels.ops import computes
from edgepack.kernels.ops.mean import FloatMean
from edgepack.kernels.schedules import single_kernel
from edgepack.nn.indexing import CHOOSERS
from edgepack.util.dtype import FLOAT16

_IMAGE_AXES = {0: 0, 2: 1, 3: 2}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}
_MAX_POOL_TAPS = 32
"""The pooling kernel unrolls a window at most this wide."""


class Operators:
    """Each operator, or family of operators, has a method here that lowers it."""

    def __init__(self, values: Values) -> None:
        self.values, self.shapes, self.core = values, values.graph.shapes, values.core
        self.block = values.core.channel_block

    def lower(self, node: Node) -> None:
        families: dict[str, Callable[[Node], None]] = {
            **dict.fromkeys(having(Trait.POINTWISE), self.activation),
            **dict.fromkeys(having(Trait.BROADCASTS), self.arithmetic),
            **dict.fromkeys(having(Trait.REDUCES), self.reduction),
            **dict.fromkeys(("max_pool2d", "avg_pool2d"), self.pool),
            **dict.fromkeys(("adaptive_max_pool2d", "adaptive_avg_pool2d"), self.adaptive_pool),
            "log_softmax": self.softmax,
            **{op: partial(self._pointwise, function=function) for op, function in ELEMENTWISE.items()},
            **dict.fromkeys(CHOOSERS, partial(lower_chooser, self.values)),
        }
        (families.get(node.op) or getattr(self, node.op))(node)

    def _shape(self, node: Node, layout: str) -> Shape:
        shape = self.shapes[node.output]
        return self.values.image_shape(shape, node.dtype) if layout == "image" else shape or (1,)

    def _define(self, node: Node, layout: str, definition: Callable[..., Any], *operands: Var) -> None:
        """Define the node's output by `definition`, which takes the output's shape, then the operands."""
        shape, function = self._shape(node, layout), self.values.function
        var = function.compute(node, lambda *tensors: definition(shape, *tensors), *operands)
        self.values.define(node.output, layout, function.view(var, shape))

    def _read(self, name: str, layout: str) -> Var:
        return self.values.image(name) if layout == "image" else self.values.plain(name)

    def _layout(self, node: Node, axes: Sequence[int] = ()) -> str:
        """Return the layout for an operator along `axes`: "image", if an input is one and the axes allow."""
        fits = len(self.shapes[node.inputs[0]]) == 4 and 1 not in axes
        return "image" if fits and any(map(self.values.is_image, node.inputs)) else "plain"

    def _moves_channels(self, node: Node, axis: int) -> bool:
        return axis == 1 and any(map(self.values.is_image, node.inputs))

    # Pointwise

    def _pointwise(self, node: Node, function: Callable[..., Expr], *arrays: np.ndarray) -> None:
        """Map a function of the node's inputs and of `arrays`, which have one entry a channel."""
        values, rank = self.values, len(self.shapes[node.output])
        constants = [values.constants.get(name) for name in node.inputs]
        constants += [array.reshape([-1] + [1] * (rank - 2)) for array in arrays]
        variables = [name for name in node.inputs if name not in values.constants]
        is_image = any(map(values.is_image, variables)) and all(
            len(self.shapes[v]) == rank for v in variables
        )
        operands, one_channel = [], []
        for name, constant in zip([*node.inputs, *[""] * len(arrays)], constants, strict=True):
            if constant is None:
                operands.append(self._read(name, "image" if is_image else "plain"))
            else:
                shaped = constant.reshape((1,) * (max(rank, 1) - constant.ndim) + constant.shape)
                operands.append((values.image_constant if is_image else values.function.constant)(shaped))
            one_channel.append(
                is_image and constant is None and self.shapes[name][1] < self.shapes[node.output][1]
            )
        layout = "image" if is_image else "plain"
        self._define(
            node, layout, lambda shape, *x: computes.pointwise(shape, function, x, one_channel), *operands
        )

    def activation(self, node: Node) -> None:
        self._pointwise(
            node, partial(self.values.function.activations.apply, Activation.of(node.op, node.attrs))
        )

    def arithmetic(self, node: Node) -> None:
        divisor = self.values.constants.get(node.inputs[1]) if node.op == "div" else None
        if divisor is not None and divisor.size == 1 and 1e-30 < abs(divisor.item()) < 1e30:
            self._pointwise(node, lambda x, _: x * (1 / divisor.item()))  # ARMv7 has no vector division
        else:
            self._pointwise(node, _ARITHMETIC.get(node.op) or getattr(VectorMath(self.core), node.op))

    def expand(self, node: Node) -> None:
        self._pointwise(node, lambda x: x)

    def batch_norm(self, node: Node) -> None:
        if only_signs_matter(self.values, node.output):
            lower_signs(self.values, node, node.output)
        else:
            affine = affine_of(self.values.graph, node, node.inputs[0])
            assert affine
            self._pointwise(node, lambda x, scale, shift: x * scale + shift, *affine)

    def prelu(self, node: Node) -> None:
        self._pointwise(
            node, lambda x, slope: tirx.Select(x >= 0.0, x, x * slope), self.values.array(node, "weight")
        )

    # Moving data

    def reshape(self, node: Node) -> None:
        values, name = self.values, node.inputs[0]
        before, after = self.shapes[name], self.shapes[node.output]
        if values.is_image(name) and len(after) in (2, 4) and nchw(before) == nchw(after):
            values.define(node.output, "image", values.image(name))
        elif not (values.is_image(name) and self._shuffle_channels(node)):
            values.define(node.output, "plain", values.function.view(values.plain(name), after or (1,)))

    def _shuffle_channels(self, split: Node) -> bool:
        """Take a reshape, permute and reshape that only reorder the channels, if that is what follows."""
        values, shape, grouped = self.values, self.shapes[split.inputs[0]], self.shapes[split.output]
        swap = values.graph.sole_consumer(split.output, "permute")
        join = swap and values.graph.sole_consumer(swap.output, "reshape")
        if not (swap and join and self.shapes[join.output] == shape):
            return False
        axes = list(swap.attrs["axes"])
        if len(grouped) < 3 or axes != [0, 2, 1, *range(3, len(grouped))]:
            return False
        if (grouped[0], grouped[1] * grouped[2]) != shape[:2]:
            return False
        origins = values.origins(split.inputs[0])
        values.fuse([split, swap])
        values.rearrange(
            join.output, [origins[i] for i in np.arange(shape[1]).reshape(grouped[1:3]).T.ravel()]
        )
        return True

    def permute(self, node: Node) -> None:
        values, name, axes = self.values, node.inputs[0], list(node.attrs["axes"])
        shape = self.shapes[node.output]
        if axes == [0, 2, 3, 1] and values.is_image(name):
            image = values.image(name)
            padded = values.function.view(image, (*shape[:3], self.core.padded(shape[3], node.dtype)))
            if shape_of(padded) == shape:
                values.define(node.output, "plain", padded)
            else:
                self._define(
                    node, "plain", lambda shape, x: computes.strided_slice(x, shape, 3, 0, 1), padded
                )
        elif axes == [0, 3, 1, 2] and shape[1] % self.core.block(node.dtype) == 0:
            values.define(
                node.output,
                "image",
                values.function.view(values.plain(name), values.image_shape(shape, node.dtype)),
            )
        elif axes == [0, 3, 1, 2] and shape[1] == 3 and shape[2] * shape[3] > 1:
            values.define(node.output, "tight", values.plain(name))  # A photograph, as a stem reads it.
        else:
            self._define(
                node, "plain", lambda shape, x: computes.permute(x, shape, axes or [0]), values.plain(name)
            )

    def slice(self, node: Node) -> None:
        axis, start, step = (node.attrs[name] for name in ("axis", "start", "step"))
        if self._moves_channels(node, axis):
            origins = self.values.origins(node.inputs[0])
            self.values.rearrange(node.output, origins[start::step][: self.shapes[node.output][1]])
            return
        layout = self._layout(node, [axis])
        axis = _IMAGE_AXES[axis] if layout == "image" else axis
        source = self._read(node.inputs[0], layout)
        self._define(
            node, layout, lambda shape, x: computes.strided_slice(x, shape, axis, start, step), source
        )

    def concat(self, node: Node) -> None:
        axis = node.attrs["axis"]
        if self._moves_channels(node, axis):
            self.values.rearrange(
                node.output, [each for name in node.inputs for each in self.values.origins(name)]
            )
            return
        layout = self._layout(node, [axis])
        axis = _IMAGE_AXES[axis] if layout == "image" else axis
        parts = [self._read(name, layout) for name in node.inputs]
        self._define(node, layout, lambda shape, *parts: computes.concat(parts, shape, axis), *parts)

    def pad(self, node: Node) -> None:
        before, after, mode, value = (node.attrs[name] for name in ("before", "after", "mode", "value"))
        axes = [axis for axis, amounts in enumerate(zip(before, after, strict=True)) if any(amounts)]
        if axes == [1] and mode == "constant" and value == node.zero and self._moves_channels(node, 1):
            origins = dict(enumerate(self.values.origins(node.inputs[0]), before[1]))
            self.values.rearrange(node.output, [origins.get(i) for i in range(self.shapes[node.output][1])])
            return
        layout = self._layout(node, axes)
        before = [before[0], *before[2:], 0, 0] if layout == "image" else before
        source = self._read(node.inputs[0], layout)
        self._define(
            node, layout, lambda shape, x: computes.pad(x, shape, before, mode, value or 0.0), source
        )

    def pixel_shuffle(self, node: Node) -> None:
        factor, channels = node.attrs["factor"], self.shapes[node.output][1]
        batch, _, height, width = self.shapes[node.inputs[0]]
        phases, origins = factor[0] * factor[1], self.values.origins(node.inputs[0])
        spare: list[Origin] = [None] * (self.core.padded(channels, node.dtype) - channels)
        by_phase = [origin for phase in range(phases) for origin in origins[phase::phases] + spare]
        source = self.values.gather(node, by_phase, (batch, height, width))
        self._define(node, "image", lambda shape, x: computes.depth_to_space(x, shape, factor), source)

    def pixel_unshuffle(self, node: Node) -> None:
        values, factor, name = self.values, node.attrs["factor"], node.inputs[0]
        batch, _, height, width = self.shapes[node.output]
        channels, (source, pitch) = self.shapes[name][1], values.pixels(name)
        blocks = values.function.view(source, (batch, height, factor, width, factor * pitch))
        shape = (batch, height, width, factor, factor * pitch)
        moved = values.function.compute(node, lambda x: computes.permute(x, shape, [0, 1, 3, 2, 4]), blocks)
        phases = f"{node.output}\0phases"
        values.declare(phases, (batch, factor * factor * pitch, height, width), node)
        values.define(phases, "tight", moved)
        values.rearrange(
            node.output, [(phases, i * pitch + c) for c in range(channels) for i in range(factor**2)]
        )

    def resize(self, node: Node) -> None:
        places = [self._resize_table(node, axis) for axis in (0, 1)]
        down, across = (
            len(each) / size for each, size in zip(places, self.shapes[node.inputs[0]][2:], strict=True)
        )
        if all(
            zoom.is_integer() and np.array_equal(each, np.arange(len(each))[:, None] // zoom)
            for each, zoom in zip(places, (down, across), strict=True)
        ):
            self.values.zoom(node.output, node.inputs[0], (int(down), int(across)))
            return
        tables = list(map(self.values.function.constant, places))
        image = self.values.image(node.inputs[0])
        self._define(node, "image", lambda shape, x, *at: computes.resize(x, shape, at), image, *tables)

    def _resize_table(self, node: Node, axis: int) -> np.ndarray:
        """Return a row for each output along an axis: its first input, and the weights of several."""
        size, resized = (self.shapes[name][2 + axis] for name in (node.inputs[0], node.output))
        first, weights = (each.float().numpy() for each in resize_taps(node.attrs, axis, size, resized))
        return np.column_stack([first, weights] if weights.shape[1] > 1 else [first])

    # Reductions

    def reduction(self, node: Node) -> None:
        axes = list(node.attrs["axes"]) or [0]
        keeps_channels = node.attrs["keepdim"] or sorted(axes) == [2, 3]
        layout = self._layout(node, axes) if keeps_channels else "plain"
        axes = [_IMAGE_AXES[axis] for axis in axes] if layout == "image" else axes
        if layout == "image" and sorted(axes) == [1, 2]:
            self._reduce_pixels(node, node.op)
            return
        source = self._read(node.inputs[0], layout)
        self._define(node, layout, lambda _, x: computes.reduce(x, node.op, axes, self.block), source)

    def _reduce_pixels(self, node: Node, op: str) -> None:
        (batch, channels, height, width), image = (
            self.shapes[node.inputs[0]],
            self.values.image(node.inputs[0]),
        )
        if op == "mean":
            kernel = FloatMean(self.core, batch, height * width, self.core.padded(channels))
            self.values.call(Step(kernel, "pool", [node]), [image], node.output)
        else:
            self._define(node, "image", lambda _, x: computes.reduce(x, op, [1, 2], self.block), image)

    def softmax(self, node: Node) -> None:
        axis, logarithm = node.attrs["axis"], node.op == "log_softmax"
        source = self.values.plain(node.inputs[0])
        exp = partial(self.values.function.activations.apply, Activation("exp"))
        self._define(
            node, "plain", lambda _, x: computes.softmax(x, axis, logarithm, self.block, exp), source
        )

    def matmul(self, node: Node) -> None:
        a, b = (self.shapes[name] for name in node.inputs)
        a, b = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
        shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
        operands = map(self.values.function.view, map(self.values.plain, node.inputs), (a, b))
        self._define(node, "plain", lambda _, a, b: computes.matmul(a, b, shape), *operands)

    def pool(self, node: Node) -> None:
        size, out = self.shapes[node.inputs[0]][2:], self.shapes[node.output][2:]
        given = Window.of(node.attrs, size, node.attrs["kernel"])
        # With ceil_mode the last window may reach past the padding.
        top, left, bottom, right = given.padding
        bottom = max(bottom, given.extent(0, out[0]) - size[0] - top)
        right = max(right, given.extent(1, out[1]) - size[1] - left)
        window = replace(given, padding=(top, left, bottom, right))
        if given.kernel == size and not any(window.padding) and not node.attrs.get("divisor"):
            self.adaptive_pool(node)
        else:
            self._slide(node, window)

    def _slide(self, node: Node, window: Window) -> None:
        halves = self.values.get(node.inputs[0], "half") if "max" in node.op else None
        dtype, attrs = node.dtype if halves is None else FLOAT16, node.attrs
        layer = self.core, window, self.core.padded(self.shapes[node.output][1], dtype)
        counted = tuple(attrs["padding"]) if attrs.get("count_include_pad") else (0, 0, 0, 0)
        stage = (
            MaxPool(*layer, dtype=dtype)
            if "max" in node.op
            else AveragePool(*layer, counted, attrs.get("divisor"))
        )
        step = Step(single_kernel(stage, self.shapes[node.output][0]), "pool", [node], dtype=dtype)
        source = self.values.image(node.inputs[0]) if halves is None else halves
        self.values.call(step, [source, *["zeros"] * 4], node.output, halves is not None)

    def adaptive_pool(self, node: Node) -> None:
        (height, width), (rows, columns) = self.shapes[node.inputs[0]][2:], self.shapes[node.output][2:]
        op, image = "amax" if "max" in node.op else "mean", self.values.image(node.inputs[0])
        kernel = (height // rows, width // columns)
        if (rows, columns) == (height, width):
            self.values.define(node.output, "image", image)
        elif rows == columns == 1:
            self._reduce_pixels(node, op)
        elif height % rows or width % columns or kernel[1] > _MAX_POOL_TAPS:
            self._define(node, "image", lambda shape, x: computes.adaptive_pool(x, shape, op), image)
        else:
            self._slide(node, Window((height, width), kernel, kernel))
