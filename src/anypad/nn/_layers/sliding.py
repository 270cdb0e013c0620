"""One call of a pad, a convolution, a pool or a resize, and the steps that they share.

A `Call` is some tensors with a description of what to do. Layers describe their calls in this way,
and so do the rules of PyTorch's functions. One set of functions then carries out both.

A side either has a mode, whose cells count as data, or is *absent*: "partial" in a convolution,
None in a pool. Absent cells are added last, so that no mode ever reads them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F

from anypad._api.convolution_sizes import Kernel, per_axis
from anypad._api.padding import pad_in_layer
from anypad._backends.torch.private import is_jit_tracing
from anypad._backends.torch.toolkit import is_static
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.arguments import as_list
from anypad._spec.fills import Fills
from anypad._spec.modes.names import Modes, Sides
from anypad._spec.plan import Plan
from anypad._symbolic import fixed
from anypad._types import Pair
from anypad.nn._layers.boundary import Side, SidePair, as_sides, is_partial

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    What_co = TypeVar("What_co", bound="Description", covariant=True, default=Any)
else:
    from typing import TypeVar

    What_co = TypeVar("What_co", covariant=True)

Description: TypeAlias = "Sliding | Extending | Resizing"
What = TypeVar("What", bound=Description)
Result = TypeVar("Result")

# A tracer sets this, to see each call whole. It gets the call and a function to run.
CALL_OBSERVER: ContextVar[Callable[..., Any] | None] = ContextVar("observer", default=None)

Kind: TypeAlias = Literal[
    "convolution", "transposed", "max", "average", "norm", "adaptive",
    "unfold", "fold", "stft", "istft",
]  # fmt: skip

SPREADS = "transposed", "fold", "istft"
# How many cells a resize reads on each side of a point.
RADIUS = {"linear": 1, "bilinear": 1, "trilinear": 1, "bicubic": 2, "lanczos": 3}
_FUNCTIONS = {
    "convolution": "conv{}d",
    "transposed": "conv_transpose{}d",
    "max": "max_pool{}d",
    "average": "avg_pool{}d",
}


class Edges(NamedTuple):
    """The padding of one call. Each field has an entry per spatial axis."""

    present: list[Pair]
    modes: list[Sides]
    absent: list[Pair]


@dataclass(frozen=True)
class Sliding:
    """The settings of one convolution or pool.

    The `windows` of an adaptive pool are placeholders, since the real ones follow from its sizes.
    """

    kind: Kind
    windows: list[Kernel]
    sides: list[SidePair]
    groups: int = 1
    output_padding: Any = 0
    ceil_mode: bool = False
    pads_overhang: bool = False  # True if cells that ceil_mode reads past the end get the mode too.
    return_indices: bool = False
    count_include_pad: bool = False
    divisor: int | None = None
    output_size: Any = None
    options: Any = None  # Further arguments, which padding does not depend on.
    may_change_input: bool = False  # True if the model may go on to change the input in place.

    @property
    def rank(self) -> int:
        return len(self.windows)

    @property
    def function(self) -> str:
        """The name of PyTorch's function for this call, such as "conv2d"."""
        return _FUNCTIONS.get(self.kind, self.kind).format(self.rank)

    @property
    def spreads(self) -> bool:
        """True if it is the transpose of sliding a window."""
        return self.kind in SPREADS

    @property
    def settings(self) -> int | None:
        """What changes its values, and shows in no item."""
        return self.divisor

    @property
    def blocks(self) -> dict[str, Any]:
        """The arguments of `unfold` and `fold`."""
        names = "kernel_size", "dilation", "stride"
        found = {name: [getattr(window, name) for window in self.windows] for name in names}
        return {**found, "padding": [window.widths[0] for window in self.windows]}

    def counts(self, sizes: Sequence[int]) -> list[int]:
        """How many windows fit along each axis."""
        axes = enumerate(zip(self.windows, sizes, strict=True))
        return [
            window.output_size(size, axis, ceil=self.ceil_mode) for axis, (window, size) in axes
        ]

    def sizes(self, x: torch.Tensor) -> list[int]:
        return list(x.shape[-self.rank :])

    def pairs(self, windows: Sequence[Kernel], sizes: Sequence[int]) -> list[Pair]:
        """The (before, after) padding of each axis, with any overhang that gets the mode."""
        pairs = [window.pair(size) for window, size in zip(windows, sizes, strict=True)]
        if not (self.ceil_mode and self.pads_overhang):
            return pairs
        return [
            (before, after + window.stride - 1 if overhangs(window) and last is not None else after)
            for (before, after), window, (_, last) in zip(pairs, windows, self.sides, strict=True)
        ]

    def edges(self, pairs: Sequence[Pair]) -> Edges:
        """Splits the padding into the part that has a mode and the part that is absent."""
        edges = Edges([], [], [])
        for (before, after), (first, last) in zip(pairs, self.sides, strict=True):
            lead, tail = is_absent(first), is_absent(last)
            edges.present.append((0 if lead else before, 0 if tail else after))
            edges.modes.append(as_sides(("zeros" if lead else first, "zeros" if tail else last)))
            edges.absent.append((before if lead else 0, after if tail else 0))
        return edges


@dataclass(frozen=True)
class Extending:
    """One call of a pad, along the last `rank` axes."""

    pairs: list[Pair]
    sides: Sequence[tuple[Any, Any]]
    function = "pad"

    @staticmethod
    def of_plan(plan: Plan, fills: Fills, blank: Side = None) -> "Extending":
        """A call of `anypad.pad`, on all its axes. A side with no border has the mode `blank`."""
        modes: dict[tuple[int, bool], Side] = {}
        for border in plan.borders:
            own = {name: fill for (*key, name), fill in fills.items() if (*key,) == border.key}
            modes[border.key] = border.mode.with_operands(own) if own else border.mode
        sides = [
            (modes.get((axis.number, False), blank), modes.get((axis.number, True), blank))
            for axis in plan.axes
        ]
        return Extending([(axis.before, axis.after) for axis in plan.axes], sides)

    @property
    def rank(self) -> int:
        return len(self.pairs)

    @property
    def settings(self) -> list[str]:
        return [repr(side) for pair in self.sides for side in pair]


@dataclass(frozen=True)
class Resizing:
    """One call of `interpolate`. `sides` has the modes that wrap or fold each axis, if any do."""

    size: Any
    scale_factor: Any
    mode: str
    align_corners: bool
    recompute_scale_factor: bool
    antialias: bool
    sides: list[SidePair] | None = None
    margins: list[Pair] | None = None  # The cells at each end that are padding already.
    function = "interpolate"

    @property
    def may_move_samples(self) -> bool:
        """True if wrapping may sample other positions than the call asks for."""
        factors = [] if self.scale_factor is None else as_list(self.scale_factor)
        return bool(self.sides) and (self.align_corners or any(f != int(f) for f in factors))

    def factors(self, rank: int) -> list[Any]:
        return per_axis(self.scale_factor, rank, "scale_factor")

    def lengths(self, sizes: list[int]) -> list[int]:
        if self.size is not None:
            return per_axis(self.size, len(sizes), "size")
        return [_scaled(*each) for each in zip(sizes, self.factors(len(sizes)), strict=True)]

    def along(self, sizes: list[int], chosen: list[bool]) -> "Resizing":
        """The same call on some axes alone."""

        def merged(new: list[Any], old: list[int]) -> list[Any]:
            return [a if is_new else b for a, b, is_new in zip(new, old, chosen, strict=True)]

        if self.size is None and not self.recompute_scale_factor:
            return replace(self, scale_factor=merged(self.factors(len(sizes)), [1] * len(sizes)))
        return replace(self, size=merged(self.lengths(sizes), sizes), scale_factor=None)

    def run(self, x: torch.Tensor) -> torch.Tensor:
        """Runs PyTorch's own `interpolate`, which ignores `sides`."""
        corners = self.align_corners if self.mode in RADIUS else None
        recomputes = (self.recompute_scale_factor and self.size is None) or None
        options = self.mode, corners, recomputes, self.antialias
        return F.interpolate(x, self.size, self.scale_factor, *options)


def _scaled(size: int, factor: float) -> int:
    return size * int(factor) if factor == int(factor) else math.floor(size * factor)


class Call(NamedTuple, Generic[What_co]):
    """A `Description` of what to do, and the tensors to do it on."""

    what: What_co
    input: torch.Tensor
    weight: Any = None  # This and `bias` are for a convolution.
    bias: Any = None

    def doing(self, what: What) -> "Call[What]":
        """Another call on the same tensors."""
        return Call(what, self.input, self.weight, self.bias)


def run_whole(run: Callable[[Call[What]], Result], call: Call[What]) -> Result:
    """Runs a call as one unit: the functions that `run` calls are neither converted nor listed."""
    observer = None if torch.compiler.is_dynamo_compiling() else CALL_OBSERVER.get()
    if observer is not None:
        result: Result = unconverted(observer, call, lambda: run(call))
    else:
        result = unconverted(run, call)
    return result


def kernel_of(weight: torch.Tensor, rank: int) -> list[int]:
    """The lengths of a kernel, as constants even under `torch.jit.trace`."""
    lengths = list(weight.shape[-rank:])
    return [fixed(length) for length in lengths] if is_jit_tracing() else lengths


def overhangs(window: Kernel) -> bool:
    """True if ceil_mode's last window may pass the end even at sizes that its stride divides."""
    return window.kernel_size != window.stride


def is_absent(side: Side) -> bool:
    return side is None or is_partial(side)


def is_unpadded(pairs: Sequence[Pair]) -> bool:
    return all(is_static(*pair) and pair[0] == 0 and pair[1] == 0 for pair in pairs)


# Padding a tensor.


def spatial_axes(rank: int) -> tuple[int, ...]:
    return tuple(range(-rank, 0))


def pad_space(x: torch.Tensor, pairs: Sequence[Pair], mode: Modes) -> torch.Tensor:
    """Pads the last axes, one for each pair. With nothing to add, it makes no copy."""
    if is_unpadded(pairs):
        return x
    return through_floats(partial(pad_like_pytorch, pairs, mode), x)


def pad_like_pytorch(pairs: Sequence[Pair], mode: Modes, x: torch.Tensor) -> torch.Tensor:
    return pad_in_layer(in_pytorchs_layout(x), pairs, mode, axes=spatial_axes(len(pairs)))


def through_floats(pad: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    """Calls `pad`, through floats if the tensor is quantized, since PyTorch's layers take those.

    Copied cells keep their integers.
    """
    if not isinstance(x, torch.Tensor) or not x.is_quantized:
        return pad(x)
    return torch.quantize_per_tensor(pad(x.dequantize()), x.q_scale(), x.q_zero_point(), x.dtype)


def in_pytorchs_layout(x: torch.Tensor) -> torch.Tensor:
    """`x`, laid out so that a pad of it has the strides that PyTorch's operations would give.

    Ours keep any order of axes. PyTorch's keep only channels last, and a model may rely on that.
    """
    if x.is_contiguous():
        return x
    strides = x.stride()
    if x.ndim in (4, 5):
        batch, channel, *space = strides
        if channel < batch and _is_rising([channel, *reversed(space), batch]):  # Channels last.
            return x
    return x if _is_rising(strides[::-1]) else x.contiguous()


def _is_rising(numbers: Sequence[int]) -> bool:
    return all(a <= b for a, b in itertools.pairwise(numbers))


def without(x: torch.Tensor, margins: Sequence[Pair]) -> torch.Tensor:
    """A view without these cells at the ends of its last axes."""
    for axis, (before, after) in enumerate(margins, -len(margins)):
        x = x.narrow(axis, before, x.shape[axis] - before - after) if before or after else x
    return x


def pad_once(
    x: torch.Tensor, pairs: Sequence[Pair], mode: Modes, margins: Sequence[Pair]
) -> torch.Tensor:
    """Pads a tensor whose `margins` are padding already, so that the mode applies to its data."""
    wider = [(a + c, b + d) for (a, b), (c, d) in zip(pairs, margins, strict=True)]
    return through_floats(partial(pad_like_pytorch, wider, mode), without(x, margins))


# Finishing an output.


def add_bias(y: torch.Tensor, bias: torch.Tensor | None, rank: int) -> torch.Tensor:
    return y if bias is None else y + bias.to(y.dtype).view(-1, *[1] * rank)


def discount_absent(
    y: torch.Tensor, windows: Sequence[Kernel], sizes: Sequence[int], absent: Sequence[Pair]
) -> torch.Tensor:
    """Rescales each output to make up for absent cells, as a partial convolution does.

    The factor is the window's cells divided by those that are present, or 0 if none is.
    """
    dtype = torch.float64 if y.dtype in (torch.float64, torch.complex128) else torch.float32
    scale = torch.ones((), dtype=dtype, device=y.device)
    for axis, window, size, (lead, tail) in zip(
        spatial_axes(len(sizes)), windows, sizes, absent, strict=True
    ):
        end = size + sum(window.pair(size))
        starts = torch.arange(y.shape[axis], device=y.device) * window.stride
        cells = _taps_before(end, starts, window)
        real = _taps_before(end - tail, starts, window) - _taps_before(lead, starts, window)
        scale = scale[..., None] * ((cells * (real > 0)).to(dtype) / real.clamp(min=1).to(dtype))
    return y * scale.to(y.dtype)


def _taps_before(position: int, starts: torch.Tensor, window: Kernel) -> torch.Tensor:
    """For each window, how many of its taps lie before a position."""
    room = (position + window.dilation - 1 - starts).clamp(min=0)
    return (room // window.dilation).clamp(max=window.kernel_size)
