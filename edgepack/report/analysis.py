"""Set each run beside its original, and find where and why it takes longer than its FLOPs predict."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from edgepack.formats.record import Layer, Original, RunRecord
from edgepack.report import formatting
from edgepack.util.formatting import count, number, plural, printable, size


@dataclass(frozen=True)
class Run:
    label: str
    """The label is unique within a report."""
    record: RunRecord
    original: Original | None
    """The run is compared with this. It is None for a run that is itself a reference."""
    group: int
    """Runs whose times can be compared have the same group."""

    @property
    def ratios(self) -> tuple[float, float] | None:
        """Return the MACs and the latency as shares of the original's."""
        if not self.original:
            return None
        return self.record.macs / self.original.macs, self.record.latency_ms / self.original.latency_ms

    @property
    def conv_ratios(self) -> tuple[float, float] | None:
        if not (self.original and self.original.conv_macs and self.original.conv_latency_ms):
            return None
        own = self.record.as_original()
        return (
            (own.conv_macs or 0) / self.original.conv_macs,
            (own.conv_latency_ms or 0) / self.original.conv_latency_ms,
        )

    @property
    def flop_only_ms(self) -> float:
        """Return the original's time scaled by MACs, as papers promise, or else the time at the peak rate."""
        if self.original:
            return self.original.latency_ms * self.record.macs / self.original.macs
        return self.record.flop_predicted_ms

    @property
    def is_slower(self) -> bool:
        """Return whether the run has fewer MACs than its original, and takes longer all the same."""
        return self.ratios is not None and self.ratios[0] < 1 < self.ratios[1]

    @property
    def verdict(self) -> str | None:
        if not (self.original and self.ratios):
            return None
        macs, time = self.ratios
        text = f"{self.label} has {macs:.0%} of the MACs of {printable(self.original.model)}"
        how = "modelled" if self.original.modelled else self.record.timing
        if self.is_slower:
            return f"{text}, yet it is slower: it takes {time:.0%} of the time ({how})."
        return f"{text} and takes {time:.0%} of its time ({how})."


def _labels(records: Sequence[RunRecord]) -> list[str]:
    """Return the models' names, with as much added as it takes to tell the runs apart."""
    labels = [formatting.model_name(record) for record in records]
    details: list[Callable[[RunRecord], str]] = [
        lambda record: f" on {record.board}",
        lambda record: f", {plural(record.threads, 'thread')}",
        lambda record: f", {record.host or record.timing}",
        lambda record: f", {count(record.macs)} MACs",
    ]
    for detail in details:
        variants = Counter(label for label, _ in set(zip(labels, map(detail, records), strict=True)))
        labels = [
            label + printable(detail(record)) if variants[label] > 1 else label
            for label, record in zip(labels, records, strict=True)
        ]
    return [
        f"{label} #{labels[: index + 1].count(label)}" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]


def _groups(records: Sequence[RunRecord]) -> list[int]:
    """Return, for each record, the first group with all of whose members it can be compared."""
    groups: list[int] = []
    for record in records:
        closed = {group for group, other in zip(groups, records, strict=False) if record.mismatch(other)}
        groups.append(min(set(range(len(records))) - closed))
    return groups


def relate(records: Sequence[RunRecord]) -> list[Run]:
    """Give each record its original.

    A record may name its own. Where none of a board's records does, the first is the original of the
    rest. A compressed model that has no other to be set against is set against its dense baseline.
    Times of different boards, threads, kinds or bases are never divided by one another.
    """
    runs, groups = [], _groups(records)
    for label, record, group in zip(_labels(records), records, groups, strict=True):
        peers = [other for other, its in zip(records, groups, strict=True) if its == group]
        original = record.original
        first = peers[0]
        is_same_model = (first.model, first.macs) == (record.model, record.macs)
        if not any(peer.original for peer in peers) and not is_same_model:
            original = first.as_original()
        if not original and len({(peer.model, peer.macs) for peer in peers}) == 1:
            original = record.dense_twin
        runs.append(Run(label, record, original, group))
    return runs


@dataclass(frozen=True)
class SlowLayers:
    """This groups layers that run one kernel at one size, and take longer than their FLOPs predict."""

    layers: list[Layer]
    share: float
    """The layers take this share of the run's time."""
    reason: str

    @property
    def names(self) -> str:
        more = len(self.layers) - 1
        return printable(self.layers[0].name) + (f" and {more} more like it" if more else "")

    @property
    def sentence(self) -> str:
        taken = sum(layer.latency_ms for layer in self.layers)
        predicted = sum(layer.flop_predicted_ms for layer in self.layers)
        return (
            f"{number(taken)} ms ({self.share:.0%} of the time) where FLOPs predict {number(predicted)}. "
            f"{self.reason}"
        )


def moved_bytes(layer: Layer) -> int:
    return layer.weight_bytes + layer.activation_bytes


def _reason(layer: Layer, record: RunRecord) -> str:
    """Return the likeliest cause of a layer's lost time, from its counts if any, or else from its sizes."""
    lost_ms = layer.latency_ms - layer.flop_predicted_ms
    if layer.macs == 0:
        work = {"pool": "Pooling", "layout": "Rearranging data"}.get(layer.kind, "Element-wise work")
        return f"{work} has no MACs, so FLOPs count it as free, but it moves {size(moved_bytes(layer))}."
    if layer.kernel.startswith("generic_"):
        return "It has no schedule of its own, and falls back on the generic rule."
    if layer.memory_ms and layer.traffic_bytes and layer.memory_ms > lost_ms / 2:
        return (
            f"It waits for memory for {layer.memory_ms / layer.latency_ms:.0%} of its time: "
            f"{size(layer.traffic_bytes)} miss the cache in a call."
        )
    intensity = layer.macs / max(moved_bytes(layer), 1)
    if layer.traffic_bytes is None and intensity < record.peak_gmacs / record.bandwidth_gb_s:
        bulk = "weights" if layer.weight_bytes > layer.activation_bytes else "activations"
        return (
            f"It does only {number(intensity)} MACs for each byte that it touches, mostly {bulk}, so moving "
            "data probably sets its pace."
        )
    if record.threads > 1 and layer.flop_predicted_ms < 0.005:
        return f"With {count(layer.macs)} MACs, it is too small to share well among {record.threads} threads."
    # One NEON instruction does four MACs in float32.
    is_plain = formatting.precision(layer) == "float32"
    if layer.instructions and is_plain and (excess := layer.instructions / (layer.macs / 4)) > 1.3:
        return (
            f"It executes {excess:.1f} times the instructions that its MACs need; the rest load, store, "
            "transform, or fill tiles with padding."
        )
    reached = f"It reaches {layer.flop_predicted_ms / layer.latency_ms:.0%} of the peak rate"
    if record.threads > 1:
        return f"{reached}; {record.threads} threads share the caches and wait for one another."
    return f"{reached}, which assumes a core that issues multiply-adds and nothing else."


def slow_layers(record: RunRecord, most: int = 5) -> list[SlowLayers]:
    """Return the groups of layers that lose most time against their FLOPs, the worst first."""
    groups: dict[tuple[str, int, int], list[Layer]] = {}
    for layer in record.layers:
        groups.setdefault(
            (layer.kernel, layer.macs, layer.weight_bytes or layer.activation_bytes), []
        ).append(layer)

    def lost_ms(*layers: Layer) -> float:
        return sum(layer.latency_ms - layer.flop_predicted_ms for layer in layers)

    total_ms = sum(layer.latency_ms for layer in record.layers)
    found = []
    for layers in sorted(groups.values(), key=lambda group: -lost_ms(*group))[:most]:
        if lost_ms(*layers) > 0.005 * total_ms:
            layers.sort(key=lambda layer: -lost_ms(layer))
            share = sum(layer.latency_ms for layer in layers) / total_ms
            found.append(SlowLayers(layers, share, _reason(layers[0], record)))
    return found
