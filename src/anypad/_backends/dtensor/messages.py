"""What travels between ranks, and how: one point-to-point message for each neighbour.

A `HaloRoute` is one rank's part in the exchange of one field. It is worked out once for each job.
`swap` packs the pieces of all the fields' routes into the messages.

A message's tag is a checksum of the job. So one from a rank that is on another job, or was given
other arguments, never matches: the wait ends in the process group's timeout, and not in a wrong
halo. NCCL ignores tags, so only gloo gives that protection.
"""

from __future__ import annotations  # Some builds lack `torch.distributed`'s classes.

import functools
import os
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from anypad._backends.dtensor.shards import Shards, Split
from anypad._backends.torch.eager import EAGER
from anypad._backends.torch.private import is_plain
from anypad._backends.torch.toolkit import TorchToolkit, describe_dtype, needs_gradient
from anypad._engines.base import Stage
from anypad._engines.portable.blocks import cut
from anypad._layout import dense_strides
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, lengths
from anypad._steps.halos import Piece, StandIns, Wanted, halos_of, stand_ins, with_halos
from anypad._steps.in_block import passed_pieces, steps_in_block
from anypad._types import Shape

# For each field, some tensors by the coordinate of the rank that they come from or go to.
Parcels: TypeAlias = Sequence[Mapping[Shape, Sequence[Tensor]]]

_MAX_LAYOUTS = 8  # Of a shard and its fills, for each of which a route keeps a prepared call.


class _EagerToolkit(TorchToolkit):
    def is_static(self, size: int) -> bool:
        """Always true: no tracer sees an exchange, and checking costs as much as a thin copy."""
        return True


class HaloRoute:
    """What travels, by the other rank's coordinate on the mesh. It holds no tensor and no mesh.

    Attributes:
        incoming: The pieces that this rank receives, by their owner.
        incoming_numbers: The numbers of those among the pieces of its halo.
        outgoing: The pieces that it sends, by their reader.
    """

    def __init__(
        self,
        split: Split,
        plan: Plan,
        fills: StandIns,
        wanted: Wanted | None,
        blocks: Blocks | None,
        dtype: torch.dtype,
        device: torch.device,
        is_tracked: bool,
    ) -> None:
        blocks = blocks or split.blocks(plan.shape)
        wanted = with_halos(blocks, plan) if wanted is None else wanted
        self.halos = halos = halos_of(
            plan, fills, blocks, wanted, describe_dtype(dtype), is_tracked=is_tracked
        )
        self.kit = _EagerToolkit(torch.empty((0,) * len(plan.axes), dtype=dtype, device=device))
        self.halo, self.order = halos.halo(split.index), split.order
        self.block_shape, self.box_shape = lengths(blocks.box(split.index)), lengths(self.halo.box)
        self.incoming_numbers = {
            split.coordinate_of(owner): numbers
            for owner, numbers in halos.incoming(split.index).items()
        }
        self.incoming = {
            owner: [self.halo.pieces[number] for number in numbers]
            for owner, numbers in self.incoming_numbers.items()
        }
        self.outgoing = {
            split.coordinate_of(reader): pieces
            for reader, pieces in halos.outgoing(split.index).items()
        }
        self._passed = passed_pieces(self.halo)
        self._strides = dense_strides(self.box_shape, self.order, 1)
        self._stages: dict[Hashable, Stage] = {}

    def write_box(
        self, local: Tensor, received: Mapping[int, Tensor], operands: Sequence[Tensor | complex]
    ) -> Tensor | None:
        """The rank's box, from one prepared call. None if PyTorch must see the operations."""
        tensors = [local, *[operand for operand in operands if isinstance(operand, Tensor)]]
        if any(map(needs_gradient, tensors)) or not (is_plain(*tensors) and EAGER.exporter(local)):
            return None
        box = local.new_empty_strided(self.box_shape, self._strides)
        if 0 in self.box_shape:
            return box
        pieces = [
            received[n] if n in received else cut(self.kit, local, self.halo.pieces[n]).contiguous()
            for n in self._passed
        ]
        strides, inputs = tuple(tensor.stride() for tensor in tensors), [*operands, *pieces]
        if strides not in self._stages:
            if len(self._stages) == _MAX_LAYOUTS:
                self._stages.clear()
            steps = steps_in_block(self.halo, self.block_shape, len(operands))
            source, target = EAGER.layout(local), EAGER.layout(box)
            self._stages[strides] = EAGER.prepare_actions(
                local, EAGER.native_engine(local), steps, (source, target), target, inputs
            )
        self._stages[strides](local, box, *inputs)
        return box


_remembered = functools.lru_cache(maxsize=256)(HaloRoute)


def route_of(
    split: Split,
    local: Tensor,
    plan: Plan,
    fills: Fills,
    wanted: Wanted | None = None,
    blocks: Blocks | None = None,
) -> HaloRoute:
    """By default each rank wants its block with a halo, and the blocks are those of the data."""
    return _remembered(
        split,
        plan,
        stand_ins(fills),
        wanted,
        blocks,
        local.dtype,
        local.device,
        needs_gradient(local),
    )


class _PieceInMessage(NamedTuple):
    """Where a piece lies in a message, in cells of its dtype."""

    shape: Shape
    strides: Shape
    offset: int


class _Envelope:
    """The layout of one message. It is made of bytes, since no backend sends every dtype."""

    def __init__(
        self, pieces: Mapping[int, Sequence[Piece]], dtypes: Sequence[torch.dtype]
    ) -> None:
        """Both are indexed by the number of a field."""
        self.fields: dict[int, list[_PieceInMessage]] = {field: [] for field in pieces}
        self._dtypes, size = dtypes, 0
        # With the widest cells first, all are aligned.
        for field in sorted(pieces, key=lambda field: -dtypes[field].itemsize):
            itemsize = dtypes[field].itemsize
            for piece in pieces[field]:
                strides = dense_strides(piece.shape, tuple(range(len(piece.shape))), 1)
                self.fields[field].append(_PieceInMessage(piece.shape, strides, size // itemsize))
                size += piece.size * itemsize
        widest = max(dtypes[field].itemsize for field in pieces)
        self.size = size + -size % widest  # Rounded up, so that it can be viewed in each dtype.

    def views(self, message: Tensor, field: int) -> list[Tensor]:
        """A view of each of one field's pieces."""
        cells = message.view(self._dtypes[field])
        return [cells.as_strided(p.shape, p.strides, p.offset) for p in self.fields[field]]


class _Envelopes(NamedTuple):
    """The messages of one exchange, by the other rank's coordinate."""

    tag: int
    outgoing: dict[Shape, _Envelope]
    incoming: dict[Shape, _Envelope]


def swap(shards: Shards, routes: tuple[HaloRoute, ...], sent: Parcels, *, is_back: bool) -> Parcels:
    """Sends each field's pieces to their readers, or with `is_back` gradients to the owners."""
    tag, outgoing, incoming = _envelopes_of(routes, is_back)
    device = routes[0].kit.device
    group, operations = shards.group(device), []

    def post(send_or_receive: Callable[..., object], peer: Shape, envelope: _Envelope) -> Tensor:
        message = torch.empty(envelope.size, dtype=torch.uint8, device=device)
        operations.append(dist.P2POp(send_or_receive, message, shards.rank_at(peer), group, tag))
        return message

    messages = {peer: post(dist.irecv, peer, envelope) for peer, envelope in incoming.items()}
    for peer, envelope in outgoing.items():
        message = post(dist.isend, peer, envelope)
        for field in envelope.fields:
            for view, cells in zip(envelope.views(message, field), sent[field][peer], strict=True):
                view.copy_(cells)
    transfers = _start(operations, device)
    received: list[dict[Shape, Sequence[Tensor]]] = [{} for _ in routes]
    for peer, envelope in incoming.items():
        for field in envelope.fields:
            received[field][peer] = envelope.views(messages[peer], field)
    for transfer in transfers:
        transfer.wait()
    return received


def _start(operations: list[dist.P2POp], device: torch.device) -> list[dist.Work]:
    """NCCL needs one batch. On a CPU, gloo's own thread is let run before each operation.

    That thread spins while an operation holds its lock. With no core to spare, it then keeps the
    holder waiting for a whole tick of the scheduler, which is ten times a small exchange.
    """
    if device.type != "cpu" or not hasattr(os, "sched_yield"):
        return dist.batch_isend_irecv(operations) if operations else []
    transfers = []
    for operation in operations:
        os.sched_yield()
        transfers += dist.batch_isend_irecv([operation])
    return transfers


@functools.lru_cache(maxsize=256)
def _envelopes_of(routes: tuple[HaloRoute, ...], is_back: bool) -> _Envelopes:
    dtypes = [route.kit.dtype for route in routes]

    def envelopes(by_field: Sequence[Mapping[Shape, Sequence[Piece]]]) -> dict[Shape, _Envelope]:
        by_peer: dict[Shape, dict[int, Sequence[Piece]]] = {}
        for field, each in enumerate(by_field):
            for peer, pieces in each.items():
                by_peer.setdefault(peer, {})[field] = pieces
        return {peer: _Envelope(pieces, dtypes) for peer, pieces in by_peer.items()}

    with_readers = envelopes([route.outgoing for route in routes])
    with_owners = envelopes([route.incoming for route in routes])
    checksum = zlib.crc32(repr(([*map(_description, routes)], is_back)).encode())
    tag = checksum >> 1  # It must fit a signed 32-bit integer.
    if is_back:
        return _Envelopes(tag, outgoing=with_owners, incoming=with_readers)
    return _Envelopes(tag, outgoing=with_readers, incoming=with_owners)


def _description(route: HaloRoute) -> object:
    """All that decides the messages of a field. It is equal on all ranks."""
    halos = route.halos
    modes = [border.mode.name for border in halos.plan.borders]
    pieces = [halos.halo(index).pieces for index in halos.blocks.indices()]
    boxes = [[(piece.offset, piece.box) for piece in each] for each in pieces]
    return halos.blocks, halos.wanted, modes, boxes, route.kit.dtype
