"""What unlabelled images give a factorisation: moments to weight its SVD, and a better second factor."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from edgepack.methods.bottom_up import fit_bottom_up
from edgepack.methods.lowrank import forms
from edgepack.methods.lowrank.spectrum import Moment, Moments, balance
from edgepack.training.losses import tensors_of
from edgepack.training.samples import Samples, batch_size_for
from edgepack.util.progress import track

Factors = tuple[Tensor, Tensor]


def _blank_pair(dense: forms.Dense, form: str) -> forms.Pair:
    """A pair that is wanted only for the geometry of its two layers."""
    groups, (rows, columns) = forms.groups_of(dense), forms.matrix_shape(dense, form)
    return forms.make_pair(dense, form, torch.zeros(groups, rows, 1), torch.zeros(groups, 1, columns), None)


def collect_moments(
    module: nn.Module, wanted: Iterable[tuple[str, str]], samples: Samples, seed: int
) -> dict[tuple[str, str], Moments]:
    """The moments of each (layer, form), in one forward and backward pass.

    The gradient is that of a random projection of the output, so its second moment measures the squared
    change of the output. A loss would not do: on training images a good classifier's is nearly flat.
    """
    moments = {key: Moments(Moment(), Moment(forms.splits_of(key[1])), len(samples)) for key in wanted}
    generator = torch.Generator().manual_seed(seed)
    probes: list[Tensor] = []

    def observe(form: str, reader: nn.Module, sums: Moments, dense: Any, args: Any, output: Tensor) -> Tensor:
        # The splits of a basis all meet the same rows, so each counts as further positions.
        for part in forms.patches(reader, args[0].detach()).chunk(forms.splits_of(form)):
            sums.inputs.add(part)
        # The layer's output may be changed in place later, so the gradient is caught on a term added to it.
        probes.append(torch.zeros((), requires_grad=True))
        term = probes[-1].expand_as(output)
        term.register_hook(lambda gradient: sums.gradients.add(forms.column_gradients(dense, form, gradient)))
        return output + term

    with ExitStack() as hooks, torch.enable_grad():
        for (name, form), sums in moments.items():
            dense: Any = module.get_submodule(name)
            hook = partial(observe, form, forms.halves(_blank_pair(dense, form))[0], sums)
            hooks.enter_context(dense.register_forward_hook(hook))
        size = batch_size_for(samples)
        for inputs, _ in track(samples.batches(size), "Measuring activations", samples.batch_count(size)):
            probes.clear()
            projection = torch.zeros((), requires_grad=True)
            for output in tensors_of(module(inputs)):
                direction = torch.randn(output.shape, generator=generator)
                projection = projection + (output * direction).sum()
            torch.autograd.grad(projection, probes, allow_unused=True)
    return moments


@torch.no_grad()
def refit(
    module: nn.Module, factors: Mapping[str, tuple[str, Factors]], images: Tensor
) -> dict[str, forms.Pair]:
    """Pairs whose second layers are fitted, bottom-up, to give the original network's activations."""
    dense: dict[str, Any] = {name: module.get_submodule(name) for name in factors}
    pairs = fit_bottom_up(
        module,
        factors,
        images,
        lambda name, inputs, wanted: _fitted(dense[name], *factors[name], inputs, wanted),
    )
    return {
        name: pairs.get(name) or forms.make_pair(dense[name], form, *balance(*pair), dense[name].bias)
        for name, (form, pair) in factors.items()
    }


def _fitted(dense: forms.Dense, form: str, factors: Factors, inputs: Tensor, wanted: Tensor) -> forms.Pair:
    """Ridge regression of the pair's remaining error on what its second layer reads."""
    first, second = balance(*factors)
    pair = forms.make_pair(dense, form, first, second, dense.bias)
    reader, writer = forms.halves(pair)
    gram, cross, count = torch.zeros(()), torch.zeros(()), 0
    chunk = max(1, (1 << 18) // inputs[0].numel())
    for part, target in zip(inputs.split(chunk), wanted.split(chunk), strict=True):
        middle = reader(part)
        features = forms.patches(writer, middle)
        error = forms.by_position(writer, target - writer(middle))
        gram, cross = gram + (features @ features.mT).double(), cross + (features @ error.mT).double()
        count += features.shape[2]
    size = gram.shape[1]
    if count < 2 * size:  # Too few equations to improve on the SVD.
        return pair
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += (1e-5 + size / count) * diagonal + 1e-6 * diagonal.mean() + 1e-20
    change = torch.linalg.solve(gram, cross).float()  # [groups, (rank, tap), output]
    groups, rank, _ = second.shape
    # A basis's responses come split by split, and its splits are what the other forms' taps are.
    change = change.unflatten(1, (forms.splits_of(form), -1)).transpose(1, 2).flatten(1, 2)
    second = second + change.reshape(groups, rank, -1, change.shape[2]).mT.reshape(second.shape)
    return forms.make_pair(dense, form, *balance(first, second), dense.bias)
