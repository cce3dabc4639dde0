"""Reports, from records alone."""

import csv
import json
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from PIL import Image

import edgepack
from edgepack.formats.record import Estimate, Layer, RunRecord, read_records, records_json
from edgepack.report import formatting, summary
from edgepack.report.analysis import relate, slow_layers
from edgepack.report.figures import charts, pareto_front
from edgepack.report.terminal import print_runs
from edgepack.util.errors import EdgepackError

PEAK_GMACS = 10


def layer(name, macs, latency_ms, kind="conv", **fields):
    fields = {"kernel": f"{kind}_kernel", "weight_bytes": 1000, "activation_bytes": 1000} | fields
    predicted = macs / PEAK_GMACS / 1e6
    return Layer(
        name=name, kind=kind, macs=macs, latency_ms=latency_ms, flop_predicted_ms=predicted, **fields
    )


def record(model, *layers, **fields):
    macs = sum(each.macs for each in layers)
    totals = {"macs": macs, "latency_ms": sum(each.latency_ms for each in layers)}
    fields = {"board": "pi4", "timing": "measured", "threads": 1, "max_abs_error": 1e-6} | totals | fields
    rates = {"peak_gmacs": PEAK_GMACS, "bandwidth_gb_s": 5, "flop_predicted_ms": macs / PEAK_GMACS / 1e6}
    return RunRecord(model=model, layers=list(layers), **rates, **fields)


def network(model, conv_macs, conv_ms, **fields):
    return record(model, layer("conv", conv_macs, conv_ms), layer("fc", 20_000_000, 10, "linear"), **fields)


DENSE = network("dense", 80_000_000, 10, top1=0.9, modelled_ms=21)
HALF = network("half", 30_000_000, 6, top1=0.88, modelled_ms=15.2, method="lowrank")
SLOW = network("slow", 60_000_000, 14, top1=0.89, method="lowrank")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_comparison_has_every_figure_and_format(tmp_path):
    page = Page(edgepack.write_report([DENSE, HALF, SLOW], tmp_path))
    names = {"network", "convolutions", "accuracy", "layers", "roofline"}
    assert {path.stem for path in tmp_path.glob("*.svg")} == names
    assert len(page.links) == 5 and all(link.startswith("data:image/svg+xml") for link in page.links)
    assert "slow has 80% of the MACs of dense, yet it is slower: it takes 120% of the time" in page.text
    markdown = (tmp_path / "report.md").read_text()
    assert "| half | 10.0 | -38% | 15.2 | -5% | 16.0 |" in markdown
    for name in names:
        assert f"]({name}.svg)" in markdown
        ElementTree.parse(tmp_path / f"{name}.svg")
    half = rows(tmp_path / "runs.csv")[1]
    ratios = [
        float(half[key]) for key in ("macs_ratio", "latency_ratio", "conv_macs_ratio", "conv_latency_ratio")
    ]
    assert ratios == [0.5, 0.8, 0.375, 0.6]
    assert len(rows(tmp_path / "layers.csv")) == 6


def test_the_figures_plot_the_records_numbers():
    axes = {chart.name: chart.figure.axes[0] for chart in charts(relate([DENSE, HALF, SLOW]))}
    assert axes["network"].lines[0].get_xydata().tolist() == [[0.5, 0.8], [0.8, 1.2], [1, 1]]
    assert axes["convolutions"].lines[0].get_xydata().tolist() == [[0.375, 0.6], [0.75, 1.4], [1, 1]]
    assert axes["layers"].collections[0].get_offsets().tolist() == [[80, 10], [20, 10]]
    assert axes["roofline"].collections[0].get_offsets().tolist() == [[40_000, 8], [10_000, 2]]
    assert axes["roofline"].lines[0].get_xydata()[1].tolist() == [2, 10]
    assert axes["accuracy"].lines[0].get_xydata().tolist() == [[16, 88], [20, 90]]
    assert pareto_front([(1, 5), (1, 6), (2, 6), (3, 7)]) == [(1, 6), (3, 7)]


def test_a_run_is_set_only_against_its_own_original(capsys):
    elsewhere = HALF.model_copy(update={"board": "pi5"})
    estimated = HALF.model_copy(update={"timing": "estimated"})
    runs = relate([DENSE, elsewhere, estimated, DENSE])
    assert [run.ratios for run in runs] == [None] * 4
    assert [run.label for run in runs] == ["dense #1", "half on pi5", "half on pi4", "dense #2"]

    named = SLOW.model_copy(update={"original": DENSE.as_original()})
    assert [run.ratios for run in relate([HALF, named, DENSE])] == [None, (0.8, 1.2), None]
    print_runs([named])
    assert "yet it is slower" in capsys.readouterr().out


def test_many_slower_models_share_one_warning_and_each_board_has_its_figures():
    runs = relate([DENSE, SLOW, SLOW, SLOW, DENSE.model_copy(update={"board": "pi5"})])
    (warning,) = summary.warnings(runs)
    assert warning.endswith("yet are slower: slow #1; slow #2; slow #3.")
    titles = {chart.name: chart.title for chart in charts(runs)}
    assert (titles["roofline-1"], titles["roofline-2"]) == ("Roofline: pi4", "Roofline: pi5")


def test_an_estimate_shows_its_error_and_random_weights_are_labelled():
    fields = {"timing": "estimated", "estimate": Estimate(source="a fit", error=0.12), "random_weights": True}
    (run,) = relate([DENSE.model_copy(update=fields)])
    assert run.label == "dense (random weights)"
    assert formatting.facts(run.record)["Latency"] == "20.0 ms estimated (±12% or more)"
    assert "not measured" in summary.timing_notes([run])[0]


def test_precisions_are_shown_where_not_all_is_float32(tmp_path, capsys):
    mixed = record("mixed", layer("conv", 3000, 1, precision="int8"), layer("head", 1000, 1))
    assert formatting.facts(mixed)["Precision"] == "int8 75.0%, float32 25.0% of the MACs"
    print_runs([DENSE])
    assert "Precision" not in capsys.readouterr().out
    print_runs([mixed])
    assert any(
        line.split()[:3] == ["conv", "conv_kernel", "int8"] for line in capsys.readouterr().out.splitlines()
    )
    edgepack.write_report(mixed, tmp_path)
    assert "conv_kernel, int8" in Page(tmp_path / "report.html").text
    assert [row["precision"] for row in rows(tmp_path / "layers.csv")] == ["int8", "float32"]


def test_the_worst_layers_are_named_with_their_cause():
    found = slow_layers(
        record(
            "net",
            layer("fine", 10_000_000, 1.0),
            layer("pool", 0, 6, "pool"),
            layer("odd", 1_000_000, 5, kernel="generic_matmul"),
            layer("fc", 2_000_000, 4, "linear", traffic_bytes=8_000_000, memory_ms=3.6),
            *(
                layer(f"thin{n}", 4_000_000, 1.5 + n / 10, instructions=3_000_000, traffic_bytes=0)
                for n in range(2)
            ),
            layer("depthwise", 500_000, 1, activation_bytes=1_000_000),
        ),
        most=9,
    )
    assert [loss.names for loss in found] == ["pool", "odd", "fc", "thin1 and 1 more like it", "depthwise"]
    causes = [
        "no MACs",
        "generic rule",
        "waits for memory for 90%",
        "3.0 times the instructions",
        "mostly activations",
    ]
    assert all(cause in loss.sentence for cause, loss in zip(causes, found, strict=True))


def test_names_stay_text_everywhere(tmp_path, capsys):
    name = '=_<script>"a"</script> $\\frac$ [/red] |x| $(id)\x1b[2J'
    shown = name.replace("\x1b", "\\x1b")
    runs = [record(name, layer(name, 1000, 1, fused=[name]), suspect=[name], host=name), HALF]
    page = Page(edgepack.write_report(runs, tmp_path, title=name, figure_format="png"))
    assert "script" not in page.tags and shown in page.text
    assert rows(tmp_path / "layers.csv")[0]["layer"] == f"'{name}"
    assert "<script>" not in (tmp_path / "report.md").read_text()
    assert Image.open(tmp_path / "network.png").format == "PNG"
    print_runs(runs[:1])
    printed = capsys.readouterr().out
    assert shown in printed and "\x1b" not in printed


def test_a_network_without_macs_still_has_a_report(tmp_path):
    runs = [record(name, layer("relu", 0, 1, "other"), samples_ms=[1, 1, 1]) for name in "ab"]
    assert "no MACs" in Page(edgepack.write_report(runs, tmp_path)).text


def test_records_come_back_from_files_lists_and_folders(tmp_path):
    (tmp_path / "run.json").write_text(records_json([DENSE, HALF], as_list=True))
    (tmp_path / "one.json").write_text(records_json([SLOW], as_list=False))
    assert read_records([tmp_path, str(tmp_path / "one.json")]) == [DENSE, HALF, SLOW]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:300], "is not valid JSON"),
        (lambda text: "[" * 100_000, "is not valid JSON"),
        (lambda text: "[]", "not valid as a run record"),
        (lambda text: json.dumps(json.loads(text) | {"version": 3}), "its version is 3"),
        (lambda text: json.dumps(json.loads(text) | {"latency_ms": float("nan")}), "latency_ms"),
        (lambda text: json.dumps(json.loads(text) | {"macs": 10**400}), "macs"),
        (lambda text: json.dumps(json.loads(text) | {"layers": []}), "layers"),
    ],
)
def test_a_damaged_record_is_refused(change, message, tmp_path):
    (tmp_path / "run.json").write_text(change(records_json([DENSE], as_list=False)))
    with pytest.raises(EdgepackError, match=message):
        edgepack.write_report(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_slowdown_past_the_threshold_fails_and_names_the_layer():
    (comparison,) = edgepack.compare_runs(SLOW, DENSE, 19)
    assert not comparison.passed and "+20.0%" in str(comparison) and "conv: +4.00 ms" in str(comparison)
    assert edgepack.compare_runs(SLOW, DENSE, 20)[0].passed
    assert edgepack.compare_runs(HALF, [DENSE, HALF], 0)[0].baseline == HALF
    with pytest.raises(EdgepackError, match="cannot be compared"):
        edgepack.compare_runs(HALF.model_copy(update={"threads": 4}), DENSE)


def estimated(base, traffic_bytes=1000, source="a fit", **basis):
    estimate = Estimate(source=source, error=0.1).model_copy(update={"basis": basis})
    fields = {"timing": "estimated", "estimate": estimate, "traffic_bytes": traffic_bytes}
    return base.model_copy(update=fields)


@pytest.mark.parametrize(
    ("stored", "run", "cause"),
    [
        (estimated(DENSE, None), estimated(SLOW), "cache misses were counted for only one"),
        (estimated(DENSE), estimated(SLOW, source="another fit"), "different coefficients"),
        (estimated(DENSE), estimated(SLOW).model_copy(update={"peak_gmacs": 8}), "different coefficients"),
        (estimated(DENSE, traffic_gb_s=2), estimated(SLOW, traffic_gb_s=3), "differ in traffic_gb_s"),
        (estimated(DENSE), estimated(SLOW, method=2), "another release's method"),
        (DENSE, SLOW.model_copy(update={"core": "znver3"}), "different cores"),
    ],
)
def test_times_on_different_bases_are_never_compared(stored, run, cause):
    with pytest.raises(EdgepackError, match=f"{cause}.*store a new baseline"):
        edgepack.compare_runs(run, stored)
    runs = relate([stored, run])
    assert [each.ratios for each in runs] == [None, None]
    (warning,) = summary.warnings(runs)
    assert "slow is not compared with dense" in warning and cause in warning
    assert {chart.name for chart in charts(runs)} == {"layers-1", "layers-2", "roofline-1", "roofline-2"}


def test_a_baseline_that_holds_no_basis_still_serves():
    (comparison,) = edgepack.compare_runs(estimated(SLOW, traffic_gb_s=2), estimated(DENSE))
    assert comparison.slowdown_percent == pytest.approx(20)


def test_a_report_never_overwrites_a_record_that_it_reads(tmp_path):
    stored = tmp_path / "runs.csv"
    stored.write_text(records_json([DENSE], as_list=False))
    with pytest.raises(EdgepackError, match="would destroy the input"):
        edgepack.write_report([stored], tmp_path)
    assert read_records(stored) == [DENSE] and list(tmp_path.iterdir()) == [stored]


def test_the_command_needs_neither_torch_nor_tvm(tmp_path):
    for name, run in (("old", DENSE), ("new", SLOW)):
        (tmp_path / name).write_text(records_json([run], as_list=False))
    script = """import sys
sys.modules["torch"] = sys.modules["tvm"] = None
from edgepack.cli import main
main(["report", "new", "--baseline", "old", "--out", "out"])"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:6]) == (3, "SLOWER"), done.stderr
    assert "yet it is slower" in (tmp_path / "out" / "report.html").read_text()
