"""`edgepack deploy`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgepack.cli import options as o


def deploy(
    model: o.OptionalModelGroup,
    board: Annotated[
        str | None,
        Option(
            metavar="NAME", help="A name from `edgepack boards`, a profile's path, or auto to ask the host."
        ),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        Option("--input", metavar="FILE", help="A .npy file or an image, for each input; by default random."),
    ] = None,
    save_output: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Keep the board's output, as .npy or as an image.")
    ] = None,
    threads: o.ThreadsOption = None,
    runs: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Timed inferences; by default 5 to 50, by the model's size."),
    ] = None,
    warmup: Annotated[int, Option(metavar="N", min=0, help="Inferences before the timed ones.")] = 3,
    timeout: Annotated[int, Option(metavar="SECONDS", min=1, help="Stop a program that runs longer.")] = 600,
    original: Annotated[
        Path | None, Option(metavar="RUN", help="A run of the uncompressed model, to compare with.")
    ] = None,
    bundle: Annotated[
        Path | None, Option(metavar="DIR", help="Run this earlier build of MODEL in place of a new one.")
    ] = None,
    emulate: o.EmulateOption = False,
    replace: Annotated[
        bool | None,
        Option(
            "--replace/--no-replace",
            help="Make it the board's program whatever is there, or never. By default a model replaces only "
            "an earlier version of itself.",
            show_default=False,
        ),
    ] = None,
    out: o.RunFolderOption = None,
    as_json: o.JsonOption = False,
    *,
    ssh: o.SshGroup,
) -> None:
    """Build a model, run it on a board, check it against PyTorch, and report latency against FLOPs."""
    import sys
    from contextlib import redirect_stdout

    from edgepack.deployment import deploy
    from edgepack.formats.record import RunRecord, read_records, records_json
    from edgepack.report.terminal import print_runs

    def show(result: RunRecord | list[RunRecord]) -> None:
        if as_json:
            print(records_json(read_records(result), isinstance(result, list)), end="")
        elif result:
            print_runs(read_records(result))

    try:
        # A user's model file may print, and stdout is for the result alone.
        with redirect_stdout(sys.stderr):
            result = deploy.deploy(
                model.spec,
                board,
                weights=model.weights,
                shape=model.shape,
                preprocessing=model.preprocessing(),
                **vars(ssh),
                bundle=bundle,
                inputs=inputs,
                save_output=save_output,
                threads=threads,
                runs=runs,
                warmup=warmup,
                original=original,
                out=out,
                emulate=emulate,
                replace=replace,
                timeout_s=timeout,
            )
    except deploy.HostsFailed as error:
        show(error.records)
        raise
    show(result)
