"""The program on cores that are busy, slowed by a governor, or not those that it was built for."""

import json
import os
import platform
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from edgepack.boards.emulator import find_qemu
from edgepack.compiler.features import needed_features
from edgepack.compiler.library import write_library
from edgepack.compiler.link import link
from edgepack.hardware.catalogue import list_boards, load_profile
from edgepack.hardware.cpuinfo import parse_cpuinfo
from edgepack.runtime import zig
from tests.runtime import programs
from tests.runtime.test_library import CROSS_GLIBC, EXAMPLES
from tests.runtime.test_program import FILES, assert_refused, assert_right, npy, run


def emulator(board, root, files=()):
    """Which shows the program these files in place of this machine's."""
    for name, text in {"proc/cpuinfo": "", **dict(files)}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return [*find_qemu(load_profile(board)), "-L", root]


@pytest.fixture
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


def test_stages_go_on_while_the_calling_thread_has_no_cpu(tmp_path):
    flags = [*zig.target_flags(load_profile("host").isa), "-D_GNU_SOURCE", "-c"]
    zig.run("cc", *flags, Path(__file__).with_name("stalled.c"), "-o", tmp_path / "stalled.o")
    program = programs.bare([tmp_path / "stalled.o"], ("without_the_caller", 2))
    program = replace(program, calls=(replace(program.calls[0], tasks=(2, 2, 2)),))
    command = [programs.linked(program, "host", tmp_path), "--threads=2", "--deadline=20"]
    assert run(command, tmp_path, *FILES[:4], content=npy(np.zeros(1))).returncode == 0


@pytest.mark.parametrize(
    ("options", "least_ms"), [("--runs=3", 300), ("--runs=3 --fps=20", 1000), ("--runs=3 --warmup=0", 0)]
)
def test_the_warm_up_outlasts_two_of_a_governors_samples(example_on, tmp_path, root, options, least_ms):
    governor = f"sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}/cpufreq/scaling_governor"
    command = [*emulator("pi4", root, {governor: "ondemand\n"}), example_on("pi4")]
    done = run(command, tmp_path, *FILES, "--threads=1", *options.split())
    assert_right(done, tmp_path)
    report = json.loads(done.stdout)
    assert report["warmup_ms"] >= least_ms and bool(report["warmup_ms"]) == bool(least_ms)
    assert len(report["samples_ms"]) == 3 and report["clock_mhz"] > 0


@pytest.mark.parametrize(
    ("built", "board", "lacks"),
    [
        ("pi5", "pi4", "the dot product"),
        ("pi5", "pi3", "the dot product"),
        ("pi4-32bit", "pi2", "ARMv8's instructions"),
        ("pi3-32bit", "odroid", "ARMv8's instructions"),
    ],
)
def test_the_wrong_core_is_refused_by_name(example_on, tmp_path, root, built, board, lacks):
    done = run([*emulator(board, root), example_on(built)], tmp_path, *FILES)
    assert_refused(
        done, tmp_path, f"built for {built} ({load_profile(built).core}), and this CPU lacks {lacks}"
    )


@pytest.mark.parametrize(("built", "board"), [("pi4", "pi5"), ("pi4", "pi3"), ("odroid", "pi2")])
def test_another_core_with_the_same_instructions_runs_it(example_on, tmp_path, root, built, board):
    assert_right(run([*emulator(board, root), example_on(built)], tmp_path, *FILES), tmp_path)


def test_the_very_core_runs_it_under_a_kernel_that_knows_none_of_its_features(example_on, tmp_path, root):
    cpuinfo = "".join(f"processor : {cpu}\nCPU part : 0xd0b\n" for cpu in os.sched_getaffinity(0))
    command = [*emulator("pi4", root, {"proc/cpuinfo": cpuinfo}), example_on("pi5")]
    assert_right(run(command, tmp_path, *FILES), tmp_path)


def test_real_boards_report_what_their_profiles_need(shared_data):
    """Linux prints its features in the order of their bits."""
    flags = {
        ("aarch64", "HWCAP"): {10: "asimdhp", 12: "asimdrdm", 20: "asimddp"},
        ("armv7", "HWCAP"): {12: "neon", 16: "vfpv4", 17: "idiva"},
        ("armv7", "HWCAP2"): {4: "crc32"},
    }
    checked = set()
    for dump in (shared_data / "cpuinfo").glob("*.txt"):
        info = parse_cpuinfo(dump.read_text())
        for profile in list_boards():
            is_alike = (profile.isa == "aarch64") == ("asimd" in info.flags)
            if profile.cpu_part and is_alike and profile.cpu_part in {cpu.part for cpu in info.cpus}:
                assert {
                    flags[profile.isa, word][bit] for _, word, bit in needed_features(profile)
                } <= info.flags
                checked.add(profile.name)
    assert checked >= {"odroid", "pi2", "pi3-32bit", "pi5"}


def test_the_library_leaves_its_application_alive_on_the_wrong_core(objects, tmp_path):
    if not CROSS_GLIBC["pi4"].is_dir():
        pytest.skip("needs the package libc6-arm64-cross")
    write_library(programs.example(objects("pi5")), load_profile("pi5"), tmp_path)
    flags = [*zig.target_flags("aarch64", glibc=True), "-I", tmp_path, "-L", tmp_path, "-ledgepack_model"]
    zig.run("cc", EXAMPLES / "classify.c", *flags, "-o", tmp_path / "classify")
    (tmp_path / "lib").symlink_to(CROSS_GLIBC["pi4"] / "lib")
    command = [*emulator("pi4", tmp_path), "-E", f"LD_LIBRARY_PATH={tmp_path}", tmp_path / "classify"]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert done.returncode == 1 and "built for pi5" in done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 extension")
def test_a_build_for_another_pc_is_refused_too(objects, tmp_path, root):
    """Only AMD's cores from before Zen have XOP."""
    profile = load_profile("host").model_copy(update={"name": "old-pc", "features": ("+xop",)})
    link(programs.example(objects("host")), profile, root / "run")
    assert_refused(run([root / "run"], tmp_path, *FILES), tmp_path, "lacks XOP")
    write_library(programs.example(objects("host")), profile, root)
    with pytest.raises(OSError, match="built for old-pc"):
        runpy.run_path(str(root / "edgepack_model.py"))["Model"]()
