"""The drop-ins, against what they stand in for."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from effort import examples
from hypothesis import assume, given
from hypothesis import strategies as st
from jobs import distinct, relaid
from libraries import assert_same

from anypad.compat import _numpy, numpy_pad, torch_pad

KEYWORDS = {
    "constant": "constant_values",
    "linear_ramp": "end_values",
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    **dict.fromkeys(["mean", "median", "minimum", "maximum"], "stat_length"),
}
MODES = [*KEYWORDS, "edge", "wrap"]


def forms(values, rank):
    pair = st.tuples(values, values)
    return st.one_of(
        values,
        pair,
        st.lists(pair, min_size=rank, max_size=rank),
        st.lists(st.tuples(values), min_size=rank, max_size=rank),
        st.lists(values, max_size=3),
    )


@st.composite
def numpy_calls(draw):
    shape = draw(st.lists(st.sampled_from([3, 2, 1, 4, 5, 2, 3, 0]), max_size=3))
    dtype = draw(st.sampled_from("f8 f4 u1 i2 i8 ? c16 f2 >f4 U2 M8[s] O".split()))
    values = distinct(shape, draw(st.integers(0, 99)), dtype if dtype[0] in "fc?" else "i8")
    mode = draw(st.sampled_from([*MODES, *MODES, "Edge"]))
    widths = draw(forms(st.sampled_from([1, 0, 2, 3, 7] * 5 + [-1, 1.0]), len(shape)))
    numbers = st.sampled_from([1, 0, -3, 2.75, 300, 100])
    options = {
        "constant_values": forms(numbers, len(shape)),
        "end_values": forms(numbers, len(shape)),
        "reflect_type": st.sampled_from(["even", "odd"]),
        "stat_length": forms(st.sampled_from([1, 2, 3, 9, 2.4, 0, -1]), len(shape)),
    }
    keyword = draw(st.sampled_from([KEYWORDS.get(mode)] * 8 + [None, "end_values"]))
    keywords = {keyword: draw(options[keyword])} if keyword else {}
    return draw(relaid(values.astype(dtype))), widths, mode, keywords


def outcome(function, *arguments, **keywords):
    with warnings.catch_warnings(action="ignore"):
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            return type(error)


@examples(20)
@given(numpy_calls())
def test_numpy_pad_is_numpy_pad(monkeypatch, call):
    monkeypatch.setattr(_numpy, "BYTES_BEFORE_PLAN", 0)  # Else most would go to NumPy itself.
    x, widths, mode, keywords = call
    ours, theirs = (outcome(f, x, widths, mode, **keywords) for f in (numpy_pad, np.pad))
    if isinstance(theirs, type):
        assert ours is theirs
        return
    assert ours.flags.f_contiguous == theirs.flags.f_contiguous
    is_summed = mode in ("mean", "median", "linear_ramp") or "odd" in keywords.values()
    if is_summed and x.dtype.kind in "fc":
        tolerance = 50 * np.finfo(x.dtype).eps * np.nanmax(np.abs(theirs), initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance, strict=True)
    else:
        assert_same(ours, theirs)


def test_what_numpy_pad_hands_to_numpy():
    def with_nines(line, widths, axis, options):
        line[: widths[0]] = options["digit"]

    assert numpy_pad([1], (2, 0), with_nines, digit=9).tolist() == [9, 9, 1]
    assert numpy_pad([1], 2, "empty")[2:3].tolist() == [1]
    assert_same(numpy_pad([[1]], {-1: (1, 0)}), np.array([[0, 1]]))
    assert type(numpy_pad(np.ma.ones(2), 1)) is type(np.pad(np.ma.ones(2), 1))


@examples(6)
@given(
    st.lists(st.integers(1, 5), min_size=2, max_size=5),
    st.lists(st.tuples(st.integers(-2, 4), st.integers(-2, 4)), min_size=1, max_size=3),
    st.sampled_from(["constant", "reflect", "replicate", "circular"]),
    st.sampled_from(["float64", "int64"]),
    st.sampled_from([None, None, 0, 2.75, -1]),
)
def test_torch_pad_is_f_pad_wherever_that_is_defined(shape, pairs, mode, dtype, value):
    shape = shape[: len(pairs) + 2]
    x = torch.tensor(distinct(shape, 0, dtype), requires_grad=dtype == "float64")
    flat = [width for pair in pairs for width in pair]
    theirs = outcome(F.pad, x, flat, mode, value)
    assume(not isinstance(theirs, type))
    if mode == "circular":  # PyTorch reads memory that it has not written if too little is left.
        left = [n + min(0, a) + min(0, b) for n, (a, b) in zip(shape[::-1], pairs, strict=False)]
        assume(all(n >= max(1, *pair) for n, pair in zip(left, pairs, strict=True)))
    ours = torch_pad(x, flat, mode, value)
    assert_same(ours, theirs)
    if x.requires_grad and theirs.numel():  # PyTorch leaves the gradient of an empty one unwritten.
        upstream = torch.tensor(distinct(theirs.shape, 1))
        torch.testing.assert_close(*[torch.autograd.grad(y, x, upstream) for y in (ours, theirs)])


def test_torch_pad_goes_beyond_pytorch():
    x = torch.tensor([3, 5, 9])
    assert torch_pad(x, (3, 4), "reflect").tolist() == [5, 9, 5, 3, 5, 9, 5, 3, 5, 9]
    assert torch_pad(x, (-1, 3), "circular").tolist() == [5, 9, 5, 9, 5]
    assert torch_pad(x[None], (1, 0, 1, 0), ["wrap", 7]).tolist() == [[7] * 4, [9, 3, 5, 9]]
    for flat, message in [((-3, 1), "nothing to wrap"), ((1,), "two widths"), ((1,) * 4, "2 axes")]:
        with pytest.raises(ValueError, match=message):
            torch_pad(x, flat, "circular")


def test_torch_pad_casts_a_scalar_tensor_as_it_does_a_number():
    x = torch.tensor([[1, 2]])
    assert torch_pad(x, (1, 0), value=torch.tensor(2.5)).tolist() == [[2, 1, 2]]
    assert torch_pad(x, (1, 0), "reflect", torch.tensor(0.0)).tolist() == [[2, 1, 2]]
