"""Decode picture files into pixels, and fit and normalise pixels for a model's input."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

from edgepack.formats.preprocessing import LETTERBOX_GREY, Preprocessing
from edgepack.graph.graph import Shape
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # Pillow's, from ITU-R 601.


def read_pixels(path: StrPath, shape: Shape, preprocessing: Preprocessing | None = None) -> np.ndarray:
    """Return a picture file's pixels `[height, width, channels]`, fitted to an NCHW `shape`."""
    return fit_pixels(upright_pixels(path, shape[1] if len(shape) == 4 else 0), shape, preprocessing)


def upright_pixels(path: StrPath, wanted: int) -> np.ndarray:
    """Return a picture file as `[height, width, channels]`, for a model that takes `wanted` channels.

    Pixel values run from 0 to 255. They are uint8, or float32 where the file has more than 8 bits.
    """
    with opened_picture(path) as image:
        if image.mode == "F":
            raise EdgepackError(f"{path} has floating-point pixels of unknown range; give an .npy")
        if wanted == 4 and not (image.mode == "CMYK" or image.has_transparency_data):
            raise EdgepackError(
                f"{path} has no fourth channel, and the model takes four; give RGBA or an .npy"
            )
        if image.mode.startswith("I"):
            values = np.asarray(ImageOps.exif_transpose(image))[..., None]
            if not 0 <= values.min() <= values.max() < 1 << 16:
                raise EdgepackError(f"{path} has signed or 32-bit pixels of unknown range; give an .npy")
            pixels = values / np.float32(257)
        elif _has_deep_colour(image):
            pixels = (np.asarray(ImageOps.exif_transpose(image)) * np.float32(256) + _low_bytes(path)) / 257
        else:
            mode = {1: "L", 4: "CMYK" if image.mode == "CMYK" else "RGBA"}.get(wanted, "RGB")
            pixels = np.atleast_3d(np.asarray(ImageOps.exif_transpose(image).convert(mode)))
    return pixels


def _has_deep_colour(image: ImageFile) -> bool:
    """Return whether the file has over 8 bits a colour, of which Pillow keeps only the top 8."""
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [8])
    return max(bits) > 8 or any(
        re.search(";16[BLN]", str(args))
        or (codec.startswith("ppm") and isinstance(args, tuple) and args[-1] > 255)
        for codec, _, _, args in image.tile
    )


def _low_bytes(path: StrPath) -> np.ndarray:
    """Return the low byte of each 16-bit value, which Pillow keeps when told the other byte order."""
    with opened_picture(path) as image:
        for number, tile in enumerate(image.tile):
            layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
            if not re.fullmatch("RGB[AX]?;16[BLN]", str(layout)):
                raise EdgepackError(
                    f"{path} has over 8 bits a colour in a rare layout; save it as a 16-bit PNG"
                )
            is_big = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
            other = layout[:-1] + "BL"[is_big]
            image.tile[number] = tile._replace(args=(other, *rest) if rest else other)
        return np.asarray(ImageOps.exif_transpose(image))


def picture_size(path: StrPath) -> tuple[int, int]:
    """Return a picture's height and width when upright."""
    return size_and_orientation(path)[0]


def size_and_orientation(path: StrPath) -> tuple[tuple[int, int], int]:
    """Return a picture's height and width when upright, and the EXIF orientation that makes it so."""
    with opened_picture(path) as image:
        # Pillow turns a TIFF as it opens it. Orientations 5 to 8 are those with a quarter turn.
        turn = 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)
        return image.size if turn in (5, 6, 7, 8) else (image.height, image.width), turn


@contextmanager
def opened_picture(path: StrPath) -> Iterator[ImageFile]:
    """Open a picture, and turn whatever goes wrong in decoding it into an error that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise EdgepackError(
            f"cannot read {path} as a picture: {cause}; give a JPEG, a PNG or an .npy"
        ) from error


@dataclass(frozen=True)
class Placement:
    """This says where a picture lies in a model's input. Sizes have the height first, and corners x first."""

    size: Shape
    shown: tuple[float, float, float, float]
    """A crop leaves the part of the picture within these corners, in its own pixels."""
    inner: tuple[int, int]
    """The shown part is scaled to this size."""
    margins: tuple[tuple[int, int], ...]
    """A letterbox adds these margins, in pixels: above and below, then left and right."""

    @classmethod
    def of(cls, size: Shape, fitted: Shape, preprocessing: Preprocessing) -> "Placement":
        """Place a picture of height and width `size` in an input of height and width `fitted`."""
        (rows, columns), (height, width) = size, fitted
        shown, inner = (0.0, 0.0, float(columns), float(rows)), (height, width)
        if preprocessing.fitting == "crop":
            shown = _centre((columns, rows), (width, height), preprocessing.resize or 0)
        elif preprocessing.fitting == "letterbox":
            if preprocessing.cut_to:
                shown = _centre((columns, rows), preprocessing.cut_to[::-1], 0)
            down, across = preprocessing.cut_to or size
            scale = min(width / across, height / down)
            inner = max(1, round(down * scale)), max(1, round(across * scale))
        spares = height - inner[0], width - inner[1]
        return cls((rows, columns), shown, inner, tuple((each // 2, each - each // 2) for each in spares))

    def part(self, shares: tuple[float, ...], fitted: Shape) -> "Placement":
        """Place the part of what is shown within these corners, which are shares of it, in a whole input."""
        left, top, right, bottom = (
            self.shown[at % 2] + share * (self.shown[at % 2 + 2] - self.shown[at % 2])
            for at, share in enumerate(shares)
        )
        return Placement(self.size, (left, top, right, bottom), (fitted[0], fitted[1]), ((0, 0), (0, 0)))

    @property
    def window(self) -> tuple[int, int, int, int]:
        """Return the corners of the part of the input that shows the picture."""
        (top, _), (left, _) = self.margins
        return left, top, left + self.inner[1], top + self.inner[0]

    def boxes(self, shares: np.ndarray) -> np.ndarray:
        """Convert corners `[n, 4]` from shares of the picture to the input's pixels."""
        start, end = np.reshape(self.shown, (2, 2))
        points = (shares.reshape(-1, 2) * self.size[::-1] - start) / (end - start)
        return (points * self.inner[::-1] + self.window[:2]).reshape(-1, 4)

    def mask(self, classes: np.ndarray, margin: int) -> np.ndarray:
        """Fit a class map of the whole picture, at any resolution, to the input by nearest neighbour."""
        picked = []
        for axis, count in enumerate(self.inner):
            start, end = self.shown[1 - axis :: 2]
            centres = start + (np.arange(count) + 0.5) * (end - start) / count
            picked.append((centres * classes.shape[axis] / self.size[axis]).astype(int))
        return np.pad(classes[np.ix_(*picked)].astype(np.int64), self.margins, constant_values=margin)


def fit_pixels(
    pixels: np.ndarray,
    shape: Shape,
    preprocessing: Preprocessing | None = None,
    place: Placement | None = None,
) -> np.ndarray:
    """Fit pixels `[height, width, channels]` to the size of an NCHW `shape`, dropping an unwanted alpha."""
    if len(shape) != 4 or shape[1] not in (1, 3, 4) or shape[1] == 4 != pixels.shape[2]:
        raise EdgepackError(
            f"an input of shape {list(shape)} cannot come from a picture of {pixels.shape[2]} channel(s); "
            "give it as an array of floats"
        )
    _, channels, height, width = shape
    if channels == 1 < pixels.shape[2]:
        grey = pixels[..., :3] @ _LUMA[:, None]
        pixels = grey.round().astype(np.uint8) if pixels.dtype == np.uint8 else grey
    preprocessing = preprocessing or Preprocessing()
    place = place or Placement.of(pixels.shape[:2], (height, width), preprocessing)
    if place.shown != (0, 0, *place.size[::-1]) or place.inner != place.size:
        pixels = resized(pixels[..., :channels], *place.inner, preprocessing.interpolation, place.shown)
    if place.inner != (height, width):
        pixels = np.pad(pixels, [*place.margins, (0, 0)], constant_values=LETTERBOX_GREY)
    return pixels.repeat(channels, 2) if pixels.shape[2] < channels else pixels[..., :channels]


def resized(
    pixels: np.ndarray,
    height: int,
    width: int,
    interpolation: str,
    box: tuple[float, float, float, float] | None = None,
) -> np.ndarray:
    """Resize channel by channel, since Pillow would take a fourth for alpha, and weight the others by it.

    The width comes first, as on the board. Pillow rounds in between, and its releases differ in the order.
    """
    method, rows = Image.Resampling[interpolation.upper()], len(pixels)
    left, top, right, bottom = box or (0, 0, pixels.shape[1], rows)
    planes = [pixels] if pixels.shape[2] == 3 and pixels.dtype == np.uint8 else np.moveaxis(pixels, 2, 0)
    images = [
        Image.fromarray(plane).resize((width, rows), method, (left, 0, right, rows)) for plane in planes
    ]
    images = [image.resize((width, height), method, (0, top, width, bottom)) for image in images]
    return np.dstack(list(map(np.asarray, images))).clip(0, 255)


def _centre(size: tuple[int, int], crop: tuple[int, int], shorter: int) -> tuple[float, float, float, float]:
    """Return the corners of what scaling the shorter side and cropping leaves, rounded as in torchvision."""
    scale = max(shorter / min(size), crop[0] / size[0], crop[1] / size[1])
    starts, ends = [], []
    for side, kept in zip(size, crop, strict=True):
        scaled = max(int(side * scale + 1e-6), kept)
        start = round((scaled - kept) / 2)
        starts.append(start * side / scaled)
        ends.append((start + kept) * side / scaled)
    return starts[0], starts[1], ends[0], ends[1]


def normalise(pixels: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    """Turn pixels `[..., height, width, channels]` into float32 inputs `[..., channels, height, width]`."""
    assert preprocessing.normalises
    mean, std = np.array(preprocessing.mean, np.float32), np.array(preprocessing.std, np.float32)
    if not {len(mean), len(std)} <= {1, pixels.shape[-1]}:
        raise EdgepackError(
            f"the mean and std do not fit the model's {pixels.shape[-1]} input channel(s); "
            "give --mean and --std one number, or one a channel"
        )
    if preprocessing.bgr and pixels.shape[-1] >= 3:
        pixels = pixels[..., [2, 1, 0, *range(3, pixels.shape[-1])]]
    return np.moveaxis((pixels.astype(np.float32) / 255 - mean) / std, -1, -3)
