"""Define `edgepack eval`."""

import json
from typing import Annotated

from typer import Option

from edgepack.cli import options
from edgepack.cli import training_options as shared
from edgepack.util.formatting import weights_label


def evaluate(
    data: shared.DataOption,
    model: options.ModelGroup,
    ssh: options.OneHostGroup,
    held_out: Annotated[
        bool, Option("--held-out", help="Of data with no test part, only what train and compress set aside.")
    ] = False,
    limit: Annotated[int | None, Option(metavar="N", help="Score a fixed random choice of N.")] = None,
    device: shared.DeviceOption = None,
    board: Annotated[
        str | None, Option(metavar="NAME", help="Score the compiled program for this board, not PyTorch.")
    ] = None,
    trust_data: shared.TrustDataOption = False,
    as_json: options.JsonOption = False,
) -> None:
    """Score a model on labelled data, in PyTorch or as compiled for a board."""
    from edgepack.deployment.evaluate import evaluate

    opened, host = model.open(), ssh.host
    scores = evaluate(
        opened,
        data,
        trust_data=trust_data,
        held_out=held_out,
        limit=limit,
        device=device,
        board=board,
        **vars(ssh),
    )
    if as_json:
        about = {"model": opened.name, "random_weights": opened.random_weights, "board": board, "host": host}
        print(json.dumps(about | scores.as_dict()))
    else:
        name = weights_label(opened.name, opened.random_weights)
        where = f", compiled for {board or host}" if board or host else ""
        print(f"{name}{where}: {scores} on {scores.examples:,} examples")
