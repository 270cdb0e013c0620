"""Calls that are recorded as other calls, since they need values that a stand-in lacks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anypad._backends.torch.private import IS_LEFT_ALIGNED, PACK_SEQUENCE, UNPACK_SEQUENCE
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.recording.program import InexactError
from anypad.nn._model.table import SPELLINGS


def _pack(_: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    """One sequence, packed, is its own steps."""
    if len(lengths) != 1:
        raise InexactError("packs several sequences of one item")
    steps = x.select(0 if batch_first else 1, 0).narrow(0, 0, int(lengths))
    return steps.clone(), torch.ones(len(steps), dtype=torch.int64, device="cpu")


def _unpack(_: Any, x: Tensor, sizes: Tensor, batch_first: bool, fill: float, total: int) -> Any:
    y = torch.cat([x, x.new_full((max(total - len(x), 0), *x.shape[1:]), fill)])
    return y.unsqueeze(0 if batch_first else 1), torch.tensor([len(x)], device="cpu")


def _recur(function: Any, x: Tensor, sizes: Any, *more: Any) -> Any:
    if not isinstance(sizes, Tensor) or sizes.is_floating_point():
        return NotImplemented
    if len(sizes) != len(x):
        raise InexactError("packs several sequences of one item")
    y, *states = function(x[:, None], *more, False)
    return y[:, 0], *states


def _from_numbers(function: Any, data: Any = None, *more: Any, **named: Any) -> Any:
    """As in `torch.tensor([x.mean()])`."""
    if not isinstance(data, (list, tuple)) or not tensors_in(data):
        return NotImplemented

    def numbers(x: Any) -> Any:
        return (
            x.item()
            if isinstance(x, Tensor)
            else [*map(numbers, x)]
            if isinstance(x, (list, tuple))
            else x
        )

    return function(numbers(data), *more, **{"dtype": tensors_in(data)[0].dtype, **named})


def _format(_: Any, x: Tensor, style: str) -> Any:
    return format(x.item(), style) if not x.ndim else repr(x)


def _differentiate(*_: Any, **__: Any) -> Any:
    raise InexactError("takes or changes gradients in its own code")


# Each gets the function and its arguments, and returns NotImplemented to leave the call as it is.
REWRITES: dict[Any, Callable[..., Any]] = {
    **{f: _recur for f, spelling in SPELLINGS.items() if spelling.rule.family == "recurrence"},
    **dict.fromkeys([torch.tensor, torch.as_tensor], _from_numbers),
    **dict.fromkeys(
        [torch.autograd.grad, torch.autograd.backward, Tensor.backward], _differentiate
    ),
    PACK_SEQUENCE: _pack,
    UNPACK_SEQUENCE: _unpack,
    IS_LEFT_ALIGNED: lambda *_: False,  # That only lets a transformer take a fused path.
    Tensor.__format__: _format,
}
