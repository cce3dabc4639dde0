"""A small builder of TensorIR loop nests, with the calling convention of `runtime/model.h`.

Our kernels are written in their scheduled form: tiled, unrolled and vectorised by construction. Their
border variants, ragged last tiles and choices between pointers are outside what `s_tir.Schedule` derives
from a compute definition, and they need none of TVM's lowering but that of intrinsics.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
from tvm import tirx
from tvm.ir import PointerType, PrimType, StringImm

from edgepack.hardware.core import Core

Expr = Any
"""This is a TensorIR expression, or a Python number that stands for one."""

# Empty assembly, which costs no instruction but which LLVM may not look through.
_HINTS = """
define internal i32 @fence() alwaysinline {{
  call void asm sideeffect "", "~{{memory}}"()
  ret i32 0
}}
define internal i32 @rolled() alwaysinline {{
  call void asm sideeffect "", ""() noduplicate memory(inaccessiblemem: readwrite)
  ret i32 0
}}
define internal {word} @opaque({word} %value) alwaysinline {{
  %same = call {word} asm "", "=r,0"({word} %value) memory(none)
  ret {word} %same
}}"""


@dataclass(frozen=True)
class Ptr:
    """This is a place in a buffer. Adding to it counts elements."""

    buffer: Any
    dtype: str
    index: Expr = 0
    offset: int = 0
    """This part of the index is known at build time."""
    step: int = 1
    """Adding 1 moves it by this many elements."""

    def __add__(self, count: Expr) -> "Ptr":
        elements = count if self.step == 1 else count * self.step
        if isinstance(elements, int):
            return replace(self, offset=self.offset + elements)
        return replace(self, index=self.index + elements)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def address(self) -> Expr:
        base = tirx.buffer_data(self.buffer)
        return tirx.handle_add_byte_offset(base, (self.index + self.offset) * self.itemsize)

    def indices(self, lanes: int) -> list[Expr]:
        index = self.index + self.offset
        return [tirx.Ramp(index, 1, lanes) if lanes > 1 else index]


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def element_type(value: Expr) -> str:
    return str(value.ty.dtype).partition("x")[0]


def typed_like(value: Expr, dtype: str) -> str:
    """Return `dtype` with as many lanes as `value`."""
    return dtype if lanes_of(value) == 1 else f"{dtype}x{lanes_of(value)}"


def splat(value: Expr, lanes: int, dtype: str = "float32") -> Expr:
    scalar = tirx.const(value, dtype) if isinstance(value, int | float) else value
    return tirx.Broadcast(scalar, lanes) if lanes > 1 else scalar


def _handle(word: Expr) -> Expr:
    return tirx.reinterpret("handle", word.astype("uint64"))


class Builder:
    def __init__(self, core: Core) -> None:
        self.core = core
        bits = 32 if core.isa == "armv7" else 64
        self._index_type, self._word_type = f"int{bits}", f"uint{bits}"
        self._args, self._scratch = tirx.Var("args", "handle"), tirx.Var("scratch", "handle")
        self._numbers = [tirx.Var(name, "int32") for name in ("round", "stage", "begin", "end")]
        self.round, self.stage, self.begin, self.end = (var.astype(self._index_type) for var in self._numbers)
        self._blocks: list[list[Any]] = [[]]
        self._stack, self._stack_floats = tirx.Var("stack", "handle"), 0
        self._imports = {"hints": _HINTS.format(word=f"i{bits}")}

    def finish(self, symbol: str) -> Any:
        with self.aside() as first:
            if self._stack_floats:
                held = tirx.decl_buffer((self._stack_floats,), "float32", "held", scope="local", layout=None)
                self.emit(tirx.AllocBuffer(held))
                self.emit(tirx.Bind(self._stack, tirx.reinterpret("handle", tirx.buffer_data(held))))
        body = tirx.SeqStmt([*first, *self._blocks[0], tirx.Return(tirx.const(0, "int32"))])
        body = tirx.AttrStmt(0, "pragma_import_llvm", StringImm("\n".join(self._imports.values())), body)
        params = [self._args, self._scratch, *self._numbers]
        return tirx.PrimFunc(params, body, PrimType("int32")).with_attr("global_symbol", symbol)

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        """Evaluate the value here, once, and return a variable that holds it."""
        if isinstance(value, int | float):
            return value
        var = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(var, value))
        return var

    def argument_address(self, position: int) -> Expr:
        table = self.pointer(self._args, self._word_type)
        return _handle(self.load(table + position, 1))

    def argument(self, position: int, dtype: str = "float32") -> Ptr:
        return self.pointer(self.argument_address(position), dtype)

    def scratch(self, dtype: str = "float32") -> Ptr:
        return self.pointer(self._scratch, dtype)

    def stack(self, floats: int) -> Ptr:
        """Return some kilobytes of this thread's stack. Every call gives the same place."""
        self._stack_floats = max(self._stack_floats, floats)
        return self.pointer(self._stack)

    def declare(self, buffer: Any, address: Expr) -> None:
        self.emit(
            tirx.DeclBuffer(buffer, data=tirx.reinterpret(PointerType(PrimType(str(buffer.dtype))), address))
        )

    def pointer(self, address: Expr, dtype: str = "float32") -> Ptr:
        """Declare a new buffer at `address`. TVM tells LLVM that buffers never overlap: see `fence`."""
        alignment = np.dtype(dtype).itemsize
        buffer = tirx.decl_buffer((1 << 30,), dtype, "p", data_alignment=alignment, layout=None)
        self.declare(buffer, address)
        return Ptr(buffer, dtype)

    def either(self, condition: Expr, then: Ptr, otherwise: Ptr) -> Ptr:
        addresses = (tirx.reinterpret("uint64", ptr.address) for ptr in (then, otherwise))
        return self.pointer(tirx.reinterpret("handle", tirx.Select(condition, *addresses)), then.dtype)

    def word(self, ptr: Ptr) -> Expr:
        return tirx.reinterpret("uint64", ptr.address).astype(self._word_type)

    def opaque(self, word: Expr) -> Expr:
        """Return the same value, with its origin hidden from LLVM.

        Otherwise LLVM gives each address an induction variable at every level of a nest, and spills them.
        """
        return self.let(tirx.call_extern(self._word_type, "opaque", word))

    def at(self, word: Expr, dtype: str) -> Ptr:
        return self.pointer(_handle(word), dtype)

    def fence(self) -> None:
        """Keep LLVM from moving loads and stores past this point. It costs no instruction.

        One is needed between writing memory through one buffer and touching it through another.
        """
        self.emit(tirx.Evaluate(tirx.call_extern("int32", "fence")))

    def prefetch(self, ptr: Ptr, level: int = 2) -> None:
        """Prefetch one line into the cache of this level; ARMv7 cannot say which. No address can fault."""
        self.emit(tirx.Evaluate(tirx.call_intrin("void", "tirx.prefetch", ptr.address, 0, 4 - level, 1)))

    def call(self, name: str, definition: str, *pointers: Ptr) -> None:
        self._imports[name] = definition
        self.emit(tirx.Evaluate(tirx.call_extern("int32", name, *(ptr.address for ptr in pointers))))

    def load(self, ptr: Ptr, lanes: int | None = None) -> Expr:
        return self.let(
            tirx.BufferLoad(ptr.buffer, ptr.indices(lanes or self.core.vector_bytes // ptr.itemsize))
        )

    def store(self, ptr: Ptr, value: Expr) -> None:
        self.emit(tirx.BufferStore(ptr.buffer, value, ptr.indices(lanes_of(value))))

    def store_first(self, ptr: Ptr, value: Expr, count: int) -> None:
        """Store the vector's first `count` lanes."""
        self.store(ptr, value if count == lanes_of(value) else tirx.Shuffle([value], list(range(count))))

    def register(self, value: Expr) -> "Register":
        return Register(self, value)

    def copy(self, source: Ptr | None, target: Ptr, count: int, fill: Expr = 0, flip: int = 0) -> None:
        """Copy `count` elements, or write as many of `fill` when there is no source, XOR `flip`."""
        chunk = 4 * self.core.vector_bytes // target.itemsize
        for start, size in self.tiles(count, chunk):
            for bit in reversed(range(size.bit_length())):
                if lanes := size & 1 << bit:
                    at = start + (size >> bit + 1 << bit + 1)
                    value = self.load(source + at, lanes) if source else splat(fill, lanes, target.dtype)
                    self.store(target + at, value ^ splat(flip, lanes, target.dtype) if flip else value)

    @contextmanager
    def aside(self) -> Iterator[list[Any]]:
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()

    @contextmanager
    def _nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        with self.aside() as body:
            yield
        if body:
            self.emit(wrap(body[0] if len(body) == 1 else tirx.SeqStmt(body)))

    @contextmanager
    def loop(self, stop: Expr, start: Expr = 0, may_unroll: bool = False) -> Iterator[Expr]:
        """Emit a rolled loop: LLVM would unroll whole nests, and flood registers and the code cache."""
        if isinstance(stop - start, int) and stop - start == 1:
            yield start
            return
        var = tirx.Var("i", self._index_type)
        with self._nested(lambda body: tirx.For(var, start, stop - start, tirx.ForKind.SERIAL, body)):
            if not may_unroll:
                self.emit(tirx.Evaluate(tirx.call_extern("int32", "rolled")))
            yield var

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        if condition is True:
            yield
            return
        test = tirx.const(False, "bool") if condition is False else condition
        with self._nested(lambda body: tirx.IfThenElse(test, body, None)):
            yield

    # The generators below yield once for each copy of the caller's code, from inside its loop or branch.

    def repeat(self, count: int, most: int = 4) -> Iterator[None]:
        """Run the caller's body `count` times, unrolled at most `most` times."""
        unroll = max(size for size in range(1, most + 1) if count % size == 0)
        with self.loop(count // unroll):
            yield from [None] * unroll

    def tiles(self, total: int, size: int, may_unroll: bool = False) -> Iterator[tuple[Expr, int]]:
        """Cover `total` items, yielding the start and length of the whole tiles, then of the ragged last."""
        if total >= size:
            with self.loop(total // size, may_unroll=may_unroll) as index:
                yield index * size, size
        if total % size:
            yield total - total % size, total % size

    def tile_at(self, index: Expr, total: int, size: int) -> Iterator[tuple[Expr, int]]:
        """Yield the start and length of the one tile of `tiles` whose number is known at run time."""
        if total <= size or total % size == 0:
            yield index * size, min(total, size)
            return
        with self.when(index < total // size):
            yield index * size, size
        with self.when(index >= total // size):
            yield total - total % size, total % size

    def runs(self, kinds: Sequence[Any]) -> Iterator[tuple[Expr, Any]]:
        """Visit each index of `kinds` with its entry, with one loop for each run of equal entries."""
        start = 0
        for kind, group in groupby(kinds):
            count = len(list(group))
            with self.loop(start + count, start) as index:
                yield index, kind
            start += count


class Register:
    """This is a variable that changes, such as an accumulator. LLVM keeps it in a register."""

    def __init__(self, builder: Builder, value: Expr) -> None:
        self._builder = builder
        self._buffer = tirx.decl_buffer((1,), value.ty, "acc", scope="local", layout=None)
        builder.emit(tirx.AllocBuffer(self._buffer))
        self.set(value)

    def get(self) -> Expr:
        return self._builder.let(tirx.BufferLoad(self._buffer, [0]))

    def set(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, value, [0]))


class Walk:
    """A walk is the places that a loop's body visits in order, which all move on by `step` each time.

    Make it just before the loop. Places a fixed distance apart share one pointer. ARMv7's vector loads have
    no offsets, so there the pointer hops from place to place by post-increments.
    """

    def __init__(self, builder: Builder, places: Sequence[Ptr], step: int) -> None:
        self._builder, self._step = builder, step
        runs = (list(run) for _, run in groupby(places, lambda ptr: (id(ptr.buffer), id(ptr.index))))
        self._runs = [(builder.register(builder.opaque(builder.word(run[0]))), run) for run in runs]

    def visit(self) -> Iterator[Ptr]:
        b = self._builder
        for register, run in self._runs:
            first, word = run[0], register.get()
            if b.core.isa == "armv7":
                for place, following in zip(run, [*run[1:], first + self._step], strict=True):
                    yield b.at(word, first.dtype)
                    word = b.opaque(_moved(word, (following.offset - place.offset) * first.itemsize))
                register.set(word)
            else:
                base = b.at(word, first.dtype)
                yield from (base + (place.offset - first.offset) for place in run)
                register.set(_moved(word, self._step * first.itemsize))

    def here(self) -> Ptr:
        register, run = self._runs[0]
        return self._builder.at(register.get(), run[0].dtype)

    def skip(self, steps: int) -> None:
        for register, run in self._runs:
            register.set(_moved(register.get(), steps * self._step * run[0].itemsize))

    def load(self, lanes: int | None = None) -> list[Expr]:
        return [self._builder.load(place, lanes) for place in self.visit()]

    def store(self, values: Sequence[Expr]) -> None:
        for place, value in zip(self.visit(), values, strict=True):
            self._builder.store(place, value)


def _moved(word: Expr, distance: int) -> Expr:
    size = tirx.const(abs(distance), word.ty)
    return word + size if distance >= 0 else word - size


def within(index: Expr, size: int) -> Expr:
    """Return whether 0 <= index < size."""
    return (
        0 <= index < size if isinstance(index, int) else index.astype("uint32") < tirx.const(size, "uint32")
    )
