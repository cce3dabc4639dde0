"""The check of a program's output against PyTorch."""

import copy
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from edgepack.compiler.choices import MARGIN
from edgepack.compiler.reference import InBands, exact_outputs, rounded_outputs
from edgepack.compiler.trace import REMEDY, Trace
from edgepack.graph.graph import Graph
from edgepack.graph.integer.form import integer_form, with_real_weights
from edgepack.graph.stored import is_halved
from edgepack.importers.capture import as_float32, evaluating
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError

_DRAWS = 24
"""One draw of PyTorch's error may be small by chance, so a program fails only against this many."""
_FLOOR = 1e-30
"""NEON flushes denormals, and our sigmoid ends at 2e-35."""


class UndefinedOutput(EdgepackError):
    """PyTorch itself gives NaN for this input."""


@dataclass(frozen=True)
class Agreement:
    max_abs_error: float
    max_abs_output: float
    tolerance: float
    """This is the widest limit of any of the output's values."""


@torch.no_grad()
def verify(
    model: Model,
    inputs: list[np.ndarray],
    outputs: list[np.ndarray],
    trace: bytes | None = None,
    in_halves: bool = False,
) -> Agreement:
    """Raise unless each output is as near to float64 as rounding allows. Return the tightest's figures.

    What integers compute from the inputs, or from traced values, must have the very same bits.
    """
    stored = integer_form(model.graph)
    graph = with_real_weights(stored)
    halves = {node.output for node in stored.nodes if in_halves and is_halved(stored, node)}
    traced = Trace(graph, trace or b"")
    tensors = [torch.tensor(np.asarray(array, graph.input_dtype.array)) for array in inputs]
    exact = exact_outputs(graph, tensors, traced)
    plain = [each.float() for each in exact]
    if not traced.layers:
        own = _run(as_float32(model.module), tensors)
        if traced.choices and not all(map(_is_close, own, plain)):
            # The module may break ties otherwise than the program, so it is held to the graph's own choices.
            untraced = Trace(graph, b"")
            untied = exact_outputs(graph, tensors, untraced)
            _compare(model, graph, tensors, untraced, halves, [each.float() for each in untied], untied, own)
        else:
            plain = own
    return _compare(model, graph, tensors, traced, halves, list(map(torch.tensor, outputs)), exact, plain)


def _is_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first, second, 1e-5, 1e-6)


def _compare(
    model: Model,
    graph: Graph,
    tensors: list[Tensor],
    traced: Trace,
    halves: set[str],
    outputs: list[Tensor],
    exact: list[Tensor],
    plain: list[Tensor],
) -> Agreement:
    """Check the outputs. `plain` are the module's, which are held to the same limits as the program's."""
    comparisons = [
        _Comparison(f"output {number}" if len(outputs) > 1 else "the output", model.name, *each)
        for number, each in enumerate(zip(outputs, exact, plain, strict=True))
    ]
    for seed in range(_DRAWS):
        for each, rounded in zip(
            comparisons, rounded_outputs(graph, tensors, traced, seed, halves), strict=True
        ):
            each.allow(rounded)
        if not (any(each.fault() for each in comparisons) or traced.wrong_choice()):
            break
    else:
        if fault := traced.wrong_choice():
            raise EdgepackError(fault)
        # Some of PyTorch's float32 operators, such as a long norm, are further off than our graph of them.
        with suppress(Exception), InBands():  # Not every forward() takes float64.
            wide = _run(copy.deepcopy(model.module).cpu().double(), [x.double() for x in tensors])
            for each, output in zip(comparisons, wide, strict=True):
                each.capture_error = each.capture_error.fmin(_distance(output, each.exact))
        if fault := next(filter(None, (each.fault() for each in comparisons)), None):
            raise EdgepackError(fault)
    agreements = (each.agreement() for each in comparisons)
    return max(agreements, key=lambda each: each.max_abs_error / each.tolerance)


def _distance(a: Tensor, exact: Tensor) -> Tensor:
    return torch.where(a == exact.float(), 0, (a - exact).abs())


class _Comparison:
    """This compares one output of the program, the graph in float64, and the user's module in float32."""

    def __init__(self, label: str, name: str, got: Tensor, exact: Tensor, plain: Tensor) -> None:
        if got.shape != plain.shape:
            raise EdgepackError(
                f"{label} has shape {tuple(got.shape)}, but {tuple(plain.shape)} in PyTorch; {REMEDY}"
            )
        if plain.isnan().any():
            raise UndefinedOutput(
                f"{label} of {name} holds NaN in PyTorch itself, so the program cannot be checked; "
                "check the weights and the input"
            )
        self.label, self.exact, self.plain = label, exact, plain
        self.error = torch.where((got == plain) & ~plain.isfinite(), 0, _distance(got, exact))
        # The module is held to the same limit, so that a fault in capturing it shows too.
        self.capture_error = _distance(plain, exact)
        self.limit = torch.full_like(exact, _FLOOR)

    def allow(self, rounded: Tensor) -> None:
        """Widen each value's limit by the quietest slice through it, so that boxes do not hide scores."""
        error = (rounded - self.exact).abs().nan_to_num(0, 0)
        axes = range(error.ndim)
        slices = [error.amax([other for other in axes if other != axis], keepdim=True) for axis in axes]
        quietest = reduce(torch.minimum, slices) if error.ndim > 1 else error
        self.limit = self.limit.maximum(MARGIN * quietest)
        self.capture_error[(rounded == self.plain) & ~rounded.isfinite()] = 0

    def fault(self) -> str | None:
        error = self.error.maximum(self.capture_error).flatten()
        worst = (error / self.limit.flatten()).argmax()
        if error[worst] <= (limit := self.limit.flatten()[worst]):
            return None
        place = [int(i) for i in np.unravel_index(int(worst), self.exact.shape)]
        return (
            f"{self.label} differs from PyTorch's by {error[worst]:.3g} at {place}, where the value is "
            f"{self.plain.flatten()[worst]:.3g} and rounding explains {limit:.3g}; {REMEDY}"
        )

    def agreement(self) -> Agreement:
        largest = self.exact.float().nan_to_num(0, 0, 0).abs().max()
        return Agreement(float(self.error.max()), float(largest), float(self.limit.max()))


def _run(module: torch.nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    with evaluating(module):
        results = module(*(x.clone() for x in inputs))
    return [leaf.detach().to(inputs[0].dtype) for leaf in tree_leaves(results) if isinstance(leaf, Tensor)]
