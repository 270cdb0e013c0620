"""Shortens a dilation that is far longer than its axis, so that the padding fits in memory.

Far from the data, most boundaries either repeat or stay the same. Taps can then be moved closer
together, and still read the same values.
"""

from collections.abc import Sequence

from anypad._api.convolution_sizes import Kernel
from anypad._backends.torch.toolkit import is_static
from anypad._spec.modes.base import Copying, Mode, period_of
from anypad._spec.modes.copying import REPLICATE, ZEROS
from anypad._spec.modes.names import resolve
from anypad.nn._layers.boundary import SidePair, has_arrays, is_partial


def shortened(
    windows: list[Kernel], sizes: Sequence[int], sides: Sequence[SidePair]
) -> list[Kernel]:
    """The windows with shorter dilations where possible. They give the same outputs as before."""
    axes = list(zip(windows, sizes, strict=True))
    if not any(w.dilation > 1 and is_static(size) and w.dilation > size for w, size in axes):
        return windows
    modes = [[ZEROS if s is None or is_partial(s) else resolve(s) for s in pair] for pair in sides]
    if any(has_arrays(mode) for pair in modes for mode in pair):
        return windows  # An array's corners need not repeat as the data does.
    return [_shortened(*axis, *pair) for axis, pair in zip(axes, modes, strict=True)]


def _shortened(window: Kernel, size: int, first: Mode, last: Mode) -> Kernel:
    if not is_static(size) or size < max(1, first.shortest_axis):
        return window
    (before, after), gaps = window.pair(size), window.kernel_size - 1
    if all(mode.is_flat or mode == REPLICATE for mode in (first, last)):
        # Taps this far apart never reach the data together. The first that can keeps its place.
        travel = max(1, before + size + after - window.span)
        dilation = size + travel
        tap = min(gaps, max(0, (before - travel) // window.dilation + 1))
        lead = tap * dilation + max(-size, before - tap * window.dilation)
    elif first == last and isinstance(first, Copying):
        period = period_of(first.cycle(size))
        dilation, lead = window.dilation % period + period, before % period
    else:
        return window
    tail = before + after - gaps * (window.dilation - dilation) - lead
    if dilation >= window.dilation or lead < 0 or tail < 0:
        return window
    return Kernel(window.kernel_size, window.stride, dilation, (lead, tail))
