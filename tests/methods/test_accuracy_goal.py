import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from edgepack import EdgepackError
from edgepack.compression import compress_with_plan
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
