"""Data as people really file it."""

import numpy as np
import pytest
from PIL import Image

import edgepack
from edgepack import EdgepackError
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from edgepack.training.data import open_data
from tests.training import toys


def sizes(source):
    data = open_data(source, Model.of(toys.trained()))
    return len(data.train), len(data.validation or ()), edgepack.evaluate(toys.trained(), source).examples


@pytest.mark.parametrize(
    "names",
    [
        ("training_set", "test_set"),
        ("train", "eval"),
        ("TrainImages", "hold-out"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("unpacked/Training", "unpacked/dev"),
        ("val", "test"),
        ("train", "test", "eval"),
        ("train", "evaluation", "valid"),
    ],
    ids="+".join,
)
def test_split_folders_under_any_name(names, tmp_path):
    for name, count in zip(names, (16, 12, 8), strict=False):
        toys.write_folder(tmp_path / name, count)
    (tmp_path / "annotations").mkdir()
    assert sizes(tmp_path) == (16, 8 * (len(names) == 3), 12)


@pytest.mark.parametrize(
    "keys",
    [
        "x_train y_train x_val y_val",
        "X_train Y_train X_valid Y_valid",
        "trainX trainY testX testY",
        "Xtr Ytr Xte Yte",
        "x y x_dev y_dev",
        "train_images train_labels test_images test_labels val_images val_labels",
    ],
)
def test_npz_parts_under_any_name(keys, tmp_path):
    arrays = [array for count in (16, 12, 8) for array in toys.pictures(count)]
    np.savez(tmp_path / "d.npz", **dict(zip(keys.split(), arrays, strict=False)))
    assert sizes(tmp_path / "d.npz") == (16, 8 * ("val_images" in keys), 12)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (("train", "test", "extra"), "extra/ beside"),
        (("train", "other"), "other/ beside train/"),
        (("train", "val", "dev"), "two validation parts"),
        (("fold1", "fold2", "fold3", "fold4"), "classes are unclear"),
        (("train",), "no labelled test part"),
    ],
)
def test_no_part_is_passed_over_or_taken_for_another(folders, message, tmp_path):
    for name in folders:
        toys.write_folder(tmp_path / name, 4)
    with pytest.raises(EdgepackError, match=message):
        edgepack.evaluate(toys.trained(), tmp_path)


def test_parts_inside_classes_and_loose_pictures_are_refused(tmp_path):
    for name in toys.CLASSES:
        toys.write_folder(tmp_path / "inside" / name, 2, names=("train", "test"))
    with pytest.raises(EdgepackError, match="train/CLASS"):
        edgepack.evaluate(toys.trained(), tmp_path / "inside")
    Image.new("RGB", (8, 8)).save(toys.write_folder(tmp_path / "loose", 4) / "stray.png")
    with pytest.raises(EdgepackError, match=r"stray\.png"):
        edgepack.evaluate(toys.trained(), tmp_path / "loose")


def test_an_unlabelled_test_part_is_no_class_and_no_reason_to_score_training_examples(tmp_path):
    toys.write_folder(tmp_path / "train", 20)
    toys.write_folder(tmp_path / "test", 4, names=["unknown"] * 4)
    with pytest.raises(EdgepackError, match="--held-out"):
        edgepack.evaluate(toys.trained(), tmp_path)
    assert edgepack.evaluate(toys.trained(), tmp_path, held_out=True).examples == 2


def test_eval_leaves_out_what_the_model_was_trained_on(tmp_path):
    seen, other = toys.write_folder(tmp_path / "a", 40), toys.write_folder(tmp_path / "b", 40, seed=1)
    edgepack.save(edgepack.train(toys.trained(), seen), tmp_path / "m.epk")
    moved = seen.rename(tmp_path / "c")
    assert [edgepack.evaluate(tmp_path / "m.epk", data).examples for data in (moved, other)] == [4, 40]


@pytest.mark.parametrize("names", [("8", "9", "10", "11"), ("10", "11", "8", "9")])
def test_numbered_classes_are_in_the_order_that_the_model_learnt(names, tmp_path):
    assert edgepack.evaluate(toys.trained(), toys.write_folder(tmp_path, 40, names=names)).top1 > 0.85


def test_class_names_that_differ_by_case_or_in_how_accents_are_spelt(tmp_path):
    toys.write_folder(tmp_path, 40, names=("a", "A", "e\u0301", "b"))
    steps = Preprocessing(classes=("a", "A", "\u00e9", "B"))
    assert edgepack.evaluate(toys.trained(), tmp_path, preprocessing=steps).top1 > 0.85


def test_linked_folders_are_followed_once(tmp_path):
    root = toys.write_folder(tmp_path / "data", 8)
    (root / "flat/more").symlink_to(toys.write_folder(tmp_path / "more", 4) / "flat")
    (root / "flat/again").symlink_to(root / "flat")
    assert edgepack.evaluate(toys.trained(), root).examples == 9


@pytest.mark.parametrize("work", ["train", "compress"])
def test_every_corrupt_picture_is_named_before_any_work(work, tmp_path, capsys):
    for part in ("train", "test"):
        picture = toys.write_folder(tmp_path / part, 8) / "flat/0007.png"
        picture.write_bytes(picture.read_bytes()[:99])
    goal = {"flops": 0.5} if work == "compress" else {}
    with pytest.raises(EdgepackError, match=r"(?s)2 picture.*test/flat/0007.*train/flat/0007"):
        getattr(edgepack, work)(toys.trained(), data=tmp_path, epochs=1, **goal)
    assert "Epoch" not in capsys.readouterr().err


def two_of_four(**stated):
    """The trained network with only its outputs for `flat` and `checks`."""
    module = toys.trained()
    module[-1].weight.data, module[-1].bias.data = module[-1].weight[[3, 1]], module[-1].bias[[3, 1]]
    steps = toys.UNIT.model_copy(update={"classes": ("flat", "checks"), **stated})
    return Model(module, [toys.SHAPE], preprocessing=steps)


def test_data_with_more_classes_is_scored_on_the_models_own(tmp_path):
    scores = edgepack.evaluate(two_of_four(), toys.write_folder(tmp_path, 200))
    x, y = toys.pictures(200)
    answers = toys.trained()(toys.as_inputs(x[y % 2 == 1]))[:, [1, 3]].argmax(1) * 2 + 1
    assert (scores.examples, scores.top1) == (100, pytest.approx((answers.numpy() == y[y % 2 == 1]).mean()))


def test_a_model_of_fewer_classes_is_not_scored_on_what_its_original_trained_on(tmp_path):
    data = open_data(toys.write_folder(tmp_path, 200), Model.of(toys.trained()), trains=True)
    held_out = data.test.seeded()[1]
    scores = edgepack.evaluate(two_of_four(trained_on=data.preprocessing.trained_on), tmp_path)
    assert scores.examples == (held_out % 2 == 1).sum() > 0


def test_imagenets_numbered_folders_serve_a_model_with_some_of_its_classes(tmp_path, monkeypatch):
    names = [f"class {number}" for number in range(1000)]
    names[700], names[30] = "flat", "checks"
    monkeypatch.setattr("edgepack.data.layout.imagenet_classes", lambda: tuple(names))
    toys.write_folder(tmp_path, 80, names=("5", "30", "6", "700"))
    for number in range(100, 200):
        toys.write_folder(tmp_path, 1, names=[str(number)])
    scores = edgepack.evaluate(two_of_four(), tmp_path)
    assert scores.examples == 40 and scores.top1 > 0.85
