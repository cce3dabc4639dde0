import json
import pickle
import zipfile

import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.importers import pt2
from edgepack.importers.capture import capture
from edgepack.models.sources import open_model
from tests.models import networks
from tests.models.networks import FAMILIES, SHAPE, Net, Touch, assert_same, randomised

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def export(module, path, shape=SHAPE, decompose=False, **options):
    program = torch.export.export(module, (torch.randn(shape),), **options)
    torch.export.save(program.run_decompositions() if decompose else program, path)
    return path


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return export(randomised(networks.residual()), tmp_path_factory.mktemp("pt2") / "plain.pt2")


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


QUICK = {(networks.convolutions, False), (networks.compressed, False), (networks.in_place, True)}


@pytest.mark.parametrize(
    ("family", "decompose"),
    [
        pytest.param(family, decompose, marks=() if (family, decompose) in QUICK else pytest.mark.slow)
        for family in FAMILIES
        for decompose in (False, True)
        if not (decompose and family is networks.undecomposable)
    ],
)
@torch.no_grad()
def test_a_saved_program_computes_what_its_module_does(family, decompose, tmp_path):
    module, x = randomised(family()), torch.randn(SHAPE)
    assert_same(edgepack.load(export(module, tmp_path / "m.pt2", decompose=decompose))(x), module(x))


def test_layers_and_weights_keep_their_names(plain):
    module, model = networks.residual(), open_model(plain)
    assert [node.layer for node in model.graph.nodes] == [
        node.layer for node in capture(module, [SHAPE]).nodes
    ]
    assert model.module.state_dict().keys() == module.state_dict().keys()


@pytest.mark.parametrize("decompose", [False, True])
def test_a_program_exported_in_training_mode_gives_the_eval_output(decompose, tmp_path):
    module, x = randomised(networks.residual()).train(), torch.randn(SHAPE)
    loaded = edgepack.load(export(module, tmp_path / "m.pt2", decompose=decompose))
    assert_same(loaded(x), module.eval()(x))
    assert isinstance(loaded.fc, nn.Linear)


def test_an_argument_from_a_later_pytorch_is_refused(plain, tmp_path):
    def rename(name, content):
        return content.replace(b'"name": "padding"', b'"name": "border"')

    with pytest.raises(EdgepackError, match="its argument border is not known"):
        open_model(rewritten(plain, tmp_path / "m.pt2", rename))


def test_a_size_outside_the_exported_range_is_refused(tmp_path):
    module = Net(lambda _, x: x * 2 if x.shape[3] <= 16 else x * 3)
    path = export(module, tmp_path / "m.pt2", dynamic_shapes=(({3: torch.export.Dim("w", min=4, max=16)},),))
    open_model(path, shape="1,4,6,16")
    with pytest.raises(EdgepackError, match="sizes from 4 to 16, and --shape has 32"):
        open_model(path, shape="1,4,6,32")


def _frozen_stem(net, x):
    with torch.no_grad():
        y = net.conv(x).relu()
    return y.view(y.shape[0], -1).clamp(max=float("inf"))


def test_dynamic_axes_are_named_or_fixed_by_shape(tmp_path):
    module, auto = Net(_frozen_stem, conv=nn.Conv2d(4, 2, 3)).eval(), torch.export.Dim.AUTO
    path = export(module, tmp_path / "m.pt2", (2, 4, 6, 8), dynamic_shapes=(({0: auto, 2: auto},),))
    with pytest.raises(
        EdgepackError, match=r"a dynamic shape, \?,4,\?,8 \(fix it with --shape\): in the input"
    ):
        open_model(path)
    x = torch.randn(3, 4, 11, 8)
    assert_same(open_model(path, shape=x.shape).module(x), module(x))


def test_nothing_in_the_archive_is_unpickled_or_evaluated(plain, tmp_path):
    marker = tmp_path / "ran"

    def sample_and_guard(name, content):
        if name.endswith("models/model.json"):
            return json.dumps({**json.loads(content), "guards_code": [f"open({str(marker)!r}, 'w')"]})
        return pickle.dumps(Touch(marker)) if "sample_inputs" in name else content

    def weights(name, content):
        if name.endswith("weight_0"):
            return pickle.dumps(Touch(marker))
        return content.replace(b'"use_pickle": false', b'"use_pickle": true', 1)

    edgepack.load(rewritten(plain, tmp_path / "a.pt2", sample_and_guard))(torch.randn(SHAPE))
    with pytest.raises(EdgepackError, match="as a pickle"):
        edgepack.load(rewritten(plain, tmp_path / "b.pt2", weights))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, content: content[:4] if name.endswith("weight_1") else content, "damaged"),
        (lambda name, content: b"[]" if name.endswith("model.json") else content, "damaged"),
        (lambda name, content: content.replace(b'"major": 8', b'"major": 9'), "export schema 9"),
        (lambda name, content: content.replace(b"aten.relu_.", b"aten.from_file."), "from_file"),
    ],
)
def test_a_damaged_archive_is_refused(plain, tmp_path, change, message):
    with pytest.raises(EdgepackError, match=message):
        edgepack.load(rewritten(plain, tmp_path / "m.pt2", change))


def test_a_truncated_archive_is_refused(plain, tmp_path):
    (tmp_path / "m.pt2").write_bytes(plain.read_bytes()[:-100])
    with pytest.raises(EdgepackError, match="damaged"):
        edgepack.load(tmp_path / "m.pt2")


def test_the_type_codes_are_pytorchs():
    from torch._export.serde.serialize import _SERIALIZE_TO_TORCH_DTYPE

    assert pt2.DTYPES.items() <= _SERIALIZE_TO_TORCH_DTYPE.items()
