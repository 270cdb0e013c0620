"""Every dtype and memory order, and sizes past 32 bits."""

import tracemalloc

import numpy as np
import pytest
import torch
from jobs import COPYING, distinct
from libraries import assert_close, assert_same

import anypad
from anypad import pad

WIDTHS = [(1, 4), (2, 0)]
NUMPY_NAMES = {"replicate": "edge", "circular": "wrap"}
RECORD = np.dtype([("count", "u1"), ("place", "f8", 2), ("name", "U2")])
NUMBERS = np.arange(1, 7).reshape(2, 3)


@pytest.mark.parametrize("mode", COPYING[1:])
@pytest.mark.parametrize(
    "dtype",
    [
        *"? u1 i1 u2 i4 u8 f2 f4 g c8 G >f4 >i2 >c16 M8[s] m8[ms] S3 U5 O".split(),
        np.dtypes.StringDType(),
        RECORD,
    ],
    ids=str,
)
def test_numpy_dtypes_are_copied(engine, dtype, mode):
    x = NUMBERS.astype(dtype)
    assert_same(pad(x, WIDTHS, mode), np.pad(x, WIDTHS, NUMPY_NAMES.get(mode, mode)))
    assert_same(pad(x, (1, 0))[0], np.zeros(4, dtype))


@pytest.mark.parametrize(
    ("dtype", "fill", "misfit"),
    [
        ("M8[D]", np.datetime64("2020-02-29"), np.datetime64("2020-02-29T12")),
        ("M8[D]", "NaT", "soon"),
        ("m8[s]", np.timedelta64(2, "m"), np.timedelta64(1, "ms")),
        ("U3", "é", "long"),
        ("S2", b"ab", b"abc"),
        (np.dtypes.StringDType(), "any length at all", 1.5),
        (RECORD, (1, [2, 3], "x"), (256, [2, 3], "x")),
        (">i2", -300, 2**15),
        ("f2", 65504, 1e6),
        ("c8", 1 - 2j, 1e39j),
    ],
    ids=str,
)
def test_a_fill_is_kept_or_refused(engine, dtype, fill, misfit):
    x = NUMBERS[0].astype(dtype)
    assert_same(pad(x, (0, 1), value=fill)[3:], np.array([fill], dtype))
    with pytest.raises(ValueError, match="fill"):
        pad(x, 1, value=misfit)


def test_objects_are_referenced_and_not_copied():
    cell, fill = object(), {"any": "thing"}
    padded = pad(np.array([cell]), 1, anypad.Sides("constant", "wrap"), value=fill)
    assert [id(item) for item in padded] == [id(fill), id(cell), id(cell)]


@pytest.mark.parametrize("make", [dict, set, tuple])
def test_an_equal_object_is_not_taken_for_an_earlier_fill(make):
    fills = [make([(1, 2), (3, 4), (5, 6)]) for _ in range(2)]
    assert all(pad(np.array([None]), 1, value=fill)[0] is fill for fill in fills)


TORCH_DTYPES = "bool uint8 int8 uint16 int16 uint32 uint64 float16 bfloat16 complex64 float8_e5m2"


@pytest.mark.parametrize("mode", COPYING)
@pytest.mark.parametrize("name", TORCH_DTYPES.split())
def test_torch_dtypes_are_copied(engine, name, mode):
    dtype, value = getattr(torch, name), 1 if mode == "constant" else None
    padded = pad(torch.from_numpy(NUMBERS).to(dtype), WIDTHS, mode, value=value)
    expected = torch.from_numpy(pad(NUMBERS, WIDTHS, mode, value=value)).to(dtype)
    assert padded.dtype == dtype
    assert padded.tolist() == expected.tolist()


def test_bits_are_copied(mutable, engine):
    bits = np.array([0x7FA00001, 0x80000000, 0x00000001], "u4")  # Signalling NaN, -0, subnormal.
    padded = np.asarray(pad(mutable(bits.view("f4")), 2, "reflect"))
    assert_same(padded.view("u4"), np.pad(bits, 2, "reflect"))
    for zero in (0.0, -0.0):
        assert np.signbit(np.asarray(pad(mutable([1.0]), 1, zero))[0]) == np.signbit(zero)


def test_byte_swapped_sums():
    y = distinct((5, 7))
    expected = anypad.pad_adjoint(y, 1, "reflect").astype(">f8")
    assert_close(anypad.pad_adjoint(y.astype(">f8"), 1, "reflect"), expected)
    assert_same(pad(y.astype(">f8"), 1, "extrapolate"), pad(y, 1, "extrapolate").astype(">f8"))


def test_lazy_conjugates_and_negations():
    x = torch.from_numpy(distinct((3, 4), dtype="complex64"))
    for view in (x.conj(), x.conj().imag):
        values = view.resolve_conj().resolve_neg().numpy()
        assert_same(pad(view, 2, "wrap").resolve_conj(), np.pad(values, 2, "wrap"))


@pytest.mark.parametrize("mode", ["constant", "reflect", "antireflect", "mean"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 3, 1, 2), (2, 0, 3, 1)])
def test_stride_order_is_kept(engine, order, mode):
    x = distinct((3, 4, 5, 6)).transpose(order)
    tensor = torch.from_numpy(x)
    for function, how in [(pad, mode), (anypad.pad_adjoint, "wrap")]:
        for strides in (function(x, (1, 0), how).strides, function(tensor, (1, 0), how).stride()):
            assert_same(np.argsort(strides), np.argsort(x.strides))


def test_channels_last_is_kept_with_one_channel():
    x = torch.rand(2, 1, 4, 4).to(memory_format=torch.channels_last)
    assert pad(x, 1, axes=(2, 3)).stride() == (36, 1, 6, 1)


@pytest.mark.slow
def test_more_cells_than_32_bits_count():
    x = np.zeros((2**16 + 1, 2**15), "u1")  # Its untouched pages take no memory.
    x[-1, -2:] = 7, 9
    padded = pad(x, 1, "circular")
    assert padded.size > 2**31
    assert (padded[0, 0], padded[-2, -3], padded[-2, 0], padded[-1, -1]) == (9, 7, 9, 0)
    del padded
    line = pad(x.reshape(-1), (2, 1), "circular")
    assert (line[:3].tolist(), line[-3:].tolist()) == ([7, 9, 0], [7, 9, 0])


def peak_bytes(call):
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


@pytest.mark.parametrize("mode", [*COPYING, "antireflect", "linear_ramp", "mean"])
@pytest.mark.parametrize(
    ("shape", "widths"), [((150, 150, 150), 2), ((4_000_000,), 3), ((5,), 2_000_000)]
)
def test_a_call_allocates_its_output_and_little_more(shape, widths, mode):
    x = np.ones(shape, "f4")
    padded, peak = peak_bytes(lambda: pad(x, widths, mode))
    assert peak <= padded.nbytes + max(0.05 * padded.nbytes, 1e6)
    _, peak = peak_bytes(lambda: anypad.fill_halo(padded, widths, mode))
    assert peak <= max(0.05 * padded.nbytes, 1e6)
