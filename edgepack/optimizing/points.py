"""Each point of the frontier is made, built, timed, scored and stored before the next is chosen."""

import tempfile
from dataclasses import asdict, dataclass, replace
from typing import Any

from edgepack.boards.select import Target, find_target
from edgepack.deployment.build import build
from edgepack.deployment.evaluate import program_predictions
from edgepack.formats.accuracy import Drop
from edgepack.formats.frontier import Frontier, Point, View
from edgepack.hardware.host import host_is_supported
from edgepack.models.model import Model
from edgepack.models.sources import save
from edgepack.optimizing.judge import Judge
from edgepack.optimizing.stages import STAGES, Design, Draft, Tools, reread
from edgepack.training.checkpoint import remove_checkpoints
from edgepack.training.evaluation import Comparison
from edgepack.util.formatting import number, size
from edgepack.util.progress import note
from edgepack.util.store import Store


def compare_program(model: Model, view: View | None, board: Target, *judges: Judge) -> list[Comparison]:
    """Run the model's program on each one's examples, here if possible: its integers never differ."""
    target = find_target("host", emulate=True) if host_is_supported() else board
    with tempfile.TemporaryDirectory() as folder, target.open(count=False) as runner:
        bundle = build(model, runner.profile, folder, library=False, check=False)
        inputs = (each.sizes.inputs_at(view, each.samples) for each in judges)
        batches = (program_predictions(bundle, runner, each) for each in inputs)
        return [judge.compare(view, own) for judge, own in zip(judges, batches, strict=True)]


@dataclass
class Points:
    tools: Tools
    steering: Judge
    held_out: Judge
    store: Store
    frontier: Frontier

    def update(self, **changes: Any) -> None:
        with self.store.making(self.frontier.key) as scratch:
            self.frontier = self.frontier.model_copy(update=changes)
            self.frontier.save(scratch)

    def make(self, design: Design) -> Point:
        """Store the point's file and its figures together, in place of any point of its number."""
        original, points, at = self.tools.context.model, self.frontier.points, design.number
        name = "binary" if design.is_binary else f"{design.path}{design.step}"
        name += "-recovery" if design.minutes else ""
        checkpoint = (
            self.store.checkpoint(name, self.frontier.key) if design.epochs or design.minutes else None
        )
        base = None if design.base == at else points[design.base]
        tools = self.tools.at(view := self._view(design, base))
        draft = Draft(design, tools.context.model, base, self.store.folder, checkpoint)
        for stage in STAGES:
            stage(tools, draft)
        model = tools.given if draft.model is original else tools.sizes.finished(view, draft.model)
        model, _ = reread(replace(model, name=f"{original.name}-point{at}"))
        facts = {name: value for name, value in asdict(design).items() if name in Point.model_fields}
        facts |= {"pruned_macs": self.frontier.original.macs, "forms": dict(draft.forms)} | draft.facts
        point = Point(**facts, **self._figures(model, view, design, draft.model is original))
        if not (point.is_original or model.random_weights):
            model = replace(model, losses=(*original.losses, self.frontier.loss_of(point)))
        points = (*points[:at], point, *points[at + 1 :])
        with self.store.making(self.frontier.key) as scratch:
            save(model, scratch / point.file)
            self.frontier = self.frontier.model_copy(update={"points": points})
            self.frontier.save(scratch)
        if checkpoint:
            remove_checkpoints(checkpoint)
        note(
            f"Point {at}: {number(point.ms)} ms, {size(point.bytes)}, "
            f"loses {point.drop.value:.2f} {self.frontier.unit} (at most {point.drop.high:.2f})"
        )
        return point

    def _view(self, design: Design, base: Point | None) -> View | None:
        if design.step:
            return self.tools.path(design.path).candidates[design.step].view
        return base.view if base else None if design.layer_error == 0 else self.tools.sizes.home

    def _figures(self, model: Model, view: View | None, design: Design, is_original: bool) -> dict[str, Any]:
        if is_original:
            nothing = Drop(value=0, low=0, high=0)
            return dict(self.frontier.original, drop=nothing, steering=nothing, closeness=0)
        judge, count = self.steering, len(self.held_out.samples)
        cost = self.tools.timer.cost(model, judge.sizes.inputs_at(view, judge.samples))
        steered, held_out = compare_program(model, view, self.tools.timer.target, judge, self.held_out)
        # Training on labels may move answers for the better, which only the drop itself shows.
        steering = (judge.drop if design.epochs else judge.expected)(view, steered, count)
        drop, closeness = self.held_out.drop(view, held_out), judge.closeness(view, steered)
        return dict(cost, view=view, drop=drop, steering=steering, closeness=closeness)
