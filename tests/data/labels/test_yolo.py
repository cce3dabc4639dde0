import pytest
import torch
from torch.utils.data import Dataset

from edgepack import EdgepackError
from edgepack.models.model import Model
from edgepack.training.data import read_data
from tests.data.labels import scenes
from tests.data.labels.scenes import NAMES, assert_boxes, detector, picture, rows, scored, write
from tests.training import toys

LISTED = "names: [red fox, green frog, blue jay]\n"


def yolo_set(root, images="images/{}", labels="labels/{}", parts=("train", "val"), text=None):
    """The first part has three pictures, and the next two."""
    for count, part in zip((3, 2, 1), parts, strict=False):
        for number in range(count):
            picture(root / images.format(part) / f"{number}.png")
            write(root / labels.format(part) / f"{number}.txt", rows() if text is None else text)
    return root


@pytest.mark.parametrize("steps", [{"fit": "letterbox"}, {"fit": "stretch"}, {"fit": "crop", "resize": 80}])
def test_boxes_lie_on_their_objects_however_the_picture_is_fitted(steps, tmp_path):
    inputs, targets = scored(yolo_set(tmp_path), detector(**steps))
    target = targets[0]
    assert [part.dtype for part in target.values()] == [torch.float32, torch.int64, torch.bool, torch.float32]
    assert target["window"].tolist() == ([0, 13, 64, 51] if steps["fit"] == "letterbox" else [0, 0, 64, 64])
    assert target["labels"].tolist() == [0, 2]
    for box, label in zip(target["boxes"], target["labels"], strict=True):
        points = (inputs[0, label] > 0.5).nonzero().flip(1)
        seen = torch.cat([points.amin(0), points.amax(0) + 1]).float()
        torch.testing.assert_close(box, seen, atol=0.6, rtol=0)


def test_an_object_that_a_crop_removes_is_no_label(tmp_path):
    _, targets = scored(
        yolo_set(tmp_path, text=rows([(0, 0, 0, 10, 10), (1, 30, 9, 40, 20)])), detector(fit="crop")
    )
    assert targets[0]["labels"].tolist() == [1]


@pytest.mark.parametrize(
    ("images", "labels", "described"),
    [
        ("images/{}", "labels/{}", None),
        ("{}/images", "{}/labels", None),
        ("unpacked/Images/{}", "unpacked/Labels/{}", None),
        ("{}", "{}", None),
        (
            "{}/images",
            "{}/labels",
            "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnc: 3\n",
        ),
        ("images/{}", "labels/{}", "path: ../datasets/pets\ntrain: images/train\nval: images/val\ntest:\n"),
        (
            "images/{}",
            "labels/{}",
            "path: C:\\Users\\me\\pets\ntrain: images\\train\nval: .\\Images\\val\\\n",
        ),
        (
            "pets/images/{}",
            "pets/labels/{}",
            "path: /content/pets\ntrain: [images/train]\nval:\n\t- images/val\n",
        ),
        ("{}/images", "{}/labels", "train: /content/x-1/train/images\nvalidation: D:/x-1/val/images\n"),
    ],
)
def test_folders_as_ultralytics_and_roboflow_save_them(images, labels, described, tmp_path):
    root = yolo_set(tmp_path / "set", images, labels)
    sources = [root]
    if described:
        sources.append(write(root / "data.yaml", "\ufeff" + (described + LISTED).replace("\n", "\r\n")))
    for source in sources:
        data = read_data(source, detector())
        assert (len(data.train), len(data.test), data.whole) == (3, 2, None)
        assert_boxes(data.test.example()[1][0])


def test_another_machines_path_does_not_lead_to_other_data_of_that_name(tmp_path):
    yolo_set(tmp_path / "pets", text="1 .5 .5 .1 .1")
    write(yolo_set(tmp_path / "copy") / "data.yaml", "path: /content/pets\nval: images/val")
    assert_boxes(scored(tmp_path / "copy", detector())[1][0])


def test_lists_of_pictures(tmp_path):
    yolo_set(tmp_path)
    write(tmp_path / "train.txt", "./images/train/0.png\r\n\r\nC:\\pets\\images\\train\\1.PNG\r\n")
    write(tmp_path / "val.txt", f"{tmp_path}/images/val/0.png\ndata/images/train/2.png\n")
    data = read_data(write(tmp_path / "pets.YML", f"train: train.txt\nval: val.txt\n{LISTED}"), detector())
    assert (len(data.train), len(data.test)) == (2, 2)
    write(tmp_path / "val.txt", "images/val/2.png\nimages/val/0.png\nimages/val/9.png\n")
    with pytest.raises(EdgepackError, match=r"(?s)line 1: .*val/2.png.*line 3: .*val/9.png"):
        read_data(tmp_path, detector())


def test_no_picture_is_both_trained_and_scored_on(tmp_path):
    yolo_set(tmp_path)
    data = read_data(write(tmp_path / "data.yaml", f"train: images\nval: images/val\n{LISTED}"), detector())
    assert (len(data.train), len(data.test)) == (3, 2)
    data = read_data(write(tmp_path / "data.yaml", f"train: images\nval: images\n{LISTED}"), detector())
    assert len(data.whole) == 5 and not data.only_training


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train: images/train\nval: images/gone\ndownload: open('ran', 'w')\n",
            "`val: images/gone`.*runs no `download",
        ),
        ("val: valid/images\n", "`val: valid/images`, which is not in"),
        ("val: images/val\nnc: 2\n" + LISTED, "`nc:`.*which is 3"),
        ("val: images/val\nnames: {cat: 0}\n", "`names:`"),
        ('path: "C:\\Users\\me"\n', "line 1, is not valid YAML.*single quotes"),
        ("epochs: 3\n", "no `train:` or `val:`"),
        ("val: !!python/object/apply:open [ran, w]\n", "which is not in"),
    ],
)
def test_a_faulty_data_yaml_is_explained_and_never_run(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(yolo_set(tmp_path))
    with pytest.raises(EdgepackError, match=message):
        read_data(write(tmp_path / "data.yaml", text), detector())
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + rows().replace("\n", " \r\n\r\n").replace(" ", "\t"),
        rows() + rows(),
        rows().replace(".", ","),
        rows().replace(" ", ","),
        rows().replace("0 0.25", "0.0 2.5e-1").rstrip(),
        rows().replace("\n", " 0.9 0.9 2 0 0 0\n"),
        "0 0.1 0.083333333 0.4 0.2 0.3 0.5\n2 0.55 0.416666667 0.9 0.5 0.9 0.916666667 0.6 0.6\n",
    ],
    ids=["Windows, tabs", "twice", "decimal commas", "commas", "floats", "poses", "polygons"],
)
def test_rows_as_tools_write_them(text, tmp_path):
    assert_boxes(scored(yolo_set(tmp_path, text=text), detector())[1][0])


def test_keypoints_without_visibility_are_not_taken_for_a_polygon(tmp_path):
    yolo_set(tmp_path, text=rows().replace("\n", " 0.9 0.9 0.1 0.1\n"))
    assert_boxes(scored(tmp_path, scenes.model_of(scenes.Yolo(7), NAMES, task="pose"))[1][0])
    write(tmp_path / "data.yaml", f"val: images/val\nkpt_shape: [2, 2]\n{LISTED}")
    assert_boxes(scored(tmp_path, detector())[1][0])


def test_a_picture_with_an_empty_label_file_or_none_is_a_background(tmp_path, capsys):
    yolo_set(tmp_path)
    (tmp_path / "labels/val/0.txt").rename(tmp_path / "labels/val/0.TXT")
    write(tmp_path / "labels/val/1.txt", "")
    picture(tmp_path / "images/val/2.JPG")
    assert [target["boxes"].shape for target in scored(tmp_path, detector())[1]] == [(2, 4), (0, 4), (0, 4)]
    assert "1 of 3 pictures" in capsys.readouterr().err


def test_every_faulty_line_is_named(tmp_path):
    write(yolo_set(tmp_path) / "labels/classes.txt", "\n".join(NAMES))
    write(tmp_path / "labels/train/0.txt", "0 40 20 8 8\n3 .5 .5 .1 .1\ncat .5 .5 .1 .1\n")
    write(tmp_path / "labels/val/1.txt", rows() + "0 .5 .5 .1 .1 .9\n0.5 .5 .5 .1 .1\n0 nan .5 .1 .1")
    with pytest.raises(EdgepackError, match="6 label") as caught:
        read_data(tmp_path, detector())
    for fault in (
        "0.txt, line 1: its box",
        "line 2: its class is 3",
        "line 3: 'cat",
        "1.txt, line 3: it has 6",
    ):
        assert fault in str(caught.value)
    write(tmp_path / "labels/val/1.txt", "x\n" * 1000)
    with pytest.raises(EdgepackError, match=r"and 953 more$"):
        read_data(tmp_path, detector())


def test_labels_are_part_of_the_fingerprint_and_the_place_is_not(tmp_path):
    first, second = (read_data(yolo_set(tmp_path / name), detector()).fingerprint() for name in "ab")
    moved = read_data(yolo_set(tmp_path / "c", text=rows([(0, 8, 4, 33, 24), scenes.OBJECTS[1]])), detector())
    assert first == second != moved.fingerprint()


def test_boxes_stay_true_in_training_and_unlabelled_pictures_are_augmented(tmp_path):
    train = read_data(yolo_set(tmp_path), detector()).train
    inputs, targets = train.seeded()
    assert torch.equal(train.reader.augment(inputs, targets, True)[0], inputs)
    assert not torch.equal(train.unlabelled().reader.augment(inputs, None, True)[0], inputs)


def test_plain_pictures_stay_unlabelled(tmp_path):
    assert scored(yolo_set(tmp_path / "set") / "images/val", detector())[1] is None
    write(picture(tmp_path / "captioned/0.png").with_suffix(".txt"), "a fox and a jay")
    write(tmp_path / "captioned/settings.yaml", "{{")
    write(tmp_path / "captioned/metadata.json", '{"file_name": "0.png"}')
    assert scored(tmp_path / "captioned", detector())[1] is None


def test_a_model_of_another_task_takes_the_pictures_alone(tmp_path):
    described = write(yolo_set(tmp_path) / "data.yaml", f"train: images/train\nval: images/val\n{LISTED}")
    classifier = Model(toys.network(), [toys.SHAPE], preprocessing=toys.UNIT)
    for model in (classifier, scenes.segmenter(None, 3, task="image"), scenes.segmenter()):
        data = read_data(described, model)
        assert len(data.train) == 3 and not data.train.labelled and not data.test
    with pytest.raises(EdgepackError, match=r"has boxes.*--task"):
        read_data(described, scenes.segmenter(None, 3))
    assert_boxes(scored(described, scenes.segmenter(None, 3), own_task=True)[1][0])


def test_a_dataset_of_torchvisions_dicts_needs_no_metric():
    class Boxes(Dataset):
        def __init__(self, label=0):
            self.label = label

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return torch.zeros(3, 64, 64), {
                "boxes": torch.ones(index, 4),
                "labels": torch.full((index,), self.label),
            }

    data = read_data(Boxes(), detector(None, 3))
    assert [len(target["boxes"]) for target in data.whole.seeded()[1]] == [0, 1, 2]
    assert data.preprocessing.task == "detect"
    same, other = (read_data(Boxes(label), detector(None, 3)).fingerprint() for label in (0, 1))
    assert same == data.fingerprint() != other
