"""Choose where a program runs: on the hosts given, else on the project's, else here or under QEMU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict, Unpack

from edgepack.boards.local import LocalRunner
from edgepack.boards.qemu import QemuRunner
from edgepack.boards.runner import Runner
from edgepack.boards.ssh import SshRunner
from edgepack.boards.sshconfig import SshOptions
from edgepack.formats.project import Project, load_project
from edgepack.hardware.catalogue import load_profile
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath
from edgepack.util.progress import note

Hosts = str | Sequence[str] | None


class SshKeywords(TypedDict, total=False):
    """Every Python function with a `host` also takes these keywords, as its command does."""

    identity: StrPath | None
    known_hosts: StrPath | None
    ssh_config: StrPath | None
    remote_dir: str | None


@dataclass(frozen=True)
class Target:
    profile: Profile | None
    """It is None for `auto`, and each host is then asked."""
    hosts: tuple[str, ...]
    options: SshOptions
    threads: int | None
    """The project file chooses this many threads for the board."""

    def threads_on(self, profile: Profile, asked: int | None) -> int | None:
        """Return the threads that `--threads` or else the project asks for. None leaves it to the board."""
        threads = self.threads if asked is None else asked
        if threads is not None and not 1 <= threads <= profile.cores:
            raise EdgepackError(f"--threads is {threads}; for {profile.name} choose 1 to {profile.cores}")
        return threads

    @contextmanager
    def open(self, *, count: bool = True) -> Iterator[Runner]:
        """Yield a runner, for the first host if there are several. Without `count`, QEMU gives outputs alone.

        Over SSH, the board is locked from the first job to the end of the block, and nothing is deployed.
        """
        if self.hosts:
            if len(self.hosts) > 1:
                note(f"Using {self.hosts[0]}, the first of {len(self.hosts)} hosts.")
            with SshRunner(self.profile, self.hosts[0], self.options) as runner:
                yield runner
        else:
            assert self.profile
            here = runner_here(self.profile, count=count)
            if here.timing == "estimated":
                note(
                    f"No host is given for {self.profile.name}, so it runs under QEMU: "
                    "outputs are exact, times are estimates."
                )
            yield here


def find_target(
    board: StrPath | Profile | None,
    hosts: Hosts = None,
    *,
    emulate: bool = False,
    project: Project | None = None,
    **ssh: Unpack[SshKeywords],
) -> Target:
    """Fill in from `edgepack.toml` whatever was not given. `emulate` passes over its hosts."""
    refuse_unknown(ssh)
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

    def path(option: StrPath | None, setting: str | None) -> Path | None:
        return Path(option).expanduser() if option else project.path(setting)

    options = SshOptions(
        identity=path(ssh.get("identity"), table.identity),
        known_hosts=path(ssh.get("known_hosts"), table.known_hosts),
        ssh_config=path(ssh.get("ssh_config"), table.ssh_config),
        remote_dir=ssh.get("remote_dir") or table.remote_dir,
    )
    profile = None if board == "auto" and hosts else load_profile(board)
    return Target(profile, hosts, options, table.threads)


def refuse_unknown(ssh: SshKeywords) -> None:
    """Raise for a misspelt keyword, which `**ssh` would otherwise swallow."""
    if unknown := ssh.keys() - SshKeywords.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")


def runner_here(profile: Profile, *, count: bool = True) -> Runner:
    return LocalRunner(profile) if profile.is_native else QemuRunner(profile, count=count)
