"""The search: each candidate is made, built, timed and scored, and saved before the next is chosen."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import inf, sqrt
from pathlib import Path
from typing import Any, Literal

from edgepack.formats.accuracy import Drop
from edgepack.formats.frontier import Frontier, Point
from edgepack.graph.counts import total_macs
from edgepack.methods.binary import method as binary
from edgepack.methods.binary.options import BinaryOptions
from edgepack.methods.core.context import Context
from edgepack.methods.dct import method as dct
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.dct.storage import Storage
from edgepack.methods.int8.options import Int8Options
from edgepack.methods.int8.precisions import Precision, Precisions
from edgepack.methods.layers import list_layers
from edgepack.methods.search.descent import Candidate
from edgepack.models.model import Model
from edgepack.models.sources import open_model, save
from edgepack.optimizing.goals import Goals
from edgepack.optimizing.path import CompressionPath
from edgepack.optimizing.picker import CandidatePicker
from edgepack.optimizing.timer import CandidateTimer
from edgepack.training.checkpoint import remove_checkpoints
from edgepack.training.evaluation import Evaluator
from edgepack.util.errors import EdgepackError
from edgepack.util.formatting import number, size
from edgepack.util.progress import note
from edgepack.util.store import Store

_SPARE_TRIES, _TRAININGS, _PACKINGS = 3, 3, 4
_RAISES, _RAISED_ERROR = 3, 0.3
"""So many precisions may follow plain int8, each with this share of the error of the one before."""
_LOWERINGS, _LOWERED_ERROR = 2, 4.0
"""So many lower precisions may be tried, each with at most this many times the error of the one before."""
_FLOAT_TIME = 0.02
"""What a small layer in float32 adds to the network's time, with the conversions round it."""


@dataclass
class Search:
    context: Context
    """Of the original, whose data has only the examples that may be fitted to."""
    bench: CandidateTimer
    steering: Evaluator
    held_out: Evaluator
    frontier: Frontier
    store: Store
    goals: Goals
    samples: int
    remakes: Point | None = None
    """A damaged point, whose place the next one takes."""

    def __post_init__(self) -> None:
        goals = self.goals
        self._by: Literal["time", "weights"] = "time" if goals.ms or goals.max_drop is not None else "weights"
        self._ladder = cache(self._make_ladder)
        self._precisions = cache(lambda: self._precisions_of(self.context.model))
        self._seconds: list[float] = []
        self._base = self.remakes.base if self.remakes else 0
        """The point whose precision new ones take."""

    def _make_ladder(self) -> CompressionPath:
        fitting, others = self.context.calibration_samples.first(self.samples), self.steering.samples
        return CompressionPath(
            self.context, fitting, others.first(self.samples // 2), self.bench.costs, self._by
        )

    def run(self, count: int) -> Frontier:
        """With at most `count` more points than plain int8, and a few spare ones to meet a time."""
        for point in self.frontier.points:
            if not self.store.has(self.frontier.key, point.file):
                self._remake(point)
        if not self.frontier.points:
            self._plain()
        if (search := f"{self.goals} --points {count}") not in self.frontier.searched:
            self._base = self._precise_enough()
            self._lower()
            if not any(point.rung == 0 for point in self._points()):
                self._plain_packed()
            for rung, epochs, left in self._wanted(count):
                self._climb(rung, epochs, left)
            if self.context.recipe.epochs and all(
                p.ms > (self.goals.ms or p.ms) for p in self.frontier.points
            ):
                self._binary()
            self._update(searched=(*self.frontier.searched, search))
        return self.frontier

    def _plain(self) -> None:
        note("Plain int8")
        precision, model = self._precisions().default()
        self._add_uncompressed(model, precision)

    def _add_uncompressed(self, model: Model, precision: Precision | None, base: int | None = None) -> None:
        """Without a `base`, the point is one itself."""
        facts = _facts_of(precision) | {
            "base": self._next_number() if base is None else base,
            "pruned_macs": self.frontier.original.macs,
        }
        self._add(model, self._floats(precision), **facts)

    def _precise_enough(self) -> int:
        """The number of the first uncompressed point that keeps the drop. The last is the original itself."""
        goals, base = self.goals, self.frontier.points[0]
        for raises in range(_RAISES + 1):
            is_worth_it = base.ms < self.frontier.original.ms
            is_kept = goals.max_drop is None or (base.drop.high <= goals.max_drop and is_worth_it)
            if is_kept or base.is_original or not goals.fits(base):
                break
            made = [p for p in self.frontier.points if p.base == p.number > base.number]
            if not made:
                self._raise(base if raises < _RAISES and is_worth_it else None)
            base = made[0] if made else self.frontier.points[-1]
        return base.number if goals.fits(base) else 0

    def _raise(self, below: Point | None) -> None:
        """Add a point that is more precise than this one, or with none the original."""
        precision = None
        if below:
            precisions = self._precisions()
            precision = precisions.raised(precisions.at(below.layer_error or inf), _RAISED_ERROR)
        self._at_precision(precision)

    def _at_precision(self, precision: Precision | None) -> None:
        if precision and precision.draft.choice.integer:
            note(f"Point {self._next_number()}: int8 with more layers in float32")
            self._add_uncompressed(self._precisions().model(precision), precision)
        else:
            note(f"Point {self._next_number()}: the original")
            self._add_uncompressed(self.context.model, None)

    def _lower(self) -> None:
        """Put more of plain int8's layers and activations in int8, while the steering examples leave room."""
        limit, last = self.goals.max_drop, self.frontier.points[0]
        if limit is None or self._base or not self.goals.fits(last):
            return
        for _ in range(_LOWERINGS):
            if made := [p for p in self.frontier.points[last.number + 1 :] if p.is_lowered]:
                last = made[0]
                continue
            if not last.layer_error or max(last.steering.high, 0) >= 0.9 * limit:
                return
            # A loss grows about as the root of the squared error.
            factor = min((limit / max(last.steering.high, 1e-9)) ** 2, _LOWERED_ERROR)
            if not (precision := self._precisions().lowered(self._precisions().at(last.layer_error), factor)):
                return
            self._add_lowered(precision)
            last = self.frontier.points[-1]

    def _add_lowered(self, precision: Precision) -> None:
        note(f"Point {self._next_number()}: int8 with less in float32")
        self._add_uncompressed(self._precisions().model(precision), precision, base=0)

    def _plain_packed(self) -> None:
        note("Plain int8, packed")
        plain = self.frontier.points[0]
        self._add(
            open_model(self.store.folder / plain.file),
            Counter(plain.forms),
            pruned_macs=plain.macs,
            layer_error=plain.layer_error,
        )

    def _remake(self, point: Point) -> None:
        """As it was first made, whatever the goals are now."""
        note(f"{self.store.folder / point.file} is damaged or missing, so it is made again")
        goals = replace(self.goals, size=point.bytes if point.unpacked_bytes else None)
        again = replace(self, goals=goals, remakes=point)
        again._by = point.ladder
        if again._by == self._by:
            again._ladder = self._ladder
        if point.number == 0:
            again._plain()
        elif point.base == point.number:
            again._at_precision(self._precisions().at(point.layer_error) if point.layer_error else None)
        elif point.is_lowered:
            again._add_lowered(self._precisions().at(point.layer_error or inf))
        elif "binary" in point.forms:
            again._binary()
        elif point.rung == 0:
            again._plain_packed()
        else:
            again._climb(min(point.rung, len(again._ladder().rungs) - 1), point.epochs, 1)
        self.frontier = again.frontier

    def _update(self, **changes: Any) -> None:
        self.frontier = self.frontier.model_copy(update=changes)
        with self.store.making(self.frontier.key) as scratch:
            self.frontier.save(scratch)

    def _next_number(self) -> int:
        return self.remakes.number if self.remakes else len(self.frontier.points)

    def _points(self, trained: bool = False) -> list[Point]:
        """Those that the steering goes by."""
        own = (
            p for p in self.frontier.points if p.base == self._base and (p.rung == 0 or p.ladder == self._by)
        )
        own = (p for p in own if not p.is_lowered)
        fitting = (p for p in own if self.goals.fits(p) and (self.goals.size or not p.unpacked_bytes))
        return [point for point in fitting if bool(point.epochs) == trained and "binary" not in point.forms]

    def _made(self, trained: bool) -> int:
        own = (point for point in self.frontier.points if point.goal == str(self.goals))
        return sum(point.rung > 0 and bool(point.epochs) == trained for point in own)

    def _wanted(self, count: int) -> Iterator[tuple[int, int, int]]:
        """Each rung, its epochs, and how many points of its kind may still come."""
        epochs, goals = self.context.recipe.epochs, self.goals
        if self._by == "weights" and goals.fits(self.frontier.points[0]):
            return
        rungs = self._ladder().rungs
        steering = CandidatePicker(rungs, goals)
        # Other threads round differently, so a resumed ladder may be a rung shorter.
        clipped = (p.model_copy(update={"rung": min(p.rung, len(rungs) - 1)}) for p in self.frontier.points)
        self._update(points=tuple(clipped))
        while True:
            is_slow = all(point.ms > (goals.ms or point.ms) for point in self._points())
            left = count + _SPARE_TRIES * is_slow - self._made(False)
            if left <= 0 or (rung := steering.untrained(self._points(), fills=not epochs)) is None:
                break
            yield rung, 0, min(left, max(count - self._made(False), 1))
        while epochs and (left := min(count, _TRAININGS) - self._made(True)) > 0:
            if (rung := steering.trained(self._points(), self._points(trained=True))) is None:
                break
            yield rung, epochs, left

    def _climb(self, index: int, epochs: int, left: int) -> None:
        ladder, started = self._ladder(), time.monotonic()
        rung = ladder.rungs[index]
        minutes = self._seconds and not epochs and left * sum(self._seconds) / len(self._seconds) / 60
        remains = rung.cost / ladder.rungs[0].cost
        note(
            f"Point {self._next_number()}: {remains:.0%} of the layers' {self._by}"
            + (f"; at most about {minutes:.1f} min left" if minutes else "")
        )
        model = ladder.model(rung)
        if epochs:
            self._training(f"{self._by}{index}").finetune(model.module)
            model = model.with_module(model.module)
        macs, share = ladder.pruning_of(rung)
        model, precision = self._quantised(model, rung if self._by == "time" else None)
        facts = _facts_of(precision) | {
            "base": self._base,
            "rung": index,
            "ladder": self._by,
            "pruned_macs": macs,
            "pruned_share": share,
            "epochs": epochs,
        }
        self._add(model, self._floats(precision) + ladder.forms_of(rung), **facts)
        if epochs:
            remove_checkpoints(self._checkpoint(f"{self._by}{index}"))
        self._seconds.append(time.monotonic() - started)

    def _training(self, name: str) -> Context:
        return replace(self.context, checkpoint=self._checkpoint(name))

    def _checkpoint(self, name: str) -> Path:
        return self.store.checkpoint(name, self.frontier.key)

    def _binary(self) -> None:
        """The last resort for a time, since it loses the most."""
        if not self.remakes and any("binary" in point.forms for point in self.frontier.points):
            return
        note("No narrower or factorised network is fast enough; trying a binary one")
        try:
            outcome = binary.run(self._training("binary"), BinaryOptions())
        except EdgepackError as error:
            note(f"It cannot be binary: {error}")
            return
        model, precision = self._quantised(self.context.model.with_module(outcome.module), None)
        forms, facts = self._floats(precision), _facts_of(precision) | {"base": self._base}
        forms["binary"] = sum(row.form == "binary" for row in outcome.plan.layers)
        self._add(
            model, forms, pruned_macs=total_macs(model.graph), epochs=self.context.recipe.epochs, **facts
        )
        remove_checkpoints(self._checkpoint("binary"))

    def _on(self, model: Model) -> Context:
        """For a stage that does not train."""
        excluded = [layer.name for layer in self.context.layers if layer.obstacle == "excluded"]
        recipe = replace(self.context.recipe, epochs=0)
        return replace(self.context, model=model, layers=list_layers(model, excluded), recipe=recipe)

    def _precisions_of(self, model: Model) -> Precisions:
        return Precisions(self._on(model), Int8Options(samples=self.samples))

    def _quantised(self, model: Model, rung: Candidate | None) -> tuple[Model, Precision | None]:
        """A layer stays float32 where that buys less error for its time than the rung's last step gave up."""
        limit = self.frontier.points[self._base].layer_error
        if limit == 0:
            return model, None
        limit = limit or self.context.task.layer_error
        if rung:
            limit = max(sqrt(rung.price * rung.cost * _FLOAT_TIME), limit / 2)
        precisions = self._precisions_of(model)
        precision = precisions.at(limit if rung else min(limit, precisions.first_limit))
        return precisions.model(precision), precision

    @staticmethod
    def _floats(precision: Precision | None) -> Counter[str]:
        return +Counter(float32=len(precision.spared) if precision else 0)

    def _saved(self, model: Model, path: Path) -> Model:
        """The model as it will be read again."""
        save(replace(model, name=f"{self.context.model.name}-{path.stem}"), path)
        return open_model(path)

    def _packed(self, model: Model, program_bytes: int, limit: int, path: Path) -> Model:
        context = self._on(model)
        stored = sum(layer.weights for layer in context.layers if layer.obstacle != "excluded")
        floats, room = Storage.of(context).float_bytes, limit - max(program_bytes - stored, 0)
        for _ in range(_PACKINGS):
            try:
                options = DctOptions(samples=self.samples, ratio=max(floats / room, 4.0) if room > 0 else 1e9)
                packed = self._saved(model.with_module(dct.run(context, options).module), path)
            except EdgepackError as error:
                least = max(program_bytes - stored, 0) + stored // 8
                raise EdgepackError(
                    f"--size {size(limit)} is out of reach: the program takes {size(program_bytes - stored)} "
                    f"without any weights, and the nearest of use is about --size {-(-least // 1000)}kB"
                ) from error
            with self.bench.built(packed) as bundle:
                if (over := bundle.program.stat().st_size - limit) <= 0:
                    return packed
            room = min(room, path.stat().st_size) - over - limit // 200
        raise EdgepackError(f"no packing brought the program within --size {size(limit)}; raise it")

    def _add(self, model: Model, forms: Counter[str], **facts: Any) -> None:
        """The point's file and its figures are stored together."""
        points, at = self.frontier.points, self._next_number()
        with self.store.making(self.frontier.key) as scratch:
            point = self._point(model, forms, scratch / f"point{at}.epk", facts)
            points = (*points[:at], point, *points[at + 1 :])
            self.frontier = self.frontier.model_copy(update={"points": points})
            self.frontier.save(scratch)
        note(
            f"Point {point.number}: {number(point.ms)} ms, {size(point.bytes)}, "
            f"loses {point.drop.value:.2f} {self.frontier.unit} (at most {point.drop.high:.2f})"
        )

    def _point(self, model: Model, forms: Counter[str], path: Path, facts: dict[str, Any]) -> Point:
        at, bench, limit = self._next_number(), self.bench, self.goals.size
        model = self._saved(model, path)
        if limit and at and facts.get("base") != at:
            with bench.built(model) as bundle:
                unpacked = bundle.program.stat().st_size
            if unpacked > limit:
                model, facts["unpacked_bytes"] = self._packed(model, unpacked, limit, path), unpacked
        if facts.get("base") == at and facts["layer_error"] == 0:
            nothing = Drop(value=0, low=0, high=0)
            cost, scores = self.frontier.original, dict[str, Any](drop=nothing, steering=nothing, closeness=0)
        else:
            with bench.built(model) as bundle:
                cost = bench.cost(model, bundle, self.steering.samples)
            steered, held_out = bench.compare(model, self.steering, self.held_out)
            steering = steered.drop(as_if=len(self.held_out.samples))
            scores = {"drop": held_out.drop(), "steering": steering, "closeness": steered.distance}
        goal = self.remakes.goal if self.remakes else str(self.goals)
        point = Point(number=at, forms=dict(forms), goal=goal, **dict(cost), **scores, **facts)
        if not (point.is_original or model.random_weights):
            save(replace(model, losses=(*self.context.model.losses, self.frontier.loss_of(point))), path)
        return point


def _facts_of(precision: Precision | None) -> dict[str, Any]:
    """The fields of a point that has this precision, or with None is all in float32."""
    if not (precision and precision.draft.choice.integer):
        return {"layer_error": 0.0}
    return {"layer_error": precision.limit if precision.limit < inf else None}
