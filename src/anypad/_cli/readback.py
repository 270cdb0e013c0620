"""Checks a written file against its input, before it is put in its place."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from anypad._backends.packed import AxisPaddings, padded_shape, widths_of
from anypad._cli.messages import cause
from anypad._types import Shape, StoredArray

_SIDE = 64  # Of a sample, on each of the last two axes.


@dataclass(frozen=True)
class Sliceable:
    """An array in a file, of which `read` gives the part at some slices."""

    shape: Shape
    read: Callable[[tuple[slice, ...]], np.ndarray]

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        return self.read(index)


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
    what: str,
    old: StoredArray,
    new: StoredArray,
    paddings: AxisPaddings,
    agree: Callable[[np.ndarray, np.ndarray], bool] = is_same,
) -> None:
    """Raises unless `new` has the planned shape, and agrees with `old` at its ends and middle."""
    if tuple(new.shape) != (planned := padded_shape(old.shape, paddings)):
        raise ValueError(f"{what} has the shape {new.shape}, and should have {planned}")
    inner = [paddings[a].inner if a in paddings else (0, n) for a, n in enumerate(old.shape)]
    starts, stops = np.array(inner, int).reshape(-1, 2).T
    if (starts >= stops).any():
        return
    sides = np.minimum(stops - starts, _SIDE)
    sides[:-2] = 1
    shifts = np.array([widths_of(paddings, axis)[0] for axis in range(len(inner))], int)

    def sample(x: StoredArray, corner: np.ndarray) -> np.ndarray:
        return np.asarray(x[tuple(map(slice, corner.tolist(), (corner + sides).tolist()))])

    first, last = starts, stops - sides
    for corner in {tuple(at.tolist()) for at in (first, (first + last) // 2, last)}:
        place = np.array(corner, int)
        if not agree(sample(old, place), sample(new, place + shifts)):
            raise ValueError(f"{what} has other values than the input, near {corner}")
