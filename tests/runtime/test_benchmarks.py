import tomllib

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks import compare, fit_profiles, tables
from benchmarks.workloads import WORKLOADS
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Cost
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


def test_the_fit_recovers_known_coefficients_and_does_not_see_the_held_out_network():
    fmas, others, traffic = np.random.default_rng(0).uniform(1e7, 3e8, (3, 12))
    compute_ms, memory_ms = (1.5 * fmas + 0.6 * others) / 1.8e6, traffic / 4e6
    counts = pd.DataFrame({"instructions": fmas + others, "multiply_adds": fmas, "traffic_bytes": traffic})
    counts["network"] = counts.index
    one = counts.assign(threads=1, min_ms=compute_ms + memory_ms)
    rows = pd.concat([one, counts.assign(threads=4, min_ms=compute_ms / 3.1 + memory_ms / 1.3)])
    rows.loc[rows.network == 5, "min_ms"] *= 2
    profile = load_profile("pi4")

    clean = fit_profiles.fit(profile, rows[rows.network != 5]).cost
    found = [clean.cycles_per_multiply_add, clean.cycles_per_instruction, clean.traffic_gb_s]
    found += [clean.thread_efficiency, clean.thread_traffic_gain]
    assert found == pytest.approx([1.5, 0.6, 4, 0.7, 0.1], rel=0.01)

    result = fit_profiles.validate(profile, rows)
    assert list(result.errors.query("network == 5").error) == pytest.approx([0.5, 0.5], abs=1e-3)
    written = Cost(**tomllib.loads(fit_profiles.cost_table("odroid", result))["cost"])
    assert written.error == pytest.approx(result.error(1), abs=1e-3)
    assert "Cortex-A17" in written.source


@pytest.mark.slow
def test_the_comparison_with_the_real_peers(capsys):
    """Installs them, through pip and Debian's apt."""
    compare.main(["pi4", "host"], ["conv64"], rounds=1)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| conv64")]
    assert len(rows) == 5
    # With the host's description of its CPUs, ncnn would choose other kernels.
    assert [float(cell) for cell in rows[0][2:4]] == pytest.approx([10.7, 41.9], rel=0.02)
