"""Check the local tools and a board, by using them."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal, Unpack

from edgepack.boards import emulator
from edgepack.boards.runner import Runner
from edgepack.boards.select import Hosts, SshKeywords, Target, find_target, refuse_unknown
from edgepack.boards.ssh import SshRunner
from edgepack.boards.sshconfig import SshOptions, openssh_tool
from edgepack.formats.project import load_project
from edgepack.formats.record import suspicions
from edgepack.hardware.profile import Profile
from edgepack.report import formatting
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, cache_dir
from edgepack.util.formatting import plural, size
from edgepack.util.progress import step

Status = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


def _check(name: str, attempt: Callable[[], str], otherwise: Status = "failed") -> Check:
    try:
        return Check(name, "ok", attempt())
    except (EdgepackError, OSError) as error:
        return Check(name, otherwise, str(error))
    except ImportError as error:
        return Check(name, otherwise, f"{error}; install edgepack again")


def _compiler() -> str:
    import torch
    import tvm

    missing = {"arm", "aarch64"} - set(map(str, tvm.target.codegen.llvm_get_targets()))
    if missing:
        raise EdgepackError(
            f"TVM's LLVM lacks {' and '.join(missing)}; install the apache-tvm wheel from PyPI"
        )
    return f"PyTorch {torch.__version__}, TVM {tvm.__version__}"


def _linker() -> str:
    from edgepack.runtime import zig

    zig.run("version")
    return f"Zig {version('ziglang')}"


def _cache() -> str:
    folder = cache_dir("runtime")
    with tempfile.TemporaryFile(dir=folder):
        return str(folder.parent)


def _small_convolution(runner: Runner) -> str:
    """Build, run and check one convolution, deploying nothing, and return a line that says how it went."""
    import torch

    from edgepack.deployment.build import build
    from edgepack.deployment.trial import Trial
    from edgepack.models.inputs import read_inputs
    from edgepack.models.model import Model
    from edgepack.models.sources import seeded

    with seeded(0):
        model = Model(torch.nn.Conv2d(16, 16, 3, padding=1), [(1, 16, 16, 16)], "doctor")
    with tempfile.TemporaryDirectory(prefix="edgepack-") as folder:
        bundle = build(model, runner.profile, Path(folder, "bundle"), library=False, check=False)
        record, _ = Trial(model, read_inputs(model, []), runs=3, timeout_s=60).run(runner, bundle)
    threads = plural(record.threads, "thread")
    return f"a convolution built for {record.board} ran on {threads}, {formatting.facts(record)['Check']}"


def _test_run_here(target: Target) -> str:
    with target.open() as runner:
        return _small_convolution(runner)


def _board(profile: Profile | None, host: str, options: SshOptions) -> Iterator[Check]:
    try:
        with SshRunner(profile, host, options) as runner:
            probe = runner.probe
            system = f"{probe.machine}, {32 if probe.is_32bit_system else 64}-bit system"
            yield Check("board", "ok", f"{host}: {probe.model or 'unnamed'}, {probe.cores}, {system}")
            cpus = ", ".join(map(str, runner.cpus))
            yield Check(
                "profile", "ok", f"{runner.profile.name}, on CPUs {cpus}; times will be {runner.timing}"
            )
            for name, free in (("memory", probe.available_memory_bytes), ("disk", probe.free_disk_bytes)):
                detail = "unknown" if free is None else f"{size(free)} free"
                yield Check(name, "ok" if (free or 0) > 100e6 else "warning", detail)
            now = runner.conditions()
            doubts = suspicions([], now, now)
            if (now.throttle_word or 0) >> 16 and not doubts:
                doubts.append("it has been throttled since it started; check its power supply and cooling")
            if now.temperature_c is None:
                doubts.append("overheating would go unnoticed")
            yield Check("sensors", "warning" if doubts else "ok", "; ".join([formatting.state(now), *doubts]))
            deployed = "; ".join(f"{link}: {kept}" for link, kept in runner.versions().items())
            yield Check("deployed", "ok", deployed or "nothing yet")
            yield _check("test run", partial(_small_convolution, runner))
    except EdgepackError as error:
        yield Check("board", "failed", str(error))


def doctor(
    board: StrPath | Profile | None = None, *, host: Hosts = None, **ssh: Unpack[SshKeywords]
) -> list[Check]:
    """Check the local tools; with a board or a host, also build a convolution, run it there and check it."""
    refuse_unknown(ssh)
    project = load_project()
    is_named = board or host or project.settings.board
    target = find_target(board, host, project=project, **ssh) if is_named else None
    with step("Checking the local tools"):
        checks = [
            _check("compiler", _compiler),
            _check("linker", _linker),
            _check("cache", _cache),
            # Either of these is enough to work with: an emulator, or the way to a board.
            *(
                _check(f"{isa} emulator", partial(emulator.provide, board), "warning")
                for isa, board in emulator.NEWEST_CORES.items()
            ),
            _check("SSH client", lambda: openssh_tool("ssh", "-V").stderr.strip(), "warning"),
        ]
    if target and target.hosts:
        for name in target.hosts:
            checks += _board(target.profile, name, target.options)
    elif target:
        checks.append(_check("test run", partial(_test_run_here, target)))
    return checks
