"""`--method prune` removes whole channels, and what remains is ordinary layers.

`channels` traces which channels stand or fall together, `cuts` ranks them, and `descent` chooses the widths.
Every later layer is then refitted, so the result is always rebuilt from its graph.
"""

from collections.abc import Sequence

from torch import nn

from edgepack.graph.forms import PRUNE
from edgepack.methods.core.context import Context, Outcome
from edgepack.methods.core.editing import arranged_like
from edgepack.methods.core.options import SearchOptions
from edgepack.methods.core.plan import LayerPlan
from edgepack.methods.layers import Budget, Layer
from edgepack.methods.prune.cuts import cuts
from edgepack.methods.search import driver
from edgepack.methods.search.moves import Move, Settings, applied
from edgepack.methods.search.removals import planned_removals
from edgepack.models.rebuild import RebuiltModule
from edgepack.util.errors import EdgepackError


def run(context: Context, options: SearchOptions) -> Outcome:
    if any(node.op == "binary_conv2d" for node in context.model.graph.nodes):
        raise EdgepackError(f"{context.model.name} is binary; prune it with --method binary --prune")
    return driver.run(Pruning(context, options))


class Pruning(driver.SearchMethod):
    checks = True

    def forms(self, layer: Layer) -> Sequence[str]:
        return [PRUNE]

    def planned(self, rows: Sequence[LayerPlan]) -> Settings:
        channels, moves = cuts(self.context.model.graph, self.context.layers, self.options.rank_step)
        filters = {row.name: row.filters for row in rows if row.filters is not None}
        removals = planned_removals(channels, channels.widths(filters))
        return {move: count for move in moves if (count := removals.get(move.group.layers))}

    def offer(self, budgets: Sequence[Budget]) -> Sequence[Move]:
        _, moves = cuts(self.context.model.graph, self.context.layers, self.options.rank_step)
        if not (moves := [move for move in moves if move.settings]):
            raise EdgepackError(
                f"no channel of {self.context.model.name} can be removed: each is tied to an input, an "
                "output, a layer that is excluded or compressed, or an operator that mixes channels; "
                "lower --rank-step, or use --method lowrank"
            )
        fixed = self.layers.keys() - {layer.name for move in moves for layer in move.layers}
        self.reasons = dict.fromkeys(fixed, "its channels cannot go") | self.reasons
        return moves

    def module(self, settings: Settings) -> nn.Module:
        return arranged_like(
            self.context.model, RebuiltModule(applied(self.context, settings, self.inputs[0]))
        )
