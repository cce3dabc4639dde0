import numpy as np
import torch
from torch import nn

from edgepack.compression import compress_with_plan
from tests.training import toys


class Head(nn.Module):
    """Decodes boxes as YOLOv5 does."""

    def __init__(self, in_place):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Conv2d(3, 32, 3), nn.SiLU(), nn.Conv2d(32, 32, 3), nn.Conv2d(32, 6, 1))
        self.in_place = in_place

    def forward(self, x):
        y = self.body(x).flatten(2).mT.sigmoid()
        centres, sizes = y[..., :2] * 2 - 0.5, (y[..., 2:4] * 2) ** 2
        if not self.in_place:
            return torch.cat([centres, sizes, y[..., 4:]], -1)
        y[..., :2], y[..., 2:4] = centres, sizes
        return y


def test_writing_into_a_sigmoids_result_changes_nothing(tmp_path):
    pictures = toys.pictures(96)[0]
    np.savez(data := tmp_path / "x.npz", x=pictures)
    pure, written = (
        compress_with_plan(Head(each).eval(), flops=0.5, shape=toys.SHAPE, data=data, preprocessing=toys.UNIT)
        for each in (False, True)
    )
    assert isinstance(written.model.module, Head) and written.plan.share("macs") <= 0.5
    x = toys.as_inputs(pictures)
    torch.testing.assert_close(written.model.module(x), pure.model.module(x))
