import json
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import edgepack
from edgepack import EdgepackError
from edgepack.graph.forms import form_of_module
from edgepack.methods.api import compress_with_plan
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.factorise import sharing
from edgepack.methods.factorise.bases import Basis
from edgepack.methods.factorise.basis import JointLoss
from edgepack.methods.factorise.pairs import Weighted
from edgepack.methods.factorise.views import View
from edgepack.methods.layers import Layer
from edgepack.models.zoo import ZOO
from edgepack.models.zoo.cifar import CifarDenseNet
from edgepack.models.zoo.upscalers import EDSR
from edgepack.nn import BasisConv2d, LowRankConv2d
from tests.training import toys


def compressed(module=None, shape=toys.SHAPE, **arguments):
    return compress_with_plan(toys.trained() if module is None else module, "basis", shape=shape, **arguments)


def counted(module, shape=toys.SHAPE):
    """MACs by PyTorch's own counter, and weights with a shared one taken once."""
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        module(torch.zeros(shape))
    return counter.get_total_flops() // 2, sum(p.numel() for p in module.parameters() if p.ndim > 1)


def bases(module):
    return {layer.basis for layer in module.modules() if isinstance(layer, BasisConv2d)}


def as_layer(conv, name="conv", input_shape=(1, 1, 1, 1), positions=1):
    size = conv.weight.numel()
    return Layer(name, (), positions * size, size, False, None, (form_of_module(conv, input_shape),))


def convolutions(name):
    """Of a zoo network, without making its weights."""
    found = []
    with torch.device("meta"):
        module = ZOO[name].create().eval()
        for path, part in module.named_modules():
            if isinstance(part, nn.Conv2d):
                part.register_forward_hook(
                    lambda conv, x, y, path=path: found.append(
                        as_layer(conv, path, x[0].shape, y[0, 0].numel())
                    )
                )
        module(torch.zeros(ZOO[name].input_shape))
    return found


def cost(family, splits, size):
    options = [View("basis", tuple(family), tuple(splits)).option(layer, size) for layer in family]
    return np.array([sum(o.macs for o in options), sum(o.weights for o in options)])


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    return toys.write_npz(tmp_path_factory.mktemp("data") / "toy.npz", 640)


@pytest.mark.parametrize(
    ("width", "splits", "size", "shared", "dense", "weights"),
    [
        (256, 1, 32, False, 1_179_648, 163_840),
        (256, 1, 32, True, 1_179_648, 90_112),
        (64, 1, 14, False, 73_728, 17_920),
        (64, 2, 32, False, 73_728, 26_624),
        (128, 1, 27, False, 294_912, 69_120),
        (128, 1, 40, False, 294_912, 102_400),
    ],
)
def test_residual_blocks_have_the_papers_sizes(width, splits, size, shared, dense, weights):
    module = EDSR(2, blocks=1, width=width)
    block = [as_layer(module.body[0].body[index], str(index)) for index in (0, 2)]
    assert sum(layer.weights for layer in block) == dense
    families = [block] if shared else [[layer] for layer in block]
    assert sum(cost(family, [splits] * len(family), size)[1] for family in families) == weights


def test_vgg16_has_the_papers_size():
    layers = convolutions("vgg16_cifar")
    dense = np.array([[layer.macs, layer.weights] for layer in layers])
    after = dense[:3].sum(0) + sum(cost([one], [one.form.in_channels // 128], 128) for one in layers[3:])
    assert (dense[:, 1].sum(), after[1]) == (14_710_464, 3_208_896)
    assert after[0] / dense[:, 0].sum() == pytest.approx(0.646, abs=0.0005)


def test_densenet_shares_one_sliced_basis():
    layers, classifier = convolutions("densenet40"), 456 * 10 + 10
    assert sum(layer.weights for layer in layers) + classifier == 1_040_578
    family, transitions = sharing.families(layers[1:], "network")
    (chosen,) = sharing.views(family, 1)
    assert chosen.depths == list(range(24, 456, 12))
    rest = layers[0].weights + sum(layer.weights for layer in transitions) + classifier
    assert cost(family, chosen.splits, 24)[1] + rest == 237_058
    # The paper's 320k has 3x3 second convolutions, so nine times the coefficients.
    assert 237_058 + 8 * 24 * chosen.shape[1] == 320_002


def test_resnet_stages_and_blocks():
    layers = convolutions("resnet56")
    stages = sharing.families(layers[1:], "stage")
    assert [(len(stage), stage[-1].name) for stage in stages] == [
        (19, "layer2.0.conv1"),
        (18, "layer3.0.conv1"),
        (17, "layer3.8.conv2"),
    ]
    macs, weights = sum(cost(s, [1] * len(s), size) for s, size in zip(stages, (24, 48, 84), strict=True))
    assert (macs + layers[0].macs, weights + layers[0].weights + 4064 + 650) == (198_721_536, 199_066)
    assert [len(block) for block in sharing.families(layers[1:], "block")] == [2] * 27
    wrapped = [as_layer(nn.Conv2d(16, 16, 3), f"{block}.{unit}.conv") for block in "ab" for unit in (0, 1)]
    assert sharing.families(wrapped, "block") == [tuple(wrapped[:2]), tuple(wrapped[2:])]


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "splits"),
    [(48, 48, 3, 3), (64, 64, 3, 4), (64, 64, 1, 1), (432, 12, 3, 18)],
)
def test_the_default_split_is_the_optimal_one(inputs, outputs, kernel, splits):
    (chosen,) = sharing.views((as_layer(nn.Conv2d(inputs, outputs, kernel)),), "optimal")
    assert chosen.splits == (splits,)


def fitted(convs, splits):
    layers = tuple(as_layer(conv, str(number)) for number, conv in enumerate(convs))
    weighted = [Weighted(form_of_module(conv), conv.weight.detach()) for conv in convs]
    return Basis(View("basis", layers, splits), weighted)


def basis_layers(convs, spectrum, size):
    layers = {}
    for number, (conv, own) in enumerate(zip(convs, spectrum.factors(size), strict=True)):
        form = form_of_module(conv).to("basis", size, own["coefficients"].shape[1])
        own |= {} if conv.bias is None else {"bias": conv.bias}
        layers[str(number)] = form.module({role: nn.Parameter(tensor) for role, tensor in own.items()})
    return layers


@torch.no_grad()
def penalty(convs, new):
    weights = {str(number): conv.weight for number, conv in enumerate(convs)}
    return float(JointLoss(weights, 1).loss(nn.ModuleDict(new), torch.zeros(()), None))


def test_the_start_minimises_the_joint_losss_penalty():
    convs = [nn.Conv2d(8, 6, 3), nn.Conv2d(4, 10, 3)]
    pieces = [(conv.weight / conv.weight.norm()).detach().reshape(-1, 36) for conv in convs]
    sigma = np.linalg.svd(np.concatenate(pieces), compute_uv=False)
    spectrum = fitted(convs, (2, 1))
    assert penalty(convs, basis_layers(convs, spectrum, 7)) == pytest.approx((sigma[7:] ** 2).sum(), rel=1e-4)
    assert spectrum.errors(9).numpy() == pytest.approx([(sigma[m:] ** 2).sum() for m in range(10)], rel=1e-4)


def test_alternation_finds_a_sliced_basis_that_the_svd_misses():
    basis, convs = torch.randn(3, 12, 3, 3), [nn.Conv2d(width, 8, 3) for width in (4, 8, 12)]
    for conv in convs:
        conv.weight.data = torch.einsum("oj,jqyx->oqyx", torch.randn(8, 3), basis[:, : conv.in_channels])
    spectrum = fitted(convs, (1, 1, 1))
    assert penalty(convs, basis_layers(convs, spectrum, 3)) < 1e-3 < 0.02 < spectrum.errors(3)[-1]


@pytest.mark.parametrize(
    "options", [{"stride": 2, "padding": (2, 1)}, {"padding": "same", "dilation": 2, "bias": False}], ids=str
)
def test_a_full_basis_is_the_original_layer_in_training_too(options):
    conv, x = nn.Conv2d(6, 5, (3, 2), **options), torch.randn(2, 6, 9, 8)
    spectrum = fitted([conv], (3,))
    (layer,) = basis_layers([conv], spectrum, 12).values()
    for training in (False, True):
        torch.testing.assert_close(layer.train(training)(x), conv(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"params": 0.5}, {"flops": 0.6, "splits": "search"}, {"params": 0.5, "flops": 0.8, "share": "network"}],
    ids=str,
)
def test_budgets_are_kept_and_the_plan_counts_right(options):
    result, before = compressed(rank_step=2, **options), counted(toys.network())
    after = counted(result.model.module)
    assert (result.plan.totals("macs"), result.plan.totals("weights")) == tuple(
        zip(before, after, strict=True)
    )
    used = [
        after[i] / before[i] / options[name] for i, name in enumerate(("flops", "params")) if name in options
    ]
    assert 0.85 < max(used) <= 1


def test_data_keeps_more_than_the_plain_svd(npz):
    x, original = toys.as_inputs(toys.pictures(200, seed=5)[0]), toys.trained()
    results = [
        compressed(original, params=0.3, data=npz, samples=128, plain=plain) for plain in (False, True)
    ]
    aware, plain = ((result.model.module(x) - original(x)).square().mean() for result in results)
    assert aware < plain / 3 and toys.same_weights(original, toys.trained())


def test_the_joint_loss_holds_layers_near_their_originals(npz):
    def distance(gamma):
        module = compressed(
            basis_size=12, data=npz, samples=64, epochs=1, batch_size=32, lr=0.02, gamma=gamma
        )
        return (module.model.module[6].dense_weight() - toys.trained()[6].weight).norm()

    assert distance(100) < 0.97 * distance(0)


def test_the_command_says_when_weights_fall_and_macs_rise_and_its_plan_replays(tmp_path, capsys):
    source, first, second, plan = (str(tmp_path / name) for name in ("in.epk", "a.epk", "b.epk", "plan.json"))
    edgepack.save(toys.trained(), source, torch.zeros(toys.SHAPE))
    command = ["compress", source, "--method", "basis"]
    toys.command(
        [
            *command,
            "--basis-size",
            "24",
            "--splits",
            "2",
            "--share",
            "network",
            "--save-plan",
            plan,
            "-o",
            first,
        ]
    )
    assert "This setting saves weights but adds MACs" in capsys.readouterr().out
    toys.command([*command, "--plan", plan, "-o", second, "--json"])
    summary = json.loads(capsys.readouterr().out)
    assert summary["params"] < 1 < summary["flops"]
    assert (
        toys.same_weights(edgepack.load(first), edgepack.load(second))
        and len(bases(edgepack.load(second))) == 1
    )


def test_a_low_rank_plan_gets_the_same_bases(npz):
    result = compressed(basis_size=12, splits=2, share="network", data=npz, samples=64)
    plan = result.plan.model_copy(update={"method": "lowrank"})
    replayed = compress_with_plan(toys.trained(), plan=plan, data=npz, samples=64)
    assert replayed.plan.layers == plan.layers and len(bases(replayed.model.module)) == 1
    assert toys.same_weights(replayed.model.module, result.model.module)


def test_a_shared_basis_stays_one_tensor_through_training_and_files(npz, tmp_path):
    network = CifarDenseNet(growth=8, depth=7, classes=4)
    result = compressed(network, basis_size=4, share="network", splits=1, data=npz, samples=32, epochs=1)
    module = result.model.module
    assert sorted(basis.shape for basis in bases(module)) == [(4, 32, 1, 1), (4, 32, 3, 3)]
    edgepack.save(module, tmp_path / "m.epk")
    loaded, x = edgepack.load(tmp_path / "m.epk"), torch.randn(2, *toys.SHAPE[1:])
    assert len(bases(loaded)) == 2 and counted(loaded)[1] == result.plan.totals("weights")[1]
    torch.testing.assert_close(loaded(x), module(x))


@pytest.mark.parametrize("splits", [2, pytest.param(1, marks=pytest.mark.slow)])
def test_a_shared_basis_is_in_the_program_once(splits, tmp_path):
    convs = [nn.Conv2d(inputs, outputs, 3, 1, 1) for inputs, outputs in pairwise([3, 16, 16, 16, 16, 3])]
    network = nn.Sequential(*(part for conv in convs for part in (conv, nn.ReLU())))
    module = compressed(network, basis_size=8, share="network", splits=splits, plain=True).model.module

    def weight_bytes():
        return edgepack.build(module, "odroid", tmp_path, library=False).manifest.weight_bytes

    shared = weight_bytes()
    for index in (4, 6):
        module[index].basis = nn.Parameter(module[2].basis.detach() + index)
    assert weight_bytes() - shared >= 2 * module[2].basis.nbytes


@pytest.mark.parametrize("board", ["odroid", pytest.param("pi4", marks=pytest.mark.slow)])
def test_a_trained_model_deploys(board, npz, tmp_path):
    model = compressed(params=0.5, data=npz, samples=64, epochs=1).model
    record = edgepack.deploy(model, board, emulate=True, threads=1, out=tmp_path)
    assert record.max_abs_error < 1e-4 and toys.accuracy(model.module) > 0.9


def test_layers_that_cannot_have_a_basis_are_named_and_left_to_lowrank():
    network = nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, groups=2)),
        *(nn.Conv2d(32, 32, 3, padding=1, padding_mode="reflect"), nn.Flatten(), nn.Linear(512, 4)),
    )
    result = compressed(network, basis_size=8, plain=True)
    reasons = ["the first layer", None, "grouped", "has reflect padding", "not a convolution"]
    assert [layer.reason for layer in result.plan.layers] == reasons
    both = edgepack.compress(result.model, params=0.5, plain=True)
    assert isinstance(both[1], BasisConv2d) and isinstance(both[3], LowRankConv2d)
    with pytest.raises(EdgepackError, match=r"no layer of .* can have a basis .*already compressed"):
        compressed(both, params=0.9, exclude="2", plain=True)


def plan_of(*rows):
    return Plan(method="basis", layers=tuple(LayerPlan(form="basis", **row) for row in rows))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing says how far"),
        ({"params": 0.5, "basis_size": 4}, "contradict"),
        ({"params": 0.01}, r"smallest possible is 0\.1.*--method lowrank"),
        ({"basis_size": 500}, "saves weights in no layer"),
        ({"basis_size": 4, "splits": "search"}, "needs a budget"),
        ({"params": 0.5, "splits": 0}, "--splits is 0"),
        ({"params": 0.5, "gamma": 1}, "give --epochs"),
        ({"plan": plan_of({"name": "3", "rank": 4, "splits": 3})}, "a divisor of 16"),
        ({"plan": plan_of({"name": "3", "rank": 25})}, "choose 1 to 24"),
        (
            {"plan": plan_of({"name": "3", "rank": 4}, {"name": "6", "rank": 8, "basis": "3"})},
            "differ in rank",
        ),
        ({"plan": plan_of({"name": "12", "rank": 2})}, "not a convolution"),
    ],
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(EdgepackError, match=message):
        compressed(**arguments)
