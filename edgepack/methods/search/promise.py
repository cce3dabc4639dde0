"""The promise is that, with 95% confidence, a model loses no more than a limit on new data.

It rests on the worse end of a drop's interval, on examples that nothing was fitted to or steered by.
"""

from math import ceil
from typing import NamedTuple

from edgepack.formats.accuracy import Drop


class Promise(NamedTuple):
    limit: float
    """The limit is in the unit of the drops."""

    def is_kept(self, drop: Drop) -> bool:
        return drop.high <= self.limit

    def examples_needed(self, drop: Drop, examples: int) -> int | None:
        """Work out how many examples would narrow this interval enough, if any number would."""
        room = self.limit - drop.value
        return ceil(examples * ((drop.high - drop.value) / room) ** 2) if room > 0 else None
