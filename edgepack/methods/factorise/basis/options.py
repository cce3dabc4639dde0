"""The filter-basis method's settings."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from edgepack.methods.core.options import SearchOptions, setting, whole


@dataclass(frozen=True)
class BasisOptions(SearchOptions):
    basis_size: int | None = setting(None, "N", "This many filters in every basis.", whole(1, 10**5))
    splits: int | Literal["optimal", "search"] = setting(
        "optimal",
        "N|optimal|search",
        "Pieces a filter is cut into.",
        (
            lambda n: n in ("optimal", "search") or (type(n) is int and n > 0),
            "optimal, search, or a count from 1 up",
        ),
    )
    """`optimal` stores the fewest weights for a given basis size. `search` also tries fewer splits."""
    share: Literal["none", "block", "stage", "network"] = setting("none", None, "Which layers share one.")
    gamma: float = setting(
        0.0, "F", "The joint loss's pull to the original.", (lambda x: 0 <= x < inf, "0 or more")
    )
