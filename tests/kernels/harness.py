"""Runs many small layers as the branches of one program, and compares each with PyTorch."""

import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.compiler.assemble import assemble
from edgepack.compiler.link import link
from edgepack.compiler.lowering import lower
from edgepack.compiler.tuning import Tuning
from edgepack.compiler.verify import verify
from edgepack.graph.integer.quantising import by_extremes
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.kernels.gemm.product import tile_shapes
from edgepack.kernels.schedules import ranked_schedules
from edgepack.models.coding import remember_coding
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.util.dtype import FLOAT16

BOARDS = ["pi4", "odroid", "host"]
# One seed on each instruction set, and under `make test-full` more, on the in-order cores too.
BOARDS_AND_SEEDS = [
    *((board, seed) for seed, board in enumerate(BOARDS)),
    *(
        pytest.param(board, seed, marks=pytest.mark.slow)
        for seed, board in enumerate([*BOARDS, "pi3", "pi2"] * 3, start=10)
    ),
]


class Lambda(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, x):
        return self.function(x, *self.parts)


class Branches(nn.Module):
    def __init__(self, modules):
        super().__init__()
        self.branches = nn.ModuleList(modules)

    def forward(self, *inputs):
        return tuple(branch(x) for branch, x in zip(self.branches, inputs, strict=True))


def batch_norm(channels):
    """With scales of both signs."""
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean):
        nn.init.normal_(tensor)
    nn.init.uniform_(layer.running_var, 0.5, 2)
    return layer


def any_schedule(core, rng):
    """A tuning that picks at random: first the algorithm, then the strips and the register tiles."""

    def choose(chain):
        schedules = ranked_schedules(core, chain)
        algorithms = rng.choice(list(dict.fromkeys(each.algorithms for each in schedules)))
        schedule = rng.choice([each for each in schedules if each.algorithms == algorithms])
        return replace(
            schedule, tiles=tuple(rng.choice([None, rng.choice(tile_shapes(core))]) for _ in algorithms)
        )

    return choose


class Built:
    def __init__(self, board, module, shapes, schedule_seed=None):
        self.profile = load_profile(board)
        self.core = Core.of(self.profile)
        self.model = Model(module.eval(), shapes)
        tuning = (
            Tuning(self.core, {})
            if schedule_seed is None
            else any_schedule(self.core, random.Random(schedule_seed))
        )
        self.network = lower(self.model.graph, self.core, tuning)
        self.kernels = [step.kernel.name for step in self.network.steps]
        self.program = assemble(self.network, self.core)
        self._folder = tempfile.TemporaryDirectory()
        self.path = Path(self._folder.name) / "run"
        link(self.program, self.profile, self.path)

    def run(self, inputs, threads=1, count=False):
        runner = (
            QemuRunner(self.profile, count, cache=False)
            if self.profile.qemu_cpu
            else LocalRunner(self.profile)
        )
        arrays = [np.asarray(x, np.float32) for x in inputs]
        return runner.run(Job(self.path, arrays, len(self.program.outputs), threads, trace=True))


def in_int8(module, inputs, keep_float=()):
    """Quantised by the extremes that these inputs give."""
    graph = by_extremes(Model(module.eval(), [x.shape for x in inputs]).graph, inputs, keep_float)
    return model_from_graph(graph, "int8").module


def extreme_inputs(shape):
    """Noise, and then inputs that are at one end of any range, at the other, and at both."""
    noise = torch.randn(shape)
    return noise, torch.full(shape, -1e4), torch.full(shape, 1e4), 1e4 * noise.sign()


def check_int8(board, cases, schedule_seed=None, threads=(1, 2, 3, 4), quantise=True):
    """As `check`, for the bits that `edgepack.load` gives. Each count of threads gets other inputs."""
    modules, shapes = zip(*cases, strict=True)
    kinds = list(zip(*map(extreme_inputs, shapes), strict=True))
    module = Branches(modules)
    module = (
        in_int8(module, kinds[0]) if quantise else model_from_graph(Model(module, shapes).graph, "").module
    )
    built = Built(board, module, shapes, schedule_seed)
    for count, inputs in zip(threads, kinds, strict=False):
        with torch.no_grad():
            expected = tree_leaves(module(*inputs))
        faults = []
        for i, (got, want) in enumerate(zip(built.run(inputs, count).outputs, expected, strict=True)):
            if not np.array_equal(got, want):
                steps = [
                    s for s in built.network.steps if f"{s.nodes[0].layer}.".startswith(f"branches.{i}.")
                ]
                faults.append(f"case {i} on {shapes[i]}: {modules[i]} as {[s.kernel for s in steps]}"[:2000])
        assert not faults, f"with {count} threads:\n" + "\n".join(faults)
    return built


def check(board, cases, schedule_seed=None, tolerance=1e-4, threads=(1, 2, 3, 4), scale=1.0, coded=()):
    """`cases` are (module, input shape). The tolerance is a share of each output's largest value."""
    modules, shapes = zip(*cases, strict=True)
    remember_coding(module := Branches(modules), coded)
    built = Built(board, module, shapes, schedule_seed)
    for count in threads:
        inputs = [scale * torch.randn(shape) for shape in shapes]
        with torch.no_grad():
            expected = built.model.module(*inputs)
        faults = []
        result = built.run(inputs, count)
        for i, (got, want) in enumerate(zip(result.outputs, expected, strict=True)):
            if (
                got.shape != want.shape
                or not np.abs(got - want.numpy()).max() <= tolerance * want.abs().max()
            ):
                steps = [
                    s for s in built.network.steps if f"{s.nodes[0].layer}.".startswith(f"branches.{i}.")
                ]
                faults.append(f"case {i} on {shapes[i]}: {modules[i]} as {[s.kernel for s in steps]}"[:2000])
        assert not faults, f"with {count} threads:\n" + "\n".join(faults)
    # A right program raises no alarm, whatever its operators and schedules.
    in_halves = any(step.dtype == FLOAT16 for step in built.network.steps)
    verify(built.model, [x.numpy() for x in inputs], result.outputs, result.trace, in_halves)
    return built
