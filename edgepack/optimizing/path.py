"""List every network that the moves make of a model, from the original down, in the order of their cost.

Each layer is priced in int8 by the latency model, at each width, and in each form and rank that is faster
than the dense one. `search.moves` estimates the errors, and `search.descent` finds the path.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal

import numpy as np

from edgepack.compression.latency_budget import layer_ms
from edgepack.graph.forms import PRUNE
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.methods.core.context import Context
from edgepack.methods.factorise.move import Factorisation
from edgepack.methods.factorise.offers import offer
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.layers import Budget, Cost, Option, weights
from edgepack.methods.prune.blocks import block_drops
from edgepack.methods.prune.cuts import cuts
from edgepack.methods.prune.early_end import early_ends
from edgepack.methods.search.descent import Candidate, descend
from edgepack.methods.search.moves import Move, applied, choices_of, estimate
from edgepack.models.model import Model
from edgepack.models.rebuild import model_from_graph
from edgepack.util.dtype import INT8
from edgepack.util.progress import step

By = Literal["time", "weights"]
_WIDTH_STEP = 4
_BLOCK_EXAMPLES, _HEAD_EXAMPLES = 32, 512


def _cuts(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    return [cut for cut in cuts(context.model.graph, context.layers, _WIDTH_STEP)[1] if cut.settings]


def _factorisations(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    offered, _ = offer(context.layers, [Budget("latency", ms, 1.0)], "all", block, ms)
    return [Factorisation(context.model.graph, own, "output", after_others=True) for own in offered]


def _early_ends(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    return early_ends(
        context.model.graph, context.layers, context.task, context.examples.first(_HEAD_EXAMPLES)
    )


def _block_drops(context: Context, ms: Cost, block: int) -> Sequence[Move]:
    return block_drops(context.model.graph, context.layers, context.examples.first(_BLOCK_EXAMPLES))


MOVES: list[Callable[[Context, Cost, int], Sequence[Move]]] = [
    _cuts,
    _factorisations,
    _early_ends,
    _block_drops,
]
"""Each row lists moves, given a layer's time and the channels that the kernels take at once. They are
applied in this order."""


class CompressionPath:
    """The context's model is a rebuilt one. It is fitted to `inputs`, and `others` check the estimates."""

    def __init__(
        self, context: Context, inputs: Calibration, others: Calibration, costs: LatencyModel, by: By
    ) -> None:
        self.context, self.inputs = context, inputs
        price = partial(layer_ms, LayerTimes(costs, context.model.graph, INT8))
        self.ms = cache(
            lambda layer, option: price(layer, option) if option.macs and not layer.obstacle else 0.0
        )
        with step(f"Pricing each layer's forms for {costs.profile.name}"):
            moves = [move for row in MOVES for move in row(context, self.ms, costs.core.block(INT8))]
        errors = estimate(context, moves, inputs, others)
        with step("Choosing widths and forms"):
            self.candidates = descend(context.layers, errors, self.ms if by == "time" else weights)

    def pruning_of(self, candidate: Candidate) -> tuple[int, float]:
        """Work out the MACs after its pruning alone, and the share of its saving in time that this makes."""
        choices, macs, pruned, saved = choices_of(candidate.settings), 0, 0.0, 0.0
        for layer in self.context.layers:
            option = choices.get(layer.name, dense := Option.dense(layer))
            narrow = layer.option(PRUNE, None, widths=option.widths) if option.widths else dense
            macs += narrow.macs
            pruned += self.ms(layer, dense) - self.ms(layer, narrow)
            saved += self.ms(layer, dense) - self.ms(layer, option)
        return macs, float(np.clip(pruned / saved, 0, 1)) if saved > 0 else 0.0

    @staticmethod
    def forms_of(candidate: Candidate) -> Counter[str]:
        """Count the layers of each form, and those that are pruned."""
        options = choices_of(candidate.settings).values()
        forms = Counter(option.form for option in options if option.form != PRUNE)
        return forms + Counter(PRUNE for option in options if option.widths)

    def model(self, candidate: Candidate) -> Model:
        """Make the candidate's moves, and refit the result to the original."""
        model, graph = self.context.model, applied(self.context, candidate.settings, self.inputs)
        return model_from_graph(graph, model.name, model.random_weights, model.preprocessing)
