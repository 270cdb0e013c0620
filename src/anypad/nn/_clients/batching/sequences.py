"""Attention that sees only an item's own keys, and recurrences that start and stop at its ends."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anypad.nn._clients.batching.joint import Joint
from anypad.nn._clients.batching.ragged import Ragged
from anypad.nn._model.recording.calls import InexactError

_HEADS, _TOKENS, _FEATURES = 1, 2, 3  # The axes of attention's operands.
_TIME = 1  # That of a recurrence's input, once its batch comes first.
_SATURATING = 1e4  # The sigmoid of this is exactly 1, and half precision holds it.


def attend(joint: Joint) -> list[Ragged]:
    """Gives only the first output. The others serve the kernel's own backward pass."""
    bound = joint.first.bound(joint.leaves)
    joint.check_alike()
    query, key, value = (joint.batch(bound[name]) for name in ("query", "key", "value"))
    if any(x.varying & {_HEADS, _FEATURES} for x in (query, key, value)):
        raise InexactError("has heads or features whose number differs")
    count, rows = len(query.shapes), query.room[0]
    bias, is_causal = bound.get("attn_mask", bound.get("attn_bias")), bound["is_causal"]
    mask = None
    if bias is not None:
        scores = [
            (*q[:_FEATURES], k[_TOKENS]) for q, k in zip(query.shapes, key.shapes, strict=True)
        ]
        mask = joint.broadcast(bias, scores).filled(0).data
    if _TOKENS in key.varying:
        is_absent = key.padding([_TOKENS]).mT
        if is_causal and not (mask is None and query.lengths[_TOKENS] == key.lengths[_TOKENS]):
            size = query.room[_TOKENS], key.room[_TOKENS]
            is_absent, is_causal = is_absent | is_absent.new_ones(size).triu(1), False
        if not is_causal:  # Or no real query reaches the padding.
            mask = ~is_absent if mask is None else torch.where(is_absent, -math.inf, mask)
    if mask is not None:
        mask = mask.expand(count, rows, *mask.shape[2:]).flatten(0, 1)
    q, k, v = [x.data.flatten(0, 1) for x in (query.finite(), key.filled(0), value.filled(0))]
    options = {"scale": bound["scale"], "enable_gqa": query.room[_HEADS] != key.room[_HEADS]}
    y = F.scaled_dot_product_attention(q, k, v, mask, bound["dropout_p"], is_causal, **options)
    return [joint.result(y.unflatten(0, (count, rows)))]


def recur(joint: Joint) -> list[Ragged]:
    """Runs each layer and direction by itself, so that each can start at the item's own end."""
    joint.check_alike()
    bound = joint.first.bound(joint.first.blanks)
    if "input" not in bound:
        raise InexactError("takes a packed sequence. Give the layer the tensor itself")
    weights = [x for x in map(joint.operand, bound["params"]) if isinstance(x, Tensor)]
    if len(weights) < len(bound["params"]):
        raise InexactError("has weights that depend on the item")
    x = joint.ragged(bound["input"]).filled(0)
    if not bound["batch_first"]:
        x = x.like(x.data.transpose(1, 2), [(b, t, f) for t, b, f in x.shapes])
    blanks = bound["hx"] if isinstance(bound["hx"], (list, tuple)) else [bound["hx"]]
    states = [joint.ragged(each).filled(0).data for each in blanks]
    directions, layers = 2 if bound["bidirectional"] else 1, bound["num_layers"]
    count, ends = len(weights) // (directions * layers), list[list[Tensor]]()
    backwards = x.ends(_TIME) - 1 - np.arange(x.room[_TIME])
    for layer in range(layers):
        outputs = []
        for direction in range(directions):
            nth = layer * directions + direction
            given = x.like(x.taken(_TIME, backwards)) if direction else x
            own = weights[nth * count : (nth + 1) * count]
            y, cell_states = _one_pass(joint, given, [each[:, nth] for each in states], own)
            outputs.append(y.taken(_TIME, backwards) if direction else y.data)
            ends.append([y.taken(_TIME, backwards[:, :1])[:, :, 0], *cell_states])
        data = torch.cat(outputs, -1) if directions > 1 else outputs[0]
        data = F.dropout(data, bound["dropout"], bound["train"] and layer < layers - 1)
        x = x.like(data, [(*shape[:2], data.shape[-1]) for shape in x.shapes])
    data = x.data if bound["batch_first"] else x.data.transpose(1, 2)
    return joint.results([data, *[torch.stack(each, 1) for each in zip(*ends, strict=True)]])


def _one_pass(
    joint: Joint, x: Ragged, states: list[Tensor], weights: list[Tensor]
) -> tuple[Ragged, list[Tensor]]:
    """The outputs of one layer in one direction, and for an LSTM each item's last cell state."""
    data, starts = x.filled(0).data, [each.flatten(0, 1)[None] for each in states]
    if len(states) > 1 and _TIME in x.varying:
        # One more input shuts the input gate and opens the forget gate, which keeps the state.
        is_past = x.padding([_TIME]).expand(*data.shape[:-1], 1).to(data.dtype)
        gates = weights[0].new_tensor([-_SATURATING, _SATURATING, 0, 0])
        column = gates.repeat_interleave(len(weights[0]) // 4)[:, None]
        data = torch.cat([data, is_past], -1)
        weights = [torch.cat([weights[0], column], 1), *weights[1:]]
    options = {name: joint.first.named_settings[name] for name in ("has_biases", "train")}
    options |= {"num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": True}
    start = starts if len(states) > 1 else starts[0]
    y, _, *cells = joint.first.function(data.flatten(0, 1), start, weights, **options)
    rows = data.shape[:2]
    y = x.like(y.unflatten(0, rows), [(*shape[:2], y.shape[-1]) for shape in x.shapes])
    return y, [each[0].unflatten(0, rows) for each in cells]
