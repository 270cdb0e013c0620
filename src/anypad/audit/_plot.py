"""Draws a report."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from anypad.audit._layers import Layer

_MAX_BARS = 24


def draw(foveation: np.ndarray | None, layers: Sequence[Layer], size: str) -> Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
    _draw_foveation(left, foveation)
    uneven = [layer for layer in layers if layer.uneven]
    right.set_title(f"Uneven at {size}: {len(uneven)} of {len(layers)} layers")
    _draw_consumed(right, uneven)
    return figure


def _say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, ha="center", transform=axes.transAxes)
    axes.set_axis_off()


def _draw_foveation(axes: Axes, foveation: np.ndarray | None) -> None:
    axes.set_title("Foveation: paths from each input cell")
    if foveation is None:
        _say(axes, "The paths could not be counted.")
    elif foveation.ndim == 1:
        axes.plot(foveation, drawstyle="steps-mid")
        axes.set(xlabel="Cell", ylabel="Share of the most paths", ylim=(0, 1.05))
    else:
        if foveation.ndim > 2:  # A stride can leave the middle slice with no paths at all.
            depth = int(foveation.reshape(-1, *foveation.shape[-2:]).max((1, 2)).argmax())
            foveation = foveation.reshape(-1, *foveation.shape[-2:])[depth]
            axes.set_xlabel(f"Slice {depth}, which has the most paths")
        image = axes.imshow(foveation, vmin=0, vmax=1, cmap="magma")
        axes.figure.colorbar(image, ax=axes, label="Share of the most paths")


def _draw_consumed(axes: Axes, uneven: Sequence[Layer]) -> None:
    if not uneven:
        _say(axes, "Every layer consumes its padding evenly.")
        return
    shown = uneven[:_MAX_BARS]
    pairs = [max(layer.consumed, key=lambda pair: abs(pair[0] - pair[1])) for layer in shown]
    rows = range(len(shown))
    axes.barh(rows, [-before for before, _ in pairs], label="before the data")
    axes.barh(rows, [after for _, after in pairs], label="after it")
    axes.set_yticks(rows, [layer.name for layer in shown], fontsize=8, parse_math=False)
    reach = max(map(max, pairs)) + 0.2
    first = f" (first {_MAX_BARS} layers)" if len(uneven) > _MAX_BARS else ""
    axes.set(xlim=(-reach, reach), xlabel=f"Cells of padding consumed{first}")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda cells, _: f"{abs(cells):g}"))
    axes.axvline(0, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.legend(loc="lower right")
