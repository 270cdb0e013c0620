"""Split arrays: ranks on loopback, Dask's chunks, and JAX's CPU devices."""

import datetime
import functools
import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, init_device_mesh

import anypad.nn
from anypad import map_overlap, pad
from benchmarks.timing import duration, header, race, row, seconds, times


def shards() -> None:
    header("A training step", "Layers", "Input", "One process", "Two ranks", "Speed")
    for depth, shape in [
        (1, (1, 16, 64, 64, 64)),
        (3, (2, 8, 96, 96, 96)),
        (3, (1, 8, 32, 32, 32)),
    ]:
        alone, split = on_ranks(2, training, depth, shape)[0]
        row(
            depth, "x".join(map(str, shape)), duration(alone), duration(split), times(alone / split)
        )

    header("One exchange on two ranks", "Fields", "By hand", "Ours", "Speed")
    for size, count in (16, 1), (16, 3), (64, 1), (256, 1):
        by_hand, ours = on_ranks(2, exchange, size, count)[0]
        row(f"{count} of {size}^3", duration(by_hand), duration(ours), times(by_hand / ours))

    header("Peak memory of a rank, 512^3 on four", "Call", "Padded shard and result", "Peak")
    for name in ("trim=False", "trim=True", "pad"):
        needed, peak = max(on_ranks(4, memory, name), key=lambda each: each[1] / each[0])
        row(f"`{name}`", f"{needed / 1e6:.0f} MB", f"{peak / 1e6:.0f} MB")

    chunks()
    header("A 7-point stencil on two JAX devices", "Field", "`jax.numpy.pad`", "Ours", "Speed")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for size in (64, 256):
            theirs, ours = pool.submit(devices, size).result()
            row(f"{size}^3", duration(theirs), duration(ours), times(theirs / ours))


def stencil(u: Any) -> Any:
    """Seven points. It drops the halo, and where arrays can be written it makes no temporary."""
    total = u[1:-1, 1:-1, 1:-1] * -6
    for near in (slice(2, None), slice(None, -2)):
        total += u[near, 1:-1, 1:-1]
        total += u[1:-1, near, 1:-1]
        total += u[1:-1, 1:-1, near]
    return total


def keeping_halo(u: np.ndarray) -> np.ndarray:
    """The same, on the flat array, where each neighbour is one offset away."""
    flat, far = u.ravel(), u.shape[1] * u.shape[2]
    total = flat * -6
    for offset in (1, u.shape[2], far):
        total[:-offset] += flat[offset:]
        total[offset:] += flat[:-offset]
    return total.reshape(u.shape)


def on_ranks(count: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, context) as pool:
        call = functools.partial(as_rank, f"file://{folder}/store", count, function, arguments)
        return [*pool.map(call, range(count))]


def as_rank(store: str, count: int, function: Any, arguments: Any, rank: int) -> Any:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", store, datetime.timedelta(minutes=5), count, rank)
    result = function(init_device_mesh("cpu", (count,)), *arguments)
    dist.barrier()
    dist.destroy_process_group()
    return result


def in_turns(calls: list[Callable[[], object]], rounds: int, count: int = 1) -> list[float]:
    """As `race`, but every rank makes the same calls. Each time is that of the slowest rank."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds + 1):
        for call, found in zip(calls, samples, strict=True):
            dist.barrier()
            start = time.perf_counter()
            seconds(call, count)
            dist.barrier()
            found.append((time.perf_counter() - start) / count)
    return [statistics.median(found[1:]) for found in samples]


def training(mesh: Any, depth: int, shape: tuple[int, ...]) -> list[float]:
    """The input needs its gradient too, as that of an inner layer does."""
    options = {"padding": 1, "padding_mode": "circular"}
    layers = [anypad.nn.Conv3d(shape[1], shape[1], 3, **options) for _ in range(depth)]
    model = torch.nn.Sequential(*[each for layer in layers for each in (layer, torch.nn.ReLU())])
    optimiser, whole = torch.optim.SGD(model.parameters(), 1e-9), torch.randn(shape)

    def step(x: torch.Tensor) -> None:
        optimiser.zero_grad()
        model(x.detach().requires_grad_()).square().sum().backward()
        optimiser.step()

    split = distribute_tensor(whole, mesh, [Shard(2)])
    return in_turns([lambda: dist.get_rank() or step(whole), lambda: step(split)], 9)


def exchange(mesh: Any, size: int, count: int) -> list[float]:
    fields = {
        name: distribute_tensor(torch.randn(size, size, size), mesh, [Shard(0)])
        for name in "uvw"[:count]
    }
    peer = 1 - dist.get_rank()

    def by_hand() -> list[torch.Tensor]:
        shards = [x.to_local() for x in fields.values()]
        sent = torch.stack([plane for local in shards for plane in (local[-1], local[0])])
        received = torch.empty_like(sent)
        operations = [dist.P2POp(dist.irecv, received, peer), dist.P2POp(dist.isend, sent, peer)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        blocks = [
            torch.cat([received[2 * n : 2 * n + 1], local, received[2 * n + 1 : 2 * n + 2]])
            for n, local in enumerate(shards)
        ]
        return [stencil(F.pad(block[None], (1, 1, 1, 1), "circular")[0]) for block in blocks]

    def on_each(blocks: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {name: stencil(block) for name, block in blocks.items()}

    def ours() -> list[Any]:
        if count == 1:
            return [map_overlap(stencil, fields["u"], 1, "circular", trim=False)]
        return [*map_overlap(on_each, fields, 1, "circular", trim=False).values()]

    torch.testing.assert_close([y.to_local() for y in ours()], by_hand())
    return in_turns([by_hand, ours], *((41, 50) if size < 100 else (9, 3)))


def memory(mesh: Any, name: str) -> tuple[int, int]:
    """What it needs and what it took, beyond the shard itself."""
    call = {
        "trim=False": lambda x: map_overlap(stencil, x, 1, "circular", trim=False),
        "trim=True": lambda x: map_overlap(torch.neg, x, 1, "circular"),
        "pad": lambda x: pad(x, 1, "circular"),
    }[name]
    call(DTensor.from_local(torch.ones(4, 16, 16), mesh, [Shard(0)]))
    x = DTensor.from_local(torch.ones(128, 512, 512), mesh, [Shard(0)])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    result = call(x).to_local().nbytes
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return result + (0 if name == "pad" else 130 * 514 * 514 * 4), peak * 1024


def chunks() -> None:
    import dask.array as da  # Here, so that the ranks need not import it.

    header(
        "A 7-point stencil on Dask",
        *("Field", "Chunks", "Boundary", "`dask.array.map_overlap`", "Ours", "Speed", "Tasks"),
    )
    for size, chunk in [(512, 256), (512, 128), (256, 64), (256, 32)]:
        x = da.random.default_rng(0).random((size,) * 3, np.float32, chunks=chunk).persist()
        for boundary, mode in [("periodic", "circular"), ("reflect", "symmetric")]:
            calls = [
                functools.partial(x.map_overlap, keeping_halo, 1, boundary, dtype=x.dtype),
                functools.partial(map_overlap, keeping_halo, x, 1, mode),
            ]
            assert (calls[0]() == calls[1]()).all().compute()
            found = race({str(n): lambda c=c: c().persist() for n, c in enumerate(calls)}, 3)
            counts = [len(call().__dask_graph__()) - x.npartitions for call in calls]
            speed, tasks = times(found["0"] / found["1"]), " / ".join(map(str, counts))
            row(f"{size}^3", f"{chunk}^3", mode, *map(duration, found.values()), speed, tasks)


def devices(size: int) -> list[float]:
    import jax  # Here, since its devices must be chosen before it starts.

    jax.config.update("jax_num_cpu_devices", 2)

    def sharded(kind: Any) -> Any:
        mesh = jax.make_mesh((2,), ("x",), axis_types=(kind,))
        cells = np.random.default_rng(0).random((size,) * 3, np.float32)
        return jax.device_put(cells, jax.NamedSharding(mesh, jax.P("x")))

    auto, explicit = sharded(jax.sharding.AxisType.Auto), sharded(jax.sharding.AxisType.Explicit)
    theirs = jax.jit(lambda u: stencil(jax.numpy.pad(u, 1, "wrap")), out_shardings=auto.sharding)
    ours = jax.jit(lambda u: map_overlap(stencil, u, 1, "circular", trim=False))
    np.testing.assert_allclose(ours(explicit), theirs(auto), atol=1e-5)
    calls = {"theirs": lambda: theirs(auto), "ours": lambda: ours(explicit)}
    return [
        *race({name: lambda c=c: c().block_until_ready() for name, c in calls.items()}).values()
    ]
