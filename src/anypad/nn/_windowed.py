"""What convolutions and pools share: a window on each spatial axis, and a boundary on each side.

A side either has a mode, whose cells count as data, or is *absent*: "partial" in a convolution,
None in a pool. Absent cells are laid last, so that no mode ever reads them.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch

from anypad._api.convolution_sizes import Padding, Window, read_padding, read_windows
from anypad._api.padding import pad
from anypad._backends.torch.toolkit import is_static
from anypad._spec.modes.names import Sides, all_sides, is_bare_number, sides_of
from anypad._types import Pair
from anypad.nn._boundary import (
    is_partial,
    register_fills,
    with_registered_fills,
)
from anypad.nn._dilation import shortened
from anypad.nn._layer import Layer, through_floats


class Edges(NamedTuple):
    """The padding of one call. Each field has an entry per spatial axis."""

    present: list[Pair]
    modes: list[Sides]
    absent: list[Pair]


class Windowed(Layer):
    """What turns one of PyTorch's convolutions or pools into ours."""

    _rank: ClassVar[int]
    kernel_size: Any
    stride: Any
    padding: Any
    padding_mode: Any

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "padding":
            value = _stored(value, self._rank)
        if name == "padding_mode":
            _check_entries(value, self._rank)
            self._check_sides(all_sides(value))
            register_fills(self, value)
        if name == "qconfig" and value is not None and hasattr(self, "in_channels"):
            # PyTorch swaps layers by their exact class, and would silently leave this one out.
            raise TypeError(
                f"PyTorch cannot quantize anypad's {type(self).__name__}. Put an anypad.nn.Pad in "
                "front of PyTorch's own convolution, or set this layer's qconfig to None and keep "
                "it between a DeQuantStub and a QuantStub"
            )
        super().__setattr__(name, value)

    def _check_sides(self, sides: list[Any]) -> None:
        raise NotImplementedError

    def _windows(self) -> list[Window]:
        dilation = getattr(self, "dilation", 1)
        return read_windows(self._rank, self.kernel_size, self.padding, self.stride, dilation)

    def _sizes(self, x: torch.Tensor) -> list[int]:
        if x.ndim not in (self._rank + 1, self._rank + 2):
            raise ValueError(
                f"{type(self).__name__} takes inputs with {self._rank + 1} axes, or "
                f"{self._rank + 2} with a batch, but got shape {tuple(x.shape)}"
            )
        return list(x.shape[-self._rank :])

    def _shortened(self, windows: list[Window], sizes: Sequence[int]) -> list[Window]:
        """Windows that read the same values from less padding."""
        return shortened(windows, sizes, self._sides())

    def _sides(self) -> list[tuple[Any, Any]]:
        mode = with_registered_fills(self, self.padding_mode)
        entries = mode if isinstance(mode, (list, tuple)) else [mode] * self._rank
        return [sides_of(entry) for entry in entries]

    def _edges(self, pairs: Sequence[Pair]) -> Edges:
        edges = Edges([], [], [])
        for (before, after), (first, last) in zip(pairs, self._sides(), strict=True):
            lead, tail = is_absent(first), is_absent(last)
            edges.present.append((0 if lead else before, 0 if tail else after))
            edges.modes.append(Sides("zeros" if lead else first, "zeros" if tail else last))
            edges.absent.append((before if lead else 0, after if tail else 0))
        return edges


def is_absent(side: Any) -> bool:
    return side is None or is_partial(side)


def is_unpadded(pairs: Sequence[Pair]) -> bool:
    return all(is_static(*pair) and pair[0] == 0 and pair[1] == 0 for pair in pairs)


def spatial_axes(rank: int) -> tuple[int, ...]:
    return tuple(range(-rank, 0))


def pad_space(x: torch.Tensor, pairs: Sequence[Pair], mode: Any) -> torch.Tensor:
    if is_unpadded(pairs):
        return x
    return through_floats(lambda x: pad(x, pairs, mode, axes=spatial_axes(len(pairs))), x)


def discount_absent(
    y: torch.Tensor, windows: Sequence[Window], sizes: Sequence[int], absent: Sequence[Pair]
) -> torch.Tensor:
    """Scale each output by its window's cells over those that are there, or by 0 if none is."""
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


def _taps_before(position: int, starts: torch.Tensor, window: Window) -> torch.Tensor:
    """For each window, how many of its taps lie before a position."""
    room = (position + window.dilation - 1 - starts).clamp(min=0)
    return (room // window.dilation).clamp(max=window.kernel_size)


def _stored(padding: Padding, rank: int) -> Any:
    """Whatever PyTorch takes too is kept as its convolutions keep it."""
    entries = read_padding(padding, rank)
    if isinstance(padding, str):
        return entries[0]
    return tuple(e[0] if isinstance(e, tuple) and e[0] == e[1] else e for e in entries)


def _check_entries(mode: Any, rank: int) -> None:
    if isinstance(mode, dict) or (isinstance(mode, (list, tuple)) and len(mode) != rank):
        raise ValueError(
            f"padding_mode must be one mode, or a sequence with one for each of the {rank} spatial "
            f"axes, but got {mode!r}. Use Sides(before, after) for two modes on one axis"
        )
    if isinstance(mode, (list, tuple)) and all(map(is_bare_number, mode)):
        raise ValueError(
            f"padding_mode {mode!r} could be a colour. For one constant per axis, write each as "
            "Constant(value); for a colour, use one Constant with an array"
        )
