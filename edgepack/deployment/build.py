"""`edgepack.build`: from a model to a folder with its program."""

import tempfile
from pathlib import Path
from typing import Any

from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.compiler import link
from edgepack.compiler.assemble import assemble
from edgepack.compiler.library import COMPANIONS, write_library
from edgepack.compiler.lowering import lower
from edgepack.compiler.program import Program
from edgepack.compiler.steps import Buffer, Network
from edgepack.compiler.tuning import Tuning
from edgepack.compiler.verify import UndefinedOutput
from edgepack.deployment.publish import earlier_names, publish, written_names
from edgepack.formats.bundle import MANIFEST, Bundle, KernelInfo, Manifest
from edgepack.formats.preprocessing import PreprocessingSource
from edgepack.graph.counts import layer_counts, total_macs
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.core import Core
from edgepack.hardware.profile import Profile
from edgepack.measure.check import check_program
from edgepack.models.model import Model
from edgepack.models.preprocessing import with_preprocessing
from edgepack.models.sources import open_model
from edgepack.util import progress
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, checksum, refuse_overwrite


def build(
    model: Any,
    board: StrPath | Profile,
    out: StrPath,
    *,
    example_input: Any = None,
    weights: StrPath | None = None,
    shape: Any = None,
    preprocessing: PreprocessingSource = None,
    library: bool = True,
    tuned: bool = True,
    check: bool = True,
) -> Bundle:
    """Compile a model for a board into the folder `out`.

    `model` is anything that `edgepack.load` takes, or a module with its `example_input`. The folder gets the
    program `run`, its description `bundle.json` and, with `library`, a shared library with its header and a
    Python wrapper. `tuned=False` ignores all tuning records. Unless `check` is off, the program runs here or
    under QEMU, and one that differs from PyTorch replaces nothing.
    """
    profile, out = load_profile(board), Path(out)
    refuse_overwrite([out / name for name in written_names(library)], [model, weights, board])
    earlier_names(out, library)
    link.warm_up(profile, library)
    opened = open_model(model, weights=weights, shape=shape, example_input=example_input)
    opened = with_preprocessing(opened, preprocessing)
    core = Core.of(profile)
    with progress.step(f"Lowering {opened.name} for {profile.name}"):
        network = lower(opened.graph, core, Tuning.load(core) if tuned else Tuning(core, {}))
    program = assemble(network, core)
    with tempfile.TemporaryDirectory(prefix="edgepack-build-") as name:
        staging = Path(name)
        with progress.step("Linking (the first time for an architecture, Zig builds its C library)"):
            link.link(program, profile, staging / "run")
            if library:
                write_library(program, profile, staging)
        manifest = _describe(opened, profile, network, program, staging)
        (staging / MANIFEST).write_text(manifest.model_dump_json(indent=1))
        error = _checked(opened, profile, Bundle(staging, manifest)) if check else None
        publish(staging, out, library)
    return Bundle(out, manifest, error)


def _checked(model: Model, profile: Profile, bundle: Bundle) -> float | None:
    """The program's largest difference from PyTorch, or None if there is no way to find it here."""
    try:
        is_native = profile.qemu_cpu is None and profile.cpu_part == 0
        runner = LocalRunner(profile) if is_native else QemuRunner(profile, count=False)
    except EdgepackError as obstacle:
        progress.note(f"The program is not checked: {obstacle}. `edgepack deploy` checks it on the board.")
        return None
    try:
        with progress.step("Checking the program against PyTorch"):
            return check_program(model, bundle.program, runner, bundle.manifest.traced).max_abs_error
    except UndefinedOutput:
        progress.note(
            f"The program is not checked: {model.name} gives NaN for noise in PyTorch itself. "
            "`edgepack deploy --input` checks it on a real input."
        )
        return None


def _describe(model: Model, profile: Profile, network: Network, program: Program, folder: Path) -> Manifest:
    sizes = {offset: array.nbytes for offset, array in program.weights}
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
            binary=step.binary,
            work=step.kernel.work,
            weight_bytes=sum(sizes[arg.offset] for arg in call.args if arg.space == "weights"),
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
        preprocessing=model.preprocessing,
        macs=total_macs(model.graph),
        parameters=sum(count.parameters for count in layer_counts(model.graph)),
        weight_bytes=program.weight_bytes,
        working_bytes=program.arena_bytes + program.zeros_bytes + scratch,
        traced=any(step.binary for step in network.steps),
        sha256=checksum(folder / "run"),
        companions={name: checksum(folder / name) for name in COMPANIONS if (folder / name).exists()},
        kernels=kernels,
    )
