"""Builds one block's box from its pieces, and the transpose of that. Backends move the pieces."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from anypad._engines.portable import cells
from anypad._engines.portable.functional import Functional
from anypad._engines.portable.held import Held, Spans
from anypad._steps.adjoint import prepares_operand
from anypad._steps.boxes import as_index, lengths, relative
from anypad._steps.halos import Halo, Overlap, Piece
from anypad._steps.kinds import X, Y
from anypad._toolkit import Toolkit
from anypad._types import Array, Box, Numeric, Shape

Part: TypeAlias = tuple[Box, Array]  # Some cells, and where they lie in a new array.
# A library's fastest way to build an array of a given shape from parts that cover each cell once.
Assemble: TypeAlias = Callable[[Sequence[Part], Shape], Array]


def cut(kit: Toolkit, block: Array, piece: Piece) -> Array:
    """The cells that an owner sends for one piece: a slice of its block, or a partial reduction.

    The result may be a view.
    """
    found, share = block[piece.index], piece.share
    if share is None:
        return found
    row = share.mode.summarise(kit, found, share.axis)
    return kit.cast(row if share.weight == 1 else row * share.weight, kit.dtype)


def pieces_of(kit: Toolkit, halo: Halo, block: Array, received: Mapping[int, Array]) -> list[Array]:
    """The cells of each piece: those that were received, by number, and the block's own."""
    return [
        received[number] if number in received else cut(kit, block, piece)
        for number, piece in enumerate(halo.pieces)
    ]


def uncut(kit: Toolkit, gradient: Array, piece: Piece) -> Part:
    """The transpose of `cut`: what to add to the gradient of the owner's block."""
    shape, share = lengths(piece.box), piece.share
    if share is not None:
        gradient = kit.broadcast(gradient * (share.weight / shape[share.axis]), shape)
    return piece.box, gradient


class _Mosaic(Held):
    """A buffer of which only some pieces are at hand."""

    def __init__(
        self, halo: Halo, buffer: int, pieces: Sequence[Array], assemble: Assemble
    ) -> None:
        self.halo, self.buffer, self.pieces, self.assemble = halo, buffer, pieces, assemble

    def part(self, kit: Toolkit, box: Any) -> Array:
        parts = _placed(self.pieces, self.halo.overlaps(self.buffer, box))
        return parts[0][1] if len(parts) == 1 else self.assemble(parts, lengths(box))


def _placed(pieces: Sequence[Array], overlaps: Sequence[Overlap]) -> list[Part]:
    return [(each.in_box, _within(pieces[each.piece], each.in_piece)) for each in overlaps]


def _within(array: Array, box: Box) -> Array:
    return array if lengths(box) == tuple(array.shape) else array[as_index(box)]


def parts_of(
    kit: Toolkit,
    halo: Halo,
    pieces: Sequence[Array],
    operands: Sequence[Numeric],
    assemble: Assemble,
) -> list[Part]:
    """The parts of a block's box: pieces of the data, and each slab of the shell."""
    return [*_placed(pieces, halo.copies), *shell_of(kit, halo, pieces, operands, assemble)]


def shell_of(
    kit: Toolkit,
    halo: Halo,
    pieces: Sequence[Array],
    operands: Sequence[Numeric],
    assemble: Assemble,
) -> list[Part]:
    """Runs the steps of each slab of the shell, and returns the slabs as parts."""
    parts = []
    for slab in halo.slabs:
        engine = Functional(kit, operands)
        engine.made = {buffer: _Mosaic(halo, buffer, pieces, assemble) for buffer in halo.places}
        engine.run(slab.steps)
        parts.append((relative(slab.box, halo.box), engine.made[Y].array))
    return parts


def boxes_of(halo: Halo) -> list[Box]:
    """The boxes of the parts that `parts_of` returns, in the same order."""
    slabs = [relative(slab.box, halo.box) for slab in halo.slabs]
    return [*[each.in_box for each in halo.copies], *slabs]


def transposed_parts(
    kit: Toolkit, halo: Halo, gradients: Sequence[Array], factors: Sequence[Numeric]
) -> list[list[Part]]:
    """The transpose of `parts_of`: the addends of each piece's gradient, from each part's."""
    addends: list[list[Part]] = [[] for _ in halo.pieces]
    for each, gradient in zip(halo.copies, gradients, strict=False):
        addends[each.piece].append((each.in_piece, gradient))

    def add(buffer: int, box: Spans, array: Array) -> None:
        for each in halo.overlaps(buffer, box):  # type: ignore[arg-type]
            addends[each.piece].append((each.in_piece, _within(array, each.in_box)))

    for slab, gradient in zip(halo.slabs, gradients[len(halo.copies) :], strict=True):
        engine, sums = Functional(kit, factors), {Y: Held(gradient, slab.box)}
        engine.run([step for step in slab.steps if prepares_operand(step)])
        steps = [step for step in slab.steps if not prepares_operand(step)]
        for action, found in engine.run_backwards(steps, sums, {}):
            for box, addend in cells.spread(kit, action, found, halo.data.box):
                add(X, box, addend)
        for buffer, held in sums.items():  # Only the buffers of partial means are left.
            add(buffer, held.box, held.array)
    return addends
