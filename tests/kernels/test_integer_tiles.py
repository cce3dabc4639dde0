"""Tiles of integers, bit for bit against NumPy, in every core's scheme."""

import random
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.compiler.assemble import assemble
from edgepack.compiler.link import link
from edgepack.compiler.steps import Buffer, Constant, Network, Step
from edgepack.graph.overflow import nearest_within_limit
from edgepack.graph.stored import Stored
from edgepack.graph.window import Window
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core, ceil_div
from edgepack.kernels.codegen.activations import Activation
from edgepack.kernels.codegen.kernel import Kernel, Launch
from edgepack.kernels.codegen.requantise import pack_constants
from edgepack.kernels.conv.direct import Direct, with_int16_terms
from edgepack.kernels.gemm.product import Gemm, tile_shapes
from edgepack.kernels.gemm.tile import Tile, int16_terms
from edgepack.kernels.stages import Choice, Conv
from edgepack.kernels.strips import StripKernel
from edgepack.nn.integer import FULL, Ending, IntegerConv, QuantParams, Rounding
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


def build(profile, calls, path):
    """`calls` are a kernel, the arrays before its output, and an array like the output."""
    steps, outputs = [], []
    for kernel, arrays, like in calls:
        words = ceil_div(like.nbytes, 4)
        outputs.append((Buffer(4 * words), (1, words), FLOAT32))
        operands = [Constant(each.copy) for each in arrays]
        steps.append(Step(kernel, "other", [], [*operands, outputs[-1][0]]))
    program = assemble(Network(steps, [(Buffer(4), (1, 1), FLOAT32)], outputs), Core.of(profile), quiet=True)
    link(program, profile, path)


def run(profile, calls, folder, threads=1):
    build(profile, calls, folder / "run")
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
            assert int16_terms(w) >= narrow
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


def layer(core, geometry, narrow, ending, rng, pick):
    """A direct kernel on any schedule, its operands, and what the definition gives."""
    inputs, pitch, outputs, groups, window = geometry
    outputs *= core.block(INT8) * groups
    weight = weights_for(narrow, (*window.kernel, inputs // groups, outputs), rng).transpose(3, 2, 0, 1)
    # Sums spread well beyond int8; or, with a shift, the inputs keep so near zero that they do not.
    spread = 70 * weight.std() * np.sqrt(weight[0].size)
    gain = rng.uniform(0.5, 1, outputs) * (1.5 if "shift" in ending else 100 / spread)
    source, target, residual = (
        QuantParams(1.0, pick.choice([-128, 5])),
        QuantParams(1.0, -20),
        QuantParams(0.7, 9),
    )
    bounds = pick.choice([FULL, (-20, 127), (-20, 90)])
    adds, gives_int8 = "residual" in ending, "float" not in ending
    bias = rng.normal(0, 30, outputs) + gain * source.zero * weight.sum((1, 2, 3)) * ("shift" not in ending)
    integer = IntegerConv.of(
        weight, gain, bias, source, Ending(target, bounds, residual if adds else None) if gives_int8 else None
    )
    integer = replace(
        integer, stride=window.stride, padding=window.padding, dilation=window.dilation, groups=groups
    )
    x = rng.integers(-128, 128, (*window.size, pitch), np.int8)
    x[0, :3], x[-1, -3:] = -128, 127
    if "shift" in ending:
        x[1:] = np.where(rng.random(x[1:].shape) < 2 / weight[0].size, source.zero + 1, source.zero)
    other = rng.integers(-128, 128, (*window.out, outputs)).astype(np.int8 if gives_int8 else np.float32)
    planes, added = (torch.tensor(each).float().permute(2, 0, 1)[None] for each in (x[..., :inputs], other))
    expected = (
        integer(planes, added if adds else None) if gives_int8 else (integer(planes) + adds * added).relu()
    )

    rounding = integer.requantisation.rounding
    assert not rounding or bool(rounding.shift) == ("shift" in ending)
    relu = None if gives_int8 else Activation.of("clamp", {"min": 0.0, "max": None})
    conv = Conv(window, inputs, pitch, outputs, groups, False, adds, relu, dtype=INT8, rounding=rounding)
    conv = with_int16_terms(core, replace(conv, out_dtype=INT8 if gives_int8 else FLOAT32), integer.weight)
    rows, shape = (
        pick.randint(1, window.out[0]),
        pick.choice([None, *[pick.choice(tile_shapes(core, INT8, conv.int16_terms))] * 3]),
    )
    stage = Direct(core, conv, Choice((1, 1), rows, shape))
    constants = pack_constants(core, integer.requantisation, source.zero, integer.weight.sum((1, 2, 3)))
    arrays = x, other, np.full(x[0].size, source.zero, np.int8), stage.pack(integer.weight), constants
    kernel = StripKernel((stage,), 1, rows, together=pick.random() < 0.5)
    return kernel, arrays, expected[0].permute(1, 2, 0).numpy().astype(other.dtype)


GEOMETRIES = [
    (3, 3, 2, 1, Window((9, 23), (7, 7), (2, 2), (3, 3, 3, 3))),
    (3, 4, 1, 1, Window((7, 12), (3, 3), (2, 2), (0, 0, 1, 1))),
    (24, 24, 5, 1, Window((29, 1))),
    (21, 24, 3, 1, Window((5, 9), (3, 3), (1, 1), (1, 1, 1, 1))),
    (80, 80, 3, 1, Window((5, 13), (3, 3), (2, 2), (1, 1, 1, 1))),
    (36, 40, 1, 3, Window((4, 7), (3, 2), (1, 1), (2, 2, 2, 0), (2, 2))),
    (333, 336, 4, 1, Window((3, 1))),
    (16, 16, 7, 1, Window((6, 15), (1, 1), (2, 2))),
]
ENDINGS = ["", "", "residual", "residual", "shift", "residual shift", "float", "residual float"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("board", BOARDS)
def test_direct_layers_match_the_definition(board, seed, tmp_path):
    profile, rng, pick = profile_of(board), np.random.default_rng(seed), random.Random(f"{board}{seed}")
    choices = zip(GEOMETRIES, pick.sample([1, 2, 4, 8] * 2, 8), pick.sample(ENDINGS, 8), strict=True)
    calls = [layer(Core.of(profile), *each, rng, pick) for each in choices]
    for got, (kernel, _, expected) in zip(run(profile, calls, tmp_path, threads=3), calls, strict=True):
        assert len(np.unique(expected)) > 10
        # x86 fuses a float32 result's product with the addition of its residual.
        is_fused = profile.isa == "x86_64" and got.dtype == np.float32 and kernel.stages[0].has_residual
        np.testing.assert_allclose(got, expected, 2e-7 * is_fused, 2e-5 * is_fused, err_msg=repr(kernel))


@pytest.mark.parametrize(("board", "least"), [("pi3", 4.7), ("pi4", 7.2), ("odroid", 7.0), ("pi5", 28)])
def test_a_product_nears_the_peak_and_takes_the_cycles_that_were_predicted(board, least, tmp_path):
    profile, geometry = load_profile(board), (192, 192, 6, 1, Window((144, 1)))
    _, arrays, expected = layer(Core.of(profile), geometry, 8, "", np.random.default_rng(0), random.Random(0))
    conv = Conv(geometry[-1], 192, 192, 48, dtype=INT8, out_dtype=INT8, rounding=Rounding(), int16_terms=8)
    stage = Direct(Core.of(profile), conv, Choice((1, 1), 36, None))
    build(profile, [(StripKernel((stage,), 1, 36), arrays, expected)], tmp_path / "run")
    job = Job(tmp_path / "run", [np.zeros((1, 1), np.float32)], threads=1)
    cycles = QemuRunner(profile, cache=False).run(job).kernel_counts[0].usage.cycles
    assert 144 * 192 * 48 / cycles > least
    assert 4 * stage.gemm.cycles(36) == pytest.approx(cycles, rel=0.06)


def test_int16_terms_are_the_most_that_cannot_overflow():
    for narrow in (1, 2, 4, 8):
        assert int16_terms(weights_for(narrow, (3, 40, 6), np.random.default_rng(0))) == narrow
    weights = np.zeros((1, 32, 4), np.int8)
    weights[0, :16, 2] = [127, -127, 127, -127, 1, -1, *[0] * 10]
    assert int16_terms(weights) == 16
    weights[0, 30, 2] = 1
    assert int16_terms(weights) == 8
    weights[0, 14, 2] = 1
    assert int16_terms(weights) == 4


@pytest.mark.parametrize(
    ("channels", "pitch", "size"),
    [(3, 3, 7), (3, 3, 3), (1, 1, 5), (8, 8, 3), (21, 24, 3), (40, 40, 1), (48, 48, 3)],
)
def test_the_quantiser_limits_the_overflow_groups_that_the_tiles_sum(channels, pitch, size):
    weight = torch.from_numpy(np.random.default_rng(0).normal(size=(32, channels, size, size))).float()
    conv = Conv(Window((9, 9), (size, size)), channels, pitch, 32, dtype=INT8)
    core = Core.of(load_profile("pi3"))
    assert with_int16_terms(core, conv, nearest_within_limit(weight)[0].numpy()).int16_terms >= 8
    assert with_int16_terms(core, conv, Stored.nearest(weight).qvalues.numpy()).int16_terms < 8
