"""All-reduces the gradients of the tensors that `map_overlap`'s function closes over.

Each rank computes only its own block's share of such a weight's gradient. The function does not say
which weights it uses, but its autograd graph does. The nodes that it made are *inside*. A weight is
where they reach a leaf or an older node, and hooks sum the gradients that cross there.

So each gradient inside must be a share. But the function may keep a tensor that it made from a
weight, and code outside may use that. Its gradient is then whole on every rank, and the sum would
multiply it. Nor can it be divided: the graph shows `weight * 2` just as it shows `weight * block`,
if the block needs no gradient. So such a node gets an `_Inbox`, which refuses a gradient from
outside. Later calls of `map_overlap` count as inside.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from anypad._backends.dtensor.shards import Shards, is_all_reduce
from anypad._backends.stencil import Results
from anypad._backends.torch import private

# Keys of a node's metadata.
_INSIDE = "anypad sums the gradients that pass through here"
_INBOX = "anypad's inbox"


def call_on_blocks(
    function: Callable[[Sequence[Tensor]], Results], blocks: Sequence[Tensor], shards: Shards
) -> Results:
    """Calls the function on the blocks, and hooks the gradient of each weight that it used."""
    block_nodes, first_number = [block.grad_fn for block in blocks], private.next_node_number()
    caches_casts = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # That cache would keep a weight's cast.
    try:
        results = function(blocks)
    finally:
        torch.set_autocast_cache_enabled(caches_casts)
    if not (shards.split.splitting and any(y.requires_grad for y in results.values())):
        return results
    # Indexing adds a node that only a result has, even if the function returns a weight itself.
    results = {name: y[...] for name, y in results.items()}
    exits = {y.grad_fn for y in results.values() if y.grad_fn is not None}

    def is_inside(node: Node) -> bool:
        is_new = not hasattr(node, "variable") and private.node_number(node) >= first_number
        return is_new and node not in block_nodes and private.is_shard_node(node) is None

    def differs_by_rank(node: Node) -> bool:
        if hasattr(node, "variable"):  # The function may have made a leaf of a block.
            leaf = node.variable
            return any(type(leaf) is type(each) and leaf.is_set_to(each) for each in blocks)
        return node in block_nodes or _comes_from_a_shard(node)

    inside = _reached(exits, is_inside)
    if any(node.name() == "CheckpointFunctionBackward" for node in inside):
        raise ValueError(
            "a reentrant checkpoint hides the weights whose gradients map_overlap must sum "
            "over the ranks. Give it use_reentrant=False"
        )
    outside = {source for node in inside for source in _sources(node)} - inside
    own = {*filter(differs_by_rank, outside)}
    for node in inside - exits - _made_from(own, inside):
        inbox = _metadata(node)[_INBOX] = _Inbox(shards)
        node.register_prehook(inbox.check)
    weights = {node for node in outside - own if _inbox_of(node, shards) is None}
    for node in inside:
        _take_inside(node, weights, shards)
    return results


class _Inbox:
    """Collects the gradients that nodes inside send to one node, and refuses any other.

    Autograd is given one tensor, and further addends are added to that in place. So another tensor
    arrives only if autograd itself added to it. That test reads no value, so all ranks agree.
    """

    def __init__(self, shards: Shards) -> None:
        self.mesh, self.splitting = shards.mesh, shards.split.splitting
        self.senders = 0
        self._sums: dict[tuple[int, int], Tensor] = {}  # By backward pass and output of the node.

    def send(self, output: int, gradient: Tensor) -> Tensor | None:
        """Takes an addend of one output's gradient. Returns what autograd is to pass on."""
        key = private.backward_pass(), output
        if key in self._sums:
            self._sums[key].add_(gradient)
            return None
        self._sums[key] = gradient if self.senders == 1 else gradient.clone()
        return self._sums[key]

    def check(self, gradients: Sequence[Tensor | None]) -> None:
        for output, gradient in enumerate(gradients):
            sent = self._sums.pop((private.backward_pass(), output), None)
            if gradient is not None and gradient is not sent:
                raise RuntimeError(
                    "a tensor that map_overlap's function made from a weight got a gradient from "
                    "outside the function, or from a hook, and the sum over the ranks would count "
                    "that once for each. Make the tensor before the call. If it depends on the "
                    "block, return it as a result"
                )


def _inbox_of(node: Node | None, shards: Shards) -> _Inbox | None:
    """A node's inbox, if what it gets is summed over the ranks that hold these shards."""
    inbox: _Inbox | None = None if node is None else _metadata(node).get(_INBOX)
    if inbox is None or (inbox.mesh, inbox.splitting) != (shards.mesh, shards.split.splitting):
        return None
    return inbox


def _take_inside(node: Node, weights: set[Node], shards: Shards) -> None:
    """Hooks a node to all-reduce what it passes to weights, and to send to inboxes.

    The hook must not refer to its node, which would then never be freed.
    """
    _metadata(node)[_INSIDE] = True
    edges, sources = node.next_functions, _sources(node)
    inboxes = [_inbox_of(source, shards) for source, _ in edges]
    if weights.isdisjoint(sources) and not any(inboxes):
        return
    for inbox in filter(None, inboxes):
        inbox.senders += 1

    def hook(
        gradients: Sequence[Tensor | None], upstream: Sequence[Tensor | None]
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            # With `create_graph`, the node's backward pass made nodes that use its sources again.
            old = {*sources, *_nodes_of(upstream)}
            for new in _reached(
                _nodes_of(gradients),
                lambda each: each not in old and _INSIDE not in _metadata(each),
            ):
                _take_inside(new, weights, shards)
        passed: list[Tensor | None] = []
        for gradient, (source, output), inbox in zip(gradients, edges, inboxes, strict=True):
            if gradient is not None and inbox is not None:
                passed.append(inbox.send(output, gradient))
            elif gradient is not None and source in weights:
                passed.append(shards.all_reduce(gradient))
            else:
                passed.append(gradient)
        return tuple(passed)

    node.register_hook(hook)


def _comes_from_a_shard(node: Node) -> bool:
    """True for the node of a tensor that each rank made from its own shard, before the call."""

    def is_undecided(each: Node) -> bool:
        is_known = private.is_shard_node(each) is not None or _INSIDE in _metadata(each)
        return not (is_known or is_all_reduce(each))

    def is_of_a_shard(each: Node) -> bool:
        is_of_a_block = _INSIDE in _metadata(each) and _INBOX not in _metadata(each)
        return is_of_a_block or bool(private.is_shard_node(each))

    ends = [source for each in _reached([node], is_undecided) for source in _sources(each)]
    return any(map(is_of_a_shard, [node, *ends]))


def _metadata(node: Node) -> dict[str, Any]:
    return node.metadata  # type: ignore[return-value]  # PyTorch declares it as a method.


def _nodes_of(tensors: Iterable[Tensor | None]) -> list[Node]:
    return [each.grad_fn for each in tensors if each is not None and each.grad_fn is not None]


def _sources(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _reached(
    roots: Iterable[Node],
    may_enter: Callable[[Node], bool],
    neighbours: Callable[[Node], list[Node]] = _sources,
) -> set[Node]:
    """The nodes that can be reached from `roots` through nodes that `may_enter`."""
    pending, found = [*roots], set()
    while pending:
        node = pending.pop()
        if node not in found and may_enter(node):
            found.add(node)
            pending += neighbours(node)
    return found


def _made_from(origins: set[Node], nodes: set[Node]) -> set[Node]:
    """The origins, and those of the nodes whose tensors were computed from theirs."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in _sources(node):
            readers[source].append(node)
    return _reached(origins, lambda _: True, lambda node: readers[node])
