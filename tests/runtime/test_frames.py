"""Frames reach the first layer as pictures do on the host, and no byte outside them is read."""

import random
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import edgepack
from edgepack.boards.emulator import find_qemu
from edgepack.boards.runner import Job
from edgepack.deployment.frames import frame_job
from edgepack.formats.preprocessing import Preprocessing
from edgepack.graph.integer.quantising import by_extremes
from edgepack.hardware.catalogue import load_profile
from edgepack.models.model import Model
from edgepack.models.pictures import fit_pixels, normalise
from edgepack.models.rebuild import model_from_graph
from edgepack.runtime import zig
from tests.runtime import cameras, programs
from tests.runtime.test_library import CROSS_GLIBC

HEIGHT, WIDTH = 21, 83
MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)


@dataclass
class Case:
    pixels: np.ndarray
    name: str
    colours: str = "bt601"
    padding: int = 0

    def __repr__(self):
        return f"{self.name} {self.pixels.shape} {self.colours} +{self.padding}"

    def encoded(self):
        """The last row of a plane has no padding."""
        planes = cameras.planes(self.pixels, self.name, self.colours)
        parts = [np.pad(plane, [(0, 0), (0, self.padding)], constant_values=201) for plane in planes]
        data = [part.tobytes()[: part.size - self.padding] for part in parts]
        header = [
            cameras.FORMATS.index(self.name),
            *self.pixels.shape[1::-1],
            cameras.COLOURS.index(self.colours),
        ]
        header += [*[part.shape[1] for part in parts], 0, 0][:3] + [*map(len, data), 0, 0][:3]
        return np.array(header, np.int32).tobytes() + b"".join(data)


def noise(width, height):
    return np.random.default_rng(width * height).integers(0, 256, (height, width, 3), np.uint8)


def smooth(width, height):
    """Colours that subsampling hardly changes."""
    return np.asarray(Image.fromarray(noise(3, 3)).resize((width, height), Image.Resampling.BICUBIC))


def levels_seen(board, folder, steps, cases, channels=3, layout="stem"):
    """What a network that copies its input was given, turned back into pixels."""
    shape, module = (1, channels, HEIGHT, WIDTH), nn.Identity()
    if layout in ("stem", "padded"):
        module = nn.Conv2d(channels, channels, 1, groups=channels if layout == "padded" else 1, bias=False)
        module.weight.data = torch.ones(channels) if layout == "padded" else torch.eye(channels)
        module.weight.data = module.weight.data.reshape(channels, -1, 1, 1)
    given = (1, HEIGHT, WIDTH, channels) if layout == "last" else shape
    steps = steps.model_copy(update={"mean": MEAN[:channels], "std": STD[:channels]})
    edgepack.build(Model(module, [given], preprocessing=steps), board, folder, check=False)
    profile = load_profile(board)
    flags = [*zig.target_flags(profile.isa, glibc=True), "-I", folder, "-L", folder, "-ledgepack_model"]
    zig.run("cc", Path(__file__).with_name("guarded.c"), *flags, "-o", folder / "guarded")
    launcher = ["env", f"LD_LIBRARY_PATH={folder}"]
    if board != "host":
        if not (libraries := CROSS_GLIBC["pi4" if profile.isa == "aarch64" else "odroid"]).is_dir():
            pytest.skip("needs the packages libc6-arm64-cross and libc6-armhf-cross")
        launcher = [*find_qemu(profile), "-L", libraries, "-E", launcher[1]]
    stream = b"".join(case.encoded() for case in cases)
    done = subprocess.run(
        [*launcher, folder / "guarded", "3"], input=stream, stdout=subprocess.PIPE, check=True
    )
    seen = np.frombuffer(done.stdout, np.float32).reshape(len(cases), 2, *given[1:])
    np.testing.assert_array_equal(seen[:, 0], seen[:, 1])
    seen = seen[:, 0] if layout == "last" else np.moveaxis(seen[:, 0], 1, -1)
    levels = (seen * STD[:channels] + MEAN[:channels]) * 255
    return levels[..., ::-1] if steps.bgr else levels


def on_the_host(case, steps, channels=3):
    pixels = case.pixels[..., 1:2] if case.name == "gray" else case.pixels
    return fit_pixels(pixels, (1, channels, HEIGHT, WIDTH), steps)


def stretched_yuv(case, steps):
    """Pillow resizes each channel, of which the subsampled ones may reach half a sample beyond the frame."""
    method, (height, width, _) = Image.Resampling[steps.interpolation.upper()], case.pixels.shape
    resized = []
    for index, plane in enumerate(cameras.channels(case.pixels, case.name, case.colours)):
        right, bottom = (width / 2, height / (1 if case.name == "yuyv" else 2)) if index else (width, height)
        for size, box in [((WIDTH, len(plane)), (right, len(plane))), ((WIDTH, HEIGHT), (WIDTH, bottom))]:
            plane = np.clip(Image.fromarray(np.float32(plane)).resize(size, method, (0, 0, *box)), 0, 255)
        resized.append(plane)
    return cameras.from_yuv(np.dstack(resized), case.colours).clip(0, 255)


def sizes(rng, count):
    chosen = [
        (1, 1),
        (2, 1),
        (1, 2),
        (5, 3),
        (15, 17),
        (16, 16),
        (17, 33),
        (WIDTH, HEIGHT),
        (1, 301),
        (301, 1),
    ]
    return chosen + [(rng.randint(1, 130), rng.randint(1, 130)) for _ in range(count)]


STEPS = {
    "crop": Preprocessing(resize=27, interpolation="bicubic"),
    "whole crop": Preprocessing(fit="crop", bgr=True),
    "letterbox": Preprocessing(fit="letterbox"),
    "stretch": Preprocessing(interpolation="bicubic", bgr=True),
}
MATRIX = [
    ("host", "crop", "stem"),
    ("host", "whole crop", "padded"),
    ("host", "letterbox", "planes"),
    ("host", "stretch", "last"),
    ("pi4", "letterbox", "stem"),
    ("odroid", "stretch", "stem"),
    *(
        pytest.param(board, fit, "stem", marks=pytest.mark.slow)
        for board in ("pi2", "pi3", "pi5")
        for fit in STEPS
    ),
]


@pytest.mark.parametrize(("board", "fit", "layout"), MATRIX)
def test_every_format_and_size_gives_the_hosts_input(tmp_path, board, fit, layout):
    rng, steps, yuv = random.Random(fit), STEPS[fit], cameras.YUV
    exact = [
        Case(noise(*size), name, rng.choice(cameras.COLOURS), rng.choice([0, 1, 37]))
        for size in sizes(rng, 12)
        for name in cameras.FORMATS
    ]
    near = [Case(smooth(201, 143), name, colours) for name in yuv for colours in cameras.COLOURS]
    seen = levels_seen(board, tmp_path, steps, exact + near, layout=layout)
    for case, levels in zip(exact, seen, strict=False):
        if case.name not in yuv:
            np.testing.assert_allclose(levels, on_the_host(case, steps), atol=1e-3, err_msg=repr(case))
        elif fit == "stretch":
            np.testing.assert_allclose(levels, stretched_yuv(case, steps), atol=0.6, err_msg=repr(case))
    for case, levels in zip(near, seen[len(exact) :], strict=True):
        np.testing.assert_allclose(levels, on_the_host(case, steps), atol=3.01, err_msg=repr(case))


def test_a_grey_model_takes_the_brightness_of_every_format(tmp_path):
    cases = [
        Case(smooth(75, 90), name, colours) for name in cameras.FORMATS for colours in ("bt601", "bt601-full")
    ]
    for case, levels in zip(cases, levels_seen("host", tmp_path, STEPS["letterbox"], cases, 1), strict=True):
        tolerance = 1e-3 if case.name == "gray" else 1.01
        np.testing.assert_allclose(
            levels, on_the_host(case, STEPS["letterbox"], 1), atol=tolerance, err_msg=repr(case)
        )


@pytest.mark.parametrize(
    "board", ["host", *(pytest.param(name, marks=pytest.mark.slow) for name in CROSS_GLIBC)]
)
def test_4k_and_the_longest_sides(tmp_path, board):
    steps = STEPS["stretch"]
    # Blocks, since noise of this size averages out to one grey.
    large = np.asarray(Image.fromarray(noise(61, 47)).resize((3841, 2161), Image.Resampling.NEAREST))
    cases = [
        Case(large, "bgr", padding=5),
        Case(large, "nv12"),
        Case(noise(8192, 3), "rgb"),
        Case(noise(3, 8192), "yuyv"),
    ]
    for case, levels in zip(cases, levels_seen(board, tmp_path, steps, cases), strict=True):
        expected = (stretched_yuv if case.name in cameras.YUV else on_the_host)(case, steps)
        np.testing.assert_allclose(levels, expected, atol=0.8, err_msg=repr(case))


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize("board", ["host", pytest.param("pi4", marks=pytest.mark.slow)])
def test_an_int8_network_gets_the_levels_that_it_would_round_to(tmp_path, board, is_exact):
    """With an exact range, each level is a pixel value less 128."""
    steps = STEPS["crop"].model_copy(update={"mean": (0 if is_exact else 0.5,), "std": (1,)})
    x = np.ascontiguousarray(normalise(fit_pixels(noise(90, 70), (1, 3, HEIGHT, WIDTH), steps), steps)[None])
    module = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 4, 1))
    graph = by_extremes(Model(module, [x.shape]).graph, [torch.from_numpy(x.round() if is_exact else x)])
    bundle = edgepack.build(
        model_from_graph(graph, "int8", preprocessing=steps), board, tmp_path, library=False, check=False
    )
    job, runner = Job.of(bundle, [x], runs=0), programs.runner_for(board)
    whole = runner.run(frame_job(job, noise(90, 70)))
    np.testing.assert_array_equal(whole.outputs[0], runner.run(job).outputs[0])
    if board == "host":  # Two passes and the answer, in place of the input's own call.
        assert (
            len(runner.run(frame_job(replace(job, runs=1), noise(9, 7))).kernel_ms)
            == len(bundle.manifest.kernels) + 2
        )


def test_a_letterbox_centres_the_whole_picture_on_grey():
    fitted = fit_pixels(np.zeros((10, 40, 3), np.uint8), (1, 3, 9, 8), Preprocessing(fit="letterbox"))
    assert fitted[:, :, 0].tolist() == [[114] * 8] * 3 + [[0] * 8] * 2 + [[114] * 8] * 4
