"""Pads an image or a map. GDAL tells which of the two it is, and which files belong to it."""

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import rasterio

from anypad._backends.packed import AxisPaddings
from anypad._checks import not_kept
from anypad._cli import readback
from anypad._cli.flags import Flags
from anypad._cli.messages import lost, reading
from anypad._cli.pictures import geotiff_files, imagej, pillow_files, tiff_files, tiff_tags
from anypad._cli.pictures.picture import Picture, pad_picture
from anypad._cli.readback import Sliceable
from anypad._packing import Packing

_LUMA = 0.299, 0.587, 0.114


class _GdalView(NamedTuple):
    """What GDAL finds of an image, apart from its cells. The texts serve only to compare views."""

    sidecars: tuple[str, ...] = ()  # The other files that it reads with it.
    place: str | None = None
    meaning: str = ""  # Of its numbers.
    notes: str = ""  # All its metadata that does not follow from the cells.
    summaries: str = ""


def _view(path: Path, *, is_alone: bool = False) -> _GdalView:
    # GDAL does not read every image, and then it reads no file beside it either.
    with (
        contextlib.suppress(rasterio.RasterioIOError, UnicodeError),
        geotiff_files.opened(path, is_alone=is_alone) as file,
    ):
        sidecars = tuple(Path(name).name for name in file.files[1:])
        points, _ = file.gcps
        is_placed = not file.transform.is_identity or points or file.rpcs
        return _GdalView(
            sidecars,
            place=repr((file.transform[:], file.crs, len(points), file.rpcs))
            if is_placed
            else None,
            meaning=repr((file.nodatavals, file.mask_flag_enums, file.scales, file.offsets)),
            notes=geotiff_files.notes_of(file) if sidecars or is_alone else "",
            summaries=repr((file.overviews(1), file.tags(1))),
        )
    return _GdalView()


def check_place(target: Path, *, remove: bool = False) -> None:
    """Refuses a target beside files that describe an older one. Readers would trust those."""
    view = _view(target) if target.exists() else _GdalView()
    if view.sidecars and view._replace(sidecars=()) != _view(target, is_alone=True):
        if remove:
            target.unlink()
        names = ", ".join(view.sidecars)
        raise ValueError(f"{names} would not fit a new {target}. Write elsewhere, or delete that")


def _is_tiff(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff")


def pad(source: Path, target: Path, flags: Flags) -> None:
    with reading(source):
        view = _view(source)
        alone = _view(source, is_alone=True) if view.sidecars else view
        is_map = _is_tiff(target) and (
            view.place is not None
            or view.meaning != alone.meaning
            or (_is_tiff(source) and tiff_files.is_for_gdal(source))
        )
        if is_map and _is_tiff(source):
            tiff_files.check_one_page(source)
    if is_map:
        geotiff_files.pad_geotiff(source, target, flags)
        if _is_tiff(source):
            tiff_tags.check_none_lost(source, target)
        return
    if view.place:
        raise ValueError(f"{source} has a georeference, which only a TIFF can hold. Write a .tif")
    if view.notes != alone.notes or view.meaning != alone.meaning:
        lost(f"the metadata in {', '.join(view.sidecars)}")
    else:
        not_kept(*view.sidecars)  # Statistics and overviews, which follow from the cells.
    _pad_image(source, target, flags)


def _pad_image(source: Path, target: Path, flags: Flags) -> None:
    with reading(source):
        picture = tiff_files.read(source) if _is_tiff(source) else pillow_files.read(source)
    if not _is_tiff(target):
        picture = picture.with_straight_alpha()
    if (flags.value or "").lower() == "transparent":
        picture = picture.with_alpha()
    packing = imagej.calibration(picture, flags) or Packing(picture.pixels.dtype)
    result, is_unpacked, paddings = pad_picture(picture, flags, source, packing)
    if is_unpacked:
        raise ValueError(f"the calibration of {source} cannot hold that border. Give a --value")
    if picture.format != ("TIFF" if _is_tiff(target) else pillow_files.format_of(target)):
        not_kept(*picture.only_in_format)
    write = tiff_files.write if _is_tiff(target) else pillow_files.write
    write(target, result)
    with readback.reading_back():
        if _is_tiff(target):
            old = Sliceable(
                picture.pixels.shape[: len(picture.stack) + 2], picture.pixels.__getitem__
            )
            readback.check(
                "the image", old, tiff_files.cells_of(target, result.stack_shape), paddings
            )
        else:
            _check_colours(picture, target, paddings)


def _check_colours(picture: Picture, target: Path, paddings: AxisPaddings) -> None:
    found = pillow_files.read(target)

    def agree(a: np.ndarray, b: np.ndarray) -> bool:
        if not found.is_lossy:
            return bool(np.allclose(a, b, 0, 1e-6))
        error = 255 * np.abs((a - b)[..., :3] @ _LUMA)  # Chroma is coarser, and is left out.
        step = found.jpeg.luma_step if found.jpeg else 0
        return bool(error.mean() <= 8 + step / 2 + 255 / error.size)

    readback.check("the image", _colours(picture), _colours(found), paddings, agree)


def _colours(picture: Picture) -> Sliceable:
    """The pixels as they look, from 0 to 1, since formats store the same colours in other ways."""

    def read(at: tuple[slice, ...]) -> np.ndarray:
        levels = np.atleast_3d(picture.pixels[at]) / (2**picture.bits - 1)
        if picture.palette is not None:
            levels = (picture.palette[picture.pixels[at].astype(int)] >> 8) / 255
        elif not picture.mode.endswith("A"):
            levels = 1 - levels if picture.is_negative else levels
            levels = np.dstack([levels, np.ones(levels.shape[:2])])
        colours, alpha = levels[..., :-1], levels[..., -1:]
        rgb = np.broadcast_to(colours, (*alpha.shape[:2], max(3, colours.shape[2])))
        return np.dstack([rgb * alpha, alpha])

    return Sliceable(picture.pixels.shape[:2], read)
