"""Pads an image in its displayed orientation, and keeps the type of its samples."""

import warnings
from pathlib import Path
from types import ModuleType

from anypad._cli.messages import not_kept, reading
from anypad._cli.pictures import imagej, pillow_files, tiff_files
from anypad._cli.pictures.colours import padded
from anypad._cli.request import Request


def _codec(path: Path) -> ModuleType:
    return tiff_files if path.suffix.lower() in (".tif", ".tiff") else pillow_files


def pad_image(source: Path, target: Path, request: Request) -> None:
    reader, writer = _codec(source), _codec(target)
    with reading(source):
        is_map = reader is writer is tiff_files and (_sidecars(source) or reader.is_map(source))
    if is_map:
        from anypad._cli.pictures.geotiff_files import pad_geotiff

        pad_geotiff(source, target, request)
        return
    with reading(source):
        picture = reader.read(source)
    result = padded(picture, request, source, imagej.calibration(picture, str(source)))[0]
    if reader is not writer:
        not_kept(*picture.specific)
    not_kept(*[f"the georeference in {path.name}" for path in _sidecars(source)])
    writer.write(target, result)


def _sidecars(path: Path) -> list[Path]:
    """The files beside an image that GDAL reads with it: a world file, or more metadata."""
    suffix = path.suffix
    worlds = [path.with_suffix(end) for end in (f"{suffix[:2]}{suffix[-1]}w", f"{suffix}w", ".wld")]
    others = [path.with_name(path.name + end) for end in (".aux.xml", ".ovr", ".msk")]
    return [sidecar for sidecar in worlds + others if sidecar.is_file()]


def warn_of_sidecars(target: Path) -> None:
    for path in _sidecars(target):
        warnings.warn(f"{path} does not fit the new {target.name}. Delete it", stacklevel=1)
