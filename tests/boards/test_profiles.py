"""Profiles, the estimate, and choosing a profile from what a board says of itself."""

import json
import subprocess
import sys

import pytest

from edgepack.boards.probe import Probe
from edgepack.boards.sensors import local_conditions
from edgepack.formats.record import Conditions, suspicions
from edgepack.hardware.catalogue import board_names, list_boards, load_profile
from edgepack.hardware.cpuinfo import parse_cpuinfo
from edgepack.util.errors import EdgepackError
from edgepack.util.files import shipped_dir

FOUR = [0, 1, 2, 3]


def test_every_board_of_the_interface_has_a_profile():
    pis = {"pi3", "pi4", "pi5", "pi-zero2"}
    assert set(board_names()) == {"odroid", "odroid-little", "pi2", "host"} | pis | {
        f"{pi}-32bit" for pi in pis
    }
    assert [profile.name for profile in list_boards()] == board_names()
    small, big = load_profile("pi4-32bit"), load_profile("PI4")
    assert (small.isa, big.isa, small.cpu_part) == ("armv7", "aarch64", big.cpu_part)


def test_listing_boards_imports_nothing_heavy():
    script = """import sys
from edgepack.cli import app
app(["boards", "--json"], standalone_mode=False)
assert not {"torch", "tvm", "pandas", "matplotlib"} & set(sys.modules)"""
    listed = json.loads(
        subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    )
    assert [profile["name"] for profile in listed] == board_names()


def test_an_unknown_board_suggests_a_known_one():
    with pytest.raises(EdgepackError, match=r"unknown board 'odriod' \(did you mean odroid\?\)"):
        load_profile("odriod")


def test_a_profile_may_build_on_a_shipped_one(tmp_path):
    text = 'version = 2\r\nbase = "pi4"\r\nclock_ghz = 2\r\n[cost]\r\nmemory_gb_s = 9\r\n'
    (tmp_path / "fast.toml").write_bytes(text.encode("utf-8-sig"))
    fast = load_profile("fast.toml")
    assert (fast.name, fast.core, fast.clock_ghz, fast.cost.memory_gb_s) == ("fast", "cortex-a72", 2, 9)
    assert (fast.cost.source, fast.cost.error) == ("the profile fast.toml", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 3], "not valid"),
        (lambda text: "", "version: Field required"),
        (lambda text: text.replace("version = 2", "version = 3"), "version: Input should be 2"),
        (lambda text: text.replace("cores =", "coers ="), "coers: unknown key"),
        (lambda text: text.replace("cores = 4", "cores = true"), "cores: Input should be a valid integer"),
        (lambda text: text.replace("clock_ghz = 1.8", "clock_ghz = 1800"), "clock_ghz: Input should be less"),
        (lambda text: text.replace("clock_ghz = 1.8", "clock_ghz = nan"), "clock_ghz"),
        (lambda text: text.replace('"cortex-a72"', '"-plugin x"'), "core: String should match"),
        (lambda text: text + "#" * (1 << 20), "too large"),
        (lambda text: "a = " + "[" * 100_000, "not valid TOML"),
    ],
)
def test_a_damaged_profile_is_refused(change, message, tmp_path):
    (tmp_path / "mine.toml").write_text(change((shipped_dir("targets") / "pi4.toml").read_text()))
    with pytest.raises(EdgepackError, match=message):
        load_profile(tmp_path / "mine.toml")


@pytest.mark.parametrize(
    ("flags", "level"),
    [("sse2 avx2", "x86-64"), ("cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3 avx avx512f", "x86-64-v2")],
)
def test_an_x86_level_needs_all_of_its_flags(flags, level):
    assert parse_cpuinfo(f"processor : 0\nflags : {flags}\n").x86_level == level


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ("traffic_gb_s = 7.5", {}),
        ("traffic_gb_s = 15", {"memory_gb_s": 2, "memory_latency_ns": 0.5}),
        ("cycles_per_instruction = 2.482\ncycles_per_multiply_add = 2", {"cycle_scale": 2}),
        ("thread_traffic_gain = 1\nsync_us = 0", {"threaded_memory_gain": 4, "sync_us": 0}),
        ("thread_efficiency = 0", {"threaded_cycle_scale": 2.236}),
    ],
)
def test_a_version_1_coefficient_scales_the_figure_that_replaced_it(tmp_path, keys, changes):
    (tmp_path / "old.toml").write_text(f'version = 1\nbase = "pi4-32bit"\n[cost]\n{keys}')
    ours, shipped = load_profile("old.toml").cost, load_profile("pi4").cost
    for key, value in shipped.model_dump(exclude={"source", "error", "threaded_error"}).items():
        assert getattr(ours, key) == pytest.approx(value * changes.get(key, 1)), key
    assert ours.error == (None if changes else shipped.error)


@pytest.mark.parametrize(
    ("keys", "message"), [("traffic_gb_s = 0", "traffic_gb_s: Input"), ("memory_gb_s = 4", "unknown key")]
)
def test_a_version_1_cost_is_checked_as_it_was(tmp_path, keys, message):
    (tmp_path / "old.toml").write_text(f'version = 1\nbase = "pi4"\n[cost]\n{keys}')
    with pytest.raises(EdgepackError, match=message):
        load_profile("old.toml")


def probe(cpuinfo, machine, **sections):
    sections = {"cpuinfo": cpuinfo, "system": "Linux", "machine": machine} | sections
    return Probe.parse("".join(f"@{name}\n{text}\n" for name, text in sections.items()))


def cpuinfo(*parts, features="neon vfpv4"):
    return "".join(
        f"processor\t: {n}\nFeatures\t: {features}\nCPU part\t: {part:#x}\n\n" for n, part in enumerate(parts)
    )


@pytest.mark.parametrize(
    ("dump", "machine", "board", "cpus"),
    [
        ("odroid-xu4-linux4.14", "armv7l", "odroid", [4, 5, 6, 7]),
        ("odroid-xu4-linux5.4", "armv7l", "odroid", [4, 5, 6, 7]),
        ("pi-zero2-32bit", "armv7l", "pi-zero2-32bit", FOUR),
        ("pi1-armv6", "armv6l", None, None),
        ("pi2", "armv7l", "pi2", FOUR),
        ("pi3-32bit", "armv7l", "pi3-32bit", FOUR),
        ("pi3bplus-64bit", "aarch64", "pi3", FOUR),
        ("pi4-64bit", "aarch64", "pi4", FOUR),
        ("pi4-fedora", "aarch64", "pi4", FOUR),
        ("pi5", "aarch64", "pi5", FOUR),
    ],
)
def test_real_boards_get_their_profile_and_cores(dump, machine, board, cpus, shared_data):
    found = probe((shared_data / "cpuinfo" / f"{dump}.txt").read_text(), machine)
    if board is None:
        with pytest.raises(EdgepackError, match=r"no NEON.*ARMv6.*use a Pi 2"):
            found.choose(None)
    else:
        assert found.choose(None).name == board
        assert found.cluster(load_profile(board)) == cpus


def test_a_cluster_is_found_by_part_within_the_inherited_mask():
    xu4 = cpuinfo(0xC07, 0xC0F, 0xC07, 0xC0F)
    assert probe(xu4, "armv7l").cluster(load_profile("odroid-little")) == [0, 2]
    limited = probe(xu4, "armv7l", status="Cpus_allowed_list:\t0,2-3")
    assert limited.cluster(limited.choose(None)) == [3]
    with pytest.raises(EdgepackError, match=r"may use only CPUs \[0\]"):
        probe(xu4, "armv7l", status="Cpus_allowed_list:\t0").choose(load_profile("odroid"))


@pytest.mark.parametrize("model", ["Hardkernel Odroid XU4", "Hardkernel ODROID-XU4"])
def test_an_odroid_with_only_its_little_cores_is_no_pi(model):
    assert probe(cpuinfo(*[0xC07] * 4), "armv7l", model=model).choose(None).name == "odroid-little"
    both = cpuinfo(0xC07, 0xC0F)
    assert probe(both, "armv7l", model=model).choose(None).name == "odroid"
    assert (
        probe(both, "armv7l", model=model, status="Cpus_allowed_list:\t0").choose(None).name
        == "odroid-little"
    )


def test_the_model_and_the_system_decide_among_profiles_of_one_core():
    a53 = cpuinfo(*[0xD03] * 4, features="fp asimd")
    assert probe(a53, "aarch64", model="Raspberry Pi Zero 2 W Rev 1.0\0").choose(None).name == "pi-zero2"
    mixed = probe(a53, "aarch64", elf_class="  1")
    assert mixed.choose(None).name == "pi3-32bit"
    # A static 64-bit program needs only the 64-bit kernel.
    assert mixed.choose(load_profile("pi3")).name == "pi3"


@pytest.mark.parametrize(
    ("found", "board", "message"),
    [
        (probe(cpuinfo(0xD08, features="asimd"), "aarch64"), "pi5", "for cortex-a76 cores.*use --board pi4$"),
        (probe(cpuinfo(0xD08), "armv7l"), "pi4", "kernel is armv7l; use --board pi4-32bit"),
        (probe(cpuinfo(0xB76, features="vfp"), "armv6l"), "pi2", "no NEON"),
        (probe(cpuinfo(0xD04), "armv7l"), None, "no shipped profile.*cortex-a35.*write a profile"),
        (probe("", "arm64", system="Darwin"), "pi4", "needs Linux"),
        (probe(cpuinfo(0xC07), "armv7l", missing="sha256sum"), "pi2", "lacks sha256sum"),
    ],
)
def test_a_mismatch_is_refused_with_the_remedy(found, board, message):
    with pytest.raises(EdgepackError, match=message):
        found.choose(board and load_profile(board))


def test_a_model_too_large_for_the_memory_is_refused():
    found = probe(cpuinfo(0xC07), "armv7l", meminfo="MemTotal: 440000 kB\nMemAvailable: 307200 kB")
    found.check_memory(200 << 20)
    with pytest.raises(EdgepackError, match=r"300 MiB are available.*compress"):
        found.check_memory(550 << 20)


def test_sensors_are_read_and_missing_ones_are_unknown(tmp_path, monkeypatch):
    assert local_conditions(0, str(tmp_path)).temperature_c is None
    files = {
        "class/thermal/thermal_zone0/temp": "61000",
        "class/thermal/thermal_zone1/temp": "83500",
        "class/thermal/cooling_device0/type": "pwm-fan",
        "class/thermal/cooling_device0/cur_state": "3",
        "class/thermal/cooling_device1/type": "cpufreq-cpu4",
        "class/thermal/cooling_device1/cur_state": "0",
        "class/hwmon/hwmon1/name": "rpi_volt",
        "class/hwmon/hwmon1/in0_lcrit_alarm": "1",
        "devices/system/cpu/cpu4/cpufreq/scaling_governor": "ondemand",
        "devices/system/cpu/cpu4/cpufreq/scaling_cur_freq": "1400000",
        "devices/system/cpu/cpu4/cpufreq/scaling_max_freq": "1800000",
        "vcgencmd": "#!/bin/sh\n[ $1 = get_throttled ] && echo throttled=0x50005 ||\n"
        'echo "frequency(48)=600000000"',
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "vcgencmd").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert local_conditions(4, str(tmp_path)) == Conditions(
        temperature_c=83.5,
        governor="ondemand",
        clock_mhz=600,
        top_clock_mhz=1800,
        throttle_word=0x50005,
        under_voltage=True,
        thermal_limit=False,
    )


STEADY = [10, 10.1, 9.9] * 3


@pytest.mark.parametrize(
    ("samples", "before", "after", "reason"),
    [
        (STEADY, {}, {}, None),
        (STEADY, {"throttle_word": 0x50000}, {"throttle_word": 0x50000}, None),
        (STEADY, {}, {"throttle_word": 0x50005}, "under-voltage and throttling"),
        (STEADY, {"throttle_word": 0}, {"throttle_word": 0x80000}, "soft temperature limit"),
        (STEADY, {"temperature_c": 60}, {"temperature_c": 84}, "84 °C"),
        (STEADY, {}, {"thermal_limit": True}, "held the clock down"),
        ([10, 10, 10, 11, 11, 11, 12, 12, 12], {}, {}, "rose by 20%"),
        ([10, 15, 10] * 3, {}, {}, "something else may be running"),
    ],
)
def test_doubtful_runs_are_flagged(samples, before, after, reason):
    found = suspicions(samples, Conditions(**before), Conditions(**after))
    assert [reason in text for text in found] == [True] if reason else not found
