"""`--method basis` offers the filter bases that a network may have, and fine-tunes them by a joint loss.

The method is that of Li, Gu, Van Gool and Timofte, "Learning Filter Basis for Convolutional Neural Network
Compression" (ICCV 2019), with a start that is weighted by data, and a search for each basis's size. Unlike in
some of the authors' networks, nothing comes between a layer's two convolutions, and the second is always 1x1.
It therefore replaces a trained layer in any network.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.finetuning import finetune
from edgepack.methods.core.plan import Plan
from edgepack.methods.factorise import sharing
from edgepack.methods.factorise.method import Factorising
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.factorise.options import BasisOptions
from edgepack.methods.factorise.views import Setting, View, basis_obstacle
from edgepack.methods.layers import Budget, Layer
from edgepack.methods.search import driver
from edgepack.methods.search.moves import Settings
from edgepack.training.loop import Extension
from edgepack.util.errors import EdgepackError


def run(context: Context, options: BasisOptions) -> Outcome:
    if options.gamma and not context.recipe.epochs:
        raise EdgepackError("--gamma weighs a term of the fine-tuning loss; give --epochs, or omit it")
    method = Bases(context, options)
    outcome = driver.run(method, method.of_size(options.basis_size) if options.basis_size else None)
    return replace(outcome, plan=outcome.plan.model_copy(update={"notes": _about_added_macs(outcome.plan)}))


class Bases(Factorising):
    options: BasisOptions
    remedies = (
        "Raise it, lower --rank-step, or use --method lowrank, which also takes dense and grouped layers"
    )

    def obstacle(self, layer: Layer) -> str | None:
        return basis_obstacle(layer)

    def forms(self, layer: Layer) -> Sequence[str]:
        return ["basis"]

    def _views(self) -> list[list[View]]:
        """List each family's views. As in the paper, the layers at the network's two ends stay dense."""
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
        return [sharing.views(family, self.options.splits) for family in families]

    def of_size(self, size: int) -> Settings:
        if self.options.splits == "search":
            raise EdgepackError("--splits search needs a budget; with --basis-size give optimal or a count")
        views = [view for (view,) in self._views()]
        if size > (largest := max(map(_largest_saving_size, views))):
            raise EdgepackError(
                f"--basis-size {size} saves weights in no layer; the largest that does is {largest}"
            )
        self.reasons = dict.fromkeys(self.layers, "that basis would save nothing") | self.reasons
        return self.given([(view, size) for view in views if size <= _largest_saving_size(view)])

    def offer(self, budgets: Sequence[Budget]) -> Sequence[Factorisation]:
        def settings(views: list[View], step: int = self.options.rank_step) -> list[Setting]:
            return [(x, size) for x in views for size in range(step, _largest_saving_size(x) + 1, step)]

        return [
            Factorisation(self.context.model.graph, x, "exact") for x in map(settings, self._views()) if x
        ]

    def finetune(self, outcome: Outcome) -> None:
        tensors, rows = self.context.model.graph.tensors, outcome.plan.layers
        originals = {row.name: tensors[self.layers[row.name].weight_key] for row in rows if row.rank}
        pull = JointLoss(originals, self.options.gamma) if self.options.gamma else None
        finetune(self.context, outcome.module, asdict(self.options), extension=pull)


def _largest_saving_size(view: View) -> int:
    return (sum(layer.weights for layer in view.layers) - 1) // sum(view.shape)


class JointLoss(Extension):
    """This adds the paper's `gamma * sum |W - BA|^2`, each term over `|W|^2` so that one gamma suits all."""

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
