"""Run programs on a board over SSH."""

import shlex
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Self

from edgepack.boards import probe, runner
from edgepack.boards.connection import Connection, NoAnswer, shell_path
from edgepack.boards.runner import Job, Result
from edgepack.boards.sensors import parse_conditions, sensor_script
from edgepack.boards.sshconfig import InvalidHost, SshOptions
from edgepack.boards.store import Session, Version, deployed_versions
from edgepack.formats.bundle import Bundle
from edgepack.formats.record import Conditions, Timing
from edgepack.hardware.profile import Profile
from edgepack.util.errors import EdgepackError

# The program ends itself at its deadline. This much later we stop waiting for that, and kill it.
_GRACE_S = 3


@contextmanager
def naming(host: str) -> Iterator[None]:
    """Put the host before the message of any error."""
    try:
        yield
    except EdgepackError as error:
        # Text that is no valid host may hold a password.
        if not isinstance(error, InvalidHost) and not str(error).startswith(f"{host}: "):
            error.args = (f"{host}: {error}",)
        raise


class SshBoard:
    """This is a board that we are logged in to. It is locked from the first upload until `close`."""

    def __init__(self, host: str, options: SshOptions | None = None) -> None:
        self.host, self.options = host, options or SshOptions()
        self._session: Session | None = None
        with naming(host):
            self._connection = Connection(host, self.options)
            try:
                script = f"dir={shell_path(self.options.remote_dir)}{probe.SCRIPT}"
                self.probe = probe.Probe.parse(self._text(script))
            except BaseException:
                self._connection.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the session and the connection. Another thread may call this, as an interrupt does."""
        session, self._session = self._session, None
        try:
            if session:
                session.close()
        finally:
            self._connection.close()

    def _text(self, script: str) -> str:
        return self._connection.run(script).stdout.decode(errors="replace")

    def session(self) -> Session:
        if self._session is None:
            with naming(self.host):
                self._session = Session(self._connection, self.options, self.host)
        return self._session

    def versions(self) -> dict[str, Version]:
        with naming(self.host):
            return deployed_versions(self._connection, self.options)

    def roll_back(self) -> Version:
        """Make the previous deployment the current one, and return it."""
        with naming(self.host):
            if "previous" not in self.versions():
                raise EdgepackError("it holds no previous version; one is kept from the second deployment on")
            if self._session:
                self._session.roll_back()
            else:
                with closing(Session(self._connection, self.options, self.host, scratch=False)) as session:
                    session.roll_back()
            return self.versions()["run"]


class SshRunner(SshBoard):
    """This is the `Runner` for a board that fits the profile. With None, it takes the one that fits best."""

    def __init__(self, profile: Profile | None, host: str, options: SshOptions | None = None) -> None:
        super().__init__(host, options)
        self._staged: bytes | None = None
        self.sent_bytes = 0
        """It counts the bytes of the programs that were uploaded so far."""
        try:
            with naming(host):
                self.profile = self.probe.choose(profile)
        except BaseException:
            self.close()
            raise
        self.cpus = self.probe.cluster(self.profile)
        self.timing: Timing = "emulated" if self.probe.is_emulated else "measured"
        self.cores = len(self.cpus)

    def machine(self) -> object:
        return self.host, self.timing, self.cpus, self.probe.model

    def conditions(self) -> Conditions:
        with naming(self.host):
            return parse_conditions(self._text(sensor_script(self.cpus[0])))

    def reserve(self, program: Path, memory_bytes: int) -> AbstractContextManager[object]:
        self.probe.check_memory(memory_bytes)
        self.stage(program)
        return nullcontext()  # The lock that `stage` took lasts until `close`.

    def stage(self, program: Path) -> None:
        """Lock the board, and upload the program unless it is there already. This deploys nothing."""
        content = program.read_bytes()
        if content != self._staged:
            self._staged = None
            with naming(self.host):
                self.sent_bytes += self.session().stage(content)
            self._staged = content

    def run(self, job: Job) -> Result:
        self.stage(job.program)
        with naming(self.host), tempfile.TemporaryDirectory(prefix="edgepack-") as temporary:
            folder, session = Path(temporary), self.session()
            runner.write_inputs(job, folder)
            for name in runner.input_files(job):
                session.put(name, (folder / name).read_bytes())
            stdout = self._execute(job, session)
            for name in runner.output_files(job):
                (folder / name).write_bytes(session.get(name))
            return runner.read_result(job, stdout, folder, self.timing)

    def _execute(self, job: Job, session: Session) -> bytes:
        command = shlex.join(["./program", *runner.arguments(job)])
        overdue = EdgepackError(
            f"the program did not end within {job.deadline_s} s, and was stopped; "
            "ask for fewer --runs, or allow more with --timeout"
        )
        try:
            finished = session.in_job(f"{command} </dev/null", timeout_s=job.deadline_s + _GRACE_S)
        except NoAnswer as error:
            self._session = self._staged = None
            session.close()
            raise overdue from error
        if finished.status == runner.DEADLINE_STATUS:
            raise overdue
        if finished.status == 126 and "Permission denied" in finished.stderr:
            raise EdgepackError(
                f"programs may not run in {session.directory}, which is probably mounted noexec; "
                "choose another directory with --remote-dir"
            )
        if "No space left" in finished.stderr:
            raise session.failure(finished, "write to")
        runner.check_status(finished.status, finished.stderr, "on the board", command)
        return finished.stdout

    def obstacle(self, bundle: Bundle, origin: str) -> str | None:
        """Lock the board, and return why the bundle must not replace its program unasked, or None."""
        self.session()
        live = self.versions().get("run")
        difference = live and live.difference(bundle.manifest, origin)
        return f"the board's program, {live}, {difference}" if difference else None

    def activate(self, bundle: Bundle, origin: str) -> str:
        """Make the bundle the board's current deployment, and return its program's path there."""
        self.stage(bundle.program)
        with naming(self.host):
            self.session().activate(bundle.manifest, origin)
        self._staged = None
        return f"{self.session().directory.rstrip('/')}/run"
