import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from edgepack import EdgepackError
from edgepack.training.data import open_data, read_data
from tests.data.labels import scenes
from tests.data.labels.scenes import (
    NAMES,
    assert_boxes,
    assert_masks_match,
    coco,
    detector,
    picture,
    scored,
    segmenter,
    write_json,
)


@pytest.mark.parametrize(
    ("labels", "pictures", "named"),
    [
        ("annotations/instances_{}2017.json", "{}2017", ""),
        ("annotations/instances_{}2017.json", "images/{}2017", ""),
        ("Annotations/{}.JSON", "images", "{}/"),
        ("{}/_annotations.coco.json", "{}", ""),
        ("{}/labels.json", "{}/data", ""),
        ("{}.json", "{}/images", "C:\\Users\\me\\{}\\images\\"),
    ],
)
def test_folders_as_coco_roboflow_and_others_save_them(labels, pictures, named, tmp_path):
    for part, count in (("train", 3), ("val", 2)):
        inside = named.format(part) * named.endswith("/")
        for number in range(count):
            picture(
                tmp_path / pictures.format(part) / f"{inside}{number}.png",
                scenes.OBJECTS[: 2 * (part == "val")],
            )
        files = [f"{named.format(part)}{number}.png" for number in range(count)]
        listed = write_json(tmp_path / labels.format(part), coco(files))
    write_json(listed.with_name("captions_val2017.json"), coco(files))
    data = read_data(tmp_path, detector())
    assert (len(data.train), len(data.test)) == (3, 2)
    for inputs, targets in (data.test.seeded(), scored(listed, detector())):
        assert len(targets) == 2 and inputs.amax((1, 2, 3)).tolist() == [1, 1]
        assert_boxes(targets[1])


def test_a_part_whose_pictures_were_not_fetched_is_left_out(tmp_path, capsys):
    picture(tmp_path / "val2017/9.png")
    write_json(tmp_path / "annotations/instances_val2017.json", coco(["9.png"]))
    write_json(tmp_path / "annotations/instances_train2017.json", coco(["1.png"]))
    assert_boxes(scored(tmp_path, detector())[1][0])
    assert "instances_train2017.json are not there" in capsys.readouterr().err


def test_crowds_backgrounds_and_what_some_tools_leave_out(tmp_path):
    content = coco([picture(tmp_path / f"{number}.png").name for number in range(2)])
    first, second = content["annotations"] = content["annotations"][:2]
    del first["bbox"], first["iscrowd"], content["images"][0]["width"]
    second |= {"iscrowd": 1, "image_id": "0", "bbox": list(map(str, second["bbox"]))}
    _, (full, empty) = scored(write_json(tmp_path / "result.json", content), detector())
    assert_boxes(full)
    assert full["iscrowd"].tolist() == [False, True] and empty["boxes"].shape == (0, 4)


def test_roboflows_first_category_is_no_class_and_parts_may_number_differently(tmp_path):
    for part, ids in (("train", (1, 2, 3)), ("valid", (3, 1, 2))):
        content = coco([picture(tmp_path / part / "0.png").name], ids)
        content["categories"] = [{"id": 0, "name": "pets", "supercategory": "none"}] + [
            each | {"supercategory": "pets"} for each in content["categories"]
        ]
        write_json(tmp_path / part / "_annotations.coco.json", content)
    data = read_data(tmp_path, detector(None, 3))
    assert data.preprocessing.classes == NAMES
    assert_boxes(data.test.seeded()[1][0])


@pytest.mark.parametrize("frame", ["upright", "stored"])
@pytest.mark.parametrize(
    ("orientation", "stored"), [(5, "TRANSPOSE"), (6, "ROTATE_90"), (7, "TRANSVERSE"), (8, "ROTATE_270")]
)
def test_labels_follow_a_picture_that_exif_turns(orientation, stored, frame, tmp_path):
    picture(tmp_path / "images/0.png", orientation=orientation, stored=Image.Transpose[stored])
    mask = Image.fromarray(scenes.class_map())
    mask = np.asarray(mask.transpose(Image.Transpose[stored]) if frame == "stored" else mask)
    places = {number: np.argwhere(mask == number + 1)[:, ::-1] for number in (0, 2)}
    objects = [(number, *at.min(0).tolist(), *(at.max(0) + 1).tolist()) for number, at in places.items()]
    listed = write_json(tmp_path / "all.json", coco(["0.png"], objects=objects, size=mask.shape))
    assert_boxes(scored(listed, detector())[1][0])
    assert_masks_match(*scored(listed, segmenter()))
    scenes.write(tmp_path / "masks/0.png", mask)
    assert_masks_match(*scored(tmp_path, segmenter()))


@pytest.mark.parametrize("form", ["polygons", "compressed", "counts"])
def test_a_segmenter_gets_masks(form, tmp_path):
    content = coco([picture(tmp_path / "0.png").name])
    inside = np.asfortranarray(scenes.class_map() == 3, np.uint8)
    edges = np.flatnonzero(np.diff(inside.ravel("F"))) + 1
    counts = {
        "compressed": coco_mask.encode(inside)["counts"].decode(),
        "counts": np.diff([0, *edges, inside.size]).tolist(),
    }
    if form in counts:
        content["annotations"][1]["segmentation"] = {"size": list(inside.shape), "counts": counts[form]}
    listed = write_json(tmp_path / "all.json", content)
    assert_masks_match(*scored(listed, segmenter()))
    assert_masks_match(*scored(listed, segmenter(("blue jay", "__background__"))), labels=(1, 1, 1, 0))
    assert_masks_match(*scored(listed, segmenter(NAMES)), labels=(-100, 0, 1, 2))
    steps = read_data(listed, segmenter(None, 4)).preprocessing
    assert (steps.task, steps.classes) == ("segment", ("background", *NAMES))


def test_every_fault_is_named(tmp_path):
    content = coco([picture(tmp_path / "0.png").name, "gone.png", picture(tmp_path / "2.png").name])
    content["annotations"][0]["bbox"] = [1, 2, -3, 4]
    content["annotations"][1]["category_id"] = 7
    content["annotations"][4]["image_id"] = 8
    del content["annotations"][5]["category_id"]
    with pytest.raises(EdgepackError, match="5 listed") as caught:
        read_data(write_json(tmp_path / "all.json", content), detector())
    for fault in (
        "0: its bbox",
        "1: no category has the id 7",
        "no picture gone.png",
        "id 8",
        "no 'category_id'",
    ):
        assert fault in str(caught.value)


def test_labels_of_another_picture_are_refused(tmp_path):
    files = [picture(tmp_path / f"{number}.png").name for number in range(2)]
    with pytest.raises(EdgepackError, match=r"(?s)0.png is 80x48, and its labels are for 80x80.*1.png"):
        open_data(write_json(tmp_path / "all.json", coco(files, size=(80, 80))), detector())


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ('[{"image_id": 1}]', "not COCO's"), ('{"images": [1]}', "no list of objects")],
)
def test_other_json_is_explained(text, message, tmp_path):
    with pytest.raises(EdgepackError, match=message):
        read_data(scenes.write(tmp_path / "all.json", text), detector())
