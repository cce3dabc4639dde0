"""Build a model for a board, run it there, and keep what was found."""

from edgepack.formats.record import RunRecord, SomeRunsFailed


class HostsFailed(SomeRunsFailed):
    def __init__(self, failures: list[str], records: list[RunRecord]) -> None:
        super().__init__(f"{len(failures)} of {len(failures) + len(records)} hosts failed", failures, records)
