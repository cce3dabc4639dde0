from pathlib import Path

import pytest

from edgepack import EdgepackError
from edgepack.data.labels.classes import match_classes
from edgepack.data.labels.source import Labelled
from edgepack.formats.head import Field, Head
from edgepack.training.data import read_data
from tests.data.labels import scenes
from tests.data.labels.scenes import NAMES, Ssd, assert_boxes, detector, model_of, picture, scored, write


@pytest.fixture
def numbered(tmp_path):
    picture(tmp_path / "images/0.png")
    write(tmp_path / "labels/0.txt", scenes.rows())
    return tmp_path


@pytest.fixture
def named(numbered):
    write(numbered / "classes.txt", "\n".join(NAMES))
    return numbered


def test_names_match_in_any_order_case_and_spelling(named):
    assert_boxes(scored(named, detector(("Blue_Jay", "cow", "RED-FOX")))[1][0], [2, 0])
    write(named / "classes.txt", "aeroplane\nno\ntvmonitor")
    assert_boxes(scored(named, detector(("tv", "airplane")))[1][0], [1, 0])


def test_names_that_yaml_would_take_for_values_stay_text(numbered):
    write(numbered / "data.yaml", "val: images\nnames:\n  0: no\n  1: null\n  2: 010\n")
    assert_boxes(scored(numbered, detector(("010", "8", "no")))[1][0], [2, 0])


def test_labels_of_classes_that_the_model_lacks_are_dropped(named, capsys):
    assert scored(named, detector(("blue jay",)))[1][0]["labels"].tolist() == [0]
    assert "no class for red fox, so" in capsys.readouterr().err
    with pytest.raises(EdgepackError, match=r"no class in common.*red fox.*cow"):
        read_data(named, detector(("cow",)))


@pytest.mark.parametrize("names", [None, ("class0", "class1", "class2")])
def test_a_model_without_names_takes_the_datas(names, named):
    data = read_data(named, detector(names, 3))
    assert data.preprocessing.classes == NAMES and data.preprocessing.task == "detect"
    assert_boxes(data.whole.seeded()[1][0])
    with pytest.raises(EdgepackError, match=r"has 3 class.*the model 5.*--classes"):
        read_data(named, detector(None, 5))


def test_data_without_names_keeps_its_numbers(numbered):
    assert_boxes(scored(numbered, detector(("a", "b", "c", "d")))[1][0])
    with pytest.raises(EdgepackError, match="class number 2 and no names"):
        read_data(numbered, detector(("a", "b")))


@pytest.mark.parametrize("names", [None, NAMES, ("background", *NAMES)])
@pytest.mark.parametrize("data", ["named", "numbered"])
def test_an_ssds_first_class_is_its_background(data, names, request):
    assert_boxes(scored(request.getfixturevalue(data), model_of(Ssd(4), names, task="ssd"))[1][0], [1, 3])


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (lambda: detector(None, 80), [11, 79]),
        (lambda: detector(None, 90), [12, 89]),
        (lambda: model_of(Ssd(91)), [13, 90]),
    ],
)
def test_cocos_ids_against_80_90_and_91_outputs(model, labels, tmp_path):
    """Its stop sign is the 12th class and has the id 13, and its toothbrush the 80th with the id 90."""
    ids = [
        *range(1, 12),
        *range(13, 26),
        27,
        28,
        *range(31, 45),
        *range(46, 66),
        67,
        70,
        *range(72, 83),
        *range(84, 91),
    ]
    names = ["person", *(f"thing {number}" for number in range(78)), "toothbrush"]
    objects = [(number, *box) for number, (_, *box) in zip((11, 79), scenes.OBJECTS, strict=True)]
    picture(tmp_path / "images/0.png")
    write(tmp_path / "labels/0.txt", scenes.rows(objects))
    write(tmp_path / "classes.txt", "\n".join(names))
    assert_boxes(scored(tmp_path, model())[1][0], labels)
    listed = scenes.write_json(tmp_path / "all.json", scenes.coco(["0.png"], ids, names, objects))
    assert_boxes(scored(listed, model())[1][0], labels)


def test_cocos_numbering_is_not_guessed_for_a_model_that_gives_numbers():
    head = Head("detect", 10, 1, (), Field(2, 0, 1, 1), Field(1, 0, 1, 1), Field(0, 0, 4, 1))
    names = dict(enumerate(["person", *(f"thing {number}" for number in range(78)), "toothbrush"]))
    with pytest.raises(EdgepackError, match=r"79, 89 or 90.*--classes"):
        match_classes(Path("coco"), Labelled({}, names), head)
