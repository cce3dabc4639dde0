"""A family of kernels is one class and one row of the registry; and the object cache knows its sources."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import edgepack
from edgepack.compiler import codegen, tuning
from edgepack.formats.project import tuning_folder
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels import schedules
from edgepack.kernels.codegen.builder import splat
from edgepack.kernels.schedules import Algorithm, Schedule
from edgepack.kernels.stages import ConvStage, Pass
from edgepack.measure.latency import LatencyModel, LayerTimes
from tests.kernels.harness import check


class Outer(ConvStage):
    """A 1x1 convolution of one channel, which is an outer product."""

    name = "outer"

    @staticmethod
    def blocks(core, conv):
        pointwise = conv.window.is_pointwise(0) and conv.window.is_pointwise(1)
        return [(1, 1)] if pointwise and conv.in_channels == 1 and not conv.residual else []

    def pack(self, weight):
        return np.ascontiguousarray(weight)

    def passes(self, rows, together):
        def emit(b, strip, unit):
            with b.loop(self.window.out[1]) as x, b.loop(self.out_pitch // self.lanes) as vector:
                value = b.load(strip.source + ((strip.first_row + unit) * self.in_row + x * self.in_pitch), 1)
                at = vector * self.lanes
                total = splat(value, self.lanes) * b.load(strip.weights + at) + b.load(strip.bias + at)
                b.store(
                    strip.target + (unit * self.out_row + x * self.out_pitch + at),
                    self.finish(b, total, None),
                )

        return [Pass(rows, emit, {"pointwise": rows * self.out_row / self.lanes})]


@pytest.fixture
def outer(monkeypatch, tmp_path, empty_cache):  # The cache cannot know of changes to this file.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(schedules.FAMILIES, "outer", Outer)
    schedules.ranked_schedules.cache_clear()
    yield
    schedules.ranked_schedules.cache_clear()


def test_a_registered_family_is_compiled_priced_and_tuned(outer):
    built = check("pi4", [(nn.Sequential(nn.Conv2d(1, 10, 1), nn.ReLU()), (1, 1, 9, 7))], threads=[3])
    step = built.network.steps[0]
    assert step.kernel.name == "outer"

    model, graph = LatencyModel.load("pi4", 1), built.model.graph
    assert LayerTimes(model, graph).ms(graph.nodes[0]) == pytest.approx(model.network_ms(built.network)[0])
    assert edgepack.tune(built.model, "pi4", trials=2).new == 1

    for family in ("direct", "outer"):
        record = tuning.Record(schedule=Schedule((Algorithm(family),), 5, (None,)), timing="measured", gain=2)
        tuning.write_records(tuning_folder(), Core.of(load_profile("pi4")), {step.chain.key: record})
        kernel = model.lower(graph).steps[0].kernel
        assert family in kernel.name and kernel.rows == 5


def test_a_change_to_anything_that_the_kernels_import_changes_the_caches_key(monkeypatch, tmp_path):
    package = Path(edgepack.__file__).parent
    sources = {path.relative_to(package).as_posix() for path in (package / "kernels").rglob("*.py")}
    imports = [
        re.findall(r"^from edgepack\.(\w+)\.(\w+)", (package / name).read_text(), re.M) for name in sources
    ]
    sources |= {f"{folder}/{name}.py" for found in imports for folder, name in found} | {
        "compiler/codegen.py"
    }
    copy = shutil.copytree(
        package, tmp_path / "edgepack", ignore=shutil.ignore_patterns("__pycache__", "zoo")
    )
    monkeypatch.setattr(codegen, "_PACKAGE", copy)
    digests = {codegen._generator_digest.__wrapped__()}
    for name in sources:
        (copy / name).write_text("# changed")
        digests.add(codegen._generator_digest.__wrapped__())
    assert len(digests) == len(sources) + 1 > 20
