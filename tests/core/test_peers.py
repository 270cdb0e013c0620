"""Other libraries as references, wherever they have the same boundary; and the sphere itself."""

import numpy as np
import pytest
import pywt
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st
from jobs import distinct
from libraries import assert_close, assert_same

from anypad import Pole, pad

PAIRS = st.tuples(st.integers(0, 12), st.integers(0, 12))
SHAPES = st.tuples(st.integers(2, 5), st.integers(2, 5))


@given(
    SHAPES,
    st.tuples(PAIRS, PAIRS),
    st.sampled_from("constant edge reflect symmetric wrap linear_ramp mean median maximum".split()),
    st.sampled_from(["float64", "uint8", "int32"]),
)
def test_numpy(engine, shape, widths, mode, dtype):
    x = distinct(shape, 0, dtype)
    assert_close(pad(x, widths, mode), np.pad(x, widths, mode))


@given(
    SHAPES,
    st.tuples(PAIRS, PAIRS).filter(np.all),  # PyWavelets fails on a width of 0.
    st.sampled_from(
        [
            ("zeros", "zero"),
            ("replicate", "constant"),
            ("circular", "periodic"),
            ("extrapolate", "smooth"),
            *[(name, name) for name in ("reflect", "symmetric", "antireflect", "antisymmetric")],
        ]
    ),
)
def test_pywavelets(shape, widths, names):
    x = distinct(shape)
    assert_close(pad(x, widths, names[0]), pywt.pad(x, widths, names[1]))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("symmetric", "reflect"), *[(n, n) for n in ("constant", "nearest", "mirror", "wrap")]],
)
def test_scipy(ours, theirs):
    x, kernel = distinct((5, 6)), distinct((7, 3), 1)
    windows = np.lib.stride_tricks.sliding_window_view(pad(x, [(3, 3), (1, 1)], ours), (7, 3))
    assert_close((windows * kernel).sum((2, 3)), scipy.ndimage.correlate(x, kernel, mode=theirs))


def height(latitude, longitude):
    """A smooth function of a point on the sphere. It takes latitudes past the pole."""
    x, y = np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude)
    return np.exp(x) + y * np.sin(latitude) + x * y**2


def northward_wind(latitude, longitude):
    """The height's slope along the meridian, as the grid goes on in a straight line."""
    return height(latitude + 1e-20j, longitude).imag / 1e-20


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize(("field", "sign"), [(height, 1), (northward_wind, -1)])
def test_poles_continue_a_smooth_field_on_the_sphere(asarray, on_grid, field, sign):
    rows = np.arange(-3, 13 if on_grid else 12) + (0 if on_grid else 0.5)
    latitudes, longitudes = rows * np.pi / 9 - np.pi / 2, np.arange(-2, 17) * np.pi / 8
    expected = field(latitudes[:, None], longitudes)
    mode = [Pole(1, on_grid=on_grid, sign=sign), "circular"]
    assert_close(pad(asarray(expected[3:-3, 2:-1]), [(3, 3), (2, 1)], mode), expected)


def test_a_pole_that_only_copies_takes_integers(asarray):
    assert_same(pad(asarray([[1, 2]]), {0: (0, 1)}, Pole(-1)), np.array([[1, 2], [2, 1]]))
