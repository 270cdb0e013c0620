"""What one convolution or pool does with its padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import resolve
from anypad._spec.plan import Plan
from anypad._types import Pair, Shape
from anypad.audit._windows import Sliding
from anypad.nn._boundary import is_partial, is_zeros

# For each axis of an array, the (width, name of the mode) before and after the data.
Margins = list[tuple[tuple[int, str], tuple[int, str]]]


@dataclass(frozen=True)
class Layer:
    """Sizes and pairs have one entry per spatial axis. So has `mode`, where the axes differ."""

    name: str
    mode: str | tuple[str, ...]
    input_size: Shape
    output_size: Shape
    padding: tuple[Pair, ...]
    consumed: tuple[Pair, ...]
    stride: Shape

    @property
    def uneven(self) -> bool:
        return any_unequal(self.consumed)


def any_unequal(pairs: Sequence[Pair]) -> bool:
    return any(before != after for before, after in pairs)


def mode_name(side: Any) -> str:
    if side is None:
        return "ignored"
    if is_partial(side):
        return "partial"
    return "zeros" if is_zeros(side) else resolve(side).name


def margins_of(plan: Plan, fills: Any) -> Margins:
    def name(key: tuple[int, bool]) -> str:
        mode = next((border.mode for border in plan.borders if border.key == key), None)
        return mode_name(Constant(fills[(*key, "value")]) if isinstance(mode, Constant) else mode)

    return [
        ((axis.before, name((axis.number, False))), (axis.after, name((axis.number, True))))
        for axis in plan.axes
    ]


def describe(
    name: str,
    call: Sliding,
    modes: Sequence[tuple[str, str]],
    shapes: tuple[Shape, Shape],
    pads: Sequence[Margins],
) -> Layer:
    """`shapes` are the call's input and output; `pads` are the explicit ones that feed it."""
    rank = len(call.windows)
    given, made = (shape[-rank:] for shape in shapes)
    sizes, paddings, consumed, names = [], [], [], []
    for axis, window in enumerate(call.windows):
        # A transposed convolution pads as the convolution that it is the transpose of.
        wide, narrow = (made, given) if call.kind == "transposed" else (given, made)
        own = tuple(zip(window.pair(wide[axis]), modes[axis], strict=True))
        feeding = [] if call.kind == "transposed" else [pad[axis - rank] for pad in pads]
        before, after = (sum(m[side][0] for m in [*feeding, own]) for side in (0, 1))
        end = wide[axis] + sum(window.pair(wide[axis]))
        reach = (narrow[axis] - 1) * window.stride + window.span + 1
        unread = 0 if call.kind == "adaptive" else max(0, end - reach)
        sizes.append(given[axis] - sum(width for margin in feeding for width, _ in margin))
        paddings.append((before, after))
        consumed.append((max(0, min(before, end - unread)), max(0, after - unread)))
        names.append(_axis_mode([*feeding, own]))
    used = {*filter(None, names)} or {modes[0][0]}
    mode = used.pop() if len(used) == 1 else tuple(each or "none" for each in names)
    strides = tuple(window.stride for window in call.windows)
    return Layer(name, mode, tuple(sizes), made, tuple(paddings), tuple(consumed), strides)


def _axis_mode(margins: Sequence[Any]) -> str:
    """Unlike sides are joined by "/", and pads laid over each other by "+"."""
    sides = [
        "+".join(dict.fromkeys(name for width, name in side if width > 0))
        for side in zip(*margins, strict=True)
    ]
    return "/".join(dict.fromkeys(filter(None, sides)))
