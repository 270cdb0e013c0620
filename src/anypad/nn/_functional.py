"""Gives a boundary to the functions that a model's own code calls."""

import math
import warnings
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from anypad._api.padding import pad_in_layer
from anypad._backends.dtensor.shards import is_dtensor
from anypad._backends.torch.toolkit import is_static
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import Sides, map_sides
from anypad._types import Shape
from anypad.compat._torch import read_flat
from anypad.nn._boundary import closing, has_grid, is_partial, is_plain, per_side, tensor_operands
from anypad.nn._calls import READERS, FlatPadding
from anypad.nn._convolving import convolve
from anypad.nn._folding import convolve_and_fold
from anypad.nn._layer import is_proxy
from anypad.nn._pooling import average_pool, max_pool
from anypad.nn._resizing import RADIUS, Resizing, resize
from anypad.nn._sliding import (
    Call,
    Sliding,
    is_unpadded,
    overhangs,
    pad_space,
    run_whole,
    spatial_axes,
)

_Run = Callable[[], Any]


@dataclass(frozen=True, eq=False)
class _Boundary:
    """The modes that a converted model's calls of PyTorch's functions get.

    A side whose mode is None is left as it is. If `rank` is set, so are calls with another number
    of spatial axes.
    """

    mode: Any
    rank: int | None
    kernels: frozenset[Shape]  # What `kernel_shapes` gives for the model.

    @property
    def functions(self) -> Container[Any]:
        return READERS

    def rewritten(self, function: Any, args: Any, kwargs: Any) -> _Run | None:
        if any(is_proxy(argument) for argument in args):
            raise TypeError(
                "torch.fx.symbolic_trace does not know how many axes a tensor has, so it cannot "
                "follow a model that was converted with functional=True. Trace it before you "
                "convert it, or export it"
            )
        call = READERS[function](*args, **kwargs)
        what, x = call.what, call.input
        if isinstance(what, FlatPadding):
            run = self._pad(what, x)
        elif not (sides := self._sides(what.rank if isinstance(what, Sliding) else x.ndim - 2, x)):
            return None
        else:
            run = (
                _slide(what, call, sides) if isinstance(what, Sliding) else _resize(what, x, sides)
            )
        return None if run is None or self._is_kernel(x) else run

    def _is_kernel(self, x: torch.Tensor) -> bool:
        """True if a tensor seems to be a weight, so that it must keep its own padding.

        Models such as RepVGG and StyleGAN pad their weights, which look just like images.
        """
        if isinstance(x, nn.Parameter):
            return True
        shape = tuple(x.shape)
        if not is_static(*shape) or shape not in self.kernels:
            return False
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"the model pads a tensor of shape {shape}, which is that of one of its kernels. "
                "So it is taken for a kernel, and keeps its own padding",
                stacklevel=1,
            )
        return True

    def _sides(self, rank: int, x: torch.Tensor) -> list[tuple[Any, Any]] | None:
        if rank != (self.rank or rank) or not 1 <= rank <= 3 or (rank < 2 and has_grid(self.mode)):
            return None
        return per_side(map_sides(self.mode, lambda side: _moved(side, x.device)), rank)

    def _pad(self, call: FlatPadding, x: torch.Tensor) -> _Run | None:
        pairs, rank = read_flat(call.widths), self.rank or x.ndim - 2
        if not _is_spatial(x, pairs, rank) or (sides := self._sides(rank, x)) is None:
            return None
        own = call.mode if call.mode != "constant" else Constant(call.value or 0)
        # A pad of -inf stands for a max pool's own padding, which zeros leave as it is.
        blank = own if call.value == -math.inf else "zeros"
        modes = [
            Sides(*[own if side is None else blank if is_plain(side) else side for side in pair])
            for pair in sides
        ]
        widths = [*pairs, *[(0, 0)] * (rank - len(pairs))][::-1]
        modes = [*[own] * (len(widths) - rank), *modes]  # type: ignore[list-item]
        return lambda: pad_in_layer(x, widths, modes, axes=spatial_axes(len(widths)))


def kernel_shapes(model: nn.Module) -> frozenset[Shape]:
    """The shapes of the model's kernels, each also with its first two axes exchanged.

    A tensor with one output channel is left out, since it may be a learned image.
    """
    tensors = [x for x in (*model.parameters(), *model.buffers()) if not nn.parameter.is_lazy(x)]
    shapes = [tuple(x.shape) for x in tensors if x.ndim > 2 and len(x) > 1]
    return frozenset([*shapes, *[(s[1], s[0], *s[2:]) for s in shapes if s[1] > 1]])


def _moved(side: Any, device: torch.device) -> Any:
    moved = {field: each.to(device) for field, each in tensor_operands(side).items()}
    return side.with_operands(moved) if moved else side


def _is_spatial(x: torch.Tensor, pairs: list[Any], rank: int) -> bool:
    """Guesses whether a call of `F.pad` pads spatial axes, which the call itself does not say.

    Pads of masks, tokens and channels keep their own mode.
    """
    if is_unpadded(pairs[:rank]) or not (x.is_floating_point() or x.is_complex()):
        return False
    has_channels_last = is_unpadded(pairs[:1])
    if x.ndim == rank + 2:
        return len(pairs) <= rank or not has_channels_last
    return x.ndim == rank + 1 and len(pairs) == rank and not has_channels_last


def _resize(call: Resizing, x: torch.Tensor, sides: list[tuple[Any, Any]]) -> _Run | None:
    closed = [closing(pair) for pair in sides]
    if call.mode not in RADIUS or all(last is None for _, last in closed):
        return None
    changed = replace(call, sides=closed)
    return lambda: run_whole(resize, Call(changed, x))


def _slide(own: Sliding, call: Call, sides: list[tuple[Any, Any]]) -> _Run | None:
    if own.kind not in _RUNNERS:
        return None
    has_overhang = own.ceil_mode and any(overhangs(window) for window in own.windows)
    is_valid = all(window.padding in ("valid", (0, 0)) for window in own.windows)
    if is_valid and not has_overhang and not is_dtensor(call.input):  # Shards always need halos.
        return None
    if own.kind == "transposed":
        sides = [closing(pair) for pair in sides]

    def chosen(new: Any, old: Any) -> Any:
        return old if is_plain(new) and not (is_partial(new) and own.kind == "convolution") else new

    merged = [
        (chosen(new[0], old[0]), chosen(new[1], old[1]))
        for new, old in zip(sides, own.sides, strict=True)
    ]
    changed = replace(own, sides=merged, pads_overhang=True)
    given = Call(changed, call.input, call.weight, call.bias)
    return lambda: run_whole(_RUNNERS[own.kind], given)


def _unfold(call: Call) -> torch.Tensor:
    windows = call.what.windows
    edges = call.what.edges([window.padding for window in windows])
    padded = pad_space(call.input, edges.present, edges.modes)
    kernel, stride = [w.kernel_size for w in windows], [w.stride for w in windows]
    return F.unfold(padded, kernel, [w.dilation for w in windows], 0, stride)  # type: ignore[arg-type]


_RUNNERS: dict[str, Callable[[Call], Any]] = {
    "convolution": convolve,
    "transposed": convolve_and_fold,
    "max": max_pool,
    "average": average_pool,
    "unfold": _unfold,
}
