"""Atomic output: it is written to a temporary folder beside the target, then renamed."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from anypad import _signals


@contextlib.contextmanager
def staged(target: Path, check_free: Callable[[], None]) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `target` if the block succeeds."""
    place, folder = target.resolve(), None
    if not place.parent.is_dir():
        raise ValueError(f"cannot write {target}: there is no folder {target.parent}")
    check_free()
    try:
        with _signals.held():
            folder = Path(tempfile.mkdtemp(prefix=".anypad-", dir=place.parent))
        _signals.check()
        new = folder / "new" / target.name
        new.parent.mkdir()
        yield new
        if new.is_file():
            with new.open("r+b") as file:
                os.fsync(file.fileno())  # A disk may report only now that it is full.
        check_free()
        _signals.check()
        with _signals.held():
            _replace(place, new, folder / "old")
    finally:
        with _signals.held():
            if folder is not None:
                shutil.rmtree(folder, ignore_errors=True)


def _replace(place: Path, new: Path, old: Path) -> None:
    """Moves `new` to `place`. A folder there is first moved to `old`, and restored on failure."""
    if place.exists():
        shutil.copymode(place, new)
    try:
        if place.is_dir():
            place.rename(old)
        new.replace(place)
    finally:
        if old.exists() and not place.exists():
            old.rename(place)
