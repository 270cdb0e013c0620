"""Runs a model on an input that is too large for its activations to fit in memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from anypad._api.convolution_sizes import per_axis
from anypad._checks import as_positive, check_flag
from anypad._types import Array
from anypad.nn._layer import label


def run_tiled(
    model: nn.Module,
    x: Array,
    tile_size: int | Sequence[int],
    *,
    out: Array | None = None,
    progress: bool = False,
) -> Any:
    """Return `model(x)`, to rounding, with one tile's activations in memory at a time.

    >>> layers = torch.nn.Conv2d(3, 8, 3, stride=2, padding=1), torch.nn.GroupNorm(2, 8)
    >>> model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 3, 50, 70)
    >>> torch.allclose(run_tiled(model, x, 16), model(x), atol=1e-5)
    True

    The halo follows from the model. Each statistic over space, as in a group norm, takes one more
    pass over the tiles. There are no gradients.

    Args:
        model: A module in evaluation mode, which takes one tensor and returns tensors.
        x: Of shape (batch, channels, *spatial). A tensor, or anything that `window` reads, such as
            a Zarr array. Anything but a tensor is cast to the model's dtype.
        tile_size: A tile's length in `x` before its halo, for all spatial axes or for each. It is
            rounded up to the model's total stride.
        out: Anything of the result's shape that can be assigned by slices.
        progress: Whether to show a progress bar.

    Returns:
        `out`, or else what the model returns, on the device of `x`.

    Raises:
        ValueError: If tiles would not give the model's result. The message names the layer, and
            nothing has been written.
    """
    # Imported late, since these load private parts of PyTorch that the layers do not need.
    from anypad.nn._tiling.run import run_tiles
    from anypad.nn._tracing.subject import check_model

    check_model(model)
    check_flag(progress, "progress")
    if len(getattr(x, "shape", ())) < 3 or not hasattr(x, "dtype"):
        found = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise ValueError(
            f"x must be an array of shape (batch, channels, *spatial), but got {found}"
        )
    sizes = [
        as_positive(n, "tile_size") for n in per_axis(tile_size, len(x.shape) - 2, "tile_size")
    ]
    if training := [each for each in model.named_modules() if each[1].training]:
        layers = [each for each in training if next(each[1].children(), None) is None]
        raise ValueError(
            f"{label(*(layers or training)[0])} is in training mode. Call model.eval()"
        )
    with torch.no_grad():
        return run_tiles(model, x, sizes, out, progress)
