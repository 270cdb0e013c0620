"""A progress bar on standard error. One that does not finish leaves no trace."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

Show = Callable[[int, int], None]
_is_shown = False


@contextlib.contextmanager
def bar() -> Iterator[Show]:
    """Yields a function `show(done, total)`. Where bars are nested, only the outermost is drawn."""
    global _is_shown
    console, is_inner = Console(stderr=True), _is_shown
    columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    is_live = console.is_terminal and not is_inner
    progress = Progress(*columns, console=console, transient=True, disable=not is_live)
    task, _is_shown = progress.add_task("", total=1), True
    try:
        with progress if is_live else contextlib.nullcontext():
            yield lambda done, total: progress.update(task, completed=done, total=total)
    finally:
        _is_shown = is_inner
    if not is_inner:
        progress.update(task, completed=1, total=1)
        console.print(progress.get_renderable())
