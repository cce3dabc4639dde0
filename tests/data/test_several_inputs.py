"""`--data` for models of several inputs, and for those that take their channels last."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

import edgepack
from edgepack import EdgepackError

SHAPES = [(1, 3, 8, 8), (1, 5)]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU())
        self.side, self.fc = nn.Linear(5, 32), nn.Linear(32, 4)

    def forward(self, picture, readings):
        return self.fc(self.features(picture).mean((2, 3)) + 4 * self.side(readings))


@torch.no_grad()
def examples(module, count=60):
    """The module gets all but the first quarter right."""
    inputs = [torch.randn(count, *shape[1:]) for shape in SHAPES]
    labels = module(*inputs).argmax(1)
    labels[: count // 4] = (labels[: count // 4] + 1) % 4
    return *inputs, labels


def as_npz(folder, x0, x1, y):
    np.savez(folder / "data.npz", x0=x0, x1=x1, y=y)
    return folder / "data.npz"


class Stream(IterableDataset):
    def __init__(self, _, *tensors):
        self.tensors = tensors

    def __iter__(self):
        return (((x0, x1), y) for x0, x1, y in zip(*self.tensors, strict=True))


@pytest.mark.parametrize(
    ("source", "board"),
    [(as_npz, None), (as_npz, "host"), (lambda _, *x: TensorDataset(*x), None), (Stream, None)],
)
def test_each_input_gets_its_own_examples(source, board, tmp_path):
    module = Pair().eval()
    scores = edgepack.evaluate(module, source(tmp_path, *examples(module)), shape=SHAPES, board=board)
    assert scores.top1 == pytest.approx(0.75)


@pytest.mark.parametrize(
    "options",
    [{"flops": 0.6}, {"flops": 0.6, "epochs": 1}, {"method": "dct", "ratio": 4}, {"method": "int8"}],
)
@torch.no_grad()
def test_they_calibrate_and_fine_tune(options, tmp_path):
    module = Pair().eval()
    *inputs, labels = examples(module)
    with torch.enable_grad():
        small = edgepack.compress(module, shape=SHAPES, data=as_npz(tmp_path, *inputs, labels), **options)
    assert 0 < (small(*inputs) - module(*inputs)).norm() < 0.1 * module(*inputs).norm()


def test_a_recurrent_state_is_whole_in_each_example(tmp_path):
    class Listener(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 4, 2, batch_first=True)

        def forward(self, x, state):
            y, state = self.gru(x, state)
            return y[:, -1], state

    module, x, states = Listener().eval(), torch.randn(20, 2, 3), torch.randn(20, 2, 1, 4)
    edgepack.save(module, tmp_path / "m.epk", (x[:1], states[0]))
    labels = torch.cat([module(one[None], state)[0].argmax(1) for one, state in zip(x, states, strict=True)])
    assert edgepack.evaluate(tmp_path / "m.epk", as_npz(tmp_path, x, states, labels)).top1 == 1


def test_data_that_lacks_an_input_is_refused(tmp_path):
    module = Pair().eval()
    x0, x1, y = examples(module)
    np.savez(tmp_path / "one.npz", x=x0, y=y)
    faults = {
        tmp_path / "one.npz": "holds no x0",
        as_npz(tmp_path, x0, x1[1:], y): "more examples of one input",
        tmp_path: "a folder of pictures feeds one",
        TensorDataset(x0): "each of the 2 inputs",
    }
    for data, fault in faults.items():
        with pytest.raises(EdgepackError, match=fault):
            edgepack.evaluate(module, data, shape=SHAPES)


class Brightest(nn.Module):
    def forward(self, x):
        return x.mean((1, 2))


def test_pictures_and_arrays_reach_a_channels_last_model(tmp_path):
    labels = np.arange(30) % 3
    pixels = np.broadcast_to(np.uint8(200 * np.eye(3))[labels, None, None], (30, 6, 8, 3))
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        (tmp_path / "pictures" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(tmp_path / "pictures" / str(label) / f"{number}.png")
    np.savez(tmp_path / "bytes.npz", x=pixels, y=labels)
    np.savez(tmp_path / "floats.npz", x=pixels / np.float32(255), y=labels)
    module = nn.Sequential(Brightest(), nn.Linear(3, 3))
    module[1].weight.data, steps = 4 * torch.eye(3), {"mean": [0.1, 0.2, 0.1], "std": [1, 1, 1]}
    for data in ("pictures", "bytes.npz", "floats.npz"):
        options = {"shape": (1, 6, 8, 3), "preprocessing": steps}
        trained = edgepack.train(module, tmp_path / data, epochs=1, **options)
        assert edgepack.evaluate(trained, tmp_path / data, **options).top1 == 1
