"""Gives each rank its box of the extension of some DTensors, and the transpose of that.

A rank *fetches* the pieces of its halo, and then runs the steps that make its box from them. The
fetch is a linear map from shards to pieces. Its transpose, `give_back`, sends the gradient of each
piece to its owner. For autograd, the pieces of all fields are one flat list, in which each field's
follow an anchor.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from anypad._backends.dtensor.linear import Boxes, LinearMap, add_up, empty
from anypad._backends.dtensor.messages import HaloRoute, route_of, swap
from anypad._backends.dtensor.shards import Shards
from anypad._backends.torch.toolkit import needs_gradient
from anypad._engines.portable import blocks as portable
from anypad._engines.portable.blocks import Assemble, Part
from anypad._spec.fills import Fills, distinct_fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, as_index, lengths
from anypad._steps.halos import Wanted
from anypad._types import Shape


def pad_shard(shards: Shards, local: Tensor, plan: Plan, fills: Fills, wanted: Wanted) -> Tensor:
    """This rank's box, as a new tensor."""
    route = route_of(shards.split, local, plan, fills, wanted)
    (box,) = Exchange(shards, [route]).pad([local], [fills])
    return box


def fill_shard(shards: Shards, local: Tensor, plan: Plan, fills: Fills, blocks: Blocks) -> None:
    """Writes the border into `local`, which is one of the `blocks` of the padded tensor."""
    route = route_of(shards.split, local, plan, fills, blocks.spans, blocks)
    _, *pieces = Exchange(shards, [route]).fetch(local)
    operands, assemble = distinct_fills(fills), _assembler(route)
    for box, cells in portable.shell_of(route.kit, route.halo, pieces, operands, assemble):
        local[as_index(box)] = cells


def sum_back(shards: Shards, box: Tensor, plan: Plan, factors: Fills, wanted: Wanted) -> Tensor:
    """The transpose of `pad_shard`: this rank's block of the adjoint sum of all ranks' boxes."""
    route = route_of(shards.split, box, plan, factors, wanted)
    operands, exchange = shards.shared(*distinct_fills(factors)), Exchange(shards, [route])
    boxes = Boxes(portable.boxes_of(route.halo), tuple(box.shape), route.order)
    anchor, *parts = boxes.split(box)
    addends = portable.transposed_parts(route.kit, route.halo, parts, operands)
    add = _assembler(route, anchor, are_addends=True)

    def total(addends: Sequence[Part], shape: Shape) -> Tensor:
        if len(addends) == 1:
            ((box, cells),) = addends
            if lengths(box) == shape:
                return cells  # type: ignore[no-any-return]
        return add(addends, shape)  # type: ignore[no-any-return]

    sums = [total(each, p.shape) for each, p in zip(addends, route.halo.pieces, strict=True)]
    give_back = LinearMap(exchange.give_back, exchange.fetch)
    (block,) = give_back(_with_operands(anchor, operands), *sums)
    return block


class _Fetched(NamedTuple):
    """The cells of each piece of one field's halo, or their gradients."""

    anchor: Tensor
    pieces: Sequence[Tensor]


class Exchange:
    """One round of messages. It holds no tensor, since the autograd graph keeps it alive."""

    def __init__(self, shards: Shards, routes: Sequence[HaloRoute]) -> None:
        self.shards, self.routes = shards, tuple(routes)

    def pad(self, blocks: Sequence[Tensor], fills: Sequence[Fills]) -> list[Tensor]:
        """Exchanges pieces, and returns this rank's box of each field as a new tensor."""
        received = self._receive([b.detach() if b.requires_grad else b for b in blocks])
        tracked, boxes = self._tracked(blocks, received), []
        for field, route in enumerate(self.routes):
            operands = self.shards.shared(*distinct_fills(fills[field]))
            box = route.write_box(blocks[field], received[field], operands)
            if box is None:
                fetched = tracked.get(field) or _with_own(route, blocks[field], received[field])
                box = _joined_box(route, fetched, operands)
            boxes.append(box)
        return boxes

    def _tracked(
        self, blocks: Sequence[Tensor], received: Sequence[Mapping[int, Tensor]]
    ) -> dict[int, _Fetched]:
        """The pieces of the fields that need a gradient. Only those send one back."""
        fields = [field for field, block in enumerate(blocks) if needs_gradient(block)]
        if not fields:
            return {}
        exchange = Exchange(self.shards, [self.routes[field] for field in fields])

        def fetched_already(*blocks: Tensor) -> Sequence[Tensor]:
            return exchange._flat(blocks, [received[field] for field in fields])

        fetch = LinearMap(exchange.fetch, exchange.give_back)
        flat = fetch(*[blocks[field] for field in fields], shortcut=fetched_already)
        return dict(zip(fields, exchange._by_field(flat), strict=True))

    def fetch(self, *blocks: Tensor) -> Sequence[Tensor]:
        """Sends and receives. Returns for each field an anchor, then the cells of each piece."""
        return self._flat(blocks, self._receive(blocks))

    def give_back(self, *flat: Tensor) -> Sequence[Tensor]:
        """The transpose of `fetch`."""
        gradients = [*self._by_field(flat)]
        sent = [
            {
                owner: [own.pieces[number] for number in numbers]
                for owner, numbers in route.incoming_numbers.items()
            }
            for route, own in zip(self.routes, gradients, strict=True)
        ]
        parcels = swap(self.shards, self.routes, sent, is_back=True)
        return [*map(_block_gradient, self.routes, gradients, parcels)]

    def _receive(self, blocks: Sequence[Tensor]) -> list[dict[int, Tensor]]:
        """For each field, the pieces that come from other ranks, by number."""
        sent = [
            {
                reader: [portable.cut(route.kit, block, piece) for piece in pieces]
                for reader, pieces in route.outgoing.items()
            }
            for route, block in zip(self.routes, blocks, strict=True)
        ]
        parcels = swap(self.shards, self.routes, sent, is_back=False)
        return [
            {
                number: cells
                for owner, numbers in route.incoming_numbers.items()
                for number, cells in zip(numbers, by_owner[owner], strict=True)
            }
            for route, by_owner in zip(self.routes, parcels, strict=True)
        ]

    def _flat(
        self, blocks: Sequence[Tensor], received: Sequence[Mapping[int, Tensor]]
    ) -> list[Tensor]:
        fields = map(_with_own, self.routes, blocks, received)
        return [tensor for field in fields for tensor in (field.anchor, *field.pieces)]

    def _by_field(self, flat: Sequence[Tensor]) -> Iterator[_Fetched]:
        start = 0
        for route in self.routes:
            stop = start + 1 + len(route.halo.pieces)
            yield _Fetched(flat[start], flat[start + 1 : stop])
            start = stop


def _with_own(route: HaloRoute, block: Tensor, received: Mapping[int, Tensor]) -> _Fetched:
    """The pieces that were received, and those that lie in the rank's own block."""
    return _Fetched(block.new_empty(0), portable.pieces_of(route.kit, route.halo, block, received))


def _block_gradient(
    route: HaloRoute, own: _Fetched, by_reader: Mapping[Shape, Sequence[Tensor]]
) -> Tensor:
    """Adds up the gradients of all the pieces of this rank's block, whoever read them."""
    parts = [
        portable.uncut(route.kit, gradient, piece)
        for gradient, piece in zip(own.pieces, route.halo.pieces, strict=True)
        if not any(piece.offset)
    ]
    for reader, pieces in route.outgoing.items():
        for gradient, piece in zip(by_reader[reader], pieces, strict=True):
            parts.append(portable.uncut(route.kit, gradient, piece))
    return add_up(parts, empty(own.anchor, route.block_shape, route.order))


def _joined_box(
    route: HaloRoute, fetched: _Fetched, operands: Sequence[Tensor | complex]
) -> Tensor:
    """The rank's box, in operations that autograd can follow."""
    parts = portable.parts_of(route.kit, route.halo, fetched.pieces, operands, _assembler(route))
    boxes, cells = [box for box, _ in parts], [cells for _, cells in parts]
    anchor = _with_operands(fetched.anchor, operands)
    return Boxes(boxes, route.box_shape, route.order).join(anchor, *cells)


def _assembler(
    route: HaloRoute, anchor: Tensor | None = None, *, are_addends: bool = False
) -> Assemble:
    def assemble(parts: Sequence[Part], shape: Shape) -> Tensor:
        boxes, cells = [box for box, _ in parts], [cells for _, cells in parts]
        link = cells[0].new_empty(0) if anchor is None else anchor
        return Boxes(boxes, shape, route.order, are_addends).join(link, *cells)

    return assemble


def _with_operands(anchor: Tensor, operands: Sequence[Tensor | complex]) -> Tensor:
    """Makes the anchor depend on each operand that needs a gradient.

    So a rank that reads none of a fill still joins the all-reduce of its gradient.
    """
    for operand in operands:
        if isinstance(operand, Tensor) and needs_gradient(operand):
            anchor = anchor + operand.reshape(-1)[:0]
    return anchor
