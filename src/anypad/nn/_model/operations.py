"""The rules of the operations that have no boundary and are no statistic."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from anypad._api.convolution_sizes import Kernel
from anypad._toolkit import resized
from anypad.nn._model.graph import tensors_in
from anypad.nn._model.items import (
    AS_CHANNELS,
    Item,
    Mix,
    Reduce,
    Same,
    Scan,
    Spread,
    TensorRead,
    Window,
    axes_of,
    read,
    removing,
    reshaping,
)
from anypad.nn._model.table import RULES, Rule, functions_named, operation, signature_of

Tensor = torch.Tensor
Reads = list[TensorRead]
Dims = int | Sequence[int] | None
move = partial(operation, family="move")

# The functions that change the order of axes, and those that may give them another meaning.
REORDERS = functions_named(
    *("permute", "permute_copy", "transpose", "transpose_", "transpose_copy", "adjoint"),
    *("swapaxes", "swapaxes_", "swapdims", "swapdims_", "movedim", "moveaxis", "rot90", "einsum"),
    *("Tensor.T", "Tensor.mT", "Tensor.H", "Tensor.mH", "t", "t_"),
)
RESHAPES = functions_named(
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "as_strided"),
    *("squeeze", "squeeze_", "unsqueeze", "unsqueeze_", "stack", "select", "unbind"),
    *("tensordot", "Tensor.__getitem__", "Tensor.unfold"),
)
READS_VALUES = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.item),
    *(Tensor.tolist, Tensor.numpy, Tensor.equal, torch.equal, torch.allclose, torch.is_nonzero),
}
RANDOM_SWITCHES = "train", "training", "dropout", "dropout_p"
_RANDOM = ("rand", "normal", "uniform", "bernoulli", "native_dropout", "multinomial", "exponential")
_ATTENTION = "mixes cells along the whole axis, as attention does"


def rule_of(overload: Any) -> Rule:
    """The rule of one of ATen's operations, which also serves its form that works in place."""
    name = overload.overloadpacket.__name__.removesuffix("_")
    if torch.Tag.pointwise in overload.tags and name not in ("clone", "fill"):
        return RULES["pointwise"]
    known = overload.namespace == "aten" and RULES.get(
        name.removeprefix("new_").removesuffix("_like")
    )
    return known or Rule(name, _nothing if is_factory(overload) else unknown)


def is_factory(overload: Any) -> bool:
    """True if an operation, such as `zeros_like`, reads only its operand's shape and type."""
    name = overload.overloadpacket.__name__
    return bool(name.endswith("_like") or name.startswith("new_"))


def is_random(overload: Any, arguments: Mapping[str, object] | None = None) -> bool:
    """True if it draws random numbers. One with a switch for that is told only by `arguments`."""
    if getattr(overload, "__name__", "").startswith(_RANDOM):
        return True
    if torch.Tag.nondeterministic_seeded not in getattr(overload, "tags", ()):
        return False
    names = [name for name in RANDOM_SWITCHES if name in signature_of(overload).names]
    return all((arguments or {}).get(name) for name in names)


def unknown(y: Tensor, **arguments: object) -> Reads:
    """An operand of the output's shape is taken to keep its axes, with their cells mixed."""
    reason = "is an operation that anypad cannot follow"
    reads = []
    for x in tensors_in(arguments):
        dims = [dim if x.shape == y.shape else None for dim in range(x.ndim)]
        reads.append(TensorRead(x, tuple(Mix(dim, reason, is_known=False) for dim in dims)))
    return reads


def _range(end: float, start: float = 0, step: float = 1, **_: object) -> np.ndarray:
    return start + step * np.arange(math.ceil((end - start) / step))


@operation("zeros", "ones", "full", "empty", "scalar_tensor", "zero", is_uniform=True)
@operation("arange", on_host=_range, is_ramp=True)
@operation("linspace", on_host=lambda start, end, steps, **_: np.linspace(start, end, steps))
def _nothing(**_: object) -> Reads:
    return []


@operation("fill", is_uniform=True)
@operation("detach", is_copy=True, family="pointwise", stops_gradient=True)
@operation(
    *("copy", "_to_copy", "clone", "alias", "lift_fresh"),
    is_copy=True,
    family="pointwise",
)
def _copy(y: Tensor, input: Tensor, **more: object) -> Reads:
    return _pointwise(y, source=more.get("src", more.get("value", input)))


# PyTorch tags most of the pointwise operations, but not these.
@operation(
    *("pointwise", "native_dropout", "_prelu_kernel", "rrelu_with_noise", "leaky_relu"),
    *("hardswish", "hardsigmoid", "hardtanh", "gelu", "elu", "celu", "silu", "mish", "softplus"),
    *("log_sigmoid_forward", "threshold", "softshrink", "hardshrink", "masked_fill"),
    *("floor_divide", "complex", "polar", "_conj", "_neg_view"),
    family="pointwise",
)
@move("expand")
@operation("bernoulli", "normal", "poisson")
def _pointwise(y: Tensor, out: object = None, **arguments: object) -> Reads:
    return [read(x, shift=y.ndim - x.ndim) for x in tensors_in(arguments)]


@operation("view_as_real", "embedding", "bucketize")
def _cell_by_cell(input: Tensor | None = None, indices: Tensor | None = None, **_: object) -> Reads:
    """The result may have one more axis, at the end."""
    return [read(x) for x in tensors_in(input if indices is None else indices)]


@operation("view_as_complex")
def _without_the_last_axis(input: Tensor, **_: object) -> Reads:
    return [read(input, {-1: Mix()})]


@move("view", "_unsafe_view", "_reshape_alias")
def _view(y: Tensor, input: Tensor, **_: object) -> Reads | None:
    return (
        [TensorRead(input, reshaping(input.shape, y.shape))] if y.numel() == input.numel() else None
    )


@operation("unsqueeze", "stack")
def _unsqueeze(
    y: Tensor, dim: int, input: Tensor | None = None, tensors: Sequence[Tensor] = (), **_: object
) -> Reads:
    items = tuple(Same(axis) for axis in range(y.ndim) if axis != dim % y.ndim)
    return [TensorRead(x, items) for x in tensors_in(tensors or input)]


@operation("squeeze")
def _squeeze(input: Tensor, dim: Dims = None, **_: object) -> Reads:
    axes = {axis for axis in axes_of(dim, input.ndim) if input.shape[axis : axis + 1] == (1,)}
    return [removing(input, axes, Mix(None, "takes the axis apart"))]


@operation("permute", "transpose", "t")
def _permute(
    input: Tensor, dims: Sequence[int] | None = None, dim0: int = 0, dim1: int = -1, **_: object
) -> Reads:
    order = [dim % input.ndim for dim in dims or range(input.ndim)]
    if dims is None and order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return [TensorRead(input, tuple(Same(order.index(axis)) for axis in range(input.ndim)))]


@move("select", "unbind", is_linear=True)
def _select(nth: int, input: Tensor, dim: int, index: int = 0, **_: object) -> Reads:
    picked = Mix(None, "takes the axis apart", copies=True, start=index + nth)
    return [removing(input, {dim % input.ndim}, picked)]


def _part(x: Tensor, y: Tensor, dim: int, start: int, step: int = 1) -> Reads:
    if x.shape == y.shape:
        return [read(x)]
    end = start + (y.shape[dim] - 1) * step + 1
    return [read(x, {dim: Window(dim % x.ndim, Kernel(1, step, 1, (-start, end - x.shape[dim])))})]


@move("slice")
def _slice(
    y: Tensor, input: Tensor, dim: int, start: int | None, end: int | None, step: int, **_: object
) -> Reads:
    return _part(input, y, dim, slice(start, end).indices(input.shape[dim])[0], step)


@move("split", "unsafe_split", "split_with_sizes")
def _split(y: Tensor, nth: int, input: Tensor, dim: int, **more: Any) -> Reads:
    sizes = more.get("split_sizes") or [more["split_size"]] * nth
    return _part(input, y, dim, sum(sizes[:nth]))


@move("cat")
def _cat(y: Tensor, tensors: Sequence[Tensor], dim: int, **_: object) -> Reads:
    reads, before = [], 0
    for x in [x for x in tensors if x.ndim == y.ndim]:  # PyTorch skips an empty vector.
        widths = before, y.shape[dim] - before - x.shape[dim]
        joined = Window(dim % y.ndim, Kernel(1, 1, 1, widths), is_joined=True)
        reads.append(read(x, {dim: joined} if any(widths) else None))
        before += x.shape[dim]
    return reads


@move("repeat", is_linear=True)
def _repeat(y: Tensor, input: Tensor, **_: object) -> Reads:
    shift, copies = y.ndim - input.ndim, {}
    for axis, (size, length) in enumerate(zip(input.shape, y.shape[shift:], strict=True)):
        if 1 < size < length:
            copies[axis] = Mix(axis + shift, copies=True, start=0)
    return [read(input, {**copies}, shift=shift)]


@move("roll", is_linear=True)
def _roll(input: Tensor, shifts: Sequence[int], dims: Sequence[int], **_: object) -> Reads | None:
    windows: dict[int, Item] = {}
    for axis in axes_of(dims, input.ndim):
        shift = sum(n for n, dim in zip(shifts, dims, strict=False) if dim % input.ndim == axis)
        windows[axis] = Window(axis, Kernel(1, 1, 1, (shift, -shift)), ("circular", "circular"))
    return [read(input, windows)] if dims else None


@move("flip")
def _flip(input: Tensor, dims: Sequence[int], **_: object) -> Reads:
    return [read(input, {dim: Same(dim % input.ndim, is_reversed=True) for dim in dims})]


@move("rot90")
def _rot90(input: Tensor, k: int, dims: Sequence[int], **_: object) -> Reads:
    a, b = (dim % input.ndim for dim in dims)
    first = Same(b if k % 2 else a, is_reversed=k % 4 in (2, 3))
    second = Same(a if k % 2 else b, is_reversed=k % 4 in (1, 2))
    return [read(input, {a: first, b: second})]


@operation("unfold", is_linear=True)
def _unfold(input: Tensor, dimension: int, size: int, step: int, **_: object) -> Reads:
    window = Window(dimension % input.ndim, Kernel(size, step, 1, (0, 0)))
    return [read(input, {dimension: window})]


@operation("glu")
def _glu(y: Tensor, input: Tensor, dim: int, **_: object) -> Reads:
    return [read(input, {dim: Window(dim % y.ndim, Kernel(2, 1, y.shape[dim], (0, 0)))})]


@operation("pixel_shuffle", "pixel_unshuffle", is_linear=True)
def _shuffle(y: Tensor, input: Tensor, **more: Any) -> Reads:
    factor = more.get("upscale_factor") or more["downscale_factor"]
    kernel, dims = Kernel(factor, factor, 1, (0, 0)), (y.ndim - 2, y.ndim - 1)
    items: dict[int, Item] = {
        dim: Spread(dim, kernel) if "upscale_factor" in more else Window(dim, kernel)
        for dim in dims
    }
    return [read(input, {-3: Mix(y.ndim - 3, AS_CHANNELS, is_new=True), **items})]


@operation("_softmax", "_log_softmax", "_safe_softmax")
def _softmax(input: Tensor, dim: int, **_: object) -> Reads:
    return [read(input, {dim: Mix(dim % max(input.ndim, 1), neutral=-math.inf)})]


@operation("multinomial")
def _draw(input: Tensor, **_: object) -> Reads:
    return [read(input, {-1: Mix(neutral=0)})]


@operation("tril", "triu")
def _triangle(input: Tensor, **_: object) -> Reads:
    return [read(input, {dim: Mix(input.ndim + dim, neutral=0) for dim in (-2, -1)})]


@operation("sort", "topk")
def _sort(input: Tensor, dim: int, **more: object) -> Reads:
    last = -math.inf if more.get("descending") else math.nan
    neutral = last if more.get("stable") else None  # Or a further cell might win a tie.
    ordered = Mix(dim % max(input.ndim, 1), copies=True, is_known=False, neutral=neutral)
    return [read(input, {dim: ordered})]


@operation("gather", family="pick")
@operation("index_select", is_linear=True, family="pick")
@operation("channel_shuffle", given={"dim": 1}, is_linear=True)
def _pick(y: Tensor, input: Tensor, dim: int, index: Tensor | None = None, **_: object) -> Reads:
    dim %= max(y.ndim, 1)
    picked = [read(input, {dim: Mix(dim, copies=True, is_known=False)})]
    if index is None:
        return picked
    return [*picked, read(index, shift=0 if index.ndim == y.ndim else dim)]


@operation("index", is_linear=True, family="pick")
def _index(y: Tensor, input: Tensor, indices: Sequence[Tensor | None], **_: object) -> Reads | None:
    """Knows indices for adjacent axes. Their own axes take the place of those."""
    given, stop = tensors_in(indices), len(indices)
    start, rank = stop - len(given), y.ndim - input.ndim + len(given)
    if tensors_in(indices[:start]) or any(index.dtype == torch.bool for index in given):
        return None
    later = {axis: Same(axis + y.ndim - input.ndim) for axis in range(stop, input.ndim)}
    picked = Mix(start if rank == len(given) == 1 else None, copies=True, is_known=False)
    reads = [read(index, shift=start + rank - index.ndim) for index in given]
    return [read(input, {**later, **dict.fromkeys(range(start, stop), picked)}), *reads]


@operation("scatter", "scatter_add", family="put")
def _scatter(
    input: Tensor, dim: int, index: Tensor, src: object = None, **_: object
) -> Reads | None:
    dim %= max(input.ndim, 1)
    if resized(input.shape, dim, 1) != resized(index.shape, dim, 1):
        return None
    anywhere = Mix(dim)
    return [read(x, {dim: anywhere}) for x in tensors_in([input, index, src])]


@operation("grid_sampler_2d", "grid_sampler_3d")
def _sample(input: Tensor, grid: Tensor, **_: object) -> Reads:
    anywhere = dict.fromkeys(range(2, input.ndim), Mix(is_known=False))
    return [read(input, {**anywhere}), read(grid, {0: Same(0), -1: Mix()}, shift=1)]


@operation("_fft_r2c", "_fft_c2c", "_fft_c2r")
def _fourier(input: Tensor, dim: Dims, **_: object) -> Reads:
    return [read(input, {axis: Mix(axis, is_new=True) for axis in axes_of(dim, input.ndim)})]


@operation("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
def _running(input: Tensor, dim: int, **_: object) -> Reads:
    return [read(input, {dim: Scan(dim % max(input.ndim, 1))})]


def _in_one_step(function: Callable[..., Any], x: Tensor, *args: object) -> object:
    """The meta kernel of a recurrent layer loops over time in Python."""
    if x.ndim < 3:  # A packed sequence.
        return function(x, *args)
    batch_first = args[-1]
    time = 1 if batch_first is True else 0
    y, *states = function(x.narrow(time, 0, 1), *args)
    return y.new_empty(resized(y.shape, time, x.shape[time])), *states


@operation(
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
    level="whole",
    on_meta=_in_one_step,
    family="recurrence",
)
def _recurrent(nth: int, input: Tensor | None = None, **more: Any) -> Reads | None:
    if input is None:  # A packed sequence.
        return None
    time, batch = (1, 0) if more["batch_first"] else (0, 1)
    states = more["hx"] if isinstance(more["hx"], Sequence) else [more["hx"]]
    starts = [read(x, {0: Mix(), 1: Same(1 if nth else batch), 2: Mix()}) for x in states]
    if nth:
        return [read(input, {time: Mix(), batch: Same(1), 2: Mix()}), *starts]
    along = Mix(time) if more["bidirectional"] else Scan(time)
    return [read(input, {time: along, 2: Mix()}), *starts]


@operation("argmax", "logsumexp", given={"neutral": -math.inf})
@operation("argmin", given={"neutral": math.inf})
@operation("prod", "all", "_is_all_true", given={"neutral": 1})
@operation("any", "_is_any_true", "nansum", given={"neutral": 0})
@operation("median")
def _reduction(input: Tensor, dim: Dims = None, keepdim: bool = False, **more: Any) -> Reads:
    axes = axes_of(dim, input.ndim)
    # Over several axes, an index would count the further cells too.
    neutral = None if len(axes) > 1 and more["y"].dtype == torch.int64 else more.get("neutral")
    return [removing(input, axes, Reduce(neutral=neutral), keepdim=keepdim)]


@operation("nn.functional.local_response_norm", level="whole")
def _across_channels(input: Tensor, **_: object) -> Reads:
    return [read(input, {1: Reduce(1)})]


@operation("mm", "bmm", "addmm", "baddbmm")
def _product(y: Tensor, **arguments: object) -> Reads:
    *terms, left, right = tensors_in({**arguments, "out": None})
    summed = Mix(None, _ATTENTION, neutral=0)
    return [*_pointwise(y, terms=terms), read(left, {-1: summed}), read(right, {-2: summed})]


@operation("_cdist_forward", "_euclidean_dist")
def _distances(y: Tensor, x1: Tensor, x2: Tensor, **_: object) -> Reads:
    rows = read(x1, {-1: Mix()}, shift=y.ndim - x1.ndim)
    return [rows, read(x2, {-2: Same(y.ndim - 1), -1: Mix()}, shift=y.ndim - x2.ndim)]


@operation(
    "_scaled_dot_product_flash_attention_for_cpu",
    *[f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")],
    family="attention",
)
def _attention(nth: int, query: Tensor, key: Tensor, value: Tensor, **_: object) -> Reads | None:
    summed = Mix(None, _ATTENTION)
    keys = [read(x, {-2: summed, -1: summed}) for x in (key, value)]
    return None if nth else [read(query, {-1: summed}), *keys]
