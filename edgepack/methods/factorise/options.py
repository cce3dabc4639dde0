"""Declare the settings of the low-rank and the filter-basis methods."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from edgepack.methods.core.options import SearchOptions, setting, whole


@dataclass(frozen=True)
class LowRankOptions(SearchOptions):
    search: Literal["uniform", "map", "model", "inf"] = setting("model", None, "How ranks are chosen.")
    curve: Literal["output", "weight", "pca", "measured", "combined"] | None = setting(
        None, None, "What ranks are judged by.", shown="output, or pca with --plain"
    )
    """By default it is `output` with examples, else `pca`, or `weight` to compare forms."""
    form: Literal["auto", "spatial", "channel", "tucker", "best", "all"] = setting(
        "auto", None, "How convolutions are split."
    )
    """`best` lets the search choose between spatial and channel; `all`, as a time does, among every form."""
    candidates: int = setting(20, "N", "How many of the best choices --search inf tries.", whole(1, 200))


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
