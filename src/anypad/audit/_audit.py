"""`audit`, which puts a report together from the other modules here, and `find_seam`."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anypad._checks import as_integer, as_positive
from anypad._spec.arguments import as_list
from anypad._types import Shape
from anypad.audit import _advice
from anypad.audit._layers import in_model, wrapping_axes
from anypad.audit._paths import foveation
from anypad.audit._report import Report
from anypad.audit._sizes import SizeSearch, smallest_size
from anypad.audit._trace import LayerTrace, geometry_of
from anypad.nn._clients.conversion.checking import Probe
from anypad.nn._model.subject import (
    ModelCopy,
    check_further_arguments,
    check_model,
    first_trace,
    first_weight,
)
from anypad.nn._model.trace import EmptyOutputError


def audit(
    model: nn.Module,
    input_shape: Sequence[int],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Report:
    """Report what padding does to a network. The model is left as it was.

    >>> report = audit(torch.nn.Conv2d(3, 8, 3, stride=2, padding=1), (1, 3, 8, 8))
    >>> report.layers[0].consumed
    ((1, 0), (1, 0))
    >>> report.even_sizes
    ((7, 7), (9, 9))
    >>> report.stride, report.reach
    ((2, 2), ((1, 0), (1, 0)))

    Args:
        model: The module to run. A copy of it is run, in evaluation mode.
        input_shape: The shape of its first argument, usually (batch, channels, *spatial).
        args: Its further positional arguments.
        kwargs: Its keyword arguments.

    Returns:
        A report with `layers`, `even_sizes`, `foveation`, `stride` and `reach`. It prints as a
        table with advice, and `plot()` draws it.

    Raises:
        ValueError: If the input shrinks to nothing. The message names the smallest that works.
    """
    check_model(model)
    check_further_arguments(args, kwargs)
    like = first_weight(model)
    x = torch.empty(_read_shape(input_shape), dtype=getattr(like, "dtype", None), device="meta")
    try:
        model_copy, trace = first_trace(model, (x, *args), kwargs, LayerTrace)
    except EmptyOutputError as error:
        raise _too_small(vars(error)["model_copy"], error) from None
    model_copy.find_space(trace.graph)
    layers = [in_model(layer, wrapping_axes(trace.layers)) for layer in trace.layers]
    geometry = geometry_of(trace.graph, model_copy.space)

    paths, unfollowed, aside = None, list[str](), []
    if layers:
        paths, unfollowed = foveation(trace.graph, trace.ends[-1], geometry)
        counted = {*trace.graph.leading_to(trace.ends[-1:])}
        aside = [a.name for a, node in zip(layers, trace.ends, strict=True) if node not in counted]
    if unfollowed:
        names = ", ".join(unfollowed)
        warnings.warn(
            f"the audit cannot follow {names}, so there is no foveation map", stacklevel=2
        )

    search = SizeSearch(model_copy, layers, geometry)
    sizes = search.even_sizes(trace)
    multiple = None if search.keeps_size(trace) else search.multiple
    notes: list[str | None] = [_advice.on_evenness(model_copy.size, layers, sizes, multiple)]
    if paths is not None and aside:
        notes.append(_advice.on_other_branches(layers[-1], aside))
    elif paths is not None:
        notes.append(_advice.on_borders(model_copy, layers, paths, geometry.stride))
        notes.append(_advice.on_strides(paths, geometry.stride))
    return Report(
        input_size=model_copy.size,
        layers=layers,
        even_sizes=sizes,
        foveation=paths,
        unfollowed=unfollowed,
        stride=geometry.stride,
        reach=geometry.reach,
        _notes=[note for note in notes if note],
    )


def _too_small(model_copy: ModelCopy, error: EmptyOutputError) -> ValueError:
    model_copy.find_space(model_copy.trace.graph)
    smallest = smallest_size(model_copy, model_copy.size)
    remedy = (
        f"The smallest input that works is {_advice.spelled(smallest)}" if smallest else "Pad it"
    )
    size = _advice.spelled(model_copy.size)
    return ValueError(f"an input of {size} shrinks to nothing: {error}. {remedy}")


def _read_shape(input_shape: Any) -> Shape:
    is_array = hasattr(input_shape, "shape") and hasattr(input_shape, "dtype")
    if is_array and (len(input_shape.shape) > 1 or "int" not in str(input_shape.dtype)):
        raise TypeError(
            f"input_shape must be a shape, but got an array of shape {tuple(input_shape.shape)}. "
            "Pass its .shape"
        )
    shape = tuple(as_positive(length, "a length in input_shape") for length in as_list(input_shape))
    if len(shape) < 2:
        raise ValueError(f"input_shape must be (batch, channels, *spatial), but got {shape}")
    return shape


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
