"""This move factorises a layer, or gives several layers one basis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from edgepack.graph.forms import TUCKER, form_of
from edgepack.graph.graph import Graph
from edgepack.methods.factorise.bases import Basis
from edgepack.methods.factorise.curves import FROM_SPECTRUM
from edgepack.methods.factorise.pairs import Pair, Weighted
from edgepack.methods.factorise.tucker import Tucker
from edgepack.methods.factorise.views import Setting, View
from edgepack.methods.fitting.moments import AllMoments, MomentKey, Moments
from edgepack.methods.fitting.probing import PROBED_SHARE, Probe, part_of
from edgepack.methods.fitting.refitting import Edit
from edgepack.methods.layers import Layer, Option
from edgepack.methods.search.moves import Curve, choices_of
from edgepack.methods.search.variants import with_forms

_SPECTRA: dict[str, Any] = {"basis": Basis, TUCKER: Tucker}


class Factorisation:
    """`curve` names one of `curves`, or is `exact` for a basis's own errors. A plan needs none.

    A move that comes `after_others` takes each SVD anew from what they left. Any other holds its SVDs.
    """

    def __init__(
        self, graph: Graph, settings: Sequence[Setting], curve: str | None = None, after_others: bool = False
    ) -> None:
        self.graph, self.settings, self.curve, self.after_others = graph, settings, curve, after_others
        self.layers, self.views = settings[0][0].layers, dict.fromkeys(view for view, _ in settings)
        self.moments = [self._key(view, layer) for view in self.views for layer in self.layers]
        self.spectra: dict[View, Any] = {}

    @staticmethod
    def _key(view: View, layer: Layer) -> MomentKey:
        return layer.weight_key, view.form == "spatial"

    def option(self, layer: Layer, before: Option, setting: Setting) -> Option:
        return setting[0].option(layer, setting[1], before.widths)

    def _spectrum(self, edit: Edit, view: View) -> Any:
        if view in self.spectra:
            return self.spectra[view]
        layers, graph = [], edit.graph
        for layer in self.layers:
            if moments := self._moments.get(self._key(view, layer)):
                read, made = (edit.origin(end).kept for end in layer.ends)
                inputs, outputs = layer.widths
                moments = Moments(
                    moments.inputs.keeping(read, inputs), moments.gradients.keeping(made, outputs)
                )
            form = form_of(graph, graph.producers[layer.ends[1]])
            layers.append(Weighted(form, graph.tensors[layer.weight_key], moments))
        return _SPECTRA.get(view.form, Pair)(view, layers)

    def curves(self, moments: AllMoments) -> Iterator[Curve]:
        self._moments = {key: moments[key] for key in self.moments if key in moments}
        macs = sum(layer.macs for layer in self.layers)
        for view in self.views:
            spectrum = self.spectra[view] = self._spectrum(Edit(self.graph), view)
            if self.curve:
                if self.curve == "exact":
                    errors = spectrum.errors(view.max_rank)
                else:
                    errors = -FROM_SPECTRUM[self.curve](spectrum.sigma.numpy(), view.max_rank)
                own = {setting: float(errors[setting[1]]) for setting in self.settings if setting[0] == view}
                gaps = {
                    x: sum(o.macs for o in choices_of({self: x}).values()) / macs - PROBED_SHARE for x in own
                }
                yield Curve(own, min(gaps, key=lambda setting: abs(gaps[setting])), self._probe)
            if self.after_others:
                del self.spectra[view]
        if not self.after_others:
            self._moments = {}  # They are large.

    def _probe(self, setting: Setting) -> Probe:
        graph = self.apply(Edit(self.graph), setting).graph
        return [part_of(graph, node.inputs[0], node.output) for layer in self.layers for node in layer.nodes]

    def apply(self, edit: Edit, setting: Setting) -> Edit:
        factors = zip(self.layers, self._spectrum(edit, setting[0]).factors(setting[1]), strict=True)
        graph = with_forms(edit.graph, choices_of({self: setting}), {x.name: own for x, own in factors})
        return replace(edit, graph=graph)
