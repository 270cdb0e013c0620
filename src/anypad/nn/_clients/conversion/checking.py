"""Checks a boundary by running the model: on a rolled input, and against the model as it was."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeAlias

import torch
from torch import nn

from anypad._backends.torch.private import map_tensors
from anypad._spec.modes.copying import CIRCULAR
from anypad._spec.modes.names import Modes, resolve
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._layers.base import label
from anypad.nn._layers.boundary import Side, is_plain
from anypad.nn._layers.sliding import Resizing
from anypad.nn._model.footprints import Footprint, follow
from anypad.nn._model.graph import Node, inputs_in, tensors_in
from anypad.nn._model.places import spatial_places
from anypad.nn._model.subject import first_trace, repeatable
from anypad.nn._model.table import Args, Kwargs
from anypad.nn._model.trace import Trace
from anypad.nn._model.watching import eagerly, hooked

# For each module, the tensors that each of its calls returned.
_Outputs: TypeAlias = dict[str, list[list[torch.Tensor]]]

_TURNED_BY_ROUNDING = 1e-4  # The share of integer or boolean cells that rounding may change.


class _Found(BaseException):
    """Ends a run early. A model's own `except Exception` does not stop it."""


def check_for(
    model: nn.Module, mode: Modes, example: object, args: Args, kwargs: Kwargs | None
) -> Callable[[], None]:
    """Runs the model as it is, and returns the check of its conversion."""
    if not isinstance(example, torch.Tensor):
        raise TypeError(
            f"example must be a tensor, but got a {type(example).__name__}. The model's further "
            "arguments go in args and kwargs"
        )
    if example.is_floating_point() and (example == example.flatten()[0]).all():
        with repeatable(example):  # A blank input would show nothing.
            example = torch.rand_like(example)
    args = (example, *args)
    return partial(_check, model, mode, args, kwargs, _outputs(model, args, kwargs))


def _check(
    model: nn.Module, mode: Modes, args: Args, kwargs: Kwargs | None, before: _Outputs
) -> None:
    """Raises if a seam stays, or if more than the border has changed."""
    probe, modules = Probe(model, args, kwargs), dict(model.named_modules())
    if (name := probe.first_change(before)) is not None:
        raise ValueError(
            f"convert would change cells of {label(name, modules[name])} that are out of the "
            "border's reach. Name it in skip, or the module that pads just before it"
        )
    for dim in probe.wrapping(mode):
        if (name := probe.first_seam(dim, rolls_others=True)) is not None:
            raise ValueError(
                f"a seam stays along axis {dim} of the example, at {label(name, modules[name])}. "
                "Its cause is no padding that convert can change. It may be a stride that does not "
                "divide the size, a convolution that pads too little, or a position embedding. To "
                "convert the rest, leave out example"
            )


class Probe:
    """A model with its arguments, and its trace on them."""

    def __init__(self, model: nn.Module, args: Args, kwargs: Kwargs | None) -> None:
        self._model, self._input = model, args[0]
        self._arguments = args, dict(kwargs or {})
        self._copy, self._trace = first_trace(model, args, kwargs, Trace)
        self._graph = self._trace.graph
        self._places = self._copy.find_space(self._graph)
        self._used = {*self._graph.leading_to(self._graph.outputs)}
        # A model may compute a part of itself, such as attention, in less precision.
        floats = {n.dtype for n in self._used if n.is_floating and not n.is_constant}
        self._tolerance = max([torch.finfo(dtype).eps ** 0.5 for dtype in floats], default=0)

    def wrapping(self, mode: Modes) -> list[int]:
        """The axes of the input that `convert` should have made circular in this mode."""
        graph, setting = self._graph, Setting((mode,))
        axes = spatial_places(graph).axes(graph.inputs[0])
        dims = [dim for dim, axis in axes.items() if all(map(_is_circular, setting.sides_at(axis)))]
        if isinstance(mode, (list, tuple)):
            return sorted(dims)
        # One mode leaves a causal axis alone.
        footprints = {dim: follow(graph, self._places, dim).values() for dim in dims}
        return sorted([dim for dim in dims if any(t.wrapped_by for t in footprints[dim])] or dims)

    def first_seam(self, dim: int, *, rolls_others: bool) -> str | None:
        """The first module whose output does not roll with an axis of the input."""
        graph, x = self._graph, self._input
        footprints = follow(graph, self._places, dim)
        shift = math.lcm(*[footprints[node].stride for node in graph.outputs if node in footprints])
        if torch.equal(x.roll(shift, dim), x):
            raise ValueError(
                f"the input is the same when rolled by the model's total stride, {shift}, so no "
                f"seam could show. Use random values, and at least {2 * shift} cells on axis {dim}"
            )
        inputs = zip(inputs_in(self._arguments), graph.inputs, strict=True)
        rolled = {
            id(each): each.roll(int(shift / footprints[node].step), footprints[node].dim or 0)
            for each, node in inputs
            if each is x or (rolls_others and node in footprints)
        }
        arguments = map_tensors(lambda each: rolled.get(id(each), each), self._arguments)
        return self._first_unlike(
            _outputs(self._model, *self._arguments),
            arguments,
            lambda old, new, node: (
                node not in footprints or _rolls(old, new, footprints[node], shift, self._tolerance)
            ),
        )

    def first_change(self, before: _Outputs) -> str | None:
        """The first module whose output differs from `before`, in cells that read no border."""
        axes = [follow(self._graph, self._places, dim) for dim in self._copy.space]
        moved: set[Node] = set()  # A resize that wraps may move all its samples.
        for node in self._graph.nodes:
            is_moving = isinstance(node.what, Resizing) and node.what.may_move_samples
            if is_moving or any(read.source in moved for read in node.reads):
                moved.add(node)

        def is_alike(old: torch.Tensor, new: torch.Tensor, node: Node) -> bool:
            footprints = [found[node] for found in axes if node in found]
            if node in moved or not all(t.is_bounded and t.dim is not None for t in footprints):
                return old.shape == new.shape
            if old.shape != new.shape:
                return False
            is_inside = torch.ones((), dtype=torch.bool, device=old.device)
            for footprint in footprints:
                spans = [footprint.span(cell) for cell in range(footprint.length)]
                cells = is_inside.new_tensor([a >= 0 and b < footprint.size for a, b in spans])
                cells = cells.repeat_interleave(footprint.inner)
                cells = cells.repeat(old.shape[footprint.dim or 0] // len(cells))
                is_inside = is_inside & cells.view(-1, *[1] * (old.ndim - 1 - (footprint.dim or 0)))
            return not old.numel() or _is_close(old, new.where(is_inside, old), self._tolerance)

        return self._first_unlike(before, self._arguments, is_alike)

    def _first_unlike(
        self,
        expected: _Outputs,
        arguments: tuple[Args, Kwargs],
        is_alike: Callable[[torch.Tensor, torch.Tensor, Node], bool],
    ) -> str | None:
        """Runs the model, and compares the outputs of each module, unless they are discarded."""
        exits = collections.defaultdict(list)
        for name, nodes in self._trace.exits:
            exits[name].append(nodes)

        def compare(name: str, tensors: list[torch.Tensor]) -> None:
            if not exits[name]:
                raise _Found(name)  # The model has taken another branch.
            nodes = exits[name].pop(0)
            olds = expected[name].pop(0) if expected[name] else []
            for old, new, node in zip(olds, tensors, nodes, strict=False):
                if node in self._used and not is_alike(old, new, node):
                    raise _Found(name)

        try:
            _run(self._model, *arguments, see=compare)
        except _Found as found:
            return str(found)
        return None


def _is_circular(side: Side) -> bool:
    return not is_plain(side) and resolve(side) == CIRCULAR


def _outputs(model: nn.Module, args: Args, kwargs: Kwargs | None) -> _Outputs:
    outputs: _Outputs = collections.defaultdict(list)
    _run(model, args, kwargs, lambda name, found: outputs[name].append([y.clone() for y in found]))
    return outputs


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


def _run(
    model: nn.Module,
    args: Args,
    kwargs: Kwargs | None,
    see: Callable[[str, list[torch.Tensor]], None],
) -> None:
    names = {module: name for name, module in model.named_modules()}

    def hook(module: nn.Module, _: object, result: object) -> None:
        see(names[module], tensors_in(result))

    with _evaluating(model), repeatable(args[0]), hooked(model, hook), eagerly():
        args, kwargs = map_tensors(torch.clone, (args, dict(kwargs or {})))  # It may change them.
        model(*args, **kwargs)


def _rolls(
    old: torch.Tensor, new: torch.Tensor, footprint: Footprint, shift: int, tolerance: float
) -> bool:
    """True if `new` is `old` rolled by the equivalent of `shift` input cells."""
    if old.shape != new.shape:
        return False
    if not old.numel() or (
        _is_whole_numbers(old) and (footprint.obstacle or footprint.dim is None)
    ):
        return True  # They may be indices, whose values move too.
    if footprint.dim is None:  # Wherever its cells have gone, a roll only changes their order.
        parts = [torch.view_as_real(y) if y.is_complex() else y for y in (old, new)]
        return _is_close(
            parts[0].flatten().sort().values, parts[1].flatten().sort().values, tolerance
        )
    period, cells = footprint.size / footprint.step, shift / footprint.step
    if period.denominator != 1 or cells.denominator != 1 or footprint.length < period:
        return False
    split = old.unflatten(footprint.dim, (-1, footprint.length, footprint.inner))
    for direction in (1, -1) if footprint.obstacle else (1,):  # The axis may have been flipped.
        # A padded tensor is longer than the period, and must repeat with it.
        sources = torch.arange(footprint.length, device=old.device) - direction * int(cells)
        moved = split.index_select(footprint.dim + 1, sources % int(period))
        if _is_close(moved.reshape_as(old), new, tolerance):
            return True
    return False


def _is_whole_numbers(x: torch.Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _is_close(old: torch.Tensor, new: torch.Tensor, tolerance: float) -> bool:
    """True if two tensors agree to half of their digits, or in nearly all their integers.

    Rounding errors are far smaller than that, and a seam is far larger.
    """
    if _is_whole_numbers(old):
        return (old != new).sum().item() <= _TURNED_BY_ROUNDING * old.numel()
    largest = old.abs().nan_to_num(0, 0, 0).max().item()
    return torch.allclose(old, new, rtol=0, atol=tolerance * largest, equal_nan=True)
