"""Derive the options of `compress` and `sweep` from the registry of methods."""

from contextlib import suppress
from dataclasses import Field, make_dataclass
from typing import Annotated, Any, Optional

from typer import Option

from edgepack.methods.core.options import flag, types_of
from edgepack.methods.registry import METHODS, either, settings, swept_goals

PlainOption = Annotated[bool, Option("--plain", help=settings()["plain"].metadata["help"])]


def _option(declared: Field) -> Any:
    """Return a setting's annotation. It defaults to None, so that a method can refuse another's options."""
    name, text, kinds = declared.name, declared.metadata["help"], types_of(declared)
    aiming = [method.name for method in METHODS.values() if name in method.goal_names]
    owners = [method.name for method in METHODS.values() if hasattr(method.options, name)]
    shown = declared.metadata["shown"] or (
        declared.default is not None and kinds != [bool] and str(declared.default)
    )
    option = Option(
        flag(name),
        metavar=declared.metadata["metavar"],
        help=f"{text} For {either(aiming)}." if aiming else text,
        show_default=shown,
        rich_help_panel="How far" if aiming else ", ".join(owners) if len(owners) < len(METHODS) else None,
    )
    return Annotated[Optional[kinds[0] if len(kinds) == 1 else str], option]  # noqa: UP045


def list_option(metavar: str, text: str) -> Any:
    return Option(metavar=f"{metavar},...", help=text, rich_help_panel="What to try", show_default=False)


def _swept(name: str, methods: list[str]) -> Any:
    about = settings()[name].metadata
    return Annotated[
        list[str] | None, list_option(about["metavar"], f"{about['help']} For {either(methods)}.")
    ]


SettingsGroup: Any = make_dataclass(
    "Settings", [(name, _option(one), None) for name, one in settings().items()]
)
SweptGroup: Any = make_dataclass(
    "Swept", [(goal, _swept(goal, able), None) for goal, able in swept_goals().items()]
)


def parsed(name: str, value: Any) -> Any:
    """Convert text to the setting's first type if it reads as one, so that `lossless` stays as it is."""
    kind = types_of(settings()[name])[0]
    with suppress(ValueError):
        return kind(value) if kind in (int, float) else value
    return value
