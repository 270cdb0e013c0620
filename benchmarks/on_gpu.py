"""On a GPU: tensors, CuPy and JAX, each beside its library's own pad and a device copy."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import anypad
from anypad import _settings
from anypad._api import calls
from benchmarks.cases import CASES, MODES, Calls, Case, gradient_call
from benchmarks.timing import header, race, row, times

REPEATS = 20  # Launches per wait, so that waiting is not what is timed.
FORWARD = "Forward", "Of a copy's speed"
BACKWARD = "Backward", "Of a copy's speed"


def compared(
    contenders: Calls, wait: Callable[[Any], Any], fetch: Callable[[Any], Any]
) -> list[str]:
    """Our speed against the peer's and the copy's. `wait` takes the last result."""

    def finished(call: Callable[[], Any]) -> None:
        for _ in range(REPEATS):
            result = call()
        wait(result)

    np.testing.assert_allclose(*[fetch(contenders[name]()) for name in ("ours", "peer")], rtol=1e-5)
    results = race({name: partial(finished, call) for name, call in contenders.items()})
    return [times(results["peer"] / results["ours"]), f"{results['copy'] / results['ours']:.0%}"]


def on_torch(case: Case, mode: str, device: str) -> list[str]:
    x = torch.from_numpy(case.data()).to(device)
    pads = {
        "ours": partial(anypad.pad, widths=case.pairs, mode=mode),
        "peer": partial(F.pad, pad=case.flat, mode=mode),
    }
    y = pads["peer"](x)
    forward = {name: partial(pad, x) for name, pad in pads.items()}
    backward = {name: gradient_call(pad, x, y) for name, pad in pads.items()}
    ends = lambda _: torch.get_device_module(device).synchronize(), lambda y: y.cpu().numpy()
    return [
        cell for each in (forward, backward) for cell in compared(each | {"copy": y.clone}, *ends)
    ]


def on_cupy(case: Case, mode: str, device: str) -> list[str]:
    cupy = importlib.import_module("cupy")
    x = cupy.asarray(case.data())
    contenders = {
        "ours": partial(anypad.pad, x, case.pairs, mode),
        "peer": partial(cupy.pad, x, case.pairs, MODES[mode]),
    }
    contenders["copy"] = contenders["peer"]().copy
    return compared(contenders, lambda y: y.device.synchronize(), cupy.ndarray.get)


def on_jax(case: Case, mode: str, device: str) -> list[str]:
    x = jax.device_put(case.data(), jax.devices(device)[0])
    pads = {
        "ours": partial(anypad.pad, widths=case.pairs, mode=mode),
        "peer": partial(jnp.pad, pad_width=case.pairs, mode=MODES[mode]),
    }

    def pull_back(pad: Callable[[Any], Any], y: Any) -> Any:
        return jax.vjp(pad, jnp.zeros(case.shape, y.dtype))[1](y)[0]

    y = pads["peer"](x)
    forward = {name: partial(jax.jit(pad), x) for name, pad in pads.items()}
    backward = {name: partial(jax.jit(partial(pull_back, pad)), y) for name, pad in pads.items()}
    copy, ends = {"copy": partial(jax.jit(jnp.negative), y)}, (jax.block_until_ready, np.asarray)
    return [cell for each in (forward, backward) for cell in compared(each | copy, *ends)]


def gpu() -> None:
    for title, engine, measure, columns in [
        ("Tensors, against `F.pad`", "native", on_torch, FORWARD + BACKWARD),
        ("Tensors on Triton, against `F.pad`", "triton", on_torch, FORWARD + BACKWARD),
        ("CuPy, against `cupy.pad`", "native", on_cupy, FORWARD),
        ("JAX, against `jax.numpy.pad`, both jitted", "native", on_jax, FORWARD + BACKWARD),
    ]:
        _settings.engine = engine
        calls.forget()
        header(f"{title}, on {torch.cuda.get_device_name()}", "Case", *columns)
        for case in CASES:
            for mode in MODES:
                row(f"{case.name}, {mode}", *measure(case, mode, "cuda"))
