"""Where Winograd's tiles lie in a strip, and which of their products are needed.

The product at the point 0 goes only into a tile's first output, and that at infinity only into its last. So a
tile that hangs over the far edge needs no product at infinity; and where there is room, the first tile starts
one pixel early, and needs none at 0. With four outputs a tile, 7 pixels take 11 products, and 14 take 22.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cache, cached_property

from edgepack.hardware.core import ceil_div
from edgepack.kernels.codegen.builder import Expr
from edgepack.kernels.winograd.cook_toom import CookToom


@dataclass(frozen=True)
class Axis:
    toom: CookToom
    lead: int
    """This many of the first tile's outputs come before the edge."""
    size: int
    """This many outputs follow the lead."""

    @classmethod
    def over(cls, toom: CookToom, size: int) -> "Axis":
        return cls(toom, int(-size % toom.outputs >= 2), size)

    @cached_property
    def tiles(self) -> int:
        return ceil_div(self.lead + self.size, self.toom.outputs)

    def cut(self, most: int) -> list["Axis"]:
        """Cut the line into parts of at most this many tiles."""
        step = ceil_div(self.tiles, ceil_div(self.tiles, most)) * self.toom.outputs
        starts = range(-self.lead, self.size, step)
        return [Axis(self.toom, max(0, -x), min(self.size, x + step) - max(0, x)) for x in starts]

    def kept(self, tile: int) -> range:
        """Return those of a tile's outputs that lie in the image."""
        start = tile * self.toom.outputs - self.lead
        return range(max(0, -start), min(self.toom.outputs, self.size - start))

    @cached_property
    def users(self) -> list[range]:
        """Return, for each point, the tiles that need its product."""
        if self.toom.products == 1:
            return [range(self.tiles)]
        whole = (self.lead + self.size) // self.toom.outputs
        return [range(self.lead, self.tiles), *[range(self.tiles)] * (self.toom.products - 2), range(whole)]

    def needs(self, tile: int) -> tuple[bool, ...]:
        return tuple(tile in each for each in self.users)


@dataclass(frozen=True)
class Tiling:
    """For each position in a tile, the tiles that need it are the rows of one matrix product.

    Each row of tiles has its place in that matrix, needed or not; of the columns, only those that are needed.
    """

    down: Axis
    across: Axis
    copies: int
    """Each tile has this many copies side by side, for the groups that share their filters."""

    @property
    def tiles(self) -> int:
        return self.down.tiles * self.across.tiles * self.copies

    def row(self, users: range, y: Expr, x: Expr, copy: Expr) -> Expr:
        """Return a tile's row in the matrix of a position that the columns of tiles `users` need."""
        return (y * len(users) + x - users.start) * self.copies + copy

    @property
    def heights(self) -> Counter[int]:
        """Count the positions by the number of rows that they multiply."""
        return _heights(self)

    @property
    def products(self) -> int:
        """Return the number of products for one pair of channels."""
        return sum(height * count for height, count in self.heights.items())


@cache
def _heights(tiling: Tiling) -> Counter[int]:
    down, across = tiling.down.users, tiling.across.users
    return Counter(len(i) * len(j) * tiling.copies for i in down for j in across if i and j)
