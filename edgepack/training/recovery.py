"""Win back what compression lost, by distilling the original's features on varied copies of few examples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgepack.data.augment import blended, varied
from edgepack.data.joined import Joined
from edgepack.data.samples import Batch, Reader, Samples
from edgepack.graph.distributions import is_expectation
from edgepack.graph.folding import fold_into_layers
from edgepack.graph.graph import Graph, channels_first
from edgepack.models.rebuild import tensor_paths
from edgepack.tasks.task import Task
from edgepack.training.deadline import Deadline
from edgepack.training.features import Frozen, Matching
from edgepack.training.loop import fit
from edgepack.training.recipe import Recipe
from edgepack.util.memory import budget

_LARGEST_BATCH = 32
_MEMORY_SHARE = 0.4
"""A batch's values take this share of the budget of memory, since a search holds much else."""
_LEARNING_RATES = {"muon": 0.004, "adam": 0.0001, "sgd": 0.003}


class _Varied(Reader):
    """This reads examples without their labels, and augments them further than labels would allow."""

    augmentable = True

    def __init__(self, reader: Reader, resamples: bool) -> None:
        self.reader, self.resamples, self.settings = reader, resamples, reader.settings

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        return ((inputs, None) for inputs, _ in self.reader.read(batches))

    def digest(self, indices: np.ndarray) -> bytes:
        return self.reader.digest(indices)

    def augment(self, inputs: Tensor, targets: Tensor | None, flip: bool) -> Batch:
        planar = channels_first(shape := tuple(inputs.shape))
        if isinstance(inputs, Joined) or len(shape) != 4 or planar[1] > 4 or min(planar[2:]) < 8:
            return blended(inputs), None
        if planar == shape:
            return varied(inputs, flip, self.resamples), None
        return varied(inputs.movedim(3, 1), flip, self.resamples).movedim(1, 3), None


def _batch_size(graph: Graph, most: int) -> int:
    """Choose a small batch, which gives many steps a minute. It is a multiple of the graph's own."""
    own = graph.shapes[graph.inputs[0]][0]
    room = int(_MEMORY_SHARE * budget() / sum(map(graph.nbytes, graph.dependents(graph.inputs))))
    return own * max(min(room, min(most, _LARGEST_BATCH) // own), -(-2 // own))


def _trained_keys(student: Graph, teacher: Graph, frozen: Collection[str]) -> set[str]:
    """List the tensors of the first layer that differs from the teacher's, and of all after it."""

    def differs(key: str) -> bool:
        return key not in teacher.tensors or not torch.equal(student.tensors[key], teacher.tensors[key])

    changed = student.dependents(
        node.output
        for node in student.nodes
        if node != teacher.producers.get(node.output) or any(map(differs, node.tensors.values()))
    )
    nodes = [node for node in student.nodes if node.output in changed and not is_expectation(student, node)]
    keys = (item for node in nodes if node.layer not in frozen for item in node.tensors.items())
    return {key for role, key in keys if not role.startswith("running_")}


def distilled(
    student: Graph,
    teacher: Graph,
    samples: Samples,
    recipe: Recipe,
    task: Task,
    deadline: Deadline,
    *,
    frozen: Collection[str] = (),
    device: str | torch.device | None = None,
    checkpoint: Path | None = None,
) -> Graph | None:
    """Return the student, trained until the deadline and with its batch norms folded into its layers.

    It was made from the teacher, whose values it still names alike. The layers in `frozen` keep their
    weights, and if no other has changed the result is None.
    """
    student, teacher = fold_into_layers(student), fold_into_layers(teacher)
    matching, keys = Matching.of(student, teacher, task), _trained_keys(student, teacher, frozen)
    module = Frozen(matching.student).requires_grad_(False)
    paths = {key: path for key, path in tensor_paths(module).items() if key in keys}
    if not paths:
        return None
    for path in paths.values():
        module.get_parameter(path).requires_grad_()
    recipe = replace(
        recipe,
        epochs=1,
        batch_size=_batch_size(matching.student, min(recipe.batch_size, len(samples))),
        lr=recipe.lr or _LEARNING_RATES[recipe.optimizer],
        weight_decay=recipe.weight_decay or 0.0,
        # The teacher sees the same mirror image, so no class can be swapped.
        augment="crop-flip" if recipe.augment == "auto" else recipe.augment,
    )
    # Resampling would blur the very noise and detail that a model restores.
    samples = Samples(_Varied(samples.reader, task.measure != "psnr"), samples.indices)
    settings = {"device": device, "checkpoint": checkpoint, "deadline": deadline}
    fit(module, samples, recipe, matching, teacher=Frozen(matching.teacher), **settings)  # type: ignore[arg-type]
    trained = {key: module.get_parameter(path).detach() for key, path in paths.items()}
    return replace(student, tensors=student.tensors | trained)
