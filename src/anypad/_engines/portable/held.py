"""An array together with the box of the extension that it holds."""

from typing import TypeAlias

from anypad._toolkit import Toolkit
from anypad._types import Array, Box, Span

# A box whose spans may be None. In the box that an array holds, None is an axis of one cell that is
# broadcast. In a box that is asked for, it means the whole axis.
Spans: TypeAlias = tuple[Span | None, ...]


def is_static(kit: Toolkit, span: Span) -> bool:
    return kit.is_static(span[0]) and kit.is_static(span[1])


def static_spans(kit: Toolkit, box: Box) -> Spans:
    """The box with None for each symbolic span.

    Such a span is always all that the source holds, so it needs no slicing.
    """
    return tuple(span if is_static(kit, span) else None for span in box)


def offsets(kit: Toolkit, span: Span | None, held: Span | None) -> Span | None:
    """The indices of `span` in an array that holds `held`, or None if it is the whole axis."""
    if span is None or held is None:
        return None
    if is_static(kit, span) and is_static(kit, held):
        if span[0] == held[0] and span[1] == held[1]:
            return None
        if span[0] == span[1]:  # An empty span may lie anywhere, even outside the array.
            return 0, 0
    return span[0] - held[0], span[1] - held[0]


class Held:
    def __init__(self, array: Array, box: Spans) -> None:
        self.array, self.box = array, box

    def part(self, kit: Toolkit, box: Spans) -> Array:
        array = self.array
        for axis, (span, held) in enumerate(zip(box, self.box, strict=True)):
            found = offsets(kit, span, held)
            if found is not None:
                array = kit.part_or_whole(array, axis, *found)
        return array


class Sliced(Held):
    """A `Held` that slices all axes at once. That is faster, and reads less of a stored array."""

    def index(self, kit: Toolkit, box: Spans) -> tuple[object, ...]:
        found = [offsets(kit, span, held) for span, held in zip(box, self.box, strict=True)]
        return (*[slice(None) if span is None else slice(*span) for span in found], ...)

    def part(self, kit: Toolkit, box: Spans) -> Array:
        return self.array[self.index(kit, box)]
