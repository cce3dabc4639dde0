import pytest
import torch

from benchmarks import compare, tables
from benchmarks.workloads import WORKLOADS
from edgepack.nn import BinaryConv2d


@pytest.mark.parametrize(
    ("name", "million_macs"), [("resnet56", 125.7), ("resnet56-lowrank", 63.2), ("basis-layer", 103.8)]
)
def test_the_peers_get_the_same_function_at_the_stated_size(name, million_macs):
    workload = WORKLOADS[name]
    x = torch.from_numpy(workload.example_input())
    plain, macs = workload.create_plain(), []
    for layer in plain.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.register_forward_hook(lambda layer, _, y: macs.append(y.numel() * layer.weight[0].numel()))
    y = plain(x)
    assert round(sum(macs) / 1e6, 1) == million_macs
    torch.testing.assert_close(y, workload.create()(x), atol=1e-4, rtol=0)


def test_binary_layers_see_both_signs():
    workload, shares = WORKLOADS["resnet18-binary"], []
    module = workload.create()
    for layer in module.modules():
        if isinstance(layer, BinaryConv2d):
            layer.register_forward_pre_hook(lambda _, x: shares.append((x[0] >= 0).float().mean()))
    with torch.no_grad():
        module(torch.from_numpy(workload.example_input()))
    assert len(shares) == 16 and min(shares) > 0.2 and max(shares) < 0.8


def test_a_compressed_model_is_also_set_against_the_dense_one():
    figures = {"resnet18": {"edgepack": 30, "ncnn": 40}, "resnet18-binary": {"edgepack": 10}}
    assert tables.ratios("title", figures).splitlines()[4:6] == [
        "| resnet18 | 30.0 | 40.0 | 0.75 |  |",
        "| resnet18-binary | 10.0 |  |  | 0.25 |",
    ]


@pytest.mark.slow
def test_the_comparison_with_the_real_peers(capsys):
    """Installs them, through pip and Debian's apt."""
    compare.main(["pi4", "host"], ["conv64"], rounds=1)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| conv64")]
    assert len(rows) == 5
    # With the host's description of its CPUs, ncnn would choose other kernels.
    assert [float(cell) for cell in rows[0][2:4]] == pytest.approx([10.7, 41.9], rel=0.02)
