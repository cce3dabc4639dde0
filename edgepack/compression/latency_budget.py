"""A board's time as a cost for the compression methods, which themselves know nothing of boards."""

import math
import re
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from edgepack.boards.runner import Job
from edgepack.boards.select import find_target
from edgepack.graph.forms import blank_variant
from edgepack.graph.graph import Graph
from edgepack.hardware.profile import Profile
from edgepack.measure import interleaved
from edgepack.measure.latency import LatencyModel, LayerTimes
from edgepack.methods.layers import Choices, Layer, Option
from edgepack.methods.plan import Plan, Times
from edgepack.methods.time_budget import TimeBudget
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


class BoardTimes(ExitStack):
    """Times by the latency model. On `host`, whole networks are built and run, until it is closed."""

    def __init__(self, board: StrPath | Profile | None, threads: int | None) -> None:
        super().__init__()
        target = find_target(board)
        if not target.profile:
            raise EdgepackError("a prediction needs a board's profile; give --board its name, not auto")
        profile, threads = target.profile, target.threads if threads is None else threads
        if threads is not None and not 1 <= threads <= profile.cores:
            raise EdgepackError(f"--threads is {threads}; for {profile.name} choose 1 to {profile.cores}")
        self.model = LatencyModel.load(profile, threads)
        self._runs_here = profile.is_native and not target.hosts
        self._has_cores = self._runs_here or bool(target.hosts)
        self._measured: dict[_Shapes, tuple[float, float]] = {}
        """The original's time and the network's, taken in turns."""
        self._disturbed = False

    def budget(self, latency: Latency, original: Model, layers: list[Layer]) -> TimeBudget:
        value, is_time = parse_latency(latency)
        self._graph = graph = original.graph
        times = LayerTimes(self.model, graph)
        dense = {
            layer: [] if layer.obstacle else [times.ms(node) for node in layer.nodes] for layer in layers
        }
        # Layers of the same shapes take the same time; the dense one tells apart what is fused into them.
        kinds = {
            layer: repr([layer.calls, layer.weights, [node.attrs for node in layer.nodes], dense[layer]])
            for layer in layers
        }
        known: dict[tuple[str, Option], float] = {}

        def cost(layer: Layer, option: Option) -> float:
            if not option.changed:
                return sum(dense[layer])
            if (key := (kinds[layer], option)) not in known:
                known[key] = sum(
                    times.ms(n, option.form, option.rank or 0, option.splits) for n in layer.nodes
                )
            return known[key]

        def whole(choices: Choices) -> float:
            if self._runs_here:
                before, after = self._measure(choices)
                return after / before
            return self.model.total_ms(with_choices(graph, choices)) / times.total_ms

        original_ms = self._measure({})[0] if self._runs_here else times.total_ms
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
            slack=0.05 if self._runs_here else 0.015,
        )

    @property
    def _setting(self) -> str:
        return f"{self.model.profile.name}, {plural(self.model.threads, 'thread')}"

    @cached_property
    def _folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix="edgepack-times-")))

    @cached_property
    def _original_job(self) -> Job:
        return interleaved.job_for(self.model, self._graph, self._folder / "original")

    def _measure(self, choices: Choices) -> tuple[float, float]:
        key = frozenset((name, each.form, each.rank, each.macs) for name, each in choices.items())
        if key not in self._measured:
            with step(f"Building and timing {'a candidate' if key else 'the original'} on this machine"):
                jobs = [self._original_job]
                if key:
                    graph = with_choices(self._graph, choices)
                    jobs.append(interleaved.job_for(self.model, graph, self._folder / "candidate"))
                turns = interleaved.time_in_turns(self.model.profile, jobs)
            self._disturbed |= any(map(interleaved.is_disturbed, turns))
            # The machine's speed drifts, so every pair is scaled to the original's first time.
            first = self._measured[frozenset()][0] if key else interleaved.undisturbed_ms(turns[0])
            share = interleaved.undisturbed_ms(turns[-1]) / interleaved.undisturbed_ms(turns[0])
            self._measured[key] = first, first * share
        return self._measured[key]

    def _by_layer(self, graph: Graph) -> dict[str, float]:
        network, times = self.model.lower(graph), Counter[str]()
        for each, ms in zip(network.steps, self.model.network_ms(network), strict=True):
            times.update({each.nodes[0].layer: ms})
        return dict(times)

    def with_times(self, plan: Plan, original: Graph, compressed: Graph) -> Plan:
        """The plan with each layer's time and the network's, and what they rest on."""
        before, after = self._by_layer(original), self._by_layer(compressed)
        key = frozenset(
            (each.name, each.form, each.rank, each.macs_after) for each in plan.layers if each.form != "dense"
        )
        measured = self._measured.get(key)
        before_ms, after_ms = measured or (sum(before.values()), sum(after.values()))
        times = Times(
            board=self.model.profile.name,
            threads=self.model.threads,
            timing="measured" if measured else "modelled",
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
            "The layers' times are modelled, from" if times.timing == "measured" else "The model rests on"
        )
        error = "is unknown" if model.error is None else f"is {model.error:.0%} in the median"
        notes = [
            f"On {self._setting}: {number(times.before_ms)} ms before, {number(times.after_ms)} ms after "
            f"({share:.1%}), {times.timing}.",
            f"{subject} {'' if model.scales else 'the profile, whose figures are '}"
            f"{model.source.rstrip('.')}. Its error {error}.",
        ]
        if self._has_cores and not model.scales:
            notes.append(
                f"`edgepack calibrate --board {model.profile.name} --threads {model.threads}` fits it to "
                "times measured on your own cores."
            )
        if self._disturbed:
            notes.append("warning: other work disturbed the timing; compress again when the machine is idle.")
        if share > 1:
            notes.append("warning: that is slower than the original. --latency compresses for time.")
        return notes


def with_choices(original: Graph, choices: Choices) -> Graph:
    """The graph that a method's choices, by layer name, would give."""
    graph = original.copy()
    nodes = [
        blank_variant(graph, node, option.form, option.rank or 0, option.splits)
        if (option := choices.get(node.layer)) and node.op in ("conv2d", "linear")
        else node
        for node in original.nodes
    ]
    return replace(graph, nodes=nodes)
