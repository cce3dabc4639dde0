import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack import EdgepackError
from edgepack.models.model import Model
from edgepack.tasks.classes import Classification
from edgepack.training.loop import Extension
from edgepack.training.muon import orthogonalise
from tests.training import toys

ENVIRONMENT = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}

# torchrun would listen on every interface. It shares a store that its process already has on the same port.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def npz(tmp_path_factory):
    return toys.write_npz(tmp_path_factory.mktemp("data") / "toy.npz", 640)


def train(data, module=None, **arguments):
    arguments = {"batch_size": 32, "device": "cpu", **arguments}
    return edgepack.train(toys.network() if module is None else module, data, shape=toys.SHAPE, **arguments)


@pytest.mark.parametrize("optimizer", ["muon", "sgd", "adam"])
def test_it_learns(optimizer, npz):
    assert toys.accuracy(train(npz, from_scratch=True, epochs=5, optimizer=optimizer)) > 0.85


def test_it_is_seeded_and_leaves_the_callers_model(npz):
    module = toys.network()
    first, again, other = (train(npz, module, seed=seed) for seed in (1, 1, 2))
    assert toys.same_weights(first, again) and not toys.same_weights(first, other)
    assert toys.same_weights(module, toys.network())


def test_a_teacher_alone_teaches_without_labels(tmp_path):
    np.savez(tmp_path / "x.npz", x=toys.pictures(640)[0])
    assert (
        toys.accuracy(train(tmp_path / "x.npz", teacher=toys.trained(), from_scratch=True, epochs=4)) > 0.85
    )
    with pytest.raises(EdgepackError, match="no labels"):
        train(tmp_path / "x.npz")


def test_distillation_is_hintons_where_the_teacher_is_right():
    student, teacher = torch.tensor([[0.0, 0], [5, 1]]), torch.tensor([[2 * np.log(3), 0], [0, 9]])
    divergence = 0.75 * np.log(0.75 / 0.5) + 0.25 * np.log(0.25 / 0.5)
    assert Classification().distillation(student, teacher, 2.0, torch.tensor([0, 0])) == pytest.approx(
        4 * divergence / 2
    )


def test_muon_keeps_the_singular_vectors_and_levels_the_values():
    matrix = torch.randn(30, 12, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 0, 12)
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    torch.testing.assert_close(u.T @ orthogonalise(matrix) @ vh.T, torch.eye(12), atol=0.35, rtol=0)


def test_a_users_loss_and_metric_on_pictures(capsys):
    x = toys.as_inputs(toys.pictures(200)[0])
    data, calls = TensorDataset(x, 1 - x), []

    def loss(outputs, targets):
        calls.append(len(targets))
        return (outputs - targets).abs().mean()

    def metric(outputs, targets):
        return -(outputs - targets).abs().mean()

    torch.manual_seed(0)
    module = train(data, nn.Conv2d(3, 3, 1), loss=loss, metric=metric, epochs=40, optimizer="adam", lr=0.1)
    assert len(calls) == 40 * 5 and "metric -0.0" in capsys.readouterr().err
    with torch.no_grad():
        data = (data, data)
        assert edgepack.evaluate(module, data, metric=metric).metric == pytest.approx(
            metric(module(x), 1 - x).item(), rel=1e-4
        )
        psnr = -10 * (module(x) - (1 - x)).square().mean().log10().item()
    assert edgepack.evaluate(module, data).psnr == pytest.approx(psnr, abs=1e-3) and psnr > 25


def test_scores_match_a_count_by_hand():
    scores = torch.randn(300, 9, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(300) % 9
    places = (scores > scores.gather(1, labels[:, None])).sum(1)
    result = edgepack.evaluate(
        nn.ReLU6(), TensorDataset(scores / 2 + 3, labels), shape=(1, 9), trust_data=True
    )
    assert (result.top1, result.top5) == pytest.approx([int((places < k).sum()) / 300 for k in (1, 5)])


def test_a_method_adds_a_loss_a_hook_and_parameter_groups(npz):
    class Method(Extension):
        def __init__(self):
            super().__init__()
            self.gate, self.steps = nn.Parameter(torch.zeros(())), []

        def parameter_groups(self, module):
            own = {"params": [self.gate], "optimizer": "adam", "lr": 0.01, "scheduled": False}
            return [own, {"params": module[0].parameters(), "lr": 0.0}]

        def loss(self, module, inputs, outputs):
            return -self.gate

        def after_step(self, module, step, total_steps):
            self.steps.append((step, total_steps))
            module[3].weight[0] = 0

    method = Method()
    module = train(npz, extension=method)
    assert method.steps == [(step, 18) for step in range(1, 19)]
    assert method.gate.item() == pytest.approx(18 * 0.01, rel=1e-4)  # Adam moves by its rate each step.
    assert torch.equal(module[0].weight, toys.network()[0].weight) and not module[3].weight[0].any()


def test_training_names_the_classes_and_ends_the_random_label(tmp_path):
    random = Model(toys.network(), [toys.SHAPE], random_weights=True)
    edgepack.save(train(toys.write_folder(tmp_path / "data", 20), random), tmp_path / "m.epk")
    loaded = Model.of(edgepack.load(tmp_path / "m.epk"))
    assert loaded.preprocessing.classes == toys.CLASSES and not loaded.random_weights


def test_divergence_and_foreign_checkpoints_are_explained(npz, tmp_path):
    with pytest.raises(EdgepackError, match="lower the learning rate"):
        train(npz, optimizer="sgd", lr=1e30)
    train(npz, checkpoint=tmp_path / "c")
    with pytest.raises(EdgepackError, match="differs in: epochs, weights"):
        train(npz, toys.network(seed=1), checkpoint=tmp_path / "c", epochs=2)
    with pytest.raises(EdgepackError, match="differs in: data"):
        train(toys.write_npz(tmp_path / "other.npz", 640, seed=1), checkpoint=tmp_path / "c")
    (tmp_path / "c").write_bytes((tmp_path / "c").read_bytes()[:999])
    with pytest.raises(EdgepackError, match="damaged"):
        train(npz, checkpoint=tmp_path / "c")


def test_a_run_killed_mid_epoch_resumes_to_the_same_weights(npz, tmp_path, capsys):
    script = f"""
        import os, signal
        from pathlib import Path
        from edgepack.models.model import Model
        from edgepack.tasks.classes import Classification
        from edgepack.training.data import open_data
        from edgepack.training.loop import Extension, Recipe, fit
        from tests.training import toys

        class Kill(Extension):
            def after_step(self, module, step, total_steps):
                if step == 25:
                    os.kill(os.getpid(), signal.SIGKILL)

        module = toys.network()
        data = open_data({str(npz)!r}, Model(module, [toys.SHAPE]), trains=True)
        recipe = Recipe(epochs=2, batch_size=32)
        saving = dict(checkpoint=Path("c"), checkpoint_seconds=0)
        fit(module, data.train, recipe, Classification(), extension=Kill(), device="cpu", **saving)
    """
    child = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, env=ENVIRONMENT)
    assert child.returncode == -signal.SIGKILL
    resumed = train(npz, epochs=2, checkpoint=tmp_path / "c", extension=type("Kill", (Extension,), {})())
    assert "after step 24 of 36" in capsys.readouterr().err
    assert toys.same_weights(resumed, train(npz, epochs=2))


def test_two_processes_under_torchrun_match_one(npz, tmp_path):
    torch.manual_seed(0)
    # No batch norm, dropout or augmentation: then only the order of sums differs.
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 4))
    edgepack.save(
        Model(module, [toys.SHAPE], preprocessing=toys.UNIT).labelled_module(), tmp_path / "start.epk"
    )
    settings = {"optimizer": "sgd", "augment": "none", "precision": "float32", "lr": 0.05, "device": "cpu"}
    command = [sys.executable, "-c", TORCHRUN, "-m", "edgepack", "train", "start.epk", "-o", "two.epk"]
    command += [f"--data={npz}", "--batch-size=32", *(f"--{key}={value}" for key, value in settings.items())]
    done = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Wrote two.epk") == 1
    one, two = train(npz, module, **settings).state_dict(), edgepack.load(tmp_path / "two.epk").state_dict()
    assert (one["0.weight"] - module[0].weight).abs().max() > 1e-3
    torch.testing.assert_close(two, one, atol=1e-5, rtol=0)


@pytest.mark.parametrize("board", ["host", pytest.param("pi4", marks=pytest.mark.slow)])
def test_the_compiled_program_scores_as_pytorch_does(board, npz, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = edgepack.compress(toys.trained(), shape=(3, 3, 8, 8), flops=0.6)
    expected, compiled = (edgepack.evaluate(module, npz, limit=100, board=name) for name in (None, board))
    assert (compiled.examples, compiled.top1) == (100, expected.top1)
    assert compiled.loss == pytest.approx(expected.loss, rel=1e-4)


def test_pictures_are_mirrored_unless_that_swaps_classes(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(400) % 2
    ramps = np.where(labels, 1, -1)[:, None, None, None] * np.linspace(-50, 50, 8)[:, None]
    pixels = (128 + ramps + random.normal(0, 15, (400, 8, 8, 3))).astype(np.uint8)
    np.savez(tmp_path / "sideways.npz", x=pixels, y=labels)
    np.savez(tmp_path / "upright.npz", x=pixels.swapaxes(1, 2), y=labels)
    sideways = train(tmp_path / "sideways.npz", epochs=3, from_scratch=True)
    assert edgepack.evaluate(sideways, tmp_path / "sideways.npz").top1 > 0.95
    upright = (train(tmp_path / "upright.npz", **given) for given in ({}, {"augment": "crop-flip"}))
    assert toys.same_weights(*upright)
