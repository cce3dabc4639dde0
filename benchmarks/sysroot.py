"""Debian's ARM Python and C libraries, unpacked into the cache, and dressed as a board for `qemu -L`."""

import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from edgepack.hardware.profile import Profile
from edgepack.util.digests import digest
from edgepack.util.errors import EdgepackError
from edgepack.util.files import StrPath, cache_dir, write_atomic
from edgepack.util.progress import step

_DEBIAN_NAMES = {"aarch64": "arm64", "armv7": "armhf"}
_DEBIAN_PACKAGES = ["python3", "libstdc++6", "libgomp1", "libxnnpack0", "python3-numpy"]


def call(*command: StrPath, env: dict[str, str] | None = None, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise EdgepackError(f"cannot start {command[0]}: {error.strerror}; install it") from error
    if done.returncode != 0:
        raise EdgepackError(f"{command[0]} failed with status {done.returncode}:\n{done.stderr[-2000:]}")
    return done.stdout


def kept_at(key: str) -> Path:
    return cache_dir("peers") / "results" / f"{key}.txt"


def kept(key: str) -> str | None:
    return path.read_text() if (path := kept_at(key)).exists() else None


def remembered(key: str, compute: Callable[[], str]) -> str:
    """Text from the cache, where it is put once it is computed, so that a run resumes."""
    if not (path := kept_at(key)).exists():
        write_atomic(path, compute())
    return path.read_text()


def made_once(name: str, fill: Callable[[Path], None]) -> Path:
    """A folder in the cache, which appears only once `fill` has succeeded."""
    folder = cache_dir("peers") / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            unfinished = folder.with_name(f"{name}.unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            with step(f"Preparing {folder}"):
                fill(unfinished)
            unfinished.rename(folder)
    return folder


def debian_root(isa: str) -> Path:
    """Needs a Debian host's apt sources, but no root, and changes nothing on the system."""
    architecture = _DEBIAN_NAMES[isa]

    def fill(root: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            state = Path(name)
            (state / "lists/partial").mkdir(parents=True)
            (state / "archives/partial").mkdir(parents=True)
            (state / "status").touch()
            settings = {
                "APT::Architecture": architecture,
                "APT::Architectures": architecture,
                "Dir::State": state,
                "Dir::State::status": state / "status",
                "Dir::Cache": state,
                "Dir::Cache::archives": state / "archives",
                "Debug::NoLocking": "true",
            }
            apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
            call(*apt, "update")
            call(*apt, "install", "--download-only", "--no-install-recommends", *_DEBIAN_PACKAGES)
            for package in (state / "archives").glob("*.deb"):
                call("dpkg", "-x", package, root)
        # Installing would have put NumPy's linear algebra on the library path.
        for library in [*root.glob("usr/lib/*/blas/*"), *root.glob("usr/lib/*/lapack/*")]:
            (library.parents[1] / library.name).symlink_to(library.relative_to(library.parents[1]))

    return made_once(f"debian-{architecture}-{digest(*_DEBIAN_PACKAGES)}", fill)


def board_prefix(profile: Profile, prefix: Path) -> None:
    """Fill `prefix` with the libraries and with the board's description of its CPUs."""
    root = debian_root(profile.isa)
    (prefix / "usr").symlink_to(root / "usr")
    (prefix / "lib").symlink_to(root / "lib" if (root / "lib").exists() else root / "usr/lib")
    for name, text in cpu_files(profile).items():
        (prefix / name).parent.mkdir(parents=True, exist_ok=True)
        (prefix / name).write_text(text + "\n")


def cpu_files(profile: Profile) -> dict[str, str]:
    """QEMU falls back to the host's files, from which the peers would choose the wrong kernels and tiles."""
    cpus = range(profile.cores)
    everyone = f"{2**profile.cores - 1:x}"
    files = {f"sys/devices/system/cpu/{name}": f"0-{cpus[-1]}" for name in ("possible", "present", "online")}
    files["sys/devices/system/cpu/kernel_max"] = "255"
    architecture = 7 if profile.isa == "armv7" else 8
    files["proc/cpuinfo"] = "\n".join(
        f"processor\t: {cpu}\nCPU implementer\t: 0x41\nCPU architecture: {architecture}\n"
        f"CPU variant\t: 0x0\nCPU part\t: {profile.cpu_part:#05x}\nCPU revision\t: 0\n"
        for cpu in cpus
    )
    has_l3 = profile.llc_bytes > profile.l2_bytes
    for cpu in cpus:
        own = f"{1 << cpu:x}"
        folder = f"sys/devices/system/cpu/cpu{cpu}"
        files[f"{folder}/topology/thread_siblings"] = own
        files[f"{folder}/topology/thread_siblings_list"] = str(cpu)
        for name in ("core_siblings_list", "package_cpus_list", "cluster_cpus_list"):
            files[f"{folder}/topology/{name}"] = f"0-{cpus[-1]}"
        for name in ("cpuinfo_max_freq", "cpuinfo_min_freq"):
            files[f"{folder}/cpufreq/{name}"] = "1000000"  # only tells clusters apart
        files[f"{folder}/regs/identification/midr_el1"] = f"{0x410F0000 | profile.cpu_part << 4:#018x}"
        caches = [
            (1, "Data", profile.l1_bytes, own),
            (1, "Instruction", profile.l1_bytes, own),
            (2, "Unified", profile.l2_bytes, own if has_l3 else everyone),
            # Level 0 hides the host's third level.
            (3, "Unified", profile.llc_bytes, everyone) if has_l3 else (0, "Instruction", 0, own),
        ]
        for index, (level, kind, size, shared) in enumerate(caches):
            facts = {"level": level, "type": kind, "size": f"{size // 1024}K", "shared_cpu_map": shared}
            files |= {f"{folder}/cache/index{index}/{key}": str(value) for key, value in facts.items()}
    return files
