"""A call is planned once at most, whatever its operands, and gives what a first call does."""

import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
import xarray as xr
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, distinct, jobs, relaid
from libraries import assert_close, assert_same
from routes import assert_as_from_the_start, from_the_start, plans

from anypad import (
    Circular,
    Dirichlet,
    LinearRamp,
    Neumann,
    Reflect,
    Sides,
    Statistic,
    fill_halo,
    pad,
    pad_adjoint,
    pad_to,
)
from anypad._api import calls, unplanned
from anypad.compat import torch_pad


class Tagged(np.ndarray):
    pass


KINDS = {
    "array": np.array,
    "tensor": torch.tensor,
    "masked": lambda x: np.ma.masked_greater(x, 1.0),
    "subclass": lambda x: x.view(Tagged),
}
CALLS = {
    "fills": lambda x, n: pad(x, 2, [Sides(n + 0.5, "wrap"), n + 1.0]),
    "a wall": lambda x, n: fill_halo(x * 1, 1, Sides(Dirichlet(n + 0.5), Neumann(-n - 1.0))),
    "a profile": lambda x, n: fill_halo(x * 1, {0: 1}, Dirichlet(np.full((1, 9), n + 0.5))),
    "a factor": lambda x, n: pad_to(x, (9, 9), mode=Circular(n + 0.5, offset=n + 1)),
    "out": lambda x, n: pad(x[2:, 2:], 1, Dirichlet(n + 1), out=x * 0),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_new_operands_need_no_new_plan(kind, call):
    x = kind(distinct((7, 9)))
    with plans() as planned:
        for n in range(5):
            call(x, n)
    assert len(planned) == 1
    for n in range(5):
        assert_as_from_the_start(lambda n=n: call(x, n))


@pytest.mark.parametrize("mode", ["constant", "wrap", Dirichlet(1.0)], ids=str)
def test_the_data_of_a_data_array_is_planned_once_at_most(mode):
    x = xr.DataArray(distinct((4, 5)), {"a": np.arange(4)}, ("a", "b"))
    with plans() as planned:
        for _ in range(3):
            y = pad(x, 1, mode)
            pad_adjoint(y, 1, mode)
    assert [type(call.args[2]) for call in planned] == [np.ndarray] * 2 * (mode == Dirichlet(1.0))
    assert_same(y.data, pad(x.data, 1, np.nan if mode == "constant" else mode))


def test_a_mask_may_come_and_go():
    x = np.ma.masked_array(distinct((3, 4)))
    for mask in np.ma.nomask, np.eye(3, 4, dtype=bool), np.asfortranarray(np.eye(3, 4, 1, bool)):
        x = np.ma.masked_array(x.data, mask)
        for value in 1.5, np.ma.masked, np.ma.masked_array([[2.0]], [[False]]):
            y, halo = pad(x, 1, value=value), fill_halo(x.copy(), 1, value=value)
            assert_same(
                y.mask, np.pad(np.ma.getmaskarray(x), 1, constant_values=value is np.ma.masked)
            )
            assert np.ma.getmaskarray(halo)[0].tolist() == [value is np.ma.masked] * 4


def test_equal_operands_are_not_taken_for_one():
    x = torch.zeros(1, dtype=torch.int64)
    for first, second in [(1, 1.0), (2, 3.0), (0.0, 4.0), (5.0, 6.0)]:
        assert pad(x, 1, Sides(first, second)).tolist() == [first, 0, second]
    for first in (5, 7):
        y = torch_pad(x[None], (1, 0, 1, 0), [first, "constant"], 5)
        assert y.tolist() == [[first, 5], [first, 0]]


def test_each_gradient_has_its_own_factor():
    x, factor = torch.ones(2, requires_grad=True), torch.tensor([2.0])
    results = []
    for _ in range(3):
        results.append(pad(x, (0, 1), Circular(factor)))
        factor += 1
    assert [torch.autograd.grad(y.sum(), x)[0][0] for y in results] == [3, 4, 5]


def test_each_factor_is_checked():
    x = distinct((2, 3))
    pad(x, {1: 1}, Reflect(np.array([[1.0], [-1.0]])))
    sign = np.ones((2, 1))
    mode = Reflect(sign)
    sign[0] = 2
    with pytest.raises(ValueError, match="sign"):
        pad(x, {1: 1}, mode)


def test_the_cache_keeps_no_array(mutable):
    x, profile = mutable(np.zeros((3, 4))), mutable(np.ones((1, 4)))
    pad(x, {0: 1}, Dirichlet(profile))
    held = [weakref.ref(x), weakref.ref(profile)]
    del x, profile
    gc.collect(0)
    assert [each() for each in held] == [None, None]


def test_a_full_cache_is_emptied(monkeypatch):
    monkeypatch.setattr(calls, "_MAX_CALLS", 2)
    for size in [3, 4, 5, 6, 7] * 2:
        assert_close(pad(np.arange(size * 1.0), 1, "extrapolate"), np.arange(-1.0, size + 1))
        assert 0 < len(calls._calls) <= 2


@examples(1)
@given(jobs(EVERY, ranks=(1, 3), sizes=(1, 5)), st.data())
def test_a_repeated_call_in_any_mode(job, data):
    x, y = data.draw(relaid(job.data())), job.upstream()
    halo = np.maximum(job.widths, 0).tolist()
    for _ in range(2):
        assert_as_from_the_start(lambda: pad(torch.tensor(x.copy()), job.widths, job.modes))
        assert_as_from_the_start(lambda: fill_halo(np.pad(x, halo), halo, job.modes))
        assert_as_from_the_start(lambda: pad_adjoint(y, job.widths, job.modes))


NUMPYS = st.sampled_from(
    [
        *(1, 2.0, "antireflect", "linear_ramp", LinearRamp(3), "mean", "median", "minimum"),
        *(Statistic("maximum", 2), Statistic("mean", 3)),
    ]
)


@examples(3)
@given(
    st.lists(
        st.tuples(st.integers(1, 6), *[st.integers(0, 4), NUMPYS] * 2), min_size=1, max_size=4
    ),
    st.sampled_from(["float16", "float32", "float64", "uint8", "int64"]),
    st.data(),
)
def test_numpys_modes_have_the_same_bits_with_no_plan(axes, dtype, data):
    x = data.draw(relaid(distinct([axis[0] for axis in axes], dtype=dtype)))
    widths, modes = [(a[1], a[3]) for a in axes], [Sides(a[2], a[4]) for a in axes]
    if "mean" not in str(modes):
        assert_as_from_the_start(lambda: pad(x, widths, modes))
    elif not isinstance(expected := from_the_start(lambda: pad(x, widths, modes)), str):
        assert_close(pad(x, widths, modes), expected, 1e-2 if dtype == "float16" else 1e-5)


@pytest.mark.parametrize(
    "mode", ["linear_ramp", "maximum", "antireflect", Sides(1, 2), "mean"], ids=str
)
def test_numpys_modes_are_planned_once_they_repeat(mode):
    x = distinct((5, 6))
    with plans() as planned:
        results = [pad(x, 2, mode) for _ in range(unplanned.TIMES_BEFORE_PLAN)]
        assert not planned
        results += [pad(x, 2, mode) for _ in range(3)]
    assert len(planned) == (mode != "mean")
    assert all(np.array_equal(y, results[0]) for y in results)


@pytest.mark.parametrize("mode", ["linear_ramp", "antireflect", "median"])
@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4"])
def test_a_call_warns_alike_before_and_after_it_is_planned(dtype, mode):
    x, counts = np.array([np.inf, np.inf, -np.inf, -np.inf], dtype), set()
    for _ in range(unplanned.TIMES_BEFORE_PLAN + 1):
        with warnings.catch_warnings(record=True, action="always") as caught:
            pad(x, 2, mode)
        counts.add(bool(caught))
    assert len(counts) == 1


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "bool", "complex64"])
def test_each_fill_is_checked(mutable, dtype):
    fills = [1, 0, 1.0, -0.0, 0.5, 300, 1e39, np.nan, True, 1j, np.float32(1), 2**70]
    fills += [np.ones((1, 1)), np.ones((1, 9)), np.full((1, 3), 0.5), np.array(1), [[1]]]
    x = mutable(distinct((2, 3), dtype=dtype))
    for fill in fills * 2:
        assert_as_from_the_start(lambda fill=fill: pad(x, 1, value=fill, axes=0))
        assert_as_from_the_start(lambda fill=fill: fill_halo(pad(x, 0), 1, value=fill, axes=0))


def test_a_fill_is_read_anew_at_each_call(mutable):
    x, profile = mutable(np.zeros((1, 2))), mutable(np.zeros((1, 2)))
    mode = Dirichlet(profile)
    for step in range(4):
        profile[...] = step
        assert pad(x, {0: (1, 0)}, mode)[0].tolist() == [2 * step] * 2


def test_a_fill_that_needs_a_gradient_gets_one():
    pad(torch.ones(7), (1, 2), value=torch.tensor(1.0))
    value = torch.tensor(1.0, requires_grad=True)
    pad(torch.ones(7), (1, 2), value=value).sum().backward()
    assert value.grad == 3


@pytest.mark.parametrize("mode", ["maximum", "median"])
def test_an_empty_result_of_a_mode_with_no_adjoint_has_a_gradient(mode):
    for n in (3, 4, 5):
        x = torch.ones(n, requires_grad=True)
        pad(x, (1, -n - 1), mode).sum().backward()
        assert not x.grad.any()
