import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.data.layout import labellings
from edgepack.models import hub
from edgepack.models.inputs import read_inputs
from edgepack.models.sources import open_model
from edgepack.models.timm_models import DEFINED
from edgepack.models.torchvision_import import torchvision_may_import
from tests.models import timm_outputs

PRETRAINED_CFG = {"input_size": [3, 64, 64], "mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.8}


def repository(folder, **config):
    module = DEFINED["mobilenetv3_small_050"][0](classes=3).eval()
    save_file(module.state_dict(), folder / "model.safetensors")
    config = {
        "architecture": "mobilenetv3_small_050",
        "num_classes": 3,
        "pretrained_cfg": PRETRAINED_CFG,
    } | config
    (folder / "config.json").write_text(json.dumps(config))
    return module


@pytest.mark.parametrize("name", DEFINED)
def test_our_definitions_compute_what_timms_do(name):
    with torch.device("meta"):
        module = DEFINED[name][0](classes=timm_outputs.CLASSES)
    ours, theirs = timm_outputs.described(module), json.loads(timm_outputs.FILE.read_text())[name]
    assert ours["parameters"] == theirs["parameters"]
    assert np.ptp(theirs["logits"], axis=0).min() > 1e-3, "the logits must depend on the picture"
    np.testing.assert_allclose(ours["logits"], theirs["logits"], rtol=0, atol=1e-6)


def test_a_folder_brings_weights_preprocessing_and_names_into_an_epk(tmp_path):
    module = repository(tmp_path, label_names=["ant", "bee", "wasp"])
    edgepack.save(f"timm:{tmp_path}", tmp_path / "insects.epk")
    model, x = open_model(tmp_path / "insects.epk"), torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(model.module(x), module(x))
    steps = model.preprocessing
    assert (steps.classes, steps.resize, steps.std) == (("ant", "bee", "wasp"), 80, (0.25,) * 3)
    assert not model.random_weights


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({"num_classes": "many"}, "num_classes"),
        ({"num_classes": 4}, "do not fit the model"),
        ({"pretrained_cfg": {}}, "not timm's configuration"),
        ({"architecture": "regnety_002"}, r"needs the timm package.*\n.*pip install 'edgepack\[timm\]'"),
        ({"model_args": {"act_layer": "gelu"}}, "needs the timm package"),
    ],
)
def test_a_faulty_or_unknown_repository_is_refused(tmp_path, monkeypatch, config, fault):
    monkeypatch.setitem(sys.modules, "timm", None)
    repository(tmp_path, **config)
    with pytest.raises(EdgepackError, match=fault):
        open_model(f"timm:{tmp_path}")


def test_other_architectures_come_from_the_package(monkeypatch):
    def create_model(name, pretrained):
        assert (name, pretrained) == ("regnety_002.pycls_in1k", True)
        module = nn.Sequential(nn.Flatten(), nn.Linear(3 * 64 * 64, 2))
        module.pretrained_cfg = PRETRAINED_CFG
        return module

    monkeypatch.setitem(sys.modules, "timm", SimpleNamespace(create_model=create_model))
    model = open_model("timm:regnety_002.pycls_in1k")
    assert (model.input_shapes, model.preprocessing.resize) == ([(1, 3, 64, 64)], 80)


def run_edgepack(*arguments):
    """In a new process, where nothing has imported torchvision."""
    return subprocess.check_output([sys.executable, "-m", "edgepack", *map(str, arguments)], text=True)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [("mobilenetv4_conv_small_035", {}), ("vit_tiny_patch16_224", {"img_size": 64, "depth": 2})],
)
def test_the_real_package_opens_what_has_no_definition_here(tmp_path, architecture, arguments):
    with torchvision_may_import():
        import timm
    module, x = timm.create_model(architecture, num_classes=3, **arguments), torch.randn(4, 3, 64, 64)
    with torch.no_grad():
        for _ in range(30):  # Its batch norms learn the signal's size.
            module(x)
        expected = module.eval()(x)
    repository(tmp_path, architecture=architecture, model_args=arguments)
    save_file(module.state_dict(), tmp_path / "model.safetensors")
    edgepack.save(f"timm:{tmp_path}", tmp_path / "saved.epk")
    assert np.ptp(expected.numpy(), axis=0).min() > 1e-2, "the logits must depend on the picture"
    torch.testing.assert_close(edgepack.load(tmp_path / "saved.epk")(x), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("spec", ["timm:{}", pytest.param("{}/own.py:net", marks=pytest.mark.slow)])
def test_a_command_imports_timm_beside_any_torchvision(tmp_path, spec):
    repository(tmp_path, model_args={"drop_rate": 0.1})
    (tmp_path / "own.py").write_text("import timm\nnet = timm.create_model('mobilenetv3_small_050')\n")
    assert "conv_stem" in run_edgepack("inspect", spec.format(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mobilenetv4_conv_small.e2400_r224_in1k", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"]
)
def test_the_program_of_a_network_from_the_package_names_a_cat(name, tmp_path):
    from skimage.data import chelsea

    run_edgepack("build", f"timm:{name}", "--board", "host", "-o", tmp_path)
    printed = subprocess.check_output([tmp_path / "run", "--frames=rgb:451x300"], input=chelsea().tobytes())
    assert json.loads(printed)["classes"][0]["label"] in ("tabby", "tiger cat", "Egyptian cat")


def test_without_the_hub_classes_go_by_number_and_weights_are_refused(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert hub.imagenet_classes() is None
    with pytest.raises(EdgepackError, match=r"timm/resnet18\.a1_in1k.*no route\n.*timm:\./FOLDER"):
        open_model("timm:resnet18")


def test_imagenets_own_folders_label_a_model_that_has_names():
    ways = labellings(Path(), ["n01440764", "n01443537"], 2, ("tench", "goldfish"), False)
    assert ways == [({"n01440764": 0, "n01443537": 1}, ("tench", "goldfish"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenet_v2", "timm:mobilenetv3_small_100", "timm:resnet18.a1_in1k"])
def test_the_hubs_networks_name_a_cat(name, tmp_path):
    from PIL import Image
    from skimage.data import chelsea

    Image.fromarray(chelsea()).save(tmp_path / "cat.png")
    model = open_model(name)
    scores = model.module(torch.from_numpy(read_inputs(model, [tmp_path / "cat.png"])[0]))
    assert model.preprocessing.classes[scores.argmax()] in ("tabby", "tiger cat", "Egyptian cat")
