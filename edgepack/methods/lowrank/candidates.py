"""What each layer may become: the options that a search picks from, or the one that a plan names."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from edgepack.methods.layers import NEGLIGIBLE, Budget, Layer, Option
from edgepack.methods.lowrank import forms
from edgepack.methods.plan import LayerPlan, Plan
from edgepack.methods.time_budget import TimeBudget, budget_of_time
from edgepack.util.errors import EdgepackError

# A basis shallower than this has too few filters to choose from, and never wins.
_BASIS_DEPTH = 16


def option_at(layer: Layer, form: str, rank: int) -> Option:
    dense: Any = layer.module
    macs = forms.macs_per_rank(dense, form, layer.calls)
    return Option(form, rank, rank * macs, rank * forms.weights_per_rank(dense, form), forms.splits_of(form))


def menus(
    layers: Sequence[Layer], budgets: Sequence[Budget], form: str, step: int
) -> tuple[dict[str, list[Option]], dict[str, str]]:
    """Each layer's options, of which the last is `dense`, and the reason for each layer that has no other."""

    # The first convolution and the dense layers are the most fragile, so stay where there is little to win.
    def negligible(part: list[Layer]) -> bool:
        return all(b.original(part) - b.fixed < NEGLIGIBLE * b.original(layers) for b in budgets)

    dense_layers = [layer for layer in layers if isinstance(layer.module, nn.Linear)]
    skip_dense = negligible(dense_layers)
    options, reasons = {}, {}
    timed = budget_of_time(budgets)
    for layer in layers:
        found: list[Option] = []
        if layer.obstacle:
            reasons[layer.name] = layer.obstacle
        elif skip_dense if layer in dense_layers else layer.reads_input and negligible([layer]):
            reasons[layer.name] = f"under {NEGLIGIBLE:.0%} of the cost"
        elif not (found := [o for f in _forms(layer, form) for o in _ladder(layer, f, step)]):
            conv = layer.module
            depthwise = isinstance(conv, nn.Conv2d) and 1 < conv.groups == conv.in_channels
            reasons[layer.name] = "depthwise" if depthwise else f"too small to gain at rank {max(step, 2)}"
        elif timed and not (found := _worth_timing(layer, found, step, timed, len(budgets) > 1)):
            reasons[layer.name] = "no form of it is faster"
        options[layer.name] = [*found, Option.dense(layer)]
    return options, reasons


def _forms(layer: Layer, wanted: str) -> tuple[str, ...]:
    dense: Any = layer.module
    possible = forms.forms_of(dense)
    if wanted == "all":
        return possible + (forms.basis_forms_of(dense, _BASIS_DEPTH) if len(possible) > 1 else ())
    if wanted == "best" or len(possible) == 1:
        return possible
    if wanted != "auto":
        return (wanted,)
    # With few input channels, as in an image, the spatial form's matrix has too few rows to choose from.
    return ("channel",) if layer.reads_input or dense.kernel_size[0] == 1 else ("spatial",)


def _ladder(layer: Layer, form: str, step: int) -> list[Option]:
    """The multiples of `step` at which the pair has fewer MACs and fewer weights. Rank 1 has no curve."""
    unit = option_at(layer, form, 1)
    highest = min((layer.macs - 1) // unit.macs, (layer.weights - 1) // unit.weights)
    ranks = range(max(step, 2), highest + 1, step)
    return [Option(form, rank, rank * unit.macs, rank * unit.weights, unit.splits) for rank in ranks]


def _worth_timing(
    layer: Layer, options: list[Option], step: int, budget: TimeBudget, keep_slower: bool
) -> list[Option]:
    """Past 16 steps, only four ranks an octave (80, 96, 112, 128, 160, ...), which fill whole register tiles.

    Time rises with rank, but for dips where the tiles fit. So a form is given up once it is well past dense.
    """
    dense_ms = budget.cost(layer, Option.dense(layer))
    kept, given_up = [], set()
    for option in options:
        steps = (option.rank or 0) // step
        if option.form in given_up or (steps > 16 and steps % (1 << steps.bit_length() - 3)):
            continue
        if keep_slower or (ms := budget.cost(layer, option)) < dense_ms:
            kept.append(option)
        elif ms > 1.15 * dense_ms:
            given_up.add(option.form)
    return kept


def choices_of(plan: Plan, layers: Sequence[Layer]) -> tuple[dict[str, Option], dict[str, str]]:
    """Check a plan against the model. Layers that it does not list stay dense."""
    by_name = {layer.name: layer for layer in layers}
    choices = {layer.name: Option.dense(layer) for layer in layers}
    reasons = {layer.name: layer.obstacle or "dense in the plan" for layer in layers}
    for entry in plan.layers:
        layer = by_name.get(entry.name)
        if layer is None:
            raise EdgepackError(
                f"the plan names the layer {entry.name!r}, which this model lacks; "
                f"it was made for {plan.model or 'another model'}"
            )
        if entry.form == "dense" or layer.obstacle == "excluded":
            reasons[entry.name] = layer.obstacle or entry.reason or reasons[entry.name]
            continue
        if layer.obstacle:
            raise EdgepackError(
                f"{entry.name} cannot be factorised ({layer.obstacle}); set its form to dense"
            )
        dense: Any = layer.module
        if entry.form not in (possible := forms.forms_of(dense) + forms.basis_forms_of(dense)):
            raise EdgepackError(
                f"{entry.name}: the plan's form is {entry.form!r}; choose {', '.join(possible)} or dense"
            )
        full = min(forms.matrix_shape(dense, entry.form))
        if entry.rank is None or not 1 <= entry.rank <= full:
            raise EdgepackError(f"{entry.name}: the plan's rank is {entry.rank}; choose 1 to {full}")
        choices[entry.name] = option_at(layer, entry.form, entry.rank)
    return choices, reasons


def describe(
    model: str, layers: Sequence[Layer], choices: Mapping[str, Option], reasons: Mapping[str, str]
) -> Plan:
    rows = []
    for layer in layers:
        option = choices[layer.name]
        reason = reasons.get(layer.name, "the budget is better saved elsewhere")
        rows.append(
            LayerPlan(
                name=layer.name,
                form=option.form,
                rank=option.rank,
                macs_before=layer.macs,
                macs_after=option.macs,
                weights_before=layer.weights,
                weights_after=option.weights,
                reason=reason if option.form == "dense" else None,
            )
        )
    return Plan(method="lowrank", model=model, layers=tuple(rows))
