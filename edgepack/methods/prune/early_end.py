"""This move ends a backbone early, and gives it a new linear head.

A backbone's last layers tell a thousand classes apart, and a user's few may be plain well before them. The
head is a ridge regression from the pooled features to the original's outputs. Few examples leave that open,
so it also learns how the outputs differ from pixel to pixel. Its error is found by leaving out one example at
a time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.graph.names import Names
from edgepack.methods.fitting.batches import Calibration
from edgepack.methods.fitting.endings import Ending, endings, with_scores_at_pixels
from edgepack.methods.fitting.moments import AllMoments, Kept, RunningMoment
from edgepack.methods.fitting.refitting import Edit
from edgepack.methods.layers import Layer, Option
from edgepack.methods.search.moves import Curve
from edgepack.tasks.task import Task

SHORTENED = Option("shortened", None, 0, 0)
"""The old head becomes this too. The new one's cost is too small to count."""
_MOST_OUTPUTS, _WIDEST = 64, 2048
_MOST_ENDS, _LEAST_KEPT = 8, 0.5
"""So many ends are tried, of those that keep this share of the MACs."""
_PIXEL_WEIGHTS, _RIDGES = (0.01, 0.1, 1.0), (0.003, 0.1)


@dataclass
class _Regression:
    """Each row has the features at one end, and then the original's outputs."""

    outputs: int
    pooled: list[Tensor] = field(default_factory=list)
    pixels: RunningMoment = field(default_factory=RunningMoment)
    """It has each pixel's difference from its picture's mean."""

    def add(self, features: Tensor, at_pixels: Tensor, outputs: Tensor) -> None:
        """Take in a batch of maps, the outputs at each pixel of the last map, and the real outputs."""
        self.pooled.append(torch.cat([features.mean((2, 3)), outputs], 1).cpu())
        height, width = at_pixels.shape[2:]
        rows = torch.cat([F.adaptive_avg_pool2d(features, (height, width)), at_pixels], 1).flatten(2)
        self.pixels.add((rows - rows.mean(2, keepdim=True)).mT.flatten(0, 1)[:, None])

    def finish(self) -> None:
        self.rows, self.within = torch.cat(self.pooled).double(), self.pixels.result().matrix[0].double()

    def solve(self, kept: Kept = slice(None)) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weight and bias for the kept channels, and the outputs for each example left out."""
        count, width = len(self.rows), self.rows.shape[1] - self.outputs
        chosen, mean = torch.arange(width)[kept], self.rows.mean(0)
        x, y = (self.rows - mean)[:, chosen], (self.rows - mean)[:, width:]
        between, within, found = x.T @ x, count * self.within[chosen], []
        for share, ridge in product(_PIXEL_WEIGHTS, _RIDGES):
            gram = between + share * within[:, chosen]
            gram.diagonal().add_(ridge * (between.diagonal() + between.diagonal().mean()) + 1e-20)
            root = torch.linalg.cholesky(gram)
            weight = torch.cholesky_solve(x.T @ y + share * within[:, width:], root)
            leverage = torch.linalg.solve_triangular(root, x.T, upper=False).square().sum(0) + 1 / count
            found.append((weight, (x @ weight - y) / (1 - leverage[:, None]).clamp(min=1e-6)))
        weight, errors = min(found, key=lambda each: float(each[1].square().sum()))
        bias = mean[width:] - mean[chosen] @ weight
        return weight.T.float().contiguous(), bias.float(), (self.rows[:, width:] + errors).float()


class EarlyEnd:
    """A setting is the value that the new head reads."""

    moments = ()

    def __init__(
        self, graph: Graph, ending: Ending, after: dict[str, list[Layer]], task: Task, inputs: Calibration
    ) -> None:
        """`after` lists the layers that follow each setting."""
        self.graph, self.ending, self.after, self.task, self.inputs = graph, ending, after, task, inputs
        self.settings, self.layers = list(after), max(after.values(), key=len)

    def option(self, layer: Layer, before: Option, setting: str) -> Option:
        return SHORTENED if layer in self.after[setting] else before

    def curves(self, moments: AllMoments) -> Iterator[Curve]:
        graph, at_pixels = with_scores_at_pixels(self.graph, self.ending)
        assert at_pixels
        result, size = self.ending.result, graph.shapes[self.ending.features][2:]
        graph = self.inputs.prepared(replace(graph, outputs=[at_pixels, result, *self.settings]).live())
        self._regressions = {name: _Regression(graph.shapes[result][1]) for name in self.settings}
        with torch.no_grad():
            for (walk,) in self.inputs.walks(graph):
                values = walk.up_to(len(graph.nodes))
                outputs = values[result].flatten(1)
                maps = values[at_pixels].reshape(len(outputs), *size, -1).movedim(3, 1)
                for name, regression in self._regressions.items():
                    regression.add(values[name], maps, outputs)
        errors = {}
        for name, regression in self._regressions.items():
            regression.finish()
            true = regression.rows[:, -regression.outputs :].float()
            pairs = self.task.parts([regression.solve()[2]], [true])
            errors[name] = sum(
                float((a - b).square().sum() / b.square().sum().clamp(min=1e-30)) for a, b in pairs
            )
        yield Curve(errors)

    def apply(self, edit: Edit, setting: str) -> Edit:
        graph, layer, result = edit.graph.copy(), self.ending.nodes[-1].layer, self.ending.result
        weight, bias, _ = self._regressions[setting].solve(edit.origin(setting).kept)
        keys = {role: Names(set(graph.tensors)).new(f"{layer}.new_{role}") for role in ("weight", "bias")}
        graph.tensors.update({keys["weight"]: weight, keys["bias"]: bias})
        names, rows = Names(set(graph.shapes) | set(self.graph.shapes)), graph.shapes[setting][:2]
        pooled, flat, scores = map(names.new, ("pooled", "flattened", "scores"))
        is_flat, pool = len(graph.shapes[result]) == 2, self.ending.nodes[0].layer
        graph.shapes.update({pooled: (*rows, 1, 1), flat: rows, scores: (rows[0], len(bias))})
        head = [
            Node("adaptive_avg_pool2d", pool, (setting,), pooled),
            Node("reshape", pool, (pooled,), flat),
            Node("linear", layer, (flat,), result if is_flat else scores, tensors=keys),
            *([] if is_flat else [Node("reshape", pool, (scores,), result)]),
        ]
        nodes = [each for node in graph.nodes for each in (head if node.output == result else [node])]
        return replace(edit, graph=replace(graph, nodes=nodes).live())


def _narrows(graph: Graph) -> list[str]:
    """List the values that every path from the inputs to the outputs leads through."""
    variable, live, found = graph.dependents(graph.inputs), set(graph.inputs), []
    for node in (node for node in graph.nodes if node.output in variable):
        live = live - graph.last_read_by(node) | {node.output}
        if len(live) == 1:
            found.append(node.output)
    return found


def early_ends(graph: Graph, layers: Sequence[Layer], task: Task, inputs: Calibration) -> list[EarlyEnd]:
    """Make the move, if the network pools its features and turns them into a few outputs."""
    found, narrows = list(endings(graph)), _narrows(graph)
    if len(found) != 1 or not with_scores_at_pixels(graph, ending := found[0])[1]:
        return []
    batch, *outputs = graph.shapes[ending.result]
    is_few = batch == graph.shapes[ending.features][0] and prod(outputs) == outputs[0] <= _MOST_OUTPUTS
    if not is_few or ending.result not in narrows or ending.features not in narrows:
        return []
    after, read = dict[str, list[Layer]](), {layer.ends[0] for layer in layers}
    for name in reversed(narrows[: narrows.index(ending.features)]):
        later, shape = graph.dependents([name]) - {name}, graph.shapes[name]
        gone = [layer for layer in layers if any(node.output in later for node in layer.nodes)]
        if sum(layer.macs for layer in gone) > (1 - _LEAST_KEPT) * sum(layer.macs for layer in layers):
            break
        is_free = all(not layer.obstacle and len(layer.nodes) == 1 for layer in gone)
        if is_free and name in read and len(shape) == 4 and shape[0] == batch and shape[1] <= _WIDEST:
            after[name] = gone
    return [EarlyEnd(graph, ending, dict([*after.items()][:_MOST_ENDS]), task, inputs)] if after else []
