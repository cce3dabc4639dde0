"""Make a board's time a cost for the compression methods, which themselves know nothing of boards."""

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from edgepack.boards.select import find_target
from edgepack.compression.timer import CandidateTimer
from edgepack.graph.graph import Graph
from edgepack.hardware.profile import Profile
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.methods.core.plan import Plan, Times
from edgepack.methods.layers import Layer, Option
from edgepack.methods.search.moves import Settings, choices_of
from edgepack.methods.search.time_budget import TimeBudget
from edgepack.methods.search.variants import TUCKER_PARTS, with_choices
from edgepack.models.model import Model
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.formatting import number, plural
from edgepack.util.progress import note

Latency = float | str
"""This is a share of the original's time (`0.7`, `"70%"`), or a time (`"25ms"`)."""

_Shapes = frozenset[tuple[str, str, int | None, int]]


def parse_latency(latency: Latency) -> tuple[float, bool]:
    """Return the latency's number, and whether it is in milliseconds."""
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


class BoardTimes(CandidateTimer):
    """This times by the latency model, but runs whole networks on `host`. For a goal on a board that is not
    calibrated, where the model is too quick, it counts them under QEMU."""

    def __init__(self, board: StrPath | Profile | None, threads: int | None, latency: Latency | None) -> None:
        self._goal, self._is_time = (1.0, False) if latency is None else parse_latency(latency)
        target = find_target(board)
        if not (profile := target.profile):
            raise EdgepackError("a prediction needs a board's profile; give --board its name, not auto")
        is_calibrated = bool(LatencyModel.load(profile, target.threads_on(profile, threads)).scales)
        super().__init__(replace(target, hosts=()), threads, latency is not None and not is_calibrated)
        self._has_cores, self._timed = profile.is_native or bool(target.hosts), dict[_Shapes, float]()
        if profile.is_native and target.hosts:  # It is another machine of this kind.
            self.timing = "modelled"
        # Without QEMU the model is near enough for a share, since much of its bias cancels.
        if self.qemu_fault and self._is_time:
            raise EdgepackError(
                f"{self._setting}, is not calibrated, so a --latency in milliseconds needs QEMU; give a "
                f"share such as 0.7, or run `{self._calibrate} --host HOST` first.\n"
                f"What is wrong with QEMU: {self.qemu_fault}"
            )

    def budget(self, original: Model, layers: list[Layer]) -> TimeBudget:
        times = LayerTimes(self.costs, original.graph)

        def cost(layer: Layer, option: Option) -> float:
            return 0.0 if layer.obstacle else layer_ms(times, layer, option)

        def whole_ms(settings: Settings) -> float:
            choices = choices_of(settings)
            key = frozenset((name, each.form, each.rank, each.macs) for name, each in choices.items())
            if key not in self._timed:
                self._timed[key] = self.blank_ms(with_choices(original.graph, choices))
            return self._timed[key]

        original_ms = whole_ms({})
        if self._is_time and self._goal >= original_ms:
            note(f"{original.name} already takes {number(original_ms)} ms, which is within --latency.")
        note(f"Pricing each layer's forms for {self._setting} ...")
        return TimeBudget(
            "latency",
            cost,
            min(self._goal / original_ms, 1) if self._is_time else self._goal,
            fixed=times.total_ms - sum(cost(layer, Option.dense(layer)) for layer in layers),
            whole=lambda settings: whole_ms(settings) / original_ms,
            original_ms=original_ms,
            slack=0.015 if self.timing == "modelled" else 0.05,
        )

    @property
    def _setting(self) -> str:
        return f"{self.profile.name}, {plural(self.costs.threads, 'thread')}"

    @property
    def _calibrate(self) -> str:
        return f"edgepack calibrate --board {self.profile.name} --threads {self.costs.threads}"

    def _by_layer(self, graph: Graph, names: Collection[str]) -> dict[str, float]:
        network, times = self.costs.lower(graph), Counter[str]()
        for each, ms in zip(network.steps, self.costs.network_ms(network), strict=True):
            whole, _, part = (name := each.nodes[0].layer).rpartition(".")
            times.update({whole if part in TUCKER_PARTS and name not in names else name: ms})
        return dict(times)

    def with_times(self, plan: Plan, original: Graph, compressed: Graph) -> Plan:
        """Add each layer's time and the network's to the plan, with notes on what they rest on."""
        names = {layer.name for layer in plan.layers}
        before, after = self._by_layer(original, names), self._by_layer(compressed, names)
        key = frozenset(
            (each.name, each.form, each.rank, each.macs_after) for each in plan.layers if each.form != "dense"
        )
        timed = key in self._timed and self.timing != "modelled"
        before_ms = self._timed[frozenset()] if timed else sum(before.values())
        after_ms = self._timed[key] if timed else sum(after.values())
        times = Times(
            board=self.profile.name,
            threads=self.costs.threads,
            timing=self.timing if timed else "modelled",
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
        model, share = self.costs, times.after_ms / times.before_ms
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
        if self.was_disturbed:
            notes.append("warning: other work disturbed the timing; compress again when the machine is idle.")
        if share > 1:
            notes.append("warning: that is slower than the original. --latency compresses for time.")
        return notes
