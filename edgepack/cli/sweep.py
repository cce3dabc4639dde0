"""Define `edgepack sweep`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from edgepack.cli import options as o
from edgepack.cli import training_options as shared
from edgepack.cli.method_options import PlainOption, SweptGroup, list_option, parsed
from edgepack.cli.runs import show_runs
from edgepack.methods.core.options import flag, types_of
from edgepack.methods.registry import settings
from edgepack.util.errors import EdgepackError


def _items(given: list[str] | None) -> list[str]:
    """Return all values of an option that may be repeated, or hold several with commas between."""
    return [item.strip() for text in given or () for item in text.split(",") if item.strip()]


def _values(goal: str, given: list[str] | None) -> list[Any]:
    values = [parsed(goal, item) for item in _items(given)]
    if types_of(settings()[goal]) in ([float], [int]) and any(isinstance(value, str) for value in values):
        raise EdgepackError(f"{flag(goal)} is {','.join(given or ())!r}; give numbers, such as 0.3,0.5")
    return values


def sweep(
    *,
    board: Annotated[list[str], list_option("NAME", "Names from `edgepack boards`, or paths of profiles.")],
    out: Annotated[
        Path,
        Option("--out", "-o", metavar="DIR", help="For the models and the report. A sweep in it goes on."),
    ],
    method: Annotated[
        list[str] | None, list_option("NAME", "Compression methods; by default lowrank.")
    ] = None,
    goals: SweptGroup,
    threads: o.ThreadsOption = None,
    emulate: o.EmulateOption = False,
    device: shared.DeviceOption = None,
    as_json: o.JsonOption = False,
    data: shared.OptionalDataOption = None,
    model: o.ModelGroup,
    trust_data: shared.TrustDataOption = False,
    plain: PlainOption = False,
    epochs: shared.EpochsOption = 0,
    ssh: o.OneHostGroup,
) -> None:
    """Compress a model in several ways, run each result on each board, and write one report."""
    arguments: dict[str, Any] = {goal: _values(goal, given) for goal, given in vars(goals).items()}
    given = {"epochs": epochs, "device": device, "plain": plain}
    arguments |= {name: value for name, value in given.items() if value}

    def run() -> Any:
        from edgepack import sweeping

        return sweeping.sweep(
            model.open(),
            _items(board),
            out,
            methods=_items(method) or "lowrank",
            data=data,
            trust_data=trust_data,
            threads=threads,
            emulate=emulate,
            **vars(ssh),
            **arguments,
        )

    show_runs(run, as_json)
