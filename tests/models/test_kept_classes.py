"""`--keep-classes`: the result must give the original's own numbers, with less work."""

import json

import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.graph.counts import total_macs
from edgepack.models.heads import find_head
from edgepack.models.model import Model
from edgepack.models.options import with_preprocessing
from edgepack.models.sources import open_model
from tests.training import toys

NAMES = ("ant", "bee", "cat", "dog", "elk")
SHAPE = (1, 3, 32, 32)


class Yolo(nn.Module):
    """Three scales, each with one layer for boxes and classes together, as YOLOv5 and YOLOv8 export them."""

    def __init__(self, anchors, extra=0):
        super().__init__()
        self.anchors, self.extra, parts = anchors, extra, (5 if anchors > 1 else 4) + len(NAMES) + extra
        self.heads = nn.ModuleList(nn.Conv2d(3, anchors * parts, size, size) for size in (8, 16, 32))

    def forward(self, x):
        maps = [head(x) for head in self.heads]
        if self.anchors == 1:
            boxes, scores, *rest = torch.cat([y.flatten(2) for y in maps], 2).tensor_split(
                [4, 9][: 1 + bool(self.extra)], 1
            )
            return torch.cat([boxes.exp() * 8, scores.sigmoid(), *rest], 1)
        rows = []
        for y in maps:
            y = y.view(1, self.anchors, -1, *y.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid()
            centres, sizes, scores = y.split([2, 2, 1 + len(NAMES)], 4)
            rows.append(torch.cat([centres * 32, sizes**2 * 16, scores], 4).flatten(1, 3))
        return torch.cat(rows, 1)


class Ssd(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 2 * (4 + 1 + len(NAMES)), 8, 8)

    def forward(self, x):
        rows = self.head(x).permute(0, 2, 3, 1).reshape(1, 32, -1)
        corners = rows[..., :2].sigmoid() / 2
        return rows[..., 4:], torch.cat([corners, corners + rows[..., 2:4].sigmoid() / 2], 2)


def cut(module, kept, **stated):
    model = with_preprocessing(Model(module.eval(), [SHAPE]), {"classes": NAMES, **stated})
    return model, with_preprocessing(model, {"keep_classes": kept})


def sequence(*layers):
    return lambda: nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.ReLU(), *layers)


@pytest.mark.parametrize(
    ("make", "task", "axis", "places"),
    [
        (sequence(nn.Flatten(), nn.Linear(1800, 5)), None, 1, [3, 1]),
        (sequence(nn.Conv2d(8, 5, 1), nn.BatchNorm2d(5), nn.AdaptiveAvgPool2d(1)), None, 1, [3, 1]),
        (sequence(nn.Conv2d(8, 5, 1), nn.Upsample(scale_factor=2, mode="bilinear")), "segment", 1, [3, 1]),
        (sequence(nn.ConvTranspose2d(8, 5, 2, 2)), "segment", 1, [3, 1]),
        (lambda: Yolo(1), "yolov8", 1, [0, 1, 2, 3, 7, 5]),
        (lambda: Yolo(1, extra=6), "pose", 1, [0, 1, 2, 3, 7, 5, *range(9, 15)]),
        (lambda: Yolo(3), "yolov5", 2, [0, 1, 2, 3, 4, 8, 6]),
    ],
    ids=["linear", "pooled", "resized", "transposed", "yolov8", "pose", "yolov5"],
)
def test_the_kept_scores_are_the_originals_and_cost_less(make, task, axis, places, tmp_path):
    model, kept = cut(make(), ["Dog", 1], task=task)
    edgepack.save(kept, tmp_path / "m.epk")
    kept, x = open_model(tmp_path / "m.epk"), torch.rand(SHAPE)
    whole = model.module(x)
    torch.testing.assert_close(kept.module(x), whole.index_select(axis, torch.tensor(places)))
    assert find_head(kept).labels == ("dog", "bee")
    filters = [len(part.bias) for part in kept.module.modules() if getattr(part, "bias", None) is not None]
    assert filters[-1] == len(places) * getattr(model.module, "anchors", 1)
    assert total_macs(kept.graph) < total_macs(model.graph)


def test_a_classifiers_softmax_is_over_the_kept_classes():
    model, kept = cut(sequence(nn.Flatten(), nn.Linear(1800, 5), nn.Softmax(1))(), "elk, ant")
    x = torch.rand(SHAPE)
    torch.testing.assert_close(kept.module(x), model.module[:-1](x)[:, [4, 0]].softmax(1))


def test_an_ssd_keeps_its_background_and_its_scores():
    model, kept = cut(Ssd(), ["cat"], task="ssd")
    x = torch.rand(SHAPE)
    logits, boxes = model.module(x)
    torch.testing.assert_close(kept.module(x), (logits.softmax(2)[..., [0, 3]], boxes))
    head = find_head(kept)
    assert (head.labels, head.activation) == (("background", "cat"), "as_given")


@pytest.mark.parametrize(
    "options", [{"method": "int8"}, {"method": "lowrank", "flops": 0.5}, {"method": "dct", "ratio": 6}]
)
def test_a_compressed_model_stays_compressed(options, tmp_path):
    small = edgepack.compress(toys.trained(), data=toys.write_npz(tmp_path / "d.npz", 64), **options)
    kept, x = edgepack.load(small, keep_classes=[2, 0]), toys.as_inputs(toys.pictures(8)[0])
    torch.testing.assert_close(kept(x), small(x)[:, [2, 0]])
    for name, module in (("small", small), ("kept", kept)):
        edgepack.save(module, tmp_path / f"{name}.epk")
    assert (tmp_path / "kept.epk").stat().st_size < (tmp_path / "small.epk").stat().st_size + 400


def test_a_quantised_detector_builds_with_its_kept_classes(tmp_path):
    stated = {"classes": NAMES, "task": "yolov8", "mean": 0, "std": 1}
    small = edgepack.compress(Yolo(1), "int8", shape=SHAPE, plain=True, preprocessing=stated)
    kept, x = edgepack.load(small, keep_classes="dog,bee"), torch.rand(SHAPE)
    assert torch.equal(kept(x), small(x)[:, [0, 1, 2, 3, 7, 5]])
    bundle = edgepack.build(small, "host", tmp_path / "out", keep_classes="dog,bee", library=False)
    assert bundle.manifest.macs == 21 * 6 * 3 * 32 * 32 // 7 and bundle.max_abs_error is not None


@pytest.mark.parametrize(
    ("kept", "fault"),
    [
        ("dgo,cat", "'dgo', which is no class.*among dog"),
        ("cat,7", "'7'"),
        ("cat,Cat", "two classes or more"),
    ],
)
def test_classes_that_cannot_be_kept_are_explained(kept, fault):
    with pytest.raises(EdgepackError, match=fault):
        cut(sequence(nn.Flatten(), nn.Linear(1800, 5))(), kept)


def test_outputs_of_no_known_meaning_are_not_cut():
    with pytest.raises(EdgepackError, match="state its --task"):
        edgepack.load(Yolo(1), shape=SHAPE, keep_classes=[0])


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", ["--keep-classes", "flat,down"]),
        ('keep_classes = ["flat", 2]', []),
        ('keep_classes = "two.txt"', []),
    ],
)
def test_a_command_scores_the_kept_classes(settings, options, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edgepack.save(edgepack.load(toys.trained(), preprocessing={"classes": toys.CLASSES}), "m.epk")
    (tmp_path / "edgepack.toml").write_text(f'model = "m.epk"\n{settings}')
    (tmp_path / "two.txt").write_text("flat\r\ndown\r\n")
    toys.write_folder(tmp_path / "data", 80)
    toys.command(["eval", "m.epk", "--data", "data", "--json", *options])
    scores = json.loads(capsys.readouterr().out)
    assert scores["examples"] == 40 and scores["top1"] > 0.9


@pytest.mark.parametrize(
    ("file", "task", "axis", "first", "saved"),
    [("yolo11n.onnx", None, 1, 4, 8400 * 80 * 78), ("yolox_nano.onnx", "yolox", 2, 5, 3549 * 64 * 78)],
)
def test_trained_detectors_lose_only_the_other_classes(file, task, axis, first, saved, shared_data):
    model = with_preprocessing(open_model(shared_data / "models" / file), {"task": task} if task else None)
    kept, x = with_preprocessing(model, {"keep_classes": [16, 0]}), torch.rand(model.input_shapes[0])
    with torch.no_grad():
        wanted = model.module(x).index_select(axis, torch.tensor([*range(first), first + 16, first]))
        torch.testing.assert_close(kept.module(x), wanted)
    assert total_macs(model.graph) - total_macs(kept.graph) == saved
