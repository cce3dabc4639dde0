"""The Cortex-A53's errata 843419 and 835769. QEMU has neither, so the linked code is scanned for them."""

import struct

import numpy as np
import pytest
from torch import nn

from edgepack.boards.runner import Job
from edgepack.compiler.library import LIBRARY, write_library
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.runtime import zig
from tests.kernels.harness import Branches, Built, Lambda
from tests.runtime import programs

# A kernel that copies a constant to its argument, through an adrp in the last word but one of a page.
PLANTED = """
    .text
    .balign 4096
    .skip 4084
    .globl planted
    .type planted, %function
planted:
    ldr x3, [x0]
    adrp x1, constant
    ldr w2, [x3]
    ldr w2, [x1, :lo12:constant]
    str w2, [x3]
    mov w0, #0
    ret
    .section .rodata
    .balign 4
constant:
    .float 42
"""


def code(path):
    """The words of each executable section, and the address of the first."""
    elf = path.read_bytes()
    (start,), (size, count) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<HH", elf, 58)
    for i in range(count):
        flags, address, offset, length = struct.unpack_from("<8x4Q", elf, start + i * size)
        if flags & 4:
            yield np.frombuffer(elf, "<u4", length // 4, offset).tolist(), address


def touches_memory(word):
    return word & 0x0A000000 == 0x08000000


def sequences_843419(path):
    """An adrp that ends a page, a load or store, and within two more a load or store based on the adrp."""
    return [
        address + 4 * i
        for words, address in code(path)
        for i, word in enumerate(words[:-2])
        if (address + 4 * i) % 4096 >= 0xFF8
        and word & 0x9F000000 == 0x90000000
        and touches_memory(words[i + 1])
        and any(w & 0x3B000000 == 0x39000000 and w >> 5 & 31 == word & 31 for w in words[i + 2 : i + 4])
    ]


def sequences_835769(path):
    """A load or store, then a 64-bit madd, msub or a long form of them, whose addend is not zero."""
    return [
        address + 4 * i
        for words, address in code(path)
        for i, word in enumerate(words[1:])
        if touches_memory(words[i]) and word >> 21 in (0x4D8, 0x4D9, 0x4DD) and word >> 10 & 31 != 31
    ]


def test_a_planted_843419_is_patched_in_the_program_and_the_library(tmp_path):
    (source := tmp_path / "planted.s").write_text(PLANTED)
    zig.run("clang", "-target", "aarch64-linux", "-c", source, "-o", planted := tmp_path / "planted.o")
    zig.run("ld.lld", "-e", "planted", planted, "-o", tmp_path / "unfixed")
    assert len(sequences_843419(tmp_path / "unfixed")) == 1

    program = programs.bare([planted], ("planted", 1))
    path = programs.linked(program, "pi3", tmp_path)
    write_library(program, load_profile("pi3"), tmp_path)
    assert sequences_843419(path) == sequences_843419(tmp_path / LIBRARY) == []
    assert programs.runner_for("pi3").run(Job(path, [np.zeros(1, np.float32)], runs=0)).outputs[0] == 42


def test_no_835769_is_left_in_the_kernels_or_the_runtime(monkeypatch, tmp_path):
    layers = [nn.Conv2d(12, 20, 3, padding=1), nn.Conv2d(12, 20, 3, 2, 1), nn.Conv2d(12, 12, 3, groups=12)]
    layers += [Lambda(lambda x: nn.functional.interpolate(x, scale_factor=1.7, mode="bilinear"))]
    module, shapes = Branches(layers), [(2, 12, 23, 29)] * len(layers)
    fixed = Built("pi3", module, shapes)
    assert sequences_835769(fixed.path) == []

    monkeypatch.setenv("EDGEPACK_CACHE", str(tmp_path))
    monkeypatch.setattr(Core, "may_be_a53", False)
    unfixed = Built("pi3", module, shapes)
    assert sequences_835769(unfixed.path)


@pytest.mark.slow
def test_zigs_cache_may_have_spaces_in_its_path(monkeypatch, tmp_path):
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path / "my -cache /zig"))
    assert Built("host", nn.ReLU(), [(1, 2)]).run([np.array([[-1, 2]])]).outputs[0].tolist() == [[0, 2]]
