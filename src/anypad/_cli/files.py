"""The kinds of file, and which code pads each. A kind's libraries are imported only if needed."""

import contextlib
import functools
import importlib
import json
from pathlib import Path

from anypad._cli import staging
from anypad._cli.messages import one_warning, reading
from anypad._cli.request import Request

NPY, IMAGE, NETCDF, NIFTI = "a .npy file", "an image", "a NetCDF file", "a NIfTI volume"
ZARR_ARRAY, ZARR_GROUP = "a Zarr array", "a Zarr group"
SUFFIXES = {
    NPY: (".npy",),
    IMAGE: (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".bmp"),
    NETCDF: (".nc", ".nc4", ".cdf"),
    NIFTI: (".nii", ".nii.gz"),
}
# Each has `pad`, and may have `check_place`, which refuses a target for what lies around it.
_MODULES = {NPY: "npy_files", NIFTI: "nifti_files", NETCDF: "chunked.netcdf_files"}
_MODULES |= {IMAGE: "pictures.images", ZARR_ARRAY: "chunked.zarr_stores"}
_MODULES[ZARR_GROUP] = _MODULES[ZARR_ARRAY]
_LAZY = ZARR_ARRAY, ZARR_GROUP, NETCDF


def kind_by_name(path: Path) -> str | None:
    return next((kind for kind, ends in SUFFIXES.items() if path.name.lower().endswith(ends)), None)


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zarray", ".zgroup"))


def kind_of(path: Path) -> str | None:
    if not path.is_dir():
        return kind_by_name(path)
    if (path / "zarr.json").is_file():
        with reading(path):
            is_array = json.loads((path / "zarr.json").read_bytes())["node_type"] == "array"
        return ZARR_ARRAY if is_array else ZARR_GROUP
    return ZARR_ARRAY if (path / ".zarray").is_file() else ZARR_GROUP if is_zarr(path) else None


def takes_scheduler(path: Path) -> bool:
    return is_zarr(path) or kind_by_name(path) == NETCDF


def pad_file(
    source: Path, target: Path, request: Request, scheduler: str | None, force: bool
) -> None:
    kind = kind_of(source)
    if kind is None:
        known = ", ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
        raise ValueError(f"{source} is not a Zarr folder, and does not end in {known}")
    if kind_by_name(target) != (kind if kind in SUFFIXES else None):
        suffixes = " or ".join(SUFFIXES.get(kind, [".zarr"]))
        raise ValueError(f"{source} is {kind}, so {target} must end in {suffixes}")
    if scheduler is not None and kind not in _LAZY:
        raise ValueError(f"--scheduler is for Zarr and NetCDF, but {source} is {kind}")
    check_free = functools.partial(_check_free, source, target, kind, force)
    is_new = not target.exists()
    with one_warning(source) as lost:
        module = importlib.import_module(f"anypad._cli.{_MODULES[kind]}")
        if hasattr(module, "check_place"):
            module.check_place(target)
        with staging.staged(target, check_free) as path, contextlib.ExitStack() as stack:
            if kind in _LAZY:
                from anypad._cli.chunked.scheduling import runner

                run = stack.enter_context(runner(scheduler, source, path))
                module.pad(source, path, request, run)
            else:
                module.pad(source, path, request)
            if lost() and not is_new and target.samefile(source):
                raise ValueError(f"replacing {source} would lose {lost()}. Write elsewhere")
        if kind == IMAGE and is_new:  # Only now can GDAL say which files it reads with it.
            module.check_place(target, remove=True)


def _check_free(source: Path, target: Path, kind: str, force: bool) -> None:
    """Refuses an existing target, unless --force is given and it is safe to replace."""
    if not target.exists():
        return
    if not (target.is_file() if kind in SUFFIXES else kind_of(target) == kind):
        what = "a file" if kind in SUFFIXES else kind
        raise ValueError(f"{target} exists and is not {what}, so even --force keeps it")
    if target.resolve() in source.resolve().parents:
        raise ValueError(f"{target} holds {source}, so even --force keeps it")
    if not force:
        raise ValueError(f"{target} exists. Add --force to replace it")
