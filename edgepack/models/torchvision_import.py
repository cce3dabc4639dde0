"""Let torchvision import beside a build of PyTorch that its compiled operators do not load in.

PyPI's torchvision is built for PyTorch with CUDA. Beside the CPU build it goes without its own operators,
yet still registers shape functions for two of them, which raises. Its layers and transforms need none.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

_register_fake = torch.library.register_fake


def _register_if_defined(operator: Any, *arguments: Any, **options: Any) -> Callable[..., Any]:
    namespace, _, name = str(operator).partition("::")
    if namespace == "torchvision" and not hasattr(torch.ops.torchvision, name):
        return lambda function: function
    return _register_fake(operator, *arguments, **options)


def torchvision_may_import() -> AbstractContextManager[object]:
    """Return a block within which torchvision imports, with or without its operators."""
    return mock.patch.object(torch.library, "register_fake", _register_if_defined)
