"""A progress bar on standard error. One that does not finish leaves no trace."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

Show = Callable[[int, int], None]
_FORMAT, _COLUMNS = "{percentage:3.0f}%|{bar}| {elapsed}", 60
_is_shown = False


@contextlib.contextmanager
def bar() -> Iterator[Show]:
    """Yields a function `show(done, total)`. Where bars are nested, only the outermost is drawn."""
    global _is_shown
    is_inner, _is_shown, start = _is_shown, True, time.monotonic()
    is_live = sys.stderr.isatty() and not is_inner
    try:
        with tqdm(total=1, leave=False, disable=not is_live, bar_format=_FORMAT) as live:
            yield lambda done, total: live.update(min(done / max(total, 1), 1) - live.n)
    finally:
        _is_shown = is_inner
    if not is_inner:
        line = tqdm.format_meter(1, 1, time.monotonic() - start, _COLUMNS, bar_format=_FORMAT)
        print(line, file=sys.stderr)
