"""Subclasses of ndarray: their data is padded as a plain array, then wrapped again.

A subclass may carry more than its numbers, such as a unit, and only it knows what that means. So
the work is left to it: `__array_wrap__` copies those attributes to a result, and assignment
converts another array, as to its unit, or raises. What neither can keep causes an error or a
warning.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from anypad._backends.base import PreparedOpen
from anypad._backends.numpy.backend import NUMPY, NumpyBackend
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
    def signature(self, x: Array) -> Hashable | None:
        return None if x.dtype.hasobject else ((x.__class__, x.dtype), x.shape, x.strides)

    def in_memory(self) -> None:  # type: ignore[override]
        return None

    def adopt_fill(self, fill: Any, x: Array, kit: Toolkit) -> Array:
        if has_own_arithmetic(fill) and has_own_arithmetic(x) and _may_convert(fill):
            refuse_values_per_cell(fill)
            fill = _in_terms_of(x, fill, "the fill")
        return super().adopt_fill(fill, x, kit)

    def prepare_open(self, action: str, x: Array, job: Job, out: Array | None) -> PreparedOpen:
        """What an array carries is no part of its signature, so that is checked at each call."""
        plain = functools.partial(NUMPY.prepare_open, action, np.asarray(x), job)
        return self._wrapping(
            plain, (lambda x, _: x) if action == "fill_halo" else wrapped, x, job.plan, out
        )

    def prepare_filter(self, x: Array, job: Job, filter: Filter, out: Array | None) -> PreparedOpen:
        plain = functools.partial(NUMPY.prepare_filter, np.asarray(x), job, filter)
        return self._wrapping(plain, _wrapped_sums, x, filter.placed(job.plan), out)

    def _wrapping(
        self,
        prepare: Callable[[Array], PreparedOpen],
        finish: Callable[[Array, Array], Array],
        x: Array,
        plan: Plan,
        out: Array | None,
    ) -> PreparedOpen:
        """`prepare` takes the plain `out`, and gives a call on plain arrays."""
        refuse_values_per_cell(x)
        if out is not None:
            self.check_out(x, plan, out)
        plain = prepare(_plain(out))

        def call(x: Array, out: Array | None, *operands: Any) -> Array:
            refuse_values_per_cell(x)
            if out is not None:
                self.check_out(x, plan, out)
                if has_own_arithmetic(x) and not has_own_arithmetic(out):
                    _warn_of_losses(x, out)
            y = plain(np.asarray(x), _plain(out), *operands)
            return finish(x, y) if out is None else out

        return call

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
        NUMPY.check_out(np.asarray(x), plan, np.asarray(out) if self.is_own(out, x) else out)

    def unify(self, items: list[Array]) -> list[Array]:
        return [_like_first(items[0], x, index) for index, x in enumerate(items)]

    def place(self, items: Sequence[Array], slots: Slots, fill: complex) -> Array | None:
        return as_batch_of(items[0], NUMPY.place([*map(np.asarray, items)], slots, fill))

    def stack(self, items: Sequence[Array], plans: Sequence[Plan], fills: Sequence[Fills]) -> Array:
        return as_batch_of(items[0], NUMPY.stack([*map(np.asarray, items)], plans, fills))


def _plain(out: Array | None) -> Array | None:
    return None if out is None else np.asarray(out)


def _may_convert(fill: Any) -> bool:
    return isinstance(fill, np.ndarray) and not np.ma.is_masked(fill)


def _carried(x: Array) -> dict[str, Any]:
    """The attributes that a subclass carries besides its numbers."""
    return {} if type(x) in _CARRY_NOTHING else getattr(x, "__dict__", {})


def refuse_values_per_cell(x: Array) -> None:
    for name, value in _carried(x).items():
        if isinstance(value, np.ndarray) and value.shape == x.shape and (x.ndim or "mask" in name):
            raise TypeError(
                f"{type_name(x)} carries {name!r}, which has a value for each cell, and would be "
                "lost. Pad the two as plain arrays, or use numpy.ma for a mask"
            )


def _warn_of_losses(x: Array, result: Array) -> None:
    kept = _carried(result)
    lost = [name for name, value in _carried(x).items() if name not in kept and value is not None]
    if lost:
        warnings.warn(f"the result lacks {', '.join(lost)} of the {type_name(x)}", stacklevel=2)


def wrapped(x: Array, cells: np.ndarray) -> Array:
    result = x.__array_wrap__(cells, None, False)
    _warn_of_losses(x, result)
    return result


def _wrapped_sums(x: Array, cells: np.ndarray) -> Array:
    """The subclass says what a multiple of it is: a latitude's is only an angle."""
    return wrapped(x[(slice(0),) * x.ndim] * 1.0 if has_own_arithmetic(x) else x, cells)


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
    if has_own_arithmetic(x):
        return wrapped(first, _in_terms_of(first, x, f"item {index}")) if index else x
    ours, theirs = _carried(first), _carried(x)
    if differing := [n for n in ours | theirs if not _is_same(ours.get(n), theirs.get(n))]:
        message = f"the batch has {', '.join(differing)} of item 0, but item {index} differs"
        warnings.warn(message, stacklevel=2)
    return x


def _is_same(a: Any, b: Any) -> bool:
    try:
        return a is b or np.array_equal(a, b)
    except ValueError:  # It holds arrays, which have no one truth value.
        return False


def as_batch_of(first: Array, batch: Array) -> Array:
    return batch if type(first) in _CARRY_NOTHING else wrapped(first, batch)


SUBCLASS = SubclassBackend()
