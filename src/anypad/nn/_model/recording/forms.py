"""A call's arguments or results, as a hashable form and a flat list of leaves.

PyTorch's own trees are ten times slower, and do not look into slices.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

Form: TypeAlias = tuple[Any, tuple[Any, ...]] | None  # A container and its forms. None is a leaf.


def flatten(tree: Any, leaves: list[Any]) -> Form:
    """Appends the leaves to a list, and returns the form."""
    if isinstance(tree, (tuple, list)):
        return tree.__class__, tuple([flatten(each, leaves) for each in tree])
    if type(tree) is dict:
        return (*tree,), tuple([flatten(each, leaves) for each in tree.values()])
    if type(tree) is slice:
        return slice, tuple([flatten(each, leaves) for each in (tree.start, tree.stop, tree.step)])
    leaves.append(tree)
    return None


def rebuild(form: Form, leaves: Sequence[Any]) -> Any:
    return _built(form, iter(leaves))


def _built(form: Form, leaves: Iterator[Any]) -> Any:
    if form is None:
        return next(leaves)
    kind, parts = form[0], [_built(each, leaves) for each in form[1]]
    if isinstance(kind, tuple):
        return dict(zip(kind, parts, strict=True))
    return kind(*parts) if kind is slice or hasattr(kind, "_fields") else kind(parts)


def call(function: Any, form: Form, leaves: Sequence[Any]) -> Any:
    args, kwargs = rebuild(form, leaves)
    return function(*args, **kwargs)


def key_of(leaf: Any) -> Any:
    """A key for a leaf's value. It tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if leaf is None or type(leaf) in (int, str):
        return leaf
    if isinstance(leaf, (float, complex, bool, np.generic)):
        return type(leaf), repr(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.dtype, leaf.shape, leaf.tobytes()
    if isinstance(leaf, torch.Tensor):
        cells = leaf.detach().cpu().resolve_conj().contiguous().view(-1).view(torch.uint8)
        return leaf.dtype, leaf.device, leaf.shape, cells.numpy().tobytes()
    return leaf if isinstance(leaf, Hashable) else object()
