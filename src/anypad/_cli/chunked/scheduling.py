"""Writes lazy arrays: on this machine's threads, or on a Dask cluster."""

import contextlib
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sized
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import dask
import dask.array as da
import numpy as np
from dask.delayed import delayed
from dask.utils import parse_timedelta

from anypad._cli import signals
from anypad._cli.messages import ShowProgress, progress_bar
from anypad._settings import get_num_threads
from anypad._types import Array, Shape

if TYPE_CHECKING:
    from distributed import Lock, Scheduler


class Target(Protocol):
    """An array in a file. It can be sent to a worker."""

    def __setitem__(self, index: tuple[slice, ...], cells: np.ndarray, /) -> None: ...


class Write(NamedTuple):
    data: Array
    target: Target
    chunk: Shape | None
    takes_turns: bool = False  # If so, only one worker at a time may write.


Writer: TypeAlias = Callable[[list[Write]], None]

_BLOCK_CELLS = 1 << 22
_MAX_CHUNKS_PER_BLOCK = 256  # A block is not interrupted, so it must not take long.
_CONNECT_SECONDS = 10
_POLL_SECONDS = 0.25


def block_shape(shape: Shape, chunk: Shape | None) -> Shape:
    """The shape of one task's block: whole chunks, since two tasks must not write to one chunk."""
    block = list(chunk or (1,) * len(shape))
    room = _BLOCK_CELLS // max(1, math.prod(block))
    room = min(room, _MAX_CHUNKS_PER_BLOCK) if chunk else room
    for axis in reversed(range(len(shape))):
        count = max(1, min(room, -(-shape[axis] // max(1, block[axis]))))
        block[axis], room = max(1, block[axis] * count), room // count
    return tuple(block)


@contextlib.contextmanager
def writer(address: str | None, source: Path, target: Path) -> Iterator[Writer]:
    """Yields a function that carries out writes, on threads or on the cluster at `address`."""
    if address is None:
        threads = dask.config.set(scheduler="threads", num_workers=get_num_threads())
        with threads, progress_bar() as show:
            yield lambda writes: _run_on_threads(_start(writes, None), show)
        return
    import distributed

    client: Any = distributed.Client(address, timeout=_CONNECT_SECONDS)  # type: ignore[no-untyped-call]
    try:
        for path in source.resolve(), target.parent:  # Zarr reads an absent chunk as its fill.
            if not all(client.run(os.path.exists, path).values()):
                raise ValueError(f"a worker cannot see {path}. Use a file system that all share")
        lock = distributed.Lock()  # type: ignore[no-untyped-call]
        with progress_bar() as show:
            yield lambda writes: _run_on_cluster(client, target, _start(writes, lock), show)
    finally:
        with contextlib.suppress(OSError):
            client.close(timeout=2)


def _start(writes: list[Write], lock: "Lock | None") -> list[object]:
    """Writes the arrays that are in memory, and returns the lazy writes of the others."""
    lazy: list[object] = []
    for data, target, chunk, takes_turns in [write for write in writes if write.data.size]:
        if isinstance(data, da.Array):
            blocks = data.rechunk(block_shape(data.shape, chunk))
            turns = lock if takes_turns and lock is not None else False
            lazy.append(da.store(blocks, target, lock=turns, compute=False))  # type: ignore[arg-type]
        else:
            with signals.held():  # Zarr writes from a thread of its own.
                target[tuple(map(slice, data.shape))] = data
    return lazy


def _run_on_threads(write: list[object], show: ShowProgress) -> None:
    # Leaving the pool waits for its tasks, so that none writes after an interruption.
    with ThreadPoolExecutor(get_num_threads()) as pool:

        def after_task(
            _key: object,
            _result: object,
            _graph: object,
            state: Mapping[str, Sized],
            _worker: object,
        ) -> None:
            done = len(state["finished"])
            show(done, done + sum(len(state[key]) for key in ("ready", "waiting", "running")))

        dask.compute(write, scheduler=pool, callbacks=[(None, None, None, after_task, None)])  # type: ignore[attr-defined, no-untyped-call]


def _run_on_cluster(client: Any, target: Path, write: list[object], show: ShowProgress) -> None:
    """Computes a write on a cluster, and fails if the cluster is left without workers.

    Dask itself would wait for a worker for ever.
    """
    address = client.scheduler.address
    patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    future = client.compute(delayed(len)([write]))
    last_seen, most = time.monotonic(), 1
    try:
        while not _is_done(future):
            workers, waiting = _census(client, address)
            most = max(most, waiting)
            if workers:
                last_seen = time.monotonic()
            elif time.monotonic() - last_seen > patience:
                raise ValueError(f"the cluster at {address} has had no worker for {patience} s")
            show(most - waiting, most)
        if future.status == "cancelled":
            raise ValueError(f"the scheduler at {address} has gone, or cancelled the work")
        future.result()
    except BaseException:
        with contextlib.suppress(OSError):
            client.close(timeout=2)  # It cancels the tasks that have not started.
        _wait_until_still(target)
        raise


def _is_done(future: Any) -> bool:
    with contextlib.suppress(Exception):  # The caller looks at how it ended.
        future.exception(timeout=_POLL_SECONDS)
    return future.status not in ("pending", "lost")


def _census(client: Any, address: str) -> tuple[int, int]:
    """How many workers the cluster has, and how many tasks are still to run on them."""

    def count(dask_scheduler: "Scheduler") -> tuple[int, int]:
        states = [group.states for group in dask_scheduler.task_groups.values()]
        pending = sum(s[key] for s in states for key in ("waiting", "queued", "processing"))
        return len(dask_scheduler.workers), pending

    try:
        return client.run_on_scheduler(count)  # type: ignore[no-any-return]
    except Exception:
        raise ValueError(f"the scheduler at {address} has gone") from None


def _wait_until_still(target: Path) -> None:
    """Waits, for a limited time, until no more files appear in `target`.

    A task that has started cannot be stopped, and would recreate the folder after its removal.
    """
    seen = None
    for _ in range(_CONNECT_SECONDS):
        last, seen = seen, sum(len(files) for _, _, files in os.walk(target))
        if last == seen:
            return
        time.sleep(1)
