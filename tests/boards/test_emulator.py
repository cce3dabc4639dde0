"""Getting a QEMU that counts, from a mirror of our own that packages the system's."""

import hashlib
import io
import platform
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from edgepack.boards import debian_qemu, emulator
from edgepack.hardware.catalogue import load_profile
from edgepack.util.errors import EdgepackError


def package(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", dereference=True) as archive:
        for name, source in files.items():
            archive.add(source, name)
    members = {"debian-binary": b"2.0\n", "control.tar": b"odd", "data.tar": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(content):<10}`\n".encode() + content + b"\n" * (len(content) % 2)
        for name, content in members.items()
    )


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The package's file. The PATH has only a QEMU that lists a Cortex-A72 and takes no plugin."""
    qemu = emulator.find_qemu(load_profile("pi4"))[-3]
    if Path(qemu).is_relative_to(debian_qemu.cache_dir("qemu")):
        pytest.skip("needs a system QEMU that takes plugins, to package")
    loader = next(word for word in subprocess.getoutput(f"ldd {qemu}").split() if "/ld-linux-" in word)
    content = package({"./usr/bin/qemu-aarch64": qemu, f"./lib/any/{Path(loader).name}": loader})
    name = f"qemu_{'amd64' if platform.machine() == 'x86_64' else 'arm64'}.deb"
    (tmp_path / name).write_bytes(content)
    (tmp_path / "pins.txt").write_text(f"{hashlib.sha256(content).hexdigest()} {name}\n")
    (tmp_path / "qemu-aarch64").write_text(f"#!{shutil.which('sh')}\necho cortex-a72\n")
    (tmp_path / "qemu-aarch64").chmod(0o755)
    monkeypatch.setattr(debian_qemu, "PACKAGES", tmp_path / "pins.txt")
    monkeypatch.setattr(debian_qemu, "MIRRORS", ((tmp_path / "retired").as_uri(), tmp_path.as_uri()))
    monkeypatch.setattr(debian_qemu, "cache_dir", lambda _: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path / name


@pytest.mark.parametrize(("board", "cause"), [("pi4", "takes our plugin"), ("pi5", "has no cortex-a76")])
def test_an_unfit_qemu_is_named_and_then_replaced(mirror, board, cause):
    profile = load_profile(board)
    with pytest.raises(EdgepackError, match=f"{cause}.*run `edgepack doctor`"):
        emulator.plugin_options(profile, mirror.with_name("out"), [])
    assert emulator.provide(board).endswith("/usr/bin/qemu-aarch64")
    assert emulator.plugin_options(profile, mirror.with_name("out"), [])[0] == "-plugin"
    with pytest.raises(EdgepackError, match="has no core cortex-z1; correct the qemu_cpu"):
        emulator.find_qemu(profile.model_copy(update={"qemu_cpu": "cortex-z1"}))


def test_a_changed_package_is_refused_and_nothing_is_kept(mirror):
    mirror.write_bytes(mirror.read_bytes() + b"\n")
    with pytest.raises(EdgepackError, match="its checksum is wrong"):
        emulator.provide("pi4")
    assert debian_qemu.command("qemu-aarch64") is None
