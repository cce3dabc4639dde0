"""Measure the moments of what a layer reads, and of what depends on its output.

A weight is seen as one matrix M a group, with its rows on the input side and its columns on the output side:

    spatial form    M[(i, y), (o, x)] = W[o, i, y, x]
    any other       M[(i, y, x), o]   = W[o, i, y, x]

With S = A^T A the second moment of the vectors that M's rows read, and G = B^T B that of the gradients at
its columns, an error E in M leaves a squared relative error of about |A E B^T|^2 in the network's outputs
(the K-FAC approximation). Factorising, pruning and packing all choose by that norm.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, prod

import numpy as np
import torch
from torch import Tensor

from edgepack.graph.forms import Spatial
from edgepack.graph.graph import Graph, Node
from edgepack.graph.integer.factors import FACTOR, at_places, by_place, windows
from edgepack.methods.fitting.batches import Calibration, places_for, random_places
from edgepack.tasks.task import Task

MomentKey = tuple[str, bool]
"""This is the key of a weight in its graph, and whether it is seen in the spatial form."""
Kept = np.ndarray | slice
"""These are the indices of some channels, or `slice(None)` for all."""

_MAX_FULL = 4608
"""Past this size a moment keeps only its diagonal: VGG-16's first dense layer would need 2.5 GB."""
_AT_ONCE = 512
"""So many vectors are gathered for one matrix product."""
_MOST_SHRINKAGE = 2.0


def shrinkage(features: int, count: int) -> float:
    """Return the share of its mean diagonal that is added to a moment of so many vectors.

    Where there are few vectors a feature, they are the pixels of a few pictures in a late layer. Its channels
    stand for kinds of things, most of which those pictures lack, so the share grows with the square.
    """
    ratio = features / count
    return min(0.1 * ratio + 25 * ratio**2, _MOST_SHRINKAGE)


@dataclass(frozen=True)
class Root:
    """This is an upper-triangular `[groups, n, n]` or diagonal `[groups, n]` R, with R^T R a moment."""

    factor: Tensor

    def times(self, matrix: Tensor) -> Tensor:
        return self.factor @ matrix if self.factor.ndim == 3 else self.factor[..., None] * matrix

    def solve(self, matrix: Tensor) -> Tensor:
        if self.factor.ndim == 2:
            return matrix / self.factor[..., None]
        return torch.linalg.solve_triangular(self.factor, matrix, upper=True)


@dataclass(frozen=True)
class Moment:
    """This is the mean of `v v^T` over `count` vectors, whose features are ordered by channel."""

    matrix: Tensor
    """The matrix is `[groups, features, features]`, or `[groups, features]` if it is only the diagonal."""
    count: int

    @property
    def diagonal(self) -> Tensor:
        return self.matrix.diagonal(dim1=1, dim2=2) if self.matrix.ndim == 3 else self.matrix

    def keeping(self, kept: Kept, channels: int) -> "Moment":
        """Leave out the features of all but the kept ones of so many channels."""
        if isinstance(kept, slice):
            return self
        chosen = torch.arange(self.matrix.shape[1]).view(channels, -1)[kept].flatten()
        rows = self.matrix[:, chosen]
        return Moment(rows[:, :, chosen] if rows.ndim == 3 else rows, self.count)

    def scaled(self, gains: Tensor) -> "Moment":
        """Multiply each channel by its gain. The moment is a full one."""
        gains = gains.repeat_interleave(self.diagonal.numel() // len(gains)).view(self.diagonal.shape)
        return Moment(self.matrix * gains[:, :, None] * gains[:, None], self.count)

    def shrunk(self) -> Tensor:
        """Shrink the matrix towards the identity, and more so when there were few vectors.

        A large one is thereby shrunk far enough for float32, and would take long in float64.
        """
        size = self.matrix.shape[1]
        own = Moment(self.matrix.to(torch.float64 if size <= _MAX_FULL // 4 else torch.float32, copy=True), 0)
        own.diagonal.add_((1e-4 + shrinkage(size, self.count)) * own.diagonal.mean(1, keepdim=True) + 1e-20)
        return own.matrix

    def root(self, dtype: torch.dtype) -> Root:
        """Factorise the shrunk matrix."""
        matrix = self.shrunk()
        return Root((torch.linalg.cholesky(matrix).mT if matrix.ndim == 3 else matrix.sqrt()).to(dtype))


class RunningMoment:
    """This sums `v v^T` on the device of the vectors. A `centred` one gives their covariance."""

    def __init__(self, centred: bool = False) -> None:
        self.centred, self.count, self._waiting = centred, 0, list[Tensor]()
        self._origin = self._sum = self._products = torch.zeros(())

    def add(self, vectors: Tensor) -> None:
        """Take in `[vectors, groups, features]`."""
        self._waiting.append(vectors)
        if sum(map(len, self._waiting)) >= _AT_ONCE:
            self._take()

    def _take(self) -> None:
        vectors, self._waiting = torch.cat(self._waiting).transpose(0, 1).contiguous(), []
        if self.centred:  # Sums about a point near the mean do not cancel.
            self._origin = self._origin if self.count else vectors.mean(1, keepdim=True)
            vectors = vectors - self._origin
            self._sum = self._sum + vectors.sum(1)
        products = vectors.mT @ vectors if vectors.shape[2] <= _MAX_FULL else vectors.square().sum(1)
        self._products, self.count = products.add_(self._products), self.count + vectors.shape[1]

    def result(self, scale: float = 1.0) -> Moment:
        """Return `scale` times the mean, on the CPU. The sums are used up."""
        if self._waiting:
            self._take()
        if self.centred:
            self._products -= self._sum[:, :, None] * self._sum[:, None] / self.count
        return Moment(self._products.mul_(scale / self.count).cpu(), self.count)


@dataclass(frozen=True)
class Moments:
    inputs: Moment
    gradients: Moment


AllMoments = Mapping[MomentKey, Moments]
"""There are none for a method that works from the weights alone."""


def column_gradients(node: Node, gradient: Tensor) -> Tensor:
    """From the gradient at a factor's output, make that at M's columns, in the layout of `by_place`.

    In the spatial form, column (o, x) at middle place w feeds output o at (w - x * dilation) / stride.
    """
    gradient, window = by_place(node, gradient), node.attrs["form"].window
    if not isinstance(node.attrs["form"], Spatial):
        return gradient
    taps, stride, dilation = window.kernel[1], window.stride[1], window.dilation[1]
    images, height, width, channels = gradient.shape
    spread = gradient.new_zeros(images, height, window.extent(1, width), channels, taps)
    for tap in range(taps):
        spread[:, :, tap * dilation :: stride][:, :, :width, :, tap] = gradient
    return spread


def in_spatial_form(node: Node) -> Node:
    """Turn a dense layer's factor into the first of its spatial form, which reads what M's rows read."""
    form = node.attrs["form"].to("spatial", 1)
    return replace(node, attrs={"form": form, "factor": form.factors[0]})


def collect_moments(
    graph: Graph, task: Task, wanted: Iterable[MomentKey], inputs: Calibration
) -> dict[MomentKey, Moments]:
    """Measure the moments of these weights in one forward and backward pass."""
    graph, generator = inputs.prepared(graph), torch.Generator().manual_seed(inputs.seed)
    sums = {key: (RunningMoment(), RunningMoment()) for key in wanted}
    places = dict.fromkeys(sums, 0)
    readers, makers = (defaultdict[str, list[tuple[MomentKey, Node]]](list) for _ in range(2))
    for node in (node for node in graph.nodes if node.op == FACTOR):
        for key in filter(sums.__contains__, ((node.tensors["weight"], each) for each in (False, True))):
            readers[node.inputs[0]].append((key, in_spatial_form(node) if key[1] else node))
            makers[node.output].append(readers[node.inputs[0]][-1])

    def add(moment: RunningMoment, node: Node, view: Tensor) -> None:
        size = prod(view.shape[3:]) // (groups := node.attrs["factor"].groups)
        count = ceil(places_for(size, groups * size) / len(inputs))
        moment.add(at_places(view, random_places(view, count, generator)).view(-1, groups, size))

    def add_gradient(name: str, gradient: Tensor) -> None:
        for key, node in makers[name]:
            add(sums[key][1], node, view := column_gradients(node, gradient))
            places[key] += prod(view.shape[:3])

    def watch(name: str, x: Tensor) -> Callable[[Tensor], None] | None:
        for key, node in readers[name]:
            add(sums[key][0], node, windows(node, x))
        return partial(add_gradient, name) if makers[name] else None

    inputs.observe(graph, "Measuring activations", watch, task.projection)
    found = {}
    for key, node in dict(each for own in makers.values() for each in own).items():
        (read, gradients), form = sums.pop(key), node.attrs["form"]
        # No gradient passes an argmax, and then all outputs count alike.
        ones = torch.ones(len(graph.tensors[key[0]]), form.window.kernel[1] if key[1] else 1)
        outputs = gradients.result(places[key] / len(inputs)) if places[key] else None
        found[key] = Moments(read.result(), outputs or Moment(ones.view(form.groups, -1), read.count))
    return found
