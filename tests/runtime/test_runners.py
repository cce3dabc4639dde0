import sys
from dataclasses import replace

import numpy as np
import pytest

from edgepack.boards import runner
from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.compiler.program import Port
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.timing import price
from edgepack.util.dtype import FLOAT32, DType
from edgepack.util.errors import EdgepackError
from tests.runtime import programs


def test_an_emulated_run_reports_estimates_and_nothing_of_the_emulators(example_on):
    profile, x = load_profile("pi4"), programs.random_input()
    job = Job(example_on("pi4"), [x], 2, runs=50, trace=True)
    result = QemuRunner(profile).run(job)
    assert (result.timing, result.threads) == ("estimated", 4)
    assert (result.cold_ms, result.peak_memory_bytes, result.cpus) == (None, None, [])
    assert result.kernel_ms == [price(profile, call.usage).ms for call in result.kernel_counts]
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


@pytest.mark.parametrize("board", ["host", "pi4"])
def test_a_crash_is_explained(objects, tmp_path, board):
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
    monkeypatch.setenv("EDGEPACK_CACHE", str(tmp_path))
    with pytest.raises(EdgepackError, match=r"none is on the PATH; run `edgepack doctor`.*--host"):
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
