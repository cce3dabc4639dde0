"""The store of `optimize` and `sweep`: nothing stale or damaged is used, and nothing is lost."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import edgepack
from edgepack import EdgepackError, optimizing
from edgepack.optimizing import optimize_with_frontier
from edgepack.util.function_digest import function_digest
from edgepack.util.store import Store
from tests.training import toys


@pytest.fixture(autouse=True)
def in_empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store():
    return Store(Path("out"), "marker", ["*.txt"])


def put(store, key, text):
    with store.making(key) as scratch:
        (scratch / "a.txt").write_text(text)


def set_aside(pattern):
    return sorted(path.read_text() for path in Path("out").rglob(f"superseded/*/{pattern}"))


def test_only_the_stores_own_unchanged_file_is_ever_replaced():
    with store() as opened:
        put(opened, "key", "first")
        put(opened, "key", "second")
        assert opened.has("key", "a.txt") and not opened.has("other", "a.txt") and not set_aside("*")
        put(opened, "other", "third")
        Path("out/a.txt").write_text("mine")
        assert not opened.has("other", "a.txt")
        put(opened, "other", "fourth")
    Path("out/store.json").write_text("")
    Path("out/marker").touch()
    with store() as opened:
        put(opened, "other", "fifth")
    assert set_aside("a.txt") == ["fourth", "mine", "second"]


@pytest.mark.parametrize("step", range(3))
def test_an_interruption_at_any_rename_leaves_a_whole_file(step, monkeypatch):
    rename, steps = Path.replace, iter(range(9))

    def interrupted(source, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        return rename(source, target)

    with pytest.raises(KeyboardInterrupt), store() as opened:
        put(opened, "key", "first")
        monkeypatch.setattr(Path, "replace", interrupted)
        put(opened, "key", "second")
    with store() as opened:
        assert opened.has("key", "a.txt") and not list(Path("out").glob("*making*"))


def test_a_checkpoint_is_kept_only_if_it_is_whole_and_of_the_same_key():
    with store() as opened:
        path = opened.checkpoint("run", "aa")
        torch.save(torch.ones(1000), path)
        assert opened.checkpoint("run", "aa").exists()
        path.write_bytes(path.read_bytes().replace(b"\x80\x3f", b"\0\0", 1))
        assert not opened.checkpoint("run", "aa").exists()
        torch.save(torch.ones(1000), path)
        assert not opened.checkpoint("run", "bb").exists() and not path.exists()


METRIC = """
import functools, torch, helper
NAMES, WEIGHT = {"cat", "dog", "bird"}, torch.tensor([1.0])
class Scale:
    @staticmethod
    def factor(): return 2
@functools.cache
def offset(): return 3
@torch.no_grad()
def score(outputs, targets, k=4):
    from late import LATE
    return [helper.hits(k) * Scale.factor() + offset() + LATE + WEIGHT for _ in NAMES]
"""


def test_a_metrics_key_follows_all_that_it_refers_to_and_nothing_else(monkeypatch):
    files = {"metric": METRIC, "helper": "def hits(k): return k + 5", "late": "LATE = 6"}
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def key(old="", new=""):
        for name, text in files.items():
            Path(f"{name}.py").write_text(text.replace(old, new))
        found = function_digest(edgepack.models.usercode.import_object("metric.py:score"))
        del sys.modules["helper"], sys.modules["late"]
        return found

    assert key() == key("class Scale", "# A remark.\nclass Scale")
    assert len({key(), key("cat", "cow"), *(key(digit, "9") for digit in "123456")}) == 8

    def closed(k):
        return lambda: k

    assert function_digest(closed(1)) == function_digest(closed(1)) != function_digest(closed(5))
    assert function_digest(partial(closed, 1)) != function_digest(partial(closed, 5))
    unknowable = closed(each for each in ())
    assert function_digest(unknowable) != function_digest(unknowable)


def test_a_metrics_key_is_the_same_in_another_process():
    code = (
        "import edgepack.util.function_digest as f; print(f.function_digest(lambda x: x in {'a', 'b', 'c'}))"
    )
    runs = (os.environ | {"PYTHONHASHSEED": seed} for seed in "12")
    assert len({subprocess.check_output([sys.executable, "-c", code], env=env) for env in runs}) == 1


def optimized(**arguments):
    data = Path("toy.npz") if Path("toy.npz").exists() else toys.write_npz("toy.npz", 200)
    settings = {"data": data, "points": 1, "threads": 1, "folder": "out", "max_drop": 50} | arguments
    return optimize_with_frontier(toys.trained(), "pi4", **settings)


def test_optimize_refuses_a_folder_with_the_users_own_report():
    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    with pytest.raises(EdgepackError, match=r"such as report\.html"):
        optimized()
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]


@pytest.mark.slow
def test_optimize_mends_its_folder_locks_its_output_and_notices_another_metric(monkeypatch):
    metric = "def score(y, labels): return (y.topk({}).indices == labels[:, None]).any(1).float().mean()"
    Path("metric.py").write_text(metric.format(2))
    first = optimized(metric="metric.py:score").frontier
    points = {path: path.read_bytes() for path in Path("out").glob("point*.epk")}
    for path, content in points.items():
        path.write_bytes(content[:100])
    Path("out/report.html").write_text("mine")

    def save(model, path):
        with pytest.raises(EdgepackError, match="another command is writing to out"):
            optimized(max_drop=9, output=path)
        edgepack.save(model, path)

    monkeypatch.setattr(optimizing.api, "save", save)
    assert (
        optimized(metric="metric.py:score", output="out.epk").frontier == first and Path("out.epk").exists()
    )
    assert len(points) > 1 and points == {path: path.read_bytes() for path in points}
    assert set_aside("report.html") == ["mine"] and not set_aside("frontier.json")

    Path("metric.py").write_text(metric.format("k=1"))
    second = optimized(metric="metric.py:score").frontier
    assert second.score == first.score and second.key != first.key and len(set_aside("frontier.json")) == 1


def test_a_sweep_makes_damaged_files_again_and_keeps_the_users():
    def swept():
        return edgepack.sweep(toys.trained(), "host", "out", flops=[0.5], threads=1)

    macs = [record.macs for record in swept()]
    model = Path("out/models/lowrank-flops-0.5.epk")
    shutil.copy(model, "whole.epk")
    for path in (model, Path("out/sweep.json"), Path("out/models/dense.json"), *Path("out/runs").iterdir()):
        path.write_text("")
    Path("out/report.html").write_text("mine")
    assert [record.macs for record in swept()] == macs and model.read_bytes() == Path(
        "whole.epk"
    ).read_bytes()
    assert set_aside("report.html") == ["mine"]
