"""The audit's findings, as data, as text and as a picture."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from anypad import _migrations
from anypad._types import Pair, Shape
from anypad.audit import _advice
from anypad.audit._advice import spelled
from anypad.audit._layers import Layer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = ("Layer", "Mode", "Input", "Output", "Padding", "Consumed", "")


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What `audit` found. It prints as a table with advice.

    Attributes:
        input_size: The spatial size that was audited.
        layers: Each convolution and pool, in call order.
        even_sizes: The nearest spatial sizes below and above at which no layer is uneven. Each is
            None if there is none within a factor of two. Both are `input_size` if that is even.
        foveation: For each spatial cell of the input, the number of paths to the output of the last
            convolution or pool, scaled to a maximum of 1. None if the paths cross an operation that
            cannot be followed.
        unfollowed: The operations that the audit could not follow.
        stride: Per spatial axis, the model's total stride.
        reach: Per spatial axis, the (before, after) input cells that one stride's worth of output
            reads beyond itself. None where that has no bound, or cannot be followed.
    """

    input_size: Shape
    layers: list[Layer]
    even_sizes: tuple[Shape | None, Shape | None]
    foveation: np.ndarray | None
    unfollowed: list[str]
    stride: Shape | None
    reach: tuple[Pair | None, ...] | None
    _notes: Sequence[str]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_migrations.of_report(state, _advice))

    def __repr__(self) -> str:
        rows = [_COLUMNS, *map(_row, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n\n".join(
            ["\n".join(table), *[textwrap.fill(text, 88) for text in self._advice()]]
        )

    def plot(self) -> "Figure":
        """Draw the foveation map and the uneven layers.

        Returns:
            A Matplotlib figure.
        """
        from anypad.audit._plot import draw

        return draw(self.foveation, self.layers, spelled(self.input_size))

    def _advice(self) -> list[str]:
        advice = []
        if self.unfollowed:
            advice.append(f"The audit cannot follow {', '.join(self.unfollowed)}.")
        if not self.layers:
            return [*advice, "No convolution or pool was seen, so there is no padding to judge."]
        return [*advice, *self._geometry(), *self._notes]

    def _geometry(self) -> list[str]:
        if self.stride is None or self.reach is None:
            return []
        axes = ["unbounded" if pair is None else _pairs([pair]) for pair in self.reach]
        reach = f"{' by '.join(axes)} (cells before,after)" if any(self.reach) else axes[0]
        return [f"The total stride is {spelled(self.stride)}, and the reach is {reach}."]


def _pads(layer: Layer) -> bool:
    return any(before or after for before, after in layer.padding)


def _pairs(pairs: Sequence[Pair]) -> str:
    return " ".join(f"{before},{after}" for before, after in pairs)


def _row(layer: Layer) -> tuple[str, ...]:
    mode = layer.mode if isinstance(layer.mode, str) else ", ".join(layer.mode)
    return (
        layer.name,
        mode if _pads(layer) else "-",
        *map(spelled, (layer.input_size, layer.output_size)),
        *map(_pairs, (layer.padding, layer.consumed)),
        "uneven" if layer.uneven else "",
    )
