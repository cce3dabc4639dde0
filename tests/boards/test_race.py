"""`benchmarks.compare` on files: the converter to LiteRT's layers, the pairing of files, and the table."""

import itertools
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import compare, layers, ncnn_param, networks, onnx_forms, onnx_layers
from benchmarks.convert import convert_file
from benchmarks.summary import Outcome, summary
from benchmarks.tables import Entrant
from benchmarks.workloads import COMPARED
from edgepack.cli.options import OneHostGroup
from edgepack.util.errors import EdgepackError

X = np.random.default_rng(0).standard_normal((1, 3, 16, 16), np.float32)


class Mixed(nn.Module):
    """YOLOX's stem, a gated block with a branch that is enlarged again, and attention."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.gate = nn.Conv2d(12, 16, 3, padding=1), nn.Conv2d(8, 8, 1)
        self.down = nn.Conv2d(8, 8, 3, 2, 1, groups=8)
        self.norm, self.qkv = nn.LayerNorm(16), nn.Linear(16, 48)
        self.mlp = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        corners = [x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)]
        a, b = F.silu(self.stem(torch.cat(corners, 1))).split(8, 1)
        a = a * F.hardsigmoid(self.gate(a.mean((2, 3), keepdim=True)))
        b = F.interpolate(F.hardswish(self.down(b)), scale_factor=2)
        tokens = torch.cat([a, b], 1).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(self.norm(tokens)).reshape(1, 64, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind(0)
        mixed = ((q @ k.transpose(2, 3)).softmax(-1) @ v).transpose(1, 2).reshape(1, 64, 16)
        return tokens + self.mlp(mixed)


def export(module: nn.Module, x: np.ndarray, path: str = "net.onnx") -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), (torch.from_numpy(x),), path, dynamo=False)
    return Path(path)


def layers_of(module: nn.Module, x: np.ndarray) -> layers.Network:
    return onnx_layers.read_layers(onnx_forms.simplified(onnx.load(export(module, x))), x[None])


def test_a_layer_holds_its_batch_norm_and_activation_in_float_and_int8():
    workload = COMPARED["odd-widths"]
    unit, x = workload.create()[0], torch.from_numpy(workload.example_input())
    network, expected = layers_of(unit, x.numpy()), unit(x).detach()
    (floats,), (_, integers, _) = network.layers, layers.quantised(network).layers
    assert floats.clamp == (0, np.inf) and floats.output.shape == (1, 73, 89, 19)
    assert integers.output.zero_point == -128
    assert integers.output.scales * 255 == pytest.approx(float(expected.max()), 1e-5)
    _, weight, bias = integers.inputs
    assert set(np.abs(weight.data).max((1, 2, 3))) == {127}
    scaled = weight.data * weight.scales.reshape(-1, 1, 1, 1), bias.data * bias.scales
    for arrays, tolerance in [([each.data for each in floats.inputs[1:]], 1e-5), (scaled, 0.03)]:
        filters, biases = (torch.tensor(array, dtype=torch.float32) for array in arrays)
        y = F.conv2d(x, filters.permute(0, 3, 1, 2), biases, floats.stride, floats.padding[:2]).relu()
        torch.testing.assert_close(y, expected, atol=tolerance, rtol=0)


def test_simplifying_keeps_the_function_and_the_peers_get_no_needless_copies():
    module = Mixed()
    model = onnx_forms.simplified(onnx.load(export(module, X)))
    np.testing.assert_allclose(
        onnx_forms.outputs(model, X)[0], module(torch.from_numpy(X)).detach(), atol=1e-5
    )
    operators = {node.op_type for node in model.graph.node}
    assert {"SpaceToDepth", "GlobalAveragePool"} <= operators and not {"Gather", "ReduceMean"} & operators
    kinds = [layer.kind for layer in onnx_layers.read_layers(model, X[None]).layers]
    assert kinds.count("transpose") == 4  # The heads of q, k and v move to the front, and the result's back.
    assert kinds.index("transpose") > kinds.index("linear")


@pytest.mark.parametrize("after", [(1, 6, 20), (1, 2, 3, 20), (24, 5), (1, 4, 30), (120,), (6, 1, 4, 5)])
def test_a_reshape_moves_nothing_only_where_numpy_agrees(after):
    x, free = np.arange(120).reshape(1, 6, 4, 5), 0
    for order in itertools.permutations(range(4)):
        if (new := onnx_layers._reshaped_order(x.shape, order, after)) is not None:
            assert x.reshape(after).transpose(new).ravel().tolist() == x.transpose(order).ravel().tolist()
            free += 1
    assert free >= 4


def test_an_operator_that_the_converter_lacks_is_named():
    with pytest.raises(EdgepackError, match="no rule for Elu"):
        layers_of(nn.Sequential(nn.Conv2d(3, 4, 1), nn.ELU()), X)


def test_ncnn_gets_its_activations_fused():
    param = """7767517
6 7
Input in 0 1 x
Convolution conv 1 1 x a 0=8
HardSwish hard 1 1 a b 0=0.2 1=0.5
Split split 1 2 b c d
Sigmoid gate 1 1 d e
BinaryOp mul 2 1 c e y 0=2"""
    assert ncnn_param.text_of(ncnn_param.fused(ncnn_param.parse(param))).splitlines()[1:] == [
        "3 3",
        "Input in 0 1 x",
        "Convolution conv 1 1 x b 0=8 9=6 -23310=2,0.2,0.5",
        "Swish mul 1 1 b y",
    ]


def test_a_litert_file_joins_the_onnx_file_that_it_is_named_after():
    paths = [Path(name) for name in ("net_v2_int8.tflite", "network.tflite", "net.onnx", "net_v2.onnx")]
    for path in paths:
        path.touch()
    found = {each.name: (each.onnx, each.tflite) for each in networks.named(paths)}
    assert found == {"net": (paths[2], None), "net_v2": (paths[3], paths[0]), "network": (None, paths[1])}
    with pytest.raises(EdgepackError, match=r"missing\.onnx is no \.onnx or \.tflite file"):
        networks.named([Path("missing.onnx")])


def test_the_share_is_of_the_fastest_form_of_the_fastest_peer():
    ours, ncnn, litert = (Entrant(name, "int8") for name in ("edgepack", "ncnn", "litert"))
    other = litert._replace(form="its other form")
    outcomes = {
        "a": {ours: Outcome(10), ncnn: Outcome(50), litert: Outcome(60), other: Outcome(40)},
        "b": {ours: Outcome(8), ncnn: Outcome(2, error=0.9), litert: Outcome(), Entrant("ncnn"): Outcome(1)},
        "c": {ours: Outcome(failure="no such layer"), ncnn: Outcome(3)},
    }
    assert summary("pi4", outcomes, "int8", {"a": "top-1 70.0 / 69.5"}).splitlines()[4:] == [
        "| a | top-1 70.0 / 69.5 | 10.0 | 50.0 | 40.0 | **0.25** |",
        "| b |  | 8.00 | 2.00* | not run | **4.00** |",
        "| c |  | cannot | 3.00 |  |  |",
        "| Geometric mean of 2 |  |  |  |  | **1.00** |",
        "",
        "- LiteRT's time is with its other form: a.",
        "- Rounding ruins ncnn's outputs (*), and its time counts all the same: b.",
        "- edgepack cannot run it (no such layer): c.",
        "",
    ]
    assert summary("pi4", outcomes, "fp16", {}) == ""


def test_a_listed_network_is_never_calibrated_on_made_up_pictures():
    Path("vit_tiny.onnx").touch()
    with pytest.raises(
        EdgepackError, match=r"give --calibration, or an --int8 folder that has vit_tiny\.epk"
    ):
        compare.main(workload=["vit_tiny"], models=[Path()], int8=Path(), ssh=OneHostGroup())


@pytest.mark.slow  # It installs the real peers.
def test_files_race_in_every_runtime_that_reads_them(capsys):
    torch.manual_seed(0)
    files = networks.NetworkFiles("net", onnx=export(Mixed(), X))
    made = convert_file(files.onnx, files.samples()).task("litert", "int8").model
    Path("alone.tflite").write_bytes(Path(made).read_bytes())

    def rows(*engines: str) -> list[list[str]]:
        paths = [files.onnx, Path("alone.tflite")]
        compare.main(paths, ["pi4"], engine=list(engines), int8=Path(), ssh=OneHostGroup())
        lines = capsys.readouterr().out.splitlines()
        return [line.strip("| ").split(" | ") for line in lines if line.startswith(("| net", "| alone"))]

    (_, *theirs), alone = rows("peers")
    assert len(theirs) == 4 and all(float(cell) > 0 for cell in theirs) and float(alone[1]) > 0
    (_, ours, *kept, share), alone = rows("edgepack")
    assert kept == theirs and float(ours) > 0 < float(share.strip("*"))
    assert float(alone[1]) > 0 < float(alone[3].strip("*"))
