"""Version 1 of a profile's `[cost]`, brought to today's.

Its keys were regression coefficients, which meant something only beside each other: a Pi 4 that reads 4 GB/s
had 7.5. So each is taken as a ratio to the nearest shipped profile of that version, and scales that board's
physical figure. A copy of a shipped table gives exactly the board's present one.
"""

import math
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field

from edgepack.hardware.pipeline import core_table
from edgepack.hardware.profile import STRICT, Profile


class OldCost(BaseModel):
    model_config = STRICT

    cycles_per_multiply_add: float | None = Field(default=None, gt=0)
    cycles_per_instruction: float = Field(gt=0)
    traffic_gb_s: float = Field(gt=0)
    thread_efficiency: float = Field(default=0.8, ge=0, le=1)
    thread_traffic_gain: float = Field(default=0.0, ge=0, le=1)
    sync_us: float = Field(default=3.0, ge=0)
    source: str = ""
    error: float | None = Field(default=None, ge=0)
    threaded_error: float | None = Field(default=None, ge=0)

    def rates(self) -> list[float]:
        """Return the cycles, one thread's traffic, what four threads gain in each, and their sync time."""
        cycles = self.cycles_per_instruction + (self.cycles_per_multiply_add or self.cycles_per_instruction)
        gains = (1 + 3 * gain for gain in (self.thread_efficiency, self.thread_traffic_gain))
        return [cycles, self.traffic_gb_s, *gains, self.sync_us]


SHIPPED = {
    name: dict(zip(OldCost.model_fields, values, strict=False))
    for name, values in {
        "odroid": (1.857, 2.048, 6.9, 0.516, 0.2),
        "odroid-little": (5.453, 3.927, 0.96, 1.0, 0.091),
        "pi2": (5.453, 3.927, 1.275, 1.0, 0.091),
        "pi3": (1.0, 0.349, 2.821, 0.765, 0.0),
        "pi-zero2": (1.0, 0.994, 2.325, 1.0, 0.0),
        "pi4": (1.0, 1.241, 7.5, 0.412, 0.0),
        "pi5": (0.5, 0.47, 16.8, 0.38, 0.0),
        "host": (None, 0.4, 20.0),
    }.items()
}


def converted(old: OldCost, core: str, base: str | None, load: Callable[[str], Profile]) -> dict[str, Any]:
    """Return today's `[cost]` keys. `base` names the profile in `SHIPPED` that this one builds on, if any."""

    def ratios(name: str) -> list[float]:
        shipped = OldCost.model_validate(SHIPPED[name])
        return [a / b for a, b in zip(old.rates(), shipped.rates(), strict=True)]

    alike = [name for name in SHIPPED if name != "host" and core_table(load(name).core) is core_table(core)]
    nearest = base or min(alike, key=lambda name: sum(abs(math.log(ratio)) for ratio in ratios(name)[:2]))
    cost = load(nearest).cost
    cycles, traffic, efficiency, traffic_gain, sync = ratios(nearest)
    if set(ratios(nearest)) == {1}:
        return cost.model_dump()
    return cost.model_dump() | {
        "cycle_scale": cost.cycle_scale * cycles,
        "threaded_cycle_scale": cost.threaded_cycle_scale / efficiency,
        "memory_gb_s": cost.memory_gb_s * traffic,
        "threaded_memory_gain": cost.threaded_memory_gain * traffic_gain,
        "memory_latency_ns": cost.memory_latency_ns / traffic,
        "sync_us": cost.sync_us * sync,
        "source": f"{old.source}, as a ratio to {nearest}",
        "error": None,
        "threaded_error": None,
    }
