"""The examples do what they say."""

import numpy as np
import pytest
import zarr
from jobs import distinct
from libraries import assert_close, assert_same

from examples import advection, demo, heat, patches, periodic_filter


def test_the_demo():
    assert len(demo.picture().axes) == len(demo.MODES)


def test_the_heat_solver_converges_at_second_order():
    orders = -np.diff(np.log2([heat.error(n) for n in (8, 16, 32)]))
    np.testing.assert_allclose(orders, 2, atol=0.2)


def test_circular_padding_gives_the_result_of_the_fft():
    assert_close(periodic_filter.by_padding("circular"), periodic_filter.by_fft(), 1e-12)
    assert np.abs(periodic_filter.by_padding("reflect") - periodic_filter.by_fft()).max() > 1e-3


@pytest.mark.slow
def test_only_zero_padding_errs_at_the_border():
    zeros, circular = (advection.error_by_distance(mode, 200) for mode in ("zeros", "circular"))
    assert zeros[0] > 3 * zeros[-1]
    assert max(circular) < 1.2 * min(circular) < zeros[0] / 3


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_patches_are_those_of_the_padded_volume(tmp_path, workers):
    volume = distinct((5, 6, 7))
    zarr.create_array(tmp_path, data=volume, chunks=(2, 4, 3))
    padded = np.pad(
        np.pad(volume, [(2, 2), (0, 0), (0, 0)], "reflect"), [(0, 0), (2, 2), (2, 2)], "wrap"
    )
    found, centres = map(
        np.concatenate, zip(*patches.loader(tmp_path, 20, 4, workers), strict=True)
    )
    assert len(found) == 20
    assert_same(found, np.stack([padded[z : z + 4, y : y + 4, x : x + 4] for z, y, x in centres]))
