"""Searches for input sizes by running the model, since its forward may pad by its own rules."""

import bisect
import functools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction

from anypad._toolkit import resized
from anypad._types import Shape
from anypad.audit._layers import Layer, fault, in_model, wrapping_axes
from anypad.audit._trace import Geometry, LayerTrace, UnevenError, geometry_of
from anypad.nn._model.subject import ModelCopy
from anypad.nn._model.trace import EmptyOutputError

_MAX_CELLS = 2**27
_MAX_MISFITS = 256  # How many sizes to try, in case the model's head accepts only one.


class SizeSearch:
    """Finds the nearest input sizes at which every layer consumes its padding evenly.

    If the model outputs an image, the output must also keep in step with the input's size, as it
    does where the total stride divides that size.
    """

    def __init__(self, model_copy: ModelCopy, layers: Sequence[Layer], geometry: Geometry) -> None:
        self.model_copy, self.size, self.layers = model_copy, model_copy.size, layers
        self.wrapping, size = wrapping_axes(layers), model_copy.size
        self.multiple = tuple(-(-n // s) * s for n, s in zip(size, geometry.stride, strict=True))
        self.usual_excess = self._excess_at(self.multiple) if geometry.is_dense else None
        # Evenness repeats with the network's total stride, so a search that passes it can stop.
        strides = {stride for layer in layers for stride in layer.stride}
        strided = [n for layer in layers if max(layer.stride) > 1 for n in layer.output_size if n]
        lengths = strided or [n for layer in layers for n in layer.input_size] or size
        self.period = 2 * (max(size) // min(lengths) + 1) * math.lcm(*strides)

    def even_sizes(self, trace: LayerTrace) -> tuple[Shape | None, Shape | None]:
        """The nearest even size below and above the input's. Each is None if none is found."""
        if self.keeps_size(trace) and not any(layer.uneven for layer in self.layers):
            return self.size, self.size
        return self._nearest(-1), self._nearest(1)

    def keeps_size(self, trace: LayerTrace, axis: int | None = None) -> bool:
        if self.usual_excess is None:
            return True
        axes = slice(None) if axis is None else slice(axis, axis + 1 or None)
        return self._excess(trace)[axes] == self.usual_excess[axes]

    def _excess(self, trace: LayerTrace) -> list[Fraction]:
        """For each axis, the output's extent in input cells, minus the input's length."""
        footprints = [ends[0] for ends in geometry_of(trace.graph, self.model_copy.space).ends]
        return [footprint.length * footprint.step - footprint.size for footprint in footprints]

    def _excess_at(self, size: Shape) -> list[Fraction] | None:
        try:
            return self._excess(self.model_copy.run(LayerTrace, size))
        except Exception:  # The model refuses this size, in its own way.
            return None

    def _nearest(self, direction: int) -> Shape | None:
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
        """True if the model runs at this size with no uneven layer, on one axis or on all.

        The model's head may fail, because it may fit one size only.
        """

        def is_uneven(layer: Layer) -> bool:
            layer = in_model(layer, self.wrapping)
            if axis is None:
                return layer.uneven
            return -axis <= len(layer.stride) and fault(layer, axis) is not None

        try:
            trace = self.model_copy.run(functools.partial(LayerTrace, is_uneven=is_uneven), size)
        except UnevenError:
            return False
        except Exception:  # The model refuses this size, in its own way.
            return self.usual_excess is None and len(self.model_copy.trace.layers) >= len(
                self.layers
            )
        return self.keeps_size(trace, axis)


def smallest_size(model_copy: ModelCopy, size: Shape) -> Shape | None:
    """The smallest input size at which no layer is empty, or None if there is none.

    If the rest of the model fails there, a slightly larger size at which it runs is preferred.
    """

    def failure(size: Shape) -> Exception | None:
        try:
            model_copy.run(LayerTrace, size)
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
