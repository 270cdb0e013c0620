"""JAX arrays under jit, beside `jax.numpy.pad`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import anypad
from benchmarks.cases import CASES, MODES, Calls, Case, jax_gradient_call
from benchmarks.timing import header, race, row, summary


def speed(calls: Calls) -> float:
    np.testing.assert_allclose(calls["ours"](), calls["peer"](), rtol=1e-5)
    results = race(calls)
    return results["peer"] / results["ours"]


def measure(case: Case, mode: str) -> tuple[float, float]:
    x = jnp.asarray(case.data())
    pads = {
        "ours": partial(anypad.pad, widths=case.pairs, mode=mode),
        "peer": partial(jnp.pad, pad_width=case.pairs, mode=MODES[mode]),
    }
    jitted = {name: jax.jit(pad) for name, pad in pads.items()}
    forward = {name: lambda f=f: f(x).block_until_ready() for name, f in jitted.items()}
    upstream = forward["peer"]()
    backward = {name: jax_gradient_call(pad, x, upstream) for name, pad in pads.items()}
    return speed(forward), speed(backward)


def jitted() -> None:
    header("JAX under jit: speed against `jax.numpy.pad`", "Mode", "Forward", "Backward")
    results = {mode: [measure(case, mode) for case in CASES] for mode in MODES}
    results["all"] = [ratios for each in results.values() for ratios in each]
    for mode, ratios in results.items():
        row(mode, *map(summary, zip(*ratios, strict=True)))
