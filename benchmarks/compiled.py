"""Under `jax.jit` and `torch.compile`, beside each library's own pad in the same program."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

import anypad
from anypad import nn
from benchmarks.cases import CASES, MODES, Calls, Case, gradient_call
from benchmarks.sweep import JOBS, random_job
from benchmarks.timing import header, race, row, summary, times

Pad = Callable[[Any], Any]


class Job(NamedTuple):
    case: Case
    mode: str
    x: np.ndarray

    def __str__(self) -> str:
        case = self.case
        return f"{case.name} {case.shape} by {case.widths}, {self.x.dtype}, {self.mode}"


def case_jobs(*modes: str) -> Iterator[Job]:
    return (Job(case, mode, case.data()) for case in CASES for mode in modes)


def sweep_jobs() -> Iterator[Job]:
    rng = random.Random(0)
    jobs = (Job(*random_job(rng)) for _ in range(JOBS))
    return (job for job in jobs if job.mode != "constant")


def stencil(y: Any, rank: int) -> Any:
    """The discrete Laplacian on the last axes."""
    inner = [slice(1, -1)] * rank
    total = -2 * rank * y[(..., *inner)]
    for axis in range(rank):
        for side in (slice(None, -2), slice(2, None)):
            total = total + y[(..., *inner[:axis], side, *inner[axis + 1 :])]
    return total


def pointwise(y: Any, rank: int) -> Any:
    return y * y + 1


def weights_of(job: Job) -> np.ndarray:
    """Those of a 3-wide convolution to 8 channels."""
    shape = (8, job.case.shape[1], *[3] * len(job.case.widths))
    return np.random.default_rng(1).random(shape).astype(job.x.dtype) / math.prod(shape[1:])


def speed(calls: Calls) -> float:
    ours, peer = (np.asarray(calls[name]()) for name in ("ours", "peer"))
    np.testing.assert_allclose(ours, peer, rtol=0.02 if ours.itemsize == 2 else 1e-4, atol=1e-3)
    results = race(calls, 7)
    return results["peer"] / results["ours"]


def on_jax(job: Job, after: str) -> float:
    case, mode, x = job
    pads = {
        "ours": partial(anypad.pad, widths=case.pairs, mode=mode),
        "peer": partial(jnp.pad, pad_width=case.pairs, mode=MODES[mode]),
    }

    def program(pad: Pad, x: Any, weights: Any) -> Any:
        if after == "backward":
            return jax.vjp(pad, jnp.zeros(case.shape, x.dtype))[1](x)[0]
        if after == "convolution":
            return jax.lax.conv(pad(x), weights, (1,) * len(case.widths), "VALID")
        return pad(x) if after == "forward" else FOLLOWERS[after](pad(x), len(case.widths))

    with jax.enable_x64(x.itemsize > 4):
        arrays = jnp.asarray(np.pad(x, case.pairs, "wrap") if after == "backward" else x)
        weights = jnp.asarray(weights_of(job)) if after == "convolution" else None
        jitted = {name: jax.jit(partial(program, pad)) for name, pad in pads.items()}
        return speed(
            {name: lambda f=f: f(arrays, weights).block_until_ready() for name, f in jitted.items()}
        )


def on_torch(job: Job, after: str) -> float:
    case, mode, x = job.case, job.mode, torch.from_numpy(job.x)
    pairs, flat, rank = case.pairs, case.flat, len(case.widths)
    follow = FOLLOWERS.get(after, lambda y, rank: y)
    if after == "convolution":
        weights, convolve = torch.from_numpy(weights_of(job)), getattr(F, f"conv{rank}d")
        follow = lambda y, rank: convolve(y, weights)  # noqa: E731
    torch.compiler.reset()
    programs = {
        "ours": torch.compile(lambda x: follow(anypad.pad(x, pairs, mode), rank), fullgraph=True),
        "peer": torch.compile(lambda x: follow(F.pad(x, flat, mode), rank), fullgraph=True),
    }
    if after != "backward":
        return speed({name: partial(program, x) for name, program in programs.items()})
    upstream = anypad.pad(x, pairs, "wrap")
    return speed({name: gradient_call(program, x, upstream) for name, program in programs.items()})


FOLLOWERS = {"stencil": stencil, "pointwise": pointwise}


def takes(job: Job, after: str) -> bool:
    if after == "convolution":  # XLA takes seconds for that of a large volume.
        return job.x.dtype == np.float32 and (len(job.case.widths) < 3 or job.x.size < 2**20)
    return after == "forward" or job.x.dtype.kind in "fc"


def compiled() -> None:
    header("Reflect and circular, compiled", "Program", "`jax.jit`", "`torch.compile`")
    for after in ("forward", "backward", "stencil"):
        jobs = [*case_jobs("reflect", "circular")]
        row(
            after, *[summary(measure(job, after) for job in jobs) for measure in (on_jax, on_torch)]
        )


def table(title: str, measure: Callable[[Job, str], float]) -> None:
    header(title, "Program", "Seven cases", "Random jobs", "Worst job", "Constant, seven cases")
    for after in ("forward", "backward", "stencil", "pointwise", "convolution"):
        cases, swept, constant = (
            {str(job): measure(job, after) for job in jobs if takes(job, after)}
            for jobs in (case_jobs("reflect", "circular"), sweep_jobs(), case_jobs("constant"))
        )
        every = cases | swept
        cells = summary(cases.values()), summary(swept.values()), min(every, key=every.__getitem__)
        row(after, *cells, summary(constant.values()))


def compiled_sweep() -> None:
    table("Under `jax.jit`: speed against `jax.numpy.pad`", on_jax)
    table("Under `torch.compile`: speed against `F.pad`", on_torch)


def network(layers: Any, mode: str, groups: int, *, trains: bool) -> Callable[[], object]:
    """Three blocks of convolution and ReLU."""
    torch.manual_seed(0)
    options = {"padding": 1, "padding_mode": mode, "groups": groups}
    blocks = [(layers.Conv2d(64, 64, 3, **options), torch.nn.ReLU()) for _ in range(3)]
    model, x = (
        torch.nn.Sequential(*chain(*blocks)).requires_grad_(trains),
        torch.rand(8, 64, 56, 56),
    )
    program = torch.compile(lambda: model(x).square().mean(), fullgraph=True)
    return (lambda: program().backward()) if trains else program


def networks() -> None:
    header("A compiled network, against PyTorch's layers", "Layers", "Inference", "Training")
    for (kind, groups), mode in product([("dense", 1), ("depthwise", 64)], ["reflect", "circular"]):
        cells = []
        for trains in (False, True):
            torch.compiler.reset()
            contenders = {"ours": nn, "peer": torch.nn}
            results = race(
                {k: network(v, mode, groups, trains=trains) for k, v in contenders.items()}
            )
            cells.append(times(results["peer"] / results["ours"]))
        row(f"{kind}, {mode}", *cells)
