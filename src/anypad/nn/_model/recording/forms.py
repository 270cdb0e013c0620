"""A call's arguments or results, as a hashable form and a flat list of leaves.

PyTorch's own trees are ten times slower, and do not look into slices.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

Function: TypeAlias = Callable[..., Any]
# A container, and the form of each of its entries. The container is a class, or a dict's keys.
# None is a leaf. These are plain tuples, since each recorded call makes and hashes several.
Form: TypeAlias = "tuple[type | tuple[Hashable, ...], tuple[Form, ...]] | None"


def flatten(tree: object, leaves: list[Any]) -> Form:
    """Appends the leaves to a list, and returns the form."""
    if isinstance(tree, (tuple, list)):
        return tree.__class__, tuple([flatten(each, leaves) for each in tree])
    if type(tree) is dict:
        return (*tree,), tuple([flatten(each, leaves) for each in tree.values()])
    if type(tree) is slice:
        return slice, tuple([flatten(each, leaves) for each in (tree.start, tree.stop, tree.step)])
    leaves.append(tree)
    return None


def tensors_among(tree: object) -> list[torch.Tensor]:
    leaves: list[object] = []
    flatten(tree, leaves)
    return [x for x in leaves if isinstance(x, torch.Tensor)]


def rebuild(form: Form, leaves: Sequence[object]) -> Any:
    return _built(form, iter(leaves))


def _built(form: Form, leaves: Iterator[object]) -> object:
    if form is None:
        return next(leaves)
    container, forms = form
    entries = [_built(each, leaves) for each in forms]
    if isinstance(container, tuple):
        return dict(zip(container, entries, strict=True))
    takes_them_apart = container is slice or hasattr(container, "_fields")
    return container(*entries) if takes_them_apart else container(entries)


def call_with(function: Function, form: Form, leaves: Sequence[object]) -> Any:
    """Calls a function. The form is that of `(args, kwargs)`."""
    args, kwargs = rebuild(form, leaves)
    return function(*args, **kwargs)


def key_of(leaf: object) -> Hashable:
    """A key for a leaf's value. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if leaf is None or type(leaf) in (int, str):
        return leaf
    if isinstance(leaf, (float, complex, bool, np.generic)):
        return leaf.__class__, repr(leaf)  # type: ignore[return-value]
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.tobytes()
    if isinstance(leaf, torch.Tensor):
        cells = leaf.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)
        return leaf.dtype, leaf.device, leaf.shape, cells.numpy().tobytes()
    return leaf if isinstance(leaf, Hashable) else object()
