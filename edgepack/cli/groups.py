"""Let several commands share a group of options.

A group is a dataclass whose fields are annotated as Typer's parameters are. A command takes it as one
parameter, and is called with an instance.
"""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as Typer wants it, with each group's fields in the group's place."""
    groups: dict[str, Any] = {}
    parameters = []
    for own in inspect.signature(command).parameters.values():
        members = [own]
        if isinstance(own.annotation, type) and is_dataclass(own.annotation):
            groups[own.name] = own.annotation
            members = list(inspect.signature(own.annotation).parameters.values())
        parameters += [member.replace(kind=member.KEYWORD_ONLY) for member in members]

    @wraps(command, assigned=("__name__", "__doc__"))
    def flat(**values: Any) -> None:
        filled = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**filled, **values)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return flat
