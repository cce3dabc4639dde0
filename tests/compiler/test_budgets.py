"""Budgets of time and traffic for the benchmark workloads, by the simulator, on four threads."""

import pytest

import edgepack
from benchmarks.ours import model_of
from benchmarks.workloads import WORKLOADS
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.hardware.catalogue import load_profile

# Estimated ms, then MB to and from memory.
QUICK = {
    ("resnet56", "fp32", "pi4"): (4.32, 5.29),
    ("resnet56", "int8", "pi3"): (3.72, 1.44),
    ("resnet56", "int8", "odroid"): (2.38, 0),
    ("basis-layer", "fp32", "odroid"): (5.27, 14.58),
    ("binary-layer", "fp32", "pi4"): (0.474, 0),
}
SLOW = {
    ("resnet56", "int8", "pi4"): (2.23, 0.09),
    ("resnet56", "fp16", "pi5"): (0.834, 2.71),
    ("resnet18", "fp32", "pi4"): (58.4, 142.52),
    ("resnet18", "int8", "pi4"): (30, 27.65),
    ("resnet18", "int8", "pi5"): (7.8, 15.05),
    ("resnet18-lowrank", "int8", "pi4"): (20.1, 12.85),
    ("mobilenet_v2", "fp32", "odroid"): (16.2, 28.17),
    ("mobilenet_v2", "int8", "pi4"): (7.37, 8.14),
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
