"""Finds the module at which a model stops being periodic."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anypad._checks import as_integer
from anypad.nn._clients.conversion.checking import Probe
from anypad.nn._model.subject import check_further_arguments, check_model


def find_seam(
    model: nn.Module,
    x: torch.Tensor,
    *,
    axis: int = -1,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> str | None:
    """Name the first module whose output does not roll with the input, or return None.

    >>> wraps = torch.nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular")
    >>> model = torch.nn.Sequential(wraps, torch.nn.MaxPool2d(3, 2, 1))
    >>> find_seam(model, torch.randn(1, 3, 8, 8))
    '1'

    The model is run in evaluation mode on `x`, and on `x` rolled by its total stride. A seam that
    a module's own code makes shows in the first child that it calls afterwards, or else in itself.

    Args:
        model: The module to test. It is left as it was.
        x: Its first argument. Random values show a seam best.
        axis: The axis of `x` that should wrap.
        args: Its further positional arguments, which are not rolled.
        kwargs: Its keyword arguments, which are not rolled.

    Returns:
        A name from `model.named_modules()`, or the class's name for the model itself.

    Raises:
        ValueError: If the roll would not change `x`, so that no seam could show.
    """
    check_model(model)
    check_further_arguments(args, kwargs)
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a tensor, but got a {type(x).__name__}")
    if not -x.ndim <= (axis := as_integer(axis, "axis")) < x.ndim:
        raise ValueError(f"axis is {axis}, but x has {x.ndim} axes")
    name = Probe(model, (x, *args), kwargs).first_seam(axis % x.ndim, rolls_others=False)
    return None if name is None else name or type(model).__name__
