"""Declare the binary method's settings."""

from dataclasses import dataclass
from math import inf
from typing import Literal

from edgepack.methods.core.options import Options, setting, whole
from edgepack.util.errors import EdgepackError


@dataclass(frozen=True)
class BinaryOptions(Options):
    """With `plain`, a trained model is converted or pruned though no training wins its accuracy back."""

    block: Literal["react", "xnor"] | None = setting(
        None,
        None,
        "With or without a real shortcut round each layer.",
        shown="react, or xnor to prune or without --epochs",
    )
    warm_up: float = setting(
        0.25,
        "F",
        "The share of --epochs with real weights.",
        (lambda x: 0 <= x < 1, "a share from 0 to below 1"),
    )
    prune: float | None = setting(
        None,
        "F",
        "The share of the filters to remove.",
        (lambda x: 0 <= x < 1, "the share to remove, such as 0.3 for 30%"),
    )
    alpha: float | None = setting(
        None,
        "F",
        "The gates' price of a weight, such as 1e-7.",
        (lambda x: 0 < x < inf, "a number above 0, such as 1e-7"),
    )
    criterion: Literal["gates", "msf-layerwise", "msf-cascade", "scratch"] | None = setting(
        None, None, "How filters are chosen.", shown="msf-layerwise, or gates with --alpha"
    )
    beta: float = setting(
        1.0, "F", "Distillation's weight in the gate loss.", (lambda x: 0 <= x < inf, "0 or more")
    )
    gate_epochs: float = setting(
        0.25,
        "F",
        "Of gate training, for each layer.",
        (lambda x: 0 < x <= 10_000, "a number above 0 and at most 10000"),
    )
    retrain_epochs: float = setting(
        1.0, "F", "For each pruned layer.", (lambda x: 0 <= x <= 10_000, "a number from 0 to 10000")
    )
    settle: float = setting(
        0.75,
        "F",
        "The share of those kept for one last run of all layers.",
        (lambda x: 0 <= x <= 1, "a share from 0 to 1"),
    )
    filter_step: int = setting(16, "N", "Layers keep multiples of this.", whole(1, 1024))
    """The packed kernels' cost falls in steps of 16 filters."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.criterion is None:
            object.__setattr__(self, "criterion", "msf-layerwise" if self.alpha is None else "gates")
        if self.alpha is not None and self.criterion != "gates":
            raise EdgepackError(
                f"--alpha belongs to the gates; for --criterion {self.criterion} give --prune or --plan"
            )
