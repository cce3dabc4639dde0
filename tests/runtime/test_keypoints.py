"""Keypoints in the program, the library, the wrapper and the report, from outputs that are known."""

import json
import re
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.data import astronaut

import edgepack
from edgepack.models.heads import find_head
from edgepack.models.options import with_preprocessing
from edgepack.models.source_preprocessing import from_onnx_metadata
from edgepack.models.sources import open_model
from edgepack.tasks.poses import Poses
from edgepack.util.errors import EdgepackError
from tests.runtime.test_answers import CELLS, NAMES, SIDE, Fixed, answers, centred, model_of, scene

RNG = np.random.default_rng(0)


def in_frame(points):
    """From a letterboxed input to a frame of 200x100."""
    return ((points - (0, 24)) * 200 / SIDE).clip(0, (200, 100))


def posed(count, keypoints):
    """Corners, chances of each class, and keypoints around each box, with their scores."""
    corners, chances = scene(count)
    places = centred(corners)[:, None, :2] + RNG.normal(0, 8, (count, keypoints, 2))
    return corners, chances, np.dstack([places, RNG.uniform(size=(count, keypoints))])


def yolo_output(form, corners, chances, points):
    flat, shares = points.reshape(len(points), -1), (points / (SIDE, SIDE, 1)).reshape(len(points), -1)
    return {
        "pixels": np.hstack([centred(corners), chances, flat]).T,
        "shares": np.hstack([centred(corners) / SIDE, chances, shares]).T,
        "only boxes in shares": np.hstack([centred(corners) / SIDE, chances, flat]).T,
        "no scores, in rows": np.hstack(
            [centred(corners) / SIDE, chances, (points[..., :2] / SIDE).reshape(len(points), -1)]
        ),
        "end to end": np.column_stack([corners, chances.max(1), chances.argmax(1), flat]),
    }[form]


@pytest.mark.parametrize(
    "form", ["pixels", "shares", "only boxes in shares", "no scores, in rows", "end to end"]
)
def test_each_box_has_its_own_keypoints(tmp_path, form):
    corners, chances, points = posed(CELLS, 6)  # Their 18 or 12 numbers could be threes or twos.
    module = Fixed(yolo_output(form, corners, chances, points))
    model = model_of(module, classes=NAMES, task="pose", fit="letterbox")
    found = answers(model, tmp_path, min_score=0.3)["boxes"]
    assert len(found) > 10
    points[..., 2] = 1 if "no scores" in form else points[..., 2]
    scored = Poses(find_head(model)).answers(module(torch.zeros(1)))[0].boxes
    for item in found:
        own = points[np.abs(chances.max(1) - item["score"]).argmin()]
        expected = np.column_stack([in_frame(own[:, :2]), own[:, 2]])
        np.testing.assert_allclose(item["keypoints"], expected, atol=1e-3)
        np.testing.assert_allclose(scored.keypoints[scored.scores == item["score"]][0], own, atol=1e-4)


def person():
    """As MoveNet gives one: y, x and a score."""
    return np.column_stack([RNG.uniform(0.3, 0.7, 17), RNG.uniform(0.1, 0.9, 17), RNG.uniform(0.3, 0.9, 17)])


def as_answered(points):
    return np.column_stack([in_frame(SIDE * points[:, [1, 0]]), points[:, 2]])


def test_movenet_needs_no_task_and_its_one_person_gets_a_box_and_a_score(tmp_path):
    points = person()
    model, expected = model_of(Fixed(points[None]), fit="letterbox"), as_answered(points)
    (found,) = answers(model, tmp_path)["boxes"]
    np.testing.assert_allclose(found["keypoints"], expected, atol=1e-3)
    assert found["box"] == pytest.approx([*expected[:, :2].min(0), *expected[:, :2].max(0)], abs=1e-3)
    assert (found["label"], found["score"]) == ("person", pytest.approx(points[:, 2].mean()))
    assert answers(model, tmp_path, min_score=0.95) == {"boxes": []}


def test_movenet_for_several_people_gives_those_that_it_is_sure_of(tmp_path):
    people, scores = [person() for _ in range(6)], [0.5, 0.01, 0.7, 0, 0, 0]
    rows = [
        [*points.ravel(), 0.3, 0.1, 0.7, 0.9, score] for points, score in zip(people, scores, strict=True)
    ]
    found = answers(model_of(Fixed(np.array(rows)), fit="letterbox"), tmp_path)["boxes"]
    for item, row in zip(found, (2, 0), strict=True):
        assert item["box"] == pytest.approx([20, 10, 180, 90], abs=1e-3)
        np.testing.assert_allclose(item["keypoints"], as_answered(people[row]), atol=1e-3)


@pytest.mark.parametrize("shape", [(1, 17, 3), (6, 56)])
def test_other_values_in_movenets_shape_are_no_pose(shape):
    assert find_head(model_of(Fixed(RNG.normal(size=shape)))) is None


def test_the_metadatas_shape_of_keypoints_decides_and_must_fit():
    metadata = {"author": "Ultralytics", "task": "pose", "kpt_shape": "[9, 2]"}
    steps = from_onnx_metadata(metadata, (1, 3, SIDE, SIDE))
    module = Fixed(yolo_output("pixels", *posed(CELLS, 6)))
    head = find_head(model_of(module, task=steps.task, keypoint_shape=steps.keypoint_shape))
    assert (head.classes, head.keypoint_shape) == (3, (9, 2))
    with pytest.raises(EdgepackError, match="the task pose takes"):
        with_preprocessing(model_of(module, classes=NAMES), {"task": "pose", "keypoint_shape": (5, 3)})


READER = """
#include <stdio.h>
#include "edgepack.h"

/* Programs that were compiled before there were keypoints know these records. */
typedef struct { int32_t index; const char *label; float score, box[4]; } old_item;
typedef struct {
    int task;
    int32_t count;
    const old_item *items;
    const int32_t *map;
    int32_t map_width, map_height;
    float map_box[4];
} old_answer;
_Static_assert(sizeof(old_item) == sizeof(edgepack_item), "items lie as far apart as they did");
_Static_assert(offsetof(old_answer, map_box) == offsetof(edgepack_answer, map_box), "no field has moved");

EDGEPACK_MODEL(model);

int main(void) {
    static unsigned char pixels[200 * 100];
    edgepack_frame frame = {.format = EDGEPACK_GRAY, .width = 200, .height = 100, .planes = {pixels}};
    const edgepack_answer *answer = edgepack_run_frame(edgepack_load(1), &frame, NULL);
    const old_answer *old = (const old_answer *)answer;
    edgepack_keypoint last = answer->keypoints[answer->count * edgepack_model_keypoint_count() - 1];
    printf("%d %f %f %f %f", old->task, old->items[old->count - 1].box[3], last.x, last.y, last.score);
    return edgepack_label(-1) || !edgepack_model_label(2) || edgepack_label(3);
}
"""


def test_c_gets_keypoints_and_an_older_program_its_boxes(tmp_path):
    model = model_of(Fixed(yolo_output("pixels", *posed(CELLS, 6))), classes=NAMES, task="pose")
    last = answers(model, tmp_path)["boxes"][-1]
    (tmp_path / "reader.c").write_text(READER)
    flags = ["-Wall", "-Werror", "-I.", "-L.", "-ledgepack_model", f"-Wl,-rpath,{tmp_path}"]
    subprocess.run(["cc", "reader.c", *flags, "-o", "reader"], cwd=tmp_path, check=True)
    printed = list(map(float, subprocess.check_output(tmp_path / "reader").split()))
    assert printed == pytest.approx([2, last["box"][3], *last["keypoints"][-1]], abs=1e-4)


def test_the_report_draws_the_keypoints_that_show_and_the_limbs_between_them(tmp_path):
    points = person()
    points[:, 2], points[5:8, 2] = 0.2, 0.9  # Both shoulders and the left elbow show.
    Image.new("RGB", (200, 100)).save(tmp_path / "frame.png")
    model = model_of(Fixed(points[None]), fit="letterbox")
    record = edgepack.deploy(model, "host", inputs=tmp_path / "frame.png", out=tmp_path / "run")
    expected = as_answered(points)
    np.testing.assert_allclose(record.frame.found[0].keypoints, expected, atol=0.006)
    (drawn,) = re.findall(r'<svg viewBox="0 0 200 100".*', (tmp_path / "run" / "report.html").read_text())
    limbs, dots, _ = (re.findall(r"[ML]([\d.]+) ([\d.]+)", path) for path in re.findall('d="(.*?)"', drawn))
    np.testing.assert_allclose(np.array(dots, float), expected[[5, 6, 7], :2], atol=0.06)
    np.testing.assert_allclose(np.array(limbs, float), expected[[7, 5, 5, 6], :2], atol=0.06)


def test_a_movenet_file_is_letterboxed_unless_the_user_says_otherwise(tmp_path):
    module, path = Fixed(person()[None]).eval(), tmp_path / "movenet.pt2"
    torch.export.save(torch.export.export(module, (torch.zeros(1, 3, SIDE, SIDE),)), path)
    steps = open_model(path).preprocessing
    assert (steps.task, steps.fitting) == ("pose", "letterbox")
    assert open_model(path, preprocessing={"fit": "stretch"}).preprocessing.fitting == "stretch"


@pytest.mark.slow
def test_the_real_movenet_finds_the_astronauts_face(shared_data, tmp_path):
    edgepack.build(shared_data / "models" / "movenet_single_pose_lightning_ptq.tflite", "host", tmp_path)
    printed = subprocess.check_output([tmp_path / "run", "--frames=rgb:512x512"], input=astronaut().tobytes())
    nose_and_eyes = np.array(json.loads(printed)["boxes"][0]["keypoints"])[:3, :2]
    np.testing.assert_allclose(nose_and_eyes, [(224, 124), (247, 103), (204, 100)], atol=15)
