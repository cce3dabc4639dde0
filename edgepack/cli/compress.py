"""Define `edgepack compress`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from edgepack.cli import training_options as shared
from edgepack.cli.method_options import SettingsGroup, parsed
from edgepack.cli.options import JsonOption, ModelGroup, OptionalBoardOption, ThreadsOption
from edgepack.methods.registry import METHODS, either
from edgepack.util.files import refuse_overwrite, require_writable
from edgepack.util.formatting import number, setting_label, weights_label

if TYPE_CHECKING:
    from edgepack.methods.api import Compression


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
    model: ModelGroup,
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
        summary["loss"] = result.loss and result.loss.model_dump()
        print(json.dumps({**summary, "plan": result.plan.model_dump()}))
        return
    print(result.plan)
    print(*result.findings(), sep="\n")
    written = weights_label(output, result.model.random_weights)
    print(f"Wrote {written}: {', '.join(_gains(result, output.stat().st_size))}")


def _gains(result: "Compression", file_bytes: int) -> list[str]:
    """Return phrases for the file's size, the counts that changed, and with a board the time."""
    original_bytes = sum(tensor.nbytes for tensor in result.original.graph.tensors.values())
    gains = [f"{file_bytes:,} bytes where the original's weights take {original_bytes:,}"]
    shares = {"MACs": result.plan.share("macs"), "weights": result.plan.share("weights")}
    gains += [f"{share:.1%} of the {name}" for name, share in shares.items() if share != 1]
    if times := result.plan.times:
        setting = setting_label(times.board, times.threads, times.timing)
        gains.append(
            f"{number(times.after_ms)} ms or {number(1000 / times.after_ms)} frames a second ({setting})"
        )
    return gains
