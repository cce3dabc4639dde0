"""A method that the rest of edgepack has never heard of, added by one row."""

import copy
import json
import subprocess
import sys
from dataclasses import dataclass
from importlib import import_module

import pytest
import torch

import edgepack
import edgepack.cli
from edgepack import EdgepackError
from edgepack.methods.core.context import Outcome
from edgepack.methods.core.options import Options, setting, whole
from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.registry import METHODS, Method
from tests.training import toys


@dataclass(frozen=True)
class RoundingOptions(Options):
    kept_digits: int | None = setting(None, "N", "Decimals that a weight keeps.", whole(1, 6))


def run(context, options):
    module = copy.deepcopy(context.model.module)
    for layer in context.layers:
        module.get_submodule(layer.name).weight.data.round_(decimals=options.kept_digits)
    return Outcome(module, context.describe([LayerPlan.of(layer, None, None) for layer in context.layers]))


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """As it would start with the row in the registry."""
    row = Method("rounding", RoundingOptions, f"{__name__}:run", (("kept_digits",),))
    monkeypatch.setitem(METHODS, row.name, row)
    monkeypatch.setattr(edgepack, "cli", edgepack.cli)
    for name in [name for name in sys.modules if name.startswith("edgepack.cli")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.chdir(tmp_path)
    edgepack.save(toys.trained(), "toy.epk", torch.zeros(toys.SHAPE))

    def output_or_error(line):
        with pytest.raises(SystemExit) as ending:
            import_module("edgepack.cli").main(line.split())
        printed = capsys.readouterr()
        return printed.err if ending.value.code else printed.out

    return output_or_error


def is_rounded(module, digits):
    return torch.equal(module[3].weight, toys.trained()[3].weight.round(decimals=digits))


def test_python_takes_it_and_explains_it(command):
    assert is_rounded(edgepack.compress(toys.trained(), "rounding", kept_digits=2, plain=True), 2)
    for arguments, message in [
        ({}, "give --kept-digits or --plan"),
        ({"kept_digits": 9}, "--kept-digits is 9; give a whole number from 1 to 6"),
        ({"latency": 0.5, "board": "pi4"}, "rounding cannot search by time.*lowrank, prune or basis"),
    ]:
        with pytest.raises(EdgepackError, match=message):
            edgepack.compress("toy.epk", "rounding", **arguments)


def test_the_command_takes_it(command):
    assert "Decimals that a weight keeps." in command("compress --help")
    summary = json.loads(
        command("compress toy.epk --method rounding --kept-digits 1 --plain -o r.epk --json")
    )
    assert summary["plan"]["method"] == "rounding" and is_rounded(edgepack.load("r.epk"), 1)
    assert "kept_digits is not a setting" in command("compress toy.epk --flops 0.5 --kept-digits 1 -o x.epk")
    assert "dct or rounding" in command("compress toy.epk --method magic -o x.epk")


def test_a_sweep_varies_its_goal(command):
    sweep = "sweep toy.epk --board host --threads 1 --plain -o out --json --kept-digits"
    assert "add --method rounding" in command(f"{sweep} 1")
    assert "give numbers" in command(f"{sweep} 1,two --method rounding")
    records = json.loads(command(f"{sweep} 1,2 --method rounding"))
    assert [record["method"] for record in records] == ["dense", *["rounding by kept_digits"] * 2]
    assert is_rounded(edgepack.load("out/models/rounding-kept_digits-2.epk"), 2)


def test_the_registry_and_the_help_need_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None; from edgepack.cli import main; main(['compress', '--help'])"
    )
    assert "--gate-epochs" in subprocess.check_output([sys.executable, "-c", program], text=True)
