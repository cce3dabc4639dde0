import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.importers.shapes import parse_shapes
from edgepack.models.checkpoints import load_weights
from edgepack.models.pictures import normalise
from edgepack.models.sources import open_model
from tests.models import networks
from tests.models.networks import SHAPE, Touch, randomised

CODE = """
import torch
from layers_of_mine import Tiny
print("chatter")
instance = torch.nn.Sequential(Tiny(), torch.nn.BatchNorm2d(2))
number = 3
def trained():
    model = Tiny()
    torch.nn.init.ones_(model.weight)
    return model
def broken():
    return 1 / 0
"""
LAYERS = """
import torch
class Tiny(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1, bias=False)
"""


@pytest.fixture
def code(tmp_path, monkeypatch):
    folder = tmp_path / "my models"
    folder.mkdir()
    (folder / "net_of_mine.py").write_text(CODE)
    (folder / "layers_of_mine.py").write_text(LAYERS)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    return folder / "net_of_mine.py"


@pytest.mark.parametrize(("name", "random"), [("Tiny", True), ("instance", True), ("trained", False)])
def test_a_class_an_instance_or_a_function_in_a_file(code, name, random, capsys):
    model = open_model(f"{code}:{name}", shape="1,3,4,4")
    assert (model.name, model.random_weights, model.module.training) == (name, random, False)
    assert model.module(torch.zeros(1, 3, 4, 4)).shape == (1, 2, 4, 4)
    assert capsys.readouterr().out == ""


def test_a_module_in_the_working_folder_with_weights(code, monkeypatch):
    monkeypatch.chdir(code.parent)
    torch.save({"weight": torch.full((2, 3, 1, 1), 7.0)}, "w.pt")
    model = open_model("net_of_mine:Tiny", weights="w.pt", example_input=np.zeros((1, 3, 4, 4)))
    assert not model.random_weights
    assert model.module.weight.eq(7).all()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{code}:Tiny", "input shape of Tiny is not known; give it as --shape"),
        ("{code}:Missing", "defines no Missing"),
        ("{code}:number", "not a torch.nn.Module"),
        ("{code}:broken", "ZeroDivisionError at line 12"),
        ("{code}", "say which model"),
        ("absent.py:net", "there is no file absent.py"),
        ("absent.package:net", "No module named 'absent'"),
        ("absent.epk", "there is no file absent.epk"),
        ("best.pth", "--weights best.pth"),
        ("resnet21", "unknown model 'resnet21'; give one of resnet20"),
    ],
)
def test_a_model_that_cannot_be_opened_says_why(code, spec, message):
    with pytest.raises(EdgepackError, match=message):
        open_model(spec.format(code=code))


def test_random_zoo_weights_are_labelled_and_repeatable_and_spare_the_generator():
    state = torch.get_rng_state()
    first, second = open_model("resnet56"), edgepack.load("resnet56")
    assert torch.equal(torch.get_rng_state(), state)
    assert first.random_weights
    assert open_model(nn.DataParallel(second)).random_weights
    assert torch.equal(first.module.conv1.weight, second.conv1.weight)


@pytest.mark.parametrize(
    "shape", ["1,3,8,6", " 1, 3, 8, 6 ", "1x3x8x6", "(1, 3, 8, 6)", torch.Size([1, 3, 8, 6])]
)
def test_shapes_as_people_type_them(shape):
    assert parse_shapes(shape) == [(1, 3, 8, 6)]


@pytest.mark.parametrize(
    "shape", ["1,3+2", "1,3;2", "[1,3], [2]", "(1,3) (2,)", ["1,3", "2"], [(1, 3), (2,)]]
)
def test_the_shapes_of_several_inputs(shape):
    assert parse_shapes(shape) == [(1, 3), (2,)]


@pytest.mark.parametrize(
    "shape", ["", "1,,3", "1,0,3", "-1,3", "1,3.5", "N,3", "1 3", "99999,99999", [1.5], 3]
)
def test_other_shapes_are_refused(shape):
    with pytest.raises(EdgepackError, match="not a usable shape"):
        parse_shapes(shape)


def prefixed(prefix, state):
    return {prefix + key: tensor for key, tensor in state.items()}


def save_from_gpu(state, path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:1")
        torch.save(state, path, _use_new_zipfile_serialization=False)


CLUTTER = {
    "epoch": 3,
    "best": np.float64(0.9),
    "history": np.arange(3),
    "loss": torch.tensor(0.1),
    "args": argparse.Namespace(data=Path("data")),
    "optimizer": {"state": {0: {"momentum_buffer": torch.ones(3)}}},
}
SAVERS = {
    "plain": torch.save,
    "wrapped": lambda s, path: torch.save({**CLUTTER, "model_state_dict": s}, path),
    "parallel": lambda s, path: torch.save({"net": prefixed("module._orig_mod.", s)}, path),
    "lightning": lambda s, path: torch.save({"state_dict": prefixed("model.", s)}, path),
    "with an average": lambda s, path: torch.save(
        {"ema": {k: t * 0 for k, t in s.items()}, "model": s}, path
    ),
    "no counters": lambda s, path: torch.save({k: t for k, t in s.items() if "tracked" not in k}, path),
    "half": lambda s, path: torch.save({k: t.half() for k, t in s.items()}, path),
    "gpu": save_from_gpu,
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("saver", SAVERS)
def test_checkpoints_as_people_save_them(saver, tmp_path):
    state = randomised(networks.residual()).half().float().state_dict()
    SAVERS[saver](state, tmp_path / "weights")
    mine = networks.residual()
    loaded = open_model(mine, weights=tmp_path / "weights", shape=SHAPE).module
    torch.testing.assert_close(loaded.state_dict(), state, rtol=0, atol=0)
    assert not torch.equal(mine.fc.weight, loaded.fc.weight)


def test_safetensors_names_a_shared_tensor_once(tmp_path):
    original, other = randomised(networks.compressed()), networks.compressed()
    safetensors.torch.save_model(original, tmp_path / "w.safetensors")
    load_weights(other, tmp_path / "w.safetensors")
    torch.testing.assert_close(other.state_dict(), original.state_dict())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda s: {k: t for k, t in s.items() if k != "fc.bias"}, "1 missing: fc.bias"),
        (lambda s: {**s, "head.weight": torch.ones(1)}, "1 not in the model: head.weight"),
        (lambda s: {**s, "fc.bias": torch.ones(9)}, r"fc.bias is \[9\], not \[3\]"),
        (lambda s: {**s, "fc.bias": torch.full([3], torch.nan)}, "NaN or no data in fc.bias"),
        (lambda s: {"student": s, "teacher": s}, r"several sets of weights \(student, teacher\)"),
        (lambda s: {"epoch": 1}, "holds no weights"),
        (lambda s: nn.Linear(1, 1), "whole pickled module"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(content, message, tmp_path):
    torch.save(content(randomised(networks.residual()).state_dict()), tmp_path / "w.pt")
    module = networks.residual()
    before = module.fc.weight.clone()
    with pytest.raises(EdgepackError, match=message):
        load_weights(module, tmp_path / "w.pt")
    assert torch.equal(module.fc.weight, before)


def test_a_checkpoint_runs_no_code_and_a_damaged_one_is_refused(tmp_path):
    module, path = nn.Linear(1, 1), tmp_path / "w.pt"
    torch.save({"model": module.state_dict(), "extra": Touch(tmp_path / "ran")}, path)
    with pytest.raises(EdgepackError, match="could run code"):
        load_weights(module, path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(EdgepackError, match="is damaged"):
        load_weights(module, path)


@torch.no_grad()
def test_a_published_checkpoint_classifies(shared_data):
    model = open_model("resnet20", weights=shared_data / "checkpoints/resnet20.th")
    examples = np.load(shared_data / "cifar10/exact-test-1000.npz")
    scores = model.module(torch.from_numpy(normalise(examples["x"][:100], model.preprocessing)))
    assert (scores.argmax(1).numpy() == examples["y"][:100]).mean() > 0.85
