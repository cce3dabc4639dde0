"""Recovery by distillation. Its clock is one that each step moves on by a second."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from edgepack.data.augment import varied
from edgepack.formats.accuracy import MEASURES
from edgepack.methods.core.context import Context
from edgepack.methods.core.editing import editable
from edgepack.methods.recovery import distilling
from edgepack.methods.recovery.features import Matching
from edgepack.methods.recovery.method import recovered
from edgepack.models.rebuild import RebuiltModule, with_graph
from edgepack.models.sources import open_model
from edgepack.tasks.task import Task
from edgepack.training import deadline, loop
from edgepack.training.data import read_data
from edgepack.training.recipe import Recipe
from tests.kernels.harness import Lambda
from tests.methods.other_device import DEVICE, OtherDevice
from tests.methods.test_prune import block
from tests.optimizing import tasks
from tests.optimizing.test_path import IMAGE, NETWORKS
from tests.training import toys


class Clock:
    def __init__(self, monkeypatch):
        self.now, self.rates, self.stop, update = 0.0, [], None, loop._Trainer._update

        def timed(trainer, *arguments):
            if self.now == self.stop:
                raise KeyboardInterrupt
            self.now += 1
            loss = update(trainer, *arguments)
            self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])
            return loss

        monkeypatch.setattr(loop._Trainer, "_update", timed)
        monkeypatch.setattr(deadline, "monotonic", lambda: self.now)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


def noise(shapes):
    return TensorDataset(*(torch.randn(96, *shape[1:]) for shape in shapes))


def of_task(task, *layers):
    model = open_model(nn.Sequential(block(3, 16), block(16, 16), *layers).eval(), shape=IMAGE)
    return replace(model, preprocessing=toys.UNIT.model_copy(update={"task": task})), noise(IMAGE)


def named(name):
    create, shapes = NETWORKS[name]
    return open_model(create().eval(), shape=shapes), noise(shapes)


def classifier():
    steps = toys.UNIT.model_copy(update={"task": "classify"})
    model = replace(open_model(toys.trained()), preprocessing=steps)
    return model, TensorDataset(toys.as_inputs(toys.pictures(96)[0]))


def channels_last():
    module, shapes = (
        Lambda(lambda x, *y: y[1](y[0](x.movedim(3, 1))), block(3, 8), block(8, 8)),
        [(1, 9, 9, 3)],
    )
    return open_model(module.eval(), shape=shapes), noise(shapes)


CASES = {
    "top1": classifier,
    "map": lambda: (tasks.yolo(0), TensorDataset(torch.stack([tasks.Squares()[i][0] for i in range(96)]))),
    "miou": lambda: of_task("segment", nn.Conv2d(16, 4, 1)),
    "psnr": lambda: of_task("image", nn.Conv2d(16, 3, 3, padding=1)),
    "cosine": lambda: of_task("embed", nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 32)),
    "channels last": channels_last,
    **{
        name: lambda name=name: named(name)
        for name in ("two inputs", "batch of two", "attention", "one axis")
    },
}


class Case:
    """The student is the original with noise in the weights of its second layer."""

    def __init__(self, name, exclude=(), **settings):
        model, examples = CASES[name]()
        self.original, layers = editable(model)
        layers = [replace(x, obstacle="excluded") if x.name in exclude else x for x in layers]
        data = read_data(examples, self.original)
        fitting, recipe = replace(data, train=data.train.first(64)), Recipe(epochs=0, precision="float32")
        self.context = Context(
            self.original, layers, [], None, fitting, recipe, **{"device": "cpu"} | settings
        )
        self.steering = replace(self.context, device="cpu").evaluator(data.train.select(slice(64, None)))
        graph, generator = self.original.graph, torch.Generator().manual_seed(0)
        weight = graph.tensors[key := layers[1].weight_key]
        spoilt = weight + 0.3 * weight.std() * torch.randn(weight.shape, generator=generator)
        self.student = with_graph(self.original, replace(graph, tensors=graph.tensors | {key: spoilt}))

    def recovered(self, steps):
        return recovered(self.context, self.student, self.original, self.steering, (steps + 0.5) / 60)


@pytest.mark.parametrize("name", CASES)
def test_every_task_comes_closer_to_its_original_without_labels(name, clock):
    case = Case(name)
    assert case.context.task.measure == (name if name in MEASURES else "closeness")
    before, after = (case.steering(model.module).distance for model in (case.student, case.recovered(40)))
    assert after < (0.9 if name in MEASURES else 0.97) * before and clock.now == 40


def test_the_rate_falls_to_nothing_by_the_deadline_and_the_time_left_is_shown(clock, capsys):
    Case("top1").recovered(60)
    assert max(clock.rates) > 20 * clock.rates[-1] and clock.rates[10:] == sorted(clock.rates[10:])[::-1]
    assert "0.5 min left" in capsys.readouterr().err


def test_a_run_with_few_examples_for_its_weights_takes_smaller_steps(clock, monkeypatch):
    monkeypatch.setattr(loop, "_WEIGHTS_PER_EXAMPLE", 1)
    case = Case("top1")
    case.recovered(5), case.recovered(20)
    assert max(clock.rates[:5]) == pytest.approx(max(clock.rates[5:]) / 2, rel=0.1)


def test_an_interrupted_recovery_goes_on_for_the_time_that_is_left(monkeypatch, tmp_path):
    monkeypatch.setitem(loop.fit.__kwdefaults__, "checkpoint_seconds", 0)
    clock, case = Clock(monkeypatch), Case("top1")
    unbroken = case.recovered(20)
    case.context.checkpoint, clock.stop = tmp_path / "checkpoint", 20 + 7
    with pytest.raises(KeyboardInterrupt):
        case.recovered(20)
    clock.stop = None
    assert toys.same_weights(case.recovered(20).module, unbroken.module) and clock.now == 40


@pytest.mark.parametrize("rate", [1.0, 1e30])
def test_a_recovery_that_does_harm_is_undone(rate, clock, monkeypatch, capsys):
    monkeypatch.setattr(distilling, "_RATES", (rate, rate))
    assert Case("top1").recovered(5) is None and "undone" in capsys.readouterr().err


def test_layers_before_the_first_change_and_excluded_ones_keep_their_weights(clock):
    case = Case("top1", exclude=["6"])
    ours, theirs = case.recovered(10).module, distilling.fold_into_layers(case.student.graph)
    same = [torch.equal(ours[i].weight, RebuiltModule(theirs)[i].weight) for i in (0, 3, 6, 12)]
    assert same == [True, False, True, False]
    case.student = case.original
    assert case.recovered(10) is None and clock.now == 10


@pytest.mark.parametrize("name", ["top1", "miou"])
def test_every_step_runs_on_the_device_with_the_same_result(name, clock):
    def distilled(device, steps):
        limit, context = deadline.Deadline((steps + 0.5) / 60, ""), case.context
        graphs = case.student.graph, case.original.graph
        return distilling.distilled(
            *graphs, context.data.train, context.recipe, context.task, limit, device=device
        )

    case = Case(name)
    expected = distilled("cpu", 2)
    with OtherDevice() as device:
        found = distilled(DEVICE, 2)
    assert device.counts["convolution_backward", True] and not device.counts["convolution_backward", False]
    torch.testing.assert_close(found.tensors, expected.tensors)


def test_a_classifier_is_matched_at_its_last_map_and_by_its_scores_at_each_pixel():
    module, x = toys.trained(), torch.rand(2, *toys.SHAPE[1:])
    graph = editable(open_model(module))[0].graph
    features, at_pixels, scores = RebuiltModule(Matching.of(graph, graph, Task()).student)(x)
    torch.testing.assert_close((features, scores), (module[:9](x), module(x)))
    expected = F.conv2d(features, module[-1].weight[..., None, None], module[-1].bias)
    torch.testing.assert_close(at_pixels, expected.movedim(1, 3).flatten(0, 2))


@pytest.mark.parametrize("resamples", [True, False])
def test_varied_pictures_are_all_new_and_stay_in_range(resamples):
    pictures = (255 * torch.rand(1, 3, 16, 24)).expand(32, -1, -1, -1).clone()
    given, result = pictures.clone(), varied(pictures, True, resamples)
    assert torch.equal(pictures, given) and len(result.flatten(1).unique(dim=0)) == 32
    assert (
        result.shape == given.shape
        and given.min() - 0.01 <= result.min() < result.max() <= given.max() + 0.01
    )
    # Resampling smooths noise.
    assert (result.diff().abs().mean() < 0.7 * given.diff().abs().mean()) == resamples
