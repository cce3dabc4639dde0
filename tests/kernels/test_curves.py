"""Activations in a layer's ending: the curves against PyTorch, and the kernels against the curves."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgepack.kernels.codegen.curve import GAINS, steps
from edgepack.nn.curves import FRACTIONS, curve_of
from edgepack.nn.integer import Ending, IntegerConv, QuantParams
from tests.kernels.harness import BOARDS_AND_SEEDS, Lambda, check, check_int8

ACTIVATIONS = {
    "silu": ({}, F.silu, 0.005),
    "gelu": ({}, F.gelu, 0.004),
    "hardswish": ({}, F.hardswish, 0.0005),
    "leaky_relu": ({"slope": 0.1}, lambda x: F.leaky_relu(x, 0.1), 0.0),
}


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_a_layer_with_a_curve_rounds_the_real_answer(op):
    attrs, function, error = ACTIVATIONS[op]
    rng, source, tried = np.random.default_rng(0), QuantParams(1.0, 3), 0
    x = torch.arange(-128.0, 128).view(1, 1, 16, 16)
    for may_stretch, fraction in product((True, False), FRACTIONS):
        if not (curve := curve_of(op, attrs, fraction, may_stretch)):
            continue
        top = 2.0 ** (15 - fraction)
        scale, bias = top / 300 * 2 ** rng.uniform(-5, 0, 8), rng.uniform(-1, 1, 8)
        gains, target = 2 ** rng.uniform(-1, 3, 8), QuantParams(top / 300, -100)
        residual = QuantParams(target.scale * rng.uniform(0.5, 2), 7) if fraction % 2 else None
        ending = Ending(target, residual=residual, curve=curve, gains=gains)
        conv = IntegerConv.of(np.full((8, 1, 1, 1), 127, np.int8), scale / 127, bias, source, ending)
        other = torch.randint(-128, 128, (1, 8, 16, 16)).float()
        scale, bias, gains = (torch.tensor(each).view(-1, 1, 1) for each in (scale, bias, gains))
        real = gains * function((x - source.zero) * scale + bias) + (
            residual.dequantise(other) if residual else 0
        )
        wanted = (real / target.scale + target.zero).clamp(-128, 127)
        # The input, its bias and the polynomial each round to the last bit, and so do the residual's terms.
        allowed = 0.51 + gains * (error + 2 * 2.0**-fraction + scale / 127) / target.scale
        allowed += 2.0 ** (1 - conv.requantisation.rounding.fraction) if residual else 0
        assert ((conv(x, other if residual else None) - wanted).abs() <= allowed).all()
        tried += 1
    assert tried >= 18


@pytest.mark.parametrize("op", ACTIVATIONS)
def test_no_step_of_a_curve_leaves_16_bits(op):
    operations = {
        "absolute": np.abs,
        "unsigned_excess": lambda a, b: (a - b).clip(0),
        "doubled": np.left_shift,
        "high_half": lambda a, b: a * b + 2**14 >> 15,
        "floored_half": lambda a, b: a * b >> 15,
        "wrapping_sum": np.add,
        "wrapping_difference": np.subtract,
        "maximum": np.maximum,
        "shifted_sum": lambda a, b, bits: a + (b + 2 ** (bits - 1) >> bits),
    }
    curves = (curve_of(op, ACTIVATIONS[op][0], *each) for each in product(FRACTIONS, (True, False)))
    for curve in filter(None, curves):
        values = {"x": np.arange(1 - 2**15, 2**15), GAINS: 2**15 - 1}
        values |= {16 * i: each for i, each in enumerate([0, *curve.constants])}
        for operation, (target, *operands), bits in steps(curve):
            values[target] = operations[operation](*map(values.get, operands), *[bits] * bool(bits))
            assert np.abs(values[target]).max() < 2**15


def gained(function, channels):
    gains = 2 ** torch.rand(channels, 1, 1)
    return Lambda(lambda x: function(x) * gains)


def cases():
    def conv(*args, **options):
        layer = nn.Conv2d(*args, **options)
        layer.weight.data *= 6
        return layer

    def block(channels, kernel, function):
        return Lambda(
            lambda x, first, second, after: (y := first(x).relu()) + after(second(y)),
            conv(8, channels, 1),
            conv(channels, channels, kernel, padding=kernel // 2),
            gained(function, channels),
        )

    inverted = conv(8, 48, 1), gained(F.silu, 48), conv(48, 48, 3, 2, 1, groups=48), gained(F.hardswish, 48)
    layers = [
        (nn.Sequential(conv(3, 20, 3, 2, 1), Lambda(lambda x: x * x.sigmoid())), (1, 3, 11, 13), 20),
        (block(16, 3, F.silu), (1, 8, 12, 9), 16),
        (block(44, 1, F.gelu), (1, 8, 5, 7), 44),
        (nn.Sequential(*inverted), (1, 8, 9, 14), 48),
        (nn.Sequential(conv(24, 24, 5, 1, 2, groups=24), nn.LeakyReLU(0.1)), (1, 24, 6, 9), 24),
    ]
    return [(nn.Sequential(layer, conv(width, 8, 1)), shape) for layer, shape, width in layers]


@pytest.mark.parametrize(("board", "seed"), [*BOARDS_AND_SEEDS, ("pi5", 3), ("pi3", 4)])
def test_the_kernels_give_the_curves_bits_with_no_pass_of_their_own(board, seed):
    built = check_int8(board, cases(), seed)
    assert {step.kind for step in built.network.steps} == {"conv", "layout"}
    convs = [conv for step in built.network.steps if step.chain for conv in step.chain.convs]
    assert sum(bool(conv.rounding and conv.rounding.curve) for conv in convs) == 6


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS[1:3])
def test_float_layers_take_a_silu_and_the_residual_after_it(board, seed):
    def block(groups):
        layer = nn.Conv2d(16, 16, 3, padding=1, groups=groups)
        return Lambda(lambda x, layer: x + (y := layer(x)) * y.sigmoid(), layer), (1, 16, 9, 10)

    built = check(board, [block(1), block(1), block(16)], seed, threads=(2,))
    assert {step.kind for step in built.network.steps} == {"conv", "layout"}


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS[:3])
def test_a_written_out_hardswish_and_its_scale_take_no_pass(board, seed):
    def layer(groups, top):
        after = Lambda(lambda x: x * (x + 3).clamp(0, top) / 6 * 1.5 - 0.25)
        return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=groups), after), (1, 16, 9, 10)

    built = check(board, [layer(1, 6), layer(16, 6)], seed, threads=(2,))
    assert {step.kind for step in built.network.steps} == {"conv", "layout"}
    assert "other" in {step.kind for step in check(board, [layer(1, 5)], seed, threads=(2,)).network.steps}


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS[:3])
def test_an_integer_layer_adds_a_float_residual_after_its_activation(board, seed):
    def block(kernel, groups):
        layer = nn.Conv2d(64, 64, kernel, padding=kernel // 2, groups=groups)
        return Lambda(lambda x, layer: x + layer(x).abs(), layer), (1, 64, 12, 12)

    built = check_int8(board, [block(1, 1), block(3, 1), block(3, 64)], seed)
    convs = [conv for step in built.network.steps if step.chain for conv in step.chain.convs]
    assert [(conv.adds_last, conv.rounding) for conv in convs] == [(True, None)] * 3
