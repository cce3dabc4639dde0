"""How the files in `version1/` were made. It runs on the release that wrote them, commit b1a1cee:

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/write_version1.py

They stand for what users have stored, so never write them again with later code.
"""

import json
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import edgepack
from edgepack.compression import compress_with_plan
from edgepack.measure.latency import LatencyModel
from edgepack.models.preprocessing import Preprocessing
from edgepack.models.sources import open_model

folder = Path(__file__).resolve().with_name("version1")
folder.mkdir()
os.chdir(folder)

torch.manual_seed(0)
blocks = [(nn.Conv2d(c, 32, 3, padding=1), nn.BatchNorm2d(32, momentum=1.0), nn.ReLU()) for c in (3, 32, 32)]
net = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))
x = torch.randn(8, 3, 12, 12)
net(x)
model = open_model(net.eval(), shape=(1, 3, 12, 12))
model.name = "tiny"
model.preprocessing = Preprocessing(mean=(0.5, 0.4, 0.3), std=(0.25,), resize=14, classes=("a", "b", "c"))
edgepack.save(model, "dense.epk")

plan = Path("split.plan.json")
rows = [{"name": "3", "form": "basis2", "rank": 12}, {"name": "6", "form": "channel", "rank": 8}]
plan.write_text(json.dumps({"version": 1, "method": "lowrank", "layers": rows}))
outputs = {"x": x[:1].numpy(), "dense": net(x[:1]).detach().numpy()}
for name, method, options in [
    ("lowrank", "lowrank", {"flops": 0.5, "board": "pi4"}),
    ("split", "lowrank", {"plan": plan}),
    ("basis", "basis", {"basis_size": 12, "splits": 2, "share": "network"}),
    ("binary", "binary", {"prune": 0.25, "criterion": "msf-layerwise"}),
    ("dct", "dct", {"ratio": 6, "centres": 4}),
]:
    result = compress_with_plan("dense.epk", method, **options)
    edgepack.save(result.model, f"{name}.epk")
    result.plan.save(f"{name}.plan.json")
    outputs[name] = result.model.module(x[:1]).detach().numpy()
np.savez("outputs.npz", **outputs)

Path("slow-pi4.toml").write_text(
    'version = 1\nbase = "pi4"\ndescription = "Pi 4 at 1.5 GHz"\nclock_ghz = 1.5\n\n'
    "[cost]\ncycles_per_instruction = 1.3\ntraffic_gb_s = 4.0\n"
)
Path("whole-odroid.toml").write_text((Path(edgepack.__file__).parents[1] / "targets/odroid.toml").read_text())

edgepack.tune("lowrank.epk", "pi4", trials=4)
edgepack.tune("dense.epk", "pi4", trials=4)
edgepack.calibrate("host", threads=[1])
edgepack.build("lowrank.epk", "pi4", "bundle", library=False)
edgepack.deploy("dense.epk", "pi4", out="estimated")
edgepack.deploy("lowrank.epk", "pi4", out="with-original", original="estimated")
edgepack.deploy("binary.epk", "host", out="measured", threads=1)
for report in [*folder.glob("*/report.*"), *folder.glob("*/*.csv"), *folder.glob("*/*.svg")]:
    report.unlink()
print(LatencyModel.load("host", 1).source)
