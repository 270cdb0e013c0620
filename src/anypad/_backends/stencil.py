"""The function that `map_overlap` calls on each block, with the check of what it returns."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from anypad._checks import type_name
from anypad._steps.boxes import Blocks
from anypad._symbolic import holds_now
from anypad._types import Array, Pair, Shape


@dataclass(frozen=True)
class Stencil:
    function: Callable[[Array], Array]
    widths: tuple[Pair, ...]
    trims: bool
    counts: Shape = ()  # The number of blocks along each axis, if there are several.

    def on(self, blocks: Blocks) -> "Stencil":
        return replace(self, counts=blocks.counts)

    def is_free(self, axis: int) -> bool:
        """True if the function may change an axis's length, as a convolution does the channels'."""
        is_split = bool(self.counts) and self.counts[axis] > 1
        return not (is_split or any(holds_now(width > 0) for width in self.widths[axis]))

    def __call__(self, block: Array) -> Array:
        """Calls the function on a padded block, and returns the result without its border.

        The result may be a view.
        """
        shape, result = tuple(block.shape), self.function(block)
        self.check(shape, result)
        if not self.trims:
            return result
        pairs = zip(self.widths, result.shape, strict=True)
        return result[(*[slice(before, size - after) for (before, after), size in pairs], ...)]

    def check(self, shape: Shape, result: Array) -> None:
        if not hasattr(result, "shape"):
            raise TypeError(f"the function must return an array, but gave a {type_name(result)}")
        found = tuple(result.shape)
        inner = tuple(size - sum(pair) for size, pair in zip(shape, self.widths, strict=True))
        expected, other = (shape, inner) if self.trims else (inner, shape)
        if self._fits(found, expected):
            return
        advice = "Only an axis that is neither padded nor split may change its length"
        if self._fits(found, other):
            advice = f"For a function that {'drops' if self.trims else 'keeps'} the border, "
            advice += f"give trim={not self.trims}"
        raise ValueError(
            f"the function took a block of shape {shape}, with its halo, and returned shape "
            f"{found}, but trim={self.trims} needs {expected}. {advice}"
        )

    def _fits(self, found: Shape, expected: Shape) -> bool:
        return len(found) == len(expected) and not any(
            not self.is_free(axis) and holds_now(found[axis] != expected[axis])
            for axis in range(len(found))
        )
