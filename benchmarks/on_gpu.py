"""On a GPU: tensors, CuPy and JAX, each beside its library's own pad and a device copy."""

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import anypad
from benchmarks.cases import MODES, Calls, Case, gradient_call
from benchmarks.timing import duration, header, race, row, summary, times

REPEATS = 20  # Launches per wait, so that waiting is not what is timed.
FORWARD = "Forward", "Of a copy's speed"
BACKWARD = "Backward", "Of a copy's speed"
# Each is about 500 MB in float32, many times a GPU's cache.
LARGE = [
    Case("early CNN", (640, 64, 56, 56), (1, 1)),
    Case("late CNN", (4096, 512, 7, 7), (1, 1)),
    Case("volumes", (256, 16, 32, 32, 32), (1, 1, 1)),
    Case("one volume", (1, 1, 500, 500, 500), (2, 2, 2)),
    Case("one image", (1, 1, 11000, 11000), (16, 16)),
    Case("audio", (800, 1, 160_000), (200,)),
]
Ratios = tuple[float, float]  # Our speed over the peer's, and over a copy's.


def timed(contenders: Calls, wait: Callable[[Any], Any]) -> dict[str, float]:
    """Seconds per call. `wait` takes the last result."""

    def finished(call: Callable[[], Any]) -> None:
        for _ in range(REPEATS):
            result = call()
        wait(result)

    results = race({name: partial(finished, call) for name, call in contenders.items()}, 5)
    return {name: seconds / REPEATS for name, seconds in results.items()}


def compared(contenders: Calls, wait: Callable[[Any], Any]) -> Ratios:
    """The copy is the mean of two, of the input and of the result. So it moves as many bytes."""
    ours, theirs = contenders["ours"](), contenders["peer"]()
    gap = max((ours - theirs).max().item(), (theirs - ours).max().item())
    assert gap <= (0.1 if ours.dtype.itemsize == 2 else 1e-4)
    results = timed(contenders, wait)
    copy = (results["copy x"] + results["copy y"]) / 2
    return results["peer"] / results["ours"], copy / results["ours"]


def cells(*passes: Ratios) -> list[str]:
    return [cell for speed, share in passes for cell in (times(speed), f"{share:.0%}")]


def synchronize(y: torch.Tensor) -> None:
    torch.get_device_module(y.device).synchronize()


def on_torch(case: Case, mode: str, device: str, **options: Any) -> list[Ratios]:
    x = torch.rand(case.shape, device=device).to(**options)
    pads = {
        "ours": partial(anypad.pad, widths=case.pairs, mode=mode),
        "peer": partial(F.pad, pad=case.flat, mode=mode),
    }
    y = pads["ours"](x)
    forward = {name: partial(pad, x) for name, pad in pads.items()}
    backward = {name: gradient_call(pad, x, y) for name, pad in pads.items()}
    copies = {"copy x": x.neg, "copy y": y.neg}  # On a GPU, `clone` is at best as quick.
    return [compared(each | copies, synchronize) for each in (forward, backward)]


def on_cupy(case: Case, mode: str, device: str) -> list[Ratios]:
    cupy = importlib.import_module("cupy")
    x = cupy.asarray(case.data())
    contenders = {
        "ours": partial(anypad.pad, x, case.pairs, mode),
        "peer": partial(cupy.pad, x, case.pairs, MODES[mode]),
    }
    copies = {"copy x": x.copy, "copy y": contenders["peer"]().copy}
    return [compared(contenders | copies, lambda y: y.device.synchronize())]


def on_jax(case: Case, mode: str, device: str) -> list[Ratios]:
    with jax.default_device(jax.devices(device)[0]):
        x = jax.random.uniform(jax.random.key(0), case.shape, jnp.float32)
    pads = {
        "ours": partial(anypad.pad, widths=case.pairs, mode=mode),
        "peer": partial(jnp.pad, pad_width=case.pairs, mode=MODES[mode]),
    }

    def pull_back(pad: Callable[[Any], Any], y: Any) -> Any:
        return jax.vjp(pad, jnp.zeros(case.shape, y.dtype))[1](y)[0]

    forward = {name: partial(jax.jit(pad), x) for name, pad in pads.items()}
    y, copy = forward["peer"](), jax.jit(jnp.negative)
    backward = {name: partial(jax.jit(partial(pull_back, pad)), y) for name, pad in pads.items()}
    copies = {"copy x": partial(copy, x), "copy y": partial(copy, y)}
    return [compared(each | copies, jax.block_until_ready) for each in (forward, backward)]


def small_jobs(mode: str, device: str) -> dict[str, Calls]:
    """Jobs whose time is the host's."""

    def ours(x: torch.Tensor) -> torch.Tensor:
        return anypad.pad(x, 1, mode, axes=(2, 3))

    def theirs(x: torch.Tensor) -> torch.Tensor:
        return F.pad(x, (1, 1, 1, 1), mode)

    def with_gradient(pad: Callable[[Any], Any], x: torch.Tensor) -> Any:
        return torch.autograd.grad(y := pad(x), x, y.detach())[0]

    def on_next(pad: Callable[[Any], Any], turns: Any) -> Any:
        return pad(next(turns))

    tiny, store = torch.rand(1, 1, 16, 16, device=device), torch.rand(80_000, device=device)
    sizes = itertools.product(range(36, 100), repeat=2)
    maps = [store[: 8 * h * w].view(1, 8, h, w) for h, w in sizes]
    pads, leaf = {"ours": ours, "peer": theirs}, tiny.clone().requires_grad_()
    return {
        "1x1x16x16": {name: partial(pad, tiny) for name, pad in pads.items()},
        "The same, forward and backward": {
            name: partial(with_gradient, pad, leaf) for name, pad in pads.items()
        },
        "Feature maps of new sizes": {
            name: partial(on_next, pad, itertools.cycle(maps)) for name, pad in pads.items()
        },
    }


def speed(contenders: Calls) -> str:
    results = timed(contenders, synchronize)
    return f"{times(results['peer'] / results['ours'])} ({duration(results['ours'])})"


def gpu_tensors() -> None:
    card = torch.cuda.get_device_name()
    header(f"Large tensors, against `F.pad`, on {card}", "Case", *FORWARD, *BACKWARD)
    for case, mode in itertools.product(LARGE, MODES):
        row(f"{case.name}, {mode}", *cells(*on_torch(case, mode, "cuda")))
    variants = {"channels-last": {"memory_format": torch.channels_last}}
    for name, options in (variants | {"bfloat16": {"dtype": torch.bfloat16}}).items():
        for mode in MODES:
            row(f"early CNN, {name}, {mode}", *cells(*on_torch(LARGE[0], mode, "cuda", **options)))

    header("Small tensors, against `F.pad`", "Job", *MODES)
    jobs = [small_jobs(mode, "cuda") for mode in MODES]
    for name in jobs[0]:
        row(name, *[speed(each[name]) for each in jobs])

    header("`pad_batch`, against `pad_sequence`", "Items", "Speed (our time)")
    for count in (8, 64, 512):
        items = [torch.rand(50 + 7 * n % 450, 256, device="cuda") for n in range(count)]
        calls = {
            "ours": lambda items=items: anypad.pad_batch(items, axes=0)[0],
            "peer": partial(pad_sequence, items, batch_first=True),
        }
        row(count, speed(calls))


def gpu_arrays() -> None:
    header("The large cases, against each library's pad", "Pass", "Speed", "Of a copy's speed")
    for library, measure in [("CuPy", on_cupy), ("JAX", on_jax)]:
        found = [measure(case, mode, "cuda") for case, mode in itertools.product(LARGE, MODES)]
        for name, ratios in zip(["forward", "backward"], zip(*found, strict=True), strict=False):
            speeds, shares = zip(*ratios, strict=True)
            row(f"{library}, {name}", summary(speeds), f"{min(shares):.0%} to {max(shares):.0%}")
