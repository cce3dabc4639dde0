"""Compile a model into a new bundle, and check its program."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from edgepack.boards.select import runner_here
from edgepack.compiler import link
from edgepack.compiler.assemble import assemble
from edgepack.compiler.library import COMPANIONS, library_file, write_library
from edgepack.compiler.program import Arg, Port, Program
from edgepack.compiler.sieve import with_sieve
from edgepack.compiler.steps import Buffer, Network
from edgepack.compiler.verify import UndefinedOutput
from edgepack.compiler.vision import with_vision
from edgepack.formats.bundle import MANIFEST, Bundle, KernelInfo, Manifest, read_manifest
from edgepack.formats.head import Head
from edgepack.graph.counts import layer_counts, total_macs
from edgepack.hardware.profile import Profile
from edgepack.measure.check import check_program
from edgepack.measure.latency import LatencyModel
from edgepack.models.heads import find_head
from edgepack.models.model import Model
from edgepack.util import progress
from edgepack.util.digests import checksum
from edgepack.util.dtype import BIT
from edgepack.util.errors import EdgepackError


def write_bundle(
    model: Model,
    profile: Profile,
    threads: int,
    folder: Path,
    *,
    library: str | None,
    tuned: bool,
    check: bool,
) -> Bundle:
    """Write a bundle into `folder`, with a shared library of the name `library` unless that is None."""
    _require_numbers(model)
    costs = LatencyModel.load(profile, threads)
    with progress.step(f"Lowering {model.name} for {profile.name}"):
        network = costs.lower(model.graph, tuned)
    network = with_sieve(network, head := _head(model))
    program = with_vision(_named(assemble(network, costs.core), model), network, model, costs.core, head)
    with progress.step("Linking (the first time for an architecture, Zig builds its C library)"):
        link.link(program, profile, folder / "run")
        if library:
            write_library(program, profile, folder, library)
    manifest = _describe(model, profile, network, program, folder)
    manifest = manifest.model_copy(update={"library": library and library_file(library)})
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
    manifest = read_manifest(folder)  # As every later command will see it.
    return Bundle(folder, manifest, _checked(model, profile, Bundle(folder, manifest)) if check else None)


def _require_numbers(model: Model) -> None:
    """Raise if a layer's tensor is not finite. Only a constant may be so on purpose, as a mask is."""
    for node in model.graph.nodes:
        for role, key in node.tensors.items():
            if node.op != "constant" and not model.graph.tensors[key].isfinite().all():
                raise EdgepackError(
                    f"the {role} of {node.layer} holds NaN or infinity, as after a training that diverged; "
                    "build from an earlier checkpoint"
                )


def _named(program: Program, model: Model) -> Program:
    def named(ports: tuple[Port, ...], names: list[str]) -> tuple[Port, ...]:
        return tuple(replace(port, name=name) for port, name in zip(ports, names, strict=True))

    inputs, outputs = named(program.inputs, model.graph.inputs), named(program.outputs, model.graph.outputs)
    return replace(program, inputs=inputs, outputs=outputs)


def _head(model: Model) -> Head | None:
    """Return the model's head, or None with a notice if its file's task does not suit a cut graph."""
    try:
        return find_head(model)
    except EdgepackError as error:
        progress.note(f"The program gives outputs, but no answer: {error}")
        return None


def _checked(model: Model, profile: Profile, bundle: Bundle) -> float | None:
    """Return the program's largest difference from PyTorch, or None if there is no way to find it here."""
    try:
        runner = runner_here(profile, count=False)
    except EdgepackError as obstacle:
        progress.note(f"The program is not checked: {obstacle}. `edgepack deploy` checks it on the board.")
        return None
    try:
        with progress.step("Checking the program against PyTorch"):
            return check_program(model, bundle, runner).max_abs_error
    except UndefinedOutput:
        progress.note(
            f"The program is not checked: {model.name} gives NaN for noise in PyTorch itself. "
            "`edgepack deploy --input` checks it on a real input."
        )
        return None


def _describe(model: Model, profile: Profile, network: Network, program: Program, folder: Path) -> Manifest:
    sizes = {Arg("weights", offset): array.nbytes for offset, array in program.weights}
    starts = sorted({arg.offset for call in program.calls for arg in call.args if arg.space == "unpacked"})
    sizes |= {Arg("unpacked", at): end - at for at, end in pairwise([*starts, program.unpacked_bytes])}
    kernels = [
        KernelInfo(
            layer=step.nodes[0].layer,
            fused=[
                name
                for name in dict.fromkeys(node.layer for node in step.nodes)
                if name != step.nodes[0].layer
            ],
            kind=step.kind,
            kernel=step.kernel.name,
            tuned=step.tuned,
            macs=step.macs,
            binary=step.dtype == BIT,
            precision=step.dtype.name,
            work=step.kernel.work,
            weight_bytes=sum(sizes.get(arg, 0) for arg in call.args),
            activation_bytes=sum(each.size for each in set(step.operands) if isinstance(each, Buffer)),
        )
        for step, call in zip(network.steps, program.calls, strict=True)
    ]
    scratch = program.shared_scratch_bytes + profile.cores * program.thread_scratch_bytes
    return Manifest(
        model=model.name,
        random_weights=model.random_weights,
        board=profile.name,
        isa=profile.isa,
        core=profile.core,
        input_shapes=[list(port.shape) for port in program.inputs],
        output_shapes=[list(port.shape) for port in program.outputs],
        input_dtypes=[port.dtype.name for port in program.inputs],
        output_dtypes=[port.dtype.name for port in program.outputs],
        preprocessing=model.preprocessing,
        takes_frames=program.picture is not None,
        task=program.head.task if program.head else None,
        sifts=bool(program.head and program.sifted_calls),
        macs=total_macs(model.graph),
        parameters=sum(count.parameters for count in layer_counts(model.graph)),
        weight_bytes=program.weight_bytes,
        working_bytes=program.arena_bytes + program.zeros_bytes + program.unpacked_bytes + scratch,
        traced=any(step.trace is not None for step in network.steps),
        sha256=checksum(folder / "run"),
        companions={name: checksum(folder / name) for name in COMPANIONS if (folder / name).exists()},
        kernels=kernels,
    )
