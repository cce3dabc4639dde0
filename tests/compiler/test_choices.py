"""The check of a head that ranks rows passes right programs, whose ties fall either way, and no others."""

import numpy as np
import pytest
import torch
from torch import nn

from edgepack import EdgepackError
from edgepack.compiler.verify import verify
from edgepack.nn.indexing import CHOOSERS
from tests.kernels.harness import Built, in_int8


class Head(nn.Module):
    """Rows of a box in pixels and a score. Scores repeat along the input's last axis, so they tie."""

    def __init__(self, count):
        super().__init__()
        self.conv, self.count = nn.Conv2d(3, 5, 1), count
        self.register_buffer("cells", 32.0 * torch.cartesian_prod(torch.arange(8), torch.arange(8)))

    def forward(self, x):
        y = self.conv(x).flatten(2).transpose(1, 2)
        low, scores = self.cells + y[..., :2], y[..., 4:].sigmoid()
        boxes = torch.cat([low, low + 90 + y[..., 2:4]], 2)
        if self.count == "suppressed":
            rows = CHOOSERS["suppress"](boxes, scores.transpose(1, 2), count=20, overlap=0.4, threshold=0.1)
            return CHOOSERS["gather"](torch.cat([boxes, scores], 2), rows[None, :, 2:], axis=1)
        return torch.cat([boxes, scores], 2).gather(1, scores.topk(self.count, 1)[1].expand(-1, -1, 5))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("count", [1, 20, "suppressed"])
def test_tied_rows_pass_and_a_wrong_box_or_choice_fails(count, int8):
    x = torch.randn(1, 3, 8, 1).repeat(1, 1, 1, 8) * (1 + 1e-7 * torch.randn(8))
    built = Built("host", in_int8(Head(count), [x]) if int8 else Head(count), [x.shape])
    result = built.run([x])

    def checked(output=result.outputs[0], trace=result.trace):
        return verify(built.model, [x.numpy()], [output], trace)

    assert checked().tolerance < 0.1
    with pytest.raises(EdgepackError, match="differs from PyTorch's by"):
        checked(result.outputs[0] + np.float32([0.5, 0, 0, 0, 0]))

    size = 4 * (60 if count == "suppressed" else count)
    chosen = np.frombuffer(result.trace[-size:], "<f4").copy()
    first = 2 if count == "suppressed" else 0
    chosen[first] = (chosen[first] + 24) % 64
    with pytest.raises(EdgepackError, match="its choice of rows differs"):
        checked(trace=result.trace[:-size] + chosen.tobytes())


def test_two_tied_rows_may_change_places_but_none_may_come_twice():
    x = torch.randn(1, 3, 8, 1).repeat(1, 1, 1, 8)
    built = Built("host", Head(20), [x.shape])
    result = built.run([x])
    chosen = np.frombuffer(result.trace, "<f4")

    def check(*first):
        order = [*first, *range(len(first), 20)]
        verify(built.model, [x.numpy()], [result.outputs[0][:, order]], chosen[order].tobytes())

    check(1, 0)
    for wrong in ([0, 0], [8, *range(1, 8), 0]):
        with pytest.raises(EdgepackError, match="its choice of rows differs"):
            check(*wrong)
