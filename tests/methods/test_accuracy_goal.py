import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.utils.data import TensorDataset

from edgepack import EdgepackError
from edgepack.compression import compress_with_plan
from edgepack.methods.comparison import Marks, marks
from edgepack.training.datasets import dataset_samples
from edgepack.training.evaluation import score
from tests.training import toys


def examples(count, seed):
    pixels, labels = toys.pictures(count, seed)
    return TensorDataset(toys.as_inputs(pixels), torch.from_numpy(labels))


def confidence(outputs, targets):
    return outputs.softmax(1).gather(1, targets[:, None]).mean()


def steered(held_out, accuracy="lossless", **arguments):
    data = (examples(128, 1), held_out)
    return compress_with_plan(toys.trained(), accuracy=accuracy, data=data, samples=64, **arguments)


@pytest.mark.parametrize("metric", [None, confidence])
def test_too_few_examples_are_refused_with_the_number_needed(metric):
    with pytest.raises(EdgepackError, match=r"at least 800 held-out examples.*has 20 in all"):
        steered(examples(20, 2), metric=metric)
    with pytest.raises(EdgepackError, match="at least 160 held-out"):
        steered(examples(159, 2), metric=metric, tolerance=0.05)
    assert steered(examples(160, 2), metric=metric, tolerance=0.05).difference.examples == 80


@pytest.mark.parametrize(
    ("accuracy", "settings"),
    [
        ("lossless", {}),
        (0.85, {}),
        (0.85, {"epochs": 1}),
        (0.85, {"method": "basis", "epochs": 1, "gamma": 1}),
    ],
    ids=str,
)
def test_the_goal_holds_on_fresh_examples(accuracy, settings):
    result = steered(examples(800, 2), accuracy, batch_size=32, **settings)
    original, found = toys.accuracy(toys.trained(), 4000), result.difference
    assert result.plan.share("macs") < 0.6
    assert (
        toys.accuracy(result.model.module, 4000) >= (original if accuracy == "lossless" else accuracy) - 0.01
    )
    assert found.examples == 400 and found.low < found.value < found.high
    assert found.value == pytest.approx(result.after.top1 - result.before.top1)
    assert "95% interval" in result.findings()[-1]


def test_what_only_the_validation_examples_show_is_not_claimed():
    """The test half is made noisy, so that compression changes answers there and not where it is steered."""
    held_out, test_half = examples(800, 2), np.random.default_rng(0).permutation(800)[400:]
    inputs, labels = held_out.tensors
    inputs[test_half] += 0.35 * torch.randn(400, 3, 8, 8)
    labels[test_half] = toys.trained()(inputs[test_half]).argmax(1)
    with pytest.raises(EdgepackError, match=r"do not bear out.*95% interval"):
        steered(held_out, trust_data=True)


def test_the_interval_of_two_classifiers_covers_the_truth():
    """Even where the loss is so rare that most samples show none of it."""
    generator, baseline = np.random.default_rng(0), Marks("top1", 400, np.ones(400))
    for loss in (0.002, 0.01, 0.1):
        draws = (Marks("top1", 400, 1.0 * (generator.random(400) > loss)) for _ in range(500))
        found = [draw.interval(baseline) for draw in draws]
        assert np.mean([each.low <= -loss <= each.high for each in found]) >= 0.93
        assert np.mean([each.high - each.low for each in found]) < 4.2 * np.sqrt(loss / 400) + 0.013


@pytest.mark.parametrize("kind", ["top1", "map", "psnr", "metric"])
def test_an_interval_is_centred_on_the_score_and_as_wide_as_the_bootstraps(kind):
    x = torch.randn(1500, 4, 3) * torch.rand(1500, 1, 1)
    x = x if kind in ("map", "psnr") else x[..., 0]
    y = x + 0.4 * x * torch.randn(x.shape)
    y = y if kind == "psnr" else y.argmax(1)
    if kind == "map":
        y[::2, 1:] = -100
    samples, metric = (
        dataset_samples("", TensorDataset(x, y), x.shape[1:]),
        confidence if kind == "metric" else None,
    )
    found = marks(nn.Identity(), samples, metric, "cpu").interval()
    assert found.value == pytest.approx(score(nn.Identity(), samples, metric=metric).value, rel=1e-5)

    def of_rows(rows):
        if kind == "psnr":
            return -10 * (x[rows] - y[rows]).square().mean().log10().item()
        if metric:
            return metric(x[rows], y[rows]).item()
        return (x[rows].argmax(1) == y[rows])[y[rows] >= 0].double().mean().item()

    low, high = stats.bootstrap(
        [np.arange(1500)], of_rows, n_resamples=400, method="basic", rng=0
    ).confidence_interval
    assert found.high - found.low == pytest.approx(high - low, rel=0.3)
