"""A board's time as a cost for the compression methods, which themselves know nothing of boards."""

import math
import re
import tempfile
from collections import Counter
from collections.abc import Collection
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Literal

from edgepack.boards.emulator import require_counting
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Job
from edgepack.boards.select import find_target
from edgepack.graph.graph import Graph
from edgepack.hardware.profile import Profile
from edgepack.measure import interleaved
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.methods.core.plan import Plan, Times
from edgepack.methods.layers import Choices, Layer, Option
from edgepack.methods.search.time_budget import TimeBudget
from edgepack.methods.search.variants import TUCKER_PARTS, with_choices
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.formatting import number, plural
from edgepack.util.progress import note, step

Latency = float | str
"""A share of the original's time (`0.7`, `"70%"`), or a time (`"25ms"`)."""

_Shapes = frozenset[tuple[str, str, int | None, int]]


def parse_latency(latency: Latency) -> tuple[float, bool]:
    """The number, and whether it is in milliseconds."""
    found = re.fullmatch(r"(\d+\.?\d*(?:e-?\d+)?|\.\d+)\s*(ms|s|%)?", str(latency).strip().lower())
    value = float(found[1]) * {"s": 1000, "%": 0.01}.get(found[2], 1) if found else 0
    is_time = bool(found and found[2] in ("ms", "s"))
    if not 0 < value < math.inf or (value > 1 and not is_time):
        raise EdgepackError(
            f"--latency is {latency!r}; give the share of the time that remains, above 0 and at most 1, "
            "such as 0.7, or a time with its unit, such as 25ms"
        )
    return value, is_time


def layer_ms(times: LayerTimes, layer: Layer, option: Option) -> float:
    return sum(
        times.ms(node, option.form, option.rank or 0, option.splits, option.widths) for node in layer.nodes
    )


class BoardTimes(ExitStack):
    """Times by the latency model. Whole networks are built and run, until it is closed, on `host`, and under
    QEMU for a goal on a board that is not calibrated, where the model is too quick."""

    def __init__(self, board: StrPath | Profile | None, threads: int | None, latency: Latency | None) -> None:
        super().__init__()
        self._goal, self._is_time = (1.0, False) if latency is None else parse_latency(latency)
        target = find_target(board)
        if not target.profile:
            raise EdgepackError("a prediction needs a board's profile; give --board its name, not auto")
        profile = target.profile
        self.model = LatencyModel.load(profile, target.threads_on(profile, threads))
        self._has_cores = profile.is_native or bool(target.hosts)
        self._timing: Literal["modelled", "estimated", "measured"] = "modelled"
        if profile.is_native and not target.hosts:
            self._timing = "measured"
        elif latency is not None and not self.model.scales and self._can_count():
            self._timing = "estimated"
        self._timed: dict[_Shapes, float] = {}
        self._disturbed = False

    def _can_count(self) -> bool:
        """Without QEMU the model is near enough for a share, since much of its bias cancels."""
        try:
            require_counting(self.model.profile)
        except EdgepackError as error:
            if not self._is_time:
                return False
            raise EdgepackError(
                f"{self._setting}, is not calibrated, so a --latency in milliseconds needs QEMU; give a "
                f"share such as 0.7, or run `{self._calibrate} --host HOST` first.\n"
                f"What is wrong with QEMU: {error}"
            ) from error
        return True

    def budget(self, original: Model, layers: list[Layer]) -> TimeBudget:
        value, is_time, builds = self._goal, self._is_time, self._timing != "modelled"
        self._graph = graph = original.graph
        times = LayerTimes(self.model, graph)
        dense = {
            layer: [] if layer.obstacle else [times.ms(node) for node in layer.nodes] for layer in layers
        }

        def cost(layer: Layer, option: Option) -> float:
            return layer_ms(times, layer, option) if option.changed else sum(dense[layer])

        def whole(choices: Choices) -> float:
            if builds:
                return self._time(choices) / original_ms
            return self.model.total_ms(with_choices(graph, choices)) / times.total_ms

        original_ms = self._time({}) if builds else times.total_ms
        if is_time and value >= original_ms:
            note(f"{original.name} already takes {number(original_ms)} ms, which is within --latency.")
        note(f"Pricing each layer's forms for {self._setting} ...")
        return TimeBudget(
            "latency",
            cost,
            min(value / original_ms, 1) if is_time else value,
            fixed=times.total_ms - sum(map(sum, dense.values())),
            whole=whole,
            original_ms=original_ms,
            slack=0.05 if builds else 0.015,
        )

    @property
    def _setting(self) -> str:
        return f"{self.model.profile.name}, {plural(self.model.threads, 'thread')}"

    @property
    def _calibrate(self) -> str:
        return f"edgepack calibrate --board {self.model.profile.name} --threads {self.model.threads}"

    @cached_property
    def _folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="edgepack-times-")))

    @cached_property
    def _original_job(self) -> Job:
        return interleaved.job_for(self.model, self._graph, self._folder / "original")

    def _time(self, choices: Choices) -> float:
        key = frozenset((name, each.form, each.rank, each.macs) for name, each in choices.items())
        if key not in self._timed:
            how = "on this machine" if self._timing == "measured" else "by a count under QEMU"
            with step(f"Building and timing {'a candidate' if key else 'the original'} {how}"):
                jobs = [self._original_job]
                if key:
                    graph = with_choices(self._graph, choices)
                    jobs.append(interleaved.job_for(self.model, graph, self._folder / "candidate"))
                ms = self._measure(jobs) if self._timing == "measured" else self._estimate(jobs[-1])
            self._timed[key] = ms
        return self._timed[key]

    def _measure(self, jobs: list[Job]) -> float:
        """The last one's time. The machine's speed drifts, so it is scaled to the original's first time."""
        turns = interleaved.time_in_turns(self.model.profile, jobs)
        self._disturbed |= any(map(interleaved.is_disturbed, turns))
        original, last = (interleaved.undisturbed_ms(turns[index]) for index in (0, -1))
        return self._timed[frozenset()] * (last / original) if self._timed else last

    def _estimate(self, job: Job) -> float:
        return QemuRunner(self.model.profile, dry=True).run(job).samples_ms[0]

    def _by_layer(self, graph: Graph, names: Collection[str]) -> dict[str, float]:
        network, times = self.model.lower(graph), Counter[str]()
        for each, ms in zip(network.steps, self.model.network_ms(network), strict=True):
            whole, _, part = (name := each.nodes[0].layer).rpartition(".")
            times.update({whole if part in TUCKER_PARTS and name not in names else name: ms})
        return dict(times)

    def with_times(self, plan: Plan, original: Graph, compressed: Graph) -> Plan:
        """The plan with each layer's time and the network's, and what they rest on."""
        names = {layer.name for layer in plan.layers}
        before, after = self._by_layer(original, names), self._by_layer(compressed, names)
        key = frozenset(
            (each.name, each.form, each.rank, each.macs_after) for each in plan.layers if each.form != "dense"
        )
        timed = key in self._timed
        before_ms = self._timed[frozenset()] if timed else sum(before.values())
        after_ms = self._timed[key] if timed else sum(after.values())
        times = Times(
            board=self.model.profile.name,
            threads=self.model.threads,
            timing=self._timing if timed else "modelled",
            before_ms=before_ms,
            after_ms=after_ms,
        )
        layers = tuple(
            layer.model_copy(update={"ms_before": before.get(layer.name), "ms_after": after.get(layer.name)})
            for layer in plan.layers
        )
        return plan.model_copy(
            update={"layers": layers, "times": times, "notes": (*plan.notes, *self._notes(times))}
        )

    def _notes(self, times: Times) -> list[str]:
        model, share = self.model, times.after_ms / times.before_ms
        subject = (
            "The model rests on" if times.timing == "modelled" else "The layers' times are modelled, from"
        )
        error = "is unknown" if model.error is None else f"is {model.error:.0%} in the median"
        notes = [
            f"On {self._setting}: {number(times.before_ms)} ms before, {number(times.after_ms)} ms after "
            f"({share:.1%}), {times.timing}.",
            f"{subject} {'' if model.scales else 'the profile, whose figures are '}"
            f"{model.source.rstrip('.')}. Its error {error}.",
        ]
        if not model.scales and not model.profile.is_native:
            notes.append(
                "`deploy`'s estimate is mostly higher than modelled times, which leave out some waiting for "
                "memory. With QEMU, --latency goes by that estimate."
            )
        if self._has_cores and not model.scales:
            notes.append(f"`{self._calibrate}` fits the model to times measured on your own cores.")
        if self._disturbed:
            notes.append("warning: other work disturbed the timing; compress again when the machine is idle.")
        if share > 1:
            notes.append("warning: that is slower than the original. --latency compresses for time.")
        return notes
