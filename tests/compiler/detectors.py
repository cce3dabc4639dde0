"""Small seeded detectors, with the heads of the usual families as their exports have them."""

import torch
import torch.nn.functional as F
from torch import nn

SHAPE, STRIDES, WIDTH = (1, 3, 72, 104), (8, 16, 32), 16


def cells(x):
    """The `[2, pixels]` columns and rows of a map."""
    rows, columns = torch.meshgrid(*(torch.arange(float(side)) for side in x.shape[2:]), indexing="ij")
    return torch.stack([columns, rows]).flatten(1)


def joined(maps):
    return torch.cat([each.flatten(2) for each in maps], 2)


class Detector(nn.Module):
    """`widths` has each branch's channels. A branch's last layer has this `kernel`."""

    def __init__(self, *widths, kernel=1, levels=3):
        super().__init__()
        self.strides = STRIDES[:levels]
        halving = (nn.Conv2d(WIDTH, WIDTH, 3, 2, 1) for _ in self.strides[1:])
        self.levels = nn.ModuleList([nn.Conv2d(3, WIDTH, 8, 8), *halving])

        def branch(width):
            last = nn.Conv2d(WIDTH, width, kernel, padding=kernel // 2)
            return nn.Sequential(nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.ReLU(), last)

        self.branches = nn.ModuleList(nn.ModuleList(branch(each) for _ in self.strides) for each in widths)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x):
        maps = [x := layer(x).relu() for layer in self.levels]
        grids = list(map(cells, maps))
        steps = [torch.full_like(grid[:1], step) for grid, step in zip(grids, self.strides, strict=True)]
        branches = ([layer(x) for layer, x in zip(each, maps, strict=True)] for each in self.branches)
        return self.decode(torch.cat(grids, 1), torch.cat(steps, 1), *branches)


class Yolo(Detector):
    """Ultralytics' since v8. `form` is `v8`, `v11`, `masks`, `pose` or `end to end`."""

    def __init__(self, form="v11", classes=21, bins=16, **options):
        super().__init__(4 * bins, classes, *{"masks": [6], "pose": [6]}.get(form, []), **options)
        self.form, self.bins, self.dfl = form, bins, nn.Conv2d(bins, 1, 1, bias=False)
        self.dfl.weight.data = torch.arange(float(bins)).view(1, bins, 1, 1)

    def decode(self, grid, steps, sides, scores, more=None):
        if self.form == "v8":
            both = joined(torch.cat(each, 1) for each in zip(sides, scores, strict=True))
            sides, scores = both[:, : 4 * self.bins], both[:, 4 * self.bins :]
        else:
            sides, scores = joined(sides), joined(scores)
        if self.bins > 1:
            sides = self.dfl(sides.view(1, 4, self.bins, -1).transpose(1, 2).softmax(1)).view(1, 4, -1)
        low, high = grid + 0.5 - sides[:, :2], grid + 0.5 + sides[:, 2:]
        boxes = (low, high) if self.form == "end to end" else ((low + high) / 2, high - low)
        rows = [torch.cat(boxes, 1) * steps, scores.sigmoid(), *([joined(more)] if more else [])]
        if self.form == "pose":
            points = rows.pop().view(1, 2, 3, -1)
            parts = (points[:, :, :2] * 2 + grid) * steps, points[:, :, 2:].sigmoid()
            rows.append(torch.cat(parts, 2).view(1, 6, -1))
        if self.form != "end to end":
            return torch.cat(rows, 1)
        boxes, scores = torch.cat(rows, 1).transpose(1, 2).split([4, scores.shape[1]], 2)
        return torch.cat([boxes, scores.amax(2, keepdim=True)], 2)


class Yolov5(Detector):
    def __init__(self, classes=6, **options):
        super().__init__(3 * (5 + classes), **options)
        self.register_buffer("anchors", torch.rand(3, 1, 3, 1, 1, 2) * 30 + 5)

    def decode(self, _grid, _steps, maps):
        rows = []
        for x, step, anchors in zip(maps, self.strides, self.anchors, strict=False):
            y = x.view(1, 3, -1, *x.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid()
            centres = (y[..., :2] * 2 + (cells(x).T.reshape(*x.shape[2:], 2) - 0.5)) * step
            rows.append(torch.cat([centres, (y[..., 2:4] * 2) ** 2 * anchors, y[..., 4:]], 4).flatten(1, 3))
        return torch.cat(rows, 1)


class Yolox(Detector):
    def __init__(self, decodes=False, classes=19, **options):
        super().__init__(4, 1, classes, **options)
        self.decodes = decodes

    def decode(self, grid, steps, *branches):
        levels = zip(*branches, strict=True)
        y = joined(torch.cat([box, it.sigmoid(), kind.sigmoid()], 1) for box, it, kind in levels).transpose(
            1, 2
        )
        if not self.decodes:
            return y
        return torch.cat([(y[..., :2] + grid.T) * steps.T, y[..., 2:4].exp() * steps.T, y[..., 4:]], 2)


class Gfl(Detector):
    """NanoDet's and YOLO-NAS's distributions, in rows. `form` is `linear`, `matmul` or `sum`."""

    def __init__(self, form, **options):
        super().__init__(4 * 7, **options)
        self.form = form

    def decode(self, _grid, steps, sides):
        shares, bins = joined(sides).transpose(1, 2).reshape(-1, 4, 7).softmax(2), torch.arange(7.0)
        if self.form == "sum":
            return (shares * bins).sum(2) * steps.T
        return (F.linear(shares, bins[None]) if self.form == "linear" else shares @ bins[:, None]).view(-1, 4)


class Ssd(Detector):
    """With two anchors a pixel, it gives the logits and the offsets."""

    def __init__(self, classes=5, kernel=3, **options):
        super().__init__(2 * classes, 2 * 4, kernel=kernel, **options)

    def decode(self, _grid, _steps, *branches):
        return tuple(
            torch.cat([x.permute(0, 2, 3, 1).reshape(1, -1, x.shape[1] // 2) for x in maps], 1)
            for maps in branches
        )
