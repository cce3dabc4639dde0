"""A repeated build is a copy, and is made anew when anything that it depends on has changed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import edgepack
from edgepack.deployment import build_cache, bundling
from edgepack.hardware.catalogue import load_profile


def save(seed=0):
    torch.manual_seed(seed)
    edgepack.save(nn.Sequential(nn.Conv2d(3, 8, 3)), "m.epk", torch.zeros(1, 3, 8, 8))


@pytest.fixture(autouse=True)
def compiled(tmp_path, monkeypatch):
    """The models that were really compiled, with a cache of this test's own."""
    monkeypatch.chdir(tmp_path)
    Path("kept").mkdir()
    monkeypatch.setattr(build_cache, "cache_dir", lambda _: tmp_path / "kept")
    calls, real = [], bundling.write_bundle
    monkeypatch.setattr(bundling, "write_bundle", lambda *a, **k: calls.append(a[0].name) or real(*a, **k))
    save()
    return calls


def files(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in Path(folder).iterdir()}


def test_a_repeated_build_is_the_same_in_every_file(compiled):
    first, second = (edgepack.build("m.epk", "host", out) for out in ("a", "b"))
    assert len(compiled) == 1
    assert files("a") == files("b")
    assert (second.directory, second.manifest) == (Path("b"), first.manifest)
    assert second.max_abs_error == first.max_abs_error > 0


def test_a_repeated_command_imports_neither_torch_nor_tvm():
    command = [sys.executable, "-X", "importtime", "-m", "edgepack", "build", "m.epk", "--board", "host"]
    for _ in range(2):
        done = subprocess.run([*command, "-o", "a"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "tvm"}
    assert "PyTorch on noise" in done.stdout


def test_every_change_compiles_again(compiled, monkeypatch):
    options = {"board": "host", "library": False, "check": False}

    def compiles(**changes):
        before = len(compiled)
        options.update(changes)
        edgepack.build("m.epk", out="a", **options)
        return len(compiled) > before

    assert compiles()
    assert not compiles()
    save(seed=1)
    assert compiles()
    assert compiles(check=True)
    assert compiles(library=True)
    assert compiles(tuned=False)
    assert compiles(shape="1,3,9,9")
    assert compiles(preprocessing={"mean": 0.5, "std": 0.5})
    assert compiles(board=load_profile("host").model_copy(update={"l2_bytes": 1 << 12}))
    Path("edgepack-tuning").mkdir()
    Path("edgepack-tuning/any.json").write_text("{}")
    assert compiles()
    monkeypatch.setattr(build_cache, "code_digest", lambda: "another release")
    assert compiles()
    assert not compiles()


@pytest.mark.parametrize("name", ["run", "libedgepack_model.so", "receipt.json"])
def test_a_damaged_copy_is_not_used(name, compiled):
    edgepack.build("m.epk", "host", "a")
    os.truncate(next(Path("kept").glob(f"*/{name}")), 20)
    edgepack.build("m.epk", "host", "b")
    edgepack.build("m.epk", "host", "c")
    assert len(compiled) == 2
    assert files("a") == files("b") == files("c")


def test_the_oldest_builds_make_room(monkeypatch):
    program = edgepack.build("m.epk", "host", "a", library=False).program
    (oldest,) = Path("kept").iterdir()
    monkeypatch.setattr(build_cache, "MAX_BYTES", 2.5 * program.stat().st_size)
    for seed in (1, 2):
        save(seed)
        edgepack.build("m.epk", "host", "a", library=False)
    assert len(list(Path("kept").iterdir())) == 2
    assert not oldest.exists()
