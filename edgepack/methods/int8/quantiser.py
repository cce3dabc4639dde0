"""Measure a float network once, then price and build it with any choice of precisions."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from edgepack.graph.folding import fold_into_layers
from edgepack.graph.forms import form_of
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR, middle_of, split
from edgepack.graph.integer.quantising import Weights, can_quantise, quantised, with_curves
from edgepack.graph.integer.rules import is_class_map
from edgepack.graph.integer.sites import Group, quantisation_sites
from edgepack.graph.overflow import overflow_groups
from edgepack.graph.patterns import with_whole_operators
from edgepack.graph.stored import Stored
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.refitting import with_corrected_biases
from edgepack.methods.int8 import weights
from edgepack.methods.int8.activations import largest_gain, sum_fraction, with_gains
from edgepack.methods.int8.equalising import GAINS, equalised
from edgepack.methods.int8.ranges import best_qparams
from edgepack.methods.int8.statistics import Statistics, collect_statistics
from edgepack.nn.integer import MAX_TERM, SPAN, QuantParams
from edgepack.tasks.task import Task
from edgepack.util.progress import track


@dataclass(frozen=True)
class Choice:
    """A choice of precisions refers to layers by name."""

    integer: frozenset[str]
    float_activations: frozenset[str] = frozenset()
    """These layers' activations are computed in float32."""
    tables: frozenset[str] = field(default=frozenset(), kw_only=True)
    """These layers' activations are tables, even if they have a curve."""
    runs: Mapping[str, bool] = field(default_factory=dict)
    """This says whether a layer's weights keep to their overflow groups. By default they do if cheap."""


@dataclass(frozen=True)
class Filters:
    """This says how one tensor is to be rounded."""

    scales: Tensor
    runs: Tensor | None


@dataclass(frozen=True)
class Draft:
    """A draft has all but the rounding. Its errors are those of `Statistics`, and add up."""

    choice: Choice
    graph: Graph
    """The graph is folded and equalised, and still in float32."""
    statistics: Statistics
    readers: dict[str, set[str]]
    all_qparams: dict[str, QuantParams]
    filters: dict[str, Filters]
    value_errors: dict[str, float]
    layer_errors: dict[str, float]
    """An int8 layer answers for its weights, its middle map, and the values that it is the first to read."""

    @property
    def layers(self) -> list[Node]:
        return _layers(self.graph, self.choice)

    def keeps_runs(self, layer: str) -> bool:
        keys = [key for node in self.layers if node.layer == layer for key in node.tensors.values()]
        return all(self.filters[key].runs is not None for key in keys if key in self.filters)


def _layers(graph: Graph, choice: Choice) -> list[Node]:
    return [node for node in graph.nodes if node.layer in choice.integer and can_quantise(node)]


def _without_idle_nodes(graph: Graph) -> Graph:
    """Remove dropouts, and products by gains of 1. One that writes an output stays, as that needs a node."""
    ones = {
        node.output
        for node in graph.nodes
        if node.output.endswith(GAINS) and (graph.tensors[node.tensors["value"]] == 1).all()
    }
    sources, nodes = dict[str, str](), []
    for node in graph.nodes:
        inputs = tuple(sources.get(name, name) for name in node.inputs)
        if (node.op == "dropout" or ones.intersection(inputs)) and node.output not in graph.outputs:
            sources[node.output] = inputs[0]
        else:
            nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=nodes).live()


class Quantiser:
    """With `plain`, ranges are the extremes, weights go to the nearest integer, and nothing else is done.

    `margin` is how many times the peaks in use may exceed those of these inputs.
    """

    def __init__(
        self, graph: Graph, task: Task, inputs: Calibration, plain: bool = False, margin: float = 1.0
    ) -> None:
        self.task, self.inputs, self.plain = task, inputs, plain
        self.graph = fold_into_layers(with_whole_operators(_without_idle_nodes(graph)))
        self.statistics = collect_statistics(self.graph, task, inputs, margin)

    @torch.no_grad()
    def draft(self, choice: Choice, run_error: float = 0.0) -> Draft:
        """`run_error` is the most that a tensor's runs may add to the error."""
        measured = self.statistics.spreads
        curves = {
            node.output: fraction
            for node in self.graph.nodes
            if can_quantise(node)
            and node.layer not in choice.tables
            and (fraction := sum_fraction(self.graph, node, measured[node.output]))
        }
        gained = {self.graph.producers[name].layer for name in curves}
        graph, copies = with_gains(self.graph, choice.float_activations | gained)
        statistics = replace(
            self.statistics, spreads=measured | {new: measured[old] for new, old in copies.items()}
        )
        fused = {n.output for n in _layers(graph, choice) if n.layer not in choice.float_activations}
        curves = {name: fraction for name, fraction in curves.items() if name in fused}
        graph = with_curves(graph, curves)
        layers, flat = _layers(graph, choice), split(graph)
        activations = {name: graph.consumers[name][0].output for name in curves}
        sites = quantisation_sites(
            graph, {n.output for n in layers}, {*copies.values()} - {*activations.values()}
        )
        middles = ([middle_of(node)] for node in layers if middle_of(node) in flat.shapes)
        groups = [*sites.groups, *(Group(each, each) for each in middles)]
        # A curve's last bit may stand for no more than half a step of what it is rounded to.
        bits = {name: 2.0 ** (1 - fraction) for name, fraction in curves.items() if name in sites.targets}
        if not self.plain:
            narrowest = {sites.targets[name]: 2 * SPAN * step for name, step in bits.items()}
            flat, statistics = equalised(flat, statistics, [group.sources for group in groups], narrowest)
        all_qparams, value_errors = dict[str, QuantParams](), dict[str, float]()
        for group in groups:
            curved = (name for name in bits if sites.targets[name] in group.sources)
            finest = max((1.001 * bits[x] * largest_gain(flat, activations[x]) for x in curved), default=0.0)
            spreads = {name: statistics.spreads[name] for name in group.sources}
            qparams, own_errors = best_qparams(flat, spreads, finest, self.plain, self.task.peak_weight)
            all_qparams |= dict.fromkeys(group.sites, qparams)
            value_errors |= {name: own * self._inexact(name, qparams) for name, own in own_errors.items()}

        uses: dict[str, list[Node]] = defaultdict(list)
        first_reader: dict[str, str] = {}
        for node in reversed(flat.nodes):
            if node.op == FACTOR and node.layer in choice.integer:
                uses[node.tensors["weight"]].append(node)
                first_reader[node.inputs[0]] = node.layer
            elif node.op != FACTOR and node.output in first_reader:
                first_reader |= dict.fromkeys(node.inputs, first_reader[node.output])
            elif is_class_map(flat, node) and layers:  # No layer follows, so the last answers for its input.
                first_reader[node.inputs[0]] = layers[-1].layer
        errors: Counter[str] = Counter()
        for name, error in value_errors.items():
            errors.update({first_reader[name]: error})
        filters = {}
        for key, nodes in uses.items():
            filters[key], own = self._filters(flat, statistics, nodes, choice, run_error)
            for node, error in zip(nodes, own, strict=True):
                errors.update({node.layer: error})
        graph = replace(graph, tensors=flat.tensors)
        return Draft(
            choice, graph, statistics, sites.readers, all_qparams, filters, value_errors, dict(errors)
        )

    @cached_property
    def _first_inputs(self) -> dict[str, Tensor]:
        return dict(zip(self.graph.inputs, next(iter(self.inputs)), strict=True))

    def _inexact(self, name: str, qparams: QuantParams) -> bool:
        """Return whether rounding changes a value. It leaves alone an input of whole pixel values."""
        steps = self._first_inputs[name] / qparams.scale if name in self.graph.inputs else None
        return steps is None or not torch.allclose(steps, steps.round(), rtol=0, atol=0.01)

    def _filters(
        self, flat: Graph, statistics: Statistics, nodes: list[Node], choice: Choice, run_error: float
    ) -> tuple[Filters, list[float]]:
        """Choose how to round the tensor that these factors apply, and return its error in each."""
        key = nodes[0].tensors["weight"]
        weight, covariance = flat.tensors[key], statistics.covariances[key]
        sensitivities = [statistics.spreads[node.output].sensitivity for node in nodes]

        def tried(runs: Tensor | None) -> tuple[Filters, list[float]]:
            scales, variances = weights.best_scales(weight, covariance, runs, self.plain)
            # Where the channels are not along axis 1, only the sum of their sensitivities is known.
            by_filter = [
                each.view(-1, len(weight)).sum(0)
                if len(each) % len(weight) == 0
                else each.sum() / len(weight)
                for each in sensitivities
            ]
            return Filters(scales, runs), [float((variances * each).sum()) for each in by_filter]

        wanted = {choice.runs.get(node.layer) for node in nodes}
        if self.plain or False in wanted:
            return tried(None)
        bounded = tried(overflow_groups(weight.shape))
        if True in wanted or sum(bounded[1]) <= run_error:
            return bounded
        free = tried(None)
        return bounded if sum(bounded[1]) - sum(free[1]) <= run_error else free

    @torch.no_grad()
    def build(self, draft: Draft) -> Graph:
        graph, all_qparams = draft.graph, draft.all_qparams
        scales = {key: each.scales.clamp(min=1e-30) for key, each in draft.filters.items()}
        for node in draft.layers:
            if "bias" in node.tensors:  # It must fit 32 bits in steps of the sum, however faint the filter.
                key = node.tensors[form_of(graph, node).factors[-1].role]
                step = (all_qparams.get(middle_of(node)) or _qparams_read_by(draft, node)).scale
                scales[key] = scales[key].maximum(
                    graph.tensors[node.tensors["bias"]].abs() / step * (4 / MAX_TERM)
                )
        stored = {}
        for key, each in track(list(draft.filters.items()), "Rounding weights"):
            covariance = None if self.plain else draft.statistics.covariances[key]
            stored[key] = Stored(
                weights.rounded(graph.tensors[key], scales[key], covariance, each.runs), scales[key]
            )
        layers = {
            node.output: Weights(
                {role: stored[node.tensors[role]] for role in form_of(graph, node).roles},
                middle=all_qparams.get(middle_of(node)),
            )
            for node in draft.layers
        }
        result = quantised(graph, {name: all_qparams[name] for name in draft.readers}, layers, draft.readers)
        result = _without_idle_nodes(result)
        return result if self.plain else with_corrected_biases(result, graph, self.inputs)


def _qparams_read_by(draft: Draft, layer: Node) -> QuantParams:
    """Find the parameters of a layer's input. A value that is only moved has those of its source."""
    name = layer.inputs[0]
    while name not in draft.all_qparams:
        name = draft.graph.producers[name].inputs[0]
    return draft.all_qparams[name]
