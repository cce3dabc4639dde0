"""The DCT method's settings. Free of torch, so that the command line can show them."""

import math
from dataclasses import dataclass

from edgepack.training.recipe import require_count
from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class DctOptions:
    ratio: float | None = None
    """The file is at least this many times smaller than the model's parameters as float32."""
    centres: int = 0
    """The paper's K: cluster centres that all layers' kernels share."""
    shrink: float = 0.0
    """The paper's threshold lambda / 2, in quantisation steps. Rounding alone drops all under half a step."""
    plain: bool = False
    """Round each coefficient on its own, as the paper does."""
    samples: int = 512

    def __post_init__(self) -> None:
        if self.ratio is not None and not 1 < self.ratio < math.inf:
            hint = f"{1 / self.ratio:g} for {self.ratio:.0%} of the size" if 0 < self.ratio < 1 else "10"
            raise EdgepackError(f"--ratio is {self.ratio:g}; give how many times smaller, such as {hint}")
        if not 0 <= self.shrink <= 8:
            raise EdgepackError(f"--shrink is {self.shrink:g}; give a number of steps from 0 to 8")
        require_count("centres", self.centres, 0, 256)
        require_count("samples", self.samples, 2, 10**6)
