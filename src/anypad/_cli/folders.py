"""Pads every file in a folder into another folder, under its own name."""

import contextlib
import os
from pathlib import Path

from anypad._cli import files, progress, signals
from anypad._cli.messages import cause, say
from anypad._cli.request import Request

_NAMES_SHOWN = 5


def pad_folder(
    source: Path, target: Path, request: Request, scheduler: str | None, force: bool
) -> bool:
    """Returns True if every file was padded. A failure is reported, and the rest still run."""
    if target.suffix.lower() == ".zarr":
        raise ValueError(f"{source} is a folder, but not a Zarr array or group")
    if (
        target.is_file()
        or (files.kind_by_name(target) and not target.exists())
        or files.is_zarr(target)
    ):
        raise ValueError(f"{source} is a folder of files, so {target} must be a plain folder too")
    if not target.resolve().parent.is_dir():
        raise ValueError(f"cannot write {target}: there is no folder {target.parent}")
    known, others, failures = _contents(source, target)
    if not known and not failures:
        raise ValueError(f"{source} holds no file of a kind that anypad reads")
    if source.resolve() != target.resolve():
        inputs = {path.resolve() for path in known}
        for path in known:
            if (target / path.relative_to(source)).resolve() in inputs:
                raise ValueError(f"the output of {path} would replace an input. Write elsewhere")
    if others:
        names = ", ".join(str(path) for path in others[:_NAMES_SHOWN])
        more = f" and {len(others) - _NAMES_SHOWN} more" * (len(others) > _NAMES_SHOWN)
        say(f"warning: left out, since they are of no kind that anypad pads: {names}{more}")
    for failure in failures:
        say(cause(failure))
    all_succeeded = not failures
    with progress.bar() as show:
        for done, path in enumerate(known):
            show(done, len(known))
            cluster = scheduler if files.takes_scheduler(path) else None
            all_succeeded &= _pad(path, target / path.relative_to(source), request, cluster, force)
    return all_succeeded


def _contents(source: Path, target: Path) -> tuple[list[Path], list[Path], list[OSError]]:
    """The supported files, the unsupported ones, and the errors from listing any folder."""
    known, others, failures = [], [], []  # type: ignore[var-annotated]
    for folder, folders, names in os.walk(source, onerror=failures.append):
        paths = [Path(folder, name) for name in sorted(folders + names) if name[0] != "."]
        folders.clear()
        for path in paths:
            if files.is_zarr(path) or (files.kind_by_name(path) and not path.is_dir()):
                known.append(path)
            elif not path.is_dir() or path.is_symlink():
                others.append(path)
            elif path.resolve() != target.resolve():
                folders.append(path.name)
    return known, others, failures


def _pad(source: Path, target: Path, request: Request, scheduler: str | None, force: bool) -> bool:
    """Pads one file, and returns whether that worked. An error is printed, not raised."""
    made = [folder for folder in target.parents if not folder.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        files.pad_file(source, target, request, scheduler, force)
    except Exception as error:
        signals.check()
        message = cause(error)
        say(message if str(source) in message else f"{source}: {message}")
        return False
    finally:
        with contextlib.suppress(OSError):  # Remove the new folders only if they are empty.
            for folder in made:
                folder.rmdir()
    return True
