"""The graph's values, each in whichever layouts its consumers ask for.

    plain   PyTorch's own shape and order
    image   `[N, H, W, vectors, lanes]`, for values of rank 4, and of rank 2 as 1x1 images. The padding
            channels hold anything: no kernel lets them reach a real channel
    tight   `[N, H, W, C]`, for a photograph that a stem reads
    half    an image in float16, on a core that computes in it; `tight half` is a photograph's
    bits    `[N, H, W, words]`, the signs alone

A value that only rearranges the channels of others, or repeats their pixels, waits as a list of origins. So a
concatenation, a shuffle and a split in a row cost one pass, and none if a 1x1 layer gathers them as it reads.
A conversion between float32 and int8 waits too, to be part of any change of layout.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from math import prod

import numpy as np

from edgepack.compiler.preludes import Prelude
from edgepack.compiler.relax import Operands, RelaxFunction, Var, shape_of
from edgepack.compiler.steps import Step
from edgepack.compiler.trace import is_traced, rounding_of, traced_layout
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.hardware.core import Core, Pair, ceil_div
from edgepack.kernels.codegen.kernel import Kernel
from edgepack.kernels.ops.gather import Gather, Source
from edgepack.kernels.ops.layout import Transpose
from edgepack.kernels.ops.quantised import Convert
from edgepack.kernels.schedules import single_kernel
from edgepack.nn.integer import QuantParams
from edgepack.util.dtype import FLOAT16, FLOAT32, INT8, DType

Origin = tuple[str, int] | None
"""An origin is a value and one of its channels, or None for zero."""


def nchw(shape: Shape) -> Shape:
    return (*shape, 1, 1)[:4]


class Values:
    def __init__(self, graph: Graph, core: Core, function: RelaxFunction) -> None:
        self.graph, self.core, self.function = graph, core, function
        self.constants = {
            node.output: self.array(node, "value") for node in graph.nodes if node.op == "constant"
        }
        self._layouts: dict[str, dict[str, Var]] = defaultdict(dict)
        self._origins: dict[str, list[Origin]] = {}
        self._zoomed: dict[str, tuple[str, Pair]] = {}
        self._deferred: dict[str, Prelude] = {}
        self._conversions: set[str] = set()
        self._done = set(self.constants)

    def array(self, node: Node, role: str) -> np.ndarray:
        return self.graph.tensors[node.tensors[role]].detach().numpy()

    def declare(self, name: str, shape: Shape, node: Node) -> None:
        """Declare a value inside a node, with the type of the node's output."""
        self.graph.shapes[name], self.graph.producers[name] = shape, node

    def is_done(self, name: str) -> bool:
        """Return whether the value is computed, or was fused away."""
        return name in self._done

    def fuse(self, nodes: Sequence[Node]) -> None:
        self._done.update(node.output for node in nodes)

    def define(self, name: str, layout: str, var: Var) -> None:
        self._layouts[name][layout] = var
        self._done.add(name)

    def call(self, step: Step, operands: Operands, name: str, in_halves: bool = False) -> None:
        """Define a value as the image that a kernel writes."""
        layout = "half" if in_halves else "image"
        var = self.function.call(step, operands, self._shape(name, layout), self._dtype(name, layout))
        self.define(name, layout, var)

    def call_by_planes(self, step: Step, operands: Operands, name: str, count: int, in_halves: bool) -> None:
        """Define a value as the `count` images that a kernel writes, each with a run of its channels."""
        (batch, channels, *size), layout = self.graph.shapes[name], "half" if in_halves else "image"
        names = [f"{name}\0plane {index}" for index in range(count)]
        for each in names:
            self.declare(each, (batch, channels // count, *size), self.graph.producers[name])
        shape, dtype = self._shape(names[0], layout), self._dtype(name, layout)
        for each, var in zip(
            names, self.function.call_for_several(step, operands, shape, dtype, count), strict=True
        ):
            self.define(each, layout, var)
        self.rearrange(name, [origin for each in names for origin in self.origins(each)])

    def get(self, name: str, layout: str) -> Var | None:
        return self._layouts[name].get(layout)

    def is_image(self, name: str) -> bool:
        if self._waits(name):
            return self.is_image(self.graph.producers[name].inputs[0])
        return (
            not self._layouts[name].keys().isdisjoint(("image", "half"))
            or name in self._origins
            or name in self._deferred
        )

    def convert(self, node: Node) -> None:
        """Let a conversion wait, unless it is traced: then its order and layout follow from the graph."""
        self._conversions.add(node.output)
        self._done.add(node.output)
        if is_traced(self.graph, node):
            self._converted(node.output, traced_layout(node, self.graph.shapes[node.output]))

    def can_write(self, node: Node, layout: str) -> bool:
        """Return whether a kernel may now take over a `quantise`. The trace is in the graph's order."""
        earlier = takewhile(lambda each: each is not node, self.graph.nodes)
        is_next = all(self.is_done(each.output) for each in earlier if is_traced(self.graph, each))
        return is_next and traced_layout(node, self.graph.shapes[node.output]) == layout

    def origins(self, name: str) -> list[Origin]:
        if name in self._origins and "image" not in self._layouts[name]:
            return self._origins[name]
        return [(name, channel) for channel in range(self.graph.shapes[name][1])]

    def rearrange(self, name: str, origins: list[Origin]) -> None:
        first = origins[0][0] if origins[0] else name
        is_whole = self.graph.shapes[first] == self.graph.shapes[name] and origins == self.origins(first)
        if is_whole and not self._layouts[first].keys().isdisjoint(("image", "half")):
            self._layouts[name] = self._layouts[first]
        else:
            self._origins[name] = origins
        self._done.add(name)

    def defer(self, name: str, prelude: Prelude) -> None:
        """Define an image by a stage, which runs inside the layer that alone reads it, if it can."""
        self._deferred[name] = prelude
        self._done.add(name)
        if not self.graph.sole_consumer(name):
            self.image(name)

    def deferred(self, name: str) -> Prelude | None:
        """Return the stage that `defer` gave a value, if it has not run yet."""
        return None if self._layouts[name] else self._deferred.get(name)

    def zoom(self, name: str, source: str, factors: Pair) -> None:
        """Define a value as the image `source` with each pixel repeated so often down and across."""
        self._zoomed[name] = source, factors
        self.rearrange(name, self.origins(name))

    def image_shape(self, shape: Shape, dtype: DType = FLOAT32) -> Shape:
        (batch, channels, height, width), block = nchw(shape), self.core.block(dtype)
        return batch, height, width, ceil_div(channels, block), block

    def image_constant(self, array: np.ndarray) -> Var:
        """Make an image of an array of rank 4 or 2. One channel stays one, and broadcasts."""
        pixels = array.reshape(nchw(array.shape)).transpose(0, 2, 3, 1)
        if pixels.shape[3] == 1:
            return self.function.constant(pixels[..., None])
        padded = np.pad(pixels, [(0, 0)] * 3 + [(0, -pixels.shape[3] % self.core.channel_block)], mode="edge")
        return self.function.constant(padded.reshape(self.image_shape(array.shape)))

    def _waits(self, name: str) -> bool:
        return name in self._conversions and not self._layouts[name]

    def _shape(self, name: str, layout: str) -> Shape:
        shape = self.graph.shapes[name]
        if "tight" in layout:
            return tuple(nchw(shape)[axis] for axis in (0, 2, 3, 1))
        return shape or (1,) if layout == "plain" else self.image_shape(shape, self._dtype(name, layout))

    def _dtype(self, name: str, layout: str) -> DType:
        return FLOAT16 if "half" in layout else self.graph.dtype(name)

    def plain(self, name: str) -> Var:
        """Return the value in PyTorch's layout, in which a scalar has the shape (1,)."""
        if self._waits(name):
            self._converted(name, "plain")
        if "plain" not in self._layouts[name]:
            if name in self.constants:
                array = self.constants[name].reshape(self._shape(name, "plain"))
                var = self.function.constant(array, self.graph.dtype(name))
            else:
                var = self._transposed(name, self.pixels(name)[0], "plain")
            self.define(name, "plain", var)
        return self._layouts[name]["plain"]

    def image(self, name: str) -> Var:
        if self._waits(name):
            self._converted(name, "image")
        if "image" not in self._layouts[name]:
            if prelude := self.prelude(name, self.graph.dtype(name)):
                var = self._alone(self.graph.producers[name], prelude, self._shape(name, "image"))
            elif "half" in self._layouts[name]:
                var = self._cast(name, self._layouts[name]["half"], "image")
            else:
                var = self._transposed(name, self.plain(name), "image")
            self.define(name, "image", var)
        return self._layouts[name]["image"]

    def halves(self, name: str, may_be_tight: bool = False) -> tuple[Var, int]:
        """Return the value channels-last in float16, and the pitch of its pixels."""
        channels = self.graph.shapes[name][1]
        is_tight = may_be_tight and channels <= 3 and not self.is_image(name)
        layout = "tight half" if is_tight else "half"
        if prelude := self.prelude(name, FLOAT16):
            self.define(
                name, layout, self._alone(self.graph.producers[name], prelude, self._shape(name, layout))
            )
        if layout not in self._layouts[name]:
            self.define(name, layout, self._cast(name, self.pixels(name)[0], layout))
        return self._layouts[name][layout], channels if is_tight else self.core.padded(channels, FLOAT16)

    def _cast(self, name: str, var: Var, layout: str) -> Var:
        batch, _, height, width = nchw(self.graph.shapes[name])
        return self._convert(name, var, layout, None, batch * height * width)

    def pitch(self, name: str) -> int:
        """Return the elements from one pixel to the next in the layout that `pixels` gives."""
        _, channels, height, width = nchw(self.graph.shapes[name])
        is_tight = "tight" in self._layouts[name] or height * width == 1 or channels <= 3
        return (
            channels
            if is_tight and not self.is_image(name)
            else self.core.padded(channels, self.graph.dtype(name))
        )

    def pixels(self, name: str) -> tuple[Var, int]:
        """Return the value channels-last, in the cheapest layout, and the pitch of its pixels."""
        (_, channels, height, width), pitch = nchw(self.graph.shapes[name]), self.pitch(name)
        if not self.is_image(name) and "tight" in self._layouts[name]:
            return self._layouts[name]["tight"], pitch
        if not self.is_image(name) and (height * width == 1 or channels == 1):
            return self.plain(name), pitch
        if self.is_image(name) or channels > 3:
            return self.image(name), pitch
        if self._waits(name):
            self._converted(name, "tight")
        if "tight" not in self._layouts[name]:
            self.define(name, "tight", self._transposed(name, self.plain(name), "tight"))
        return self._layouts[name]["tight"], pitch

    def _converted(self, name: str, layout: str) -> None:
        """Define a waiting value in this layout; or, if no one kernel can, in the layout of its source."""
        node, graph = self.graph.producers[name], self.graph
        source, to_int8 = node.inputs[0], node.qparams is not None
        qparams = node.qparams or graph.producers[source].qparams
        assert qparams
        is_image, shape = self.is_image(source), nchw(graph.shapes[name])
        if node.attrs.get("as_rows"):
            own = rounding_of(node)
            layout, var = (
                "plain",
                self._convert(name, self.plain(source), "plain", own.qparams, 1, own.centre),
            )
        elif layout != "plain" and not is_image and to_int8:
            var = self._transposed(name, self.plain(source), layout, qparams)
        elif layout == "plain" and is_image and not to_int8:
            var = self._transposed(name, self.image(source), layout, qparams)
        elif is_image:
            layout = "image" if layout == "plain" else layout
            var = self._convert(name, self.image(source), layout, qparams, shape[0] * prod(shape[2:]))
        else:
            layout = "plain"
            var = self._convert(name, self.plain(source), layout, qparams, 1)
        self.define(name, layout, var)

    def _convert(
        self, name: str, var: Var, layout: str, qparams: QuantParams | None, pixels: int, centre: float = 0
    ) -> Var:
        before, after = (prod(shape) // pixels for shape in (shape_of(var), self._shape(name, layout)))
        sizes = (pixels * after, 1, 1) if before == after else (pixels, after, before)
        narrows = self._dtype(name, layout) != FLOAT32
        return self._moved(
            name, Convert(self.core, *sizes[:2], qparams, narrows, sizes[2], centre), var, layout
        )

    def _transposed(self, name: str, var: Var, layout: str, qparams: QuantParams | None = None) -> Var:
        """Transpose the value to this layout. With `qparams`, it is quantised or dequantised too."""
        (batch, channels, height, width), to_image = nchw(self.graph.shapes[name]), layout != "plain"
        shape = self._shape(name, layout)
        pitch = prod(shape if to_image else shape_of(var)) // (batch * height * width)
        if height * width == 1 and qparams:
            return self._convert(name, var, layout, qparams, batch)
        if height * width == 1 and (pitch == channels or (batch == 1 and not to_image)):
            return self.function.view(var, shape)
        dtype = INT8 if qparams else self.graph.dtype(name)
        kernel = Transpose(self.core, batch, channels, height * width, pitch, to_image, dtype, qparams)
        return self._moved(name, kernel, var, layout)

    def _moved(self, name: str, kernel: Kernel, var: Var, layout: str) -> Var:
        node = self.graph.producers.get(name) or self.graph.consumers[name][0]
        label = (
            "input" if name in self.graph.inputs else "output" if name in self.graph.outputs else node.layer
        )
        trace = -1 if self._waits(name) and is_traced(self.graph, node) else None
        step = Step(kernel, "layout", [replace(node, layer=label)], trace=trace)
        return self.function.call(step, [var], self._shape(name, layout), self._dtype(name, layout))

    def gather(self, node: Node, origins: list[Origin], size: Shape) -> Var:
        """Gather these channels into an image of `size`: batch, height and width."""
        shape = self.image_shape((size[0], len(origins), *size[1:]), node.dtype)
        return self._alone(node, self._gathering(node, origins, size, node.dtype), shape)

    def prelude(self, name: str, dtype: DType) -> Prelude | None:
        """Return the stage that makes a value, if that still waits. It makes halves only of halves."""
        if self._layouts[name]:
            return None
        if name not in self._origins:
            deferred = self.deferred(name)
            return deferred if deferred and deferred.stage.out_dtype == dtype else None
        origins = self._origins[name]
        names = {self.unzoomed(origin[0])[0] for origin in origins if origin}
        if dtype == FLOAT16 and not all(self.get(each, "half") is not None for each in names):
            return None
        return self._gathering(self.graph.producers[name], origins, self._shape(name, "image")[:3], dtype)

    def unzoomed(self, name: str) -> tuple[str, Pair]:
        """Return the value whose pixels this one repeats, and how often; or else this one itself."""
        return (name, (1, 1)) if self._layouts[name] else self._zoomed.get(name, (name, (1, 1)))

    def _gathering(self, node: Node, origins: list[Origin], size: Shape, dtype: DType) -> Prelude:
        names = list(dict.fromkeys(origin[0] for origin in origins if origin))
        read = self.halves if dtype == FLOAT16 else self.pixels
        found = [(*read(source), zoom) for source, zoom in map(self.unzoomed, names)]
        numbered = [origin and (names.index(origin[0]), origin[1]) for origin in origins]
        padded = (*numbered, *[None] * (-len(origins) % self.core.block(dtype)))
        sources = tuple(Source(pitch, zoom) for _, pitch, zoom in found)
        stage = Gather(self.core, prod(size), size[2], sources, padded, dtype, node.zero * (None in origins))
        return Prelude(stage, [var for var, *_ in found])

    def _alone(self, node: Node, prelude: Prelude, shape: Shape) -> Var:
        kernel, dtype = single_kernel(prelude.stage, 1), prelude.stage.out_dtype
        step = (
            Step(kernel, "other", [node], dtype=dtype) if prelude.computes else Step(kernel, "layout", [node])
        )
        return self.function.call(step, prelude.alone, shape, dtype)
