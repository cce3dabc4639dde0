"""A server with a directory on it, and what tests do and check there."""

import base64
import io
import os
import select
import shlex
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest

from edgepack.boards.runner import Job
from edgepack.boards.ssh import SshRunner
from edgepack.hardware.catalogue import load_profile
from tests.boards.bundles import SHAPE, Bundles
from tests.boards.servers import Server, eventually
from tests.runtime import programs

X = programs.random_input(SHAPE)
EDGEPACK = (sys.executable, "-m", "edgepack")


def on(*kinds, slow=()):
    """Run a test on these servers, and on the `slow` ones in the full matrix."""
    marks = {kind: [pytest.mark.xdist_group(kind)] * (kind != "sshd") for kind in (*kinds, *slow)}
    cases = [pytest.param(kind, marks=marks[kind] + [pytest.mark.slow] * (kind in slow)) for kind in marks]
    return pytest.mark.parametrize("site", cases, indirect=True)


@dataclass(frozen=True)
class Site:
    server: Server
    board: str
    directory: str
    bundles: Bundles

    def options(self, **changes):
        return self.server.options(remote_dir=self.directory, **changes)

    def keywords(self):
        """For `deploy`, `doctor` and `rollback`."""
        names = ("identity", "known_hosts", "ssh_config", "remote_dir")
        return {"host": self.server.host} | {name: getattr(self.options(), name) for name in names}

    def flags(self):
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.keywords().items()]

    def through(self, relay):
        return replace(self, server=relay.server)

    def runner(self, **changes):
        return SshRunner(load_profile(self.board), self.server.host, self.options(**changes))

    def job(self, rounds, then=None, **changes):
        return Job(self.bundles.get(self.board, rounds, then).program, [X], 2, **changes)

    def deploy(self, rounds, **changes):
        """Run and check the program, then deploy it. Returns the bytes of it that were sent."""
        with self.runner(**changes) as runner:
            result = runner.run(self.job(rounds))
            np.testing.assert_allclose(result.outputs, programs.expected(X, rounds), atol=1e-5)
            runner.activate(self.bundles.get(self.board, rounds), "rotate")
            return runner.sent_bytes

    def shell(self, script):
        return self.server.shell(f"cd {shlex.quote(self.directory)} && {script}")

    def as_root(self, script):
        return replace(self.server, user="root").shell(script)

    def processes(self):
        """The command lines of all that works in the directory."""
        script = f"""ls -ld /proc/[0-9]*/cwd | grep -F {shlex.quote(self.directory)} |
            grep -o '/proc/[0-9]*/' |
            while read -r process; do tr '\\0' ' ' <$process/cmdline; echo; done"""
        return self.server.shell(script)

    def wait_for_program(self):
        eventually(lambda: "./program" in self.processes(), "the program to start")

    def assert_runs(self, rounds, link="run"):
        """Run the deployed program as a user would, without edgepack."""
        file = io.BytesIO()
        np.save(file, X)
        script = f"""t=$(mktemp -d) &&
            echo {base64.b64encode(file.getvalue()).decode()} | base64 -d >$t/x.npy &&
            ./{link} --input $t/x.npy --output $t/a.npy --output $t/b.npy >/dev/null &&
            base64 $t/b.npy && rm -r $t"""
        output = np.load(io.BytesIO(base64.b64decode(self.shell(script))))
        np.testing.assert_allclose(output, programs.expected(X, rounds)[1], atol=1e-5)

    def assert_clean(self):
        tidy = {"edgepack-directory-v1", "run", "previous", "versions"}
        eventually(lambda: set(self.shell("ls -A").split()) <= tidy, "the lock and the job to go")
        eventually(lambda: not self.processes(), "the processes to end")


def at_terminal(command, dialogue):
    """Run a command on a terminal, answering each prompt in turn. Returns its status and what it showed."""
    ours, theirs = os.openpty()
    # In a session of its own it cannot reach the terminal that the tests were started from.
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    os.close(theirs)
    shown, start, dialogue = b"", 0, list(dialogue)
    try:
        while select.select([ours], [], [], 120)[0]:
            try:
                shown += os.read(ours, 4096)
            except OSError:
                break
            if dialogue and dialogue[0][0].encode() in shown[start:]:
                start = len(shown)
                os.write(ours, dialogue.pop(0)[1].encode() + b"\n")
        status = process.wait(10)
    finally:
        process.kill()
        os.close(ours)
    assert not dialogue, f"it never asked for {dialogue[0][0]}: {shown.decode()}"
    return status, shown.decode()
