"""`audit`: traces a model, counts its paths, searches for even sizes and words the advice."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from anypad._checks import as_positive
from anypad._spec.arguments import as_list
from anypad._types import Shape
from anypad.audit import _advice
from anypad.audit._first_run import first_run
from anypad.audit._geometry import geometry_of
from anypad.audit._layers import in_model, wrapping_axes
from anypad.audit._paths import foveation, leading_to
from anypad.audit._report import Report
from anypad.audit._sizes import SizeSearch
from anypad.nn._tracing.subject import check_further_arguments, check_model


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
    subject, trace = first_run(model, _read_shape(input_shape), (args, kwargs))
    layers = [in_model(layer, wrapping_axes(trace.layers)) for layer in trace.layers]
    geometry = geometry_of(trace, subject.space)

    paths, unfollowed, aside = None, trace.hidden, []
    if layers:
        steps, end = trace.graph.steps, trace.ends[-1]
        paths, blocked = foveation(steps, trace.graph.start, end, subject.space)
        unfollowed = list(dict.fromkeys([*blocked, *unfollowed]))
        counted = leading_to(steps, end)
        aside = [a.name for a, node in zip(layers, trace.ends, strict=True) if node not in counted]
    if unfollowed:
        lost = ", so there is no foveation map" if paths is None else ""
        warnings.warn(f"the audit cannot follow {', '.join(unfollowed)}{lost}", stacklevel=2)

    search = SizeSearch(subject, layers, geometry)
    sizes = search.even_sizes(trace)
    multiple = None if search.keeps_size(trace) else search.multiple
    notes: list[str | None] = [_advice.on_evenness(subject.size, layers, sizes, multiple)]
    if paths is not None and aside:
        notes.append(_advice.on_other_branches(layers[-1], aside))
    elif paths is not None:
        notes.append(_advice.on_borders(subject, layers, paths, geometry.stride))
        notes.append(_advice.on_strides(paths, geometry.stride))
    return Report(
        subject.size, layers, sizes, paths, unfollowed, *geometry[:2], [*filter(None, notes)]
    )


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
