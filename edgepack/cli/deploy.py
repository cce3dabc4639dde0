"""Define `edgepack deploy`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from edgepack.cli import options as o
from edgepack.cli.runs import show_runs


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
    from edgepack.deployment.deploy import deploy

    run = partial(
        deploy,
        model.spec,
        board,
        weights=model.weights,
        shape=model.shape,
        outputs=model.outputs,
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
    show_runs(run, as_json)
