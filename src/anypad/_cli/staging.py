"""Atomic output: it is written to a temporary folder beside the target, then renamed."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from anypad._cli import signals

_FULL = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextlib.contextmanager
def staged(target: Path, check_free: Callable[[], None]) -> Iterator[Path]:
    """Yields a temporary path to write to, which replaces `target` if the block succeeds."""
    place, folder = target.resolve(), None
    if not place.parent.is_dir():
        link = f"it is a link to {place}, and " if target.is_symlink() else ""
        raise ValueError(f"cannot write {target}: {link}there is no folder {place.parent}")
    check_free()
    try:
        with signals.held():
            folder = Path(tempfile.mkdtemp(prefix=".anypad-", dir=place.parent))
        signals.check()
        new = folder / "new" / target.name
        new.parent.mkdir()
        yield new
        if new.is_file():
            with new.open("r+b") as file:
                os.fsync(file.fileno())  # A disk may report only now that it is full.
        check_free()
        signals.check()
        with signals.held():
            _replace(place, new, folder / "old")
    except Exception as error:
        if folder is not None and (reason := _lack_of_room(error, folder)):
            raise ValueError(f"cannot write {target}: {reason}") from None
        raise
    finally:
        with signals.held():
            if folder is not None:
                shutil.rmtree(folder, ignore_errors=True)


def check_room(path: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(path.parent).free):
        raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and the disk has {free:,} free")


def take_room(path: Path, size: int) -> None:
    with path.open("ab") as file:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)


def _lack_of_room(error: BaseException, folder: Path) -> str | None:
    """Libraries hide a full disk behind their own errors, so this tries to write some more."""
    if not isinstance(error, ValueError) and getattr(error, "errno", None) not in _FULL:
        files = [path for path in folder.rglob("*") if path.is_file()]
        try:
            with max(files, key=os.path.getsize, default=folder / "more").open("ab") as file:
                file.write(bytes(1 << 20))
        except OSError as found:
            error = found
    return error.strerror if isinstance(error, OSError) and error.errno in _FULL else None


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
