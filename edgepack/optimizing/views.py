"""Measure what each smaller input costs in accuracy and saves in time, before any layer is changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from edgepack.compression.latency_budget import layer_ms
from edgepack.formats.accuracy import MEASURES
from edgepack.formats.frontier import View
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.methods.core.context import Context
from edgepack.methods.layers import Option
from edgepack.optimizing.judge import Judge
from edgepack.util.dtype import INT8
from edgepack.util.progress import track

_CROPS = {0.5: 1.0, 0.0: 1.5, 1.0: 1.5}
"""These parts of the shrinking are tried as a crop, and their losses count so many times. The first is about
what ImageNet models like best (Touvron et al., 2019), and few examples cannot tell small differences."""
_CROPS_TRIED_AT = 0.6
"""The crops are compared at the size that has about this share of the pixels."""
_HOPELESS = 25
"""No smaller input is tried after one that loses so many times what `optimize` may by default."""
_CHANCE = 0.15
"""On a hundred pictures, chance moves a classifier's loss at one size by about this share."""


@dataclass(frozen=True)
class TriedView:
    view: View | None
    ms: float
    """The latency model gives the layers this time in int8."""
    loss: float
    """It loses about so many points."""
    answers: Sequence[Any]


def int8_ms(context: Context, costs: LatencyModel) -> float:
    times = LayerTimes(costs, context.model.graph, INT8)
    return sum(layer_ms(times, layer, Option.dense(layer)) for layer in context.layers if layer.forms)


def tried_views(judge: Judge, costs: LatencyModel) -> list[TriedView]:
    """Run the original at each size on the steering examples. The first is `home`, which loses nothing."""
    sizes, found = judge.sizes, dict[View | None, TriedView]()

    def tried(view: View | None) -> TriedView:
        if view not in found:
            context = sizes.context_at(view)
            own = judge.run(view, context.model) if view else judge.evaluator.baseline
            loss = 0 if view == sizes.home else judge.loss(view, own)
            ms = next((x.ms for x in found.values() if x.view and view and x.view.size == view.size), None)
            found[view] = TriedView(view, ms or int8_ms(context, costs), loss, own.answers)
        return found[view]

    unit = MEASURES[judge.evaluator.task.measure].default_drop
    views, result = sizes.smaller, [tried(sizes.home)]
    if views and sizes.may_crop:
        middle = min(views, key=lambda view: abs(prod(view.size) / prod(sizes.outer) - _CROPS_TRIED_AT))
        crops = {each: tried(sizes.cropped(middle, each)) for each in track(list(_CROPS), "Trying crops")}
        part = min(crops, key=lambda each: _CROPS[each] * (crops[each].loss + unit))
        views = [sizes.cropped(view, part) for view in views]
    for view in track(views, "Trying smaller inputs") if views else ():
        result.append(tried(view))
        if result[-1].loss > _HOPELESS * unit:
            break
    return [result[0], *smoothed(result[1:])] if judge.evaluator.task.has_consensus else result


def smoothed(views: Sequence[TriedView]) -> list[TriedView]:
    """Move each size's loss towards its neighbours' mean, as far as chance explains the gap.

    The path compares the step between two sizes with the layers' errors, and would seek out a lucky size.
    """
    result = list(views)
    for index in range(1, len(views) - 1):
        before, own, after = (each.loss for each in views[index - 1 : index + 2])
        loss = min(max((before + own + after) / 3, (1 - _CHANCE) * own), (1 + _CHANCE) * own)
        result[index] = replace(views[index], loss=loss)
    return result
