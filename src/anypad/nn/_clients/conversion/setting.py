"""What `convert` tells one module: its modes, and what is known of the model without running it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from anypad._spec.modes.base import Mode
from anypad._spec.modes.names import Modes, sides_of
from anypad.nn._clients.conversion.routes import TracedRoutes
from anypad.nn._layers.boundary import Side, SidePair, closing, per_side, tensor_operands


@dataclass
class Setting:
    modes: tuple[Modes, ...]  # The latest first. Each serves the sides that those before leave.
    name: str = "the model"
    is_root: bool = False  # True for the module that `convert` was given.
    model_rank: int = 0  # That of the model's highest convolution layers, or 0.
    causal: tuple[int, ...] = ()  # The spatial axes that its layers show to be causal.
    traced: TracedRoutes = field(default_factory=TracedRoutes)  # Shared by all the modules.
    closes: bool = field(init=False)  # True if some axis is joined to itself.

    def __post_init__(self) -> None:
        pairs = [pair for mode in self.modes for pair in per_side(mode, 1)]
        self.closes = any(closing(pair)[1] is not None for pair in pairs)

    @property
    def entries(self) -> int:
        """The length of the latest mode, or 0 if it is one mode for all axes."""
        return len(self.modes[0]) if isinstance(self.modes[0], (list, tuple)) else 0

    @property
    def tells_axes_apart(self) -> bool:
        """True if the spatial axes do not all get the same modes."""
        axes = range(-max(self.model_rank, self.entries), 0)
        return len({repr(self.sides_at(axis, self.causal)) for axis in axes}) > 1

    def sides_at(self, axis: int | None, causal: tuple[int, ...] = ()) -> SidePair:
        """The modes of one spatial axis, counted from the end. None leaves a side as it is."""
        before = after = None
        if axis is None:
            return before, after
        for mode in self.modes:
            if isinstance(mode, (list, tuple)):
                first, last = sides_of(mode[axis] if -axis <= len(mode) else None)
            else:
                first, last = sides_of(None if axis in causal else mode)
            before, after = first if before is None else before, last if after is None else after
        return before, after

    def for_input(
        self, pair: SidePair, x: torch.Tensor, spatial: tuple[int | None, ...] = ()
    ) -> SidePair:
        """Modes with their fills on the device of `x`, and the axes that they name in its order.

        `spatial` says which spatial axis each of its axes is.
        """

        def find(axis: Any, _: str) -> Any:
            if axis in spatial:
                return spatial.index(axis) - len(spatial)
            if spatial and -axis <= max(self.model_rank, 2):
                raise self.refusal(f"its mode reads along axis {axis}, which this call lacks")
            return axis

        def moved(side: Side) -> Side:
            if not isinstance(side, Mode):
                return side
            fills = {field: each.to(x.device) for field, each in tensor_operands(side).items()}
            return (side.with_operands(fills) if fills else side).with_axis_numbers(find)

        return moved(pair[0]), moved(pair[1])

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"convert cannot give {self.name} its boundary: {reason}. Pass convert an example of "
            "the whole model's input, or name that module in skip"
        )
