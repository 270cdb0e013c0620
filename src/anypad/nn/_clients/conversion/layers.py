"""Gives one convolution, pool or pad layer another boundary, in place."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from anypad._spec.arguments import as_list
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.names import all_sides, map_sides, resolve, sides_of
from anypad._types import Pair
from anypad.compat._torch import read_flat
from anypad.nn._clients.conversion.boundary import Boundary, PadArguments
from anypad.nn._clients.conversion.rewriting import as_entry, as_mode, merged, reads_border
from anypad.nn._clients.conversion.subclasses import (
    Derivation,
    become,
    derivation_of,
    has_foreign_forward,
)
from anypad.nn._layers import conv, pads, pools
from anypad.nn._layers.base import Windowed
from anypad.nn._layers.boundary import FILL_PREFIX, Side, has_grid, per_side, register_fills
from anypad.nn._layers.boundary import with_registered_fills as with_fills
from anypad.nn._layers.sliding import Kind, Sliding, overhangs


def _by_name(module: ModuleType, *names: str) -> dict[type, type]:
    """Maps PyTorch's layers with these names, in each rank, to anypad's of the same name."""
    ranked = [f"{name}{rank}d" for name in names for rank in (1, 2, 3)]
    return {getattr(nn, name): getattr(module, name) for name in ranked}


CONVOLUTIONS = _by_name(conv, "Conv") | _by_name(conv, "ConvTranspose")
_WINDOWED = CONVOLUTIONS | _by_name(pools, "MaxPool", "AvgPool")
_PADS = _by_name(pads, "ZeroPad", "ConstantPad", "ReflectionPad", "ReplicationPad", "CircularPad")
LAYERS = (*_WINDOWED, *_PADS)
_KINDS: dict[type, Kind] = {
    conv._Conv: "convolution",
    conv._ConvTranspose: "transposed",
    pools._MaxPool: "max",
    pools._AvgPool: "average",
}


def _ours(layer: nn.Module, table: dict[type, type]) -> Any:
    """anypad's class for a layer, from one of the tables above, or None."""
    return next((ours for theirs, ours in table.items() if isinstance(layer, theirs)), None)


def rank_of(layer: nn.Module) -> int:
    if _ours(layer, _PADS):
        return len(read_flat(layer.padding))
    return ours._rank if (ours := _ours(layer, _WINDOWED)) else 0


def widths_of(layer: Any) -> list[tuple[int, Pair]]:
    """The padding of each axis of one of anypad's layers, as far as no size is needed."""
    if isinstance(layer, pads.Pad):
        pairs = layer.widths.items() if isinstance(layer.widths, Mapping) else ()
        return [(axis, pair) for axis, pair in pairs if isinstance(pair, tuple) and axis < 0]
    windows = [] if isinstance(layer, conv._ConvTranspose) else layer._windows()
    return [(axis, w.pair(w.stride)) for axis, w in enumerate(windows, -len(windows))]


def has_own_forward(layer: nn.Module) -> bool:
    """True if a subclass may pad in a way of its own."""
    kinds = derivation_of(layer).base.__mro__
    others = [kind for kind in kinds if not kind.__module__.startswith(("torch.nn.", "anypad."))]
    return any({"forward", "_conv_forward"} & vars(kind).keys() for kind in others)


def is_layer(module: nn.Module, *, functional: bool) -> bool:
    """True if a module can become one of anypad's layers. Any other has its calls intercepted."""
    base = derivation_of(module).base
    if has_foreign_forward(module) or base.__module__.startswith("torch.ao."):
        return False  # Quantization finds its layers by their exact class.
    if issubclass(base, (Windowed, pads.Pad)) or base in (*_PADS, *_PADS.values()):
        return True
    return isinstance(module, tuple(_WINDOWED)) and not (functional and has_own_forward(module))


def make_ours(layer: Any) -> None:
    """Makes a layer one of anypad's, with the boundary that it has."""
    base = derivation_of(layer).base
    if flat := _ours(layer, _PADS):
        widths = {-1 - i: pair for i, pair in enumerate(read_flat(layer.padding))}
        become(layer, Derivation(pads.Pad))
        value = getattr(layer, "value", None)
        vars(layer).update(widths=widths, axes=None, mode=flat._mode, value=value)
    elif not issubclass(base, (Windowed, pads.Pad)):
        become(layer, Derivation(base, _ours(layer, _WINDOWED)))
        vars(layer).setdefault("padding_mode", None)


def give_boundary(layer: nn.Module, boundary: Boundary, rank: int, *, functional: bool) -> None:
    """Gives one of anypad's layers the modes of its axes, if it has the model's `rank`.

    With `functional`, a trace will say what the axes of any other layer are.
    """
    parameters = [name for name, _ in layer.named_parameters(recurse=False, remove_duplicate=False)]
    if any(name == "value" or name.startswith(FILL_PREFIX) for name in parameters):
        raise ValueError("it learns its fill")
    if isinstance(layer, Windowed):
        _give_to_windows(layer, boundary, rank, functional)
    else:
        _give_to_pad(layer, boundary, rank, functional)


def _give_to_windows(layer: Any, boundary: Boundary, rank: int, functional: bool) -> None:
    kind = next(kind for ours, kind in _KINDS.items() if isinstance(layer, ours))
    setting, answers, windows = boundary.setting, boundary.answers, layer._windows()
    boundary.own_mode = with_fills(layer, layer.padding_mode)
    vars(layer).setdefault("_mode_before_convert", boundary.own_mode)
    what = Sliding(kind, windows, [], ceil_mode=functional and getattr(layer, "ceil_mode", False))
    answers.has_border = boundary.may_change(what)
    if (functional and layer._rank != rank) or (layer._rank < 2 and has_grid(setting.modes[0])):
        answers.needs_trace = answers.has_border
        return

    new = [setting.sides_at(axis, setting.causal) for axis in range(-layer._rank, 0)]
    pairs = zip(per_side(boundary.own_mode, layer._rank), new, strict=True)
    if kind != "max" or reads_border(what):  # Or `return_indices` might reject an unused mode.
        layer.padding_mode = as_mode([as_entry(merged(kind, *pair)) for pair in pairs])
    if what.ceil_mode and any(map(overhangs, windows)):
        layer._pads_overhang = True
    answers.layer_rank, answers.is_unchecked = rank, answers.has_border
    # A trace must follow the margin that it makes, or say whether an axis is causal.
    windows = [window.at(window.stride) for window in windows]
    if what.spreads:
        axes = zip(windows, layer.output_padding, strict=True)
        is_longer = any(w.covered(1) - sum(w.widths) + extra > w.stride for w, extra in axes)
        answers.needs_trace = is_longer and setting.closes
    else:
        is_causal = rank > 1 and any(w.widths[0] > w.widths[1] == 0 for w in windows)
        answers.needs_trace = is_causal or any(sum(w.widths) > w.span for w in windows)


def _give_to_pad(layer: Any, boundary: Boundary, rank: int, functional: bool) -> None:
    """Takes the layer's axes for the spatial ones, until a trace shows which those are."""
    mode, value, setting = with_fills(layer, layer.mode), layer.value, boundary.setting
    boundary.own_pad = PadArguments(layer.widths, mode, value, layer.axes)
    named = [*layer.widths] if isinstance(layer.widths, Mapping) else as_list(layer.axes)
    if (functional and (None in named or len(named) != rank)) or (
        named != [None] and len(named) < 2 and has_grid(setting.modes[0])
    ):
        return
    if None in named and (setting.entries or None in all_sides(setting.modes[0])):
        raise ValueError("it does not name its axes")

    def filled(side: Side) -> Side:
        is_constant = isinstance(side, str) and isinstance(resolve(side), Constant)
        return Constant(value) if is_constant and value is not None else side

    own = dict(zip(named, mode, strict=False)) if isinstance(mode, (list, tuple)) else mode
    entries = {}
    for place, axis in enumerate(sorted(named), -len(named)):
        old = map_sides(own.get(axis, "constant") if isinstance(own, Mapping) else own, filled)
        new = setting.sides_at(axis if axis and axis < 0 else place, setting.causal)
        entries[axis] = as_entry(merged("pad", sides_of(old), new))
    mode = as_mode([*entries.values()])
    layer.mode, layer.value = entries if isinstance(mode, tuple) else mode, None
    register_fills(layer, layer.mode)
    boundary.answers.layer_rank = rank
