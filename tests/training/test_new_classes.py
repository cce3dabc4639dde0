"""Training a classifier on other classes than its own."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import minimize
from scipy.special import log_softmax

import edgepack
from edgepack import EdgepackError
from edgepack.cli import main
from edgepack.models.model import Model
from edgepack.training import loop
from edgepack.training.logistic import logistic_regression
from edgepack.training.quantised import is_quantised_module
from tests.training import toys


def named():
    return edgepack.load(toys.trained(), preprocessing={"classes": toys.CLASSES})


def write(root, pixels, labels, names):
    """The first three quarters are the training part."""
    for number, (picture, label) in enumerate(zip(pixels, labels, strict=True)):
        home = root / ("train" if number < 0.75 * len(labels) else "test") / names[label]
        home.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(home / f"{number:04}.png")
    return root


def striped(root, count=160):
    """Two classes that the toy network's features tell apart."""
    pixels, labels = toys.pictures(count)
    return write(root, pixels, labels % 2, ("striped", "unstriped"))


def diagonals(root):
    """Two classes, each the other's mirror image, that its features do not tell apart."""
    labels, (rows, columns) = np.arange(400) % 2, np.indices((8, 8))
    random = np.random.default_rng(0)
    phases = random.uniform(0, 7, (400, 1, 1))
    waves = np.sin((rows + np.where(labels, 1, -1)[:, None, None] * columns) * 1.3 + phases)
    pixels = 128 + 15 * waves[..., None] + random.normal(0, 30, (400, 8, 8, 3))
    return write(root, pixels.clip(0, 255).astype(np.uint8), labels, ("falling", "rising"))


def test_the_regression_is_scipys():
    x, y = torch.randn(60, 5) * 7 + 3, torch.arange(60) % 3
    x[:, :3] += 9 * torch.eye(3)[y]
    variance = float(x.var(0, correction=0).mean())

    def loss(flat):
        weight, bias = flat[:15].reshape(3, 5), flat[15:]
        chosen = log_softmax(x.numpy() @ weight.T + bias, 1)[np.arange(60), y]
        return 2.0 * variance * (weight**2).sum() / 2 - chosen.sum()

    weight, _ = logistic_regression(x, y, 3, penalty=2.0)
    np.testing.assert_allclose(weight.flatten(), minimize(loss, np.zeros(18)).x[:15], atol=2e-3)


def test_the_command_gives_other_classes_a_head_and_a_program_that_names_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edgepack.save(named(), "old.epk")
    toys.command(["train", "old.epk", "--data", str(striped(tmp_path / "data")), "-o", "new.epk"])
    toys.command(["eval", "new.epk", "--data", "data", "--json"])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["top1"] >= 0.95
    new = edgepack.load("new.epk")
    assert new(torch.zeros(toys.SHAPE)).shape == (1, 2) and torch.equal(new[0].weight, named()[0].weight)
    assert Model.of(new).preprocessing.classes == ("striped", "unstriped")
    assert b"unstriped" in edgepack.build("new.epk", "host", "out", library=False).program.read_bytes()


def test_fine_tuning_is_kept_only_where_it_gains(tmp_path):
    data, settings = diagonals(tmp_path), {"trust_data": True}
    frozen = edgepack.train(named(), data, epochs=0, **settings)
    tuned = edgepack.train(named(), data, epochs=8, lr=0.03, **settings)
    scores = [edgepack.evaluate(module, data, trust_data=True).top1 for module in (frozen, tuned)]
    assert scores[0] < 0.75 and scores[1] > 0.9
    # Mirror images swap these classes, so that training on them teaches nothing.
    assert toys.same_weights(
        edgepack.train(named(), data, epochs=2, augment="crop-flip", trust_data=True), frozen
    )


def test_the_test_part_has_no_say(tmp_path):
    first = edgepack.train(named(), diagonals(tmp_path), epochs=1, trust_data=True)
    for old, new in (("rising", "spare"), ("falling", "rising"), ("spare", "falling")):
        shutil.move(tmp_path / "test" / old, tmp_path / "test" / new)
    assert toys.same_weights(edgepack.train(named(), tmp_path, epochs=1, trust_data=True), first)


def test_an_interrupted_fine_tuning_resumes(tmp_path, monkeypatch, capsys):
    data, settings = diagonals(tmp_path / "data"), {"augment": "crop", "epochs": 6, "lr": 0.03}
    write_checkpoint = loop.write_checkpoint

    def interrupt(path, run, state):
        if state["step"] == 20:
            write_checkpoint(path, run, state)
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setitem(loop.fit.__kwdefaults__, "checkpoint_seconds", 0)
        patch.setattr(loop, "write_checkpoint", interrupt)
        edgepack.train(named(), data, checkpoint=tmp_path / "c", **settings)
    resumed = edgepack.train(named(), data, checkpoint=tmp_path / "c", **settings)
    assert "after step 20 of 90" in capsys.readouterr().err
    assert toys.same_weights(resumed, edgepack.train(named(), data, **settings))


def test_more_classes_than_outputs_for_a_quantised_model(tmp_path):
    pixels, labels = toys.pictures(240)
    pixels[::5], labels[::5] = 0, 4
    data = write(tmp_path, pixels, labels, ("a", "b", "c", "d", "night"))
    small = edgepack.compress(named(), "int8", data=toys.write_npz(tmp_path / "old.npz", 64))
    new = edgepack.train(small, data, epochs=1, trust_data=True)
    assert is_quantised_module(new) and edgepack.evaluate(new, data, trust_data=True).top1 > 0.9


def wide():
    """With four outputs that mean something, after eight that do not."""
    module = toys.trained()
    head = module[-1]
    head.weight.data, head.bias.data = (
        torch.cat([each * 0, each * 0, each]) for each in (head.weight, head.bias)
    )
    return Model(module, [toys.SHAPE], preprocessing=toys.UNIT)


def test_numbered_labels_of_other_classes_get_a_head(tmp_path):
    new = edgepack.train(wide(), toys.write_npz(tmp_path / "d.npz", 200), epochs=0)
    assert new(torch.zeros(toys.SHAPE)).shape == (1, 4) and toys.accuracy(new) > 0.9


def test_folders_of_a_few_of_its_classes_leave_only_those(tmp_path):
    model = edgepack.load(wide(), preprocessing={"classes": [*"stuvwxyz", *toys.CLASSES]})
    new = edgepack.train(model, toys.write_folder(tmp_path, 200), epochs=0)
    assert Model.of(new).preprocessing.classes == toys.CLASSES and toys.accuracy(new) > 0.9


def test_its_own_classes_under_other_names_keep_the_head(tmp_path):
    new = edgepack.train(named(), toys.write_folder(tmp_path, 80, names="abcd"), epochs=0)
    assert toys.same_weights(new, named()) and Model.of(new).preprocessing.classes == tuple("abcd")


def test_random_weights_get_a_head_and_enough_steps(tmp_path):
    data = striped(tmp_path, 80)
    new = edgepack.train(named(), data, from_scratch=True)
    assert new(torch.zeros(toys.SHAPE)).shape == (1, 2) and edgepack.evaluate(new, data).top1 >= 0.85


def test_kept_classes_are_trained_on_their_own_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    edgepack.save(named(), "old.epk")
    toys.write_folder(tmp_path / "data", 80)
    toys.command(
        [
            "train",
            "old.epk",
            "--keep-classes",
            "3,0",
            "--teacher",
            "old.epk",
            "--data",
            "data",
            "-o",
            "new.epk",
        ]
    )
    assert Model.of(edgepack.load("new.epk")).preprocessing.classes == ("flat", "across")
    assert edgepack.evaluate("new.epk", "data").examples < 10


def test_a_result_near_chance_is_an_error_and_no_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edgepack.save(named(), "old.epk")
    write(tmp_path / "data", toys.pictures(200)[0], np.random.default_rng(0).integers(0, 3, 200), "xyz")
    with pytest.raises(SystemExit) as stop:
        main(["train", "old.epk", "--data", "data", "--epochs", "1", "-o", "new.epk"])
    assert stop.value.code == 1 and "where guessing scores" in capsys.readouterr().err
    assert not list(tmp_path.glob("new.*"))


def test_a_run_that_wrecks_a_model_is_an_error(tmp_path):
    with pytest.raises(EdgepackError, match="where guessing scores"):
        edgepack.train(named(), toys.write_npz(tmp_path / "d.npz", 640), optimizer="adam", lr=30.0)
