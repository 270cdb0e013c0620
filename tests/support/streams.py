"""Feeds a stream, and holds it to the model's result for the whole clip."""

import itertools

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from anypad.nn import stream

CUTS = 1, 0, 3, 1, 7, 2, 1, 12


def chunks_of(x, cuts=CUTS, axis=-1):
    """The cuts repeat until the clip ends."""
    sizes, left = [], x.shape[axis]
    for size in itertools.cycle(cuts):
        sizes.append(min(size, left))
        if not (left := left - sizes[-1]):
            break
    return x.split(sizes, axis)


def fed(s, x, cuts=CUTS, axis=-1):
    """What each push and the flush return."""
    return [*map(s.push, chunks_of(x, cuts, axis)), s.flush()]


def joined(results, expected):
    """Each tensor of the results, joined along the one axis on which some differ from the whole."""
    for parts, whole in zip(zip(*map(tree_leaves, results), strict=True), expected, strict=True):
        dims = {dim for y in parts for dim in range(y.ndim) if y.shape[dim] != whole.shape[dim]}
        yield torch.cat(parts, dims.pop()) if dims else parts[-1]


@torch.no_grad()
def assert_like_the_whole(model, x, cuts=CUTS, axis=-1, s=None, **tolerances):
    s = s or stream(model, axis=axis)
    results = fed(s, x, cuts, axis)
    expected = tree_leaves(model(x.clone()))
    torch.testing.assert_close([*joined(results, expected)], expected, **tolerances)
    return s


def clip(shape, length, axis=-1, dtype=torch.float64):
    shape = [*shape]
    shape[axis] = length
    return torch.randn(shape, dtype=dtype)


def multiplications(run):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        run()
    return counter.get_total_flops()


@torch.no_grad()
def certain_cells(model, x, further):
    """How many output cells are the same however the clip goes on, by up to so many cells."""
    endings = []
    for more in [*range(further), further, further]:
        try:
            endings.append(model(torch.cat([x, 9 * clip(x.shape, more)], -1)))
        except (RuntimeError, ValueError):  # No clip can be that short.
            continue
    count = min(y.shape[-1] for y in endings)
    stacked = torch.stack([y[..., :count] for y in endings])
    is_alike = ((stacked - stacked[0]).abs() < 1e-11).flatten(0, -2).all(0)
    return int(is_alike.cumprod(0).sum())
