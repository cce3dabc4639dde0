"""A model that crops and resizes its own input does so in one kernel, and frames skip that."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data
from torch import nn

import edgepack
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.shrinking import with_shrinking
from edgepack.models.model import Model
from edgepack.models.rebuild import with_graph
from tests.kernels.harness import in_int8

SIZE, OUTER, SHOWN = (18, 26), (32, 40), (24, 34)


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


def small_model(channels=3, is_int8=True, is_planar=True, batch=1, **steps):
    torch.manual_seed(0)
    module = nn.Sequential(*[ChannelsLast()] * (not is_planar), nn.Conv2d(channels, 8, 3, 2, 1)).eval()
    shape = (batch, channels, *SIZE) if is_planar else (batch, *SIZE, channels)
    module = in_int8(module, [torch.rand(shape)]) if is_int8 else module
    return Model(module, [shape], preprocessing=Preprocessing(mean=(0,), std=(1,), task="none", **steps))


def shrinking(small, shown=SHOWN):
    steps = small.preprocessing.model_copy(update={"shrinks": True})
    return with_graph(replace(small, preprocessing=steps), with_shrinking(small.graph, OUTER, shown))


@pytest.mark.parametrize(
    ("board", "options"),
    [
        ("host", {}),
        ("pi4", {}),
        ("odroid", {}),
        ("host", {"channels": 1, "batch": 2}),
        ("host", {"is_int8": False}),
        ("host", {"is_int8": False, "is_planar": False}),
    ],
)
def test_the_crop_and_resize_are_one_call_that_gives_pytorchs_pixels(board, options, tmp_path):
    model = shrinking(small := small_model(**options))
    x, is_planar = torch.rand(model.input_shapes[0]), options.get("is_planar", True)
    planes = F.interpolate((x if is_planar else x.movedim(3, 1))[..., 4:28, 3:37], SIZE, mode="bicubic")
    torch.testing.assert_close(model.module(x), small.module(planes if is_planar else planes.movedim(1, 3)))
    bundle = edgepack.build(model, board, tmp_path / "out", library=False)  # This checks it against PyTorch.
    first, second, *_ = (call.kernel for call in bundle.manifest.kernels)
    assert bundle.max_abs_error is not None and first.startswith("crop_resize") and "nchw_to" not in second


@pytest.mark.parametrize("steps", [{"resize": 36, "interpolation": "bicubic"}, {"fit": "stretch"}])
def test_a_frame_is_resized_once_straight_to_the_crop(steps, tmp_path):
    """The frame is twice the size that the fit scales it to, so the crop's corners are easy to state."""
    model = shrinking(small := small_model(**steps))
    (height, width), box = ((72, 96), (14, 12, 82, 60)) if "resize" in steps else ((64, 80), (6, 8, 74, 56))
    frame = Image.fromarray(data.astronaut()[100 : 100 + height, 200 : 200 + width])
    method = Image.Resampling[model.preprocessing.interpolation.upper()]
    pixels = torch.tensor(np.asarray(frame.resize(SIZE[::-1], method, box))).movedim(2, 0)[None]
    edgepack.build(model, "host", tmp_path / "out", check=False)
    with runpy.run_path(str(tmp_path / "out" / "edgepack_model.py"))["Model"]() as program:
        found = program(frame)
    np.testing.assert_allclose(found, small.module(pixels / 255), atol=1e-5)


@pytest.mark.parametrize(("steps", "shown"), [({"resize": 35}, SHOWN), ({"fit": "letterbox"}, OUTER)])
def test_a_deployment_checks_the_frame_by_the_way_that_it_took(steps, shown, tmp_path):
    Image.fromarray(data.astronaut()[:131, :200]).save(tmp_path / "frame.png")
    model = shrinking(small_model(**steps), shown)
    record = edgepack.deploy(model, "host", inputs=[tmp_path / "frame.png"], out=tmp_path / "run", runs=1)
    assert (record.frame.width, record.frame.height) == (200, 131)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_a_resize_of_the_users_own_is_the_same_call_and_inside_an_int8_network_stays_right(mode, tmp_path):
    torch.manual_seed(0)
    layers = [nn.Upsample(scale_factor=1.6, mode=mode), nn.Conv2d(3, 8, 3), nn.ReLU()]
    module = nn.Sequential(*layers, nn.Upsample((9, 31), mode=mode), nn.Conv2d(8, 8, 3)).eval()
    rounded = in_int8(module, [x := torch.rand(1, 3, 11, 13)])
    torch.testing.assert_close(rounded(x), module(x), atol=0.02, rtol=0)
    bundle = edgepack.build(Model(rounded, [tuple(x.shape)]), "host", tmp_path / "out", library=False)
    assert bundle.max_abs_error is not None and bundle.manifest.kernels[0].kernel.startswith("crop_resize")
