"""Choose the values at which a compressed network is to match its original, and cut both off there.

Class scores alone say little about each picture, and a few hundred pictures are soon learnt by heart. So the
networks are compared at every pixel of their last feature maps, as in PRACTISE (Wang and Wu, CVPR 2023), and
of their last layers' outputs. A classifier's head is run on each pixel for that, in place of their mean. Its
outputs keep their meaning even where pruning or an early end has changed the features.
"""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from edgepack.graph.ending import Ending, endings
from edgepack.graph.graph import Graph, Node
from edgepack.models.rebuild import RebuiltModule, crosses_batch
from edgepack.tasks.task import Task, tensors_of

_AT_PIXELS = "{}\0at each pixel"


class Frozen(RebuiltModule):
    """This module stays in eval mode, so that dropout is off and batch norms keep their statistics."""

    def train(self, mode: bool = True) -> "Frozen":
        return super().train(False)


def with_scores_at_pixels(graph: Graph, ending: Ending) -> tuple[Graph, str | None]:
    """Add a pooled ending's layers again, for a batch of all pixels. Also return their result's name."""
    pool, *head = ending.nodes
    variable = graph.dependents(graph.inputs)
    if not ending.is_pooled or any(crosses_batch(graph, node, variable) for node in head):
        return graph, None
    batch, channels, *size = graph.shapes[ending.features]
    names = {node.output: _AT_PIXELS.format(node.output) for node in ending.nodes}
    turned = _AT_PIXELS.format(ending.features)
    shapes = {new: (graph.shapes[old][0] * prod(size), *graph.shapes[old][1:]) for old, new in names.items()}
    shapes[turned] = (batch, *size, channels)
    nodes = [
        Node("permute", pool.layer, (ending.features,), turned, {"axes": [0, 2, 3, 1]}),
        Node("reshape", pool.layer, (turned,), names[pool.output]),
        *(replace(n, inputs=tuple(names.get(x, x) for x in n.inputs), output=names[n.output]) for n in head),
    ]
    nodes = [*graph.nodes, *(node for node in nodes if node.output not in graph.shapes)]
    return replace(graph, nodes=nodes, shapes=graph.shapes | shapes), names[ending.result]


@dataclass(frozen=True)
class Matching(Task):
    """Two graphs have outputs to be matched. First come the features, and then any outputs of the `task`."""

    student: Graph
    teacher: Graph
    features: int
    task: Task

    @classmethod
    def of(cls, student: Graph, teacher: Graph, task: Task) -> "Matching":
        """Pair the values that have one name and shape in both graphs, whose norms are folded already."""
        wanted: list[str | None] = []
        theirs = {ending.result: ending for ending in endings(teacher)}
        for ending in (each for each in endings(student) if each.result in theirs):
            student, scores = with_scores_at_pixels(student, ending)
            teacher, _ = with_scores_at_pixels(teacher, theirs[ending.result])
            wanted += [ending.features, scores, ending.result]
        shared = [x for x in dict.fromkeys(wanted) if x and student.shapes[x] == teacher.shapes.get(x)]
        # Nearly all of a detector's pixels are background, and only its task knows which ones count.
        own = student.outputs if task.measure == "map" or not shared else []
        graphs = (replace(graph, outputs=[*shared, *own]).live() for graph in (student, teacher))
        return cls(next(graphs), next(graphs), len(shared), task)

    def distillation(self, student: Any, teacher: Any, temperature: float, targets: Any) -> Tensor:
        """Return the features' mean relative squared error, plus the task's own loss on any outputs."""
        ours, theirs, count = tensors_of(student), tensors_of(teacher), self.features
        terms = [relative_error(*pair) / count for pair in zip(ours[:count], theirs[:count], strict=True)]
        if ours[count:]:
            terms.append(self.task.distillation(ours[count:], theirs[count:], temperature, None))
        return torch.stack(terms).sum()


def relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the mean squared error as a share of the variance, to which a shared offset adds nothing."""
    theirs = theirs.float()
    return (ours.float() - theirs).square().mean() / theirs.var(correction=0).clamp(min=1e-12)
