"""One module's boundary: it carries out each call of the module with the modes of its axes.

Functions come here from `interception`, and anypad's layers come by themselves.
"""

from collections.abc import Callable, Hashable
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from anypad._backends.dtensor.shards import is_dtensor
from anypad._backends.torch.private import hide_from_dynamo
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.arguments import Dimensions, read_modes, read_widths
from anypad._spec.modes.names import Modes
from anypad._types import Axes, Widths
from anypad.nn._clients.conversion import rewriting
from anypad.nn._clients.conversion.deciding import CallAxes
from anypad.nn._clients.conversion.interception import THREAD, Invocation, present_invocation
from anypad.nn._clients.conversion.learning import Answers
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._layers.boundary import SidePair, closing, per_side
from anypad.nn._layers.sliding import RADIUS, Call, Extending, Resizing, Sliding, is_unpadded
from anypad.nn._model.items import ZERO_SIDES
from anypad.nn._model.statistics import StatisticCall
from anypad.nn._model.subject import IS_FOR_TRACE
from anypad.nn._model.watching import Proceed

_MAX_PREPARED = 64


class PadArguments(NamedTuple):
    widths: Widths
    mode: Modes
    value: Tensor | float | None
    axes: Axes


class Boundary:
    def __init__(self, setting: Setting) -> None:
        self.setting, self.answers = setting, Answers(setting)
        self.name, self.is_root = setting.name, setting.is_root
        # What a layer had before it got its modes at once.
        self.own_mode: Modes | None = None
        self.own_pad: PadArguments | None = None

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Boundary":
        """What a trace of a model's copy shows is for the model too."""
        if memo.get(IS_FOR_TRACE):
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    @property
    def has_norms(self) -> bool:
        return self.answers.has_norms

    def kept_pad(self, key: Hashable) -> Callable[[Tensor], Tensor] | None:
        return self.answers.prepared.get(key)

    # The calls of functions.

    def concerns(
        self, call: Call | StatisticCall, invocation: Invocation, function: Hashable
    ) -> bool:
        """True if a function's call may change."""
        is_recorded = invocation.record is not None
        if isinstance(call, StatisticCall):
            return self.answers.has_norms or (self.setting.closes and is_recorded)
        if isinstance(call.what, Extending):
            if is_recorded or is_dynamo_compiling():  # It may pad at another size.
                return True
            widths = [width for pair in call.what.pairs for width in pair]
            return any(type(width) is not int or width > 0 for width in widths)
        return self.may_change(call.what) or _is_sharded(call)

    def may_change(self, what: Sliding | Resizing) -> bool:
        if isinstance(what, Resizing):
            return self.setting.closes and what.mode in RADIUS
        return rewriting.reads_border(what) and (self.setting.closes or not what.spreads)

    def run_function(
        self,
        call: Call | StatisticCall,
        invocation: Invocation,
        own: Callable[..., Any],
        pad_key: Hashable | None,
    ) -> object:
        """Carries out a call that `concerns` it. `own` runs it unchanged, on any given input."""
        x = call.input
        if invocation.record is not None:
            return invocation.record(self.answers, call, own, is_layer=False)
        if isinstance(call, StatisticCall):
            axes = self.axes_of(call, invocation)
            if is_unpadded(axes.margins):
                return own()
            return rewriting.normalised(own, x, self._sides(axes, x), axes)
        if _is_sharded(call) and not self.may_change(call.what):  # Shards always need halos.
            axes = CallAxes((None,) * x.ndim, ((0, 0),) * x.ndim)
        else:
            axes = self.axes_of(call, invocation)
        new = self._sides(axes, x)
        if _changes(call, new):
            invocation.check_backward_pass(self.name)
        elif not _is_sharded(call):
            return own()
        return self.rewritten(call, new, axes, pad_key, is_layer=False)

    def axes_of(self, call: Call | StatisticCall, invocation: Invocation) -> CallAxes:
        return self.answers.axes_of(call, invocation, is_layer=False)

    # The calls of layers.

    def leaves(self, what: Sliding) -> bool:
        """Notes a layer's call. True if the layer is right as it is, as nearly all are."""
        if is_dynamo_compiling():
            return False
        answers, invocation = self.answers, THREAD.invocation
        route = None if invocation is None else invocation.route
        if route is not None and answers.has_border:
            route.events.append(self.name)
        if answers.needs_trace or what.kind == "transposed":
            return False
        if invocation is None:
            return True
        if invocation.record is not None:
            return False
        if route is None:
            return not answers.is_unchecked
        return not invocation.has_moved_axes or invocation.is_on_traced_route()

    def run_layer(
        self, layer: nn.Module, call: Call, own: Proceed, pad_key: Hashable | None = None
    ) -> Any:
        """Carries out the call of a layer, which `own` does with the modes that it has."""
        answers, what, x = self.answers, call.what, call.input
        invocation = present_invocation(layer, x)
        if invocation.record is not None:
            return invocation.record(answers, call, own, is_layer=True)
        answers.check_layer(call, invocation)
        if answers.needs_trace:
            axes = answers.axes_of(call, invocation, is_layer=True)
            if axes.spatial:
                if isinstance(what, Sliding):
                    pairs = per_side(self.own_mode, what.rank)
                    sides = [self.setting.for_input(pair, x) for pair in pairs]
                    call = call.doing(replace(what, sides=sides))
                new = self._sides(axes, x)
                return unconverted(lambda: self.rewritten(call, new, axes, pad_key, is_layer=True))
        if (
            isinstance(what, Sliding)
            and what.spreads
            and answers.layer_rank
            and self.setting.closes
        ):
            return unconverted(rewriting.spread, call, [(0, 0)] * what.rank)
        return own()

    def run_pad_layer(self, layer: nn.Module, x: Tensor, own: Proceed) -> Any:
        invocation = present_invocation(layer, x)
        if not is_dynamo_compiling() and invocation.route is not None:
            invocation.route.events.append(self.name)
        pad_key = invocation.pad_key(x)
        if pad_key is not None:
            pad = self.kept_pad(pad_key)
            if pad is not None and invocation.is_on_traced_route():
                return pad(x)
        assert self.own_pad is not None
        (widths, mode, value, axes), dimensions = self.own_pad, Dimensions(x.ndim)
        pairs = read_widths(dimensions, widths, axes)
        modes = read_modes(dimensions, pairs, mode, value, by_dict=isinstance(widths, dict))
        dims = range(min(pairs, default=x.ndim - 1), x.ndim)
        sides = [self.setting.for_input(modes.get(dim, ZERO_SIDES), x) for dim in dims]
        call = Call(Extending([pairs.get(dim, (0, 0)) for dim in dims], sides), x)
        return self.run_layer(layer, call, own, pad_key)

    # Both.

    def rewritten(
        self,
        call: Call,
        new: list[SidePair],
        axes: CallAxes,
        pad_key: Hashable | None,
        *,
        is_layer: bool,
    ) -> object:
        """A pad is often short, so it is kept under `pad_key`, which has all its arguments."""
        if not isinstance(call.what, Extending):
            return rewriting.rewritten(call, new, axes)
        pad = rewriting.prepared_pad(call, new, axes)
        is_kept = pad_key is not None and len(self.answers.prepared) < _MAX_PREPARED
        if is_kept and self.answers.is_general(call, is_layer=is_layer):
            self.answers.prepared[pad_key] = pad
        return pad(call.input)

    def _sides(self, axes: CallAxes, x: Tensor) -> list[SidePair]:
        """The new modes of each axis of a call's input."""
        pairs = [self.setting.sides_at(axis, axes.causal) for axis in axes.spatial]
        return [self.setting.for_input(pair, x, axes.spatial) for pair in pairs]


def _is_sharded(call: Call) -> bool:
    kind = call.what.kind if isinstance(call.what, Sliding) else None
    return kind in ("convolution", "transposed", "max", "average") and is_dtensor(call.input)


def _changes(call: Call, new: list[SidePair]) -> bool:
    """True if these modes, for each axis of its input, give a call another boundary."""
    what = call.what
    if not isinstance(what, Resizing):
        new = new[-what.rank :]
    if isinstance(what, Resizing) or (isinstance(what, Sliding) and what.spreads):
        return any(closing(pair)[1] is not None for pair in new)
    return any(side is not None for pair in new for side in pair)


hide_from_dynamo(Boundary.leaves, Boundary.run_layer, Boundary.run_pad_layer)
