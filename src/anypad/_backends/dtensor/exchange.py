"""Gives each rank its box of the extension of some DTensors, and the transpose of that."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anypad._backends.dtensor.linear import Boxes, add_up, empty, linear
from anypad._backends.dtensor.messages import swap
from anypad._backends.dtensor.routes import Route, route_of
from anypad._backends.dtensor.shards import Shards
from anypad._backends.torch.toolkit import needs_gradient
from anypad._engines.portable import blocks as portable
from anypad._engines.portable.blocks import Assemble, Part
from anypad._spec.fills import Fills, distinct_fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, as_index, lengths
from anypad._steps.halos import Wanted
from anypad._types import Array, Shape


def pad_shard(shards: Shards, local: Array, plan: Plan, fills: Fills, wanted: Wanted) -> Array:
    """This rank's box, as a new tensor."""
    route = route_of(shards.split, local, plan, fills, wanted)
    return Exchange(shards, [route]).pad([local], [fills])[0]


def fill_shard(shards: Shards, local: Array, plan: Plan, fills: Fills, blocks: Blocks) -> None:
    """Writes the border into `local`, which is one of the `blocks` of the padded tensor."""
    route = route_of(shards.split, local, plan, fills, blocks.spans, blocks)
    _, *pieces = Exchange(shards, [route]).fetch(local)
    assemble = _assembler(route)
    for box, cells in portable.shell_of(
        route.kit, route.halo, pieces, distinct_fills(fills), assemble
    ):
        local[as_index(box)] = cells


def sum_back(shards: Shards, box: Array, plan: Plan, factors: Fills, wanted: Wanted) -> Array:
    """The transpose of `pad_shard`: this rank's block of the adjoint sum of all ranks' boxes."""
    route = route_of(shards.split, box, plan, factors, wanted)
    operands, exchange = shards.shared(*distinct_fills(factors)), Exchange(shards, [route])
    boxes = Boxes(portable.boxes_of(route.halo), tuple(box.shape), route.order)
    anchor, *parts = boxes.split(box)
    addends = portable.transposed_parts(route.kit, route.halo, parts, operands)
    add = _assembler(route, anchor, are_addends=True)
    sums = [
        each[0][1]
        if len(each) == 1 and lengths(each[0][0]) == piece.shape
        else add(each, piece.shape)
        for each, piece in zip(addends, route.halo.pieces, strict=True)
    ]
    return linear(exchange.give_back, exchange.fetch, _with_operands(anchor, operands), *sums)[0]


class Exchange:
    """One round of messages. It holds no tensor, since the autograd graph keeps it alive."""

    def __init__(self, shards: Shards, routes: Sequence[Route]) -> None:
        self.shards, self.routes = shards, tuple(routes)

    def pad(self, blocks: Sequence[Array], fills: Sequence[Fills]) -> list[Array]:
        """Exchanges pieces, and returns this rank's box of each field as a new tensor."""
        received = self._receive([b.detach() if b.requires_grad else b for b in blocks])
        fetched, boxes = self._tracked_pieces(blocks, received), []
        for field, route in enumerate(self.routes):
            operands = self.shards.shared(*distinct_fills(fills[field]))
            box = route.write_box(blocks[field], received[field], operands)
            if box is None:
                anchor, *pieces = fetched.get(field) or _pieces(
                    route, blocks[field], received[field]
                )
                parts = portable.parts_of(
                    route.kit, route.halo, pieces, operands, _assembler(route)
                )
                box = _assembler(route, _with_operands(anchor, operands))(parts, route.box_shape)
            boxes.append(box)
        return boxes

    def _tracked_pieces(
        self, blocks: Sequence[Array], received: Sequence[Mapping[int, Array]]
    ) -> dict[int, Sequence[Array]]:
        """The pieces of the fields that need a gradient. Only those send one back."""
        fields = [field for field, block in enumerate(blocks) if needs_gradient(block)]
        if not fields:
            return {}
        own = Exchange(self.shards, [self.routes[field] for field in fields])
        found = linear(
            own.fetch,
            own.give_back,
            *[blocks[field] for field in fields],
            now=lambda *given: own._with_own(given, [received[field] for field in fields]),
        )
        return dict(zip(fields, own._by_field(found), strict=True))

    def fetch(self, *blocks: Array) -> Sequence[Array]:
        """Sends and receives. Returns for each field an anchor, then the cells of each piece."""
        return self._with_own(blocks, self._receive(blocks))

    def give_back(self, *gradients: Array) -> Sequence[Array]:
        """The transpose of `fetch`."""
        fields = [*zip(self.routes, self._by_field(gradients), strict=True)]
        sent = [
            {owner: [own[1 + n] for n in numbers] for owner, numbers in route.numbers.items()}
            for route, own in fields
        ]
        sums, parcels = [], swap(self.shards, self.routes, sent, is_back=True)
        for (route, (anchor, *own)), received in zip(fields, parcels, strict=True):
            pairs = [p for p in zip(own, route.halo.pieces, strict=True) if not any(p[1].offset)]
            for reader, pieces in route.outgoing.items():
                pairs += zip(received[reader], pieces, strict=True)
            parts = [portable.uncut(route.kit, *pair) for pair in pairs]
            sums.append(add_up(parts, empty(anchor, route.block_shape, route.order)))
        return sums

    def _receive(self, blocks: Sequence[Array]) -> list[dict[int, Array]]:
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
                n: cells
                for o, ns in route.numbers.items()
                for n, cells in zip(ns, each[o], strict=True)
            }
            for route, each in zip(self.routes, parcels, strict=True)
        ]

    def _with_own(
        self, blocks: Sequence[Array], received: Sequence[Mapping[int, Array]]
    ) -> list[Array]:
        return [cells for each in map(_pieces, self.routes, blocks, received) for cells in each]

    def _by_field(self, tensors: Sequence[Array]) -> Iterator[Sequence[Array]]:
        start = 0
        for route in self.routes:
            stop = start + 1 + len(route.halo.pieces)
            yield tensors[start:stop]
            start = stop


def _pieces(route: Route, block: Array, received: Mapping[int, Array]) -> Sequence[Array]:
    return block.new_empty(0), *portable.pieces_of(route.kit, route.halo, block, received)


def _assembler(route: Route, anchor: Array = None, *, are_addends: bool = False) -> Assemble:
    def assemble(parts: Sequence[Part], shape: Shape) -> Array:
        boxes = Boxes([box for box, _ in parts], shape, route.order, are_addends)
        link = parts[0][1].new_empty(0) if anchor is None else anchor
        return boxes.join(link, *[cells for _, cells in parts])

    return assemble


def _with_operands(anchor: Array, operands: Sequence[Any]) -> Array:
    """Makes the anchor depend on each operand that needs a gradient.

    So a rank that reads none of a fill still joins the all-reduce of its gradient.
    """
    for operand in filter(needs_gradient, operands):
        anchor = anchor + operand.reshape(-1)[:0]
    return anchor
