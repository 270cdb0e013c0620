"""Arguments that no array could be made of are refused at once, and odd ones do no harm."""

import inspect
import types

import dask.array as da
import numpy as np
import pytest

import anypad
from anypad import Circular, Dirichlet, Sides, map_overlap, pad, pad_adjoint, pad_batch, window
from anypad._toolkit import describe

X = np.ones((2, 2))


def holding_itself():
    cells = []
    cells += [cells, cells]
    return cells


def nested(depth, copies=1):
    cells = [1]
    for _ in range(depth):
        cells = [cells] * copies
    return cells


CALLS = {
    "blocks": lambda cells: map_overlap(abs, cells, 1),
    "data": lambda bad: pad(bad, 1),
    "item": lambda bad: pad_batch([bad]),
    "fill": lambda bad: pad(X, 1, value=bad),
    "text": lambda bad: pad(np.array(["a"]), 1, value=bad),
    "profile": lambda bad: pad(X, 1, Dirichlet(bad)),
    "factor": lambda bad: Circular(bad),
    "widths": lambda bad: pad(X, bad),
    "later width": lambda bad: pad(X, {0: [1, bad]}),
    "axes": lambda bad: pad(X, 1, axes=bad),
    "mode": lambda bad: pad(X, 1, ["edge", bad]),
    "side": lambda bad: pad(X, 1, Sides("edge", bad)),
    "flag": lambda bad: map_overlap(abs, X, 1, trim=bad),
    "layer": lambda bad: anypad.nn.Conv2d(1, 1, 3, padding_mode=bad),
    "pad layer": lambda bad: anypad.nn.Pad(1, bad),
    "conversion": lambda bad: anypad.nn.convert(anypad.nn.Conv2d(1, 1, 3), bad),
    "start": lambda bad: window(X, bad, 1),
}


@pytest.mark.parametrize("make", [holding_itself, lambda: nested(100_000)], ids=["itself", "deep"])
@pytest.mark.parametrize("name", CALLS)
def test_endless_nesting_is_refused(name, make):
    with pytest.raises(ValueError, match="nested more than 64 deep, or holds itself"):
        CALLS[name](make())


@pytest.mark.parametrize("name", ["data", "fill", "factor"])
def test_a_list_of_more_cells_than_any_memory_holds_is_refused(name):
    with pytest.raises(ValueError, match="the limit is"):
        CALLS[name](nested(50, 2))


def test_a_flat_pair_of_halos_on_two_axes_is_ambiguous(asarray):
    with pytest.raises(ValueError, match=r"ambiguous.*\[\(1, 1\), \(3, 3\)\]"):
        map_overlap(abs, asarray(np.ones((4, 4))), (1, 3), ["symmetric"] * 2)


@pytest.mark.parametrize(
    ("shape", "widths"), [((4,), (1, 3)), ((4, 4), (2, 2)), ((4,) * 3, (1, 3))]
)
def test_other_flat_pairs_of_halos_are_not(shape, widths):
    assert map_overlap(abs, np.ones(shape), widths, "symmetric").shape == shape


@pytest.mark.parametrize("shape", [(0, 5, 5, 5, 5), (4, 4, 0, 4, 4), (0, 10**5, 10**5, 3, 3)])
@pytest.mark.parametrize("last", [(1, 1), (-1, 1)])
def test_the_adjoint_of_an_empty_dask_array(shape, last):
    x = pad_adjoint(da.zeros(shape, chunks=-1), {-1: last}, "edge")
    assert x.compute().shape == (*shape[:-1], shape[-1] - sum(last))


@pytest.mark.parametrize("name", [name for name in anypad.__all__ if name[0].isupper()])
def test_a_mode_shows_its_public_arguments_only(name):
    kind = getattr(anypad, name)
    documented = [line.split(":")[0].strip() for line in kind.__doc__.splitlines()]
    arguments = [*inspect.signature(kind).parameters]
    assert arguments and all(argument in documented for argument in arguments)


def test_bfloat16_is_described_without_the_library():
    """CuPy's `isdtype` and `finfo` raise on it."""
    import torch

    from anypad._backends.torch.toolkit import describe_dtype

    assert describe(types.SimpleNamespace(), torch.bfloat16) == describe_dtype(torch.bfloat16)
