"""`--method binary` converts to XNOR form (Rastegari et al., 2016), trains, and prunes for any goal."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from edgepack.methods.binary import pruning
from edgepack.methods.binary.accounting import accounts
from edgepack.methods.binary.convert import FIRST, binarise, one_batch, reasons_to_stay_real
from edgepack.methods.binary.counts import PruningGoal
from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.binary.retraining import Runs
from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.editing import editable
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.layers import Layer, Option, excluded_names, list_layers
from edgepack.methods.search.channels import Channels
from edgepack.methods.search.removals import planned_removals, without
from edgepack.models.model import Model
from edgepack.models.preprocessing import is_untrained
from edgepack.training.api import draw_weights
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step


def run(context: Context, options: BinaryOptions) -> Outcome:
    if options.criterion == "scratch" and not context.recipe.epochs:
        raise EdgepackError("--criterion scratch draws new weights; give --data and --epochs to train them")
    model, layers = editable(context.model, context.layers)
    planned = _read_plan(context.plan, layers) if context.plan else None
    unplanned = set() if planned is None else {layer.name for layer in layers} - set(planned)
    real = reasons_to_stay_real(model.graph, layers, unplanned)
    _check_layers(context, layers, real, planned)
    if chosen := [x.name for x in layers if x.name not in real and x.nodes[0].op == "conv2d"]:
        if not context.recipe.epochs:
            _require_plain(
                context, options, "made binary is near chance until it is trained", "--data and --epochs"
            )
        with step(f"Making {len(chosen)} convolutions binary"):
            react = (options.block or _default_block(context, options, layers)) == "react"
            model = binarise(model, chosen, one_batch(context), react)

    # The counts are checked against the layers before any time goes into training.
    whole = {*excluded_names(layers), *(name for name, why in real.items() if why == FIRST)}
    channels, unpruned = Channels(model.graph, whole), accounts(model.graph).filters
    removals = None if planned is None else planned_removals(channels, planned)
    target = None
    if options.prune or options.alpha or context.budgets:
        if not channels.groups:
            raise EdgepackError(
                f"no binary filter of {context.model.name} can be removed: each is tied to the first "
                "layer, an output, an excluded layer or an operator that mixes channels. "
                "Leave out the pruning goal, or convert the float model with --block xnor"
            )
        if not options.alpha:
            target = PruningGoal(channels, layers, options.prune, context.budgets, options.filter_step)
            removals = target.removals()
    prunes = bool(options.alpha or (removals and any(removals.values())))
    if prunes and options.criterion == "gates" and not context.data:
        raise EdgepackError(
            "the gates are learned from examples; give --data, or --criterion msf-layerwise and --plain"
        )
    if prunes and not context.data:
        _require_plain(context, options, "that loses filters needs retraining", "--data")

    runs = Runs(context, options)
    if options.criterion == "scratch":
        model = channels.cut(model, without(channels, removals or {}))
        draw_weights(model.module, context.recipe.seed)
        model = runs.train(model, from_scratch=True, warm_up=options.warm_up)
    else:
        if context.recipe.epochs:
            fresh = context.model.random_weights
            model = runs.train(model, from_scratch=fresh, warm_up=options.warm_up if chosen or fresh else 0)
        if prunes and target and context.data:
            removals = pruning.share_out(runs, model, target)
        if prunes and removals and options.criterion == "msf-layerwise":
            model = pruning.all_at_once(runs, model, Channels(model.graph, whole), removals)
        elif prunes:
            model = pruning.bottom_up(runs, model, whole, removals)
    plan = _describe(context, layers, real, model, unpruned)
    pfr = plan.figures["pfr"]
    return Outcome(model.module, plan, label=f"binary-pfr{100 * pfr:.0f}" if pfr else "binary")


def _default_block(context: Context, options: BinaryOptions, layers: Sequence[Layer]) -> str:
    """Shortcuts need training. They also tie a layer's filters to its input's channels, so few can go."""
    widths = {layer.name: layer.widths[1] for layer in layers if layer.forms}
    rows = context.plan.layers if context.plan else ()
    narrowed = any(row.filters not in (None, widths.get(row.name)) for row in rows)
    prunes = options.prune or options.alpha or context.budgets or narrowed
    return "react" if context.recipe.epochs and not prunes else "xnor"


def _require_plain(context: Context, options: BinaryOptions, harm: str, remedy: str) -> None:
    if not (options.plain or is_untrained(context.model)):
        raise EdgepackError(f"a network {harm}; give {remedy}, or --plain to get it untrained")


def _read_plan(plan: Plan, layers: Sequence[Layer]) -> dict[str, int]:
    """Read how many filters each layer that is to be binary keeps."""
    widths = {layer.name: layer.widths[1] if layer.forms else 0 for layer in layers}
    rows = plan.rows_to_apply(dict.fromkeys(widths, ("binary",)), {})
    return {row.name: widths[row.name] if row.filters is None else row.filters for row in rows}


def _check_layers(
    context: Context, layers: Sequence[Layer], real: Mapping[str, str], planned: Mapping[str, int] | None
) -> None:
    for layer in layers if planned is not None else ():
        if layer.name in real and layer.name in (planned or ()):
            raise EdgepackError(
                f"the plan makes {layer.name} binary, but it stays real ({real[layer.name]}); "
                "give it the form dense"
            )
        if layer.name not in real and layer.name not in (planned or ()):
            raise EdgepackError(f"{layer.name} is binary already; give it the form binary in the plan")
    if len(real) == len(layers):
        reasons = ", ".join(dict.fromkeys(real.values()))
        raise EdgepackError(
            f"no layer of {context.model.name} can be made binary ({reasons}); it needs an "
            "ungrouped convolution between its first and last layers. Try --method lowrank"
        )


def _describe(
    context: Context, layers: Sequence[Layer], real: Mapping[str, str], result: Model, unpruned: int
) -> Plan:
    rows, found = [], {layer.name: layer for layer in list_layers(result)}
    for old, new in ((layer, found[layer.name]) for layer in layers):
        option = Option.dense(new)  # A real layer shrinks with the binary ones beside it.
        if old.name in real:
            rows.append(LayerPlan.of(old, option, real[old.name]))
        else:
            rows.append(LayerPlan.of(old, option, None, form="binary", filters=new.widths[1]))
    before, after = accounts(context.model.graph), accounts(result.graph)
    removed = unpruned - after.filters
    figures = {f"{name}_after": value for name, value in asdict(after).items()}
    figures |= {f"{name}_before": value for name, value in asdict(before).items()}
    figures |= {"filters_before": unpruned, "pfr": removed / unpruned}

    def change(name: str) -> str:
        old, new = figures[f"{name}_before"], figures[f"{name}_after"]
        return f"{old:,} to {new:,} ({old / new:.1f}x less)"

    notes = (
        f"Binary filters removed (PFR): {removed:,} of {unpruned:,}, {removed / unpruned:.1%}",
        f"FLOPs as the paper counts them, a binary MAC as 1/64: {change('flops')}",
        f"Memory bits as the paper counts them: {change('memory_bits')}",
        f"Bytes stored: {change('stored_bytes')}. `edgepack deploy` measures the program.",
    )
    return context.describe(rows, notes=notes, figures=figures)
