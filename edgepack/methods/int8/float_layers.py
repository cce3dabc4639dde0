"""Which layers and activations stay in float32."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from edgepack.methods.int8.activations import tabled_by
from edgepack.methods.int8.quantiser import Choice, Draft, Quantiser

_SMALL_SHARE = 0.01
"""Of the MACs. A layer may leave the largest error once, and once more for each such share that it holds."""


def within(
    quantiser: Quantiser, macs: Mapping[str, int], error: float, run_error: float
) -> tuple[Draft, dict[str, float]]:
    """As many of these layers in int8 as each leave no more than `error`; and what the others would leave.

    An activation goes to float32 before any layer does, since that leaves the multiplications in int8.
    """
    choice, owners, total = Choice(frozenset(macs)), tabled_by(quantiser.graph), sum(macs.values())
    spared: dict[str, float] = {}
    while True:
        draft, by_table = quantiser.draft(choice, run_error), Counter[str]()
        for name in draft.value_errors.keys() & owners.keys():
            by_table.update({owners[name]: draft.value_errors[name]})
        if tables := {name for name, own in by_table.items() if own > error} - choice.float_activations:
            choice = replace(choice, float_activations=choice.float_activations | tables)
            continue
        worst = {
            name: own
            for name, own in draft.layer_errors.items()
            if own > error * (1 + macs[name] / total / _SMALL_SHARE)
        }
        if not worst:
            return draft, spared
        spared |= worst
        choice = replace(choice, integer=choice.integer - worst.keys())
