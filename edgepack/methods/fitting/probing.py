"""What a change to some layers really does to the outputs, to first order, on examples that did not shape it.

The estimates of `moments` take a layer's error at one pixel to be independent of that at the next, and know
only the examples that they were measured on. Both flatter the last layers most, whose errors a global pool
adds up. So each estimate is scaled by what one such change is found to do.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from edgepack.data.samples import Samples
from edgepack.methods.fitting.moments import gradients_at, projections
from edgepack.tasks.task import Task

K = TypeVar("K", bound=Hashable)
Probe = Mapping[str, Callable[[Tensor], Tensor]]
"""What stands in for each of some layers."""

PROBED_SHARE = 0.6
"""Of a layer's MACs or a group's channels, that a probe keeps."""


def correction(found: float, estimate: float) -> float:
    """No gradient passes an argmax, and then the estimate stands."""
    return found / estimate if found and estimate else 1.0


def probed_errors(
    module: nn.Module, task: Task, probes: Mapping[K, Probe], samples: Samples, seed: int
) -> dict[K, float]:
    """The squared relative error of the outputs that decide, under each probe alone."""
    totals, changes = dict.fromkeys(probes, 0.0), defaultdict[K, Tensor](lambda: torch.zeros(()))
    leaves: list[Tensor] = []

    def observe(name: str, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        held = [args[0].detach().clone(), output.detach().clone()]

        def take(gradient: Tensor) -> None:
            y, x = held.pop(), held.pop()  # Else they would last until the next forward pass is over.
            for key, probe in probes.items():
                if name in probe:
                    moved = (probe[name](x) - y) * gradient
                    # Where the first axis is not the batch, all examples count as one.
                    own = moved.flatten(1).sum(1) if len(moved) == count else moved.sum() / count**0.5
                    changes[key] = changes[key] + own

        return gradients_at(output, take, leaves)

    projected = projections(module, task, samples, seed, "Checking the estimates", leading=True)
    with ExitStack() as hooks:
        for name in {name for probe in probes.values() for name in probe}:
            hooks.enter_context(module.get_submodule(name).register_forward_hook(partial(observe, name)))
        for each, count in projected:  # noqa: B007
            with torch.no_grad():
                torch.autograd.grad(each, leaves, allow_unused=True)
            for key, change in changes.items():
                totals[key] += float(change.square().sum()) / len(samples)
            leaves.clear()
            changes.clear()
    return totals
