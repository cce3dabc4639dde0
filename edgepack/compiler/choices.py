"""The check of what a program chose: the indices of a top-k, and the boxes that suppression kept.

Rows whose scores nearly tie may change places, and a limit wide enough for that would pass any output. So a
program writes its choices out. Each must be right for scores within rounding of PyTorch's, and PyTorch goes
on from it.
"""

import math

import torch
from torch import Tensor

from edgepack.graph.graph import Graph, Node
from edgepack.nn.indexing import overlaps, top_indices

MARGIN = 8
"""A program may be this many times further from float64 than PyTorch's float32 is."""


def is_choice(graph: Graph, node: Node) -> bool:
    """Return whether the node chooses rows. A map of argmaxes does not: a tie changes one element."""
    if node.op != "top_indices":
        return node.op == "suppress"
    return node.attrs["count"] > 1 or math.prod(graph.shapes[node.output][1:]) == 1


class Choice:
    def __init__(self, node: Node, chosen: Tensor) -> None:
        self.node, self.chosen = node, chosen
        self._exact: tuple[Tensor, ...] = ()
        self._error = torch.zeros(())
        """Rounding has moved each score by at most this much."""
        self._boxes: list[Tensor] = []

    def __call__(self, *operands: Tensor) -> Tensor:
        """Return the program's choice. The first operands given are exact, and any later ones are rounded."""
        if self._exact:
            self._error = self._error.maximum(_distance(operands[-1], self._exact[-1]))
            self._boxes += operands[:-1]
        else:
            self._exact = operands
        return self.chosen.to(operands[0].dtype)

    def is_right(self) -> bool:
        """Return whether the roundings seen so far explain the program's choice."""
        if (self.chosen.frac() != 0).any():
            return False
        return self._is_right_suppression() if self.node.op == "suppress" else self._is_right_top()

    def _is_right_top(self) -> bool:
        (scores,), axis, chosen = self._exact, self.node.attrs["axis"], self.chosen.long()
        if (
            chosen.min() < 0
            or chosen.max() >= scores.shape[axis]
            or (chosen.sort(axis)[0].diff(dim=axis) == 0).any()
        ):
            return False
        best = top_indices(scores, **self.node.attrs).long()
        slack = MARGIN * self._error.gather(axis, torch.cat([best, chosen], axis)).amax(axis, keepdim=True)
        ours, theirs = scores.gather(axis, chosen), scores.gather(axis, best)
        # Where nothing is rounded, as among integers, the earlier of two equals must come first.
        is_near = ((ours == theirs) | ((ours - theirs).abs() <= slack)) & (slack > 0)
        return bool(((chosen == best) | is_near).all())

    def _is_right_suppression(self) -> bool:
        (batch, classes, _), rows = self._exact[1].shape, self.chosen.long()
        kept = {
            (item, kind): rows[(rows[:, 0] == item) & (rows[:, 1] == kind), 2].tolist()
            for item in range(batch)
            for kind in range(classes)
        }
        in_order = [[*group, box] for group, boxes in kept.items() for box in boxes]
        in_order += [[-1] * 3] * (len(rows) - len(in_order))
        return rows.tolist() == in_order and all(self._may_keep(*group, kept[group]) for group in kept)

    def _may_keep(self, item: int, kind: int, kept: list[int]) -> bool:
        """Return whether each kept box may be in the running at its turn, with none that surely beats it."""
        boxes, scores, attrs = self._exact[0][item], self._exact[1][item, kind], self.node.attrs
        slack = MARGIN * self._error[item, kind].max()
        maybe, surely = scores > attrs["threshold"] - slack, scores > attrs["threshold"] + slack
        for box in kept:
            if not (0 <= box < len(scores) and maybe[box]) or (scores[surely] > scores[box] + slack).any():
                return False
            exact = overlaps(boxes[box], boxes)
            errors = [_distance(overlaps(each[item, box], each[item]), exact) for each in self._boxes]
            doubt = MARGIN * torch.stack(errors).amax(0)
            maybe &= ~(exact > attrs["overlap"] + doubt)
            surely &= ~(exact > attrs["overlap"] - doubt)
            maybe[box] = surely[box] = False
        return len(kept) == attrs["count"] or (len(kept) < attrs["count"] and not surely.any())


def _distance(rounded: Tensor, exact: Tensor) -> Tensor:
    return (rounded - exact).abs().nan_to_num(0, 0)
