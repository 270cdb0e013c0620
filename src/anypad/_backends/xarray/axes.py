"""Which way a dimension runs, by CF's attributes or by the names that are usual."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

import xarray as xr

from anypad._packing import is_time

Variables: TypeAlias = Mapping[Hashable, xr.Variable]
Role: TypeAlias = Literal["x", "y", "z", "t", "band"]

_ON_GLOBE = r"(nav_|geo|[stuvx])?({})(_(rho|psi|[bctuv])|[hqtuv0-9])?"  # As in slon or lat_u.
_GLOBE_NAMES = {
    "longitude": re.compile(_ON_GLOBE.format("lon|long|longitude")),
    "latitude": re.compile(_ON_GLOBE.format("lat|latitude")),
}
_GLOBE_UNITS = {"longitude": r"degrees?_?e(ast)?", "latitude": r"degrees?_?n(orth)?"}
_ON_PLANE = r"n?{0}|{0}[chqtuv]|{0}_?dim|grid_{0}t?|{1}"
_NAMES: dict[Role, str] = {
    "x": _ON_PLANE.format("x", r"[nr]lon|easting|west_east(_stag)?|xi_\w+|columns?|cols?"),
    "y": _ON_PLANE.format("y", r"[nr]lat|northing|south_north(_stag)?|eta_\w+|rows?"),
    "z": r"z|p?lev(el)?|depth[tuvw]?|alt(itude)?|height|pressure(_level)?|bottom_top(_stag)?",
    "t": r"t|(valid_)?time(_counter)?",
    "band": r"bands?",
}
_STANDARD_NAMES: dict[Role, str] = {
    "x": r"projection_x_\w*coordinate",
    "y": r"projection_y_\w*coordinate",
    "z": r"depth|height|altitude|air_pressure",
    "t": r"time",
}


def _text(labels: xr.Variable, key: str) -> str:
    return str(labels.attrs.get(key, "")).lower().strip()


def kind_of(name: Hashable, labels: xr.Variable) -> str | None:
    """Returns "longitude", "latitude" or None."""
    if labels.dtype.kind not in "iuf" or not labels.size:
        return None
    standard, units = _text(labels, "standard_name"), _text(labels, "units")
    for kind, pattern in _GLOBE_UNITS.items():
        if standard in (kind, f"grid_{kind}") or re.fullmatch(pattern, units):
            return kind
    may_be_angle = not units or "deg" in units or units.startswith(("rad", "°"))
    named = (kind for kind, names in _GLOBE_NAMES.items() if names.fullmatch(str(name).lower()))
    return next(named, None) if may_be_angle else None


def role_of(dimension: Hashable, variables: Variables) -> Role | None:
    """What a dimension's own coordinate says of it, or else what its name does."""
    labels = variables.get(dimension)
    if labels is None or labels.dims != (dimension,):
        labels = xr.Variable(("cell",), [0])
    for role, pattern in _STANDARD_NAMES.items():
        if _text(labels, "axis") == role or re.fullmatch(pattern, _text(labels, "standard_name")):
            return role
    if kind := kind_of(dimension, labels):
        return "x" if kind == "longitude" else "y"
    if labels.dtype.kind == "M" or is_time(labels.attrs):
        return "t"
    if "positive" in labels.attrs:
        return "z"
    name = str(dimension).lower()
    return next((role for role, names in _NAMES.items() if re.fullmatch(names, name)), None)


def horizontal(
    dimensions: Iterable[Hashable], variables: Variables
) -> tuple[list[Hashable], list[Hashable]]:
    """Those of the dimensions that run along y, and those that run along x."""
    roles = {name: role_of(name, variables) for name in dimensions}
    return [d for d in roles if roles[d] == "y"], [d for d in roles if roles[d] == "x"]


class UsualAxes(NamedTuple):
    """Axes by number, in lists that share an entry of each flag."""

    plane: list[list[int]]  # Those along y, and those along x, as far as any are known.
    every: list[list[int]]  # But not those that only count the characters of a text.


def usual_axes(datasets: Sequence[xr.Dataset], names: Sequence[Hashable]) -> UsualAxes:
    """The axes to pad if none are named. Their numbers are places in `names`."""
    ys: set[Hashable] = set()
    xs: set[Hashable] = set()
    counted: set[Hashable] = set()
    for x in datasets:
        rows, columns = horizontal([name for name in names if name in x.sizes], x.variables)
        if not (rows and columns):
            for name, labels in x.coords.variables.items():
                if labels.ndim == 2 and kind_of(name, labels):  # A swath, or a curvilinear grid.
                    rows, columns = [*rows, labels.dims[0]], [*columns, labels.dims[1]]
        ys, xs = ys | {*rows}, xs | {*columns}
        for variable in x.variables.values():
            counted.update(variable.dims[:-1] if variable.dtype == "S1" else variable.dims)
    plane = [[axis for axis, name in enumerate(names) if name in each] for each in (ys, xs - ys)]
    every = [[axis] for axis, name in enumerate(names) if name in counted]
    return UsualAxes([axes for axes in plane if axes], every)
