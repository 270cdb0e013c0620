"""Pads an image in its displayed orientation, and keeps the type of its samples."""

import contextlib
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import rasterio

from anypad._backends.packed import Paddings
from anypad._checks import not_kept
from anypad._cli import readback
from anypad._cli.messages import reading
from anypad._cli.pictures import geotiff_files, imagej, pillow_files, tiff_files
from anypad._cli.pictures.colours import padded
from anypad._cli.pictures.picture import Picture
from anypad._cli.readback import Cells
from anypad._cli.request import Request
from anypad._packing import Packing

_LUMA = 0.299, 0.587, 0.114


class _View(NamedTuple):
    """What GDAL finds of an image, apart from its cells."""

    sidecars: tuple[str, ...] = ()  # The other files that it reads with it.
    place: Any = None
    meaning: Any = None  # Of its numbers.
    summaries: Any = None


def _view(path: Path, *, is_alone: bool = False) -> _View:
    # GDAL does not read every image, and then it reads no file beside it either.
    with (
        contextlib.suppress(rasterio.RasterioIOError, UnicodeError),
        geotiff_files.opened(path, is_alone=is_alone) as file,
    ):
        is_placed = not file.transform.is_identity or file.gcps[0] or file.rpcs
        place = repr((file.transform[:], file.crs, len(file.gcps[0]), file.rpcs))
        return _View(
            tuple(Path(name).name for name in file.files[1:]),
            place if is_placed else None,
            repr((file.nodatavals, file.mask_flag_enums, file.scales, file.offsets)),
            (file.overviews(1), file.tags(1)),
        )
    return _View()


def check_place(target: Path, *, remove: bool = False) -> None:
    """Refuses a target beside files that describe an older one. Readers would trust those."""
    view = _view(target) if target.exists() else _View()
    if view.sidecars and view[1:] != _view(target, is_alone=True)[1:]:
        if remove:
            target.unlink()
        names = ", ".join(view.sidecars)
        raise ValueError(f"{names} would not fit a new {target}. Write elsewhere, or delete that")


def _codec(path: Path) -> ModuleType:
    return tiff_files if path.suffix.lower() in (".tif", ".tiff") else pillow_files


def pad(source: Path, target: Path, request: Request) -> None:
    reader, writer = _codec(source), _codec(target)
    with reading(source):
        view = _view(source)
        alone = _view(source, is_alone=True) if view.sidecars else view
        is_map = view.place or view.meaning != alone.meaning
        is_map = writer is tiff_files and (is_map or (reader is writer and reader.is_map(source)))
        if is_map and reader is tiff_files:
            reader.check_one_page(source)
    if is_map:
        geotiff_files.pad_geotiff(source, target, request)
        return
    if view.place:
        raise ValueError(f"{source} has a georeference, which only a TIFF can hold. Write a .tif")
    with reading(source):
        picture = reader.read(source)
    if (request.value or "").lower() == "transparent":
        picture = picture.with_alpha()
    packing = imagej.calibration(picture, request) or Packing(picture.pixels.dtype)
    result, kept, job = padded(picture, request, source, packing)
    if kept is not packing:
        raise ValueError(f"the calibration of {source} cannot hold that border. Give a --value")
    not_kept(*view.sidecars, *picture.specific * (reader is not writer))
    writer.write(target, result)
    with readback.reading_back():
        _check(picture, result, target, job)


def _check(picture: Picture, result: Picture, target: Path, job: Paddings) -> None:
    rank = len(picture.stack) + 2
    if _codec(target) is tiff_files:
        old = Cells(picture.pixels.shape[:rank], picture.pixels.__getitem__)
        new = tiff_files.cells_of(target, result.pixels.shape[: rank - 2])
        readback.check("the image", old, new, job)
        return
    found = pillow_files.read(target)

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if not found.info.get("is_lossy"):
            return bool(np.allclose(a, b, 0, 1e-6))
        step = np.mean(found.info.get("qtables", [0])[0])  # Chroma is coarser, and is left out.
        return bool(
            np.abs((a - b)[..., :3] @ _LUMA).mean() * 255 <= 8 + step / 2 + 255 / a[..., 0].size
        )

    readback.check("the image", _colours(picture), _colours(found), job, agree)


def _colours(picture: Picture) -> Cells:
    """The pixels as they look, from 0 to 1, since formats store the same colours in other ways."""

    def read(at: tuple[slice, ...]) -> np.ndarray:
        levels = np.atleast_3d(picture.pixels[at]) / (2**picture.bits - 1)
        if picture.palette is not None:
            levels = (picture.palette[picture.pixels[at].astype(int)] >> 8) / 255
        elif not picture.mode.endswith("A"):
            levels = np.dstack(
                [1 - levels if picture.is_negative else levels, np.ones(levels.shape[:2])]
            )
        colours, alpha = levels[..., :-1], levels[..., -1:]
        return np.dstack([np.repeat(colours, 3 if colours.shape[2] == 1 else 1, 2) * alpha, alpha])

    return Cells(picture.pixels.shape[:2], read)
