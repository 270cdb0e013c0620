"""out= and fill_halo: what they refuse, and that a refusal writes nothing."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import distinct
from libraries import CONVERTERS, MUTABLE, assert_same

from anypad import Dirichlet, Sides, fill_halo, pad, unpad


def test_out_is_returned(mutable, engine):
    x, out = distinct((3, 4)), mutable(np.zeros((5, 6)))
    assert pad(mutable(x), 1, "reflect", out=out) is out
    assert_same(out, np.pad(x, 1, "reflect"))


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [(np.zeros(4), ValueError, r"needs \(5,\)"), (np.zeros(5, "f4"), TypeError, "dtype")],
)
def test_out_must_fit(mutable, out, error, message):
    with pytest.raises(error, match=message):
        pad(mutable([1.0, 2.0, 3.0]), 1, out=mutable(out))


def test_out_must_be_of_the_same_library_and_device():
    with pytest.raises(TypeError, match="out is a"):
        pad(np.ones(1), 1, out=torch.ones(3))
    with pytest.raises(TypeError, match="out is a"):
        pad(torch.ones(1), 1, out=np.ones(3))
    with pytest.raises(ValueError, match="meta"):
        pad(torch.ones(1), 1, out=torch.ones(3, device="meta"))


def test_out_may_interleave_with_x_but_not_overlap_it(mutable):
    buffer = mutable(np.arange(10.0))
    pad(buffer[:6:2], 1, "wrap", out=buffer[1::2])
    assert_same(buffer[1::2], np.array([4.0, 0, 2, 4, 0]))
    with pytest.raises(ValueError, match="overlaps"):
        pad(buffer[:6:2], 1, "wrap", out=buffer[::2])


def test_memory_that_cannot_be_written_is_refused():
    frozen = np.zeros(5)
    fill_halo(frozen, 1)
    frozen.flags.writeable = False
    with torch.inference_mode():
        inferred = torch.zeros(5)
    for y, message in [
        (frozen, "read-only"),
        (inferred, "inference"),
        (torch.zeros(1).expand(5), "broadcast"),
        (torch.zeros(5, requires_grad=True), "requires grad"),
    ]:
        with pytest.raises(ValueError, match=message):
            fill_halo(y, 1)
        with pytest.raises(ValueError, match=message):
            pad(y[:3] * 1, 1, out=y)


@given(st.lists(st.tuples(st.integers(3, 4), st.integers(0, 13)), min_size=1, max_size=3))
def test_memory_is_refused_just_when_its_cells_overlap(mutable, axes):
    shape, steps = zip(*axes, strict=True)
    memory, x = mutable(np.zeros(200)), distinct([n - 2 for n in shape])
    if isinstance(memory, np.ndarray):
        y = np.lib.stride_tricks.as_strided(memory, shape, [8 * step for step in steps])
    else:
        y = memory.as_strided(shape, steps)
    if len({np.dot(index, steps) for index in np.ndindex(shape)}) == np.prod(shape):
        assert_same(pad(mutable(x), 1, "wrap", out=y), np.pad(x, 1, "wrap"))
        return
    for call in (lambda: pad(mutable(x), 1, out=y), lambda: fill_halo(y, 1, 1)):
        with pytest.raises(ValueError, match="share memory"):
            call()
    assert not memory.any()


@pytest.mark.parametrize("frozen", ["data", "mask"])
def test_a_masked_array_that_is_partly_read_only_is_left_whole(frozen):
    parts = {"data": np.arange(4.0), "mask": np.array([True, False, False, True])}
    parts[frozen].flags.writeable = False
    y = np.ma.MaskedArray(**parts)
    for call in (lambda: fill_halo(y, 1, "wrap"), lambda: pad(np.ma.ones(2), 1, out=y)):
        with pytest.raises(ValueError, match="read-only"):
            call()
        assert (y.data.tolist(), y.mask.tolist()) == ([0, 1, 2, 3], [True, False, False, True])


@pytest.mark.parametrize("name", sorted(set(CONVERTERS) - {*MUTABLE}))
def test_other_libraries_are_refused(name):
    convert = CONVERTERS[name]
    with pytest.raises(TypeError, match="in place"):
        fill_halo(convert([1.0, 2.0, 3.0]), 1)
    with pytest.raises(TypeError, match="in place"):
        pad(convert([1.0]), 1, out=convert([1.0, 2.0, 3.0]))


@pytest.mark.parametrize(
    ("widths", "mode"),
    [
        (1, ["circular", Sides(0.0, 1e39)]),
        ([(1, 1), (3, 2)], ["circular", Dirichlet(0)]),
        ([(1, 1), (-1, 1)], "circular"),
        (1, ["circular", Dirichlet(np.ones((7, 1)))]),
    ],
)
def test_a_failed_call_leaves_the_buffer_as_it_was(mutable, widths, mode):
    before = distinct((5, 7), dtype="float32")
    buffer = mutable(before)
    with pytest.raises(ValueError):
        fill_halo(buffer, widths, mode)
    assert_same(buffer, before)


def test_autograd_learns_of_a_write():
    grid, weight = torch.rand(5), torch.rand(5, requires_grad=True)
    loss = (grid * weight).sum()
    fill_halo(grid, 1, "circular")
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_unpad_is_a_view_and_pad_never_is(mutable):
    y = mutable(np.zeros(5))
    unpad(y, 1)[...] = 1
    pad(y, 0)[...] = 2
    pad(y, -1)[...] = 3
    assert_same(y, np.array([0.0, 1, 1, 1, 0]))
