"""A method declares its settings once, for Python, the command line and sweeps. This needs no torch."""

from collections.abc import Callable
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, get_args, get_origin

from edgepack.training.recipe import require_choice
from edgepack.util.errors import EdgepackError

Rule = tuple[Callable[[Any], bool], str]
"""A rule tells whether a value is valid, and says what to give if it is not."""


def setting(default: Any, metavar: str | None, text: str, rule: Rule | None = None, shown: str = "") -> Any:
    """Make a field with its line of `--help`. `shown` stands there for a default that varies."""
    return field(default=default, metadata={"metavar": metavar, "help": text, "rule": rule, "shown": shown})


def whole(low: int, high: int) -> Rule:
    return lambda n: isinstance(n, int) and low <= n <= high, f"a whole number from {low} to {high}"


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def types_of(declared: Field) -> list[Any]:
    """List the members of a field's union of types, but for None."""
    members = [declared.type] if get_origin(declared.type) in (None, Literal) else get_args(declared.type)
    return [member for member in members if member is not type(None)]


@dataclass(frozen=True)
class Budgets:
    """These goals are no method's own. Each becomes a `Budget`."""

    flops: float | None = setting(None, "F", "The share of convolution and dense MACs that remains.")
    params: float | None = setting(None, "F", "The share of convolution and dense weights that remains.")
    latency: str | None = setting(
        None, "F|Nms", "The share of the time on --board that remains, or a time such as 25ms."
    )


@dataclass(frozen=True)
class Options:
    plain: bool = setting(
        False, None, "Work from the weights alone, which costs a trained model much accuracy."
    )

    def __post_init__(self) -> None:
        for declared in fields(self):
            value, (kind, *others) = getattr(self, declared.name), types_of(declared)
            if value is None and declared.default is None:
                continue
            if get_origin(kind) is Literal and not others:
                require_choice(declared.name, value, kind)
            if (rule := declared.metadata["rule"]) and not rule[0](value):
                raise EdgepackError(f"{flag(declared.name)} is {value!r}; give {rule[1]}")


@dataclass(frozen=True)
class CalibratedOptions(Options):
    samples: int = setting(512, "N", "Examples that calibrate, and others that judge.", whole(2, 10**6))


@dataclass(frozen=True)
class SearchOptions(CalibratedOptions):
    """These are the options of every method that `driver` runs."""

    accuracy: float | Literal["lossless"] | None = setting(
        None,
        "F|lossless",
        "As far as keeps this top-1 (0 to 1), or the original's.",
        (lambda goal: goal == "lossless" or not isinstance(goal, str), "a share such as 0.9, or lossless"),
    )
    tolerance: float = setting(
        0.01,
        "F",
        "How far short of --accuracy the true score may fall.",
        (lambda share: 0 < share <= 0.2, "a share above 0 and at most 0.2, such as 0.02 for 2 points"),
    )
    """The tolerance is in top-1, in tens of dB, or a share of a metric."""
    rank_step: int = setting(4, "N", "Ranks and widths are multiples of this.", whole(1, 1024))
