"""The filter-basis method: which bases a network may have, and the joint loss that fine-tunes them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.plan import LayerPlan, Plan
from edgepack.methods.factorise.basis import sharing
from edgepack.methods.factorise.basis.options import BasisOptions
from edgepack.methods.factorise.basis_fitting import BasisSpectrum, WeightedFilters, refit_coefficients
from edgepack.methods.factorise.basis_layout import BasisLayout, bases_in, basis_obstacle, planned_bases
from edgepack.methods.layers import Budget, Choices, Layer
from edgepack.methods.search import driver
from edgepack.training.loop import Extension
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track


def run(context: Context, options: BasisOptions) -> Outcome:
    if options.gamma and not context.recipe.epochs:
        raise EdgepackError("--gamma weighs a term of the fine-tuning loss; give --epochs, or omit it")
    method = Bases(context, options)
    outcome = driver.run(method, method.of_size(options.basis_size) if options.basis_size else None)
    return replace(outcome, plan=outcome.plan.model_copy(update={"notes": _about_added_macs(outcome.plan)}))


class Bases(driver.SearchMethod):
    options: BasisOptions
    remedies = (
        "Raise it, lower --rank-step, or use --method lowrank, which also takes dense and grouped layers"
    )

    def obstacle(self, layer: Layer) -> str | None:
        return basis_obstacle(layer)

    def forms(self, layer: Layer) -> Sequence[str]:
        return ["basis"]

    def planned(self, rows: Sequence[LayerPlan]) -> Choices:
        return planned_bases(rows, self.layers)

    def _layouts(self) -> list[list[BasisLayout]]:
        """Of each family. As in the paper, the layers at the network's two ends stay dense."""
        layers = self.context.layers
        if len(layers) > 2:
            self.reasons.setdefault(layers[0].name, "the first layer")
            self.reasons.setdefault(layers[-1].name, "the last layer")
        families = sharing.families([x for x in layers if x.name not in self.reasons], self.options.share)
        if not families:
            raise EdgepackError(
                f"no layer of {self.context.model.name} can have a basis "
                f"({'; '.join(dict.fromkeys(self.reasons.values()))}). Start from the uncompressed model, "
                "or use --method lowrank"
            )
        return [sharing.layouts(family, self.options.splits) for family in families]

    def of_size(self, size: int) -> Choices:
        if self.options.splits == "search":
            raise EdgepackError("--splits search needs a budget; with --basis-size give optimal or a count")
        layouts = [one for (one,) in self._layouts()]
        if size > (largest := max(one.largest_saving_size for one in layouts)):
            raise EdgepackError(
                f"--basis-size {size} saves weights in no layer; the largest that does is {largest}"
            )
        self.reasons = dict.fromkeys(self.layers, "that basis would save nothing") | self.reasons
        chosen = (one.options(size) for one in layouts if size <= one.largest_saving_size)
        return {name: option for options in chosen for name, option in options.items()}

    def candidates(self, budgets: Sequence[Budget]) -> list[list[Choices]]:
        """All sizes of all layouts that save weights."""
        step = self.options.rank_step
        return [
            [one.options(size) for one in layouts for size in range(step, one.largest_saving_size + 1, step)]
            for layouts in self._layouts()
        ]

    def prepare(self, candidates: Sequence[Choices]) -> None:
        layouts = dict.fromkeys(one for candidate in candidates for one in bases_in(candidate, self.layers))
        layers = {layer.name: layer for one in layouts for layer in one.layers}
        moments = self.moments([(name, "channel") for name in layers])
        targets = {
            name: WeightedFilters(layer, moments.get((name, "channel"))) for name, layer in layers.items()
        }
        self._spectra: dict[BasisLayout, BasisSpectrum] = {}
        self._errors: dict[BasisLayout, list[float]] = {}
        for one in track(layouts, "Decomposing layers"):
            self._spectra[one] = BasisSpectrum(one, targets)
            if not (self.context.plan or self.options.basis_size):
                self._errors[one] = self._spectra[one].errors(one.largest_saving_size).tolist()

    def error(self, candidate: Choices) -> float:
        return sum(self._errors[one][size - 1] for one, size in bases_in(candidate, self.layers).items())

    def apply(self, choices: Choices) -> nn.Module:
        new: dict[str, Any] = {}
        for one, size in bases_in(choices, self.layers).items():
            new |= self._spectra[one].layers(size)
        return self.network(new, lambda name, *examples: refit_coefficients(new[name], *examples))

    def finetune(self, outcome: Outcome) -> None:
        originals = {row.name: self.layers[row.name].dense.weight for row in outcome.plan.layers if row.rank}
        pull = JointLoss(originals, self.options.gamma) if self.options.gamma else None
        self.context.finetune(outcome.module, pull, asdict(self.options))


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


def _about_added_macs(plan: Plan) -> tuple[str, ...]:
    dearer = [layer.name for layer in plan.layers if layer.macs_after > layer.macs_before]
    if not dearer:
        return ()
    if plan.share("macs") > 1:
        effect = "saves weights but adds MACs" if plan.share("weights") < 1 else "adds both weights and MACs"
        return (
            f"This setting {effect}: {plan.share('macs'):.1%} of the original's, so expect it to run slower. "
            "Bound them with --flops, or use fewer --splits or less sharing.",
        )
    names = ", ".join(dearer[:3]) + (f" and {len(dearer) - 3} more" if len(dearer) > 3 else "")
    return (f"In {names}, the basis adds MACs; the network as a whole has no more than before.",)
