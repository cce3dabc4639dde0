"""The peers on a real board, which is lent Debian's Python and their wheels while the session lasts."""

import io
import shlex
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.sysroot import debian_root
from edgepack.boards.runner import check_status
from edgepack.boards.ssh import SshRunner, naming
from edgepack.boards.sshconfig import SshOptions
from edgepack.hardware.profile import Profile
from edgepack.util.digests import checksum
from edgepack.util.errors import EdgepackError
from edgepack.util.files import cache_dir
from edgepack.util.progress import step

_UNUSED = {"gconv", "tests", "systemd", "__pycache__"}
_DEADLINE_S = 3600


class EngineFailed(EdgepackError):
    """The board is well, but one engine does not run on it, or gives wrong outputs."""


@contextmanager
def failing_alone() -> Iterator[None]:
    """An error here is one engine's, and goes on the page without this machine's folders."""
    try:
        yield
    except EdgepackError as error:
        raise EngineFailed(str(error).replace(f"{cache_dir('peers')}/", "")) from error


def _archive(members: dict[str, Path]) -> bytes:
    def used(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if Path(member.name).name in _UNUSED else member

    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
        for name, path in members.items():
            archive.add(path, name, filter=used)
    return file.getvalue()


class BoardBench(SshRunner):
    """Keeps programs and models on the board until `forget_models`, so that a turn uploads little."""

    def __init__(self, profile: Profile | None, host: str, options: SshOptions) -> None:
        super().__init__(profile, host, replace(options, leave_nothing=True))
        self._sent: set[str] = set()
        self._checksum = cache(checksum)

    def _do(self, script: str, data: bytes = b"") -> None:
        with naming(self.host):
            if (finished := self.session().in_job(script, data)).status:
                raise self.session().failure(finished, "write to")

    def _send(self, members: dict[str, Path]) -> None:
        if missing := {name: path for name, path in members.items() if name not in self._sent}:
            data = _archive(missing)
            with step(f"Sending {len(data) / 1e6:.1f} MB to {self.host}"):
                self._do("tar xzof -", data)
            self._sent |= set(missing)

    def _send_models(self, paths: Iterable[Path]) -> list[str]:
        named = [(f"models/{self._checksum(path)}{path.suffix}", path) for path in paths]
        self._send(dict(named))
        return [name for name, _ in named]

    def forget_models(self) -> None:
        self._do("rm -rf models")
        self._sent = {name for name in self._sent if not name.startswith("models/")}

    def stage(self, program: Path) -> None:
        (name,) = self._send_models([program])
        self._do(f"ln -sf {name} program")

    def _python(self, task: peers.Task) -> list[str]:
        """Sends it, and gives its command. With its own loader, it uses none of the board's libraries."""
        root, python = debian_root(self.profile.isa), peers.arm_python(self.profile.isa)
        packages = peers.arm_paths(task, self.profile.isa)
        parts = [path for path in (root / "lib", root / "usr/lib", python) if path.exists()]
        parts += [path for path in packages if not path.is_relative_to(root)]

        def there(path: Path) -> str:
            return str(path.relative_to(root.parent))

        self._send({there(path): path for path in parts} | {peers.DRIVER.name: peers.DRIVER})
        libraries = sorted([*root.glob("lib/*-linux-gnu*"), *root.glob("usr/lib/*-linux-gnu*")])
        loader = next(path for folder in libraries for path in folder.glob("ld-linux*"))
        environment = peers.environment_of(task) | {
            "PYTHONHOME": there(root / "usr"),
            "PYTHONPATH": ":".join(map(there, packages)),
            "HOME": ".",
            "TMPDIR": ".",
        }
        return [
            *("env", *(f"{name}={value}" for name, value in environment.items())),
            *(there(loader), "--library-path", ":".join(map(there, libraries)), there(python), "-S"),
        ]

    def time_peer(self, task: peers.Task, warmup: int, runs: int) -> peers.Report:
        """On the cores that edgepack's programs use."""
        files = [Path(name) for name in (task.model, task.input, task.weights) if name]
        model, source, *weights = self._send_models(files)
        moved = replace(task, model=model, input=source, weights=weights[0] if weights else None)
        request = peers.request_of(moved, "output", warmup=warmup, runs=runs, cpus=self.cpus)
        command = shlex.join([*self._python(task), peers.DRIVER.name, request])
        with naming(self.host):
            finished = self.session().in_job(f"{command} </dev/null", timeout_s=_DEADLINE_S)
        with failing_alone():
            check_status(finished.status, "".join(finished.stderr.splitlines()[-1:]), "on the board")
        outputs = np.frombuffer(self.session().get("output"), "f4")
        return peers.Report(outputs, **peers.report_in(finished.stdout.decode()))
