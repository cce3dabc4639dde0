"""Time a compressed model's dense baseline, to show whether compression paid in a run with no original."""

import tempfile
from pathlib import Path

from edgepack.formats.record import Original, RunRecord
from edgepack.graph.counts import total_macs
from edgepack.graph.forms import dense_baseline
from edgepack.graph.graph import Graph
from edgepack.hardware.profile import Profile
from edgepack.measure import interleaved
from edgepack.measure.latency import LatencyModel
from edgepack.util.progress import step

# On this machine the baseline is built and run when the model's answer is too near 1 to trust its side of it.
_CLOSE_CALL = (0.75, 1.35)


def with_dense_baseline(record: RunRecord, graph: Graph, profile: Profile) -> RunRecord:
    """Add the baseline's time: the record's, scaled by the two models' ratio, so a common bias cancels."""
    baseline = dense_baseline(graph)
    if baseline is None or not record.modelled_ms:
        return record
    model = LatencyModel.load(profile, record.threads)
    network = model.lower(baseline)
    times = model.network_ms(network)
    share = record.modelled_ms / sum(times)
    runs_here = record.timing == "measured" and record.host is None
    measured = runs_here and _CLOSE_CALL[0] < share < _CLOSE_CALL[1]
    if measured:
        with (
            step("Timing its dense baseline"),
            tempfile.TemporaryDirectory(prefix="edgepack-baseline-") as folder,
        ):
            jobs = [
                interleaved.job_for(model, g, Path(folder, str(i))) for i, g in enumerate((graph, baseline))
            ]
            ours, theirs = map(interleaved.undisturbed_ms, interleaved.time_in_turns(profile, jobs))
        share = ours / theirs
    latency_ms = record.latency_ms / share
    convolutions = [(s.macs, ms) for s, ms in zip(network.steps, times, strict=True) if s.kind == "conv"]
    conv_ms = sum(ms for _, ms in convolutions) * latency_ms / sum(times)
    original = Original(
        model="its dense baseline",
        macs=total_macs(baseline),
        latency_ms=latency_ms,
        conv_macs=sum(macs for macs, _ in convolutions),
        # Timing in turns gives whole networks alone.
        conv_latency_ms=None if measured else conv_ms,
        modelled=not measured,
    )
    return record.model_copy(update={"dense_twin": original})
