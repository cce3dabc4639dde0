"""Word a run's facts, in the same way for the terminal, the page and the Markdown."""

from collections import Counter

from edgepack.formats.record import Conditions, Layer, RunRecord
from edgepack.report.answer import answer_facts, whole_frame
from edgepack.util.formatting import count, number, plural, printable, setting_label, size, weights_label


def model_name(record: RunRecord) -> str:
    return weights_label(printable(record.model), record.random_weights)


def setting(record: RunRecord) -> str:
    return setting_label(record.board, record.threads, record.timing)


def timing_note(record: RunRecord) -> str:
    """Return a note that says what kind of time this is, and how far to trust it."""
    host = printable(record.host or "the machine that ran edgepack")
    if record.timing == "measured":
        return f"Measured on {host}."
    if record.timing == "emulated":
        return f"Emulated: {host} is a QEMU machine, whose clock says nothing of a board."
    note = f"Estimated for {printable(record.board)} from counts under QEMU, not measured."
    if record.estimate:
        error = record.estimate.error
        note += f" Coefficients: {printable(record.estimate.source).rstrip('.')}."
        note += " Their error is unknown." if error is None else f" Median error of the fit: {error:.0%}."
    if record.traffic_bytes is None:
        note += " Cache misses were not counted, so the time is too low."
    return note


def latency(record: RunRecord) -> str:
    error = record.estimate and record.estimate.error
    return f"{number(record.latency_ms)} ms {record.timing}" + (f" (±{error:.0%} or more)" if error else "")


def modelled(record: RunRecord) -> str | None:
    """Return what the latency model predicted, how far off that was, and how far off it usually is."""
    if not record.modelled_ms:
        return None
    text = f"{number(record.modelled_ms)} ms"
    if record.timing != "emulated":
        text += f", {record.modelled_ms / record.latency_ms - 1:+.0%} against the {record.timing} time"
    if record.timing == "measured" and (model := record.latency_model):
        error = "its error is unknown" if model.error is None else f"its median error is {model.error:.0%}"
        text += f". The model is {printable(model.source)}; {error}"
    elif record.timing == "estimated" and (model := record.latency_model) and model.error is not None:
        text += f"; on a real board, the model's median error is {model.error:.0%} or more"
    return text


def state(conditions: Conditions) -> str:
    flags = (conditions.throttle_word, conditions.under_voltage, conditions.thermal_limit)
    if conditions.throttle_word is not None:
        throttling = f"throttle word {conditions.throttle_word:#x}"
    elif flags == (None, None, None):
        throttling = "throttling unknown"
    else:
        throttling = "throttled" if any(flags) else "not throttled"
    return ", ".join(
        [
            "temperature unknown"
            if conditions.temperature_c is None
            else f"{conditions.temperature_c:.0f} °C",
            f"governor {printable(conditions.governor or 'unknown')}",
            *([f"{conditions.clock_mhz:.0f} MHz"] if conditions.clock_mhz else []),
            throttling,
        ]
    )


def precision(layer: Layer) -> str:
    return "bit" if layer.binary else printable(layer.precision)


def precisions(record: RunRecord) -> str | None:
    """Return each precision's share of the MACs as text, or None if all is float32."""
    macs: Counter[str] = Counter()
    for layer in record.layers:
        macs[precision(layer)] += layer.macs
    if set(+macs) <= {"float32"}:
        return None
    shares = (f"{name} {share / macs.total():.1%}" for name, share in (+macs).most_common())
    return f"{', '.join(shares)} of the MACs"


def facts(record: RunRecord) -> dict[str, str]:
    """Return the conditions and side results of a run by heading, leaving out what it does not have."""
    cpus = f" on CPUs {', '.join(map(str, record.cpus))}" if record.cpus else ""
    untuned = [layer for layer in record.layers if layer.kernel.startswith("generic_")]
    rows = {
        "Latency": latency(record) + (", from the input tensor to the whole raw outputs" * record.sifts),
        "Whole frame": record.frame and whole_frame(record, record.frame),
        "Samples": record.spread_ms
        and f"median of {len(record.samples_ms)}; 10th to 90th percentile {number(record.spread_ms[0])} to "
        f"{number(record.spread_ms[1])} ms",
        "Cold start": record.cold_ms and f"{number(record.cold_ms)} ms, not among the samples",
        "Clock": record.clock_mhz and f"{record.clock_mhz:.0f} MHz during the samples",
        "With a camera": record.paced
        and f"{number(record.paced.latency_ms)} ms at {record.paced.fps} frames a second",
        "FLOPs alone": f"{number(record.flop_predicted_ms)} ms: {count(record.macs)} MACs at the peak of "
        f"{number(record.peak_gmacs)} GMAC/s",
        "Precision": precisions(record),
        "Modelled": modelled(record),
        "Counted": record.instructions
        and f"{count(record.instructions)} instructions"
        + (f", {size(record.traffic_bytes)} of memory traffic" if record.traffic_bytes is not None else ""),
        "Board": f"{printable(record.board_description or record.board)}: {printable(record.core)}, "
        f"{plural(record.threads, 'thread')}{cpus}",
        "Size": f"{count(record.parameters)} parameters, {size(record.weight_bytes)} as packed",
        "Peak memory": record.peak_memory_bytes and size(record.peak_memory_bytes),
        "Before": record.before and state(record.before),
        "After": record.after and state(record.after),
        "Generic rule": untuned
        and f"{plural(len(untuned), 'kernel')} with no schedule of their own, "
        f"{number(sum(layer.latency_ms for layer in untuned))} ms",
        "Check": f"within {record.max_abs_error:.1e} of PyTorch (allowed {record.tolerance:.1e})"
        if record.max_abs_error
        else "equal to PyTorch",
        "Top-1": record.top1 is not None and f"{record.top1:.2%}",
        "Accuracy": " ".join(map(str, record.losses)),
        "Predictions": ", ".join(
            f"{printable(top.label)} {top.probability:.1%}" for top in record.predictions
        ),
        **(answer_facts(record.frame) if record.frame else {}),
        "Deployed to": record.deployed_to and printable(f"{record.host}, as {record.deployed_to}"),
        "Not deployed": record.not_deployed and printable(record.not_deployed),
    }
    return {name: str(text) for name, text in rows.items() if text}
