"""Resolve a host name by asking OpenSSH's own client, so that `--host NAME` means what `ssh NAME` does."""

import os
import re
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from edgepack.util.errors import EdgepackError

# No leading dash and nothing that a shell acts on: both parts may end up in a ProxyCommand.
_HOST = re.compile(
    r"(?:ssh://)?(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:(?P<name>\w[\w.+-]*)|\[(?P<bracketed>[\w:][\w:.%-]*)\]|(?P<ipv6>[0-9a-fA-F]*:[0-9a-fA-F]*:[\w:.%-]*)$)"
    r"(?::(?P<port>[0-9]{1,5}))?"
)

_ALGORITHMS = ("KexAlgorithms", "Ciphers", "MACs", "HostKeyAlgorithms", "PubkeyAcceptedAlgorithms")
_METHODS = {
    "publickey": "pubkeyauthentication",
    "keyboard-interactive": "kbdinteractiveauthentication",
    "password": "passwordauthentication",
}
_FAMILIES = {"any": socket.AF_UNSPEC, "inet": socket.AF_INET, "inet6": socket.AF_INET6}
# ssh works these tokens out for us, in a setting that we do not use. %C differs between its versions.
_ASKED_TOKENS = "CLliu"


class InvalidHost(EdgepackError):
    """The host cannot be parsed. The message leaves it out if it may hold a password."""


@dataclass(frozen=True)
class SshOptions:
    identity: Path | None = None
    known_hosts: Path | None = None
    ssh_config: Path | None = None
    remote_dir: str | None = None
    """This is edgepack's own directory on the board, by default `~/.edgepack`."""
    lock_wait_s: float = 600
    """A session waits this long for another benchmark on the board to end."""
    leave_nothing: bool = False
    """If it is true, a directory that the session had to make goes when the session ends."""


@dataclass(frozen=True)
class Destination:
    label: str
    hostname: str
    port: int
    user: str
    key_name: str
    has_key_alias: bool
    known_hosts: tuple[Path, ...]
    """A newly confirmed key goes into the first of these files."""
    known_hosts_command: str | None
    """The command's tokens are not yet expanded."""
    revoked_keys: Path | None
    check_host_ip: bool
    hash_known_hosts: bool
    may_add_key: bool
    identities: tuple[Path, ...]
    certificates: tuple[Path, ...]
    identities_only: bool
    methods: tuple[str, ...]
    """These ways to log in are allowed, the preferred one first."""
    password_attempts: int
    algorithms: Mapping[str, list[str]]
    """It maps each setting's name to the algorithms that it allows."""
    least_rsa_bits: int
    family: socket.AddressFamily
    bind_address: str | None
    agent_socket: str | None
    jumps: tuple[str, ...]
    proxy_command: str | None
    connect_timeout_s: float
    batch: bool
    tokens: Mapping[str, str]


def expand(text: str, tokens: Mapping[str, str]) -> str:
    try:
        return re.sub(r"%(.)", lambda token: tokens[token[1]], text)
    except KeyError as error:
        raise EdgepackError(
            f"the SSH configuration has the unknown token %{error.args[0]} in {text!r}; write % as %%"
        ) from None


def openssh_tool(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
        )
    except FileNotFoundError as error:
        raise EdgepackError(
            f"{command[0]} is not installed, and reaching a board needs it; "
            "install OpenSSH's client (`sudo apt install openssh-client`)"
        ) from error


def resolve(host: str, options: SshOptions) -> Destination:
    """Apply the SSH configuration, then the options, to `[USER@]HOST[:PORT]`."""
    if re.search(r":.*@", host.removeprefix("ssh://")):
        raise InvalidHost("a host cannot hold a password; write USER@HOST, and edgepack will ask for it")
    parts = _HOST.fullmatch(host)
    if not parts or not 0 < int(parts["port"] or 22) < 65536:
        raise InvalidHost(f"{host!r} is not a host; write [USER@]HOST[:PORT], such as pi@192.168.1.20")
    for option, path in (("--identity", options.identity), ("--ssh-config", options.ssh_config)):
        if path and not path.exists():
            raise EdgepackError(f"{path} does not exist; check {option}")

    name = parts["name"] or parts["bracketed"] or parts["ipv6"]
    command = ["ssh", "-G", "-T", "-oControlPath=" + "".join(f"/%{token}" for token in _ASKED_TOKENS)]
    for flag, value in (("-F", options.ssh_config), ("-l", parts["user"]), ("-p", parts["port"])):
        if value:
            command += [flag, str(value)]
    answer = openssh_tool(*command, "--", name)
    if answer.returncode:
        raise EdgepackError(f"{host}: ssh cannot read its configuration:\n{answer.stderr.strip()}")
    lines = [line.partition(" ")[::2] for line in answer.stdout.splitlines()]
    settings = {key: value for key, value in lines if value != "none" or key == "identityagent"}

    hostname, port, user = settings["hostname"], int(settings["port"]), settings["user"]
    tokens = {"%": "%", "h": hostname, "p": str(port), "r": user, "n": name, "d": str(Path.home())}
    tokens |= {"k": settings.get("hostkeyalias", name), "j": settings.get("proxyjump", "")}
    tokens |= zip(_ASKED_TOKENS, settings["controlpath"].split("/")[1:], strict=True)
    # Its name before OpenSSH 8.5.
    settings.setdefault("pubkeyacceptedalgorithms", settings.get("pubkeyacceptedkeytypes", ""))
    if "bindinterface" in settings and not {"proxycommand", "proxyjump"} & set(settings):
        raise EdgepackError(
            "edgepack cannot obey BindInterface; give that interface's address as BindAddress"
        )
    if "proxycommand" in settings and settings.get("proxyusefdpass") == "yes":
        raise EdgepackError("edgepack cannot obey ProxyUseFdpass; use a ProxyCommand that relays the data")

    def file(text: str) -> Path:
        return Path(os.path.expanduser(os.path.expandvars(expand(text, tokens))))

    def each(key: str) -> list[Path]:
        return [file(value) for name, value in lines if name == key and value != "none"]

    def files(key: str) -> list[Path]:
        # ssh prints the list unquoted, so a space divides it only where a new path begins.
        paths = filter(None, re.split(r" (?=[/~])", settings.get(key, "")))
        # It has expanded the tokens in the user's files, from OpenSSH 8.4 on, and the others take none.
        return [Path(path).expanduser() for path in paths]

    # A public key alone names one in the agent.
    named = [options.identity] if options.identity else each("identityfile")
    keys = [Path(str(path).removesuffix("-cert.pub")) for path in named]
    keys = [path if os.path.exists(path) else Path(f"{path}.pub") for path in keys]
    preferred = settings.get("preferredauthentications", ",".join(_METHODS)).split(",")
    agent = settings.get("identityagent", "SSH_AUTH_SOCK")
    if agent == "SSH_AUTH_SOCK":
        agent = os.environ.get(agent) or "none"
    usual_files = (*(files("userknownhostsfile") or [Path(os.devnull)]), *files("globalknownhostsfile"))
    return Destination(
        label=host,
        hostname=hostname,
        port=port,
        user=user,
        key_name=settings.get("hostkeyalias") or (hostname if port == 22 else f"[{hostname}]:{port}"),
        has_key_alias="hostkeyalias" in settings,
        known_hosts=(options.known_hosts,) if options.known_hosts else usual_files,
        known_hosts_command=settings.get("knownhostscommand"),
        revoked_keys=next(iter(each("revokedhostkeys")), None),
        check_host_ip=settings.get("checkhostip") == "yes",
        hash_known_hosts=settings.get("hashknownhosts") == "yes",
        may_add_key=settings.get("stricthostkeychecking") != "true",
        identities=tuple(filter(os.path.exists, keys)),
        certificates=tuple(each("certificatefile")),
        identities_only=bool(options.identity) or settings.get("identitiesonly") == "yes",
        methods=tuple(m for m in preferred if m in _METHODS and settings[_METHODS[m]] not in ("no", "false")),
        password_attempts=int(settings.get("numberofpasswordprompts", 3)),
        algorithms={setting: settings[setting.lower()].split(",") for setting in _ALGORITHMS},
        least_rsa_bits=int(settings.get("requiredrsasize", 1024)),
        family=_FAMILIES[settings["addressfamily"]],
        bind_address=settings.get("bindaddress"),
        agent_socket=None if agent == "none" else str(file(agent)),
        jumps=tuple(filter(None, expand(settings.get("proxyjump", ""), tokens).split(","))),
        proxy_command=expand(settings["proxycommand"], tokens) if "proxycommand" in settings else None,
        connect_timeout_s=float(settings.get("connecttimeout", 0)) or 20,
        batch=settings.get("batchmode") == "yes",
        tokens=tokens,
    )
