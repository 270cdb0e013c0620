"""The direct entry gives what the reference and the planner give, or declines."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, distinct, jobs, relaid, repeated
from libraries import assert_close, assert_same
from routes import assert_as_from_the_start, plans

from anypad import Circular, Constant, Reflect, Sides, nn, pad, pad_adjoint, pad_to, unpad, window
from anypad.compat import numpy_pad, torch_pad
from benchmarks.timing import threads


@st.composite
def direct_jobs(draw):
    """Jobs with one fill, and with no empty array."""
    any_job = jobs(COPYING, ranks=(1, 5), sizes=(1, 4), widths=(-7, 11))
    job = draw(any_job.filter(lambda job: 0 < np.prod(job.padded_shape) < 5000))
    fill = "constant", draw(st.sampled_from([0, 3]))
    return job._replace(sides=[[fill if s[0] == "constant" else s for s in p] for p in job.sides])


@examples(2)
@given(direct_jobs(), st.sampled_from(["uint8", "float32", "complex128"]), st.data())
def test_any_box_and_any_strides(job, dtype, data):
    x = data.draw(repeated(data.draw(relaid(job.data(dtype)))))
    out, expected = data.draw(relaid(job.upstream(dtype))), job.expected(x)
    start = [-before for before, _ in job.widths]
    with plans() as planned:
        assert_same(pad(x, job.widths, job.modes), expected)
        assert_same(window(x, start, job.padded_shape, job.modes), expected)
        assert pad(x, job.widths, job.modes, out=out) is out
    assert_same(out, expected)
    assert not planned
    assert_as_from_the_start(lambda: pad(x, job.widths, job.modes))


@examples(1.5)
@given(direct_jobs(), st.data())
def test_tensors_and_their_gradients(job, data):
    order = data.draw(st.permutations(range(len(job.shape))))
    x = torch.tensor(job.data().transpose(order).copy()).permute(np.argsort(order).tolist())
    upstream = data.draw(relaid(job.upstream()))
    sums = reference.copied_adjoint(upstream, job.shape, job.widths, job.sides)
    with plans() as planned:
        y = pad(x.requires_grad_(), job.widths, job.modes)
        assert_close(torch.autograd.grad(y, x, torch.tensor(upstream.copy()))[0], sums)
        assert_close(pad_adjoint(upstream, job.widths, job.modes), sums)
    assert_same(y, job.expected(job.data()))
    assert not planned
    assert_as_from_the_start(lambda: pad(x, job.widths, job.modes))
    assert_as_from_the_start(lambda: pad(x.detach(), job.widths, job.modes))
    assert_as_from_the_start(lambda: pad_adjoint(upstream.astype("f4"), job.widths, job.modes))


def nested(leaves):
    """Arguments of any form, most of them wrong."""
    return st.recursive(
        leaves,
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.lists(inner, min_size=2, max_size=2).map(tuple)
            | st.dictionaries(st.integers(-3, 2), inner, max_size=2)
        ),
        max_leaves=4,
    )


ODD = st.sampled_from([None, True, 2.0, np.int8(2), np.array([1, 2]), np.array(1), "1", 2**70])
SIZES = nested(st.integers(-2, 6) | st.integers(0, 6) | st.integers(1, 3)) | ODD
AXES = st.none() | st.none() | st.integers(-3, 2) | st.lists(st.integers(-3, 2), max_size=3) | ODD
SIDES = st.sampled_from(
    [
        *("constant", "constant", "zeros", "edge", "reflect", "wrap", "symmetric", "Wrap", "mean"),
        *(0, 1, 1.5, Constant(1), Circular(), Circular(on_grid=True), Reflect(), Reflect(-1), None),
    ]
)
MODES = SIDES | nested(SIDES | st.builds(Sides, SIDES, SIDES))
VALUES = st.sampled_from([None] * 6 + [0, 1, -0.0, 2.5, 300, np.float32(1), [1, 2, 3], (1, 2)])
ARRAYS = st.sampled_from([(4,), (1, 3), (4, 3), (3, 2), (2, 4, 3), (0, 3)]).map(distinct)


@examples(8)
@given(ARRAYS, SIZES, SIZES, MODES, VALUES, AXES, st.data())
def test_any_arguments_are_read_as_the_planner_reads_them(
    x, first, second, mode, value, axes, data
):
    x = data.draw(st.sampled_from([np.asarray, np.uint8, torch.tensor]))(abs(x))
    side = data.draw(st.sampled_from(["after", "before", "both", "end"]))
    options = {"side": side, "crop": data.draw(st.sampled_from([True, False, 1])), "axes": axes}
    for call in [
        lambda: pad(x, first, mode, value=value, axes=axes),
        lambda: pad_adjoint(x, first, mode, axes=axes),
        lambda: unpad(x, first, axes=axes),
        lambda: window(x, first, second, mode, value=value, axes=axes),
        lambda: pad_to(x, first, mode=mode, value=value, **options),
        lambda: pad_to(x, second, multiple_of=first, mode=mode, **options),
        lambda: torch_pad(x, first, mode, value),
    ]:
        assert_as_from_the_start(call)


USUAL = {
    "a dict": lambda x: pad(x, {-2: (1, 2), 0: 1}, {0: "edge", 1: Sides("wrap", 2.0)}),
    "NumPy's integers": lambda x: window(x, np.array([-1, 2]), np.int64(5), axes=(0, 1)),
    "a multiple": lambda x: pad_to(x, multiple_of=8, side="both", axes=(0, 1), value=7),
    "a crop": lambda x: pad_to(x, (3, 9, None), side="both", crop=True, mode="mirror"),
    "a colour": lambda x: pad_to(x, 9, axes=(0, 1), value=(114, 3, 5)),
    "a colour in an array": lambda x: pad(x, {1: 2}, value=np.array([1, 2, 3])),
    "a list": lambda x: pad(x.tolist(), 2, "wrap"),
    "unpad": lambda x: unpad(x, {0: (1, 2)}),
    "torch_pad": lambda x: torch_pad(x, (1, -1, 0, 2), value=2.0),
    "a layer": lambda x: nn.CircularPad2d(1)(torch.as_tensor(x)),
}


@pytest.mark.parametrize("call", USUAL.values(), ids=USUAL)
def test_usual_calls_need_no_plan(mutable, call):
    x = mutable(distinct((6, 5, 3)))
    with plans() as planned:
        call(x)
    assert not planned
    assert_as_from_the_start(lambda: call(x))


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap"])
def test_numpy_pad_and_dates_need_no_plan(mode):
    dates = np.arange(6).astype("M8[D]")
    with plans() as planned:
        assert_same(numpy_pad(distinct((3, 4)), 2, mode), np.pad(distinct((3, 4)), 2, mode))
        assert_same(pad(dates, 2, mode), np.pad(dates, 2, mode))
    assert not planned


@pytest.mark.parametrize("channels", [2, 3, 4, 16, 70])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_colour(isa, channels, dtype):
    x, colour = distinct((70, 9, channels), dtype=dtype), [*range(1, channels + 1)]
    for each in (x, x[:, ::2], np.asfortranarray(x), x[..., ::-1]):
        y = pad(each, [(2, 1), (30, 2)], ["reflect", "constant"], value=colour, axes=(0, 1))
        assert_same(y[2:-1, 30:-2], each)
        assert (y[:, :30] == colour).all() and (y[:, -2:] == colour).all()


def test_a_fill_is_checked_against_each_dtype():
    fill = 300
    assert pad(np.ones(1, "i2"), 1, value=fill)[0] == 300
    with pytest.raises(ValueError, match="does not fit"):
        pad(np.ones(1, "u1"), 1, value=fill)


def test_a_pending_sign_or_conjugation_is_applied():
    x = torch.tensor([1 + 2j, 3 - 4j]).conj()
    assert pad(x, 1, "wrap").tolist() == [3 + 4j, 1 - 2j, 3 + 4j, 1 - 2j]
    assert pad(x.imag, 1, "wrap").tolist() == [4, -2, 4, -2]
    out = torch.zeros(4, dtype=x.dtype).conj()
    assert pad(x.resolve_conj(), 1, "wrap", out=out).tolist() == [3 + 4j, 1 - 2j, 3 + 4j, 1 - 2j]


@pytest.mark.parametrize("has_exchange", [True, False])
def test_tensors_with_and_without_dlpacks_exchange(monkeypatch, has_exchange):
    assert hasattr(torch.Tensor, "__dlpack_c_exchange_api__")
    if not has_exchange:  # As in older releases.
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    for x in torch.rand(2, 1, 3, 4), torch.rand(2, 3, 4, 1).permute(0, 3, 1, 2):
        with plans() as planned:
            pad(x, 1, "wrap", out=pad(x, 1))
        assert not planned
        assert_as_from_the_start(lambda x=x: pad(x, 1, "wrap"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_tracked", [False, True])
def test_tensors_with_no_plain_memory(is_tracked):
    x = torch.eye(3)
    odd = [x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn(), torch.nested.nested_tensor([x, x[1:]])]
    for each in odd:
        for call in pad, unpad:
            with pytest.raises(TypeError, match="dense"):
                call(each.requires_grad_(is_tracked), 1)
    with pytest.raises(TypeError, match="dense"):
        pad(torch.quantize_per_tensor(x, 0.1, 3, torch.quint8), 1)
    assert not pad(torch._efficientzerotensor(3).requires_grad_(is_tracked), 1, "wrap").any()


def test_a_result_owns_memory_that_can_grow():
    assert pad(torch.ones(3), 1).resize_(100).shape == (100,)
    assert pad(np.ones((3, 4), order="F"), 1).flags.owndata


def test_it_leaks_no_reference(mutable):
    x, fill, widths = mutable(distinct((9, 4))), 2.5, [(1, 2), (3, 4)]
    call = lambda: (pad(x, widths, value=fill), pad_to(x, (9, 9)), unpad(x, 1))  # noqa: E731
    call()
    before = [sys.getrefcount(each) for each in (x, x.dtype, fill, widths, widths[0])]
    for _ in range(50):
        call()
    assert [sys.getrefcount(each) for each in (x, x.dtype, fill, widths, widths[0])] == before


def is_right(n):
    """More sizes than the cache holds, each often enough to be kept, and large enough to share."""
    x, widths = distinct((40 + n // 3 % 300, 1000 if n % 50 == 0 else 9), n), (n // 900 + 1, 3)
    y = pad(x, widths, "reflect")
    sums = pad_adjoint(y, widths, "reflect")
    is_close = np.isclose(np.vdot(sums, x), np.vdot(y, y))
    return np.array_equal(y, np.pad(x, widths, "reflect")) and is_close


def test_threads_share_the_cache():
    with threads(2), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(1200)))


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_uses_what_its_parent_kept():
    with threads(2):
        assert all(map(is_right, [0, 0, 0, 1, 1]))
        child = multiprocessing.get_context("fork").Process(
            target=lambda: sys.exit(not all(map(is_right, [0, 1, 50])))
        )
        child.start()
        child.join(60)
    assert child.exitcode == 0
