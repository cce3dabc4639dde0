"""Find what a change to some layers really does to the outputs, on examples that did not shape it.

The estimates of `moments` take a layer's error at one pixel to be independent of that at the next, and know
only the examples that they were measured on. Both flatter the last layers most, by up to tens of times, as a
global pool adds their errors up. So each estimate is scaled by what one such change is found to do.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from edgepack.graph.graph import Graph
from edgepack.graph.integer.factors import run_split_node
from edgepack.graph.ops import run_graph
from edgepack.methods.fitting.batches import Calibration
from edgepack.tasks.task import Task

Probe = Sequence[Graph]
"""A probe is the parts of a network that a change alters. Each computes one original value from another."""

PROBED_SHARE = 0.6
"""A probe keeps about this share of a layer's MACs, or of a group's channels."""
_LEAST_SPREAD = 0.1
"""The true factors are taken to differ by at least this share."""


def part_of(graph: Graph, source: str, result: str) -> Graph:
    """Cut out the nodes that compute one value from another."""
    between = graph.sources([result]) - graph.sources([source])
    nodes = [node for node in graph.nodes if node.output in between]
    return replace(graph, inputs=[source], outputs=[result], nodes=nodes).live()


def corrections(found: Tensor, expected: Sequence[float]) -> list[float]:
    """Work out the factor on each estimate, from `probed_errors`.

    Each is noisy, and a search would seek out the luckiest. So each logarithm is drawn towards their mean, as
    far as its noise explains their spread (empirical Bayes). Where no gradient passes, the estimate stands.
    """
    logs = (found.mean(1) / torch.tensor(expected)).log()
    if not (known := logs.isfinite()).any():
        return [1.0] * len(logs)
    noise = (found / found.mean(1, keepdim=True)).var(1, correction=0) / found.shape[1]
    mean = logs[known].mean()
    spread = (logs[known].var(correction=0) - noise[known].mean()).clamp(min=_LEAST_SPREAD**2)
    return torch.where(known, mean + (logs - mean) * spread / (spread + noise), 0).exp().tolist()


def probed_errors(graph: Graph, task: Task, probes: Sequence[Probe], inputs: Calibration) -> Tensor:
    """Return `[probes, examples]`, whose means are each probe's squared relative error where it decides."""
    parts = defaultdict[str, list[tuple[int, Graph]]](list)
    for index, probe in enumerate(probes):
        for part in probe:
            parts[part.outputs[0]].append((index, inputs.prepared(part)))
    sources = {part.inputs[0] for probe in probes for part in probe}
    held, changes = dict[str, Tensor](), list[Tensor]()

    def take(name: str, y: Tensor, gradient: Tensor) -> None:
        for index, part in parts[name]:
            moved = (run_graph(part, held[part.inputs[0]], compute=run_split_node)[0] - y) * gradient
            # Where the first axis is not the batch, all examples count as one.
            is_batch = len(moved) == inputs.size
            changes[-1][index] += moved.flatten(1).sum(1) if is_batch else moved.sum() / inputs.size**0.5

    def watch(name: str, x: Tensor) -> Callable[[Tensor], None] | None:
        if name == graph.inputs[0]:
            held.clear()
            changes.append(x.new_zeros(len(probes), inputs.size))
        if name in sources:
            held[name] = x
        return partial(take, name, x) if parts[name] else None

    def project(outputs: list[Tensor], generator: torch.Generator) -> Tensor:
        return task.projection(task.deciding(outputs), generator)

    inputs.observe(inputs.prepared(graph), "Checking the estimates", watch, project)
    return inputs.size * torch.cat(changes, 1).square().cpu()
