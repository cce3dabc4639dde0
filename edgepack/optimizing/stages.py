"""These stages make a point of the original. Each passes over a design that does not call for it."""

import copy
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from math import inf, sqrt
from pathlib import Path
from typing import Any

from edgepack.compression.timer import CandidateTimer
from edgepack.formats.frontier import Point, View
from edgepack.graph.counts import total_macs
from edgepack.methods.binary import method as binary
from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.core.context import Context
from edgepack.methods.core.finetuning import finetune
from edgepack.methods.dct import method as dct
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.dct.storage import Storage
from edgepack.methods.int8.options import Int8Options
from edgepack.methods.int8.precisions import Precisions
from edgepack.methods.recovery.method import recovered
from edgepack.models.model import Model
from edgepack.models.sources import open_model, save
from edgepack.optimizing.judge import Judge
from edgepack.optimizing.path import By, CompressionPath
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import size

_PACKINGS = 4
_FLOAT_TIME = 0.02
"""A small layer in float32 adds this share to the network's time, with the conversions round it."""


@dataclass(frozen=True)
class Design:
    """A design says what a point is to be made of. `Point` describes the fields that they share."""

    number: int
    base: int = 0
    step: int = 0
    path: By = "time"
    epochs: int = 0
    minutes: float = 0
    layer_error: float | None = None
    """This is the limit for a network that no earlier stage changes. With None it is that of plain int8."""
    is_binary: bool = False
    size: int | None = None
    goal: str = ""

    @classmethod
    def of(cls, point: Point) -> "Design":
        """Recover the design that gave a point, whatever the goals are now."""
        limit = inf if point.layer_error is None else point.layer_error
        return cls(
            **point.model_dump(include={"number", "base", "step", "path", "epochs", "minutes", "goal"}),
            layer_error=limit if point.number and (point.base == point.number or point.is_lowered) else None,
            is_binary="binary" in point.forms,
            size=point.bytes if point.unpacked_bytes else None,
        )


class Tools:
    """The stages of all points share these. The context's data has only examples that may be fitted to."""

    def __init__(self, judge: Judge, timer: CandidateTimer, samples: int) -> None:
        self.sizes, self.timer, self.samples, self.steering = judge.sizes, timer, samples, judge.samples
        self.context = self.sizes.context
        self.given = self.context.arrived or self.context.model
        """This is the model as the user has it."""
        self.view: View | None = None
        self.path = cache(partial(CompressionPath, judge, samples, timer.costs))
        self.at = cache(self._at)

    def _at(self, view: View | None) -> "Tools":
        """Return the tools for a smaller input: their original is resized, and so are their examples."""
        if not view:
            return self
        tools = copy.copy(self)
        vars(tools).pop("precisions", None)
        tools.view, tools.context = view, self.sizes.context_at(view)
        tools.steering = self.sizes.samples_at(view, self.steering)
        return tools

    def on(self, model: Model) -> Context:
        """Make the context of a stage that does not train."""
        return self.context.on(model, replace(self.context.recipe, epochs=0))

    @cached_property
    def precisions(self) -> Precisions:
        """The original is measured once, for all its precisions."""
        return Precisions(self.on(self.context.model), Int8Options(samples=self.samples))


@dataclass
class Draft:
    """A draft is a point on its way through the stages."""

    design: Design
    model: Model
    base: Point | None
    """The draft takes its precision from this point, or with None has its own."""
    folder: Path
    checkpoint: Path | None
    forms: Counter[str] = field(default_factory=Counter)
    facts: dict[str, Any] = field(default_factory=dict)
    """The stages have found these other fields of its `Point`."""


def reread(model: Model) -> tuple[Model, int]:
    """Return the model as it will be read from its file, and that file's bytes."""
    with tempfile.TemporaryDirectory(prefix="edgepack-point-") as folder:
        save(model, path := Path(folder, "point.epk"))
        return open_model(path), path.stat().st_size


def make_moves(tools: Tools, draft: Draft) -> None:
    if draft.design.step:
        path = tools.path(draft.design.path)
        candidate = path.candidates[draft.design.step]
        draft.model, draft.forms = path.model(candidate), path.forms_of(candidate)
        draft.facts |= path.facts_of(candidate)


def train(tools: Tools, draft: Draft) -> None:
    """Distil from the original. A binary network is converted first, and has a schedule of its own."""
    context = replace(tools.context, checkpoint=draft.checkpoint)
    if draft.design.is_binary:
        outcome = binary.run(context, BinaryOptions())
        draft.model = draft.model.with_module(outcome.module)
        draft.forms["binary"] = sum(row.form == "binary" for row in outcome.plan.layers)
        draft.facts["pruned_macs"] = total_macs(draft.model.graph)
    elif draft.design.epochs:
        finetune(context, draft.model.module)
        draft.model = draft.model.with_module(draft.model.module)


def recover(tools: Tools, draft: Draft) -> None:
    if draft.design.minutes:
        context = replace(tools.context, checkpoint=draft.checkpoint)
        steering = context.evaluator(tools.steering)
        if result := recovered(context, draft.model, context.model, steering, draft.design.minutes):
            draft.model, draft.facts["is_recovered"] = result, True


def quantise(tools: Tools, draft: Draft) -> None:
    """A layer stays float32 where that buys less error for its time than the path's last step gave up.

    It never stays where the base would not have kept it, since a large one costs more than the moves save.
    """
    design, base, is_changed = draft.design, draft.base, draft.model is not tools.context.model
    if base and not is_changed and design.layer_error is None:
        draft.model, draft.forms = open_model(draft.folder / base.file), Counter(base.forms)
        draft.facts["layer_error"] = base.layer_error
        return
    draft.facts["layer_error"] = 0.0
    if (base.layer_error if base and is_changed else design.layer_error) == 0:
        return
    if base and is_changed:
        precisions = Precisions(tools.on(draft.model), Int8Options(samples=tools.samples))
        limit = base.layer_error or tools.context.task.layer_error
        if design.step and design.path == "time":
            candidate = tools.path("time").candidates[design.step]
            precision = precisions.at(max(sqrt(candidate.price * candidate.cost * _FLOAT_TIME), limit))
        else:
            precision = precisions.at(min(limit, precisions.first_limit))
        draft.model = precisions.model(precision)
    elif design.layer_error:
        draft.model = tools.precisions.model(precision := tools.precisions.at(design.layer_error))
    else:
        precision, draft.model = tools.precisions.default()
    draft.forms += Counter(float32=len(precision.spared))
    if precision.draft.choice.integer:
        draft.facts["layer_error"] = precision.limit if precision.limit < inf else None


def pack(tools: Tools, draft: Draft) -> None:
    """Pack a program that is over the size, a little more tightly each time that it still is."""

    def program_bytes(model: Model) -> int:
        with tools.timer.built(tools.sizes.finished(tools.view, model)) as bundle:
            return bundle.program.stat().st_size

    if (
        not (limit := draft.design.size)
        or (unpacked := program_bytes(model := reread(draft.model)[0])) <= limit
    ):
        return
    context, draft.facts["unpacked_bytes"] = tools.on(model), unpacked
    stored = sum(layer.weights for layer in context.layers if not layer.is_excluded)
    floats, fixed = Storage.of(context).float_bytes, max(unpacked - stored, 0)
    room = limit - fixed
    for _ in range(_PACKINGS):
        try:
            options = DctOptions(samples=tools.samples, ratio=max(floats / room, 4.0) if room > 0 else 1e9)
            draft.model, file_bytes = reread(model.with_module(dct.run(context, options).module))
        except EdgepackError as error:
            raise EdgepackError(
                f"--size {size(limit)} is out of reach: the program takes {size(fixed)} without any "
                f"weights, and the nearest of use is about --size {-(-(fixed + stored // 8) // 1000)}kB"
            ) from error
        if (over := program_bytes(draft.model) - limit) <= 0:
            return
        room = min(room, file_bytes) - over - limit // 200
    raise EdgepackError(f"no packing brought the program within --size {size(limit)}; raise it")


STAGES: list[Callable[[Tools, Draft], None]] = [make_moves, train, recover, quantise, pack]
