"""Runs a model on items of different sizes, and gives each the answer that it would get alone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anypad.nn._batching.run import BatchRun
from anypad.nn._model.subject import check_further_arguments, check_initialised, check_model
from anypad.nn._recording.program import without_collection


def run_batch(
    model: nn.Module,
    items: Iterable[torch.Tensor],
    *,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> list[Any]:
    """Return what a model gives each item alone, to rounding, from one padded batch.

    >>> model = torch.nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect", bias=False)
    >>> _ = torch.nn.init.ones_(model.weight)
    >>> items = torch.tensor([[1.0, 2, 4]]), torch.tensor([[1.0, 2, 4, 8, 16]])
    >>> [y.tolist() for y in run_batch(model, items)]
    [[[5.0, 7.0, 8.0]], [[5.0, 7.0, 14.0, 28.0, 32.0]]]

    Each item meets its boundary at its own end. Statistics, attention and recurrences see only its
    cells, and code that reads a size gets the item's own. Gradients are those of a loop over the
    items. In training, a batch norm takes its statistics over the real cells of all of them.

    Args:
        model: Any module.
        items: Tensors of one rank, dtype and device, with no batch axis. They may differ in length
            on any axes.
        args: The model's further positional arguments, as for a batch of one. All items share them.
        kwargs: Its keyword arguments, likewise.

    Returns:
        For each item, `model(item[None])`, with the batch axis taken from each tensor in it.

    Raises:
        ValueError: If an item does not fit the model, or the items differ in rank or device. The
            message names the item. Also if a result would not be exact, and then it names the
            module.
        TypeError: If an item is no tensor, or the items differ in dtype.
    """
    check_model(model)
    check_further_arguments(args, kwargs)
    given = [*items]
    for index, x in enumerate(given):
        _check_item(index, x, given[0])
    check_initialised(model)
    with without_collection():
        return BatchRun(model, given, (tuple(args), dict(kwargs or {}))).results() if given else []


def _check_item(index: int, x: Any, first: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"item {index} is a {type(x).__name__}. Convert it with torch.as_tensor")
    if x.dtype != first.dtype:
        raise TypeError(f"item {index} has dtype {x.dtype}, but item 0 has {first.dtype}")
    if x.ndim != first.ndim:
        raise ValueError(f"item {index} has {x.ndim} axes, but item 0 has {first.ndim}")
    if x.device != first.device:
        raise ValueError(f"item {index} is on {x.device}, but item 0 is on {first.device}")
