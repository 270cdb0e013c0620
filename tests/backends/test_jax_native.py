"""Jitted programs call the native engine where that is safe, and nowhere else."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from jax.experimental import jet
from jax.test_util import check_grads
from jobs import COPYING, EVERY, LINEAR, distinct, jobs
from libraries import assert_close, assert_same

from anypad import Constant, Dirichlet, Pole, pad, pad_adjoint
from anypad._backends.jax import primitives

LARGE = distinct((4, 96, 96))
MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(primitives, "MIN_CELLS", 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


def native_calls(function, *arguments):
    return jax.jit(function).lower(*arguments).as_text().count("custom_call @anypad")


def wrap(x):
    return pad(x, [(2, 1)] * 2, ["reflect", "circular"], axes=(-2, -1))


def gradient_of(function):
    return jax.grad(lambda x: jnp.sin(function(x)).sum())


def expected_gradient(x):
    return pad_adjoint(np.cos(wrap(x)), [(2, 1)] * 2, ["reflect", "circular"], axes=(-2, -1))


def test_which_jobs_are_native(setting):
    assert native_calls(wrap, LARGE) == 1
    assert native_calls(gradient_of(wrap), LARGE) == 2
    assert native_calls(lambda x: pad(x, 1, Dirichlet(x[0, 0, 0])), LARGE) == 1
    assert native_calls(jax.vmap(wrap), LARGE) == 1  # The batch is large, though no item is.
    assert native_calls(wrap, LARGE[0]) == 0
    assert native_calls(gradient_of(lambda x: pad(x, 1, value=2)), LARGE) == 0
    jax.clear_caches()
    setting("engine", "portable")
    assert native_calls(wrap, LARGE) == 0
    jax.clear_caches()


@examples(0.5)
@given(jobs(EVERY, ranks=(1, 4)), jobs(LINEAR, ranks=(1, 3)))
def test_any_job_and_adjoint(any_size, job, linear):
    assert_close(pad(jnp.asarray(job.data()), job.widths, job.modes), job.expected(job.data()))
    y, arguments = linear.upstream(), (linear.widths, linear.modes)
    assert_close(pad_adjoint(jnp.asarray(y), *arguments), pad_adjoint(y, *arguments))


@examples(0.3)
@given(
    jobs(COPYING, ranks=(1, 3), sizes=(1, 5)),
    st.sampled_from(["uint8", "int16", "float16", jnp.bfloat16, "complex128"]),
)
def test_any_dtype(any_size, job, dtype):
    x = job.data("uint8")
    y = pad(jnp.asarray(x).astype(dtype), job.widths, job.modes)
    assert_same(y, job.expected(x).astype(dtype))


@pytest.mark.parametrize("dtype", [bool, jnp.int4, jnp.float8_e4m3fn])
def test_narrow_dtypes(dtype):
    x = (LARGE > 0).astype(dtype)
    assert_same(wrap(jnp.asarray(x)), wrap(LARGE > 0).astype(dtype))


@examples(0.25)
@given(jobs(LINEAR, ranks=(1, 3), sizes=(1, 5)), st.data())
def test_vmap_along_any_axis(any_size, job, data):
    axis, items = data.draw(st.integers(0, len(job.shape))), [job.data(), job.data() ** 2]
    batched = jax.vmap(lambda x: pad(x, job.widths, job.modes), axis)
    assert_close(batched(jnp.stack(items, axis)), np.stack([*map(job.expected, items)]))


@pytest.mark.parametrize("make", [Constant, Dirichlet])
@pytest.mark.parametrize("in_axes", [(0, 0), (0, None), (None, 0)])
def test_vmap_over_fills(any_size, make, in_axes):
    def function(x, fill):
        return pad(x, 1, [Pole(1), "circular", make(fill)])

    batches = distinct((2, 3, 4, 5)), distinct((2, 3, 4, 1), 1)
    items = [
        [b[i if a == 0 else 0] for b, a in zip(batches, in_axes, strict=True)] for i in range(2)
    ]
    given = [jnp.asarray(b if a == 0 else b[0]) for b, a in zip(batches, in_axes, strict=True)]
    assert_close(jax.vmap(function, in_axes)(*given), np.stack([function(*i) for i in items]))


@pytest.mark.slow
def test_higher_derivatives(any_size):
    def function(x):
        return jnp.sin(pad(x, 2, ["reflect", Dirichlet(3)]))

    x = jnp.asarray(distinct((3, 4)))
    check_grads(function, (x,), order=3, eps=1e-5)
    adjoint = functools.partial(pad_adjoint, widths={1: 1}, mode="reflect")
    assert_close(jet.jet(adjoint, (x,), [[x**2]])[1][0], adjoint(x**2))


def test_loops_checkpoints_and_no_jit():
    def steps(x):
        return jax.lax.scan(lambda x, _: (wrap(x)[:, 1:-2, 3:], None), x, length=3)[0]

    expected = LARGE
    for _ in range(3):
        expected = wrap(expected)[:, 1:-2, 3:]
    assert native_calls(steps, LARGE) == 1
    assert_same(jax.jit(steps, donate_argnums=0)(jnp.array(LARGE)), expected)
    assert_close(gradient_of(jax.checkpoint(wrap))(LARGE), expected_gradient(LARGE))
    with jax.disable_jit():
        assert_close(gradient_of(wrap)(LARGE), expected_gradient(LARGE))


def test_operands_that_xla_would_lay_out_otherwise():
    assert_same(jax.jit(lambda x: wrap(x.transpose(0, 2, 1)).T)(LARGE), wrap(LARGE.mT).T)


@pytest.mark.parametrize("spec", [jax.P("a"), jax.P(None, "a", "b")])
def test_a_sharded_array_is_left_to_xla(spec):
    x = jax.device_put(LARGE, jax.NamedSharding(MESH, spec))
    assert native_calls(gradient_of(wrap), x) == 0
    assert_close(jax.jit(gradient_of(wrap))(x), expected_gradient(LARGE))


@pytest.mark.parametrize(("manual", "calls"), [({"a", "b"}, 2), ({"a"}, 0)])
def test_each_device_pads_its_own_shard(any_size, manual, calls):
    specs = {"in_specs": jax.P("a"), "out_specs": jax.P("a")}
    step = gradient_of(jax.shard_map(wrap, mesh=MESH, axis_names=manual, **specs))
    assert native_calls(step, LARGE) == calls
    assert_close(jax.jit(step)(LARGE), expected_gradient(LARGE))


def test_a_fill_that_differs_between_shards(any_size):
    def function(x, fill):
        return pad(x, 1, ["wrap", Dirichlet(fill[0])])

    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
    x, fills = distinct((2, 3)), np.array([[1.0], [2.0]])
    found = jax.jit(jax.shard_map(function, mesh=MESH, **specs))(x, fills[:, 0])
    assert_close(found, np.concatenate([function(x, fill) for fill in fills]))


@pytest.mark.parametrize("platforms", [["cpu"], ["cpu", "cuda", "tpu"]])
def test_an_export_holds_only_operations_of_jax(platforms):
    jitted = jax.jit(wrap)
    assert_same(jitted(LARGE), wrap(LARGE))  # What it has compiled must not be used again.
    exported = jax.export.export(jitted, platforms=platforms)(LARGE)
    for each in (exported, exported.vjp()):
        assert "custom_call" not in each.mlir_module()
    assert_close(gradient_of(exported.call)(LARGE), expected_gradient(LARGE))


def test_other_platforms_get_operations_of_jax():
    lowered = jax.jit(wrap).trace(LARGE).lower(lowering_platforms=("cuda",))
    assert "custom_call" not in lowered.as_text()


@pytest.mark.slow
def test_a_program_from_the_persistent_cache(tmp_path):
    script = (
        "import anypad, jax, numpy as np; x = np.arange(1e5, dtype='f4')\n"
        "assert (jax.jit(lambda x: anypad.pad(x, 3, 'wrap'))(x) == np.pad(x, 3, 'wrap')).all()"
    )
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    cache |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    listings = []
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], env=os.environ | cache, check=True)
        listings.append(sorted(tmp_path.iterdir()))
    assert listings[0] == listings[1] != []
