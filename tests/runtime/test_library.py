import ctypes
import os
import platform
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgepack.boards.emulator import find_qemu
from edgepack.compiler.library import LIBRARY, write_library
from edgepack.hardware.catalogue import load_profile
from edgepack.runtime import zig
from tests.runtime import programs

EXAMPLES = Path(__file__).parents[2] / "examples"
CROSS_GLIBC = {"pi4": Path("/usr/aarch64-linux-gnu"), "odroid": Path("/usr/arm-linux-gnueabihf")}


def classifier(objects, board, folder):
    """The example with its second output alone. Returns images and what classifying them prints."""
    program = programs.example(objects(board))
    write_library(replace(program, outputs=program.outputs[1:]), load_profile(board), folder)
    images = programs.random_input((6, 3, 7))
    scores = programs.expected(images)[1].reshape(6, -1)
    return images, [(row.argmax(), pytest.approx(row.max(), abs=1e-4)) for row in scores]


def printed(command, **options):
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60, **options).stdout
    words = [line.replace(",", "").split() for line in lines.decode().splitlines()]
    return [(int(line[1]), float(line[3])) for line in words]


def test_c_example_builds_with_the_system_compiler(objects, tmp_path):
    images, expected = classifier(objects, "host", tmp_path)
    flags = ["-Wall", "-Werror", "-I", tmp_path, "-L", tmp_path, "-ledgepack_model", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["cc", EXAMPLES / "classify.c", *flags, "-o", tmp_path / "classify"], check=True)
    assert printed([tmp_path / "classify"], input=images.tobytes()) == expected
    pixels = subprocess.run([tmp_path / "classify"], input=bytes(21), capture_output=True)
    assert pixels.returncode == 1 and b"give 21 floats" in pixels.stderr


@pytest.mark.parametrize("board", CROSS_GLIBC)
def test_c_example_runs_against_debians_arm_glibc(objects, tmp_path, board):
    if not CROSS_GLIBC[board].is_dir():
        pytest.skip("needs the packages libc6-arm64-cross and libc6-armhf-cross")
    images, expected = classifier(objects, board, tmp_path)
    profile = load_profile(board)
    flags = [*zig.target_flags(profile.isa, glibc=True), "-I", tmp_path, "-L", tmp_path, "-ledgepack_model"]
    zig.run("cc", EXAMPLES / "classify.c", *flags, "-o", tmp_path / "classify")
    qemu = [*find_qemu(profile), "-L", CROSS_GLIBC[board], "-E", f"LD_LIBRARY_PATH={tmp_path}"]
    assert printed([*qemu, tmp_path / "classify"], input=images.tobytes()) == expected


def test_python_example(objects, tmp_path):
    images, expected = classifier(objects, "host", tmp_path)
    np.save(tmp_path / "images.npy", images)
    command = [sys.executable, EXAMPLES / "classify.py", tmp_path / "images.npy"]
    assert printed(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}) == expected


@pytest.fixture(scope="module")
def wrap(objects, tmp_path_factory):
    def model_class(rounds=5):
        folder = tmp_path_factory.mktemp("a 'library', $(here)")
        write_library(programs.example(objects("host"), rounds=rounds), load_profile("host"), folder)
        return runpy.run_path(str(folder / "edgepack_model.py"))["Model"], folder

    return model_class


def test_two_models_in_one_process_serve_several_threads(wrap):
    models = {rounds: wrap(rounds)[0](threads=2) for rounds in (2, 9)}
    images = programs.random_input((40, 3, 7))
    with ThreadPoolExecutor(4) as pool:
        for rounds, model in models.items():
            rotated = [outputs[1] for outputs in pool.map(model, images)]
            np.testing.assert_allclose(
                np.concatenate(rotated), programs.expected(images, rounds)[1], 1e-5, 1e-5
            )


def test_wrapper_converts_what_it_can_and_refuses_the_rest(wrap):
    model_class, _ = wrap()
    x = programs.random_input()
    with model_class() as model:
        assert (model.input_shapes, model.output_shapes) == ([(1, 3, 7)], [(1, 3, 7)] * 2)
        np.testing.assert_array_equal(model(np.asfortranarray(x, np.float64))[0], model(x)[0])
        with pytest.raises(ValueError, match=r"shape \(1, 7, 3\); the model takes \(1, 3, 7\)"):
            model(x.reshape(1, 7, 3))
        for kind in ("uint8", "int64", "bool", "complex64"):
            with pytest.raises(ValueError, match=f"holds {kind} values.*normalise"):
                model(np.ones(x.shape, kind))
        with pytest.raises(ValueError, match="takes 1 input"):
            model(x, x)
    with pytest.raises(ValueError, match="closed"):
        model(x)
    with pytest.raises(ValueError, match="threads is -1"):
        model_class(-1)


def test_library_exports_its_header_alone_and_checks_its_arguments(wrap):
    library = ctypes.CDLL(str(wrap()[1] / LIBRARY), use_errno=True)
    assert not any(hasattr(library, name) for name in ("scale", "ep_the_model", "ep_engine_create"))
    assert library.edgepack_load(257) == 0
    assert library.edgepack_run(None, None, None) == -1
    assert ctypes.get_errno() == 22


@pytest.mark.skipif(platform.machine() != "x86_64", reason="denormals are flushed on x86 alone")
def test_denormals_are_flushed_in_kernels_but_not_in_the_caller(wrap):
    with wrap()[0](threads=1) as model:
        scaled, _ = model(np.full((1, 3, 7), -95, np.float32))  # exp(-95) is 5.5e-42
    assert not scaled.view(np.uint32).any()
    assert (np.full(4, 1e-30, np.float32) * np.float32(1e-10)).view(np.uint32).all()


def test_a_forked_child_can_run_and_free_its_parents_model(wrap):
    script = """
import os, numpy as np
from edgepack_model import Model
model, x = Model(threads=3), np.ones((1, 3, 7))
before = model(x)[1]
if os.fork() == 0:
    same = (model(x)[1] == before).all() and len(os.listdir("/proc/self/task")) == 3
    model.close()
    os._exit(7 if same else 1)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=wrap()[1], timeout=60) == b"7\n"
