"""The audit's findings, as data, as text and as a picture."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anypad._types import Pair, Shape
from anypad.audit._layers import Layer

_COLUMNS = ("Layer", "Mode", "Input", "Output", "Padding", "Consumed", "")
_FAINT = 0.5  # A cell with less than this share of the most paths is under-used.


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    input_size: Shape
    layers: list[Layer]
    even_sizes: tuple[Shape | None, Shape | None]
    foveation: np.ndarray | None  # None if an operation could not be followed.
    unfollowed: list[str]
    _aside: list[str]  # The layers that do not feed the last one.

    def __repr__(self) -> str:
        rows = [_COLUMNS, *map(_row, self.layers)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n\n".join(
            ["\n".join(table), *[textwrap.fill(text, 88) for text in self._advice()]]
        )

    def plot(self) -> Any:
        """A Matplotlib figure of the foveation map and the uneven layers."""
        from anypad.audit._plot import draw

        return draw(self.foveation, self.layers, spelled(self.input_size))

    def _advice(self) -> list[str]:
        advice = []
        if self.unfollowed:
            advice.append(f"The audit cannot follow {', '.join(self.unfollowed)}.")
        if not self.layers:
            return [*advice, "No convolution or pool was seen, so there is no padding to judge."]
        advice.append(self._evenness())
        if self.foveation is not None:
            advice.append(self._borders(self.foveation))
        return advice

    def _evenness(self) -> str:
        uneven, size = sum(layer.uneven for layer in self.layers), spelled(self.input_size)
        if not uneven:
            return f"At {size}, every layer consumes its padding evenly. Keep this size."
        finding = (
            f"At {size}, {uneven} of {len(self.layers)} layers "
            f"consume{'s' * (uneven == 1)} more padding on one side, which a network can learn "
            "as a bias in position."
        )
        if sizes := " or ".join(spelled(each) for each in self.even_sizes if each):
            return f"{finding} Use inputs of {sizes}, where no layer does."
        return (
            f"{finding} The model takes no size within a factor of two that mends it. Unless you "
            "mean it, as in a causal layer, pad both sides alike, and give strided layers an even "
            "kernel for even sizes and an odd one for odd sizes."
        )

    def _borders(self, foveation: np.ndarray) -> str:
        if self._aside:
            return (
                f"The foveation map ends at {self.layers[-1].name}, so it leaves out the paths "
                f"through {len(self._aside)} other layers, such as {self._aside[-1]}. To see them "
                "all, audit a model that ends in one convolution or pool."
            )
        faint = float((foveation < _FAINT).mean())
        if not faint:
            return "Every input cell has at least half the paths of the best-connected one."
        finding = (
            f"{faint:.0%} of the input has under half the paths of the best-connected cell, and "
            f"the weakest cell has {100 * foveation.min():.2g}%."
        )
        if all(layer.mode in ("circular", "symmetric") for layer in self.layers if _pads(layer)):
            return (
                f"{finding} That comes from strides or from layers that do not pad. If every cell "
                "matters, pad those layers too, and make each kernel a multiple of its stride."
            )
        return (
            f"{finding} If the border matters, try anypad.nn.convert(model, 'symmetric'), or "
            "'circular' on axes that wrap, and fine-tune."
        )


def spelled(size: Shape) -> str:
    return "x".join(map(str, size))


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
        "uneven" * layer.uneven,
    )
