"""The moments of what a layer reads and of what depends on its output, and its SVD weighted by them.

With S = A^T A the second moment of the vectors that M's rows read, and G = B^T B that of the gradients at
its columns, an error E in M moves the network's output by about |A E B^T|^2 (the K-FAC approximation).
The best rank-r matrix in that norm is the truncated SVD of A M B^T, mapped back through A^-1 and B^-1, and
the squares of the singular values left out are the error that remains.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from edgepack.data.joined import inputs_of
from edgepack.data.samples import Samples, batch_size_for
from edgepack.methods.fitting.matrices import column_gradients, patches
from edgepack.tasks.task import Task, tensors_of
from edgepack.training.recomputing import footprint
from edgepack.util.memory import budget
from edgepack.util.progress import track

# Past this size a moment keeps only its diagonal: VGG-16's first dense layer would need 2.5 GB.
_MAX_FULL_MOMENT = 4608
_PER_FEATURE, _PRODUCTS, _AT_ONCE = 12, 1e10, 768


class Moment:
    """A running sum of `v v^T` over vectors given as `[groups, features, positions]`, in so many `batches`.

    Where there are far more than it takes to know the sum, a random choice stands for them all.
    """

    def __init__(self, batches: int = 1) -> None:
        self._sum, self._waiting, self._batches = torch.zeros(()), list[Tensor](), batches
        self._generator = torch.Generator().manual_seed(0)
        self.count = self.seen = 0
        """Of all vectors, and of those that were chosen."""

    @classmethod
    def of(cls, total: Tensor, count: int) -> "Moment":
        moment = cls()
        moment._sum, moment.count, moment.seen = total, count, count
        return moment

    def add(self, vectors: Tensor) -> None:
        groups, size, count = vectors.shape
        wanted = ceil(max(_PER_FEATURE * size, _PRODUCTS / (groups * size**2)) / self._batches)
        if wanted < count:
            chosen = torch.randperm(count, generator=self._generator)[:wanted]
            # PyTorch selects along axis 1 several times as fast as along axis 2.
            vectors = vectors.flatten(0, 1).index_select(1, chosen).view(groups, size, wanted)
            vectors *= (count / wanted) ** 0.5
        self.count, self.seen = self.count + count, self.seen + vectors.shape[2]
        self._waiting.append(vectors.clone() if wanted >= count else vectors)
        if sum(each.shape[2] for each in self._waiting) >= _AT_ONCE:
            self._take()

    def _take(self) -> None:
        if self._waiting:
            vectors, self._waiting = torch.cat(self._waiting, 2), []
            full = vectors.shape[1] <= _MAX_FULL_MOMENT
            self._sum = (vectors @ vectors.mT if full else vectors.square().sum(2)).add_(self._sum)

    @property
    def sum(self) -> Tensor:
        self._take()
        return self._sum

    @property
    def _precision(self) -> torch.dtype:
        """That factorising it needs. A large one is shrunk further, and would take long in doubles."""
        return torch.float64 if self.sum.shape[1] <= _MAX_FULL_MOMENT // 4 else torch.float32

    def keeping(self, kept: Tensor) -> "Moment":
        """Of the features of some channels. `kept` is a mask of the channels."""
        if not self.count or kept.all():
            return self
        whole, result = self.sum, copy.copy(self)
        chosen = kept.repeat_interleave(whole.shape[1] // len(kept))
        result._sum = whole[:, chosen][:, :, chosen] if whole.ndim == 3 else whole[:, chosen]
        return result

    def shrunk(self, divisor: float) -> Tensor:
        """`sum / divisor`, shrunk towards the identity, and more so when there were few vectors."""
        moment = self.sum.to(self._precision) / divisor
        diagonal = moment.diagonal(dim1=1, dim2=2) if moment.ndim == 3 else moment
        diagonal += (1e-4 + 0.1 * moment.shape[1] / self.seen) * diagonal.mean(1, keepdim=True) + 1e-20
        return moment

    def root(self, divisor: float, dtype: torch.dtype) -> "_Root":
        """Of `shrunk`."""
        if not self.count:  # No gradient passes an argmax, so all outputs count alike.
            return _Root(torch.ones(1, 1, dtype=dtype))
        moment = self.shrunk(divisor)
        return _Root((torch.linalg.cholesky(moment).mT if moment.ndim == 3 else moment.sqrt()).to(dtype))


@dataclass(frozen=True)
class _Root:
    """An upper-triangular `[groups, n, n]` or diagonal `[groups, n]` R with R^T R a moment."""

    factor: Tensor

    def times(self, matrix: Tensor) -> Tensor:
        return self.factor @ matrix if self.factor.ndim == 3 else self.factor[..., None] * matrix

    def solve(self, matrix: Tensor) -> Tensor:
        if self.factor.ndim == 2:
            return matrix / self.factor[..., None]
        return torch.linalg.solve_triangular(self.factor, matrix, upper=True)


@dataclass(frozen=True)
class Moments:
    inputs: Moment
    gradients: Moment
    images: int

    def keeping(self, inputs: Tensor, outputs: Tensor) -> "Moments":
        """Those of the layer that has only these channels."""
        return Moments(self.inputs.keeping(inputs), self.gradients.keeping(outputs), self.images)


def _backward_batch_size(module: nn.Module, samples: Samples) -> int:
    """That for inference, unless a backward pass would then take over half of the budget of memory."""
    if (size := batch_size_for(samples)) == 1:
        return size
    inputs = [
        x.clone().requires_grad_(x.is_floating_point()) for x in inputs_of(samples.first(1).seeded()[0])
    ]
    each = footprint(module, lambda: module(*(x.clone() for x in inputs)), 1)
    return max(min(size, int(budget() / 2 / each.whole)), 1)


def projections(
    module: nn.Module, task: Task, samples: Samples, seed: int, title: str, leading: bool = False
) -> Iterator[tuple[Tensor, int]]:
    """A random projection of each batch's outputs, and the batch's size.

    Its gradient's second moment measures the error that matters to the task.
    A loss would not do: on training images a good classifier's is nearly flat.
    The call itself runs the module once, so any hooks go on after it."""
    generator, size = torch.Generator().manual_seed(seed), _backward_batch_size(module, samples)

    def project(inputs: Tensor) -> tuple[Tensor, int]:
        # Autograd keeps copies, since a detector's head may write in place into a result that it needs.
        with torch.enable_grad(), saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            outputs = tensors_of(module(*inputs_of(inputs)))
            found = (
                task.projection(task.deciding(outputs) if leading else outputs, generator)
                * len(inputs) ** 0.5
            )
        return found, len(inputs)

    return (project(x) for x, _ in track(samples.batches(size), title, samples.batch_count(size)))


def gradients_at(output: Tensor, take: Callable[[Tensor], None], leaves: list[Tensor]) -> Tensor:
    """For a forward hook to return: `take` gets the output's gradient when that of `leaves` is asked for."""
    # The output may be changed in place later, so the gradient is caught on a term added to it.
    leaves.append(torch.zeros((), requires_grad=True))
    term = leaves[-1].expand_as(output)
    term.register_hook(take)
    return output + term


def collect_moments(
    module: nn.Module, task: Task, wanted: Iterable[tuple[str, str]], samples: Samples, seed: int
) -> dict[tuple[str, str], Moments]:
    """The moments of each (layer, form), in one forward and backward pass."""
    batches = samples.batch_count(_backward_batch_size(module, samples))
    passes = projections(module, task, samples, seed, "Measuring activations")
    moments = {key: Moments(Moment(batches), Moment(batches), len(samples)) for key in wanted}
    probes: list[Tensor] = []

    def observe(form: str, sums: Moments, dense: Any, args: Any, output: Tensor) -> Tensor:
        sums.inputs.add(patches(dense, args[0].detach(), form))
        return gradients_at(
            output, lambda each: sums.gradients.add(column_gradients(dense, form, each)), probes
        )

    with ExitStack() as hooks:
        for (name, form), sums in moments.items():
            hooks.enter_context(
                module.get_submodule(name).register_forward_hook(partial(observe, form, sums))
            )
        for each, _ in passes:
            torch.autograd.grad(each, probes, allow_unused=True)
            probes.clear()
    return moments


@dataclass(frozen=True)
class Spectrum:
    sigma: Tensor
    """`[groups, full rank]`, falling."""
    first: Tensor
    second: Tensor
    """`first[..., :r] @ second[:, :r]` is the best approximation of rank r."""

    def factors(self, rank: int) -> tuple[Tensor, Tensor]:
        return self.first[..., :rank], self.second[:, :rank]


def decompose(matrix: Tensor, moments: Moments | None = None) -> Spectrum:
    dtype = torch.float64 if matrix.numel() <= 1 << 24 else torch.float32
    matrix = matrix.to(dtype)
    if moments:
        rows = moments.inputs.root(moments.inputs.count, dtype)
        columns = moments.gradients.root(moments.images, dtype)
        matrix = columns.times(rows.times(matrix).mT).mT

    # The smaller Gram matrix gives one side's singular vectors several times faster than an SVD. The
    # other factor is the projection onto them, so the full rank is exact however small the last sigma.
    wide = matrix.shape[1] <= matrix.shape[2]
    energy, vectors = torch.linalg.eigh(matrix @ matrix.mT if wide else matrix.mT @ matrix)
    sigma, vectors = energy.flip(1).clamp(min=0).sqrt(), vectors.flip(2)
    first, second = (vectors, vectors.mT @ matrix) if wide else (matrix @ vectors, vectors.mT)
    if moments:
        first, second = rows.solve(first), columns.solve(second.mT).mT
    return Spectrum(sigma.double(), first.float(), second.float())
