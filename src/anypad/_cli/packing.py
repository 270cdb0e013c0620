"""Values that a file stores as other numbers: with a scale, an offset, or a marker for "missing".

Flags always give unpacked values, never stored numbers. A mode that copies moves the stored numbers
as they are, and only its fills are packed. Any other mode works on unpacked values.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from anypad._cli import jobs
from anypad._cli.jobs import Job
from anypad._spec.modes.base import Mode
from anypad._spec.modes.copying import Constant
from anypad._types import Array

_MARKERS = "_FillValue", "missing_value"
PACKING = "scale_factor", "add_offset", "_Unsigned", *_MARKERS
VALID = "valid_range", "valid_min", "valid_max"


@dataclass(frozen=True)
class Packing:
    """How a file's stored numbers map to values: `value = stored * scale + offset`.

    The scale and the offset may have one entry per item of the last axis. `markers` are the stored
    numbers that mean "missing" (nodata).
    """

    dtype: np.dtype
    scale: Any = 1
    offset: Any = 0
    markers: tuple[Any, ...] = ()
    is_unsigned: bool = False  # Classic NetCDF keeps unsigned integers as signed ones.
    name: str = "the file"
    # Readers differ on whether these two mark missing values, so only modes that compute mask them.
    valid_range: tuple[Any, Any] | None = None
    default_fill: Any = None  # What NetCDF puts in cells that were never written.

    @classmethod
    def from_attributes(cls, dtype: np.dtype, attributes: Mapping[Any, Any], name: str) -> Self:
        """Reads the packing from a variable's attributes, by the CF conventions."""
        if dtype.kind not in "iuf":
            return cls(dtype, name=name)
        given = [m for key in _MARKERS for m in np.ravel(attributes.get(key, [])) if m is not None]
        if not given and is_time(attributes) and dtype == np.int64:
            given = [np.iinfo(dtype).min]  # How xarray writes NaT.
        is_unsigned = dtype.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true"
        return cls(
            dtype,
            np.asarray(attributes.get("scale_factor", 1), float).item(),
            np.asarray(attributes.get("add_offset", 0), float).item(),
            tuple(np.asarray(marker).astype(dtype).item() for marker in given),
            is_unsigned,
            name,
            _valid_range(dtype, attributes, is_unsigned),
        )

    @property
    def is_scaled(self) -> bool:
        return bool(np.any(self.scale != 1) or np.any(self.offset != 0))

    @property
    def is_plain(self) -> bool:
        """True if the stored numbers are the values."""
        return not (self.is_scaled or self.is_unsigned or any(m == m for m in self.markers))

    @property
    def _numbers(self) -> np.dtype:
        """The dtype that the stored bytes really have: unsigned if the file says so."""
        return np.dtype(self.dtype.str.replace("i", "u")) if self.is_unsigned else self.dtype

    @property
    def _unpacked(self) -> np.dtype:
        is_exact = self.dtype.kind in "fc" and not self.is_scaled
        return self.dtype.newbyteorder("=") if is_exact else np.promote_types(self.dtype, float)

    def unpack(self, stored: Array) -> Array:
        return _each_block(self._unpack, stored, self._unpacked)

    def pack(self, values: Array) -> Array:
        return _each_block(self._pack, values, self.dtype)

    def _unpack(self, stored: np.ndarray) -> np.ndarray:
        values = stored.astype(self._numbers, copy=False).astype(self._unpacked)
        is_unwritten = self.default_fill is not None and stored == self.default_fill
        values[np.isin(stored, self.markers) | self._is_invalid(stored) | is_unwritten] = np.nan
        if self.dtype.kind in "iu" and self.dtype.itemsize == 8 and (abs(values) > 2**53).any():
            raise ValueError(
                f"{self.name} has integers too large to compute with. Use a mode that only copies"
            )
        return values * self.scale + self.offset if self.is_scaled else values

    def _is_invalid(self, stored: np.ndarray) -> np.ndarray:
        if self.valid_range is None:
            return np.zeros(stored.shape, bool)
        numbers = stored.astype(self._numbers, copy=False)
        return np.asarray((numbers < self.valid_range[0]) | (numbers > self.valid_range[1]))

    def _pack(self, values: np.ndarray) -> np.ndarray:
        numbers = (values - self.offset) / self.scale if self.is_scaled else values
        is_missing, markers = np.isnan(numbers), self.markers
        if self.dtype.kind in "iu":
            markers = markers or (() if self.default_fill is None else (self.default_fill,))
            numbers, limits = np.where(is_missing, 0, np.round(numbers)), np.iinfo(self._numbers)
            is_wrong = (numbers < limits.min) | (numbers > limits.max)
            self._refuse(values, is_wrong | (is_missing & (not markers)), self._range())
        stored = np.asarray(numbers).astype(self._numbers).astype(self.dtype, copy=False)
        is_taken = np.isin(stored, self.markers) & ~is_missing
        self._refuse(values, is_taken, "that would be its marker of a missing value")
        if markers:
            stored[is_missing] = markers[0]
        return stored

    def _pack_valid(self, values: np.ndarray) -> np.ndarray:
        stored = self._pack(values)
        is_invalid = self._is_invalid(stored) & ~np.isnan(values)
        self._refuse(values, is_invalid, "that is outside its valid range")
        return stored

    def _ends(self) -> tuple[Any, Any]:
        """The lowest and highest value that the stored integers can represent."""
        limits = np.iinfo(self._numbers)
        ends = [limit * self.scale + self.offset for limit in (limits.min, limits.max)]
        return np.max(np.minimum(*ends)), np.min(np.maximum(*ends))

    def _range(self) -> str:
        return "its {} holds {:.6g} to {:.6g}".format(self._numbers.name, *self._ends())

    def _refuse(self, values: np.ndarray, where: np.ndarray, reason: str) -> None:
        if where.any():
            value = np.broadcast_to(values, where.shape)[where][0]
            raise ValueError(
                f"the border has {value:.6g}, which {self.name} cannot store: {reason}"
            )

    def _stored_fill(self, fill: Any) -> Any:
        if np.asarray(fill).dtype.kind not in "biuf":
            return fill  # `pad` says what is wrong with it.
        if self.is_scaled or self.is_unsigned:
            stored = self._pack(np.asarray(fill, float)).tolist()
        else:
            stored = self.markers[0] if self.markers and fill != fill else fill
        if (self._is_invalid(np.asarray(stored)) & ~np.isin(stored, self.markers)).any():
            message = f"{fill} is outside the valid range of {self.name}, so it may read as missing"
            warnings.warn(message, stacklevel=1)
        return stored

    def _default(self) -> Any:
        """The default fill: missing if there is a marker, else the storable value nearest zero."""
        if self.markers:
            return np.nan
        nearest = np.clip(0, *self._ends()).item() if self.dtype.kind in "iu" else 0
        if nearest:
            warnings.warn(f"the border is {nearest:.6g}, since {self._range()}", stacklevel=1)
        return nearest

    def pad(self, stored: Array, job: Job) -> Array:
        """Pads stored numbers. The default fill is missing if there is a marker, and else zero."""
        used = jobs.used_modes(job)
        if any(map(jobs.is_default, used)):
            job = jobs.with_default(job, self._default())
        if not all(mode.only_copies for mode in used):
            return self._pad_values(stored, job)
        if self.is_plain and self.valid_range is None:
            return jobs.run(stored, job)

        def packed(mode: Mode) -> Mode:
            fills = {field: fill for field, fill in mode.fills.items() if fill is not None}
            return mode.with_operands({field: self._stored_fill(f) for field, f in fills.items()})

        return jobs.run(stored, jobs.with_modes(job, packed))

    def _pad_values(self, stored: Array, job: Job) -> Array:
        """Pads in modes that compute, by unpacking, padding and packing again where needed."""
        has_other_markers = self.valid_range is not None or self.default_fill is not None
        needs_floats = not all(m.only_copies or m.takes_integers for m in jobs.used_modes(job))
        is_refused = needs_floats and self.dtype.kind != "f"  # Integers may be labels or counts.
        if self.is_plain and (is_refused or not has_other_markers):
            return jobs.run(stored, job)
        packed = _each_block(self._pack_valid, jobs.run(self.unpack(stored), job), self.dtype)
        if not has_other_markers and len(self.markers) < 2:
            return packed
        # Unpacking made all kinds of missing value alike, so the interior is copied instead.
        constant = jobs.with_modes(job, lambda _: Constant(1))
        is_border = jobs.run(np.zeros_like(stored, bool), constant)
        return np.where(is_border, packed, jobs.run(stored, constant))

    def with_marker(self, stored: Array) -> tuple[Self, Array]:
        """Adds a missing-value marker: NaN for floats, and else an end of the integer range.

        Returns the new packing and the array. If the array already holds that integer, an error is
        raised, for a Dask array only when it is computed.
        """
        if self.dtype.kind == "f":
            return replace(self, markers=(np.nan,)), stored
        limits = np.iinfo(self._numbers)
        marker = np.array(limits.min or limits.max, self._numbers).astype(self.dtype).item()

        def checked(block: np.ndarray) -> np.ndarray:
            if (block == marker).any():
                raise ValueError(
                    f"{self.name} has no _FillValue for a missing border, and it uses {marker}, "
                    "the number that would become its _FillValue. Give --value"
                )
            return block

        return replace(self, markers=(marker,)), _each_block(checked, stored, self.dtype)


def is_time(attributes: Mapping[Any, Any]) -> bool:
    return " since " in str(attributes.get("units", ""))


def _valid_range(
    dtype: np.dtype, attributes: Mapping[Any, Any], is_unsigned: bool
) -> tuple[Any, Any] | None:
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


def pad_by_attributes(
    stored: Array, attributes: Mapping[Any, Any], job: Job, name: str, default_fill: Any = None
) -> tuple[Array, dict[Any, Any]]:
    """Pads an array whose CF attributes give its packing. Returns the result and its attributes."""
    packing, kept = Packing.from_attributes(stored.dtype, attributes, name), dict(attributes)
    if "_FillValue" not in attributes:
        packing = replace(packing, default_fill=default_fill)
    # A stored zero would pass for a measurement, or for a date.
    lacks_marker = not packing.markers and (packing.is_scaled or is_time(attributes))
    if (
        lacks_marker
        and stored.dtype.kind in "iuf"
        and any(map(jobs.is_default, jobs.used_modes(job)))
    ):
        packing, stored = packing.with_marker(stored)
        kept["_FillValue"] = stored.dtype.type(packing.markers[0])
    return packing.pad(stored, job), kept


def _each_block(function: Callable[[np.ndarray], np.ndarray], x: Array, dtype: np.dtype) -> Array:
    if isinstance(x, np.ndarray):
        return function(x)
    return x.map_blocks(function, meta=np.empty((0,) * x.ndim, dtype))
