"""`edgepack sweep`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edgepack.cli import options as o
from edgepack.cli import training_options as shared
from edgepack.cli.compress import PlainOption
from edgepack.util.errors import EdgepackError


def _list(metavar: str, text: str) -> Any:
    return Option(metavar=f"{metavar},...", help=text, rich_help_panel="What to try", show_default=False)


def _words(given: list[str] | None) -> list[str]:
    """An option may be repeated, or hold several values with commas between."""
    return [word.strip() for text in given or () for word in text.split(",") if word.strip()]


def _numbers(name: str, given: list[str] | None) -> list[float]:
    try:
        return [float(word) for word in _words(given)]
    except ValueError as error:
        raise EdgepackError(
            f"--{name} is {','.join(given or ())!r}; give numbers, such as 0.3,0.5"
        ) from error


def sweep(
    *,
    board: Annotated[list[str], _list("NAME", "Names from `edgepack boards`, or paths of profiles.")],
    out: Annotated[
        Path,
        Option("--out", "-o", metavar="DIR", help="For the models and the report. A sweep in it goes on."),
    ],
    method: Annotated[list[str] | None, _list("NAME", "Compression methods; by default lowrank.")] = None,
    flops: Annotated[list[str] | None, _list("F", "Shares of the MACs, for lowrank and basis.")] = None,
    params: Annotated[list[str] | None, _list("F", "Shares of the weights, for the same.")] = None,
    latency: Annotated[list[str] | None, _list("F|Nms", "Shares of each board's time, or times.")] = None,
    prune: Annotated[list[str] | None, _list("F", "Shares of filters to remove, for binary.")] = None,
    ratio: Annotated[list[str] | None, _list("F", "How many times smaller the file is, for dct.")] = None,
    threads: o.ThreadsOption = None,
    emulate: o.EmulateOption = False,
    device: shared.DeviceOption = None,
    as_json: o.JsonOption = False,
    data: shared.OptionalDataOption = None,
    model: o.ClassifierGroup,
    trust_data: shared.TrustDataOption = False,
    plain: PlainOption = False,
    epochs: shared.EpochsOption = 0,
    ssh: o.OneHostGroup,
) -> None:
    """Compress a model in several ways, run each result on each board, and write one report."""
    budgets = {"flops": flops, "params": params, "prune": prune, "ratio": ratio}
    arguments: dict[str, Any] = {name: _numbers(name, given) for name, given in budgets.items()}
    given = {"epochs": epochs, "device": device, "plain": plain}
    arguments |= {name: value for name, value in given.items() if value}

    from edgepack import sweeping
    from edgepack.formats.record import RunRecord, records_json
    from edgepack.report.terminal import print_runs

    def show(records: list[RunRecord]) -> None:
        if as_json:
            print(records_json(records, as_list=True), end="")
        elif records:
            print_runs(records)

    try:
        # A user's model file may print, and stdout is for the result alone.
        with redirect_stdout(sys.stderr):
            records = sweeping.sweep(
                model.open(),
                _words(board),
                out,
                methods=_words(method) or "lowrank",
                latency=_words(latency),
                data=data,
                trust_data=trust_data,
                threads=threads,
                **vars(ssh),
                emulate=emulate,
                **arguments,
            )
    except sweeping.PointsFailed as error:
        show(error.records)
        raise
    show(records)
