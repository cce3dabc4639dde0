"""Convolution in the frequency domain, for filters of which few DCT coefficients are not zero (CNNpack).

A filter is `T^T C T`, so its output is the sum of its coefficients C[u, v] times the input's responses to the
basis kernels `outer(T[u], T[v])`. All filters share those responses, and a zero coefficient costs nothing.
Where kernels are residuals from shared centres, each input channel's response to each centre is mixed from
them once, and a kernel looks its own up as one more coefficient.

Zeros fall on no pattern across channels, so here the vectors run along pixels. The padded strip is
transposed to one plane a channel, and each plane is treated as one long row: the windows that wrap around
its end are computed and dropped. For a tile of pixels, the responses come from a separable transform, then
each output channel walks its list of (response, coefficient) pairs with the tile's sums in registers.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np
from tvm import tirx

from edgepack.graph.packed import SPARSE_SIDE, Packed, dct_matrix, resized
from edgepack.hardware.core import Core, Pair, ceil_div, round_up
from edgepack.hardware.cost import Family, Flow
from edgepack.kernels.codegen.builder import Builder, Expr, Ptr, Walk, splat
from edgepack.kernels.ops.layout import transposed
from edgepack.kernels.stages import Choice, Conv, ConvStage, Pass, Strip

_VECTORS = 8
"""A tile of pixels has this many vectors."""
_CROWDING = 1.5
"""Beside the planes and the coefficients, the responses take this many times their size in a cache."""
_MAX_CENTRES = 32
_MAX_DENSITY = 0.5


def _spectra(packed: Packed) -> tuple[np.ndarray, np.ndarray]:
    """Return each response's factor, `[out, in, taps + centres]`, and the centres that add anything."""
    own = packed.qvalues.flatten(2).numpy() * np.float32(packed.step)
    if not packed.centres:
        return own, np.zeros((0, own.shape[2]))
    table, indices = (
        resized(packed.centres.table, packed.kernel).flatten(1).numpy(),
        packed.centres.indices.numpy(),
    )
    used = [k for k in np.unique(indices) if table[k].any()]
    return np.dstack([own, *((indices == k) * np.float32(packed.centres.scale) for k in used)]), table[used]


def with_sparsity(conv: Conv, packed: Packed) -> Conv:
    """Return the convolution with its filters' sparsity, if this kernel might gain from their zeros."""
    if not 1 < max(conv.window.kernel) <= SPARSE_SIDE or packed.qvalues.bool().float().mean() > _MAX_DENSITY:
        return conv
    if packed.centres and len(packed.centres.table) > _MAX_CENTRES:
        return conv
    spectra, centres = _spectra(packed)
    return replace(
        conv, dct_nonzeros=int(np.count_nonzero(spectra)), dct_centres=tuple(map(tuple, centres.tolist()))
    )


def coefficients(packed: Packed) -> np.ndarray:
    return _spectra(packed)[0][..., None]


class Frequency(ConvStage):
    """Its weights are each output channel's number of pairs, then all the pairs."""

    reads_zeros = True

    def __init__(self, core: Core, conv: Conv, choice: Choice) -> None:
        super().__init__(core, conv, choice)
        self.nonzeros = conv.dct_nonzeros or 0
        self.weight_bytes = np.dtype(np.int32).itemsize * (conv.out_channels + 2 * self.nonzeros)
        self.line = self.window.extent(1, self.window.out[1])
        self.tile = _VECTORS * self.lanes
        self.features = math.prod(self.window.kernel) + len(conv.dct_centres)
        self.responses = conv.in_channels * self.features * self.tile

    @staticmethod
    def blocks(core: Core, conv: Conv) -> list[Pair]:
        plain = conv.groups == 1 and conv.window.stride == conv.window.dilation == (1, 1)
        whole = conv.in_pitch % core.lanes(conv.dtype) == 0
        return [(1, 1)] if conv.dct_nonzeros is not None and plain and whole else []

    @property
    def name(self) -> str:
        return "conv{}x{}_dct_sparse_{}x1".format(*self.window.kernel, self.tile)

    def pack(self, weight: np.ndarray) -> np.ndarray:
        """Pack the result of `coefficients`, which may have fewer filters than the layer has outputs."""
        spectra = np.pad(weight.reshape(len(weight), -1), ((0, self.out_pitch - len(weight)), (0, 0)))
        outputs, features = np.nonzero(spectra)
        values = spectra[outputs, features].astype(np.float32).view(np.int32)
        pairs = np.stack([features * self.tile, values], axis=1).ravel()
        return np.concatenate([np.count_nonzero(spectra, axis=1), pairs]).astype(np.int32)

    def _tiles(self, rows: int) -> int:
        return ceil_div((rows - 1) * self.line + self.window.out[1], self.tile)

    def _layout(self, rows: int) -> tuple[int, int, int, int]:
        """Return a plane's length, and where the inputs, outputs and responses start in the scratch."""
        plane = self._tiles(rows) * self.tile + round_up(self.window.kernel[0] * self.line, 16) + 16
        inputs = round_up(self.window.extent(0, rows) * self.line, 16) * self.in_pitch
        outputs = inputs + self.in_pitch * plane
        return plane, inputs, outputs, outputs + self.out_pitch * plane

    def scratch_bytes(self, rows: int, together: bool) -> int:
        return self.in_bytes(self._layout(rows)[3] + self.responses * (self._tiles(rows) if together else 1))

    def passes(self, rows: int, together: bool) -> list[Pass]:
        return [
            self.staging(rows),
            self._to_planes(rows),
            self._combine(rows, together),
            self._to_image(rows),
        ]

    def _to_planes(self, rows: int) -> Pass:
        lanes, pitch, (plane, inputs, _, _) = self.lanes, self.in_pitch, self._layout(rows)
        squares = ceil_div(self.window.extent(0, rows) * self.line, lanes)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            source, target = strip.scratch + unit * lanes, strip.scratch + inputs + unit * lanes * plane
            reads = Walk(b, [source + i * pitch for i in range(lanes)], lanes * pitch)
            writes = Walk(b, [target + i * plane for i in range(lanes)], lanes)
            with b.loop(squares):
                writes.store(transposed(b, reads.load()))

        return Pass(pitch // lanes, emit, {"copy": squares * pitch * (2 + lanes.bit_length())})

    def _combine(self, rows: int, together: bool) -> Pass:
        lanes, (height, width) = self.lanes, self.window.kernel
        plane, inputs, outputs, responses = self._layout(rows)

        down, across = (dct_matrix(size).tolist() for size in (height, width))

        def mix(b: Builder, matrix: Sequence[Sequence[float]], values: list[Expr]) -> list[Expr]:
            sums = []
            for row in matrix:
                first, *terms = (
                    value * float(c) for c, value in zip(row, values, strict=True) if abs(c) > 1e-9
                )
                sums.append(b.let(sum(terms, first)))
            return sums

        def respond(b: Builder, source: Ptr, target: Ptr) -> None:
            reads = Walk(
                b, [source + (y * self.line + x) for y in range(height) for x in range(width)], lanes
            )
            writes = Walk(b, [target + i * self.tile for i in range(self.features)], lanes)
            with b.loop(_VECTORS):
                window = reads.load()
                columns = [mix(b, down, window[x::width]) for x in range(width)]
                own = [each for row in zip(*columns, strict=True) for each in mix(b, across, list(row))]
                writes.store(own + mix(b, self.conv.dct_centres, own))

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            own = strip.scratch + responses + (unit * self.responses if together else 0)
            with b.loop(self.conv.in_channels) as channel:
                source = strip.scratch + inputs + (channel * plane + unit * self.tile)
                respond(b, source, own + channel * self.features * self.tile)
            b.fence()
            counts = b.pointer(strip.weights.address, "int32")
            pairs = Walk(b, [counts + self.out_pitch, counts + self.out_pitch + 1], 2)
            with b.loop(self.out_pitch) as output:
                sums = [b.register(splat(b.load(strip.bias + output, 1), lanes)) for _ in range(_VECTORS)]
                with b.loop(b.load(counts + output, 1).astype(b.begin.ty)):
                    offset, bits = pairs.load(1)
                    value = b.let(splat(tirx.reinterpret("float32", bits), lanes))
                    first = own + offset.astype(b.begin.ty)
                    vectors = Walk(b, [first + i * lanes for i in range(_VECTORS)], self.tile).load()
                    for total, vector in zip(sums, vectors, strict=True):
                        total.set(vector * value + total.get())
                target = strip.scratch + outputs + (output * plane + unit * self.tile)
                Walk(b, [target + i * lanes for i in range(_VECTORS)], self.tile).store(
                    [s.get() for s in sums]
                )
            b.fence()

        tiles, loads = self._tiles(rows), _VECTORS // (2 if self.core.isa == "aarch64" else 1)
        if self.in_bytes(self.responses) > self.core.l1_bytes:
            loads *= lanes // 4  # from L2, a wide vector takes as long as the NEON vectors that it holds
        spills = 1.8 if self.core.isa == "armv7" else 1  # a window and the constants overflow its registers
        mixing = height * width * (height + width + 2.5) + 2 * np.count_nonzero(self.conv.dct_centres)
        counts: dict[Family, float] = {
            "transform": tiles * self.conv.in_channels * _VECTORS * mixing * spills,
            "multiply_add": tiles * self.nonzeros * _VECTORS,
            "window": tiles * (self.nonzeros * (loads + 7) + self.out_pitch * 28),
        }
        # The responses seldom fit L1. All are written, and each coefficient reads a tile of them, at random.
        held = self.in_bytes(self.responses)
        moves = (True, tiles * held), (False, self.in_bytes(tiles * self.nonzeros * self.tile))
        flows = [Flow("own", is_written, size, 0, _CROWDING * held) for is_written, size in moves]
        return Pass(tiles, emit, counts, flows=flows if self.core.is_arm else [])

    def _to_image(self, rows: int) -> Pass:
        lanes, pitch, (plane, _, outputs, _) = self.lanes, self.out_pitch, self._layout(rows)

        def emit(b: Builder, strip: Strip, unit: Expr) -> None:
            for x, pixels in b.tiles(self.window.out[1], lanes):
                source = strip.scratch + outputs + (unit * self.line + x)
                reads = Walk(b, [source + i * plane for i in range(lanes)], lanes * plane)
                target, residual = (
                    ptr + (unit * self.out_row + x * pitch) for ptr in (strip.target, strip.residual)
                )
                writes = Walk(b, [target + i * pitch for i in range(pixels)], lanes)
                adds = Walk(b, [residual + i * pitch for i in range(pixels * self.has_residual)], lanes)
                with b.loop(pitch // lanes):
                    values = transposed(b, reads.load())[:pixels]
                    writes.store([self.finish(b, *each) for each in zip_longest(values, adds.load())])

        vectors = rows * round_up(self.window.out[1], lanes) * pitch / lanes
        return Pass(rows, emit, {"copy": vectors * (2 + lanes.bit_length() + self.finish_instructions)})
