import json
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from edgepack.models.zoo import ZOO
from edgepack.training.data import open_data
from tests.training import toys


def doubler():
    steps = Preprocessing(mean=(0.5,), std=(0.25,))
    return Model(nn.Upsample(scale_factor=2), [(1, 3, 4, 4)], preprocessing=steps)


def write_noise(path, height, width, seed=0, **options):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)
    return pixels


@pytest.mark.parametrize(
    ("name", "parameters", "side"),
    [("edsr", 43_089_923, 192), ("srresnet", 1_547_350, 192), ("edsr_small", 121_987, 96)],
)
def test_the_zoos_upscalers(name, parameters, side):
    with torch.device("meta"):
        module = ZOO[name].create().eval()
        assert module(torch.zeros(ZOO[name].input_shape)).shape == (1, 3, side, side)
    assert sum(parameter.numel() for parameter in module.parameters()) == parameters


def test_psnr_is_that_of_the_pixels_beside_bicubics(tmp_path):
    true = write_noise(tmp_path / "a.png", 19, 26)[:18]
    small = Image.fromarray(true).resize((13, 9), Image.Resampling.BICUBIC)

    def psnr(method):
        error = (np.asarray(small.resize((26, 18), method), float) - true)[:16, :24]
        return 10 * np.log10(255**2 / np.mean(error**2))

    scores = edgepack.evaluate(doubler(), tmp_path)
    assert scores.examples == 6
    assert scores.psnr == pytest.approx(psnr(Image.Resampling.NEAREST), abs=1e-3)
    assert scores.bicubic_psnr == pytest.approx(psnr(Image.Resampling.BICUBIC), abs=1e-3)


def test_whole_pictures_are_held_out_and_small_ones_skipped(tmp_path, capsys):
    for shade in (0, 100, 200):
        Image.new("L", (16, 24), shade).save(tmp_path / f"{shade}.png")
    write_noise(tmp_path / "15.png", 7, 30)
    data = open_data(tmp_path, doubler())
    train, test = (set(next(part.batches(99))[1].unique().tolist()) for part in (data.train, data.test))
    assert (len(data.train), len(data.test), len(train), len(test), train & test) == (12, 6, 2, 1, set())
    assert "Skipping 1 picture" in capsys.readouterr().err


def test_a_turned_photograph_is_tiled_upright_and_augmented_in_pairs(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright = np.rot90(write_noise(tmp_path / "a.png", 8, 64, exif=exif), -1)
    samples = open_data(tmp_path, doubler()).train
    targets = next(samples.batches(8))[1]
    np.testing.assert_allclose(
        (targets.permute(0, 2, 3, 1) / 4 + 0.5).flatten(0, 1) * 255, upright, atol=1e-3
    )
    inputs, turned = samples.reader.augment(nn.functional.avg_pool2d(targets, 2), targets, flip=True)
    torch.testing.assert_close(nn.functional.avg_pool2d(turned, 2), inputs)
    assert not torch.equal(turned, targets)


def test_folders_without_usable_pictures_are_refused(tmp_path):
    with pytest.raises(EdgepackError, match="holds no pictures"):
        open_data(tmp_path, doubler())
    write_noise(tmp_path / "a.png", 6, 6)
    with pytest.raises(EdgepackError, match="smaller than the model's output of 8x8"):
        open_data(tmp_path, doubler())
    (tmp_path / "b.png").write_text("no picture")
    with pytest.raises(EdgepackError, match=r"cannot read .*b\.png"):
        open_data(tmp_path, doubler())


@pytest.mark.slow
def test_a_small_basis_edsr_beats_bicubic_on_a_board(tmp_path, monkeypatch, capsys):
    photographs = Path(pytest.importorskip("skimage").data_dir)
    monkeypatch.chdir(tmp_path)
    Path("photos/train").mkdir(parents=True)
    for name in ("astronaut.png", "coffee.png", "motorcycle_left.png"):
        shutil.copy(photographs / name, "photos/train")
    Path("photos/test").mkdir()
    portrait = Image.open(Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg"))
    portrait.crop((160, 120, 352, 312)).save("photos/test/face.png")

    data = ["--data", "photos", "--epochs", "4", "--batch-size", "8"]
    toys.command(["train", "edsr_small", "--shape", "1,3,24,24", *data, "--lr", "0.01", "-o", "dense.epk"])
    toys.command(["compress", "dense.epk", "--method", "basis", "--params", "0.4", *data, "-o", "basis.epk"])
    capsys.readouterr()
    toys.command(
        ["eval", "basis.epk", "--data", "photos", "--shape", "1,3,48,48", "--board", "pi4", "--json"]
    )
    scores = json.loads(capsys.readouterr().out)
    assert scores["psnr"] > scores["bicubic_psnr"] + 0.3
    edgepack.deploy(
        "basis.epk", "odroid", inputs="photos/test/face.png", save_output="large.png", emulate=True
    )
    assert Image.open("large.png").size == (48, 48)
