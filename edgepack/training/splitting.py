"""Fit a training step into memory, by splitting its batch where that changes nothing, or by recomputing."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

from edgepack.training.recomputing import Footprint
from edgepack.util import memory

_MOST_BUDGETS = 8
"""A recomputed pass has at most this many budgets of activations, since its time grows with their square."""
_FEWEST_TOGETHER = 16
"""This many examples give a batch norm steady statistics."""
_INPUTS_SHARE = 1 / 8
_GPU_SHARE = 0.6


@dataclass(frozen=True)
class Split:
    """A split says how many examples are read at once, and how many of those take a pass together."""

    read: int
    together: int
    budget: int | None
    """If activations have to be recomputed, this many bytes of them are held."""

    @classmethod
    def of(
        cls, batch: int, each: Footprint, input_bytes: int, is_coupled: bool, device: torch.device
    ) -> "Split":
        """Plan a batch. `is_coupled` says that examples affect each other, as through a batch norm."""
        if device.type == "cuda":
            budget = memory.budget(int(_GPU_SHARE * torch.cuda.get_device_properties(device).total_memory))
        else:
            budget = memory.budget()
        fewest = 2 if is_coupled else 1
        if device.type == "cpu" and fewest * each.least > memory.machine_bytes():
            raise memory.out_of_memory(f"a training step needs {fewest * each.least / 1e9:.0f} GB or more")
        held = int(budget / each.whole)
        recomputed = int(min(budget / each.least, _MOST_BUDGETS * budget / each.whole))
        if is_coupled:
            together = batch if recomputed >= batch else max(held, min(recomputed, _FEWEST_TOGETHER))
        else:
            together = held
        # Equal parts of at most three have at least the two examples that a batch norm needs.
        together = min(max(together, 3 if is_coupled else 1), batch)
        read = max(int(_INPUTS_SHARE * budget / input_bytes) // together, 1) * together
        return cls(read, together, budget if together > held else None)

    def reads(self, indices: np.ndarray) -> list[np.ndarray]:
        return np.array_split(indices, ceil(len(indices) / self.read))

    def passes(self, count: int) -> list[slice]:
        """Return slices that cut `count` examples into near-equal passes."""
        parts = np.array_split(np.arange(count), ceil(count / self.together))
        return [slice(part[0], part[-1] + 1) for part in parts]
