"""Show progress and notices on stderr, so that stdout holds results alone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track as rich_track
from rich.text import Text

T = TypeVar("T")

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_said: dict[str, bool] = {}


def note(message: str) -> None:
    console.print(message)


@contextmanager
def step(description: str) -> Iterator[None]:
    """Show that a step of unknown length is under way: a spinner on a terminal, else one line."""
    if console.is_terminal:
        with console.status(Text(description)):
            yield
    else:
        note(f"{description} ...")
        yield


@contextmanager
def said_once(description: str) -> Iterator[None]:
    """Let the block be one step, however often `track` starts it: only the first time gets a line."""
    _said[description] = False
    try:
        yield
    finally:
        _said.pop(description, None)


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Iterate with a progress bar on a terminal, else after one line."""
    if console.is_terminal:
        return rich_track(items, escape(description), total=total, console=console, transient=True)
    if not _said.get(description):
        note(f"{description} ...")
    if description in _said:
        _said[description] = True
    return items
