"""The low-rank method's settings."""

from dataclasses import dataclass
from typing import Literal

from edgepack.methods.core.options import SearchOptions, setting, whole


@dataclass(frozen=True)
class LowRankOptions(SearchOptions):
    search: Literal["uniform", "map", "model", "inf"] = setting("model", None, "How ranks are chosen.")
    curve: Literal["output", "weight", "pca", "measured", "combined"] | None = setting(
        None, None, "What ranks are judged by.", shown="output, or pca with --plain"
    )
    """By default `output` where the factorisation is data-aware, else `pca`, or `weight` to compare forms."""
    form: Literal["auto", "spatial", "channel", "tucker", "best", "all"] = setting(
        "auto", None, "How convolutions are split."
    )
    """`best` lets the search choose between spatial and channel; `all`, as a time does, among every form."""
    candidates: int = setting(20, "N", "How many of the best choices --search inf tries.", whole(1, 200))
