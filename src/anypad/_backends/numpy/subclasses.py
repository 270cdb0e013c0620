"""Subclasses of ndarray: their data is padded as a plain array, then wrapped again.

A subclass may carry more than its numbers, such as a unit, and only it knows what that means. So
the work is left to it: `__array_wrap__` copies those attributes to a result, and assignment
converts another array, as to its unit, or raises. A public attribute that it does not pass on is
copied. The call is refused if an attribute has to move with the cells, or if it is private and is
not passed on, since it may then be computed from them.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from anypad._backends.base import Batches, Filters, OpenPads, PreparedOpen, Signature
from anypad._backends.numpy.backend import NUMPY, NumpyBackend, NumpyFills
from anypad._backends.slots import Slots
from anypad._checks import type_name
from anypad._spec.fills import Fills, Job, has_own_arithmetic
from anypad._spec.filters import Filter
from anypad._spec.plan import Plan
from anypad._toolkit import Toolkit
from anypad._types import Array

# NumPy's own subclasses only change how cells are stored or reached.
_CARRY_NOTHING = (np.ndarray, np.memmap, np.matrix, np.recarray)


class SubclassBackend(NumpyBackend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = SubclassFills(self)
        self.pads = SubclassPads(self)
        self.filters = SubclassFilters(self)
        self.batches = SubclassBatches(self)

    def signature(self, x: Array) -> Signature | None:
        return None if x.dtype.hasobject else ((x.__class__, x.dtype), x.shape, x.strides)

    def check_out(self, x: Array, plan: Plan, out: Array) -> None:
        if self.is_own(out, x):
            refuse_values_per_cell(out)
            if has_own_arithmetic(out):
                one = wrapped(x, np.ones((1,) * x.ndim, x.dtype))
                if not has_own_arithmetic(x) or _in_terms_of(out, one, "x") != 1:
                    raise ValueError(
                        f"out is a {type_name(out)} whose numbers differ in meaning from x's, "
                        "as with other units. Convert x first"
                    )
            elif has_own_arithmetic(x):
                raise TypeError(
                    f"out is a {type_name(out)}, which cannot hold the meaning of a "
                    f"{type_name(x)}, such as its unit. Give an out of that type, or "
                    "numpy.asarray(x)"
                )
        NUMPY.check_out(np.asarray(x), plan, np.asarray(out) if self.is_own(out, x) else out)


class SubclassFills(NumpyFills):
    def adopt(self, fill: Array, x: Array, kit: Toolkit) -> Array:
        if has_own_arithmetic(fill) and has_own_arithmetic(x) and _may_convert(fill):
            refuse_values_per_cell(fill)
            fill = _in_terms_of(x, fill, "the fill")
        return super().adopt(fill, x, kit)


class SubclassPads(OpenPads):
    def prepare_open(
        self, action: str, x: Array, job: Job, out: Array | None = None
    ) -> PreparedOpen:
        plain = functools.partial(NUMPY.pads.prepare_open, action, np.asarray(x), job)
        finish = (lambda x, _: x) if action == "fill_halo" else wrapped
        return _wrapping(plain, finish, x, job.plan, out)

    def unpad(self, y: Array, plan: Plan) -> Array:
        return with_attributes_of(y, y[plan.interior], moved_lengths(y, plan))


class SubclassFilters(Filters):
    def prepare(self, x: Array, job: Job, filter: Filter, out: Array | None = None) -> PreparedOpen:
        plain = functools.partial(NUMPY.filters.prepare, np.asarray(x), job, filter)
        return _wrapping(plain, _wrapped_sums, x, filter.placed(job.plan), out)


class SubclassBatches(Batches):
    def unify(self, items: list[Array]) -> list[Array]:
        return [_like_first(items[0], x, index) for index, x in enumerate(items)]

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        return as_batch_of(items, NUMPY.batches.place([*map(np.asarray, items)], slots, fill))

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        return as_batch_of(items, NUMPY.batches.stack([*map(np.asarray, items)], plans, fills))


def _wrapping(
    prepare: Callable[[Array], PreparedOpen],
    finish: Callable[[Array, Array], Array],
    x: Array,
    plan: Plan,
    out: Array | None,
) -> PreparedOpen:
    """`prepare` takes the plain `out`, and gives a call on plain arrays.

    What an array carries is no part of its signature, so that is checked at each call.
    """
    refuse_values_per_cell(x)
    if out is not None:
        SUBCLASS.check_out(x, plan, out)
    moved = moved_lengths(x, plan)
    plain = prepare(_plain(out))

    def call(x: Array, out: Array | None, *operands: Array | complex) -> Array:
        refuse_values_per_cell(x, moved)
        if out is not None:
            SUBCLASS.check_out(x, plan, out)
        y = plain(np.asarray(x), _plain(out), *operands)
        return finish(x, y) if out is None else out

    return call


def _plain(out: Array | None) -> Array | None:
    return None if out is None else np.asarray(out)


def _may_convert(fill: object) -> bool:
    return isinstance(fill, np.ndarray) and not np.ma.is_masked(fill)


def _is_cache(kind: type, name: str) -> bool:
    """True for the value of a cached property, which a result must compute for itself."""
    lazy = getattr(sys.modules.get("astropy.utils.decorators"), "lazyproperty", ())
    return isinstance(getattr(kind, name, None), (functools.cached_property, lazy))


@functools.lru_cache(1)
def _names_of_masked_arrays() -> frozenset[str]:
    return frozenset(vars(np.ma.MaskedArray([0])))


def _carried(x: np.ndarray) -> dict[str, object]:
    """The attributes that a subclass carries besides its numbers and NumPy's own mask."""
    kind = type(x)
    if kind in _CARRY_NOTHING:
        return {}
    is_masked_array = "numpy.ma" in sys.modules and isinstance(x, np.ma.MaskedArray)
    of_numpy = _names_of_masked_arrays() if is_masked_array else frozenset()
    return {
        name: value
        for name, value in getattr(x, "__dict__", {}).items()
        if name not in of_numpy and not _is_cache(kind, name)
    }


def moved_lengths(x: np.ndarray, plan: Plan) -> set[int]:
    """The lengths of the axes of `x` along which the plan adds or removes cells."""
    return {x.shape[axis.number] for axis in plan.axes if axis.before or axis.after}


def refuse_values_per_cell(x: np.ndarray, moved: Collection[int] = ()) -> None:
    """Raises for an attribute with a value per cell, or per row of an axis of a `moved` length."""
    for name, value in _carried(x).items():
        if isinstance(value, np.ndarray) and value.shape == x.shape and (x.ndim or "mask" in name):
            raise TypeError(
                f"{type_name(x)} carries {name!r}, which has a value for each cell, and would be "
                "lost. Pad the two as plain arrays, or use numpy.ma for a mask"
            )
        _refuse_values_per_row(x, name, value, moved)


def _refuse_values_per_row(x: np.ndarray, name: str, value: object, moved: Collection[int]) -> None:
    if isinstance(value, np.ndarray):
        # Leading axes of length 1 only make it broadcast.
        rows = next((length for length in value.shape if length != 1), min(value.ndim, 1))
    else:
        rows = len(value) if isinstance(value, list) else 0
    if rows and rows in moved:
        raise TypeError(
            f"{type_name(x)} carries {name!r}, which is as long as an axis that changes, so its "
            "values would not match their rows. Give numpy.asarray(x), and set it on the result"
        )


def with_attributes_of(x: np.ndarray, result: np.ndarray, moved: Collection[int] = ()) -> Array:
    """Gives a new array of the class of `x` the attributes which that class has not passed on."""
    own = getattr(result, "__dict__", None)
    if own is None or type(x) in _CARRY_NOTHING:
        return result
    for name in [name for name in own if _is_cache(type(result), name)]:
        del own[name]
    for name, value in _carried(x).items():
        if name in own:
            continue
        if name.startswith("_") and not _is_blank(value):
            raise TypeError(
                f"{type_name(x)} does not pass {name!r} on to new arrays, and it may depend on "
                "the cells. Set it in __array_finalize__, or give numpy.asarray(x)"
            )
        _refuse_values_per_row(x, name, value, moved)
        own[name] = copy.copy(value) if _is_blank(value) else value
    return result


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, (dict, list)) and not value)


def wrapped(x: np.ndarray, cells: np.ndarray) -> Array:
    """The cells with the class and the attributes of `x`."""
    result = x.__array_wrap__(cells, None, False)
    if type(result) is np.ndarray and _carried(x):  # A table's column does so for another shape.
        result = np.ndarray.__array_wrap__(x, cells, None, False)
    return with_attributes_of(x, result)


def _wrapped_sums(x: Array, cells: np.ndarray) -> Array:
    """The subclass says what a multiple of it is: a latitude's is only an angle."""
    if not has_own_arithmetic(x):
        return wrapped(x, cells)
    sums = wrapped(x[(slice(0),) * x.ndim] * 1.0, cells)
    for name, value in _carried(x).items():
        if not (_is_managed(x, name) or hasattr(sums, name)):
            setattr(sums, name, value)
    return sums


def _in_terms_of(x: Array, other: Array, what: str) -> np.ndarray:
    """The plain numbers that `other` has once it is assigned to an array like `x`."""
    cells = np.empty(other.shape, np.result_type(x.dtype, other.dtype))
    try:
        x.__array_wrap__(cells, None, False)[...] = other
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{what} cannot be converted to match this {type_name(x)}: {error}"
        ) from error
    return cells


def _like_first(first: Array, x: Array, index: int) -> Array:
    refuse_values_per_cell(x)
    if has_own_arithmetic(x) != has_own_arithmetic(first):
        raise TypeError(f"item {index} is a {type_name(x)}, but item 0 is a {type_name(first)}")
    if index == 0:
        return x
    if has_own_arithmetic(x):
        check_same_attributes(first, x, index)
        return wrapped(first, _in_terms_of(first, x, f"item {index}"))
    # Compare new views, which have dropped what ties an array to its owner, such as a table.
    check_same_attributes(wrapped(first, np.asarray(first)), wrapped(x, np.asarray(x)), index)
    return x


def check_same_attributes(first: np.ndarray, x: np.ndarray, index: int) -> None:
    """Raises unless the one set of attributes that a batch has suits both items."""
    ours, theirs = _carried(first), _carried(x)
    differing = [
        name
        for name in ours | theirs
        if not (_is_managed(first, name) or _is_same(ours.get(name), theirs.get(name)))
    ]
    if differing:
        raise ValueError(
            f"item {index} differs from item 0 in {', '.join(differing)}, and a batch has only one "
            "of each attribute. Make them equal, or give the items as plain arrays, as with "
            "numpy.asarray"
        )


def _is_managed(x: np.ndarray, name: str) -> bool:
    """True for a descriptor's own storage, and for what assignment converts, such as a unit."""
    if hasattr(inspect.getattr_static(type(x), name, None), "__set__"):
        return True
    return has_own_arithmetic(x) and (name.startswith("_") or name in ("unit", "units"))


def _is_same(a: Any, b: Any) -> bool:
    if a is b or (_is_blank(a) and _is_blank(b)):
        return True
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_is_same, a, b))
    try:
        return np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind in "fc")
    except (TypeError, ValueError):
        return False


def as_batch_of(items: Sequence[np.ndarray], batch: Array) -> Array:
    """The batch with the class and the attributes that its items share."""
    refuse_rows_of_items(items, batch)
    return batch if type(items[0]) in _CARRY_NOTHING else wrapped(items[0], batch)


def refuse_rows_of_items(items: Sequence[np.ndarray], batch: np.ndarray) -> None:
    for x in items:
        pairs = zip(x.shape, batch.shape[1:], strict=True)
        refuse_values_per_cell(x, [length for length, padded in pairs if length != padded])


SUBCLASS = SubclassBackend()
