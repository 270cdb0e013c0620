"""Finds a call's expansion cheaply: in a cache, or from that of the same call at another size.

PyTorch's meta kernels are mostly Python, and take a third of a millisecond each.
"""

import inspect
from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch.nn.functional as F

from anypad._types import Shape
from anypad.nn._layers.sliding import Sliding
from anypad.nn._model.recording.expansion import (
    Context,
    Expansion,
    Layout,
    Local,
    Operation,
    expanded,
)
from anypad.nn._model.recording.forms import Form, key_of
from anypad.nn._model.statistics import Statistic

_MAX_KEPT = 1 << 12
_kept: dict[Any, Expansion] = {}


def expand(function: Any, form: Form, leaves: Sequence[Any], context: Context) -> Expansion:
    """The expansion of a call whose tensors are given as layouts, in the present `context`."""
    given = [x if type(x) is Layout else key_of(x) for x in leaves]
    if (found := _kept.get(key := (function, form, context, *given))) is not None:
        return found
    if len(_kept) >= _MAX_KEPT:
        _kept.clear()
    x = given[0] if given else None
    # Other Python code may read sizes.
    is_python = inspect.isfunction(function) or is_dataclass(function)
    is_known = not is_python or function.__module__ == F.__name__
    if type(x) is not Layout or not is_known:
        return _kept.setdefault(key, expanded(function, form, leaves))
    kind = len(x.shape), x.dtype, x.device
    any_size = function, form, context, kind, *[... if each == x else each for each in given]
    if (other := _kept.get(any_size)) is None or (layout := layout_after(other, x)) is None:
        found = _kept[any_size] = expanded(function, form, leaves)
        found.template = _template(found)
    else:
        found = _resized(other, layout)
    return _kept.setdefault(key, found)


def _template(expansion: Expansion) -> Operation | None:
    parts = [expansion.whole] if expansion.whole else expansion.operations
    if len(parts) != 1 or len(parts[0].made) != 1 or parts[0].is_view:
        return None
    first, made = parts[0].leaves[0], parts[0].made[0]
    is_first = type(first) is Local and first.number == 0
    return parts[0] if is_first and _is_dense(first.layout) and _is_dense(made.layout) else None


def _is_dense(x: Layout) -> bool:
    return 0 not in x.shape and x == x.dense(x.shape)


def layout_after(expansion: Expansion, x: Layout) -> Layout | None:
    """What a call makes of another first operand, if the items of its one operation tell."""
    if (operation := expansion.template) is None or not _is_dense(x):
        return None
    shape = _shape_after(operation, operation.leaves[0].layout.shape, x.shape)
    return None if shape is None else operation.made[0].layout.dense(shape)


def _resized(other: Expansion, layout: Layout) -> Expansion:
    operation = other.template
    assert operation is not None
    (old,) = operation.made
    twin = replace(operation, made=[Local(old.number, layout)])
    # Those who read a description take its sizes from the batch.
    vars(twin).update(blanks=operation.blanks, described=operation.described)
    results = [twin.made[0] if each == old else each for each in other.results]
    parts = [] if other.whole else [twin]
    return replace(other, operations=parts, whole=other.whole and twin, results=results)


def _shape_after(operation: Operation, old: Shape, new: Shape) -> Shape | None:
    made, changed = operation.made[0].layout.shape, {a for a, n in enumerate(new) if n != old[a]}
    others = [x.layout.shape for x in operation.leaves[1:] if type(x) is Local]
    if operation.rule.family == "pointwise":
        if any(1 in (old[axis], new[axis]) for axis in changed):
            return None
        first, *rest = [x.layout for x in operation.leaves if type(x) is Local]
        return new if made == old and all(x == first or not x.shape for x in rest) else None
    described: Any = operation.described if operation.rule.level == "call" else None
    if old in others or getattr(described, "input", None) is not operation.blanks[0]:
        return None
    if isinstance(described, Statistic):
        # A weight has the length of the channels, or of the axes that are reduced.
        fits = not (described.is_grouped or any(old[a] in s for s in others for a in changed))
        return new if described.normalises and fits and not changed & described.axes else None
    what = described.what
    if not isinstance(what, Sliding) or what.kind not in ("convolution", "max"):
        return None
    if min(changed, default=len(new)) < len(new) - what.rank:
        return None
    try:
        return (*made[: -what.rank], *what.counts(new[-what.rank :]))
    except ValueError:
        return None  # The model must get PyTorch's own error.
