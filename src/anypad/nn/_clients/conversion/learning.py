"""What traces have shown of the calls that one module makes.

No call says which of its axes are spatial. So a call that has no answer has the whole invocation
traced on a copy, in a *lesson*, and every module keeps the answers for its own calls. A call that
the model reaches by a new route does the same (see `routes`).

A call is known by its kind and by the sides that it pads. Where that does not tell two calls apart,
or the answer depends on the size, it is known by its turn and by the invocation's scope too.
"""

import collections
import contextvars
import inspect
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from anypad._backends.torch import private
from anypad._backends.torch.private import example_size
from anypad._backends.torch.unconverted import unconverted
from anypad.nn._clients.conversion.deciding import CallAxes, Decisions
from anypad.nn._clients.conversion.interception import THREAD, Entry, Invocation
from anypad.nn._clients.conversion.routes import Route, Scope
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._clients.conversion.subclasses import derivation_of
from anypad.nn._layers.sliding import Call, Extending, Sliding, is_unpadded
from anypad.nn._model.graph import Node
from anypad.nn._model.places import spatial_places
from anypad.nn._model.statistics import StatisticCall
from anypad.nn._model.subject import first_trace, first_weight
from anypad.nn._model.table import Args, Kwargs
from anypad.nn._model.trace import NeedsValuesError, Trace
from anypad.nn._model.watching import Proceed

AS_IT_IS = CallAxes((), ())  # For a layer whose own modes are right.

_MAX_EXACT = 1024  # Calls that one module knows by their sizes.
_MAX_ROUNDS = 4
_ORDER_CHANGES = (
    "the axes have different modes, and this branch of the model gives them to its first "
    "convolution in another order than an earlier one did. Reorder them outside the model"
)
_LEARNING = threading.Lock()

# The answers for some like calls, in their order. It has one entry if they all agree.
_Turns: TypeAlias = tuple[CallAxes, ...]


class _Keys(NamedTuple):
    """Three ways to know a call, from the coarsest to the finest."""

    kind: str  # Its function, rank and type of input. Compiled code has only this.
    general: Hashable  # With the sides that it pads.
    exact: Hashable  # With its widths and its input's sizes.


def _kind_of(call: Call | StatisticCall, is_layer: bool) -> str:
    x, function, rank = call.input, "norm", 0
    if isinstance(call, Call):
        function, rank = call.what.function, getattr(call.what, "rank", 0)
    return f"{function}_{x.ndim}_{rank}_{int(x.dtype.is_floating_point)}_{int(is_layer)}"


def _keys_of(call: Call | StatisticCall, is_layer: bool) -> _Keys:
    what, pairs = call.what if isinstance(call, Call) else None, []
    if isinstance(what, Extending):
        pairs = what.pairs
    elif isinstance(what, Sliding):
        pairs = [each.padding for each in what.windows if not isinstance(each.padding, str)]
    widths = [example_size(width) for pair in pairs for width in pair]
    kind, sizes = _kind_of(call, is_layer), map(example_size, call.input.shape)
    return _Keys(kind, (kind, *[width > 0 for width in widths]), (kind, *widths, *sizes))


class Answers:
    """The `CallAxes` of one module's calls.

    Compiled code finds those of each kind in an attribute of that name. Dynamo reads an attribute
    only when it is used, and so after the trace that sets it.
    """

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.layer_rank = 0  # Set for a layer that has got its modes at once.
        self.needs_trace = True  # False for such a layer, until a trace finds those modes wrong.
        self.has_border = True  # False for a layer that reads no cell past an end.
        self.is_unchecked = False  # True for a layer that has one, and that no trace has seen.
        self.has_norms = False  # True if one of its norms has had a margin.
        self.general: dict[
            Hashable, _Turns | None
        ] = {}  # None where the general key is too coarse.
        self.exact: dict[tuple[Scope, Hashable], _Turns] = {}
        self.prepared: dict[Hashable, Callable[[Tensor], Tensor]] = {}  # Pads with general answers.
        self.graph_scopes: set[Scope] = set()  # Those for which an FX graph has been traced.
        self.traced_for: Scope = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"prepared": {}, "graph_scopes": set(), "traced_for": None}

    def axes_of(
        self, call: Call | StatisticCall, invocation: Invocation, *, is_layer: bool
    ) -> CallAxes:
        """The answer for a call, from a new trace if there is none yet."""
        if is_dynamo_compiling():
            kind = _kind_of(call, is_layer)
            private.at_compile_time(_learn_while_compiling, (self, kind, (*invocation.entry,)))
            turns: _Turns = getattr(self, kind)
            # Dynamo allows no count in a checkpoint, so only calls that need one have one.
            turn = invocation.turn(self.setting.name, kind) if len(turns) > 1 else 0
        else:
            keys = _keys_of(call, is_layer)
            if self.general.get(keys.general) is None:
                invocation.keep_in_all_checkpoints()
                self.learn(invocation, lambda: bool(self._look_up(keys, invocation)), keys)
            self._check_route(invocation, keys)
            turns = self._look_up(keys, invocation) or ()
            if not turns:
                raise self.setting.refusal("a trace of the model does not make this call")
            turn = invocation.turn(self.setting.name, keys)
        axes = turns[turn % len(turns)]
        if axes.problem:
            raise self.setting.refusal(axes.problem)
        return axes

    def is_general(self, call: Call, *, is_layer: bool) -> bool:
        return self.general.get(_keys_of(call, is_layer).general) is not None

    def _look_up(self, keys: _Keys, invocation: Invocation) -> _Turns | None:
        return (
            self.general.get(keys.general)
            or self.exact.get((invocation.scope, keys.exact))
            or self.exact.get((THREAD.graph_scope, keys.exact))
        )

    def check_layer(self, call: Call, invocation: Invocation) -> None:
        """Has a layer that got its modes at once traced, if it may have met other axes."""
        if is_dynamo_compiling():
            private.at_compile_time(_check_while_compiling, (self, (*invocation.entry,)))
        elif invocation.route is not None:
            if invocation.has_moved_axes and self.has_border:
                self._check_route(invocation, _keys_of(call, is_layer=True))
        elif self.is_unchecked:
            keys = _keys_of(call, is_layer=True)
            if invocation.has_moved_axes:
                self.try_to_learn(invocation, lambda: not self.is_unchecked, keys)
            if not self.needs_trace:  # A later trace may find that its calls differ.
                invocation.turn(self.setting.name, keys)

    def _check_route(self, invocation: Invocation, keys: _Keys) -> None:
        """Has the invocation traced, if the answers are from other branches of the model.

        A trace may fail, or draw another random number. The answers are then kept, unless axes
        with different modes may have changed places.
        """
        route, traced = invocation.route, invocation.traced
        if route is None or traced is None or invocation.is_on_traced_route():
            return
        if route.nearest is None:
            self.try_to_learn(invocation, None, keys)
            if invocation.is_on_traced_route():
                return
        # A compiled part of the model notes no events, but its trace does.
        is_comparable = route.nearest is None or not private.has_compiled()
        is_at_stake = self.setting.tells_axes_apart and is_comparable
        if is_at_stake and not unconverted(route.reorders_as, route.nearest or Route()):
            raise ValueError(
                f"convert cannot give {self.setting.name} its boundary: the axes have different "
                "modes, and the model reorders axes in a way that a trace of it does not show, as "
                "on a random number. Do that outside the model, name that module in skip, or pass "
                "functional=False to take each layer's own axes"
            )
        traced.accept(route, invocation.scope)

    def learn_graph(self, invocation: Invocation) -> None:
        """Has the invocation that an FX graph is part of traced, once for each scope."""
        if is_dynamo_compiling():
            private.at_compile_time(_learn_while_compiling, (self, "", (*invocation.entry,)))
            return
        if invocation.scope not in self.graph_scopes:
            self.learn(invocation, None)
        self.graph_scopes.add(invocation.scope)
        THREAD.graph_scope = invocation.scope

    def try_to_learn(
        self, invocation: Invocation, is_known: Callable[[], bool] | None, keys: _Keys | None = None
    ) -> None:
        """Like `learn`, for a call that has an answer to fall back on."""
        untraceable = self.setting.traced.untraceable
        if invocation.scope not in untraceable:
            try:
                self.learn(invocation, is_known, keys)
            except Exception:
                untraceable.add(invocation.scope)

    def learn(
        self, invocation: Invocation, is_known: Callable[[], bool] | None, keys: _Keys | None = None
    ) -> None:
        """Traces an invocation, unless `is_known`. `keys` are those of the call that asks."""
        if is_known is not None and is_known():
            return
        trace = partial(self._trace, invocation, _stand_in_for(invocation.entry.module))
        # A new thread is under none of the tracers, transforms and modes that this one may be.
        with _LEARNING, ThreadPoolExecutor(1) as thread:
            try:
                if is_known is None or not is_known():  # Another thread may have learned it.
                    thread.submit(contextvars.copy_context().run, trace, is_known, keys).result()
            except Exception as error:
                is_the_models = _has_real_tensors() and hasattr(error, "model_copy")
                if is_the_models and not isinstance(error, NeedsValuesError):
                    error.add_note(f"It arose in a trace, to find the axes of {self.setting.name}.")
                    raise
                raise self.setting.refusal(f"the model cannot be traced ({error})") from error
        if is_known is not None and not is_known():
            raise self.setting.refusal("a trace of the model does not make this call")

    def _trace(
        self,
        invocation: Invocation,
        stand_in: Callable[[Tensor], Tensor],
        is_known: Callable[[], bool] | None,
        keys: _Keys | None,
    ) -> None:
        """Traces a copy of the model in one way after another, and learns from each."""
        entry, route, scope = invocation.entry, invocation.route, invocation.scope
        root = _root_setting(entry.module)

        def is_enough(lesson: _Lesson) -> bool:
            lesson.teach(self.setting.model_rank, scope, root, is_whole=entry.method == "forward")
            return is_known is None or is_known()

        def is_faithful(lesson: _Lesson) -> bool:
            if route is not None:
                return lesson.follows(route)
            # With no route to compare, a branch that only training takes would go unnoticed.
            is_in_same_mode = lesson.model.training == entry.module.training
            return is_in_same_mode or root is None or not root.tells_axes_apart

        args, kwargs = private.map_tensors(stand_in, (entry.args, entry.kwargs))
        _, lesson = first_trace(
            entry.module,
            args,
            kwargs,
            partial(_Lesson, asking=None if entry.method == "forward" else (self, keys)),
            is_enough=is_enough,
            is_faithful=is_faithful,
            method=entry.method,
        )
        if route is None or root is None:
            return
        if not lesson.follows(route):
            route.nearest = lesson.route
        elif route.begins(lesson.route):
            # Calls that had one answer for all turns were not counted, and may have more now.
            invocation.turns = lesson.turns_before(len(route.events))
        else:  # The trace was cut short, in a loop.
            root.traced.accept(route, scope)

    def keep(
        self, site: "_Site", found: dict[Hashable, _Turns], scope: Scope, *, is_general: bool
    ) -> None:
        """Keeps a trace's answers for one call. `found` has them under each of its keys."""
        keys = site.keys
        if len(self.exact) > _MAX_EXACT and self.traced_for != scope:
            self.exact = {}
        self.exact[scope, keys.exact] = found[keys.exact]
        setattr(self, keys.kind, found[keys.kind])
        self.prepared, self.traced_for, self.is_unchecked = {}, scope, False
        if not is_general:
            return
        turns = found[keys.general]
        agrees = len(turns) == 1 and self.general.get(keys.general, turns) == turns
        if agrees and not turns[0].is_exact:
            self.general[keys.general] = turns
            self.needs_trace |= site.is_layer and turns != (AS_IT_IS,)
        else:
            self.general[keys.general] = None
            self.needs_trace |= site.is_layer
            self.has_norms |= site.is_norm
            self.setting.traced.agree = False


def _root_setting(module: nn.Module) -> Setting | None:
    """The setting of a module that `convert` was given, and None for any other."""
    boundary = vars(module).get("_anypad_boundary")
    return boundary.setting if boundary is not None and boundary.is_root else None


def _has_real_tensors() -> bool:
    return private.is_untraced() and not torch.compiler.is_compiling()


def _stand_in_for(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """A function that gives a trace, in another thread, a tensor for one of the model's inputs."""
    like, is_real, cast = first_weight(model), _has_real_tensors(), None
    if like is not None and not like.is_meta and torch.is_autocast_enabled(like.device.type):
        cast = like.dtype  # Autocast does not reach the meta device.

    def stand_in(x: Tensor) -> Tensor:
        dtype = cast if cast and x.is_floating_point() else x.dtype
        if is_real:
            return x.to(dtype)
        return torch.empty([*map(example_size, x.shape)], dtype=dtype, device="meta")

    return stand_in


# Dynamo calls the next two while it compiles, with a context of its own.


def _check_while_compiling(context: Any) -> None:
    answers, fields = private.compile_time_argument(context)
    entry = Entry(*fields)
    if not (derivation_of(entry.module).is_intercepted or THREAD.invocation):
        return  # The layer is called by itself.
    if answers.has_border and _is_first_in_graph(context, entry):
        answers.is_unchecked = True
    if answers.is_unchecked:
        answers.try_to_learn(
            THREAD.invocation or Invocation(entry), lambda: not answers.is_unchecked
        )


def _learn_while_compiling(context: Any) -> None:
    answers, kind, fields = private.compile_time_argument(context)
    invocation = THREAD.invocation or Invocation(Entry(*fields))
    if not kind:
        answers.learn(invocation, None)
        return
    if _is_first_in_graph(context, invocation.entry):
        answers.traced_for = None
    # A call that is a module of its own, as in a graph, has had its context traced already.
    boundary = vars(invocation.entry.module).get("_anypad_boundary")
    is_trusted = boundary is not None and boundary.answers is answers and not boundary.is_root

    def is_known() -> bool:
        return hasattr(answers, kind) and (is_trusted or answers.traced_for == invocation.scope)

    answers.learn(invocation, is_known)


def _is_first_in_graph(context: Any, entry: Entry) -> bool:
    """True once in each graph of a whole model. Dynamo compiles each branch as a graph."""
    root = _root_setting(entry.module)
    if root is None or THREAD.invocation is not None or context.graph() in root.traced.compiled:
        return False
    root.traced.compiled.add(context.graph())
    return True


class _Site(NamedTuple):
    """One call in a trace that may get a boundary."""

    answers: Answers
    keys: _Keys
    node: Node | None
    ndim: int
    events: int  # The length of the route, with this call.
    is_layer: bool
    is_norm: bool


class _Enough(BaseException):
    """Ends a trace early. A model's own `except Exception` does not stop it."""


class _Lesson(Trace):
    """A trace of a converted model, in which each call that may change is noted and left.

    A method other than `forward` may train or sample in a loop. So once the call that is `asking`
    has been made, its trace ends where it fails in its own code, or goes round once more.
    """

    def __init__(self, model: nn.Module, asking: tuple[Answers, _Keys | None] | None) -> None:
        super().__init__(model)
        self.route, self._is_cut_short = Route(), False
        self._sites: list[_Site] = []
        self._asking, self._rounds = asking, collections.Counter[str]()
        THREAD.invocation = Invocation(Entry(model, "forward", (), {}), record=self._note)
        THREAD.invocation.route = self.route

    def run(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        def to_the_end(*args: object, **kwargs: object) -> object:
            result = function(*args, **kwargs)
            if inspect.isgenerator(result):
                return next((each for each in result if self._has_answer()), None)
            return result

        try:
            super().run(to_the_end, args, kwargs)
        except (_Enough, Exception):
            if self.module or not self._has_answer():
                raise
            self._is_cut_short = True

    def follows(self, route: Route) -> bool:
        """True if this trace has gone the same way as a real call, as far as both have come."""
        return route.begins(self.route) or (self._is_cut_short and self.route.begins(route))

    def turns_before(self, events: int) -> dict[tuple[str, Hashable], int]:
        earlier = [site for site in self._sites if site.events < events]
        return collections.Counter((site.answers.setting.name, site.keys) for site in earlier)

    def _has_answer(self) -> bool:
        return any((site.answers, site.keys) == self._asking for site in self._sites)

    def _on_exit(self, module: nn.Module, args: Args, result: object) -> None:
        name = self.module
        super()._on_exit(module, args, result)
        self._rounds[name] += 1
        if not self.module and self._rounds[name] > _MAX_ROUNDS and self._has_answer():
            raise _Enough

    def _note(
        self, answers: Answers, call: Call | StatisticCall, own: Proceed, *, is_layer: bool
    ) -> object:
        keys, start, events = (
            _keys_of(call, is_layer),
            len(self.graph.nodes),
            len(self.route.events),
        )
        result = own()
        node = next((each for each in self.graph.nodes[start:] if each.key or each.what), None)
        is_norm = isinstance(call, StatisticCall)
        self._sites.append(_Site(answers, keys, node, call.input.ndim, events, is_layer, is_norm))
        return result

    def teach(self, model_rank: int, scope: Scope, root: Setting | None, *, is_whole: bool) -> None:
        """Gives each module what this trace has shown. `root` is None for a part of a model."""
        graph, sites = self.graph, self._sites
        places = spatial_places(graph, rank=model_rank)
        dims = sorted(places.axes(graph.inputs[0])) if graph.inputs else []
        if len(dims) > places.rank:  # As when a 1-D convolution runs along rows, then columns.
            places = spatial_places(graph, rank=model_rank, dims=dims)
        decisions = Decisions(graph, places, {site.node for site in sites if site.node})
        # This fills `decisions.makers`, which is read below.
        decided = [_decided(site, decisions, places.rank, is_root=bool(root)) for site in sites]
        if is_whole and root is not None and root.tells_axes_apart and graph.inputs:
            x = graph.inputs[0]
            order = sorted(places.axes(x).items())
            kind = len(x.shape), *[dim for dim, _ in order]
            if root.traced.input_orders.setdefault(kind, order) != order:
                decided = [axes._replace(problem=_ORDER_CHANGES, is_exact=True) for axes in decided]

        in_order: dict[tuple[Answers, Hashable], list[CallAxes]] = collections.defaultdict(list)
        for site, axes in zip(sites, decided, strict=True):
            if site.node in decisions.makers and site.node.is_padding and axes.spatial:
                axes = axes._replace(fixes_widths=True, is_exact=True)
            if site.node in decisions.unsettled:
                axes = axes._replace(is_exact=True)
            for key in site.keys:
                in_order[site.answers, key].append(axes)

        replaces_answers = False
        for site in {(site.answers, site.keys): site for site in sites}.values():
            found = {key: _as_turns(in_order[site.answers, key]) for key in site.keys}
            earlier = site.answers.exact.get((scope, site.keys.exact))
            replaces_answers |= earlier not in (None, found[site.keys.exact])
            # What a trace with no spatial axes shows holds for that part of the model alone.
            site.answers.keep(site, found, scope, is_general=places.rank > 0)
        if root is not None:
            root.traced.add_trace(self.route, scope, replaces_answers=replaces_answers)


def _as_turns(answers: list[CallAxes]) -> _Turns:
    return tuple(answers) if len(set(answers)) > 1 else (answers[0],)


def _decided(site: _Site, decisions: Decisions, rank: int, *, is_root: bool) -> CallAxes:
    """The answer for one call, in a trace that has found `rank` spatial axes."""
    layer_rank, node, setting = site.answers.layer_rank, site.node, site.answers.setting
    if node is None:
        return AS_IT_IS
    axes = decisions.of(node, setting)
    if node.key is None:  # Under `vmap`, the trace sees a further axis.
        axes = axes._replace(spatial=axes.spatial[-site.ndim :], margins=axes.margins[-site.ndim :])
    if not rank:  # Only a part of the model has run, with nothing in it that shows the axes.
        is_left = site.is_layer or is_root or node.source.is_constant
        problem = "" if is_left else "it was called apart from the convolutions that show its axes"
        return (AS_IT_IS if layer_rank else axes)._replace(problem=problem)
    if setting.entries > rank and (setting.model_rank or not node.is_padding):
        return axes._replace(problem=f"the model has {rank} spatial axes, not {setting.entries}")
    if site.is_layer and layer_rank == rank and not node.is_padding:
        last = (*[None] * (len(axes.spatial) - rank), *range(-rank, 0))
        axes = axes if any(axes.spatial) else axes._replace(spatial=last)
        if (axes.spatial, axes.causal) == (last, setting.causal) and is_unpadded(axes.margins):
            return AS_IT_IS._replace(is_exact=axes.is_exact)
    return axes
