"""The package as users install it: outside the checkout, with its profiles, records, runtime and weights."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from tests.models.test_litert import ssd

ROOT = Path(__file__).parents[1]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps"], check=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_bare_deploy_works(source, tmp_path):
    site = tmp_path / "site"
    if source == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
    pip("install", "--target", site, next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"))

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert python("-c", "import edgepack; print(edgepack.__file__)").startswith(str(site))
    record = json.loads(python(site / "bin" / "edgepack", "deploy", "--board", "odroid", "--json"))
    assert (record["model"], record["timing"], record["random_weights"]) == ("resnet20", "estimated", False)
    (tmp_path / "ssd.tflite").write_bytes(ssd())
    Image.new("RGB", (200, 100)).save(tmp_path / "photo.jpg")
    shown = python(
        site / "bin" / "edgepack", "deploy", "ssd.tflite", "--board", "odroid", "--input", "photo.jpg"
    )
    assert "80.0% at (140, 10) to (160, 40)" in shown
    shipped = {path.name: path.read_text() for path in (site / "edgepack/tuning").glob("*.json")}
    assert shipped == {path.name: path.read_text() for path in (ROOT / "tuning").iterdir()}
