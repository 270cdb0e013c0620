"""Ctrl-C and SIGTERM in the `anypad` command: one line, and nothing left behind.

Python imports the whole package before the command's own code runs. So the package imports this
module first, and it does nothing in any other program.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any

MESSAGE, STATUS = "anypad: interrupted", 130
was_interrupted = False
_holds = 0


def _is_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # While `python -m` looks for its module.
        return sys.orig_argv[-len(sys.argv)] in ("anypad", "-manypad")
    return os.path.basename(program) in ("anypad", "anypad.exe")


def _handle(handler: Callable[..., None]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) is not signal.SIG_IGN:  # As in a job in the background.
            signal.signal(number, handler)


def _leave(*_: Any) -> None:
    """Exits at once. It serves while the package loads, when there is nothing to clean up."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print(MESSAGE, file=sys.stderr, flush=True)
    os._exit(STATUS)


def _unwind(*_: Any) -> None:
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
    _handle(signal.SIG_IGN)  # type: ignore[arg-type]


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """Within it, a signal raises KeyboardInterrupt. After it the work is over, and none does."""
    global was_interrupted
    was_interrupted, hook = False, sys.unraisablehook
    try:
        _handle(_unwind)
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


if _is_command():
    _handle(_leave)
