"""Reductions and norms that see only the cells of each item."""

import numpy as np
import torch
from torch import Tensor

from anypad.nn._clients.batching.joint import Joint
from anypad.nn._clients.batching.ragged import Ragged
from anypad.nn._model.recording.calls import InexactError
from anypad.nn._model.statistics import Moments, StatisticCall


def summarise(joint: Joint, statistic: StatisticCall) -> list[Ragged]:
    x = joint.ragged(statistic.input)
    joint.replace(statistic.input, x)
    others = [each for each in joint.leaves if isinstance(each, Ragged) and each is not x]
    joint.check_alike("normalized_shape")
    if any(each.varying for each in others) or (statistic.is_grouped and 1 in x.varying):
        raise InexactError("has channels or weights whose number differs")
    if statistic.keeps_average:
        raise InexactError("updates its running statistics, which each item would do in turn")
    if statistic.spans_batch and joint.workspace.is_batch_norm:
        return [_over_all_items(joint, statistic, x)]
    axes = statistic.axes & x.varying
    if (not axes and not statistic.spans_batch) or statistic.neutral is not None:
        joint.check_alike()
        x = x.finite()
        if statistic.neutral is not None:
            x = x.filled(statistic.neutral, axes)
        joint.replace(statistic.input, x)
        can_fold = len(joint.first.made) == 1 and x.room and 0 not in statistic.axes and not others
        outputs = joint.results(joint.folded() if can_fold else joint.mapped())
        return [_with_dense_gradient(y) for y in outputs]
    if statistic.finish is None:
        raise InexactError("takes a statistic that anypad cannot keep the padding out of")
    return _from_moments(joint, statistic, x)


def _from_moments(joint: Joint, statistic: StatisticCall, x: Ragged) -> list[Ragged]:
    """Finds each item's mean and variance, and has the rule finish from those."""
    axes, x = [axis + 1 for axis in sorted(statistic.axes)], x.filled(0)
    joint.replace(statistic.input, x)
    data = x.data.to(torch.promote_types(x.data.dtype, torch.float32))
    counts = np.array(x.shapes)[:, sorted(statistic.axes)].prod(1, keepdims=True)
    cells = x.along(0, counts, data.dtype)
    mean = data.sum(axes, keepdim=True) / cells
    parts = [cells, mean, mean]  # The fields of a `Moments`. The last holds a place.
    if statistic.needs_variance:
        deviations = x.like(data - mean).filled(0).data
        squares = deviations.square() if torch.is_grad_enabled() else deviations.square_()
        parts = [cells, mean, squares.sum(axes, keepdim=True) / cells, squares]

    def finish(*given: Tensor) -> list[Tensor]:
        own = joint.first.rule.describe(**joint.first.bound(given[len(parts) :]))
        summary = Moments(*given[: len(parts)])
        result = own.finish(summary._replace(spare=None) if torch.is_grad_enabled() else summary)
        return [*result] if isinstance(result, tuple) else [result]

    batches = [x.like(each, [tuple(each.shape[1:])] * len(each)) for each in parts]
    return joint.results(joint.mapped(finish, *batches))


def _over_all_items(joint: Joint, statistic: StatisticCall, x: Ragged) -> Ragged:
    """Lists the real cells of all items as one batch, for PyTorch's own batch norm."""
    if len(x.shapes) < joint.workspace.items:
        raise InexactError("takes statistics over the batch, but only some of the items reach it")
    joint.check_alike()
    is_real, data = x.real_cells()[:, :, 0], x.data.movedim(2, -1)
    joint.replace(statistic.input, data[is_real])
    normalised = joint.run(*joint.leaves)[0].to(data.dtype)
    y = data.new_zeros(data.shape).index_put_((is_real,), normalised)
    return joint.result(y.movedim(-1, 2).contiguous())


def _with_dense_gradient(y: Ragged) -> Ragged:
    """PyTorch's batch norm may misread the gradient of a batch of one with its channels last."""
    if len(y.shapes) == 1 and y.data.requires_grad and torch.is_grad_enabled():
        y.data.register_hook(
            lambda g: g if g is None else g.clone(memory_format=torch.contiguous_format)
        )
    return y
