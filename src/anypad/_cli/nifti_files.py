"""NIfTI volumes, through NiBabel. The affine moves, so that anatomy stays where it was."""

import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.openers import ImageOpener
from nibabel.volumeutils import array_to_file

from anypad._backends.packed import Paddings, pad_packed, widths_of
from anypad._checks import not_kept
from anypad._cli import limits, readback
from anypad._cli.messages import reading
from anypad._cli.readback import Cells
from anypad._cli.request import Request
from anypad._packing import Packing

_AXES = "x", "y", "z", "t", "u", "v", "w"


def pad(source: Path, target: Path, request: Request) -> None:
    with reading(source):
        image: Any = nibabel.loadsave.load(source)
        if not hasattr(image, "get_sform"):  # CIFTI has the same suffix.
            raise ValueError("it holds no volume")
        stored, ratio = image.dataobj, limits.DEFLATE if source.suffix.lower() == ".gz" else 1
        size = math.prod(stored.shape) * stored.dtype.itemsize
        limits.check_declared(stored.shape, size, source.stat().st_size * ratio)
        x = np.asarray(stored.get_unscaled())
        # Loading mends some fields of the header, and clears others. This one is as it is stored.
        with ImageOpener(str(source)) as file:
            header = image.header_class.from_fileobj(file, check=False)
    usual = [[axis] for axis in range(min(3, x.ndim))]
    job = request.job(x.shape, request.fill(x.dtype), _AXES[: x.ndim], usual)
    limits.check_result(x, job, source)
    packing = Packing(x.dtype, float(stored.slope), float(stored.inter))
    y, kept = pad_packed(x, packing, job)
    if kept is not packing:
        not_kept("the scale, which cannot hold the border")
        header.set_data_dtype(y.dtype)
        header.set_slope_inter(1, 0)
    spacings = header["pixdim"].copy()
    header.set_data_shape(y.shape)
    header["pixdim"] = spacings
    _move(header, image.header, [widths_of(job, axis)[0] for axis in range(4)])
    _move_slices(header, job)
    with ImageOpener(str(target), "wb") as file:
        header.write_to(file)
        array_to_file(y, file.fobj, header.get_data_dtype(), header.get_data_offset())
    with readback.reading_back():
        new: Any = nibabel.loadsave.load(target, keep_file_open=True)
        old = Cells(x.shape, lambda at: packing.unpack(x[at]) if packing.is_scaled else x[at])
        agree = readback.is_close if packing.is_scaled else readback.is_same
        readback.check("the volume", old, new.dataobj, job, agree)


def _move(header: Any, old: Any, before: list[int]) -> None:
    """Shifts the qform, the sform and the time offset by the padding before the data.

    Only the translations change, so that no rotation is rounded again. A volume with neither form
    gets none: readers differ on which side is its left, and a form would settle that for them.
    """
    corner = [*np.negative(before[:3]), 1]
    if old["qform_code"]:
        header["qoffset_x"], header["qoffset_y"], header["qoffset_z"], _ = old.get_qform() @ corner
    if old["sform_code"]:
        header["srow_x"][3], header["srow_y"][3], header["srow_z"][3], _ = old.get_sform() @ corner
    if before[3]:
        header["toffset"] -= before[3] * header["pixdim"][4]


def _move_slices(header: Any, job: Paddings) -> None:
    """Shifts the range of slices that the slice timing applies to, so that it excludes the border.

    If part of that range is cropped, the timing is dropped.
    """
    axis = header.get_dim_info()[2]
    if not header["slice_code"] or axis not in job:
        return
    size, (before, after), _ = job[axis]
    first, last = (
        int(header["slice_start"]) + before,
        (int(header["slice_end"]) or size - 1) + before,
    )
    if first < 0 or last >= before + size + after:
        header["slice_code"] = first = last = 0
        not_kept("the timing of slices")
    header["slice_start"], header["slice_end"] = first, last
