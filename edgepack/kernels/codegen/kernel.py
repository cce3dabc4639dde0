"""What every kernel is: a function of the runtime's convention, and how to launch it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from edgepack.hardware.cost import Work
from edgepack.kernels.codegen.builder import Builder

OVERREAD_BYTES = 256
"""A kernel may load, and then ignore, this much past the end of a buffer."""


@dataclass(frozen=True)
class Launch:
    tasks: tuple[int, ...]
    """Each stage has this many tasks."""
    rounds: int = 1
    shared_scratch: bool = False
    scratch_bytes: int = 0
    zeros_bytes: int = 0


class Kernel(ABC):
    """A kernel's arguments are its inputs, then its output. Equal `repr`s mean equal code."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def launch(self) -> Launch: ...

    @property
    @abstractmethod
    def work(self) -> Work: ...

    @abstractmethod
    def emit(self, b: Builder) -> None: ...
