"""From a photograph to a drawn answer, and the examples from a model to a camera's JSON lines."""

import base64
import gzip
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn

import edgepack
from edgepack.cli import main
from edgepack.formats.record import read_records
from edgepack.models.inputs import read_inputs
from edgepack.models.sources import open_model
from edgepack.report.answer import colour_of
from tests.boards.sites import on
from tests.runtime import cameras

EXAMPLES = Path(__file__).parents[2] / "examples"
BLOBS = ["--shape=1,3,160,160", "--mean=0", "--std=1", "--fit=letterbox"]


def boxes(step):
    return {
        "red": (40 + 20 * step, 60, 160 + 20 * step, 140),
        "blue": (440, 300 - 10 * step, 520, 420 - 10 * step),
    }


def scene(step):
    pixels = np.full((480, 640, 3), 90, np.uint8)
    for name, (left, top, right, bottom) in boxes(step).items():
        pixels[top:bottom, left:right] = (230, 20, 20) if name == "red" else (20, 20, 230)
    return pixels


def test_deploy_prints_and_draws_a_detectors_boxes(capsys):
    Image.fromarray(scene(0)).save("photo.png")
    options = [
        *BLOBS,
        "--task=detect",
        "--classes=<b>red,green,blue",
        "--input=photo.png",
        "--board=host",
        "-o",
        "out",
    ]
    with pytest.raises(SystemExit) as ending:
        main(["deploy", f"{EXAMPLES}/detector.py:Blobs", *options])
    (record,) = read_records("out")
    found = {each.label.removeprefix("<b>"): each.box for each in record.frame.found}
    assert (ending.value.code, len(record.frame.found), record.predictions) == (0, 2, [])
    assert found == {name: pytest.approx(box, abs=3) for name, box in boxes(0).items()}
    assert (record.frame.width, record.frame.height) == (640, 480) and record.frame.preprocessing_ms > 0
    assert re.search(
        r"Whole frame .* 640x480 .*Boxes .*<b>red 100.0% at \(", capsys.readouterr().out, re.DOTALL
    )
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;red" in page and "<b>red" not in page
    places = re.findall(r"left:([\d.]+)%;width:([\d.]+)%;top:([\d.]+)%;height:([\d.]+)%", page)
    assert min(np.array(places, float).tolist()) == pytest.approx([6.25, 18.75, 12.5, 16.67], abs=1)


def test_deploy_tints_a_segmenters_map_and_counts_the_whole_frame():
    Image.fromarray(scene(0)).save("photo.png")
    steps = {"mean": 0, "std": 1, "classes": ["red", "green", "blue"]}
    module = nn.Conv2d(3, 3, 1)
    module.weight.data, module.bias.data = torch.eye(3).reshape(3, 3, 1, 1), torch.tensor([0, 0.41, 0])
    record = edgepack.deploy(
        module, "pi4", shape=(1, 3, 48, 64), preprocessing=steps, inputs="photo.png", out="out"
    )
    frame = record.frame
    assert {each.label: each.score for each in frame.found} == pytest.approx(
        {"green": 15 / 16, "red": 1 / 32, "blue": 1 / 32}, abs=0.002
    )
    assert frame.latency_ms > frame.preprocessing_ms > record.latency_ms > 0 < frame.answer_ms
    shown = np.asarray(Image.open(io.BytesIO(base64.b64decode(frame.jpeg))))
    for index, (y, x) in enumerate([(100, 100), (400, 100), (360, 480)]):
        assert shown[y, x] == pytest.approx(0.45 * scene(0)[y, x] + 0.55 * np.array(colour_of(index)), abs=6)


def run_example(site, name, model, stream, *options):
    """As a user would, with the board in an SSH configuration and a recording in place of its camera."""
    server, ssh = site.server, shutil.which("ssh")
    Path("config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {server.port}\nUser {server.user}\n"
        f"IdentityFile {server.identity}\n"
        f"UserKnownHostsFile {server.options().known_hosts}\nKexAlgorithms curve25519-sha256\nBatchMode yes\n"
    )
    Path("ssh").write_text(f'#!/bin/sh\nexec {ssh} -F {shlex.quote(str(Path("config").absolute()))} "$@"\n')
    Path("ssh").chmod(0o755)
    subprocess.run(["./ssh", "board", "cat >recording.gz"], input=gzip.compress(stream, 1), check=True)
    path = os.pathsep.join([os.getcwd(), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"MODEL": model, "CAMERA": "zcat recording.gz", "PATH": path}
    command = [
        "sh",
        EXAMPLES / name,
        "board",
        "photo.png",
        "--ssh-config=config",
        "--runs=1",
        "--warmup=0",
        *options,
    ]
    return [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]


@on("armv7", slow=["aarch64"])
def test_the_detector_example(site):
    Image.fromarray(scene(0)).save("photo.png")
    stream = b"".join(cameras.frame(scene(step), "rgb") for step in range(3))
    model = f"{EXAMPLES}/detector.py:Blobs"
    lines = run_example(site, "camera-detector.sh", model, stream, *BLOBS, "--classes=red,green,blue")
    assert lines[-1]["frame"] == 2
    for line in lines:
        expected = sorted((name, pytest.approx(box, abs=3)) for name, box in boxes(line["frame"]).items())
        assert sorted((item["label"], item["box"]) for item in line["boxes"]) == expected


@on(slow=["armv7", "aarch64"])
def test_the_classifier_example_and_its_service(site):
    model, expected, frames = open_model("resnet20"), [], []
    for photograph in (data.rocket(), data.chelsea()):
        image = Image.fromarray(photograph).resize((640, 480))
        image.save("photo.png")
        scores = model.module.eval()(torch.from_numpy(read_inputs(model, ["photo.png"])[0]))
        expected.append(model.preprocessing.classes[scores.argmax()])
        frames.append(cameras.frame(np.asarray(image), "yuv420", "bt601-full"))
    lines = run_example(site, "camera-classifier.sh", "resnet20", b"".join(frames))
    unit = (EXAMPLES / "edgepack-camera.service").read_text()
    command = re.sub(r"rpicam-vid .* -o -", "zcat recording.gz", re.search("ExecStart=(.*)", unit)[1])
    served = [
        json.loads(line) for line in site.server.shell(command.replace("%h", "/home/user")).splitlines()
    ]
    assert expected[0] != expected[1] == "cat" and lines[-1]["frame"] == served[-1]["frame"] == 1
    assert all(line["classes"][0]["label"] == expected[line["frame"]] for line in lines + served)


def test_the_board_guide_shows_the_examples_service():
    assert (EXAMPLES / "edgepack-camera.service").read_text() in (
        EXAMPLES.parent / "docs/boards.md"
    ).read_text()
