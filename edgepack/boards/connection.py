"""Run shell scripts over an SSH connection. It needs no SFTP, and nothing of the user's login shell."""

import logging
import select
import shlex
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import paramiko
from paramiko.kex_curve25519 import KexCurve25519
from paramiko.ssh_exception import IncompatiblePeer

from edgepack.boards.login import KnownKeys, authenticate
from edgepack.boards.sshconfig import Destination, SshOptions, resolve
from edgepack.util.errors import EdgepackError

# Or paramiko prints a traceback of its own for every failure that we go on to explain.
logging.getLogger("paramiko").addHandler(logging.NullHandler())

# The script travels as the first line of stdin, and its data after it. So no text of ours is ever parsed
# by the login shell, which may be fish or csh, and none meets Dropbear's limit on a command's length.
_COMMAND = """sh -c 'IFS= read -r s && eval "$(printf %b "$s")"'"""
# What a login script prints comes before this line.
_MARK = b"edgepack-output\n"

_SILENCE_S = 60
_MAX_JUMPS = 8
_FAILURES = (OSError, EOFError, paramiko.SSHException)


class NoAnswer(EdgepackError):
    """The connection stands, but a script has passed its deadline."""


@dataclass(frozen=True)
class Finished:
    status: int
    stdout: bytes
    stderr: str


class Script:
    def __init__(self, channel: paramiko.Channel) -> None:
        self._channel = channel
        self._stdout, self._stderr = bytearray(), bytearray()
        channel.settimeout(0.2)

    def _drain(self) -> None:
        # Both streams, always: unread output fills the window and stalls the other side.
        while self._channel.recv_ready():
            self._stdout += self._channel.recv(1 << 20)
        while self._channel.recv_stderr_ready():
            self._stderr += self._channel.recv_stderr(1 << 20)

    def send(self, data: bytes) -> None:
        """Send this, unless the script ends first; `finish` then says why."""
        sent, last_progress = 0, time.monotonic()
        while sent < len(data) and not self._channel.exit_status_ready():
            self._drain()
            try:
                sent += self._channel.send(data[sent : sent + (1 << 15)])
                last_progress = time.monotonic()
            except TimeoutError:
                if time.monotonic() - last_progress > _SILENCE_S:
                    raise NoAnswer(f"it took no data for {_SILENCE_S} s; check the network") from None
            except _FAILURES:
                return

    def _wait(self, timeout_s: float, until: bytes | None = None) -> None:
        deadline = time.monotonic() + timeout_s
        channel = self._channel
        while True:
            has_ended = channel.closed or (channel.eof_received and channel.exit_status_ready())
            self._drain()
            if has_ended or (until and until in self._stdout):
                return
            if time.monotonic() > deadline:
                raise NoAnswer(f"it gave no answer in {timeout_s:g} s; check the board and the network")
            if channel.eof_received:
                channel.status_event.wait(0.2)
            else:
                select.select([channel], [], [], 0.2)

    def prints(self, text: bytes, timeout_s: float = _SILENCE_S) -> bool:
        """Wait until the script prints this text or ends, and return whether it printed it."""
        self._wait(timeout_s, text)
        return text in self._stdout

    def finish(self, timeout_s: float = _SILENCE_S) -> Finished:
        """End the script's input, and wait for it to finish."""
        try:
            with suppress(*_FAILURES):
                self._channel.shutdown_write()
            self._wait(timeout_s)
            status = self._channel.recv_exit_status()
        finally:
            with suppress(*_FAILURES):
                self._channel.close()
        # Our scripts keep a shell above every program, so a missing status never means a signal.
        if status == -1:
            raise _lost()
        noise, mark, stdout = bytes(self._stdout).partition(_MARK)
        stderr = self._stderr.decode(errors="replace").strip()
        if not mark:
            said = f"{noise.decode(errors='replace').strip()} {stderr}".strip()
            raise EdgepackError(f"the account runs no commands; try `ssh` to it by hand. It said: {said}")
        return Finished(status, stdout, stderr)


def _lost() -> EdgepackError:
    return EdgepackError("the connection was lost; check the board's power and network, and try again")


class _Transport(paramiko.Transport):
    """This transport offers only the algorithms that the configuration allows, in its order."""

    # paramiko knows this exchange only by its older name.
    _kex_info: ClassVar = paramiko.Transport._kex_info | {"curve25519-sha256": KexCurve25519}  # type: ignore[attr-defined]

    def restrict(self, destination: Destination) -> None:
        security = self.get_security_options()
        offers = {
            "KexAlgorithms": ("kex", self._kex_info),
            "Ciphers": ("ciphers", security.ciphers),
            "MACs": ("digests", security.digests),
            "HostKeyAlgorithms": ("key_types", security.key_types),
        }
        for setting, (option, supported) in offers.items():
            allowed = [name for name in destination.algorithms[setting] if name in supported]
            if not allowed:
                raise EdgepackError(
                    f"the SSH configuration's {setting} allows nothing that edgepack has; for this host, add "
                    f"one of {', '.join(supported)}"
                )
            setattr(security, option, allowed)


def _dial(destination: Destination) -> socket.socket:
    """Connect as `socket.create_connection` does, which cannot keep to one address family."""
    failure = OSError()
    for family, kind, _, _, address in socket.getaddrinfo(
        destination.hostname, destination.port, destination.family, socket.SOCK_STREAM
    ):
        try:
            with ExitStack() as stack:
                direct = stack.enter_context(socket.socket(family, kind))
                direct.settimeout(destination.connect_timeout_s)
                if destination.bind_address:
                    direct.bind((destination.bind_address, 0))
                direct.connect(address)
                stack.pop_all()
                return direct
        except OSError as error:
            # An address of the wrong family to bind to is no fault of the host's name.
            bound = f" from the BindAddress {destination.bind_address}" if destination.bind_address else ""
            failure = OSError(f"{error.strerror or error}{bound}")
    raise failure


class Connection:
    """A connection is a verified login. Its errors do not name the host, so the caller's should."""

    def __init__(self, host: str, options: SshOptions) -> None:
        self._options = options
        self._stack = ExitStack()
        with self._stack:
            self._transport = self._log_in(resolve(host, options), 0)
            self._stack = self._stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def start(self, script: str) -> Script:
        # paramiko waits without limit for the answer to an exec request.
        watchdog = threading.Timer(_SILENCE_S, self._transport.close)
        watchdog.start()
        try:
            channel = self._transport.open_session()
            channel.exec_command(_COMMAND)
        except _FAILURES as error:
            raise _lost() from error
        finally:
            watchdog.cancel()
        text = f"export LC_ALL=C; echo {_MARK.decode()}{script}"
        started = Script(channel)
        started.send(text.replace("\\", "\\\\").replace("\n", "\\n").encode() + b"\n")
        return started

    def run(self, script: str, data: bytes = b"", timeout_s: float = _SILENCE_S) -> Finished:
        started = self.start(script)
        started.send(data)
        return started.finish(timeout_s)

    def _log_in(self, destination: Destination, depth: int) -> paramiko.Transport:
        known = KnownKeys(destination)
        address = f"{destination.hostname} port {destination.port}"
        try:
            transport = _Transport(self._reach(destination, depth))
            self._stack.callback(transport.close)
            transport.banner_timeout = transport.handshake_timeout = destination.connect_timeout_s
            transport.restrict(destination)
            known.prefer(transport)
            transport.start_client(timeout=2 * destination.connect_timeout_s)
            key = transport.get_remote_server_key()
            is_direct = not (destination.jumps or destination.proxy_command)
            peer = transport.getpeername()[0] if is_direct else None
        except IncompatiblePeer as error:
            raise EdgepackError(
                f"{address} has no algorithm that both edgepack and the SSH configuration allow ({error}); "
                "compare KexAlgorithms, HostKeyAlgorithms, Ciphers and MACs with the server's"
            ) from error
        except socket.gaierror as error:
            raise EdgepackError(
                f"the name {destination.hostname} is not known ({error.strerror}); check its spelling"
                f"{' and AddressFamily' if destination.family else ''}, or use the board's IP address"
            ) from error
        except (*_FAILURES, UnicodeError) as error:
            raise EdgepackError(
                f"cannot reach {address}: {getattr(error, 'strerror', None) or str(error) or 'it hung up'}; "
                "check that the board is on, on this network, and running an SSH server"
            ) from error
        known.check(key, peer)
        try:
            authenticate(transport, destination)
        except _FAILURES as error:
            raise _lost() from error
        transport.set_keepalive(15)
        return transport

    def _reach(self, destination: Destination, depth: int) -> Any:
        """Return something like a socket that leads to the destination's SSH server."""
        address = (destination.hostname, destination.port)
        if destination.jumps:
            if depth >= _MAX_JUMPS:
                raise EdgepackError("ProxyJump leads in a circle; set `ProxyJump none` for the jump host")
            *earlier, last = destination.jumps
            try:
                jump = resolve(last, self._options)
                # --identity is the board's key; the jump host may well want its own.
                own = resolve(last, replace(self._options, identity=None))
                jump = replace(own, identities=tuple(dict.fromkeys(jump.identities + own.identities)))
                transport = self._log_in(replace(jump, jumps=tuple(earlier) or jump.jumps), depth + 1)
            except EdgepackError as error:
                raise EdgepackError(f"jump host {last}: {error}") from error
            timeout = destination.connect_timeout_s
            return transport.open_channel("direct-tcpip", address, ("127.0.0.1", 0), timeout=timeout)
        if destination.proxy_command:
            ours, theirs = socket.socketpair()
            with theirs:
                command = ["sh", "-c", f"exec {destination.proxy_command}"]
                proxy = subprocess.Popen(command, stdin=theirs.fileno(), stdout=theirs.fileno())
            self._stack.callback(proxy.wait)
            self._stack.callback(proxy.kill)
            return ours
        direct = _dial(destination)
        direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # A board that loses power sends nothing; this turns unanswered keepalives into an error.
            direct.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_S * 1000)
        return direct


def shell_path(remote_dir: str | None) -> str:
    """Return a shell word for edgepack's directory. A relative one is under the board's home directory."""
    directory = (remote_dir or ".edgepack").removeprefix("~/")
    if directory.startswith("/"):
        return shlex.quote(directory)
    return '"$HOME"' if directory == "~" else f'"$HOME"/{shlex.quote(directory)}'
