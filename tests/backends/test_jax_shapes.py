"""JAX programs on sharded arrays, and at sizes that they were not traced with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from effort import examples
from hypothesis import given
from jobs import EVERY, LINEAR, distinct, jobs
from libraries import assert_close, assert_same

from anypad import (
    Circular,
    Dirichlet,
    Pole,
    Reflect,
    Sides,
    Statistic,
    pad,
    pad_adjoint,
    pad_batch,
    pad_to,
    unpad,
)

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


def gradient_of(function):
    return jax.grad(lambda x: (function(x) ** 2).sum())


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("edge", [0, 2, 4, 6, 8, 10, 12, 28]),
        ("symmetric", [0, 2, 4, 6, 8, 10, 12, 28]),
        ("reflect", [0, 4, 4, 6, 8, 10, 24, 14]),
    ],
)
def test_a_gradient_over_four_devices(mode, expected):
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (AUTO,))):
        x = jax.device_put(jnp.arange(8.0), jax.P("i"))
        assert jax.jit(gradient_of(lambda x: pad(x, 1, mode)))(x).tolist() == expected


def test_an_adjoint_where_there_is_one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    y, widths, modes = distinct((13, 17)), [(5, 2), (1, 3)], ["reflect", Sides("edge", "wrap")]
    assert_close(pad_adjoint(jnp.asarray(y), widths, modes), pad_adjoint(y, widths, modes))


@examples(0.4)
@given(
    jobs(LINEAR, ranks=(1, 2), sizes=(1, 3), widths=(-1, 5))
    | jobs(EVERY, ranks=(1, 2), sizes=(1, 3))
)
def test_any_job_on_a_sharded_array(job):
    mesh = (4,) if len(job.shape) == 1 else (2, 2)
    names = ("i", "j")[: len(mesh)]
    values = distinct([4 * n for n in job.shape], job.seed)

    def step(x):
        y, pull_back = jax.vjp(lambda x: pad(x, job.widths, job.modes), x)
        return y, pull_back(y)[0]

    with jax.set_mesh(jax.make_mesh(mesh, names, (AUTO,) * len(mesh))):
        found = jax.jit(step)(jax.device_put(values, jax.P(*names)))
    assert_close(found[0], pad(values, job.widths, job.modes))
    assert_close(found[1], jax.jit(step)(values)[1])


@pytest.mark.parametrize("widths", [1, (4, 0), (3, 1), [(1, 1), (0, 2)]])
def test_constant_padding_of_an_explicitly_sharded_axis(widths):
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (EXPLICIT,) * 2)):
        x = jax.device_put(distinct((4, 6)), jax.P("i", "j"))
        for wrap in (lambda function: function, jax.jit, gradient_of):
            ours = wrap(lambda x: pad(x, widths, value=3))(x)
            theirs = wrap(lambda x: jnp.pad(x, widths, constant_values=3))(x)
            assert ours.sharding == theirs.sharding
            assert_same(ours, theirs)


@pytest.mark.parametrize("mode", ["wrap", "reflect", "edge", "antireflect"])
def test_other_modes_on_an_explicitly_sharded_axis_point_to_map_overlap(mode):
    with jax.set_mesh(jax.make_mesh((4,), ("i",), (EXPLICIT,))):
        x = jax.device_put(distinct((8, 6)), jax.P("i"))
        for wrap in (lambda function: function, jax.jit, gradient_of):
            with pytest.raises(ValueError, match=r"explicit sharding\. anypad\.map_overlap"):
                wrap(lambda x: pad(x, 2, mode))(x)


def round_trip(x):
    y, widths = pad_to(x, multiple_of=4, axes=-1, side="both", mode="wrap")
    return unpad(jnp.cumsum(y, -1), widths)


def batch(x):
    padded, mask = pad_batch([x, x[:, 1:]], axes=1, mode="edge")
    return padded + 10 * mask


FUNCTIONS = {
    "constant": lambda x: pad(x, (2, 1), value=3),
    "copies": lambda x: pad(x, [(1, 0), (7, 5)], ["edge", Sides("wrap", "reflect")]),
    "crop": lambda x: pad(x, {1: (-1, 4)}, "symmetric"),
    "sums": lambda x: pad(
        x, [(5, 1), (4, 2)], [Sides("antisymmetric", Dirichlet(1)), "antireflect"]
    ),
    "statistics": lambda x: pad(x, 2, ["linear_ramp", Sides(Statistic("mean", 4), "median")]),
    "adjoint": lambda x: pad_adjoint(pad(x, 5, 1), 5, ["mean", Sides("reflect", "wrap")]),
    "gradient": gradient_of(lambda x: pad(x, (5, 2), ["edge", "reflect"])),
    "pole": lambda x: pad(jnp.tile(x, 2), 1, [Pole(1), "wrap"]),
    "factors": lambda x: pad(x, (5, 3), [Circular(0.9, 1), Reflect(-jnp.ones((1, 1)))]),
    "pad_to": lambda x: pad_to(x, 12, axes=1, mode="reflect")[0],
    "two constants": lambda x: pad_to(x, 12, axes=1, side="both", mode=Sides(1, 2))[0],
    "round trip": round_trip,
    "batch": batch,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_an_exported_function_follows_the_size(function):
    shape = jax.export.symbolic_shape("m, n", constraints=["n >= 2", "n <= 12"])
    exported = jax.export.export(jax.jit(function))(jax.ShapeDtypeStruct(shape, np.float64))
    for x in (distinct((1, 2)), distinct((3, 4)), distinct((6, 11))):
        assert_close(exported.call(x), jax.jit(function)(x))


def test_an_export_that_might_not_fit_its_mode_is_refused():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float64)
    for function in (lambda x: pad(x, 2, Dirichlet(0)), lambda x: pad_to(x, 8)[0]):
        with pytest.raises(Exception, match="comparison .* is inconclusive"):
            jax.export.export(jax.jit(function))(shape)
