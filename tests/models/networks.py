"""Small networks that between them use the whole vocabulary."""

import torch
import torch.nn.functional as F
from torch import nn

from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d, LowRankLinear
from edgepack.nn.indexing import CHOOSERS


class Net(nn.Module):
    """`forward(self, *inputs)` over the given layers."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Touch:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def each(*layers):
    """One output for each layer or function, all from the same input."""
    modules = nn.ModuleList(layer for layer in layers if isinstance(layer, nn.Module))
    return Net(lambda _, x: tuple(layer(x) for layer in layers), parts=modules)


def randomised(module, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn(tensor.shape, generator=generator) * 0.3
                tensor.copy_(noise.abs() + 0.5 if name.endswith("running_var") else noise)
    return module.eval()


def outputs_of(result):
    return torch.utils._pytree.tree_leaves(result)


def assert_same(actual, expected, tolerance=2e-5):
    """The tolerance allows for float32 sums taken in another order."""
    for index, (a, b) in enumerate(zip(outputs_of(actual), outputs_of(expected), strict=True)):
        torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, msg=f"output {index}: {{}}".format)


def convolutions():
    return each(
        nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2), groups=2),
        nn.Conv2d(4, 4, 4, padding="same", bias=False),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 4, 2, padding="same", padding_mode="replicate"),
        nn.Conv2d(4, 4, 3, padding=(2, 1), padding_mode="circular"),
        nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 3, 2)),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 2, 5, 2, 2), nn.BatchNorm1d(2), nn.MaxPool1d(2)),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 1)),
        nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.BatchNorm1d(5, affine=False), nn.Dropout(0.2)),
        nn.Linear(8, 3),
    )


def pools():
    return each(
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d((3, 2), (2, 3), (1, 1), (2, 1), ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveAvgPool2d((4, 3)),
        nn.AdaptiveMaxPool2d((4, None)),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.7, mode="bilinear"),
        nn.Upsample((9, 5), mode="bilinear", align_corners=True),
        nn.Upsample((9, 13), mode="nearest-exact"),
        nn.PixelShuffle(2),
        nn.PixelUnshuffle(2),
        nn.ReflectionPad2d((1, 2, 3, 0)),
        lambda x: F.pad(x, (1, -2, 0, 1, 2, 2), value=0.5),
    )


def activations():
    return each(
        *(nn.ReLU(), nn.ReLU6(), nn.Hardtanh(-0.5, 0.2), nn.LeakyReLU(0.2), nn.PReLU(4), nn.PReLU()),
        *(nn.ELU(0.7), nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.Softplus(), nn.Mish()),
        *(nn.Sigmoid(), nn.SiLU(), nn.Tanh(), nn.Hardswish(), nn.Hardsigmoid(), nn.GLU(1)),
        *(nn.Softmax(1), nn.LogSoftmax(-1)),
        lambda x: (1 - x).abs().add(1).log() / (x.exp() + 2).sqrt() + x.erf() ** 3 - (x * x + 1).rsqrt(),
        lambda x: torch.maximum(x, -x / 2) + torch.minimum(x, x.mean(1, keepdim=True)),
    )


def norms():
    return each(
        nn.BatchNorm2d(4),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4, affine=True),
        nn.LayerNorm([6, 8]),
        nn.LayerNorm(8),
        nn.LocalResponseNorm(3, alpha=0.5),
        lambda x: F.normalize(x, dim=1),
        lambda x: x.std((2, 3)) + x.var(2, unbiased=False).amax(-1),
    )


def rearrangements():
    return each(
        nn.ChannelShuffle(2),
        lambda x: torch.cat(x.chunk(3, 3)[::-1], 3),
        lambda x: x.split([1, 3], 1)[1][:, -1, 1::2, :-3],
        lambda x: torch.stack(x.unbind(1)[:2], -1).flatten(1, 2),
        lambda x: x.permute(1, 0, 3, 2).reshape(4, -1).t(),
        lambda x: x[:, [2, 0, 1]].flip(3).roll(2, 2),
        lambda x: x.mean((2, 3))[..., None, None].expand_as(x) + x.max(1, keepdim=True)[0],
        lambda x: (x.flatten(2) @ x.flatten(2).transpose(1, 2)).softmax(-1).sum(1),
        lambda x: x.repeat(1, 2, 1, 1),
        lambda x: x,
    )


def undecomposable():
    """`run_decompositions` writes the first two with comparisons, and turns dropout into a copy."""
    attention = Net(lambda _, x: F.scaled_dot_product_attention(x, x, x).amin(1))
    return each(nn.CELU(0.6), attention, _through_dropout)


def _through_dropout(x):
    y = x * 2
    F.dropout(y, training=False).sigmoid_()  # in eval mode it returns its input itself
    return y


def _in_place(net, x):
    y = net.conv(x)
    before, flat, copied = y * 2, y.flatten(1), y.transpose(1, 2).reshape(len(y), -1)
    y[:, :2].relu_()  # seen through y and flat, but not in what was computed or copied before
    y[:, 3] = x[:, 0]
    y[..., ::3] *= 3
    copied += 1
    flat += 0.5
    canvas = x.new_zeros(len(x), 6, 6, 8)
    canvas[:, 1:5] += y
    return before, y, flat, copied, canvas


def in_place():
    return Net(_in_place, conv=nn.Conv2d(4, 4, 1))


def compressed():
    wide = BasisConv2d(8, 8, 3, padding=1, splits=1, basis_size=5)
    return nn.Sequential(
        LowRankConv2d(4, 8, 3, (2, 1), 1, groups=2, rank=3),
        wide,
        BasisConv2d(8, 6, 3, padding=1, splits=2, basis_size=5, basis=wide.basis),
        nn.BatchNorm2d(6),
        BinaryConv2d(6, 7, 3, padding=1),
        LowRankConv2d(7, 4, 2, padding="same", rank=2, form="channel"),
        nn.Flatten(),
        LowRankLinear(96, 5, rank=2),
    )


class Block(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        self.relu = nn.ReLU(inplace=True)
        self.gain = nn.Parameter(torch.ones(channels, 1, 1))

    def forward(self, x):
        y = self.relu(self.bn(self.conv(x))) * self.gain
        y += x
        return self.relu(y)


def residual():
    return Net(
        lambda net, x: net.fc(net.drop(F.adaptive_avg_pool2d(net.blocks(x), 1).flatten(1))),
        blocks=nn.Sequential(Block(4), Block(4)),
        drop=nn.Dropout(0.25),
        fc=nn.Linear(4, 3),
    )


def choices():
    def forward(_, x):
        best, order = x.flatten(2).topk(3)
        corners = x.reshape(1, -1, 4)[:, :6]
        boxes = torch.cat([corners[..., :2], corners[..., :2] + corners[..., 2:].abs() + 1], 2)
        kept = CHOOSERS["suppress"](boxes, x[:, :2, :, 0], count=3, overlap=0.2, threshold=-0.5)
        above = (x > 0.5) & ~(x >= 1) | (x.round() == -1) ^ (x.floor() != 0)
        return best, (order // 8).float(), kept[None], torch.where(above, x, -x)

    return Net(forward)


SHAPE = (1, 4, 6, 8)
FAMILIES = [
    convolutions,
    pools,
    activations,
    norms,
    rearrangements,
    in_place,
    compressed,
    residual,
    undecomposable,
    choices,
]
