"""NIfTI volumes, through NiBabel. The affine moves, so that anatomy stays where it was."""

import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.nifti1 import Nifti1Header
from nibabel.openers import ImageOpener
from nibabel.volumeutils import array_to_file

from anypad._backends.packed import AxisPaddings, pad_packed, widths_of
from anypad._checks import not_kept
from anypad._cli import limits, readback
from anypad._cli.flags import Flags
from anypad._cli.messages import lost, reading
from anypad._cli.readback import Sliceable
from anypad._packing import Packing

_AXES = "x", "y", "z", "t", "u", "v", "w"
_INCREASING, _DECREASING = 1, 2  # The codes of slices that were taken one after another.


def pad(source: Path, target: Path, flags: Flags) -> None:
    with reading(source):
        image: Any = nibabel.loadsave.load(source)
        if not hasattr(image, "get_sform"):  # CIFTI has the same suffix.
            raise ValueError("it holds no volume")
        stored = image.dataobj
        ratio = limits.DEFLATE if source.suffix.lower() == ".gz" else 1
        size = math.prod(stored.shape) * stored.dtype.itemsize
        limits.check_declared(stored.shape, size, source.stat().st_size * ratio)
        x = np.asarray(stored.get_unscaled())
        # Loading mends some fields of the header, and clears others. This one is as it is stored.
        with ImageOpener(str(source)) as file:
            header = image.header_class.from_fileobj(file, check=False)
    usual = [[axis] for axis in range(min(3, x.ndim))]
    paddings = flags.paddings(x.shape, flags.fill(x.dtype), _AXES[: x.ndim], usual)
    limits.check_result(x, paddings, source)
    packing = Packing(x.dtype, float(stored.slope), float(stored.inter))
    y, new_packing = pad_packed(x, packing, paddings)
    if new_packing is not packing:
        not_kept("the scale, which cannot hold the border")
        header.set_data_dtype(y.dtype)
        header.set_slope_inter(1, 0)
    spacings = header["pixdim"].copy()
    header.set_data_shape(y.shape)
    header["pixdim"] = spacings
    _move(header, image.header, [widths_of(paddings, axis)[0] for axis in range(4)])
    _move_slices(header, paddings)
    with ImageOpener(str(target), "wb") as file:
        header.write_to(file)
        array_to_file(y, file.fobj, header.get_data_dtype(), header.get_data_offset())
    with readback.reading_back():
        new: Any = nibabel.loadsave.load(target, keep_file_open=True)
        old = Sliceable(x.shape, lambda at: packing.unpack(x[at]) if packing.is_scaled else x[at])
        agree = readback.is_close if packing.is_scaled else readback.is_same
        readback.check("the volume", old, new.dataobj, paddings, agree)


def _move(header: Nifti1Header, old: Any, before: list[int]) -> None:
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


def _move_slices(header: Nifti1Header, paddings: AxisPaddings) -> None:
    """Shifts the range of slices that the slice timing applies to, so that it excludes the border.

    Times count from the first slice that was taken. So they survive a crop only of the last ones.
    """
    _, _, axis = header.get_dim_info()  # type: ignore[no-untyped-call]
    order = header["slice_code"]
    if not order or axis not in paddings:
        return
    size, (before, after), _ = paddings[axis]
    first = int(header["slice_start"]) + before
    last = (int(header["slice_end"]) or size - 1) + before
    end = before + size + after - 1
    if order == _INCREASING:
        last = min(last, end)
    elif order == _DECREASING:
        first = max(first, 0)
    is_readable = last > 0 or end == 0  # A slice_end of 0 stands for the last slice.
    if not (0 <= first <= last <= end and is_readable):
        header["slice_code"] = first = last = 0
        lost("the timing of slices")
    header["slice_start"], header["slice_end"] = first, last
