"""The function that `map_overlap` calls on the blocks, with the check of what it returns.

The *grid* is the shape that all fields of a call share. An axis that is neither padded nor split is
*free*: no block needs to know where it lies along it, so the function may change it.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from anypad._checks import type_name
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._symbolic import holds_now
from anypad._types import Array, Pair, Shape

# What a function gives, by name. If that is one array, its name is None.
Results: TypeAlias = dict[Hashable, Array]


class Field(NamedTuple):
    """An array with the job that pads it. It has every axis of the grid, if only with length 1."""

    array: Array
    plan: Plan
    fills: Fills


class Stencil(NamedTuple):
    """A function of one block of each field. Its results are matched to the grid from the end."""

    function: Callable[[Sequence[Array]], Results]
    widths: tuple[Pair, ...]
    trims: bool
    counts: Shape = ()  # The number of blocks along each axis, if there are several.

    def is_free(self, axis: int) -> bool:
        """True if the function may change an axis's length, as a convolution does the channels'."""
        is_split = bool(self.counts) and self.counts[axis] > 1
        before, after = self.widths[axis]
        return not (is_split or holds_now(before > 0) or holds_now(after > 0))

    def grid_axes(self, result: Array) -> list[int | None]:
        """For each axis of a result, the axis of the grid whose blocks it follows, if any."""
        rank = len(self.widths)
        axes = range(rank - len(result.shape), rank)
        return [None if axis < 0 or self.is_free(axis) else axis for axis in axes]

    def __call__(self, blocks: Sequence[Array]) -> Results:
        """Calls the function on padded blocks, and returns the results without their borders.

        They may be views.
        """
        shape, results = grid_shape([block.shape for block in blocks]), self.function(blocks)
        for name, result in results.items():
            self._check(shape, name, result)
        return {name: self._trimmed(y) for name, y in results.items()} if self.trims else results

    def _trimmed(self, result: Array) -> Array:
        axes = range(-min(len(self.widths), len(result.shape)), 0)
        spans = [(self.widths[axis], result.shape[axis]) for axis in axes]
        return result[(..., *[slice(before, size - after) for (before, after), size in spans])]

    def _check(self, shape: Shape, name: Hashable, result: Array) -> None:
        if not hasattr(result, "shape"):
            wanted = "an array or a dict of arrays" if name is None else f"an array for {name!r}"
            raise TypeError(f"the function must return {wanted}, but gave a {type_name(result)}")
        found = tuple(result.shape)
        inner = tuple([size - sum(pair) for size, pair in zip(shape, self.widths, strict=True)])
        expected, other = (shape, inner) if self.trims else (inner, shape)
        if self._fits(found, expected):
            return
        advice = (
            "Only an axis that is neither padded nor split may change its length or be left out, "
            "and new axes go in front"
        )
        if name is not None:
            advice += ". Do not return a field that lacks such an axis, or broadcast it first"
        if self._fits(found, other):
            habit = "drops" if self.trims else "keeps"
            advice = f"For a function that {habit} the border, give trim={not self.trims}"
        which = "" if name is None else f" for {name!r}"
        raise ValueError(
            f"the function took a block of shape {shape}, with its halo, and returned shape "
            f"{found}{which}, but trim={self.trims} needs {expected}. {advice}"
        )

    def _fits(self, found: Shape, expected: Shape) -> bool:
        """True if the shapes, matched from the end, differ only on free axes."""
        lacks_axes = len(found) < len(expected)
        for axis in range(-len(expected), 0):
            is_left_out = axis < -len(found)
            if not (is_left_out or holds_now(found[axis] != expected[axis])):
                continue
            if not self.is_free(axis):
                return False
            # If axes are left out, a changed length suggests that they are not the first ones.
            if lacks_axes and not is_left_out and found[axis] != 1:
                return False
        return True


def grid_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that fields of one rank share. A length of 1 stands for any."""
    shape = [*shapes[0]]
    for other in shapes[1:]:
        shape = [b if holds_now(a == 1) else a for a, b in zip(shape, other, strict=True)]
    return tuple(shape)


def check_lengths(
    shapes: Sequence[Shape], axes: Sequence[int], why: Literal["padded", "split"]
) -> None:
    """Raises unless fields lie on one grid along some axes."""
    grid = grid_shape(shapes)
    for axis in axes:
        for shape in shapes:
            if holds_now(shape[axis] != grid[axis]) and holds_now(shape[axis] != 1):
                raise ValueError(
                    f"axis {axis} is {why}, so the fields need one length along it, or 1, but they "
                    f"have {[each[axis] for each in shapes]}. Their axes are matched from the last"
                )
