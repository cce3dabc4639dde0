"""The filter-basis method's settings. Free of torch, so that the command line can show them."""

import math
from dataclasses import dataclass
from typing import Literal

from edgepack.training.recipe import require_choice, require_count
from edgepack.util.errors import EdgepackError

Sharing = Literal["none", "block", "stage", "network"]
Splits = int | Literal["optimal", "search"]


@dataclass(frozen=True)
class BasisOptions:
    basis_size: int | None = None
    """In place of a budget: this many filters in every basis."""
    splits: Splits = "optimal"
    """`optimal` stores the fewest weights for a given basis size. `search` also tries fewer splits."""
    share: Sharing = "none"
    gamma: float = 0.0
    """The weight, in fine-tuning, of each layer's relative squared distance from its original."""
    plain: bool = False
    """Start from the SVD of the weights alone."""
    rank_step: int = 4
    samples: int = 512

    def __post_init__(self) -> None:
        require_choice("share", self.share, Sharing)
        if self.splits not in ("optimal", "search") and not (type(self.splits) is int and self.splits > 0):
            raise EdgepackError(f"--splits is {self.splits!r}; give optimal, search, or a count from 1 up")
        if not 0 <= self.gamma < math.inf:
            raise EdgepackError(f"--gamma is {self.gamma}; give 0 or more")
        for name, low, high in (("basis_size", 1, 10**5), ("rank_step", 1, 1024), ("samples", 2, 10**6)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), low, high)
