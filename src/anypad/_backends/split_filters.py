"""A correlation on a split array, as `map_overlap` runs it: each block with its halo."""

from __future__ import annotations  # So that defining an inner function evaluates none.

from collections.abc import Sequence
from dataclasses import dataclass

from anypad._backends.base import Backend, Filters, PreparedOpen
from anypad._backends.stencil import Field, Results, Stencil
from anypad._spec.fills import Job, zero_fills
from anypad._spec.filters import Filter, Weights
from anypad._spec.planning import make_plan
from anypad._types import Array


@dataclass(frozen=True)
class _OnBlock:
    filters: Filters
    filter: Filter
    weights: Sequence[Weights]

    def __call__(self, blocks: Sequence[Array]) -> Results:
        return {None: self.filters.slide(blocks[0], self.filter, self.weights)}


def keeps_shape(job: Job, filter: Filter) -> bool:
    return filter.result_shape(job.plan) == job.plan.shape


def prepare(
    backend: Backend, of_blocks: Filters, x: Array, job: Job, filter: Filter
) -> PreparedOpen:
    """The kernel must be the same for all blocks, since a block does not know its place."""
    plan, filled, kit = job.plan, job.filler(), backend.toolkit(x)
    halos = plan
    if not keeps_shape(job, filter):  # The blocks' bounds move, so pad first, and crop afterwards.
        halos = make_plan(plan.padded_shape, {a: (0, n) for a, n in filter.spans.items()}, {}, kit)
    widths = tuple((axis.before, axis.after) for axis in halos.axes)

    def correlate(
        x: Array, out: Array | None, weights: Sequence[Weights], *operands: Array | complex
    ) -> Array:
        stencil = Stencil(_OnBlock(of_blocks, filter, weights), widths, trims=False)
        if halos is plan:
            y = backend.map_blocks(stencil, [Field(x, plan, filled(operands))])[None]
            return backend.filters.deliver(y, x, out)
        padded = backend.pads.pad(x, plan, filled(operands))
        y = backend.map_blocks(stencil, [Field(padded, halos, zero_fills(halos))])[None]
        crop = make_plan(backend.shape(y), {a: (0, -n) for a, n in filter.spans.items()}, {}, kit)
        return backend.filters.deliver(backend.pads.pad(y, crop, {}), x, out)

    return correlate
