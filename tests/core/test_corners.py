"""Corners: a wall's profile continues into them as its field does, and many may be cropped."""

import itertools

import jax
import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from jobs import EVERY, WALLS, chunked, distinct, jobs, to_mode
from libraries import assert_close

from anypad import (
    Circular,
    Dirichlet,
    Neumann,
    Pole,
    Robin,
    Sides,
    Symmetric,
    fill_halo,
    map_overlap,
    pad,
    pad_adjoint,
    window,
)
from anypad._api.explaining import steps_of

# Each kind of wall with a given fill, and how much that fill rises with the field.
WITH_FILL = {
    "dirichlet": (lambda fill: ("dirichlet", fill, False), 1),
    "neumann": (lambda fill: ("neumann", fill, 0.5, False), 0),
    "robin": (lambda fill: ("robin", 2, 3, fill, 0.5, True), 2),
}


def continuing(side, axis, profile, rise):
    """The side that continues a profile past a side of the field."""
    name, *arguments = side
    others = {"pole": arguments[:1], "fold": arguments[:1], "grid": range(profile.ndim)}
    is_flat = all(profile.shape[each] == 1 for each in (axis, *others.get(name, ())))
    if is_flat or name in ("constant", "linear_ramp", *reference.STATISTICS):
        return ("replicate",)
    if name == "bloch":
        return name, arguments[0], arguments[1] * rise, arguments[2]
    if name == "grid" and arguments[2] != "blend":
        return name, *arguments[:2], arguments[2] * rise, arguments[3]
    if name == "fitted":
        return "polynomial", min(arguments[0], profile.shape[axis] - 1)
    if name == "linear":
        return name, arguments[0], arguments[1] * rise
    return ("extrapolate",) if name in WALLS else side


@st.composite
def walled_jobs(draw):
    """A job of any modes with a last axis between walls, and what it should give."""
    job, (wall, rise) = (
        draw(jobs(EVERY, ranks=(1, 3), sizes=(1, 4))),
        draw(st.sampled_from([*WITH_FILL.values()])),
    )
    may_be_flat = [sides[0][0] != "grid" for sides in job.sides]
    lengths = [1 if all(may_be_flat) and draw(st.integers(0, 3)) == 3 else n for n in job.shape]
    x, profile = distinct((*job.shape, 3), job.seed), distinct((*lengths, 1), job.seed + 1)
    sides = [[continuing(s, a, profile, rise) for s in pair] for a, pair in enumerate(job.sides)]
    widths, last = [*job.widths, (0, 0)], [("replicate",)] * 2
    lines = reference.pad(x, widths, [*job.sides, last])
    fills = reference.pad(np.broadcast_to(profile, (*job.shape, 1)), widths, [*sides, last])
    expected = np.empty((*lines.shape[:-1], 6))
    for index in np.ndindex(lines.shape[:-1]):
        expected[index] = reference.pad(lines[index], [(1, 2)], [[wall(fills[index][0])] * 2])
    return x, [*job.widths, (1, 2)], [*job.modes, to_mode(wall(profile))], expected


@given(walled_jobs(), st.data())
def test_a_profile_follows_any_earlier_modes(case, data):
    x, widths, modes, expected = case
    for _ in range(2):  # The second call finds its plan.
        assert_close(pad(x, widths, modes), expected)
    assert_close(pad(torch.tensor(x).as_subclass(Traced), widths, modes), expected)
    assert_close(pad(data.draw(chunked(x)), widths, modes), expected)
    if np.min(widths) >= 0:
        inside = tuple(slice(a, a + n) for (a, _), n in zip(widths, x.shape, strict=True))
        grid = np.zeros_like(expected)
        grid[inside] = x
        assert_close(fill_halo(grid, widths, modes), expected)
        corner = tuple(slice(n) for n in x.shape)

        def shifted(block):
            return block[tuple(slice(n - sum(w)) for n, w in zip(block.shape, widths, strict=True))]

        found = map_overlap(shifted, data.draw(chunked(x)), widths, modes, trim=False)
        assert_close(found, expected[corner])


class Traced(torch.Tensor):
    """A subclass is padded by concatenation, as it is under a tracer."""


def test_a_pressure_drop_beside_a_wall(asarray, engine):
    p = -3 * (np.arange(4.0) + 0.5)[:, None] * np.ones(4)
    padded = pad(asarray(p), 1, [Circular(offset=-12), Dirichlet(asarray(p[:, :1]))])
    assert_close(padded, -3 * (np.arange(-1.0, 5) + 0.5)[:, None] * np.ones(6))


def walls_of(kind, field, slopes, points, axis, on_grid):
    """Both walls of an axis of the unit box, with the exact profiles of `field`."""
    h, sides = np.ptp(points[axis].flat[:2]), []
    for end in (0, 1):
        at = [*points[:axis], np.full((1,) * len(points), float(end)), *points[axis + 1 :]]
        value, slope = np.broadcast_arrays(field(*at), slopes[axis](*at))
        sides.append(
            {
                "dirichlet": Dirichlet(value, on_grid=on_grid),
                "neumann": Neumann(slope, h, on_grid=on_grid),
                "robin": Robin(2, 0.5, 2 * value + (end - 0.5) * slope, h, on_grid=on_grid),
            }[kind]
        )
    return Sides(*sides)


def grid(n, rank, on_grid, ghosts=0):
    line = (np.arange(-ghosts, n + on_grid + ghosts) + 0.5 * (not on_grid)) / n
    return np.meshgrid(*[line] * rank, indexing="ij", sparse=True)


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("kinds", [*itertools.product([*WALLS, "circular"], WALLS, WALLS)], ids=str)
def test_a_linear_field_is_exact_in_every_corner(kinds, on_grid):
    def field(z, y, x):
        return 1 - z + 2 * y + 3 * x

    points, slopes = grid(4, 3, on_grid), [lambda *_, s=s: s for s in (-1.0, 2.0, 3.0)]
    modes = [
        Circular(offset=-1, on_grid=on_grid)
        if kind == "circular"
        else walls_of(kind, field, slopes, points, axis, on_grid)
        for axis, kind in enumerate(kinds)
    ]
    assert_close(pad(field(*points), 2, modes), field(*grid(4, 3, on_grid, 2)))


def corner_error(n, a, b, *, degree=None, ghosts=0):
    """Of a linear field beside Robin walls, whose arrays cover `ghosts` rows of the corners."""

    def field(y, x):
        return 1 + 2 * y + 3 * x

    (y, x), (rows, _) = grid(n, 2, False), grid(n, 2, False, ghosts)
    first = [Dirichlet(field(end, x), degree=degree) for end in (0, 1)]
    second = [
        Robin(a(rows), b(rows), a(rows) * field(rows, end) + b(rows) * slope, 1 / n)
        for end, slope in [(0, -3), (1, 3)]
    ]
    padded = pad(field(y, x), 1, [Sides(*first), Sides(*second)])
    return np.abs(padded - field(*grid(n, 2, False, 1))).max()


def wavy(y):
    return 2 + np.sin(5 * y)


def test_coefficients_of_the_padded_length_give_exact_corners():
    assert corner_error(8, wavy, np.exp, ghosts=1) < 1e-13


def test_linear_coefficients_give_exact_corners_beside_a_wall_of_degree_two():
    assert corner_error(8, lambda y: 1 + y, lambda y: 3 - y, degree=2) < 1e-13


def test_coefficients_that_repeat_their_edge_give_corners_of_second_order():
    assert corner_error(32, wavy, np.exp) < corner_error(16, wavy, np.exp) / 3.5


def smooth(y, x):
    return np.exp(y + x / 2) + np.sin(2 * y - x)


SLOPES = [
    lambda y, x: np.exp(y + x / 2) + 2 * np.cos(2 * y - x),
    lambda y, x: np.exp(y + x / 2) / 2 - np.cos(2 * y - x),
]


def errors(kinds, n, on_grid):
    """The mean error of u_xy, and the largest of a solution of u - u_xx - u_yy - u_xy = f."""
    y, x = points = grid(n, 2, on_grid)
    modes = [walls_of(kind, smooth, SLOPES, points, a, on_grid) for a, kind in enumerate(kinds)]

    def mixed(v):
        return (v[..., 2:, 2:] - v[..., 2:, :-2] - v[..., :-2, 2:] + v[..., :-2, :-2]) * n * n / 4

    def apply(u):
        v = pad(u, 1, modes, axes=(-2, -1))
        second = np.diff(v[..., 1:-1], 2, axis=-2) + np.diff(v[..., 1:-1, :], 2, axis=-1)
        return u - second * n * n - mixed(v)

    growth, wave, exact = np.exp(y + x / 2), np.sin(2 * y - x), smooth(y, x)
    shift, units = apply(0 * exact), np.eye(exact.size).reshape(-1, *exact.shape)
    matrix = (apply(units) - shift).reshape(exact.size, -1).T
    u = np.linalg.solve(matrix, (4 * wave - 0.75 * growth - shift).ravel())
    mixed_error = mixed(pad(exact, 1, modes)) - (growth / 2 + 2 * wave)
    return np.abs(mixed_error).mean(), np.abs(u - exact.ravel()).max()


@pytest.mark.parametrize("on_grid", [False, True])
@pytest.mark.parametrize("kinds", [*itertools.product(WALLS, WALLS)], ids=str)
def test_a_mixed_derivative_converges_at_second_order(kinds, on_grid):
    orders = np.log2(np.divide(errors(kinds, 16, on_grid), errors(kinds, 32, on_grid)))
    assert orders.min() > 1.8


@pytest.mark.parametrize("wall", [Dirichlet, Neumann, lambda fill: Robin(2, 3, fill)])
def test_an_operand_for_each_channel_is_each_channel_alone(asarray, wall):
    x, profile = distinct((2, 4, 3)), distinct((4, 1), 1)
    factors, offsets = distinct((2, 1, 1), 2), distinct((2, 1, 1), 3)
    expected = [
        pad(each, 2, [Circular(factor.item(), offset.item()), wall(profile)])
        for each, factor, offset in zip(x, factors, offsets, strict=True)
    ]
    found = pad(asarray(x), 2, [Circular(factors, offsets), wall(profile)], axes=(1, 2))
    assert_close(found, np.array(expected))


def test_an_offset_that_varies_is_taken_next_to_the_wall(asarray):
    x, offset = distinct((3, 4)), distinct((1, 4), 1)
    walls = Sides(Dirichlet(x[:, :1]), Dirichlet(x[:, -1:]))
    expected = pad(x, 1, [Circular(offset=offset), "replicate"])
    assert_close(pad(asarray(x), 1, [Circular(offset=offset), walls]), expected)


@pytest.mark.parametrize("cornered", [0, 1])
def test_a_profile_may_have_the_corners_of_one_axis_only(asarray, cornered):
    x, signs = distinct((2, 4, 3)), [[[1], [-1], [-1], [1]]] if cornered else [[[1]], [[-1]]]
    modes = ["circular", Symmetric(signs)][:: 1 - 2 * cornered]
    profile = pad(x[..., :1], {cornered: 1}, "circular")
    expected = pad(x, 1, [*modes, "replicate"])[..., :-1]
    assert_close(pad(asarray(x), [1, (1, 1), (1, 0)], [*modes, Dirichlet(profile)]), expected)


def test_a_number_holds_all_along_its_wall():
    x, first = distinct((4, 3)), Circular(-1, 5)
    assert_close(pad(x, 1, [first, Dirichlet(2)]), pad(pad(x, {0: 1}, first), {1: 1}, Dirichlet(2)))


def test_a_surface_continues_over_the_pole():
    x, globe = distinct((4, 6, 3)), [Pole(1, sign=-1), "circular"]
    found = pad(x, [2, (2, 2), (1, 0)], [*globe, Dirichlet(x[..., :1])])
    assert_close(found, pad(x, [2, (2, 2), (1, 0)], [*globe, "replicate"]))


def test_gradients_reach_the_offset_and_the_factor_through_the_corner():
    def padded(x, factor, offset, profile):
        return pad(x, 2, [Circular(factor, offset), Robin(2, 3, profile)])

    arrays = [distinct(shape, seed) for seed, shape in enumerate([(3, 3), (), (1, 3), (3, 1)])]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    assert torch.autograd.gradcheck(padded, leaves, check_forward_ad=True)
    expected = torch.autograd.functional.jacobian(padded, tuple(leaves))[2]
    assert_close(jax.jacrev(padded, 2)(*map(jax.numpy.asarray, arrays)), expected)


@pytest.mark.parametrize("mode", ["extrapolate", "antireflect", "mean", Circular(-1), Dirichlet(1)])
@pytest.mark.parametrize("widths", [(1, -1), (-1, 1), (2, -2), (2, -3)])
def test_the_steps_of_a_crop_do_not_double_with_each_axis(mode, widths):
    counts = [len(steps_of(np.ones((2,) * n), widths, mode).splitlines()) for n in (6, 12)]
    assert counts[1] <= 8 * counts[0]


@given(jobs([name for name in EVERY if name != "grid"], ranks=(4, 5), sizes=(2, 3), widths=(-2, 2)))
def test_a_job_that_crops_many_axes(job):
    x, y = job.data(), job.upstream()
    for convert in (np.asarray, lambda array: torch.tensor(array).as_subclass(Traced)):
        assert_close(pad(convert(x), job.widths, job.modes), job.expected(x))
        if not {"median", "minimum", "maximum"} & {s[0] for pair in job.sides for s in pair}:
            back = np.asarray(pad_adjoint(convert(y), job.widths, job.modes))
            assert_close(np.vdot(back, x), np.vdot(y, job.expected(x) - job.expected(0 * x)))


@pytest.mark.parametrize("periods", [2**24 + 1, 2**53 + 1, 2**53 + 2, -(2**59) - 1])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_sign_is_exact_at_any_distance(asarray, periods, dtype):
    x, sign = np.arange(1, 6, dtype=dtype), (-1) ** (periods % 2)
    for mode in (Circular(-1), Circular(-1.0), Circular(np.array([-1.0]).reshape(()))):
        assert_close(window(asarray(x), 5 * periods, 2, mode), sign * x[:2])
    for mode in (Symmetric(-1), "antisymmetric"):
        assert_close(window(asarray(x), 5 * periods, 2, mode), sign * x[::sign][:2])


@pytest.mark.slow
def test_a_traced_profile_follows_new_sizes():
    class Padded(torch.nn.Module):
        def forward(self, x):
            walls = Robin(2, 3, x[:1, :, :] * 2), Dirichlet(x[:, :, :1].square())
            return pad(x, 2, [walls[0], Circular(-1, x[:, :1] + 1), walls[1]])

    model, x, other = Padded(), torch.tensor(distinct((4, 5, 6))), torch.tensor(distinct((7, 4, 5)))
    sizes = {"x": dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)}
    exported = torch.export.export(model, (x,), dynamic_shapes=sizes).module()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_close(exported(other), model(other))
    assert_close(compiled(other), model(other))


@pytest.mark.slow
def test_a_compiled_wall_whose_coefficient_turns_out_zero():
    def padded(x, a):
        return pad(x, 1, Robin(a, 2.0, 1.0), axes=(1, 2))

    compiled = torch.compile(padded, fullgraph=True, backend="eager")
    x = torch.tensor(distinct((2, 130, 130)))
    for a in (1.0, 2.0, 0.0, 3.0):
        assert_close(compiled(x, a), padded(x, a))


def test_a_trace_of_a_profile_refuses_one_of_length_one():
    def padded(x, profile):
        return pad(x, 1, [Circular(-1), Dirichlet(profile)])

    traced, x = torch.jit.trace(padded, (torch.ones(4, 3), torch.ones(4, 1))), torch.rand(5, 3)
    assert_close(traced(x, x[:, :1]), padded(x, x[:, :1]))
    with pytest.raises(RuntimeError, match="index"):
        traced(x, torch.ones(1, 1))
