"""Frames as cameras deliver them, made from RGB pixels by the standards' own formulas."""

import numpy as np

FORMATS = ("rgb", "bgr", "gray", "yuv420", "nv12", "nv21", "yuyv", "rgbx", "bgrx")
YUV = FORMATS[3:7]
COLOURS = ("bt601", "bt709", "bt601-full", "bt709-full")


def to_yuv(pixels, colours="bt601"):
    red, blue = (0.2126, 0.0722) if "709" in colours else (0.299, 0.114)
    luma = pixels @ np.array([red, 1 - red - blue, blue])
    u, v = (pixels[..., 2] - luma) / (2 - 2 * blue), (pixels[..., 0] - luma) / (2 - 2 * red)
    if "full" in colours:
        return np.dstack([luma, u + 128, v + 128])
    return np.dstack([16 + luma * 219 / 255, 128 + u * 224 / 255, 128 + v * 224 / 255])


def from_yuv(yuv, colours="bt601"):
    """By inverting `to_yuv`."""
    black, *primaries = to_yuv(np.vstack([np.zeros(3), np.eye(3)])[None], colours)[0]
    return (yuv - black) @ np.linalg.inv(primaries - black)


def _bytes(levels):
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def channels(pixels, name, colours="bt601"):
    """Y, U and V, with the last two averaged down as the format has them."""
    yuv, tall = to_yuv(pixels, colours), 1 if name == "yuyv" else 2
    even = np.pad(yuv[..., 1:], [(0, -len(yuv) % tall), (0, yuv.shape[1] % 2), (0, 0)], "edge")
    chroma = sum(even[y::tall, x::2] for y in range(tall) for x in range(2)) / (2 * tall)
    return _bytes(yuv[..., 0]), _bytes(chroma[..., 0]), _bytes(chroma[..., 1])


def planes(pixels, name, colours="bt601"):
    """Each as rows of bytes. Grey is the green channel."""
    if name not in YUV:
        kept = [1] if name == "gray" else ["rgbx".index(letter) for letter in name]
        return [np.dstack([pixels, ~pixels[..., 0]])[..., kept].reshape(len(pixels), -1)]
    y, u, v = channels(pixels, name, colours)
    if name == "yuyv":
        even = np.pad(y, [(0, 0), (0, y.shape[1] % 2)])
        return [np.dstack([even[:, ::2], u, even[:, 1::2], v]).reshape(len(y), -1)]
    if name == "yuv420":
        return [y, u, v]
    return [y, np.dstack([u, v] if name == "nv12" else [v, u]).reshape(len(u), -1)]


def frame(pixels, name, colours="bt601", stride=None, plane_height=None):
    """The planes in a row. With a stride, their rows are padded as a Raspberry Pi's camera pads them."""
    parts = planes(pixels, name, colours)
    if stride:
        widths = [stride, *[stride // 2 if name == "yuv420" else stride] * 2]
        parts = [
            np.pad(part, [(0, 0), (0, width - part.shape[1])], constant_values=201)
            for part, width in zip(parts, widths, strict=False)
        ]
    if plane_height:
        heights = [plane_height, *[plane_height // 2] * 2]
        parts = [
            np.pad(part, [(0, height - len(part)), (0, 0)], constant_values=7)
            for part, height in zip(parts, heights, strict=False)
        ]
    return b"".join(part.tobytes() for part in parts)
