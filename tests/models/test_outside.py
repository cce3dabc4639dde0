"""Models from elsewhere: reparametrised, quantised, configured by timm, or in other formats."""

import json
import re
import zipfile

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import edgepack
from edgepack import EdgepackError
from edgepack.graph.ops import run_graph
from edgepack.models.sources import open_model
from tests.models.networks import SHAPE, Net, Touch, assert_same

pytestmark = pytest.mark.filterwarnings("ignore")


def plain():
    return nn.Sequential(nn.Conv2d(4, 6, 3), nn.ReLU(), nn.Conv2d(6, 6, 1), nn.Conv2d(6, 6, 1)).eval()


def masked(layer):
    prune.l1_unstructured(prune.random_unstructured(layer, "weight", 0.3), "weight", 0.3)
    prune.l1_unstructured(layer, "bias", 2)


def reparametrised(apply):
    module = plain()
    apply(module[2])
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.mul_(torch.rand_like(parameter) + 0.5)
    module.eval()(torch.randn(SHAPE))
    return module


FOLDED_IN_CHECKPOINTS = [masked, nn.utils.weight_norm, parametrizations.weight_norm]
REPARAMETRISATIONS = [
    *FOLDED_IN_CHECKPOINTS,
    nn.utils.spectral_norm,
    parametrizations.spectral_norm,
    parametrizations.orthogonal,
]


@pytest.mark.parametrize("apply", REPARAMETRISATIONS)
def test_computed_weights_become_parameters_of_a_copy(apply, tmp_path):
    module, x = reparametrised(apply), torch.randn(SHAPE)
    keys, expected = list(module.state_dict()), module(x)
    torch.save(module.state_dict(), tmp_path / "w.pt")
    for opened in (edgepack.load(module), edgepack.load(reparametrised(apply), weights=tmp_path / "w.pt")):
        assert type(opened[2]) is nn.Conv2d and not opened[2]._forward_pre_hooks
        assert opened.state_dict().keys() == plain().state_dict().keys()
        assert_same(opened(x), expected)
    assert list(module.state_dict()) == keys
    assert torch.equal(module(x), expected)


@pytest.mark.parametrize("apply", FOLDED_IN_CHECKPOINTS)
def test_only_the_checkpoint_or_only_the_module_is_reparametrised(apply, tmp_path):
    x = torch.randn(SHAPE)
    for saved, empty in ((reparametrised(apply), plain()), (plain(), reparametrised(apply))):
        torch.save({"model": nn.DataParallel(saved).state_dict()}, tmp_path / "w.pt")
        assert_same(edgepack.load(empty, weights=tmp_path / "w.pt")(x), saved(x))


def test_a_mask_stays_off_another_layer_that_shares_the_weight():
    module, x = plain(), torch.randn(SHAPE)
    module[3].weight = module[2].weight
    masked(module[2])
    assert_same(edgepack.load(module)(x), module(x))


@pytest.mark.parametrize("module", [nn.Identity(), nn.Flatten(), Net(lambda _, x: x * 1)])
def test_a_model_with_nothing_to_compute_is_saved_and_opened(module, tmp_path):
    x = torch.randn(SHAPE)
    edgepack.save(module, tmp_path / "m.epk", x)
    assert_same(run_graph(open_model(tmp_path / "m.epk").graph, x), module(x))


def keras(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.weights.h5", "")


def saved_model(path):
    path.mkdir()
    (path / "saved_model.pb").touch()


def torchscript(path):
    torch.jit.trace(plain(), torch.zeros(SHAPE)).save(str(path))


def whole_module(path, **options):
    torch.save({"model": plain(), "extra": Touch(path.with_name("ran"))}, path, **options)


@pytest.mark.parametrize(
    ("name", "make", "kind"),
    [
        ("traced.pt", torchscript, "a TorchScript program"),
        ("traced.pt2", torchscript, "a TorchScript program"),
        ("yolo.pt", whole_module, "a whole pickled module"),
        ("old.pth", lambda path: whole_module(path, _use_new_zipfile_serialization=False), "a whole pickled"),
        ("model.bin", b"\x1c\0\0\0TFL3", "a LiteRT model under another name"),
        ("model.zip", keras, "a Keras model"),
        ("export", saved_model, "a TensorFlow SavedModel"),
        ("model.param", b"7767517\n", "an ncnn model"),
        ("model.pte", b"\0\0\0\0ET12", "an ExecuTorch program"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("model.pt", b"\x89EPK", "an edgepack model under another name"),
    ],
)
def test_other_formats_are_named_and_none_is_run(name, make, kind, tmp_path):
    path = tmp_path / name
    path.write_bytes(make) if isinstance(make, bytes) else make(path)
    with pytest.raises(EdgepackError, match=f"{re.escape(name)} is {kind}.*; "):
        open_model(path)
    if path.is_file():
        with pytest.raises(EdgepackError, match=f"is {kind}"):
            open_model(plain(), weights=path)
    assert not (tmp_path / "ran").exists()


def test_an_ultralytics_checkpoint_gets_the_command_that_exports_it(tmp_path):
    with zipfile.ZipFile(tmp_path / "yolo11n.pt", "w") as archive:
        archive.writestr(
            "yolo11n/data.pkl", b"\x80\x02cultralytics.nn.tasks\nDetectionModel\n_forward_pre_hooks"
        )
    with pytest.raises(EdgepackError, match="yolo export format=onnx"):
        open_model(tmp_path / "yolo11n.pt")


TIMM = {
    "input_size": [3, 224, 224],
    "mean": [0.5, 0.4, 0.3],
    "std": [0.2, 0.3, 0.4],
    "crop_pct": 0.95,
    "interpolation": "bicubic",
}


def test_a_timm_module_states_its_preprocessing():
    module = nn.Conv2d(3, 2, 1)
    assert open_model(module, shape="1,3,8,8").preprocessing is None
    module.pretrained_cfg, module.num_classes = {**TIMM, "label_names": ["ant", "bee"]}, 2
    model = open_model(module)
    stated = model.preprocessing
    assert model.input_shapes == [(1, 3, 224, 224)]
    assert (stated.mean, stated.std, stated.classes) == ((0.5, 0.4, 0.3), (0.2, 0.3, 0.4), ("ant", "bee"))
    assert (stated.resize, stated.interpolation) == (235, "bicubic")
    assert open_model(module, shape="1,3,448,448").preprocessing.resize == 470
    assert open_model(module, shape="1,1,224,224").preprocessing is None
    module.num_classes = 5
    assert open_model(module).preprocessing.classes is None


def test_a_timm_config_beside_the_weights_outranks_the_zoos_convention(tmp_path):
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    torch.save(edgepack.load("resnet20").state_dict(), weights)
    usual = open_model("resnet20", weights=weights).preprocessing
    config.write_text(json.dumps({"architecture": "resnet20", "pretrained_cfg": TIMM}))
    assert open_model("resnet20", weights=weights).preprocessing.mean == (0.5, 0.4, 0.3)
    for unrelated in (json.dumps({"architecture": "vit", "pretrained_cfg": TIMM}), "[1]", "{"):
        config.write_text(unrelated)
        assert open_model("resnet20", weights=weights).preprocessing == usual
    config.write_text(json.dumps({"architecture": "resnet20", **TIMM, "std": [0, 0, 0]}))
    with pytest.raises(EdgepackError, match=r"config\.json has no usable"):
        open_model("resnet20", weights=weights)


def test_a_zoo_name_assumes_a_convention_only_where_the_weights_bear_it_out(tmp_path):
    for name, assumed in (("resnet20", True), ("edsr_small", False)):
        torch.save(edgepack.load(name).state_dict(), tmp_path / "w.pt")
        assert open_model(name, weights=tmp_path / "w.pt").preprocessing.normalises == assumed
