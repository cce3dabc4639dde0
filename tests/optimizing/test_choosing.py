"""The statistics and the steering of `optimize`, on simulated scores."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from edgepack.data.datasets import dataset_samples
from edgepack.formats.frontier import Drop, Point
from edgepack.methods.search.descent import Candidate
from edgepack.models.model import Model
from edgepack.optimizing.goals import Goals, parse_size
from edgepack.optimizing.path import SizedCandidate
from edgepack.optimizing.picker import CandidatePicker
from edgepack.optimizing.search import Search
from edgepack.optimizing.split import Split
from edgepack.tasks.classes import Classification
from edgepack.training.data import read_data
from edgepack.training.evaluation import Evaluator
from tests.training import toys


def point(number, ms, drop, closeness=None, **others):
    drop = drop if isinstance(drop, Drop) else Drop(value=drop, low=drop, high=drop)
    costs = {"ms": ms, "bytes": 1000, "macs": 100 - number, "pruned_macs": 100} | others
    return Point(number=number, drop=drop, steering=drop, closeness=closeness or number, **costs)


def evaluator(*tensors):
    samples = dataset_samples("data", TensorDataset(*tensors), tensors[0].shape[1:])
    return Evaluator(Classification(), nn.Identity(), samples, "cpu")


def calibrated(count):
    """Scores, and labels that are drawn from their softmax."""
    scores = 7 * torch.randn(count, 10)
    return scores, torch.multinomial(scores.softmax(1), 1)[:, 0]


@pytest.mark.parametrize("labelled", [True, False])
def test_the_chosen_point_keeps_the_goal_in_nine_runs_of_ten(labelled):
    noises, (scores, labels) = (0.1, 0.3, 0.5, 0.65, 0.8, 1.0), calibrated(200_000)
    hits = [
        ((scores + n * torch.randn_like(scores)).argmax(1) == labels).float().mean() for n in (0, *noises)
    ]
    true, kept, chosen = [100 * float(hits[0] - each) for each in hits[1:]], 0, []
    assert true[1] < 2 < true[-2]
    for _ in range(60):
        scores, labels = calibrated(400)
        judge, targets = evaluator(scores, *[labels] * labelled), labels if labelled else None
        drops = [judge.compare([(scores + n * torch.randn_like(scores), targets)]).drop() for n in noises]
        best = Goals(2, None, None).choose([point(i, 10 - i, drop) for i, drop in enumerate(drops)])
        kept += best is None or true[best.number] <= 2
        chosen += [best.number] if best else []
    assert kept >= 54 and max(chosen) > 0 and len(chosen) > 45


@pytest.mark.parametrize("change", [lambda x: x / 1000, lambda x: x.softmax(1)])
def test_the_scale_of_the_scores_does_not_hide_changed_answers(change):
    scores = calibrated(500)[0]
    other = scores + 2 * torch.randn_like(scores)
    plain, changed = (
        evaluator(f(scores)).compare([(f(other), None)]).drop().value for f in (lambda x: x, change)
    )
    assert plain > 2 and changed == pytest.approx(plain, rel=0.3)


def test_no_example_is_both_fitted_to_and_held_out(tmp_path):
    model = Model.of(toys.trained())
    for count in (200, 9000):
        split = Split.of(read_data(toys.write_npz(tmp_path / "toy.npz", count), model), model, 0)
        assert not set(split.held_out.indices) & {*split.fitting.indices, *split.steering.indices}
        assert len(split.held_out) >= count / 3
    assert not set(split.steering.indices) & set(split.fitting.indices)


def test_a_pass_after_a_failure_and_a_point_slower_than_int8_are_not_chosen():
    points = [
        point(0, 10, 0.1),
        point(1, 11, 0.0, 1e-9),
        point(2, 8, 0.5),
        point(3, 7, 1.2),
        point(4, 6, 0.9),
    ]
    assert Goals(1, None, None).choose(points).number == 2
    assert Goals(None, 20, None).choose(points).number == 0
    assert Goals(None, 7.5, None).choose(points).number == 3
    assert Goals(1, 7.5, None).choose(points) is None


def test_a_point_further_down_the_path_is_not_taken_for_the_more_accurate():
    points = [point(0, 10, 0.1, 0.1), point(1, 4, 3.7, 1.6, step=73), point(2, 5, 2.3, 1.9, step=70)]
    assert Goals(None, 5, None).choose(points).number == 2
    recovered = point(3, 4, 1, 0.9, step=73, minutes=1)
    assert Goals(None, 5, None).choose([*points, recovered]).number == 3


def test_when_the_steering_examples_mislead_the_search_steps_back():
    shares = np.linspace(1, 0.2, 81)
    candidates = [SizedCandidate({}, 1 - share, share, 0) for share in shares]
    frontier = SimpleNamespace(points=(), searched=(), original=point(0, 20, 0))
    path = SimpleNamespace(candidates=candidates, points_per_error=1.0)
    tools = SimpleNamespace(view=None, sizes=SimpleNamespace(home=None), path=lambda by: path)
    tools.context = SimpleNamespace(recipe=SimpleNamespace(epochs=0), arrived=None)
    tools.at = lambda view: tools

    def make(design):
        """The held-out examples show six times the loss that the steering ones do."""
        lost = 1 - shares[design.step]
        made = point(design.number, 10 * shares[design.step], lost, 1e-3 + lost, step=design.step)
        drop = Drop(value=6 * lost, low=0, high=6 * lost)
        frontier.points += (made.model_copy(update={"drop": drop, "goal": design.goal}),)

    maker = SimpleNamespace(tools=tools, frontier=frontier, make=make, update=vars(frontier).update)
    points = Search(maker, goals := Goals(1, None, None)).run(4).points
    assert points[1].drop.high > 2 and 8.3 < goals.choose(points).ms < 9.3


def test_a_higher_precision_is_chosen_only_where_plain_int8_loses_too_much():
    plain, precise = point(0, 10, 1.5), point(1, 12, 0.4, base=1)
    points = [plain, precise, point(2, 11, 0.9, base=1), point(3, 30, 0, base=3, layer_error=0)]
    assert [Goals(drop, None, None).choose(points).number for drop in (2, 1, 0.5, 0)] == [0, 2, 1, 3]


@pytest.mark.parametrize(
    ("text", "size"),
    [("2MB", 2_000_000), ("1.5 mb", 1_500_000), ("800k", 800_000), ("1MiB", 1 << 20), (4096, 4096)],
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("goals", [Goals(1, None, None), Goals(None, 6.5, None)])
def test_steering_finds_the_edge_of_a_goal_in_a_few_points(goals):
    shares = np.linspace(1, 0.2, 200)
    candidates = [Candidate({}, (1 - share) ** 3, share, 0) for share in shares]

    def built(number, step):
        return point(
            number,
            3 + 7 * shares[step] ** 1.3,
            0.2 + 12 * candidates[step].error,
            1e-3 + candidates[step].error,
            step=step,
        )

    points = [built(0, 0)]
    picker = CandidatePicker(candidates, goals)
    while len(points) <= 4 and (step := picker.untrained(points, 5 - len(points))) is not None:
        points.append(built(len(points), step))
    best = goals.choose([built(min(step, 99), step) for step in range(200)])
    assert goals.choose(points).ms == pytest.approx(best.ms, rel=0.05)


def test_a_drop_that_is_left_unused_is_spent_though_the_estimates_rise_steeply():
    shares = np.linspace(1, 0.5, 101)
    picker = CandidatePicker([Candidate({}, (1 - x) ** 6, x, 0) for x in shares], Goals(2, None, None), 1.0)
    plain = point(0, 10, 0.3, 0.1)
    assert picker.untrained([plain, point(1, 9.4, 0.4, 0.2, step=12)], 3) == 18
    assert picker.untrained([plain, point(1, 9.4, 1.9, 0.2, step=12)], 3) is None


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return 5 * torch.randn(10)


def test_a_datasets_random_transforms_do_not_count_as_loss():
    judge = Evaluator(Classification(), nn.Identity(), dataset_samples("data", Jittered(), (10,)), "cpu")
    found = judge.compare(judge.samples.batches(7))
    assert found.drop().value == found.distance == 0
