"""How much a convolution or a pool pads, apart from what it pads with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, overload

from anypad._checks import as_integer, as_plain, as_positive
from anypad._spec.arguments import read_pair
from anypad._symbolic import holds_now, maximum, minimum
from anypad._types import Pair, Shape, Span

RULES = ("valid", "same", "same_lower", "centered", "causal", "full")
# What "causal" means in a transposed convolution: as much as "same", but all of it after.
SAME_AFTER = "same_after"

Integers: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
AxisPadding: TypeAlias = str | Pair


@dataclass(frozen=True)
class Kernel:
    """A kernel along one axis, and all the arithmetic of the windows that it slides through."""

    kernel_size: int
    stride: int
    dilation: int
    padding: AxisPadding

    @property
    def span(self) -> int:
        """The distance from its first tap to its last."""
        return self.dilation * (self.kernel_size - 1)

    def pair(self, size: int) -> Pair:
        if not isinstance(self.padding, str):
            return self.padding
        span = self.span
        if self.padding in ("same", "same_lower", SAME_AFTER):
            total = span - (size - 1) % self.stride if self.stride > 1 else span
            if span < self.stride - 1:
                total = maximum(total, 0)
            less = 0 if self.padding == SAME_AFTER else total // 2
            return (total - less, less) if self.padding == "same_lower" else (less, total - less)
        fixed = {"valid": (0, 0), "causal": (span, 0), "full": (span, span)}
        return fixed.get(self.padding, (span // 2, span - span // 2))

    def at(self, size: int) -> "Kernel":
        """The same kernel with its rule worked out, which `widths`, `cells` and `windows` need."""
        return replace(self, padding=self.pair(size))

    @property
    def widths(self) -> Pair:
        assert not isinstance(self.padding, str)
        return self.padding

    def cells(self, start: Any, stop: Any) -> Span:
        """The span of positions that the windows from `start` up to `stop` cover."""
        first = start * self.stride - self.widths[0]
        return first, first + self.covered(stop - start)

    def windows(self, start: int, stop: int) -> Span:
        """The span of the windows that cover any position from `start` up to `stop`."""
        start, stop = start + self.widths[0], stop + self.widths[0]
        return -((self.span - start) // self.stride), (stop - 1) // self.stride + 1

    def covered(self, count: int) -> int:
        """The number of cells that `count` consecutive windows cover."""
        return (count - 1) * self.stride + self.span + 1

    def output_size(self, size: int, axis: int = 0, *, ceil: bool = False) -> int:
        """With `ceil`, one more window may hang over the end, if it starts before the data ends."""
        before, after = self.pair(size)
        room = before + size + after - self.span - 1 + (self.stride - 1 if ceil else 0)
        if holds_now(room < 0):
            raise ValueError(
                f"the output would be empty: spatial axis {axis} has {size} cells, "
                f"{before + size + after} with its padding, but the kernel covers "
                f"{self.span + 1}. Use a larger input, or more padding, such as 'same'"
            )
        steps = room // self.stride
        if not ceil:
            return steps + 1
        starts_on_data = minimum(maximum(before + size - steps * self.stride, 0), 1)
        if holds_now(after <= self.span):  # No whole window then starts past the data.
            return steps + starts_on_data  # type: ignore[no-any-return]
        return maximum(steps + starts_on_data, (room - self.stride + 1) // self.stride + 1)  # type: ignore[no-any-return]


def is_sequence(argument: object) -> bool:
    return isinstance(as_plain(argument), (list, tuple))


def per_axis(argument: object, rank: int, what: str) -> list[Any]:
    """As in PyTorch, one entry serves every axis."""
    items = list(as_plain(argument)) if is_sequence(argument) else [argument]
    if len(items) not in (1, rank):
        raise ValueError(
            f"{what} has {len(items)} entries, but there are {rank} spatial axes. Give one per "
            "axis" + (", as in [(before, after)]" if what == "padding" else "")
        )
    return items if len(items) == rank else items * rank


def read_padding(padding: Padding, rank: int) -> list[AxisPadding]:
    found: list[AxisPadding] = []
    for entry in per_axis(padding, rank, "padding"):
        if isinstance(entry, str):
            if entry.lower() not in RULES:
                raise ValueError(f"unknown padding {entry!r}. The rules are {', '.join(RULES)}")
            found.append(entry.lower())
            continue
        before, after = read_pair(entry, "padding")
        if before < 0 or after < 0:
            raise ValueError(f"padding cannot be negative, but got {padding!r}")
        found.append((before, after))
    return found


def read_windows(
    rank: int, kernel_size: Integers, padding: Padding, stride: Integers, dilation: Integers
) -> list[Kernel]:
    given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    kernels, strides, dilations = [
        [as_positive(item, what) for item in per_axis(argument, rank, what)]
        for what, argument in given.items()
    ]
    paddings = read_padding(padding, rank)
    return [Kernel(*each) for each in zip(kernels, strides, dilations, paddings, strict=True)]


def _read(
    size: Integers, kernel_size: Integers, padding: Padding, stride: Integers, dilation: Integers
) -> tuple[list[tuple[int, Kernel]], bool]:
    """Each axis's size and window, and whether the caller gave sequences."""
    lengths = [len(a) for a in (size, kernel_size, stride, dilation) if is_sequence(a)]  # type: ignore[arg-type]
    rank = max(lengths, default=len(padding) if is_sequence(padding) else 1)  # type: ignore[arg-type]
    sizes = [as_integer(item, "size") for item in per_axis(size, rank, "size")]
    if any(holds_now(item < 0) for item in sizes):
        raise ValueError(f"size cannot be negative, but got {size!r}")
    windows = read_windows(rank, kernel_size, padding, stride, dilation)
    return list(zip(sizes, windows, strict=True)), bool(lengths) or is_sequence(padding)


@overload
def conv_padding(
    size: int, kernel_size: int, padding: int | str, *, stride: int = 1, dilation: int = 1
) -> Pair: ...
@overload
def conv_padding(
    size: Sequence[int],
    kernel_size: Integers,
    padding: Padding,
    *,
    stride: Integers = 1,
    dilation: Integers = 1,
) -> tuple[Pair, ...]: ...
@overload
def conv_padding(
    size: int,
    kernel_size: Integers,
    padding: Padding,
    *,
    stride: Integers = 1,
    dilation: Integers = 1,
) -> Pair | tuple[Pair, ...]: ...
def conv_padding(
    size: Integers,
    kernel_size: Integers,
    padding: Padding,
    *,
    stride: Integers = 1,
    dilation: Integers = 1,
) -> Pair | tuple[Pair, ...]:
    """The padding that a rule such as "same" gives a convolution or a pool.

    >>> conv_padding(6, 3, "same", stride=2)
    (0, 1)
    >>> conv_padding((6, 7), 3, "same", stride=2)
    ((0, 1), (1, 1))

    Args:
        size: The length of the input, or one length per spatial axis.
        kernel_size: The length of the kernel, for all axes or for each.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        stride: The step between two windows, for all axes or for each.
        dilation: The step between two taps of the kernel, for all axes or for each.

    Returns:
        A (before, after) pair. If any argument is a sequence, a tuple with one pair per axis.

    Raises:
        ValueError: If the rule is unknown, a number is out of range, or the sequences differ in
            length.
    """
    axes, is_many = _read(size, kernel_size, padding, stride, dilation)
    pairs = tuple(window.pair(length) for length, window in axes)
    return pairs if is_many else pairs[0]


@overload
def conv_output_size(
    size: int, kernel_size: int, padding: int | str, *, stride: int = 1, dilation: int = 1
) -> int: ...
@overload
def conv_output_size(
    size: Sequence[int],
    kernel_size: Integers,
    padding: Padding,
    *,
    stride: Integers = 1,
    dilation: Integers = 1,
) -> Shape: ...
@overload
def conv_output_size(
    size: int,
    kernel_size: Integers,
    padding: Padding,
    *,
    stride: Integers = 1,
    dilation: Integers = 1,
) -> int | Shape: ...
def conv_output_size(
    size: Integers,
    kernel_size: Integers,
    padding: Padding,
    *,
    stride: Integers = 1,
    dilation: Integers = 1,
) -> int | Shape:
    """The length of the output of a convolution or a pool.

    >>> conv_output_size(28, 5, "valid")
    24

    Args:
        size: The length of the input, or one length per spatial axis.
        kernel_size: The length of the kernel, for all axes or for each.
        padding: An integer, one integer or (before, after) pair per axis, or a rule: "valid",
            "same", "same_lower", "centered", "causal" or "full".
        stride: The step between two windows, for all axes or for each.
        dilation: The step between two taps of the kernel, for all axes or for each.

    Returns:
        An integer. If any argument is a sequence, a tuple with one integer per axis.

    Raises:
        ValueError: If the output would be empty, the rule is unknown, or a number is out of range.
    """
    axes, is_many = _read(size, kernel_size, padding, stride, dilation)
    sizes = tuple(window.output_size(length, axis) for axis, (length, window) in enumerate(axes))
    return sizes if is_many else sizes[0]
