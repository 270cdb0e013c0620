"""A variable's `encoding`, which says how xarray stores it in a file."""

import warnings
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

_OF_SHAPE = "chunks", "preferred_chunks", "chunksizes", "shards", "original_shape", "contiguous"
_PACKING = "dtype", "scale_factor", "add_offset", "_Unsigned"
# The key that records the labels' original dtype, when missing values have widened it. xarray does
# not write it to a file.
FIRST_DTYPE = "anypad_dtype"


def for_any_shape(encoding: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    """The encoding without the entries that depend on the shape."""
    return {key: value for key, value in encoding.items() if key not in _OF_SHAPE}


def can_pack(values: Any, encoding: Mapping[Hashable, Any]) -> bool:
    """False if xarray would write these into integers that cannot hold them."""
    stored, values = np.dtype(encoding.get("dtype", float)), np.asarray(values)
    if stored.kind not in "iu" or values.dtype.kind not in "iufM":
        return True
    is_missing = pd.isna(values)
    if is_missing.any() and all(encoding.get(k) is None for k in ("_FillValue", "missing_value")):
        return False
    if values.dtype.kind == "M":
        return True  # xarray checks the range of times itself.
    kind = {"true": "u", "false": "i"}.get(str(encoding.get("_Unsigned")).lower(), stored.kind)
    limits = np.iinfo(np.dtype(f"{kind}{stored.itemsize}"))
    offset, scale = encoding.get("add_offset", 0), encoding.get("scale_factor", 1)
    packed = np.round((values[~is_missing].astype(float) - offset) / scale)
    return bool(((limits.min <= packed) & (packed <= limits.max)).all())


def warn_if_unpackable(name: Hashable, fills: list[Any], encoding: Mapping[Hashable, Any]) -> None:
    misfits = [fill for fill in fills if not can_pack(fill, encoding)]
    if misfits:
        packing = {key: encoding[key] for key in _PACKING if key in encoding}
        warnings.warn(
            f"the encoding of {name!r}, {packing}, cannot hold the fill {misfits[0]!r}, so a file "
            "would get another value. Use value=numpy.nan with a _FillValue, or drop_encoding()",
            stacklevel=1,
        )


def relabelled(old: xr.Variable, labels: Any, *, notes_dtype: bool) -> xr.Variable:
    """New labels, with the attributes and as much of the encoding as still holds."""
    new = xr.Variable(old.dims, labels, dict(old.attrs), for_any_shape(old.encoding))
    if notes_dtype:
        new.encoding.setdefault(FIRST_DTYPE, old.dtype)
    is_packed = "dtype" in new.encoding
    if is_packed and (notes_dtype if new.chunks else not can_pack(labels, new.encoding)):
        new.encoding = _unpacked(new.encoding)
    return new


def for_computed(values: Any, encoding: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    """The encoding for computed values: without its packing, if they do not fit that.

    Lazy values are assumed not to fit.
    """
    fits = can_pack(values if isinstance(values, np.ndarray) else np.inf, encoding)
    return dict(encoding) if fits else _unpacked(encoding)


def _unpacked(encoding: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
    return {key: value for key, value in encoding.items() if key not in _PACKING}


def restored(labels: xr.Variable) -> xr.Variable:
    """The labels in their original dtype, if that holds them all again.

    Lazy labels are left as they are, and not computed.
    """
    if FIRST_DTYPE not in labels.encoding or labels.chunks or pd.isna(labels.values).any():
        return labels
    encoding = dict(labels.encoding)
    dtype, values = encoding.pop(FIRST_DTYPE), labels.values
    if isinstance(dtype, np.dtype):
        with np.errstate(invalid="ignore"):
            narrow = values.astype(dtype)
    else:
        narrow = pd.Index(values).astype(dtype)
    is_same = (np.asarray(narrow) == values).all()
    return xr.Variable(labels.dims, narrow, labels.attrs, encoding) if is_same else labels
