"""Set how much memory a step of work may take, and explain running out of it."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

from edgepack.util.errors import EdgepackError

VARIABLE = "EDGEPACK_MEMORY_GB"
_DEFAULT_BYTES = 2_500_000_000


def machine_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def budget(default: int = _DEFAULT_BYTES) -> int:
    """Return the bytes that a batch's activations may take. It is the same on any machine, as results are."""
    if not (text := os.environ.get(VARIABLE, "").strip()):
        return default
    try:
        if (size := int(float(text) * 1e9)) > 0:
            return size
    except (ValueError, OverflowError):
        pass
    raise EdgepackError(f"{VARIABLE} is {text!r}; give a number of gigabytes, such as 1.5")


def use_huge_pages() -> None:
    """Have PyTorch ask Linux for huge pages, which it decides at its first allocation.

    Every large tensor is mapped afresh, and faulting it in by small pages can take longer than computing it.
    """
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def release_freed() -> None:
    """Hand freed memory back. glibc keeps that of small tensors, and cannot use it for large ones."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def out_of_memory(cause: str) -> EdgepackError:
    return EdgepackError(
        f"there is not enough memory: {cause}. Close other programs, give the model a smaller --shape, or "
        f"set {VARIABLE} below its {_DEFAULT_BYTES / 1e9:g} to work on less at a time"
    )


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """Turn a failed allocation by Python, NumPy or PyTorch into an `EdgepackError`."""
    try:
        yield
    except MemoryError as error:
        raise out_of_memory(str(error) or "an allocation failed") from None
    except RuntimeError as error:  # PyTorch has no type for this on the CPU.
        signs = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
        if not any(sign in str(error) for sign in signs):
            raise
        raise out_of_memory("PyTorch could not allocate a tensor") from None
