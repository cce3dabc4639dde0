"""`--method int8` from end to end: measure, choose the precisions, round, and fine-tune."""

from collections.abc import Mapping
from dataclasses import asdict
from math import inf, sqrt
from typing import Any

import torch

from edgepack.graph.graph import Graph
from edgepack.graph.integer_form import with_real_weights
from edgepack.graph.quantising import can_quantise
from edgepack.graph.subpixel import can_be_ordinary, without_transposed
from edgepack.methods.access import arranged_like
from edgepack.methods.context import Context, Outcome
from edgepack.methods.editing import rebuilt
from edgepack.methods.int8.activations import tabled_by
from edgepack.methods.int8.choosing import within
from edgepack.methods.int8.options import CLASSIFIER_ERROR, OTHER_ERROR, Int8Options
from edgepack.methods.int8.quantiser import Choice, Draft, Quantiser
from edgepack.methods.layers import Layer
from edgepack.methods.plan import LayerPlan, Plan
from edgepack.models.latents import latent_weights
from edgepack.models.preprocessing import is_untrained
from edgepack.training.balance import is_class_scores
from edgepack.training.devices import from_first_process
from edgepack.training.quantised import Twin, gentler
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step

_MARGIN = 2.0
"""Synthesised inputs give the right means and variances, but lower peaks than real ones."""
_RUNS_SHARE = 0.04
"""Of the squared error that a layer may leave: what its runs may add, for their speed."""


def run(context: Context, options: Int8Options) -> Outcome:
    model, graph = context.model, with_real_weights(context.model.graph)
    reasons = {layer.name: why for layer in context.layers if (why := _obstacle(layer))}
    graph = without_transposed(graph, reasons)
    macs = {layer.name: layer.macs for layer in context.layers if layer.name not in reasons}
    if not macs:
        raise EdgepackError(
            f"{model.name} has no layer to quantise ({'; '.join(dict.fromkeys(reasons.values()))}); "
            "leave some convolution or dense layer in"
        )
    planned = context.plan and _choice_of(context.plan, macs, reasons)
    # The answers of random weights mean nothing, so such a model gets the fastest form.
    limit = options.layer_error or (inf if options.plain or is_untrained(model) else default_error(graph))
    run_error = _RUNS_SHARE * limit**2
    inputs, margin = context.calibration_inputs(options), _MARGIN if context.synthesises(options.plain) else 1
    quantiser = Quantiser(graph, inputs, context.recipe.seed, run_error, options.plain, margin)
    with step("Choosing ranges and precisions"):
        if planned:
            draft, spared = quantiser.draft(planned), dict[str, float]()
            reasons = dict.fromkeys(macs, "float32 in the plan") | reasons
        else:
            draft, spared = within(quantiser, macs, limit**2)
    reasons |= {name: f"int8 would leave an output error of {sqrt(own):.2g}" for name, own in spared.items()}
    if not draft.choice.integer and spared:
        raise EdgepackError(
            f"every layer of {model.name} would leave more than an error of {limit:g} in int8, and the best "
            f"{sqrt(min(spared.values())):.2g}; raise --layer-error"
        )
    # Machines may round differently, and all have to train the same network.
    result = rebuilt(model, from_first_process(quantiser.build(draft)), latent_weights(model.module))
    if context.recipe.epochs:
        twin, context.recipe = Twin(result), gentler(context.recipe)
        context.finetune(twin, settings=asdict(options))
        result = result.with_module(twin.fixed())
    return Outcome(arranged_like(model, result.module), _describe(context, draft, reasons), label="int8")


def _obstacle(layer: Layer) -> str | None:
    if layer.obstacle == "excluded":
        return "excluded"
    if all(can_quantise(node) or can_be_ordinary(node) for node in layer.nodes):
        return None
    kinds = {
        "binary_conv2d": "binary already",
        "conv_transpose2d": "transposed, by two strides",
        "matmul": "has no weight",
    }
    return kinds.get(layer.nodes[0].op, f"a {layer.nodes[0].op}")


def default_error(graph: Graph) -> float:
    """A classifier keeps its answer under errors that would show in a picture or a box."""
    scores = all(is_class_scores(torch.empty(graph.shapes[name], device="meta")) for name in graph.outputs)
    return CLASSIFIER_ERROR if scores else OTHER_ERROR


def _choice_of(plan: Plan, macs: Mapping[str, int], reasons: Mapping[str, str]) -> Choice:
    rows = plan.rows_to_apply(dict.fromkeys(macs, ("int8",)), reasons)
    if not rows:
        raise EdgepackError("the plan has no layer in int8; give some layer the form int8")
    floated = {row.name for row in plan.layers if row.activation == "float32"}
    runs = {row.name: row.runs for row in rows if row.runs is not None}
    return Choice(frozenset(row.name for row in rows), frozenset(floated), runs)


def _describe(context: Context, draft: Draft, reasons: Mapping[str, str]) -> Plan:
    tabled, choice, rows = set(tabled_by(draft.graph).values()), draft.choice, []
    for layer in context.layers:
        name, columns = layer.name, dict[str, Any]()
        if name in choice.integer:
            columns = {
                "form": "int8",
                "error": sqrt(draft.layer_errors[name]),
                "runs": draft.keeps_runs(name),
            }
            columns["activation"] = "table" if name in tabled else None
        if name in choice.float_activations and name in tabled:
            columns["activation"] = "float32"
        rows.append(LayerPlan.of(layer, None, None if name in choice.integer else reasons[name], **columns))
    share = sum(row.macs_after for row in rows if row.form == "int8") / sum(row.macs_after for row in rows)
    summary = f"{share:.1%} of the MACs are in int8. The layers' errors are estimates."
    return context.describe(rows, notes=(summary,), figures={"int8_macs": share})
