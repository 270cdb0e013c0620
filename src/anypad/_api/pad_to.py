"""Padding, or cropping, to a size."""

from __future__ import annotations  # So that `help` shows the aliases' names.

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from anypad._api import calls, direct
from anypad._api.requests import Arguments, ArrayInfo, Request
from anypad._checks import AdvisedError, as_integer, as_plain, as_positive, check_flag
from anypad._spec.arguments import as_list, named_axes, per_named_axis, read_modes
from anypad._spec.modes.names import Modes
from anypad._symbolic import holds_now, maximum
from anypad._toolkit import Toolkit
from anypad._types import Array, ArrayT, Axes, AxisName, Pair, PlainData, Shape

Side: TypeAlias = Literal["after", "before", "both"]
Sizes: TypeAlias = int | Sequence[int] | None


def pad_to(
    x: ArrayT | PlainData,
    size: Sizes = None,
    *,
    multiple_of: Sizes = None,
    mode: Modes = "constant",
    value: Any = None,
    side: Side = "after",
    axes: Axes = None,
    crop: bool = False,
) -> tuple[ArrayT, dict[AxisName, Pair]]:
    """Pad an array up to a size, or up to a multiple of some length.

    >>> y, widths = pad_to([3, 5, 9], multiple_of=4)
    >>> y, widths
    (array([3, 5, 9, 0]), {-1: (0, 1)})
    >>> unpad(y, widths)
    array([3, 5, 9])
    >>> pad_to([1, 2, 3, 4, 5], 2, side="both", crop=True)
    (array([2, 3]), {-1: (-1, -2)})

    Args:
        x: Any array that `pad` takes.
        size: The lengths to reach: one integer per named axis, or one for all of `axes`.
        multiple_of: Rounds each length up to a multiple of this, after `size`. One integer per
            named axis, or one for all of `axes`.
        mode: The boundary, as for `pad`.
        value: The fill of sides whose mode is "constant", as for `pad`.
        side: Where the cells are added: "after", "before" or "both". With "both", the odd cell goes
            after.
        axes: The axes to pad. All of them by default.
        crop: If true, an axis that is longer than `size` loses cells on `side`, and its widths are
            negative.

    Returns:
        The padded array, and a dict with the (before, after) widths of each named axis, which
            `unpad` takes.

    Raises:
        ValueError: If neither `size` nor `multiple_of` is given, or an axis is longer than `size`
            and `crop` is false.
    """
    if size is None and multiple_of is None:
        raise ValueError("pad_to needs size, multiple_of or both")
    sizes, options = (size, multiple_of), (side, axes, crop)
    return calls.dispatch(_read_pad_to, x, sizes, mode, value, options)  # type: ignore[no-any-return]


@direct.reads(direct.Form.PAD_TO)
def _read_pad_to(array: ArrayInfo, arguments: Arguments) -> Request:
    (size, multiple_of), mode, value, (side, axes, crop) = arguments
    shape, kit, named = array.shape, array.kit, named_axes(array.dimensions, axes)
    widths = widths_up_to(
        shape, named, size, multiple_of, side, has_axes=axes is not None, crop=crop
    )
    pairs = dict(zip(named, widths, strict=True))
    modes = read_modes(array.dimensions, pairs, mode, value, by_dict=False)
    names = [axis - len(shape) for axis in named] if axes is None else as_list(axes)
    slacks = [] if crop else unchecked_room(kit, shape, named, size)

    def check_room(x: Array) -> Array:
        for slack in slacks:
            x = kit.require(x, slack)
        return x

    reported = dict(zip(names, named, strict=True))
    prelude = check_room if slacks else None
    return Request("pad", shape, pairs, modes, reported=reported, prelude=prelude)


def widths_up_to(
    shape: Shape,
    named: list[int],
    size: Sizes,
    multiple_of: Sizes,
    side: Side,
    *,
    has_axes: bool,
    crop: bool = False,
) -> list[Pair]:
    targets = target_lengths(shape, named, size, multiple_of, has_axes=has_axes, crop=crop)
    return [split(target - shape[axis], side, crop=crop) for axis, target in targets.items()]


def unchecked_room(kit: Toolkit, shape: Shape, named: list[int], size: Sizes) -> list[int]:
    """`size` minus each symbolic length. A traced program must check that none is negative."""
    return [
        as_integer(wanted, "size") - shape[axis]
        for axis, wanted in zip(named, per_named_axis(size, named, "size"), strict=True)
        if wanted is not None and not kit.can_branch(shape[axis], as_integer(wanted, "size"))
    ]


def _per_axis(given: Sizes, named: list[int], what: str, *, has_axes: bool) -> list[int | None]:
    is_one = given is not None and not isinstance(as_plain(given), (list, tuple, dict))
    if is_one and not has_axes and len(named) > 1:
        raise AdvisedError(
            f"{what} is one integer, but the array has {len(named)} axes.",
            "Say which it is for, as in axes=(-2, -1), or give one per axis",
            "Say which it is for, as in --axes=-2,-1, or give one per axis",
        )
    return per_named_axis(given, named, what)


def target_lengths(
    shape: Shape, named: list[int], size: Sizes, multiple_of: Sizes, *, has_axes: bool, crop: bool
) -> dict[int, int]:
    check_flag(crop, "crop")
    sizes = _per_axis(size, named, "size", has_axes=has_axes)
    multiples = _per_axis(multiple_of, named, "multiple_of", has_axes=has_axes)
    targets = {}
    for axis, wanted, multiple in zip(named, sizes, multiples, strict=True):
        target = shape[axis] if wanted is None else as_integer(wanted, "size")
        if wanted is not None and crop and holds_now(target < 0):
            raise ValueError(f"size cannot be negative, but got {target} for axis {axis}")
        if wanted is not None and not crop and holds_now(target < shape[axis]):
            raise AdvisedError(
                f"axis {axis} has length {shape[axis]}, which is more than size {target}.",
                "Use a larger size, or crop=True",
                "Use a larger size, or --crop",
            )
        if multiple is not None:
            target = target + -target % as_positive(multiple, "multiple_of")
        targets[axis] = target
    return targets


def split(total: int, side: Side, *, crop: bool) -> Pair:
    """The cells that are added before and after. An odd one is added, or lost, after."""
    if side == "after":
        return 0, total
    if side == "before":
        return total, 0
    if side == "both":
        half = maximum(total, 0) // 2 - maximum(-total, 0) // 2 if crop else total // 2
        return half, total - half
    raise ValueError(f"side must be 'after', 'before' or 'both', but got {side!r}")
