"""Sends pieces between ranks: one point-to-point message for each neighbour, for all fields.

Its tag is a checksum of the job. So a message from a rank that is on another job, or was given
other arguments, never matches: the wait ends in the process group's timeout, and not in a wrong
halo.
"""

import functools
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from anypad._backends.dtensor.routes import Route
from anypad._backends.dtensor.shards import Shards
from anypad._layout import dense_strides
from anypad._steps.halos import Piece
from anypad._types import Array, Shape

# For each field, some tensors by the coordinate of the rank that they come from or go to.
Parcels: TypeAlias = Sequence[Mapping[Shape, Sequence[Array]]]


class _Slot(NamedTuple):
    """Where a piece lies in a message, in cells."""

    shape: Shape
    strides: Shape
    offset: int


class _Envelope:
    """The layout of one message. It is made of bytes, since no backend sends every dtype."""

    def __init__(self, contents: Mapping[int, tuple[torch.dtype, Sequence[Piece]]]) -> None:
        self.slots: dict[int, tuple[torch.dtype, list[_Slot]]] = {}
        size = 0
        # With the widest cells first, all are aligned.
        for field, (dtype, pieces) in sorted(contents.items(), key=lambda c: -c[1][0].itemsize):
            self.slots[field] = dtype, []
            for piece in pieces:
                strides = dense_strides(piece.shape, tuple(range(len(piece.shape))), 1)
                self.slots[field][1].append(_Slot(piece.shape, strides, size // dtype.itemsize))
                size += piece.size * dtype.itemsize
        self.size = size + -size % max(dtype.itemsize for dtype, _ in contents.values())

    def views(self, message: Array, field: int) -> list[Array]:
        dtype, slots = self.slots[field]
        cells = message.view(dtype)
        return [cells.as_strided(*slot) for slot in slots]


class _Round(NamedTuple):
    tag: int
    sent: dict[Shape, _Envelope]
    awaited: dict[Shape, _Envelope]


def swap(shards: Shards, routes: tuple[Route, ...], sent: Parcels, *, is_back: bool) -> Parcels:
    """Sends each field's pieces to their readers, or with `is_back` gradients to the owners."""
    tag, outgoing, incoming = _round_of(routes, is_back)
    device = routes[0].kit.device
    group, operations = shards.group(device), []

    def post(function: Any, peer: Shape, envelope: _Envelope) -> Array:
        message = torch.empty(envelope.size, dtype=torch.uint8, device=device)
        operations.append(dist.P2POp(function, message, shards.rank_at(peer), group, tag))
        return message

    messages = {peer: post(dist.irecv, peer, envelope) for peer, envelope in incoming.items()}
    for peer, envelope in outgoing.items():
        message = post(dist.isend, peer, envelope)
        for field in envelope.slots:
            for room, cells in zip(envelope.views(message, field), sent[field][peer], strict=True):
                room.copy_(cells)
    works = _start(operations, device)
    received: list[dict[Shape, Sequence[Array]]] = [{} for _ in routes]
    for peer, envelope in incoming.items():
        for field in envelope.slots:
            received[field][peer] = envelope.views(messages[peer], field)
    for work in works:
        work.wait()
    return received


def _start(operations: list[dist.P2POp], device: torch.device) -> list[Any]:
    """NCCL needs one batch. On a CPU, gloo's own thread is let run before each operation.

    That thread spins while an operation holds its lock. With no core to spare, it then keeps the
    holder waiting for a whole tick of the scheduler, which is ten times a small exchange.
    """
    if device.type != "cpu" or not hasattr(os, "sched_yield"):
        return dist.batch_isend_irecv(operations) if operations else []
    works = []
    for operation in operations:
        os.sched_yield()
        works += dist.batch_isend_irecv([operation])
    return works


@functools.lru_cache(maxsize=256)
def _round_of(routes: tuple[Route, ...], is_back: bool) -> _Round:
    def envelopes(pieces: Sequence[Mapping[Shape, Sequence[Piece]]]) -> dict[Shape, _Envelope]:
        contents: dict[Shape, dict[int, tuple[torch.dtype, Sequence[Piece]]]] = {}
        for field, (route, by_peer) in enumerate(zip(routes, pieces, strict=True)):
            for peer, each in by_peer.items():
                contents.setdefault(peer, {})[field] = route.kit.dtype, each
        return {peer: _Envelope(each) for peer, each in contents.items()}

    ways = [envelopes([r.outgoing for r in routes]), envelopes([r.incoming for r in routes])]
    tag = zlib.crc32(repr(([*map(_description, routes)], is_back)).encode()) >> 1
    return _Round(tag, ways[is_back], ways[not is_back])


def _description(route: Route) -> object:
    """All that decides the messages of a field. It is equal on all ranks."""
    halos = route.halos
    modes = [border.mode.name for border in halos.plan.borders]
    pieces = [halos.halo(index).pieces for index in halos.blocks.indices()]
    boxes = [[(piece.offset, piece.box) for piece in each] for each in pieces]
    return halos.blocks, halos.wanted, modes, boxes, route.kit.dtype
