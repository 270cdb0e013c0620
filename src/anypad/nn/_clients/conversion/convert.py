"""Changes the boundary of a model that already exists, and changes it back."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import fx, nn

from anypad._backends.torch.private import copy_buffer_tables
from anypad._checks import check_flag
from anypad._spec.arguments import as_list
from anypad._spec.modes.names import AxisMode, Modes, all_sides
from anypad.nn._clients.conversion import graphs, layers
from anypad.nn._clients.conversion.boundary import Boundary
from anypad.nn._clients.conversion.checking import check_for
from anypad.nn._clients.conversion.deciding import causal_axes
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._clients.conversion.subclasses import (
    Derivation,
    become,
    derivation_of,
    has_foreign_forward,
)
from anypad.nn._layers.base import Layer, label
from anypad.nn._layers.boundary import check_modes, is_partial, register_fills, tensors_of
from anypad.nn._model.subject import check_further_arguments, matching

Module = TypeVar("Module", bound=nn.Module)

# The attributes that a conversion may set on a layer, and those that it adds to any module.
_CHANGED = (
    "padding_mode",
    "widths",
    "axes",
    "mode",
    "value",
    "_mode_before_convert",
    "_pads_overhang",
)
_RECORDS = (
    "_anypad_original",
    "_anypad_boundary",
    "_anypad_modes",
    "_anypad_is_enclosed",
    "_name_in_model",
)


def convert(
    model: Module,
    padding_mode: AxisMode | Sequence[Any],
    *,
    functional: bool = True,
    skip: str | Iterable[str] = (),
    example: torch.Tensor | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> Module:
    """Change the boundary of a model in place, and return it.

    >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3, padding=1))
    >>> convert(model, (None, "circular"))[0].padding_mode
    ('zeros', 'circular')

    The spatial axes are those along which the model's convolutions of highest rank slide. Each
    convolution, pool, pad and resize along one of them gets its mode, and nothing else changes.
    Parameters, hooks, `state_dict` keys and output shapes stay.

    Args:
        model: The module to change.
        padding_mode: One mode, or one for each of the last spatial axes. None leaves an axis as it
            is. One mode leaves a causal axis, such as a video's time.
        functional: False changes the convolution, pool and pad layers alone, and not the functions
            that the model's own code calls, such as `F.pad` and `F.interpolate`.
        skip: Names of submodules to leave as they are, with their children. They may be `fnmatch`
            patterns.
        example: An input of the model, on which the result is checked.
        args: The model's further positional arguments, to go with `example`.
        kwargs: Its keyword arguments, to go with `example`.

    Returns:
        `model`.

    Raises:
        ValueError: If a mode is unknown, a module cannot take it, or the check finds a seam. The
            message names the module, and the model is as it was.
    """
    _check_model(model)
    _check_mode(padding_mode)
    check_flag(functional, "functional")
    check_further_arguments(args, kwargs)
    if example is None and (args or kwargs):
        raise ValueError("args and kwargs go with an example, which is the model's first argument")
    skipped = {each for found in matching(model, skip, "skip").values() for each in found.modules()}
    check = None if example is None else check_for(model, padding_mode, example, args, kwargs)
    with _undone_on_failure(model):
        _convert(model, padding_mode, skipped, functional)
        if check is not None:
            check()
    return model


def revert(model: Module) -> Module:
    """Give a model back the boundary that it had before any conversion, and return it.

    >>> layer = convert(torch.nn.Conv2d(3, 8, 3, padding=1), "circular")
    >>> type(revert(layer)) is torch.nn.Conv2d, layer.padding_mode
    (True, 'zeros')

    Its classes, attributes and results are as they were. Its weights keep their present values.

    Args:
        model: The module to change in place. One that was never converted stays as it is.

    Returns:
        `model`.

    Raises:
        ValueError: If a release before 0.3.0 converted it, since that kept no record.
    """
    _check_model(model)
    for name, module in model.named_modules():
        _, first = vars(module).get("_anypad_original", (None, vars(module)))
        if "_name_in_model" in first or "_mode_before_convert" in first:
            raise ValueError(
                f"{label(name, module)} was converted by an earlier release, which kept no record "
                "of it. Build the model anew, and load its state_dict"
            )
    changed = [vars(module) for module in model.modules() if "_anypad_original" in vars(module)]
    is_enclosed = bool(changed) and changed[0].get("_anypad_is_enclosed", False)
    for module in [*model.modules()]:
        _revert(module)
    if is_enclosed:  # It is a part of a converted model, whose boundary must not reach it.
        _shield(model.modules())
    return model


def _check_model(model: object) -> None:
    if isinstance(model, type):
        raise TypeError(f"model is the class {model.__name__}. Build the model, and convert that")
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, but got a {type(model).__name__}. Convert each "
            "module of a pipeline by itself"
        )


def _check_mode(mode: Modes) -> None:
    sides = [side for side in all_sides(mode) if side is not None]
    check_modes([side for side in sides if not is_partial(side)])
    if isinstance(mode, Mapping) or mode is None or not all_sides(mode):
        raise ValueError("padding_mode must be one mode, or a sequence with one per spatial axis")
    if any(isinstance(tensor, nn.Parameter) for tensor in tensors_of(mode)):
        raise ValueError("convert keeps the state_dict's keys, so a fill cannot be a Parameter")


@contextlib.contextmanager
def _undone_on_failure(model: nn.Module) -> Iterator[None]:
    saved = [(module, type(module), dict(vars(module))) for module in model.modules()]
    codes = [graphs.snapshot(module) for module, _, _ in saved]
    for module, _, _ in saved:
        if isinstance(module, (*layers.LAYERS, Layer)):
            copy_buffer_tables(module)  # Where fills are kept.
    try:
        yield
    except BaseException:
        for (module, kind, attributes), restore in zip(saved, codes, strict=True):
            if not isinstance(module, torch.jit.ScriptModule):
                module.__class__ = kind
                vars(module).clear()
                vars(module).update(attributes)
                restore()
        raise


def _convert(model: nn.Module, mode: Modes, skipped: set[nn.Module], functional: bool) -> None:
    """Changes each module. `known` are the layers, and `intercepted` those with their own code."""
    modes = {module: _with_earlier(mode, module) for module in model.modules()}
    for module in [module for module in modes if module not in skipped]:
        _revert(module)
        if functional:
            graphs.move_into_modules(module)
    modules = {name: each for name, each in model.named_modules() if each not in skipped}
    known = {each for each in modules.values() if layers.is_layer(each, functional=functional)}
    convolutions = [
        each for each in model.modules() if isinstance(each, tuple(layers.CONVOLUTIONS))
    ]
    highest = max(map(layers.rank_of, convolutions), default=0)
    rank = highest or max(map(layers.rank_of, model.modules()))
    for layer in known:
        _remember(layer)
        layers.make_ours(layer)
    intercepted = {each for each in modules.values() if functional and _has_code(each)}
    if isinstance(mode, (list, tuple)) and len(mode) > rank:
        if rank and not intercepted:
            raise ValueError(f"padding_mode has {len(mode)} entries, but the model has {rank} axes")
        rank = len(mode)  # Its own code may have more.
    causal = causal_axes(each for layer in known for each in layers.widths_of(layer))
    common = Setting((mode,), model_rank=highest, causal=causal)

    # A skipped module keeps its boundary, but may reorder the axes for the next one.
    traced = {*intercepted, *filter(has_foreign_forward, modules.values())}
    traced |= set(filter(_has_code, skipped))
    for name, module in reversed(modules.items()):  # Each comes after its children.
        chain = modes.get(module) or modes[model.get_submodule(name.rpartition(".")[0])]
        setting = replace(common, modes=chain, name=label(name, module), is_root=module is model)
        boundary = Boundary(setting)
        try:
            if module in known:
                layers.give_boundary(module, boundary, rank, functional=functional)
            elif functional:
                _check_reachable(module, is_root=module is model)
        except ValueError as error:
            advice = f". To leave it as it is, pass skip={name!r}" if name else ""
            message = f"convert cannot give {boundary.name} the mode {mode!r}: {error}{advice}"
            raise ValueError(message) from None
        if functional and module in known and boundary.answers.needs_trace:
            traced.add(module)
        # A trace must start at a container, if that is what the user calls.
        if functional and isinstance(module, nn.Sequential) and traced & {*module.modules()}:
            intercepted.add(module)
        if module in intercepted or module in known:
            _remember(module)
            vars(module).update(_anypad_modes=chain, _name_in_model=name)
            if functional:
                vars(module)["_anypad_boundary"] = boundary
    for module in intercepted:
        become(module, derivation_of(module)._replace(is_intercepted=True))
    inner = {each for module in intercepted for each in module.modules() if each is not module}
    for module in inner & (intercepted | known):
        vars(module)["_anypad_is_enclosed"] = True
    _shield(skipped if functional else ())


def _shield(modules: Iterable[nn.Module]) -> None:
    """Keeps their callers' boundary from these modules, by intercepting with none of their own."""
    for module in modules:
        if _has_code(module) and not derivation_of(module).is_intercepted:
            _remember(module)
            become(module, derivation_of(module)._replace(is_intercepted=True))


def _with_earlier(mode: Modes, module: nn.Module) -> tuple[Modes, ...]:
    """The mode, and those of earlier conversions, which stay on the axes that it leaves."""
    if not (isinstance(mode, (list, tuple)) or None in all_sides(mode)):
        return (mode,)
    boundary = vars(module).get("_anypad_boundary")
    return mode, *(boundary.setting.modes if boundary else vars(module).get("_anypad_modes", ()))


def _has_code(module: nn.Module) -> bool:
    """False if the module's own methods are known to call no function that has a boundary."""
    if isinstance(module, (fx.GraphModule, torch.jit.ScriptModule)):
        return False
    if isinstance(module, Layer):
        return layers.has_own_forward(module)
    base = derivation_of(module).base
    if issubclass(base, (*layers.LAYERS, nn.Upsample, nn.Unfold, nn.Fold)):
        return True
    return not base.__module__.startswith(("torch.nn.", "torch._dynamo."))


def _check_reachable(module: nn.Module, *, is_root: bool) -> None:
    """Raises if a module may pad where no function mode sees it."""
    if isinstance(module, torch.jit.ScriptModule):
        if re.search("conv|pad|pool|upsample", str(getattr(module, "graph", ""))):
            raise ValueError("it is TorchScript. Convert the model before scripting it")
    elif hasattr(module, "_packed_params") and any(as_list(getattr(module, "padding", 0))):
        raise ValueError("it is quantized. Convert the model before quantizing it")
    elif is_root and has_foreign_forward(module) and _has_code(module):
        raise ValueError("its forward has been replaced. Convert the model before that")


def _remember(module: nn.Module) -> None:
    """Keeps what `revert` needs: the module's class and attributes before any conversion."""
    if "_anypad_original" in vars(module):
        return
    names = (*_CHANGED, *_RECORDS) if isinstance(module, (*layers.LAYERS, Layer)) else _RECORDS
    attributes = {name: getattr(module, name) for name in names if _holds(module, name)}
    vars(module)["_anypad_original"] = tuple(derivation_of(module)), attributes


def _holds(module: nn.Module, name: str) -> bool:
    return name in vars(module) or name in dict(module.named_buffers(recurse=False))


def _revert(module: nn.Module) -> None:
    graphs.move_back(module)
    if (record := vars(module).get("_anypad_original")) is None:
        return
    derivation, attributes = record
    is_layer = isinstance(module, Layer)
    for name in (*_CHANGED, *_RECORDS) if is_layer else _RECORDS:
        vars(module).pop(name, None)
    become(module, Derivation(*derivation))
    for name, attribute in attributes.items():
        nn.Module.__setattr__(module, name, attribute)
    if is_layer:
        register_fills(module, attributes.get("padding_mode", attributes.get("mode")))
