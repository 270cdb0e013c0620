"""The examples do what they say."""

import re
import subprocess
import sys
from pathlib import Path

import healpy
import numpy as np
import pytest
import zarr
from jobs import distinct
from libraries import assert_close, assert_same
from ranks import LOOPBACK

from anypad import Faces, HEALPix, pad
from examples import (
    advection,
    bands,
    batches,
    demo,
    faces,
    heat,
    patches,
    periodic_filter,
    poisson,
    sphere,
    streams,
    texture,
    tiles,
    wave,
)


def test_the_demo():
    assert len(demo.picture().axes) == len(demo.MODES)


def test_the_heat_solver_converges_at_second_order():
    orders = -np.diff(np.log2([heat.error(n) for n in (8, 16, 32)]))
    np.testing.assert_allclose(orders, 2, atol=0.2)


@pytest.mark.parametrize("order", poisson.SCHEMES)
def test_the_poisson_solver_converges_at_the_order_of_its_stencil(order):
    orders = -np.diff(np.log2([poisson.error(n, order) for n in (16, 32, 64)]))
    np.testing.assert_allclose(orders, order, atol=0.4)


@pytest.mark.parametrize("stencil", wave.STENCILS.values())
def test_a_standing_wave_has_the_schemes_own_frequency(stencil):
    start = np.broadcast_to(np.sin(2 * np.pi * np.arange(8) / 8), (3, 4, 8)).astype("f4")
    frequency = 2 * np.arcsin(wave.COURANT * np.sin(np.pi / 8))
    *_, last = wave.solve(start, 9, stencil)
    assert_close(last, start * np.float32(np.cos(9 * frequency)), 1e-5)


def test_circular_padding_gives_the_result_of_the_fft():
    assert_close(periodic_filter.by_padding("circular"), periodic_filter.by_fft(), 1e-12)
    assert np.abs(periodic_filter.by_padding("reflect") - periodic_filter.by_fft()).max() > 1e-3


@pytest.mark.slow
def test_only_zero_padding_errs_at_the_border():
    zeros, circular = (advection.error_by_distance(mode, 200) for mode in ("zeros", "circular"))
    assert zeros[0] > 3 * zeros[-1]
    assert max(circular) < 1.2 * min(circular) < zeros[0] / 3


def test_the_bands_are_the_known_ones():
    wavenumbers = np.linspace(-np.pi, np.pi, 7)
    errors = [
        np.abs(bands.exact_cosine(bands.bands(wavenumbers, n)) - np.cos(wavenumbers)[:, None]).max()
        for n in (100, 200)
    ]
    assert errors[1] < 0.002 and 3.5 < errors[0] / errors[1] < 4.5


def test_the_spheres_pixels_lie_where_healpy_has_them():
    expected = np.stack(healpy.pix2vec(sphere.N, HEALPix.indices(sphere.N)), -1)
    assert_close(sphere.POINTS, expected.astype("f4"), 1e-6)


@pytest.mark.slow
def test_only_zero_padding_shows_the_edges_of_the_equators_faces():
    def edge_over_middle(errors):
        return errors[4:8, -1, 2:-2].mean() / errors[4:8, 4:-4, 4:-4].mean()

    zeros, converted = (sphere.errors(is_spherical, 300) for is_spherical in (False, True))
    assert edge_over_middle(zeros) > 2 and edge_over_middle(converted) < 1.4


@pytest.mark.network
def test_only_a_plain_batch_changes_a_photographs_features(resnet):
    plain, exact = batches.errors(resnet, step=5)
    assert all(pooled > 0.05 for _, pooled in plain)
    assert all(places.max() < 1e-4 and pooled < 1e-5 for places, pooled in exact)


@pytest.mark.network
def test_only_blended_tiles_differ_from_the_whole_run():
    blended, tiled = tiles.errors(tiles.features())
    assert blended.max() > 0.05 and tiled.max() < 1e-4


@pytest.mark.slow
def test_only_naive_chunks_click():
    run = streams.compared(streams.hifigan(channels=16, frames=30), frames=5)
    assert run.latency == 24
    assert (run.naive - run.whole).abs().max() > 0.1 * run.whole.std()
    assert (run.streamed - run.whole).abs().max() < 1e-4 * run.whole.std()


def test_the_generator_loses_its_seam():
    def jump_at_the_edge(image):
        return (image[..., 0] - image[..., -1]).abs().mean() / image.diff().abs().mean()

    (before, seam), (after, none) = texture.samples(3)
    assert (seam, none) == ("0.conv", None)
    assert jump_at_the_edge(before) > 3 and jump_at_the_edge(after) < 1.5


def test_three_of_eccos_tiles_meet_only_round_the_arctic():
    padded = pad(np.ones((13, 2, 2)), 1, Faces(0, faces.ECCO, corners=5), axes=(1, 2))
    assert (padded == 5).sum((1, 2)).tolist() == [0, 0, 2, 0, 0, 2, 4, 2, 0, 0, 2, 0, 0]
    assert np.flatnonzero((padded == 0).any((1, 2))).tolist() == [0, 3, 9, 12]


@pytest.mark.parametrize(("name", "count"), [("healpix", 12), ("cubes", 18), ("ecco", 13)])
def test_each_face_is_drawn(name, count):
    assert len(faces.picture(name).axes) == count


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


@pytest.mark.slow
def test_a_split_globe_trains_as_a_whole_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    root = Path(__file__).parents[2]
    output = subprocess.check_output([*torchrun, "-m", "examples.sharded"], cwd=root, text=True)
    first, last, *differences = map(float, re.findall(r"\d\.\d+(?:e.\d+)?", output))
    assert last < first / 3 and len(differences) == 2 and max(differences) < 1e-10
