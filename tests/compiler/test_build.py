"""`build`: what it fuses, caches, writes and refuses."""

import json
import re
import subprocess
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack import EdgepackError
from edgepack.cli import main
from edgepack.compiler import codegen
from edgepack.compiler.assemble import plan_arena
from edgepack.compiler.steps import Buffer
from edgepack.compiler.verify import verify
from edgepack.formats.bundle import open_bundle
from edgepack.hardware.catalogue import board_names, load_profile
from edgepack.kernels.conv.direct import Direct
from edgepack.measure.latency import LatencyModel
from edgepack.models.model import Model
from edgepack.models.sources import open_model
from edgepack.nn import BasisConv2d, BinaryConv2d, LowRankConv2d
from edgepack.util.digests import sources_digest
from tests.kernels.harness import Built, Lambda, batch_norm

SHAPE = (1, 3, 8, 8)


def small():
    return nn.Sequential(nn.Conv2d(3, 8, 3), batch_norm(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 4))


def build(module, out, **options):
    return edgepack.build(module, "host", out, example_input=torch.zeros(SHAPE), library=False, **options)


def steps_of(module, shape, board="pi4"):
    return LatencyModel.load(board).lower(Model(module, [shape]).graph).steps


def test_the_program_runs_alone_and_gives_the_eval_output_of_a_training_module(tmp_path):
    module, x = small().train(), torch.randn(SHAPE)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    program = build(module, tmp_path / "out").program.rename(tmp_path / "alone")
    assert module.training
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    np.save(tmp_path / "x.npy", x.numpy())
    subprocess.run([program, "--input", "x.npy", "--output", "y.npy"], cwd=tmp_path, check=True, env={})
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), module.eval()(x).detach(), atol=1e-5)


def test_an_unchanged_second_build_compiles_nothing(tmp_path, monkeypatch):
    module = nn.Sequential(small(), nn.Softmax(1))
    first = build(module, tmp_path / "first")
    monkeypatch.setattr(codegen, "generate", lambda *_: pytest.fail("a kernel was compiled again"))
    assert build(module, tmp_path / "second").manifest.sha256 == first.manifest.sha256


def test_the_cache_key_covers_sources_at_any_depth(tmp_path):
    (tmp_path / "deep").mkdir()
    digests = set()
    for name, text in (("a.py", "1"), ("deep/b.py", "1"), ("deep/b.py", "2")):
        (tmp_path / name).write_text(text)
        digests.add(sources_digest(tmp_path, "*.py"))
    assert len(digests) == 3


def test_the_compiler_prints_no_warnings(capfd):
    module = Lambda(lambda x: (x.sigmoid() + x.tanh() + x.exp() + x.erf().abs()) ** 3.5)
    (step,) = steps_of(module, (2, 7))
    codegen.generate(step.kernel.core, step.kernel, "k").inspect_source("asm")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("change", [{"core": "cortex-a999"}, {"features": ("+wings",)}])
def test_a_core_or_feature_that_llvm_lacks_is_refused(change, capfd):
    (step,) = steps_of(nn.ReLU(), (2, 7), load_profile("pi4").model_copy(update=change))
    with pytest.raises(EdgepackError, match=r"does not know .*(a999|wings)"):
        codegen.generate(step.kernel.core, step.kernel, "k")
    assert capfd.readouterr().err == ""


def test_a_resnet_is_one_call_a_convolution_under_the_users_names():
    model = open_model("resnet20")
    steps = LatencyModel.load("pi4").lower(model.graph).steps
    convolutions = [step for step in steps if step.kind == "conv"]
    names = [name for name, module in model.module.named_modules() if isinstance(module, nn.Conv2d)]
    assert [step.nodes[0].layer for step in convolutions] == names
    assert not [
        node
        for step in steps
        if step.kind != "conv"
        for node in step.nodes
        if node.op in ("batch_norm", "add", "clamp")
    ]
    assert sum(step.macs for step in steps) == 40_551_040


def test_no_two_live_buffers_overlap_and_the_arena_does_not_grow_with_depth():
    sizes = []
    for name in ("resnet20", "resnet56"):
        network = LatencyModel.load("pi4").lower(open_model(name).graph)
        offsets, size = plan_arena(network)
        uses = {
            buffer: [i for i, step in enumerate(network.steps) if buffer in step.operands]
            for buffer in offsets
        }
        for i in range(len(network.steps)):
            live = sorted(
                (offsets[b], b.size)
                for b, at in uses.items()
                if isinstance(b, Buffer) and at[0] <= i <= at[-1]
            )
            assert all(start + length <= following for (start, length), (following, _) in pairwise(live))
        sizes.append(size)
    assert sizes[0] == sizes[1] < 300_000


@pytest.mark.parametrize("form", ["spatial", "channel"])
def test_a_pair_of_plain_layers_gets_the_low_rank_kernel(form):
    layer = LowRankConv2d(32, 32, 3, padding=1, rank=16, form=form)
    ours, pair = (
        steps_of(module, (1, 32, 16, 16))[1] for module in (layer, nn.Sequential(layer.first, layer.second))
    )
    assert repr(pair.kernel) == repr(ours.kernel)
    assert "winograd" in pair.kernel.name
    assert pair.macs == ours.macs


@pytest.mark.parametrize("board", ["pi4", "odroid"])
def test_an_odd_rank_costs_no_more_than_the_next_whole_tile(board):
    def instructions(rank):
        built, x = (
            Built(board, LowRankConv2d(32, 32, 3, padding=1, rank=rank), [(1, 32, 12, 12)]),
            torch.randn(1, 32, 12, 12),
        )
        result = built.run([x], count=True)
        verify(built.model, [x.numpy()], result.outputs)
        return sum(each.instructions for each in result.kernel_counts)

    at = {rank: instructions(rank) for rank in (13, 16, 17, 20)}
    assert at[13] <= at[16] < at[17] <= at[20]


@pytest.mark.parametrize("channels", [32, 48], ids=["whole", "sliced"])
def test_a_shared_basis_is_stored_once_in_the_program(channels):
    def stored(share):
        first = BasisConv2d(channels, 32, 3, padding=1, splits=2, basis_size=8)
        second = BasisConv2d(
            32, 32, 3, padding=1, splits=2, basis_size=8, basis=first.basis if share else None
        )
        program = Built("pi4", nn.Sequential(first, nn.ReLU(), second), [(1, channels, 8, 8)]).program
        return [call.args[3] for call in program.calls[1:3]], program.weight_bytes

    (shared, less), (apart, more) = stored(True), stored(False)
    assert shared[0] == shared[1]
    assert apart[0] != apart[1]
    assert less < more


@pytest.mark.parametrize("board", [name for name in board_names() if name != "host"])
def test_every_profile_gets_vector_code(board):
    module = nn.Sequential(nn.Conv2d(8, 8, 1), BinaryConv2d(8, 8, 1))
    convolutions = [step.kernel for step in steps_of(module, (1, 8, 4, 4), board) if step.kind == "conv"]
    real, binary = (codegen.generate(k.core, k, "k").inspect_source("asm") for k in convolutions)
    is_32_bit = load_profile(board).isa == "armv7"
    assert re.search(
        r"vmla\.f32\s+q\d+, q\d+, d\d+\[" if is_32_bit else r"fmla\s+v\d+\.4s, v\d+\.4s, v\d+\.s\[", real
    )
    assert re.search(r"vcnt\.8\s+q" if is_32_bit else r"cnt\s+v\d+\.16b", binary)


def test_a_build_replaces_an_earlier_one_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first, second = (build(small(), tmp_path).manifest.sha256 for _ in range(2))
    assert first != second == open_bundle(tmp_path).manifest.sha256
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bundle.json", "notes.txt", "run"]

    (tmp_path / "bundle.json").write_text('{"name": "my web page"}')
    with pytest.raises(EdgepackError, match=r"bundle\.json exists and is not from an earlier build"):
        build(small(), tmp_path)

    (tmp_path / "bundle.json").unlink()
    (tmp_path / "run").write_text("my script")
    with pytest.raises(EdgepackError, match="run exists and is not from an earlier build"):
        build(small(), tmp_path)
    assert (tmp_path / "run").read_text() == "my script"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("listed", [True, False], ids=["listed", "manifest-without-companions"])
def test_no_library_outlives_its_program_and_an_edited_wrapper_is_the_users(tmp_path, listed):
    model, wrapper = Model(small(), [SHAPE]), tmp_path / "edgepack_model.py"
    edgepack.build(model, "host", tmp_path, check=False)
    if not listed:
        manifest = json.loads((tmp_path / "bundle.json").read_text())
        del manifest["companions"], manifest["preprocessing"]
        (tmp_path / "bundle.json").write_text(json.dumps(manifest))
        (tmp_path / "edgepack_frigate.py").unlink()  # No build with such a manifest had it.
    else:
        build(small(), tmp_path)
        assert set(contents(tmp_path)) == {"run", "bundle.json"}
        edgepack.build(model, "host", tmp_path, check=False)
    wrapper.write_text(edited := wrapper.read_text() + "# mine\n")
    with pytest.raises(EdgepackError, match=r"edgepack_model\.py exists .* or was changed since"):
        edgepack.build(model, "host", tmp_path)
    build(small(), tmp_path)
    assert "libedgepack_model.so" not in contents(tmp_path)
    assert wrapper.read_text() == edited


@pytest.mark.parametrize("board", ["host", "odroid"])
def test_a_program_that_differs_from_pytorch_replaces_nothing(tmp_path, monkeypatch, board):
    model = Model(small(), [SHAPE])
    assert 0 < edgepack.build(model, board, tmp_path, library=False).max_abs_error < 1e-5
    before = contents(tmp_path)
    monkeypatch.setattr(Direct, "pack", lambda self, weight, pack=Direct.pack: pack(self, weight * 1.001))
    with pytest.raises(EdgepackError, match="differs from PyTorch"):
        edgepack.build(model, board, tmp_path, library=False)
    assert contents(tmp_path) == before


def test_without_qemu_the_command_says_that_it_did_not_check(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("edgepack.boards.debian_qemu.command", lambda _: None)
    edgepack.save(Model(small(), [SHAPE]), path := tmp_path / "m.epk")
    options = ["--board", "odroid", "--no-library", "--mean", "0.5", "--std", "0.25"]
    with pytest.raises(SystemExit, match="0"):
        main(["build", str(path), "-o", str(tmp_path), *options])
    printed = capsys.readouterr()
    assert "Not checked" in printed.out and "qemu-arm" in printed.err
    assert open_bundle(tmp_path).manifest.preprocessing.std == (0.25,)


def test_the_command_takes_the_projects_weights_for_its_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("import torch\ndef Net(): return torch.nn.Conv2d(3, 4, 1)\n")
    torch.save((layer := nn.Conv2d(3, 4, 1)).state_dict(), "w.pt")
    (tmp_path / "edgepack.toml").write_text('model = "net.py:Net"\nweights = "w.pt"\nshape = "1,3,8,8"\n')
    with pytest.raises(SystemExit, match="0"):
        main(["build", "net.py:Net", "--board", "host", "--no-library", "-o", "out"])
    assert open_bundle("out").manifest.sha256 == build(layer, tmp_path / "direct").manifest.sha256


def test_a_model_of_positive_inputs_is_checked_on_them(tmp_path):
    assert build(Lambda(lambda x: x.sqrt()), tmp_path).max_abs_error < 1e-6
    assert build(Lambda(lambda x: (x - 9).sqrt()), tmp_path).max_abs_error is None


def test_no_output_is_an_input(tmp_path):
    build(small(), tmp_path)
    torch.save(small().state_dict(), tmp_path / "run")
    with pytest.raises(EdgepackError, match="would destroy the input"):
        build(small(), tmp_path, weights=tmp_path / "run")


@pytest.mark.parametrize(
    ("module", "board"), [(nn.Flatten(), "host"), (nn.Identity(), "odroid"), (Lambda(lambda x: x * 1), "pi4")]
)
def test_a_model_with_nothing_to_compute_deploys(module, board, tmp_path):
    x = torch.randn(SHAPE)
    edgepack.deploy(module, board, example_input=x, inputs=x, save_output=tmp_path / "y.npy", out=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), module(x))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("run", lambda data: data[:-1], "checksum"),
        ("bundle.json", lambda data: data[:100], "not valid JSON"),
        ("bundle.json", lambda data: json.dumps(json.loads(data) | {"version": 99}).encode(), "version"),
        ("bundle.json", lambda data: data + b" " * (33 << 20), "too large"),
    ],
)
def test_a_damaged_bundle_is_refused(tmp_path, name, damage, message):
    build(small(), tmp_path)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    with pytest.raises(EdgepackError, match=message):
        open_bundle(tmp_path)


@pytest.mark.parametrize(
    "board",
    [name if name == "odroid" else pytest.param(name, marks=pytest.mark.slow) for name in board_names()],
)
def test_the_trained_resnet56_and_its_low_rank_form_deploy(board, shared_data, tmp_path):
    dense = edgepack.load("resnet56", weights=shared_data / "checkpoints" / "resnet56.th")
    edgepack.save(edgepack.compress(dense, flops=0.5, plain=True), tmp_path / "half.epk")
    for model in (dense, tmp_path / "half.epk"):
        record = edgepack.deploy(model, board, out=tmp_path / "run")
        assert 0 < record.max_abs_error <= 1e-4 * record.max_abs_output


@pytest.mark.slow
@pytest.mark.parametrize("board", ["pi4", "odroid"])
def test_pretrained_resnet18_sees_a_cat(board, tmp_path):
    from PIL import Image
    from skimage.data import chelsea

    Image.fromarray(chelsea()).save(tmp_path / "cat.jpg")
    edgepack.deploy(
        "resnet18", board, inputs=tmp_path / "cat.jpg", save_output=tmp_path / "y.npy", out=tmp_path
    )
    assert 281 <= np.load(tmp_path / "y.npy").argmax() <= 285  # ImageNet's five house cats
