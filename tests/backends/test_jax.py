"""JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from effort import examples
from hypothesis import given
from jax.test_util import check_grads
from jobs import LINEAR, distinct, jobs
from libraries import assert_close, assert_same

from anypad import (
    Constant,
    Dirichlet,
    LinearRamp,
    Neumann,
    Sides,
    fill_halo,
    pad,
    pad_adjoint,
    pad_batch,
    pad_to,
    unpad,
    window,
)

FUNCTIONS = {
    "pad": lambda x: pad(x, [(5, 1), (-1, 2)], ["reflect", Dirichlet(1)]),
    "constant": lambda x: pad(x, (1, 2), value=3),
    "median": lambda x: pad(x, 1, "median"),
    "pad_adjoint": lambda x: pad_adjoint(x, (0, 2), ["circular", "extrapolate"]),
    "unpad": lambda x: unpad(x, (1, 0)),
    "window": lambda x: window(x, (-2, 3), 3, ["antireflect", "circular"]),
    "pad_to": lambda x: pad_to(x, multiple_of=(3, 8), mode="symmetric")[0],
    "pad_batch": lambda x: pad_batch([x, x[1:], x[:2, :3]], mode="replicate")[0],
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_jit_vmap_and_derivatives(function):
    batch = distinct((2, 4, 5))
    expected = np.stack([function(x) for x in batch])
    assert_close(jax.jit(function)(batch[0]), expected[0])
    assert_close(jax.vmap(function)(jnp.asarray(batch)), expected)
    check_grads(jax.jit(lambda x: jnp.sin(function(x))), (batch[0],), order=2, eps=1e-6)


@examples(0.25)
@given(jobs(LINEAR))
def test_the_gradient_is_the_adjoint_and_the_tangent_is_the_linear_part(job):
    x, upstream = jnp.asarray(job.data()), job.upstream()
    _, pull_back = jax.vjp(lambda x: pad(x, job.widths, job.modes), x)
    assert_close(pull_back(upstream)[0], pad_adjoint(upstream, job.widths, job.modes))
    _, tangent = jax.jvp(lambda x: pad(x, job.widths, job.modes), (x,), (x,))
    assert_close(tangent, job.expected(job.data()) - job.expected(0 * job.data()))


@pytest.mark.parametrize("make", [Constant, Dirichlet, Neumann, LinearRamp])
@pytest.mark.parametrize("shape", [(), (3, 1)])
def test_gradients_flow_to_a_fill(make, shape):
    function = jax.jit(lambda x, fill: pad(x, (2, 1), ["circular", make(fill)]))
    check_grads(function, (distinct((3, 4)), distinct(shape)), order=1)


def test_a_fill_alone_may_be_traced():
    assert jax.grad(lambda fill: pad(jnp.ones(2), (1, 2), value=fill).sum())(0.5) == 3
    fills = jax.vmap(lambda fill: pad(jnp.ones(1), (1, 0), value=fill))(jnp.array([4.0, 5.0]))
    assert fills.tolist() == [[4, 1], [5, 1]]
    with pytest.raises(ValueError, match="does not fit in int64"):
        jax.jit(lambda fill: pad(jnp.arange(2), 1, value=fill))(0.5)


def test_a_call_remembered_under_jit_holds_no_tracer():
    def function(x):
        return pad(x, {0: (1, 0)}, value=[7, 8])

    with jax.checking_leaks():
        jax.jit(function)(jnp.zeros((1, 2)))
    assert function(jnp.zeros((1, 2))).tolist() == [[7, 8], [0, 0]]


@pytest.mark.parametrize("mode", ["reflect", "circular", "antireflect", "linear_ramp", "mean"])
def test_the_program_does_not_grow_with_the_width(mode):
    def lines(width):
        step = jax.value_and_grad(lambda x: pad(x, width, mode).sum())
        return str(jax.make_jaxpr(step)(jnp.ones(5))).count(" = ")

    assert lines(41) == lines(400_001)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    x = jnp.ones((2, 2), dtype)
    y, pull_back = jax.vjp(lambda x: pad(x, 40, "replicate"), x)
    upstream = jnp.asarray(distinct(y.shape), dtype)
    exact = pad_adjoint(np.asarray(upstream, np.float64), 40, "replicate")
    assert_same(pull_back(upstream)[0], exact.astype(dtype))


def test_a_bfloat16_scalar_as_the_fill():
    lowest = jnp.finfo(jnp.bfloat16).min
    assert pad(jnp.ones(1, jnp.bfloat16), (1, 0), value=lowest).tolist() == [lowest, 1]


def test_explicit_sharding_is_kept():
    def step(x):
        return pad(x, [(9, -1), (1, 1)], ["wrap", Sides("edge", 2)], axes=(1, 2))

    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    values = distinct((4, 2, 3))
    with jax.set_mesh(mesh):
        x = jax.device_put(values, jax.P("batch"))
        y, gradient = step(x), jax.grad(lambda x: step(x).sum())(x)
    assert y.sharding.spec[0] == gradient.sharding.spec[0] == "batch"
    assert_same(y, step(values))
    assert_same(gradient, jax.grad(lambda x: step(x).sum())(values))


def test_single_precision_is_enough():
    with jax.enable_x64(False):
        assert pad(jnp.array([2], "uint8"), (3, 0), LinearRamp(8)).tolist() == [8, 6, 4, 2]
        assert pad(jnp.array([2.0, 4.0]), 1, "linear_ramp").tolist() == [0, 2, 4, 0]


def extremes(dtype, length):
    """Two lines near the ends of an integer dtype's range, and one that spans it."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    random = np.random.default_rng(0)
    ranges = [(low, low + 99), (high - 99, high), (low, high)]
    return np.stack([random.integers(*each, length, dtype, endpoint=True) for each in ranges])


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8", "uint16"])
@pytest.mark.parametrize("mode", ["mean", "median"])
def test_statistics_of_integers_are_exact_in_32_bits(mode, dtype):
    for x in extremes(dtype, 6), extremes(dtype, 70_001):
        with jax.enable_x64(False):
            y = pad(jnp.asarray(x), {1: (1, 2)}, mode)
        assert_same(y, np.pad(x, [(0, 0), (1, 2)], mode))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
@pytest.mark.parametrize("width", [7, 70_001])
def test_ramps_of_integers_are_exact_in_32_bits(dtype, width):
    x, end = extremes(dtype, 2), np.iinfo(dtype).max // 3
    k = np.arange(1, width + 1)
    expected = ((width - k) * x[:, -1:].astype(np.int64) + k * end) // width
    with jax.enable_x64(False):
        y = jax.vmap(lambda line: pad(line, (0, width), LinearRamp(end)))(jnp.asarray(x))
    assert_same(np.asarray(y)[:, 2:], expected.astype(dtype))


def test_an_exported_mean_of_integers_is_exact_in_32_bits():
    with jax.enable_x64(False):
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("3, n"), np.int32)
        exported = jax.export.export(jax.jit(lambda x: pad(x, {1: 1}, "mean")))(shape)
        x = extremes("int32", 6)
        assert_same(exported.call(x), np.pad(x, [(0, 0), (1, 1)], "mean"))


def test_random_keys_are_copied():
    keys = jax.random.split(jax.random.key(0), 2)
    assert (pad(keys, (1, 0), "circular") == keys[np.array([1, 0, 1])]).all()
    with pytest.raises(TypeError, match="no constants"):
        pad(keys, 1)


def test_export_with_a_symbolic_batch():
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 3"), np.float64)
    exported = jax.export.export(jax.jit(lambda x: pad(x, {1: 4}, "reflect")))(shape)
    x = distinct((2, 3))
    assert_same(exported.call(x), pad(x, {1: 4}, "reflect"))


def test_the_result_outlives_a_donated_input():
    x = jnp.arange(3.0)
    y = pad(x, 0)
    x.delete()
    assert y.tolist() == [0, 1, 2]


def test_nothing_is_written_in_place():
    with pytest.raises(TypeError, match="written in place"):
        fill_halo(jnp.ones(3), 1)
    with pytest.raises(TypeError, match="written in place"):
        pad(jnp.ones(1), 1, out=jnp.ones(3))
