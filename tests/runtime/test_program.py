"""The built program as a user on the board meets it: as shipped, and under the host gcc's sanitizers."""

import io
import json
import os
import platform
import resource
import signal
import stat
import subprocess
import time
from functools import cache

import numpy as np
import pytest

from edgepack.boards.emulator import find_qemu
from edgepack.compiler.link import PROGRAM_SOURCES, write_model_source
from edgepack.hardware.catalogue import load_profile
from edgepack.runtime import zig
from tests.runtime import programs

FILES = ["--input", "x.npy", "--output", "a.npy", "--output", "b.npy"]
X = programs.random_input()
MEMORY_CAP = 64 << 20


@pytest.fixture(scope="module")
def build(example_on, tmp_path_factory):
    """From "shipped", "address" or "thread" to the command that starts that build of the example."""

    @cache
    def built(kind):
        if kind == "shipped":
            return ["prlimit", f"--as={MEMORY_CAP}", example_on("host")]
        folder = tmp_path_factory.mktemp(kind)
        write_model_source(programs.example(), load_profile("host"), folder)
        checks = "address,undefined" if kind == "address" else kind
        flags = ["-O1", "-g", f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-Wall", "-Werror"]
        sources = [*(zig.RUNTIME / name for name in PROGRAM_SOURCES), programs.KERNELS, "model.c"]
        command = [
            "gcc",
            *flags,
            "-D_GNU_SOURCE",
            "-I",
            zig.RUNTIME,
            *sources,
            "-pthread",
            "-lm",
            "-o",
            "run",
        ]
        subprocess.run(command, cwd=folder, check=True)
        # gcc 12's sanitizers cannot place their shadow memory under the wide randomisation of newer kernels.
        return ["setarch", platform.machine(), "--addr-no-randomize", folder / "run"]

    return built


@pytest.fixture(params=["shipped", "address"])
def program(build, request):
    return build(request.param)


def npy(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + data


def shaped(shape):
    return with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}", X.tobytes())


def run(command, folder, *options, content=None, **settings):
    (folder / "x.npy").write_bytes(npy(X) if content is None else content)
    return subprocess.run(
        [*command, *options], cwd=folder, capture_output=True, text=True, timeout=120, **settings
    )


def assert_right(done, folder, x=X):
    assert (done.returncode, done.stderr) == (0, "")
    for name, expected in zip(("a.npy", "b.npy"), programs.expected(x), strict=True):
        np.testing.assert_allclose(np.load(folder / name), expected, 1e-5, 1e-5, strict=True)


def assert_refused(done, folder, message, status=1):
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr and len(done.stderr.splitlines()) == 1
    assert os.listdir(folder) == ["x.npy"]


GOOD = {
    "version 2": npy(X, (2, 0)),
    "version 3": npy(X, (3, 0)),
    "float64": npy(X.astype(np.float64)),
    "no batch dimension": npy(X[0]),
    "another writer": with_header('{"shape":(1,3,7,),"fortran_order":False,"descr":"<f4"}', X.tobytes()),
}

BAD = {
    "empty": (b"", "not a .npy file"),
    "an archive": (b"PK\x03\x04" + bytes(99), "not a .npy file"),
    "cut in the header": (npy(X)[:40], "cut short"),
    "cut in the data": (npy(X)[:-1], "cut short"),
    "too long": (npy(X) + b"\0", "more data"),
    "future version": (b"\x93NUMPY\x04" + npy(X)[7:], "version 4.0"),
    "huge header": (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", "over the limit"),
    "huge batch": (shaped((2**31 - 1, 3, 7)), "cut short"),
    "batch that wraps": (shaped((2**62 + 1, 3, 7)), "has shape"),
    "endless number": (shaped((10**40, 3, 7)), "damaged header"),
    "negative": (shaped((-1, 3, 7)), "damaged header"),
    "no batch at all": (shaped((0, 3, 7)), "has shape (0, 3, 7)"),
    "most dimensions": (shaped((10**17,) * 64), "has shape"),
    "too many dimensions": (shaped((1,) * 65), "damaged header"),
    "transposed": (npy(X.reshape(1, 7, 3)), "shape (1, 7, 3); the model takes (1, 3, 7)"),
    "scalar": (npy(np.array(1, np.float32)), "has shape ()"),
    "integers": (npy(X.astype(np.int32)), "'<i4'"),
    "big-endian": (npy(X.astype(">f4")), "'>f4'"),
    "pickled": (npy(X.astype(object)), "'|O'"),
    "Fortran order": (npy(np.asfortranarray(X)), "Fortran order"),
    "open string": (with_header("{'descr': '<f4"), "damaged header"),
}


@pytest.mark.parametrize("case", GOOD)
def test_files_as_others_write_them(program, tmp_path, case):
    assert_right(run(program, tmp_path, *FILES, content=GOOD[case]), tmp_path)


@pytest.mark.parametrize("case", BAD)
def test_bad_files_are_refused(program, tmp_path, case):
    content, message = BAD[case]
    assert_refused(run(program, tmp_path, *FILES, content=content), tmp_path, message)


def test_an_altered_header_is_refused_or_read_as_before(program, tmp_path):
    generator, statuses = np.random.default_rng(0), set()
    for _ in range(100):
        content = bytearray(npy(X))
        content[generator.integers(128)] = generator.choice(list(b"\0\xff '\"(),:{}0139"))
        done = run(program, tmp_path, *FILES, content=content)
        statuses.add(done.returncode)
        if done.returncode == 0:
            assert_right(done, tmp_path)
        else:
            assert done.stderr.startswith("error: x.npy ")
    assert statuses == {0, 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FILES[:4], "has 2 outputs, but --output was given 1 time"),
        ([*FILES[:5], "./a.npy"], "named twice"),
        ([*FILES[:5], "./x.npy"], "would destroy the input x.npy"),
        ([*FILES, "--trace", "x.npy"], "would destroy the input x.npy"),
        ([*FILES, "--runs", "ten"], "--runs takes a whole number"),
        ([*FILES, "--runs", "9" * 30], "--runs takes a whole number"),
        ([*FILES, "--threads", "0"], "from 1 to 256"),
        ([*FILES, "--warmup"], "--warmup needs a value"),
        ([*FILES, "--fast"], "unknown option '--fast'"),
        (["x.npy"], "unexpected argument 'x.npy'"),
    ],
)
def test_bad_usage(program, tmp_path, options, message):
    assert_refused(run(program, tmp_path, *options), tmp_path, message, 2)


@pytest.mark.parametrize(
    ("at", "path"), [(1, "absent.npy"), (1, "."), (5, "absent/b.npy"), (5, "."), (5, "")]
)
def test_bad_paths_are_named(program, tmp_path, at, path):
    done = run(program, tmp_path, *FILES[:at], path, *FILES[at + 1 :])
    assert_refused(done, tmp_path, f"cannot {'read' if at == 1 else 'write'} {path}:")


def test_help_gives_the_shapes(program, tmp_path):
    assert "output 1: float32 [1, 3, 7]" in run(program, tmp_path, "--help").stdout


def test_timings(program, tmp_path):
    done = run(program, tmp_path, *FILES, "--runs=7", "--profile=4", "--threads=2")
    assert_right(done, tmp_path)
    report = json.loads(done.stdout)
    assert (report["threads"], len(report["samples_ms"]), len(report["kernel_ms"])) == (2, 7, 2)
    assert min(report["cold_ms"], *report["samples_ms"], *report["kernel_ms"]) > 0
    once = json.loads(run(program, tmp_path, *FILES).stdout)
    assert once["samples_ms"] == [once["cold_ms"]]


@pytest.mark.parametrize("kind", ["shipped", "address", "thread"])
@pytest.mark.parametrize("threads", [2, 3, 8])
def test_threads_do_each_task_once_and_in_order(build, tmp_path, kind, threads):
    x = programs.random_input((2000 if kind == "shipped" else 200, 3, 7))
    assert_right(run(build(kind), tmp_path, *FILES, f"--threads={threads}", content=npy(x)), tmp_path, x)


@pytest.mark.parametrize("kind", ["shipped", "thread"])
def test_a_slow_pipe_lets_workers_sleep_and_wake(build, tmp_path, kind):
    x = programs.random_input((5, 3, 7))
    command = [*build(kind), "--input=/dev/stdin", *FILES[2:], "--threads=3"]
    with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, bufsize=0) as process:
        for piece in [npy(x)[: -x.nbytes], *(row.tobytes() for row in x)]:
            process.stdin.write(piece)
            time.sleep(0.03)
    assert_right(subprocess.CompletedProcess(command, process.returncode, stderr=""), tmp_path, x)


def test_a_full_disk_keeps_the_previous_output(program, tmp_path):
    (tmp_path / "a.npy").write_text("previous")
    done = run(
        program, tmp_path, *FILES, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150, 150))
    )
    assert done.returncode == 1 and "cannot write a.npy" in done.stderr
    assert sorted(os.listdir(tmp_path)) == ["a.npy", "x.npy"]
    assert (tmp_path / "a.npy").read_text() == "previous"


def test_pipes_and_links_are_written_through_not_replaced(program, tmp_path):
    os.mkfifo(tmp_path / "a.npy")
    (tmp_path / "real").touch()
    (tmp_path / "b.npy").symlink_to("real")
    with open(os.open(tmp_path / "a.npy", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert run(program, tmp_path, *FILES).returncode == 0
        assert np.load(io.BytesIO(pipe.read())).shape == np.load(tmp_path / "real").shape == X.shape
    assert stat.S_ISFIFO((tmp_path / "a.npy").stat().st_mode)


def test_too_little_memory(objects, tmp_path, tmp_path_factory):
    large = programs.bare(objects("host"), arena_bytes=2 * MEMORY_CAP)
    command = [
        "prlimit",
        f"--as={MEMORY_CAP}",
        programs.linked(large, "host", tmp_path_factory.mktemp("large")),
    ]
    assert_refused(run(command, tmp_path, *FILES[:4], content=npy(np.zeros(1))), tmp_path, "134.2 MB")


def test_too_many_threads_for_the_memory(build, tmp_path):
    assert_refused(run(build("shipped"), tmp_path, *FILES, "--threads=200"), tmp_path, "fewer --threads")


def test_deadline_and_interruption_leave_nothing(objects, tmp_path, tmp_path_factory):
    hangs = programs.linked(
        programs.bare(objects("host"), ("hang", 2)), "host", tmp_path_factory.mktemp("hang")
    )
    done = run([hangs], tmp_path, *FILES[:4], "--deadline=1", "--threads=1", content=npy(np.zeros(1)))
    assert_refused(done, tmp_path, "deadline", 124)
    with subprocess.Popen([hangs, *FILES[:4], "--deadline=30"], cwd=tmp_path) as process:
        while len(os.listdir(tmp_path)) == 1 and process.poll() is None:
            time.sleep(0.01)
        process.terminate()
    assert (process.returncode, os.listdir(tmp_path)) == (-signal.SIGTERM, ["x.npy"])


@pytest.mark.parametrize(
    ("parts", "allowed", "threads", "used"),
    [
        (["0xc07", "0xc0f"], [0, 1], None, [1]),
        (["0xc0f", "0xc07"], [0, 1], 3, [0]),
        (["0xc0f", "0xc0f"], [0, 1], None, [0, 1]),
        # Were each thread given a core, two such programs would share one and leave the other idle.
        (["0xc0f", "0xc0f"], [0, 1], 1, [0, 1]),
        (["0xc0f", "0xc0f"], [0], None, [0]),
        (["0xc07", "0xc0f"], [0], None, [0]),
        (["0xd08", "0xd08"], [0, 1], 1, [0, 1]),
        ([None, "0xc0f"], [0, 1], None, [0, 1]),
    ],
)
def test_threads_stay_on_the_cluster_and_in_the_inherited_mask(
    example_on, tmp_path, parts, allowed, threads, used
):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/cpuinfo").write_text(
        "".join(
            f"processor\t: {cpu}\n" + f"CPU part\t: {part}\n\n" * bool(part)
            for cpu, part in zip(cpus, parts, strict=True)
        )
    )
    mask = ",".join(str(cpus[index]) for index in allowed)
    command = ["taskset", "-c", mask, *find_qemu(load_profile("odroid")), "-L", tmp_path, "-strace"]
    done = run([*command, example_on("odroid")], tmp_path, *FILES, *[f"--threads={threads}"] * bool(threads))
    report = json.loads(done.stdout)
    assert (report["cpus"], report["threads"]) == ([cpus[index] for index in used], threads or len(used))
    on_cluster = any(parts[index] == "0xc0f" for index in allowed)
    assert done.stderr.count("sched_setaffinity") == report["threads"] * on_cluster
