"""A detector that learns in seconds to find bright squares, its data, and a metric on its lists of dicts."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model

SIDE, CELL = 24, 8


class Squares(torch.utils.data.Dataset):
    """One to three squares, each in a cell of its own, and red or blue."""

    def __len__(self):
        return 600

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        picture, boxes, labels = 0.1 * torch.randn(3, SIDE, SIDE, generator=generator), [], []
        for cell in torch.randperm(9, generator=generator)[: 1 + index % 3].tolist():
            dx, dy, label = torch.randint(2, (3,), generator=generator).tolist()
            x, y = CELL * (cell % 3) + 2 * dx, CELL * (cell // 3) + 2 * dy
            picture[2 * label, y : y + 6, x : x + 6] += 1
            boxes.append([x, y, x + 6, y + 6])
            labels.append(label)
        return picture, {"boxes": torch.tensor(boxes).float(), "labels": torch.tensor(labels)}


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential()
        for inputs, stride in ((3, 2), (48, 1), (48, 2), (48, 2)):
            self.body.extend([nn.Conv2d(inputs, 48, 3, stride, 1), nn.BatchNorm2d(48), nn.ReLU()])
        self.boxes, self.scores = nn.Conv2d(48, 4, 1), nn.Conv2d(48, 3, 1)
        rows, columns = torch.meshgrid(*[CELL * torch.arange(3.0)] * 2, indexing="ij")
        self.register_buffer("corners", torch.stack([columns, rows, columns + 6, rows + 6]))

    def forward(self, x):
        x = self.body(x)
        return {"boxes": self.corners + self.boxes(x), "scores": self.scores(x)}


def _cells(target):
    corners = (target["boxes"][:, :2] // CELL).long()
    return corners[:, 1], corners[:, 0]


def recall(outputs, targets):
    """The share of the squares that are found with their colour, to within a pixel."""
    found = []
    for boxes, scores, target in zip(outputs["boxes"], outputs["scores"], targets, strict=True):
        rows, columns = _cells(target)
        near = (boxes[:, rows, columns].T - target["boxes"]).abs().amax(1) < 1
        found.append((near & (scores[:, rows, columns].argmax(0) == target["labels"] + 1)).float().mean())
    return torch.stack(found).mean()


@cache
@torch.enable_grad()
def detector():
    torch.manual_seed(0)
    module, examples = Detector(), [Squares()[index] for index in range(1000, 1400)]
    pictures, classes = torch.stack([x for x, _ in examples]), torch.zeros(400, 3, 3, dtype=torch.long)
    boxes = torch.zeros(400, 3, 3, 4)
    for index, (_, target) in enumerate(examples):
        classes[index][_cells(target)], boxes[index][_cells(target)] = target["labels"] + 1, target["boxes"]
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for rows in torch.arange(400).repeat(10).split(20):
        optimizer.zero_grad()
        outputs, present = module(pictures[rows]), classes[rows] > 0
        error = F.mse_loss(outputs["boxes"].movedim(1, 3)[present], boxes[rows][present])
        (error + F.cross_entropy(outputs["scores"], classes[rows])).backward()
        optimizer.step()
    return module.eval()


class AsYolo(nn.Module):
    """The detector's boxes and scores in one tensor, as a YOLOv8 has them, or with `rows` a YOLOv10."""

    def __init__(self, rows):
        super().__init__()
        self.detector, self.rows = detector(), rows

    def forward(self, x):
        found = self.detector(x)
        corners, scores = found["boxes"].flatten(2), found["scores"].softmax(1)[:, 1:].flatten(2)
        if not self.rows:
            low, high = corners.split(2, 1)
            return torch.cat([(low + high) / 2, high - low, scores], 1)
        best, classes = scores.max(1, keepdim=True)
        table = torch.cat([corners, best, classes.float()], 1).mT
        return table.gather(1, best.mT.topk(self.rows, 1).indices.expand(-1, -1, 6))


def yolo(rows):
    steps = Preprocessing(task="yolov10" if rows else "yolov8", classes=("red", "blue"))
    return Model(AsYolo(rows).eval(), [(1, 3, SIDE, SIDE)], "yolo", preprocessing=steps)
