"""Keep the frontier's folder as a store."""

from pathlib import Path

from edgepack.formats.frontier import FILE, PAGE, Frontier
from edgepack.util.progress import note
from edgepack.util.store import INDEX, Store

_FILES = FILE, PAGE, "point[0-9]*.epk"


def frontier_store(folder: Path) -> Store:
    return Store(folder, FILE, _FILES)


def files_in(folder: Path) -> list[Path]:
    """List the files that a search may replace or move."""
    return [path for pattern in (*_FILES, INDEX) for path in folder.glob(pattern)]


def resumed(store: Store, key: str) -> Frontier | None:
    """Load the search so far. One of another model, data, metric, board or settings moves aside."""
    if not store.has(key, FILE):
        store.set_aside(path.name for path in files_in(store.folder) if path.name != INDEX)
        return None
    frontier = Frontier.load(store.folder)
    note(f"Going on from the {len(frontier.points)} point(s) in {store.folder}")
    return frontier
