"""Read masks from picture files, in which a pixel's value or colour is its class."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from edgepack.data.folders import faults, refuse_faults
from edgepack.data.labels.classes import background_of
from edgepack.data.labels.legend import Legend
from edgepack.data.labels.source import Colours, Example, Kind, Labelled, Source, without_labels
from edgepack.models.pictures import opened_picture
from edgepack.util.errors import EdgepackError

_VOID, _VOID_COLOUR = 255, (224, 224, 192)  # Pascal VOC's.
_DEEP_WHITE = (1 << 16) - 1


@dataclass
class MaskFiles(Source):
    kinds = ("masks",)

    parts: dict[str, list[Path]]
    masks: dict[Path, Path | None]
    legend: Callable[[], Legend]
    renumbered: dict[int, int] = field(default_factory=dict)
    """It maps the mask values that are not their own class number to their class."""

    def read(self, kind: Kind | None) -> Labelled:
        if kind != "masks":
            return without_labels(self.parts)
        legend = self.legend()
        masked = [each for each in self.parts.values() if any(map(self.masks.get, each))]
        lacking = [
            picture for each in masked or self.parts.values() for picture in each if not self.masks[picture]
        ]
        found = [f"{picture} has no mask; call that {picture.stem}.png" for picture in lacking]
        paths = sorted({mask for each in masked for picture in each if (mask := self.masks[picture])})
        counts: dict[Path, dict[int, int]] = {}

        def count(number: int) -> None:
            pixels = np.bincount(read_mask(paths[number], legend.colours).ravel())
            counts[paths[number]] = {int(value): int(pixels[value]) for value in np.flatnonzero(pixels)}

        found += faults(count, range(len(paths)), "Reading the masks")
        totals = np.zeros(_DEEP_WHITE, int)
        for each in counts.values():
            totals[list(each)] += list(each.values())
        names, values = legend.names, np.flatnonzero(totals).tolist()
        is_binary = len(names) <= 2 and _VOID not in names and not self.renumbered and _is_binary(totals)
        classes = {v: int(v > 127) if is_binary else self.renumbered.get(v, v) for v in values}
        classes = {value: number for value, number in classes.items() if number != _VOID or _VOID in names}
        is_short = len(names) == 1 or max(classes.values(), default=0) == len(names)
        if is_short and list(names) == list(range(len(names))) != [] and background_of(names.items()) is None:
            names = dict(enumerate(["background", *names.values()]))
        strays = {value for value, number in classes.items() if names and number not in names}
        for path in paths:
            if own := sorted(strays.intersection(counts.get(path, ()))):
                found.append(
                    f"{path} has the value {own[0]}, and the names run from {min(names)} to {max(names)}"
                )
        refuse_faults(found, "mask(s)")
        parts = {part: [Example(p, self.masks[p]) for p in each] for part, each in self.parts.items()}
        return Labelled(parts, names, legend.colours, classes, is_binary)


def _is_binary(totals: np.ndarray) -> bool:
    """Return whether pixel counts by value show white on black, allowing a brush's or JPEG's soft edges."""
    if totals[256:].any():
        return False
    if totals[240:255].any():
        return bool(totals[16:240].sum() < 0.2 * totals.sum())
    return bool(totals[255] and not totals[1:255].any())


def read_mask(path: Path, colours: Colours) -> np.ndarray:
    """Return each pixel's value, or the class of its colour, as `[height, width]`."""
    with opened_picture(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "P" and not _shows_classes(image, colours):
            return np.asarray(image)
        if image.mode in ("L", "F") or image.mode.startswith("I"):
            values = np.asarray(image)
            if not (0 <= values.min() <= values.max() <= _DEEP_WHITE and (values % 1 == 0).all()):
                raise EdgepackError(f"{path} has values that are no class numbers; save it as an 8-bit PNG")
            return values if image.mode == "L" else np.where(values == _DEEP_WHITE, _VOID, values).astype(int)
        pixels = np.asarray(image.convert("RGBA"))
    alpha = pixels[..., 3]
    if not pixels[..., :3].any() and not alpha.all():  # Painted in black on a transparent layer.
        return alpha
    pixels = pixels[..., :3] * (alpha[..., None] > 0)
    if colours:
        return _by_colour(path, pixels, colours)
    if (pixels != pixels[..., :1]).any():
        raise EdgepackError(
            f"{path} is in colour, and no file says which class each colour is; add a labelmap.txt with "
            "lines such as `road:128,64,128`, or save the class numbers as grey levels"
        )
    return pixels[..., 0]


def _shows_classes(image: Image.Image, colours: Colours) -> bool:
    """Return whether a palette's colours are the classes, and not its indices, which optimisers reorder."""
    palette = np.reshape(image.getpalette() or [], (-1, 3))
    if colours:
        used = palette[np.flatnonzero(image.histogram()[: len(palette)])]
        return {*map(tuple, used.tolist())} <= {*colours, _VOID_COLOUR}
    return bool((palette == palette[:, :1]).all() and ((palette < 64) | (palette == 255)).all())


def _by_colour(path: Path, pixels: np.ndarray, colours: Colours) -> np.ndarray:
    weights = np.array([1 << 16, 1 << 8, 1], np.int32)
    packed, values = pixels @ weights, np.full(pixels.shape[:2], -1, np.int32)
    for colour, number in ({_VOID_COLOUR: _VOID} | colours).items():
        values[packed == colour @ weights] = number
    if len(strays := pixels[values < 0]):
        raise EdgepackError(
            f"{path} has the colour {','.join(map(str, strays[0]))}, which is no class's; name it, or save "
            "the mask as a PNG with no smoothing"
        )
    return values
