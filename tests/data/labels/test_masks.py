import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from edgepack import EdgepackError
from edgepack.models.model import Model
from edgepack.training.data import open_data, read_data
from tests.data.labels import scenes
from tests.data.labels.scenes import (
    NAMES,
    assert_masks_match,
    class_map,
    picture,
    scored,
    segmenter,
    write,
)
from tests.training import toys

COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0]], np.uint8)
ALL = ("background", *NAMES)


def mask_set(root, mask=None, pictures="images/{}/{}.png", masks="masks/{}/{}.png"):
    for part, count in (("train", 3), ("val", 2)):
        for number in range(count):
            picture(root / pictures.format(part, number))
            write(root / masks.format(part, number), class_map() if mask is None else mask)
    return root


def paletted(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


@pytest.mark.parametrize("steps", [{"fit": "letterbox"}, {"fit": "stretch"}, {"fit": "crop", "resize": 80}])
def test_masks_lie_on_their_pictures_and_move_with_them(steps, tmp_path):
    train = read_data(mask_set(tmp_path), segmenter(**steps)).train
    inputs, masks = train.seeded()
    assert_masks_match(inputs, masks)
    moved = train.reader.augment(inputs, masks, True)
    assert not torch.equal(moved[1], masks)
    assert_masks_match(*moved)


def test_masks_are_scaled_as_pillows_nearest_neighbour(tmp_path):
    noise = np.random.default_rng(0).integers(4, size=(48, 80), dtype=np.uint8)
    _, masks = scored(mask_set(tmp_path, noise), segmenter(fit="stretch"))
    np.testing.assert_array_equal(masks[0], Image.fromarray(noise).resize((64, 64), Image.Resampling.NEAREST))


@pytest.mark.parametrize(
    ("pictures", "masks"),
    [
        ("{}/images/{}.png", "{}/masks/{}_mask.PNG"),
        ("set/Images/{}/a{}.png", "set/Annotations/{}/A{}.png"),
        ("img_dir/{}/{}.bmp", "ann_dir/{}/{}.png"),
        ("{}/{}.png", "{}/{}_mask.png"),
        ("{}_images/{}.png", "{}_masks/{}.tif"),
        ("{}/{}.png", "{}annot/{}.png"),
    ],
)
def test_layouts_and_that_no_model_takes_masks_for_pictures(pictures, masks, tmp_path):
    data = read_data(mask_set(tmp_path, None, pictures, masks), segmenter(None, 4))
    assert (len(data.train), len(data.test), data.preprocessing.task) == (3, 2, "segment")
    assert_masks_match(*data.test.seeded())
    classifier = Model(toys.network(), [toys.SHAPE], preprocessing=toys.UNIT)
    upscaler = Model(nn.Upsample(scale_factor=2), [(1, 3, 24, 40)])
    for other in (classifier, upscaler, scenes.detector(), segmenter(None, 3, task="image")):
        inputs, _ = read_data(tmp_path, other).train.seeded()
        assert len(inputs) == 3 and inputs.amax((1, 2, 3)).min() > 0.9


def test_masks_in_no_known_layout_are_not_pictures(tmp_path):
    mask_set(tmp_path, None, "case{1}{0[0]}/images/a.png", "case{1}{0[0]}/masks/b.png")
    assert len(read_data(tmp_path, segmenter()).whole) == 5


def test_pascal_voc(tmp_path):
    root, mask = tmp_path / "VOCdevkit/VOC2012", class_map()
    mask[:2] = 255
    for name in "abcd":
        picture(root / f"JPEGImages/{name}.png")
    for name in "abc":
        write(root / f"SegmentationClass/{name}.png", paletted(mask, [*COLOURS, *[[224, 224, 192]] * 252]))
        write(root / f"SegmentationObject/{name}.png", mask)
    assert len(read_data(tmp_path, segmenter()).whole) == 3
    for part, text in {"train": "a\r\nb\r\n", "val": "c\n", "trainval": "a\nb\nc\n"}.items():
        write(root / f"ImageSets/Segmentation/{part}.txt", text)
    data = read_data(tmp_path, segmenter(fit="stretch"))
    inputs, masks = data.test.seeded()
    assert (len(data.train), len(masks)) == (2, 1) and (masks[:, :3] == -100).all()
    assert_masks_match(inputs, masks.clamp(min=0))


@pytest.mark.parametrize(
    "mask",
    [
        class_map().astype(np.uint16),
        class_map()[..., None].repeat(3, 2),
        class_map()[::2, ::2],
        paletted(3 - class_map(), [[level] * 3 for level in (3, 2, 1, 0)]),
    ],
    ids=["16 bits", "grey as RGB", "half the size", "optimised palette"],
)
def test_masks_as_editors_save_them(mask, tmp_path):
    assert_masks_match(*scored(mask_set(tmp_path, mask), segmenter()))


@pytest.mark.parametrize("form", ["grey", "one bit", "jpeg", "alpha", "white first"])
def test_white_on_black_is_a_class_and_not_void(form, tmp_path):
    inside = class_map() > 0
    white = inside.astype(np.uint8) * 255
    forms = {"one bit": inside, "alpha": np.dstack([0 * white] * 3 + [white])}
    forms["white first"] = paletted(~inside, [[255] * 3, [0] * 3])
    mask_set(tmp_path, forms.get(form, white), masks="masks/{}/{}." + ("jpg" if form == "jpeg" else "png"))
    for outputs in (1, 2):
        assert_masks_match(*scored(tmp_path, segmenter(None, outputs)), labels=(0, 1, 1, 1))
    with pytest.raises(EdgepackError, match="white on black, and the model has 4"):
        read_data(tmp_path, segmenter())
    write(tmp_path / "classes.txt", "blue jay")
    assert_masks_match(*scored(tmp_path, segmenter()), labels=(0, 3, 3, 3))


@pytest.mark.parametrize(
    ("name", "heading", "row"),
    [
        ("labelmap.txt", "# label:color_rgb:parts:actions", "{name}:{r},{g},{b}::"),
        ("label_colors.txt", "", "{r} {g} {b}\t{name}"),
        ("class_dict.csv", "\ufeffname,r,g,b", '"{name}", {r}, {g}, {b}'),
        ("class_dict.csv", "sep=;\r\nname;r;g;b", "{name};{r};{g};{b};"),
        ("class_dict.csv", "Blue,Green,Red,Notes,Class", "{b},{g},{r},checked,{name}"),
    ],
)
def test_colours_need_a_file_that_names_them(name, heading, row, tmp_path):
    mask_set(tmp_path, COLOURS[class_map()])
    with pytest.raises(EdgepackError, match=r"(?s)5 mask.*train/0.png is in colour.*labelmap.txt"):
        read_data(tmp_path, segmenter())
    lines = [row.format(name=each, r=r, g=g, b=b) for each, (r, g, b) in zip(ALL, COLOURS, strict=True)]
    write(tmp_path / name, "\r\n".join([heading, *lines[::-1]]))
    assert_masks_match(*scored(tmp_path, segmenter()))
    write(tmp_path / name, "\n".join([heading, *lines[:3]]))
    with pytest.raises(EdgepackError, match="the colour 128,128,0, which is no class's"):
        read_data(tmp_path, segmenter())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train/_classes.csv", "Pixel Value, Class\n0, background\n1, red fox\n2, green frog\n3, blue jay"),
        ("classes.txt", "red fox\ngreen frog\nblue jay\n"),
    ],
)
def test_values_are_matched_by_their_names(name, text, tmp_path):
    write(mask_set(tmp_path, None, "{}/{}.png", "{}/{}_mask.png") / name, text)
    assert_masks_match(*scored(tmp_path, segmenter(ALL[::-1])), labels=(3, 2, 1, 0))
    others = segmenter(("background", "a", "b", "c"))
    assert read_data(tmp_path, others, new_classes=True).preprocessing.classes == ALL
    with pytest.raises(EdgepackError, match="no class in common"):
        read_data(tmp_path, others)


def test_ultralytics_masks_and_polygons(tmp_path):
    mask_set(tmp_path, class_map() + 7, masks="seg/{}/{}.png")
    parts, mapping = (
        "train: images/train\nval: images/val\n",
        "label_mapping: {7: ignore_label, 8: 0, 9: 1, 10: 2}",
    )
    write(tmp_path / "data.yaml", f"{parts}names: {list(NAMES)}\nmasks_dir: seg\n{mapping}")
    assert_masks_match(*scored(tmp_path, segmenter(NAMES)), labels=(-100, 0, 1, 2))
    write(tmp_path / "data.yaml", f"{parts}names: {list(NAMES)}")
    corners = [
        [n, *(np.array([[a, b], [c, b], [c, d], [a, d]]) / (80, 48)).flat] for n, a, b, c, d in scenes.OBJECTS
    ]
    for number in range(2):
        write(tmp_path / f"labels/val/{number}.txt", "\n".join(" ".join(map(str, row)) for row in corners))
    assert_masks_match(*scored(tmp_path, segmenter()))


def test_every_faulty_mask_is_named(tmp_path):
    write(mask_set(tmp_path) / "classes.txt", "\n".join(ALL))
    before = read_data(tmp_path, segmenter()).fingerprint()
    write(tmp_path / "masks/val/0.png", class_map()[::-1])
    assert read_data(tmp_path, segmenter()).fingerprint() != before
    write(tmp_path / "masks/val/0.png", class_map().T)
    with pytest.raises(EdgepackError, match=r"val/0.png is 80x48, and its labels are for 48x80"):
        open_data(tmp_path, segmenter())
    (tmp_path / "masks/train/0.png").unlink()
    write(tmp_path / "masks/train/1.png", "not a picture")
    write(tmp_path / "masks/val/1.png", class_map() * 9)
    with pytest.raises(
        EdgepackError, match=r"(?s)3 mask.*0.png has no mask.*train/1.png.*val/1.png has the value 9"
    ):
        read_data(tmp_path, segmenter())
