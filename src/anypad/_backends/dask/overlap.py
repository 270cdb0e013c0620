"""`map_overlap` on Dask: one task for each chunk, and one for each neighbour that it reads.

The second kind cuts the pieces out of the neighbour, so no whole chunk is sent between workers.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import DataNode, List

from anypad._backends.dask import tasks
from anypad._backends.dask.graph import Layer, is_masked
from anypad._backends.dask.private import meta_of
from anypad._backends.numpy.backend import NUMPY, numpy_toolkit
from anypad._backends.stencil import Stencil
from anypad._checks import type_name
from anypad._engines.portable.blocks import Part, cut, parts_of, pieces_of
from anypad._spec.fills import Fills, distinct_fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, as_index, lengths
from anypad._steps.halos import Halo, Piece, halos_of, with_halos
from anypad._types import Array, Shape

_TRIAL_CELLS = 4  # The size of the trial block along each axis, not counting its halo.


def map_chunks(stencil: Stencil, x: Array, plan: Plan, fills: Fills) -> Array:
    blocks, info = Blocks.of(x.chunks), numpy_toolkit(x.dtype, x.ndim).info
    wanted = with_halos(blocks, plan)
    halos = halos_of(plan, fills, blocks, wanted, info, is_tracked=False, is_masked=is_masked(x))
    stencil, operands = stencil.on(blocks), distinct_fills(fills)
    trial = _try_out(stencil, x)
    chunks = [(trial.shape[a],) if stencil.is_free(a) else x.chunks[a] for a in range(x.ndim)]
    layer = Layer("map_overlap", x, stencil, repr(plan), [*fills.items()])
    shared = [
        layer.chunk(fill.rechunk(-1), (0,) * fill.ndim)
        if isinstance(fill, da.Array)
        else DataNode(None, fill)
        for fill in operands
    ]
    for index in blocks.indices():
        halo = halos.halo(index)
        shape = tuple(sizes[place] for sizes, place in zip(chunks, index, strict=True))
        if 0 in shape:
            empty = functools.partial(np.empty_like, trial, shape=shape)
            layer.finish(index, layer.add("empty", index, empty))
            continue
        received = []
        for owner, numbers in halos.incoming(index).items():
            cutter = _Cut({number: halo.pieces[number] for number in numbers})
            received.append(layer.add("halo", (*owner, *index), cutter, layer.chunk(x, owner)))
        task = _Block(stencil, halo, shape, trial.dtype)
        arguments = layer.chunk(x, index), List(*received), List(*shared)
        layer.finish(index, layer.add("block", index, task, *arguments))
    return layer.array(chunks, trial)


def _try_out(stencil: Stencil, x: Array) -> Array:
    """Calls the stencil on a made-up block, to learn the dtype and shape that Dask must know."""

    def call(most: int) -> Array:
        shape = [
            size if stencil.is_free(axis) else min(size, most) + sum(stencil.widths[axis])
            for axis, size in enumerate(map(max, x.chunks))
        ]
        block = np.zeros_like(meta_of(x), shape=shape)
        if block.dtype.kind in "biufc":
            cells = np.random.default_rng(0).random(shape)
            block[...] = cells if block.dtype.kind in "fc" else cells > 0.5
        with np.errstate(all="ignore"):
            return stencil(block)

    try:
        try:
            result = call(_TRIAL_CELLS)
        except Exception:  # It may need a block of the real size.
            result = call(max(x.shape, default=0))
    except Exception as error:
        error.add_note("map_overlap tries the function on made-up values, to learn its dtype.")
        raise
    if not isinstance(result, (np.ndarray, np.generic)):
        raise TypeError(f"on Dask the function must return a NumPy array, not {type_name(result)}")
    return np.asanyarray(result)


@dataclass(frozen=True)
class _Cut:
    """The task that cuts one reader's pieces out of a neighbouring chunk."""

    pieces: dict[int, Piece]

    def __call__(self, chunk: Array) -> dict[int, Array]:
        """Returns copies, so that a thin piece does not keep its chunk in memory."""
        kit = NUMPY.toolkit(chunk)
        return {n: cut(kit, chunk, piece).copy(order="K") for n, piece in self.pieces.items()}


@dataclass(frozen=True)
class _Block:
    """The task that adds a chunk's halo, calls the stencil, and checks the result."""

    stencil: Stencil
    halo: Halo
    shape: Shape
    dtype: np.dtype

    def __call__(
        self, chunk: Array, received: Sequence[dict[int, Array]], operands: Sequence[Any]
    ) -> Array:
        chunk = np.asanyarray(chunk)
        sent = {number: cells for each in received for number, cells in each.items()}
        pieces = pieces_of(NUMPY.toolkit(chunk), self.halo, chunk, sent)
        result = self.stencil(self._padded(chunk, pieces, operands))
        if result.dtype != self.dtype or result.shape != self.shape:
            raise ValueError(
                f"the function gave a chunk of {result.dtype} and shape {result.shape}, but after "
                f"its trial {self.dtype} and {self.shape} were expected. Its dtype, and the length "
                "of an axis that it changes, must be the same for all blocks"
            )
        return result

    def _padded(self, chunk: Array, pieces: Sequence[Array], operands: Sequence[Any]) -> Array:
        def assemble(parts: Sequence[Part], shape: Shape) -> Array:
            whole = tasks.empty(shape, chunk, *pieces)
            for box, part in parts:
                whole[as_index(box)] = part
            return whole

        kit = tasks.toolkit_of(tasks.empty((0,) * chunk.ndim, chunk, *pieces))
        parts = parts_of(kit, self.halo, pieces, operands, assemble)
        return assemble(parts, lengths(self.halo.box))
