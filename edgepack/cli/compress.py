"""`edgepack compress`."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edgepack.cli import training_options as shared
from edgepack.cli.options import ClassifierGroup, JsonOption, OptionalBoardOption, ThreadsOption
from edgepack.methods.basis.options import BasisOptions, Sharing
from edgepack.methods.binary.options import BinaryOptions, Criterion
from edgepack.methods.dct.options import DctOptions
from edgepack.methods.lowrank.options import Curve, Form, LowRankOptions, Search
from edgepack.util.files import require_writable

PlainOption = Annotated[
    bool, Option("--plain", help="Work from the weights alone, which costs a trained model much accuracy.")
]


def _goal(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="How far")


def _lowrank(text: str, default: object, *names: str, metavar: str | None = None) -> Any:
    shown = default is not None and str(default)
    return Option(*names, metavar=metavar, help=text, show_default=shown, rich_help_panel="lowrank")


def _panel(method: str, text: str, default: object, metavar: str | None = None) -> Any:
    return Option(metavar=metavar, help=text, show_default=str(default), rich_help_panel=method)


def compress(
    *,
    output: shared.OutputOption,
    method: Annotated[str, Option(metavar="NAME", help="The compression method.")] = "lowrank",
    exclude: Annotated[
        list[str] | None, Option(metavar="LAYER", help="Leave a layer, a block or a glob alone. Repeatable.")
    ] = None,
    save_plan: Annotated[Path | None, Option(metavar="FILE", help="Write the plan as JSON, to edit.")] = None,
    plain: PlainOption = False,
    device: shared.DeviceOption = None,
    as_json: JsonOption = False,
    flops: Annotated[
        float | None, _goal("F", "The share of convolution and dense MACs that remains.")
    ] = None,
    params: Annotated[float | None, _goal("F", "The share of their weights that remains.")] = None,
    latency: Annotated[
        str | None, _goal("F|Nms", "The share of the time on --board that remains, or a time such as 25ms.")
    ] = None,
    board: OptionalBoardOption = None,
    threads: ThreadsOption = None,
    accuracy: Annotated[
        str | None, _goal("F|lossless", "As far as keeps this top-1 (0 to 1), or the original's.")
    ] = None,
    tolerance: Annotated[
        float | None, _goal("F", "How far short of --accuracy the true score may fall; by default 0.01.")
    ] = None,
    plan: Annotated[Path | None, _goal("FILE", "Replay a saved plan.")] = None,
    search: Annotated[Search | None, _lowrank("How ranks are chosen.", LowRankOptions.search)] = None,
    curve: Annotated[
        Curve | None, _lowrank("What ranks are judged by.", "output, or pca with --plain")
    ] = None,
    form: Annotated[Form | None, _lowrank("How convolutions are split.", LowRankOptions.form)] = None,
    rank_step: Annotated[
        int | None, _lowrank("Ranks are multiples of this.", LowRankOptions.rank_step, metavar="N")
    ] = None,
    candidates: Annotated[
        int | None, _lowrank("How many --search inf tries.", LowRankOptions.candidates, metavar="N")
    ] = None,
    samples: Annotated[
        int | None, _lowrank("Examples that calibrate and judge.", LowRankOptions.samples, metavar="N")
    ] = None,
    basis_size: Annotated[int | None, _goal("N", "For basis: this many filters in every basis.")] = None,
    splits: Annotated[
        str | None, _panel("basis", "Pieces a filter is cut into.", BasisOptions.splits, "N|optimal|search")
    ] = None,
    share: Annotated[Sharing | None, _panel("basis", "Which layers share one.", BasisOptions.share)] = None,
    gamma: Annotated[
        float | None, _panel("basis", "The joint loss's pull to the original.", BasisOptions.gamma, "F")
    ] = None,
    prune: Annotated[float | None, _goal("F", "For binary: the share of the filters to remove.")] = None,
    alpha: Annotated[
        float | None, _goal("F", "For binary: the gates' price of a weight, such as 1e-7.")
    ] = None,
    criterion: Annotated[
        Criterion | None, _panel("binary", "How filters are chosen.", BinaryOptions.criterion)
    ] = None,
    beta: Annotated[
        float | None, _panel("binary", "Distillation's weight in the gate loss.", BinaryOptions.beta, "F")
    ] = None,
    gate_epochs: Annotated[
        float | None, _panel("binary", "Of gate training, for each layer.", BinaryOptions.gate_epochs, "F")
    ] = None,
    retrain_epochs: Annotated[
        float | None, _panel("binary", "After pruning each layer.", BinaryOptions.retrain_epochs, "F")
    ] = None,
    filter_step: Annotated[
        int | None, _panel("binary", "Layers keep multiples of this.", BinaryOptions.filter_step, "N")
    ] = None,
    ratio: Annotated[float | None, _goal("R", "For dct: how many times smaller the file is.")] = None,
    centres: Annotated[
        int | None, _panel("dct", "Cluster centres that kernels share.", DctOptions.centres, "K")
    ] = None,
    shrink: Annotated[
        float | None, _panel("dct", "The threshold, in steps; more is sparser.", DctOptions.shrink, "F")
    ] = None,
    data: shared.OptionalDataOption = None,
    model: ClassifierGroup,
    trust_data: shared.TrustDataOption = False,
    epochs: shared.EpochsOption = 0,
    recipe: shared.RecipeGroup,
) -> None:
    """Compress a model into an .epk file. It calibrates on --data, or on inputs that it synthesises."""
    checkpoint = shared.checkpoint_beside(output)
    if save_plan:
        require_writable(save_plan)

    from edgepack.compression import compress_with_plan
    from edgepack.methods.api import checkpoints_of
    from edgepack.models.sources import save
    from edgepack.training.checkpoint import remove_checkpoints
    from edgepack.training.devices import process_rank
    from edgepack.util.files import refuse_overwrite

    refuse_overwrite(
        [output, save_plan, *checkpoints_of(checkpoint)], [model.spec, model.weights, data, plan, board]
    )
    # Only those that were given are passed on, so that a method refuses the options of another.
    method_options: dict[str, Any] = {
        "accuracy": accuracy,
        "tolerance": tolerance,
        "search": search,
        "curve": curve,
        "form": form,
        "plain": plain or None,
        "rank_step": rank_step,
        "candidates": candidates,
        "samples": samples,
        "basis_size": basis_size,
        "splits": int(splits) if splits and splits.isdecimal() else splits,
        "share": share,
        "gamma": gamma,
        "ratio": ratio,
        "centres": centres,
        "shrink": shrink,
        "prune": prune,
        "alpha": alpha,
        "criterion": criterion,
        "beta": beta,
        "gate_epochs": gate_epochs,
        "retrain_epochs": retrain_epochs,
        "filter_step": filter_step,
    }
    with suppress(ValueError):  # `lossless` stays a word.
        method_options["accuracy"] = None if accuracy is None else float(accuracy)
    result = compress_with_plan(
        model.open(),
        method,
        flops=flops,
        params=params,
        latency=latency,
        board=board,
        threads=threads,
        plan=plan,
        exclude=exclude or (),
        data=data,
        trust_data=trust_data,
        device=device,
        checkpoint=checkpoint,
        epochs=epochs,
        **vars(recipe),
        **{name: value for name, value in method_options.items() if value is not None},
    )
    if process_rank() != 0:
        return
    save(result.model, output)
    if save_plan:
        result.plan.save(save_plan)
    if result.trained:
        remove_checkpoints(checkpoint)

    shares = {"flops": result.plan.share("macs"), "params": result.plan.share("weights")}
    if times := result.plan.times:
        shares["latency"] = times.after_ms / times.before_ms
    if as_json:
        scores = {"before": result.before, "after": result.after}
        summary = {"output": str(output), "random_weights": result.model.random_weights, **shares}
        summary["bytes"] = output.stat().st_size
        summary |= {name: value and value.as_dict() for name, value in scores.items()}
        summary["agreement"] = asdict(result.agreement)
        summary["difference"] = result.difference and asdict(result.difference)
        print(json.dumps({**summary, "plan": result.plan.model_dump()}))
        return
    print(result.plan)
    print(*result.findings(), sep="\n")
    random = " (random weights)" if result.model.random_weights else ""
    costs = f"{shares['flops']:.1%} of the MACs, {shares['params']:.1%} of the weights"
    print(f"Wrote {output}{random}: {costs}, {output.stat().st_size:,} bytes")
