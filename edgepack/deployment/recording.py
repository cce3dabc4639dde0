"""Turn what a runner returned into a run record."""

import statistics
from datetime import UTC, datetime
from importlib.metadata import version
from operator import truediv
from typing import Any

from edgepack.boards.runner import Result
from edgepack.boards.sensors import low_clock
from edgepack.formats.bundle import Manifest
from edgepack.formats.calibration import cost_model
from edgepack.formats.record import Conditions, Estimate, Layer, RunRecord, spread, suspicions
from edgepack.hardware.cost import peak_gain
from edgepack.hardware.profile import Profile


def make_record(
    manifest: Manifest,
    profile: Profile,
    result: Result,
    before: Conditions | None = None,
    after: Conditions | None = None,
    **fields: Any,
) -> RunRecord:
    """Return the run's record. `fields` are its other fields, of which `max_abs_error` is required."""
    rate = profile.peak_macs_per_ms(result.threads)
    gains = [peak_gain(profile, kernel.precision) for kernel in manifest.kernels]
    macs = [kernel.macs for kernel in manifest.kernels]
    mean_gain = sum(macs) / sum(map(truediv, macs, gains)) if any(macs) else 1
    model = cost_model(profile, result.threads)
    works = [kernel.work for kernel in manifest.kernels]
    modelled_ms = model.ms(works, sum(work.weight_bytes for work in works))
    layers = []
    for index, (kernel, latency_ms) in enumerate(zip(manifest.kernels, result.kernel_ms, strict=True)):
        counted: dict[str, Any] = {}
        if result.kernel_counts:
            counts = result.kernel_counts[index]
            counted = {"instructions": counts.instructions, "traffic_bytes": counts.traffic_bytes}
            if counts.traffic_bytes is not None:
                counted["memory_ms"] = model.counted_ms(counts.usage)[1]
        described = kernel.model_dump(include=set(Layer.model_fields))
        layers.append(
            Layer(
                name=kernel.layer,
                latency_ms=latency_ms,
                flop_predicted_ms=kernel.macs / gains[index] / rate,
                modelled_ms=modelled_ms[index],
                **described,
                **counted,
            )
        )

    def total(key: str) -> Any:
        values = [getattr(layer, key) for layer in layers]
        return None if None in values else sum(values)

    suspect = suspicions(result.samples_ms, before, after) if result.timing == "measured" else []
    if slow := low_clock(result.clock_mhz, before, profile):
        suspect.append(slow)
    is_estimate = result.timing == "estimated"
    return RunRecord(
        edgepack_version=version("edgepack"),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        **manifest.model_dump(include={*RunRecord.model_fields} - {"version", "board"}),
        program_sha256=manifest.sha256,
        board=profile.name,
        board_description=profile.description,
        timing=result.timing,
        threads=result.threads,
        cpus=result.cpus,
        latency_ms=statistics.median(result.samples_ms),
        flop_predicted_ms=manifest.macs / mean_gain / rate,
        modelled_ms=total("modelled_ms"),
        latency_model=Estimate(source=model.source, error=model.error),
        estimate=Estimate(source=model.source, error=model.error, basis=result.basis)
        if is_estimate
        else None,
        spread_ms=spread(result.samples_ms),
        samples_ms=[] if is_estimate else result.samples_ms,
        cold_ms=result.cold_ms,
        clock_mhz=result.clock_mhz,
        instructions=total("instructions"),
        traffic_bytes=total("traffic_bytes"),
        peak_memory_bytes=result.peak_memory_bytes,
        before=before,
        after=after,
        suspect=suspect,
        peak_gmacs=mean_gain * rate / 1e6,
        bandwidth_gb_s=2 * profile.bandwidth_gb_s,
        layers=layers,
        **fields,
    )
