"""Define `edgepack inspect`."""

import json
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from edgepack.cli.options import JsonOption, ModelGroup
from edgepack.util.columns import align
from edgepack.util.formatting import weights_label

_TOTALS = ("macs", "parameters", "weight_bytes")


def inspect(
    model: ModelGroup,
    everything: Annotated[bool, Option("--all", help="Also list the layers that have no MACs.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List a model's layers with their shapes, ranks, MACs, parameters and bytes."""
    from edgepack.graph.counts import layer_counts
    from edgepack.graph.forms import form_of
    from edgepack.graph.integer.form import layer_precisions

    opened = model.open()
    graph = opened.graph
    forms = {node.layer: form_of(graph, node) for node in graph.nodes if node.op.startswith("lowrank")}
    factorised = {layer: {"form": form.name, "rank": form.rank} for layer, form in forms.items()}
    precisions = {layer: {"precision": name} for layer, name in layer_precisions(graph).items()}
    layers: list[dict[str, Any]] = [
        asdict(count) | factorised.get(count.layer, {}) | precisions.get(count.layer, {})
        for count in layer_counts(graph)
    ]
    summary = {
        "model": opened.name,
        "random_weights": opened.random_weights,
        "input_names": graph.inputs,
        "output_names": graph.outputs,
        "input_shapes": opened.input_shapes,
        "output_shapes": [graph.shapes[name] for name in graph.outputs],
        "preprocessing": opened.preprocessing and opened.preprocessing.model_dump(),
        **{key: sum(layer[key] for layer in layers) for key in _TOTALS},
        "layers": layers,
    }
    print(json.dumps(summary) if as_json else _text(summary, everything))


def _text(summary: dict[str, Any], everything: bool) -> str:
    def shapes(*values: Any) -> str:
        return ", ".join("x".join(map(str, shape)) for shape in values)

    def counts(row: dict[str, Any]) -> list[str]:
        return [f"{row['macs'] / max(summary['macs'], 1):.1%}", *(f"{row[key]:,}" for key in _TOTALS)]

    name = weights_label(summary["model"], summary["random_weights"])
    inputs, outputs = shapes(*summary["input_shapes"]), shapes(*summary["output_shapes"])
    lines = [f"{name}: {inputs} -> {outputs}"]
    if steps := summary["preprocessing"]:
        resize = f", shorter side to {steps['resize']} and centre crop" if steps["resize"] else ""
        classes = f", {len(steps['classes'])} named classes" if steps["classes"] else ""
        scale = f"mean {steps['mean']}, std {steps['std']}" if steps["mean"] else "mean and std unknown"
        lines.append(f"Preprocessing: {'BGR, ' if 'bgr' in steps else ''}{scale}{resize}{classes}")

    rows = [["layer", "operator", "output", "share", "MACs", "parameters", "bytes"]]
    for layer in summary["layers"]:
        if everything or layer["macs"]:
            rank = f" ({layer['form']}, rank {layer['rank']})" if "rank" in layer else ""
            rank += f", {layer['precision']}" if "precision" in layer else ""
            rows.append([layer["layer"], layer["op"] + rank, shapes(layer["output_shape"]), *counts(layer)])
    if not everything and (rest := [layer for layer in summary["layers"] if not layer["macs"]]):
        rows.append(
            [f"the other {len(rest)}", "", "", *counts({k: sum(r[k] for r in rest) for k in _TOTALS})]
        )
    rows.append(["total", "", "", *counts(summary)])
    return "\n".join([*lines, align(rows, right=range(3, 7))])
