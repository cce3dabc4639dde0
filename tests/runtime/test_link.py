import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from edgepack.boards.runner import Job
from edgepack.compiler.program import Arg, Port
from edgepack.hardware.catalogue import board_names, load_profile
from edgepack.runtime import zig
from edgepack.util.errors import EdgepackError
from tests.runtime import programs

PT_LOAD, PT_DYNAMIC, PT_INTERP = 1, 2, 3


def segments(path):
    """(type, alignment) of each program header."""
    elf = path.read_bytes()
    wide = elf[4] == 2
    (start,) = struct.unpack_from("<Q" if wide else "<I", elf, 32 if wide else 28)
    size, count = struct.unpack_from("<HH", elf, 54 if wide else 42)
    return [struct.unpack_from("<I44xQ" if wide else "<I24xI", elf, start + i * size) for i in range(count)]


@pytest.mark.parametrize("board", board_names())
def test_four_threads_run_on_each_boards_own_core(example_on, board):
    x = programs.random_input((3, 3, 7))
    result = programs.runner_for(board).run(Job(example_on(board), [x], 2, threads=4, trace=True))
    for output, expected in zip(result.outputs, programs.expected(x), strict=True):
        np.testing.assert_allclose(output, expected, 1e-5, 1e-5)
    assert result.trace == result.outputs[0].tobytes()


@pytest.mark.parametrize("board", ["odroid", "pi5"])
def test_arm_programs_are_static_and_load_under_any_page_size(example_on, board):
    found = segments(example_on(board))
    assert not {kind for kind, _ in found} & {PT_DYNAMIC, PT_INTERP}
    assert {alignment for kind, alignment in found if kind == PT_LOAD} == {65536}


def test_the_same_program_gives_the_same_bytes_in_any_folder(objects, example_on, tmp_path, monkeypatch):
    folder = tmp_path / 'it\'s "$(a)", b'
    folder.mkdir()
    monkeypatch.chdir(folder)
    again = programs.linked(programs.example(objects("pi4")), "pi4", folder.relative_to(folder))
    assert again.read_bytes() == example_on("pi4").read_bytes()


def test_weights_are_held_in_memory_once(objects, tmp_path):
    size = 32 << 20
    program = programs.bare(objects("host"), ("read_lines", size // 64))
    call = replace(program.calls[0], args=(Arg("weights", 0),))
    program = replace(program, calls=(call,), weights=((0, np.ones(size, np.uint8)),), weight_bytes=size)
    result = programs.runner_for("host").run(
        Job(programs.linked(program, "host", tmp_path), [np.zeros(1, np.float32)])
    )
    assert size - (2 << 20) < result.peak_memory_bytes < size + (4 << 20)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"objects": ()}, "undefined symbol: scale"),
        ({"weight_bytes": 2**31}, "compress the model"),
        ({"arena_bytes": 2**31}, "64-bit board"),
        ({"outputs": (Port(0, (1,) * 9),)}, "more than 8 dimensions"),
    ],
)
def test_a_failed_link_keeps_the_previous_program(objects, tmp_path, change, message):
    (tmp_path / "run").write_text("previous")
    with pytest.raises(EdgepackError, match=message):
        programs.linked(replace(programs.example(objects("odroid")), **change), "odroid", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run", "previous")]


def test_memset_sets_exactly_its_range(tmp_path):
    (tmp_path / "check.c").write_text("""
        #include <string.h>
        int main(void) {
            static unsigned char b[300];
            for (int at = 1; at < 18; at++)
                for (int n = 0; n < 200; n++) {
                    for (int i = 0; i < 300; i++) b[i] = 1;
                    if (memset(b + at, 0x1f3, n) != b + at) return 1;
                    for (int i = 0; i < 300; i++) if (b[i] != (i >= at && i < at + n ? 0xf3 : 1)) return 2;
                }
            return 0;
        }""")
    flags = [*zig.target_flags(load_profile("host").isa), "-static"]
    zig.run("cc", *flags, "-c", "-fno-builtin", tmp_path / "check.c", "-o", tmp_path / "check.o")
    zig.run("cc", *flags, tmp_path / "check.o", zig.RUNTIME / "memset.c", "-o", tmp_path / "check")
    assert subprocess.run([tmp_path / "check"]).returncode == 0
