"""Errors and warnings, each as one line."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from anypad._checks import AdvisedError, NotKept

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
    print(
        "anypad:", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr
    )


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


@contextlib.contextmanager
def one_warning(source: Path) -> Iterator[Callable[[], str]]:
    """Yields a function that lists what was not kept, and prints that if the block succeeds.

    The libraries' own warnings are meant for programmers, and are not shown.
    """

    def lost() -> str:
        lacks = [each.message for each in caught if isinstance(each.message, NotKept)]
        return ", ".join(dict.fromkeys(each.args[0] for each in lacks))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lost
    if lost():
        say(f"warning: {source}: {NotKept(lost())}")
