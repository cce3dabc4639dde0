"""The binary method's settings. Free of torch, so that the command line can show them."""

import math
from dataclasses import dataclass
from typing import Literal

from edgepack.training.recipe import require_choice
from edgepack.util.errors import EdgepackError

Criterion = Literal["gates", "msf-layerwise", "msf-cascade", "scratch"]


@dataclass(frozen=True)
class BinaryOptions:
    prune: float | None = None
    """The share of the binary filters to remove, at least."""
    alpha: float | None = None
    """In place of a target: the gate loss's price of one binary weight. The gates then decide how many go."""
    criterion: Criterion = "gates"
    beta: float = 1.0
    """The weight of distillation in the gate loss."""
    gate_epochs: float = 0.25
    """For each layer."""
    retrain_epochs: float = 1.0
    """For each layer."""
    filter_step: int = 16
    """Layers keep a multiple of this many filters, which is what the packed kernels' cost falls by."""
    plain: bool = False
    """Convert or prune a trained model even though no training follows to win its accuracy back."""

    def __post_init__(self) -> None:
        require_choice("criterion", self.criterion, Criterion)
        step = self.filter_step
        for name, valid, rule in (
            ("prune", self.prune is None or 0 <= self.prune < 1, "the share to remove, such as 0.3 for 30%"),
            ("alpha", self.alpha is None or 0 < self.alpha < math.inf, "a number above 0, such as 1e-7"),
            ("beta", 0 <= self.beta < math.inf, "0 or more"),
            ("gate_epochs", 0 < self.gate_epochs <= 10_000, "a number above 0 and at most 10000"),
            ("retrain_epochs", 0 <= self.retrain_epochs <= 10_000, "a number from 0 to 10000"),
            ("filter_step", isinstance(step, int) and 1 <= step <= 1024, "a whole number from 1 to 1024"),
        ):
            if not valid:
                raise EdgepackError(f"--{name.replace('_', '-')} is {getattr(self, name)}; give {rule}")
        if self.alpha is not None and self.criterion != "gates":
            raise EdgepackError(
                f"--alpha belongs to the gates; for --criterion {self.criterion} give --prune or --plan"
            )
