"""What traces have shown of the calls that one module makes.

A call is known by its kind and by the sides that it pads. Where that does not tell two calls apart,
or the answer depends on the size, it is known by its turn and by the model's inputs too. A call
that is not known has the outermost call that is running traced, and all the others with it.
"""

import collections
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anypad._backends.torch import private
from anypad._backends.torch.private import example_size
from anypad.nn._clients.conversion.deciding import Axes, Decisions
from anypad.nn._clients.conversion.habits import is_intercepted
from anypad.nn._clients.conversion.interception import THREAD, Run
from anypad.nn._clients.conversion.setting import Setting
from anypad.nn._layers.sliding import Extending, is_unpadded
from anypad.nn._model.graph import Node
from anypad.nn._model.places import spatial_places
from anypad.nn._model.subject import first_trace, first_weight
from anypad.nn._model.trace import NeedsValuesError, Trace

AS_IT_IS = Axes((), ())  # For a layer whose own modes are right.

_MAX_EXACT = 1024  # Calls that one module knows by their sizes.
_MAX_ROUNDS = 4
_LEARNING = threading.Lock()


class _Keys(NamedTuple):
    kind: str
    general: Any
    exact: Any


def _kind_of(call: Any, is_layer: bool) -> str:
    x, what = call.input, getattr(call, "what", None)
    traits = x.ndim, getattr(what, "rank", 0), int(x.dtype.is_floating_point), int(is_layer)
    return "_".join(["norm" if what is None else what.function, *[str(n) for n in traits]])


def _keys_of(call: Any, is_layer: bool) -> _Keys:
    kind, what = _kind_of(call, is_layer), getattr(call, "what", None)
    pairs = [window.padding for window in getattr(what, "windows", ())]
    pairs = what.pairs if isinstance(what, Extending) else pairs
    widths = [example_size(n) for pair in pairs if not isinstance(pair, str) for n in pair]
    sizes = [*map(example_size, call.input.shape)]
    return _Keys(kind, (kind, *[width > 0 for width in widths]), (kind, *widths, *sizes))


class Calls:
    """For each key, the `Axes` of such calls in turn.

    Compiled code finds those of each kind in an attribute of that name. Dynamo reads an attribute
    only when it is used, and so after the trace that sets it.
    """

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.layer_rank = 0  # Set for a layer that has got its modes at once.
        self.needs_trace = True  # False for a layer that is right unless a trace finds a margin.
        self.is_unchecked = False  # True for such a layer, if the model may reorder its axes.
        self.has_norms = False  # True if one of its norms has had a margin.
        self.general: dict[Any, tuple[Axes, ...] | None] = {}  # None where the sizes matter.
        self.exact: dict[Any, tuple[Axes, ...]] = {}
        self.prepared: dict[Any, Any] = {}  # Pads that are known in general, by their arguments.
        self.traced_for: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prepared": {}, "traced_for": None}

    def axes_of(self, call: Any, run: Run, *, is_layer: bool) -> Axes:
        key: Any
        if torch.compiler.is_dynamo_compiling():
            key = _kind_of(call, is_layer)
            private.at_compile_time(_learn_while_compiling, (self, key, run.entry))
            turns = getattr(self, key)
        else:
            key = _keys_of(call, is_layer)
            if (turns := self.general.get(key.general)) is None:
                run.keep_in_all_checkpoints()
                self.learn(run, lambda: self._look_up(key, run) is not None, key)
                turns = self._look_up(key, run)
        # Dynamo allows no count in a checkpoint, so there only calls that need one have one.
        is_counted = len(turns) > 1 or not torch.compiler.is_dynamo_compiling()
        axes: Axes = turns[run.turn(self.setting.name, key) % len(turns) if is_counted else 0]
        if axes.problem:
            raise self.setting.refusal(axes.problem)
        return axes

    def check(self, call: Any, run: Run) -> None:
        """Has a layer that got its modes at once traced, if its axes may be in another order."""
        if torch.compiler.is_dynamo_compiling():
            private.at_compile_time(_check_while_compiling, (self, run.entry))
        elif self.is_unchecked:
            keys = _keys_of(call, is_layer=True)
            if run.is_reordered:
                self.try_to_learn(run, keys)
            if not self.needs_trace:  # A later trace may find that its calls differ.
                run.turn(self.setting.name, keys)

    def try_to_learn(self, run: Run, keys: Any = None) -> None:
        """If the model cannot be traced, its layers keep the modes of their own axes."""
        if self.is_unchecked and run.scope not in self.setting.untraceable:
            try:
                self.learn(run, lambda: not self.is_unchecked, keys)
            except Exception:
                self.setting.untraceable.add(run.scope)

    def _look_up(self, keys: _Keys, run: Run) -> Any:
        found = self.general.get(keys.general) or self.exact.get((run.scope, keys.exact))
        return found or self.exact.get((THREAD.graph_scope, keys.exact))

    def keep(self, site: "_Site", answers: list[Any], scope: Any, *, is_general: bool) -> None:
        keys, (of_kind, usual, exact) = site.keys, answers
        if len(self.exact) > _MAX_EXACT and self.traced_for != scope:
            self.exact = {}
        self.exact[scope, keys.exact], self.prepared, self.traced_for = exact, {}, scope
        setattr(self, keys.kind, of_kind)
        self.is_unchecked = False
        if is_general:
            is_usual = len(usual) == 1 and self.general.get(keys.general, usual) == usual
            self.general[keys.general] = found = (
                usual if is_usual and not usual[0].is_exact else None
            )
            self.has_norms |= keys.kind.startswith("norm") and found is None
            self.needs_trace |= site.is_layer and found != (AS_IT_IS,)

    def is_general(self, call: Any, *, is_layer: bool) -> bool:
        return self.general.get(_keys_of(call, is_layer).general) is not None

    def learn_graph(self, run: Run) -> None:
        """Has the run that an FX graph is part of traced, once for each shape of its inputs."""
        if torch.compiler.is_dynamo_compiling():
            private.at_compile_time(_learn_while_compiling, (self, "", run.entry))
            return
        if run.scope not in self.prepared:
            self.learn(run, None)
        self.prepared[run.scope], THREAD.graph_scope = None, run.scope

    def learn(self, run: Run, is_known: Callable[[], bool] | None, keys: Any = None) -> None:
        """Traces a run, unless `is_known`. `keys` are those of the call that asks."""
        if is_known is not None and is_known():
            return
        (module, method, args, kwargs), scope = run.entry, run.scope
        like = first_weight(module)
        is_root = getattr(getattr(module, "_anypad_boundary", None), "is_root", False)
        is_real = private.is_untraced() and not torch.compiler.is_compiling()
        # Autocast does not reach the meta device, so inputs get the dtype of the weights.
        cast = None
        if like is not None and not like.is_meta and torch.is_autocast_enabled(like.device.type):
            cast = like.dtype
        lesson_of = partial(_Lesson, asking=None if method == "forward" else (self, keys))

        def stand_in(x: torch.Tensor) -> torch.Tensor:
            dtype = cast if cast and x.is_floating_point() else x.dtype
            shape = [*map(example_size, x.shape)]
            return x.to(dtype) if is_real else torch.empty(shape, dtype=dtype, device="meta")

        def is_enough(lesson: _Lesson) -> bool:
            lesson.teach(self.setting.model_rank, scope, is_root=is_root)
            return is_known is None or is_known()

        def trace() -> None:
            given, named = private.map_tensors(stand_in, (args, kwargs))
            first_trace(module, given, named, lesson_of, is_enough=is_enough, method=method)

        # A new thread is under none of the tracers, transforms and modes that this one may be.
        with _LEARNING, ThreadPoolExecutor(1) as thread:
            try:
                if is_known is None or not is_known():  # Another thread may have learned it.
                    thread.submit(contextvars.copy_context().run, trace).result()
            except Exception as error:
                is_own = is_real and hasattr(error, "subject")
                if is_own and not isinstance(error, NeedsValuesError):
                    error.add_note(f"It arose in a trace, to find the axes of {self.setting.name}.")
                    raise
                raise self.setting.refusal(f"the model cannot be traced ({error})") from error
        if is_known is not None and not is_known():
            raise self.setting.refusal("a trace of the model does not make this call")


def _check_while_compiling(context: Any) -> None:
    calls, entry = private.compile_time_argument(context)
    if is_intercepted(entry[0]) or THREAD.run:  # Or it is called by itself.
        calls.try_to_learn(THREAD.run or Run(entry))


def _learn_while_compiling(context: Any) -> None:
    calls, kind, entry = private.compile_time_argument(context)
    run = THREAD.run or Run(entry)
    # A call that is a module of its own, as in a graph, has had its context traced already.
    is_alone = getattr(vars(run.entry[0]).get("_anypad_boundary"), "calls", None) is calls
    is_trusted = is_alone and not calls.setting.is_root

    def is_known() -> bool:
        return hasattr(calls, kind) and (is_trusted or calls.traced_for == run.scope)

    calls.learn(run, is_known if kind else None)


class _Site(NamedTuple):
    """One call in a trace that may get a boundary."""

    calls: Calls
    keys: _Keys
    node: Node | None
    is_layer: bool
    ndim: int


class _Enough(BaseException):
    """Ends a run early. A model's own `except Exception` does not stop it."""


class _Lesson(Trace):
    """A trace of a converted model, in which each call that may change is noted and left.

    A method other than `forward` may train or sample in a loop. So once the call that is `asking`
    has been made, its trace ends where it fails in its own code, or goes round once more.
    """

    def __init__(self, model: nn.Module, asking: Any) -> None:
        super().__init__(model)
        self._sites: list[_Site] = []
        self._asking, self._rounds = asking, collections.Counter[str]()
        THREAD.run = Run(model, record=self._note)

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        def to_the_end(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if inspect.isgenerator(result):
                return next((each for each in result if self._has_answer()), None)
            return result

        try:
            super().run(to_the_end, args, kwargs)
        except (_Enough, Exception):
            if self.module or not self._has_answer():
                raise

    def _has_answer(self) -> bool:
        return any((site.calls, site.keys) == self._asking for site in self._sites)

    def _on_exit(self, module: nn.Module, args: Any, result: Any) -> None:
        name = self.module
        super()._on_exit(module, args, result)
        self._rounds[name] += 1
        if not self.module and self._rounds[name] > _MAX_ROUNDS and self._has_answer():
            raise _Enough

    def _note(self, calls: Calls, call: Any, own: Callable[[], Any], is_layer: bool) -> Any:
        keys, start = _keys_of(call, is_layer), len(self.graph.nodes)
        result = own()
        made = [node for node in self.graph.nodes[start:] if node.key or node.what]
        self._sites.append(_Site(calls, keys, made[0] if made else None, is_layer, call.input.ndim))
        return result

    def teach(self, model_rank: int, scope: Any, *, is_root: bool) -> None:
        """Gives each module what this trace has shown of its calls."""
        graph, sites = self.graph, self._sites
        places = spatial_places(graph, rank=model_rank)
        dims = sorted(places.axes(graph.inputs[0])) if graph.inputs else []
        if len(dims) > places.rank:  # As when a 1-D convolution runs along rows, then columns.
            places = spatial_places(graph, rank=model_rank, dims=dims)
        decisions = Decisions(graph, places, {site.node for site in sites if site.node})
        found = [_decided(site, decisions, places.rank, is_root=is_root) for site in sites]

        turns: dict[tuple[Calls, Any], list[Axes]] = collections.defaultdict(list)
        for site, axes in zip(sites, found, strict=True):
            if site.node in decisions.makers and site.node.is_padding and axes.spatial:
                axes = axes._replace(fixes_widths=True, is_exact=True)
            if site.node in decisions.unsettled:
                axes = axes._replace(is_exact=True)
            for key in enumerate(site.keys):
                turns[site.calls, key].append(axes)

        for site in {(site.calls, site.keys): site for site in sites}.values():
            lists = [turns[site.calls, key] for key in enumerate(site.keys)]
            answers = [tuple(each if len({*each}) > 1 else each[:1]) for each in lists]
            # What a run with no spatial axes shows holds for that part of the model alone.
            site.calls.keep(site, answers, scope, is_general=places.rank > 0)


def _decided(site: _Site, decisions: Decisions, rank: int, *, is_root: bool) -> Axes:
    calls, node, setting = site.calls, site.node, site.calls.setting
    if node is None:
        return AS_IT_IS
    axes = decisions.of(node, setting)
    if node.key is None:  # Under `vmap`, the trace sees a further axis.
        axes = axes._replace(spatial=axes.spatial[-site.ndim :], margins=axes.margins[-site.ndim :])
    if not rank:  # Only a part of the model has run, with nothing in it that shows the axes.
        is_left = site.is_layer or is_root or node.source.is_constant
        problem = "" if is_left else "it was called apart from the convolutions that show its axes"
        return (AS_IT_IS if calls.layer_rank else axes)._replace(problem=problem)
    if setting.entries > rank and (setting.model_rank or not node.is_padding):
        return axes._replace(problem=f"the model has {rank} spatial axes, not {setting.entries}")
    if site.is_layer and calls.layer_rank == rank and not node.is_padding:
        last = (*[None] * (len(axes.spatial) - rank), *range(-rank, 0))
        axes = axes if any(axes.spatial) else axes._replace(spatial=last)
        if (axes.spatial, axes.causal) == (last, setting.causal) and is_unpadded(axes.margins):
            return AS_IT_IS._replace(is_exact=axes.is_exact)
    return axes
