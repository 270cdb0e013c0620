"""A call with new sizes or fills replays a tape, and gives what a call from the start would."""

import operator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, distinct, jobs, relaid
from libraries import assert_same

from anypad import Dirichlet, Neumann, Sides, _native, fill_halo, pad, pad_adjoint, pad_to, unpad
from anypad import window as cut
from anypad._api import calls
from anypad._recording import Tape


@pytest.fixture
def prepared(monkeypatch):
    """The calls that were prepared from the start."""
    seen, prepare = [], calls.prepare
    monkeypatch.setattr(calls, "prepare", lambda *call: (seen.append(call), prepare(*call))[1])
    calls.forget()
    return seen


def outcome(call):
    try:
        return call()
    except (TypeError, ValueError) as error:
        return repr(error)


def from_the_start(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "split", lambda *_: None)
        return outcome(call)


def assert_as_from_the_start(call):
    expected, found = from_the_start(call), outcome(call)
    if isinstance(expected, tuple):
        assert found[1] == expected[1]
        expected, found = expected[0], found[0]
    if isinstance(expected, str):
        assert found == expected
    else:
        assert_same(found, expected)
        assert found.shape == expected.shape
        if 0 not in found.shape and 1 not in found.shape:
            assert np.asarray(found).strides == np.asarray(expected).strides


CALLS = {
    "pad": lambda x, n: pad(x, [(n % 3 + 1, 2), (1, n % 4 + 1)], "reflect"),
    "a fill": lambda x, n: pad(x, 2, value=n / 2),
    "out": lambda x, n: pad(x[2:, 2:], 1, "wrap", out=x * 0),
    "pad_to": lambda x, n: pad_to(x, (64, 64), side="both", mode="replicate"),
    "window": lambda x, n: cut(x, (n - 20, 30 - 2 * n), 8, "symmetric"),
    "adjoint": lambda x, n: pad_adjoint(x, 2, "antireflect"),
    "unpad": lambda x, n: unpad(x, n % 3 + 1),
    "a wall": lambda x, n: fill_halo(x * 1, 1, Sides(Dirichlet(n + 0.5), Neumann(-n - 1.0))),
    "a profile": lambda x, n: fill_halo(x * 1, {0: 1}, Dirichlet(x[:1] * n)),
    "statistics": lambda x, n: pad(x, 3, ["mean", "linear_ramp"]),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_few_calls_of_a_family_are_prepared(mutable, prepared, monkeypatch, call):
    arrays = [mutable(distinct((12 + n, 50 - n), n)) for n in range(30)]
    tapes = []
    monkeypatch.setattr(Tape, "__init__", lambda t, init=Tape.__init__: tapes.append(init(t)))
    for n, x in enumerate(arrays):
        call(x, n)
    assert len(prepared) == 1 and 1 <= len(tapes) <= 4
    for n, x in enumerate(arrays):
        assert_as_from_the_start(lambda x=x, n=n: call(x, n))


def test_a_full_cache_is_emptied(monkeypatch):
    monkeypatch.setattr(calls, "_MAX_CALLS", 2)
    monkeypatch.setattr(calls, "_MAX_FAMILIES", 2)
    x = distinct((3, 4))
    for mode in ["constant", "edge", "reflect", "symmetric", "wrap"] * 2:
        assert_same(pad(x, (2, 1), mode), np.pad(x, (2, 1), mode))
        assert 0 < len(calls._calls) <= 2 and 0 < len(calls._families) <= 2


@st.composite
def families(draw, names):
    """Calls with one set of modes. Their sizes are drawn freely, so some of them are errors."""
    job = draw(jobs(names, ranks=(1, 3), sizes=(2, 5), widths=(1, 2)))
    members = []
    for _ in range(6):
        shape = [draw(st.integers(0, 7)) for _ in job.shape]
        widths = [(draw(st.integers(-4, 8)), draw(st.integers(-4, 8))) for _ in shape]
        members.append((draw(relaid(distinct(shape))), widths))
    return job.modes, members


@examples(1.5)
@given(families(EVERY))
def test_a_family_of_pads(family):
    modes, members = family
    for x, widths in members:
        assert_as_from_the_start(lambda x=x, widths=widths: pad(x, widths, modes))
        halo = np.maximum(widths, 0).tolist()
        assert_as_from_the_start(lambda x=x, halo=halo: fill_halo(np.pad(x, halo), halo, modes))


@examples(1)
@given(families(EVERY))
def test_a_family_of_adjoints_and_gradients(family):
    modes, members = family

    def gradient(x, widths):
        leaf = torch.tensor(x.copy(), requires_grad=True)
        y = pad(leaf, widths, modes)
        return torch.autograd.grad(y, leaf, torch.tensor(distinct(y.shape)))[0].numpy()

    for x, widths in members:
        halves = [(before // 2, after // 2) for before, after in widths]
        assert_as_from_the_start(lambda x=x, halves=halves: pad_adjoint(x, halves, modes))
        expected = from_the_start(lambda x=x, widths=widths: gradient(x, widths))
        found = outcome(lambda x=x, widths=widths: gradient(x, widths))
        if isinstance(expected, str):
            assert found == expected
        else:
            np.testing.assert_allclose(found, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "bool", "complex64"])
def test_a_family_checks_each_fill(mutable, dtype):
    fills = [1, 0, 1.0, -0.0, 0.5, 300, 1e39, np.nan, True, 1j, np.float32(1), 2**70]
    fills += [np.ones((1, 1)), np.ones((1, 9)), np.full((1, 3), 0.5), np.array(1), [[1]]]
    for n, fill in enumerate(fills * 2):
        x = mutable(distinct((2 + n, 3), dtype=dtype))
        assert_as_from_the_start(lambda x=x, fill=fill: pad(x, 1, value=fill, axes=0))


def test_a_fill_is_read_anew_at_each_call(mutable):
    x, profile = mutable(np.zeros((1, 2))), mutable(np.zeros((1, 2)))
    mode = Dirichlet(profile)
    for step in range(4):
        profile[...] = step
        assert pad(x, {0: (1, 0)}, mode)[0].tolist() == [2 * step] * 2


def test_a_fill_that_needs_a_gradient_gets_one():
    for n in range(2, 6):
        pad(torch.ones(n), 1, value=torch.tensor(1.0))
    value = torch.tensor(1.0, requires_grad=True)
    pad(torch.ones(7), (1, 2), value=value).sum().backward()
    assert value.grad == 3


@pytest.mark.parametrize("mode", ["maximum", "median"])
def test_an_empty_result_of_a_mode_with_no_adjoint_has_a_gradient(mode):
    for n in (3, 4, 5):
        x = torch.ones(n, requires_grad=True)
        pad(x, (1, -n - 1), mode).sum().backward()
        assert not x.grad.any()


def test_threads_share_a_family():
    def work(n):
        x = distinct(5 + n % 97, n)
        return np.array_equal(pad(x, (n % 13, 3), "reflect"), np.pad(x, (n % 13, 3), "reflect"))

    calls.forget()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(600)))


OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max),
    *(lambda a, b: a if a == b else -a, lambda a, b: abs(a) if b else 1, lambda a, b: 5 - a),
    *(lambda a, b: len(range(a % 4)), lambda a, b: {1: 2}.get(a, b), lambda a, b: int(a / 2)),
    lambda a, b: b if a >= 1.5 else int(np.maximum(a, 1)),
]
INPUTS = st.tuples(st.integers(-3, 3), st.integers(-3, 3))


@examples(4)
@given(st.lists(st.sampled_from(OPERATIONS), min_size=1, max_size=4), INPUTS)
def test_a_tape_gives_the_right_number_or_none(operations, first):
    def compute(a, b):
        for operation in operations:
            a, b = b, operation(a, b)
        return b

    tape, tapes = Tape(), _native.Templates()
    try:
        position = tape.position(compute(*map(tape.input, first)))
    except ZeroDivisionError:
        return
    tapes.add([*tape.instructions], 2, [[], [position]], b"", "baseline", None)
    for inputs in [(a, b) for a in range(-3, 4) for b in range(-3, 4)]:
        found = tapes.find(np.array(inputs, np.int64).tobytes(), ())
        assert found or inputs != first
        assert not found or found[2] == (compute(*inputs),)
