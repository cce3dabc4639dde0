"""Building a model for a board, running it there, and keeping what was found."""

from edgepack.formats.record import RunRecord
from edgepack.util.errors import EdgepackError


class HostsFailed(EdgepackError):
    """Some of several hosts failed. The others' records are here, and their report is written."""

    def __init__(self, failures: list[str], records: list[RunRecord]) -> None:
        total = len(failures) + len(records)
        super().__init__(f"{len(failures)} of {total} hosts failed:\n" + "\n".join(failures))
        self.failures, self.records = failures, records
