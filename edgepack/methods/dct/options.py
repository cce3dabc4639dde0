"""Declare the DCT method's settings."""

from dataclasses import dataclass
from math import inf

from edgepack.methods.core.options import CalibratedOptions, setting, whole
from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class DctOptions(CalibratedOptions):
    """With `plain`, each coefficient is rounded on its own, as the paper does."""

    ratio: float | None = setting(
        None, "R", "How many times smaller the file is than the float32 parameters."
    )
    centres: int = setting(0, "K", "Cluster centres that kernels share.", whole(0, 256))
    density: float | None = setting(
        None,
        "F",
        "The share of a 3x3 layer's coefficients that may remain.",
        (lambda x: 0 < x <= 1, "a share above 0 and at most 1, such as 0.03"),
    )
    shrink: float = setting(
        0.0,
        "F",
        "The threshold, in steps; more is sparser.",
        (lambda x: 0 <= x <= 8, "a number of steps from 0 to 8"),
    )
    """This is the paper's lambda / 2. Rounding alone drops all under half a step."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ratio is not None and not 1 < self.ratio < inf:
            hint = f"{1 / self.ratio:g} for {self.ratio:.0%} of the size" if 0 < self.ratio < 1 else "10"
            raise EdgepackError(f"--ratio is {self.ratio:g}; give how many times smaller, such as {hint}")
