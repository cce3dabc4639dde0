"""Every network that pruning and factorising can make of a model, in the order of what they cost a board."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal

import numpy as np
import torch

from edgepack.compression.latency_budget import layer_ms
from edgepack.data.samples import Samples
from edgepack.graph.forms import PRUNE
from edgepack.graph.graph import Graph
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.methods.core.context import Context
from edgepack.methods.factorise.lowrank import candidates
from edgepack.methods.factorise.lowrank.curves import output_error_curve
from edgepack.methods.factorise.lowrank.factoriser import Factoriser, View, views_in
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.moments import Moments, collect_moments
from edgepack.methods.fitting.probing import PROBED_SHARE, Probe, correction, probed_errors
from edgepack.methods.fitting.refitting import refitted
from edgepack.methods.layers import Layer, Option, list_layers, weights
from edgepack.methods.prune.pruner import Pruner
from edgepack.methods.search.descent import Candidate, descend
from edgepack.methods.search.time_budget import TimeBudget
from edgepack.methods.search.variants import with_forms
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.util.dtype import INT8
from edgepack.util.progress import step, track

_STEP = 4
_PATHS = {"first": "first.weight", "second": "second.weight"}


class CompressionPath:
    """The context's model is a rebuilt one, whose layers are named as in its graph."""

    def __init__(
        self,
        context: Context,
        samples: Samples,
        others: Samples,
        costs: LatencyModel,
        by: Literal["time", "weights"],
    ) -> None:
        self.context, self.samples, layers = context, samples, context.layers
        self.layers, graph = {layer.name: layer for layer in layers}, context.model.graph
        price = partial(layer_ms, LayerTimes(costs, graph, INT8))
        self.time = cache(lambda layer, option: 0.0 if layer.obstacle else price(layer, option))
        with step(f"Pricing each layer's forms for {costs.profile.name}"):
            budget = TimeBudget("latency", self.time, 1.0, whole=lambda _: 1.0, original_ms=0.0, slack=0.0)
            offered, _ = candidates.offer(layers, [budget], "all", costs.core.block(INT8))
        views = {
            (name, option): view
            for name, options in offered.items()
            for option in options
            for view in views_in({name: option}, self.layers)
        }
        self.pruner = Pruner(graph, layers, _STEP)
        wanted = dict.fromkeys(
            [*self.pruner.wanted, *(key for view in views.values() for key in view.moments)]
        )
        self.moments = (
            collect_moments(context.model.module, context.task, wanted, samples, context.recipe.seed)
            if wanted
            else {}
        )
        self.pruner.rank(self.moments)
        curves, probes, ranks = {}, dict[Any, Probe](self.pruner.probes()), {}
        for view in track(dict.fromkeys(views.values()), "Decomposing layers"):
            factoriser, own = Factoriser(view, self.moments), [key[1] for key in views if views[key] == view]
            curves[view] = -output_error_curve(factoriser.sigma, factoriser.sigma.shape[1])
            ranks[view] = min(own, key=lambda x: abs(x.macs - PROBED_SHARE * factoriser.layer.macs)).rank or 0
            probes[view] = factoriser.at(ranks[view])
        found = (
            probed_errors(context.model.module, context.task, probes, others, context.recipe.seed)
            if probes
            else {}
        )
        self.pruner.correct(found)
        curves = {view: curve * correction(found[view], curve[ranks[view]]) for view, curve in curves.items()}
        forms: dict[Layer, dict[Option, float]] = {}
        for (name, option), view in views.items():
            forms.setdefault(self.layers[name], {})[option] = float(curves[view][option.rank])
        with step("Choosing widths and forms"):
            cost = self.time if by == "time" else weights
            self.rungs = descend(layers, self.pruner.channels, self.pruner.errors, forms, cost)

    def pruning_of(self, rung: Candidate) -> tuple[int, float]:
        """The MACs after its pruning alone, and the share of its saving in time that this makes."""
        macs, pruned, saved = sum(layer.macs for layer in self.context.layers), 0.0, 0.0
        for name, option in rung.choices.items():
            layer = self.layers[name]
            narrow = layer.option(PRUNE, None, widths=option.widths) if option.widths else Option.dense(layer)
            dense_ms, macs = self.time(layer, Option.dense(layer)), macs + narrow.macs - layer.macs
            pruned += dense_ms - self.time(layer, narrow)
            saved += dense_ms - self.time(layer, option)
        return macs, float(np.clip(pruned / saved, 0, 1)) if saved > 0 else 0.0

    @staticmethod
    def forms_of(rung: Candidate) -> Counter[str]:
        forms = Counter(option.form for option in rung.choices.values() if option.form != PRUNE)
        return forms + Counter({PRUNE: sum(bool(option.widths) for option in rung.choices.values())})

    def _model(self, graph: Graph) -> Model:
        model = self.context.model
        return model_from_graph(graph, model.name, model.random_weights, model.preprocessing)

    def _moments_after(self, view: View, kept: np.ndarray) -> dict[tuple[str, str], Moments]:
        (key,) = view.moments
        node = self.layers[key[0]].nodes[0]
        masks = (self.pruner.kept_of(kept, name) for name in (node.inputs[0], node.output))
        whole = torch.ones(1, dtype=torch.bool)
        return {key: self.moments[key].keeping(*(whole if isinstance(x, slice) else x for x in masks))}

    def model(self, rung: Candidate) -> Model:
        """Pruned, factorised, and refitted to the original."""
        original, kept = self.context.model.graph, self.pruner.kept(rung.removals)
        pruned = self.pruner.narrowed(kept)
        layers = {layer.name: layer for layer in list_layers(self._model(pruned))}
        factorised = {name: option for name, option in rung.choices.items() if option.form != PRUNE}
        new: dict[str, torch.Tensor] = {}
        for view, rank in track(views_in(factorised, layers).items(), "Factorising layers"):
            for name, module in Factoriser(view, self._moments_after(view, kept)).at(rank).items():
                new |= {path: tensor.detach() for path, tensor in module.named_parameters(name)}
        graph = with_forms(pruned, factorised)
        filled = {
            key: new[path]
            for node in graph.nodes
            for role, key in node.tensors.items()
            if role != "bias" and (path := f"{node.layer}.{_PATHS.get(role, role)}") in new
        }
        graph = replace(graph, tensors=graph.tensors | filled).live()
        changed = {node.layer for node in graph.nodes if not filled.keys().isdisjoint(node.tensors.values())}
        untouched = [layer.name for layer in self.context.layers if layer.obstacle == "excluded"]
        inputs, kept_of = Calibration.of(original, self.samples), partial(self.pruner.kept_of, kept)
        return self._model(refitted(graph, original, inputs, {*changed, *rung.choices}, kept_of, untouched))
