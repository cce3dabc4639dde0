"""Decide which layers and activations stay in float32."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from edgepack.methods.int8.activations import SCALED, tabled_by
from edgepack.methods.int8.quantiser import Choice, Draft, Quantiser
from edgepack.methods.layers import Layer

_WORTHWHILE = 0.6
"""An activation goes to float32 only if that leaves less than this share of its error."""
_SMALL_SHARE = 0.01
"""A layer may leave the largest error once, and once more for each such share of the time that it takes."""
_WEIGHTS_SHARE = 0.5
"""Reading the weights takes up to about this share of a small network's time."""


def time_shares(layers: Sequence[Layer]) -> dict[str, float]:
    """Guess each layer's share of the time on any board. A head has few MACs, and waits for its weights."""
    macs, weights = sum(each.macs for each in layers), sum(each.weights for each in layers)
    return {each.name: max(each.macs / macs, _WEIGHTS_SHARE * each.weights / weights) for each in layers}


def within(
    quantiser: Quantiser, shares: Mapping[str, float], error: float, run_error: float
) -> tuple[Draft, dict[str, float]]:
    """Put in int8 those layers that each leave at most `error`, and return what the others would leave.

    An activation goes to float32 before any layer does, since that leaves the multiplications in int8.
    """
    choice, owners = Choice(frozenset(shares)), tabled_by(quantiser.graph)
    spared, tried = dict[str, float](), set[str]()

    def activation_errors(draft: Draft) -> Counter[str]:
        found = Counter[str]()
        for name, own in draft.value_errors.items():
            if owner := owners.get(name.removesuffix(SCALED)):
                found.update({owner: own})
        return found

    draft = quantiser.draft(choice, run_error)
    while True:
        before = activation_errors(draft)
        if coarse := {name for name, own in before.items() if own > error} - tried:
            tried |= coarse
            trial = quantiser.draft(
                replace(choice, float_activations=choice.float_activations | coarse), run_error
            )
            after = activation_errors(trial)
            helped = {name for name in coarse if after[name] < _WORTHWHILE * before[name]}
            choice = replace(choice, float_activations=choice.float_activations | helped)
            if helped:
                draft = trial if helped == coarse else quantiser.draft(choice, run_error)
                continue
        worst = {
            name: own
            for name, own in draft.layer_errors.items()
            if own > error * (1 + shares[name] / _SMALL_SHARE)
        }
        if not worst:
            return draft, spared
        spared |= worst
        choice = replace(choice, integer=choice.integer - worst.keys())
        draft = quantiser.draft(choice, run_error)
