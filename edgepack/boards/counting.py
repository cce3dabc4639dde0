"""Counting a program's work under `qemu-user`, between the marks that it makes (`runtime/marks.h`).

Where QEMU takes our plugin, that counts instructions and simulates caches. Elsewhere QEMU's execution log
gives the same instruction counts, more slowly, and no traffic.
"""

import os
import platform
import re
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from edgepack.boards.runner import Counts
from edgepack.hardware.profile import Profile
from edgepack.runtime import zig

MARK_START, MARK_BOUNDARY, MARK_STOP = -7700001, -7700002, -7700003

_CLOSE_SYSCALL = {"armv7": 6, "aarch64": 57}

# Vector floating-point multiply-adds and multiply-subtracts: (instruction set, mask, value) of the
# little-endian word, in which the halves of a Thumb instruction are swapped.
_MULTIPLY_ADDS = {
    "aarch64": [
        ("arm", 0xBF20FC00, 0x0E20CC00),  # fmla
        ("arm", 0xBF60FC00, 0x0E400C00),  # fmla, half precision
        ("arm", 0xBF00B400, 0x0F001000),  # fmla by element
    ],
    "armv7": [
        ("arm", 0xFF800E10, 0xF2000C10),  # vmla and vfma
        ("arm", 0xFEB00B50, 0xF2A00140),  # vmla by element
        ("thumb", 0x0E10FF80, 0x0C10EF00),
        ("thumb", 0x0B50EFB0, 0x0140EFA0),
    ],
}


@dataclass
class Tally:
    options: list[str]
    """To pass to QEMU."""
    totals: list[list[int]] = field(default_factory=list)
    """After the run, at each boundary: instructions, multiply-adds and any traffic so far."""

    def intervals(self) -> list[Counts]:
        """The work between each boundary and the next."""
        counts = []
        for before, after in pairwise(self.totals):
            instructions, multiply_adds, *traffic = (b - a for a, b in zip(before, after, strict=True))
            counts.append(Counts(instructions, traffic[0] if traffic else None, multiply_adds))
        return counts


def _plugin_option(isa: str, out: Path, more: Sequence[str] = ()) -> list[str]:
    flags = [*zig.target_flags(platform.machine(), glibc=True), "-shared", "-fvisibility=hidden"]
    parts = [
        f"file={zig.compile_cached('qemu_plugin.c', '.so', flags)}",
        f"out={out}",
        f"close={_CLOSE_SYSCALL[isa]}",
        *(f"{kind}={mask:x}:{value:x}" for kind, mask, value in _MULTIPLY_ADDS[isa]),
        *more,
    ]
    return ["-plugin", ",".join(part.replace(",", ",,") for part in parts)]


@cache
def takes_plugin(qemu: str, isa: str) -> bool:
    """Whether this QEMU loads the plugin. Some builds have no plugins, and from 9.0 the interface differs."""
    if platform.machine() not in ("x86_64", "aarch64"):
        return False
    with TemporaryDirectory(prefix="edgepack-count-") as name:
        # QEMU opens its program, then loads plugins, then looks inside the program.
        out, empty = Path(name, "totals"), Path(name, "empty")
        empty.touch()
        subprocess.run([qemu, *_plugin_option(isa, out), empty], capture_output=True)
        return out.exists()


@contextmanager
def by_plugin(profile: Profile, cache: bool = True) -> Iterator[Tally]:
    """Count the run made inside the block, with the board's caches unless `cache` is off."""
    caches = [f"l1={profile.l1_bytes}", f"llc={profile.llc_bytes}"] if cache else []
    with TemporaryDirectory(prefix="edgepack-count-") as name:
        out = Path(name, "totals")
        tally = Tally(_plugin_option(profile.isa, out, caches))
        yield tally
        tally.totals = [list(map(int, line.split())) for line in out.read_text().splitlines()]


@contextmanager
def by_log(isa: str) -> Iterator[Tally]:
    """The same without a plugin or caches. The log is read as it is written: it runs to gigabytes."""
    with TemporaryDirectory(prefix="edgepack-count-") as name, ThreadPoolExecutor(1) as reader:
        pipe = Path(name, "log")
        os.mkfifo(pipe)
        tally = Tally(["-d", "in_asm,exec,nochain,strace", "-D", str(pipe)])
        # With a writer of our own, the reader neither waits for a failed QEMU nor stops before it starts.
        writer = os.open(pipe, os.O_RDWR)
        with pipe.open("rb") as log:
            totals = reader.submit(read_log, log, isa)
            try:
                yield tally
            finally:
                os.close(writer)
                tally.totals = totals.result()


# A block's code is logged once, just before it first runs: as hexadecimal bytes, or, where QEMU has a
# disassembler, one instruction a line. Each run of it is then a line with the address of its translation.
_EVENT = re.compile(
    rb"\n(?:IN:[^\n]*(?P<code>(?:\n(?!Trace )[^\n]*)*)(?=\nTrace \d+: (?P<block>\w+))|\d+ close\(%d\))"
    % MARK_BOUNDARY
)
_RUN = re.compile(rb"Trace \d+: (\w+)")
_BYTES = re.compile(rb"^OBJD-T: (\w+)", re.MULTILINE)
_LISTED = re.compile(rb"^0x\w+:  ([0-9a-f]{8}|[0-9a-f]{4}(?: [0-9a-f]{4})?) ", re.MULTILINE)


def read_log(log: BinaryIO, isa: str) -> list[list[int]]:
    """The running totals of instructions and multiply-adds at each boundary."""
    blocks: dict[bytes, tuple[int, int]] = {}
    totals, now, pending = [], [0, 0], b""

    def add_runs(text: bytes, start: int, end: int) -> None:
        for block, times in Counter(_RUN.findall(text, start, end)).items():
            instructions, multiply_adds = blocks.get(block, (0, 0))
            now[0] += times * instructions
            now[1] += times * multiply_adds

    while True:
        more = log.read(1 << 22)
        text = pending + more
        # Stop at the end of a run's line, so that no block is parted from its first run.
        last_run = text.rfind(b"\nTrace ", 0, text.rfind(b"\n"))
        end = len(text) if not more else 0 if last_run < 0 else text.find(b"\n", last_run + 1)
        position = 0
        for event in _EVENT.finditer(text, 0, end):
            add_runs(text, position, event.start())
            position = event.end()
            if event["block"]:
                blocks[event["block"]] = _count_block(event["code"], isa)
            else:
                totals.append(list(now))
        add_runs(text, position, end)
        pending = text[end:]
        if not more:
            return totals


def _count_block(listing: bytes, isa: str) -> tuple[int, int]:
    """Raw bytes are taken four at a time: edgepack's programs hold no Thumb code."""
    code = bytes.fromhex(b"".join(_BYTES.findall(listing)).decode())
    words = [int.from_bytes(code[at : at + 4], "little") for at in range(0, len(code), 4)]
    words += [int(b"".join(reversed(halves.split())), 16) for halves in _LISTED.findall(listing)]
    patterns = _MULTIPLY_ADDS[isa]
    return len(words), sum(any(word & mask == value for _, mask, value in patterns) for word in words)
