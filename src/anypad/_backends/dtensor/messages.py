"""Sends pieces between ranks: one point-to-point message for each neighbour, for all fields.

Its tag is a checksum of the job. So a message from a rank that is on another job, or was given
other arguments, never matches: the wait ends in the process group's timeout, and not in a wrong
halo.
"""

from __future__ import annotations  # Some builds lack `torch.distributed`'s classes.

import functools
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from anypad._backends.dtensor.routes import Route
from anypad._backends.dtensor.shards import Shards
from anypad._layout import dense_strides
from anypad._steps.halos import Piece
from anypad._types import Shape

# For each field, some tensors by the coordinate of the rank that they come from or go to.
Parcels: TypeAlias = Sequence[Mapping[Shape, Sequence[Tensor]]]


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


class _Round(NamedTuple):
    """The messages of one exchange, by the other rank's coordinate."""

    tag: int
    outgoing: dict[Shape, _Envelope]
    incoming: dict[Shape, _Envelope]


def swap(shards: Shards, routes: tuple[Route, ...], sent: Parcels, *, is_back: bool) -> Parcels:
    """Sends each field's pieces to their readers, or with `is_back` gradients to the owners."""
    tag, outgoing, incoming = _round_of(routes, is_back)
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
def _round_of(routes: tuple[Route, ...], is_back: bool) -> _Round:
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
        return _Round(tag, outgoing=with_owners, incoming=with_readers)
    return _Round(tag, outgoing=with_readers, incoming=with_owners)


def _description(route: Route) -> object:
    """All that decides the messages of a field. It is equal on all ranks."""
    halos = route.halos
    modes = [border.mode.name for border in halos.plan.borders]
    pieces = [halos.halo(index).pieces for index in halos.blocks.indices()]
    boxes = [[(piece.offset, piece.box) for piece in each] for each in pieces]
    return halos.blocks, halos.wanted, modes, boxes, route.kit.dtype
