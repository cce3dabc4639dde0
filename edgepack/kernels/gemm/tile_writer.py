"""A `Tile` as NEON assembly.

LLVM's own code loads each input value as a scalar, and on ARMv7 never picks the lane-indexed `vmla`.
Here one vector load brings four steps of the reduction for a pixel, and one load brings up to four vectors
of weights. The registers are, in order:

    rows            the inputs, one vector a pixel (on ARMv7 a lane operand must be in q0-q7)
    the pool        whatever is left over; weights stream through it
    narrow sums     for `WIDENING` alone
    rows x vectors  the accumulators, consecutive within a pixel so that one instruction stores several

A register is loaded again as soon as it has been used, also from one pass of the loop to the next. Where a
whole vector's load stops the core for two cycles, as on the A53, it comes in halves: one directly, and one
through general registers, which are loaded beside the multiplies. That takes one cycle.

Prefetches go beside the multiplies too, one at a time: a core can wait for only a few lines at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import ClassVar

from edgepack.hardware.core import Core, ceil_div
from edgepack.hardware.pipeline import core_table
from edgepack.hardware.timing import LINE_BYTES
from edgepack.kernels.codegen.instruction import Code, Loop, for_halves
from edgepack.kernels.codegen.requantise import channel_words
from edgepack.kernels.gemm.tile import WIDENING, Tile, scheme_of
from edgepack.util.dtype import BIT, FLOAT16

UNROLL = 16
"""A loop's body has this many steps of the reduction: a cache line of each pixel."""
HEAD = 2
"""This many steps come before the loop, so that its ends fall between the loads of the inputs."""
_TAIL = 8
"""At least this many steps follow the loop, which loads weights up to as far ahead."""
_WEIGHTS_AHEAD = 448
_SMALL_PANEL = 2048
_NEAR_TILE = 4095
"""Within this many bytes the next tile's inputs are fetched a whole tile early. More crowd a few sets."""


def _narrow_vectors(core: Core, tile: Tile) -> int:
    """Return how many vectors of 16-bit sums a pixel has. Those that last for one step take turns."""
    if scheme_of(core, tile.dtype) != WIDENING:
        return 0
    return tile.vectors if tile.narrow > 2 else min(tile.vectors, 1 if core_table(core.name).window else 2)


def pool_size(core: Core, tile: Tile) -> int:
    return core.registers - tile.rows * (1 + tile.vectors + _narrow_vectors(core, tile))


class TileWriter(ABC):
    """The two instruction sets share this writer. Vector registers are numbers, and general ones names."""

    OPERATIONS: ClassVar[dict[str, str]]
    """Each vector operation has a text here, to format with its target and its sources."""
    POINTERS: tuple[str, ...]
    """These registers point to a, w, c, the bias, the residual, the layer's constants and what is fetched."""
    SCALARS: tuple[str, ...]
    """The first two of these registers hold strides, and the rest the loops' counters."""
    SPARES: tuple[str, ...]
    HALF: int
    """It takes this many general registers to hold half a vector."""
    CHUNK: int
    """One load or store with a post-increment by a register moves this many vectors."""

    def __init__(self, core: Core, tile: Tile) -> None:
        table = core_table(core.name)
        self.core, self.tile, self.binary, self.itemsize = (
            core,
            tile,
            tile.dtype == BIT,
            tile.dtype.word_bytes,
        )
        self.a, self.w, self.c, self.bias, self.residual, self.constants, self.fetched = self.POINTERS
        self.stride, self.back, *self.counters = self.SCALARS
        self.pitch = self.itemsize * tile.lda
        self.scheme = scheme_of(core, tile.dtype)
        self.steps, self.step_bytes = self.scheme.steps(tile.run), self.scheme.products * self.itemsize
        self.held = 16 // self.step_bytes
        """A register holds this many steps of a pixel's input."""
        self.loops = max(1, (self.steps - HEAD - _TAIL) // UNROLL)
        self.inputs, self.pool = range(tile.rows), range(tile.rows, tile.rows + pool_size(core, tile))
        first = core.registers - tile.rows * tile.vectors
        self.narrow = [range(i, i + tile.rows) for i in range(self.pool.stop, first, tile.rows)]
        self.sums = [range(i, i + tile.vectors) for i in range(first, core.registers, tile.vectors)]
        self.splits = table.units["vector_load"].pipes.get("issue", 0) > 1 and tile.rows > 1
        done = [pointer for pointer in self.POINTERS if pointer not in self.pointers]
        done += [self.bias] if tile.bias and not tile.is_scaled else []
        done += self.counters[len(tile.taps) + 1 :]
        halves = list(zip(*[iter([*self.SPARES, *done])] * self.HALF, strict=False))
        self.halves, self.splits = cycle(halves), self.splits and bool(halves)
        # The weights' registers come round again every four steps. In order, two loads' worth are in use.
        sizes = [size for size in range(1, min(len(self.pool), _TAIL) + 1) if 4 * tile.vectors % size == 0]
        self.group, self.ring = max(
            (group, size)
            for size in sizes
            for group in range(1, 2 if self.splits else 5)
            if size % group == 0 and (table.window or group <= max(1, size // 2))
        )
        self.walks = self.binary or not self.can_index()
        self.code: Code = []
        self.depth = 0
        self.a_moved = self.w_moved = 0
        """The pointers have moved by this many bytes since the run began."""

    @property
    def pointers(self) -> list[str]:
        given = (
            True,
            True,
            True,
            self.tile.bias,
            self.tile.residual,
            self.tile.reads_constants,
            self.tile.fetch,
        )
        return [pointer for pointer, is_given in zip(self.POINTERS, given, strict=True) if is_given]

    def write(self) -> None:
        tile, sums = self.tile, [each for row in self.sums for each in row]
        if self.walks:
            if tile.rows > 1:
                self.constant(self.stride, self.pitch)
            self.constant(self.back, (self.itemsize if self.binary else 16) - self.pitch * (tile.rows - 1))
        fresh = not (tile.bias or tile.taps) and self.can_start()
        if tile.bias:
            self.load_bias()
        elif not fresh:
            self.each("zero", sums)
        self.reduce(tile.taps, fresh)

    def can_start(self) -> bool:
        """Return whether an instruction before the loop can give each sum its first value."""
        if self.narrow:
            return self.loops == 1 or self.tile.narrow <= 2 * HEAD
        return not self.binary and self.scheme.multiplies[0][0] is not None

    def vector(self, operation: str, target: int, *sources: int | str, **named: int | str) -> None:
        """Write an operation. ARMv7 names the halves of a register, so each operand's are given too."""
        numbers = [each if isinstance(each, int) else 0 for each in (target, *sources)]
        low, high = [2 * each for each in numbers], [2 * each + 1 for each in numbers]
        text = self.OPERATIONS[operation].format(target, *sources, low=low, high=high, **named)
        self.code += (for_halves(text) if self.tile.dtype == FLOAT16 else text).split("; ")

    def each(self, operation: str, *registers: range | list[int]) -> None:
        for operands in zip(*registers, strict=True):
            self.vector(operation, *operands)

    def add(self, pointer: str, distance: int) -> None:
        size = abs(distance)
        while size:
            part = self.immediate(size)
            self.code.append(f"{'add' if distance > 0 else 'sub'} {pointer}, {pointer}, #{part}")
            size -= part

    def chunks(self, size: int) -> list[slice]:
        """Cut a pixel's accumulators into slices of this size."""
        return [slice(first, first + size) for first in range(0, self.tile.vectors, size)]

    def load_bias(self) -> None:
        """Start the sums from the bias. Where loads are dear, the other pixels copy the first one's."""
        loaded = self.sums[:1] if self.splits or (self.tile.is_scaled and self.HALF > 1) else self.sums
        for chunk in self.chunks(1 if self.tile.is_scaled else 4):
            for row in loaded:
                if self.tile.is_scaled:
                    self.load_constant(row[chunk.start], chunk.start, 0)
                else:
                    self.load_many(row[chunk], self.bias, advance=row is loaded[-1])
        for row in self.sums[len(loaded) :]:
            self.each("copy", row, self.sums[0])

    def load_constant(self, target: int, vector: int, word: int) -> None:
        """Load the biases (word 0) or the multipliers (word 1) of one vector of sums."""
        self.load_vector(target, self.bias, 16 * (channel_words(self.tile.rounding) * vector + word))

    def load_vector(self, target: int, pointer: str, offset: int) -> None:
        if self.splits:
            self.load_halves(target, pointer, offset, None)
        else:
            self.load_at(target, pointer, offset)

    def repeat(self, count: int, body: Callable[[], None]) -> None:
        if count == 1:
            body()
            return
        counter, outer = self.counters[self.depth], self.code
        self.constant(counter, count)
        self.depth += 1
        self.code = []
        body()
        self.code = [*outer, Loop(self.depth, count, [*self.code, f"subs {counter}, {counter}, #1"])]
        self.depth -= 1

    def reduce(self, taps: tuple[tuple[int, int], ...], fresh: bool, step: int | None = None) -> None:
        """Accumulate over `taps` and the run, leaving `a` moved on by `step` elements if that is given."""
        if taps:
            count, stride = taps[0]
            self.repeat(count, lambda: self.reduce(taps[1:], False, stride))
            moved = self.itemsize * count * stride
        else:
            moved = self.binary_run() if self.binary else self.multiply_run(fresh)
        if step is not None:
            self.add(self.a, self.itemsize * step - moved)

    def walk(self, pixel: int) -> str:
        """Return the register that moves `a` on from this pixel's input to the next one needed."""
        return self.back if pixel == self.inputs[-1] else self.stride

    def binary_run(self) -> int:
        """Write one run of binary steps, and return the bytes that `a` moved on by."""
        loops, rest = divmod(self.tile.run, 4) if self.tile.run > 8 else (0, self.tile.run)
        if loops:
            self.repeat(loops, lambda: self.binary_steps(4))
        self.binary_steps(rest)
        self.add(self.w, 16 * self.tile.vectors * self.tile.skip)
        return self.itemsize * self.tile.run

    def binary_steps(self, count: int) -> None:
        """Write steps on bits. The pool holds one step's weights, then a temporary for each pixel."""
        weights, spare = self.pool[: self.tile.vectors], self.pool[self.tile.vectors :][: self.tile.rows]
        for _ in range(count):
            self.load_many(weights, self.w, advance=True)
            for pixel in self.inputs:
                self.load_word(pixel, self.walk(pixel))
            for j, w in enumerate(weights):
                self.each("xor", spare, [w] * len(spare), self.inputs)
                self.each("count", spare, spare)
                sums = [row[j] for row in self.sums]
                if self.tile.in_bytes:
                    self.each("add_bytes", sums, sums, spare)
                else:
                    self.each("add_pairs", sums, spare)

    def multiply_run(self, fresh: bool) -> int:
        """Write one run, as if its loop made one pass and it had `length` steps. Return `a`'s move."""
        tile = self.tile
        looped = (self.loops - 1) * UNROLL
        length, self.a_moved, self.w_moved = self.steps - looped, 0, 0
        for position in range(0, self.ring, self.group):
            self.load_weights(position, length)
            for pixel in self.inputs if position == 0 else ():
                self.load_input(pixel, 0, length)

        def body() -> None:
            self.multiply_steps(range(HEAD, HEAD + UNROLL), length)
            if not self.walks:
                self.a_moved += self.step_bytes * UNROLL
                self.add(self.a, self.step_bytes * UNROLL)

        if looped:
            self.multiply_steps(range(HEAD), length, fresh)
            self.repeat(self.loops, body)
        self.multiply_steps(range(HEAD + UNROLL if looped else 0, length), length, fresh)
        if tile.taps:
            self.add(self.w, 16 * tile.vectors * (length + tile.skip) - self.w_moved)
        return self.a_moved + self.step_bytes * looped

    def multiply_steps(self, steps: range, length: int, fresh: bool = False) -> None:
        """Write each multiply, and after it the load of whichever register it frees."""
        tile = self.tile
        late = self.late_prefetches() if steps.stop == length else []
        for position in range(steps.start * tile.vectors, steps.stop * tile.vectors):
            k, j = divmod(position, tile.vectors)
            for pixel in self.multiply(k, j, length, self.pool[position % self.ring], fresh):
                if j == tile.vectors - 1 and k + 1 < length:
                    if (k + 1) % self.held == 0:
                        self.load_input(pixel, k + 1, length)
                    elif self.narrow:
                        self.vector("swap_words" if k % 4 == 1 else "swap_pairs", pixel, pixel)
            if (position + 1) % self.group == 0:
                self.load_weights(position + 1 - self.group + self.ring, length)
            if (
                position % 4 == 0
                and tile.streamed
                and 16 * tile.vectors * tile.runs * self.steps > _SMALL_PANEL
            ):
                self.prefetch(self.w, 16 * position + _WEIGHTS_AHEAD - self.w_moved)
            for _ in range(ceil_div(len(late), steps.stop * tile.vectors - position)):
                if position % 2 or len(late) >= (steps.stop * tile.vectors - position) // 2:
                    pointer, offset = late.pop(0)
                    self.prefetch(pointer, offset - self.a_moved * (pointer == self.a))
            if j == tile.vectors - 1:
                self.end_step(k, length)

    def multiply(self, k: int, j: int, length: int, weights: int, fresh: bool) -> Iterator[int]:
        """Write step k of one vector of each pixel's sums, yielding each pixel once it has used its input."""
        sums, multiplies = [row[j] for row in self.sums], self.scheme.multiplies
        targets, made, total, run = sums, 2 * k, 2 * length, self.tile.narrow
        if self.narrow:
            targets = list(self.narrow[(k * self.tile.vectors + j) % len(self.narrow)])
        for part, (start, add) in enumerate(multiplies):
            starts = (made + part) % run == 0 if self.narrow else fresh and k == part == 0
            lane = k % self.held * len(multiplies) + part
            for target, pixel in zip(targets, self.inputs, strict=True):
                element = self.element(pixel, lane, self.step_bytes // len(multiplies))
                self.vector(
                    start if starts and start else add, target, weights, pixel, element=element, lane=lane
                )
                if part == len(multiplies) - 1:
                    yield pixel
            if self.narrow and ((made + part + 1) % run == 0 or made + part + 1 == total):
                self.each("widen_pairs" if fresh and made + part < run else "add_signed_pairs", sums, targets)

    def end_step(self, k: int, length: int) -> None:
        lines = ceil_div(self.tile.fetch, LINE_BYTES)
        for _ in range(ceil_div((k + 1) * lines, UNROLL) - ceil_div(k * lines, UNROLL)):
            self.prefetch(self.fetched, 0, level=2)
            self.add(self.fetched, ceil_div(self.tile.fetch, lines))
        if self.splits and k % 4 == HEAD - 1 and k + 1 < length:
            # Split loads reach their weights by offsets, which must stay small.
            distance = 16 * self.tile.vectors * (k + 1) - self.w_moved
            self.w_moved += distance
            self.add(self.w, distance)

    def late_prefetches(self) -> list[tuple[str, int]]:
        """List the last steps' prefetches: the residual, the outputs, and the next tile's inputs if far.

        Outputs that follow each other are left out, as a core writes whole lines without reading them.
        """
        tile = self.tile
        width, pitch = (4 if tile.rounding else 16) * tile.vectors, tile.out_bytes * tile.ldc
        offsets = [
            *range(0, width, LINE_BYTES),
            *([width - 4] if LINE_BYTES % width and width % LINE_BYTES and width != pitch else []),
        ]
        places = [
            i * pitch + offset for i in self.inputs[:: max(1, LINE_BYTES // pitch)] for offset in offsets
        ]
        pointers = ([self.residual] if tile.residual else []) + ([self.c] if width != pitch else [])
        far = self.inputs if tile.rows * self.pitch > _NEAR_TILE and not self.walks else ()
        return [(pointer, place) for pointer in pointers for place in places] + [
            (self.a, (tile.rows + i) * self.pitch) for i in far
        ]

    def load_input(self, pixel: int, k: int, length: int) -> None:
        """Load four steps of a pixel. Once in a line, prefetch the next tile's line, or the pixel's next."""
        pitch, to_next = self.pitch, self.tile.rows * self.pitch
        offset = 0 if self.walks else pixel * pitch + self.step_bytes * k - self.a_moved
        if k % UNROLL == self.held * (pixel % 2) and pixel * pitch % LINE_BYTES < pitch:
            ahead = to_next if self.tile.rows > 1 and to_next <= _NEAR_TILE else LINE_BYTES
            self.prefetch(self.a, offset + ahead - self.step_bytes * (k % UNROLL))
        step = self.walk(pixel) if self.walks else None
        if self.splits:
            self.load_halves(pixel, self.a, offset, step)
        elif step:
            self.transfer("ld", range(pixel, pixel + 1), self.a, step)
        else:
            self.load_at(pixel, self.a, offset)
        self.a_moved += 16 * (step == self.back)
        if self.narrow and k + 2 == length:
            self.vector("double_words", pixel)

    def load_weights(self, position: int, length: int) -> None:
        """Load one group of weights, as far as the run goes."""
        targets = self.pool[position % self.ring :][: self.group]
        if not (targets := targets[: max(0, length * self.tile.vectors - position)]):
            return
        if self.splits:
            self.load_halves(targets[0], self.w, 16 * position - self.w_moved, None)
        else:
            self.load_many(targets, self.w, advance=True)
            self.w_moved += 16 * len(targets)

    def can_index(self) -> bool:
        """Return whether every input of an unrolled body is within an immediate offset of `a`."""
        return False

    @abstractmethod
    def load_at(self, target: int, pointer: str, offset: int) -> None: ...

    @abstractmethod
    def move_bytes(self, verb: str, data: int, start: int, size: int, pointer: str, step: str | None) -> None:
        """Do as `transfer` does, for 16 bytes of a register, its first 8, or 4."""

    @abstractmethod
    def constant(self, target: str, value: int) -> None: ...

    @abstractmethod
    def immediate(self, size: int) -> int:
        """Return a part of `size` that one instruction can add."""

    @abstractmethod
    def element(self, register: int, lane: int, size: int) -> str:
        """Return the operand for a lane of `size` bytes."""

    @abstractmethod
    def prefetch(self, pointer: str, offset: int, level: int = 1) -> None:
        """Prefetch a line, or do nothing if the offset is too large for the instruction."""

    @abstractmethod
    def load_many(self, targets: range, pointer: str, advance: bool) -> None: ...

    @abstractmethod
    def load_halves(self, target: int, pointer: str, offset: int, step: str | None) -> None:
        """Load a vector in two halves, from an offset, or else moving the pointer by the register `step`."""

    @abstractmethod
    def transfer(self, verb: str, data: range, pointer: str, step: str | None) -> None:
        """Write an `ld` or `st`, then move the pointer by the register `step`, or else past the data."""

    @abstractmethod
    def load_word(self, target: int, step: str) -> None:
        """Load one word of `a` into every 16-bit lane."""
