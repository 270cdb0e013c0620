"""The rules of reductions and norms over whole axes, restated to be computed part by part."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from anypad.nn._layers.sliding import Call, Sliding
from anypad.nn._model.items import Mix, Reduce, TensorRead, axes_of, read, removing
from anypad.nn._model.table import Kwargs, operation

Tensor = torch.Tensor
statistic = partial(operation, level="call")


class Moments(NamedTuple):
    """The statistics of some cells, in float64 on the CPU, with length 1 on the reduced axes."""

    cells: Any  # Their number. In a batch, a tensor.
    value: Tensor  # Their mean, or their extreme.
    variance: Tensor
    spare: Tensor | None = None  # Memory of the input's shape, which the result may take.


class StatisticCall(NamedTuple):
    """One call that reduces over `axes`, split into summarising, merging and finishing."""

    input: Tensor
    axes: set[int]
    finish: Callable[[Moments], Any] | None  # Gives the result, if the call can be split.
    normalises: bool = False
    keepdim: bool = True
    is_grouped: bool = False  # True if it also reduces over groups of channels.
    settings: object = None  # Whole numbers that change its values.
    extreme: str | None = None  # "amax" or "amin".
    power: float | None = None  # If set, the mean is of the magnitudes to this power.
    neutral: float | None = None  # Further cells of this value would not change it.
    needs_variance: bool = True
    spans_batch: bool = False  # True for a batch norm in training.
    keeps_average: bool = False  # True if it updates running statistics.

    def read(self, nth: int) -> TensorRead:
        can_merge = self.finish is not None
        if not self.normalises:
            return removing(self.input, self.axes, Reduce(None, can_merge), keepdim=self.keepdim)
        if nth:  # ATen's norms also return their statistics.
            return TensorRead(self.input, (Mix(),) * self.input.ndim)
        axes = self.axes | {1} if self.is_grouped else self.axes
        return read(self.input, {a: Reduce(a, can_merge and a in self.axes) for a in axes})

    def summary(self, part: Tensor) -> Moments:
        axes, count = sorted(self.axes), math.prod(part.shape[axis] for axis in self.axes)
        if part.dtype != torch.float64:
            part = part.float()
        if self.power is not None:
            part = part.abs() ** self.power
        if self.extreme:
            value = variance = getattr(part, self.extreme)(axes, keepdim=True)
        else:
            value = part.mean(axes, keepdim=True)
            variance = (part - value).square_().mean(axes, keepdim=True)
        return Moments(count, value.cpu().double(), variance.cpu().double())

    def merged(self, a: Moments, b: Moments) -> Moments:
        cells = a.cells + b.cells
        if self.extreme:
            value = getattr(torch.stack([a.value, b.value]), self.extreme)(0)
            return Moments(cells, value, value)
        p, q = a.cells / cells, b.cells / cells
        variance = p * a.variance + q * b.variance + p * q * (a.value - b.value) ** 2
        return Moments(cells, p * a.value + q * b.value, variance)


def _normalised(x: Tensor, axes: set[int], arguments: Kwargs, groups: int = 0) -> StatisticCall:
    weight, bias, eps = (arguments[name] for name in ("weight", "bias", "eps"))

    def finish(summary: Moments) -> Tensor:
        mean, variance = summary.value, summary.variance
        if groups:
            means, variances = (each.unflatten(1, (groups, -1)) for each in (mean, variance))
            centres = means.mean(2, keepdim=True)
            spreads = (variances + (means - centres) ** 2).mean(2, keepdim=True)
            mean, variance = (each.expand_as(means).flatten(1, 2) for each in (centres, spreads))
        wide = x.device, torch.promote_types(x.dtype, torch.float32)
        scale, per_channel = (variance + eps).rsqrt().to(*wide), (-1, *[1] * (x.ndim - 2))
        spare, mean = summary.spare, mean.to(*wide)
        y = x - mean if spare is None else spare.copy_(x).sub_(mean)
        y.mul_(scale if weight is None else scale * weight.view(per_channel))
        return (y if bias is None else y.add_(bias.view(per_channel))).to(x.dtype)

    return StatisticCall(x, axes, finish, normalises=True, is_grouped=bool(groups))


@statistic("group_norm", has_border=True)
def _group_norm(input: Tensor, num_groups: int, **more: Any) -> StatisticCall:
    return _normalised(input, set(range(2, input.ndim)), more, num_groups)


@statistic("instance_norm", has_border=True)
def _instance_norm(input: Tensor, use_input_stats: bool, **more: Any) -> StatisticCall:
    found = _normalised(input, set(range(2, input.ndim) if use_input_stats else ()), more)
    return found._replace(keeps_average=use_input_stats and more["running_mean"] is not None)


@statistic("batch_norm", on_meta=lambda _, x, *args, **kwargs: torch.empty_like(x))
def _batch_norm(input: Tensor, training: bool, **more: Any) -> StatisticCall:
    found = _normalised(input, set(range(input.ndim) if training else ()) - {1}, more)
    return found._replace(spans_batch=training)


@statistic("layer_norm")
def _layer_norm(input: Tensor, normalized_shape: Sequence[int], **more: Any) -> StatisticCall:
    found = _normalised(input, set(range(input.ndim - len(normalized_shape), input.ndim)), more)
    is_plain = more["weight"] is None and more["bias"] is None
    return found if is_plain else found._replace(finish=None)


@statistic("native_layer_norm", "rms_norm", "_fused_rms_norm", "native_group_norm")
@statistic("native_batch_norm", "_native_batch_norm_legit", "cudnn_batch_norm")
@statistic("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
def _other_norm(input: Tensor, **more: Any) -> StatisticCall:
    axes = set(range(input.ndim)) - {1} if more.get("training") else set()
    if "normalized_shape" in more or "group" in more:
        axes = set(range(input.ndim))
        axes -= {0} if "group" in more else set(range(input.ndim - len(more["normalized_shape"])))
    return StatisticCall(
        input, axes, None, normalises=True, spans_batch=more.get("training", False)
    )


def _reduced(
    x: Tensor, arguments: Kwargs, formula: Callable[[Moments], Tensor | tuple[Tensor, ...]]
) -> StatisticCall:
    axes, keepdim = axes_of(arguments.get("dim"), x.ndim), arguments.get("keepdim", False)

    def shaped(y: Tensor) -> Tensor:
        y = y if keepdim else y.squeeze(sorted(axes))
        return y.to(x.device, arguments.get("dtype") or x.dtype, copy=True)

    def finish(summary: Moments) -> Tensor | tuple[Tensor, ...]:
        result = formula(summary)
        return tuple(map(shaped, result)) if isinstance(result, tuple) else shaped(result)

    return StatisticCall(x, axes, finish if x.is_floating_point() else None, keepdim=keepdim)


@statistic("mean")
@statistic("amax", given={"extreme": "amax"})
@statistic("amin", given={"extreme": "amin"})
def _mean(input: Tensor, extreme: str | None = None, **more: Any) -> StatisticCall:
    neutral = {"amax": -math.inf, "amin": math.inf, None: None}[extreme]
    found = _reduced(input, more, lambda s: s.value)
    return found._replace(extreme=extreme, neutral=neutral, needs_variance=False)


@statistic("max", given={"extreme": "amax"})
@statistic("min", given={"extreme": "amin"})
def _extreme(input: object = None, **more: Any) -> StatisticCall | None:
    """With a `dim` it also gives indices, and with another tensor it is pointwise."""
    if "other" in more or not isinstance(input, Tensor):
        return None
    return _mean(input, **more)._replace(finish=None) if "dim" in more else _mean(input, **more)


@statistic("sum")
def _sum(input: Tensor, **more: Any) -> StatisticCall:
    return _reduced(input, more, lambda s: s.value * s.cells)._replace(neutral=0)


@statistic("var", given={"exponent": 1})
@statistic("std", given={"exponent": 0.5})
@statistic("var_mean", given={"exponent": 1, "has_mean": True})
@statistic("std_mean", given={"exponent": 0.5, "has_mean": True})
def _variance(input: Tensor, exponent: float, has_mean: bool = False, **more: Any) -> StatisticCall:
    lost = int(more.get("unbiased", True)) if more.get("correction") is None else more["correction"]

    def formula(s: Moments) -> Tensor | tuple[Tensor, ...]:
        variance = s.variance * s.cells / ((s.cells - lost) * (s.cells > lost))
        is_flat = variance == 0  # PyTorch gives the root a gradient of 0 there.
        spread = (variance.masked_fill(is_flat, 1) ** exponent).masked_fill(is_flat, 0)
        return (spread, s.value) if has_mean else spread

    return _reduced(input, more, formula)._replace(settings=lost)


@statistic("norm", "linalg_vector_norm", "linalg.vector_norm")
def _norm(input: Tensor, p: Any = 2, ord: Any = None, **more: Any) -> StatisticCall:
    power = ord if ord is not None else 2 if p in ("fro", None) else p
    found = _reduced(input, more, lambda s: (s.value * s.cells) ** (1 / power))
    is_sum = not isinstance(power, str) and 0 < power < math.inf
    found = found._replace(neutral=0 if is_sum or power == math.inf else None)
    return found._replace(power=power) if is_sum else found._replace(finish=None)


@statistic("linalg.norm", "linalg_norm")
def _any_norm(input: Tensor, ord: float | str | None, **more: Any) -> StatisticCall:
    """Over two axes, any order but the default is that of a matrix."""
    found = _norm(input, ord, **more)
    is_of_cells = ord in (None, "fro") or len(found.axes) != 2
    return found if is_of_cells else found._replace(finish=None, neutral=None)


@statistic("nn.functional.normalize")
def _unit_norm(
    input: Tensor, p: float, dim: int | Sequence[int], eps: float, **_: object
) -> StatisticCall:
    norm = _norm(input, p, dim=dim, keepdim=True)
    finish = norm.finish and (lambda s: input / norm.finish(s).clamp(min=eps))  # type: ignore[misc]
    return norm._replace(finish=finish, normalises=True)


def statistic_of(call: Call | StatisticCall | None) -> StatisticCall | None:
    """A statistic itself, or that of a global pool. None for any other call."""
    if not isinstance(call, Call):
        return call
    pool, x = call.what, call.input
    if not isinstance(pool, Sliding) or pool.return_indices:
        return None
    axes, extreme = range(-pool.rank, 0), "amax" if pool.kind == "max" or pool.options else None
    if pool.kind == "adaptive":
        lengths = dict(zip(axes, pool.output_size, strict=True))
        reduced = [axis for axis in axes if lengths[axis] == 1]
        is_global = reduced and all(n in (1, None, x.shape[axis]) for axis, n in lengths.items())
        return _mean(x, extreme, dim=reduced, keepdim=True) if is_global else None
    if pool.kind not in ("max", "average") or pool.divisor or pool.pads_overhang:
        return None
    for window, size in zip(pool.windows, pool.sizes(x), strict=True):
        is_covered = window.kernel_size >= size if pool.ceil_mode else window.kernel_size == size
        if not is_covered or window.dilation > 1 or any(window.pair(size)):
            return None
    return _mean(x, extreme, dim=list(axes), keepdim=True)
