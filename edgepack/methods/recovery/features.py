"""Choose the values at which a compressed network is to match its original, and cut both off there.

Class scores alone say little about each picture, and a few hundred pictures are soon learnt by heart. So the
networks are compared at every pixel of their last feature maps, as in PRACTISE (Wang and Wu, CVPR 2023), and
of their last layers' outputs. A classifier's head is run on each pixel for that, in place of their mean. Its
outputs keep their meaning even where pruning or an early end has changed the features.
"""

from dataclasses import dataclass, replace
from math import gcd
from typing import Any

import torch
from torch import Tensor

from edgepack.graph.graph import Graph
from edgepack.methods.fitting.endings import endings, with_scores_at_pixels
from edgepack.tasks.task import Task, tensors_of

_TINY = 1e-12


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
        own = student.outputs if task.measure in ("map", "keypoint_map") or not shared else []
        graphs = (replace(graph, outputs=[*shared, *own]).live() for graph in (student, teacher))
        return cls(next(graphs), next(graphs), len(shared), task)

    def distillation(self, student: Any, teacher: Any, temperature: float, targets: Any) -> Tensor:
        """Return the features' relative error, plus the root of the task's own loss on any outputs.

        Each example counts by its error and not by the square, since a few have activations many times as
        large as the rest.
        """
        ours, theirs, count = tensors_of(student), tensors_of(teacher), self.features
        pairs, examples = zip(ours[:count], theirs[:count], strict=True), gcd(*map(len, theirs[:count]))
        errors = [_squared_errors(*pair, examples) for pair in pairs]
        terms = [torch.stack(errors).mean(0)] if errors else []
        if ours[count:]:
            terms.append(self.task.distillation(ours[count:], theirs[count:], temperature, None))
        return torch.stack([(term + _TINY).sqrt().mean() for term in terms]).mean()


def _squared_errors(ours: Tensor, theirs: Tensor, examples: int) -> Tensor:
    """Return each example's mean squared error as a share of its variance, which for a flat one is raised."""
    ours, theirs = (side.float().unflatten(0, (examples, -1)) for side in (ours, theirs))
    axes = list(range(1, theirs.ndim))
    variances = (theirs - theirs.mean()).square().mean(axes)
    return (ours - theirs).square().mean(axes) / (variances.clamp(min=variances.mean() / 4) + _TINY)
