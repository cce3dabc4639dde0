"""Pixels and streams of frames, through the program, the C library and the Python wrapper."""

import json
import os
import re
import runpy
import select
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import edgepack
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from tests.runtime import cameras

COLOURS = ("red", "green", "blue")
EXAMPLES = Path(__file__).parents[2] / "examples"


def brightest_channel(classes=COLOURS, **steps):
    """Its scores are the means of the channels."""
    module = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module[0].weight.data = torch.eye(3).reshape(3, 3, 1, 1)
    steps = Preprocessing(**{"mean": (0.5,), "std": (0.25,), "classes": classes} | steps)
    return Model(module, [(1, 3, 8, 8)], preprocessing=steps)


def flat(index, width=34, height=20):
    return np.full((height, width, 3), np.where(np.arange(3) == index % 3, 204, 51), np.uint8)


def scores(index):
    return pytest.approx((flat(index)[0, 0] / 255 - 0.5) / 0.25, abs=0.03)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return edgepack.build(brightest_channel(), "host", tmp_path_factory.mktemp("colours")).directory


def run(folder, *options, stream=b""):
    done = subprocess.run([folder / "run", *options], input=stream, capture_output=True, timeout=60)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()], done.stderr.decode()


def started(folder, *options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([folder / "run", "--deadline=60", *options], bufsize=0, **pipes)


@pytest.mark.parametrize(("stride", "rows"), [(None, None), (256, None), (256, 32)])
@pytest.mark.parametrize("name", [name for name in cameras.FORMATS if name != "gray"])
def test_each_frame_gets_a_line(folder, name, stride, rows):
    stream = b"".join(cameras.frame(flat(i, 33, 19), name, "bt709", stride, rows) for i in range(7))
    options = [f"--frames={name}:33x19", "--colours=bt709", "--raw", *[f"--stride={stride}"] * bool(stride)]
    options += [f"--plane-height={rows}"] * bool(rows)
    status, lines, _ = run(folder, *options, stream=stream)
    assert (status, len(lines)) == (0, 7)
    for i, line in enumerate(lines):
        assert (line["frame"], line["dropped"], line["classes"][0]["label"]) == (i, 0, COLOURS[i % 3])
        assert line["outputs"][0]["values"] == scores(i)


@pytest.mark.parametrize(
    "page", ["camera-classifier.sh", "edgepack-camera.service", "../docs/tutorial.md", "../docs/boards.md"]
)
def test_the_pi_camera_commands_read_what_rpicam_vid_sends(folder, page):
    """By its source, raw YUV has JPEG's colours, and goes through stdio's buffer unless it is flushed."""
    text = (EXAMPLES / page).read_text()
    camera, options = (
        re.search("rpicam-vid -t.*", text)[0],
        re.search(r"edgepack/run (--frames[^'\"]*)", text)[1],
    )
    stream = cameras.frame(flat(0, 640, 480), "yuv420", "bt601-full")
    _, (line,), _ = run(folder, *options.split(), "--raw", stream=stream)
    assert line["outputs"][0]["values"] == scores(0) and "--flush" in camera.split()


def test_a_cut_frame_comes_after_the_answers_to_the_whole_ones(folder):
    status, lines, said = run(folder, "--frames=rgb:34x20", stream=flat(0).tobytes() * 2 + b"12345")
    assert (status, len(lines)) == (1, 2) and "5 bytes into frame 2, which takes 2040" in said
    assert run(folder, "--frames=rgb:34x20") == (0, [], "")


def test_an_answer_comes_before_the_next_frame_and_a_closed_pipe_ends_the_program(folder):
    with started(folder, "--frames=rgb:34x20") as process:
        for part in np.array_split(flat(1).ravel(), 5):
            process.stdin.write(part.tobytes())
        assert json.loads(process.stdout.readline())["classes"][0]["label"] == "green"
        process.stdout.close()
        process.stdin.write(flat(1).tobytes())
        assert (process.wait(), process.stderr.read()) == (0, b"")


def test_stale_frames_are_dropped_while_nobody_reads_the_answers(folder):
    with started(folder, "--frames=rgb:34x20", "--drop", "--raw") as process:
        for i in range(3000):  # Their answers would overflow the pipe, and so would they.
            process.stdin.write(flat(i).tobytes())
        lines = [json.loads(line) for line in process.communicate()[0].splitlines()]
    assert len(lines) < 1000 and lines[-1]["frame"] == 2999
    assert sum(1 + line["dropped"] for line in lines) == 3000
    assert all(line["outputs"][0]["values"] == scores(line["frame"]) for line in lines)


@pytest.mark.parametrize("kind", ["pipe", "socket"])
def test_a_slow_reader_finds_one_answer_waiting_and_then_gets_the_newest_frame(folder, kind):
    ours, theirs = os.pipe() if kind == "pipe" else (each.detach() for each in socket.socketpair())
    command = [folder / "run", "--deadline=60", "--frames=rgb:640x480", "--drop"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=theirs) as process,
        open(ours, "rb", 0) as lines,
    ):
        os.close(theirs)
        for i in range(30):
            process.stdin.write(flat(i, 640, 480).tobytes())
            process.stdin.flush()
            select.select([lines], [], [])
        assert json.loads(lines.read(1 << 16))["frame"] == 0
        # The program's input pipe holds a frame and a part of another.
        assert json.loads(lines.readline())["frame"] >= 26


def resident_bytes(process):
    return 1024 * int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])


def test_ten_thousand_frames_leave_memory_flat(folder):
    frames, sizes = cameras.frame(flat(0), "nv12") * 50, []
    with (
        started(folder, "--frames=nv12:34x20", "--threads=1") as process,
        open(os.dup(process.stdout.fileno())) as lines,
    ):
        for _ in range(200):
            process.stdin.write(frames)
            last = [lines.readline() for _ in range(50)][-1]
            sizes.append(resident_bytes(process.pid))
    assert json.loads(last)["frame"] == 9999 and sizes[-1] - sizes[5] < 1 << 16


def test_frames_of_changing_sizes_leave_the_librarys_memory_flat(folder):
    pixels, sizes = flat(0, 64, 64), []
    with runpy.run_path(str(folder / "edgepack_model.py"))["Model"](threads=1) as model:
        for i in range(10_000):
            model.answer(pixels[: 1 + i % 64, : 1 + i % 61], "rgb")
            sizes += [resident_bytes("self")] if i % 1000 == 999 else []
    assert sizes[-1] - sizes[0] < 1 << 18


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--frames=rgb:8193x1", "1 to 8192"),
        ("--frames=rgb:0x0", "1 to 8192"),
        ("--frames=rgb:99999999999999999999x4294967297", "1 to 8192"),
        ("--frames=rgb:640x480 --stride=640", "stride counts bytes"),
        *(
            (f"--frames={text}", "such as yuv420:640x480")
            for text in ("mjpeg:8x8", "rgb", "rgb:8", "rgb:8x-8", "rgb:8x8x")
        ),
        ("--frames=nv12:8x8 --plane-height=6", "have 8 rows"),
        ("--frames=nv12:8x8 --colours=pal", "bt601, bt709"),
        ("--frames=rgb:8x8 --min-score=nan", "from 0 to 1"),
        ("--frames=rgb:8x8 --output=y.npy", "needs --input"),
        ("--input=x.npy --drop", "needs --frames"),
    ],
)
def test_bad_usage_is_refused_before_anything_is_read(folder, options, message):
    with started(folder, *options.split()) as process:
        assert process.wait() == 2 and message in process.stderr.read().decode()


def test_an_array_of_pixels_is_an_input(folder, tmp_path):
    x, y = tmp_path / "x.npy", tmp_path / "y.npy"
    np.save(x, np.stack([flat(2), flat(0)]))
    status, (line,), _ = run(folder, "--input", x, "--output", y, "--profile=1")
    assert (status, line["answer"]["classes"][0]["label"]) == (0, "blue")
    assert list(np.load(y)) == [scores(2), scores(0)]
    for pixels in (flat(1), np.dstack([flat(1), flat(0)[..., 0]])):
        np.save(x, pixels)
        assert run(folder, "--input", x, "--top=1")[1][0]["answer"]["classes"][0]["label"] == "green"
    for bad, message in [
        (flat(0).T, "pixels are (H, W, 3)"),
        (flat(0, 8193, 1), "1 to 8192"),
        (flat(0)[:0], "1 to 8192"),
    ]:
        np.save(x, bad.copy())
        status, _, said = run(folder, "--input", x, "--output", y)
        assert status == 1 and message in said
    np.save(x, np.frombuffer(cameras.frame(flat(1), "nv21") * 2, np.uint8))
    assert run(folder, "--frames=nv21:34x20", "--input", x, "--output", y)[0] == 0
    assert list(np.load(y)) == [scores(1)] * 2
    np.save(x, np.frombuffer(cameras.frame(flat(2), "yuv420", plane_height=32), np.uint8))
    assert run(folder, "--frames=yuv420:34x20", "--plane-height=32", "--input", x, "--output", y)[0] == 0
    assert list(np.load(y)) == [scores(2)]
    np.save(x, np.zeros(2040, np.uint8))
    assert "whole frames of 1080 bytes" in run(folder, "--frames=nv21:36x20", "--input", x)[2]
    np.save(x, np.zeros((1, 3, 8, 8), np.float32))
    assert "--output was given 0 times" in run(folder, "--input", x)[2]


def test_a_model_that_does_not_know_its_preprocessing_takes_no_pixels(tmp_path):
    edgepack.build(brightest_channel(mean=None, std=None), "host", tmp_path, check=False)
    np.save(x := tmp_path / "x.npy", flat(0))
    for options in (["--frames=rgb:8x8"], ["--input", x, "--output", tmp_path / "y.npy"]):
        status, _, said = run(tmp_path, *options)
        assert status and "build it with --mean and --std" in said
    with pytest.raises(ValueError, match="--mean and --std"):
        runpy.run_path(str(tmp_path / "edgepack_model.py"))["Model"]()(flat(0), format="rgb")


def test_a_model_of_levels_takes_bytes_of_its_own_shape(tmp_path):
    edgepack.build(brightest_channel(mean=(0,), std=(1 / 255,)), "host", tmp_path, library=False, check=False)
    for pixels in (flat(1, 8, 8).transpose(2, 0, 1).copy(), flat(1)):
        np.save(tmp_path / "x.npy", pixels)
        assert run(tmp_path, "--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy")[0] == 0
        np.testing.assert_allclose(np.load(tmp_path / "y.npy"), [[51, 204, 51]], 1e-5)


def test_the_wrapper_takes_pictures_whose_format_is_known(folder):
    with runpy.run_path(str(folder / "edgepack_model.py"))["Model"]() as model:
        assert len(model.input_names) == len(model.output_names) == 1 and all(model.input_names)
        image = Image.fromarray(flat(0))
        for picture in (image, image.convert("RGBA"), image.quantize()):
            assert model(picture)[0] == scores(0)
        assert model(flat(0), format="bgr")[0] == scores(2)
        wide = np.hstack([flat(1), flat(0)])
        for view in (wide[:, 34:], wide[::-1, 34::2], flat(2)[..., ::-1], np.asfortranarray(flat(0))):
            assert model(view, format="rgb")[0] == scores(0)
        for name in cameras.YUV:
            data = np.frombuffer(cameras.frame(flat(1), name, "bt601-full"), np.uint8)
            pixels = data.reshape((20, 34, 2) if name == "yuyv" else (30, 34))
            assert model(pixels, format=name, colours="bt601-full")[0] == scores(1)
        for arguments, keywords, message in [
            ([flat(0)], {}, "state the pixels' format"),
            ([flat(0) / 255, "rgb"], {}, "give uint8"),
            ([flat(0), "nv12"], {}, r"has shape \(20, 34, 3\)"),
            ([flat(0)[0, 0], "gray"], {}, "has shape"),
            ([flat(0)[:0], "rgb"], {}, "1 to 8192"),
            ([flat(0, 8193, 1), "rgb"], {}, "1 to 8192"),
            ([image.convert("I")], {}, "8 bits"),
            ([image], {"min_score": 25}, "from 0 to 1"),
        ]:
            with pytest.raises(ValueError, match=message):
                model.answer(*arguments, **keywords)


@pytest.mark.parametrize("name", [*cameras.YUV, "rgbx", "bgrx"])
def test_the_wrapper_takes_picamera2s_arrays_with_their_padding(folder, name):
    depth = {"yuyv": 2, "rgbx": 4, "bgrx": 4}.get(name, 1)
    with runpy.run_path(str(folder / "edgepack_model.py"))["Model"]() as model:
        for rows, sides in ((20, {"width": 34}), (32, {"width": 34, "height": 20})):
            data = cameras.frame(flat(0), name, stride=64 * depth, plane_height=rows)
            pixels = np.frombuffer(data, np.uint8).reshape(-1, 64, depth).squeeze()
            assert model(pixels, format=name, **sides)[0] == scores(0)
            assert model.answer(pixels, name, **sides)["classes"][0]["label"] == "red"
        with pytest.raises(ValueError, match="width is 65, and the array has room for 64"):
            model(pixels, format=name, width=65)
        if name == "yuv420":
            with pytest.raises(ValueError, match=r"shears.*width=34"):
                model(pixels[:, :34], format=name)
        else:
            assert model(pixels[:, :34], format=name, height=20)[0] == scores(0)


def test_the_wrapper_turns_a_photograph_upright(tmp_path):
    model = brightest_channel(classes=None)
    model.module[1] = nn.AdaptiveAvgPool2d((2, 1))  # the upper and the lower half
    edgepack.build(Model(model.module, [(1, 3, 8, 8)], preprocessing=model.preprocessing), "host", tmp_path)
    upright = Image.fromarray(np.vstack([flat(0), flat(2)]))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "phone.png", exif=exif)
    with runpy.run_path(str(tmp_path / "edgepack_model.py"))["Model"]() as wrapped:
        np.testing.assert_array_equal(wrapped(Image.open(tmp_path / "phone.png")), wrapped(upright))


FORKS = """
import os, signal, threading, numpy as np
from edgepack_model import Model
model, red = Model(threads=2), np.full((900, 900, 3), (200, 0, 0), np.uint8)

def serve():
    while True:
        for side in (900, 899):
            model.answer(red[:side], "rgb")

threading.Thread(target=serve, daemon=True).start()
for _ in range(10):
    if os.fork() == 0:
        signal.alarm(20)
        label = model.answer(red, "rgb")["classes"][0]["label"]
        model.close()
        os._exit(label != "red")
    assert os.wait()[1] == 0
"""


def test_a_child_forked_during_another_threads_call_gets_answers(folder):
    subprocess.run([sys.executable, "-c", FORKS], cwd=folder, check=True, timeout=120)


TWO_MODELS = """
#include <stdio.h>
#include "edgepack.h"
EDGEPACK_MODEL(model);
EDGEPACK_MODEL(french);

int main(void) {
    edgepack_model *one = edgepack_model_load(1), *other = edgepack_french_load(1);
    const unsigned char pixel[] = {0, 0, 255};
    edgepack_frame frame = {EDGEPACK_BGR, 1, 1, {pixel}};
    printf("%s ", edgepack_model_run_frame(one, &frame, NULL)->items[0].label);
    printf("%s ", edgepack_french_run_frame(other, &frame, NULL)->items[0].label);
    edgepack_port in = edgepack_french_input_port(other, 0), out = edgepack_french_output_port(other, 0);
    for (size_t i = 0; i < in.bytes / sizeof(float); i++) ((float *)in.data)[i] = 7;
    edgepack_french_invoke(other);
    printf("%s %zu %g", out.type, out.bytes, *(float *)out.data);
    edgepack_model_free(one);
    edgepack_french_free(other);
}
"""


def test_two_models_link_into_one_application(folder, tmp_path):
    french = brightest_channel(("rouge", "vert", "bleu"))
    for name in ("earlier", "french"):
        edgepack.build(french, "host", tmp_path, name=name, check=False)
    assert [path.name for path in tmp_path.glob("*.so")] == ["libedgepack_french.so"]
    (tmp_path / "two.c").write_text(TWO_MODELS)
    libraries = [f"{flag}{path}" for path in (folder, tmp_path) for flag in ("-L", "-Wl,-rpath,")]
    command = ["cc", "-Wall", "-Werror", "two.c", "-I.", *libraries, "-ledgepack_model", "-ledgepack_french"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]) == b"red rouge float32 12 7"
    with runpy.run_path(str(tmp_path / "edgepack_model.py"))["Model"]() as model:
        assert model.answer(flat(1), "rgb")["classes"][0]["label"] == "vert"
    with pytest.raises(EdgepackError, match="--name is"):
        edgepack.build(french, "host", tmp_path, name="../x")


def test_the_c_example_of_frames(folder, tmp_path):
    flags = ["-Wall", "-Werror", "-I", folder, "-L", folder, "-ledgepack_model", f"-Wl,-rpath,{folder}"]
    subprocess.run(["cc", EXAMPLES / "frames.c", *flags, "-o", tmp_path / "frames"], check=True)
    stream = b"".join(cameras.frame(flat(i, 640, 480), "nv12") for i in range(3))
    lines = subprocess.check_output([tmp_path / "frames"], input=stream).decode().splitlines()
    assert tuple(line.split()[0] for line in lines) == COLOURS
