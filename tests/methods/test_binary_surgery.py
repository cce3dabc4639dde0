"""Conversion to XNOR form, the paper's accounting, and the removal of filters."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.methods.api import compress_with_plan
from edgepack.methods.binary.accounting import accounts
from edgepack.methods.binary.convert import binarise
from edgepack.methods.binary.counts import without
from edgepack.methods.binary.gates import Gates, gated
from edgepack.methods.core.editing import editable
from edgepack.methods.layers import list_layers
from edgepack.methods.search.channels import Channels
from edgepack.models.sources import open_model
from edgepack.models.zoo import ZOO
from edgepack.models.zoo.resnet import CifarResNet
from edgepack.nn import BinaryConv2d, LowRankConv2d

SHAPE = (1, 3, 8, 8)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def unsettled(module):
    """With batch norms that really shift and scale, as trained ones do."""
    for part in module.modules():
        if isinstance(part, nn.BatchNorm2d | nn.BatchNorm1d):
            part.running_mean.normal_(0, 0.3)
            part.running_var.uniform_(0.5, 2)
            nn.init.normal_(part.weight)
            nn.init.normal_(part.bias, 0, 0.3)
    return module.eval()


def xnor(x, weight, **options):
    scale = weight.abs().mean((1, 2, 3), keepdim=True)
    return F.conv2d(torch.where(x >= 0, 1.0, -1.0), torch.where(weight >= 0, scale, -scale), **options)


def converted(module, shape=SHAPE, **arguments):
    return compress_with_plan(module, "binary", shape=shape, plain=True, **arguments)


def test_resnet18_has_the_papers_counts():
    model = open_model(ZOO["resnet18"].create(), shape=(1, 3, 224, 224))
    result = converted(model, None)
    binary = [layer for layer in result.plan.layers if layer.form == "binary"]
    assert len(binary) == 16
    assert sum(layer.weights_after for layer in binary) == 10_985_472
    assert sum(layer.macs_after for layer in binary) == 1_676_279_808
    shortcuts = [layer.name for layer in result.plan.layers if layer.reason == "a shortcut"]
    assert shortcuts == [f"layer{stage}.0.downsample.0" for stage in (2, 3, 4)]
    figures = result.plan.figures
    assert (figures["flops_before"], figures["memory_bits_before"]) == (1_814_073_344, 374_064_384)
    assert figures["flops_after"] == 163_985_408
    # The paper's count has no place for the batch norms that conversion adds in front of each block.
    added = [p for name, p in result.model.module.named_parameters() if "_norm." in name]
    assert len(added) == 2 * 8
    assert figures["memory_bits_after"] - 32 * sum(map(len, added)) == 33_514_752


@pytest.mark.slow
def test_resnet18_with_binary_shortcuts_has_the_papers_counts():
    model = open_model(ZOO["resnet18"].create(), shape=(1, 3, 224, 224))
    result = binarise(
        model, [layer.name for layer in list_layers(model)[1:-1]], [torch.randn(1, 3, 224, 224)]
    )
    added = sum(len(p) for name, p in result.module.named_parameters() if "_norm." in name)
    found = accounts(result.graph)
    assert (found.flops, found.memory_bits - 32 * added) == (145_018_880, 28_181_760)


def test_nin_has_the_authors_size():
    layers = [x for x in list_layers(open_model("binary_nin")) if x.nodes[0].op == "binary_conv2d"]
    assert len(layers) == 7 and sum(x.widths[1] for x in layers) == 1216
    assert (sum(x.weights for x in layers), sum(x.macs for x in layers)) == (949_248, 207_618_048)


@pytest.mark.parametrize(
    ("name", "count", "filters"), [("binary_vgg11", 7, 2688), ("binary_resnet18", 16, 3840)]
)
def test_the_other_zoo_networks(name, count, filters):
    with torch.device("meta"):
        module = ZOO[name].create().eval()
        assert module(torch.zeros(ZOO[name].input_shape)).shape == (1, 10)
    widths = [part.out_channels for part in module.modules() if isinstance(part, BinaryConv2d)]
    assert (len(widths), sum(widths)) == (count, filters)


@pytest.mark.parametrize(("value", "expected"), [(None, [4, 6, 9]), (1.0, [9, 9, 9]), (-1.0, [-1, 3, 9])])
def test_the_three_paddings(value, expected):
    layer, x = BinaryConv2d(1, 1, 3, padding=int(value is None)).eval(), torch.ones(1, 1, 3, 3)
    nn.init.ones_(layer.weight)
    y = layer(x if value is None else F.pad(x, [1] * 4, value=value))[0, 0]
    assert [y[0, 0], y[0, 1], y[1, 1]] == expected


def test_the_gradient_passes_at_exactly_one_and_not_beyond():
    for dtype in (torch.float32, torch.bfloat16):
        beyond = 1 + torch.finfo(dtype).eps
        x = torch.tensor([-beyond, -1, -0.0, 1, beyond], dtype=dtype).view(1, 1, 1, 5).requires_grad_()
        layer = BinaryConv2d(1, 1, 1).to(dtype)
        nn.init.ones_(layer.weight)
        y = layer(x)
        y.sum().backward()
        assert y.flatten().tolist() == [-1, -1, 1, 1, 1] and x.grad.flatten().tolist() == [0, 1, 1, 1, 0]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
        self.a, self.a_after = nn.Conv2d(8, 12, 3, padding=1), nn.BatchNorm2d(12)
        self.b = nn.Conv2d(12, 8, 2, padding="same", dilation=2)
        self.c = nn.Conv2d(8, 8, 3, 2, bias=False)
        self.last = nn.Linear(8 * 2 * 2, 5)

    def forward(self, x):
        x = self.a_after(self.a(F.relu(self.norm(self.first(x)))))
        x = self.c(F.relu(self.b(F.relu(x))))
        return self.last(x.view(-1, 32))


def test_conversion_gives_the_xnor_form():
    m, x = unsettled(Plain()), torch.randn(6, *SHAPE[1:])
    binary = converted(m).model.module
    # A sign takes the place of a ReLU behind a batch norm; any other gets a batch norm of its own.
    y = m.a_after(xnor(m.norm(m.first(x)), m.a.weight, bias=m.a.bias, padding=1))
    y = binary.c_norm(F.relu(xnor(y, m.b.weight, bias=m.b.bias, padding=1, dilation=2)))
    assert 0.2 < (y >= 0).float().mean() < 0.8
    torch.testing.assert_close(binary(x), m.last(xnor(y, m.c.weight, stride=2).flatten(1)))
    torch.testing.assert_close(binary.a.weight, m.a.weight)
    assert type(m.a) is nn.Conv2d


def test_what_stays_real_and_why():
    module = nn.Sequential(
        *(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=2)),
        *(nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.Conv2d(8, 8, 1)),
        *(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 8, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1)),
        *(nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 2)),
    )
    result = converted(module, exclude="3")
    assert [layer.reason for layer in result.plan.layers] == [
        *("the first layer", "grouped", "reflect padding", "excluded", None),
        *("reads a single pixel", "not a plain convolution", "the last layer"),
    ]
    assert result.model.module(torch.randn(2, *SHAPE[1:])).shape == (2, 2)


def test_factorised_layers_are_refused_unless_excluded():
    layers = nn.Conv2d(3, 8, 1), LowRankConv2d(8, 8, 3, rank=2), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 2, 1)
    model = open_model(nn.Sequential(*layers), shape=SHAPE)
    with pytest.raises(EdgepackError, match=r"1 is already factorised.*--exclude"):
        converted(model, None)
    assert [x.form for x in converted(model, None, exclude="1").plan.layers].count("binary") == 1
    with pytest.raises(EdgepackError, match=r"no layer .* can be made binary"):
        converted(model, None, exclude=["1", "2"])


class Unit(nn.Sequential):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__(nn.BatchNorm2d(inputs), BinaryConv2d(inputs, outputs, 3, stride, 1))


class Tangle(nn.Module):
    """Adds, concatenations, a real shortcut, a depthwise layer, squeeze-excitation and a reused layer."""

    def __init__(self):
        super().__init__()
        self.stem, self.on_stem = nn.Conv2d(3, 6, 3, padding=1), Unit(6, 6)
        self.left, self.right, self.wide = Unit(6, 5), Unit(11, 7), Unit(6, 12)
        self.depthwise, self.prelu = nn.Conv2d(12, 12, 3, padding=1, groups=12), nn.PReLU(12)
        self.down, self.shortcut, self.again = Unit(18, 8, 2), nn.Conv2d(18, 8, 1, 2), Unit(8, 8)
        self.gain = nn.Parameter(torch.randn(8, 1, 1))
        self.squeeze, self.excite = nn.Linear(8, 4), nn.Linear(4, 8)
        self.norm, self.last = nn.BatchNorm1d(8 * 4), nn.Linear(8 * 4, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.on_stem(x)
        left = self.left(x)
        y = torch.cat([left, self.right(torch.cat([x, left], 1))], 1) + self.wide(x)
        y = torch.cat([self.prelu(self.depthwise(y)), x], 1)
        y = self.down(y) + self.shortcut(y)
        y = self.again(y + self.again(y)) * self.gain
        y = y * self.excite(F.relu(self.squeeze(y.mean((2, 3))))).sigmoid().view(-1, 8, 1, 1)
        return self.last(self.norm(F.max_pool2d(y, 2).view(-1, 32)))


def tangle():
    return editable(open_model(unsettled(Tangle()), shape=SHAPE))[0], ["stem"]


def padded_resnet():
    return converted(unsettled(CifarResNet(8))).model, ["conv1"]


def test_channels_that_meet_in_an_add_are_one_group():
    model, whole = tangle()
    assert [(group.layers, len(group.channels)) for group in Channels(model.graph, whole).groups] == [
        (("left.1", "wide.1"), 5),
        (("right.1", "wide.1"), 7),
        (("down.1", "shortcut", "again.1", "excite"), 8),
    ]


@pytest.mark.parametrize("build", [tangle, padded_resnet])
def test_a_pruned_network_gives_the_output_of_its_gated_form(build):
    model, whole = build()
    channels, x = Channels(model.graph, whole), torch.randn(8, *SHAPE[1:])
    numbers = np.concatenate([group.channels for group in channels.groups])
    for seed in range(4):
        random = np.random.default_rng(seed)
        removals = {group.layers: random.integers(1, len(group.channels)) for group in channels.groups}
        kept = without(channels, removals, random.random(channels.count))
        gates = Gates(channels.count, numbers, 0)
        gates.latent.data = torch.from_numpy(kept[numbers] - 0.5).float()
        pruned = channels.cut(model, kept).module
        torch.testing.assert_close(pruned(x), gated(model, channels, gates).module(x), atol=1e-4, rtol=1e-4)
        assert not torch.allclose(pruned(x), model.module(x), atol=1e-3)
        for name in channels.binary:
            assert pruned.get_submodule(name).out_channels == channels.filters(name, kept)


def test_the_cut_matches_the_papers_gates_written_out():
    layers = (
        nn.Conv2d(3, 6, 3),
        Unit(6, 8),
        nn.ReLU(),
        Unit(8, 8),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 2, 3, padding=1),
    )
    m, x = unsettled(nn.Sequential(*layers)), torch.randn(4, *SHAPE[1:])
    model = editable(open_model(m, shape=SHAPE))[0]
    channels, masks = (
        Channels(model.graph),
        torch.tensor([[1, 0, 1, 1, 0, 0, 1, 0], [0, 1, 1, 0, 1, 1, 1, 1]]),
    )
    kept = channels.all_kept()
    for group, mask in zip(channels.groups, masks, strict=True):
        kept[group.channels] = mask.bool().numpy()
    first, second = masks[:, :, None, None]
    y = m[3][0](F.relu(xnor(m[1][0](m[0](x)), m[1][1].weight, padding=1) * first))
    weight = m[3][1].weight
    y = F.conv2d(y.sign() * first, weight.sign() * weight.abs().mean((1, 2, 3), keepdim=True), padding=1)
    pruned = channels.cut(model, kept).module
    torch.testing.assert_close(pruned(x), m[5](m[4](y * second) * second))
    assert pruned[3][1].weight.shape == (6, 4, 3, 3)
    assert pruned[3][1].weight[0].abs().unique().numel() > 1  # Still latent weights, not just signs.


def test_filters_that_are_shuffled_or_returned_cannot_go():
    layers = nn.Conv2d(3, 8, 1), Unit(8, 8), nn.PixelShuffle(2), Unit(2, 8)
    with pytest.raises(EdgepackError, match=r"no binary filter .* can be removed"):
        converted(nn.Sequential(*layers), prune=0.2, criterion="msf-cascade")


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3, padding=1), nn.Conv2d(24, 4, 1)
        self.down = nn.Conv2d(16, 24, 3, 2, 1, bias=False)
        self.a, self.b = (nn.Conv2d(24, 24, 3, padding=1, bias=False) for _ in range(2))
        self.a_after, self.b_after = nn.BatchNorm2d(24), nn.BatchNorm2d(24)

    def forward(self, x):
        x = self.down(self.first(x)).relu()
        return self.last(x + self.b_after(self.b(self.a_after(self.a(x)).relu())))


def test_the_react_block_has_a_real_shortcut_round_each_convolution():
    m, x = unsettled(Residual()), torch.randn(4, 3, 7, 7)
    new = converted(m, (1, 3, 7, 7), block="react").model.module
    slopes = [part.weight.data.normal_() for part in new.modules() if isinstance(part, nn.PReLU)]
    y = m.first(x)
    pooled = F.avg_pool2d(y, 2, ceil_mode=True).repeat(1, 2, 1, 1)[:, :24]
    y = F.prelu(
        new.down_scale(xnor(new.down_norm(y), m.down.weight, stride=2, padding=1)) + pooled, slopes[0]
    )
    y = F.prelu(m.a_after(xnor(new.a_norm(y), m.a.weight, padding=1)) + y, slopes[1])
    y = m.b_after(xnor(new.b_norm(y), m.b.weight, padding=1)) + y
    torch.testing.assert_close(new(x), m.last(y), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("board", ["pi3", "odroid", "host"])
def test_a_react_block_runs_as_one_kernel_beside_int8_layers(board, tmp_path):
    module = converted(unsettled(Residual()), block="react").model.module
    for part in module.modules():
        if isinstance(part, nn.PReLU):
            part.weight.data.normal_()
    bundle = edgepack.build(edgepack.compress(module, "int8", plain=True), board, tmp_path, library=False)
    kernels = {each.layer: each for each in bundle.manifest.kernels if each.macs}
    assert [each.precision for each in kernels.values()] == ["int8", "bit", "bit", "bit", "int8"]
    assert any("prelu" in name for name in kernels["a"].fused) and bundle.max_abs_error is not None
