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
# Millions of instructions on each board, then MB of traffic, as in docs/performance.md.
COUNTED = {
    "resnet56": ((13.9, 15.2), (14.5, 13.9)),
    "resnet56-lowrank": ((12.5, 13.9), (3.88, 3.76)),
    "resnet18": ((198.8, 215.8), (254.7, 237.5)),
    "resnet18-lowrank": ((164.8, 178.0), (101.4, 87.5)),
    "resnet18-binary": ((68.9, 75.2), (34.3, 25.6)),
    "mobilenet_v2": ((92.8, 102.5), (57.8, 50.1)),
    "basis-layer": ((13.8, 14.0), (12.1, 11.1)),
    "binary-layer": ((3.37, 3.54), (0, 0)),
}
# The same of ncnn 1.0.20261020, by `python -m benchmarks.compare`.
NCNN = {
    "resnet56": ((24.5, 33.4), (33.7, 26.7)),
    "resnet18": ((239.6, 280.6), (437.0, 308.3)),
    "mobilenet_v2": ((101.2, 114.1), (196.8, 155.2)),
    "basis-layer": ((14.0, 17.6), (45.7, 32.1)),
}
SLOW_TO_SIMULATE = ("resnet18", "resnet18-lowrank", "resnet18-binary", "mobilenet_v2")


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


def assert_on_budget(counted, name, board, quantity):
    """A gain fails too, so that the budgets never go slack: write the new figure here and in the docs."""
    column = BOARDS.index(board)
    assert counted == pytest.approx(COUNTED[name][quantity][column], rel=0.025, abs=0.005)
    assert name not in NCNN or counted <= NCNN[name][quantity][column]


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("name", COUNTED)
def test_instructions(name, board):
    assert_on_budget(count(name, board, traffic=name not in SLOW_TO_SIMULATE)[0], name, board, 0)


@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_TO_SIMULATE)) for name in COUNTED]
)
def test_traffic(name, board):
    assert_on_budget(count(name, board, traffic=True)[1], name, board, 1)


@pytest.mark.slow
@pytest.mark.parametrize("board", BOARDS)
@pytest.mark.parametrize("name", COUNTED)
def test_the_cost_of_not_tuning(name, board):
    assert count(name, board, tuned=False)[0] <= 1.2 * count(name, board, traffic=True)[0]


def test_resnet18_needs_its_packed_weights_and_16_mb(tmp_path):
    record = edgepack.deploy(workload("resnet18"), "host", out=tmp_path, runs=1, warmup=0)
    assert record.weight_bytes < record.peak_memory_bytes <= record.weight_bytes + 16e6
