"""Programs that carry DCT streams, against the modules that Python decodes from the same streams."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack.graph.packed import packed_form
from edgepack.models.sources import open_model
from edgepack.nn import BasisConv2d
from tests.kernels.harness import BOARDS_AND_SEEDS, Built, check_int8
from tests.training import toys

SHAPE = (1, 3, 14, 14)


def network(rng):
    """Every layout of panels: ragged, grouped, depthwise, factorised, Winograd's and a dense layer's."""
    a, b = rng.choice([24, 29, 32]), rng.choice([48, 64])
    return nn.Sequential(
        *(
            nn.Conv2d(3, a, 3, padding=1),
            nn.BatchNorm2d(a),
            nn.ReLU(),
            nn.Conv2d(a, b, 3, padding=1),
            nn.ReLU(),
        ),
        *(edgepack.nn.LowRankConv2d(b, b, 3, padding=1, rank=rng.choice([20, 32])), nn.ReLU()),
        *(nn.Conv2d(b, b, 3, 2, groups=2), nn.ReLU(), nn.Conv2d(b, b, 5, padding=2, groups=b)),
        *(nn.Conv2d(b, 90, 1), nn.ReLU(), nn.Flatten(), nn.Linear(90 * 36, 10)),
    ).eval()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_the_program_decodes_what_python_does(board, seed, int8):
    rng = random.Random(seed + int8)
    dense = network(rng)
    dense[3].weight.data[5] = 0
    model = edgepack.compress(dense, "int8", plain=True, shape=SHAPE) if int8 else dense
    module = edgepack.compress(
        model, "dct", ratio=8, centres=4 * ((seed + int8) % 2), plain=True, shape=SHAPE
    )
    built, x = Built(board, module, [SHAPE], seed), torch.randn(SHAPE)
    assert built.program.weight_bytes < 4 * sum(p.numel() for p in dense.parameters()) / 6
    expected = module(x).detach().numpy()
    for threads in (1, 3):
        (found,) = built.run([x], threads).outputs
        np.testing.assert_allclose(
            found, expected, rtol=0, atol=(1e-6 if int8 else 1e-4) * abs(expected).max()
        )


def test_the_library_decodes_too(tmp_path):
    module = edgepack.compress(network(random.Random(0)), "dct", ratio=8, plain=True, shape=SHAPE)
    bundle, x = edgepack.build(module, "host", tmp_path), torch.randn(SHAPE)
    assert (tmp_path / bundle.manifest.library).stat().st_size < 1.2 * bundle.program.stat().st_size
    from edgepack.runtime.edgepack_model import Model

    with Model(library=tmp_path / bundle.manifest.library) as model:
        np.testing.assert_allclose(model(x.numpy()), module(x).detach(), atol=1e-5)


@pytest.mark.parametrize("int8", [False, True])
def test_a_packed_model_that_is_trained_stays_packed_and_learns(int8, tmp_path):
    data = toys.write_npz(tmp_path / "toy.npz", 640)
    model = edgepack.compress(toys.trained(), "int8", data=data) if int8 else toys.trained()
    packed = edgepack.compress(model, "dct", ratio=6, plain=True)
    x, y = toys.pictures(640)
    swapped = TensorDataset(toys.as_inputs(x), torch.from_numpy(3 - y))
    trained = edgepack.train(packed, swapped, epochs=6, batch_size=32, lr=0.02, trust_data=True)
    graphs = []
    for name, module in (("before", packed), ("after", trained)):
        edgepack.save(module, tmp_path / f"{name}.epk")
        graphs.append(open_model(tmp_path / f"{name}.epk").graph)
    assert (tmp_path / "after.epk").stat().st_size < 1.15 * (tmp_path / "before.epk").stat().st_size
    before, after = ([p for t in g.tensors.values() if (p := packed_form(g, t.numpy()))] for g in graphs)
    assert len(before) == len(after) == 4
    assert all(not new.qvalues[old.qvalues == 0].any() for old, new in zip(before, after, strict=True))
    assert (edgepack.load(tmp_path / "after.epk")(toys.as_inputs(x)).argmax(1).numpy() == 3 - y).mean() > 0.9


@pytest.mark.parametrize("epochs", [0, 2])
def test_a_density_is_reached(epochs, tmp_path):
    data = toys.write_npz(tmp_path / "toy.npz", 640)
    module = edgepack.compress(
        toys.trained(), "dct", ratio=4, density=0.05, data=data, epochs=epochs, batch_size=32
    )
    graph = open_model(module).graph
    assert 0.04 < packed_form(graph, graph.tensors["6.weight"].numpy()).qvalues.bool().float().mean() <= 0.05
    assert not epochs or toys.accuracy(module) > 0.9


@pytest.mark.parametrize(("board", "seed"), BOARDS_AND_SEEDS)
def test_an_int8_basis_is_stored_once_however_its_layers_read_it(board, seed):
    layers, basis = [], None
    for depth in (96, 84, 72, 60, 52):
        layer = BasisConv2d(2 * depth, 8, 3, padding=1, splits=2, basis_size=48, basis=basis)
        layers, basis = [*layers, (layer, (1, 2 * depth, 5, 6))], layer.basis
    built = check_int8(board, layers, seed, threads=(2,))
    others = sum(2 * 48 * 8 + 2000 for _ in layers)
    assert built.program.weight_bytes < 1.3 * basis.numel() + others < built.program.unpacked_bytes / 2
