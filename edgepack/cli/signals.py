"""End on `kill`, a timeout or a closed terminal as on Ctrl-C, so that nothing is left behind."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind the block. The exit status is then the shell's for that signal."""
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        if not received:  # `timeout` and shells send it twice, and the second must not stop the cleaning.
            received.append(number)
            raise KeyboardInterrupt

    def handle(handler: object) -> None:
        for number in numbers:
            signal.signal(number, handler)  # type: ignore[arg-type]

    # Under `nohup`, SIGHUP is ignored, and stays so.
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    handle(interrupt)
    os.register_at_fork(after_in_child=lambda: handle(signal.SIG_DFL))
    try:
        yield
    finally:
        if received:
            raise SystemExit(128 + received[0])
        handle(signal.SIG_DFL)
