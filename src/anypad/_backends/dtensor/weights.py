"""All-reduces the gradients of the tensors that `map_overlap`'s function closes over.

Each rank computes only its own block's share of such a weight's gradient. The function does not say
which weights it uses, but its autograd graph does: they are where the graph reaches a leaf, or a
node that was made before the call. Hooks sum those gradients over the blocks.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from anypad._backends.dtensor.shards import Shards
from anypad._backends.stencil import Results
from anypad._backends.torch import private
from anypad._types import Array

_MARK = "anypad sums gradients here"
_INSIDE = "anypad sums the gradients that pass through here"


def call_on_blocks(
    function: Callable[[Sequence[Array]], Results], blocks: Sequence[Array], shards: Shards
) -> Results:
    """Calls the function on the blocks, and hooks the gradient of each weight that it used."""
    own, start = [block.grad_fn for block in blocks], private.next_node_number()
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # Code outside would share a weight's hooked cast.
    try:
        results = function(blocks)
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
    if not any(result.requires_grad for result in results.values()):
        return results
    # Indexing adds a new autograd node, even if the function returns a weight itself.
    results = {name: result[...] for name, result in results.items()}

    def is_inside(node: Any) -> bool:
        is_new = not hasattr(node, "variable") and private.node_number(node) >= start
        return is_new and node not in own and private.is_shard_node(node) is None

    def is_weight(node: Any) -> bool:
        if hasattr(node, "variable"):  # The function may have made a leaf of a block.
            leaf = node.variable
            return not any(type(leaf) is type(each) and leaf.is_set_to(each) for each in blocks)
        return node not in own and not _differs_by_rank(node)

    inside = _reached([result.grad_fn for result in results.values()], is_inside)
    outside = {source for node in inside for source in _sources(node)} - {None, *inside}
    weights = {*filter(is_weight, outside)}
    for node in inside:
        if node.name() == "CheckpointFunctionBackward" and shards.split.splitting:
            raise ValueError(
                "a reentrant checkpoint hides the weights whose gradients map_overlap must sum "
                "over the ranks. Give it use_reentrant=False"
            )
        node.metadata[_INSIDE] = True
        _sum_gradients(node, weights, shards)
    return results


def _sources(node: Any) -> list[Any]:
    return [source for source, _ in node.next_functions]


def _reached(roots: Iterable[Any], may_enter: Callable[[Any], bool]) -> set[Any]:
    """The autograd nodes that can be reached from `roots` through nodes that `may_enter`."""
    pending, found = [*roots], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in found and may_enter(node):
            found.add(node)
            pending += _sources(node)
    return found


def _differs_by_rank(node: Any) -> bool:
    """True for the node of a tensor made from a shard, or whose gradient will be summed later.

    PyTorch sums some. And an earlier call sums that of what its function made and kept.
    """
    local = _reached([node], lambda each: private.is_shard_node(each) is None)
    ends = [node, *[source for each in local for source in _sources(each) if source is not None]]
    return any(private.is_shard_node(each) or _INSIDE in each.metadata for each in ends)


def _sum_gradients(node: Any, weights: set[Any], shards: Shards) -> None:
    """Hooks an autograd node to all-reduce the gradients that it passes to weights.

    The hook must not refer to its node, which would then never be freed.
    """
    sources = _sources(node)
    if weights.isdisjoint(sources):
        return

    def hook(gradients: Sequence[Array], upstream: Sequence[Array]) -> tuple[Array, ...]:
        # With `create_graph`, the node's own backward pass has used the weights again.
        old = {*sources, *[each.grad_fn for each in upstream if each is not None]}
        roots = [each.grad_fn for each in gradients if each is not None]
        for new in _reached(roots, lambda each: each not in old and _MARK not in each.metadata):
            _sum_gradients(new, weights, shards)
        return tuple(
            shards.sum(gradient) if source in weights and gradient is not None else gradient
            for source, gradient in zip(sources, gradients, strict=True)
        )

    node.metadata[_MARK] = True
    node.register_hook(hook)
