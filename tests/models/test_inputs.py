import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from torch import nn

from edgepack import EdgepackError
from edgepack.deployment.outputs import encode_output, output_paths
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model
from edgepack.models.pictures import read_pixels

SHAPE = (2, 3, 4, 6)
MODEL = Model(nn.Identity(), [SHAPE], preprocessing=Preprocessing(mean=(0.1, 0.2, 0.3), std=(0.5,)))
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)
SAMPLE = np.random.default_rng(1).standard_normal(SHAPE[1:]).astype(np.float16).astype(np.float32)


def read(path):
    (array,) = read_inputs(MODEL, [path])
    assert (array.shape, array.dtype, array.flags.c_contiguous) == (SHAPE, np.float32, True)
    return array


def test_without_files_each_input_is_the_same_noise_every_time():
    model = Model(nn.Identity(), [(1, 3), (1, 3)])
    first, again = read_inputs(model, []), read_inputs(model, None)
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(*first)


@pytest.mark.parametrize(
    "array",
    [SAMPLE, SAMPLE[None], np.asfortranarray([SAMPLE] * 2), *map(SAMPLE.astype, ["f8", "f2", ">f4"])],
)
def test_arrays_as_people_have_them(array, tmp_path):
    np.save(tmp_path / "x.npy", array)
    np.testing.assert_array_equal(read(tmp_path / "x.npy"), [SAMPLE] * 2)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (SAMPLE.transpose(1, 2, 0), "move the channels"),
        (SAMPLE[:2], r"has shape \[2, 4, 6\], but the model takes \[2, 3, 4, 6\]"),
        (PIXELS.transpose(2, 0, 1), "uint8"),
        (PIXELS.transpose(2, 0, 1).astype("f4"), "look like raw pixels"),
        (PIXELS.transpose(2, 0, 1).astype(int), "look like raw pixels"),
        (SAMPLE.astype(object), "object"),
        (SAMPLE * np.nan, "NaN"),
        (SAMPLE.astype("f8") * 1e300, "beyond float32"),
    ],
)
def test_arrays_that_would_be_misread_are_refused(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(EdgepackError, match=message):
        read(tmp_path / "x.npy")


@pytest.mark.filterwarnings("ignore")
def test_a_truncated_or_altered_array_is_refused(tmp_path):
    path = tmp_path / "x.npy"
    np.save(path, SAMPLE)
    content = path.read_bytes()
    altered = [content[:place] + b"(" + content[place + 1 :] for place in range(70) if content[place] != 40]
    for damaged in [*(content[:size] for size in range(0, len(content), 7)), *altered, content * 2]:
        path.write_bytes(damaged)
        with pytest.raises(EdgepackError, match=r"x\.npy"):
            read(path)


def turned():
    image = Image.fromarray(np.rot90(PIXELS))
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = 6  # turn clockwise to view
    return image, {"exif": exif}


GREY = PIXELS[..., :1].repeat(3, 2)


@pytest.mark.parametrize(
    ("image", "options", "expected"),
    [
        (Image.fromarray(PIXELS), {}, PIXELS),
        (Image.fromarray(PIXELS).convert("RGBA"), {}, PIXELS),
        (Image.fromarray(PIXELS).quantize(), {}, PIXELS),
        (Image.fromarray(PIXELS[..., 0]), {}, GREY),
        (Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), {}, GREY),
        (*turned(), PIXELS),
    ],
    ids=["rgb", "rgba", "palette", "grey", "16-bit", "exif"],
)
def test_pictures_as_people_have_them(image, options, expected, tmp_path):
    image.save(tmp_path / "x.png", **options)
    normalised = ((expected / 255 - (0.1, 0.2, 0.3)) / 0.5).transpose(2, 0, 1)
    np.testing.assert_allclose(read(tmp_path / "x.png"), [normalised] * 2, atol=1e-6)


def test_the_centre_crop_is_that_of_resizing_and_then_cropping(tmp_path):
    image = Image.fromarray(np.random.default_rng(2).integers(0, 256, (50, 83, 3), dtype=np.uint8))
    image.save(tmp_path / "x.png")
    expected = np.array(image.resize((33, 20), Image.Resampling.BICUBIC).crop((8, 2, 24, 18)))
    actual = read_pixels(
        tmp_path / "x.png", (1, 3, 16, 16), Preprocessing(resize=20, interpolation="bicubic")
    )
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)


def test_missing_truncated_and_surplus_files_are_refused(tmp_path):
    path = tmp_path / "x.png"
    with pytest.raises(EdgepackError, match="No such file"):
        read(path)
    Image.fromarray(PIXELS).save(path)
    with pytest.raises(EdgepackError, match=r"takes 1 input\(s\), not 2"):
        read_inputs(MODEL, [path, path])
    path.write_bytes(path.read_bytes()[:70])
    with pytest.raises(EdgepackError, match="as a picture"):
        read(path)


def taking(channels, height, width, **steps):
    """With no weights, it has no normalisation to know, and takes 0 to 1."""
    return Model(nn.Identity(), [(1, channels, height, width)], preprocessing=Preprocessing(**steps))


@pytest.mark.parametrize("steps", [None, Preprocessing(resize=8, classes=("a",)), Preprocessing(mean=(0.5,))])
def test_pictures_neither_enter_nor_leave_by_a_guess(steps, tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "x.png")
    model = Model(nn.Conv2d(3, 3, 1), [(1, 3, 4, 6)], preprocessing=steps)
    with pytest.raises(EdgepackError, match=r"--mean 0\.485,0\.456,0\.406 --std 0\.229"):
        read_inputs(model, [tmp_path / "x.png"])
    with pytest.raises(EdgepackError, match="--mean 0 --std 1/255"):
        output_paths([tmp_path / "y.png"], model.input_shapes, model)


def deep_png(path, levels):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, channels = levels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_sixteen_bit_pictures_keep_their_levels(channels, tmp_path):
    levels = 29300 + np.arange(24 * channels).reshape(4, 6, channels)
    deep_png(tmp_path / "x.png", levels)
    (same,) = read_inputs(taking(channels, 4, 6), [tmp_path / "x.png"])
    np.testing.assert_allclose(same[0] * 65535, levels.transpose(2, 0, 1), atol=0.02)
    (dot,) = read_inputs(taking(channels, 1, 1), [tmp_path / "x.png"])
    np.testing.assert_allclose(dot.ravel() * 65535, levels.mean((0, 1)), atol=0.02)


def test_levels_that_would_be_lost_are_refused(tmp_path):
    deep_png(tmp_path / "alpha.png", np.ones((4, 6, 2)))
    Image.fromarray(np.full((4, 6), -5, np.int32)).save(tmp_path / "signed.tif")
    (tmp_path / "deep.ppm").write_bytes(b"P6 1 1 65535 abcdef")
    for path in tmp_path.iterdir():
        with pytest.raises(EdgepackError, match=r"over 8 bits|unknown range"):
            read(path)


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "x.png"), ("CMYK", "x.tif")])
def test_four_channels_are_four_plain_channels(mode, name, tmp_path):
    Image.new(mode, (16, 16), (200, 100, 50, 0)).save(tmp_path / name)
    (halved,) = read_inputs(taking(4, 8, 8), [tmp_path / name])
    np.testing.assert_allclose(halved[0, :, 0, 0] * 255, (200, 100, 50, 0), atol=1e-4)
    Image.fromarray(PIXELS).save(tmp_path / name)
    with pytest.raises(EdgepackError, match="no fourth channel"):
        read_inputs(taking(4, 8, 8), [tmp_path / name])


def test_a_model_that_takes_blue_first(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "x.png")
    model = taking(3, 4, 6, bgr=True, mean=(0,), std=(1,))
    (inputs,) = read_inputs(model, [tmp_path / "x.png"])
    np.testing.assert_allclose(inputs[0, 0] * 255, PIXELS[..., 2], atol=1e-4)
    (tmp_path / "y.png").write_bytes(encode_output(inputs, tmp_path / "y.png", model.preprocessing))
    np.testing.assert_array_equal(Image.open(tmp_path / "y.png"), PIXELS)


def test_a_mask_is_saved_from_0_to_1_whatever_the_input_takes(tmp_path):
    path, mask = tmp_path / "y.png", np.full((1, 1, 4, 6), 0.2, np.float32)
    assert output_paths([path], [mask.shape], Model(nn.Conv2d(3, 1, 1), [SHAPE])) == [path]
    path.write_bytes(encode_output(mask, path, Preprocessing(mean=(0.5,), std=(0.5,)), SHAPE))
    assert Image.open(path).getpixel((0, 0)) == 51
