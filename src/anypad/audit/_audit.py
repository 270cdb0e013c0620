"""Puts the audit together."""

import contextlib
import warnings
from collections.abc import Sequence

from torch import nn

from anypad._spec.arguments import as_list
from anypad._types import Shape, as_positive
from anypad.audit._paths import foveation, leading_to
from anypad.audit._report import Report, spelled
from anypad.audit._sizes import even_sizes, smallest_size
from anypad.audit._subject import Subject
from anypad.audit._trace import EmptyOutputError, Trace


def audit(model: nn.Module, input_shape: Sequence[int]) -> Report:
    """Report what padding does to a network. The model is left as it was.

    >>> report = audit(torch.nn.Conv2d(3, 8, 3, stride=2, padding=1), (1, 3, 8, 8))
    >>> report.layers[0].consumed
    ((1, 0), (1, 0))
    >>> report.even_sizes
    ((7, 7), (9, 9))

    `input_shape` is (batch, channels, *spatial). The report has `layers`, `even_sizes` and
    `foveation`; it prints as a table with advice, and `plot()` draws it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got a {type(model).__name__}")
    shape = tuple(as_positive(length, "a length in input_shape") for length in as_list(input_shape))
    if len(shape) < 2:
        raise ValueError(f"input_shape must be (batch, channels, *spatial), but got {shape}")
    subject, trace = _first_run(model, shape)

    paths, unfollowed, aside = None, trace.hidden, []
    if trace.layers:
        subject.find_space(trace.layers[0])
        steps, end = trace.graph.steps, trace.ends[-1]
        paths, blocked = foveation(steps, trace.graph.start, end, subject.space)
        unfollowed = list(dict.fromkeys([*blocked, *unfollowed]))
        counted = leading_to(steps, end)
        aside = [
            a.name for a, node in zip(trace.layers, trace.ends, strict=True) if node not in counted
        ]
    if unfollowed:
        lost = ", so there is no foveation map" if paths is None else ""
        warnings.warn(f"the audit cannot follow {', '.join(unfollowed)}{lost}", stacklevel=2)
    sizes = even_sizes(subject, subject.size, trace.layers)
    return Report(subject.size, trace.layers, sizes, paths, unfollowed, aside)


def _first_run(model: nn.Module, shape: Shape) -> tuple[Subject, Trace]:
    subject = Subject(model, shape, with_values=False)
    size = subject.size
    try:
        with contextlib.suppress(RuntimeError, TypeError):  # Its forward may look at values.
            return subject, subject.run(size)
        subject = Subject(model, shape, with_values=True)
        return subject, subject.run(size)
    except EmptyOutputError as error:
        smallest = smallest_size(subject, size)
        remedy = f"The smallest input that works is {spelled(smallest)}" if smallest else "Pad it"
        raise ValueError(
            f"an input of {spelled(size)} shrinks to nothing: {error}. {remedy}"
        ) from None
