"""The tutorial's commands, read from its page and run on small stand-ins for the user's files."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

import edgepack
from edgepack import cli
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from tests.models.test_litert import ssd

PAGE = (Path(__file__).parents[1] / "docs" / "tutorial.md").read_text()
COLOURS = {"bird": (40, 40, 215), "dog": (215, 40, 40), "insect": (40, 215, 40)}
SIDE, CELL = 32, 8


def commands(section):
    """The section's shell commands that need no board. A line that ends in a pipe goes on in the next."""
    text = PAGE.partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    script = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("|\n", "|")
    return [line for line in script.splitlines() if not line.endswith("# needs a board")]


def follow(lines, capfd):
    """What each command prints. edgepack runs in this process, which has PyTorch and TVM loaded."""
    printed = []
    for line in lines:
        program, *arguments = shlex.split(line)
        if program == "edgepack":
            with pytest.raises(SystemExit) as ending:
                cli.main(arguments)
            assert not ending.value.code, f"{line}\n{capfd.readouterr().err}"
        else:
            subprocess.run(
                re.sub("^python ", f"{shlex.quote(sys.executable)} ", line), shell=True, check=True
            )
        printed.append(capfd.readouterr().out)
    return printed


def save(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=95, subsampling=0)


def test_from_own_pictures_to_the_answer_for_a_frame(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        for number in range(140):
            part = "train" if number < 20 else "test"
            save(rng.normal(colour, 20, (16, 16, 3)), f"photos/{part}/{name}/{number}.jpg")
    save(rng.normal(COLOURS["dog"], 20, (30, 40, 3)), "dog.jpg")
    layers = [nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    stated = Preprocessing(mean=[0.5], std=[0.25], classes=tuple("abcdefghij"))
    edgepack.save(Model(network, [(1, 3, 16, 16)], "other", preprocessing=stated), "other.epk")

    lines = [
        re.sub(r"timm:\S+", "other.epk", line) for line in commands("A classifier from your own pictures")
    ]
    lines[1] += " --points 1"
    _, optimized, deployed, _, _, answered = follow(lines, capfd)

    assert "(chosen)" in optimized and Path("fast.frontier/report.html").exists()
    assert re.search(r"Latency .* ms estimated", deployed) and re.search(r"Predictions +dog ", deployed)
    assert Path("check/report.html").exists()
    answer, shown = json.loads(answered), json.loads(re.search(r"```json\n(.*)", PAGE)[1])
    assert answer.keys() == shown.keys() and answer["classes"][0].keys() == shown["classes"][0].keys()
    assert answer["classes"][0]["label"] == "dog" and len(answer["classes"]) == len(shown["classes"])


class CellDetector(nn.Module):
    """A YOLOv8's outputs. Each cell is a box, and its three classes are red, green and blue."""

    def __init__(self):
        super().__init__()
        self.scores = nn.Conv2d(3, 3, CELL, CELL)
        self.scores.weight.data = (15 * torch.eye(3) - 5)[..., None, None].repeat(1, 1, CELL, CELL) / CELL**2
        self.scores.bias.data.fill_(-4)
        y, x = torch.meshgrid(*[torch.arange(CELL / 2, SIDE, CELL)] * 2, indexing="ij")
        self.register_buffer("boxes", torch.stack([x, y, x * 0 + CELL, y * 0 + CELL]).flatten(1)[None])

    def forward(self, pixels):
        return torch.cat([self.boxes, self.scores(pixels).flatten(2).sigmoid()], 1)


def scene(kind, column, row):
    pixels = np.full((SIDE, SIDE, 3), 20.0)
    pixels[row * CELL : (row + 1) * CELL, column * CELL : (column + 1) * CELL, kind] = 240
    return pixels


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_from_a_yolo_export_to_boxes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    names = {0: "person", 1: "bicycle", 2: "car"}
    torch.onnx.export(CellDetector(), (torch.zeros(1, 3, SIDE, SIDE),), "yolo11n.onnx", dynamo=False)
    export = onnx.load("yolo11n.onnx")
    onnx.helper.set_model_props(export, {"author": "Ultralytics", "task": "detect", "names": str(names)})
    onnx.save(export, "yolo11n.onnx")
    share = CELL / SIDE
    for part in ("train", "val"):
        Path(f"coco/labels/{part}").mkdir(parents=True)
        for kind, column, row in np.ndindex(3, 4, 4):
            name = f"{part}/{kind}{column}{row}"
            save(scene(kind, column, row), f"coco/images/{name}.png")
            box = f"{kind} {(column + 0.5) * share} {(row + 0.5) * share} {share} {share}"
            Path(f"coco/labels/{name}.txt").write_text(box)
    Path("coco/data.yaml").write_text(f"train: images/train\nval: images/val\nnames: {names}")
    save(scene(2, 1, 3), "street.jpg")

    compressed, deployed = follow(commands("A detector from a YOLO export"), capfd)

    assert "On 48 held-out examples: mAP 100.00%" in compressed
    assert re.search(r"Boxes +car [\d.]+% at \(8, 24\) to \(16, 32\) *\n", deployed)
    assert Path("street/report.html").exists()


def test_from_a_litert_file_to_boxes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    Path("ssd_mobilenet_v1_quant.tflite").write_bytes(ssd())
    Path("labels.txt").write_text("???\nperson\nbicycle\ncar\n")
    save(np.zeros((100, 200, 3)), "photo.jpg")
    (deployed,) = follow(commands("A .tflite file that you run today"), capfd)
    assert re.search(r"Boxes +car 80.0% at \(140, 10\) to \(160, 40\) *\n", deployed)
    assert Path("ssd/report.html").exists()


def test_only_commands_that_name_a_board_are_passed_over():
    sections = re.findall(r"^## (.*)", PAGE, re.MULTILINE)
    assert len([section for section in sections if commands(section)]) == 3
    passed_over = re.findall(r"^.*# needs a board$", PAGE.replace("|\n", "|"), re.MULTILINE)
    assert passed_over and all("me@mypi.local" in line for line in passed_over)
