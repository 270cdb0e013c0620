"""Output appears whole or not at all: it is written beside its place, then renamed."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staged(target: Path, *, force: bool, is_zarr: bool) -> Iterator[Path]:
    """Yields where to write. If the block ends well, that takes the place of `target`."""
    place = target.resolve()
    if not place.parent.is_dir():
        raise ValueError(f"cannot write {target}: there is no folder {target.parent}")
    _check_free(target, force=force, is_zarr=is_zarr)
    with tempfile.TemporaryDirectory(
        prefix=".anypad-", dir=place.parent, ignore_cleanup_errors=True
    ) as folder:
        new, old = Path(folder, "new", target.name), Path(folder, "old")
        new.parent.mkdir()
        yield new
        if new.is_file():
            with new.open("r+b") as file:
                os.fsync(file.fileno())  # A disk may report only now that it is full.
        _check_free(target, force=force, is_zarr=is_zarr)
        if place.exists():
            shutil.copymode(place, new)
        try:
            if place.is_dir():
                place.rename(old)
            new.replace(place)
        finally:
            if old.exists() and not place.exists():
                old.rename(place)


def _check_free(target: Path, *, force: bool, is_zarr: bool) -> None:
    if not target.exists():
        return
    if not (_is_zarr_array(target) if is_zarr else target.is_file()):
        kind = "a Zarr array" if is_zarr else "a file"
        raise ValueError(f"{target} exists and is not {kind}, so even --force keeps it")
    if not force:
        raise ValueError(f"{target} exists. Add --force to replace it")


def _is_zarr_array(path: Path) -> bool:
    import zarr

    try:
        return path.is_dir() and zarr.open_array(path, mode="r") is not None
    except (ValueError, OSError):
        return False
