from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks import bundles, compare, ncnn_int8, peers, tables
from benchmarks.convert import convert
from benchmarks.tables import Entrant
from benchmarks.workloads import COMPARED, WORKLOADS
from edgepack.cli.options import OneHostGroup
from edgepack.hardware.catalogue import load_profile
from edgepack.nn import BinaryConv2d
from edgepack.util.errors import EdgepackError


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


def test_edgepack_is_set_against_the_fastest_peers_and_the_dense_model():
    ours, fp32, int8 = Entrant("edgepack"), Entrant("ncnn"), Entrant("litert", "int8")
    dense = {ours: [30, 12], fp32: [40, 24], Entrant("litert"): [60, 16], int8: [50, 8]}
    dense[Entrant("edgepack", "int8")] = [20, 4]
    lines = tables.ratios("pi4", {"resnet18": dense, "resnet18-binary": {ours: [10, 4]}}).splitlines()
    assert lines[4:7] == [
        "| resnet18, fp32 | 0.75 / 0.75 | 0.60 / 1.50 | 0.75 / 1.50 |  |  |",
        "| resnet18, int8 | 0.50 / 0.25 | 0.40 / 0.50 | 0.50 / 0.50 |  |  |",
        "| resnet18-binary, fp32 |  |  |  | 0.25 / 0.25 | 0.25 / 0.50 |",
    ]
    assert tables.ratios("pi4", {"resnet18": {fp32: [40, 24]}}) == ""


def test_ncnn_keeps_integers_only_from_one_convolution_straight_to_another():
    param = """7767517
6 7
Input in 0 1 x
Convolution first 1 1 x a 0=8
ConvolutionDepthWise second 1 1 a b 0=8
Split split 1 2 b c d
Convolution third 1 1 c e 0=8
InnerProduct last 1 1 e y 0=8"""
    terms = [line.partition(" 8=")[2] for line in ncnn_int8.int8_param(param).splitlines()[2:]]
    assert terms == ["", "102", "1", "", "2", "2"]


# These install the real peers, through pip and Debian's apt.


@pytest.mark.slow
@pytest.mark.parametrize("name", ["detector", "odd-widths", "resnet18", "basis-layer"])
def test_every_peer_agrees_with_pytorch_and_wrong_outputs_do_not(name):
    converted = convert(COMPARED[name])
    for entrant in peers.entrants(load_profile("host")):
        task = converted.task(*entrant)
        report = peers.time_on_host(task, 0, 1)
        converted.check(task, report.outputs)
        assert (converted.error(task, report.outputs) > 1e-3) == (task.precision == "int8")
        assert not report.outside_xnnpack
        with pytest.raises(EdgepackError, match="differs from the original"):
            converted.check(task, np.roll(report.outputs, 1))


@pytest.mark.slow
def test_the_peers_choose_the_boards_own_kernels():
    converted = convert(WORKLOADS["conv64"])

    def instructions(board, *entrant):
        return peers.count(converted.task(*entrant), load_profile(board)).instructions

    # The A53's kernels split their loads, and the A76 has half precision and dot products.
    for peer in ("ncnn", "litert"):
        assert instructions("pi3", peer) > 1.2 * instructions("pi4", peer)
        assert instructions("pi5", peer, "fp16") < 0.7 * instructions("pi5", peer)
    assert instructions("pi5", "litert", "int8") < 0.5 * instructions("pi4", "litert", "int8")


@pytest.mark.slow
def test_a_count_is_kept_until_what_it_depends_on_changes(tmp_path):
    task, board = convert(WORKLOADS["conv64"]).task("ncnn"), load_profile("pi4")
    moved = tmp_path / "input.bin"
    moved.write_bytes(Path(task.input).read_bytes())
    key = peers.run_key(task, board)
    assert peers.run_key(replace(task, input=str(moved)), board.model_copy(update={"clock_ghz": 1.0})) == key
    moved.write_bytes(bytes(moved.stat().st_size))
    others = [replace(task, input=str(moved)), replace(task, threads=4), replace(task, precision="fp16")]
    assert key not in [
        *(peers.run_key(each, board) for each in others),
        peers.run_key(task, load_profile("pi3")),
    ]


def printed_table(text, title):
    """Return the figures in the first row of the table with this title, by column."""
    header, _, row, *_ = text.partition(f"### {title}")[2].split("\n\n")[1].splitlines()
    cells = zip(header.strip("| ").split(" | ")[1:], row.strip("| ").split(" | ")[1:], strict=True)
    return {column: np.array(cell.split(" / "), float) for column, cell in cells}


@pytest.mark.slow
def test_the_comparison_with_the_real_peers_and_prebuilt_bundles(tmp_path, capsys):
    boards = ["odroid", "host"]
    bundles.main(Path(compare.__file__).parents[1], tmp_path, boards, ["conv64"])
    compare.main(None, boards, ["conv64"], bundles=tmp_path, rounds=1, ssh=OneHostGroup())
    text = capsys.readouterr().out
    release, odroid = f"`{tmp_path.name}` fp32", load_profile("odroid")
    estimated = printed_table(text, "odroid: estimated ms")
    measured = printed_table(text, f"host ({load_profile('host').core}): measured median ms")
    for board, times in zip(boards, (estimated, measured), strict=True):
        others = {str(Entrant(*each)) for each in peers.entrants(load_profile(board))}
        assert times.keys() == {"edgepack fp32", "edgepack int8", release, *others}
        size = (tmp_path / board / "conv64" / "run").stat().st_size / 1e6
        assert printed_table(text, f"{board}: MB of")[release] == pytest.approx(size, abs=0.006)
    # Winograd saves at most five sixths of the MACs, and no engine is four times slower than the peak.
    peak_ms = 64 * 64 * 9 * 56 * 56 / odroid.peak_macs_per_ms(1)
    for column, (alone, together) in estimated.items():
        assert peak_ms / 6 < alone < 4 * peak_ms and alone / 4.5 < together < alone, column
    assert estimated[release] == pytest.approx(estimated["edgepack fp32"], rel=0.01)
    shares = printed_table(text, "odroid: edgepack's time as a share of")
    fastest = np.min(
        [ms for column, ms in estimated.items() if "edgepack" not in column and column != release], 0
    )
    assert shares["Fastest peer"] == pytest.approx(estimated["edgepack fp32"] / fastest, abs=0.02)
    assert "without XNNPACK: conv64" in text
