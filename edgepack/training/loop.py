"""Run the training loop that every method shares.

A step depends only on the seed, its number and the state before it: the order of an epoch comes from
(seed, epoch), and augmentation and dropout from (seed, step, process). So a checkpoint needs no generator
state, and a resumed run gives the same weights as an unbroken one. Only a run that a `Deadline` limits also
depends on the clock, which sets its learning rate and its end.
"""

import copy
import time
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map_only

from edgepack.data.augment import mirroring_swaps_classes
from edgepack.data.joined import inputs_of
from edgepack.data.samples import Batch, Samples, batch_size_for, is_class_index
from edgepack.graph.graph import channels_first
from edgepack.nn import BinaryConv2d
from edgepack.tasks.task import Loss, Task, tensors_of
from edgepack.training import devices
from edgepack.training.checkpoint import read_checkpoint, saved_run, weights_digest, write_checkpoint
from edgepack.training.deadline import Deadline
from edgepack.training.muon import Muon
from edgepack.training.recipe import Recipe
from edgepack.training.recomputing import Recomputed, footprint
from edgepack.training.splitting import Split
from edgepack.util.errors import EdgepackError
from edgepack.util.memory import release_freed
from edgepack.util.progress import note, track

_MIRROR_EXAMPLES, _MIRROR_SIDE = 512, 16
_WEIGHTS_PER_EXAMPLE = 128
"""A deadline that leaves time for fewer examples than one for so many weights lowers the learning rate."""


class Diverged(EdgepackError):
    """The loss became NaN or infinite."""


class Extension(nn.Module):
    """An extension is what a compression method adds to training. Override any of its three methods.

    Its own parameters and buffers are moved, trained, shared between processes and checkpointed along
    with the model's.
    """

    def parameter_groups(self, module: nn.Module) -> list[dict[str, Any]]:
        """Return groups of parameters that have settings of their own. All others follow the recipe.

        A group has `params`, and any of `optimizer`, `lr`, `weight_decay` and `scheduled` (False holds the
        rate constant).
        """
        return []

    def loss(self, module: nn.Module, inputs: Tensor, outputs: Any) -> Tensor | float:
        """Return a term to add to the loss."""
        return 0.0

    def after_step(self, module: nn.Module, step: int, total_steps: int) -> None:
        """Act after each update, with gradients off. `step` counts from 1."""


def fit(
    module: nn.Module,
    samples: Samples,
    recipe: Recipe,
    task: Task,
    *,
    teacher: nn.Module | None = None,
    loss: Loss | None = None,
    extension: Extension | None = None,
    from_scratch: bool = False,
    device: str | torch.device | None = None,
    checkpoint: Path | None = None,
    checkpoint_seconds: float = 30.0,
    context: dict[str, Any] | None = None,
    origin: nn.Module | None = None,
    deadline: Deadline | None = None,
) -> None:
    """Train `module` in place, and leave it on the CPU in eval mode. An existing checkpoint is resumed.

    `context` holds any other settings that must be the same for that. `origin` is what `module` was
    computed from, whose weights are the same to the last bit on resuming: by default the teacher.
    With a `deadline`, one process trains for as many epochs as there is time for.
    """
    if recipe.epochs == 0:
        return
    if not (loss or task.has_loss):
        if teacher is None:
            raise EdgepackError(
                "edgepack cannot train a detector on its labels; train it where it came from, give a "
                "--teacher to distil from, or pass your own loss in Python"
            )
        samples = samples.unlabelled()
    where = devices.pick_device(device)
    release_freed()
    if recipe.augment == "auto":
        begun = saved_run(checkpoint) if checkpoint and devices.process_rank() == 0 else None
        # Releases before `auto` mirrored by default.
        mirrors = (begun or {}).get("augment") == "crop-flip" or _may_mirror(samples)
        recipe = replace(recipe, augment="crop-flip" if devices.from_first_process(mirrors) else "crop")
    with torch.random.fork_rng(devices=[where] if where.type == "cuda" else []):
        trainer = _Trainer(module, samples, recipe, task, teacher, loss, extension, from_scratch, where)
        trainer.deadline = deadline
        origin = next(each for each in (origin, teacher, module) if each is not None)
        run = {**(context or {}), **trainer.dependencies(origin)} if checkpoint else {}
        first_process = devices.process_rank() == 0
        saved = read_checkpoint(checkpoint, run, origin, samples) if checkpoint and first_process else None
        if saved:
            total = "" if deadline else f" of {trainer.total_steps}"
            note(f"Resuming from {checkpoint} after step {saved['step']}{total}")
        if saved or devices.process_count() > 1:
            trainer.restore(devices.from_first_process(saved or trainer.state()))

        saved_at = time.monotonic()
        for _ in trainer.steps():
            due = time.monotonic() - saved_at >= checkpoint_seconds or trainer.is_done
            if checkpoint and first_process and due:
                write_checkpoint(checkpoint, run, trainer.state())
                saved_at = time.monotonic()
    devices.average_over_processes(b for b in trainer.trained.buffers() if b.is_floating_point())
    trainer.trained.zero_grad()
    devices.make_contiguous(trainer.trained.cpu().eval())


def _may_mirror(samples: Samples) -> bool:
    if not samples.reader.augmentable:
        return True
    inputs, targets = samples.example()
    if inputs.ndim != 4 or not is_class_index(targets):
        return True
    shape, some = tuple(inputs.shape), samples.shuffled(0).first(_MIRROR_EXAMPLES)
    axis = 1 if channels_first(shape) == shape else 3
    batches = some.batches(batch_size_for(some))
    small = [(F.adaptive_avg_pool2d(x.movedim(axis, 1), _MIRROR_SIDE), y) for x, y in batches]
    return not mirroring_swaps_classes(*map(torch.cat, zip(*small, strict=True)))


def learning_rate_factor(step: int, total_steps: int) -> float:
    """Return the share of the peak rate: it rises over 5% of the steps, then falls linearly towards zero."""
    rise = max(1, total_steps // 20)
    return min((step + 1) / rise, (total_steps - step) / max(1, total_steps - rise))


class _Trainer:
    def __init__(
        self,
        module: nn.Module,
        samples: Samples,
        recipe: Recipe,
        task: Task,
        teacher: nn.Module | None,
        loss: Loss | None,
        extension: Extension | None,
        from_scratch: bool,
        device: torch.device,
    ) -> None:
        self.module, self.samples, self.recipe, self.device = module, samples, recipe, device
        self.task, self.loss, self.extension = task, loss or task.loss, extension or Extension()
        self.batch_size = min(recipe.batch_size, len(samples))
        if self.batch_size < 2 * devices.process_count():
            raise EdgepackError(
                f"a batch of {self.batch_size} is too small for {devices.process_count()} process(es), "
                "which need 2 examples each; raise the batch size or give more data"
            )
        self.steps_per_epoch = len(samples) // self.batch_size
        self.step, self.total_steps = 0, recipe.epochs * self.steps_per_epoch
        self.deadline: Deadline | None = None

        inputs, targets = samples.example()
        if targets is None and teacher is None:
            raise EdgepackError("the data has no labels to train on; give labelled data, or a teacher")
        self.teacher_share = 0.0 if teacher is None else 1.0 if targets is None else recipe.distill
        self.teacher = copy.deepcopy(teacher) if self.teacher_share else None
        self.trained = nn.ModuleDict({"model": module, "extension": self.extension}).to(device)
        devices.prefer_channels_last(module, inputs.to(device))
        if self.teacher is not None:
            devices.prefer_channels_last(self.teacher.to(device), inputs.to(device))
            _check_teacher(module, self.teacher.eval(), inputs.to(device))
        self.parameters = [p for p in self.trained.parameters() if p.requires_grad]
        if not self.parameters:
            raise EdgepackError("the model has nothing to train; set requires_grad on its parameters")
        groups = self.extension.parameter_groups(module)
        self.optimizers = _optimizers(self.parameters, groups, recipe, from_scratch)
        self.bfloat16 = devices.uses_bfloat16(recipe.precision, device)
        norms = [part for part in module.modules() if isinstance(part, _BatchNorm)]
        self.momenta = {norm: norm.momentum for norm in norms if norm.momentum}
        self.fresh_norms = [
            n for n in self.momenta if n.running_mean is not None and not n.running_mean.any()
        ]
        self.split = self._split(is_coupled=bool(loss or norms))

    def _split(self, is_coupled: bool) -> Split:
        inputs = self.samples.first(2).seeded()[0].to(self.device)
        self.module.train()
        each = footprint(self.module, partial(self._outputs, self.module, inputs), len(inputs))
        batch = -(-self.batch_size // devices.process_count())
        return Split.of(batch, each, inputs[0].nbytes, is_coupled, self.device)

    @torch.no_grad()
    def dependencies(self, origin: nn.Module) -> dict[str, Any]:
        """Return all that the result depends on. Code is represented by what it computes on noise."""
        inputs, targets = self.samples.first(4).seeded()
        generator = torch.Generator().manual_seed(0)

        def noise(like: Tensor) -> Tensor:
            return torch.rand(like.shape, generator=generator).to(self.device)

        outputs = self.module.eval()(*map(noise, inputs_of(inputs)))
        tensors = [tensor for tensor in self.trained.state_dict().values() if isinstance(tensor, Tensor)]
        # Sizes, where a compressed student's factors may come out with other signs.
        sizes = [tensor.float().norm() for tensor in tensors]
        # A last bit can flip a binary network's signs, and with them its output.
        if not any(isinstance(part, BinaryConv2d) for part in self.module.modules()):
            sizes += [output.norm() for output in tensors_of(outputs)]
        run = {
            **asdict(self.recipe),
            "weights": weights_digest(origin),
            "starting_point": torch.tensor([float(size) for size in sizes]),
            "layers": [list(tensor.shape) for tensor in tensors],
            "frozen_layers": [not parameter.requires_grad for parameter in self.trained.parameters()],
            "learning_rates": [group["peak_lr"] for each in self.optimizers for group in each.param_groups],
            "method": type(self.extension).__name__,
            "data": self.samples.fingerprint(),
        }
        if isinstance(targets, Tensor) and self.teacher_share < 1:
            targets = noise(targets) if targets.is_floating_point() else targets.to(self.device)
            # Cubed, to be far from uniform scores, on which many losses agree.
            outputs = tree_map_only(Tensor, lambda output: noise(output) ** 3, outputs)
            run["loss"] = torch.tensor(float(self.loss(outputs, targets)))
        return run

    def state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "weights": self.trained.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            **({"seconds": self.deadline.spent} if self.deadline else {}),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.trained.load_state_dict(state["weights"])
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        if self.deadline:
            self.deadline.resume(state["seconds"])

    @property
    def is_done(self) -> bool:
        return self.deadline.is_reached if self.deadline else self.step >= self.total_steps

    def steps(self) -> Iterator[None]:
        """Take the remaining steps, pausing after each."""
        rank, processes = devices.process_rank(), devices.process_count()
        self.trained.train()
        shows_epochs = rank == 0 and not self.deadline
        if self.deadline:
            self.deadline.start_stepping()
        while not self.is_done:
            epoch, done = divmod(self.step, self.steps_per_epoch)
            order = self.samples.shuffled([self.recipe.seed, epoch]).indices
            rows = order[: self.steps_per_epoch * self.batch_size].reshape(-1, self.batch_size)
            shares = list(rows[done:, rank::processes])
            reads = list(map(self.split.reads, shares))
            batches = self.samples.reader.read([each for parts in reads for each in parts])
            title, total = f"Epoch {epoch + 1}/{self.recipe.epochs}", 0.0
            for parts in track(reads, title) if shows_epochs else reads:
                seeds = np.random.SeedSequence([self.recipe.seed, self.step, rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
                total += (loss := self._update(islice(batches, len(parts)), list(map(len, parts))))
                if self.deadline:
                    self.deadline.stepped(loss)
                yield
                if self.deadline and self.is_done:
                    return
            if shows_epochs:
                note(f"{title}: mean loss {total / len(shares):.4f}")

    def _passes(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        reader, augment = self.samples.reader, self.recipe.augment
        for inputs, targets in batches:
            if reader.augmentable and augment != "none":
                inputs, targets = reader.augment(inputs, targets, augment == "crop-flip")
            for part in self.split.passes(len(inputs)):
                yield inputs[part].to(self.device), None if targets is None else targets[part].to(self.device)

    def _backward(self, batches: Iterable[Batch], sizes: list[int]) -> Tensor:
        """Set the gradients to those of the mean loss over these batches, and return that loss."""
        self.trained.zero_grad()
        total, passes = torch.zeros((), device=self.device), sum(len(self.split.passes(n)) for n in sizes)
        for number, (inputs, targets) in enumerate(self._passes(batches), 1):
            for norm, momentum in self.momenta.items() if passes > 1 else ():
                norm.momentum = 1 - (1 - momentum) ** (1 / passes)
            # Else a short run would leave them with much of the variance of 1 that they start from.
            for norm in self.fresh_norms if self.step == 0 else ():
                norm.momentum = 1 / number
            loss = self._loss(inputs, targets) * (len(inputs) / sum(sizes))
            loss.backward()
            total += loss.detach()
        for norm, momentum in self.momenta.items():
            norm.momentum = momentum
        return total

    def _update(self, batches: Iterable[Batch], sizes: list[int]) -> float:
        value = self._backward(batches, sizes)
        if devices.process_count() > 1:
            for parameter in self.parameters:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
            devices.average_over_processes([value, *(p.grad for p in self.parameters if p.grad is not None)])
        if not value.isfinite():
            raise Diverged(
                f"the loss became {float(value)} at step {self.step + 1}; lower the learning rate, "
                "and check the data for NaN"
            )
        if self.deadline:
            self.total_steps = self.step + self.deadline.steps_left
        factor = learning_rate_factor(self.step, self.total_steps) * self._share_of_rate()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * (factor if group["scheduled"] else 1.0)
            optimizer.step()
        self.step += 1
        for layer in self.module.modules():
            if isinstance(layer, BinaryConv2d) and layer.weight.requires_grad:
                layer.constrain()
        with torch.no_grad():
            self.extension.after_step(self.module, self.step, self.total_steps)
        return float(value)

    def _share_of_rate(self) -> float:
        """Return how much of the rate a deadline allows. A short run cannot average out its steps' noise."""
        if not self.deadline:
            return 1.0
        weights = sum(parameter.numel() for parameter in self.parameters)
        return min(self.total_steps * self.batch_size * _WEIGHTS_PER_EXAMPLE / weights, 1) ** 0.5

    def _outputs(self, module: nn.Module, inputs: Tensor) -> Any:
        with torch.autocast(self.device.type, torch.bfloat16) if self.bfloat16 else nullcontext():
            return module(*inputs_of(inputs))

    def _loss(self, inputs: Tensor, targets: Tensor | None) -> Tensor:
        with torch.no_grad():
            taught = None if self.teacher is None else self._outputs(self.teacher, inputs)
        forward = partial(self._outputs, self.module, inputs)
        outputs = Recomputed(self.module, forward, self.split.budget)() if self.split.budget else forward()
        if isinstance(outputs, Tensor):
            outputs = outputs.float()
        total = torch.zeros((), device=self.device) + self.extension.loss(self.module, inputs, outputs)
        if targets is not None and self.teacher_share < 1:
            total = total + (1 - self.teacher_share) * self.loss(outputs, targets)
        if taught is not None:
            term = self.task.distillation(outputs, taught, self.recipe.temperature, targets)
            total = total + self.teacher_share * term
        return total


@torch.no_grad()
def _check_teacher(module: nn.Module, teacher: nn.Module, inputs: Tensor) -> None:
    try:
        ours, theirs = (
            [list(t.shape[1:]) for t in tensors_of(m(*inputs_of(inputs)))] for m in (module, teacher)
        )
    except RuntimeError as error:
        raise EdgepackError(
            f"the teacher does not run on the model's input: {error}; choose a teacher for the same task"
        ) from error
    if ours != theirs:
        raise EdgepackError(
            f"the teacher's outputs have shapes {theirs} and the model's {ours}; "
            "choose a teacher for the same task"
        )


def _optimizers(
    parameters: list[nn.Parameter], own_groups: list[dict[str, Any]], recipe: Recipe, from_scratch: bool
) -> list[torch.optim.Optimizer]:
    groups = [{**group, "params": list(group["params"])} for group in own_groups]
    claimed = {parameter for group in groups for parameter in group["params"]}
    groups.append({"params": [parameter for parameter in parameters if parameter not in claimed]})

    by_kind: dict[str, list[dict[str, Any]]] = {"muon": [], "adam": [], "sgd": []}
    for group in groups:
        kind, lr = group.get("optimizer", recipe.optimizer), group.get("lr", recipe.peak_lr(from_scratch))
        matrices = [parameter for parameter in group["params"] if parameter.ndim > 1]
        vectors = [parameter for parameter in group["params"] if parameter.ndim <= 1]
        # Biases and batch-norm scales are not decayed. Muon has no rule for them, and hands them to Adam.
        for members, chosen, peak, decay in (
            (matrices, kind, lr, recipe.decay()),
            (vectors, "adam", lr / 3, 0.0) if kind == "muon" else (vectors, kind, lr, 0.0),
        ):
            if members:
                settings = {"peak_lr": peak, "weight_decay": group.get("weight_decay", decay)}
                by_kind[chosen].append(
                    {"params": members, "scheduled": group.get("scheduled", True), **settings}
                )
    makers = {
        "muon": lambda groups: Muon(groups, relative=not from_scratch),
        "adam": torch.optim.AdamW,
        "sgd": lambda groups: torch.optim.SGD(groups, momentum=0.9, nesterov=True),
    }
    return [makers[kind](groups) for kind, groups in by_kind.items() if groups]  # type: ignore[operator]
