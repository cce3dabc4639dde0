"""From a choice of forms and ranks to a network."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from edgepack.methods.batchnorm import recalibrate
from edgepack.methods.context import Context
from edgepack.methods.layers import Option
from edgepack.methods.lowrank import forms
from edgepack.methods.lowrank.calibration import collect_moments, refit
from edgepack.methods.lowrank.spectrum import Spectrum, balance, decompose
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import track

Choices = Mapping[str, Option]


class Factoriser:
    """Holds the SVD of each wanted (layer, form), so that trying other ranks costs none.

    `samples` is how many examples make it data-aware; with 0 it is the paper's plain SVD.
    """

    def __init__(self, context: Context, wanted: Iterable[tuple[str, str]], samples: int) -> None:
        self.context, self.samples = context, samples
        self.layers: dict[str, Any] = {layer.name: layer.module for layer in context.layers}
        wanted = list(dict.fromkeys(wanted))
        for name, _ in wanted:
            if not self.layers[name].weight.isfinite().all():
                raise EdgepackError(f"{name} has NaN or infinite weights; check the checkpoint")
        moments = {}
        if samples and wanted:
            calibration = context.search_samples.first(samples)
            moments = collect_moments(context.model.module, wanted, calibration, context.recipe.seed)
        self.spectra: dict[tuple[str, str], Spectrum] = {
            (name, form): decompose(forms.as_matrix(self.layers[name], form), moments.pop((name, form), None))
            for name, form in track(wanted, "Decomposing layers")
        }

    def pair(self, name: str, form: str, rank: int) -> nn.Module:
        """One layer, truncated alone."""
        dense = self.layers[name]
        return forms.make_pair(dense, form, *balance(*self.spectra[name, form].factors(rank)), dense.bias)

    def build(self, choices: Choices) -> nn.Module:
        ranked = {name: (option.form, option.rank) for name, option in choices.items() if option.rank}
        if not self.samples or not ranked:
            return self.context.replaced({name: self.pair(name, *choice) for name, choice in ranked.items()})
        original, images = self.context.model.module, self.context.calibration_images(self.samples)
        factors = {
            name: (form, self.spectra[name, form].factors(rank)) for name, (form, rank) in ranked.items()
        }
        module = self.context.replaced(refit(original, factors, images))
        recalibrate(module, original, images)
        return module
