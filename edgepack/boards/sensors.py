"""Read a board's temperature, governor and throttling, without root and without changing anything."""

import re
import subprocess

from edgepack.boards.probe import split_sections
from edgepack.formats.record import Conditions
from edgepack.hardware.profile import Profile


def sensor_script(cpu: int, sys_root: str = "/sys") -> str:
    policy = f"{sys_root}/devices/system/cpu/cpu{cpu}/cpufreq"
    return f"""
echo @temperatures; cat {sys_root}/class/thermal/thermal_zone*/temp
echo @governor; cat {policy}/scaling_governor
echo @khz; cat {policy}/scaling_cur_freq
echo @top_khz; cat {policy}/scaling_max_freq
echo @cooling
for device in {sys_root}/class/thermal/cooling_device*; do
    case $(cat $device/type) in *cpufreq*) cat $device/cur_state;; esac
done
echo @low_voltage
for monitor in {sys_root}/class/hwmon/hwmon*; do
    [ "$(cat $monitor/name)" = rpi_volt ] && cat $monitor/in0_lcrit_alarm
done
echo @throttled; vcgencmd get_throttled
echo @firmware_clock; vcgencmd measure_clock arm
"""


def parse_conditions(output: str) -> Conditions:
    """Parse the sensor script's output. A missing sensor gives None, which means unknown and not fine."""
    sections = split_sections(output)

    def highest(name: str) -> int | None:
        return max(map(int, re.findall(r"^-?\d+$", sections.get(name, ""), re.MULTILINE)), default=None)

    millidegrees, khz, top_khz = highest("temperatures"), highest("khz"), highest("top_khz")
    cooling, low_voltage = highest("cooling"), highest("low_voltage")
    word = re.search(r"throttled=(0x[0-9a-f]+)", sections.get("throttled", ""))
    # On a Pi the kernel shows the clock that it asked for; only the firmware knows the one that runs.
    hz = re.search(r"frequency\(\d+\)=(\d+)", sections.get("firmware_clock", ""))
    return Conditions(
        temperature_c=None if millidegrees is None else millidegrees / 1e3,
        governor=sections.get("governor") or None,
        clock_mhz=int(hz[1]) / 1e6 if hz else khz and khz / 1e3,
        top_clock_mhz=top_khz and top_khz / 1e3,
        throttle_word=int(word[1], 16) if word else None,
        under_voltage=None if low_voltage is None else low_voltage > 0,
        thermal_limit=None if cooling is None else cooling > 0,
    )


def local_conditions(cpu: int, sys_root: str = "/sys") -> Conditions:
    script = sensor_script(cpu, sys_root)
    return parse_conditions(subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout)


def low_clock(clock_mhz: float | None, conditions: Conditions | None, profile: Profile) -> str | None:
    """Return why a run at this clock is no measure of the board, or None if the clock is high enough."""
    state = conditions or Conditions()
    top_mhz = state.top_clock_mhz or 1e3 * profile.clock_ghz
    # An x86's highest clock is a boost, which few loads reach.
    if not clock_mhz or clock_mhz >= (0.5 if profile.isa == "x86_64" else 0.9) * top_mhz:
        return None
    governor = f", under the governor {state.governor}" if state.governor else ""
    return f"the cores ran at {clock_mhz:.0f} of their {top_mhz:.0f} MHz{governor}"
