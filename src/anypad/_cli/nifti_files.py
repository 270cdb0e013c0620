"""NIfTI volumes, through NiBabel. The affine moves, so that anatomy stays where it was."""

import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from anypad._cli import jobs, limits
from anypad._cli.messages import not_kept, reading
from anypad._cli.packing import Packing
from anypad._cli.request import Request

_AXES = "x", "y", "z", "t", "u", "v", "w"


def pad_nifti(source: Path, target: Path, request: Request) -> None:
    with reading(source):
        image: Any = nibabel.loadsave.load(source)
        if not hasattr(image, "get_sform"):  # CIFTI has the same suffix.
            raise ValueError("it holds no volume")
        stored, ratio = image.dataobj, limits.DEFLATE if source.suffix.lower() == ".gz" else 1
        size = math.prod(stored.shape) * stored.dtype.itemsize
        limits.check_declared(stored.shape, size, source.stat().st_size * ratio)
        x = np.asarray(stored.get_unscaled())
    job = request.job(x.shape, request.fill(x.dtype), _AXES[: x.ndim], range(min(3, x.ndim)))
    limits.check_result(x, job, source)
    packing = Packing(x.dtype, float(stored.slope), float(stored.inter), name=str(source))
    padded = type(image)(packing.pad(x, job), None, image.header)
    header = padded.header
    header.set_slope_inter(stored.slope, stored.inter)  # NiBabel then writes the numbers as given.
    _move(header, image, [jobs.cells_before(job, axis) for axis in range(4)])
    _move_slices(header, image.header, job)
    padded.to_filename(target)


def _move(header: Any, image: Any, before: list[int]) -> None:
    """Shifts the qform, the sform and the time offset by the padding before the data.

    Only the translations change, so that no rotation is rounded again.
    """

    def moved(affine: np.ndarray) -> Any:
        return affine[:3] @ [*np.negative(before[:3]), 1]

    if header["qform_code"]:
        origin = moved(image.header.get_qform())
        header["qoffset_x"], header["qoffset_y"], header["qoffset_z"] = origin
    # With no qform and no sform, readers centre the volume, and that would move the anatomy.
    if header["sform_code"] or not header["qform_code"]:
        affine = image.affine.copy()
        affine[:3, 3] = moved(affine)
        header.set_sform(affine, int(header["sform_code"]) or "aligned")
    header["toffset"] -= before[3] * header["pixdim"][4]


def _move_slices(header: Any, old: Any, job: jobs.Job) -> None:
    """Shifts the range of slices that the slice timing applies to, so that it excludes the border.

    If part of that range is cropped, the timing is dropped.
    """
    axis = old.get_dim_info()[2]
    if not old["slice_code"] or axis not in job:
        return
    size, (before, after), _ = job[axis]
    first, last = int(old["slice_start"]) + before, (int(old["slice_end"]) or size - 1) + before
    if first < 0 or last >= before + size + after:
        header["slice_code"] = first = last = 0
        not_kept("the timing of slices")
    header["slice_start"], header["slice_end"] = first, last
