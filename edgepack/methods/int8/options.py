"""Declare the int8 method's settings."""

from dataclasses import dataclass

from edgepack.methods.core.options import CalibratedOptions, setting


@dataclass(frozen=True)
class Int8Options(CalibratedOptions):
    """With `plain`, ranges are the extremes, weights go to the nearest integer, and every layer is int8."""

    layer_error: float | None = setting(
        None,
        "F",
        "The relative output error past which a layer stays float32.",
        (lambda error: error > 0, "a number above 0, such as 0.05; inf takes every layer"),
        "the largest that keeps the task's accuracy",
    )
