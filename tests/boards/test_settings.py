"""Each setting of ssh_config lets edgepack in exactly where it lets OpenSSH's own client in."""

import os
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import paramiko
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from edgepack.boards import login
from edgepack.boards.connection import Connection
from edgepack.boards.sshconfig import SshOptions, resolve
from edgepack.util.errors import EdgepackError
from tests.boards.servers import eventually, make_key, openssh, started
from tests.boards.sites import EDGEPACK, at_terminal


def keygen(*arguments):
    subprocess.run(["ssh-keygen", "-q", *map(str, arguments)], check=True, capture_output=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It takes `key`, the keys in `accepted`, and certificates from `ca`. Its folder has all the files."""
    at = tmp_path_factory.mktemp("settings")
    settings = (f"TrustedUserCAKeys {at}/ca.pub", f"HostKey {at}/host_rsa", "PasswordAuthentication yes")
    names = ("ca", "other", "signed", "stale", "damaged", "lonely")
    public = {name: make_key(at / name) for name in names}
    # A scalar of 32 bytes and an empty comment leave the file without padding.
    ecdsa = ec.derive_private_key(2**254, ec.SECP256R1())
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption())
    (at / "ecdsa").touch(0o600)
    (at / "ecdsa").write_bytes(ecdsa.private_bytes(*form))
    keygen("-c", "-C", "board", "-f", at / "ecdsa")
    keygen("-c", "-C", "", "-f", at / "ecdsa")
    for name in ("host_rsa", "rsa", "signed_rsa"):
        keygen("-t", "rsa", "-b", 1024, "-N", "", "-f", at / name)
    for name, kind in (("pkcs8_ecdsa", "ecdsa"), ("pkcs8_rsa", "rsa")):
        keygen("-t", kind, "-b", {"rsa": 1024, "ecdsa": 384}[kind], "-m", "PKCS8", "-N", "", "-f", at / name)
    with openssh(at, *settings) as server:
        accepted = ("key", "stale", "damaged", "ecdsa", "rsa", "pkcs8_ecdsa", "pkcs8_rsa")
        (at / "authorized_keys").write_text("".join((at / f"{name}.pub").read_text() for name in accepted))
        for name in ("signed", "signed_rsa", "lonely", "stale"):
            validity = ["-V", "20200101:20200102"] * (name == "stale")
            keygen("-s", at / "ca", "-I", name, "-n", server.user, *validity, at / f"{name}.pub")
        (at / "lonely-cert.pub").rename(at / "elsewhere.pub")
        (at / "damaged-cert.pub").write_text("half a")
        (at / "known").write_text(server.known_hosts_line)
        (at / "known_rsa").write_text(f"[127.0.0.1]:{server.port} {(at / 'host_rsa.pub').read_text()}")
        (at / "portless").write_text(f"127.0.0.1 {server.host_key}\n")
        (at / "revoking").write_text(f"@revoked * {server.host_key}\n")
        (at / "list").write_text(f"# lost\n\n{public['other']}\n{server.host_key} the board\n")
        (at / "garbage").write_text("no key\n")
        (at / "empty").touch()
        keygen("-k", "-f", at / "krl", at / "host_key.pub")
        keygen("-k", "-f", at / "other_krl", at / "other.pub")
        (at / "cut_krl").write_bytes((at / "krl").read_bytes()[:-9])
        short = socket.gethostname().split(".")[0]
        (at / f"key-{short}-{socket.gethostname()}-pi-{os.getuid()}").symlink_to("key")
        yield server


def configure(server, settings):
    """The first of each setting counts, so these come before the usual ones."""
    usual = f"HostName 127.0.0.1; Port {server.port}; User {server.user}; BatchMode yes"
    usual += "; UserKnownHostsFile @/known; GlobalKnownHostsFile /dev/null; UpdateHostKeys no"
    usual += "; KexAlgorithms -sntrup*" + "; IdentityFile @/key" * ("IdentityFile" not in settings)
    Path("config").write_text(f"{settings}; {usual}\n".replace("; ", "\n").replace("@/", f"{server.folder}/"))
    return SshOptions(ssh_config=Path("config"))


def log_in(options):
    connection = Connection("pi", options)
    try:
        return connection.run("echo $SSH_CLIENT").stdout.decode()
    finally:
        connection.close()


def ssh_gets_in():
    command = ["ssh", "-F", "config", "pi", "true"]
    return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL).returncode == 0


CASES = {
    "RevokedHostKeys @/list": "revoked",
    "RevokedHostKeys @/krl": "revoked",
    "RevokedHostKeys @/other.pub": None,
    "RevokedHostKeys @/other_krl": None,
    "RevokedHostKeys @/empty": None,
    "RevokedHostKeys @/absent": "no host is trusted",
    "RevokedHostKeys @/garbage": "no host is trusted",
    "RevokedHostKeys @/cut_krl": "no host is trusted",
    "UserKnownHostsFile none; KnownHostsCommand /bin/cat @/known": None,
    "UserKnownHostsFile none; KnownHostsCommand /bin/echo %H '%t' %K": None,
    "KnownHostsCommand /bin/cat @/revoking": "revoked",
    "KnownHostsCommand /bin/false": "KnownHostsCommand failed",
    "UserKnownHostsFile @/portless": None,
    "UserKnownHostsFile @/portless; HostKeyAlias board": "unknown",
    "IdentityFile @/signed": None,
    "IdentityFile @/signed_rsa": None,
    "IdentityFile @/lonely": "refused",
    "IdentityFile @/lonely; CertificateFile @/elsewhere.pub": None,
    "IdentityFile @/signed; CertificateFile @/elsewhere.pub": "refused",
    "IdentityFile @/stale": None,
    "IdentityFile @/damaged": None,
    "IdentityFile @/ecdsa": None,
    "IdentityFile @/pkcs8_ecdsa": None,
    "IdentityFile @/pkcs8_rsa": None,
    "IdentityFile @/key-%L-%l-%k-%i": None,
    "IdentityFile @/key-%z": "unknown token %z",
    "IdentityFile @/rsa; RequiredRSASize 2048": "shorter than RequiredRSASize",
    "IdentityFile @/rsa; PubkeyAcceptedAlgorithms rsa-sha2-256": None,
    "PubkeyAcceptedAlgorithms rsa-sha2-256": "PubkeyAcceptedAlgorithms rules out",
    "IdentityFile @/signed; PubkeyAcceptedAlgorithms ssh-ed25519": "PubkeyAcceptedAlgorithms rules out",
    "PubkeyAuthentication no": "takes publickey, which",
    "PreferredAuthentications password": "takes publickey, which",
    "UserKnownHostsFile @/known_rsa": None,
    "UserKnownHostsFile @/known_rsa; RequiredRSASize 2048": "1024 bits",
    "HostKeyAlgorithms ecdsa-sha2-nistp256": "host key has changed",
    "HostKeyAlgorithms ecdsa-sha2-nistp521": "no algorithm",
    "HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com": "HostKeyAlgorithms allows nothing",
    "KexAlgorithms curve25519-sha256; Ciphers aes256-gcm@openssh.com": None,
    "KexAlgorithms diffie-hellman-group1-sha1": "KexAlgorithms allows nothing",
    "Ciphers aes128-cbc": "no algorithm",
    "Ciphers aes128-ctr; MACs hmac-md5": "no algorithm",
    "AddressFamily inet": None,
    "AddressFamily inet6": "AddressFamily",
    "BindAddress ::1": "BindAddress",
}


@pytest.mark.parametrize(("settings", "refusal"), CASES.items(), ids=CASES)
def test_it_gets_in_where_ssh_does(server, settings, refusal):
    options = configure(server, settings)
    assert ssh_gets_in() == (refusal is None)
    if refusal:
        with pytest.raises(EdgepackError, match=refusal):
            log_in(options)
    else:
        assert log_in(options).startswith("127.0.0.1 ")


@pytest.mark.parametrize(
    "settings", ["Ciphers chacha20-poly1305@openssh.com", "BindInterface lo", "KnownHostsCommand @/absent"]
)
def test_a_restriction_that_cannot_be_obeyed_stops_the_connection(server, settings):
    with pytest.raises(EdgepackError, match=settings.split()[0]):
        log_in(configure(server, settings))


def test_the_connection_comes_from_the_bind_address(server):
    assert log_in(configure(server, "BindAddress 127.0.0.2")).startswith("127.0.0.2 ")


def test_check_host_ip_refuses_an_address_with_another_key(server):
    """ssh passes over this check on loopback, so it cannot be the reference here."""
    other = (server.folder / "other.pub").read_text()
    Path("known").write_text(
        f"[localhost]:{server.port} {server.host_key}\n[127.0.0.1]:{server.port} {other}"
    )
    settings = "HostName localhost; UserKnownHostsFile known; CheckHostIP"
    log_in(configure(server, f"{settings} no"))
    with pytest.raises(EdgepackError, match=r"host key has changed.*127\.0\.0\.1"):
        log_in(configure(server, f"{settings} yes"))


def test_the_agent_gives_certificates_and_identities_only_limits_it(server, tmp_path):
    with started(["ssh-agent", "-D", "-a", "agent"], tmp_path / "agent.log"):
        eventually(Path("agent").exists, "the agent")
        for name in ("signed", "signed_rsa", "stale"):
            for arguments in (["-D"], [server.folder / name]):
                subprocess.run(["ssh-add", "-q", *arguments], env=os.environ | {"SSH_AUTH_SOCK": "agent"})
            options = configure(server, "IdentityAgent agent; IdentityFile none")
            assert ssh_gets_in() and log_in(options)
        options = configure(server, "IdentityAgent agent; IdentitiesOnly yes; IdentityFile @/other")
        assert not ssh_gets_in()
        with pytest.raises(EdgepackError, match="refused"):
            log_in(options)


class AsksInteractively(paramiko.ServerInterface):
    """sshd does this only through PAM, which needs a real account."""

    def get_allowed_auths(self, username):
        return "keyboard-interactive"

    def check_auth_interactive(self, username, submethods):
        return paramiko.InteractiveQuery("", "", ("Password: ", False))

    def check_auth_interactive_response(self, responses):
        return paramiko.AUTH_SUCCESSFUL if responses == ["sesame"] else paramiko.AUTH_FAILED


@pytest.mark.parametrize("allowed", ["yes", "no"])
def test_a_password_is_given_interactively_only_if_that_is_allowed(server, allowed, monkeypatch):
    answers = ["wrong", "sesame"]
    monkeypatch.setattr(login, "_can_ask", lambda _: True)
    monkeypatch.setattr("getpass.getpass", lambda _: answers.pop(0))
    destination = resolve("pi", configure(server, f"KbdInteractiveAuthentication {allowed}"))
    with ExitStack() as stack:
        ours, theirs = (stack.enter_context(paramiko.Transport(end)) for end in socket.socketpair())
        theirs.add_server_key(paramiko.ECDSAKey.generate())
        theirs.start_server(threading.Event(), AsksInteractively())
        ours.start_client()
        with suppress(EdgepackError):
            login.authenticate(ours, destination)
        assert (ours.is_authenticated(), len(answers)) == ((True, 0) if allowed == "yes" else (False, 2))


def test_an_encrypted_pkcs8_key_is_unlocked_and_no_password_is_asked_for_against_the_configuration(server):
    key = ed25519.Ed25519PrivateKey.generate()
    encryption = serialization.BestAvailableEncryption(b"sesame")
    Path("key").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    )
    configure(server, "BatchMode no; IdentityFile key; PasswordAuthentication no")
    command = [*EDGEPACK, "rollback", "--host=pi", "--ssh-config=config"]
    shown = at_terminal(command, [("Passphrase for", "sesame")])[1]
    assert "was refused" in shown and "Password for" not in shown and "encrypted" not in shown
    with (server.folder / "authorized_keys").open("ab") as file:
        file.write(
            key.public_key().public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        )
    assert "no previous version" in at_terminal(command, [("Passphrase for", "sesame")])[1]
