"""Training within a budget of memory, with the result that more memory would give."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import edgepack
from edgepack import EdgepackError
from edgepack.cli import main
from edgepack.training.loop import Extension
from edgepack.util.memory import VARIABLE
from tests.training import toys

MAP_BYTES = 64 * 32 * 8 * 8 * 4
"""Of one feature map of a batch."""


class Peak(TorchDispatchMode):
    """The most bytes that the results of PyTorch's operators held at once."""

    def __init__(self):
        super().__init__()
        self.alive, self.bytes = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.nbytes >= MAP_BYTES // 32:
                self.alive[each.untyped_storage()] = each.untyped_storage().nbytes()
                self.bytes = max(self.bytes, sum(self.alive.values()))
        return result


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        layers = (nn.BatchNorm2d(32), nn.ReLU6(inplace=True), nn.Dropout2d(0.1)) if norm else (nn.SiLU(),)
        self.body = nn.Sequential(nn.Conv2d(32, 32, 1), *layers)

    def forward(self, x):
        y = self.body(x)
        return x + y * y.sigmoid()


def trained(data, maps, monkeypatch, norm):
    """With a budget of so many feature maps, and the most of them that it took."""
    torch.manual_seed(0)
    blocks = (nn.Conv2d(3, 32, 1), *(Block(norm) for _ in range(5)))
    module = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))
    monkeypatch.setenv(VARIABLE, str(maps * MAP_BYTES / 1e9))
    peak = Peak()

    class Watching(Extension):
        def after_step(self, module, step, total_steps):
            (peak.__enter__ if step == 1 else lambda: peak.__exit__(None, None, None))()

    settings = {"batch_size": 64, "optimizer": "sgd", "precision": "float32", "device": "cpu"}
    result = edgepack.train(
        module, data, shape=toys.SHAPE, preprocessing=toys.UNIT, extension=Watching(), **settings
    )
    return result, peak.bytes / MAP_BYTES


@pytest.fixture
def data(tmp_path):
    return toys.write_npz(tmp_path / "d.npz", 150)


def test_batch_norms_see_the_whole_batch_when_activations_are_recomputed(data, monkeypatch):
    (plain, much), (bounded, little) = (trained(data, maps, monkeypatch, norm=True) for maps in (1000, 8))
    assert toys.same_weights(plain, bounded)
    assert much > 25 and little < 11


def test_a_batch_is_split_where_that_changes_nothing(data, monkeypatch):
    (plain, much), (bounded, little) = (trained(data, maps, monkeypatch, norm=False) for maps in (1000, 3))
    torch.testing.assert_close(bounded.state_dict(), plain.state_dict())
    assert much > 15 and little < 3.5


def test_a_batch_too_large_to_recompute_is_split_and_its_statistics_stay_close(data, monkeypatch):
    (plain, _), (bounded, little) = (trained(data, maps, monkeypatch, norm=True) for maps in (1000, 2))
    torch.testing.assert_close(bounded[1].body[1].running_var, plain[1].body[1].running_var, rtol=0.2, atol=0)
    assert little < 3 and bounded[1].body[1].momentum == 0.1


class Greedy(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1)) + torch.empty(2**60 if self.training else 1).sum() * 0


def test_running_out_of_memory_is_explained(data, monkeypatch, capsys):
    with pytest.raises(EdgepackError, match="not enough memory"):
        edgepack.train(Greedy(192, 4), data, shape=toys.SHAPE, preprocessing=toys.UNIT)
    monkeypatch.setattr("edgepack.models.sources.open_model", lambda *_, **__: bytearray(2**60))
    with pytest.raises(SystemExit) as stop:
        main(["inspect", "resnet20"])
    assert stop.value.code == 1 and "error: there is not enough memory" in capsys.readouterr().err


def test_a_budget_that_is_no_number_is_refused(data, monkeypatch):
    monkeypatch.setenv(VARIABLE, "2GB")
    with pytest.raises(EdgepackError, match=f"{VARIABLE} is '2GB'"):
        edgepack.train(toys.trained(), data)
