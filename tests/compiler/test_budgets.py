"""Instruction and traffic budgets for the benchmark workloads, counted under QEMU on one thread."""

import tempfile
from functools import cache

import pytest

import edgepack
from benchmarks.workloads import WORKLOADS
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.compiler.verify import verify
from edgepack.hardware.catalogue import load_profile
from edgepack.models.model import Model

BOARDS = ("pi4", "odroid")
# ncnn 1.0.20261020 on those boards, by `python -m benchmarks.compare`: millions of instructions, then MB.
NCNN = {
    "resnet56": ((24.4, 33.4), (33.7, 26.7)),
    "resnet18": ((239.6, 280.6), (437.0, 308.3)),
    "mobilenet_v2": ((101.2, 114.1), (196.8, 155.2)),
    "basis-layer": ((13.8, 17.3), (45.7, 32.1)),
}
ROWS = {
    "resnet56-lowrank": (0.70, "resnet56"),
    "resnet18-lowrank": (0.95, "resnet18"),
    "resnet18-binary": (0.50, "resnet18"),
    "basis-layer": (1.00, "basis-layer"),
    "resnet56": (0.90, "resnet56"),
    "resnet18": (1.10, "resnet18"),
    "mobilenet_v2": (1.15, "mobilenet_v2"),
}


@cache
def workload(name):
    return Model(WORKLOADS[name].create(), [WORKLOADS[name].shape], name)


@cache
def count(name, board, tuned=True, traffic=False):
    """Millions of instructions and MB of traffic, of a run whose output is right."""
    model, x = workload(name), WORKLOADS[name].example_input()
    with tempfile.TemporaryDirectory() as folder:
        bundle = edgepack.build(model, board, folder, library=False, tuned=tuned, check=False)
        job = Job(bundle.program, [x], threads=1, trace=bundle.manifest.traced)
        result = QemuRunner(load_profile(board), cache=traffic).run(job)
    verify(model, [x], result.outputs, result.trace)
    counts = result.kernel_counts
    return sum(each.instructions for each in counts) / 1e6, sum(
        each.traffic_bytes or 0 for each in counts
    ) / 1e6


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("name", ROWS)
def test_instructions_against_ncnn(name, board):
    share, rival = ROWS[name]
    assert count(name, board)[0] <= share * NCNN[rival][0][BOARDS.index(board)]


@pytest.mark.parametrize(("board", "per_mac"), [("pi4", 0.034), ("odroid", 0.048)])
def test_a_binary_layer_is_near_its_floor(board, per_mac):
    million_macs = 256 * 256 * 9 * 14 * 14 / 1e6
    assert 3 / 128 < count("binary-layer", board)[0] / million_macs <= per_mac


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("dense", ["resnet56", pytest.param("resnet18", marks=pytest.mark.slow)])
def test_low_rank_moves_fewer_bytes_than_dense(dense, board):
    ours = [count(name, board, traffic=True)[1] for name in (f"{dense}-lowrank", dense)]
    assert 0 < ours[0] < ours[1] <= NCNN[dense][1][BOARDS.index(board)]


@pytest.mark.slow
@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("name", ROWS)
def test_traffic_against_ncnn_and_the_cost_of_not_tuning(name, board):
    instructions, traffic = count(name, board, traffic=True)
    assert traffic <= NCNN[ROWS[name][1]][1][BOARDS.index(board)]
    assert count(name, board, tuned=False)[0] <= 1.2 * instructions


def test_resnet18_needs_its_packed_weights_and_16_mb(tmp_path):
    record = edgepack.deploy(workload("resnet18"), "host", out=tmp_path, runs=1, warmup=0)
    assert record.weight_bytes < record.peak_memory_bytes <= record.weight_bytes + 16e6
