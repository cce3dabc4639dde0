"""List every network that the moves make of a model, from the original down, in the order of their cost.

Each layer is priced in int8 by the latency model, at each width, and in each form and rank that is faster
than the dense one. `search.moves` estimates the errors, and `search.descent` finds the layers' path.

A smaller input takes the same share off every layer's time, and its error adds to theirs. So each size that
`views` has tried is paired with each step of the layers' path, and the pairs that no other beats are kept. To
add the errors, one step is made and run, which shows what the layers' estimates come to in the task's terms.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal

import numpy as np

from edgepack.compression.latency_budget import layer_ms
from edgepack.formats.accuracy import MEASURES
from edgepack.formats.frontier import View
from edgepack.graph.counts import total_macs
from edgepack.graph.forms import PRUNE
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.methods.core.context import Context
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.factorise.offers import offer
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.layers import Budget, Cost, Option, weights
from edgepack.methods.prune.blocks import block_drops
from edgepack.methods.prune.cuts import cuts
from edgepack.methods.prune.early_end import early_ends
from edgepack.methods.search.descent import Candidate, descend
from edgepack.methods.search.moves import Move, applied, choices_of, estimate
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.optimizing.judge import Judge
from edgepack.optimizing.views import TriedView, tried_views
from edgepack.util.dtype import INT8
from edgepack.util.progress import step

By = Literal["time", "weights"]
_WIDTH_STEP = 4
_BLOCK_EXAMPLES, _HEAD_EXAMPLES = 32, 512
_LIKELY = 6
"""Layers are priced and measured at the smallest input that loses at most so many times the default drop."""
_PROBED_SHARE, _PROBED_ERROR = 0.8, 0.03
"""The step that is made and run has this share of the cost, or if that comes first this error."""


def _cuts(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    return [cut for cut in cuts(context.model.graph, context.layers, _WIDTH_STEP)[1] if cut.settings]


def _factorisations(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    offered, _ = offer(context.layers, [Budget("latency", ms, 1.0)], "all", block, ms)
    return [Factorisation(context.model.graph, own, "output", after_others=True) for own in offered]


def _early_ends(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    return early_ends(
        context.model.graph, context.layers, context.task, context.examples.first(_HEAD_EXAMPLES)
    )


def _block_drops(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    return block_drops(context.model.graph, context.layers, context.examples.first(_BLOCK_EXAMPLES))


MOVES: list[Callable[[Context, Cost, int], Sequence[Move]]] = [
    _cuts,
    _factorisations,
    _early_ends,
    _block_drops,
]
"""Each row lists moves, given a layer's time and the channels that the kernels take at once. They are
applied in this order."""


@dataclass(frozen=True)
class SizedCandidate(Candidate):
    view: View | None = None
    view_share: float = 1.0
    """The input's size alone leaves this share of the time."""


class CompressionPath:
    """The layers are fitted to so many `samples`. The judge's examples check the estimates."""

    def __init__(self, judge: Judge, samples: int, costs: LatencyModel, by: By) -> None:
        self.judge, self.sizes, self.samples = judge, judge.sizes, samples
        self.views = tried_views(judge, costs) if by == "time" else [TriedView(self.sizes.home, 1, 0, ())]
        limit = _LIKELY * MEASURES[judge.evaluator.task.measure].default_drop
        self.likely = [each for each in self.views if each.loss <= limit][-1]
        self.context = context = self.sizes.context_at(self.likely.view)
        price = partial(layer_ms, LayerTimes(costs, context.model.graph, INT8))
        self.ms = cache(
            lambda layer, option: price(layer, option) if option.macs and not layer.obstacle else 0.0
        )
        with step(f"Pricing each layer's forms for {costs.profile.name}"):
            moves = [move for row in MOVES for move in row(context, self.ms, costs.core.block(INT8))]
        others = self.sizes.samples_at(self.likely.view, judge.samples.first(samples // 2))
        errors = estimate(context, moves, self._inputs(context), context.examples.batches(others))
        with step("Choosing widths and forms"):
            self.steps = descend(context.layers, errors, self.ms if by == "time" else weights)
        self.candidates = self._with_views()

    def _inputs(self, context: Context) -> Calibration:
        return context.examples.first(self.samples)

    @cached_property
    def points_per_error(self) -> float:
        """Find about how many points a candidate loses for each unit of its error, or 0 if not known."""
        first, *steps = self.steps
        steps = [each for each in steps if each.error > 0]
        if not (steps and self.likely.answers):
            return 0.0
        far = (s for s in steps if s.cost <= _PROBED_SHARE * first.cost or s.error >= _PROBED_ERROR)
        probed, view = next(far, steps[-1]), self.likely.view
        with step("Trying one step"):
            answers = self.judge.run(view, self.model(SizedCandidate(**vars(probed), view=view))).answers
        found = self.judge.among(answers, self.likely.answers)
        return self.judge.loss(None, found) / probed.error

    def _with_views(self) -> list[SizedCandidate]:
        """Pair the sizes with the steps, and keep each pair that is faster than all with less error."""
        home, whole = self.views[0], self.steps[0].cost
        pairs = [SizedCandidate(**vars(each), view=home.view) for each in self.steps]
        if len(self.views) == 1 or not whole:
            return pairs
        floor = 0.0
        for tried in self.views[1:]:
            floor = max(tried.loss / (self.points_per_error or 1), floor + 1e-9)
            share = tried.ms / home.ms
            for each in self.steps if share < 1 else ():
                error, cost = floor + each.error, share * each.cost
                price = max(each.price / share, error / (whole - cost))
                pairs.append(SizedCandidate(each.settings, error, cost, price, tried.view, share))
        kept = pairs[:1]
        for pair in sorted(pairs[1:], key=lambda each: (each.error, each.cost)):
            kept += [pair] if pair.cost < kept[-1].cost else []
        return kept

    def facts_of(self, candidate: SizedCandidate) -> dict[str, Any]:
        """Work out the MACs after its resizing and after its pruning, and their shares of its saving."""
        choices, macs, whole, pruned = choices_of(candidate.settings), 0, 0.0, 0.0
        for layer in self.context.layers:
            option = choices.get(layer.name, dense := Option.dense(layer))
            narrow = layer.option(PRUNE, None, widths=option.widths) if option.widths else dense
            macs += narrow.macs
            whole += self.ms(layer, dense)
            pruned += self.ms(layer, narrow)
        left = sum(self.ms(x, choices.get(x.name) or Option.dense(x)) for x in self.context.layers)
        share, resized_macs = (
            candidate.view_share,
            total_macs(self.sizes.context_at(candidate.view).model.graph),
        )
        saved = whole - share * left
        by_size, by_pruning = np.clip([whole * (1 - share), share * (whole - pruned)], 0, max(saved, 0))
        return {
            "resized_macs": resized_macs,
            "resized_share": float(by_size / saved) if saved > 0 else 0.0,
            "pruned_macs": round(macs * resized_macs / max(total_macs(self.context.model.graph), 1)),
            "pruned_share": float(by_pruning / saved) if saved > 0 else 0.0,
        }

    @staticmethod
    def forms_of(candidate: Candidate) -> Counter[str]:
        """Count the layers of each form, and those that are pruned."""
        options = choices_of(candidate.settings).values()
        forms = Counter(option.form for option in options if option.form != PRUNE)
        return forms + Counter(PRUNE for option in options if option.widths)

    def model(self, candidate: SizedCandidate) -> Model:
        """Make the candidate's moves, and refit the result to the original, both at its input's size."""
        view, context = candidate.view, self.sizes.context_at(candidate.view)
        size = None if view == self.likely.view else view.size if view else self.sizes.outer
        model, graph = (
            context.model,
            applied(self.context, candidate.settings, self._inputs(context), size=size),
        )
        return model_from_graph(graph, model.name, model.random_weights, model.preprocessing)
