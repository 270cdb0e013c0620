"""Gives each rank its box of a DTensor's extension, and the transpose of that.

All pieces for one neighbour travel as one point-to-point message, whose tag is a checksum of the
job. So a message from a rank that is on another job, or was given other arguments, never matches:
the wait ends in the process group's timeout, and not in a wrong halo.
"""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from anypad._backends.dtensor.linear import Boxes, add_up, empty, linear
from anypad._backends.dtensor.shards import Shards
from anypad._backends.torch.toolkit import TorchToolkit, needs_gradient
from anypad._engines.portable import blocks as portable
from anypad._engines.portable.blocks import Part
from anypad._spec.fills import Fills, distinct_fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, as_index, lengths
from anypad._steps.halos import Halos, Piece, Wanted, halos_of
from anypad._types import Array, Box, Shape


class _EagerToolkit(TorchToolkit):
    def is_static(self, size: int) -> bool:
        """Always true: no tracer sees an exchange, and checking costs as much as a thin copy."""
        return True


class Exchange:
    """One rank's part in a halo exchange.

    It holds no tensor, since the autograd graph keeps it alive.
    """

    def __init__(
        self,
        shards: Shards,
        like: Array,
        plan: Plan,
        fills: Fills,
        wanted: Wanted,
        blocks: Blocks | None = None,
    ) -> None:
        self.shards, self.kit = shards, _EagerToolkit(like)
        blocks, is_tracked = blocks or shards.blocks(plan.shape), needs_gradient(like)
        self.halos = halos_of(plan, fills, blocks, wanted, self.kit.info, is_tracked=is_tracked)
        self.halo = self.halos.halo(shards.index)
        self.numbers = self.halos.incoming(shards.index)
        self.incoming = {o: [self.halo.pieces[n] for n in ns] for o, ns in self.numbers.items()}
        self.outgoing = self.halos.outgoing(shards.index)

    def pad(self, local: Array, fills: Fills) -> Array:
        """Exchanges pieces, and returns this rank's box as a new tensor."""
        operands = self.shards.shared(*distinct_fills(fills))
        anchor, *pieces = linear(self._fetch, self._give_back, local)
        parts = portable.parts_of(self.kit, self.halo, pieces, operands, self._assemble)
        return self._assemble(parts, lengths(self.halo.box), _with_operands(anchor, operands))

    def fill_halo(self, local: Array, fills: Fills) -> None:
        """Exchanges pieces, and writes the border into `local`.

        The rank's box must be its block.
        """
        _, *pieces = self._fetch(local)
        operands = distinct_fills(fills)
        for box, cells in portable.shell_of(self.kit, self.halo, pieces, operands, self._assemble):
            local[as_index(box)] = cells

    def adjoint(self, box: Array, factors: Fills) -> Array:
        """The transpose of `pad`: this rank's block of the adjoint sum of all ranks' boxes."""
        operands = self.shards.shared(*distinct_fills(factors))
        boxes = Boxes(portable.boxes_of(self.halo), tuple(box.shape), self.shards.order)
        anchor, *parts = boxes.split(box)
        addends = portable.transposed_parts(self.kit, self.halo, parts, operands)
        sums = [
            self._assemble(each, piece.shape, anchor, are_addends=True)
            if len(each) != 1 or lengths(each[0][0]) != piece.shape
            else each[0][1]
            for each, piece in zip(addends, self.halo.pieces, strict=True)
        ]
        return linear(self._give_back, self._fetch, _with_operands(anchor, operands), *sums)[0]

    def _assemble(
        self, parts: Sequence[Part], shape: Shape, anchor: Array = None, are_addends: bool = False
    ) -> Array:
        places: list[Box] = [box for box, _ in parts]
        anchor = parts[0][1].new_empty(0) if anchor is None else anchor
        boxes = Boxes(places, shape, self.shards.order, are_addends)
        return boxes.join(anchor, *[cells for _, cells in parts])

    def _fetch(self, local: Array) -> Sequence[Array]:
        """Sends and receives pieces. Returns an anchor, then the cells of each piece."""
        sent = {
            reader: [portable.cut(self.kit, local, piece) for piece in pieces]
            for reader, pieces in self.outgoing.items()
        }
        found: dict[int, Array] = {}
        for owner, cells in self._swap(local, sent, self.incoming, "pieces").items():
            found.update(zip(self.numbers[owner], cells, strict=True))
        return local.new_empty(0), *portable.pieces_of(self.kit, self.halo, local, found)

    def _give_back(self, anchor: Array, *gradients: Array) -> Sequence[Array]:
        """The transpose of `_fetch`."""
        sent = {owner: [gradients[n] for n in numbers] for owner, numbers in self.numbers.items()}
        pairs = [p for p in zip(gradients, self.halo.pieces, strict=True) if not any(p[1].offset)]
        for reader, cells in self._swap(anchor, sent, self.outgoing, "gradients").items():
            pairs += zip(cells, self.outgoing[reader], strict=True)
        shape = lengths(self.halos.blocks.box(self.shards.index))
        parts = [portable.uncut(self.kit, *pair) for pair in pairs]
        return (add_up(parts, empty(anchor, shape, self.shards.order)),)

    def _swap(
        self,
        like: Array,
        sent: Mapping[Shape, Sequence[Array]],
        awaited: Mapping[Shape, Sequence[Piece]],
        what: str,
    ) -> dict[Shape, list[Array]]:
        """Sends the tensors in `sent` and receives the pieces in `awaited`, both keyed by block."""
        tag, operations, received = _tag(self.halos, like.dtype, what), [], {}
        group = self.shards.group(like.device)

        def post(function: Any, index: Shape, shapes: Sequence[torch.Size]) -> list[Array]:
            sizes, rank = [shape.numel() for shape in shapes], self.shards.rank_of(index)
            message = like.new_empty(sum(sizes))
            # As bytes, since no backend sends every dtype.
            operations.append(dist.P2POp(function, message.view(torch.uint8), rank, group, tag))
            return [
                part.view(shape) for part, shape in zip(message.split(sizes), shapes, strict=True)
            ]

        for index, pieces in awaited.items():
            received[index] = post(dist.irecv, index, [torch.Size(each.shape) for each in pieces])
        for index, parts in sent.items():
            rooms = post(dist.isend, index, [part.shape for part in parts])
            for room, part in zip(rooms, parts, strict=True):
                room.copy_(part)
        for work in dist.batch_isend_irecv(operations) if operations else []:
            work.wait()
        return received


@functools.lru_cache(maxsize=256)
def _tag(halos: Halos, dtype: torch.dtype, what: str) -> int:
    """The tag of an exchange's messages: a checksum of the job, equal on all ranks."""
    modes = [border.mode.name for border in halos.plan.borders]
    pieces = [halos.halo(index).pieces for index in halos.blocks.indices()]
    boxes = [[(piece.offset, piece.box) for piece in each] for each in pieces]
    return zlib.crc32(repr((halos.blocks, halos.wanted, modes, boxes, dtype, what)).encode()) >> 1


def _with_operands(anchor: Array, operands: Sequence[Any]) -> Array:
    """Makes the anchor depend on each operand that needs a gradient.

    So a rank that reads none of a fill still joins the all-reduce of its gradient.
    """
    for operand in filter(needs_gradient, operands):
        anchor = anchor + operand.reshape(-1)[:0]
    return anchor
