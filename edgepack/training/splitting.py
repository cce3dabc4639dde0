"""Fitting a training step into memory: by splitting its batch where that changes nothing, or recomputing."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch

from edgepack.training.recomputing import Footprint
from edgepack.util import memory

_MOST_BUDGETS = 8
"""Of activations in a recomputed pass. The time that it takes grows with their square."""
_FEWEST_TOGETHER = 16
"""Examples that give a batch norm steady statistics."""
_INPUTS_SHARE = 1 / 8
_GPU_SHARE = 0.6


@dataclass(frozen=True)
class Split:
    """How many examples are read at once, and how many of those take a pass together."""

    read: int
    together: int
    budget: int | None
    """The bytes of activations to hold, if the others have to be recomputed."""

    @classmethod
    def of(
        cls, batch: int, each: Footprint, input_bytes: int, is_coupled: bool, device: torch.device
    ) -> "Split":
        """`is_coupled` says that an example's loss depends on the others, as it does through a batch norm."""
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
        """Near-equal parts of so many examples that were read."""
        parts = np.array_split(np.arange(count), ceil(count / self.together))
        return [slice(part[0], part[-1] + 1) for part in parts]
