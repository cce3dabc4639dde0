"""`--method int8` measures a network, chooses its precisions, rounds it, and fine-tunes it.

Batch norms are folded into their layers, and one pass collects the `statistics` that price every choice in
the outputs' error. `equalising` evens out each value's channels, `ranges` balances rounding against clipping,
and `float_layers` spares what would lose too much. The `weights` are then rounded, and the biases refitted.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from math import sqrt
from typing import Any

from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.editing import arranged_like
from edgepack.methods.core.finetuning import finetune
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.int8.activations import tabled_by
from edgepack.methods.int8.options import Int8Options
from edgepack.methods.int8.precisions import Precisions
from edgepack.methods.int8.quantiser import Choice, Draft
from edgepack.training.quantised import FakeQuantised, gentler
from edgepack.util.errors import EdgepackError


def run(context: Context, options: Int8Options) -> Outcome:
    precisions = Precisions(context, options)
    reasons = precisions.obstacles
    if context.plan:
        precision = precisions.planned(_choice_of(context.plan, precisions.shares, reasons))
        result = precisions.model(precision)
        reasons = dict.fromkeys(precisions.shares, "float32 in the plan") | reasons
    else:
        precision, result = precisions.default()
    draft, spared = precision.draft, precision.spared
    reasons |= {name: f"int8 would leave an output error of {sqrt(own):.2g}" for name, own in spared.items()}
    if not draft.choice.integer and spared:
        raise EdgepackError(
            f"every layer of {context.model.name} would leave more than an error of {precision.limit:g} "
            f"in int8, and the best {sqrt(min(spared.values())):.2g}; raise --layer-error"
        )
    if context.recipe.epochs:
        finetune(context, rounding := FakeQuantised(result), asdict(options), recipe=gentler(context.recipe))
        result = result.with_module(rounding.fixed())
    return Outcome(
        arranged_like(context.model, result.module), _describe(context, draft, reasons), label="int8"
    )


def _choice_of(plan: Plan, layers: Iterable[str], reasons: Mapping[str, str]) -> Choice:
    rows = plan.rows_to_apply(dict.fromkeys(layers, ("int8",)), reasons)
    if not rows:
        raise EdgepackError("the plan has no layer in int8; give some layer the form int8")
    floated = {row.name for row in plan.layers if row.activation == "float32"}
    tables = frozenset(row.name for row in rows if row.activation == "table")
    runs = {row.name: row.runs for row in rows if row.runs is not None}
    return Choice(frozenset(row.name for row in rows), frozenset(floated), runs, tables=tables)


def _describe(context: Context, draft: Draft, reasons: Mapping[str, str]) -> Plan:
    tabled, choice, rows = set(tabled_by(draft.graph).values()), draft.choice, []
    curved = {node.layer for node in draft.layers if "sum_fraction" in node.attrs}
    for layer in context.layers:
        name, columns = layer.name, dict[str, Any]()
        if name in choice.integer:
            columns = {
                "form": "int8",
                "error": sqrt(draft.layer_errors[name]),
                "runs": draft.keeps_runs(name),
            }
            columns["activation"] = "int16" if name in curved else "table" if name in tabled else None
        if name in choice.float_activations and name in tabled:
            columns["activation"] = "float32"
        rows.append(LayerPlan.of(layer, None, None if name in choice.integer else reasons[name], **columns))
    share = sum(row.macs_after for row in rows if row.form == "int8") / sum(row.macs_after for row in rows)
    summary = f"{share:.1%} of the MACs are in int8. The layers' errors are estimates."
    return context.describe(rows, notes=(summary,), figures={"int8_macs": share})
