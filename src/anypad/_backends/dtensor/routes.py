"""One rank's part in the halo exchange of one field. It is worked out once for each job."""

import functools
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from anypad._backends.dtensor.shards import Split
from anypad._backends.torch.eager import EAGER
from anypad._backends.torch.private import is_plain
from anypad._backends.torch.toolkit import TorchToolkit, describe_dtype, needs_gradient
from anypad._engines.base import Stage
from anypad._engines.portable.blocks import cut
from anypad._layout import dense_strides
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._steps.boxes import Blocks, lengths
from anypad._steps.halos import StandIns, Wanted, halos_of, stand_ins, with_halos
from anypad._steps.in_block import passed_pieces, steps_in_block

_MAX_LAYOUTS = 8  # Of a shard and its fills, for each of which a route keeps a prepared call.


class _EagerToolkit(TorchToolkit):
    def is_static(self, size: int) -> bool:
        """Always true: no tracer sees an exchange, and checking costs as much as a thin copy."""
        return True


class Route:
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


_remembered = functools.lru_cache(maxsize=256)(Route)


def route_of(
    split: Split,
    local: Tensor,
    plan: Plan,
    fills: Fills,
    wanted: Wanted | None = None,
    blocks: Blocks | None = None,
) -> Route:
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
