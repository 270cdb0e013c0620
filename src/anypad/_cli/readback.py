"""Checks a written file against its input, before it is put in its place."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from anypad._backends.packed import Paddings, padded_shape, widths_of
from anypad._cli.messages import cause
from anypad._types import Shape

_SIDE = 64  # Of a sample, on each of the last two axes.


class Cells(NamedTuple):
    """An array in a file, of which `read` gives the part at some slices."""

    shape: Shape
    read: Callable[[tuple[slice, ...]], Any]


def is_same(old: np.ndarray, new: np.ndarray) -> bool:
    if old.dtype.kind == "O" or old.shape != new.shape:  # Text, or arrays of any lengths.
        return [*map(str, old.flat)] == [*map(str, new.flat)]
    return old.tobytes() == new.tobytes() or np.array_equal(old, new, old.dtype.kind in "fc")


def is_close(old: np.ndarray, new: np.ndarray) -> bool:
    """For values that were unpacked, perhaps in single precision."""
    rounding = 1e-6 * np.abs(old[np.isfinite(old)]).max(initial=0)
    return old.shape == new.shape and np.allclose(old, new, 0, rounding, equal_nan=True)


@contextlib.contextmanager
def reading_back() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"the output did not read back right: {cause(error)}") from None


def check(
    what: str, old: Any, new: Any, job: Paddings, agree: Callable[[Any, Any], bool] = is_same
) -> None:
    """Raises unless `new` has the planned shape, and agrees with `old` at its ends and middle."""
    old, new = (x if isinstance(x, Cells) else Cells(x.shape, x.__getitem__) for x in (old, new))
    if tuple(new.shape) != (planned := padded_shape(old.shape, job)):
        raise ValueError(f"{what} has the shape {new.shape}, and should have {planned}")
    inner = [job[axis].inner if axis in job else (0, n) for axis, n in enumerate(old.shape)]
    if any(start >= stop for start, stop in inner):
        return
    sides = [min(b - a, _SIDE if i >= len(inner) - 2 else 1) for i, (a, b) in enumerate(inner)]
    for corner in {
        tuple(a + (b - a - side) * half // 2 for (a, b), side in zip(inner, sides, strict=True))
        for half in range(3)
    }:
        moved = [start + widths_of(job, axis)[0] for axis, start in enumerate(corner)]
        here, there = (tuple(map(slice, at, np.add(at, sides).tolist())) for at in (corner, moved))
        if not agree(np.asarray(old.read(here)), np.asarray(new.read(there))):
            raise ValueError(f"{what} has other values than the input, near {corner}")
