"""What one convolution or pool does with its padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from anypad import _migrations
from anypad._spec.modes.grids import FaceGrid
from anypad._spec.modes.names import resolve
from anypad._types import Pair, Shape
from anypad.nn._layers.boundary import Side, is_partial, is_plain, is_zeros
from anypad.nn._layers.sliding import Sliding
from anypad.nn._model.graph import Node
from anypad.nn._model.items import Window


class Margin(NamedTuple):
    """The cells that one call adds on one side."""

    width: int
    mode: Side


@dataclass(frozen=True)
class Layer:
    """One convolution or pool in a report. Sizes and pairs have one entry per spatial axis.

    Attributes:
        name: The module's name, or the function's, as in `block.conv2d()`.
        mode: The name of its boundary, or one per axis where they differ. A pool's own padding is
            "ignored", unless it counts as zeros.
        input_size: The size of its input, before any padding.
        output_size: The size of its output.
        padding: Its (before, after) padding, with that of any explicit pad that feeds it.
        consumed: The part of the padding that its windows read.
        stride: Its own stride.
        unread: The last cells of the input that no window reads.
    """

    name: str
    mode: str | tuple[str, ...]
    input_size: Shape
    output_size: Shape
    padding: tuple[Pair, ...]
    consumed: tuple[Pair, ...]
    stride: Shape
    unread: Shape
    _wraps: tuple[bool, ...]  # True where the axis ends where it starts.
    _remainders: Shape  # Of the length that the windows slide over, by the stride.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.of_audited_layer(state))

    @property
    def uneven(self) -> bool:
        """True if it consumes more padding on one side, leaves cells unread, or makes a seam."""
        return any(fault(self, axis) for axis in range(len(self.stride)))


def fault(layer: Layer, axis: int) -> str | None:
    """The way in which a layer is uneven along an axis."""
    if layer._wraps and layer._wraps[axis]:
        return "seam" if layer._remainders[axis] else None
    if layer.unread and layer.unread[axis]:
        return "unread"
    return "bias" if layer.consumed[axis][0] != layer.consumed[axis][1] else None


def wrapping_axes(layers: Sequence[Layer]) -> set[int]:
    """The axes that some layer wraps, counted from the end."""
    return {axis for layer in layers for axis in range(-len(layer._wraps), 0) if layer._wraps[axis]}


def in_model(layer: Layer, wrapping: set[int]) -> Layer:
    """The layer, marked as wrapping on each axis that it does not pad and the model wraps."""
    wraps = [
        layer._wraps[axis] or (axis in wrapping and not any(layer.padding[axis]))
        for axis in range(-len(layer._wraps), 0)
    ]
    return replace(layer, _wraps=tuple(wraps))


def _mode_name(side: Side) -> str:
    if side is None:
        return "ignored"
    if is_partial(side):
        return "partial"
    return "zeros" if is_zeros(side) else resolve(side).name


def _is_periodic(side: Side) -> bool:
    return not is_plain(side) and (resolve(side).is_periodic or isinstance(side, FaceGrid))


class _AxisFacts(NamedTuple):
    """One spatial axis of a `Layer`."""

    input_size: int
    padding: Pair
    consumed: Pair
    stride: int
    unread: int
    wraps: bool
    remainder: int
    mode: str  # Empty if it has no padding.


def describe(node: Node, what: Sliding) -> Layer:
    """A convolution or a pool as a `Layer`, with the pads that feed it."""
    blank = "zeros" if what.count_include_pad else None
    sides = [[blank if side is None else side for side in pair] for pair in what.sides]
    axes = [_facts(node, what, axis, sides[axis]) for axis in range(-what.rank, 0)]
    used = {axis.mode for axis in axes if axis.mode} or {_mode_name(sides[0][0])}
    return Layer(
        name=node.name,
        mode=used.pop() if len(used) == 1 else tuple(axis.mode or "none" for axis in axes),
        input_size=tuple(axis.input_size for axis in axes),
        output_size=node.shape[-what.rank :],
        padding=tuple(axis.padding for axis in axes),
        consumed=tuple(axis.consumed for axis in axes),
        stride=tuple(axis.stride for axis in axes),
        unread=tuple(axis.unread for axis in axes),
        _wraps=tuple(axis.wraps for axis in axes),
        _remainders=tuple(axis.remainder for axis in axes),
    )


def _facts(node: Node, what: Sliding, axis: int, sides: list[Side]) -> _AxisFacts:
    """What a layer does along one axis, which is counted from the end."""
    window, given, made = what.windows[axis], node.source.shape[axis], node.shape[axis]
    # A transposed convolution pads as the convolution that it is the transpose of.
    is_transposed = what.kind == "transposed"
    wide, narrow = (made, given) if is_transposed else (given, made)

    items = [] if is_transposed else [pad.reads[0].items[axis] for pad in node.feeding_pads()]
    feeding = [tuple(map(Margin, i.kernel.widths, i.sides)) for i in items if isinstance(i, Window)]
    margins = [*feeding, tuple(map(Margin, window.pair(wide), sides))]
    before, after = (sum(pair[side].width for pair in margins) for side in (0, 1))
    added = sum(margin.width for pair in feeding for margin in pair)

    end = wide + sum(window.pair(wide))
    left_over = 0 if what.kind == "adaptive" else max(0, end - window.covered(narrow))
    unread = left_over - max(after, 0)
    skipped = max(0, window.stride - window.span - 1)  # As between any two windows.
    return _AxisFacts(
        input_size=given - added,
        padding=(before, after),
        consumed=(max(0, min(before, end - left_over)), max(0, after - left_over)),
        stride=window.stride,
        unread=0 if is_transposed or unread <= skipped else unread,
        wraps=any(m.width > 0 and _is_periodic(m.mode) for pair in margins for m in pair),
        remainder=(wide - added) % window.stride,
        mode=_axis_mode(margins),
    )


def _axis_mode(margins: Sequence[Sequence[Margin]]) -> str:
    """Unlike sides are joined by "/", and pads laid over each other by "+"."""
    sides = [
        "+".join(dict.fromkeys(_mode_name(mode) for width, mode in side if width > 0))
        for side in zip(*margins, strict=True)
    ]
    return "/".join(dict.fromkeys(filter(None, sides)))
