"""If `ssh NAME` works, `--host NAME` works; and each way that a login fails is explained."""

import os
import re
import socket
import subprocess
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from edgepack.boards.connection import Connection
from edgepack.boards.ssh import SshBoard
from edgepack.boards.sshconfig import SshOptions, resolve
from edgepack.util.errors import EdgepackError
from tests.boards import machines
from tests.boards.servers import eventually, make_key, openssh, started
from tests.boards.sites import EDGEPACK, at_terminal, on


def log_in(host, options):
    with SshBoard(host, options) as board:
        assert board.probe.system == "Linux"


def configured(folder, text, *servers):
    """Options with nothing but this configuration."""
    (folder / "known").write_text("".join(server.known_hosts_line for server in servers))
    (folder / "config").write_text(f"{text}\nHost *\nUserKnownHostsFile {folder}/known\n")
    return SshOptions(ssh_config=folder / "config")


def alias(name, server, *lines):
    return "\n".join(
        [f"Host {name}", "HostName 127.0.0.1", f"Port {server.port}", f"User {server.user}", *lines, ""]
    )


def encrypted_copy(server, folder):
    key = folder / "locked key"
    key.write_bytes(server.identity.read_bytes())
    key.chmod(0o600)
    subprocess.run(["ssh-keygen", "-q", "-p", "-a", "1", "-N", "open sesame", "-f", key], check=True)
    return key


def rollback_command(site, *flags):
    """The quickest command that logs in. With nothing deployed, it then says so."""
    return [*EDGEPACK, "rollback", *site.flags(), *flags]


@pytest.mark.parametrize(
    ("host", "expected"),
    [
        ("pi@board.test:2222", ("pi", "board.test", 2222)),
        ("ssh://a.b@corp@127.0.0.1", ("a.b@corp", "127.0.0.1", 22)),
        ("me@[::1]:2200", ("me", "::1", 2200)),
        ("me@::1", ("me", "::1", 22)),
    ],
)
def test_hosts_are_split_as_ssh_would(host, expected):
    destination = resolve(host, SshOptions(ssh_config=Path(os.devnull)))
    assert (destination.user, destination.hostname, destination.port) == expected


@pytest.mark.parametrize(
    "host", ["-oProxyCommand=x", "a b", "$(id)", "pi@", "board:0", "board:70000", "a;b@c"]
)
def test_what_is_no_host_is_refused(host):
    with pytest.raises(EdgepackError, match="is not a host"):
        resolve(host, SshOptions(ssh_config=Path(os.devnull)))


def test_a_password_in_the_host_is_refused_and_not_repeated(sshd):
    with pytest.raises(EdgepackError, match="cannot hold a password") as refusal:
        log_in(f"pi:hunter2@127.0.0.1:{sshd.port}", sshd.options())
    assert "hunter2" not in str(refusal.value)


def test_an_included_alias_is_reached_through_a_jump_host(sshd, jump_host, tmp_path):
    (tmp_path / "boards.conf").write_text(
        alias("pi", sshd, f"IdentityFile {sshd.identity}", "ProxyJump gate")
    )
    text = f"Include {tmp_path}/*.conf\n" + alias("gate", jump_host, f"IdentityFile {jump_host.identity}")
    options = configured(tmp_path, text, sshd, jump_host)
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", tmp_path / "known"], check=True, capture_output=True)
    subprocess.run(["ssh", "-F", options.ssh_config, "pi", "true"], check=True)
    logins = (jump_host.folder / "sshd.log").read_text().count("Accepted publickey")
    log_in("pi", options)
    assert (jump_host.folder / "sshd.log").read_text().count("Accepted publickey") == logins + 1

    (tmp_path / "known").write_text(sshd.known_hosts_line)
    with pytest.raises(EdgepackError, match="pi: jump host gate: its host key is unknown"):
        log_in("pi", options)


def test_a_proxy_command_is_run(sshd, jump_host, tmp_path):
    proxy = f"ProxyCommand ssh -F {tmp_path}/config -W %h:%p gate"
    text = alias("pi", sshd, f"IdentityFile {sshd.identity}", proxy)
    text += alias("gate", jump_host, f"IdentityFile {jump_host.identity}")
    logins = (jump_host.folder / "sshd.log").read_text().count("Accepted publickey")
    log_in("pi", configured(tmp_path, text, sshd, jump_host))
    assert (jump_host.folder / "sshd.log").read_text().count("Accepted publickey") == logins + 1


def test_the_default_key_is_found_in_the_home_directory(sshd, tmp_path, home):
    (home / ".ssh").mkdir()
    make_key(home / ".ssh" / "id_ecdsa", kind="ecdsa")
    (home / ".ssh" / "id_ed25519").write_bytes(sshd.identity.read_bytes())
    log_in("pi", configured(tmp_path, alias("pi", sshd), sshd))


@pytest.mark.parametrize(("kind", "key_format"), [("rsa", "PEM"), ("ecdsa", "RFC4716")])
def test_other_kinds_of_key(kind, key_format, tmp_path):
    with openssh(tmp_path / "server") as server:
        key = tmp_path / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", kind, "-m", key_format, "-N", "", "-f", key], check=True)
        (server.folder / "authorized_keys").write_text(key.with_suffix(".pub").read_text())
        log_in(server.host, server.options(identity=key))


def test_the_agent_stands_in_for_an_encrypted_key(sshd, tmp_path, monkeypatch):
    locked = encrypted_copy(sshd, tmp_path)
    with pytest.raises(EdgepackError, match=r"(?s)was refused.*locked key is encrypted.*ssh-add"):
        log_in(sshd.host, sshd.options(identity=locked))
    # Relative, since a socket's path is limited to about a hundred bytes.
    with started(["ssh-agent", "-D", "-a", "agent"], tmp_path / "agent.log"):
        eventually((tmp_path / "agent").exists, "the agent")
        subprocess.run(
            ["ssh-add", "-q", sshd.identity], env=os.environ | {"SSH_AUTH_SOCK": "agent"}, check=True
        )
        log_in("pi", configured(tmp_path, alias("pi", sshd, "IdentityAgent agent"), sshd))
        monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
        log_in(sshd.host, sshd.options(identity=locked))
        log_in(sshd.host, sshd.options(identity=None))


def test_a_passphrase_is_asked_for_and_not_shown(site, tmp_path):
    command = rollback_command(site, f"--identity={encrypted_copy(site.server, tmp_path)}")
    _, shown = at_terminal(command, [("Passphrase for", "wrong"), ("Passphrase for", "open sesame")])
    assert "no previous version" in shown
    assert "sesame" not in shown


@on("armv7")
def test_a_password_is_asked_for_and_not_shown(site, tmp_path):
    make_key(tmp_path / "stranger")
    command = rollback_command(site, f"--identity={tmp_path / 'stranger'}")
    _, shown = at_terminal(command, [("Password for user@", "wrong"), ("Password for", machines.PASSWORD)])
    assert "no previous version" in shown
    assert machines.PASSWORD not in shown
    with pytest.raises(EdgepackError, match="password, which can be typed only in a terminal"):
        log_in(site.server.host, site.options(identity=tmp_path / "stranger"))


def test_a_new_host_key_is_shown_confirmed_and_remembered(site, tmp_path):
    known = tmp_path / "known"
    known.write_text("# a last line without its end")
    listing = subprocess.run(
        ["ssh-keygen", "-lf", site.server.folder / "host_key"], capture_output=True, text=True
    )
    fingerprint = listing.stdout.split()[1]
    with pytest.raises(EdgepackError, match=f"host key is unknown.*{re.escape(fingerprint)}"):
        log_in(site.server.host, site.options(known_hosts=known))

    (tmp_path / "config").write_text("HashKnownHosts yes\nStrictHostKeyChecking no\n")
    command = rollback_command(site, f"--known-hosts={known}", f"--ssh-config={tmp_path / 'config'}")
    status, shown = at_terminal(command, [("Type yes", "no")])
    assert (status, fingerprint in shown, "not confirmed" in shown) == (1, True, True)
    assert "ssh-ed25519" not in known.read_text()

    assert "no previous version" in at_terminal(command, [("Type yes", "yes")])[1]
    assert known.read_text().splitlines()[1].startswith("|1|")
    log_in(site.server.host, site.options(known_hosts=known))


def test_a_changed_or_revoked_host_key_is_refused(sshd, tmp_path):
    known = tmp_path / "known"
    known.write_text(replace(sshd, host_key=make_key(tmp_path / "old")).known_hosts_line)
    with pytest.raises(EdgepackError, match=r"host key has changed.*ssh-keygen -f .* -R"):
        log_in(sshd.host, sshd.options(known_hosts=known))
    known.write_text(f"@revoked * {sshd.host_key}\n{sshd.known_hosts_line}")
    with pytest.raises(EdgepackError, match="revoked"):
        log_in(sshd.host, sshd.options(known_hosts=known))


def test_known_hosts_may_hold_markers_wildcards_and_a_second_choice_key(sshd, tmp_path):
    other, ecdsa = make_key(tmp_path / "other"), (sshd.folder / "host_key_ecdsa.pub").read_text()
    lines = f"@cert-authority * {other}\n@revoked * {other}\nnonsense\n[127.0.0.*]:{sshd.port} {ecdsa}"
    (tmp_path / "known").write_text(lines)
    log_in(sshd.host, sshd.options(known_hosts=tmp_path / "known"))


def test_a_refused_login_names_the_user_and_the_remedy(sshd, tmp_path):
    make_key(tmp_path / "stranger")
    with pytest.raises(EdgepackError, match=f"login as {sshd.user} was refused.*ssh-copy-id"):
        log_in(sshd.host, sshd.options(identity=tmp_path / "stranger"))
    with pytest.raises(EdgepackError, match=r"stranger\.pub cannot be read as a private"):
        log_in(sshd.host, sshd.options(identity=tmp_path / "stranger.pub"))
    with pytest.raises(EdgepackError, match="absent does not exist; check --identity"):
        log_in(sshd.host, sshd.options(identity=tmp_path / "absent"))


def test_a_closed_port_and_another_service_are_explained(sshd, capfd):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(EdgepackError, match=r"cannot reach 127\.0\.0\.1 port \d+: Connection refused"):
            log_in(host, sshd.options())
        ours.listen()
        threading.Thread(target=lambda: ours.accept()[0].close(), daemon=True).start()
        with pytest.raises(EdgepackError, match="running an SSH server"):
            log_in(host, sshd.options())
    assert "Traceback" not in capfd.readouterr().err


def test_scripts_survive_a_talkative_login_and_much_output(tmp_path):
    with openssh(tmp_path / "server") as server:
        public = (server.folder / "authorized_keys").read_text()
        (server.folder / "authorized_keys").write_text(
            f'command="printf Welcome; eval \\"$SSH_ORIGINAL_COMMAND\\"" {public}'
        )
        connection = Connection(server.host, server.options())
        finished = connection.run(
            "head -c 5000000 /dev/zero >&2; printf '%s\\n' 'a\\nb'; cat; exit 7", b"\0" * 5_000_000
        )
        connection.close()
    assert (finished.status, len(finished.stderr)) == (7, 5_000_000)
    assert finished.stdout == b"a\\nb\n" + b"\0" * 5_000_000
