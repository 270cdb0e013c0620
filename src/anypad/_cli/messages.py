"""Errors and warnings, each as one line."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

_EXTRAS = {
    "netCDF4": ("NetCDF", "netcdf"),
    "rasterio": ("GeoTIFF", "geotiff"),
    "nibabel": ("NIfTI", "nifti"),
}


class _NotKept(UserWarning):
    pass  # Its message names a piece of metadata that the output lacks.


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
    text = str(error).replace("crop=True", "--crop").replace("axes=(-2, -1)", "--axes=-2,-1")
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


def not_kept(*things: str) -> None:
    """Warns that these pieces of metadata are missing from the output."""
    for thing in things:
        warnings.warn(thing, _NotKept, stacklevel=1)


@contextlib.contextmanager
def one_warning(source: Path) -> Iterator[None]:
    """Collects the warnings about one file, and prints them as one line if the block succeeds."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings(
            "ignore", "Consolidated metadata|The codec"
        )  # Zarr's warnings about its own format.
        yield
    # Match categories exactly: the libraries' subclasses of UserWarning are meant for programmers.
    lost, others = (
        [*dict.fromkeys(str(w.message) for w in caught if w.category is kind)]
        for kind in (_NotKept, UserWarning)
    )
    parts = [f"not kept: {', '.join(lost)}"] * bool(lost) + others
    if parts:
        say(f"warning: {source}: {'; '.join(parts)}")
