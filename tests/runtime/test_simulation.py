"""The plugin's counts and caches, on kernels whose behaviour can be worked out by hand."""

import shutil
from collections import OrderedDict
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.timing import price
from edgepack.runtime import zig
from tests.runtime import programs

ARM = ["pi4", "odroid"]
NOTHING = [np.zeros(1, np.float32)]


@pytest.fixture(scope="module")
def counted_object(tmp_path_factory):
    @cache
    def compiled(board, *flags):
        path = tmp_path_factory.mktemp("counted") / "counted.o"
        source = Path(__file__).with_name("counted.c")
        zig.run("cc", *zig.target_flags(load_profile(board).isa), *flags, "-fPIC", "-c", source, "-o", path)
        return [path]

    return compiled


def counted(program, board, folder, threads=1, warmup=1, **options):
    job = Job(programs.linked(program, board, folder), NOTHING, threads=threads, warmup=warmup)
    return QemuRunner(load_profile(board), **options).run(job).kernel_counts


@pytest.mark.parametrize("board", ARM)
def test_counts_are_exact_and_a_call_is_cheap(objects, tmp_path, board):
    program = programs.bare(objects(board), ("five_each", 1), ("five_each", 101), ("five_each", 1101))
    first, short, long = counted(program, board, tmp_path, cache=False)
    assert long.instructions - short.instructions == 5000
    assert first.instructions < 72
    assert long.traffic_bytes is None
    # Three multiplies of four lanes, at four a cycle.
    assert (long.usage.cycles - short.usage.cycles) / 1000 == pytest.approx(3, rel=0.1)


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


@pytest.mark.parametrize(("board", "held_bytes"), [("pi4", 1 << 20), ("odroid", 1 << 21), ("pi5", 5 << 19)])
@pytest.mark.parametrize(
    "sweeps",
    [[(8192, True), (8192, False)], [(1 << 18, False)], [(1 << 18, True), (1 << 18, False)]],
    ids=["fits", "reads", "writes then reads"],
)
def test_traffic_is_near_that_of_an_lru_cache(objects, tmp_path, board, held_bytes, sweeps):
    calls = [("write_lines" if dirty else "read_lines", lines) for lines, dirty in sweeps]
    counts = counted(programs.bare(objects(board), *calls, arena_bytes=1 << 24), board, tmp_path)
    expected = pytest.approx(lru_traffic(sweeps, held_bytes // 64), rel=0.02, abs=8192)
    assert [count.traffic_bytes for count in counts] == expected


@pytest.mark.parametrize("board", ["pi3", "pi4", "pi5", "odroid"])
def test_a_stream_from_empty_caches_is_read_near_the_published_rate(objects, tmp_path, board):
    published_gb_s = {"pi3": 2.1, "pi4": 4.0, "pi5": 12, "odroid": 3.5}[board]  # sbc-bench
    program = programs.bare(objects(board), ("read_lines", 8192), arena_bytes=1 << 19)
    (call,) = counted(program, board, tmp_path, warmup=0)
    assert call.traffic_bytes == pytest.approx(1 << 19, abs=4096)
    assert 2**19 / price(load_profile(board), call.usage).ms / 1e6 == pytest.approx(published_gb_s, rel=0.3)


def test_lines_that_are_written_whole_are_not_fetched(counted_object, tmp_path):
    program = programs.bare(counted_object("pi3"), ("fill_lines", 1 << 16), arena_bytes=1 << 22)
    assert counted(program, "pi3", tmp_path)[0].traffic_bytes == pytest.approx(1 << 22, rel=0.01)


@pytest.mark.parametrize(("board", "flags"), [("pi3", ()), ("pi2", ()), ("pi2", ("-mthumb",))])
def test_a_prefetch_hides_as_much_latency_as_it_is_early(counted_object, tmp_path, board, flags):
    early = ["fetched_ahead", "fetched_back", "fetched_by_index", *["fetched_to_l2"] * (board == "pi3")]
    names = ["unfetched", "fetched_late", "fetched_amiss", "fetched_unmapped", *early]
    profile, lines, waits, moved = load_profile(board), 2000, {}, {}
    for name in names:
        program = programs.bare(counted_object(board, *flags), (name, lines), arena_bytes=1 << 21)
        (call,) = counted(program, board, tmp_path, warmup=0)
        waits[name] = price(profile, call.usage).memory_ms * 1e6 / lines / profile.cost.memory_latency_ns
        moved[name] = round(call.traffic_bytes / 64 / lines, 1)
    assert moved == dict.fromkeys(names, 1) | {"fetched_amiss": 2}
    for name in names:
        assert waits[name] == pytest.approx(0 if name in early else 1, abs=0.1), name


def test_threads_have_their_own_scratch_in_one_cache_and_wait_for_the_slowest(counted_object, tmp_path):
    def run(tasks, threads):
        program = programs.bare(counted_object("pi4"), ("sweep_scratch", tasks))
        return counted(replace(program, thread_scratch_bytes=384 << 10), "pi4", tmp_path, threads)[0]

    alone, two, four = run(8, 1), run(8, 2), run(8, 4)
    assert alone.traffic_bytes == 0
    assert two.traffic_bytes < 100_000 < 1_000_000 < four.traffic_bytes
    (shares,) = (stage for stage in run(5, 4).usage.stages if len(stage) > 1)
    assert [round(share.instructions / shares[1].instructions, 1) for share in shares] == [2, 1, 1, 1]


@pytest.mark.parametrize("board", ARM)
def test_the_estimate_depends_on_no_path_or_environment(example_on, tmp_path, monkeypatch, board):
    job = Job(example_on(board), [programs.random_input()], 2)
    first = QemuRunner(load_profile(board)).run(job)
    monkeypatch.setenv("PADDING", "x" * 1234)
    moved = replace(job, program=Path(shutil.copy(job.program, tmp_path / ("long" * 20))))
    assert QemuRunner(load_profile(board)).run(moved).kernel_counts == first.kernel_counts


@pytest.mark.parametrize("board", ARM)
def test_a_dry_run_counts_the_same(objects, tmp_path, board):
    program = programs.bare(objects(board), ("five_each", 500), ("write_lines", 50))
    assert counted(program, board, tmp_path, dry=True) == counted(program, board, tmp_path)


@pytest.mark.parametrize("board", ARM)
def test_real_threads_count_as_their_marked_shares_do(counted_object, tmp_path, monkeypatch, board):
    program = programs.bare(counted_object(board), ("sweep_scratch", 40), ("sweep_scratch", 20))
    program, profile = replace(program, thread_scratch_bytes=384 << 10), load_profile(board)
    marked = counted(program, board, tmp_path, 4)
    monkeypatch.setattr(QemuRunner, "_runs_in_turn", lambda *_: False)
    for real, expected in zip(counted(program, board, tmp_path, 4), marked, strict=True):
        assert real.instructions == pytest.approx(expected.instructions, rel=0.03)
        assert real.traffic_bytes == pytest.approx(expected.traffic_bytes, rel=0.1, abs=4096)
        assert price(profile, real.usage).ms == pytest.approx(price(profile, expected.usage).ms, rel=0.1)
