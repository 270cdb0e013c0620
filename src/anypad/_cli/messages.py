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
    pass


def say(message: str) -> None:
    """Names come from users' files, so their control characters must not reach the terminal."""
    line = " ".join(line.strip() for line in message.splitlines())
    print(
        "anypad:", "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), file=sys.stderr
    )


def cause(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        module = (error.name or "").partition(".")[0]
        what, extra = _EXTRAS.get(module, ("the command line", "cli"))
        return f'{what} needs {module}: pip install "anypad[{extra}]"'
    if hasattr(error, "format_message"):
        return f"{error.format_message()} See anypad --help."
    text = str(error).replace("crop=True", "--crop")
    return text or ("there is not enough memory" if isinstance(error, MemoryError) else repr(error))


@contextlib.contextmanager
def reading(source: Path) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # Each decoder has its own kinds.
        raise ValueError(f"cannot read {source}: {cause(error)}") from None


def not_kept(*things: str) -> None:
    for thing in things:
        warnings.warn(thing, _NotKept, stacklevel=1)


@contextlib.contextmanager
def one_warning(source: Path) -> Iterator[None]:
    """Gathers the warnings about one file, and gives them if its output is written."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings(
            "ignore", "Consolidated metadata|The codec"
        )  # Zarr's, on its format.
        yield
    # Subclasses are the libraries' notes to programmers.
    lost, others = (
        [*dict.fromkeys(str(w.message) for w in caught if w.category is kind)]
        for kind in (_NotKept, UserWarning)
    )
    parts = [f"not kept: {', '.join(lost)}"] * bool(lost) + others
    if parts:
        say(f"warning: {source}: {'; '.join(parts)}")
