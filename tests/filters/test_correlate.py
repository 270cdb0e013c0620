"""`correlate` against the reference's padding, SciPy and OpenCV, and what it refuses."""

import pickle
import tracemalloc
from functools import partial

import cv2
import numpy as np
import pytest
import scipy.ndimage
import torch
from effort import examples
from filterings import filterings, valid
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, distinct, relaid, repeated
from libraries import assert_close, assert_same, to_numpy

import anypad
from anypad import Circular, Constant, Dirichlet, Neumann, Pole, Sides, _native, correlate, pad
from anypad._engines.native import filters

SCIPY = {"constant": "constant", "replicate": "nearest", "reflect": "mirror"}
SCIPY |= {"symmetric": "reflect", "circular": "wrap"}


@pytest.mark.parametrize(
    ("x", "kernel", "mode", "expected"),
    [
        ([1.0, 2, 4, 8], [1, 10, 100], "circular", [218.0, 421, 842, 184]),
        ([1.0, 2, 4, 8], [1, 10], "replicate", [11.0, 21, 42, 84]),
        ([1.0, 2, 4], [1, -2, 1], Sides(Dirichlet(0), Neumann(0)), [-1.0, 1, -2]),
    ],
)
def test_small_cases(asarray, x, kernel, mode, expected):
    assert_same(correlate(asarray(x), kernel, mode), np.array(expected))


@examples(0.15)
@given(filterings(EVERY, ranks=(1, 3), widest=2), st.booleans())
def test_every_library_equals_the_reference(asarray, case, is_own):
    x = case.job.data()
    given, has_labels = asarray(x), hasattr(asarray(x), "dims")
    if has_labels and np.shape(case.kernels[0])[: -len(case.axes)]:
        case = case._replace(
            kernels=[case.kernels[0][(0,) * (case.kernels[0].ndim - len(case.axes))]]
        )
    result = case.run(given, [*map(asarray, case.kernels)] if is_own and not has_labels else None)
    assert type(result) is type(given)
    assert getattr(result, "device", None) == getattr(given, "device", None)
    assert_close(result, case.expected(x))


@examples(1)
@given(st.sampled_from(["float64", "complex128"]), st.data())
def test_every_engine_equals_the_reference(mutable, engine, dtype, data):
    case = data.draw(filterings(EVERY, dtype=data.draw(st.sampled_from(["float64", dtype]))))
    x = case.job.data(dtype)
    assert_close(case.run(mutable(x)), case.expected(x))


@examples(1)
@given(st.sampled_from(["float32", "float64", "complex64"]), st.data())
def test_any_strides_and_sections(isa, monkeypatch, dtype, data):
    case = data.draw(filterings(EVERY, dtype=data.draw(st.sampled_from(["float64", dtype]))))
    monkeypatch.setattr(filters, "SLAB_BYTES", data.draw(st.sampled_from([1 << 22, 200])))
    x = data.draw(repeated(data.draw(relaid(case.job.data(dtype)))))
    expected = case.expected(x.astype(np.result_type(x, float))).astype(dtype)
    out = data.draw(relaid(np.full_like(expected, np.nan)))
    assert case.run(x, out=out) is out
    assert_close(out, expected, 1e-4)


@pytest.mark.parametrize("mode", SCIPY)
def test_it_equals_scipy(isa, mode):
    """The sizes cross the engine's vectors, blocks, bands and tiles."""
    rng = np.random.default_rng([*SCIPY].index(mode))
    for trial, longest in enumerate([9000, 300, 50, 10] * 3):
        rank, dtype = trial % 4 + 1, ["float32", "float64"][trial // 4 % 2]
        x = distinct(rng.integers(3, longest, rank), trial, dtype)
        kernel = distinct(rng.integers(1, 9 - rank, rank), trial) * (rng.random() > 0.1)
        kernel[abs(kernel) < 0.3] = 0
        fill = {"value": 2.5} if mode == "constant" else {}
        expected = scipy.ndimage.correlate(x, kernel, mode=SCIPY[mode], cval=2.5)
        assert_close(
            correlate(x, kernel, mode, **fill), expected, 1e-5 if x.itemsize == 4 else 1e-12
        )


@pytest.mark.parametrize("taps", [(3, 3), (4, 2)])
def test_it_equals_opencv_on_colour_images(taps):
    image, (down, across) = distinct((37, 90, 3), 0, "float32"), map(distinct, taps)
    kernel = np.outer(down, across)
    assert_close(
        correlate(image, kernel, "reflect", axes=(0, 1)), cv2.filter2D(image, -1, kernel), 1e-5
    )
    separated = correlate(image, [down, across], "reflect", axes=(0, 1), separable=True)
    assert_close(separated, cv2.sepFilter2D(image, -1, across, down), 1e-5)


@pytest.mark.parametrize(
    ("shape", "taps", "dilation"),
    [((70, 130, 40), (3, 5, 2), (2, 3, 4)), ((3, 400, 2100), (2, 4, 9), (1, 7, 1))],
)
@pytest.mark.parametrize("is_separable", [False, True])
def test_large_dilated_jobs_in_mixed_modes(shape, taps, dilation, is_separable):
    x, lines = distinct(shape), [*map(distinct, taps)]
    modes = [Sides(Dirichlet(1), "edge"), Sides("linear_ramp", anypad.Statistic("mean", 3)), "wrap"]
    expected = pad(x, anypad.conv_padding(shape, taps, "same_lower", dilation=dilation), modes)
    for axis, line in enumerate(lines):
        expected = valid(expected, line, [axis], [dilation[axis]])
    kernel = lines if is_separable else np.einsum("i,j,k", *lines)
    assert_close(correlate(x, kernel, modes, dilation=dilation, separable=is_separable), expected)


@pytest.mark.parametrize("mode", [*SCIPY, "antisymmetric"])
@pytest.mark.parametrize("dilation", [64, 150, 2900])
def test_taps_far_apart(mode, dilation):
    x, lines = distinct((3, 2100)), [distinct(2), distinct(5)]
    padded = pad(x, [(2, 2), (2 * dilation,) * 2], mode)
    expected = valid(padded, np.outer(*lines), (0, 1), (4, dilation))
    assert_close(correlate(x, lines, mode, dilation=(4, dilation), separable=True), expected)
    assert_close(correlate(x.T, np.outer(*lines).T, mode, dilation=(dilation, 4)).T, expected)
    assert_close(
        correlate(x.T.copy(), np.outer(*lines).T, mode, dilation=(dilation, 4)).T, expected
    )


def test_a_dilation_may_reach_further_than_any_memory():
    x, kernel = distinct((7, 5)), distinct((3, 3))
    assert_close(
        correlate(x, kernel, "wrap", dilation=35 * 10**7 + 1), correlate(x, kernel, "wrap")
    )
    assert_close(correlate(x, kernel, dilation=10**8), x * kernel[1, 1])


@pytest.mark.parametrize("mode", ["reflect", Dirichlet(1)])
def test_a_separable_filter_of_many_axes_takes_one_at_a_time(asarray, monkeypatch, mode):
    ranks, sections = [], filters.sections_of
    monkeypatch.setattr(
        filters, "sections_of", lambda *a: ranks.append(len(a[1].axes)) or sections(*a)
    )
    x, lines = distinct((3, 2, 3, 2)), [distinct(n, n) for n in (2, 3, 1, 2)]
    padded = pad(x, [(1, 0), (1, 1), (0, 0), (1, 0)], mode)
    expected = valid(padded, np.einsum("i,j,k,l", *lines), range(4), [1] * 4)
    assert_close(correlate(asarray(x), lines, mode, separable=True), expected)
    assert max(ranks, default=1) == 1


@pytest.mark.parametrize(("width", "start"), [(512, 0), (512, 3), (509, 1)])
def test_a_result_too_large_for_the_caches_lies_at_any_address(isa, width, start):
    """Such a result is streamed, which needs whole cache lines."""
    x = np.broadcast_to(distinct((5, width), 0, "float32"), (3300, 5, width))
    kernel, memory = distinct((3, 3)), np.full(x.size + 32, np.nan, "float32")
    out = correlate(x, kernel, "wrap", out=memory[start : start + x.size].reshape(x.shape))
    assert (out == correlate(x[0], kernel, "wrap")).all()
    assert np.isnan(memory[:start]).all() and np.isnan(memory[start + x.size :]).all()


@pytest.mark.parametrize(
    "padding", ["valid", "same", "same_lower", "centered", "causal", "full", 7]
)
def test_padding_is_that_of_the_layers(padding):
    x, kernel = torch.from_numpy(distinct((2, 3, 6, 9))), torch.from_numpy(distinct((3, 2, 4)))
    layer = anypad.nn.Conv2d(3, 3, (2, 4), 1, padding, (3, 1), 3, False, "reflect").double()
    layer.weight.data = kernel[:, None]
    result = correlate(x, kernel, "reflect", axes=(2, 3), padding=padding, dilation=(3, 1))
    assert_close(result, layer(x))


def test_array_operands_may_change_between_calls(mutable, engine):
    x, kernel = distinct((4, 5, 2)), distinct((3, 3))
    for seed in range(3):
        wall, number = distinct((4, 1, 1), seed), seed + 0.5
        for modes in (
            [Circular(number, -number), Dirichlet(mutable(wall))],
            [Sides(Constant([number, 1]), number), Neumann(mutable(number))],
        ):
            expected = valid(
                to_numpy(pad(mutable(x), 1, modes, axes=(0, 1))), kernel, (0, 1), (1, 1)
            )
            assert_close(correlate(mutable(x), kernel, modes, axes=(0, 1)), expected)


def test_a_complex_fill_and_a_bloch_phase(mutable):
    x, kernel = distinct((4, 9), 0, "complex128"), distinct((3, 3))
    for modes in [1 + 2j, Dirichlet(3 - 1j)], [Circular(1j), Circular(offset=2j)]:
        modes = [Constant(mode) if isinstance(mode, complex) else mode for mode in modes]
        expected = valid(pad(x, 1, modes), kernel, (0, 1), (1, 1))
        assert_close(correlate(mutable(x), kernel, modes), expected)


def test_a_zero_tap_skips_its_cell(asarray, engine):
    x = np.array([[1, np.nan, 4, np.inf], [1, np.nan, 4, 8]])
    assert_same(correlate(asarray(x[1]), [1, 0, 1], "edge"), np.array([np.nan, 5, np.nan, 12]))
    assert_same(correlate(asarray(x), [0, 0], "edge"), np.zeros((2, 4)))
    each = correlate(asarray(x), [[0, 1], [1, 0]], "edge", axes=1)
    assert_same(each, np.array([x[0], [1, 1, np.nan, 4]]))


def test_a_later_axis_hides_a_fill_that_is_not_finite():
    modes, corner = [Constant(np.nan), Constant(2)], [[1, 0, 0], [0, 0, 0], [0, 0, 0]]
    for x in np.ones((2, 2)), np.ones((2, 2), order="F"):
        assert_same(correlate(x, corner, modes), np.array([[2, np.nan], [2, 1]]))


def test_half_precision_is_summed_in_float32(engine):
    import jax.numpy as jnp

    ones, kernel = np.ones(40, "float16"), np.array([2048, *[1] * 30, -2048]) + 2.0**-12
    for x in ones, jnp.asarray(ones), torch.from_numpy(ones), torch.ones(40).bfloat16():
        result = correlate(x, kernel, "wrap")
        assert result.dtype == x.dtype and abs(float(result[0]) - 30) < 0.02


@pytest.mark.parametrize("dtype", [">f4", ">c16", "longdouble"])
def test_other_dtypes_of_numpy(dtype):
    x = np.array([1, 2, 4, 8], dtype)
    assert_same(correlate(x, [1, 10, 100], "wrap"), np.array([218, 421, 842, 184], dtype))


def test_empty_arrays(asarray):
    assert_same(correlate(asarray(np.ones((0, 4))), [1, 2], "wrap"), np.ones((0, 4)))
    assert_same(correlate(asarray(np.ones(0)), [1, 2], value=1, padding=1), np.array([3.0]))


def test_the_result_keeps_the_order_of_the_axes():
    assert correlate(np.ones((5, 6), order="F"), np.ones((3, 3))).flags.f_contiguous
    x = torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    assert correlate(x, torch.ones(3, 3, 3), axes=(2, 3)).stride() == x.stride()


def test_sums_do_not_depend_on_the_number_of_threads():
    x, upstream = (torch.from_numpy(distinct((3, 200, 300), seed, "float32")) for seed in (0, 1))
    leaves, results = [x.requires_grad_(), torch.rand(3, 3, 3, requires_grad=True)], []
    for threads in 3, 1:  # The last is the tests' own.
        torch.set_num_threads(threads)
        y = correlate(*leaves, "reflect")
        results.append([y, *torch.autograd.grad(y, leaves, upstream)])
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("mode", ["wrap", Dirichlet(1.0), ["edge", Pole(2), "wrap"], "mean"])
def test_no_padded_copy_is_made(monkeypatch, mode):
    monkeypatch.setattr(filters, "SLAB_BYTES", 1 << 16)
    x, out = np.ones((2, 64, 64, 64))
    call = partial(correlate, x, np.ones((3, 3, 3)), mode, out=out)
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 16 and (out == 27).all()


def test_a_call_can_be_pickled():
    call = partial(correlate, kernel=[1, 10], mode=Dirichlet(1))
    assert_same(pickle.loads(pickle.dumps(call))([1.0, 2]), np.array([11.0, 21]))


@pytest.mark.parametrize(
    ("x", "kernel", "options", "kind", "words"),
    [
        ([1, 2], [1.0], {}, TypeError, "cannot do in int64"),
        ([True], [1.0], {}, TypeError, "cannot do in bool"),
        ([1.0], [1j], {}, TypeError, "kernel is complex"),
        ([1.0], ["1"], {}, TypeError, "must hold numbers"),
        ([1.0], None, {}, TypeError, "must hold numbers"),
        ([1.0], [], {}, ValueError, "kernel is empty"),
        ([1.0], 2.0, {}, ValueError, "single number"),
        ([1.0], [[1], [1, 2]], {}, ValueError, "separable=True"),
        ([1.0], np.ma.masked_equal([1, 2], 1), {}, TypeError, "no unit or mask"),
        ([1.0], [[1]], {}, ValueError, "x has only 1 axes"),
        ([[1.0]], [1], {"axes": (0, 1)}, ValueError, "axes names 2"),
        ([[1.0]], [1], {"axes": ()}, ValueError, "axes names 0"),
        ([[1.0]], [[1]], {"axes": (0, -2)}, ValueError, "twice"),
        ([[1.0]] * 2, [[1]] * 3, {"axes": 1}, ValueError, "3 kernels for axis 0, of length 2"),
        ([[1.0]], [1, 2], {"separable": True}, ValueError, "sequence of 1-D kernels"),
        ([[1.0]], np.ones(2), {"separable": True}, ValueError, "sequence of 1-D kernels"),
        ([[1.0]], [[1], [1]], {"separable": True, "axes": 0}, ValueError, "there are 2 kernels"),
        ([1.0], [1], {"separable": "no"}, TypeError, "True or False"),
        ([1.0], [1, 2], {"padding": "valid"}, ValueError, "output would be empty"),
        ([1.0], [1], {"mode": "full"}, ValueError, "give padding='full'"),
        ([1.0], [1], {"padding": "wrap"}, ValueError, "unknown padding"),
        ([1.0], [1], {"padding": -1}, ValueError, "cannot be negative"),
        ([1.0], [1], {"dilation": 0}, ValueError, "dilation"),
        ([1.0], [1, 1, 1], {"mode": "reflect"}, ValueError, "length 2 or more"),
    ],
)
def test_bad_input_names_the_cause(asarray, x, kernel, options, kind, words):
    with pytest.raises(kind, match=words):
        correlate(asarray(x), kernel, **options)


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_a_bad_out_is_refused_before_it_is_written(mutable, engine, dtype):
    memory = mutable(np.arange(9, dtype=dtype))
    for out, kind, words in [
        (memory[:4], ValueError, "out overlaps x, and a window"),
        (memory[3:7], ValueError, "out overlaps x, and a window"),
        (memory[4:], ValueError, r"needs \(4,\)"),
        (mutable(np.ones(4, "float32")), TypeError, "out has dtype"),
        ([0.0] * 4, TypeError, "out is a list"),
    ]:
        with pytest.raises(kind, match=words):
            correlate(memory[:4], [1, 1], out=out)
    assert_same(memory, np.arange(9, dtype=dtype))
    correlate(memory[:8:2], [1, 1], out=memory[1::2])
    assert_same(memory, np.array([0, 0, 2, 2, 4, 6, 6, 10, 8], dtype))


def test_the_engine_checks_its_code_and_its_buffers(monkeypatch):
    codes, make = [], _native.Correlation
    monkeypatch.setattr(_native, "Correlation", lambda *given: codes.append(given) or make(*given))
    x, kernel = distinct((3, 4)), distinct((3, 3))
    correlate(x, kernel, [Dirichlet(1.0), Sides("wrap", "mean")])
    ((code, isa),), refused = codes, 0

    def run(code, result=x):
        arrays = x, result.copy(), kernel, np.ones(1), np.ones((5, 1))
        make(code, isa).run(lambda: (1, False), 0, *arrays)

    run(code)
    with pytest.raises(ValueError, match="outside its array"):
        run(code, x[:2])
    for place in range(len(code)):
        for change in -1, 1, 9, 2**60:
            try:
                run([*code[:place], code[place] - change, *code[place + 1 :]])
            except (ValueError, TypeError):
                refused += 1
    assert refused > len(code)  # `make sanitize` shows that the others stay in bounds.
