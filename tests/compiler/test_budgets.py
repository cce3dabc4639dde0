"""Budgets of time and traffic for the benchmark workloads, by the simulator, on four threads.

This is a regression guard only. The budgets record what our own simulator gave, so they show that a change
moved it, and are no evidence of speed on a board.
"""

import pytest

import edgepack
from benchmarks.ours import model_of
from benchmarks.workloads import WORKLOADS
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.hardware.catalogue import load_profile

# Estimated ms, then MB to and from memory.
QUICK = {
    ("resnet56", "fp32", "pi4"): (4.4, 5.29),
    ("resnet56", "int8", "pi3"): (3.73, 1.43),
    ("resnet56", "int8", "odroid"): (2.4, 0),
    ("basis-layer", "fp32", "odroid"): (5.27, 14.55),
    ("binary-layer", "fp32", "pi4"): (0.477, 0),
}
SLOW = {
    ("resnet56", "int8", "pi4"): (2.25, 0.08),
    ("resnet56", "fp16", "pi5"): (0.834, 2.74),
    ("resnet18", "fp32", "pi4"): (58.5, 142.84),
    ("resnet18", "int8", "pi4"): (29.8, 27.64),
    ("resnet18", "int8", "pi5"): (7.29, 16.1),
    ("resnet18-lowrank", "int8", "pi4"): (20.3, 12.89),
    ("mobilenet_v2", "fp32", "odroid"): (16.2, 28.18),
    ("mobilenet_v2", "int8", "pi4"): (7.44, 8.14),
}


@pytest.mark.parametrize(
    ("name", "precision", "board"), [*QUICK, *(pytest.param(*each, marks=pytest.mark.slow) for each in SLOW)]
)
def test_time_and_traffic(name, precision, board, tmp_path):
    """A gain fails too, so that the budgets never go slack: write the new figure here and in the docs."""
    workload = WORKLOADS[name]
    bundle = edgepack.build(model_of(workload, precision), board, tmp_path, library=False, check=False)
    job = Job.of(bundle, [workload.example_input()], threads=4, trace=False)
    result = QemuRunner(load_profile(board), dry=True).run(job)
    counted = result.samples_ms[0], sum(each.traffic_bytes for each in result.kernel_counts) / 1e6
    assert counted == pytest.approx((QUICK | SLOW)[name, precision, board], rel=0.025, abs=0.02)


def test_resnet18_is_near_the_size_of_its_weights_and_runs_in_128_mb(tmp_path):
    workload = WORKLOADS["resnet18"]
    model = model_of(workload)
    record = edgepack.deploy(model, "host", out=tmp_path, runs=1, warmup=0)
    assert record.weight_bytes < 1.5 * sum(each.nbytes for each in model.module.parameters())
    assert record.weight_bytes < record.peak_memory_bytes <= record.weight_bytes + 16e6 < 128e6
