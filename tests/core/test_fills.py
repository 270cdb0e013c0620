"""Arrays as fills, masked arrays and other subclasses."""

import numpy as np
import pytest
import torch
from jobs import distinct
from libraries import assert_close, assert_same

from anypad import Constant, Dirichlet, LinearRamp, Neumann, Sides, fill_halo, pad, pad_batch

WITH_FILLS = [Constant, Dirichlet, Neumann, LinearRamp]


def test_a_colour(asarray):
    image = distinct((2, 3, 3), dtype="uint8")
    expected = np.full((4, 5, 3), [255, 0, 9], "uint8")
    expected[1:-1, 1:-1] = image
    own = asarray([[[255, 0, 9]]])[0, 0, :]
    for colour in ([255, 0, 9], (255, 0, 9), np.array([255.0, 0, 9]), own):
        assert_same(pad(asarray(image), 1, value=colour, axes=(0, 1)), expected)


@pytest.mark.parametrize("make", WITH_FILLS)
@pytest.mark.parametrize(("first", "corners"), [("circular", "wrap"), ("replicate", "edge")])
def test_a_wall_profile_gives_each_line_its_own_fill(asarray, make, first, corners):
    x, profile = distinct((4, 3)), distinct((4, 1), 1)
    lines = pad(x, {0: (2, 1)}, first)
    fills = np.pad(profile[:, 0], (2, 1), corners)
    expected = [pad(line, (1, 2), make(fill)) for line, fill in zip(lines, fills, strict=True)]
    padded = pad(asarray(x), [(2, 1), (1, 2)], [first, make(asarray(profile))])
    assert_close(padded, np.array(expected))


@pytest.mark.parametrize("make", [Constant, LinearRamp])
def test_a_profile_that_is_not_a_walls_repeats_its_edge_past_a_mirror(asarray, make):
    x, profile = distinct((4, 3)), distinct((4, 1), 1)
    expected = pad(x, 2, ["reflect", make(pad(profile, {0: 2}, "replicate"))])
    assert_close(pad(asarray(x), 2, ["reflect", make(profile)]), expected)


def test_a_profile_of_the_padded_length_gives_exact_corners(asarray):
    h = 0.25
    y, x = np.meshgrid((np.arange(-1, 5) + 0.5) * h, (np.arange(-1, 9) + 0.5) * h, indexing="ij")
    field, inner = 1 + y + 2 * x, x[:1, 1:-1]
    rows = Sides(*[Dirichlet(asarray(1 + wall + 2 * inner)) for wall in (0, 1)])
    columns = Sides(*[Dirichlet(asarray(1 + y[:, :1] + 2 * wall)) for wall in (0, 2)])
    assert_close(pad(asarray(field[1:-1, 1:-1]), 1, [rows, columns]), field)


def test_a_constant_may_have_a_value_for_each_layer(asarray):
    found = pad(asarray([3.0, 5.0, 9.0]), (2, 0), value=np.array([7.0, 8.0]))
    assert_same(found, np.array([7.0, 8, 3, 5, 9]))
    x, layers = distinct((2, 3)), distinct((2, 2), 1)
    assert_same(pad(asarray(x), {1: 2}, value=asarray(layers)), np.hstack([layers, x, layers]))
    with pytest.raises(ValueError, match="along axis 1 must be 1 or 3"):
        pad(asarray(x), {1: (2, 3)}, value=layers)
    with pytest.raises(ValueError, match="along axis 1 must be 1$"):
        pad(asarray(x), {1: 2}, Dirichlet(layers))


@pytest.mark.parametrize("make", WITH_FILLS)
def test_a_fill_broadcasts_from_the_last_axis(asarray, make):
    x, profile = distinct((2, 4, 3)), distinct((4, 1), 1)
    expected = pad(x, 1, ["circular", "reflect", make(profile[None])])
    assert_close(pad(asarray(x), 1, ["circular", "reflect", make(profile)]), expected)


@pytest.mark.parametrize("make", WITH_FILLS)
@pytest.mark.parametrize("first", ["circular", "reflect", "extrapolate"])
@pytest.mark.parametrize("rows", [(-1, 2), (3, -5), (-5, 3)])
def test_a_profile_is_cropped_with_the_data(asarray, make, first, rows):
    x, profile = distinct((4, 3)), distinct((4, 1), 1)
    whole = pad(x, [(3, 3), (1, 2)], [first, make(profile)])
    found = pad(asarray(x), [rows, (1, 2)], [first, make(asarray(profile))])
    assert_close(found, whole[3 - rows[0] : 7 + rows[1]])


def test_a_later_axis_pads_the_profile_too(asarray):
    x, profile = distinct((2, 3)), distinct((1, 3), 1)
    padded = pad(asarray(x), 1, [Constant(profile), "reflect"])
    assert_same(padded, np.pad(np.vstack([profile, x, profile]), [(0, 0), (1, 1)], "reflect"))


def test_an_empty_profile(asarray):
    assert pad(asarray(np.ones((0, 2))), {1: 1}, value=np.ones((0, 1))).shape == (0, 4)


def test_a_changed_fill_is_seen_by_the_next_call(mutable):
    grid, wall = mutable(np.zeros((3, 2))), mutable([[1.0, 2.0]])
    mode = Dirichlet(wall)
    for _ in range(2):
        wall += 1
        assert_same(fill_halo(grid, {0: 1}, mode)[0], 2 * wall[0])


@pytest.mark.parametrize("make", WITH_FILLS)
@pytest.mark.parametrize("shape", [(), (3, 1)])
def test_gradients_flow_to_a_fill(make, shape):
    x, fill = (torch.tensor(distinct(s), requires_grad=True) for s in [(3, 4), shape])
    assert torch.autograd.gradcheck(
        lambda x, fill: pad(x, (2, 1), ["circular", make(fill)]), (x, fill), check_forward_ad=True
    )


def test_a_fill_of_another_library_or_device_is_refused():
    with pytest.raises(TypeError, match="same library"):
        pad(np.ones(2), 1, value=torch.ones(1))
    with pytest.raises(ValueError, match="Move it"):
        pad(torch.ones(2), 1, value=torch.ones(1, device="meta"))


MASKED = np.ma.array([1.0, 2.0, 3.0], mask=[True, False, False], fill_value=-1)


def test_a_mask_is_padded_with_its_data():
    padded = pad(MASKED, 2, Sides(7, "circular"))
    assert padded.tolist() == [7, 7, None, 2, 3, None, 2]
    assert padded.fill_value == -1
    buffer = np.ma.array([0, 1, 2, 0], mask=[True, True, False, False])
    assert fill_halo(buffer, 1, "circular").tolist() == [2, None, 2, None]
    assert pad(MASKED, (0, 1), "wrap", out=np.ma.zeros(4)).tolist() == [None, 2, 3, None]
    assert pad_batch([MASKED, MASKED[:1]])[0].tolist() == [[None, 2, 3], [None, 0, 0]]


def test_subclasses_keep_their_type():
    class Array(np.ndarray):
        pass

    class Tensor(torch.Tensor):
        pass

    for x in (np.arange(3).view(Array), torch.arange(3).as_subclass(Tensor)):
        padded = pad(x, 1, "reflect")
        assert (type(padded), padded.tolist()) == (type(x), [1, 0, 1, 2, 1])
