"""The compiled engine: its kernels on each instruction set, its bounds and its threads."""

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
from anypad._engines.native import programs
from benchmarks.timing import threads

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


@pytest.mark.parametrize("rows_before_tables", [0, 10**9])
@examples(1)
@given(batched_jobs(), st.sampled_from(ITEMS), st.booleans(), st.data())
def test_copies(isa, route, monkeypatch, rows_before_tables, job, dtype, is_dense, data):
    monkeypatch.setattr(programs, "ROWS_BEFORE_TABLES", rows_before_tables)
    x = job.data("int64").astype(dtype)
    if dtype[0] == "S":
        text = [
            [(s[0], str(s[1])) if s[0] == "constant" else s for s in pair] for pair in job.sides
        ]
        job = job._replace(sides=text)
    x = x if is_dense else data.draw(relaid(x))
    assert_same(anypad.pad(x, job.widths, job.modes), reference.copied(x, job.widths, job.sides))


@examples(0.75)
@given(batched_jobs(), st.sampled_from(["f2", "f4", "f8", "c8"]), st.booleans(), st.data())
def test_sums(isa, route, job, dtype, is_dense, data):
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


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("channels", [1, 3, 5, 16, 33, 64, 65])
def test_rows_of_any_length_without_tables(isa, monkeypatch, mode, channels):
    monkeypatch.setattr(programs, "ROWS_BEFORE_TABLES", 10**9)
    for length in (2, 21, 22, 64, 65, 130, 4200):
        apart = distinct((3, 5 * length, channels), dtype="uint8")[:, :length]
        for x in (apart, apart.copy()):
            widths = [(1, 0), (length - 1, length // 2), (0, 0)]
            assert_same(anypad.pad(x, widths, mode), np.pad(x, widths, mode))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(3, 7), (17, 147), (300, 1030), (40, 50, 60), (2, 30, 70, 90)])
def test_borders_that_share_a_pass(isa, setting, shape, dtype):
    x, widths = distinct(shape, dtype=dtype), [(2, 1)] * len(shape)
    modes = ["mean", "antireflect", "linear_ramp", "wrap"]

    def results():
        for turn in range(4):
            turned = (modes[turn:] + modes[:turn])[: len(shape)]
            y = anypad.pad(x, widths, turned)
            yield from (y, anypad.pad_adjoint(y, widths, turned))
            yield anypad.window(x, -2, np.maximum(np.array(shape) - 1, 3), turned)

    with threads(3):
        found = [*results()]
    setting("engine", "portable")
    for ours, expected in zip(found, results(), strict=True):
        assert_close(ours, expected, 1e-5 if dtype == "f4" else 1e-12)


def test_large_weighted_borders_on_several_threads(route):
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


def view(buffer, *, stride=4, size=4, first=0, offset=0, segments=()):
    """Each segment is a length, a phase and runs. csrc/program.h describes the code."""
    code = [buffer, offset, stride, size, first, len(segments)]
    for length, phase, runs in segments:
        code += [length, phase, len(runs), *itertools.chain(*runs)]
    return code


COPY, ADJOINT_SUM, WEIGHTED_SUM, RAMP, MEAN, AFFINE, SLICES = range(7)
ONE = view(-1, stride=0, offset=4)


def program(kind, *views, axis=-1, length=4, slices=0):
    """One job on four float32 cells, with two buffers passed in."""
    code = [4, 2, 2, 0, kind, 0, axis, 1, 1, length, len(views), *itertools.chain(*views)]
    code += [SLICES, 0, -1, 0, 1, slices, 2, *view(0), *view(1)] if slices else []
    return _native.Program(code, np.array([0, 1], "f4").tobytes(), "baseline")


def one_thread():
    return 1, False


@pytest.mark.parametrize("kind", [COPY, ADJOINT_SUM])
@pytest.mark.parametrize(
    "bad",
    [
        {"size": 0},
        {"size": -1},
        {"first": 1},
        {"first": -1},
        {"stride": 2**62},
        {"offset": 2**62},
        {"segments": [(3, 0, [(0, 1, 3)])]},
        {"segments": [(3, 0, [(0, 1, 3)]), (2, 0, [(0, 1, 2)])]},
        {"segments": [(4, 0, [(1, 1, 4)])]},
        {"segments": [(4, 0, [(2, -1, 4)])]},
        {"segments": [(4, 0, [(0, 1, 0)])]},
        {"segments": [(4, 0, [(0, 2, 4)])]},
        {"segments": [(4, 0, [(-1, 1, 4)])]},
        {"segments": [(4, 4, [(0, 1, 4)])]},
    ],
)
def test_a_bad_view_is_refused(kind, bad):
    views = [view(1), view(0, **bad)] if kind == COPY else [view(0, **bad), view(1)]
    with pytest.raises(ValueError):
        program(kind, *views)


@pytest.mark.parametrize(
    "make",
    [
        lambda: _native.Program([4, 2], bytes(4), "baseline"),
        lambda: program(7, view(1), view(0)),
        lambda: program(AFFINE, view(1), view(0)),
        lambda: program(SLICES, view(1), view(0), length=0),
        lambda: program(SLICES, view(9), view(0)),
        lambda: program(COPY, view(1)),
        lambda: program(COPY, view(1), view(0)[:-1]),
        lambda: program(COPY, view(-1, size=2), view(0), length=2),
        lambda: program(COPY, view(1), view(-1)),
        lambda: program(COPY, view(2, offset=-4), view(0)),
        lambda: program(WEIGHTED_SUM, view(1), view(0)),
        lambda: program(WEIGHTED_SUM, view(1), *[view(0), ONE] * 9),
        lambda: program(RAMP, view(1), view(0)),
        lambda: program(MEAN, view(1, stride=0), view(0)),
    ],
)
def test_a_bad_program_is_refused(make):
    with pytest.raises(ValueError):
        make()


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (program(COPY, view(1), view(0)), [1, 2, 4, 9]),
        (program(COPY, view(1), view(0), axis=0), [1, 2, 4, 9]),
        (program(ADJOINT_SUM, view(1), view(0)), [1, 2, 4, 9]),
        (program(WEIGHTED_SUM, view(1), *[view(0), ONE] * 2), [2, 4, 8, 18]),
        (program(RAMP, view(1), ONE, ONE, view(0)), [1, 2, 4, 9]),
        (program(AFFINE, view(1), ONE, view(0), ONE, ONE), [2, 3, 5, 10]),
        (program(COPY, view(1), view(0), length=1, slices=4), [1, 2, 4, 9]),
        (program(MEAN, view(1, stride=0, offset=12), view(0), axis=0), [0, 0, 0, 4]),
    ],
)
def test_a_job_refuses_arrays_that_do_not_hold_it(job, expected):
    x, y = np.array([1, 2, 4, 9], "f4"), np.zeros(4, "f4")
    short = [y[:3], y[::-1], y[:0], np.zeros(4, object), torch.to_dlpack(torch.zeros(3))]
    for arrays in [(x,), *[(bad, y) for bad in short], *[(x, bad) for bad in short]]:
        with pytest.raises(ValueError):
            job.run(one_thread, *arrays)
    with pytest.raises(BufferError):
        job.run(one_thread, x, bytes(16))
    assert not y.any()
    job.run(one_thread, x, y)
    assert y.tolist() == expected
