"""Modes pass through JAX's transformations as arguments."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jobs import distinct
from libraries import assert_close

import anypad
from anypad import Circular, Dirichlet, Pole, Robin, Sides, pad

X = distinct((12, 4, 4))
PROFILE, SIGNS = distinct((12, 1, 1), 1), np.resize([1.0, -1], (12, 1, 1))
MODES = [
    (anypad.Constant(PROFILE), 1),
    (anypad.LinearRamp(PROFILE), 1),
    (anypad.Statistic("mean", 2), 0),
    (Dirichlet(PROFILE, on_grid=True), 1),
    (anypad.Neumann(PROFILE, 0.5), 2),
    (Robin(1, 2, PROFILE, 3), 1),
    (Robin(abs(PROFILE), 2.0, PROFILE, 0.5, degree=2), 4),
    (anypad.Linear([[2, -1], [3, -2]], PROFILE), 1),
    (anypad.Extrapolate(2), 0),
    (Circular(), 0),
    (Circular(PROFILE, SIGNS), 2),
    (anypad.Symmetric(SIGNS), 1),
    (anypad.Reflect(-1), 0),
    ([Sides(Pole(-1, sign=SIGNS), anypad.NorthFold(-1, "F", sign=SIGNS)), Circular()], 2),
    (Sides("reflect", Dirichlet(PROFILE)), 1),
    (Sides(9.0, anypad.Symmetric(SIGNS.tolist())), 2),
    (anypad.HEALPix(0), 0),
    (anypad.CubedSphere(0, corners=PROFILE), 1),
    (anypad.Faces(0, {(0, "top"): (1, "left", True)}, outside=PROFILE), 1),
]


def test_every_class_is_tried():
    tried = repr(MODES)
    assert all(f"{name}(" in tried for name in anypad.__all__ if name[0].isupper())


@pytest.mark.parametrize(("mode", "leaves"), MODES)
def test_a_mode_is_an_argument_of_a_compiled_function(mode, leaves):
    assert len(jax.tree.leaves(mode)) == leaves
    compiled = jax.jit(lambda x, mode: pad(x, 2, mode, axes=(1, 2)))
    for each in (mode, jax.tree.map(lambda leaf: 3 * leaf if np.all(leaf > 0) else -leaf, mode)):
        assert_close(compiled(X, each), pad(X, 2, each, axes=(1, 2)))
    assert compiled._cache_size() == 1


@pytest.mark.parametrize("mode", [mode for mode, _ in MODES])
def test_a_mode_that_jax_rebuilt_can_be_pickled(mode):
    loaded = pickle.loads(pickle.dumps(jax.tree.map(lambda leaf: leaf, mode)))
    assert_close(pad(X, 2, loaded, axes=(1, 2)), pad(X, 2, mode, axes=(1, 2)))


def test_the_gradient_by_a_mode_is_a_mode():
    mode = Sides(Dirichlet(1.0), Circular(2.0, 3.0))
    found = jax.grad(lambda mode: pad(jnp.array([5.0, 7.0]), (2, 3), mode).sum())(mode)
    # After the data lie 5f + c, 7f + c and f(5f + c) + c.
    assert (found.before.value, found.after.factor, found.after.offset) == (4, 12 + 20 + 3, 5)


def test_a_descent_may_start_from_plain_wrapping():
    found = jax.grad(lambda mode: pad(jnp.array([3.0, 5, 9]), (0, 1), mode).sum())(
        Circular(1.0, 0.0)
    )
    assert (found.factor, found.offset) == (3, 1)


def test_a_mode_may_say_which_axis_to_map():
    values = jnp.array([1.0, 2.0])
    found = jax.vmap(lambda wall: pad(jnp.ones(1), (1, 0), wall), (Dirichlet(0),))(
        Dirichlet(values)
    )
    assert found.tolist() == [[1, 1], [3, 1]]


def test_a_batch_of_bloch_phases():
    x, phases = jnp.asarray(distinct(3, 0, "c16")), np.exp(1j * np.arange(4))
    found = jax.vmap(lambda mode: pad(x, 4, mode))(Circular(jnp.asarray(phases)))
    assert_close(found, np.stack([pad(x, 4, Circular(phase)) for phase in phases]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "import anypad, jax; wall = anypad.Dirichlet(2.0)",
        "from anypad import Constant; wall = Constant(2.0); import jax; Constant(1)",
        f"import anypad, jax, pickle; wall = pickle.loads({pickle.dumps(Dirichlet(2.0))})",
        "import anypad; wall = anypad.Dirichlet(2.0); import jax; anypad.pad(jax.numpy.ones(1), 1)",
    ],
    ids=["made", "another made", "unpickled", "padded"],
)
def test_jax_may_be_imported_after_anypad(start):
    code = f"{start}; assert jax.tree.leaves(wall) == [2.0]"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_mode_that_is_older_than_jax_says_so():
    code = "import anypad; wall = anypad.Dirichlet(2.0); import jax; jax.jit(lambda m: 0)(wall)"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "Dirichlet was made before JAX was imported" in errors
