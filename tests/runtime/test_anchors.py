"""SSD heads that give offsets from anchors, and the files of anchors and class names."""

import io
import json
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import edgepack
from edgepack.cli import main
from edgepack.formats.anchors import read_anchors
from edgepack.formats.classes import read_classes
from edgepack.models.heads import find_head
from edgepack.models.options import with_preprocessing
from edgepack.util.errors import EdgepackError
from tests.runtime.test_answers import NAMES, SIDE, Fixed, answers, model_of, suppressed

RNG = np.random.default_rng(1)
YX = [1, 0, 3, 2]
PRIORS = np.array(
    [
        ((x + 0.5) / grid, (y + 0.5) / grid, size * ratio, size / ratio)
        for grid, size in ((8, 0.2), (3, 0.45))
        for y in range(grid)
        for x in range(grid)
        for ratio in (1, 1.3, 0.7)
    ]
)
OFFSETS, LOGITS = RNG.normal(size=PRIORS.shape), RNG.normal(size=(len(PRIORS), 4)) * 2 - (-1, 2, 2, 2)
SOFTMAX, SIGMOID = np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True), 1 / (1 + np.exp(-LOGITS))
STATED = {"anchors": PRIORS, "anchor_format": "cxcywh", "offsets": "xywh"}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def corners_of(boxes):
    x, y, width, height = boxes.T
    return np.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 1)


def decoded(scales=(10, 10, 5, 5)):
    """Corners in the input's pixels."""
    (x, y, width, height), (dx, dy, dw, dh) = PRIORS.T * SIDE, (OFFSETS / scales).T
    return corners_of(np.stack([x + dx * width, y + dy * height, width * np.exp(dw), height * np.exp(dh)], 1))


def assert_boxes(found, corners, chances, fit):
    expected = suppressed(corners, chances, fit, 0.4, 0.3)
    assert 10 < len(expected) < 0.9 * (chances.max(1) >= 0.4).sum()
    assert [(item["label"], item["score"], item["box"]) for item in found] == [
        (label, pytest.approx(score, 1e-4), pytest.approx(box, abs=0.01)) for label, score, box in expected
    ]


@pytest.mark.parametrize(
    ("outputs", "stated", "chances", "scales", "fit"),
    [
        (
            [SIGMOID, OFFSETS[:, YX]],
            {
                "anchors": PRIORS[:, YX],
                "anchor_format": "cycxhw",
                "offsets": "yxhw",
                "variances": [8, 10, 4, 5],
            },
            SIGMOID,
            (10, 8, 5, 4),
            "letterbox",
        ),
        (
            [OFFSETS.T, LOGITS[:, 1:].T],
            {
                "anchors": torch.tensor(corners_of(PRIORS)[:, YX] * SIDE),
                "anchor_format": "yxyx",
                "variances": [0.2, 0.25],
                "scores": "sigmoid-no-background",
            },
            SIGMOID,
            (5, 5, 4, 4),
            "crop",
        ),
    ],
    ids=["y first", "logits in columns, and corners in pixels"],
)
def test_offsets_become_boxes_in_the_frame(tmp_path, outputs, stated, chances, scales, fit):
    model = with_preprocessing(model_of(Fixed(*outputs), classes=NAMES, fit=fit), STATED | stated)
    found = answers(model, tmp_path, min_score=0.4, overlap=0.3)["boxes"]
    assert_boxes(found, decoded(scales), chances[:, 1:], fit)


def test_anchors_come_from_the_project_and_travel_in_an_epk():
    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(arguments))
        assert ending.value.code == 0

    def built():
        run("build", "ssd.epk", "--board=host", "-o", "out", "--no-library", "--no-check")
        command = ["out/run", "--frames=gray:200x100", "--min-score=0.4", "--overlap=0.3"]
        return json.loads(subprocess.check_output(command, input=bytes(20000)))["boxes"]

    # A fifth class that never wins, so that the outputs differ in width.
    logits = np.hstack([LOGITS, np.full((len(LOGITS), 1), -50)])
    np.save("priors.npy", corners_of(PRIORS))
    stated = {"anchors": "priors.npy", "anchor_format": "xyxy", "scores": "softmax"}
    model = with_preprocessing(model_of(Fixed(OFFSETS, logits), classes=(*NAMES, "none")), STATED | stated)
    edgepack.save(model.labelled_module(), "ssd.epk")
    Path("priors.npy").unlink()
    assert_boxes(built(), decoded(), SOFTMAX[:, 1:], "stretch")

    Path("edgepack.toml").write_text('model = "ssd.epk"\nanchors = "priors.csv"\nscores = "sigmoid"')
    for shift in (0, 0.05):  # The second build must not be a kept copy of the first.
        pd.DataFrame(np.add(PRIORS, (shift, 0, 0, 0)), columns=["cx", "cy", "w", "h"]).to_csv("priors.csv")
        assert_boxes(built(), decoded() + np.tile((shift * SIDE, 0), 2), SIGMOID[:, 1:], "stretch")


@pytest.mark.parametrize(
    ("outputs", "stated", "message"),
    [
        ([OFFSETS, SOFTMAX], {"anchor_format": None}, "give --anchor-format. The usual"),
        ([OFFSETS, SOFTMAX], {"offsets": None}, "give --offsets. The usual"),
        ([OFFSETS, SOFTMAX], {"anchors": None}, "--anchor-format goes with --anchors"),
        ([OFFSETS, SOFTMAX], {"anchors": PRIORS[1:]}, r"218 anchors, and model gives \[1, 219, 4\]"),
        ([OFFSETS, SOFTMAX], {"anchors": corners_of(PRIORS)}, "as corners do"),
        ([OFFSETS, SOFTMAX], {"anchor_format": "xyxy"}, "has no width or no height"),
        ([OFFSETS, SOFTMAX], {"variances": [10, 0.2]}, "--variances has 10,0.2"),
        ([OFFSETS, SOFTMAX], {"task": "yolov8"}, "--anchors are an SSD's"),
        ([OFFSETS, SOFTMAX], {"classes": ["one"]}, "1 named classes"),
        ([decoded(), SOFTMAX], {}, "decoded already"),
        ([OFFSETS, LOGITS[:, 1:]], {}, "give --scores"),
        ([OFFSETS, LOGITS], {"scores": "softmax"}, "cannot be told"),
    ],
)
def test_a_decoding_is_not_guessed(outputs, stated, message):
    with pytest.raises(EdgepackError, match=message):
        with_preprocessing(model_of(Fixed(*outputs)), STATED | stated)


def test_one_class_without_a_name_is_not_called_the_background():
    stated = STATED | {"scores": "sigmoid-no-background"}
    head = find_head(with_preprocessing(model_of(Fixed(OFFSETS, LOGITS[:, :1])), stated))
    assert (head.classes, head.first_class, head.labels) == (1, 0, ())


def saved(rows, **keywords):
    np.savetxt(file := io.StringIO(), rows, **keywords)
    return file.getvalue()


TABLE = pd.DataFrame(PRIORS, columns=["x_center", "y_center", "Width", "Height"])
TEXTS = {
    "numpy": (saved(PRIORS), None),
    "four long rows": (saved(PRIORS.T, delimiter="\t"), None),
    "a comment": (saved(PRIORS[:, YX], header="cy cx h w"), "cxcywh"),
    "pandas": (pd.DataFrame(PRIORS).to_csv(), None),
    "pandas without an index": (pd.DataFrame(PRIORS).to_csv(index=False), None),
    "a spreadsheet": ("\ufeffAnchors\r\n\r\n" + TABLE.iloc[:, ::-1].to_csv(sep=";", decimal=","), "cxcywh"),
    "json": (json.dumps(PRIORS.tolist()), None),
    "printed": (str(PRIORS), None),
}


@pytest.mark.parametrize("kind", TEXTS)
def test_anchors_are_read_as_people_save_them(kind):
    text, stated = TEXTS[kind]
    Path("anchors.txt").write_text(text, encoding="utf-8")
    anchors = read_anchors("anchors.txt")
    np.testing.assert_allclose(anchors.rows, PRIORS, 1e-6)
    assert anchors.format == stated


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "1 2 3 4\n...\n1 2 3 4", "line 2.*'...'"),
        ("a.txt", "1,2,3,4\n1,,3,4", "line 2, has 3 numbers"),
        ("a.txt", "1 2 3 4\n1 nan 3 4", "anchor 2 is not finite"),
        ("a.txt", "1\n" * 8, r"shape \[8, 1\]"),
        ("a.txt", "", "no row of numbers"),
        ("a.npy", "1 2 3 4", "numpy.save"),
    ],
)
def test_a_bad_file_of_anchors_is_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(EdgepackError, match=message):
        read_anchors(name)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("\ufefftench, Tinca tinca\r\n çat \r\n\r\n", ["tench, Tinca tinca", "çat"]),
        ("0  person\n1  traffic light\n3  car\n", ["person", "traffic light", "2", "car"]),
        ("20 km/h\n30 km/h\n", ["20 km/h", "30 km/h"]),
        ("ant, bee\n", ["ant", "bee"]),
    ],
)
def test_class_names_are_read_from_a_file(text, names):
    Path("labels.txt").write_text(text, encoding="utf-8")
    assert read_classes("labels.txt") == names


def test_an_empty_line_among_class_names_is_refused():
    Path("labels.txt").write_text("ant\n\nbee\n")
    with pytest.raises(EdgepackError, match="line 2, is empty"):
        read_classes("labels.txt")
