"""Verify a host's key, and log in. Secrets come from the terminal and go to the server alone."""

import getpass
import io
import os
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import paramiko
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from paramiko.agent import AgentKey, AgentSSH
from paramiko.pkey import PublicBlob

from edgepack.boards.sshconfig import Destination, expand, openssh_tool
from edgepack.util.errors import EdgepackError
from edgepack.util.progress import note

_CERTIFIED = "-cert-v01@openssh.com"
_RSA_SIGNATURES = ("rsa-sha2-512", "rsa-sha2-256")
_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_ATTEMPTS = 3

# By the content of their files, so that eight hosts do not ask for one passphrase eight times.
_unlocked_keys: dict[bytes, object] = {}


def _can_ask(destination: Destination) -> bool:
    return not destination.batch and sys.stdin is not None and sys.stdin.isatty()


def _ask_secret(prompt: str) -> str:
    try:
        return getpass.getpass(prompt)
    except EOFError:
        return ""


@contextmanager
def _as_file(text: str) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        yield Path(file.name)


def _fingerprints(path: Path) -> list[str]:
    """Return a file's fingerprints. An encrypted key needs no passphrase; a certificate gives its key's."""
    return [
        line.split()[1]
        for line in openssh_tool("ssh-keygen", "-lf", str(path)).stdout.splitlines()
        if "SHA256:" in line
    ]


def _is_short(key: paramiko.PKey, destination: Destination) -> bool:
    return key.get_name().startswith("ssh-rsa") and key.get_bits() < destination.least_rsa_bits


def _revoked(key: paramiko.PKey) -> EdgepackError:
    return EdgepackError(
        f"its host key ({key.get_name()} {key.fingerprint}) is marked as revoked; give the board a new key"
    )


def _is_revoked(key: paramiko.PKey, file: Path) -> bool:
    """Look a key up in a list of keys or a KRL. As in ssh, an unreadable file stops every connection."""
    try:
        content = file.read_bytes()
    except OSError as error:
        cause = error.strerror
    else:
        if content.startswith(b"SSHKRL\n"):
            with _as_file(f"{key.get_name()} {key.get_base64()}") as public:
                answer = openssh_tool("ssh-keygen", "-Q", "-f", str(file), str(public))
            if answer.returncode == 0 or "REVOKED" in answer.stdout:
                return answer.returncode != 0
            cause = answer.stderr.strip()
        else:
            listed = _fingerprints(file)
            if len(listed) == sum(line.strip()[:1] not in b"#" for line in content.splitlines()):
                return key.fingerprint in listed
            cause = "a line is no public key"
    raise EdgepackError(f"cannot read {file} ({cause}), so no host is trusted; mend it, or RevokedHostKeys")


class KnownKeys:
    """This holds what known_hosts says of one host. ssh-keygen reads its hashes, wildcards and markers."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination

    def _ask_command(self, name: str, reason: str, key: paramiko.PKey | None) -> str:
        if not (command := self._destination.known_hosts_command):
            return ""
        facts = (key.get_name(), key.get_base64(), key.fingerprint) if key else ("NONE",) * 3
        tokens = {**self._destination.tokens, "H": name, "I": reason, **dict(zip("tKf", facts, strict=True))}
        try:
            program, *rest = shlex.split(command)
            if not shutil.which(program):
                raise ValueError(f"{program} is no program")
            answer = openssh_tool(program, *(expand(os.path.expandvars(each), tokens) for each in rest))
            if answer.returncode == 0:
                return answer.stdout
            cause = answer.stderr.strip() or f"status {answer.returncode}"
        except (ValueError, OSError) as error:
            cause = str(error)
        raise EdgepackError(f"the KnownHostsCommand failed ({cause}), so the host is not trusted; mend it")

    def _look_up(
        self, name: str, reason: str, key: paramiko.PKey | None
    ) -> dict[tuple[str, str], Path | None]:
        """Map a name's keys to their files, or to None if a command gave them. Raise if `key` is revoked."""
        trusted: dict[tuple[str, str], Path | None] = {}
        with _as_file(self._ask_command(name, reason, key)) as printed:
            for file in filter(Path.exists, (*self._destination.known_hosts, printed)):
                for line in openssh_tool("ssh-keygen", "-F", name, "-f", str(file)).stdout.splitlines():
                    match line.split():
                        case ["@revoked", _, _, data, *_] if key and data == key.get_base64():
                            raise _revoked(key)
                        case [names, kind, data, *_] if not names.startswith(("#", "@")):
                            trusted[kind, data] = None if file == printed else file
        return trusted

    def prefer(self, transport: paramiko.Transport) -> None:
        """Ask the server for a kind of key that we know, or its other keys would look like changed ones."""
        known = {kind for kind, _ in self._look_up(self._destination.key_name, "ORDER", None)}
        if "ssh-rsa" in known:
            known.update(_RSA_SIGNATURES)
        security = transport.get_security_options()
        security.key_types = sorted(security.key_types, key=lambda kind: kind not in known)

    def check(self, key: paramiko.PKey, address: str | None) -> None:
        """Raise unless the host's key is known or the user confirms it. `address` is None behind a proxy."""
        destination = self._destination
        entry = (key.get_name(), key.get_base64())
        shown = f"{key.get_name()} {key.fingerprint}"
        if destination.revoked_keys and _is_revoked(key, destination.revoked_keys):
            raise _revoked(key)
        if _is_short(key, destination):
            raise EdgepackError(
                f"its host key has {key.get_bits()} bits, and RequiredRSASize is "
                f"{destination.least_rsa_bits}; give the board a new key"
            )

        def refuse_change(name: str, known: dict[tuple[str, str], Path | None]) -> None:
            if known and entry not in known:
                file = next(iter(known.values()))
                command = shlex.join(["ssh-keygen", "-f", str(file), "-R", name])
                how = f"with: {command}" if file else "in the KnownHostsCommand's source"
                raise EdgepackError(
                    f"its host key has changed, and is now {shown}. Someone may be posing as the board. "
                    f"If you reinstalled it, forget the old key {how}"
                )

        trusted = self._look_up(destination.key_name, "HOSTNAME", key)
        refuse_change(destination.key_name, trusted)
        if destination.check_host_ip and address and address != destination.hostname:
            name = address if destination.port == 22 else f"[{address}]:{destination.port}"
            found = self._look_up(name, "ADDRESS", key)
            refuse_change(name, {other: file for other, file in found.items() if other[0] == entry[0]})
        # As ssh does, accept the key of a host that is listed without its port.
        portless = {}
        if destination.port != 22 and not destination.has_key_alias:
            portless = self._look_up(destination.hostname, "HOSTNAME", key)
        if entry in trusted | portless:
            return
        file = destination.known_hosts[0]
        if not (destination.may_add_key and _can_ask(destination)):
            raise EdgepackError(
                f"its host key is unknown ({shown}). Run this in a terminal to confirm it, or compare it "
                f"with the board's and add this line to {file}:\n{destination.key_name} {' '.join(entry)}"
            )
        note(f"{destination.label} is new to this machine. Its host key is\n  {shown}")
        note("Type yes to trust it and remember it:")
        if sys.stdin.readline().strip().lower() not in ("y", "yes", key.fingerprint.lower()):
            raise EdgepackError("its host key was not confirmed, so nothing was sent; answer yes to trust it")
        self._remember(entry, file)

    def _remember(self, entry: tuple[str, str], file: Path) -> None:
        name = self._destination.key_name
        if self._destination.hash_known_hosts:
            name = paramiko.HostKeys.hash_host(name)
        try:
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            is_ended = not file.exists() or file.read_bytes()[-1:] in (b"", b"\n")
            with file.open("a") as lines:
                lines.write(("" if is_ended else "\n") + f"{name} {' '.join(entry)}\n")
        except OSError as error:
            note(f"warning: cannot add the key to {file} ({error.strerror}); you will be asked again")


class _Agent(AgentSSH):
    """paramiko's own agent class takes its socket from the environment, so it cannot obey IdentityAgent."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connect(connection)  # type: ignore[attr-defined]


def _agent_keys(destination: Destination, stack: ExitStack) -> list[AgentKey]:
    if destination.agent_socket:
        # A stale socket is common, and ssh also goes on without it.
        with suppress(OSError, paramiko.SSHException):
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(destination.agent_socket)
            return list(_Agent(connection).get_keys())
    return []


def _usable(private: object) -> paramiko.PKey:
    """Convert a key for paramiko, whose own readers refuse PKCS#8, and some keys without a comment."""
    if isinstance(private, rsa.RSAPrivateKey):
        return paramiko.RSAKey(key=private)
    if isinstance(private, ec.EllipticCurvePrivateKey) and private.curve.name in _CURVES:
        return paramiko.ECDSAKey(vals=(private, private.public_key()))
    if isinstance(private, ed25519.Ed25519PrivateKey):
        text = private.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        )
        return paramiko.Ed25519Key(file_obj=io.StringIO(text.decode()))
    raise ValueError


def _unlock(path: Path, destination: Destination) -> object | None:
    content = path.read_bytes()
    is_openssh = b"OPENSSH PRIVATE KEY" in content
    load = serialization.load_ssh_private_key if is_openssh else serialization.load_pem_private_key
    with suppress(TypeError):  # cryptography's way to say that the key is encrypted
        return _unlocked_keys.get(content) or load(content, None)
    for _ in range(_ATTEMPTS if _can_ask(destination) else 0):
        if not (passphrase := _ask_secret(f"Passphrase for {path} (Enter to skip it): ")):
            break
        with suppress(ValueError):
            return _unlocked_keys.setdefault(content, load(content, passphrase.encode()))
    return None


def _load_key(path: Path, destination: Destination, hints: list[str]) -> paramiko.PKey | None:
    try:
        if private := _unlock(path, destination):
            return _usable(private)
        hints.append(f"{path} is encrypted: type its passphrase in a terminal, or load it with ssh-add")
    except (OSError, ValueError, UnsupportedAlgorithm):
        hints.append(f"{path} cannot be read as a private RSA, ECDSA or Ed25519 key")
    return None


def _keys(destination: Destination, stack: ExitStack, hints: list[str]) -> Iterator[paramiko.PKey]:
    """Yield keys in ssh's order: configured ones that the agent holds, its others, then the other files."""
    held = _agent_keys(destination, stack)
    files = []
    for path in destination.identities:
        own = _fingerprints(path) if held else []
        named = [key for key in held if key.fingerprint in own]
        held = [key for key in held if key.fingerprint not in own]
        yield from named
        if all(key.name.endswith(_CERTIFIED) for key in named):
            files.append(path)
    certified = [own for path in destination.certificates for own in _fingerprints(path)]
    yield from (key for key in held if not destination.identities_only or key.fingerprint in certified)
    for path in files:
        if key := _load_key(path, destination, hints):
            yield key


def _certificates(destination: Destination, hints: list[str]) -> list[tuple[str, PublicBlob]]:
    """Return the configured certificates, or else those beside the keys, each after its key's fingerprint."""
    beside = [Path(f"{str(path).removesuffix('.pub')}-cert.pub") for path in destination.identities]
    found = []
    for path in destination.certificates or filter(Path.exists, beside):
        try:
            found.append((_fingerprints(path)[0], PublicBlob.from_file(str(path))))
        except (OSError, ValueError, IndexError):
            hints.append(f"{path} cannot be read as a certificate")
    return found


def _offers(destination: Destination, stack: ExitStack, hints: list[str]) -> Iterator[paramiko.PKey]:
    """Yield each key alone and with each of its certificates, so that a stale certificate blocks nothing."""
    certificates = _certificates(destination, hints)
    for key in _keys(destination, stack, hints):
        if _is_short(key, destination):
            hints.append(f"the key {key.fingerprint} is shorter than RequiredRSASize")
            continue
        own = [blob for fingerprint, blob in certificates if fingerprint == key.fingerprint]
        blobs: list[PublicBlob | None] = [*own, None] if destination.certificates else [None, *own]
        if isinstance(key, AgentKey) and key.name.endswith(_CERTIFIED):
            # Or paramiko shows the server, and names to the agent, the bare key.
            key.inner_key = None  # type: ignore[attr-defined]
            blobs = [PublicBlob(key.name, key.blob)]
        for blob in blobs:
            key.public_blob = blob
            yield key


def _try_keys(transport: paramiko.Transport, destination: Destination, hints: list[str]) -> None:
    allowed = destination.algorithms["PubkeyAcceptedAlgorithms"]
    with ExitStack() as stack:
        for key in _offers(destination, stack, hints):
            kind = key.public_blob.key_type if key.public_blob else key.get_name()
            signatures = _RSA_SIGNATURES if kind.startswith("ssh-rsa") else [kind.removesuffix(_CERTIFIED)]
            suffix = _CERTIFIED if _CERTIFIED in kind else ""
            banned = [name for name in signatures if name + suffix not in allowed]
            if len(banned) == len(signatures):
                hints.append(f"PubkeyAcceptedAlgorithms rules out a key of the kind {kind}")
                continue
            transport.disabled_algorithms = {"pubkeys": banned}
            with suppress(paramiko.SSHException, EOFError):
                transport.auth_publickey(destination.user, key)
            if transport.is_authenticated() or not transport.is_active():
                return


def _try_password(transport: paramiko.Transport, destination: Destination, methods: list[str]) -> None:
    def answer(password: str, _title: str, _instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        # Several questions at once ask for more than a password.
        return [password if len(prompts) == 1 else ""] * len(prompts)

    user = destination.user
    for _ in range(destination.password_attempts):
        if not (
            transport.is_active()
            and (password := _ask_secret(f"Password for {user}@{destination.hostname}: "))
        ):
            return
        with suppress(paramiko.SSHException, EOFError):
            if "password" in methods:
                transport.auth_password(user, password, fallback="keyboard-interactive" in methods)
            else:
                transport.auth_interactive(user, partial(answer, password))
            return


def authenticate(transport: paramiko.Transport, destination: Destination) -> None:
    user = destination.user
    hints: list[str] = []
    offered = ["publickey", "password"]
    try:
        transport.auth_none(user)
    except paramiko.BadAuthenticationType as refusal:
        offered = refusal.allowed_types
    except paramiko.AuthenticationException:
        pass
    methods = [method for method in destination.methods if method in offered]
    if ruled_out := [method for method in offered if method not in methods]:
        hints.append(f"it takes {', '.join(ruled_out)}, which the SSH configuration or edgepack rules out")
    for by_key in dict.fromkeys(method == "publickey" for method in methods):
        if transport.is_authenticated() or not transport.is_active():
            break
        if by_key:
            _try_keys(transport, destination, hints)
        elif _can_ask(destination):
            _try_password(transport, destination, methods)
        else:
            hints.append("it takes a password, which can be typed only in a terminal")
    if not transport.is_authenticated():
        if not transport.is_active():
            hints.append("the server hung up, as it does after too many wrong keys or passwords")
        raise EdgepackError(
            f"login as {user} was refused. Check the user name (USER@HOST), name a key with --identity, or "
            "install yours with ssh-copy-id" + "".join(f"\n  {hint}" for hint in hints)
        )
