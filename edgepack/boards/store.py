"""Manage edgepack's directory on a board, through the session that may change it.

    run -> versions/SHA256/run         the deployed program
    previous -> versions/SHA256/run    the one before, for `rollback`
    versions/SHA256/                   run, bundle.json, and the model's origins, one a line
    job-TOKEN/, lock                   only while a session lasts

A program waits in the job directory until it has been checked. Renaming the link `run` then deploys it
in one step, so whatever fails before that leaves the last deployment as it was.
"""

import getpass
import hashlib
import json
import platform
import re
import secrets
import shlex
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edgepack.boards.connection import Connection, Finished, Script, shell_path
from edgepack.boards.probe import free_bytes, split_sections
from edgepack.boards.sshconfig import SshOptions
from edgepack.formats.bundle import Manifest, with_dtypes
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

SILENCE_S = 90
"""The board ends a session that has sent no heartbeat for this long."""

_BUSY, _FOREIGN, _CORRUPT, _EXPIRED = 75, 76, 77, 78
_MOVE = "choose another directory with --remote-dir"

# `point LINK TARGET`. A link to a file, unlike one to a directory, is replaced by any `mv` in one rename.
_FUNCTIONS = """
point() { rm -f "$1.new" && ln -s "$2" "$1.new" && mv -f "$1.new" "$1"; }
intact() { [ -f "$1" ] && [ "$(sha256sum <"$1")" = "$2  -" ]; }
"""


@dataclass(frozen=True)
class Version:
    sha256: str
    manifest: dict[str, Any] = field(repr=False, hash=False)
    """This is the version's bundle.json, or is empty if that cannot be read."""
    origins: tuple[str, ...] = field(repr=False)

    @property
    def model(self) -> str:
        return str(self.manifest.get("model", "an unknown model"))

    def __str__(self) -> str:
        return f"{self.model} ({self.sha256[:12]})"

    def difference(self, new: Manifest, origin: str) -> str | None:
        """Return what makes `new` another model, or None if it is a later version of this one."""

        def differs(*keys: str) -> bool:
            return any(self.manifest.get(key) != getattr(new, key) for key in keys)

        if new.sha256 == self.sha256:
            return None
        # A version that was stored without an origin is known by its name and size.
        if origin not in self.origins if self.origins else differs("model", "parameters", "macs"):
            return "is another model, or came from another file"
        if differs("input_shapes", "output_shapes"):
            return "has other input or output shapes"
        if differs("input_dtypes", "output_dtypes"):
            return "has other input or output types"
        return "is built for other cores" if differs("isa", "core") else None


def deployed_versions(connection: Connection, options: SshOptions) -> dict[str, Version]:
    script = f"""cd {shell_path(options.remote_dir)} || exit 0
    for link in run previous; do
        target=$(readlink $link) || continue
        folder=${{target%/run}}
        echo @$link; echo "$target" $(cat "$folder/origins"); cat "$folder/bundle.json"; echo
    done"""
    versions = {}
    for link, text in split_sections(connection.run(script).stdout.decode(errors="replace")).items():
        first_line, _, rest = text.partition("\n")
        target, *origins = first_line.split(" ")
        manifest = {}
        with suppress(ValueError, TypeError):
            manifest = with_dtypes(dict(json.loads(rest)))
        versions[link] = Version(Path(target).parent.name, manifest, tuple(origins))
    return versions


class Session:
    """A session holds the board's lock and a scratch directory. `session.sh` frees both even if we vanish."""

    def __init__(self, connection: Connection, options: SshOptions, host: str, scratch: bool = True) -> None:
        self._connection = connection
        self._dir = shell_path(options.remote_dir)
        self.directory = options.remote_dir or "~/.edgepack"
        self._job = f"job-{secrets.token_hex(4)}" if scratch else ""
        self._leaves_nothing = options.leave_nothing
        self._keeper = self._lock(host, options.lock_wait_s)
        self._ended = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def _lock(self, host: str, wait_s: float) -> Script:
        # Short enough for the link to fit in its inode, which a full disk still has.
        holder = re.sub(r"[^\w.@-]", "_", f"{getpass.getuser()}@{platform.node()}", flags=re.ASCII)[:36]
        script = f"dir={self._dir} job={self._job} holder={holder} silence={SILENCE_S}\n"
        script += f"leave_nothing={int(self._leaves_nothing)}\n"
        script += re.sub(r"(?m)^ *#.*\n", "", Path(__file__).with_name("session.sh").read_text())
        deadline, pause_s = time.monotonic() + wait_s, 0.0
        while True:
            keeper = self._connection.start(script)
            if keeper.prints(b"\nready\n"):
                return keeper
            refusal = keeper.finish()
            if refusal.status == _FOREIGN:
                raise EdgepackError(f"{self.directory} holds files that are not edgepack's; {_MOVE}")
            if refusal.status != _BUSY:
                raise self.failure(refusal, "write to")
            other = refusal.stdout.decode(errors="replace").strip() or "another user or directory"
            if time.monotonic() >= deadline:
                raise EdgepackError(f"it is busy with a benchmark of {other}; try again when that ends")
            if not pause_s:
                note(f"{host} is busy with a benchmark of {other}; waiting up to {wait_s:g} s")
            # Ever more seldom: each try takes a little CPU from that benchmark.
            pause_s = min(10, pause_s * 1.5 + 0.2)
            time.sleep(pause_s)

    def _beat(self) -> None:
        with suppress(EdgepackError):
            while not self._ended.wait(SILENCE_S / 4):
                self._keeper.send(b"\n")

    def close(self) -> None:
        """End whatever still runs, and wait until the board is clean."""
        self._ended.set()
        with suppress(EdgepackError):
            self._keeper.finish(15)

    def failure(self, finished: Finished, action: str) -> EdgepackError:
        if re.search("No space left|quota exceeded", finished.stderr):
            return EdgepackError(f"the disk that holds {self.directory} is full; free some space, or {_MOVE}")
        if finished.status == _CORRUPT:
            return EdgepackError("a file arrived with the wrong checksum; check the SD card, and try again")
        cause = finished.stderr[-500:] or f"status {finished.status}"
        return EdgepackError(f"cannot {action} {self.directory}: {cause}; mend that, or {_MOVE}")

    def in_job(self, script: str, data: bytes = b"", timeout_s: float = 600) -> Finished:
        """Run a script in the scratch directory. Its processes end when the session does."""
        enter = f"cd {self._dir}/{self._job} || exit {_EXPIRED}; export EDGEPACK_JOB={self._job}"
        # The last line keeps the shell from replacing itself with a program, whose signal SSH would hide.
        finished = self._connection.run(f"{enter}{_FUNCTIONS}{script}\nexit $?", data, timeout_s)
        if finished.status == _EXPIRED:
            raise EdgepackError("it ended the session after a long silence from this machine; try again")
        return finished

    def _checked(self, action: str, script: str, data: bytes = b"") -> bytes:
        finished = self.in_job(script, data)
        if finished.status:
            raise self.failure(finished, action)
        return finished.stdout

    def put(self, name: str, content: bytes) -> None:
        digest = hashlib.sha256(content).hexdigest()
        script = f"cat >part || exit; intact part {digest} || exit {_CORRUPT}; mv -f part {shlex.quote(name)}"
        self._checked("write to", script, content)

    def get(self, name: str) -> bytes:
        return self._checked("read from", f"cat {shlex.quote(name)}")

    def stage(self, program: bytes) -> int:
        """Make this the job's `./program`, and return how many bytes had to be sent."""
        digest = hashlib.sha256(program).hexdigest()
        kept = f"../versions/{digest}/run"
        script = f"""rm -f program
        if [ -x {kept} ] && intact {kept} {digest}; then ln -s {kept} program && echo kept; else df -Pk .; fi
        true"""
        answer = self._checked("read from", script).decode(errors="replace")
        if answer == "kept\n":
            return 0
        if (free := free_bytes(answer)) is not None and free < len(program):
            raise EdgepackError(
                f"the disk that holds {self.directory} is full: the program needs {len(program) >> 10} KiB, "
                f"and {free >> 10} KiB are free; free some space, or {_MOVE}"
            )
        self.put("program", program)
        self._checked("write to", "chmod 755 program")
        return len(program)

    def activate(self, manifest: Manifest, origin: str) -> None:
        """Deploy the staged program, keep the one that it replaces, and remove all others."""
        self.put("bundle.json", manifest.model_dump_json().encode())
        version, origin = shlex.quote(f"versions/{manifest.sha256}"), shlex.quote(origin)
        script = f"""trap '' HUP PIPE; set -e; cd ..
        mkdir -p {version}
        mv -f {self._job}/bundle.json {version}/
        [ -L {self._job}/program ] || mv -f {self._job}/program {version}/run
        grep -qsx {origin} {version}/origins || echo {origin} >>{version}/origins
        sync {version}/*
        old=$(readlink run) || true
        if [ "$old" != {version}/run ]; then
            [ -z "$old" ] || point previous "$old"
            point run {version}/run
        fi
        sync .
        for version in versions/*; do
            [ "$version/run" -ef run ] || [ "$version/run" -ef previous ] || rm -rf "$version"
        done"""
        self._checked("write to", script)

    def roll_back(self) -> None:
        """Swap `run` and `previous`, so that a second rollback undoes the first."""
        script = f"""trap '' HUP PIPE; cd {self._dir} || exit{_FUNCTIONS}
        older=$(readlink previous) && newer=$(readlink run) || exit
        digest=${{older%/run}}
        intact "$older" "${{digest#versions/}}" || exit {_CORRUPT}
        point run "$older" && point previous "$newer" && sync ."""
        finished = self._connection.run(script, timeout_s=600)
        if finished.status == _CORRUPT:
            raise EdgepackError("the previous version is damaged, so the current one stays; deploy it afresh")
        if finished.status:
            raise self.failure(finished, "write to")
