"""DTensors. A result has the placements of its input, so each rank makes only its own shard."""

import warnings
from collections.abc import Callable, Sequence

import torch

from anypad._backends import split_filters
from anypad._backends.base import (
    Backend,
    Compiler,
    Filters,
    Prepared,
    PreparedOpen,
    ResultT,
    Signature,
)
from anypad._backends.dtensor.exchange import fill_shard, pad_shard, sum_back
from anypad._backends.dtensor.overlap import map_shards
from anypad._backends.dtensor.shards import Shards, is_dtensor
from anypad._backends.stencil import Field, Results, Stencil
from anypad._backends.torch import private
from anypad._backends.torch.backend import (
    TORCH,
    TorchBackend,
    TorchFills,
    TorchFilters,
    TorchPads,
    refuse_gradients,
)
from anypad._backends.torch.eager import EAGER
from anypad._backends.torch.toolkit import TorchToolkit, for_addition
from anypad._checks import type_name
from anypad._spec.fills import Fills, Job
from anypad._spec.filters import Filter, Weights
from anypad._spec.plan import Plan
from anypad._spec.planning import reversed_plan
from anypad._steps.boxes import Blocks, lengths
from anypad._steps.halos import Wanted
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array


class DTensorBackend(TorchBackend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = DTensorFills(self)
        self.pads = DTensorPads(self)
        self.filters = DTensorFilters(self)

    def plan_signature(self, x: Array) -> Signature | None:
        return x.dtype, x.device, x.shape

    def is_split(self, x: Array) -> bool:
        return True

    def map_blocks(self, stencil: Stencil, fields: Sequence[Field]) -> Results:
        return map_shards(stencil, fields)


class DTensorFills(TorchFills):
    def adopt(self, fill: Array, x: Array, kit: Toolkit) -> Array:
        """Converts a fill to a local tensor, since each rank holds the whole of it."""
        like = torch.empty((0,) * x.ndim, dtype=x.dtype, device=x.device)
        whole = fill.full_tensor() if is_dtensor(fill) else fill
        return TORCH.fills.adopt(whole, like, TorchToolkit(like))


class DTensorPads(TorchPads):
    def prepare(
        self, action: str, x: Array, plan: Plan, fills: Fills, out: Array | None = None
    ) -> Prepared:
        if action == "pad_adjoint":
            return lambda y, _: _pad_adjoint(y, plan, fills)
        if action == "fill_halo":
            refuse_gradients("fill_halo", [x, *fills.values()])
            return lambda y, _: _fill_halo(y, plan, fills)
        if out is None:
            return lambda x, _: _pad(x, plan, fills)
        if not is_dtensor(out):
            raise TypeError(f"out is a {type_name(out)}, but x is a DTensor")
        EAGER.check_out(x, plan, out)
        refuse_gradients("out=", [x, out, *fills.values()])
        return lambda x, out: out.copy_(_pad(x, plan, fills))

    def unpad(self, y: Array, plan: Plan) -> Array:
        """Crops the border.

        The result is a view unless a split axis is cropped, which moves the shards' bounds.
        """
        cropped = [axis for axis in plan.axes if axis.borders]
        if any(map(Shards(y).is_split, [axis.number for axis in cropped])):
            return _pad(y, reversed_plan(plan, TorchToolkit(y)), {})
        for axis in cropped:
            y = y.narrow(axis.number, axis.before, axis.size)
        return y


class DTensorFilters(TorchFilters):
    def prepare(self, x: Array, job: Job, filter: Filter, out: Array | None = None) -> PreparedOpen:
        if not (filter.widens(job.plan) or any(map(Shards(x).is_split, filter.channels))):
            return split_filters.prepare(self.backend, TORCH.filters, x, job, filter)
        filled = job.filler()
        return lambda x, out, weights, *operands: self.deliver(
            _slide(_pad(x, job.plan, filled(operands)), filter, weights), x, out
        )


def _slide(padded: Array, filter: Filter, weights: Sequence[Weights]) -> Array:
    """A valid correlation in the DTensor's own operations."""
    kit = TorchToolkit(padded)
    kernels = [torch.as_tensor(cells, device=padded.device) for cells, _ in weights]
    replicated = [w._replace(cells=kit.adopt(k)) for w, k in zip(weights, kernels, strict=True)]
    return Filters.slide(TORCH.filters, padded, filter, replicated)


def _of_result(shards: Shards, plan: Plan) -> Blocks:
    """The shards of the padded tensor, in the positions of the extension."""
    spans = shards.blocks(plan.padded_shape).spans
    return Blocks.of([*map(lengths, spans)], plan.box)


def _pad(x: Array, plan: Plan, fills: Fills) -> Array:
    shards = Shards(x)
    local = shards.local(x)
    if shards.is_member:
        wanted = _of_result(shards, plan).spans
        local = pad_shard(shards, local, plan, fills, wanted)
    return shards.whole(local, plan.padded_shape)


def _pad_adjoint(y: Array, plan: Plan, factors: Fills) -> Array:
    shards = Shards(y)
    local = shards.local(y)
    if shards.is_member:
        local = adjoint(shards, local, plan, factors, _of_result(shards, plan).spans)
    return shards.whole(local, plan.shape)


def _fill_halo(y: Array, plan: Plan, fills: Fills) -> Array:
    shards = Shards(y)
    if tuple(y.placements) != shards.placements:
        raise ValueError(
            f"fill_halo writes in place, so it takes only Shard and Replicate, but the "
            f"placements are {y.placements}. Redistribute the tensor first"
        )
    local, blocks = shards.local(y), _of_result(shards, plan)
    if shards.is_member:
        EAGER.check_distinct_cells(local, "the array")
        fill_shard(shards, local, plan, fills, blocks)
    return y


def adjoint(shards: Shards, box: Array, plan: Plan, factors: Fills, wanted: Wanted) -> Array:
    """This rank's shard of the adjoint. Half precision is summed in float32, and rounded once."""
    kit = TorchToolkit(box)
    wide = for_addition(kit.for_sums(box))
    factors = {key: f if is_number(f) else kit.cast(f, wide.dtype) for key, f in factors.items()}
    sums = sum_back(shards, wide, plan, factors, wanted)
    return kit.cast(sums, box.dtype) if kit.info.is_inexact else sums.view(box.dtype)


class TracedDTensorBackend(TorchBackend):
    """DTensors under a compiler, which cannot trace the halo exchange.

    A call causes a graph break where that is allowed. Where it is not, the job is composed of the
    DTensor's own operations, which gather it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.filters = TracedDTensorFilters(self)
        self.compiler = GraphBreaker()

    def shape(self, x: Array) -> tuple[int, ...]:
        warn_of_gathering(x)
        return super().shape(x)

    def is_split(self, x: Array) -> bool:
        return True


class TracedDTensorFilters(TorchFilters):
    def slide(self, padded: Array, filter: Filter, weights: Sequence[Weights]) -> Array:
        return _slide(padded, filter, weights)


class GraphBreaker(Compiler):
    def breaks_graph(self) -> bool:
        return may_break_graph()

    def eagerly(self, function: Callable[..., ResultT]) -> Callable[..., ResultT]:
        return torch.compiler.disable(function)  # type: ignore[no-any-return]


def may_break_graph() -> bool:
    return torch.compiler.is_dynamo_compiling() and not private.must_be_one_graph()


def warn_of_gathering(x: Array) -> None:
    if any([placement.is_shard() for placement in x.placements]):  # noqa: C419
        _warn_of_gathering()


def _warn_of_gathering() -> None:
    warnings.warn(
        "anypad cannot exchange halos within one compiled graph, so PyTorch may gather this "
        "DTensor on every rank. To keep it split, compile without fullgraph=True, and without out=",
        stacklevel=1,
    )


private.run_while_compiling(_warn_of_gathering)
_DTENSOR, _TRACED = DTensorBackend(), TracedDTensorBackend()


def backend_of_dtensors() -> Backend:
    return _TRACED if torch.compiler.is_compiling() else _DTENSOR
