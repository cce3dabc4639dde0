"""Classes, boxes and class maps, from networks whose outputs are known."""

import json
import runpy
import subprocess

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.heads import find_head
from edgepack.models.model import Model
from edgepack.models.options import with_preprocessing
from edgepack.util.errors import EdgepackError

SIDE, CELLS, NAMES = 96, 12 * 12 + 6 * 6 + 3 * 3, ("ant", 'b"e\\e\n??/', "çat")
GRID = np.array([(x, y, s) for s in (8, 16, 32) for y in range(SIDE // s) for x in range(SIDE // s)])
RNG = np.random.default_rng(0)


class Fixed(nn.Module):
    def __init__(self, *outputs, then=lambda y: y):
        super().__init__()
        self.outputs, self.then = nn.ParameterList(torch.tensor(y[None]).float() for y in outputs), then

    def forward(self, x):
        return tuple(self.then(y + 0 * x.mean()) for y in self.outputs)


def model_of(module, **steps):
    return Model(module, [(1, 3, SIDE, SIDE)], preprocessing=Preprocessing(mean=(0,), std=(1,), **steps))


def answers(model, folder, size=(200, 100), **limits):
    """The program's answer, once the library is found to give the same."""
    edgepack.build(model, "host", folder, check=False)
    pixels = np.zeros((*size[::-1], 3), np.uint8)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in limits.items()]
    command = [folder / "run", "--frames", f"rgb:{size[0]}x{size[1]}", *options]
    printed = json.loads(subprocess.check_output(command, input=pixels.tobytes()))
    with runpy.run_path(str(folder / "edgepack_model.py"))["Model"]() as wrapped:
        answer = wrapped.answer(pixels, "rgb", **limits)
    key = "boxes" if "boxes" in answer else "classes"
    for ours, theirs in zip(printed[key], answer[key], strict=True):
        close = {"score": pytest.approx(theirs["score"], 1e-5)}
        close |= {"box": pytest.approx(theirs["box"], abs=0.006)} if key == "boxes" else {}
        if "keypoints" in theirs:
            close["keypoints"] = [pytest.approx(point, abs=0.006) for point in theirs["keypoints"]]
        assert ours == theirs | close
    if "map" in answer:
        cells = np.repeat(*np.transpose(printed["map"]["runs"]))
        np.testing.assert_array_equal(
            cells.reshape(printed["map"]["height"], printed["map"]["width"]), answer["map"]
        )
        assert printed["map"]["box"] == pytest.approx(answer["map_box"], abs=0.006)
    return answer


@pytest.mark.parametrize("last", [None, "softmax", "sigmoid"])
def test_a_classifier_names_its_top_classes(tmp_path, last):
    logits = torch.tensor([0.5, 3.0, -1.0])
    then = {None: lambda y: y, "softmax": lambda y: y.softmax(-1), "sigmoid": torch.sigmoid}[last]
    found = answers(model_of(Fixed(logits.numpy(), then=then), classes=NAMES), tmp_path, top=2)
    chances = then(logits) if last else logits.softmax(0)
    assert found["classes"] == [
        {"index": index, "label": NAMES[index], "score": pytest.approx(chances[index].item(), 1e-5)}
        for index in (1, 0)
    ]


@pytest.mark.parametrize("then", [lambda y: y, torch.sigmoid])
def test_one_logit_gives_the_chance_of_its_class(tmp_path, then):
    model = model_of(Fixed(np.array([-0.8]), then=then), classes=("no", "yes"), task="classify")
    chance = pytest.approx(1 / (1 + np.exp(0.8)), 1e-5)
    assert answers(model, tmp_path)["classes"] == [{"index": 0, "label": "yes", "score": chance}]


def scene(count):
    """Corners in the input's pixels, many of them overlapping, and each box's chance of each class."""
    centres = RNG.uniform(0, SIDE, (count, 2)) // 24 * 24 + RNG.uniform(8, 16, (count, 2))
    sizes = RNG.uniform(12, 30, (count, 2))
    return np.hstack([centres - sizes / 2, centres + sizes / 2]), RNG.dirichlet([0.5] * 4, count)[:, 1:]


def centred(corners):
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def heads(corners, chances):
    presence = chances.max(1, keepdims=True) ** 0.5
    every = np.hstack([1 - chances.sum(1, keepdims=True), chances])
    best = np.hstack([corners, chances.max(1, keepdims=True), chances.argmax(1)[:, None]])
    others = RNG.normal(0, 30, (len(corners), 32))
    cells = np.resize(GRID, (len(corners), 3))
    places, sizes = np.hsplit(centred(corners) / cells[:, 2:], 2)
    offsets = np.hstack([places - cells[:, :2], np.log(sizes)])
    return {
        "yolov5": [np.hstack([centred(corners), presence, chances / presence])],
        "yolov8": [np.hstack([centred(corners), chances]).T],
        "yolov8 in rows and shares": [np.hstack([centred(corners) / SIDE, chances])],
        "yolov8 with masks": [np.hstack([centred(corners), chances, others]).T, np.zeros((32, 24, 24))],
        "yolov8 with keypoints": [np.hstack([centred(corners), chances, others[:, :6]]).T],
        "yolov10": [best],
        "yolov10 with masks": [np.hstack([best, others]), np.zeros((32, 24, 24))],
        "yolov10 with keypoints": [np.hstack([best, others[:, :6]])],
        "yolov10 as RT-DETR": [np.hstack([centred(corners) / SIDE, best[:, 4:]])],
        "yolox": [np.hstack([offsets, presence, chances / presence])],
        "yolox decoded": [np.hstack([centred(corners), presence, chances / presence])],
        "ssd": [every, corners / SIDE],
        "ssd with labels": [corners / SIDE, best[:, 5], best[:, 4]],
        "ssd of logits, boxes first": [corners, np.log(every) + 2],
    }


def suppressed(corners, chances, fit, least, overlap):
    """For a frame of 200x100."""
    scale, shift = {
        "letterbox": (200 / SIDE, (0, -24 * 200 / SIDE)),
        "stretch": ((200 / SIDE, 100 / SIDE), 0),
        "crop": (100 / SIDE, (50, 0)),
    }[fit]
    placed = (corners.reshape(-1, 2, 2) * scale + shift).clip(0, (200, 100))
    kept = []
    for i in np.argsort(-chances.max(1)):
        if chances[i].max() < least or (placed[i, 0] >= placed[i, 1]).any():
            continue
        rivals = corners[[j for j in kept if chances[j].argmax() == chances[i].argmax()]]
        shared = (
            (np.minimum(rivals[:, 2:], corners[i, 2:]) - np.maximum(rivals[:, :2], corners[i, :2]))
            .clip(0)
            .prod(1)
        )
        areas = centred(rivals)[:, 2:].prod(1) + (corners[i, 2:] - corners[i, :2]).prod()
        if not (shared / (areas - shared) > overlap).any():
            kept.append(i)
    return [(NAMES[chances[i].argmax()], chances[i].max(), placed[i].ravel()) for i in kept]


@pytest.mark.parametrize(
    ("head", "task", "fit"),
    [
        ("yolov5", None, "letterbox"),
        ("yolov8", None, "letterbox"),
        ("yolov8 in rows and shares", "detect", "crop"),
        ("yolov8 with masks", "segment", "letterbox"),
        ("yolov8 with keypoints", "pose", "letterbox"),
        ("yolov10", "detect", "letterbox"),
        ("yolov10 with masks", "detect", "letterbox"),
        ("yolov10 with keypoints", "pose", "letterbox"),
        ("yolov10 as RT-DETR", "detect", "stretch"),
        ("yolox", "yolox", "letterbox"),
        ("yolox decoded", "yolox", "letterbox"),
        ("ssd", "detect", "stretch"),
        ("ssd with labels", "detect", "stretch"),
        ("ssd of logits, boxes first", "ssd", "stretch"),
    ],
)
def test_boxes_are_suppressed_and_placed_in_the_frame(tmp_path, head, task, fit):
    corners, chances = scene(CELLS * (3 if head == "yolov5" else 1))
    if head.startswith("yolox"):  # A cell's box lies near it.
        order = np.argsort(np.argsort(GRID[:, 0] * GRID[:, 2], kind="stable"))
        corners = corners[np.argsort(corners[:, 0])][order]
    model = model_of(Fixed(*heads(corners, chances)[head]), classes=NAMES, task=task, fit=fit)
    found = answers(model, tmp_path, min_score=0.3, overlap=0.4)["boxes"]
    expected = suppressed(corners, chances, fit, 0.3, 0.4)
    assert 10 < len(expected) < 0.8 * (chances.max(1) >= 0.3).sum()
    if head.startswith("yolov10"):  # An end-to-end head needs no suppression, and gets none.
        expected = suppressed(corners, chances, fit, 0.3, 1.0)
    for item, (label, score, box) in zip(found, expected[:100], strict=True):
        assert (item["label"], item["score"], item["box"]) == (
            label,
            pytest.approx(score, 1e-4),
            pytest.approx(box, abs=1e-3),
        )


@pytest.mark.parametrize("head", ["scores", "numbers", "mask"])
def test_a_class_map_leaves_out_the_letterbox(tmp_path, head):
    scores = RNG.normal(size=(3, 48, 47))
    cells = scores[0] > 0 if head == "mask" else scores.argmax(0)
    output = {"scores": scores, "numbers": cells, "mask": scores[:1]}[head]
    steps = {"classes": NAMES[: 1 if head == "mask" else 3], "task": None if head == "scores" else "segment"}
    found = answers(model_of(Fixed(output), fit="letterbox", **steps), tmp_path)
    np.testing.assert_array_equal(found["map"], cells[12:36])
    assert found["map_box"] == [0, 0, 200, 100]
    shares = np.bincount(cells[12:36].ravel()) / cells[12:36].size
    assert {item["index"]: item["score"] for item in found["classes"]} == pytest.approx(
        dict(enumerate(shares))
    )


@pytest.mark.parametrize(
    ("shape", "classes"),
    [
        ((128,), None),  # an embedding
        ((4,), NAMES),
        ((3, 192, 192), None),  # an upscaled picture
        ((56, CELLS), None),  # poses
        ((56, CELLS), ("person",)),
        ((7, 100), NAMES),
        ((CELLS, 8), NAMES),  # YOLOX
    ],
)
def test_a_task_is_not_guessed(shape, classes):
    assert find_head(model_of(Fixed(RNG.uniform(size=shape)), classes=classes)) is None


@pytest.mark.parametrize(
    ("task", "shapes", "message"),
    [
        ("classify", [(3, 8, 8)], r"gives \[1, 3, 8, 8\].*\[1, classes\]"),
        ("detect", [(CELLS, 8)], "name the head"),
        ("yolov5", [(CELLS, 8)], "not centres and sizes"),
        ("ssd", [(CELLS, 21), (CELLS, 4)], "offsets from anchors"),
        ("ssd", [(9, 4), (9,), (9,)], "cannot be told"),
        ("find", [(3,)], "--task has 'find'"),
    ],
)
def test_a_task_that_does_not_fit_is_refused(task, shapes, message):
    with pytest.raises(EdgepackError, match=message):
        with_preprocessing(model_of(Fixed(*(RNG.normal(size=shape) for shape in shapes))), {"task": task})


def test_a_model_without_a_task_prints_its_outputs(tmp_path):
    edgepack.build(
        model_of(Fixed(np.array([1.5, 2.25, -np.inf]), np.zeros(5000))), "host", tmp_path, check=False
    )
    printed = subprocess.check_output([tmp_path / "run", "--frames", "gray:1x1"], input=b"a")
    small, large = json.loads(printed)["outputs"]
    assert (small["shape"], small["values"], small["argmax"]) == ([1, 3], [1.5, 2.25, None], 1)
    assert set(large) == {"name", "shape"}
