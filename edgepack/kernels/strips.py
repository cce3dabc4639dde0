"""Kernels that work through an image in strips of rows, so that what they keep in between stays in cache.

A `Method` computes one layer on one strip, as a few passes. A `StripKernel` chains methods: the two
factors of a low-rank or basis layer, or a depthwise convolution and the 1x1 after it. Every method but the
first has a window one row high, so strips never overlap, and the map in between never leaves the scratch.

Threads either take whole strips, each with its own scratch, or, when the strips are too few to share out,
go through them together, pass by pass.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from tvm import tirx

from edgepack.graph.window import Window
from edgepack.hardware.core import Core, ceil_div, round_up
from edgepack.hardware.cost import Family, Work
from edgepack.kernels.activations import Activation
from edgepack.kernels.base import Kernel, Launch
from edgepack.kernels.builder import Builder, Expr, Ptr, within

_SYNC_INSTRUCTIONS = 3000
"""What a barrier between threads is worth."""


@dataclass(frozen=True)
class Conv:
    """A convolution on a channels-last image, then its bias, residual and activation."""

    window: Window
    in_channels: int
    in_pitch: int
    """Floats from one input pixel to the next."""
    out_channels: int
    """A multiple of the vector; in each group too, unless the convolution is depthwise."""
    groups: int = 1
    shared: bool = False
    """All groups use the same filters, as the splits of a basis layer do."""
    residual: bool = False
    activation: Activation | None = None
    unread: int = 0
    """Input channels of the shared filters beyond those that this layer reads."""

    @property
    def depthwise(self) -> bool:
        return not self.shared and self.groups == self.in_channels == self.out_channels


@dataclass(frozen=True)
class Strip:
    source: Ptr
    """Row 0 of the input."""
    first_row: Expr
    """Of the output."""
    target: Ptr
    """The strip's first row of the output; so is `residual`."""
    residual: Ptr
    weights: Ptr
    bias: Ptr
    zeros: Ptr
    scratch: Ptr


@dataclass(frozen=True)
class Pass:
    units: int
    """Independent pieces."""
    emit: Callable[[Builder, Strip, Expr], None]
    counts: Mapping[Family, float]


class Method(ABC):
    core: Core
    window: Window
    in_pitch: int
    out_pitch: int
    in_dtype = out_dtype = "float32"
    has_residual = False
    row_step = 1
    """The height of a strip is a multiple of this, or the whole image's."""
    weight_floats = 0
    zeros_floats = 0

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def passes(self, rows: int, together: bool) -> list[Pass]:
        """With `together`, the units of a pass may run at the same time on one scratch."""

    @property
    def finish_instructions(self) -> int:
        """For each vector of the output, after its sum."""
        return 0

    def reread_bytes(self, rows: int) -> float:
        return 0

    def scratch_floats(self, rows: int, together: bool) -> int:
        return 0

    @property
    def in_row(self) -> int:
        return self.window.size[1] * self.in_pitch

    @property
    def out_row(self) -> int:
        return self.window.out[1] * self.out_pitch

    def staged_row(self) -> int:
        return self.window.extent(1, self.window.out[1]) * self.in_pitch

    def staging(self, rows: int) -> Pass:
        """Copy the rows that a strip reads to the start of the scratch, with zeros around them."""
        window, pitch, length = self.window, self.in_pitch, self.staged_row()
        left = min(window.padding[1] * pitch, length)
        inside = min(self.in_row, length - left)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            row = b.let(window.tap(0, strip.first_row, 0) + unit)
            target = b.pointer(strip.scratch.address, self.in_dtype) + unit * length
            zeros = b.pointer(strip.zeros.address, self.in_dtype)
            source = b.either(within(row, window.size[0]), strip.source + row * self.in_row, zeros)
            b.copy(None, target, left)
            b.copy(source, target + left, inside)
            b.copy(None, target + (left + inside), length - left - inside)

        units = window.extent(0, rows)
        vectors = length * np.dtype(self.in_dtype).itemsize / (4 * self.core.lanes)
        return Pass(units, emit, {"copy": units * (25 + 1.8 * vectors)})


class ConvMethod(Method):
    def __init__(self, core: Core, conv: Conv) -> None:
        self.core, self.conv, self.window = core, conv, conv.window
        self.in_pitch, self.out_pitch = conv.in_pitch, conv.out_channels
        self.has_residual = conv.residual

    @abstractmethod
    def pack(self, weight: np.ndarray) -> np.ndarray:
        """From PyTorch's `[out, in / groups, height, width]`; for shared filters, one group's."""

    @property
    def packing(self) -> tuple[object, ...]:
        """Methods that agree on this pack the same weights to the same bytes."""
        return (type(self),)

    def finish(self, b: Builder, value: Expr, residual: Expr | None) -> Expr:
        """Add the residual and apply the activation."""
        if residual is not None:
            value = value + residual
        return self.conv.activation(b, value) if self.conv.activation else value

    @property
    def finish_instructions(self) -> int:
        return 2 * self.conv.residual + (self.conv.activation.instructions if self.conv.activation else 0)


@dataclass(frozen=True)
class StripKernel(Kernel):
    """Arguments: input, residual, zeros, the weights and bias of each method, output."""

    methods: tuple[Method, ...]
    batch: int
    rows: int

    def __repr__(self) -> str:
        return f"StripKernel({self.methods}, {self.batch}, {self.rows}, {self.together})"

    @property
    def name(self) -> str:
        return "+".join(method.name for method in self.methods)

    @property
    def core(self) -> Core:
        return self.methods[0].core

    @property
    def height(self) -> int:
        return self.methods[0].window.out[0]

    @property
    def strips(self) -> int:
        return self.batch * ceil_div(self.height, self.rows)

    def _passes(self, rows: int, together: bool) -> list[tuple[int, Pass]]:
        return [(i, each) for i, method in enumerate(self.methods) for each in method.passes(rows, together)]

    @cached_property
    def _all_passes(self) -> list[tuple[int, Pass]]:
        """Each distinct pass with the number of strips that run it."""
        whole, ragged = divmod(self.height, self.rows)
        counts = ((whole * self.batch, self.rows), (self.batch, ragged))
        return [(count, each) for count, rows in counts if rows for _, each in self._passes(rows, False)]

    def _span(self, together: bool) -> float:
        """The busiest core's share of the instructions."""
        cores = self.core.count
        if not together:
            return min(1, ceil_div(self.strips, cores) * self.rows / (self.batch * self.height))
        sizes = [(count, each.units, sum(each.counts.values())) for count, each in self._all_passes]
        busiest = sum(
            n * (size * ceil_div(units, cores) / units + _SYNC_INSTRUCTIONS) for n, units, size in sizes
        )
        # Passing data between cores is not free either, least of all when each has its own L2.
        passing = 1.3 if self.core.outer_cache_bytes else 1.08
        return passing * busiest / sum(count * size for count, _, size in sizes)

    def _scratch_layout(self, together: bool) -> tuple[int, int]:
        """The floats that the methods' scratch takes, and those of the map between them."""
        own = max(method.scratch_floats(self.rows, together) for method in self.methods)
        return round_up(own, 16), self.rows * self.methods[0].out_row * (len(self.methods) > 1)

    def _work(self, together: bool) -> Work:
        first, last, core = self.methods[0], self.methods[-1], self.core
        read = first.window.size[0] * first.in_row * np.dtype(first.in_dtype).itemsize
        written = self.height * last.out_row * np.dtype(last.out_dtype).itemsize * (1 + last.has_residual)
        weights = 4 * sum(method.weight_floats for method in self.methods)
        scratch = 4 * sum(self._scratch_layout(together))
        working = scratch + (read + written) * self.rows / self.height

        def missing(size: float) -> float:
            """The share of a working set that is gone when it is needed again."""
            return min(1, max(0, 2 * (size / core.cache_bytes - 0.85)))

        def spilled(copies: int) -> float:
            """With this many strips in the cache at once."""
            again = weights * (self.strips / copies - 1) * missing(weights + copies * working)
            again += 2 * scratch * (self.strips - copies) * missing(weights + copies * working)
            again += 2 * scratch * self.strips * missing(copies * working / 2)
            # The scratch is seldom still in cache from the layer before.
            return again + 2 * copies * scratch * missing(weights + copies * scratch + read + written)

        counts: Counter[Family] = Counter()
        for strips, each in self._all_passes:
            counts.update({family: strips * count for family, count in each.counts.items()})
        return Work(
            counts,
            streamed_bytes=self.batch * (read + written),
            written_bytes=self.batch * written / (1 + last.has_residual),
            scratch_bytes=scratch,
            reread_bytes=self.strips * sum(method.reread_bytes(self.rows) for method in self.methods),
            l1_spilled_bytes=scratch * self.strips * min(1, max(0, (scratch / core.l1_bytes - 0.6) / 2)),
            weight_bytes=weights,
            spilled_bytes=spilled(1),
            span=self._span(together),
            threaded_spilled_bytes=spilled(
                1 if together or core.outer_cache_bytes else min(core.count, self.strips)
            ),
        )

    @cached_property
    def together(self) -> bool:
        return self._work(True).threaded_cost(self.core) < self._work(False).threaded_cost(self.core)

    @cached_property
    def work(self) -> Work:
        return self._work(self.together)

    @cached_property
    def launch(self) -> Launch:
        scratch = 4 * sum(self._scratch_layout(self.together))
        zeros = 4 * max(method.zeros_floats for method in self.methods)
        if self.together:
            tasks = tuple(each.units for _, each in self._passes(self.rows, True))
            return Launch(tasks, self.strips, True, scratch, zeros)
        return Launch((self.strips,), 1, False, scratch, zeros)

    def emit(self, b: Builder) -> None:
        if self.together:
            self._emit_strip(b, b.round)
        else:
            with b.loop(b.end, b.begin) as strip:
                self._emit_strip(b, strip)

    def _emit_strip(self, b: Builder, number: Expr) -> None:
        per_image = ceil_div(self.height, self.rows)
        image, index = (number // per_image, number % per_image) if self.batch > 1 else (0, number)
        for first_row, rows in b.tile_at(index if per_image > 1 else 0, self.height, self.rows):
            for stage, (position, each) in enumerate(self._passes(rows, self.together)):
                start, stop = (b.begin, tirx.min(b.end, each.units)) if self.together else (0, each.units)
                with b.when(b.stage == stage if self.together else True):
                    strip = self._strip(b, position, image, first_row)
                    with b.loop(stop, start) as unit:
                        each.emit(b, strip, unit)
                    b.fence()

    def _strip(self, b: Builder, position: int, image: Expr, first_row: Expr) -> Strip:
        method, scratch = self.methods[position], b.scratch()
        middle = scratch + self._scratch_layout(self.together)[0]
        offset = (image * self.height + first_row) * method.out_row
        strip = Strip(
            source=b.argument(0, method.in_dtype) + image * method.window.size[0] * method.in_row,
            first_row=first_row,
            target=b.argument(3 + 2 * len(self.methods), method.out_dtype) + offset,
            residual=b.argument(1) + offset,
            zeros=b.argument(2),
            weights=b.argument(3 + 2 * position),
            bias=b.argument(4 + 2 * position),
            scratch=scratch,
        )
        if position > 0:
            strip = replace(strip, source=middle, first_row=0)
        return strip if position == len(self.methods) - 1 else replace(strip, target=middle)
