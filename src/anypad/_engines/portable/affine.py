"""Applies the map `u -> factor * u + fill`, or its inverse, any number of times."""

from anypad._steps.kinds import Affine
from anypad._toolkit import Toolkit
from anypad._types import Array

_SYMBOLIC_BITS = 31  # The bits allowed for a count of crossings when the width is symbolic.


def apply(kit: Toolkit, step: Affine, cells: Array, factor: Array, fill: Array = None) -> Array:
    """The cells of an affine step: the map, applied once for each crossing of an edge."""
    border = step.border
    assert border is not None
    factor = kit.conj(factor) if step.conjugates else factor
    times = border.crossings(step.distances(border, kit.count))
    # Widen the factor, since each power would compound its rounding error.
    if not isinstance(times, int):
        factor = kit.cast(factor, kit.widest())
    share = kit.xp.ones_like(factor)
    if border.mode.is_periodic and not border.is_after:
        factor, share = share / factor, -share / factor
    if not isinstance(times, int):
        bits = border.width.bit_length() if kit.is_static(border.width) else _SYMBOLIC_BITS
        factor, share = _repeated(kit, factor, share, kit.xp.abs(times), bits)
    scaled = cells * kit.cast(factor, cells.dtype)
    return scaled if fill is None else scaled + fill * kit.cast(share, cells.dtype)


def _repeated(
    kit: Toolkit, factor: Array, share: Array, times: Array, bits: int
) -> tuple[Array, Array]:
    """The factor and the fill's weight after `times` applications, by repeated squaring.

    The fill's weight is a geometric series. Its closed form loses precision near a factor of 1.
    """
    xp = kit.xp
    one, zero = xp.ones_like(factor), xp.zeros_like(factor)
    power, total = one, zero
    for _ in range(bits):
        is_odd, times = times % 2 == 1, times // 2
        applied = xp.where(is_odd, factor, one)
        power, total = power * applied, total * applied + xp.where(is_odd, share, zero)
        factor = xp.where(times > 0, factor, one)  # An unused square might overflow.
        factor, share = factor * factor, share * factor + share
    return power, total
