"""Define the settings of a training run, without torch, so that the command line can show their defaults."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from edgepack.util.errors import EdgepackError

Optimizer = Literal["muon", "sgd", "adam"]
Augmentation = Literal["auto", "crop-flip", "crop", "none"]
Precision = Literal["auto", "float32", "bfloat16"]

# Peak learning rates: from random weights, and from trained ones.
_LEARNING_RATES = {"muon": (0.03, 0.004), "sgd": (0.1, 0.01), "adam": (0.003, 0.0003)}
_WEIGHT_DECAYS = {"muon": 0.03, "sgd": 5e-4, "adam": 0.03}


def require_choice(name: str, value: object, choices: object) -> None:
    """Raise unless the value is one of the `Literal` type `choices`."""
    if value not in get_args(choices):
        raise EdgepackError(f"{name} is {value!r}; choose one of {', '.join(get_args(choices))}")


@dataclass(frozen=True)
class Recipe:
    epochs: int = 1
    batch_size: int = 128
    """It counts the examples of all processes together."""
    optimizer: Optimizer = "muon"
    lr: float | None = None
    """This is the peak learning rate. None picks one for the optimiser, higher for random weights."""
    weight_decay: float | None = None
    augment: Augmentation = "auto"
    """`auto` shifts pictures, and mirrors them unless that swaps classes."""
    distill: float = 0.5
    """This is the teacher's share of the loss, when there is a teacher."""
    temperature: float = 2.0
    precision: Precision = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, Optimizer)
        require_choice("augment", self.augment, Augmentation)
        require_choice("precision", self.precision, Precision)
        for name, valid, rule in (
            ("epochs", isinstance(self.epochs, int) and self.epochs >= 0, "a whole number, 0 or more"),
            ("batch_size", self.batch_size >= 2, "2 or more"),
            ("lr", self.lr is None or 0 < self.lr < math.inf, "a number above 0"),
            ("weight_decay", self.weight_decay is None or 0 <= self.weight_decay < math.inf, "0 or more"),
            ("distill", 0 <= self.distill <= 1, "a share from 0 to 1"),
            ("temperature", 0 < self.temperature < math.inf, "a number above 0"),
            ("seed", 0 <= self.seed < 2**63, "a whole number from 0 to 2^63 - 1"),
        ):
            if not valid:
                raise EdgepackError(f"{name.replace('_', ' ')} is {getattr(self, name)}; give {rule}")

    def peak_lr(self, from_scratch: bool) -> float:
        return self.lr or _LEARNING_RATES[self.optimizer][0 if from_scratch else 1]

    def decay(self) -> float:
        return _WEIGHT_DECAYS[self.optimizer] if self.weight_decay is None else self.weight_decay
