"""Tiles of integers, bit for bit against NumPy, in every core's scheme."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest

from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.compiler.assemble import assemble
from edgepack.compiler.link import link
from edgepack.compiler.steps import Buffer, Constant, Network, Step
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core, ceil_div
from edgepack.kernels.base import Kernel, Launch
from edgepack.kernels.gemm import Gemm, tile_shapes
from edgepack.kernels.tile import Tile, narrow_run
from edgepack.util.dtype import FLOAT32, INT8, INT16

QUICK = ["pi5", "pi3", "odroid", "host"]
SLOW = ["pi4", "pi2", "pi3-32bit", "pi5-32bit", "x86-64-v3", "x86-64-v2", "x86-64-v4"]
BOARDS = [*QUICK, *(pytest.param(board, marks=pytest.mark.slow) for board in SLOW)]


def profile_of(board):
    if not board.startswith("x86"):
        return load_profile(board)
    host = load_profile("host")
    if host.isa != "x86_64" or host.core < board:
        pytest.skip(f"this machine is no {board}")
    lanes = 2 ** int(board[-1])
    return host.model_copy(update={"core": board, "features": (), "vector_lanes": lanes})


def run(profile, calls, folder, threads=1):
    """`calls` are a kernel, the arrays before its output, and an array like the output."""
    steps, outputs = [], []
    for kernel, arrays, like in calls:
        words = ceil_div(like.nbytes, 4)
        outputs.append((Buffer(4 * words), (1, words), FLOAT32))
        operands = [each if isinstance(each, str) else Constant(each.copy) for each in arrays]
        steps.append(Step(kernel, "other", [], [*operands, outputs[-1][0]]))
    program = assemble(Network(steps, [(Buffer(4), (1, 1), FLOAT32)], outputs), Core.of(profile), quiet=True)
    link(program, profile, folder / "run")
    runner = QemuRunner(profile, count=False) if profile.qemu_cpu else LocalRunner(profile)
    results = runner.run(Job(folder / "run", [np.zeros((1, 1), np.float32)], len(calls), threads, 0)).outputs
    return [
        got.ravel().view(like.dtype)[: like.size].reshape(like.shape)
        for got, (*_, like) in zip(results, calls, strict=True)
    ]


def weights_for(narrow, shape, rng):
    """The largest for which 16 bits hold that many products. Some columns have one sign throughout."""
    most = min(128, 255 // narrow)
    weights = rng.integers(-most, min(most, 127), shape, np.int8, endpoint=True)
    weights[..., 0], weights[..., 1] = -most, min(most, 127)
    return weights


@dataclass(frozen=True)
class Product(Kernel):
    gemm: Gemm
    pixels: int

    name, launch, work = "product", Launch((1,)), None

    def __repr__(self):
        return f"Product({self.gemm}, {self.pixels})"

    def emit(self, b):
        gemm = self.gemm
        a, w = (b.argument(i, gemm.tile.dtype.word) for i in range(2))
        before, c = b.argument(2, "int32"), b.argument(3, "int32")
        with b.loop(gemm.panels) as panel:
            for column, vectors in gemm.panel(b, panel):
                added = [before + column] * gemm.tile.residual
                gemm.emit(b, self.pixels, vectors, a, w + column * gemm.stored_depth, c + column, *added)


@pytest.mark.parametrize("board", BOARDS)
def test_sums_are_exact_and_wrap(board, tmp_path):
    profile, rng, pick = profile_of(board), np.random.default_rng(0), random.Random(board)
    core, calls = Core.of(profile), []
    cases = [(INT8, narrow, run) for narrow, run in ((1, 21), (2, 40), (4, 216), (8, 3), (8, 2200), (16, 72))]
    for dtype, narrow, length in [*cases, (INT16, 1, 7), (INT16, 1, 12), (INT16, 1, 1101)]:
        taps, lda = pick.choice([1, 1, 3]), length + pick.choice([0, 5])
        rows, width = pick.choice(tile_shapes(core, dtype, narrow))
        pixels, vectors = 2 * rows + pick.choice([0, 1]), width + pick.choice([0, 1])
        limits, columns = np.iinfo(dtype.word), vectors * core.lanes(FLOAT32)
        a = rng.integers(limits.min, limits.max, (pixels + taps, lda), dtype.word, endpoint=True)
        a[:taps] = limits.min
        w = rng.integers(limits.min, limits.max, (taps, length, columns), dtype.word)
        if dtype == INT8:
            w = weights_for(narrow, w.shape, rng)
            assert narrow_run(w) >= narrow
        tile = Tile(
            rows, width, length, ((taps, lda),) * (taps > 1), lda, columns, dtype=dtype, narrow=narrow
        )
        gemm = Gemm(core, replace(tile, residual=pick.random() < 0.5), vectors)
        before = rng.integers(-(2**31), 2**31, (pixels, columns))
        sums = sum(a[tap : tap + pixels, :length].astype(np.int64) @ w[tap] for tap in range(taps))
        expected = (sums + before * gemm.tile.residual).astype(np.int32)
        arrays = a, gemm.pack(w.reshape(1, -1, columns)), before.astype(np.int32)
        calls.append((Product(gemm, pixels), arrays, expected))
    for got, (kernel, _, expected) in zip(run(profile, calls, tmp_path), calls, strict=True):
        np.testing.assert_array_equal(got, expected, repr(kernel))


def test_a_narrow_run_is_the_longest_that_cannot_overflow():
    for narrow in (1, 2, 4, 8):
        assert narrow_run(weights_for(narrow, (3, 40, 6), np.random.default_rng(0))) == narrow
    weights = np.zeros((1, 32, 4), np.int8)
    weights[0, :16, 2] = [127, -127, 127, -127, 1, -1, *[0] * 10]
    assert narrow_run(weights) == 16
    weights[0, 30, 2] = 1
    assert narrow_run(weights) == 8
    weights[0, 14, 2] = 1
    assert narrow_run(weights) == 4
