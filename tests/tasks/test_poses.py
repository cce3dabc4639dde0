"""Keypoint AP against pycocotools, from label files, and the loss that is estimated without labels."""

import contextlib
import io
import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

import edgepack
from edgepack.formats.head import Field, Head
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from edgepack.tasks.poses import Poses
from edgepack.tasks.task import Relocation
from edgepack.training.data import open_data
from edgepack.util.errors import EdgepackError
from tests.data.labels import scenes

CELLS, POINTS, WIDTH = 24, 17, 56
SIGMAS = COCOeval(iouType="keypoints").params.kpt_oks_sigmas
FIELDS = {"scores": 4, "boxes": 0, "keypoints": 5}
TASK = Poses(
    Head(
        "detect",
        CELLS,
        1,
        keypoint_shape=(POINTS, 3),
        **{k: Field(0, v, WIDTH, 1) for k, v in FIELDS.items()},
    )
)


def people(count, generator, error=0.4):
    """Rows of corners, score and keypoints on a grid of 6x4, and labels off by `error` tolerances."""
    starts = 100 * np.array([(x, y) for y in range(4) for x in range(6)])
    corners = np.tile(starts, 2) + generator.uniform(10, 25, (count, CELLS, 4)) + (0, 0, 50, 65)
    scores, sizes = generator.beta(0.5, 0.5, (count, CELLS, 1)), corners[..., 2:] - corners[..., :2]
    places = corners[..., None, :2] + sizes[..., None, :] * generator.random((count, CELLS, POINTS, 2))
    shows = generator.beta(1, 0.4, (count, CELLS, POINTS, 1))
    tolerances = 2 * SIGMAS[:, None] * np.sqrt(0.53 * sizes.prod(2))[..., None, None]
    errors = error * (2 - scores[..., None]) * np.exp(0.4 * generator.normal(size=(count, CELLS, 1, 1)))
    true = places + errors * tolerances * generator.normal(size=places.shape)
    labelled = (generator.random(shows.shape) < shows) & (generator.random(errors.shape) < 0.9)
    true = np.concatenate([true, np.full_like(shows, 2)], 3) * labelled
    truths = [
        {"boxes": boxes[there], "labels": np.zeros(there.sum(), int), "keypoints": points[there]}
        for boxes, points, there in zip(
            corners + generator.normal(0, 2, corners.shape),
            true,
            (generator.random(scores.shape) < scores)[..., 0],
            strict=True,
        )
    ]
    points = np.concatenate([places, shows], 3).reshape(count, CELLS, -1)
    return torch.tensor(np.dstack([corners, scores, points])).float(), truths


class Recalling(nn.Module):
    """It gives the stored rows of the picture whose number is the brightness of its middle."""

    def __init__(self, rows):
        super().__init__()
        self.register_buffer("rows", rows)

    def forward(self, x):
        numbers = torch.arange(float(len(self.rows)))
        chosen = (1 - (255 * x[:, 0, 24, 24, None] - numbers).abs()).clamp(min=0).round()
        return (chosen @ self.rows.flatten(1)).view(-1, *self.rows.shape[1:])


def finder(rows, fit="letterbox"):
    """An end-to-end model with an input of 48x48 that finds these rows in pictures of 600x400."""
    scale, shift = {"letterbox": ((0.08, 0.08), (0, 8)), "stretch": ((0.08, 0.12), (0, 0))}[fit]
    scale, shift, points = (
        torch.tensor(scale),
        torch.tensor(shift),
        rows[..., 5:].unflatten(2, (-1, 3)).clone(),
    )
    points[..., :2] = points[..., :2] * scale + shift
    corners = rows[..., :4] * scale.repeat(2) + shift.repeat(2)
    fitted = torch.cat([corners, rows[..., 4:5], 0 * rows[..., 4:5], points.flatten(2)], 2)
    steps = Preprocessing(mean=(0,), std=(1,), fit=fit, task="pose", classes=("person",))
    return Model(Recalling(fitted).eval(), [(1, 3, 48, 48)], preprocessing=steps)


def write_labels(root, truths, areas):
    """Write the pictures with YOLO's labels and COCO's, and return COCO's. `areas` are shares of a box."""
    annotations = []
    for number, truth in enumerate(truths):
        scenes.write(root / f"images/val/{number}.png", Image.new("L", (600, 400), number))
        lines = []
        for corners, points in zip(truth["boxes"], truth["keypoints"], strict=True):
            start, size = corners[:2], corners[2:] - corners[:2]
            row = [*(start + size / 2) / (600, 400), *size / (600, 400), *(points / (600, 400, 1)).ravel()]
            lines.append(f"0 {' '.join(map(str, row))}\n")
            annotations.append(
                {"id": len(annotations) + 1, "image_id": number, "category_id": 1, "iscrowd": 0}
                | {"bbox": [*start, *size], "area": next(areas) * size.prod()}
                | {"keypoints": points.ravel().tolist(), "num_keypoints": int((points[:, 2] > 0).sum())}
            )
        scenes.write(root / f"labels/val/{number}.txt", "".join(lines))
    images = [{"id": n, "file_name": f"{n}.png", "width": 600, "height": 400} for n in range(len(truths))]
    categories = [{"id": 1, "name": "person", "keypoints": ["nose"] * POINTS}]
    return {"info": {}, "images": images, "annotations": annotations, "categories": categories}


def coco_scores(content, rows, kind, sigmas=SIGMAS):
    results = [
        {"image_id": number, "category_id": 1, "score": row[4]}
        | (
            {"keypoints": row[5:]}
            if kind == "keypoints"
            else {"bbox": [*row[:2], *np.subtract(row[2:4], row[:2])]}
        )
        for number, picture in enumerate(rows.tolist())
        for row in picture
        if row[4] >= 0.01
    ]
    truth = COCO()
    truth.dataset = json.loads(json.dumps(content))
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        coco = COCOeval(truth, truth.loadRes(results), kind)
        coco.params.kpt_oks_sigmas = sigmas
        for step in (coco.evaluate, coco.accumulate, coco.summarize):
            step()
    return pytest.approx(coco.stats[:2], abs=1e-9)


@pytest.mark.parametrize("fit", ["letterbox", "stretch"])
def test_cocos_json_scores_as_in_pycocotools(tmp_path, fit):
    generator = np.random.default_rng(0)
    rows, truths = people(6, generator)
    content = write_labels(tmp_path, truths, iter(generator.uniform(0.2, 0.9, 1000)))
    content["annotations"][0] |= {"iscrowd": 1, "keypoints": [0] * 3 * POINTS, "num_keypoints": 0}
    scenes.write_json(tmp_path / "annotations/person_keypoints_val.json", content)
    boxes_alone = [{**each, "keypoints": None} for each in content["annotations"]]
    scenes.write_json(tmp_path / "annotations/instances_val.json", content | {"annotations": boxes_alone})
    scores = edgepack.evaluate(finder(rows, fit), tmp_path)
    assert [scores.keypoint_map, scores.keypoint_map50] == coco_scores(content, rows, "keypoints")
    assert [scores.map, scores.map50] == coco_scores(content, rows, "bbox")
    assert 0.2 < scores.value == scores.keypoint_map < 0.8


@pytest.mark.parametrize("sigmas", [None, [0.04] * POINTS])
def test_yolos_labels_score_as_in_pycocotools_with_ultralytics_areas(tmp_path, sigmas):
    rows, truths = people(6, np.random.default_rng(1))
    content = write_labels(tmp_path, truths, iter([0.53] * 1000))
    if sigmas:
        scenes.write(tmp_path / "data.yaml", f"val: images/val\nnames: [person]\nkpt_oks_sigmas: {sigmas}")
    scores = edgepack.evaluate(finder(rows), tmp_path)
    expected = coco_scores(content, rows, "keypoints", np.array(sigmas or SIGMAS))
    assert [scores.keypoint_map, scores.keypoint_map50] == expected


@pytest.mark.parametrize(
    ("points", "described", "fault"),
    [
        ("0.5 0.5 2 " * 5, "", "labelled with 5 keypoint.*the model gives 17"),
        (
            "310 200 2 " * POINTS,
            "",
            r"0\.txt, line 1: a keypoint is not in the picture; give x and y as shares",
        ),
        ("0.5 0.5 2 " * POINTS, "kpt_oks_sigmas: [0.1, 0.2]", "no usable `kpt_oks_sigmas:`.*each of the 17"),
    ],
)
def test_faulty_pose_labels_are_refused(tmp_path, points, described, fault):
    rows, truths = people(1, np.random.default_rng(0))
    write_labels(tmp_path, truths, iter([1] * CELLS))
    scenes.write(tmp_path / "labels/val/0.txt", f"0 0.5 0.5 0.2 0.2 {points}")
    scenes.write(tmp_path / "data.yaml", f"val: images/val\nnames: [person]\n{described}")
    with pytest.raises(EdgepackError, match=fault):
        edgepack.evaluate(finder(rows), tmp_path)


@pytest.mark.parametrize("changed", [{"keypoints": [1, 2]}, {"keypoints": "none"}, {"area": -1}])
def test_a_faulty_annotation_is_named(tmp_path, changed):
    rows, truths = people(1, np.random.default_rng(0))
    content = write_labels(tmp_path, truths, iter([1] * CELLS))
    content["annotations"][1] |= changed
    with pytest.raises(EdgepackError, match=f"annotation 2: its {next(iter(changed))}"):
        edgepack.evaluate(finder(rows), scenes.write_json(tmp_path / "annotations/val.json", content))


def test_keypoints_turn_with_a_picture_that_was_labelled_as_it_is_stored(tmp_path):
    scenes.picture(tmp_path / "0.jpg", orientation=6, stored=Image.Transpose.ROTATE_90)
    content = scenes.coco(["0.jpg"], (1,), ("person",), [(0, 4, 48, 24, 72)], (scenes.WIDTH, scenes.HEIGHT))
    content["annotations"][0]["keypoints"] = [4, 72, 2] * POINTS  # The upright box's top left.
    model = finder(people(1, np.random.default_rng(0))[0])
    (target,) = scenes.scored(scenes.write_json(tmp_path / "poses.json", content), model)[1]
    torch.testing.assert_close(target["keypoints"][0, 0, :2], target["boxes"][0, :2])


def test_boxes_alone_are_scored_but_make_no_promise_about_keypoints(tmp_path, capsys):
    rows, truths = people(3, np.random.default_rng(0))
    write_labels(
        tmp_path, [each | {"keypoints": each["keypoints"][:, :0]} for each in truths], iter([1] * 99)
    )
    scores = edgepack.evaluate(finder(rows), tmp_path)
    assert scores.name == "map" and "only the boxes" in capsys.readouterr().err
    data = open_data(tmp_path, finder(rows))
    assert not (data.whole or data.train).labelled


def shaken(rows, boxes=0.0, keypoints=0.0):
    return rows + torch.randn_like(rows) * torch.tensor(
        [boxes] * 4 + [0] + [keypoints, keypoints, 0] * POINTS
    )


def estimates(rows, originals):
    ours, theirs = TASK.answers(rows), TASK.answers(originals)
    return TASK.estimate(ours, theirs), TASK.estimate(theirs, theirs)


@pytest.mark.parametrize("pixels", [0.7, 2.0])
def test_the_estimate_and_the_weighted_error_are_about_the_true_loss(pixels):
    rows, truths = people(50, np.random.default_rng(0))
    changed = shaken(rows, keypoints=pixels)
    after, before = (TASK.score(zip(TASK.answers(each), truths, strict=True), 50) for each in (changed, rows))
    true, (found, baseline) = after.drop_from(before), estimates(changed, rows)
    lost = found.loss_from(baseline, "it", labelled=False)
    assert 0.3 < true.low < lost.drop.high < 2 * true.high and "keypoint AP" in str(lost)
    assert 0.4 < 100 * float(TASK.distillation(changed, rows, 1.0, None)) / lost.drop.value < 2.5


def test_a_loss_in_the_boxes_alone_counts_too():
    rows = people(10, np.random.default_rng(0))[0]
    found, baseline = estimates(shaken(rows, boxes=2.0), rows)
    lost = found.loss_from(baseline, "it", labelled=False)
    assert found.value == pytest.approx(baseline.value) and lost.measure == "map" and lost.drop.low > 1


def test_keypoints_move_with_their_boxes_to_another_inputs_pixels():
    rows = people(1, np.random.default_rng(0))[0]
    moved = TASK.relocated(Relocation((0, 0, 600, 400), (400, 600), (0, 50, 300, 250), (300, 300)), ())
    (ours,), (plain,) = moved.answers(rows), TASK.answers(rows)
    expected = plain.found.keypoints * (0.5, 0.5, 1) + (0, 50, 0)
    np.testing.assert_allclose(ours.found.keypoints, expected, atol=1e-4)
