"""PyTorch's reductions and norms over whole axes, restated to be computed tile by tile.

As in `nn/_calls.py`, each reader repeats a function's signature.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from anypad._api.convolution_sizes import per_axis
from anypad.nn._calls import READERS
from anypad.nn._sliding import Call, Sliding
from anypad.nn._tracing.operations import axes_of


class Summary(NamedTuple):
    """The statistics of some cells, in float64 on the CPU, with length 1 on the reduced axes."""

    cells: int
    value: torch.Tensor  # Their mean, or their extreme.
    variance: torch.Tensor


class Statistic(NamedTuple):
    """One call that reduces over `axes`, split into summarising, merging and finishing."""

    input: torch.Tensor
    axes: set[int]
    finish: Callable[[Summary], Any]  # Gives the function's result.
    normalises: bool = False
    extreme: str | None = None  # "amax" or "amin".
    power: float | None = None  # If set, the mean is of the magnitudes to this power.

    def summary(self, part: torch.Tensor) -> Summary:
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
        return Summary(count, value.cpu().double(), variance.cpu().double())

    def merged(self, a: Summary, b: Summary) -> Summary:
        cells = a.cells + b.cells
        if self.extreme:
            value = getattr(torch.stack([a.value, b.value]), self.extreme)(0)
            return Summary(cells, value, value)
        p, q = a.cells / cells, b.cells / cells
        variance = p * a.variance + q * b.variance + p * q * (a.value - b.value) ** 2
        return Summary(cells, p * a.value + q * b.value, variance)


def _normalised(
    x: torch.Tensor, axes: set[int], weight: Any, bias: Any, eps: float, groups: int = 0
) -> Statistic:
    def finish(summary: Summary) -> torch.Tensor:
        mean, variance = summary.value, summary.variance
        if groups:
            means, variances = (each.unflatten(1, (groups, -1)) for each in (mean, variance))
            centres = means.mean(2, keepdim=True)
            spreads = (variances + (means - centres) ** 2).mean(2, keepdim=True)
            mean, variance = (each.expand_as(means).flatten(1, 2) for each in (centres, spreads))
        wide = x.device, torch.promote_types(x.dtype, torch.float32)
        scale, per_channel = (variance + eps).rsqrt().to(*wide), (-1, *[1] * (x.ndim - 2))
        y = (x - mean.to(*wide)).mul_(scale if weight is None else scale * weight.view(per_channel))
        return (y if bias is None else y.add_(bias.view(per_channel))).to(x.dtype)

    return Statistic(x, axes, finish, normalises=True)


def _group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Statistic:
    return _normalised(input, set(range(2, input.ndim)), weight, bias, eps, num_groups)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Statistic | None:
    axes = set(range(2, input.ndim))
    return _normalised(input, axes, weight, bias, eps) if use_input_stats else None


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Statistic | None:
    return _normalised(input, set(range(input.ndim)) - {1}, weight, bias, eps) if training else None


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Statistic | None:
    axes = set(range(input.ndim - len(normalized_shape), input.ndim))
    return _normalised(input, axes, None, None, eps) if weight is None and bias is None else None


def _reduced(
    x: torch.Tensor, dim: Any, keepdim: bool, dtype: Any, formula: Callable[[Summary], Any]
) -> Statistic:
    axes = axes_of(dim, x.ndim)

    def shaped(y: torch.Tensor) -> torch.Tensor:
        return (y if keepdim else y.squeeze(sorted(axes))).to(x.device, dtype or x.dtype, copy=True)

    def finish(summary: Summary) -> Any:
        result = formula(summary)
        return tuple(map(shaped, result)) if isinstance(result, tuple) else shaped(result)

    return Statistic(x, axes, finish)


def _mean(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Statistic:
    return _reduced(input, dim, keepdim, dtype, lambda s: s.value)


def _sum(input: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Statistic:
    return _reduced(input, dim, keepdim, dtype, lambda s: s.value * s.cells)


def _extreme(name: str, input: Any, dim: Any = None, keepdim: bool = False) -> Statistic:
    return _mean(input, dim, keepdim)._replace(extreme=name)


def _extreme_of_all(name: str, input: Any, *args: Any, **kwargs: Any) -> Statistic | None:
    return None if args or kwargs else _extreme(name, input)


def _spread(
    exponent: float,
    has_mean: bool,
    input: Any,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Statistic:
    """Reads `var`, `std`, `var_mean` or `std_mean`. The variance is raised to `exponent`."""
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    lost = int(unbiased) if correction is None else correction

    def formula(s: Summary) -> Any:
        spread = (s.variance * s.cells / max(s.cells - lost, 0)) ** exponent
        return (spread, s.value) if has_mean else spread

    return _reduced(input, dim, keepdim, None, formula)


def _norm(
    input: Any,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    out: Any = None,
    dtype: Any = None,
    *,
    ord: Any = None,
) -> Statistic | None:
    power = ord if ord is not None else 2 if p in ("fro", None) else p
    if isinstance(power, str) or not 0 < power < math.inf or out is not None:
        return None
    found = _reduced(input, dim, keepdim, dtype, lambda s: (s.value * s.cells) ** (1 / power))
    return found._replace(power=power)


def _adaptive_pool(
    rank: int, extreme: str | None, input: Any, output_size: Any, return_indices: bool = False
) -> Statistic | None:
    lengths = list(zip(range(-rank, 0), per_axis(output_size, rank, "output_size"), strict=True))
    if return_indices or any(n not in (1, None, input.shape[axis]) for axis, n in lengths):
        return None
    axes = [axis for axis, n in lengths if n == 1]
    return _mean(input, axes, True)._replace(extreme=extreme) if axes else None


def pool_statistic(call: Call) -> Statistic | None:
    """The statistic of a global pool, whose one window covers its input. None for other calls."""
    pool, x = call.what, call.input
    if not isinstance(pool, Sliding) or pool.kind not in ("max", "average"):
        return None
    for window, size in zip(pool.windows, pool.sizes(x), strict=True):
        is_covered = window.kernel_size >= size if pool.ceil_mode else window.kernel_size == size
        if not is_covered or window.dilation > 1 or any(window.pair(size)):
            return None
    if pool.return_indices or pool.divisor or pool.pads_overhang or not x.is_floating_point():
        return None
    return _adaptive_pool(pool.rank, "amax" if pool.kind == "max" else None, x, 1)


def _pool(function: Any, *args: Any, **kwargs: Any) -> Statistic | None:
    return pool_statistic(READERS[function](*args, **kwargs))


def _readers() -> dict[Any, Callable[..., Statistic | None]]:
    bound, functional = functools.partial, torch.nn.functional
    found: dict[Any, Callable[..., Statistic | None]] = {
        functional.group_norm: _group_norm,
        functional.instance_norm: _instance_norm,
        functional.batch_norm: _batch_norm,
        functional.layer_norm: _layer_norm,
        torch.linalg.vector_norm: _norm,
        torch.var_mean: bound(_spread, 1, True),
        torch.std_mean: bound(_spread, 0.5, True),
    }
    methods: dict[str, Callable[..., Statistic | None]] = {
        "mean": _mean,
        "sum": _sum,
        "norm": _norm,
        "var": bound(_spread, 1, False),
        "std": bound(_spread, 0.5, False),
        "amax": bound(_extreme, "amax"),
        "amin": bound(_extreme, "amin"),
        "max": bound(_extreme_of_all, "amax"),
        "min": bound(_extreme_of_all, "amin"),
    }
    for name, read in methods.items():
        found[getattr(torch, name)] = found[getattr(torch.Tensor, name)] = read
    for rank in (1, 2, 3):
        for kind, extreme in [("avg", None), ("max", "amax")]:
            pool = getattr(functional, f"{kind}_pool{rank}d")
            adaptive = getattr(functional, f"adaptive_{kind}_pool{rank}d")
            found[pool], found[adaptive] = bound(_pool, pool), bound(_adaptive_pool, rank, extreme)
    return found


STATISTICS = _readers()
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input"}


def read_statistic(function: Any, args: Any, kwargs: Any) -> Statistic | None:
    if function not in STATISTICS or kwargs.get("out") is not None:
        return None
    named = {_NUMPY_NAMES.get(key, key): each for key, each in kwargs.items() if key != "out"}
    found = STATISTICS[function](*args, **named)
    return found if found is not None and found.input.is_floating_point() else None
