"""The low-rank method's settings. Free of torch, so that the command line can show them."""

from dataclasses import dataclass
from typing import Literal

from edgepack.training.recipe import require_choice, require_count
from edgepack.util.errors import EdgepackError

Search = Literal["uniform", "map", "model", "inf"]
Curve = Literal["output", "weight", "pca", "measured", "combined"]
Form = Literal["auto", "spatial", "channel", "best", "all"]


@dataclass(frozen=True)
class LowRankOptions:
    accuracy: float | Literal["lossless"] | None = None
    """In place of a budget: the cheapest model that scores this much, or as much as the original."""
    tolerance: float = 0.01
    """How far short of `accuracy` the true score may fall: in top-1, tens of dB, or a metric's share."""
    search: Search = "model"
    curve: Curve | None = None
    """By default `output` where the factorisation is data-aware, else `pca`, or `weight` to compare forms."""
    form: Form = "auto"
    """`best` lets the search choose between spatial and channel; `all`, as a budget of time, adds a basis."""
    plain: bool = False
    """Factorise as the paper does, from the weights alone."""
    rank_step: int = 4
    candidates: int = 20
    """How many of ENC-Model's best ENC-Inf tries."""
    samples: int = 512
    """How many examples calibrate the factors, and how many others judge ranks."""

    def __post_init__(self) -> None:
        require_choice("search", self.search, Search)
        require_choice("form", self.form, Form)
        if self.curve is not None:
            require_choice("curve", self.curve, Curve)
        for name, low, high in (("rank_step", 1, 1024), ("candidates", 1, 200), ("samples", 2, 10**6)):
            require_count(name, getattr(self, name), low, high)
        if not 0 < self.tolerance <= 0.2:
            raise EdgepackError(
                f"--tolerance is {self.tolerance:g}; give a share above 0 and at most 0.2, "
                "such as 0.02 for 2 points"
            )
        if isinstance(self.accuracy, str) and self.accuracy != "lossless":
            raise EdgepackError(f"--accuracy is {self.accuracy!r}; give a share such as 0.9, or lossless")
