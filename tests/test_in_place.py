"""out= and fill_halo: what they refuse, and that a refusal writes nothing."""

import numpy as np
import pytest
import torch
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
