"""Define `edgepack optimize`."""

import json
from typing import Annotated, Any

from typer import Option

from edgepack.cli import training_options as shared
from edgepack.cli.options import (
    EmulateOption,
    JsonOption,
    ModelGroup,
    OneHostGroup,
    OptionalBoardOption,
    ThreadsOption,
)
from edgepack.formats.frontier import PAGE
from edgepack.util.files import refuse_overwrite
from edgepack.util.formatting import weights_label


def _goal(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text, rich_help_panel="Goals", show_default=False)


def optimize(
    *,
    output: shared.OutputOption,
    board: OptionalBoardOption = None,
    threads: ThreadsOption = None,
    points: Annotated[int, Option(metavar="N", help="The most candidates to build beyond plain int8.")] = 4,
    frames: Annotated[
        str | None,
        Option(
            metavar="WxH", help="The camera's size. A detector or a segmenter gets an input that suits it."
        ),
    ] = None,
    keep_size: Annotated[
        bool, Option("--keep-size", help="Keep the search from shrinking the input.")
    ] = False,
    exclude: shared.ExcludeOption = None,
    device: shared.DeviceOption = None,
    emulate: EmulateOption = False,
    as_json: JsonOption = False,
    max_drop: Annotated[
        float | None, _goal("POINTS", "The most accuracy to lose. With no goal it is 1, or 0.1 dB.")
    ] = None,
    latency: Annotated[
        str | None, _goal("Nms|F", "A time such as 25ms, or a share of the original's.")
    ] = None,
    size: Annotated[
        str | None, _goal("BYTES", "The most that the built program may take, such as 2MB.")
    ] = None,
    metric: Annotated[
        str | None,
        _goal("file.py:name", "Your own score of a batch's outputs and targets; higher is better."),
    ] = None,
    data: shared.DataOption,
    model: ModelGroup,
    trust_data: shared.TrustDataOption = False,
    minutes: Annotated[
        float, shared.training_option("The most time for winning accuracy back. It needs no labels.", "N")
    ] = 0,
    epochs: shared.EpochsOption = 0,
    recipe: shared.RecipeGroup,
    ssh: OneHostGroup,
) -> None:
    """Find the fastest model for a board that keeps its accuracy. After an interruption, it resumes."""
    shared.checkpoint_beside(output)
    folder = output.with_suffix(".frontier")

    from edgepack.optimizing import optimize_with_frontier
    from edgepack.optimizing.folder import files_in
    from edgepack.report.frontier import summary

    refuse_overwrite([output, *files_in(folder)], [model.spec, model.weights, data, board, metric])
    result = optimize_with_frontier(
        model.open(),
        board,
        data=data,
        max_drop=max_drop,
        latency=latency,
        size=size,
        frames=frames,
        keep_size=keep_size,
        threads=threads,
        minutes=minutes,
        epochs=epochs,
        metric=metric,
        points=points,
        folder=folder,
        output=output,
        exclude=exclude or (),
        trust_data=trust_data,
        device=device,
        emulate=emulate,
        **vars(recipe),
        **vars(ssh),
    )
    if as_json:
        found = {
            "output": str(output),
            "report": str(folder / PAGE),
            **result.point.model_dump(by_alias=True),
        }
        print(json.dumps(found | {"frontier": result.frontier.model_dump(by_alias=True)}))
        return
    print(summary(result.frontier))
    print(f"Wrote {weights_label(output, result.model.random_weights)}. Report: {folder / PAGE}")
