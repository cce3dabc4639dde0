"""Frames of 640x480 in each format: whether they give PyTorch's class, and what preprocessing them costs.

    python -m benchmarks.frames agreement PICTURES     # on this machine
    python -m benchmarks.frames host                   # measured, against OpenCV
    python -m benchmarks.frames estimate pi4           # counted under QEMU

It needs `opencv-python-headless`, which also encodes the frames.
"""

import argparse
import json
import runpy
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from skimage import data
from torch import nn

import edgepack
from edgepack.boards.local import benchmark_lock
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.deployment.frames import frame_job
from edgepack.formats.preprocessing import Preprocessing
from edgepack.hardware.catalogue import load_profile
from edgepack.models.model import Model
from edgepack.models.preprocessing import IMAGENET
from edgepack.models.sources import open_model

WIDTH, HEIGHT, SIDE, RESIZE = 640, 480, 224, 256
TO_RGB = {
    "rgb": None,
    "bgr": cv2.COLOR_BGR2RGB,
    "gray": cv2.COLOR_GRAY2RGB,
    "yuv420": cv2.COLOR_YUV2RGB_I420,
    "nv12": cv2.COLOR_YUV2RGB_NV12,
    "nv21": cv2.COLOR_YUV2RGB_NV21,
    "yuyv": cv2.COLOR_YUV2RGB_YUYV,
}


def frames_of(image):
    rgb = np.asarray(image.convert("RGB").resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    planar = cv2.cvtColor(rgb, cv2.COLOR_RGB2YUV_I420)
    u, v = planar[HEIGHT:].reshape(2, -1)
    nv12, nv21 = (np.vstack([planar[:HEIGHT], np.stack(uv, 1).reshape(-1, WIDTH)]) for uv in ((u, v), (v, u)))
    bgr, gray, yuyv = (
        cv2.cvtColor(rgb, to) for to in (cv2.COLOR_RGB2BGR, cv2.COLOR_RGB2GRAY, cv2.COLOR_RGB2YUV_YUYV)
    )
    return dict(zip(TO_RGB, (rgb, bgr, gray, planar, nv12, nv21, yuyv), strict=True))


@torch.no_grad()
def torch_class(model, pixels):
    """As torchvision does it: the whole picture is resized, and then cropped."""
    steps, side = model.preprocessing, model.input_shapes[0][2]
    size = steps.resize * WIDTH // HEIGHT, steps.resize
    image = Image.fromarray(pixels).convert("RGB").resize(size, Image.Resampling[steps.interpolation.upper()])
    left, top = (round((whole - side) / 2) for whole in size)
    x = (np.asarray(image)[top : top + side, left : left + side] / 255 - steps.mean) / steps.std
    return int(model.module(torch.from_numpy(x).float().permute(2, 0, 1)[None]).argmax())


def agreement(options, folder):
    model = open_model(options.model)
    model.module.eval()
    program = edgepack.build(model, "host", folder, threads=1, library=False).program
    paths, same = sorted(options.pictures.rglob("*.jpg"))[:: options.every], dict.fromkeys(TO_RGB, 0)
    with ExitStack() as stack:
        start = partial(subprocess.Popen, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        commands = {name: [program, f"--frames={name}:{WIDTH}x{HEIGHT}", "--threads=1"] for name in TO_RGB}
        running = {name: stack.enter_context(start(command)) for name, command in commands.items()}
        for path in paths:
            frames = frames_of(Image.open(path))
            colour, grey = (torch_class(model, frames[name]) for name in ("rgb", "gray"))
            for name, process in running.items():
                process.stdin.write(frames[name].tobytes())
                process.stdin.flush()
                found = json.loads(process.stdout.readline())["classes"][0]["index"]
                same[name] += found == (grey if name == "gray" else colour)
    for name, count in same.items():
        print(f"{name:8} {count} of {len(paths)}")


def next_to_nothing(interpolation):
    """A stem that reads one patch, so that the time is the preprocessing's."""
    steps = Preprocessing(
        mean=IMAGENET[0], std=IMAGENET[1], resize=RESIZE, interpolation=interpolation, task="classify"
    )
    return Model(
        nn.Sequential(nn.Conv2d(3, 8, 3, SIDE), nn.Flatten()), [(1, 3, SIDE, SIDE)], preprocessing=steps
    )


def opencv(frame, name, interpolation):
    """Colour, crop, resize and normalise. Where it can, it cuts the frame down first."""
    kept = HEIGHT * SIDE // RESIZE
    is_yuv, top, left = name not in ("rgb", "bgr", "gray"), (HEIGHT - kept) // 2, (WIDTH - kept) // 2
    frame = cv2.cvtColor(frame, TO_RGB[name]) if is_yuv else frame
    small = cv2.resize(frame[top : top + kept, left : left + kept], (SIDE, SIDE), interpolation=interpolation)
    small = cv2.cvtColor(small, TO_RGB[name]) if name == "gray" else small
    return cv2.dnn.blobFromImageWithParams(small, _BLOBS[name == "bgr"])


_BLOBS = [
    cv2.dnn.Image2BlobParams(
        [1 / 255 / x for x in IMAGENET[1]], (SIDE, SIDE), [255 * x for x in IMAGENET[0]], swap
    )
    for swap in (False, True)
]


def median_ms(call, runs=200):
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def host(options, folder):
    cv2.setNumThreads(1)
    frames = frames_of(Image.fromarray(data.chelsea()))
    print(
        "ms on one thread: filter, format, program, library, wrapper; OpenCV's INTER_AREA, and INTER_LINEAR"
    )
    for interpolation in ("bilinear", "bicubic"):
        bundle = edgepack.build(next_to_nothing(interpolation), "host", folder / interpolation, check=False)
        wrapper = runpy.run_path(str(bundle.directory / "edgepack_model.py"))
        with benchmark_lock(), wrapper["Model"](threads=1) as model:
            for name, frame in frames.items():
                np.save(folder / "frame.npy", frame)
                command = [
                    bundle.program,
                    f"--frames={name}:{WIDTH}x{HEIGHT}",
                    "--input",
                    folder / "frame.npy",
                ]
                printed = json.loads(subprocess.check_output([*command, "--threads=1", "--runs=200"]))
                described = wrapper["ctypes"].byref(wrapper["_frame"](frame, name, "bt601", None, None)[0])
                calls = [
                    partial(model._library.edgepack_run_frame, model._handle, described, None),
                    partial(model.answer, frame, name),
                    *(partial(opencv, frame, name, how) for how in (cv2.INTER_AREA, cv2.INTER_LINEAR)),
                ]
                times = [statistics.median(printed["samples_ms"]), *map(median_ms, calls)]
                print(f"{interpolation:9}{name:7}", *(f"{ms:.3f}" for ms in times))


class FrameRunner(QemuRunner):
    format = "rgb"

    def _emulate(self, job, plugin=(), options=()):
        return super()._emulate(job, plugin, [*options, f"--frames={self.format}:{WIDTH}x{HEIGHT}"])


def estimate(options, folder):
    """With empty caches, as a network leaves them."""
    runner, frames = FrameRunner(load_profile(options.board)), frames_of(Image.fromarray(data.chelsea()))
    print(f"Estimated ms on {options.board}: filter, format, one thread, all cores")
    for interpolation in ("bilinear", "bicubic"):
        bundle = edgepack.build(
            next_to_nothing(interpolation), options.board, folder, library=False, check=False
        )
        for runner.format in options.formats:
            job = frame_job(Job.of(bundle, [], warmup=0), frames[runner.format])
            passes = [runner.run(replace(job, threads=count)).kernel_ms[:2] for count in (1, None)]
            print(
                f"{interpolation:9}{runner.format:7}",
                *(f"{sum(ms):.2f} ({ms[0]:.2f} + {ms[1]:.2f})" for ms in passes),
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {each: commands.add_parser(each.__name__) for each in (agreement, host, estimate)}
    for command, own in parsers.items():
        own.set_defaults(command=command)
    parsers[agreement].add_argument("pictures", type=Path, help="a folder with JPEG files, at any depth")
    parsers[agreement].add_argument("--model", default="timm:resnet18.a1_in1k")
    parsers[agreement].add_argument("--every", type=int, default=1, help="take every Nth picture")
    parsers[estimate].add_argument("board")
    parsers[estimate].add_argument(
        "--formats", nargs="+", choices=TO_RGB, default=["rgb", "yuv420", "nv12", "yuyv"]
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.command(options, Path(folder))


if __name__ == "__main__":
    main()
