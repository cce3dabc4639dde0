"""Whole quantised networks, the traps of integer arithmetic, and the check that guards both."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from edgepack.compiler.verify import verify
from edgepack.graph.builder import Builder
from edgepack.graph.integer.quantising import Weights, quantised
from edgepack.graph.stored import Stored
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d, LowRankLinear
from edgepack.nn.integer import QuantParams
from edgepack.util.errors import EdgepackError
from tests.kernels.harness import Built, Lambda, batch_norm, check_int8, extreme_inputs, in_int8

ON_ARM = [pytest.param(board, marks=pytest.mark.slow) for board in ("pi4", "odroid", "pi5", "pi3", "pi2")]
ACTIVATIONS = [nn.ReLU, nn.ReLU6, nn.Hardswish, nn.SiLU, nn.Identity]


def blocks(rng):
    """Each takes its channels, and gives a module and that one's."""

    def layer(inputs, outputs, kernel=3, stride=1, activation=None, **options):
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, **options)
        return nn.Sequential(conv, batch_norm(outputs), (activation or rng.choice(ACTIVATIONS))())

    def width():
        return rng.choice([4, 10, 16, 24, 36])

    def cifar(c):
        def forward(x, branch):
            return F.relu(branch(x) + F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 3, 3)))

        return Lambda(
            forward, nn.Sequential(layer(c, c, 3, 2), layer(c, c + 6, activation=nn.Identity))
        ), c + 6

    def projected(c):
        out = width()
        branch = nn.Sequential(layer(c, 8, 1), layer(8, 8), layer(8, out, 1, activation=nn.Identity))
        return Lambda(lambda x, a, b: F.relu(a(x) + b(x)), branch, nn.Conv2d(c, out, 1)), out

    def inverted(c):
        gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), layer(3 * c, 8, 1), nn.Conv2d(8, 3 * c, 1), nn.Hardsigmoid()
        )
        excite = Lambda(lambda x, gate: x * gate(x), gate) if rng.random() < 0.5 else nn.Identity()
        wide = layer(c, 3 * c, 1), layer(3 * c, 3 * c, rng.choice([3, 5]), groups=3 * c)
        return Lambda(
            lambda x, branch: x + branch(x), nn.Sequential(*wide, excite, nn.Conv2d(3 * c, c, 1))
        ), c

    def factorised(c):
        form, mode = rng.choice(["spatial", "channel"]), rng.choice(["zeros", "zeros", "reflect"])
        pair = LowRankConv2d(c, c, 3, 1, 1, padding_mode=mode, rank=rng.randint(2, 12), form=form)
        return Lambda(lambda x, pair: F.relu6(pair(x) + x), pair), c

    def basis(c):
        out = width()
        return BasisConv2d(c, out, 3, 1, 1, splits=2, basis_size=rng.randint(2, 9)), out

    def branching(c):
        def forward(x, a, b):
            pooled = F.avg_pool2d(x, 3, 1, 1)
            return torch.cat([x[:, : c // 2], a(x), b(pooled), F.max_pool2d(x, 3, 1, 1)[:, c // 2 :]], 1)

        return Lambda(forward, layer(c, 6, groups=2), layer(c, 10, 1)), c + 16

    def dense(c):
        branch = nn.Sequential(batch_norm(c), nn.ReLU(), nn.Conv2d(c, 8, 1), nn.MaxPool2d(3, 1, 1), nn.ReLU())
        return Lambda(lambda x, branch: torch.cat([x, branch(x)], 1), branch), c + 8

    def resized(c):
        up = nn.Upsample(scale_factor=2, mode=rng.choice(["nearest", "bilinear"]))
        transposed = (
            nn.ConvTranspose2d(c, 5, rng.randint(2, 4), 2, rng.randint(0, 1)),
            batch_norm(5),
            nn.ReLU(),
        )
        return nn.Sequential(up, layer(c, c, 3, 2), *transposed, layer(5, 12, 3, 2)), 12

    return layer, [cifar, projected, inverted, factorised, basis, branching, dense, resized]


def network(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    (layer, kinds), channels = blocks(rng), rng.choice([8, 12, 16])
    parts = [layer(3, channels, rng.choice([3, 7]), 2)]
    for kind in rng.sample(kinds, len(kinds)):
        part, channels = kind(channels)
        parts.append(part)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), LowRankLinear(channels, 10, rank=6)]
    return nn.Sequential(*parts, *head), (rng.choice([1, 1, 2]), 3, rng.randint(14, 24), rng.randint(14, 24))


@pytest.mark.parametrize(
    ("board", "seed"),
    [
        ("host", 0),
        *(pytest.param(*each.values, seed, marks=each.marks) for seed, each in enumerate(ON_ARM * 2, 1)),
    ],
)
def test_a_network_stays_in_integers_and_gives_the_very_bits(board, seed):
    built = check_int8(board, [network(seed)], schedule_seed=seed or None)
    assert [name for name in built.kernels if "quantise" in name] == ["nchw_to_nhwc_quantise"]


def traps():
    """Each is a filter for each channel, its scales, its biases, the input's QuantParams and the result's."""
    least = torch.full((8, 32, 3, 3), -128, dtype=torch.int8)
    mixed = torch.where(torch.arange(8)[:, None, None, None] % 2 == 0, least, 127)
    ones, ramp = torch.ones(8), torch.linspace(-1, 1, 8)
    deep = torch.full((8, 3600, 3, 3), 127, dtype=torch.int8)
    return {
        "-128 times -128, twice in a lane": (
            least,
            1e-3 * ones,
            ramp,
            QuantParams(0.02, 0),
            QuantParams(1.0, 0),
        ),
        "the same in a depthwise layer": (
            mixed[:, :1],
            1e-2 * ones,
            ramp,
            QuantParams(0.02, 0),
            QuantParams(0.25, 0),
        ),
        "borders at the zero point": (mixed, 1e-3 * ones, ramp, QuantParams(0.02, 127), QuantParams(2.0, 5)),
        "a bias beside tiny weights": (
            mixed,
            10 ** (-9 + 6 * ramp),
            90 * ramp,
            QuantParams(0.02, -128),
            QuantParams(2.0, 0),
        ),
        "the same in float32": (mixed, 10 ** (-9 + 6 * ramp), 90 * ramp, QuantParams(0.02, -128), None),
        "a product of over 60 bits": (
            deep,
            10 ** (-4 + 3.6 * ramp),
            ramp,
            QuantParams(1.0, -128),
            QuantParams(1.0, 0),
        ),
        "a multiplier over 1": (
            mixed[:, :1] // 64,
            2 + ramp,
            0 * ones,
            QuantParams(1.0, 3),
            QuantParams(1.0, -7),
        ),
        "a sum of over 32 bits": (deep.repeat(1, 3, 1, 1), 1e-6 * ones, ramp, QuantParams(1.0, -128), None),
    }


def in_float64(x, qvalues, scale, bias, source, target):
    """A trap's answer. PyTorch's own float32 drifts over the longest sums, by more on some CPUs."""
    x = source.dequantise(source.quantise(x)).double()
    weight = qvalues.double() * scale.double()[:, None, None, None]
    y = F.conv2d(x, weight, bias.double(), padding=1, groups=x.shape[1] // weight.shape[1])
    return target.dequantise(target.quantise(y)) if target else y


@pytest.mark.parametrize("board", ["host", *ON_ARM])
@torch.no_grad()
def test_the_traps_of_integer_arithmetic_give_the_real_answer(board):
    b, outputs, shapes = Builder(), [], []
    for b.layer, (qvalues, scale, bias, source, target) in traps().items():
        groups = 8 if qvalues.shape[1] == 1 else 1
        shapes.append((1, qvalues.shape[1] * groups, 4, 5))
        window = {"stride": [1, 1], "padding": [1] * 4, "dilation": [1, 1], "groups": groups}
        tensors = {"weight": Stored(qvalues, scale), "bias": bias}
        y = b.convolution(
            "conv2d", b.quantise(b.input(shapes[-1]), source), tensors, padding_mode="zeros", **window
        )
        outputs.append(b.quantise(y, target) if target else y)
    graph = b.finish(outputs, "the traps")
    built = Built(board, model_from_graph(graph, "traps").module, shapes)
    assert [step.dtype.name for step in built.network.steps if step.macs] == ["int8"] * 7 + ["float32"]
    for inputs in zip(*map(extreme_inputs, shapes), strict=True):
        result = built.run(inputs, 2)
        verify(built.model, [x.numpy() for x in inputs], result.outputs, result.trace)
        for (name, trap), got, x in zip(traps().items(), result.outputs, inputs, strict=True):
            real = in_float64(x, *trap)
            step = trap[-1].scale if trap[-1] else 1e-4 * float(real.abs().max())
            assert np.abs(got - real.numpy()).max() <= 1.001 * step, name


@torch.no_grad()
def test_boxes_and_scores_keep_their_own_scales():
    def forward(x, trunk, boxes, scores):
        y = trunk(x).relu()
        return torch.cat([640 * boxes(y).sigmoid(), scores(y).sigmoid()], 1).flatten(2)

    module = Lambda(forward, nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1), nn.Conv2d(8, 5, 1))
    x = torch.randn(1, 3, 12, 12)
    assert (in_int8(module, [x])(x) - module(x))[:, 4:].abs().max() < 0.01


def mixed_network():
    """Float layers, an operator with no integer form and a binary layer, all between integer ones."""
    convs = [
        nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in ((3, 12), (12, 12), (12, 3), (3, 20))
    ]
    binary = nn.BatchNorm2d(20), BinaryConv2d(20, 12, 3, padding=1), nn.Conv2d(12, 12, 3, groups=12)
    tail = nn.Flatten(2), nn.Linear(18 * 18, 6), nn.Tanh(), nn.Linear(6, 5)
    module = nn.Sequential(
        convs[0], nn.ReLU(), convs[1], nn.ReLU(), convs[2], nn.Softmax(1), convs[3], *binary, *tail
    )
    x = torch.randn(1, 3, 20, 20)
    return in_int8(module, [x], keep_float={"2", "12"}), x


@pytest.mark.parametrize("board", ["host", *ON_ARM[:2]])
def test_the_check_of_a_mixed_network_allows_a_tipped_rounding_and_nothing_more(board):
    module, x = mixed_network()
    built = Built(board, module, [x.shape])
    result = built.run([x], 2)
    assert {step.dtype.name for step in built.network.steps if step.macs} == {"int8", "float32", "bit"}
    assert verify(built.model, [x.numpy()], result.outputs, result.trace).max_abs_error == 0

    off_by_one = bytes([result.trace[0] ^ 2]) + result.trace[1:]
    with pytest.raises(EdgepackError, match="1 of its 4800 int8 values differ"):
        verify(built.model, [x.numpy()], result.outputs, off_by_one)
    with pytest.raises(EdgepackError, match="differs from PyTorch's"):
        verify(built.model, [x.numpy()], [np.nextafter(result.outputs[0], np.inf)], result.trace)


@pytest.mark.parametrize("board", ["host", *ON_ARM[:2]])
def test_a_float_activation_and_its_gains_are_rounded_inside_the_layer(board):
    def forward(x, expand, depthwise, gate, project):
        q, gains = torch.ops.edgepack.quantise, torch.linspace(0.5, 2, 20)[:, None, None]
        y = q(F.hardswish(expand(q(x, 0.03, 0))) * gains, 0.02, -100)
        y = F.silu(depthwise(y)) * gains
        return project(q(y * gate(y.mean((2, 3), keepdim=True)).sigmoid(), 0.01, -90))

    convs = nn.Conv2d(5, 20, 3), nn.Conv2d(20, 20, 3, groups=20), nn.Conv2d(20, 20, 1), nn.Conv2d(20, 6, 1)
    x = torch.randn(1, 5, 19, 17)
    graph = Model(Lambda(forward, *convs), [x.shape]).graph
    layers = [node for node in graph.nodes if node.op == "conv2d"]
    stored = {node.output: Stored.nearest(graph.tensors[node.tensors["weight"]]) for node in layers}
    graph = quantised(graph, {}, {name: Weights({"weight": each}) for name, each in stored.items()})
    built = Built(board, model_from_graph(graph, "gains").module, [x.shape])
    endings = {name.rpartition("+")[2] for name in built.kernels}
    assert {"hardswish_mul_quantise", "silu_mul", "mul_quantise"} <= endings
    for threads in (1, 3):
        result = built.run([x], threads)
        assert verify(built.model, [x.numpy()], result.outputs, result.trace).max_abs_error == 0


def test_an_int8_value_on_the_edge_may_tip_either_way():
    model = Model(Lambda(lambda x: torch.ops.edgepack.quantise(x.abs(), 1.0, 0)), [(4,)])
    x = np.array([2.5, 2.4, 100, 300], np.float32)

    def check(*qvalues):
        verify(model, [x], [np.array(qvalues, np.float32)], np.array(qvalues, np.int8).tobytes())

    check(2, 2, 100, 127)
    check(3, 2, 100, 127)
    with pytest.raises(EdgepackError, match="1 of its 4 int8 values differ"):
        check(2, 3, 100, 127)
