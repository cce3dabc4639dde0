"""`edgepack compress`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from edgepack.cli import training_options as shared
from edgepack.cli.method_options import SettingsGroup, parsed
from edgepack.cli.options import ClassifierGroup, JsonOption, OptionalBoardOption, ThreadsOption
from edgepack.methods.registry import METHODS, either
from edgepack.util.files import refuse_overwrite, require_writable
from edgepack.util.formatting import weights_label


def compress(
    *,
    output: shared.OutputOption,
    method: Annotated[str, Option(metavar="NAME", help=f"{either(METHODS)}.")] = "lowrank",
    exclude: shared.ExcludeOption = None,
    save_plan: Annotated[Path | None, Option(metavar="FILE", help="Write the plan as JSON, to edit.")] = None,
    device: shared.DeviceOption = None,
    as_json: JsonOption = False,
    board: OptionalBoardOption = None,
    threads: ThreadsOption = None,
    settings: SettingsGroup,
    plan: Annotated[
        Path | None, Option(metavar="FILE", help="Replay a saved plan.", rich_help_panel="How far")
    ] = None,
    data: shared.OptionalDataOption = None,
    model: ClassifierGroup,
    trust_data: shared.TrustDataOption = False,
    epochs: shared.EpochsOption = 0,
    latents: shared.LatentsOption = False,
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

    refuse_overwrite(
        [output, save_plan, *checkpoints_of(checkpoint)], [model.spec, model.weights, data, plan, board]
    )
    result = compress_with_plan(
        model.open(),
        method,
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
        **{name: parsed(name, value) for name, value in vars(settings).items() if value is not None},
    )
    if process_rank() != 0:
        return
    save(result.model, output, latents=latents)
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
    written = weights_label(output, result.model.random_weights)
    costs = f"{shares['flops']:.1%} of the MACs, {shares['params']:.1%} of the weights"
    print(f"Wrote {written}: {costs}, {output.stat().st_size:,} bytes")
