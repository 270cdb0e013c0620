"""Runs a model on an input that is too large for its activations to fit in memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anypad._checks import as_positive, check_flag
from anypad._spec.arguments import as_list
from anypad._types import Array
from anypad.nn._layer import label
from anypad.nn._model.subject import check_further_arguments, check_model


def run_tiled(
    model: nn.Module,
    x: Array,
    tile_size: int | Sequence[int],
    *,
    out: Array | None = None,
    progress: bool = False,
    whole: str | Iterable[str] = (),
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Any:
    """Return `model(x)`, to rounding, with one tile's activations in memory at a time.

    >>> layers = torch.nn.Conv2d(3, 8, 3, stride=2, padding=1), torch.nn.GroupNorm(2, 8)
    >>> model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 3, 50, 70)
    >>> torch.allclose(run_tiled(model, x, 16), model(x), atol=1e-5)
    True

    The halo follows from the model. Each statistic over space, as in a group norm, takes one more
    pass over the tiles. There are no gradients.

    Args:
        model: A module in evaluation mode, which returns tensors.
        x: Its first argument, which is cut along the axes that the model slides over. A tensor, or
            anything that `window` reads, such as a Zarr array, which is cast to the model's dtype.
        tile_size: A tile's length in `x` before its halo, for all spatial axes or for each. It is
            rounded up to the model's total stride.
        out: Anything of the result's shape that can be assigned by slices.
        progress: Whether to show a progress bar.
        whole: Names of submodules, such as attention, that run once on all of their input. They
            may be `fnmatch` patterns.
        args: The model's further positional arguments. A mask or a second image is cut with `x`.
        kwargs: Its keyword arguments, likewise.

    Returns:
        `out`, or else what the model returns, on the device of `x`.

    Raises:
        ValueError: If tiles would not give the model's result. The message names the layer, and
            nothing has been written.
    """
    from anypad.nn._tiling.run import run_tiles  # The layers do not need its progress bar.

    check_model(model)
    check_flag(progress, "progress")
    check_further_arguments(args, kwargs)
    if not (getattr(x, "shape", ()) and hasattr(x, "dtype")):
        found = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise ValueError(f"x must be an array with at least one axis, but got {found}")
    sizes = [as_positive(size, "tile_size") for size in as_list(tile_size) or [0]]
    if training := [each for each in model.named_modules() if each[1].training]:
        layers = [each for each in training if next(each[1].children(), None) is None]
        raise ValueError(
            f"{label(*(layers or training)[0])} is in training mode. Call model.eval()"
        )
    with torch.no_grad():
        return run_tiles(model, x, (tuple(args), dict(kwargs or {})), sizes, whole, out, progress)
