"""Data that would be misread is refused with its cause, and data that is merely different is not."""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from torch.utils.data import Dataset, TensorDataset

import edgepack
from edgepack import EdgepackError
from edgepack.cli import main
from edgepack.models.inputs import read_inputs
from edgepack.models.model import Model
from edgepack.models.preprocessing import CONVENTIONS
from edgepack.training.data import open_data
from tests.training import toys

PIXELS, LABELS = toys.pictures(200)
INPUTS = toys.as_inputs(PIXELS)
COMMANDS = {
    "eval": edgepack.evaluate,
    "train": edgepack.train,
    "compress": lambda model, data, **more: edgepack.compress(model, data=data, flops=0.6, **more),
}


@pytest.fixture
def npz(tmp_path):
    def write(x=PIXELS, y=LABELS):
        np.savez(tmp_path / "d.npz", x=x, **({} if y is None else {"y": y}))
        return tmp_path / "d.npz"

    return write


def unknown(folded=False):
    """Trained on [0, 1], and silent about it. Exporters fold the batch norms away."""
    module = toys.trained()
    for place in (0, 3, 6) if folded else ():
        module[place], module[place + 1] = fuse_conv_bn_eval(module[place], module[place + 1]), nn.Identity()
    return Model(module, [toys.SHAPE])


def refusal(arguments, capsys):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert stop.value.code == 1
    return capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_preprocessing_is_not_guessed(command, npz, tmp_path):
    for data in (npz(), toys.write_folder(tmp_path / "pictures", 8)):
        with pytest.raises(EdgepackError, match=r"--mean 0\.5 --std 0\.5"):
            COMMANDS[command](unknown(), data)


def test_the_options_state_it_in_full_or_not_at_all(npz, tmp_path, capsys):
    edgepack.save(unknown(), tmp_path / "m.epk")
    command = ["eval", str(tmp_path / "m.epk"), f"--data={npz()}", "--json"]
    for partial in ("--resize=8", "--classes=a,b,c,d", "--mean=0", "--std=1"):
        assert "--mean 0 --std 1/255" in refusal([*command, partial], capsys)
    assert "divide" in refusal([*command, "--mean=127.5", "--std=127.5"], capsys)
    toys.command([*command, "--mean=[0, 0, 0]", "--std=255/255"])
    assert json.loads(capsys.readouterr().out)["top1"] == pytest.approx(toys.accuracy(toys.trained(), 200, 0))


def test_only_training_from_random_weights_chooses_and_stores(npz):
    random = Model(toys.network(), [toys.SHAPE], random_weights=True)
    assert Model.of(COMMANDS["compress"](random, npz())).preprocessing.mean is None
    assert Model.of(edgepack.train(unknown(), npz(), from_scratch=True)).preprocessing.std == (1,)
    with pytest.raises(EdgepackError, match="does not say"):
        edgepack.train(random, npz(), teacher=unknown())
    student = edgepack.train(random, npz(), teacher=toys.trained(), preprocessing={"resize": 8})
    assert Model.of(student).preprocessing.resize == 8


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("labels", [LABELS, None], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize(
    "model", [toys.trained, unknown, lambda: unknown(True)], ids=["stated", "not", "folded"]
)
def test_floats_from_0_to_255(command, labels, model, npz):
    with pytest.raises(EdgepackError, match=r"from \d+ to 2\d\d"):
        COMMANDS[command](model(), npz(255 * INPUTS.numpy(), labels))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_mean_and_std_are_told_from_the_right_ones(command, npz):
    with pytest.raises(EdgepackError, match="--mean 0 --std 1 fits"):
        COMMANDS[command](unknown(), npz(), preprocessing={"mean": 0.5, "std": 0.5})


def test_classes_in_another_order(npz):
    for labels in ((LABELS + 1) % 4, np.array([1, 0, 2, 3])[LABELS]):
        with pytest.raises(EdgepackError, match="another order"):
            edgepack.evaluate(toys.trained(), npz(y=labels))
    assert edgepack.evaluate(toys.trained(), npz(y=labels), trust_data=True).top1 == pytest.approx(
        0.5, abs=0.06
    )
    with pytest.raises(EdgepackError, match=r"chance is 25\.0%"):
        COMMANDS["compress"](toys.trained(), npz(y=np.random.default_rng(0).permutation(LABELS)))


def test_training_may_bring_new_classes_in_a_new_domain(npz):
    data = npz(PIXELS // 3, (LABELS + 1) % 4)
    assert (
        edgepack.evaluate(edgepack.train(toys.trained(), data, epochs=10, batch_size=16, lr=0.03), data).top1
        > 0.7
    )


def test_a_short_run_leaves_batch_norms_that_know_the_data(npz):
    module = edgepack.train(toys.network(), npz(), shape=toys.SHAPE, lr=1e-6, augment="none")
    torch.testing.assert_close(module[1].running_var, module[0](INPUTS).var((0, 2, 3)), rtol=0.2, atol=0)
    assert module[1].momentum == 0.1


@pytest.mark.parametrize("name", ["resnet20", "resnet56"])
def test_published_checkpoints_on_cifar(name, shared_data, npz):
    model = Model.of(edgepack.load(name, weights=shared_data / f"checkpoints/{name}.th"))
    exact = np.load(shared_data / "cifar10/exact-test-1000.npz")
    x, y = exact["x"], exact["y"]
    for rows in (y == 0, y == 4, slice(3)):  # All sky, all forest, and very few.
        assert open_data(npz(x[rows], y[rows]), model).whole and open_data(npz(x[rows], None), model).whole
    for mean, std in list(CONVENTIONS.values())[1:]:
        with pytest.raises(
            EdgepackError, match=r"--mean 0\.485,0\.456,0\.406 --std 0\.229,0\.224,0\.225 fits"
        ):
            edgepack.evaluate(model, npz(x, y), preprocessing={"mean": mean, "std": std})


def rescaled(factor):
    """The shipped ResNet-20, as if it had been trained on inputs this many times as large."""
    module = edgepack.load("resnet20")
    module.bn1.running_mean *= factor
    module.bn1.running_var *= factor**2
    return Model.of(module)


@pytest.mark.parametrize("factor", [1, 0.225, 0.45, 57], ids=["same", "0 to 1", "-1 to 1", "0 to 255"])
def test_a_zoo_name_lends_its_normalisation_only_to_weights_that_fit_it(factor, tmp_path):
    torch.save(rescaled(factor).module.state_dict(), tmp_path / "mine.pt")
    steps = Model.of(edgepack.load("resnet20", weights=tmp_path / "mine.pt")).preprocessing
    assert steps.normalises == (factor == 1) and len(steps.classes) == 10


def test_a_guess_that_an_earlier_release_stored_is_found_out():
    photograph = [Path(matplotlib.get_data_path(), "sample_data/grace_hopper.jpg")]
    with pytest.raises(EdgepackError, match=r"probably --mean 0\.485"):
        read_inputs(replace(rescaled(1), preprocessing=toys.UNIT), photograph)
    (right,) = read_inputs(replace(rescaled(0.225), preprocessing=toys.UNIT), photograph)
    assert 0 <= right.min() < right.max() <= 1


@pytest.mark.slow
def test_jpeg_raises_no_alarm(shared_data, tmp_path):
    with tarfile.open(shared_data / "cifar10/jpeg.tar.xz") as archive:
        archive.extractall(
            tmp_path, (entry for entry in archive if entry.name.endswith("00.jpg")), filter="data"
        )
    assert edgepack.evaluate("resnet56", tmp_path, weights=shared_data / "checkpoints/resnet56.th").top1 > 0.7


class Halving(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.rest = in_place, toys.trained()

    def forward(self, x):
        return self.rest(x.div_(2) if self.in_place else x / 2)


@pytest.mark.parametrize(
    "goal",
    [
        None,
        {"flops": 0.5},
        {"method": "basis", "params": 0.6},
        {"method": "dct", "ratio": 4},
    ],
    ids=str,
)
def test_a_forward_that_changes_its_input_gives_the_same_model(goal):
    data = TensorDataset(2 * INPUTS, torch.from_numpy(LABELS))
    settings = {"data": data, "shape": toys.SHAPE, "epochs": 1, "batch_size": 64}
    pure, in_place = (
        edgepack.compress(model, **goal, **settings)
        if goal
        else edgepack.train(model, teacher=model, **settings)
        for model in (Halving(False).eval(), Halving(True).eval())
    )
    torch.testing.assert_close(in_place(2 * INPUTS), pure(2 * INPUTS))
    assert not any(part._forward_pre_hooks for part in in_place.modules())


def test_a_checkpoint_is_keyed_by_all_that_it_depends_on(npz, tmp_path, capsys):
    def train(x=PIXELS, y=LABELS, model=None, **more):
        more = {"teacher": toys.trained(), "checkpoint": tmp_path / "c", "shape": toys.SHAPE, **more}
        edgepack.train(model or toys.network(), npz(x, y), **more)

    train()
    train()
    assert "Resuming" in capsys.readouterr().err
    y, x, teacher, other = LABELS.copy(), PIXELS.copy(), toys.trained(), toys.network()
    y[77], x[77, 3, 3, 0] = 0, x[77, 3, 3, 0] ^ 1
    teacher[4].running_mean[0] += 0.01
    other[0].weight.data.neg_()
    for change, message in [
        ({"y": y}, "data"),
        ({"x": x}, "data"),
        ({"preprocessing": {"resize": 9}}, "data"),
        ({"teacher": teacher}, "weights"),
        ({"model": other}, "student"),
        ({"loss": lambda out, y: nn.functional.cross_entropy(out, y, label_smoothing=0.3)}, "loss"),
    ]:
        with pytest.raises(EdgepackError, match=f"differs in: .*{message}"):
            train(**change)


class Noisy(Dataset):
    """Augments with a generator that nobody else can seed."""

    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return INPUTS[index] + np.random.default_rng().normal(0, 0.01), self.labels[index]


def test_a_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    def of(source):
        return open_data(source, Model.of(toys.trained())).fingerprint()

    before = of(toys.write_folder(tmp_path / "a", 40))
    root = (tmp_path / "a").rename(tmp_path / "b")
    assert of(root) == before
    (root / "flat/0003.png").rename(root / "down/9.png")  # The same pictures in the same order.
    assert of(root) != before
    y, x = LABELS.copy(), INPUTS.clone()
    y[77], x[77, 0, 0, 0] = 0, 0
    assert of(Noisy(LABELS)) == of(Noisy(LABELS)) != of(Noisy(y))
    assert of(TensorDataset(INPUTS)) == of(TensorDataset(INPUTS)) != of(TensorDataset(x))


def test_train_writes_over_none_of_its_inputs(npz, tmp_path, capsys):
    path = tmp_path / "m.epk"
    edgepack.save(toys.trained(), path)
    before = path.read_bytes()
    for arguments in ([path], ["resnet20", "--teacher", path]):
        assert "would destroy" in refusal(["train", *arguments, "--data", npz(), "-o", path], capsys)
    with pytest.raises(EdgepackError, match="would destroy"):
        edgepack.train(path, npz(), checkpoint=path)
    assert path.read_bytes() == before


def test_a_quantised_model_counts_as_trained(npz):
    small = edgepack.compress(toys.trained(), "int8", data=npz())
    with pytest.raises(EdgepackError, match="another order"):
        edgepack.evaluate(small, npz(y=(LABELS + 1) % 4))
