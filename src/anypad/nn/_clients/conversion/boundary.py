"""One module's boundary: it carries out each call of the module with the modes of its axes."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from anypad._backends.dtensor.shards import is_dtensor
from anypad._backends.torch.private import hide_from_dynamo
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.arguments import Dimensions, read_modes, read_widths
from anypad.nn._clients.conversion import rewriting
from anypad.nn._clients.conversion.deciding import Axes
from anypad.nn._clients.conversion.habits import Habits
from anypad.nn._clients.conversion.interception import THREAD, Run, present_run
from anypad.nn._clients.conversion.learning import Calls
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._layers.boundary import closing, per_side
from anypad.nn._layers.resizing import RADIUS, Resizing
from anypad.nn._layers.sliding import Call, Extending, Sliding, is_unpadded
from anypad.nn._model.items import ZERO_SIDES, SidePair
from anypad.nn._model.statistics import Statistic
from anypad.nn._model.subject import IS_SUBJECT

_MAX_PREPARED = 64


class Boundary:
    def __init__(self, setting: Setting) -> None:
        self.setting, self.calls, self.habits = setting, Calls(setting), Habits()
        self.name, self.is_root = setting.name, setting.is_root
        self.own: Any = None  # A layer's own modes, or a pad layer's own arguments.

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Boundary":
        """What a trace of a model's copy shows is for the model too."""
        if memo.get(IS_SUBJECT):
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def concerns(self, call: Any, run: Run, function: Any) -> bool:
        """True if a function's call may change."""
        if isinstance(call, Statistic):
            return self.calls.has_norms or (self.setting.closes and run.record is not None)
        if isinstance(call.what, Extending):  # A compiled program may pad at another size.
            widths = [width for pair in call.what.pairs for width in pair]
            is_traced = run.record is not None or is_dynamo_compiling()
            return is_traced or any(type(width) is not int or width > 0 for width in widths)
        return self.may_change(call.what) or _is_sharded(call)

    def may_change(self, call: Sliding | Resizing) -> bool:
        if isinstance(call, Resizing):
            return self.setting.closes and call.mode in RADIUS
        return rewriting.reads_border(call) and (self.setting.closes or not call.spreads)

    def run_function(self, call: Any, run: Run, own: Callable[..., Any], key: Any) -> Any:
        """Carries out a call that `concerns` it. `own` runs it unchanged, on any given input."""
        if run.record is not None:
            return run.record(self.calls, call, own, False)
        if _is_sharded(call) and not self.may_change(call.what):  # Shards always need halos.
            axes = Axes((None,) * call.input.ndim, ((0, 0),) * call.input.ndim)
        else:
            axes = self.axes_of(call, run)
        new = self._sides(axes, call.input)
        if isinstance(call, Statistic):
            is_same = is_unpadded(axes.margins)
            return own() if is_same else rewriting.normalised(own, call.input, new, axes)
        if _changes(call, new):
            run.check_backward_pass(self.name)
        elif not _is_sharded(call):
            return own()
        return self.rewritten(call, new, axes, key, is_layer=False)

    def axes_of(self, call: Any, run: Run) -> Axes:
        return self.calls.axes_of(call, run, is_layer=False)

    def rewritten(
        self, call: Call, new: list[SidePair], axes: Axes, key: Any, *, is_layer: bool
    ) -> Any:
        """A pad is often short, so it is kept under `key`, which has all its arguments."""
        if not isinstance(call.what, Extending):
            return rewriting.rewritten(call, new, axes)
        pad = rewriting.prepared_pad(call, new, axes)
        is_kept = key is not None and len(self.calls.prepared) < _MAX_PREPARED
        if is_kept and self.calls.is_general(call, is_layer=is_layer):
            self.calls.prepared[key] = pad
        return pad(call.input)

    def follows_pad(self) -> None:
        """Ends the mode in force if its method has made all the calls that it makes by habit.

        PyTorch does not let a mode end itself, so the layer that follows a pad does that.
        """
        run = None if is_dynamo_compiling() else THREAD.run
        if run is not None and (mode := run.interceptor) is not None and mode.calls == mode.usual:
            mode.end()

    def leaves(self, call: Sliding) -> bool:
        """True if a layer is right as it is. Nearly all are, so this is kept short."""
        if is_dynamo_compiling() or self.calls.needs_trace or call.kind == "transposed":
            return False
        if (run := THREAD.run) is None:
            return True
        self.follows_pad()
        return run.record is None and (run.is_habitual or not self.calls.is_unchecked)

    def run_layer(
        self, layer: nn.Module, call: Call, own: Callable[[], Any], key: Any = None
    ) -> Any:
        """Carries out the call of a layer, which `own` does with the modes that it has."""
        run, what, x = present_run(layer, call.input), call.what, call.input
        if run.record is not None:
            return run.record(self.calls, call, own, True)
        self.calls.check(call, run)
        if (
            self.calls.needs_trace
            and (axes := self.calls.axes_of(call, run, is_layer=True)).spatial
        ):
            if isinstance(what, Sliding):
                sides = [self.setting.for_input(pair, x) for pair in per_side(self.own, what.rank)]
                call = Call(replace(what, sides=sides), *call[1:])
            new = self._sides(axes, x)
            return unconverted(lambda: self.rewritten(call, new, axes, key, is_layer=True))
        if self.calls.layer_rank and getattr(what, "spreads", False) and self.setting.closes:
            return unconverted(rewriting.spread, call, [(0, 0)] * what.rank)
        return own()

    def run_pad_layer(self, layer: nn.Module, x: torch.Tensor, own: Callable[[], Any]) -> Any:
        key = present_run(layer, x).key_of(x)
        if key is not None and (pad := self.calls.prepared.get(key)) is not None:
            return pad(x)
        (widths, mode, value, axes), dimensions = self.own, Dimensions(x.ndim)
        pairs = read_widths(dimensions, widths, axes)
        modes = read_modes(dimensions, pairs, mode, value, by_dict=isinstance(widths, dict))
        dims = range(min(pairs, default=x.ndim - 1), x.ndim)
        sides = [self.setting.for_input(modes.get(dim, ZERO_SIDES), x) for dim in dims]
        call = Call(Extending([pairs.get(dim, (0, 0)) for dim in dims], sides), x)
        return self.run_layer(layer, call, own, key)

    def _sides(self, axes: Axes, x: torch.Tensor) -> list[SidePair]:
        """The new modes of each axis of a call's input."""
        pairs = [self.setting.sides_at(axis, axes.causal) for axis in axes.spatial]
        return [self.setting.for_input(pair, x, axes.spatial) for pair in pairs]


def _is_sharded(call: Any) -> bool:
    kind = getattr(getattr(call, "what", None), "kind", None)
    return kind in ("convolution", "transposed", "max", "average") and is_dtensor(call.input)


def _changes(call: Call, new: list[SidePair]) -> bool:
    what = call.what
    if isinstance(what, Resizing) or getattr(what, "spreads", False):
        return any(closing(pair)[1] is not None for pair in new[-getattr(what, "rank", len(new)) :])
    return any(side is not None for pair in new[-what.rank :] for side in pair)


hide_from_dynamo(Boundary.follows_pad, Boundary.leaves, Boundary.run_layer, Boundary.run_pad_layer)
