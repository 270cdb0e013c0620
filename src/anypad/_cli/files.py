"""Pads one file, or each file in a folder.

Each kind of file has a module with a function `pad`, which is imported only if it is needed. That
writes to a temporary place, and the result is renamed only once it has passed every check.
"""

import contextlib
import functools
import importlib
import json
import os
from pathlib import Path
from typing import NamedTuple

from anypad._cli import signals, staging
from anypad._cli.flags import Flags
from anypad._cli.messages import cause, one_warning, progress_bar, reading, say

_NAMES_SHOWN = 5


class FileOptions(NamedTuple):
    """The flags that say how to write, and not how to pad."""

    scheduler: str | None
    force: bool
    allow_loss: bool


class FileKind(NamedTuple):
    title: str
    module: str
    suffixes: tuple[str, ...] = ()  # A Zarr store has none, since it is known by its contents.
    is_chunked: bool = False


_IMAGE = FileKind(
    "an image", "pictures.images", (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp")
)
_NAMED_KINDS = (
    FileKind("a .npy file", "npy_files", (".npy",)),
    _IMAGE,
    FileKind("a NetCDF file", "chunked.netcdf_files", (".nc", ".nc4", ".cdf"), is_chunked=True),
    FileKind("a NIfTI volume", "nifti_files", (".nii", ".nii.gz")),
)
_ZARR_ARRAY = FileKind("a Zarr array", "chunked.zarr_stores", is_chunked=True)
_ZARR_GROUP = _ZARR_ARRAY._replace(title="a Zarr group")


def _kind_by_name(path: Path) -> FileKind | None:
    return next((kind for kind in _NAMED_KINDS if path.name.lower().endswith(kind.suffixes)), None)


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def _kind_of(path: Path) -> FileKind | None:
    if not path.is_dir():
        return _kind_by_name(path)
    if not is_zarr(path):
        return None
    is_array = (path / ".zarray").is_file()
    if (path / "zarr.json").is_file():
        with reading(path):
            is_array = json.loads((path / "zarr.json").read_bytes())["node_type"] == "array"
    return _ZARR_ARRAY if is_array else _ZARR_GROUP


def pad_file(source: Path, target: Path, flags: Flags, options: FileOptions) -> None:
    kind = _checked_kind(source, target, options)
    check_free = functools.partial(_check_free, source, target, kind, options.force)
    is_new = not target.exists()
    with one_warning(source) as omissions:
        module = importlib.import_module(f"anypad._cli.{kind.module}")
        if hasattr(module, "check_place"):  # It refuses a target for what lies around it.
            module.check_place(target)
        with staging.staged(target, check_free) as path, contextlib.ExitStack() as stack:
            if kind.is_chunked:
                from anypad._cli.chunked.scheduling import writer

                write = stack.enter_context(writer(options.scheduler, source, path))
                module.pad(source, path, flags, write)
            else:
                module.pad(source, path, flags)
            if omissions.everything and not is_new and target.samefile(source):
                raise ValueError(
                    f"replacing {source} would lose {omissions.everything}. Write elsewhere"
                )
            if omissions.losses and not options.allow_loss:
                raise ValueError(
                    f"padding {source} would lose {omissions.losses}. "
                    "Add --allow-loss to write it all the same"
                )
        if kind is _IMAGE and is_new:  # Only now can GDAL say which files it reads with it.
            module.check_place(target, remove=True)


def _checked_kind(source: Path, target: Path, options: FileOptions) -> FileKind:
    kind = _kind_of(source)
    if kind is None:
        known = ", ".join(suffix for each in _NAMED_KINDS for suffix in each.suffixes)
        raise ValueError(f"{source} is not a Zarr folder, and does not end in {known}")
    if _kind_by_name(target) is not (kind if kind.suffixes else None):
        suffixes = " or ".join(kind.suffixes or [".zarr"])
        raise ValueError(f"{source} is {kind.title}, so {target} must end in {suffixes}")
    if options.scheduler is not None and not kind.is_chunked:
        raise ValueError(f"--scheduler is for Zarr and NetCDF, but {source} is {kind.title}")
    return kind


def _check_free(source: Path, target: Path, kind: FileKind, force: bool) -> None:
    """Refuses an existing target, unless --force is given and it is safe to replace."""
    if not target.exists():
        return
    if kind.suffixes and not target.is_file():
        raise ValueError(f"{target} exists and is not a file, so even --force keeps it")
    if not kind.suffixes and _kind_of(target) is not kind:
        raise ValueError(f"{target} exists and is not {kind.title}, so even --force keeps it")
    if target.resolve() in source.resolve().parents:
        raise ValueError(f"{target} holds {source}, so even --force keeps it")
    if not force:
        raise ValueError(f"{target} exists. Add --force to replace it")


def pad_folder(source: Path, target: Path, flags: Flags, options: FileOptions) -> bool:
    """Returns True if every file was padded. A failure is reported, and the rest still run."""
    if target.suffix.lower() == ".zarr":
        raise ValueError(f"{source} is a folder, but not a Zarr array or group")
    if target.is_file() or (_kind_by_name(target) and not target.exists()) or is_zarr(target):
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
        more = f" and {len(others) - _NAMES_SHOWN} more" if len(others) > _NAMES_SHOWN else ""
        say(f"warning: left out, since they are of no kind that anypad pads: {names}{more}")
    for failure in failures:
        say(cause(failure))
    all_succeeded = not failures
    with progress_bar() as show:
        for done, path in enumerate(known):
            show(done, len(known))
            all_succeeded &= _try_file(path, target / path.relative_to(source), flags, options)
    return all_succeeded


def _contents(source: Path, target: Path) -> tuple[list[Path], list[Path], list[OSError]]:
    """The supported files, the unsupported ones, and the errors from listing any folder."""
    known, others = [], []
    failures: list[OSError] = []
    for folder, folders, names in os.walk(source, onerror=failures.append):
        paths = [Path(folder, name) for name in sorted(folders + names) if name[0] != "."]
        folders.clear()
        for path in paths:
            if is_zarr(path) or (_kind_by_name(path) and not path.is_dir()):
                known.append(path)
            elif not path.is_dir() or path.is_symlink():
                others.append(path)
            elif path.resolve() != target.resolve():
                folders.append(path.name)
    return known, others, failures


def _try_file(source: Path, target: Path, flags: Flags, options: FileOptions) -> bool:
    """Pads one file, and returns whether that worked. An error is printed, not raised."""
    kind = _kind_by_name(source)
    if kind and not (kind.is_chunked or is_zarr(source)):
        options = options._replace(scheduler=None)
    made = [folder for folder in target.parents if not folder.exists()]
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        pad_file(source, target, flags, options)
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
