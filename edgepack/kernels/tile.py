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

from edgepack.hardware.core import Core, ceil_div

UNROLL = 16
"""Steps of the reduction in a loop's body."""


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
    binary: bool = False
    """The elements are 16-bit words, and the sum is of the bits in which they differ."""

    @property
    def itemsize(self) -> int:
        return 2 if self.binary else 4


def pool_size(core: Core, rows: int, vectors: int) -> int:
    return core.registers - rows * (vectors + 1)


def weights_per_load(core: Core, rows: int, vectors: int) -> int:
    """An in-order core stalls on a load that is used at once, so its pool holds two loads."""
    pool = pool_size(core, rows, vectors)
    return min(4, max(1, pool // 2) if core.in_order else pool)


@dataclass(frozen=True)
class _Instruction:
    text: str
    touches: frozenset[object] = frozenset()
    is_load: bool = False


class TileWriter(ABC):
    """What the two instruction sets share. Operands $0 to $4 are a, w, c, bias and residual."""

    STRIDE: str
    BACK: str
    COUNTERS: tuple[str, ...]
    CHUNK: int
    """Vectors that one load or store with a post-increment by a register moves."""

    def __init__(self, core: Core, tile: Tile) -> None:
        self.tile = tile
        self.pool = range(tile.rows, tile.rows + pool_size(core, tile.rows, tile.vectors))
        self.group = weights_per_load(core, tile.rows, tile.vectors)
        self.steps = self.binary_steps if tile.binary else self.float_steps
        self.unroll = UNROLL // 4 if tile.binary else UNROLL
        self.lines: list[str] = []
        self.walks = tile.rows > 1 and (tile.binary or not self.can_index())
        self.depth = 0

    def accumulator(self, row: int, vector: int) -> int:
        return self.pool.stop + row * self.tile.vectors + vector

    def write(self) -> list[str]:
        tile = self.tile
        self.start()
        if self.walks:
            self.constant(self.STRIDE, tile.itemsize * tile.lda)
            self.constant(self.BACK, (2 if tile.binary else 16) - tile.itemsize * tile.lda * (tile.rows - 1))
        accumulators = range(self.pool.stop, self.pool.stop + tile.rows * tile.vectors)
        for acc in accumulators if tile.binary else ():
            self.fill(acc, 0)
        self.reduce(tile.taps, fresh=not (tile.bias or tile.residual or tile.binary))
        for bound, operation in zip(tile.bounds, ("max", "min"), strict=True):
            if bound is not None:
                self.fill(0, struct.unpack("<I", struct.pack("<f", bound))[0])
                self.lines += [self.arithmetic(operation, acc, 0) for acc in accumulators]
        self.move_tile("st", "$2")
        return self.lines

    def chunks(self, size: int) -> Iterator[tuple[int, int]]:
        for first in range(0, self.tile.vectors, size):
            yield first, min(size, self.tile.vectors - first)

    def start(self) -> None:
        tile = self.tile
        if tile.residual:
            self.move_tile("ld", "$4")
            for first, count in self.chunks(self.group) if tile.bias else ():
                self.lines.append(self.load_many(self.pool.start, count, "$3", advance=True))
                for row in range(tile.rows):
                    for j in range(count):
                        acc = self.accumulator(row, first + j)
                        self.lines.append(self.arithmetic("add", acc, self.pool.start + j))
        elif tile.bias:
            for first, count in self.chunks(4):
                for row in range(tile.rows):
                    acc = self.accumulator(row, first)
                    self.lines.append(self.load_many(acc, count, "$3", advance=row == tile.rows - 1))

    def move_tile(self, direction: str, pointer: str) -> None:
        tile = self.tile
        *leading, (last, last_count) = self.chunks(self.CHUNK)
        gap = tile.itemsize * tile.ldc - 16 * last
        strided = gap != 16 * last_count and tile.rows > 1
        if strided:
            self.constant(self.STRIDE, gap)
        for row in range(tile.rows):
            for first, count in leading:
                self.lines.append(
                    self.transfer(direction, self.accumulator(row, first), count, pointer, None)
                )
            step = self.STRIDE if strided else None
            self.lines.append(
                self.transfer(direction, self.accumulator(row, last), last_count, pointer, step)
            )

    def repeat(self, count: int, body: Callable[[], object]) -> None:
        if count <= 1:
            for _ in range(count):
                body()
            return
        counter = self.COUNTERS[self.depth]
        self.depth += 1
        self.constant(counter, count)
        self.lines.append(f"{self.depth}:")
        body()
        self.lines += [f"subs {counter}, {counter}, #1", f"bne {self.depth}b"]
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
            self.add("$1", 16 * self.tile.vectors * self.tile.skip)
        if step is not None:
            self.add("$0", self.tile.itemsize * (step - moved))

    def walk(self, row: int) -> str | None:
        """The register that moves `a` on from this pixel's input to the next one needed."""
        return (self.BACK if row == self.tile.rows - 1 else self.STRIDE) if self.walks else None

    def binary_steps(self, count: int, fresh: bool, advance: bool) -> int:
        """As `float_steps`. The pool holds one step's weights, then a temporary for each pixel."""
        tile, first = self.tile, self.pool.start
        temporaries = range(first + tile.vectors, first + tile.vectors + tile.rows)
        assert temporaries.stop <= self.pool.stop
        for _ in range(count):
            self.lines.append(self.load_many(first, tile.vectors, "$1", advance=True))
            self.lines += [self.load_word(row, self.walk(row)) for row in range(tile.rows)]
            for j in range(tile.vectors):
                chains = [
                    self.count_bits(self.accumulator(i, j), first + j, i, t)
                    for i, t in enumerate(temporaries)
                ]
                self.lines += [line for stage in zip(*chains, strict=True) for line in stage]
        return count

    def float_steps(self, count: int, fresh: bool, advance: bool) -> int:
        """`count` unrolled steps. Returns how many floats `a` moved on by."""
        tile = self.tile
        code: list[_Instruction] = []
        slots = len(self.pool) // self.group
        by_offset = tile.rows > 1 and not self.walks
        for position in range(count * tile.vectors):
            k, j = divmod(position, tile.vectors)
            if j == 0 and k % 4 == 0:
                for row in range(tile.rows):
                    if by_offset:
                        text = self.load_indexed(row, 4 * (row * tile.lda + k))
                    else:
                        text = self.transfer("ld", row, 1, "$0", self.walk(row))
                    code.append(_Instruction(text, frozenset([row, "a"]), is_load=True))
            load, within = divmod(position, self.group)
            first = self.pool.start + load % slots * self.group
            if within == 0:
                size = min(self.group, count * tile.vectors - position)
                text = self.load_many(first, size, "$1", advance=True)
                code.append(_Instruction(text, frozenset([*range(first, first + size), "w"]), is_load=True))
            for row in range(tile.rows):
                text = self.multiply(self.accumulator(row, j), first + within, row, k % 4, fresh and k == 0)
                code.append(_Instruction(text, frozenset([first + within, row])))
        self.lines += [instruction.text for instruction in _hoist_loads(code)]
        if not by_offset:
            return 4 * ceil_div(count, 4)
        if advance:
            self.add("$0", 4 * count)
        return count if advance else 0

    def can_index(self) -> bool:
        """Whether every input of an unrolled body is within an immediate offset of `a`."""
        return False

    def load_indexed(self, register: int, offset: int) -> str:
        raise NotImplementedError

    @abstractmethod
    def constant(self, register: str, value: int) -> None: ...

    @abstractmethod
    def add(self, register: str, value: int) -> None: ...

    @abstractmethod
    def fill(self, register: int, bits: int) -> None: ...

    @abstractmethod
    def arithmetic(self, operation: str, target: int, other: int) -> str: ...

    @abstractmethod
    def multiply(self, target: int, weights: int, inputs: int, lane: int, fresh: bool) -> str: ...

    @abstractmethod
    def load_many(self, first: int, count: int, pointer: str, advance: bool) -> str: ...

    @abstractmethod
    def transfer(self, direction: str, first: int, count: int, pointer: str, step: str | None) -> str:
        """Load or store, then move the pointer by the register `step`, or else past the data."""

    @abstractmethod
    def load_word(self, register: int, step: str | None) -> str:
        """Into every 16-bit lane."""

    @abstractmethod
    def count_bits(self, target: int, weights: int, inputs: int, temporary: int) -> list[str]: ...


def _hoist_loads(code: list[_Instruction]) -> list[_Instruction]:
    """Move each load up to just after the last use of what it overwrites."""
    result: list[_Instruction] = []
    for instruction in code:
        position = len(result)
        while instruction.is_load and position and not result[position - 1].touches & instruction.touches:
            position -= 1
        result.insert(position, instruction)
    return result
