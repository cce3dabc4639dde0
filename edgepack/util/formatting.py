"""Format numbers, sizes and users' text for display."""

import math
from collections.abc import Sequence


def printable(text: str) -> str:
    """Return a user's text with its line breaks and terminal escapes spelt out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def weights_label(name: object, random_weights: bool) -> str:
    """Return the name, marked if the weights are random, so that nobody takes them for trained ones."""
    return f"{name} (random weights)" if random_weights else str(name)


def number(value: float) -> str:
    """Format a number with three significant digits or four decimals, and never an exponent."""
    if value == 0:
        return "0"
    if abs(value) < 1e-4:
        return "<0.0001"
    return f"{value:,.{min(4, max(0, 2 - math.floor(math.log10(abs(value)))))}f}"


def count(value: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= scale:
            return f"{number(value / scale)} {suffix}"
    return f"{value:.0f}"


def size(value: float) -> str:
    return f"{count(value)}{'' if value >= 1e3 else ' '}B"


def plural(amount: int, noun: str) -> str:
    return f"{amount} {noun}" if amount == 1 else f"{amount} {noun}s"


def setting_label(board: str, threads: int, timing: str) -> str:
    return f"{printable(board)}, {plural(threads, 'thread')}, {timing}"


def abridged(items: Sequence[str], most: int) -> list[str]:
    """Return the first `most` items, and then one that counts any others."""
    return [*items[:most], f"and {len(items) - most} more"] if len(items) > most else list(items)
