"""Starts the `anypad` command, so that Ctrl-C ends it with one line even while it loads.

It lies outside the package, since importing any part of that loads NumPy first.
"""

import os
import signal
import sys
from collections.abc import Callable

MESSAGE, STATUS = "anypad: interrupted", 130


def handle_signals(handler: Callable[..., None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As in a job in the background.
            signal.signal(number, handler)


def _leave(*_: object) -> None:
    """Exits at once, since there is nothing to clean up yet."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print(MESSAGE, file=sys.stderr, flush=True)
    os._exit(STATUS)


def main() -> int:
    handle_signals(_leave)
    from anypad import _cli

    return _cli.main()
