"""The compiled engine: its kernels on each instruction set, its bounds and its threads."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import reference
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, Job, distinct, jobs, relaid, sides
from libraries import assert_close, assert_same

import anypad
from anypad import _native

ITEMS = ["u1", "i2", "f4", "f8", "c16", "S3", "S24"]


@st.composite
def batched_jobs(draw):
    """Small blocks, repeated often enough to get a recipe, with channels before or after them."""
    job = draw(
        jobs(COPYING, ranks=(1, 3), sizes=(1, 12), widths=(-1, 4))
        | jobs(COPYING, ranks=(1, 2), sizes=(1, 90), widths=(-3, 40))
    )
    fill = ("constant", draw(st.integers(0, 3)))
    modes = [[fill if side[0] == "constant" else side for side in pair] for pair in job.sides]
    batch, channels = draw(st.integers(1, 40)), draw(st.sampled_from([1, 1, 2, 3, 17]))
    plain = [("circular",)] * 2
    return Job(
        (batch, *job.shape, channels),
        [(0, 0), *job.widths, (0, 0)],
        [plain, *modes, plain],
        job.seed,
    )


@contextlib.contextmanager
def threads(count):
    before = anypad.get_num_threads(), torch.get_num_threads()
    anypad.set_num_threads(count)
    torch.set_num_threads(count)
    yield
    anypad.set_num_threads(before[0])
    torch.set_num_threads(before[1])


@examples(3)
@given(batched_jobs(), st.sampled_from(ITEMS), st.booleans(), st.data())
def test_moves(isa, job, dtype, is_dense, data):
    x = job.data("int64").astype(dtype)
    if dtype[0] == "S":
        text = [
            [(s[0], str(s[1])) if s[0] == "constant" else s for s in pair] for pair in job.sides
        ]
        job = job._replace(sides=text)
    x = x if is_dense else data.draw(relaid(x))
    assert_same(anypad.pad(x, job.widths, job.modes), reference.copied(x, job.widths, job.sides))


@examples(1.5)
@given(batched_jobs(), st.sampled_from(["f2", "f4", "f8", "c8"]), st.booleans(), st.data())
def test_sums(isa, job, dtype, is_dense, data):
    y = job.upstream("int64").astype(dtype) / 64  # Every order of summing is exact for these.
    y = y if is_dense else data.draw(relaid(y))
    expected = reference.copied_adjoint(y, job.shape, job.widths, job.sides).astype(dtype)
    assert_same(anypad.pad_adjoint(y, job.widths, job.modes), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("batch", [1, 256])
def test_half_sums_round_as_pytorch_does(isa, dtype, batch):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).reshape(batch, -1)
    for shift in (1, 7, 1024, 5000):
        other = every.flatten().roll(shift).reshape(batch, -1)
        sums = anypad.pad_adjoint(torch.cat([every, other], 1), {1: (0, every.shape[1])}, "wrap")
        expected = (every.float() + other.float()).to(dtype)
        torch.testing.assert_close(sums, expected, rtol=0, atol=0, equal_nan=True)


@examples(0.1)
@given(
    st.sampled_from([(400_003,), (3, 100_001), (701, 503), (2, 75, 61, 57), (9001, 7, 7), (5, 9)]),
    st.data(),
)
def test_jobs_cut_into_tasks_give_the_same_bits_on_any_number_of_threads(isa, shape, data):
    widest = 400 if shape == (5, 9) else 3
    widths = [
        (data.draw(st.integers(0, widest)), data.draw(st.integers(-1, widest))) for _ in shape
    ]
    pairs = [
        [data.draw(sides(COPYING, n, w)) for w in pair]
        for n, pair in zip(shape, widths, strict=True)
    ]
    job = Job(shape, widths, pairs, 0)
    x, y = job.data("float32"), job.upstream("float32")
    results = []
    for count, convert in [
        (1, np.asarray),
        (2, np.asarray),
        (5, np.asarray),
        (3, torch.from_numpy),
    ]:
        with threads(count):
            padded = anypad.pad(convert(x), widths, job.modes)
            results.append((padded, anypad.pad_adjoint(convert(y), widths, job.modes)))
    for padded, sums in results[1:]:
        assert_same(padded, results[0][0])
        assert_same(sums, results[0][1])
    assert_same(results[0][0], reference.copied(x, widths, pairs))
    assert_close(
        results[0][1], reference.copied_adjoint(y, shape, widths, pairs).astype("f4"), 1e-4
    )


def test_large_weighted_borders_on_several_threads():
    x = distinct((90, 100, 110))
    with threads(3):
        assert_same(anypad.pad(x, 2, "antireflect"), np.pad(x, 2, "reflect", reflect_type="odd"))


def test_broadcast_and_unaligned_inputs(isa):
    row = distinct(9, dtype="float32")
    unaligned = np.frombuffer(b"." + distinct((30, 9), dtype="float32").tobytes(), "f4", offset=1)
    for x in (np.broadcast_to(row, (30, 9)), np.broadcast_to(row[:, None], (9, 30)), unaligned):
        assert_same(anypad.pad(x, 2, "reflect"), np.pad(x, 2, "reflect"))
        assert_close(
            anypad.pad_adjoint(x, 2, "wrap"), anypad.pad_adjoint(x.copy(), 2, "wrap"), 1e-6
        )


def test_concurrent_calls(mutable):
    def work(seed):
        x = distinct((40, 60, 60 + seed % 3), seed)
        return np.array_equal(anypad.pad(mutable(x), 2, "wrap"), np.pad(x, 2, "wrap"))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))


def axis(size=4, padded=4, stride=4, segments=((0, 4, [(0, 1, 4)]),)):
    return size, padded, stride, stride, list(segments)


@pytest.mark.parametrize(
    "axes",
    [
        [],
        [axis(size=0)],
        [axis(segments=[])],
        [axis(segments=[(1, 4, [(0, 1, 4)])])],
        [axis(segments=[(-1, 4, [(0, 1, 4)])])],
        [axis(segments=[(0, 4, [])])],
        [axis(segments=[(0, 4, [(1, 1, 4)])])],
        [axis(segments=[(0, 4, [(2, -1, 4)])])],
        [axis(segments=[(0, 4, [(0, 1, 0)])])],
        [axis(segments=[(0, 4, [(-1, 1, 4)])])],
        [axis(segments=[(0, 3, [(0, 1, 3)]), (2, 2, [(0, 1, 2)])])],
        [axis(stride=2**62)],
        [axis(size=2**40, stride=0)] * 2,
    ],
)
def test_a_bad_geometry_is_refused(axes):
    with pytest.raises(ValueError):
        _native.Move(axes, 4, 4, "baseline")
    with pytest.raises(ValueError):
        _native.Fold(axes, 4, _native.Float.float32, False, "baseline")


def test_a_job_refuses_arrays_that_do_not_hold_it():
    move = _native.Move([axis()], 4, 4, "baseline")
    fold = _native.Fold([axis()], 4, _native.Float.float32, False, "baseline")
    blend = _native.Blend([(1, 0)], [(12, [(0, 1.0)], 0.0, False)], _native.Float.float32)
    good = np.zeros(4, "f4")
    short = [good[:3], good[::-1], good[:0], np.zeros(4, object), torch.to_dlpack(torch.zeros(3))]
    for bad, run in itertools.product(
        short,
        [
            lambda bad: move.run(bad, good, bytes(4), 1, False),
            lambda bad: move.run(good, bad, bytes(4), 1, False),
            lambda bad: fold.run(bad, good, 1, False),
            lambda bad: fold.run(good, bad, 1, False),
            lambda bad: blend.run(bad, (0, 0), 1, False),
        ],
    ):
        with pytest.raises(ValueError):
            run(bad)
    with pytest.raises(ValueError, match="one item"):
        move.run(good, good.copy(), bytes(3), 1, False)
    with pytest.raises(BufferError):
        move.run(good, bytes(16), bytes(4), 1, False)
