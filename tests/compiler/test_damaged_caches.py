"""A cache may only ever cost time: whatever is damaged in one, a build gives the same program."""

import hashlib
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import edgepack
from edgepack.boards import debian_qemu
from edgepack.compiler import link
from edgepack.hardware.catalogue import load_profile
from edgepack.models import hub
from edgepack.runtime import zig
from edgepack.util.cache import seal
from edgepack.util.files import cache_dir

DAMAGE = {
    "emptied": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
    "one bit": lambda content: content[:9] + bytes([content[9] ^ 1]) + content[10:],
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """With a copy of the runtime's objects, which take seconds to compile."""
    sources = [*link.PROGRAM_SOURCES, "memset.c"]
    (tmp_path / "cache/runtime").mkdir(parents=True)
    for path in link.runtime_objects(sources, zig.target_flags(load_profile("host").isa)):
        seal(Path(shutil.copy(path, tmp_path / "cache/runtime")))
    monkeypatch.setenv("EDGEPACK_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def program():
    torch.manual_seed(0)
    settings = {"shape": (1, 3, 8, 8), "library": False, "check": False}
    return edgepack.build(nn.Conv2d(3, 8, 3), "host", "out", **settings).program.read_bytes()


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("files", ["kernels/*.o", "kernels/*.json", "kernels/*.sha256", "runtime/cpus-*.o"])
def test_a_damaged_object_is_made_again(files, damage):
    first = program()
    whole = {path: path.read_bytes() for path in Path("cache").glob(files)}
    for path, content in whole.items():
        path.write_bytes(DAMAGE[damage](content))
    assert program() == first
    assert whole and whole == {path: path.read_bytes() for path in whole}


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch):
    first = program()
    Path("file").touch()
    monkeypatch.setenv("EDGEPACK_CACHE", "file/cache")
    assert program() == first


@pytest.mark.slow
def test_a_damaged_c_library_in_zigs_cache_is_built_again(monkeypatch, tmp_path):
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path / "zig"))
    monkeypatch.setattr(link, "warm_up", lambda *_: None)
    first = program()
    for home, damage in ((tmp_path / "zig", "emptied"), (cache_dir("zig") / "current", "one bit")):
        (path,) = (each.with_suffix("") for each in home.glob("o/*/crt1.o.sha256"))
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
        assert program() == first
    assert len([path for path in cache_dir("zig").iterdir() if path.is_dir() and not path.is_symlink()]) == 1


def test_a_damaged_qemu_counts_as_not_fetched():
    folder = debian_qemu._folder()
    files = [folder / "lib/x/ld-linux-x.so", folder / "usr/bin/qemu-arm"]
    for path in files:
        path.parent.mkdir(parents=True)
        path.write_text("whole")
    seal(*files)
    files[1].write_text("")
    assert debian_qemu.command("qemu-arm") is None
    files[1].write_text("whole")
    assert debian_qemu.command("qemu-arm")[-1] == str(files[1])


@pytest.mark.parametrize("is_large", [False, True])
def test_a_damaged_download_is_fetched_again(is_large, monkeypatch):
    name = hashlib.sha256(b"whole").hexdigest()
    if not is_large:
        name = subprocess.check_output(["git", "hash-object", "--stdin"], input="whole", text=True).strip()
    Path(name).write_text("whole")
    Path("file").symlink_to(name)
    forced = []
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: "file")
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *_, **k: forced.append(k["force_download"]) or "new"
    )
    assert hub.fetch("a/b", "file") == Path("file")
    Path(name).write_text("whale")
    assert hub.fetch("a/b", "file") == Path("new") and forced == [True]
