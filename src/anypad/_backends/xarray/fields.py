"""What a mode means for one variable: its own operands, its sign, and its missing value."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from anypad._packing import MARKERS, Packing, markers_in
from anypad._spec.modes.base import Mode, Scaled
from anypad._spec.modes.copying import Constant, is_missing
from anypad._spec.modes.pole import Fold, Pole
from anypad._spec.named import operands_for

# The words with which CF's standard names point along the grid, and along the compass.
_ALONG_GRID = r"(?<![a-z])(?:[xy]|grid_(?:east|north)ward)(?![a-z])"
_ALONG_COMPASS = r"(?<!grid_)(?:east|west|north|south)ward"
_HAS_NO_SIGN = r"square_|(magnitude|angle)_of_|_(coordinate|index|length)"
_BEARING = r"(?<![a-z])(direction|azimuth|orientation)(?![a-z])"
_SPREADS = r":\s*(variance|standard_deviation|range|\w*square\w*|\w*absolute\w*)"


def for_field(mode: Mode, name: Hashable, attributes: Mapping[Any, object]) -> Mode:
    """With this variable's entry of each operand that is given by name, and with its sign."""
    mode = operands_for(mode, name, None)
    if isinstance(mode, Fold) and getattr(mode, mode.factor_field) is None:
        return mode.with_operands({mode.factor_field: _sign(mode, attributes)})
    return mode


def _sign(mode: Fold, attributes: Mapping[Any, object]) -> int:
    """-1 for a component of a horizontal vector. A product of two, such as a flux, has 1.

    Past a pole, east and north are reversed, as the grid's axes are. A tripolar grid's fold is an
    ordinary place in the ocean: it reverses the grid's axes, and not the compass.
    """
    given = str(attributes.get("standard_name", "")).strip()
    name, methods = given.partition("_due_to_")[0], str(attributes.get("cell_methods", ""))
    if re.search(_HAS_NO_SIGN, name) or " " in given or re.search(_SPREADS, methods):
        return 1
    is_pole = isinstance(mode, Pole)
    count = len(re.findall(_ALONG_GRID, name))
    if is_pole:
        count += len(re.findall(_ALONG_COMPASS, name))
    is_bearing = is_pole and re.search(_BEARING, name)
    if is_bearing or (count % 2 and re.search(r":\s*m(ax|in)imum", methods)):
        raise ValueError(
            f"no sign continues {'a bearing' if is_bearing else 'an extreme'} such as {given!r} "
            f"past {type(mode).__name__}. Give it sign=1 to copy its cells as they are"
        )
    return -1 if count % 2 else 1


def with_fill(mode: Mode, x: xr.Variable) -> Mode:
    """Replaces the default border with a constant: the variable's own missing value."""
    if isinstance(mode, Scaled) and not mode.only_copies and np.any(x.attrs.get("add_offset", 0)):
        raise ValueError(
            f"mode {mode.name!r} would change the sign of stored numbers that have an add_offset, "
            "and not that of their values. Decode the array first, as with xarray.decode_cf"
        )
    if not is_missing(mode):
        return mode
    kind = getattr(x.dtype, "kind", "V")
    if kind in "mM":
        return Constant(x.dtype.type("NaT"))
    if kind in "fcO":
        return Constant(complex(np.nan, np.nan) if kind == "c" else np.nan)
    markers = declared_packing(x).markers
    if not markers and kind in "iu" and not {"scale_factor", "add_offset"} & x.encoding.keys():
        markers = markers_in(x.encoding, x.dtype, MARKERS)
    return Constant(markers[0] if markers else 0)


def declared_packing(x: xr.Variable) -> Packing:
    """The markers that still stand among a variable's cells, since it was not decoded.

    rioxarray opens a raster so. Open Data Cube calls its marker `nodata`.
    """
    is_numeric = isinstance(x.dtype, np.dtype) and x.attrs
    markers = markers_in(x.attrs, x.dtype, (*MARKERS, "nodata")) if is_numeric else ()
    return Packing(x.dtype, markers=markers)


def check_summable(x: xr.Variable, modes: Iterable[Mode]) -> None:
    """Refuses an adjoint that would add up stored numbers, whose sum is not that of the values."""
    if not any(mode.reads_data for mode in modes):
        return
    packing = declared_packing(x)
    has_gaps = not packing.is_plain
    if has_gaps and isinstance(x.data, np.ndarray):  # Lazy cells are not read to find out.
        has_gaps = bool(np.isin(x.data, packing.markers).any())
    if has_gaps or np.any(x.attrs.get("add_offset", 0)):
        what = f"{packing.markers[0]} for missing cells" if has_gaps else "an add_offset"
        raise ValueError(
            f"pad_adjoint sums cells, but these are stored numbers with {what}. Decode the array "
            "first, as with xarray.decode_cf"
        )
