import io
import sys
from collections import OrderedDict
from dataclasses import replace

import numpy as np
import pytest

from edgepack.boards import counting, runner
from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner, find_qemu
from edgepack.boards.runner import Job
from edgepack.compiler.library import write_library
from edgepack.compiler.program import Port
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.cost import estimate_ms
from edgepack.util.dtype import FLOAT32, DType
from edgepack.util.errors import EdgepackError
from tests.runtime import programs

ARM = ["pi4", "odroid"]


def needs_plugin(profile):
    if not counting.takes_plugin(find_qemu(profile)[0], profile.isa):
        pytest.skip("needs a QEMU that takes the plugin")


def counted(program, profile, folder, **options):
    job = Job(programs.linked(program, profile, folder), [np.zeros(1, np.float32)], threads=1)
    return QemuRunner(profile, **options).run(job).kernel_counts


@pytest.mark.parametrize("board", ARM)
def test_counts_are_exact_and_a_call_is_cheap(objects, tmp_path, board):
    program = programs.bare(objects(board), ("five_each", 1), ("five_each", 1), ("five_each", 1001))
    first, short, long = counted(program, load_profile(board), tmp_path, cache=False)
    assert long.instructions - short.instructions == 5000
    assert (short.multiply_adds, long.multiply_adds, long.traffic_bytes) == (2, 2002, None)
    assert max(first.instructions, short.instructions) < 72


@pytest.mark.parametrize("board", ARM)
def test_the_log_gives_the_plugins_counts(objects, tmp_path, board, monkeypatch, capsys):
    profile = load_profile(board)
    needs_plugin(profile)
    program = programs.bare(objects(board), ("five_each", 70000), ("write_lines", 50), ("five_each", 3))
    by_plugin = counted(program, profile, tmp_path, cache=False)
    monkeypatch.setattr(counting, "takes_plugin", lambda *_: False)
    assert counted(program, profile, tmp_path) == by_plugin
    assert "leaves out cache misses" in capsys.readouterr().err


def test_the_log_of_a_qemu_without_a_disassembler():
    log = (
        b"----------------\nIN: \n0x00400000:  \nOBJD-T: 20cc224e00040071\nOBJD-T: c1ffff54\n\n"
        + b"Trace 0: 0x7f10 [0/400000/0/0] \n" * 4
        + b"12 close(-7700002) = -1 errno=9 (Bad file descriptor)\n"
    )
    assert counting.read_log(io.BytesIO(log), "aarch64") == [[12, 4]]


def lru_traffic(sweeps, lines):
    """Bytes that each sweep of (lines, dirty) moves through one fully associative cache, the second time."""
    held = OrderedDict()
    for _ in range(2):
        moved = [0] * len(sweeps)
        for index, (count, dirty) in enumerate(sweeps):
            for line in range(count):
                moved[index] += 64 * (line not in held)
                held[line] = held.pop(line, False) or dirty
                if len(held) > lines:
                    moved[index] += 64 * held.popitem(last=False)[1]
    return moved


@pytest.mark.parametrize(("board", "llc_bytes"), [("pi4", 1 << 20), ("odroid", 3 << 18)])
@pytest.mark.parametrize(
    "sweeps",
    [[(8192, True), (8192, False)], [(65536, False)], [(65536, True)], [(65536, True), (65536, False)]],
    ids=["fits", "reads", "writes", "writes then reads"],
)
def test_traffic_is_that_of_an_lru_cache(objects, tmp_path, board, llc_bytes, sweeps):
    profile = load_profile(board).model_copy(update={"llc_bytes": llc_bytes})
    needs_plugin(profile)
    calls = [("write_lines" if dirty else "read_lines", lines) for lines, dirty in sweeps]
    counts = counted(programs.bare(objects(board), *calls, arena_bytes=1 << 22), profile, tmp_path)
    # The first level holds back a few dirty lines, and the stack adds some.
    expected = pytest.approx(lru_traffic(sweeps, llc_bytes // 64), abs=2 * profile.l1_bytes)
    assert [count.traffic_bytes for count in counts] == expected


def test_without_a_warm_up_the_caches_start_empty(objects, tmp_path):
    profile = load_profile("pi4")
    needs_plugin(profile)
    program = programs.bare(objects("pi4"), ("read_lines", 8192), arena_bytes=1 << 19)
    job = Job(programs.linked(program, "pi4", tmp_path), [np.zeros(1, np.float32)], warmup=0)
    assert QemuRunner(profile).run(job).kernel_counts[0].traffic_bytes == pytest.approx(1 << 19, abs=2048)


def test_an_emulated_run_reports_estimates_and_nothing_of_the_emulators(example_on):
    profile, x = load_profile("pi4"), programs.random_input()
    job = Job(example_on("pi4"), [x], 2, runs=50, trace=True)
    result = QemuRunner(profile).run(job)
    assert (result.timing, result.threads) == ("estimated", 4)
    assert (result.cold_ms, result.peak_memory_bytes, result.cpus) == (None, None, [])
    assert result.kernel_ms == [
        estimate_ms(profile, call.instructions, call.traffic_bytes or 0, 4, call.multiply_adds)
        for call in result.kernel_counts
    ]
    assert result.samples_ms == [sum(result.kernel_ms)]
    assert result.trace == result.outputs[0].tobytes()
    np.testing.assert_allclose(result.outputs[1], programs.expected(x)[1], 1e-5, 1e-5)
    assert QemuRunner(profile).run(replace(job, runs=0)).kernel_counts is None


def test_a_local_run_is_measured(example_on):
    result = programs.runner_for("host").run(Job(example_on("host"), [programs.random_input()], 2, 1, runs=6))
    assert (result.timing, len(result.samples_ms), len(result.kernel_ms)) == ("measured", 6, 2)


def test_several_inputs_must_hold_as_many_batches(objects, tmp_path):
    ports = (Port(0, (2, 3)), Port(64, ()))
    program = replace(programs.bare(objects("host")), inputs=(ports[0], Port(64, (1,))), outputs=ports)
    x, y = programs.random_input((6, 3)), programs.random_input((3,))
    job = Job(programs.linked(program, "host", tmp_path), [x, y], 2)
    for output, expected in zip(programs.runner_for("host").run(job).outputs, (x, y), strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)
    with pytest.raises(EdgepackError, match=r"holds 2 batches but .* holds 3"):
        programs.runner_for("host").run(replace(job, inputs=[x, y[:2]]))


@pytest.mark.parametrize(("board", "plugin"), [("host", False), ("pi4", True), ("pi4", False)])
def test_a_crash_is_explained(objects, tmp_path, monkeypatch, board, plugin):
    if not plugin:
        monkeypatch.setattr(counting, "takes_plugin", lambda *_: False)
    program = programs.linked(programs.bare(objects(board), ("crash", 1)), board, tmp_path)
    chosen = (LocalRunner if board == "host" else QemuRunner)(load_profile(board))
    with pytest.raises(EdgepackError, match="status 139: it crashed"):
        chosen.run(Job(program, [np.zeros(1, np.float32)]))


def test_without_qemu_or_linux_the_error_names_the_way_out(monkeypatch, tmp_path):
    pi4, host = load_profile("pi4"), load_profile("host")
    with pytest.raises(EdgepackError, match="--host"):
        QemuRunner(host)
    with pytest.raises(EdgepackError, match="needs Linux on armv7"):
        LocalRunner(load_profile("odroid"))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(EdgepackError, match=r"apt install qemu-user.*--host"):
        QemuRunner(pi4)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(EdgepackError, match=r"only on Linux.*--host"):
        QemuRunner(pi4)


def test_something_other_than_timings_is_an_error(tmp_path):
    with pytest.raises(EdgepackError, match="instead of its timings"):
        runner.read_result(Job(tmp_path, []), "Welcome\n", tmp_path, "measured")


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float64", ">f4"])
def test_an_input_of_another_type_is_refused_and_never_cast(tmp_path, dtype):
    with pytest.raises(EdgepackError, match=f"input 1 holds {dtype} values, and the program takes float32"):
        Job(tmp_path, [programs.random_input(), np.ones(3, dtype)])


@pytest.mark.parametrize("board", ["host", "odroid"])
def test_a_port_of_bytes_passes_them_whole_and_refuses_floats(objects, tmp_path, board):
    uint8 = DType("uint8", 8, "uint8", "uint8", 1)
    ports = (Port(0, (1, 5), uint8), Port(64, (1,)))
    program = replace(programs.bare(objects(board)), inputs=ports, outputs=ports)
    inputs = [np.arange(246, 256, dtype=np.uint8).reshape(2, 5), programs.random_input((2,))]
    job = Job(programs.linked(program, board, tmp_path), inputs, 2, input_dtypes=[uint8, FLOAT32])
    for output, expected in zip(programs.runner_for(board).run(job).outputs, inputs, strict=True):
        np.testing.assert_array_equal(output, expected, strict=True)
    with pytest.raises(EdgepackError, match="holds '<f4' values, not uint8"):
        programs.runner_for(board).run(Job(job.program, [x.astype(np.float32) for x in inputs], 2))
    with pytest.raises(EdgepackError, match="C library passes only float32"):
        write_library(program, load_profile(board), tmp_path)
