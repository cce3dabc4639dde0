"""This is the one way into every method. `edgepack.compression` adds what needs a board."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor

from edgepack.data.datasets import frozen
from edgepack.data.samples import Samples
from edgepack.formats.accuracy import AccuracyLoss
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.graph.integer.form import is_quantised
from edgepack.methods import layers
from edgepack.methods.core.comparison import Agreement, Inputs, agreement
from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.editing import accessible, with_real_numbers
from edgepack.methods.core.plan import Plan
from edgepack.methods.layers import Budget
from edgepack.methods.registry import Method, find_method
from edgepack.models.model import Model
from edgepack.models.preprocessing import is_untrained
from edgepack.models.sources import ModelSource, ShapeSource, open_model
from edgepack.tasks.metric import Metric
from edgepack.tasks.scores import Interval, Score, Scores
from edgepack.tasks.task import Loss
from edgepack.training.api import private_copy, refuse_leftovers, released, take_settings
from edgepack.training.data import Data, open_data
from edgepack.training.devices import pick_device, process_rank
from edgepack.training.evaluation import predictions, score_of
from edgepack.training.recipe import Recipe
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, refuse_overwrite
from edgepack.util.progress import note, step

_COMPARED, _COMPARED_VALUES = 1000, 40_000_000
"""At most so many examples are compared with the original, and fewer large ones if they have labels too."""


@dataclass(frozen=True)
class Compression:
    model: Model
    plan: Plan
    before: Scores | None
    after: Scores | None
    """Both scores are from held-out examples, and are None without any."""
    trained: bool = False
    original: Model = field(kw_only=True)
    agreement: Agreement = field(kw_only=True)
    difference: Interval | None = field(default=None, kw_only=True)
    """An accuracy goal gives the result's score less the original's, on examples that did not steer it."""
    loss: AccuracyLoss | None = field(default=None, kw_only=True)
    """This is what the task lost, or None where no real examples were held out."""

    def findings(self) -> list[str]:
        """Say what compression did to the model's answers, in words."""
        lines = [str(self.agreement)]
        if self.after:
            before = f" (before: {self.before})" if self.before else ""
            lines.append(f"On {self.after.examples:,} held-out examples: {self.after}{before}")
        if self.loss:
            lines.append(str(self.loss))
        elif self.agreement.inputs in ("synthesised", "random") and not self.model.random_weights:
            lines.append("What it loses in accuracy is not known; --data would show it, even without labels.")
        if self.difference:
            lines.append(f"Difference from the original: {self.difference}")
        return lines


@torch.inference_mode(False)
def compress_with_plan(
    model: ModelSource,
    method: str = "lowrank",
    *,
    weights: StrPath | None = None,
    shape: ShapeSource | None = None,
    example_input: Any = None,
    outputs: str | Sequence[str] | None = None,
    flops: float | None = None,
    params: float | None = None,
    budgets: Sequence[Budget] = (),
    budget_for: Callable[[Model, list[layers.Layer]], Budget] | None = None,
    plan: Plan | StrPath | None = None,
    exclude: str | Sequence[str] = (),
    data: Any = None,
    preprocessing: PreprocessingSource = None,
    trust_data: bool = False,
    epochs: int = 0,
    loss: Loss | None = None,
    metric: Metric | None = None,
    device: str | torch.device | None = None,
    checkpoint: StrPath | None = None,
    **settings: Any,
) -> Compression:
    """Compress a model to the shares `flops` and `params` of its MACs and weights, or to other `budgets`.

    `budget_for` makes that of `latency`, once the model has been read.
    `settings` are the fields of the method's options (see `registry`) and of the fine-tuning `Recipe`.
    """
    chosen = find_method(method)
    settings["epochs"] = epochs
    options, recipe = take_settings(chosen.options, settings), take_settings(Recipe, settings)
    refuse_leftovers(settings, chosen.options, Recipe)
    device = pick_device(device)
    refuse_overwrite(checkpoints_of(checkpoint), [model, weights, data, plan])
    if epochs and data is None:
        raise EdgepackError("--epochs needs examples to train on; give --data")
    shares = (("flops", layers.macs, flops), ("params", layers.weights, params))
    budgets = [*(Budget(name, cost, share) for name, cost, share in shares if share is not None), *budgets]
    plan = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
    if plan and plan.method != method:
        raise EdgepackError(f"the plan is for the method {plan.method!r}; give --method {plan.method}")
    goals = {goal: getattr(options, goal, None) for goal in chosen.goal_names} | {
        "latency": budget_for,
        "plan": plan,
    }
    chosen.check_goals(
        [*(b.name for b in budgets), *(name for name, goal in goals.items() if goal is not None)]
    )

    with step("Reading the model"):
        original = private_copy(
            open_model(model, weights=weights, shape=shape, example_input=example_input, outputs=outputs),
            preprocessing,
        )
        given = original
        if data is not None and not (chosen.packs or original.graph.packed):
            original = with_real_numbers(original)
        _check_order(original, chosen)
        arrived = None if original is given else given
        calibrates = data is not None or not (options.plain or is_untrained(original))
        original, found = accessible(original, exclude, needs_batches=calibrates)
    if original.random_weights:
        note(f"{original.name} has random weights; give trained ones with --weights.")
    source = unseen = None
    if data is not None:
        trains = bool(epochs) or chosen.trains
        opened = open_data(data, original, trains=trains, trust=trust_data, own_task=bool(loss or metric))
        source, unseen = _set_aside(opened)
        original.preprocessing = source.preprocessing
    if budget_for:
        budgets.append(budget_for(original, found))
    context = Context(original, found, budgets, plan, source, recipe, loss, metric, device, method=method)
    context.arrived = arrived
    context.checkpoint = Path(checkpoint) if checkpoint else None
    outcome: Outcome = resolve_name(chosen.run)(context, options)

    scores: Sequence[Score] = ()
    before = (arrived or original).module
    held_out = outcome.report_on or (source and source.test)
    held_out = held_out and context.scorable(held_out)
    if held_out and held_out.labelled and process_rank() == 0:
        held_out, modules = frozen(held_out), {"the original": before, "the result": outcome.module}
        runs = (predictions(module, held_out, device, f"Scoring {name}") for name, module in modules.items())
        scores = [score_of(context.task, batches, held_out) for batches in runs]
    inputs = _inputs_to_compare(context, held_out or unseen, options.plain)
    agrees, estimates = agreement(context.task, before, outcome.module, *inputs, device)
    lost = None
    if (pair := scores or estimates) and not original.random_weights:
        lost = pair[1].loss_from(pair[0], original.name, labelled=bool(scores))
    released(original.module)
    result = original.with_module(
        released(outcome.module),
        name=f"{original.name}-{outcome.label or method + str(round(100 * outcome.plan.share('macs')))}",
        # Without this step's loss, those of earlier steps would pass for the whole.
        losses=(*original.losses, lost) if lost else (),
        random_weights=original.random_weights and not epochs,
    )
    return Compression(
        result,
        outcome.plan,
        scores[0].as_scores() if scores else None,
        scores[1].as_scores() if scores else None,
        context.trainings > 0,
        original=original,
        agreement=agrees,
        difference=outcome.difference,
        loss=lost,
    )


def _check_order(model: Model, method: Method) -> None:
    """Refuse a method that comes too late: shapes change first, then the precision, and packing is last."""
    if method.packs:
        return
    if model.graph.packed:
        raise EdgepackError(
            f"{model.name} is DCT-packed, and --method {method.name} would undo that; "
            "apply it to the unpacked model, and pack last"
        )
    if method.quantises and any(node.op == "quantise" for node in model.graph.nodes):
        raise EdgepackError(
            f"{model.name} is quantised already; give --data to round it again, "
            "or fine-tune it with `edgepack train`"
        )
    if not method.quantises and is_quantised(model.graph):
        raise EdgepackError(
            f"{model.name} is quantised, and --method {method.name} needs float32 weights; "
            "give --data, or apply it to the float model, and quantise the result"
        )


def checkpoints_of(path: StrPath | None) -> list[Path]:
    """List the files that a compression with this checkpoint would replace or remove."""
    return [Path(path), *map(Path, glob.glob(f"{glob.escape(str(path))}.[0-9]*"))] if path else []


def _set_aside(data: Data) -> tuple[Data, Samples | None]:
    """Where no labelled examples are held out, set some others aside to compare the result on."""
    count = min(max(len(data.train) // 10, min(len(data.train) // 4, 32)), _COMPARED)
    if data.test or not count:
        return data, None
    shuffled = data.train.shuffled(0)
    return replace(data, train=shuffled.select(slice(count, None))), shuffled.first(count)


def _inputs_to_compare(
    context: Context, held_out: Samples | None, plain: bool
) -> tuple[Samples | list[list[Tensor]], Inputs]:
    if held_out:
        kind: Inputs = "held-out" if held_out.labelled else "unlabelled held-out"
        few = max(_COMPARED_VALUES // held_out.example()[0].numel(), 16) if held_out.labelled else _COMPARED
        return held_out.shuffled(0).first(min(few, _COMPARED)), kind
    if context.examples.synthesises(plain):
        return context.examples.synthetic.unseen, "synthesised"
    return context.examples.noise(1), "random"
