"""Finds the module at which a model stops being periodic."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anypad._backends.torch.private import map_tensors
from anypad._checks import as_integer
from anypad.audit._first_run import first_run
from anypad.audit._geometry import output_values
from anypad.nn._tracing.subject import check_further_arguments, check_model, repeatable
from anypad.nn._tracing.trace import watching_outputs
from anypad.nn._tracing.tracks import Track
from anypad.nn._tracing.wiring import tensors_in

_TURNED_BY_ROUNDING = 1e-4  # The share of integer or boolean cells that rounding may change.


class _Found(BaseException):
    """Ends a run early. A model's own `except Exception` does not stop it."""


def find_seam(
    model: nn.Module,
    x: torch.Tensor,
    *,
    axis: int = -1,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
) -> str | None:
    """Name the first module whose output does not roll with the input, or return None.

    >>> wraps = torch.nn.Conv2d(3, 3, 3, padding=1, padding_mode="circular")
    >>> model = torch.nn.Sequential(wraps, torch.nn.MaxPool2d(3, 2, 1))
    >>> find_seam(model, torch.randn(1, 3, 8, 8))
    '1'

    The model is run in evaluation mode on `x`, and on `x` rolled by its total stride. A seam that
    a module's own code makes shows in the first child that it calls afterwards, or else in itself.

    Args:
        model: The module to test. It is left as it was.
        x: Its first argument. Random values show a seam best.
        axis: The axis of `x` that should wrap.
        args: Its further positional arguments, which are not rolled.
        kwargs: Its keyword arguments, which are not rolled.

    Returns:
        A name from `model.named_modules()`, or the class's name for the model itself.

    Raises:
        ValueError: If the roll would not change `x`, so that no seam could show.
    """
    check_model(model)
    check_further_arguments(args, kwargs)
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a tensor, but got a {type(x).__name__}")
    if not -x.ndim <= (axis := as_integer(axis, "axis")) < x.ndim:
        raise ValueError(f"axis is {axis}, but x has {x.ndim} axes")
    _, trace = first_run(model, tuple(x.shape), (args, kwargs), x.dtype)
    tracks = trace.wiring.tracks(axis % x.ndim)
    ends = output_values(trace)
    shift = math.lcm(*[tracks[value].stride for value in ends])
    used = {*ends, *[value for link in trace.wiring.leading_to(ends) for value in link.inputs]}
    rolled = x.roll(shift, axis)
    if torch.equal(rolled, x):
        raise ValueError(
            f"x is the same when rolled by the model's total stride, {shift}, so no seam could "
            f"show. Use random values, and at least {2 * shift} cells on axis {axis}"
        )
    layouts, outputs = collections.defaultdict(list), collections.defaultdict(list)
    for name, values in trace.exits:
        layouts[name].append([tracks[value] if value in used else None for value in values])

    def keep(name: str, tensors: list[torch.Tensor]) -> None:
        outputs[name].append([tensor.clone() for tensor in tensors])

    def compare(name: str, tensors: list[torch.Tensor]) -> None:
        if not (outputs[name] and layouts[name]):
            raise _Found(name)  # The model has taken another branch.
        for old, new, track in zip(
            outputs[name].pop(0), tensors, layouts[name].pop(0), strict=True
        ):
            if track is not None and not _rolls(old, new, track, shift):
                raise _Found(name)

    with _evaluating(model):
        _run(model, (x, *args), kwargs, keep)
        try:
            _run(model, (rolled, *args), kwargs, compare)
        except _Found as found:
            return str(found) or type(model).__name__
    return None


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Puts every module in evaluation mode for the block, without calling `eval`."""
    states = {module: module.training for module in model.modules()}
    try:
        for module in states:  # A model's own `eval` may change its weights, as LoRA's does.
            module.training = False
        yield
    finally:
        for module, is_training in states.items():
            module.training = is_training


def _run(model: nn.Module, args: Any, kwargs: Any, see: Callable[[str, Any], None]) -> None:
    names = {module: name for name, module in model.named_modules()}

    def hook(module: nn.Module, _: Any, result: Any) -> None:
        if module in names:
            see(names[module], tensors_in(result))

    with repeatable(args[0]), watching_outputs(hook), torch.compiler.set_stance("force_eager"):
        args, kwargs = map_tensors(torch.clone, (args, dict(kwargs or {})))  # It may change them.
        model(*args, **kwargs)


def _rolls(old: torch.Tensor, new: torch.Tensor, track: Track, shift: int) -> bool:
    """True if `new` is `old` rolled by the equivalent of `shift` input cells."""
    if old.shape != new.shape:
        return False
    if not old.numel() or (_is_whole_numbers(old) and (track.obstacle or track.dim is None)):
        return True  # They may be indices, whose values move too.
    if track.dim is None:  # Wherever its cells have gone, a roll only changes their order.
        parts = [torch.view_as_real(y) if y.is_complex() else y for y in (old, new)]
        return _is_close(*[y.flatten().sort().values for y in parts])
    period, cells = track.size / track.step, shift / track.step
    if period.denominator != 1 or cells.denominator != 1 or track.length < period:
        return False
    split = old.unflatten(track.dim, (-1, track.length, track.inner))
    for direction in (1, -1) if track.obstacle else (1,):  # The axis may have been flipped.
        # A padded tensor is longer than the period, and must repeat with it.
        sources = torch.arange(track.length, device=old.device) - direction * int(cells)
        if _is_close(split.index_select(track.dim + 1, sources % int(period)).reshape_as(old), new):
            return True
    return False


def _is_whole_numbers(x: torch.Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _is_close(old: torch.Tensor, new: torch.Tensor) -> bool:
    """True if two tensors agree to half of their digits, or in nearly all their integers.

    Rounding errors are far smaller than that, and a seam is far larger.
    """
    if _is_whole_numbers(old):
        return (old != new).sum().item() <= _TURNED_BY_ROUNDING * old.numel()
    largest = old.abs().nan_to_num(0, 0, 0).max().item()
    tolerance = torch.finfo(old.dtype).eps ** 0.5 * largest
    return torch.allclose(old, new, rtol=0, atol=tolerance, equal_nan=True)
