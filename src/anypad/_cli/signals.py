"""Ctrl-C and SIGTERM while the command works: it unwinds, and leaves nothing behind."""

import contextlib
import signal
import sys
from collections.abc import Iterator

from _anypad_launcher import handle_signals

was_interrupted = False
_holds = 0


def _unwind(*_: object) -> None:
    """Raises KeyboardInterrupt, unless the clean-up after an earlier signal is under way."""
    global was_interrupted
    was_interrupted, error = True, sys.exception()
    # Silences what abandoned work raises. A builtin, because a signal could break into Python code.
    sys.unraisablehook = id
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    if error is None and not _holds:
        raise KeyboardInterrupt


def ignore() -> None:
    """Ignores signals from now on. A handler would not do: Python resets those as it exits."""
    handle_signals(signal.SIG_IGN)


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """Within it, a signal raises KeyboardInterrupt. After it the work is over, and none does."""
    global was_interrupted
    was_interrupted, hook = False, sys.unraisablehook
    try:
        handle_signals(_unwind)
        yield
    finally:
        ignore()
        sys.unraisablehook = hook


def check() -> None:
    """Raises if a signal has come. A library may have swallowed the first KeyboardInterrupt."""
    if was_interrupted:
        raise KeyboardInterrupt


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Defers signals during a short step that must not stop halfway. Call `check` after it."""
    global _holds
    _holds += 1
    try:
        yield
    finally:
        _holds -= 1
