"""Finds a call's expansion cheaply: in a cache, or from that of the same call at another size.

PyTorch's meta kernels are mostly Python, and take a third of a millisecond each.
"""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F

from anypad._types import Shape
from anypad.nn._batching.expansion import Context, Expansion, Layout, Local, Operation, expanded
from anypad.nn._batching.forms import Form, key_of
from anypad.nn._model.statistics import Statistic
from anypad.nn._sliding import Sliding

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
    # Other Python functions may read sizes.
    is_known = not inspect.isfunction(function) or function.__module__ == F.__name__
    if type(x) is not Layout or not is_known:
        return _kept.setdefault(key, expanded(function, form, leaves))
    kind = len(x.shape), x.dtype, x.device
    any_size = function, form, context, kind, *[... if each == x else each for each in given]
    if (other := _kept.get(any_size)) is None or (found := _resized(other, x)) is None:
        found = _kept[any_size] = expanded(function, form, leaves)
    return _kept.setdefault(key, found)


def _resized(other: Expansion, x: Layout) -> Expansion | None:
    """The expansion for another first operand, if the items of one operation say what it makes."""
    operation = other.whole or (other.operations[0] if len(other.operations) == 1 else None)
    if operation is None or len(operation.made) != 1 or operation.is_view:
        return None
    (old,), first = operation.made, operation.leaves[0]
    if type(first) is not Local or first.number or min(*x.shape, *first.layout.shape, 2) == 0:
        return None
    is_dense = all(each == each.dense(each.shape) for each in (x, first.layout, old.layout))
    shape = _shape_after(operation, first.layout.shape, x.shape) if is_dense else None
    if shape is None:
        return None
    new = Local(old.number, old.layout.dense(shape))
    twin = replace(operation, made=[new])
    # Those who read a description take its sizes from the batch.
    vars(twin).update(blanks=operation.blanks, described=operation.described)
    results = [new if each == old else each for each in other.results]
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
