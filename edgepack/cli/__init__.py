"""Define the `edgepack` command. Each module here parses arguments and prints; the work is done elsewhere."""

import atexit
import gc
import io
import sys
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from edgepack.cli.groups import with_groups
from edgepack.cli.signals import ending_cleanly
from edgepack.util.errors import EdgepackError
from edgepack.util.memory import explaining_memory_errors, use_huge_pages
from edgepack.util.progress import note

# Each command's "module:function" in this package, in the order of `--help`.
_COMMANDS = {
    "optimize": "optimize:optimize",
    "deploy": "deploy:deploy",
    "build": "build:build",
    "compress": "compress:compress",
    "train": "train:train",
    "eval": "evaluate:evaluate",
    "inspect": "inspect:inspect",
    "tune": "build:tune",
    "calibrate": "build:calibrate",
    "sweep": "sweep:sweep",
    "report": "report:report",
    "boards": "boards:boards",
    "doctor": "boards:doctor",
    "rollback": "boards:rollback",
}


class _BareFlags:
    """A flag takes no value, so `--help` shows none, where Typer would show `<bool>`."""

    def get_params(self, ctx: Any) -> list[Any]:
        parameters: list[Any] = super().get_params(ctx)  # type: ignore[misc]
        for parameter in parameters:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
        return parameters


class _Command(_BareFlags, TyperCommand):
    pass


class _Group(_BareFlags, TyperGroup):
    pass


app = typer.Typer(cls=_Group, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

for _name, _home in _COMMANDS.items():
    _module, _function = _home.split(":")
    app.command(_name, cls=_Command)(with_groups(getattr(import_module(f"{__name__}.{_module}"), _function)))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"edgepack {version('edgepack')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Compress PyTorch CNNs, compile them for ARM boards, and see what was really gained."""


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        # The process is ours. torch and TVM import a million lasting objects, which the collector would
        # search several times on the way and once more at exit, for a quarter of a short command's time.
        gc.set_threshold(10_000, 10, 100)
        atexit.register(gc.freeze)
        use_huge_pages()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A layer's name may hold letters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with ending_cleanly() if arguments is None else nullcontext(), explaining_memory_errors():
            app(arguments, prog_name="edgepack")
    except EdgepackError as error:
        note(f"error: {error}")
        sys.exit(1)
    except SystemExit as ending:
        # The statuses of SIGHUP, Ctrl-C and SIGTERM. Typer says nothing.
        if ending.code in (129, 130, 143):
            with suppress(OSError):  # The terminal may be gone.
                note("interrupted")
        raise
