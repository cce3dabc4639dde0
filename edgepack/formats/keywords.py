"""Add the options that go with a model as keywords to each public function that takes one."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from edgepack.formats.classes import listed_classes
from edgepack.formats.preprocessing import given_parts
from edgepack.util.memory import explaining_memory_errors

_KEYWORDS = ("bgr", "keep_classes", "task")


@cache
def with_model_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function with `bgr`, `keep_classes` and `task` as keywords, which join its `preprocessing`.

    Running out of memory in it is an `EdgepackError`.
    """

    @wraps(function)
    def joined(*arguments: Any, **keywords: Any) -> Any:
        if given := {name: value for name in _KEYWORDS if (value := keywords.pop(name, None)) is not None}:
            if "keep_classes" in given:
                given["keep_classes"] = listed_classes(given["keep_classes"])
            keywords["preprocessing"] = given_parts(keywords.get("preprocessing")) | given
        with explaining_memory_errors():
            return function(*arguments, **keywords)

    signature = inspect.signature(function)
    parameters = dict(signature.parameters) | {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _KEYWORDS
    }
    ordered = sorted(parameters.values(), key=lambda parameter: parameter.kind)
    joined.__signature__ = signature.replace(parameters=ordered)  # type: ignore[attr-defined]
    joined.__module__ = "edgepack"
    return joined
