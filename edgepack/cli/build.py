"""Define `edgepack build`, `tune` and `calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from edgepack.cli import options as o
from edgepack.util.formatting import plural, weights_label

_ANSWERS = {
    "classify": "their top classes",
    "detect": "boxes",
    "segment": "a class map",
    None: "its outputs as they are; for classes, boxes or a map, state its --task",
}


def build(
    model: o.ModelGroup,
    board: o.BoardOption,
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The folder for the program.")],
    threads: Annotated[
        int | None, Option(metavar="N", min=1, help="Choose the kernels for this many. By default all cores.")
    ] = None,
    library: Annotated[bool, Option(help="Also build the C library and its Python wrapper.")] = True,
    name: Annotated[
        str,
        Option("--name", metavar="NAME", help="Of the library, so that several link into one application."),
    ] = "model",
    tuned: Annotated[bool, Option(help="Use the tuning records.")] = True,
    check: Annotated[bool, Option(help="Run the program, here or under QEMU, against PyTorch.")] = True,
) -> None:
    """Compile a model into a program that runs alone on the board."""
    from edgepack.hardware.catalogue import load_profile

    profile = load_profile(board)
    from edgepack.deployment.build import build

    bundle = build(
        model.spec,
        profile,
        out,
        **model.keywords(),
        threads=threads,
        library=library,
        name=name,
        tuned=tuned,
        check=check,
    )
    manifest = bundle.manifest
    label = weights_label(manifest.model, manifest.random_weights)
    print(f"Built {label} for {manifest.board}: {bundle.program}")
    error = bundle.max_abs_error
    agreement = f"Within {error:.1e} of" if error else "Equal to"
    print("Not checked against PyTorch" if error is None else f"{agreement} PyTorch on noise")
    print(
        f"{manifest.macs / 1e6:.1f} M MACs in {len(manifest.kernels)} calls; "
        f"{manifest.weight_bytes / 1e6:.1f} MB of packed weights, "
        f"{manifest.working_bytes / 1e6:.1f} MB to work in"
    )
    if manifest.takes_frames:
        is_pose = manifest.task and manifest.preprocessing and manifest.preprocessing.task == "pose"
        print(f"It takes frames, and gives {_ANSWERS[manifest.task]}{' and keypoints' if is_pose else ''}")


def tune(
    model: o.ModelGroup,
    board: o.OptionalBoardOption = None,
    threads: o.ThreadsOption = None,
    trials: Annotated[int, Option(min=1, max=64, metavar="N", help="Schedules to try for each shape.")] = 8,
    out: Annotated[
        Path | None,
        Option("--out", "-o", metavar="DIR", help="In place of the project's edgepack-tuning folder."),
    ] = None,
    again: Annotated[bool, Option("--again", help="Also tune the shapes that have a record.")] = False,
    *,
    ssh: o.SshGroup,
) -> None:
    """Find the fastest schedule for each of a model's kernels, for later builds to use."""
    from edgepack.measure.tuner import tune

    tuned = tune(
        model.spec,
        board,
        **model.keywords(),
        **vars(ssh),
        threads=threads,
        trials=trials,
        out=out,
        again=again,
    )
    for key, record in tuned.records.items():
        print(f"{record.gain:5.2f}x the default's speed ({record.timing})  {key}")
    print(f"{tuned.new} of {len(tuned.records)} shapes newly tuned; the records are in {tuned.path}")


def calibrate(
    board: o.OptionalBoardOption = None,
    threads: Annotated[
        list[int] | None, Option(metavar="N", min=1, help="Repeatable. By default one, and all cores.")
    ] = None,
    *,
    ssh: o.SshGroup,
) -> None:
    """Fit the latency model to times measured on your own board."""
    from edgepack.measure.calibration import calibrate

    path, calibration = calibrate(board, threads=threads, **vars(ssh))
    for count, fit in calibration.fits.items():
        if fit.error is not None:
            print(f"{plural(count, 'thread')}: median error {fit.error:.1%} on networks left out of the fit")
    print(f"Wrote {path}")
