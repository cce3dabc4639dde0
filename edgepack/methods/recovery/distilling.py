"""Win back what compression lost, by distilling the original's features on varied copies of few examples."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edgepack.data.augment import blended, varied
from edgepack.data.joined import Joined, inputs_of
from edgepack.data.samples import Batch, Reader, Samples
from edgepack.graph.distributions import is_expectation
from edgepack.graph.folding import fold_into_layers
from edgepack.graph.graph import Graph, channels_first
from edgepack.methods.recovery.features import Matching
from edgepack.methods.recovery.student import Student
from edgepack.models.rebuild import RebuiltModule
from edgepack.tasks.task import Task
from edgepack.training.deadline import Deadline
from edgepack.training.loop import Diverged, fit
from edgepack.training.recipe import Augmentation, Recipe
from edgepack.util.memory import budget
from edgepack.util.progress import note

_LARGEST_BATCH = 16
_MEMORY_SHARE = 0.4
"""A batch's values take this share of the budget of memory, since a search holds much else."""
_RATE_PER_ERROR, _RATES = 0.004, (1e-6, 0.002)
"""A learning rate is a share of each weight's typical size."""


class _Varied(Reader):
    """This reads examples without their labels, and augments them further than labels would allow.

    The teacher sees the same mirror image, so no class can be swapped.
    """

    def __init__(self, reader: Reader, augment: Augmentation, resamples: bool) -> None:
        self.reader, self.kind, self.resamples = reader, augment, resamples
        self.settings = f"{reader.settings} {augment}"

    def read(self, batches: Sequence[np.ndarray]) -> Iterator[Batch]:
        return ((x if self.kind == "none" else self._changed(x), None) for x, _ in self.reader.read(batches))

    def digest(self, indices: np.ndarray) -> bytes:
        return self.reader.digest(indices)

    def _changed(self, inputs: Tensor) -> Tensor:
        planar = channels_first(shape := tuple(inputs.shape))
        if isinstance(inputs, Joined) or len(shape) != 4 or planar[1] > 4 or min(planar[2:]) < 8:
            return blended(inputs)
        axis = 1 if planar == shape else 3
        return varied(inputs.movedim(axis, 1), self.kind != "crop", self.resamples).movedim(1, axis)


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


@torch.no_grad()
def _learning_rate(matching: Matching, student: nn.Module, teacher: nn.Module, batch: Samples) -> float:
    """Return a rate in proportion to the error, so that the steps' own noise does not drown a small one.

    It is a power of two, which a resumed run will find again.
    """
    inputs = inputs_of(batch.seeded()[0])
    rate = _RATE_PER_ERROR * matching.distillation(student(*inputs), teacher(*inputs), 1.0, None)
    return float(2 ** rate.nan_to_num().clamp(*_RATES).log2().round())


def distilled(
    student: Graph,
    teacher: Graph,
    samples: Samples,
    recipe: Recipe,
    task: Task,
    deadline: Deadline,
    *,
    frozen: Collection[str] = (),
    device: str | torch.device = "cpu",
    checkpoint: Path | None = None,
) -> Graph | None:
    """Return the student, trained until the deadline and with its batch norms folded into its layers.

    It was made from the teacher, whose values it still names alike. The layers in `frozen` keep their
    weights, and if no other has changed, or training diverges, the result is None.
    """
    student, teacher = fold_into_layers(student), fold_into_layers(teacher)
    matching = Matching.of(student, teacher, task)
    module = Student(matching.student, _trained_keys(student, teacher, frozen))
    if not module.paths:
        return None
    taught = RebuiltModule(matching.teacher)
    size = _batch_size(matching.student, min(recipe.batch_size, len(samples)))
    # Resampling would blur the very noise and detail that a model restores.
    samples = Samples(_Varied(samples.reader, recipe.augment, task.measure != "psnr"), samples.indices)
    rate = _learning_rate(matching, module, taught, samples.shuffled(recipe.seed).first(size))
    own = Recipe(1, size, "adam", rate, 0.0, "none", precision=recipe.precision, seed=recipe.seed)
    try:
        fit(
            module,
            samples,
            own,
            matching,
            teacher=taught,
            device=device,
            checkpoint=checkpoint,
            deadline=deadline,
        )
    except Diverged:
        note("The recovery's loss became NaN or infinite, so it is undone.")
        return None
    with torch.no_grad():
        return replace(student, tensors=student.tensors | module.tensors())
