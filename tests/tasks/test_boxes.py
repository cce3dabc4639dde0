"""mAP against pycocotools, boxes against the C runtime's, and the loss that is estimated without labels."""

import contextlib
import io

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgepack.formats.head import Field, Head
from edgepack.models.heads import find_head
from edgepack.tasks import boxes, precision
from edgepack.tasks.boxes import Detection, NothingFound
from tests.runtime import test_answers as runtime

CELLS, CLASSES = 24, 3
TASK = Detection(Head("detect", CELLS, CLASSES, (), Field(0, 4, 7, 1), None, Field(0, 0, 7, 1)))


def detected(count, generator):
    """Outputs whose scores are the chances that their boxes show objects, and those objects."""
    corners = 200 * np.arange(CELLS)[:, None] + generator.uniform(0, 40, (count, CELLS, 4)) + (0, 0, 60, 60)
    scores, classes = (
        generator.beta(0.4, 0.9, (count, CELLS)),
        generator.integers(CLASSES, size=(count, CELLS)),
    )
    sizes = np.tile(corners[..., 2:] - corners[..., :2], 2)
    true = corners + 1.2 * precision.edge_error(scores)[..., None] * sizes * generator.normal(
        size=sizes.shape
    )
    truths = [
        {"boxes": outlines[there], "labels": labels[there], "iscrowd": generator.random(there.sum()) < 0.05}
        for outlines, labels, there in zip(
            true, classes, generator.random(scores.shape) < scores, strict=True
        )
    ]
    return torch.tensor(np.dstack([corners, np.eye(CLASSES)[classes] * scores[..., None]])).float(), truths


def coco_scores(found, truths):
    def rows(image, corners, labels, **others):
        sized = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()
        return [
            {"image_id": image, "bbox": box, "area": box[2] * box[3], "category_id": int(labels[at])}
            | {name: values[at].item() for name, values in others.items()}
            for at, box in enumerate(sized)
        ]

    labels = [
        row for n, t in enumerate(truths) for row in rows(n, t["boxes"], t["labels"], iscrowd=t["iscrowd"])
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(truths))],
        "categories": [{"id": number} for number in range(CLASSES)],
        "annotations": [row | {"id": number} for number, row in enumerate(labels, 1)],
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        results = [row for n, f in enumerate(found) for row in rows(n, f.corners, f.classes, score=f.scores)]
        coco = COCOeval(truth, truth.loadRes(results), "bbox")
        for step in (coco.evaluate, coco.accumulate, coco.summarize):
            step()
    return coco.stats[:2]


def scored(outputs, truths):
    return TASK.score(zip(TASK.answers(outputs), truths, strict=True), len(truths))


def estimated(outputs, originals):
    ours, theirs = TASK.answers(outputs), TASK.answers(originals)
    return TASK.estimate(ours, theirs).drop_from(TASK.estimate(theirs, theirs))


def shaken(outputs, pixels):
    return outputs + torch.randn_like(outputs) * torch.tensor([pixels] * 4 + [0] * CLASSES)


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 7), (2, 50)])
def test_map_is_that_of_pycocotools(seed, count):
    outputs, truths = detected(count, np.random.default_rng(seed))
    figures = scored(outputs, truths).figures
    found = [answer.found for answer in TASK.answers(outputs)]
    assert [figures["map"], figures["map50"]] == pytest.approx(coco_scores(found, truths), abs=1e-9)


def test_the_paired_interval_is_as_wide_as_new_pictures_show():
    generator, drops = np.random.default_rng(0), []
    for _ in range(25):
        outputs, truths = detected(16, generator)
        drops.append(scored(shaken(outputs, 2.0), truths).drop_from(scored(outputs, truths)))
    spread = 1.65 * np.std([drop.value for drop in drops])
    assert np.mean([drop.high - drop.value for drop in drops]) == pytest.approx(spread, rel=0.5)


@pytest.mark.parametrize("pixels", [1.0, 4.0])
def test_the_estimate_bounds_the_true_loss_and_empty_frames_do_not_dilute_it(pixels):
    outputs, truths = detected(100, np.random.default_rng(0))
    changed = shaken(outputs, pixels)
    true, found = scored(changed, truths).drop_from(scored(outputs, truths)), estimated(changed, outputs)
    assert 0.3 < true.low < found.high < 2 * true.high
    empty = torch.zeros(400, *outputs.shape[1:])
    diluted = estimated(torch.cat([changed, empty]), torch.cat([outputs, empty]))
    assert diluted.value == pytest.approx(found.value)
    with pytest.raises(NothingFound, match="finds no object"):
        estimated(empty, empty)


def test_rows_that_only_change_places_lose_nothing():
    outputs = detected(8, np.random.default_rng(0))[0]
    rows = torch.cat([outputs[..., :4], *(each.float() for each in outputs[..., 4:].max(2, keepdim=True))], 2)
    fields = [Field(0, start, 6, 1) for start in (4, 5, 0)]
    task, moved = Detection(Head("detect", CELLS, 1, (), *fields, end_to_end=True)), rows.flip(1)
    ours, theirs = task.answers(moved), task.answers(rows)
    assert task.estimate(ours, theirs).value == pytest.approx(task.estimate(theirs, theirs).value)
    assert task.distillation(moved, rows, 1.0, None) == 0 < task.distillation(moved * 1.01, rows, 1.0, None)


def test_the_weighted_error_is_about_the_map_that_is_lost():
    outputs = detected(60, np.random.default_rng(0))[0]
    changed = shaken(outputs, 1.5)
    weighted = 100 * float(TASK.distillation(changed, outputs, 1.0, None))
    assert 0.4 < weighted / estimated(changed, outputs).value < 2.5


@pytest.mark.parametrize(
    "head", ["yolov5", "yolov8 in rows and shares", "yolov10", "ssd of logits, boxes first"]
)
def test_the_boxes_that_are_scored_are_those_of_the_program(head, tmp_path):
    corners, chances = runtime.scene(runtime.CELLS * (3 if head == "yolov5" else 1))
    module = runtime.Fixed(*runtime.heads(corners, chances)[head])
    model = runtime.model_of(module, classes=runtime.NAMES, task=head.split()[0])
    limits = {"min_score": boxes.LEAST_SCORE, "overlap": boxes.OVERLAP, "top": boxes.MOST_BOXES}
    given = runtime.answers(model, tmp_path, (runtime.SIDE,) * 2, **limits)["boxes"]
    found = Detection(find_head(model)).answers(module(torch.zeros(1)))[0].found
    assert [item["index"] for item in given] == found.classes.tolist()
    np.testing.assert_allclose(
        [item["box"] for item in given], found.corners.clip(0, runtime.SIDE), atol=1e-3
    )
