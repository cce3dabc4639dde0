"""Each task's score and its interval, against its definition and the bootstrap."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack.data.datasets import dataset_samples
from edgepack.models.model import Model
from edgepack.tasks.maps import Segmentation
from edgepack.tasks.scores import Score
from edgepack.tasks.task import Task
from edgepack.tasks.values import Embedding, Picture, Regression
from edgepack.training.evaluation import predictions, score_of, task_of


def confidence(outputs, targets):
    return outputs.softmax(1).gather(1, targets[:, None]).mean()


def mean_overlap(found, true):
    found, true = found[true >= 0], true[true >= 0]
    return np.mean(
        [((found == c) & (true == c)).sum() / ((found == c) | (true == c)).sum() for c in true.unique()]
    )


def test_the_interval_of_two_classifiers_covers_the_truth():
    """Even where the loss is so rare that most samples show none of it."""
    generator, baseline = np.random.default_rng(0), Score("top1", 400, np.ones(400))
    for loss in (0.002, 0.01, 0.1):
        draws = (Score("top1", 400, 1.0 * (generator.random(400) > loss), 1 / 400) for _ in range(500))
        found = [draw.interval(baseline) for draw in draws]
        assert np.mean([each.low <= -loss <= each.high for each in found]) >= 0.93
        assert np.mean([each.high - each.low for each in found]) < 4.2 * np.sqrt(loss / 400) + 0.013


@pytest.mark.parametrize("measure", ["top1", "miou", "psnr", "metric"])
def test_an_interval_is_centred_on_the_score_and_as_wide_as_the_bootstraps(measure):
    x = torch.randn(1500, 4, 3) * torch.rand(1500, 1, 1)
    x = x if measure in ("miou", "psnr") else x[..., 0]
    y = x + 0.4 * x * torch.randn(x.shape)
    y = y if measure == "psnr" else y.argmax(1)
    if measure == "miou":
        y[::2, 1:] = -100
    samples, model = (
        dataset_samples("", TensorDataset(x, y), x.shape[1:]),
        Model(nn.Identity(), [x[:1].shape]),
    )
    task = task_of(model, samples, confidence if measure == "metric" else None)
    found = score_of(task, predictions(model.module, samples), samples).interval()
    of_rows = {
        "top1": lambda rows: (x[rows].argmax(1) == y[rows]).double().mean().item(),
        "miou": lambda rows: mean_overlap(x[rows].argmax(1), y[rows]),
        "psnr": lambda rows: -10 * (x[rows] - y[rows]).square().mean().log10().item(),
        "metric": lambda rows: confidence(x[rows], y[rows]).item(),
    }[measure]
    assert (found.name, found.value) == (measure, pytest.approx(of_rows(np.arange(1500)), rel=1e-5))
    low, high = stats.bootstrap(
        [np.arange(1500)], of_rows, n_resamples=400, method="basic", rng=0
    ).confidence_interval
    assert found.high - found.low == pytest.approx(high - low, rel=0.3)


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
@pytest.mark.parametrize("width", [1, 3])
def test_a_logit_for_each_class_is_scored_and_trained_as_a_yes_or_no(last, width, tmp_path):
    x = torch.randn(600, 4)
    layer = nn.Linear(4, width)
    layer.weight.data *= 20
    module = nn.Sequential(layer, last)
    y = (layer(x).detach() + torch.randn(600, width) > 0).long()
    np.savez(tmp_path / "d.npz", x=x, y=y.squeeze(1))
    scores = edgepack.evaluate(module, tmp_path / "d.npz", example_input=x[:1])
    assert scores.psnr is None
    assert scores.top1 == pytest.approx(((layer(x) > 0) == y).double().mean().item())
    trained = edgepack.train(module, tmp_path / "d.npz", example_input=x[:1], epochs=20, lr=0.05)
    assert edgepack.evaluate(trained, tmp_path / "d.npz").top1 > scores.top1 - 0.05


def test_coordinates_and_embeddings_are_scored_by_their_own_error():
    true = torch.randn(200, 2) * torch.tensor([100.0, 1.0]) + 500
    found = true + 0.05 * true.std(0) * torch.randn(200, 2)
    data, settings = TensorDataset(found, true), {"example_input": true[:1], "trust_data": True}
    scores = edgepack.evaluate(nn.Identity(), data, preprocessing={"task": "regress"}, **settings)
    assert scores.value == scores.error == pytest.approx(0.05, rel=0.1)
    scores = edgepack.evaluate(nn.Identity(), data, preprocessing={"task": "embed"}, **settings)
    assert scores.value == pytest.approx(F.cosine_similarity(found, true).mean().item())


def lost(task, outputs, originals, targets=None):
    """In the task's points: on the targets, or estimated without them."""
    sides = [task.answers(side) for side in (outputs, originals)]
    if targets is None:
        ours, theirs = (task.estimate(side, sides[1]) for side in sides)
    else:
        ours, theirs = (task.score(zip(side, targets, strict=True), len(targets)) for side in sides)
    return ours.drop_from(theirs)


@pytest.mark.parametrize("noise", [0.5, 2.0])
def test_a_segmenters_loss_is_estimated_from_its_own_doubt(noise):
    logits = 6 * torch.randn(60, 5, 24, 24) + torch.arange(5.0).view(5, 1, 1)
    masks = torch.distributions.Categorical(logits=logits.movedim(1, 3)).sample()
    task, changed = Segmentation(5), logits + noise * torch.randn_like(logits)
    true, estimated = lost(task, changed, logits, masks), lost(task, changed, logits)
    disagreement = 100 * (1 - mean_overlap(changed.argmax(1), logits.argmax(1)))
    assert true.low < estimated.value < true.high < 0.6 * disagreement


@pytest.mark.parametrize("noise", [0.003, 0.03])
def test_a_denoisers_loss_is_bounded_in_decibels(noise):
    clean = torch.rand(40, 3, 16, 16)
    noisy, denoised = (clean + spread * torch.randn_like(clean) for spread in (0.1, 0.02))
    task, changed = Picture.restoring(noisy, denoised, 1.0), denoised + noise * torch.randn_like(clean)
    true, estimated = lost(task, changed, denoised, clean), lost(task, changed, denoised)
    assert true.value == pytest.approx(10 * np.log10(1 + (noise / 0.02) ** 2), abs=0.05)
    assert true.value < estimated.high < 2 * true.value


def test_coordinates_lose_no_more_than_they_move():
    true = 300 + 20 * torch.randn(300, 4)
    found = true + torch.randn_like(true)
    changed = found + 2 * torch.randn_like(true)
    estimated = lost(Regression(), changed, found)
    assert lost(Regression(), changed, found, true).value < estimated.value == pytest.approx(10, rel=0.1)
    assert lost(Embedding(), changed, found).value < 0.01


def test_keypoints_do_not_drown_the_scores_of_an_unknown_head():
    pixels, scores = 300 * torch.rand(8, 10, 50), torch.rand(8, 3, 50)
    joined = [torch.cat([pixels[:, :4], factor * scores, pixels[:, 4:]], 1) for factor in (0.8, 1)]
    assert lost(Task(), *joined).value == pytest.approx(20)
