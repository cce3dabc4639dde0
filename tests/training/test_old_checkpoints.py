"""Runs that the releases b1a1cee and 347cf6b began go on from their checkpoints."""

import shutil
from pathlib import Path

import pytest
import torch

from edgepack import EdgepackError
from edgepack.models.model import Model
from tests.training import interrupted

each_release = pytest.mark.parametrize("release", ["b1a1cee", "347cf6b"])


def stored(release, run, folder):
    source = Path(__file__).with_name("checkpoints") / f"{release}-{run}.checkpoint"
    (folder / "data").mkdir()
    return folder / "data", Path(shutil.copy(source, folder))


@each_release
@pytest.mark.parametrize("run", ["own_classes", "defaults"])
def test_it_ends_as_an_unbroken_run_does(release, run, tmp_path, capsys):
    data, checkpoint = stored(release, run, tmp_path)
    resumed = interrupted.train(run, data, checkpoint)
    assert f"after step {interrupted.STOP} of" in capsys.readouterr().err
    unbroken = interrupted.train(run, data, None)
    assert (unbroken[0].weight - interrupted.network()[0].weight).abs().max() > 0.005
    # A bias before a batch norm has only rounding errors for a gradient, which Adam turns into whole steps.
    # So it differs from one CPU to the next, and the norm's mean with it.
    for name in unbroken.state_dict().keys() - {"0.bias", "1.running_mean"}:
        torch.testing.assert_close(resumed.state_dict()[name], unbroken.state_dict()[name], atol=1e-4, rtol=0)


@each_release
def test_a_run_with_spare_outputs_ends_without_them(release, tmp_path, capsys):
    resumed = interrupted.train("other_classes", *stored(release, "other_classes", tmp_path))
    assert f"after step {interrupted.STOP} of 36" in capsys.readouterr().err
    assert Model.of(resumed).preprocessing.classes == ("columns", "rows")
    stripes = (torch.arange(8) % 2 * 0.5 - 0.25).expand(3, 8, 8)
    assert resumed(torch.stack([stripes.mT, stripes])).argsort(1).tolist() == [[1, 0], [0, 1]]


@each_release
def test_another_runs_checkpoint_is_still_refused(release, tmp_path):
    with pytest.raises(EdgepackError, match=r"differs in: lr, .*data"):
        interrupted.train("own_classes", *stored(release, "other_classes", tmp_path), lr=0.2)
