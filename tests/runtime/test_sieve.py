"""A detector that skips what cannot become a box gives the answers, and on request the outputs, of one that
does not."""

import ctypes
import json
import runpy
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

import edgepack
from edgepack.boards.emulator import find_qemu
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.deployment.frames import frame_job
from edgepack.formats.preprocessing import Preprocessing
from edgepack.hardware.catalogue import load_profile
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.report.formatting import facts
from tests.compiler.detectors import SHAPE, Ssd, Yolo, Yolov5, Yolox
from tests.kernels.harness import in_int8

slow = pytest.mark.slow
HEADS = {
    "yolov8": (Yolo, {"task": "yolov8"}),
    "int8": (lambda: in_int8(Yolo(), [torch.rand(SHAPE)], ["dfl"]), {"task": "yolov8"}),
    "3x3": (lambda: Yolo("pose", 1, 3, kernel=3), {"task": "pose"}),
    "int8 pose": (lambda: in_int8(Yolo("pose", 1), [torch.rand(SHAPE)], ["dfl"]), {"task": "pose"}),
    "yolov5": (Yolov5, {"task": "yolov5"}),
    "yolox": (Yolox, {"task": "yolox"}),
    "ssd": (Ssd, {"task": "ssd", "scores": "sigmoid", "anchor_format": "cxcywh", "offsets": "xywh"}),
}


def built(head, board, folder, **options):
    make, steps = HEADS[head]
    if head == "ssd":
        np.save(folder / "anchors.npy", np.random.default_rng(0).uniform(0.1, 0.9, (2 * 164, 4)))
        steps = steps | {"anchors": folder / "anchors.npy"}
    model = Model(make().eval(), [SHAPE], preprocessing=Preprocessing(mean=(0,), std=(1,)))
    model = open_model(model, preprocessing=steps)
    bundle = edgepack.build(model, board, folder / "out", check=False, **options)
    assert bundle.manifest.sifts
    return model, bundle


def scenes(count):
    """Bright spots on black, in other places each time, so that what one frame skips is stale."""
    rng, frames = np.random.default_rng(0), np.zeros((count, *SHAPE[2:], 3), np.uint8)
    for frame in frames:
        for y, x in rng.integers(0, np.array(SHAPE[2:]) - 8, (2, 2)):
            frame[y : y + 8, x : x + 8] = 255 * rng.integers(0, 2, (8, 8, 3))
    return frames


def streamed(bundle, frames, *options):
    profile = load_profile(bundle.manifest.board)
    size = f"--frames=rgb:{frames.shape[2]}x{frames.shape[1]}"
    command = [*(find_qemu(profile) if profile.qemu_cpu else []), bundle.program, size, "--threads=2"]
    printed = subprocess.check_output([*command, *options], input=frames.tobytes())
    return [json.loads(line) for line in printed.splitlines()]


def above(answers, least):
    return [[box for box in answer["boxes"] if box["score"] >= least] for answer in answers]


@pytest.mark.parametrize(
    ("head", "board"),
    [
        *((head, "host") for head in HEADS),
        ("int8", "pi4"),
        ("yolox", "odroid"),
        *(pytest.param(head, board, marks=slow) for head in HEADS for board in ("pi5", "pi2")),
    ],
)
def test_answers_are_those_of_the_whole_outputs(tmp_path, head, board):
    _, bundle = built(head, board, tmp_path, library=False)
    frames, options = scenes(5), ["--top=1000", "--overlap=1"]
    whole = streamed(bundle, frames, *options, "--min-score=0")
    assert ("keypoints" in whole[0]["boxes"][0]) == (HEADS[head][1]["task"] == "pose")
    scores = np.unique([box["score"] for answer in whole for box in answer["boxes"]])[::-1]
    # Between two scores that differ as printed.
    for least in (1, *((scores[rank] + scores[rank + 1]) / 2 for rank in (0, 5, 20, 100))):
        found = streamed(bundle, frames, *options, f"--min-score={least}")
        assert above(found, 0) == above(whole, least)


@slow
def test_real_pictures_give_the_boxes_of_the_whole_outputs(shared_data, tmp_path):
    bundle = edgepack.build(
        shared_data / "models" / "yolo11n.onnx", "host", tmp_path, check=False, library=False
    )
    pictures = (data.astronaut(), data.chelsea(), data.coffee())
    frames = np.stack([Image.fromarray(each).resize((480, 360)) for each in pictures])
    whole = streamed(bundle, frames, "--min-score=0")
    for least in (0.01, 0.25, 0.6):
        assert above(streamed(bundle, frames, f"--min-score={least}"), 0) == above(whole, least)
    assert bundle.manifest.sifts and all(above(whole, 0.25))


def test_raw_outputs_are_whole_through_every_interface(tmp_path):
    model, bundle = built("yolov8", "host", tmp_path)
    frames = scenes(4)
    with torch.no_grad():
        expected = [model.module(torch.tensor(each).permute(2, 0, 1)[None] / 255).numpy() for each in frames]

    def is_whole(values, index):
        return np.allclose(np.reshape(values, expected[0].shape), expected[index], 1e-4, 1e-3)

    assert is_whole(streamed(bundle, frames, "--min-score=1", "--raw")[3]["outputs"][0]["values"], 3)
    np.save(tmp_path / "x.npy", frames[1])
    files = ["--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
    subprocess.run([bundle.program, *files, "--min-score=1"], check=True, capture_output=True)
    assert is_whole(np.load(tmp_path / "y.npy"), 1)

    with runpy.run_path(str(bundle.directory / "edgepack_model.py"))["Model"]() as wrapped:

        def answered(index):
            wrapped.answer(frames[index], "rgb", min_score=1)

        answered(0)
        assert is_whole(wrapped(frames[1], format="rgb"), 1)
        answered(0)
        assert is_whole(wrapped(frames[2].transpose(2, 0, 1) / 255), 2)
        answered(3)
        (port,) = wrapped._ports("output")  # As a C program takes it, and keeps it.
        lent = np.ctypeslib.as_array(
            ctypes.cast(port.data, ctypes.POINTER(ctypes.c_float)), expected[0].shape
        )
        assert is_whole(lent, 3)
        answered(0)
        assert is_whole(lent, 0)
        assert len(wrapped.output_names) == 1  # This releases it.
        answered(1)
        assert not is_whole(lent, 1)


def test_an_empty_scene_skips_the_box_branch_and_the_report_says_so(tmp_path):
    model, bundle = built("int8", "pi4", tmp_path, library=False)

    class Strict(QemuRunner):
        def _emulate(self, job, plugin=(), options=()):
            return super()._emulate(job, plugin, [*options, f"--min-score={self.least}"])

    runner, counts = Strict(load_profile("pi4"), cache=False), []
    for runner.least in (0, 1):
        calls = runner.run(frame_job(Job.of(bundle, [], threads=1), scenes(1)[0])).kernel_counts[1:-1]
        named = zip(bundle.manifest.kernels[1:], calls[1:], strict=True)
        counts.append(
            sum(call.instructions for kernel, call in named if kernel.layer.startswith("branches.0"))
        )
    assert counts[1] < 0.02 * counts[0]

    Image.fromarray(scenes(1)[0]).save(tmp_path / "scene.png")
    told = facts(edgepack.deploy(model, bundle=bundle, inputs=tmp_path / "scene.png", out=tmp_path / "run"))
    assert "raw outputs" in told["Latency"] and "% against Latency" in told["Whole frame"]
