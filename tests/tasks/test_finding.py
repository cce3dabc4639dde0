"""A task is stated, or shown by labels, or certain from the outputs. It is never guessed."""

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import edgepack
from edgepack import EdgepackError
from edgepack.data.datasets import dataset_samples
from edgepack.formats.preprocessing import Preprocessing
from edgepack.models.model import Model
from edgepack.training.evaluation import task_of
from tests.optimizing import tasks


def vector(width):
    return nn.Sequential(nn.Flatten(), nn.Linear(48, width))


@pytest.mark.parametrize(
    ("module", "stated", "targets", "measure"),
    [
        (vector(10), {}, None, "closeness"),
        (vector(1), {}, None, "closeness"),
        (nn.Conv2d(3, 3, 1), {}, None, "closeness"),
        (vector(2), {"classes": ("a", "b"), "task": "none"}, None, "closeness"),
        (vector(2), {"classes": ("a", "b")}, None, "top1"),
        (nn.Sequential(vector(7), nn.Softmax(1)), {}, None, "top1"),
        (vector(1), {"task": "classify"}, None, "top1"),
        (vector(10), {"task": "embed"}, None, "cosine"),
        (vector(4), {"task": "regress"}, None, "error"),
        (nn.Conv2d(3, 3, 1), {"task": "image"}, None, "psnr"),
        (nn.Conv2d(3, 3, 1), {"task": "segment"}, None, "miou"),
        (nn.Conv2d(3, 1, 1), {"task": "segment"}, None, "miou"),
        (vector(10), {}, torch.arange(70) % 10, "top1"),
        (vector(3), {}, torch.eye(3).repeat(24, 1)[:70], "top1"),
        (vector(1), {}, torch.arange(70.0) % 2, "top1"),
        (vector(1), {}, torch.arange(70) % 5, "psnr"),
        (nn.Conv2d(3, 3, 1), {}, torch.ones(70, 4, 4).long(), "miou"),
        (nn.Conv2d(3, 1, 1), {}, torch.rand(70, 1, 4, 4).round(), "miou"),
        (nn.Conv2d(3, 3, 1), {}, torch.rand(70, 3, 4, 4), "psnr"),
    ],
)
def test_the_measure(module, stated, targets, measure):
    tensors = [torch.rand(70, 3, 4, 4)] + ([] if targets is None else [targets])
    samples = dataset_samples("", TensorDataset(*tensors), (3, 4, 4))
    model = Model(module.eval(), [(1, 3, 4, 4)], preprocessing=Preprocessing(**stated))
    assert task_of(model, samples).measure == measure


def test_targets_of_another_task_are_refused():
    with pytest.raises(EdgepackError, match="are no boxes, and yolo is a detector"):
        edgepack.evaluate(
            tasks.yolo(0), TensorDataset(torch.rand(9, 3, 24, 24), torch.ones(9).long()), trust_data=True
        )


def test_one_logit_is_scored_on_two_folders(tmp_path):
    for name, level in (("dark", 20), ("light", 230)):
        (tmp_path / name).mkdir()
        for number in range(3):
            Image.new("RGB", (4, 4), (level + number,) * 3).save(tmp_path / name / f"{number}.png")
    module = vector(1)
    module[1].weight.data.fill_(1)
    stated = {"task": "classify", "mean": 0.5, "std": 0.5}
    assert edgepack.evaluate(module, tmp_path, shape=(1, 3, 4, 4), preprocessing=stated).top1 == 1
