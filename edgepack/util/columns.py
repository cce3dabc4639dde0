"""Lay tables out as plain text, which keeps every name whole in a pipe and can be a value's `str`."""

from collections.abc import Container, Sequence


def align(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> str:
    """Pad the cells into columns; those numbered in `right` are aligned right."""
    rows = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in rows
    )
