"""`--method prune`: the widths for a budget, and the network refitted to them."""

from collections.abc import Sequence
from functools import cached_property

from torch import nn

from edgepack.data.samples import Samples
from edgepack.graph.forms import PRUNE
from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.editable import arranged_like
from edgepack.methods.core.options import SearchOptions
from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.probing import probed_errors
from edgepack.methods.fitting.refitting import refitted
from edgepack.methods.layers import Budget, Choices, Layer, Option
from edgepack.methods.prune.pruner import Pruner
from edgepack.methods.search import driver
from edgepack.methods.search.descent import descend
from edgepack.methods.search.removals import Removals, planned_removals, without
from edgepack.models.rebuild import RebuiltModule
from edgepack.util.errors import EdgepackError


def run(context: Context, options: SearchOptions) -> Outcome:
    if any(node.op == "binary_conv2d" for node in context.model.graph.nodes):
        raise EdgepackError(f"{context.model.name} is binary; prune it with --method binary --prune")
    return driver.run(Pruning(context, options))


class Pruning(driver.SearchMethod):
    """Widths depend on each other, so its candidates are whole networks: the rungs of `descent`."""

    def __init__(self, context: Context, options: SearchOptions) -> None:
        super().__init__(context, options)
        self._probing: Samples | None = None
        if self.samples:  # The last examples check the estimates that the first ones give.
            count = min(self.samples, len(context.search_samples)) // 4
            self._probing = context.search_samples.select(slice(len(context.search_samples) - count, None))
            self.samples = min(self.samples, len(context.search_samples) - count)

    @cached_property
    def pruner(self) -> Pruner:
        return Pruner(self.context.model.graph, self.context.layers, self.options.rank_step)

    def forms(self, layer: Layer) -> Sequence[str]:
        return [PRUNE]

    def _removals(self, filters: dict[str, int]) -> Removals:
        makers = self.pruner.channels.makers
        return planned_removals(
            self.pruner.channels, {x: filters.get(x, len(made)) for x, made in makers.items()}
        )

    def planned(self, rows: Sequence[LayerPlan]) -> Choices:
        channels, choices = self.pruner.channels, {}
        kept = without(channels, self._removals({r.name: r.filters for r in rows if r.filters is not None}))
        for layer in (layer for layer in self.context.layers if not layer.obstacle):
            masks = [self.pruner.kept_of(kept, x) for x in (layer.nodes[0].inputs[0], layer.nodes[0].output)]
            inputs, outputs = (
                width if isinstance(mask, slice) else int(mask.sum())
                for mask, width in zip(masks, layer.widths, strict=True)
            )
            if (inputs, outputs) != layer.widths:
                choices[layer.name] = layer.option(PRUNE, None, widths=(inputs, outputs))
        return choices

    def candidates(self, budgets: Sequence[Budget]) -> list[list[Choices]]:
        pruner, layers = self.pruner, self.context.layers
        if not pruner.sizes:
            raise EdgepackError(
                f"no channel of {self.context.model.name} can be removed: each is tied to an input, an "
                "output, a layer that is excluded or compressed, or an operator that mixes channels; "
                "lower --rank-step, or use --method lowrank"
            )
        self.prepare([])
        totals = [budget.original(layers) or 1 for budget in budgets]

        def cost(layer: Layer, option: Option) -> float:
            return sum(b.cost(layer, option) / total for b, total in zip(budgets, totals, strict=True))

        rungs = descend(layers, pruner.channels, pruner.errors, {}, cost)[1:]
        dense = {name: Option.dense(self.layers[name]) for rung in rungs[-1:] for name in rung.choices}
        found: list[Choices] = [{**dense, **rung.choices} for rung in rungs]
        self._errors = {id(choices): rung.error for choices, rung in zip(found, rungs, strict=True)}
        self.reasons = dict.fromkeys(self.layers.keys() - dense, "its channels cannot go") | self.reasons
        return [found]

    def prepare(self, candidates: Sequence[Choices]) -> None:
        context, pruner = self.context, self.pruner
        if pruner.errors:
            return
        pruner.rank(self.moments(pruner.wanted))
        if self._probing and not context.plan:
            pruner.correct(
                probed_errors(
                    context.model.module, context.task, pruner.probes(), self._probing, context.recipe.seed
                )
            )

    def error(self, candidate: Choices) -> float:
        return self._errors[id(candidate)]

    def apply(self, choices: Choices) -> nn.Module:
        context, pruner = self.context, self.pruner
        kept = pruner.kept(self._removals({name: o.widths[1] for name, o in choices.items() if o.widths}))
        graph, original = pruner.narrowed(kept), context.model.graph
        if self.samples and choices:
            inputs = Calibration.of(original, context.calibration_samples.first(self.samples))
            untouched = [layer.name for layer in context.layers if layer.obstacle == "excluded"]
            graph = refitted(graph, original, inputs, choices, lambda x: pruner.kept_of(kept, x), untouched)
        return arranged_like(context.model, RebuiltModule(graph))
