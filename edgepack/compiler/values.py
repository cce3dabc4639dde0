"""The graph's values, each in whichever layouts its consumers ask for.

    plain   PyTorch's own shape and order
    image   `[N, H, W, vectors, lanes]`, for values of rank 4, and of rank 2 as 1x1 images. The padding
            channels hold anything: no kernel lets them reach a real channel
    tight   `[N, H, W, C]`, for a photograph that a stem reads
    bits    `[N, H, W, words]`, the signs alone

A value that only rearranges the channels of others waits as a list of origins, so that a concatenation, a
shuffle and a split in a row cost one pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edgepack.compiler.relax import Operands, RelaxFunction, Var
from edgepack.compiler.steps import Step
from edgepack.graph.graph import Graph, Node, Shape
from edgepack.hardware.core import Core, ceil_div
from edgepack.kernels.layout import GatherChannels, Transpose

Origin = tuple[str, int] | None
"""A value and one of its channels, or None for zero."""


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
        self._done = set(self.constants)

    def array(self, node: Node, role: str) -> np.ndarray:
        return self.graph.tensors[node.tensors[role]].detach().numpy()

    def declare(self, name: str, shape: Shape, node: Node) -> None:
        """A value inside a node, of the type of its output."""
        self.graph.shapes[name], self.graph.producers[name] = shape, node

    def is_done(self, name: str) -> bool:
        """Whether the value is computed, or was fused away."""
        return name in self._done

    def fuse(self, nodes: Sequence[Node]) -> None:
        self._done.update(node.output for node in nodes)

    def define(self, name: str, layout: str, var: Var) -> None:
        self._layouts[name][layout] = var
        self._done.add(name)

    def call(self, step: Step, operands: Operands, name: str) -> None:
        """Define a value as the image that a kernel writes."""
        shape, dtype = self.image_shape(self.graph.shapes[name]), self.graph.dtype(name)
        self.define(name, "image", self.function.call(step, operands, shape, dtype))

    def get(self, name: str, layout: str) -> Var | None:
        return self._layouts[name].get(layout)

    def is_image(self, name: str) -> bool:
        return "image" in self._layouts[name] or name in self._origins

    def origins(self, name: str) -> list[Origin]:
        if name in self._origins and "image" not in self._layouts[name]:
            return self._origins[name]
        return [(name, channel) for channel in range(self.graph.shapes[name][1])]

    def rearrange(self, name: str, origins: list[Origin]) -> None:
        self._origins[name] = origins
        self._done.add(name)

    def image_shape(self, shape: Shape) -> Shape:
        batch, channels, height, width = nchw(shape)
        return batch, height, width, ceil_div(channels, self.core.channel_block), self.core.channel_block

    def image_constant(self, array: np.ndarray) -> Var:
        """From an array of rank 4 or 2. One channel stays one, and broadcasts."""
        pixels = array.reshape(nchw(array.shape)).transpose(0, 2, 3, 1)
        if pixels.shape[3] == 1:
            return self.function.constant(pixels[..., None])
        padded = np.pad(pixels, [(0, 0)] * 3 + [(0, -pixels.shape[3] % self.core.channel_block)], mode="edge")
        return self.function.constant(padded.reshape(self.image_shape(array.shape)))

    def plain(self, name: str) -> Var:
        """A scalar has the shape (1,)."""
        if "plain" not in self._layouts[name]:
            shape = self.graph.shapes[name] or (1,)
            if name in self.constants:
                var = self.function.constant(self.constants[name].reshape(shape), self.graph.dtype(name))
            else:
                var = self._transposed(name, self.image(name), shape, to_image=False)
            self.define(name, "plain", var)
        return self._layouts[name]["plain"]

    def image(self, name: str) -> Var:
        if "image" not in self._layouts[name]:
            shape = self.image_shape(self.graph.shapes[name])
            if name in self._origins:
                var = self.gather(self.graph.producers[name], self._origins[name], shape[:3])
            else:
                var = self._transposed(name, self.plain(name), shape, to_image=True)
            self.define(name, "image", var)
        return self._layouts[name]["image"]

    def pixels(self, name: str) -> tuple[Var, int]:
        """The value channels-last, in the cheapest layout, and the pitch of its pixels."""
        batch, channels, height, width = nchw(self.graph.shapes[name])
        if not self.is_image(name) and "tight" in self._layouts[name]:
            return self._layouts[name]["tight"], channels
        if not self.is_image(name) and (height * width == 1 or channels == 1):
            return self.plain(name), channels
        if self.is_image(name) or channels > 3:
            return self.image(name), self.core.padded(channels)
        shape = (batch, height, width, channels)
        self.define(name, "tight", self._transposed(name, self.plain(name), shape, to_image=True))
        return self._layouts[name]["tight"], channels

    def _transposed(self, name: str, var: Var, shape: Shape, to_image: bool) -> Var:
        batch, channels, height, width = nchw(self.graph.shapes[name])
        pitch = channels if to_image and len(shape) == 4 else self.core.padded(channels)
        if height * width == 1 and (pitch == channels or (batch == 1 and not to_image)):
            return self.function.view(var, shape)
        kernel = Transpose(self.core, batch, channels, height * width, pitch, to_image)
        node = self.graph.producers.get(name) or self.graph.consumers[name][0]
        label = (
            "input" if name in self.graph.inputs else "output" if name in self.graph.outputs else node.layer
        )
        return self.function.call(
            Step(kernel, "layout", [replace(node, layer=label)]), [var], shape, self.graph.dtype(name)
        )

    def gather(self, node: Node, origins: list[Origin], size: Shape) -> Var:
        """An image of `size` (batch, height, width) with these channels."""
        lanes = self.core.channel_block
        names = list(dict.fromkeys(origin[0] for origin in origins if origin))
        sources = [self.pixels(name) for name in names]
        numbered = [origin and (names.index(origin[0]), origin[1]) for origin in origins]
        pitches = tuple(pitch for _, pitch in sources)
        padded = (*numbered, *[None] * (-len(origins) % lanes))
        kernel = GatherChannels(self.core, size[0] * size[1] * size[2], pitches, padded)
        shape = (*size, len(padded) // lanes, lanes)
        return self.function.call(Step(kernel, "layout", [node]), [v for v, _ in sources], shape, node.dtype)
