"""Define what a rule for an ONNX operator is.

A rule takes the builder, the node's attributes, and its inputs, with None for one that is left out. It
declares the versions and attributes that it knows, and any other is refused before it runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from edgepack.graph.vocabulary import Unsupported
from edgepack.graph.writer import Value

Attrs = dict[str, Any]
"""A rule finds more entries: `opset`, the number of `outputs`, and the `dtype` of its operands."""


@dataclass(frozen=True)
class Rule:
    apply: Callable[..., Any]
    attrs: str = ""
    """The rule honours these attributes, or they cannot change its result. `name=a|b` lists known values."""
    since: int = 1
    """The rule knows the operator from this version on."""


def option(a: Attrs, name: str, given: object, default: Any = None) -> Any:
    """Return an option that older opsets have as an attribute, and newer ones as an input."""
    if isinstance(given, Value):
        raise Unsupported(f"a dynamic shape: its {name} are computed from the input's values")
    return given.flatten().tolist() if isinstance(given, Tensor) and given.numel() else a.get(name, default)
