"""Operations written in terms of others, for a client that cannot follow them whole.

PyTorch has such a decomposition for many. Those here are where it has none, or none that will do.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anypad._backends.torch.private import decomposition_of
from anypad.nn._model.table import bind, signature_of


def _index(input: Tensor, indices: Sequence[Tensor | None], **_: object) -> Tensor:
    """Indices that are not adjacent put their axes first."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    return input.movedim(axes, [*range(len(axes))])[tuple(indices[axis] for axis in axes)]


def _index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool, **_: object
) -> Tensor:
    given = [index for index in indices if index is not None]
    if len(given) == 1 and given[0].dtype == torch.bool and not accumulate:
        (mask,) = given
        before = next(axis for axis, index in enumerate(indices) if index is mask)
        after = input.ndim - before - mask.ndim
        if math.prod(values.shape[: max(values.ndim - after, 0)]) == 1:  # Alike at each place.
            return torch.where(mask.view(*mask.shape, *[1] * after), values, input)
    cells = torch.arange(input.numel(), device=input.device).view(input.shape)
    places = cells[tuple(slice(None) if index is None else index for index in indices)]
    put = torch.scatter_add if accumulate else torch.scatter
    values = values.to(input.device).expand(places.shape)
    return put(input.flatten(), 0, places.flatten(), values.flatten()).view(input.shape)


def _sort(input: Tensor, dim: int, descending: bool, **_: object) -> tuple[Tensor, Tensor]:
    return input.sort(dim=dim, descending=descending, stable=True)


def _largest(input: Tensor, k: int, dim: int, largest: bool, **_: object) -> list[Tensor]:
    return [each.narrow(dim, 0, k) for each in _sort(input, dim, largest)]


def _flat_place(
    find: Callable[[Tensor, int], Tensor], input: Tensor, keepdim: bool, **_: object
) -> Tensor:
    """An `argmax` or `argmin` of all the cells."""
    return find(input.flatten(), 0).view([1] * input.ndim if keepdim else [])


_PARTS: dict[str, Callable[..., object]] = {
    "argmax": functools.partial(_flat_place, torch.argmax),
    "argmin": functools.partial(_flat_place, torch.argmin),
    "dot": lambda input, tensor, **_: (input * tensor).sum(),
    "fill": lambda input, value, **_: value.to(input).expand_as(input).clone(),
    "index": _index,
    "index_put": _index_put,
    "_unsafe_index": lambda input, indices, **_: torch.ops.aten.index(input, indices),
    "_unsafe_index_put": _index_put,
    "mv": lambda input, vec, **_: (input @ vec[:, None])[:, 0],
    "sort": _sort,
    "topk": _largest,
}


@functools.cache
def parts_of(overload: Any) -> Callable[..., object] | None:
    """A function that does what one of ATen's operations does, by calling others."""
    name = overload.overloadpacket.__name__
    if name == "embedding":  # Its parts would lose its options for the gradient.
        return None
    if (parts := _PARTS.get(name.removesuffix("_"))) is None:
        return decomposition_of(overload)

    def run(*args: Any, **kwargs: object) -> object:
        y = parts(**bind((signature_of(overload),), args, kwargs) or {})
        return args[0].copy_(y) if name.endswith("_") else y

    return run
