"""What the command prints on standard error: errors and warnings, each as one line, and progress.

Metadata that an output lacks is of two kinds. `not_kept` names what follows from the cells, what is
only a way to store them, or what the chosen format has no place for. `lost` names the rest, and the
file is then refused unless the user allows it.
"""

import contextlib
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from anypad._checks import AdvisedError, NotKept
from anypad._georeferences import GeoreferenceNotKept

ShowProgress = Callable[[int, int], None]  # It takes how much is done, and the total.

_BAR_FORMAT, _BAR_COLUMNS = "{percentage:3.0f}%|{bar}| {elapsed}", 60
_has_bar = False
_EXTRAS = {
    "netCDF4": ("NetCDF", "netcdf"),
    "rasterio": ("an image", "geotiff"),
    "nibabel": ("NIfTI", "nifti"),
}


def say(message: str) -> None:
    """Prints a message as one line on standard error.

    Control characters are escaped, since the message may quote names from users' files.
    """
    line = " ".join(line.strip() for line in message.splitlines())
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)
    print("anypad:", escaped, file=sys.stderr)


def cause(error: Exception) -> str:
    """The message that the user sees for an exception."""
    if isinstance(error, ModuleNotFoundError):
        module = (error.name or "").partition(".")[0]
        what, extra = _EXTRAS.get(module, ("the command line", "cli"))
        return f'{what} needs {module}: pip install "anypad[{extra}]"'
    if hasattr(error, "format_message"):
        return f"{error.format_message()} See anypad --help."
    if isinstance(error, AdvisedError):
        return f"{error.finding} {error.for_command}"
    text = str(error)
    return text or ("there is not enough memory" if isinstance(error, MemoryError) else repr(error))


@contextlib.contextmanager
def reading(source: Path) -> Iterator[None]:
    """Turns an error inside the block into a ValueError that names the file being read."""
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # Each decoder has its own exception types.
        raise ValueError(f"cannot read {source}: {cause(error)}") from None


class _Lost(NotKept):
    pass


def lost(thing: str) -> None:
    """Reports something of the user's own that the output cannot have."""
    warnings.warn(_Lost(thing), stacklevel=1)


class Omissions:
    """What an output lacks, among the warnings that have been caught so far."""

    def __init__(self, caught: list[warnings.WarningMessage]) -> None:
        self._caught = caught

    def _listed(self, *kinds: type[NotKept]) -> str:
        messages = [each.message for each in self._caught]
        return ", ".join(dict.fromkeys(m.args[0] for m in messages if isinstance(m, kinds)))

    @property
    def everything(self) -> str:
        return self._listed(NotKept)

    @property
    def losses(self) -> str:
        return self._listed(_Lost, GeoreferenceNotKept)


@contextlib.contextmanager
def one_warning(source: Path) -> Iterator[Omissions]:
    """Collects what the output lacks, and prints that if the block succeeds.

    The libraries' own warnings are meant for programmers, and are not shown.
    """
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        omissions = Omissions(caught)
        yield omissions
    if omissions.everything:
        say(f"warning: {source}: {NotKept(omissions.everything)}")


@contextlib.contextmanager
def progress_bar() -> Iterator[ShowProgress]:
    """Of nested bars, only the outermost is drawn. One that does not finish leaves no trace."""
    from tqdm import tqdm  # This module must load without the extra, to say that it is missing.

    global _has_bar
    is_inner, start = _has_bar, time.monotonic()
    is_live = sys.stderr.isatty() and not is_inner
    _has_bar = True
    try:
        with tqdm(total=1, leave=False, disable=not is_live, bar_format=_BAR_FORMAT) as live:
            yield lambda done, total: live.update(min(done / max(total, 1), 1) - live.n)
    finally:
        _has_bar = is_inner
    if not is_inner:
        seconds = time.monotonic() - start
        print(
            tqdm.format_meter(1, 1, seconds, _BAR_COLUMNS, bar_format=_BAR_FORMAT), file=sys.stderr
        )
