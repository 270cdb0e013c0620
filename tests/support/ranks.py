"""Processes that form a gloo group on loopback, and run the functions that a test sends them."""

import contextlib
import datetime
import functools
import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from jobs import grid_jobs, jobs
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
MESHES = [(2,), (4,), (2, 2)]


class Ranks:
    def __init__(self, count, timeout=60):
        self.count, self.timeout, self.pools = count, timeout, []

    def submit(self, function, *arguments):
        """One future for each rank."""
        if not self.pools:
            self._start()
        return [pool.submit(function, *arguments) for pool in self.pools]

    def __call__(self, function, *arguments):
        futures = self.submit(function, *arguments)
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            if len(errors) < self.count or any("gloo" in str(error) for error in errors):
                self.close()  # Some may have been left waiting.
            raise min(errors, key=lambda error: "gloo" in str(error))
        return [future.result() for future in futures]

    def _start(self):
        self.folder = tempfile.TemporaryDirectory()
        context = multiprocessing.get_context("forkserver")  # It imports these once for all ranks.
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", "hypothesis"])
        self.pools = [ProcessPoolExecutor(1, context) for _ in range(self.count)]
        group = f"file://{self.folder.name}/store", self.timeout, self.count
        for joined in [pool.submit(_join, *group, rank) for rank, pool in enumerate(self.pools)]:
            joined.result()

    def close(self):
        for pool in self.pools:
            pool.shutdown()
        if self.pools:
            self.folder.cleanup()
        self.pools = []


def _join(store, timeout, count, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=timeout), count, rank)
    warnings.filterwarnings("error", module="anypad")


@functools.cache
def mesh_of(shape):
    return init_device_mesh("cpu", shape)


def split(x, mesh, axes):
    """Along one axis for each dimension of a mesh of this shape. None replicates."""
    placements = [Replicate() if axis is None else Shard(axis % x.ndim) for axis in axes]
    whole = torch.as_tensor(x)
    shards = distribute_tensor(whole.detach(), mesh_of(mesh), placements, src_data_rank=None)
    return shards.requires_grad_(whole.requires_grad)


def gathered(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


@contextlib.contextmanager
def traffic():
    """Each message as (peer, bytes), and the names of any collectives."""
    seen, send = {"irecv": [], "isend": [], "collectives": []}, dist.batch_isend_irecv

    def watched(operations):
        for each in operations:
            seen[each.op.__name__].append((each.peer, each.tensor.nbytes))
        return send(operations)

    with mock.patch.object(dist, "batch_isend_irecv", watched), CommDebugMode() as mode:
        yield seen
    seen["collectives"] += [str(name) for name, count in mode.get_comm_counts().items() if count]


@st.composite
def placed(draw, names, least=-2):
    """A job, a mesh, and the axis that each of its dimensions splits."""
    some = jobs(names, ranks=(1, 3), sizes=(1, 9), widths=(least, 7))
    job = draw(st.one_of(some, some, some, grid_jobs(names, least=least)))
    mesh, axes = draw(st.sampled_from(MESHES)), [*range(len(job.shape)), None]
    return mesh, [draw(st.sampled_from(axes)) for _ in mesh], job
