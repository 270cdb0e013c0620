"""Grids of faces, against healpy, against a folded cube, and against each other."""

import healpy
import numpy as np
import pytest
import torch
import xarray as xr
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jobs import COPYING, EVERY, LINEAR, chunked, distinct, grid_jobs, relaid
from libraries import assert_close, assert_same, to_numpy
from reference_faces import CUBES

from anypad import (
    CubedSphere,
    Faces,
    HEALPix,
    Pole,
    Sides,
    fill_halo,
    pad,
    pad_adjoint,
    pad_batch,
    pad_to,
    unpad,
    window,
)

PLANE = {"axes": (-2, -1)}
SKY = distinct((12, 4, 4))


def test_known_values(asarray):
    numbers = np.arange(12.0).reshape(12, 1, 1)
    cube = to_numpy(pad(asarray(numbers[:6]), 1, CubedSphere(0), **PLANE))
    assert cube[0].tolist() == [[4.5, 5, 3], [4, 0, 1], [3, 2, 1.5]]
    sphere = to_numpy(pad(asarray(numbers), 1, HEALPix(0), **PLANE))
    assert sphere[0].tolist() == [[2, 1, 1], [3, 0, 5], [3, 4, 8]]
    assert sphere[4].tolist() == [[1.5, 0, 5], [3, 4, 8], [7, 11, 9.5]]


def test_known_indices():
    assert HEALPix.indices(4, nest=True)[0, 0].tolist() == [15, 13, 7, 5]
    assert HEALPix.indices(2)[0].tolist() == [[0, 5], [4, 13]]


@pytest.mark.parametrize(
    ("n", "nest"), [(1, True), (4, True), (32, True), *[(n, False) for n in (1, 2, 3, 5, 8, 12)]]
)
def test_the_indices_are_healpys(n, nest):
    faces, rows, columns = np.indices((12, n, n))
    expected = healpy.xyf2pix(n, n - 1 - rows, n - 1 - columns, faces, nest)
    assert_same(HEALPix.indices(n, nest=nest), expected)


@pytest.mark.parametrize("n", [2, 3, 8])
def test_each_pixel_has_healpys_eight_neighbours(n):
    pixels = HEALPix.indices(n)
    padded = pad(pixels, 1, HEALPix(0, corners=-1), **PLANE)  # healpy's mark for none.
    ways = [(2, 1), (2, 0), (1, 0), (0, 0), (0, 1), (0, 2), (1, 2), (2, 2)]  # SW, W, NW, N, ...
    found = np.stack([padded[:, r : r + n, c : c + n] for r, c in ways])
    assert_same(found.reshape(8, -1), healpy.get_all_neighbours(n, pixels.ravel()))


@examples(0.5)
@given(grid_jobs(EVERY), st.sampled_from(["float64", "complex128"]))
def test_every_library_equals_the_reference(asarray, job, dtype):
    x = job.data(dtype)
    assert_close(pad(asarray(x), job.widths, job.modes), job.expected(x))


def check_transpose(job, y, given):
    x = job.data()
    sums = to_numpy(pad_adjoint(given, job.widths, job.modes))
    assert_close(np.vdot(x, sums), np.vdot(job.expected(x) - job.expected(0 * x), y))


@examples(0.4)
@given(grid_jobs(LINEAR))
def test_the_adjoint_is_the_transpose_in_every_library(asarray, job):
    check_transpose(job, job.upstream(), asarray(job.upstream()))


@examples(1.5)
@given(grid_jobs(LINEAR, least=-6), st.data())
def test_any_strides_on_every_engine(engine, job, data):
    x, y = data.draw(relaid(job.data())), data.draw(relaid(job.upstream()))
    out = data.draw(relaid(np.full(job.padded_shape, np.nan)))
    assert_close(pad(x, job.widths, job.modes, out=out), job.expected(x))
    check_transpose(job, y, y)


@examples(0.5)
@given(grid_jobs(LINEAR), st.data())
def test_any_chunks(job, data):
    x, y = job.data(), job.upstream()
    assert_close(pad(data.draw(chunked(x)), job.widths, job.modes), job.expected(x))
    check_transpose(job, y, data.draw(chunked(y)))


@given(grid_jobs(EVERY, least=0))
def test_fill_halo(mutable, engine, job):
    x = job.data()
    buffer = mutable(np.pad(x, job.widths, constant_values=np.nan))
    assert_close(fill_halo(buffer, job.widths, job.modes), job.expected(x))


@examples(0.5)
@given(grid_jobs(COPYING, ranks=(3, 4)))
def test_the_gradient_is_the_adjoint(job):
    x, y = torch.tensor(job.data(), requires_grad=True), torch.tensor(job.upstream())
    expected = pad_adjoint(y, job.widths, job.modes)
    assert_close(torch.autograd.grad(pad(x, job.widths, job.modes), x, y)[0], expected)
    assert_close(torch.func.vjp(lambda x: pad(x, job.widths, job.modes), x)[1](y)[0], expected)


@pytest.mark.parametrize("mode", [HEALPix(-4), CubedSphere(-4, "belt", vector_axis=-3)], ids=repr)
def test_new_sizes_stay_on_the_native_engine(mutable, engine_runs, setting, mode):
    sizes = [(1, 5, 1), (3, 8, 1), (2, 9, 1), (2, 6, 3), (40, 7, 3), (1, 4, 3), (1, 4, 4)]
    calls = [(mutable(distinct((12 * s, 2, n, n), n, "f4")), width) for s, n, width in sizes]

    def run():
        return [pad_adjoint(pad(x, w, mode, **PLANE), w, mode, **PLANE) for x, w in calls]

    found = run()
    assert engine_runs == ["native"] * 2 * len(calls)
    setting("engine", "portable")
    for ours, expected in zip(found, run(), strict=True):
        assert_close(ours, expected, 1e-6)


@pytest.mark.parametrize("layout", CUBES)
def test_the_gradient_of_a_smooth_field_turns_with_the_face(layout):
    """Differences of a padded field, along a ghost row, are what padding its differences gives."""
    n, field = 6, distinct((6, 6, 6))
    padded = pad(field, 3, CubedSphere(0, layout), **PLANE)
    slopes = np.stack(np.gradient(padded, axis=(2, 1)), 1)
    found = pad(slopes[..., 3:-3, 3:-3], 2, CubedSphere(0, layout, vector_axis=1), **PLANE)
    edges = np.zeros((n + 4, n + 4), bool)
    edges[3:-3], edges[:, 3:-3] = True, True
    assert_close(found[..., edges], slopes[..., 1:-1, 1:-1][..., edges])


def test_a_grid_that_only_copies_takes_any_dtype():
    days = np.arange(24).reshape(6, 2, 2)
    expected = pad(days, 2, CubedSphere(0, corners=-1), **PLANE).astype("M8[D]")
    mode = CubedSphere(0, corners=np.datetime64("1969-12-31"))
    assert_same(pad(days.astype("M8[D]"), 2, mode, **PLANE), expected)


def tiles(down, across):
    """The links of a torus of `down` by `across` tiles."""
    number = np.arange(down * across).reshape(down, across)
    return {
        (int(face), side): (int(other), opposite, False)
        for side, opposite, axis in [("bottom", "top", 0), ("right", "left", 1)]
        for face, other in zip(number.flat, np.roll(number, -1, axis).flat, strict=True)
    }


@pytest.mark.parametrize(("down", "across"), [(1, 1), (2, 3), (7, 6)])
@pytest.mark.parametrize("is_closed", [True, False])
def test_tiles_are_cut_from_the_padded_plane(asarray, down, across, is_closed):
    plane, links = distinct((down * 3, across * 3), 0, "int32"), tiles(down, across)
    if not is_closed:  # The last row of tiles has nothing below it.
        links = {k: v for k, v in links.items() if k[1] == "right" or v[0] > k[0]}

    def cut(array, size):
        boxes = np.lib.stride_tricks.sliding_window_view(array, (size, size))[::3, ::3]
        return boxes.reshape(-1, size, size)

    expected = cut(pad(plane, 2, ["wrap" if is_closed else -1, "wrap"]), 7)
    assert_same(pad(asarray(cut(plane, 3)), 2, Faces(0, links, outside=-1), **PLANE), expected)


def test_a_flipped_link_makes_a_moebius_strip():
    x, links = distinct((1, 2, 3, 3)), {(0, "right"): (0, "left", True)}
    mirrored = x[:, :, ::-1] * np.array([1, -1])[:, None, None]
    expected = np.concatenate([mirrored[..., 1:], x, mirrored[..., :2]], -1)
    assert_same(pad(x, [(0, 0), (2, 2)], Faces(0, links, vector_axis=1), **PLANE), expected)


@pytest.mark.parametrize("both_ways", [False, True])
def test_the_links_of_a_cube_give_that_cube(both_ways):
    links = {}
    for even in (0, 2, 4):
        links[even, "right"] = even + 1, "left", False
        links[even, "bottom"] = (even + 2) % 6, "left", True
        links[even + 1, "bottom"] = (even + 2) % 6, "top", False
        links[even + 1, "right"] = (even + 3) % 6, "top", True
    if both_ways:
        links |= {(g, t): (f, s, flipped) for (f, s), (g, t, flipped) in links.items()}
    x = distinct((12, 2, 4, 4))
    expected = pad(x, 3, CubedSphere(0, vector_axis=1), **PLANE)
    assert_same(pad(x, 3, Faces(0, links, vector_axis=1), **PLANE), expected)


def test_corners_and_outside_may_be_arrays_with_gradients():
    links = {(0, "right"): (1, "left", False), (0, "top"): (2, "left", False)}
    links[1, "top"] = 2, "bottom", False
    leaves = [torch.tensor(distinct(s), requires_grad=True) for s in [(6, 2, 2, 2), (2, 1, 1), ()]]

    def call(x, corners, outside):
        return pad(x, 1, Faces(0, links, corners=corners, outside=outside), **PLANE)

    y = call(*leaves)
    assert_same(y[3, :, 0, -1], leaves[1].flatten())
    assert (y[3, :, -1] == leaves[2]).all()
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)


def test_every_way_to_ask():
    mode, whole = HEALPix(0), pad(SKY, 4, HEALPix(0), **PLANE)
    expected = whole[:, 2:-2, 2:-2]
    assert_same(pad(SKY, [(0, 0), (2, 2), (2, 2)], mode), expected)
    assert_same(pad(SKY, {1: 2, 2: 2}, {1: mode, 2: HEALPix(-3)}), expected)
    assert_same(pad_to(SKY, 8, mode=mode, side="both", **PLANE)[0], expected)
    assert_same(unpad(expected, 2, **PLANE), SKY)
    assert_same(window(SKY, (4, -3, 1), (2, 5, 6), mode, axes=(0, 1, 2)), whole[4:6, 1:6, 5:11])
    batch, _ = pad_batch([SKY, distinct((12, 6, 6))], mode=mode, **PLANE)
    assert_same(batch[0], whole[:, 4:10, 4:10])
    named = xr.DataArray(SKY, dims=("face", "y", "x"))
    assert_same(pad(named, {"y": 2, "x": 2}, HEALPix("face")), expected)


def test_a_masked_cell_stays_masked_across_a_seam():
    sky, mode = np.ma.masked_greater(SKY, 0), HEALPix(0, corners=0)
    assert_same(pad(sky, 2, mode, **PLANE).mask, pad(sky.mask, 2, mode, **PLANE))


LINK = {(0, "top"): (1, "left", False)}


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: pad(SKY[:, :3], 1, HEALPix(0), **PLANE), ValueError, "square faces"),
        (lambda: pad(SKY[:8], 1, HEALPix(0), **PLANE), ValueError, "multiple of 12"),
        (lambda: pad(SKY, 5, HEALPix(0), **PLANE), ValueError, "at most 4"),
        (lambda: pad(SKY > 0, 1, HEALPix(0), **PLANE), TypeError, "corners=0"),
        (lambda: pad(SKY.astype(int), 1, CubedSphere(0), **PLANE), TypeError, "blends the corners"),
        (lambda: pad(SKY, 1, HEALPix(0)), ValueError, "holds HEALPix's faces"),
        (lambda: pad(SKY, {1: 1}, HEALPix(0)), ValueError, "exactly two axes"),
        (lambda: pad(SKY, 1, HEALPix(1), **PLANE), ValueError, "exactly two axes"),
        (lambda: pad(SKY, 1, HEALPix(-4), **PLANE), ValueError, "face_axis"),
        (lambda: pad(SKY, 1, Sides(HEALPix(0), 0), **PLANE), ValueError, "both sides"),
        (lambda: pad(SKY, 1, [HEALPix(0), CubedSphere(0)], **PLANE), ValueError, "both sides"),
        (
            lambda: pad(SKY[None], 1, [Pole(2), HEALPix(1), HEALPix(1)], axes=(0, 2, 3)),
            ValueError,
            "reads across axis 2",
        ),
        (
            lambda: pad(SKY[None], 1, CubedSphere(1, vector_axis=0), **PLANE),
            ValueError,
            "must hold 2 components",
        ),
        (lambda: Faces(0, {**LINK, (1, "left"): (0, "top", True)}), ValueError, "contradict"),
        (lambda: Faces(0, {**LINK, (2, "top"): (1, "left", False)}), ValueError, "contradict"),
        (lambda: Faces(0, {(0, "north"): (1, "left", False)}), ValueError, "side must be one of"),
        (lambda: Faces(0, {(0, "top"): (1, "left")}), ValueError, "to \\(face, side, flipped\\)"),
        (lambda: Faces(0, {(-1, "top"): (1, "left", False)}), ValueError, "numbered from 0"),
        (lambda: CubedSphere(0, "cam"), ValueError, "layout must be one of"),
        (lambda: HEALPix(0, corners=None), ValueError, "'blend' or a number"),
        (lambda: pad(SKY, 1, HEALPix(0, corners="mean"), **PLANE), (TypeError, ValueError), "mean"),
        (lambda: HEALPix.indices(3, nest=True), ValueError, "power of two"),
        (lambda: HEALPix.indices(0), ValueError, "nside"),
        (lambda: HEALPix.indices(1 << 20), ValueError, "at most"),
    ],
)
def test_errors(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


@pytest.mark.parametrize("mode", ["median", "mean", "circular", "reflect", "antireflect"])
def test_a_later_axis_may_read_what_it_crops(asarray, mode):
    x, grid = distinct((6, 3, 4, 3)), CubedSphere(0)
    modes = {1: grid, 2: mode, 3: grid}
    whole = pad(x, {1: (2, 1), 2: (0, 3), 3: 1}, modes)
    assert_close(pad(asarray(x), {1: (2, 1), 2: (-3, 3), 3: 1}, modes), whole[:, :, 3:])
