"""Values that a file stores as other numbers: with a scale, an offset, or a marker for "missing".

xarray keeps these in a variable's `encoding`, and a file in its attributes. The keys are CF's in
both, so this is the one account of what they mean, and of which values they can hold.
"""

import cmath
import contextlib
import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from anypad._types import Array

MARKERS = "_FillValue", "missing_value"
VALID = "valid_range", "valid_min", "valid_max"
PACKING = "scale_factor", "add_offset", "_Unsigned", *MARKERS, *VALID


@dataclass(frozen=True)
class Packing:
    """How stored numbers map to values: `value = stored * scale + offset`.

    The scale and the offset may have one entry per item of the last axis. `markers` are the stored
    numbers that mean "missing" (nodata). Arrays may be NumPy's or Dask's.
    """

    dtype: np.dtype
    scale: float | np.ndarray = 1
    offset: float | np.ndarray = 0
    markers: tuple[float, ...] = ()
    is_unsigned: bool = False  # Classic NetCDF keeps unsigned integers as signed ones.
    # Readers differ on whether these two mark missing values. Unpacking takes it that they do.
    valid_range: tuple[float, float] | None = None
    default_fill: float | None = None  # What NetCDF puts in cells that were never written.

    @classmethod
    def from_attributes(
        cls, dtype: np.dtype, attributes: Mapping[Any, Any], default_fill: float | None = None
    ) -> Self:
        if dtype.kind not in "iuf":
            return cls(dtype)
        is_unsigned = dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
        markers = markers_in(attributes, dtype, MARKERS)
        if not markers and is_time(attributes) and dtype == np.int64:
            markers = (np.iinfo(dtype).min,)  # How xarray writes NaT.
        return cls(
            dtype,
            _number(attributes, "scale_factor", 1),
            _number(attributes, "add_offset", 0),
            markers,
            is_unsigned,
            _valid_range(dtype, attributes, is_unsigned),
            None if "_FillValue" in attributes else default_fill,
        )

    @functools.cached_property
    def is_scaled(self) -> bool:
        return bool(np.count_nonzero(self.scale != 1) or np.count_nonzero(self.offset))

    @property
    def is_plain(self) -> bool:
        """True if the stored numbers are the values."""
        has_marker = not all(map(cmath.isnan, self.markers))  # NaN stands for itself.
        return not (self.is_scaled or self.is_unsigned or has_marker)

    @property
    def has_missing(self) -> bool:
        """True if it can store a missing value."""
        return bool(self.markers) or self.dtype.kind in "fc"

    @property
    def numbers(self) -> np.dtype:
        """The dtype that the stored bytes really have: unsigned if the file says so."""
        return np.dtype(self.dtype.str.replace("i", "u")) if self.is_unsigned else self.dtype

    @property
    def unpacked(self) -> np.dtype:
        """The float dtype that holds the values."""
        is_exact = self.dtype.kind in "fc" and not self.is_scaled
        return self.dtype.newbyteorder("=") if is_exact else np.promote_types(self.dtype, float)

    def unpack(self, stored: Array) -> Array:
        """The values, with NaN for missing ones."""
        return _each_block(self._unpack, stored, self.unpacked)

    def pack(self, values: Array) -> Array:
        """The stored numbers of values that it `holds`."""
        return _each_block(self._pack, values, self.dtype)

    def holds(self, *parts: Array) -> bool:
        """True if a reader gets each of these values back, to within half a step of the scale."""
        flags = [_each_block(self._is_held, part, np.dtype(bool)).all() for part in parts]
        return bool(functools.reduce(operator.and_, flags, True))  # Lazy parts take one pass.

    def _unpack(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(self.numbers, copy=False).astype(self.unpacked)
        values[self._is_missing(stored)] = np.nan
        if self.dtype.kind in "iu" and self.dtype.itemsize == 8 and (abs(values) > 2**53).any():
            raise ValueError("its integers are too large to compute with. Use a mode that copies")
        if self.is_scaled:
            values *= self.scale
            values += self.offset
        return values

    def _is_missing(self, stored: np.ndarray) -> np.ndarray:
        is_missing = np.zeros(stored.shape, bool)
        for marker in {*self.markers, self.default_fill} - {None}:
            is_missing |= stored == marker
        if self.valid_range is not None:
            numbers, (low, high) = stored.astype(self.numbers, copy=False), self.valid_range
            is_missing = is_missing | (numbers < low) | (numbers > high)
        return np.asarray(is_missing)

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        if not self.is_scaled:
            return np.round(values) if self.dtype.kind in "iu" else values
        numbers = np.asarray(values - np.float64(self.offset))
        numbers /= self.scale
        return np.round(numbers, out=numbers) if self.dtype.kind in "iu" else numbers

    def _pack(self, values: np.ndarray) -> np.ndarray:
        numbers = self._scaled(values)
        with np.errstate(invalid="ignore", over="ignore"):
            stored = np.asarray(numbers).astype(self.numbers).astype(self.dtype, copy=False)
        if self.markers:
            stored[np.isnan(numbers)] = self.markers[0]
        return stored

    def _is_held(self, values: np.ndarray) -> np.ndarray:
        numbers, stored = self._scaled(values), self._pack(values)
        if self.dtype.kind in "iu":
            is_same = stored.astype(self.numbers) == (numbers if self.is_scaled else values)
        else:
            is_same = np.isfinite(stored) == np.isfinite(numbers)
        return np.where(np.isnan(numbers), self.has_missing, is_same & ~self._is_missing(stored))


def is_time(attributes: Mapping[Any, Any]) -> bool:
    """True for counts since a date, and for the durations that xarray writes."""
    is_duration = str(attributes.get("dtype")).startswith("timedelta64")
    return is_duration or " since " in str(attributes.get("units", ""))


def markers_in(
    attributes: Mapping[Any, Any], dtype: np.dtype, keys: tuple[str, ...]
) -> tuple[float, ...]:
    """The stored numbers that these attributes name.

    One that the dtype cannot hold, such as NaN among integers, marks no cell. Nor does text.
    """
    if dtype.kind not in "iufc":
        return ()
    given = [np.ravel(attributes[key]) for key in keys if key in attributes]
    is_unsigned, found = dtype.kind == "i" and "_Unsigned" in attributes, []
    for marker in [marker for each in given if each.dtype.kind in "iuf" for marker in each]:
        with np.errstate(invalid="ignore", over="ignore"):
            stored = marker.astype(dtype)
        unsigned = int(stored) % 256**dtype.itemsize if is_unsigned else stored
        if dtype.kind in "fc" or marker in (stored, unsigned):
            found.append(stored.item())
    return tuple(found)


def _number(attributes: Mapping[Any, Any], key: str, default: float) -> float:
    with contextlib.suppress(TypeError, ValueError):
        return float(np.asarray(attributes.get(key, default), float).item())
    raise ValueError(f"its {key} must be one number, but is {attributes[key]!r}")


def _valid_range(
    dtype: np.dtype, attributes: Mapping[Any, Any], is_unsigned: bool
) -> tuple[float, float] | None:
    """A variable's valid range, in stored numbers, or None.

    Some files give it in unpacked floats, against the CF conventions. Such a range is ignored.
    """
    ends = attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)
    given = [np.ravel(attributes[key]) for key in VALID if key in attributes]
    is_packed = dtype.kind != "f" and {"scale_factor", "add_offset"} & attributes.keys()
    if not given or any(each.dtype.kind not in ("iu" if is_packed else "iuf") for each in given):
        return None
    low, high = np.ravel(attributes.get("valid_range", ends))[[0, -1]].tolist()
    if is_unsigned:
        low, high = (end % 256**dtype.itemsize if -np.inf < end < 0 else end for end in (low, high))
    return low, high


def _each_block(function: Callable[[np.ndarray], np.ndarray], x: Array, dtype: np.dtype) -> Array:
    if isinstance(x, np.ndarray):
        return function(x)
    return x.map_blocks(function, meta=np.empty((0,) * x.ndim, dtype))
