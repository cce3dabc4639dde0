"""Real SSH servers on loopback, and a relay that breaks connections. Nothing here reads the user's ~/.ssh."""

import getpass
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from edgepack.boards.sshconfig import SshOptions

_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def need(*programs):
    for program in programs:
        if not shutil.which(program, path=_PATH):
            pytest.skip(f"needs {program}; `make setup` installs it")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, what, patience_s=120):
    deadline = time.monotonic() + patience_s
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return outcome


@contextmanager
def started(command, log):
    with log.open("wb") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def scan_key(port, process, log):
    """Wait for a server that we started, and return its host key as `type base64`."""

    def scan():
        assert process.poll() is None, log.read_text()
        command = ["ssh-keyscan", "-T", "3", "-t", "ed25519", "-p", str(port), "127.0.0.1"]
        return subprocess.run(command, capture_output=True, text=True).stdout

    return eventually(scan, f"the SSH server; see {log}", 300).strip().split(" ", 1)[1]


def make_key(path, passphrase="", kind="ed25519"):
    """Write a private key, and return the public one as `type base64`."""
    subprocess.run(
        ["ssh-keygen", "-q", "-a", "1", "-t", kind, "-N", passphrase, "-C", "", "-f", path], check=True
    )
    return Path(f"{path}.pub").read_text().strip()


@dataclass(frozen=True)
class Server:
    port: int
    host_key: str
    user: str
    identity: Path
    folder: Path

    @property
    def host(self):
        return f"{self.user}@127.0.0.1:{self.port}"

    @property
    def known_hosts_line(self):
        return f"[127.0.0.1]:{self.port} {self.host_key}\n"

    def options(self, **changes):
        """Options that log in here, with no configuration file."""
        known_hosts = self.folder / f"known_hosts-{self.port}"
        if not known_hosts.exists():
            known_hosts.write_text(self.known_hosts_line)
        options = SshOptions(identity=self.identity, known_hosts=known_hosts, ssh_config=Path(os.devnull))
        return replace(options, **changes)

    def shell(self, script):
        """Run a script here through OpenSSH's client, which shares no code with edgepack."""
        command = [
            *("ssh", "-F", os.devnull, "-i", self.identity, "-p", str(self.port), "-oBatchMode=yes"),
            *(f"-oUserKnownHostsFile={self.options().known_hosts}", "-oKexAlgorithms=curve25519-sha256"),
            *(f"{self.user}@127.0.0.1", script),
        ]
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        assert done.returncode == 0, done.stderr
        return done.stdout


@contextmanager
def openssh(folder, *settings):
    """An sshd for the current user, whose sessions have a home directory of their own."""
    need("sshd", "ssh", "ssh-keygen")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    (folder / "home").mkdir(parents=True)
    make_key(folder / "host_key")
    make_key(folder / "host_key_ecdsa", kind="ecdsa")
    (folder / "authorized_keys").write_text(make_key(folder / "key") + "\n")
    port = free_port()
    (folder / "sshd_config").write_text(
        "".join(f"{line}\n" for line in settings)
        + f"""ListenAddress 127.0.0.1:{port}
        HostKey {folder}/host_key
        HostKey {folder}/host_key_ecdsa
        AuthorizedKeysFile {folder}/authorized_keys
        SetEnv HOME={folder}/home ZDOTDIR={folder}/home
        PermitOpen 127.0.0.1:*
        PidFile none
        StrictModes no
        PermitUserRC no
        PasswordAuthentication no
        KbdInteractiveAuthentication no
        MaxStartups 100
        """
    )
    command = [shutil.which("sshd", path=_PATH), "-D", "-e", "-f", folder / "sshd_config"]
    with started(command, folder / "sshd.log") as process:
        key = scan_key(port, process, folder / "sshd.log")
        yield Server(port, key, getpass.getuser(), folder / "key", folder)


class Relay:
    """Passes connections on to a server and counts their bytes. Past `cut_after`, it drops them all."""

    def __init__(self, server):
        self.cut_after, self.sent, self.received, self.frozen = None, 0, 0, False
        self._target = ("127.0.0.1", server.port)
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.server = replace(server, port=self._sockets[0].getsockname()[1])
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cut()

    def cut(self):
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._sockets[0].accept()[0]
                server = socket.create_connection(self._target)
                self._sockets += [client, server]
                for ends in ((client, server, "sent"), (server, client, "received")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, counter):
        with suppress(OSError):
            while chunk := source.recv(4096):
                setattr(self, counter, getattr(self, counter) + len(chunk))
                if self.cut_after is not None and self.sent + self.received > self.cut_after:
                    return self.cut()
                if not self.frozen:
                    sink.sendall(chunk)
            if not self.frozen:
                sink.shutdown(socket.SHUT_WR)
