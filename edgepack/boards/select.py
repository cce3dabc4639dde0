"""Where a program runs: on the hosts given, else on the project's, else here or under QEMU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.ssh import SshRunner
from edgepack.boards.sshconfig import SshOptions
from edgepack.formats.project import Project, load_project
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.progress import note

Hosts = str | Sequence[str] | None
AnyRunner = LocalRunner | QemuRunner | SshRunner


@dataclass(frozen=True)
class Target:
    profile: Profile | None
    """None for `auto`: each host is asked."""
    hosts: tuple[str, ...]
    options: SshOptions
    threads: int | None
    """The project's choice for this board."""


def find_target(
    board: StrPath | Profile | None,
    hosts: Hosts = None,
    options: SshOptions | None = None,
    *,
    emulate: bool = False,
    project: Project | None = None,
) -> Target:
    """Fill in from `edgepack.toml` whatever was not given. `emulate` passes over its hosts."""
    project = project or load_project()
    if any(not host for host in ([hosts] if isinstance(hosts, str) else hosts or [])):
        raise EdgepackError("--host is empty; give [USER@]HOST[:PORT]")
    if emulate and hosts:
        raise EdgepackError("--emulate and --host contradict each other; drop one")
    if board is None and project.settings.board:
        board = project.board_key(project.settings.board)
    if board is None and not hosts:
        raise EdgepackError("no board is named; give --board (`edgepack boards` lists them) or --host")
    board = "auto" if board is None else board
    table = project.for_board(board)
    hosts = hosts or (None if emulate else table.host) or ()
    hosts = tuple(dict.fromkeys([hosts] if isinstance(hosts, str) else hosts))
    given = options or SshOptions()

    def path(option: StrPath | None, setting: str | None) -> Path | None:
        return Path(option).expanduser() if option else project.path(setting)

    options = replace(
        given,
        identity=path(given.identity, table.identity),
        known_hosts=path(given.known_hosts, table.known_hosts),
        ssh_config=path(given.ssh_config, table.ssh_config),
        remote_dir=given.remote_dir or table.remote_dir,
    )
    profile = None if board == "auto" and hosts else load_profile(board)
    return Target(profile, hosts, options, table.threads)


def ssh_options(
    identity: StrPath | None, known_hosts: StrPath | None, ssh_config: StrPath | None, remote_dir: str | None
) -> SshOptions:
    key, hosts, config = (Path(path) if path else None for path in (identity, known_hosts, ssh_config))
    return SshOptions(key, hosts, config, remote_dir)


def runner_here(profile: Profile, *, count: bool = True) -> LocalRunner | QemuRunner:
    if profile.qemu_cpu is None and profile.cpu_part == 0:
        return LocalRunner(profile)
    runner = QemuRunner(profile, count=count)
    note(
        f"No host is given for {profile.name}, so it runs under QEMU: outputs are exact, times are estimates."
    )
    return runner


@contextmanager
def open_runner(
    board: StrPath | Profile | None,
    hosts: Hosts = None,
    options: SshOptions | None = None,
    *,
    emulate: bool = False,
    count: bool = True,
) -> Iterator[AnyRunner]:
    """The `Runner` for a board; its `.profile` is the one to build for.

    Over SSH, the board is locked from the first job to the end of the block, and nothing is deployed.
    Of several hosts it takes the first. Without `count`, QEMU gives outputs alone.
    """
    target = find_target(board, hosts, options, emulate=emulate)
    if target.hosts:
        if len(target.hosts) > 1:
            note(f"Using {target.hosts[0]}, the first of {len(target.hosts)} hosts.")
        with SshRunner(target.profile, target.hosts[0], target.options) as runner:
            yield runner
    else:
        assert target.profile
        yield runner_here(target.profile, count=count)
