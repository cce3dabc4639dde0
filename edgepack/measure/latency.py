"""The latency model: a network's time on a board, kernel by kernel, without compiling or running it.

Each kernel states the work that its schedule does. Before calibration that work is turned into predicted
counts, and those into time by the profile's coefficients, as a run under QEMU does with exact counts. After
`edgepack calibrate`, each kind of work has a price fitted to times measured on the board.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote

from pydantic import BaseModel, ConfigDict, Field

from edgepack.compiler.convolutions import chain_of
from edgepack.compiler.lowering import lower
from edgepack.compiler.steps import Network
from edgepack.compiler.tuning import Tuning
from edgepack.formats.project import tuning_folder
from edgepack.graph.forms import blank_variant
from edgepack.graph.graph import Graph, Node
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.hardware.cost import Family, Work, estimate_error, estimate_ms, missing
from edgepack.hardware.profile import Profile
from edgepack.kernels.schedules import choose_kernel
from edgepack.util.files import StrPath
from edgepack.util.validation import load_json

Term = Literal[
    Family,
    "calls",
    "near_activations",
    "outer_activations",
    "near_weights",
    "outer_weights",
    "far_weights",
    "exposed_weights",
    "spilled",
    "l1_spilled",
    "reread",
]
"""Instructions by family; calls; and bytes. Near ones miss L2, and far ones the last level. Outer ones miss a
quarter of it, as other programs share it. Exposed ones are more than a kernel's arithmetic can hide."""
TERMS: tuple[Term, ...] = get_args(Term)


class Fit(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    prices_ns: dict[Term, Annotated[float, Field(ge=0)]]
    error: float = Field(ge=0)
    """The median relative error on the calibration networks, each left out of the fit in turn."""


class Calibration(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    version: Literal[1] = 1
    board: str
    core: str
    hardware: dict[str, Any] | None = None
    """The board's profile, as far as the prices depend on it."""
    source: str
    fits: dict[int, Fit]
    """By the number of threads."""


def calibration_path(profile: Profile) -> Path:
    return tuning_folder() / f"calibration-{quote(profile.name, safe='')}.json"


def hardware_of(profile: Profile) -> dict[str, Any]:
    fields = {"isa", "features", "vector_lanes", "l1_bytes", "l2_bytes", "llc_bytes"}
    # This machine's clock is read as it is just now, and changes with the load.
    return profile.model_dump(
        mode="json", include=fields | ({"clock_ghz"} if profile.name != "host" else set())
    )


def read_calibration(profile: Profile) -> Calibration | None:
    """The project's calibration of this board, if it has one, and the board is still what it was."""
    path = calibration_path(profile)
    if not path.exists():
        return None
    found = load_json(Calibration, path, "a calibration")
    return found if found.core == profile.core and found.hardware in (None, hardware_of(profile)) else None


def _footprint(work: Work) -> float:
    return work.streamed_bytes + work.scratch_bytes + work.weight_bytes


def _activation_traffic(work: Work, cache: float) -> float:
    # A line that is written is first read, and later written back.
    return (work.streamed_bytes + work.written_bytes) * missing(_footprint(work), cache)


def terms(profile: Profile, work: Work, network_bytes: float, threads: int) -> dict[Term, float]:
    """How much of each kind of work the busiest thread waits for. `network_bytes` are all the weights."""
    cores = min(threads, profile.cores)
    span = max(work.span, 1 / cores)
    footprint, outer = _footprint(work), profile.llc_bytes / 4
    outer_share = missing(network_bytes + footprint, outer)
    hidden = work.instructions * span / Core.of(profile).instructions_per_byte / 2
    return {
        **{family: count * span for family, count in work.counts.items()},
        "calls": 1,
        "near_activations": _activation_traffic(work, profile.l2_bytes),
        "outer_activations": _activation_traffic(work, outer),
        "near_weights": work.weight_bytes * missing(network_bytes + footprint, profile.l2_bytes),
        "outer_weights": work.weight_bytes * outer_share,
        "far_weights": work.weight_bytes * missing(network_bytes + footprint, profile.llc_bytes),
        "exposed_weights": max(0, work.weight_bytes - hidden) * outer_share,
        "spilled": work.spilled_bytes if cores == 1 else work.threaded_spilled_bytes,
        "reread": work.reread_bytes * span,
        "l1_spilled": work.l1_spilled_bytes * span,
    }


def weight_bytes(network: Network) -> float:
    return sum(step.kernel.work.weight_bytes for step in network.steps)


@dataclass(frozen=True)
class LatencyModel:
    profile: Profile
    threads: int
    fit: Fit | None
    """None before calibration."""
    source: str

    @classmethod
    def load(cls, board: StrPath | Profile, threads: int | None = None) -> "LatencyModel":
        """With the project's calibration for this many threads, if there is one. By default all cores."""
        profile = load_profile(board)
        threads = min(threads or profile.cores, profile.cores)
        calibration = read_calibration(profile)
        if calibration and threads in calibration.fits:
            return cls(profile, threads, calibration.fits[threads], calibration.source)
        return cls(profile, threads, None, profile.cost.source)

    @property
    def error(self) -> float | None:
        """The median relative error of what it rests on; None if that was never validated."""
        return self.fit.error if self.fit else estimate_error(self.profile, self.threads)

    def kernel_ms(self, work: Work, network_bytes: float) -> float:
        if self.fit:
            amounts = terms(self.profile, work, network_bytes, self.threads)
            prices = self.fit.prices_ns
            # Instructions that the calibration never timed keep the profile's price.
            unpriced = sum(amounts[family] for family in work.counts if family not in prices)
            priced_ns = sum(amount * prices.get(term, 0) for term, amount in amounts.items())
            return priced_ns / 1e6 + estimate_ms(self.profile, unpriced, 0)
        amounts = terms(self.profile, work, network_bytes, 1)
        traffic = _activation_traffic(work, self.profile.llc_bytes) + amounts["far_weights"]
        traffic += amounts["spilled"] * (self.profile.l2_bytes == self.profile.llc_bytes)
        return estimate_ms(self.profile, work.instructions + 45, traffic, self.threads)

    def network_ms(self, network: Network) -> list[float]:
        """For each call."""
        total = weight_bytes(network)
        return [self.kernel_ms(step.kernel.work, total) for step in network.steps]

    def lower(self, graph: Graph) -> Network:
        """As a build would."""
        core = Core.of(self.profile)
        return lower(graph, core, Tuning.load(core))

    def total_ms(self, graph: Graph) -> float:
        return sum(self.network_ms(self.lower(graph)))


class LayerTimes:
    """The time of a network's layers, as they are and in each compressed form: the costs of a search."""

    def __init__(self, model: LatencyModel, graph: Graph) -> None:
        self._model, self._graph = model, graph
        self._tuning = Tuning.load(Core.of(model.profile))
        network = model.lower(graph)
        times = model.network_ms(network)
        self.total_ms, self._network_bytes = sum(times), weight_bytes(network)
        # Layers that have a call to themselves; the halves of a fused pair are each priced alone.
        self._own = {
            step.nodes[0].output: (step.chain.convs[-1], ms)
            for step, ms in zip(network.steps, times, strict=True)
            if step.chain and step.macs == step.nodes[0].attrs.get("macs")
        }

    def ms(self, node: Node, form: str = "dense", rank: int = 0, splits: int = 1) -> float:
        """`node` is a `conv2d` or `linear` of the graph; `form` is dense, spatial, channel, fc or basis."""
        last, ms = self._own.get(node.output, (None, 0.0))
        if form == "dense" and last:
            return ms
        graph = replace(self._graph, tensors=dict(self._graph.tensors))
        variant = node if form == "dense" else blank_variant(graph, node, form, rank, splits)
        core = self._tuning.core
        chain = chain_of(
            graph, variant, core, bool(last and last.residual), last.activation if last else None
        )
        kernel, _ = choose_kernel(core, chain, self._tuning)
        return self._model.kernel_ms(kernel.work, self._network_bytes)
