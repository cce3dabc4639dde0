"""A model replaces only an earlier version of itself. Everything else is a trial, which changes nothing."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import edgepack
from edgepack.models.model import Model
from edgepack.optimizing import optimize_with_frontier
from edgepack.util.digests import checksum
from edgepack.util.errors import EdgepackError
from tests.training import toys

SHAPE = (1, 1, 4, 4)
NET = "import torch\ndef Net():\n    return torch.nn.Conv2d(1, 1, 1, bias=False)\n"


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    """Drawing takes most of these deployments' time."""
    monkeypatch.setattr("edgepack.report.write.charts", lambda runs: [])


def times(factor, kernel=1):
    """A convolution that multiplies by `factor`."""
    module = nn.Conv2d(1, 1, kernel, padding="same", bias=False)
    nn.init.dirac_(module.weight).data *= factor
    return module


def saved(path, factor, shape=SHAPE):
    edgepack.save(Model(times(factor), [shape], "model"), path)
    return path


def deploy(site, model, **options):
    return edgepack.deploy(model, "host", runs=1, **site.keywords(), **options)


def factors(site):
    """What the board's program and the one before it multiply by, when a user runs them."""
    np.save("ones.npy", np.ones(SHAPE, np.float32))
    found = []
    for program in filter(Path.exists, (Path(site.directory, link) for link in ("run", "previous"))):
        subprocess.run([program, "--input=ones.npy", "--output=y.npy"], check=True, capture_output=True)
        found.append(np.load("y.npy").mean())
    assert len(list(Path(site.directory).glob("versions/*"))) == len(found)
    return found


def test_trials_leave_the_program_and_its_rollback(site, capsys):
    Path("net.py").write_text(NET)
    code = {"model": "net.py:Net", "shape": SHAPE}
    assert deploy(site, **code).not_deployed == "its weights are random"
    assert factors(site) == []
    for factor in (2, 3):
        torch.save(times(factor).state_dict(), f"{factor}.pt")
        assert deploy(site, **code, weights=f"{factor}.pt").deployed_to == f"{site.directory}/run"
    Path("other").mkdir()
    Path("other/net.py").write_text(NET)
    trials = {
        "weights are random": code,
        "sample model": {"model": None},
        "another file": {"model": "other/net.py:Net", "shape": SHAPE, "weights": "2.pt"},
        "other input or output shapes": {"model": "net.py:Net", "shape": (1, 1, 2, 2), "weights": "3.pt"},
    }
    for reason, options in trials.items():
        record = deploy(site, **options)
        assert record.deployed_to is None and reason in record.not_deployed
        assert "Add --replace" in capsys.readouterr().err
    assert deploy(site, **code, weights="2.pt", replace=False).deployed_to is None
    assert factors(site) == [3, 2]
    site.assert_clean()


def test_another_model_goes_live_on_request_and_a_rollback_restores_the_first(site):
    deploy(site, saved("a/model.epk", 2))
    deploy(site, saved("b/model.epk", 3))
    assert factors(site) == [2]
    deploy(site, "b/model.epk", replace=True)
    assert factors(site) == [3, 2]
    edgepack.rollback(**site.keywords())
    deploy(site, "b/model.epk")
    assert factors(site) == [2, 3]
    deploy(site, saved("b/../a/model.epk", 4))
    assert factors(site) == [4, 2]
    with pytest.raises(EdgepackError, match="--replace needs a board"):
        edgepack.deploy("a/model.epk", "host", replace=True)


def test_a_module_is_known_by_its_layers(site):
    for module in (times(2), times(3), times(4, kernel=3)):
        deploy(site, module, example_input=torch.ones(SHAPE))
    assert factors(site) == [3, 2]


def first_release_store(site):
    """As the first release leaves it after two deployments: no origins, and these keys in bundle.json."""
    root = Path(site.directory)
    for link, factor in (("previous", 2), ("run", 3)):
        program = edgepack.build(saved("model.epk", factor), "host", "built", library=False).program
        manifest = json.loads(Path("built/bundle.json").read_text())
        keys = """version model random_weights board isa core input_shapes output_shapes macs parameters
            weight_bytes working_bytes traced sha256 kernels"""
        version = root / "versions" / checksum(program)
        version.mkdir(parents=True)
        program.rename(version / "run")
        (version / "bundle.json").write_text(json.dumps({key: manifest[key] for key in keys.split()}))
        (root / link).symlink_to(f"versions/{version.name}/run")
    (root / "edgepack-directory-v1").touch()


def test_a_deployment_without_origins_is_kept_rolled_back_and_updated(site):
    first_release_store(site)
    edgepack.save(Model(times(5, kernel=3), [SHAPE], "model"), "stranger.epk")
    assert deploy(site, "stranger.epk").not_deployed
    assert factors(site) == [3, 2]
    assert edgepack.rollback(**site.keywords())[site.server.host].model == "model"
    assert factors(site) == [2, 3]
    deploy(site, saved("model.epk", 4))
    assert factors(site) == [4, 2]


def test_optimize_times_its_candidates_on_the_board_and_deploys_nothing(site, tmp_path):
    data = toys.write_npz(tmp_path / "toy.npz", 600)
    result = optimize_with_frontier(
        toys.trained(), "host", data=data, max_drop=5, points=1, **site.keywords()
    )
    assert result.frontier.timing == "measured" and result.point.ms <= result.frontier.points[0].ms
    assert not Path(site.directory, "current").exists()
