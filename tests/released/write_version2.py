"""How the files in `version2/` were made. It runs on the release that wrote them, commit 347cf6b:

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/released/write_version2.py

They stand for what users have stored, so never write them again with later code.
"""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

import edgepack
from edgepack.compression import compress_with_plan
from edgepack.models.preprocessing import with_preprocessing
from edgepack.models.sources import open_model, save
from edgepack.optimizing import optimize_with_frontier
from tests.boards import servers

folder, scratch = Path(__file__).resolve().with_name("version2"), Path(tempfile.mkdtemp())
folder.mkdir()
os.chdir(folder)

torch.manual_seed(0)
blocks = [(nn.Conv2d(c, 16, 3, padding=1), nn.BatchNorm2d(16, momentum=1.0), nn.ReLU()) for c in (3, 16, 16)]
net = nn.Sequential(*sum(blocks, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 3))
x = torch.randn(128, 3, 12, 12) + torch.randn(128, 3, 1, 1)
net(x)
np.savez(scratch / "data.npz", x=x.numpy(), y=net.eval()(x).argmax(1).numpy())
steps = {"mean": (0.5, 0.4, 0.3), "std": (0.25,), "resize": 14, "classes": ("a", "b", "c"), "bgr": True}
model = with_preprocessing(open_model(net, shape=(1, 3, 12, 12)), steps | {"task": "classify"})
model.name = "tiny"
save(model, "dense.epk")

data = {"data": scratch / "data.npz"}
for name, source, method, options in [
    ("lowrank", "dense", "lowrank", {"flops": 0.5, "board": "pi4", **data}),
    ("prune", "dense", "prune", {"flops": 0.5, **data}),
    ("basis", "dense", "basis", {"basis_size": 6, "splits": 2, "plain": True}),
    ("binary", "dense", "binary", {"plain": True}),
    ("dct", "dense", "dct", {"ratio": 4, "plain": True}),
    ("fp16", "dense", "fp16", {}),
    ("int8", "dense", "int8", data),
    ("lowrank-int8", "lowrank", "int8", data),
    ("int8-dct", "int8", "dct", {"ratio": 5, **data}),
]:
    result = compress_with_plan(f"{source}.epk", method, **options)
    save(result.model, f"{name}.epk", latents=method == "binary")
    result.plan.save(f"{name}.plan.json")


class Ssd(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 7, 4, 4)

    def forward(self, x):
        rows = self.conv(x).flatten(2).transpose(1, 2)
        return rows[..., :4], rows[..., 4:]


Path("anchors.csv").write_text("cx,cy,w,h\n" + "".join(f"{n / 16},0.5,0.25,0.125\n" for n in range(9)))
steps = {
    "mean": 0.5,
    "std": 0.5,
    "task": "ssd",
    "anchors": "anchors.csv",
    "scores": "sigmoid",
    "offsets": "xywh",
}
save(with_preprocessing(open_model(Ssd(), shape=(1, 3, 12, 12)), steps), "ssd.epk")


class Ranked(nn.Sequential):
    """An inverted residual, whose kernel is fused, and a top-k."""

    def forward(self, x):
        return super().forward(x).mean((2, 3)).topk(5)[0]


block = nn.Conv2d(16, 96, 1), nn.ReLU6(), nn.Conv2d(96, 96, 3, 2, 1, groups=96), nn.Conv2d(96, 24, 1)
save(Ranked(*block), "block.epk", torch.zeros(1, 16, 112, 112))
edgepack.build("block.epk", "pi4", "bundle", library=False)

Path("slow-pi4.toml").write_text(
    'version = 2\nbase = "pi4"\ndescription = "Pi 4 at 1.5 GHz"\nclock_ghz = 1.5\n\n'
    "[cost]\nmemory_gb_s = 3.0\n"
)
shutil.copy(Path(edgepack.__file__).parents[1] / "targets/odroid.toml", "whole-odroid.toml")

Image.fromarray(np.arange(16 * 16 * 3, dtype=np.uint8).reshape(16, 16, 3)).save(scratch / "picture.png")
edgepack.deploy("dense.epk", "pi4", out="estimated")
edgepack.deploy("lowrank-int8.epk", "pi4", out="with-original", original="estimated")
edgepack.deploy("ssd.epk", "host", out="picture", inputs=scratch / "picture.png", threads=1, runs=5)
edgepack.deploy("binary.epk", "host", out="measured", threads=1, runs=5)
edgepack.sweep("dense.epk", "pi4", "sweep", methods="dct", ratio=[4], threads=1, plain=True)
optimize_with_frontier("dense.epk", "pi4", max_drop=20, points=1, threads=1, folder="fast.frontier", **data)

with servers.openssh(scratch / "sshd") as server:
    options = {name: getattr(server.options(), name) for name in ("identity", "known_hosts", "ssh_config")}
    options |= {"host": server.host, "remote_dir": str(folder / "board"), "out": scratch / "run"}
    for name in ("int8", "int8-dct"):
        edgepack.deploy(f"{name}.epk", "host", threads=1, replace=True, **options)

edgepack.tune("dense.epk", "pi4", trials=4)
edgepack.calibrate("host", threads=[1])
Path("project.toml").write_text(
    'version = 1\nmodel = "dense.epk"\nboard = "pi4"\n\n[boards.pi4]\nthreads = 2\n'
)

models = [path for path in Path().rglob("*.epk") if path.stem not in ("block", "ssd")]
outputs = {str(path): edgepack.load(path)(x[:1]).detach().numpy() for path in models}
np.savez("outputs.npz", x=x[:1].numpy(), **outputs)
for pattern in ("*/report.*", "*/layers.csv", "*/runs.csv", "*/*.svg", "*/.lock"):
    for report in folder.glob(pattern):
        report.unlink()
shutil.rmtree(scratch)
