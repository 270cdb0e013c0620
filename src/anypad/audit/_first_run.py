"""Finds the cheapest way to run a copy of a model: without values or hooks, if possible."""

from typing import Any

import torch
from torch import nn

from anypad._backends.torch.private import forward_hooks
from anypad._types import Shape
from anypad.audit._advice import spelled
from anypad.audit._sizes import smallest_size
from anypad.audit._trace import EmptyOutputError, PathTrace
from anypad.nn._tracing.subject import Subject


def first_run(
    model: nn.Module, shape: Shape, further: tuple[Any, Any], dtype: torch.dtype | None = None
) -> tuple[Subject, PathTrace]:
    """Traces a copy of the model, and returns the copy and its trace.

    It tries the meta device and no hooks first. But a forward may read values, or need its hooks,
    as those of the transformers library do.
    """
    has_hooks = any(forward_hooks(module) for module in model.modules())
    ways = [(False, False), (False, True), (True, False), (True, True)]
    ways = [way for way in ways if has_hooks or not way[1]]
    while True:
        with_values, keeps_hooks = ways.pop(0)
        subject = Subject(
            model, shape, further, with_values=with_values, keeps_hooks=keeps_hooks, dtype=dtype
        )
        try:
            trace = subject.run(subject.size, PathTrace)
        except EmptyOutputError as error:
            raise _too_small(subject, error) from None
        except Exception as error:
            if "meta" in str(error).lower():
                ways = [way for way in ways if way[0]]
            if not ways:
                raise
            continue
        if trace.layers:
            subject.find_space(trace.layers[0].input_size)
        return subject, trace


def _too_small(subject: Subject, error: EmptyOutputError) -> ValueError:
    smallest = smallest_size(subject, subject.size)
    remedy = f"The smallest input that works is {spelled(smallest)}" if smallest else "Pad it"
    return ValueError(f"an input of {spelled(subject.size)} shrinks to nothing: {error}. {remedy}")
