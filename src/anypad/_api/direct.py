"""Describes the modes and the libraries to the direct entry, which is in csrc/direct.cpp.

It takes a call whose modes only copy, and goes from the arguments to the native engine with no
plan. Whatever is unusual or wrong it declines, so every message is the planner's.
"""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anypad import _native, _settings
from anypad._api import requests
from anypad._api.requests import Reader
from anypad._backends.mutable import MutableBackend
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.numpy.dtypes import describe_dtype
from anypad._backends.numpy.private import C_API
from anypad._engines.native import programs
from anypad._engines.native.engine import Team, array_team
from anypad._spec.fills import read_number
from anypad._spec.modes import copying
from anypad._spec.modes.base import Copying
from anypad._spec.modes.names import ALIASES, Sides, resolve
from anypad._spec.modes.scaled import Circular, Reflect, Symmetric
from anypad._toolkit import LONG_SUM, DType, is_number
from anypad._types import Array

ReaderT = TypeVar("ReaderT", bound=Reader)


class Form(enum.IntEnum):
    """Whose arguments a call has, as in csrc/box.h."""

    PAD, ADJOINT, UNPAD, PAD_TO, WINDOW, TORCH_PAD = range(6)


FORMS: dict[Reader, int] = {
    **dict.fromkeys([requests.read_pad, requests.read_layer_pad], Form.PAD.value),
    **dict.fromkeys([requests.read_adjoint, requests.read_layer_adjoint], Form.ADJOINT.value),
    requests.read_unpad: Form.UNPAD.value,
}


def reads(form: Form) -> Callable[[ReaderT], ReaderT]:
    """Marks a reader whose usual arguments csrc/box.cpp reads too."""

    def mark(read: ReaderT) -> ReaderT:
        FORMS[read] = form.value
        return read

    return mark


# As in csrc/direct.cpp: what a mode is, if it has no cycle.
_SIMPLIFIES, _HAS_VALUE, _TAKES_VALUE, _ZEROS = range(-4, 0)
_COPYING = (
    *(copying.REPLICATE, copying.REFLECT, copying.SYMMETRIC),
    *(copying.CIRCULAR, copying.CIRCULAR_ON_GRID),
)


class _Cycle(NamedTuple):
    """A mode that copies. The entry reads it by position."""

    mode: str | Copying  # Its name, if it has one of its own.
    shortest_axis: int
    runs: Sequence[tuple[int, ...]]  # Each at length 0, and how its source and its length grow.


class _ArgumentTables(NamedTuple):
    """What the direct entry needs to read a call's arguments."""

    kinds: dict[str | type, int]  # By a mode's name or type.
    cycles: list[_Cycle]
    forms: dict[Reader, int] = FORMS
    sides: type = Sides
    array: type = np.ndarray
    integer: type = np.integer


def _describe_arguments() -> _ArgumentTables:
    def described(mode: Copying) -> _Cycle:
        """A cycle's runs are linear in the axis's length, so two lengths tell them all."""
        runs = zip(mode.cycle(0), mode.cycle(1), strict=True)
        growing = [(*a, b.source - a.source, b.length - a.length) for a, b in runs]
        given = mode.name if resolve(mode.name) is mode else mode
        return _Cycle(given, mode.shortest_axis, growing)

    kinds: dict[str | type, int] = {type(mode): number for number, mode in enumerate(_COPYING)}
    for name in [*ALIASES, *[mode.name for mode in _COPYING]]:
        if type(resolve(name)) in kinds:
            kinds[name] = kinds[type(resolve(name))]
    kinds |= {"constant": _TAKES_VALUE, "zeros": _ZEROS, copying.Constant: _HAS_VALUE}
    kinds |= dict.fromkeys([Circular, Reflect, Symmetric], _SIMPLIFIES)
    return _ArgumentTables(kinds, [*map(described, _COPYING)])


class CellFormats(dict[Any, tuple[int, int] | None]):
    """Each dtype's item size, and the format of its sums or -1. None if it cannot move as bytes."""

    def __init__(self, describe: Callable[[Any], DType]) -> None:
        self.describe = describe

    def __missing__(self, dtype: Any) -> tuple[int, int] | None:
        name = programs.float_name(self.describe(dtype))
        number = programs.FORMATS.index(name) if name in programs.FORMATS else -1
        is_bytes = dtype.itemsize > 0 and not getattr(dtype, "hasobject", False)
        self[dtype] = (dtype.itemsize, number) if is_bytes else None
        return self[dtype]


class Library(NamedTuple):
    """What the direct entry needs of one type of array."""

    dtypes: CellFormats
    allocate: object  # It takes an array, a shape and strides. For NumPy it is the C API.
    start_writing: Callable[[Array, str], None]
    fill_bytes: Callable[[Array, object, int], bytes | None]
    team: Callable[[], Team]
    # The rest is for tensors. `access` gives back one whose memory may be used. For any other it
    # gives the shape, to have `take_over` called, or None.
    access: Callable[[Array], object] | None = None
    exchange: object = None  # DLPack's C exchange API. Without it, `export` gives a capsule.
    export: Callable[[Array], object] | None = None
    strides: Callable[[Array], tuple[int, ...]] | None = None
    take_over: Callable[..., Array | None] | None = None


def fill_bytes(
    backend: MutableBackend, describe: Callable[[Any], DType], x: Array, fill: Any, channels: int
) -> bytes | None:
    """The bytes of a number, or of a colour for that many channels. It raises if they misfit."""
    dtype, info = x.dtype, describe(x.dtype)
    if type(fill) is np.ndarray or (isinstance(fill, np.generic) and fill.dtype.kind in "biufc"):
        is_small = fill.dtype.kind in "biufc" and fill.shape in ((), (channels,))
        fill = fill.tolist() if is_small else None
    is_colour = type(fill) in (list, tuple) and 0 < len(fill) == channels
    numbers = fill if is_colour else [fill]
    if info.kind == "other" or not all(map(is_number, numbers)):
        return None
    if is_colour and (len({*map(type, fill)}) > 1 or (type(fill), channels) == (tuple, 2)):
        return None  # NumPy would first convert them to one type. Such a tuple is ambiguous.
    return b"".join([backend.fill_bytes(read_number(n, info), dtype) for n in numbers])


def arrays() -> Library:
    return Library(
        dtypes=CellFormats(describe_dtype),
        allocate=C_API,
        start_writing=NUMPY.start_writing,
        fill_bytes=partial(fill_bytes, NUMPY, describe_dtype),
        team=array_team,
    )


def entry_of(library: Library) -> _native.Direct:
    options = _settings.isa, programs.ROWS_BEFORE_TABLES, LONG_SUM
    return _native.Direct(_describe_arguments(), library, *options)
