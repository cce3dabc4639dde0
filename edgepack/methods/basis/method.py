"""The filter-basis method from end to end: choose or replay the bases, initialise them, fine-tune."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.methods.basis import choices, layout
from edgepack.methods.basis.choices import Choice
from edgepack.methods.basis.fitting import Spectrum, Target, refit_coefficients
from edgepack.methods.basis.options import BasisOptions
from edgepack.methods.batchnorm import recalibrate
from edgepack.methods.bottom_up import fit_bottom_up
from edgepack.methods.context import Context, Outcome
from edgepack.methods.layers import Layer
from edgepack.methods.lowrank.calibration import collect_moments
from edgepack.nn import BasisConv2d
from edgepack.training.devices import from_first_process
from edgepack.training.loop import Extension
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import step


def run(context: Context, options: BasisOptions) -> Outcome:
    goals = {"a budget": context.budgets, "--basis-size": options.basis_size, "--plan": context.plan}
    given = [name for name, goal in goals.items() if goal]
    if len(given) != 1:
        raise EdgepackError(
            (f"{' and '.join(given)} contradict each other" if given else "nothing says how far to compress")
            + "; give one of a budget (any of --params, --flops, --latency), --basis-size, or --plan"
        )
    if options.gamma and not context.recipe.epochs:
        raise EdgepackError("--gamma weighs a term of the fine-tuning loss; give --epochs, or omit it")
    if context.plan:
        chosen = choices.from_plan(context.plan, context.layers)
        reasons = {layer.name: reason for layer in context.layers if (reason := layout.obstacle(layer))}
        bases = _Bases(context, options, [layer for one, _ in chosen for layer in one.layers])
        otherwise = "dense in the plan"
    else:
        reasons = layout.reasons_to_leave(context.layers)
        bases = _Bases(context, options, [layer for layer in context.layers if layer.name not in reasons])
        if not bases.layers:
            raise EdgepackError(
                f"no layer of {context.model.name} can have a basis "
                f"({'; '.join(dict.fromkeys(reasons.values()))}). Start from the uncompressed model, "
                "or use --method lowrank"
            )
        chosen = bases.of_size(options.basis_size) if options.basis_size else bases.within_budgets()
        otherwise = (
            "that basis would save nothing" if options.basis_size else "the budget is better saved elsewhere"
        )
    with step("Fitting the bases"):
        module = bases.build(chosen)
    originals = {layer.name: layout.conv_of(layer).weight for one, _ in chosen for layer in one.layers}
    context.finetune(module, JointLoss(originals, options.gamma) if options.gamma else None, asdict(options))
    return Outcome(module, choices.describe(context.model.name, context.layers, chosen, reasons, otherwise))


class _Bases:
    def __init__(self, context: Context, options: BasisOptions, layers: list[Layer]) -> None:
        self.context, self.options, self.layers = context, options, layers
        self.samples = context.calibration_count(options.samples, options.plain)
        self.offered = [layout.layouts(one, options.splits) for one in layout.families(layers, options.share)]
        self.spectrum = cache(lambda one: Spectrum(one, self.targets))

    @cached_property
    def targets(self) -> dict[str, Target]:
        for layer in self.layers:
            if not layout.conv_of(layer).weight.isfinite().all():
                raise EdgepackError(f"{layer.name} has NaN or infinite weights; check the checkpoint")
        moments = {}
        if self.samples:
            wanted = [(layer.name, "channel") for layer in self.layers]
            samples = self.context.search_samples.first(self.samples)
            moments = collect_moments(self.context.model.module, wanted, samples, self.context.recipe.seed)
        return {layer.name: Target(layer, moments.get((layer.name, "channel"))) for layer in self.layers}

    def of_size(self, size: int) -> list[Choice]:
        if self.options.splits == "search":
            raise EdgepackError("--splits search needs a budget; with --basis-size give optimal or a count")
        chosen = [(one, size) for (one,) in self.offered if size <= one.largest_saving_size]
        if not chosen:
            largest = max(one.largest_saving_size for (one,) in self.offered)
            raise EdgepackError(
                f"--basis-size {size} saves weights in no layer; the largest that does is {largest}"
            )
        return chosen

    def within_budgets(self) -> list[Choice]:
        menu = choices.Menu(self.context.layers, self.offered, self.context.budgets, self.options.rank_step)
        _ = self.targets  # Its progress bar cannot run inside the search's.
        chosen = menu.best(lambda one: self.spectrum(one).errors(one.largest_saving_size))
        # Machines may round an SVD differently, and all have to train the same shapes.
        every = [one for layouts in self.offered for one in layouts]
        agreed = from_first_process([(every.index(one), size) for one, size in chosen])
        return [(every[index], size) for index, size in agreed]

    def build(self, chosen: list[Choice]) -> nn.Module:
        new: dict[str, BasisConv2d] = {}
        for one, size in chosen:
            new |= self.spectrum(one).layers(size)
        if not self.samples or not new:
            return self.context.replaced(new)
        original, images = self.context.model.module, self.context.calibration_images(self.samples)
        fit_bottom_up(original, new, images, lambda name, x, wanted: refit_coefficients(new[name], x, wanted))
        module = self.context.replaced(new)
        recalibrate(module, original, images)
        return module


class JointLoss(Extension):
    """The paper's `gamma * sum |W - BA|^2`, each term over `|W|^2` so that one gamma suits all layers."""

    def __init__(self, originals: Mapping[str, Tensor], gamma: float) -> None:
        super().__init__()
        self.names, self.gamma = list(originals), gamma
        for index, weight in enumerate(originals.values()):
            self.register_buffer(f"original{index}", weight.detach().clone(), persistent=False)

    def loss(self, module: nn.Module, inputs: Tensor, outputs: Any) -> Tensor:
        total = torch.zeros((), device=inputs.device)
        for name, original in zip(self.names, self.buffers(), strict=True):
            layer: Any = module.get_submodule(name)
            total = total + (layer.dense_weight() - original).square().sum() / (
                original.square().sum() + 1e-20
            )
        return self.gamma * total
