"""The register-tiled multiply at the heart of every convolution, as a schedule of NEON instructions.

LLVM's own code loads each input value as a scalar, and on ARMv7 never picks the lane-indexed `vmla`.
Here one vector load brings four steps of the reduction for a pixel, and one load brings up to four vectors
of weights. The registers are, in order:

    rows            the inputs, one vector a pixel (on ARMv7 a lane operand must be in q0-q7)
    the pool        whatever is left over; weights stream through it
    rows x vectors  the accumulators, consecutive within a pixel so that one instruction stores several
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from edgepack.hardware.core import Core, round_up
from edgepack.kernels.instruction import FLAGS, Code, Instruction, Loop, Register, Unit, hoist_loads
from edgepack.util.dtype import BIT, FLOAT32, DType

UNROLL = 16
"""Steps of the reduction in a loop's body."""
A, W, C, BIAS, RESIDUAL = (Register("$", number) for number in range(5))
_UNITS = {
    "zero": Unit.LOGIC,
    "broadcast": Unit.BROADCAST,
    "add": Unit.FLOAT,
    "max": Unit.FLOAT,
    "min": Unit.FLOAT,
    "multiply": Unit.FLOAT,
    "multiply_add": Unit.MULTIPLY_ADD,
    "xor": Unit.LOGIC,
    "count": Unit.BIT_COUNT,
    "add_pairs": Unit.PAIRWISE_ADD,
}


@dataclass(frozen=True)
class Tile:
    """c[i] = clamp(bias + residual[i] + the sum over taps and k < run of a[i * lda + tap + k] * w[tap, k])"""

    rows: int
    vectors: int
    run: int
    taps: tuple[tuple[int, int], ...]
    """Nested loops around the run: the count and the step in `a` of each, outermost first."""
    lda: int
    ldc: int
    bias: bool = False
    residual: bool = False
    bounds: tuple[float | None, float | None] = (None, None)
    skip: int = 0
    """Steps of the weights that follow each run and are not read."""
    dtype: DType = FLOAT32
    """Bits come in 16-bit words, and their sum is of those that differ."""


def pool_size(core: Core, rows: int, vectors: int) -> int:
    return core.registers - rows * (vectors + 1)


def weights_per_load(core: Core, rows: int, vectors: int) -> int:
    """An in-order core stalls on a load that is used at once, so its pool holds two loads."""
    pool = pool_size(core, rows, vectors)
    return min(4, max(1, pool // 2) if core.in_order else pool)


class TileWriter(ABC):
    """What the two instruction sets share."""

    OPERATIONS: ClassVar[dict[str, str]]
    """The text of each vector operation, from its target and its sources."""
    VECTOR: str
    SCALARS: tuple[Register, ...]
    """Two for strides, then the loops' counters."""
    CHUNK: int
    """Vectors that one load or store with a post-increment by a register moves."""

    def __init__(self, core: Core, tile: Tile) -> None:
        self.tile, self.binary, self.itemsize = tile, tile.dtype == BIT, tile.dtype.word_bytes
        self.stride, self.back, *self.counters = self.SCALARS
        registers = [Register(self.VECTOR, number) for number in range(core.registers)]
        first = tile.rows + pool_size(core, tile.rows, tile.vectors)
        self.inputs, self.pool = registers[: tile.rows], registers[tile.rows : first]
        self.sums = [registers[i : i + tile.vectors] for i in range(first, core.registers, tile.vectors)]
        self.group = weights_per_load(core, tile.rows, tile.vectors)
        self.steps = self.binary_steps if self.binary else self.float_steps
        self.unroll = UNROLL // 4 if self.binary else UNROLL
        self.code: Code = []
        self.walks = tile.rows > 1 and (self.binary or not self.can_index())
        self.depth = 0

    def write(self) -> Code:
        tile, sums = self.tile, [each for row in self.sums for each in row]
        self.start()
        if self.walks:
            pitch = self.itemsize * tile.lda
            self.code += self.constant(self.stride, pitch)
            self.code += self.constant(
                self.back, (self.itemsize if self.binary else 16) - pitch * (tile.rows - 1)
            )
        if self.binary:
            self.code += [self.vector("zero", each) for each in sums]
        self.reduce(tile.taps, fresh=not (tile.bias or tile.residual or self.binary))
        for bound, operation in zip(tile.bounds, ("max", "min"), strict=True):
            if bound is not None:
                self.fill(self.inputs[0], bound)
                self.code += [self.vector(operation, each, each, self.inputs[0]) for each in sums]
        self.move_tile(Unit.STORE, C)
        return self.code

    def vector(self, operation: str, target: Register, *sources: Register, lane: int = 0) -> Instruction:
        """A multiply takes one lane of its last source."""
        unit, element = _UNITS[operation], sources and self.element(sources[-1], lane)
        text = self.OPERATIONS[operation].format(target, *sources, element=element)
        accumulates = unit in (Unit.MULTIPLY_ADD, Unit.PAIRWISE_ADD)
        return Instruction(text, unit, (target,) * accumulates + sources, (target,))

    def fill(self, target: Register, value: float) -> None:
        if bits := struct.unpack("<I", struct.pack("<f", value))[0]:
            self.code += [*self.constant(self.back, bits), self.vector("broadcast", target, self.back)]
        else:
            self.code.append(self.vector("zero", target))

    def add(self, pointer: Register, distance: int) -> None:
        size = abs(distance)
        while size:
            part = self.immediate(size)
            text = f"{'add' if distance > 0 else 'sub'} {pointer}, {pointer}, #{part}"
            self.code.append(Instruction(text, Unit.INTEGER, (pointer,), (pointer,)))
            size -= part

    def chunks(self, size: int) -> list[slice]:
        """Of a pixel's accumulators."""
        return [slice(first, first + size) for first in range(0, self.tile.vectors, size)]

    def start(self) -> None:
        if self.tile.residual:
            self.move_tile(Unit.LOAD, RESIDUAL)
            for chunk in self.chunks(self.group) if self.tile.bias else ():
                biases = self.pool[: len(self.sums[0][chunk])]
                self.code.append(self.load_many(biases, BIAS, advance=True))
                for row in self.sums:
                    self.code += [
                        self.vector("add", x, x, y) for x, y in zip(row[chunk], biases, strict=True)
                    ]
        elif self.tile.bias:
            for chunk in self.chunks(4):
                self.code += [self.load_many(row[chunk], BIAS, row is self.sums[-1]) for row in self.sums]

    def move_tile(self, unit: Unit, pointer: Register) -> None:
        tile = self.tile
        *leading, last = self.chunks(self.CHUNK)
        pitch = self.itemsize * tile.ldc
        step = self.stride if pitch != 16 * tile.vectors and tile.rows > 1 else None
        if step:
            self.code += self.constant(step, pitch - 16 * last.start)
        for row in self.sums:
            self.code += [self.transfer(unit, row[chunk], pointer, None) for chunk in leading]
            self.code.append(self.transfer(unit, row[last], pointer, step))

    def repeat(self, count: int, body: Callable[[], object]) -> None:
        if count <= 1:
            for _ in range(count):
                body()
            return
        counter, outer = self.counters[self.depth], self.code
        self.depth += 1
        self.code = []
        body()
        self.code += [
            Instruction(f"subs {counter}, {counter}, #1", Unit.INTEGER, (counter,), (counter, FLAGS)),
            Instruction(f"bne {self.depth}b", Unit.BRANCH, (FLAGS,)),
        ]
        self.code = [*outer, *self.constant(counter, count), Loop(self.depth, count, self.code)]
        self.depth -= 1

    def reduce(self, taps: tuple[tuple[int, int], ...], fresh: bool, step: int | None = None) -> None:
        """Accumulate over `taps` and the run, leaving `a` moved on by `step` elements if that is given."""
        if taps:
            assert not fresh, "a tile with taps starts from its bias"
            count, stride = taps[0]
            self.repeat(count, lambda: self.reduce(taps[1:], False, stride))
            moved = count * stride
        else:
            run, unroll = self.tile.run, self.unroll
            head = unroll if fresh and run > 2 * unroll else 0
            loops = (run - head) // unroll if run > 2 * unroll else 0
            if head:
                self.steps(head, fresh, advance=True)
            self.repeat(loops, lambda: self.steps(unroll, False, advance=True))
            moved = head + loops * unroll
            moved += self.steps(run - moved, fresh and not head, advance=False)
            self.add(W, 16 * self.tile.vectors * self.tile.skip)
        if step is not None:
            self.add(A, self.itemsize * (step - moved))

    def walk(self, pixel: Register) -> Register | None:
        """The register that moves `a` on from this pixel's input to the next one needed."""
        return (self.back if pixel == self.inputs[-1] else self.stride) if self.walks else None

    def binary_steps(self, count: int, fresh: bool, advance: bool) -> int:
        """As `float_steps`. The pool holds one step's weights, then a temporary for each pixel."""
        weights, spare = self.pool[: self.tile.vectors], self.pool[self.tile.vectors :][: self.tile.rows]
        for _ in range(count):
            self.code.append(self.load_many(weights, W, advance=True))
            self.code += [self.load_word(pixel, self.walk(pixel)) for pixel in self.inputs]
            for j, w in enumerate(weights):
                self.code += [self.vector("xor", t, w, x) for t, x in zip(spare, self.inputs, strict=True)]
                self.code += [self.vector("count", t, t) for t in spare]
                self.code += [
                    self.vector("add_pairs", row[j], t) for row, t in zip(self.sums, spare, strict=True)
                ]
        return count

    def float_steps(self, count: int, fresh: bool, advance: bool) -> int:
        """`count` unrolled steps. Returns how many floats `a` moved on by."""
        tile = self.tile
        block: list[Instruction] = []
        slots = len(self.pool) // self.group
        by_offset = tile.rows > 1 and not self.walks
        for position in range(count * tile.vectors):
            k, j = divmod(position, tile.vectors)
            if j == 0 and k % 4 == 0:
                block += [
                    self.load_indexed(pixel, self.itemsize * (row * tile.lda + k))
                    if by_offset
                    else self.transfer(Unit.LOAD, [pixel], A, self.walk(pixel))
                    for row, pixel in enumerate(self.inputs)
                ]
            load, within = divmod(position, self.group)
            weights = self.pool[load % slots * self.group :][: self.group]
            if within == 0:
                block.append(self.load_many(weights[: count * tile.vectors - position], W, advance=True))
            operation = "multiply" if fresh and k == 0 else "multiply_add"
            for row, pixel in zip(self.sums, self.inputs, strict=True):
                block.append(self.vector(operation, row[j], weights[within], pixel, lane=k % 4))
        self.code += hoist_loads(block)
        if not by_offset:
            return round_up(count, 4)
        if advance:
            self.add(A, self.itemsize * count)
        return count if advance else 0

    def can_index(self) -> bool:
        """Whether every input of an unrolled body is within an immediate offset of `a`."""
        return False

    def load_indexed(self, target: Register, offset: int) -> Instruction:
        raise NotImplementedError

    @abstractmethod
    def constant(self, target: Register, value: int) -> Iterator[Instruction]: ...

    @abstractmethod
    def immediate(self, size: int) -> int:
        """A part of `size` that one instruction can add."""

    @abstractmethod
    def element(self, register: Register, lane: int) -> str: ...

    @abstractmethod
    def load_many(self, targets: list[Register], pointer: Register, advance: bool) -> Instruction: ...

    @abstractmethod
    def transfer(
        self, unit: Unit, data: list[Register], pointer: Register, step: Register | None
    ) -> Instruction:
        """Load or store, then move the pointer by the register `step`, or else past the data."""

    @abstractmethod
    def load_word(self, target: Register, step: Register | None) -> Instruction:
        """Into every 16-bit lane."""
