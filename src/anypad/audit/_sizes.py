"""Searches for input sizes by running the model, since its forward may pad by its own rules."""

import bisect
import functools
import math
from collections.abc import Iterable, Sequence

from anypad._toolkit import resized
from anypad._types import Shape
from anypad.audit._layers import Layer, any_unequal
from anypad.audit._subject import Subject
from anypad.audit._trace import EmptyOutputError

_MAX_CELLS = 2**27
_MAX_MISFITS = 256  # Sizes tried past the first with no empty layer, for a head that fits one.


def even_sizes(
    subject: Subject, size: Shape, layers: Sequence[Layer]
) -> tuple[Shape | None, Shape | None]:
    if not any(layer.uneven for layer in layers):
        return size, size
    search = _EvenSearch(subject, size, layers)
    return search.nearest(-1), search.nearest(1)


class _EvenSearch:
    def __init__(self, subject: Subject, size: Shape, layers: Sequence[Layer]) -> None:
        self.subject, self.size, self.count = subject, size, len(layers)
        # Evenness repeats with the network's total stride, so a search that passes it can stop.
        strides = {stride for layer in layers for stride in layer.stride}
        strided = [n for layer in layers if max(layer.stride) > 1 for n in layer.output_size if n]
        shrinkage = max(size) // min(strided or [n for layer in layers for n in layer.input_size])
        self.period = 2 * (shrinkage + 1) * math.lcm(*strides)

    def nearest(self, direction: int) -> Shape | None:
        lengths = [self._along(axis, direction) for axis in range(len(self.size))]
        found = tuple(length for length in lengths if length is not None)
        if len(found) == len(self.size) and self._is_even(found):
            return found
        if len(self.size) == 1:
            return None
        # The model may tie its axes together, as when it needs a square.
        offsets = self._offsets(min(self.size), direction)
        return next(filter(self._is_even, (tuple(n + d for n in self.size) for d in offsets)), None)

    def _offsets(self, length: int, direction: int) -> Iterable[int]:
        reach = min(self.period, length if direction > 0 else length // 2)
        return range(0, direction * (reach + 1), direction)

    def _along(self, axis: int, direction: int) -> int | None:
        lengths = (self.size[axis] + d for d in self._offsets(self.size[axis], direction))
        last = axis - len(self.size)
        return next((n for n in lengths if self._is_even(resized(self.size, axis, n), last)), None)

    def _is_even(self, size: Shape, axis: int | None = None) -> bool:
        """A head is not run, because it may fit one size only."""

        def is_uneven(layer: Layer) -> bool:
            return any_unequal(layer.consumed if axis is None else layer.consumed[axis:][:1])

        def is_enough(layers: list[Layer], is_at_head: bool) -> bool:
            return len(layers) >= self.count if is_at_head else is_uneven(layers[-1])

        try:
            return not any(map(is_uneven, self.subject.run(size, is_enough).layers))
        except Exception:  # The model refuses this size, in its own way.
            return False


def smallest_size(subject: Subject, size: Shape) -> Shape | None:
    """The smallest at which no layer is empty, and the rest of the model runs if it can."""

    def failure(size: Shape) -> Exception | None:
        try:
            subject.run(size)
        except Exception as error:
            return error
        return None

    def has_room(size: Shape) -> bool:
        return not isinstance(failure(size), EmptyOutputError)

    while not has_room(size):
        size = tuple(2 * length for length in size)
        if math.prod(size) > _MAX_CELLS:
            return None

    def shortened(size: Shape, axis: int) -> Shape:
        lengths = range(size[axis])
        least = bisect.bisect(lengths, False, 1, key=lambda n: has_room(resized(size, axis, n)))
        return resized(size, axis, least)

    size = functools.reduce(shortened, range(len(size)), size)
    larger = (tuple(length + step for length in size) for step in range(_MAX_MISFITS))
    return next((each for each in larger if failure(each) is None), size)
