"""Pictures of coloured rectangles, and models of each head's shape to read them for."""

import json

import numpy as np
import torch
from PIL import ExifTags, Image
from torch import nn

from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from edgepack.training.data import read_data

NAMES = ("red fox", "green frog", "blue jay")
"""An object of class n is bright in channel n."""
HEIGHT, WIDTH, SIDE = 48, 80, 64
OBJECTS = [(0, 8, 4, 32, 24), (2, 44, 20, 72, 44)]
"""The class and corners of each, in the picture's pixels."""
FITTED = [[6.4, 16.166667, 25.6, 32.0], [35.2, 28.833333, 57.6, 47.833333]]
"""Those corners in a letterbox: the picture becomes 64x38, 13 rows down."""


class Yolo(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.heads = nn.ModuleList(nn.Conv2d(3, 4 + classes, 1, stride) for stride in (4, 8, 16, 32))

    def forward(self, x):
        return torch.cat([head(x).flatten(2) for head in self.heads], 2).sigmoid()


class Ssd(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.scores, self.starts = nn.Conv2d(3, classes, 1, 16), nn.Conv2d(3, 2, 1, 16)

    def forward(self, x):
        scores, starts = (part(x).flatten(2).transpose(1, 2) for part in (self.scores, self.starts))
        return scores.softmax(2), torch.cat([starts.sigmoid(), starts.sigmoid() + 0.1], 2)


def model_of(module, names=None, **steps):
    steps = Preprocessing(**{"mean": (0,), "std": (1,), "fit": "letterbox", "classes": names} | steps)
    return Model(module.eval(), [(1, 3, SIDE, SIDE)], preprocessing=steps)


def detector(names=NAMES, classes=None, **steps):
    return model_of(Yolo(classes or len(names)), names, **steps)


def segmenter(names=("background", *NAMES), classes=None, **steps):
    return model_of(nn.Conv2d(3, classes or len(names), 1), names, **steps)


def class_map(objects=OBJECTS):
    """0 is the background, and n + 1 is class n."""
    classes = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number, left, top, right, bottom in objects:
        classes[top:bottom, left:right] = number + 1
    return classes


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_bytes(content.encode())
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path)
    return path


def picture(path, objects=OBJECTS, orientation=1, stored=None):
    """`stored` is the turn from the upright picture to the file's pixels."""
    image = Image.fromarray((255 * np.eye(4, dtype=np.uint8))[class_map(objects)][..., 1:])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if stored is None else image.transpose(stored)).save(path, exif=exif)
    return path


def rows(objects=OBJECTS):
    return "".join(
        f"{n} {(a + c) / 2 / WIDTH} {(b + d) / 2 / HEIGHT} {(c - a) / WIDTH} {(d - b) / HEIGHT}\n"
        for n, a, b, c, d in objects
    )


def coco(files, ids=(1, 5, 9), names=NAMES, objects=OBJECTS, size=(HEIGHT, WIDTH)):
    annotations = [
        {
            "id": 10 * image + at,
            "image_id": image,
            "category_id": ids[n],
            "bbox": [a, b, c - a, d - b],
            "segmentation": [[a, b, c, b, c, d, a, d]],
            "iscrowd": 0,
        }
        for image in range(len(files))
        for at, (n, a, b, c, d) in enumerate(objects)
    ]
    return {
        "images": [
            {"id": n, "file_name": f, "height": size[0], "width": size[1]} for n, f in enumerate(files)
        ],
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for number, name in zip(ids, names, strict=True)],
    }


def write_json(path, content):
    return write(path, json.dumps(content))


def scored(source, model, **options):
    """The inputs and the targets that `eval` would score."""
    data = read_data(source, model, **options)
    return (data.whole or data.test).seeded()


def assert_boxes(target, labels=(0, 2)):
    assert target["labels"].tolist() == list(labels)
    torch.testing.assert_close(target["boxes"], torch.tensor(FITTED))


def assert_masks_match(inputs, masks, labels=(0, 1, 2, 3)):
    """Each pixel that is plainly of one colour has that colour's class, and the grey margins have none."""
    assert masks.dtype == torch.int64 and masks.shape == (len(inputs), SIDE, SIDE)
    plain = [inputs.amax(1) < 0.05, *(inputs > 0.95).unbind(1), ((inputs - 114 / 255).abs() < 1e-4).all(1)]
    assert plain[1].sum() > 100 and plain[3].sum() > 100
    for pixels, label in zip(plain, (*labels, -100), strict=True):
        assert (masks[pixels] == label).all()
