"""Pads, convolutions, pools and resizes that meet each item's boundary at its own end."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from anypad._spec.modes.copying import Constant
from anypad._toolkit import resized
from anypad._types import Pair
from anypad.compat._torch import torch_pad
from anypad.nn._clients.batching import taps
from anypad.nn._clients.batching.joint import Joint
from anypad.nn._clients.batching.moves import reshaped
from anypad.nn._clients.batching.ragged import Ragged, with_room
from anypad.nn._layers.resizing import Resizing
from anypad.nn._layers.sliding import Call, Extending, Sliding
from anypad.nn._model.recording.program import InexactError


def slide(joint: Joint, call: Call) -> list[Ragged]:
    x = joint.batch(joint.operand(call.input))
    joint.replace(call.input, x)
    whats = [each.described.what for each in joint.operations]
    if any(isinstance(each, Ragged) and each is not x and each.varying for each in joint.leaves):
        raise InexactError("has weights whose size differs")
    if isinstance(call.what, Extending):
        joint.check_alike("pad", "padding")
        return [joint.result(extended(x, [w.pairs for w in whats], call.what.sides[0][0]).data)]
    if isinstance(call.what, Resizing):
        return [joint.result(taps.resize(x, whats, joint.shapes[0]).data)]
    return _KINDS[call.what.kind](joint, call, x, whats)


def extended(x: Ragged, widths: list[list[Pair]], side: Any) -> Ragged:
    """Each item padded by its own widths along its last axes, in one of PyTorch's modes."""
    fill = side.value if isinstance(side, Constant) else 0 if side == "zeros" else None
    first = len(x.room) - len(widths[0])
    pairs = np.array(widths, int).reshape(len(widths), -1, 2)
    lengths = np.array(x.shapes)[:, first:] + pairs.sum(2)
    shapes = [(*s[:first], *own) for s, own in zip(x.shapes, lengths.tolist(), strict=True)]
    if fill is not None and (pairs[:, :, 0] == pairs[0, :, 0]).all():
        afters = lengths.max(0) - x.room[first:] - pairs[0, :, 0]
        flat = np.stack([pairs[0, :, 0], afters], 1)[::-1].ravel().tolist()
        return x.like(
            F.pad(x.filled(fill, range(first, len(x.room))).data, flat, value=fill), shapes
        )
    given = x.data
    for axis, own, ends in zip(
        range(first, len(x.room)), pairs.swapaxes(0, 1), lengths.T, strict=True
    ):
        if own.any():
            cells = np.zeros((len(own), ends.max()), int)
            for row, size, pair, end in zip(
                cells, x.lengths[axis], own.tolist(), ends, strict=True
            ):
                mode = (side, None) if fill is None else ("constant", -1)
                row[:end] = torch_pad(np.arange(size), pair, *mode)
            data = x.taken(axis, cells)
            data = data if fill is None else data.masked_fill_(x.along(axis, cells < 0), fill)
            x = x.like(
                data, [resized(s, axis, n) for s, n in zip(x.shapes, ends.tolist(), strict=True)]
            )
    return x.like(x.data.clone()) if x.data is given else x


def _on_slots(joint: Joint, call: Call, x: Ragged) -> list[Ragged]:
    """Runs PyTorch's function on whole slots, whose padding is what it would add itself."""
    joint.replace(call.input, x)
    if sum(isinstance(each, Ragged) for each in joint.leaves) > 1:
        return joint.results(joint.mapped())
    if len(x.room) < call.what.rank + 2:  # The items have no batch axis.
        return joint.results(joint.run(*[x.data if each is x else each for each in joint.leaves]))
    return joint.results(joint.folded())


def _convolution(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    joint.check_alike()
    is_pointwise = all(w.span == 0 and w.pair(1) == (0, 0) for w in call.what.windows)
    return _on_slots(joint, call, x.finite() if is_pointwise else x.filled(0))


def _transposed(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    """Items may differ in `output_padding`, and the largest serves them all."""
    joint.check_alike("output_padding")
    for place, leaf in enumerate(joint.leaves):
        if type(leaf) is int:
            joint.leaves[place] = max(each.leaves[place] for each in joint.operations)
    return _on_slots(joint, call, x.filled(0))


def _pool(joint: Joint, call: Call, x: Ragged, whats: list[Sliding]) -> list[Ragged]:
    pool: Sliding = call.what
    if pool.kind == "max" and joint.is_alike:
        y, *indices = _on_slots(joint, call, x.filled(-math.inf))
        return [y, *[_in_own_cells(each, x, pool.rank) for each in indices]]
    is_unpadded = all(window.widths == (0, 0) for window in pool.windows)
    has_one_divisor = pool.divisor or (
        not pool.ceil_mode and (pool.count_include_pad or is_unpadded)
    )
    if pool.kind in ("average", "norm") and has_one_divisor and joint.is_alike:
        return _on_slots(joint, call, x.filled(0))
    if pool.kind == "norm" or pool.return_indices:
        raise InexactError("has windows that anypad cannot follow, where lengths differ")
    return [joint.result(taps.pool(x, whats, joint.shapes[0]).data)]


def _in_own_cells(indices: Ragged, x: Ragged, rank: int) -> Ragged:
    """A max pool's indices, counted in each item and not in its slot."""
    rest, own, stride = (
        indices.data,
        torch.zeros_like(indices.data),
        np.ones((len(x.shapes), 1), int),
    )
    for axis in range(-1, -rank - 1, -1):
        own = own + rest % x.room[axis] * indices.along(0, stride)
        rest, stride = rest // x.room[axis], stride * np.array(x.lengths[axis])[:, None]
    return indices.like(own)


def _unfold(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    joint.check_alike()
    y = F.unfold(x.filled(0).data.flatten(0, -4), **call.what.blocks)
    y = y.view(*x.data.shape[:-3], -1, *call.what.counts(x.room[-2:]))
    pairs = zip(joint.shapes[0], x.shapes, strict=True)
    blocks = [(*made[:-1], *call.what.counts(given[-2:])) for made, given in pairs]
    return [reshaped(x.like(y, blocks), joint.shapes[0])]


def _fold(joint: Joint, call: Call, x: Ragged, whats: list[Sliding]) -> list[Ragged]:
    joint.check_alike("output_size")
    pairs = zip(x.shapes, whats, strict=True)
    blocks = reshaped(x, [(*s[:-1], *w.counts(w.output_size)) for s, w in pairs]).filled(0).data
    room = tuple(map(max, zip(*[each.output_size for each in whats], strict=True)))
    y = F.fold(blocks.flatten(-2).flatten(0, -3), room, **call.what.blocks)
    return [joint.result(y.view(*blocks.shape[:-3], -1, *room))]


def _options(joint: Joint, call: Call) -> dict[str, Any]:
    """The arguments of an STFT that have nothing to do with its ends."""
    joint.check_alike("length")
    given = call.what.options
    window = None if given["window"] is None else joint.operand(given["window"])
    if isinstance(window, Ragged):
        raise InexactError("has a window that depends on the item")
    return {**given, "window": window}


def _stft(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    (window,), ((side, _),) = call.what.windows, call.what.sides
    x = extended(x, [[window.widths]] * len(x.shapes), "zeros" if side == "constant" else side)
    frames = {"center": False, **_options(joint, call)}
    y = torch.stft(x.filled(0).data.flatten(0, -2), window.kernel_size, window.stride, **frames)
    return [joint.result(y.unflatten(0, x.data.shape[:-1]))]


def _istft(joint: Joint, call: Call, x: Ragged, _: list[Sliding]) -> list[Ragged]:
    """It divides by the overlap of its windows, and near an item's end that is less."""
    (kernel,), options = call.what.windows, _options(joint, call)
    size, start, last = kernel.kernel_size, kernel.widths[0], len(x.room) - 1
    length = min(max(s[-1] for s in joint.shapes[0]), kernel.covered(x.room[-1]) - start)
    spectra = x.filled(0).data.flatten(0, -3)
    y = torch.istft(spectra, size, kernel.stride, center=start > 0, length=length, **options)
    window = options["window"]
    window = y.real.new_ones(options["win_length"] or size) if window is None else window
    squares = F.pad(window.square(), ((size - len(window)) // 2, (size - len(window) + 1) // 2))
    is_real = (~x.padding([last])).expand(*x.data.shape[:1], *[1] * last, x.room[-1])
    frames = torch.cat([is_real, torch.ones_like(is_real[:1])]).view(-1, 1, x.room[-1])
    sums = F.conv_transpose1d(frames.to(squares.dtype), squares[None, None], stride=kernel.stride)
    own, whole = sums[:-1, :, start : start + length], sums[-1, :, start : start + length]
    y = y.view(len(own), -1, length) * (whole / own.masked_fill(own == 0, math.inf))
    y = with_room(y, (max(s[-1] for s in joint.shapes[0]),))
    return [joint.result(y.view(*x.data.shape[:-2], -1))]


_KINDS = {
    **dict.fromkeys(("max", "average", "norm", "adaptive"), _pool),
    "convolution": _convolution,
    "transposed": _transposed,
    "unfold": _unfold,
    "fold": _fold,
    "stft": _stft,
    "istft": _istft,
}
