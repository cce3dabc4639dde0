"""Print the run records that a command makes."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from edgepack.formats.record import RunRecord, SomeRunsFailed, read_records, records_json


def show_runs(run: Callable[[], RunRecord | list[RunRecord]], as_json: bool) -> None:
    """Call `run` and print its records. If only some runs fail, the others are shown before the error."""
    from edgepack.report.terminal import print_runs

    def show(result: RunRecord | list[RunRecord]) -> None:
        if as_json:
            print(records_json(read_records(result), isinstance(result, list)), end="")
        elif result:
            print_runs(read_records(result))

    try:
        # A user's model file may print, and stdout is for the result alone.
        with redirect_stdout(sys.stderr):
            result = run()
    except SomeRunsFailed as error:
        show(error.records)
        raise
    show(result)
