"""One module's boundary: its modes, and what traces have shown of each call that it makes."""

import collections
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from anypad._backends.dtensor.shards import is_dtensor
from anypad._backends.torch import private
from anypad._backends.torch.private import example_size
from anypad._backends.torch.unconverted import unconverted
from anypad._spec.arguments import Dimensions, read_modes, read_widths
from anypad._spec.modes.base import Mode
from anypad._spec.modes.names import sides_of
from anypad.nn._boundary import closing, per_side, tensor_operands
from anypad.nn._conversion import rewriting
from anypad.nn._conversion.deciding import Axes, Decisions
from anypad.nn._conversion.interception import THREAD, Habits, Run, present_run, signature_of
from anypad.nn._model.graph import Node
from anypad.nn._model.items import SidePair
from anypad.nn._model.places import spatial_places
from anypad.nn._model.statistics import Statistic
from anypad.nn._model.subject import IS_SUBJECT, first_trace, first_weight
from anypad.nn._model.trace import NeedsValuesError, Trace
from anypad.nn._resizing import RADIUS, Resizing
from anypad.nn._sliding import Call, Extending, Sliding

_MAX_KNOWN = 1024  # Calls that one module remembers.
_LEARNING = threading.Lock()


class Model(NamedTuple):
    """What `convert` knows of the whole model without running it."""

    rank: int  # Of its highest convolution layers, or 0.
    causal: tuple[int, ...] = ()


class Boundary:
    """The modes of one module's calls.

    A call is known by its kind and the sides that it pads, and where that does not tell two apart,
    or a margin depends on the size, by its sizes and its turn too. Compiled code finds the turns of
    each kind in an attribute of that name, since Dynamo reads an attribute only when it is used.
    """

    def __init__(self, modes: tuple[Any, ...], model: Model, name: str, is_root: bool) -> None:
        self.modes = modes  # The latest first. Each fills in the sides that those before leave out.
        self.model, self.name, self.is_root = model, name, is_root
        self.closes = any(closing(s)[1] is not None for mode in modes for s in per_side(mode, 1))
        self.own: Any = None  # A layer's own modes, or a pad layer's own arguments.
        self.rank = 0  # A layer's, if it has got its modes at once.
        self.needs_trace = (
            True  # False for a layer that is right as it is, unless a trace says not.
        )
        self.has_norms = False  # True if a norm has had a margin.
        self.known: dict[Any, tuple[Axes, ...] | None] = {}  # None where the sizes matter.
        self.traced_for: Any = None
        self.habits = Habits()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"habits": Habits(), "traced_for": None}

    def __deepcopy__(self, memo: dict[Any, Any]) -> "Boundary":
        """What a trace of a model's copy shows is for the model too."""
        if memo.get(IS_SUBJECT):
            return self
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy(self.__getstate__(), memo))
        return twin

    def sides_at(self, axis: int | None, is_causal: bool = False) -> SidePair:
        """The modes of one spatial axis, counted from the end. None leaves a side as it is."""
        before = after = None
        for mode in self.modes if axis is not None else ():
            if isinstance(mode, (list, tuple)):
                mode = mode[axis] if -axis <= len(mode) else None
            elif is_causal:
                mode = None
            first, last = sides_of(mode)
            before, after = first if before is None else before, last if after is None else after
        return before, after

    def concerns(self, call: Any, run: Run, function: Any) -> bool:
        """True if a function's call may change."""
        if isinstance(call, Statistic):
            return self.has_norms or (self.closes and run.record is not None)
        if isinstance(call.what, Extending):  # A compiled program may pad at another size.
            widths = [width for pair in call.what.pairs for width in pair]
            is_traced = run.record is not None or torch.compiler.is_dynamo_compiling()
            return is_traced or any(type(width) is not int or width > 0 for width in widths)
        # Shards always need halos.
        return self.may_change(call.what) or _is_sharded(call)

    def may_change(self, call: Sliding | Resizing) -> bool:
        if isinstance(call, Resizing):
            return self.closes and call.mode in RADIUS
        return rewriting.reads_border(call) and (self.closes or not call.spreads)

    def run_function(self, call: Any, run: Run, own: Callable[..., Any]) -> Any:
        """Carries out a call that `concerns` it. `own` runs it unchanged, on any given input."""
        if run.record is not None:
            return run.record(self, call, own, False)
        if _is_sharded(call) and not self.may_change(call.what):
            axes = Axes((None,) * call.input.ndim, ((0, 0),) * call.input.ndim)
        else:
            axes = self.axes_of(call, run, is_layer=False)
        new = self._sides(axes, call.input)
        if isinstance(call, Statistic):
            has_margins = any(before or after for before, after in axes.margins)
            return (
                rewriting.normalised(own, call.input, new, [*axes.margins])
                if has_margins
                else own()
            )
        if _changes(call, new):
            run.on_change()
        elif not _is_sharded(call):
            return own()
        return self.rewritten(call, new, axes)

    def rewritten(self, call: Call, new: list[SidePair], axes: Axes) -> Any:
        return rewriting.rewritten(call, new, [*axes.margins], fixes_widths=axes.fixes_widths)

    def run_layer(self, layer: nn.Module, call: Call, own: Callable[[], Any]) -> Any:
        """Carries out the call of a layer, which `own` does with the modes that it has."""
        run = present_run(layer, call.input)
        if run.record is not None:
            return run.record(self, call, own, True)
        if self.needs_trace:
            axes = self.axes_of(call, run, is_layer=True)
            if axes.spatial:
                new, what = self._sides(axes, call.input), call.what
                if isinstance(what, Sliding):
                    sides = [
                        self._moved(pair, call.input) for pair in per_side(self.own, what.rank)
                    ]
                    call = Call(replace(what, sides=sides), *call[1:])
                return unconverted(self.rewritten, call, new, axes)
        if self.rank and self.closes and isinstance(call.what, Sliding) and call.what.spreads:
            return unconverted(rewriting.spread, call, [(0, 0)] * self.rank)
        return own()

    def run_pad_layer(self, layer: nn.Module, x: torch.Tensor, own: Callable[[], Any]) -> Any:
        (widths, mode, value, axes), dimensions = self.own, Dimensions(x.ndim)
        pairs = read_widths(dimensions, widths, axes)
        modes = read_modes(dimensions, pairs, mode, value, by_dict=isinstance(widths, dict))
        dims = range(min(pairs, default=x.ndim - 1), x.ndim)
        sides = [self._moved(modes.get(dim, ("zeros", "zeros")), x) for dim in dims]
        call = Call(Extending([pairs.get(dim, (0, 0)) for dim in dims], sides), x)
        return self.run_layer(layer, call, own)

    def run_graph(self, entry: Any, inputs: tuple[Any, ...]) -> Any:
        """Has the run that a graph is part of traced, once for each shape of its inputs."""
        run = present_run(entry, None)
        if run.record is not None:
            return entry.twin(*inputs) if run.entry is entry else None
        if torch.compiler.is_dynamo_compiling():
            private.at_compile_time(_learn_while_compiling, (self, "", run.entry))
        elif (key := ("graph", signature_of("", inputs, {}))) not in self.known:
            learn(self, run.entry, None)
            self.known[key] = None
        return None

    def axes_of(self, call: Any, run: Run, *, is_layer: bool) -> Axes:
        kind = _kind_of(call, is_layer)
        if torch.compiler.is_dynamo_compiling():
            private.at_compile_time(_learn_while_compiling, (self, kind, run.entry))
            key, turns = kind, getattr(self, kind)
        else:
            key, turns = self._look_up(kind, call)
            if turns is None:
                learn(self, run.entry, lambda: self._look_up(kind, call)[1] is not None)
                key, turns = self._look_up(kind, call)
        assert turns is not None
        axes = turns[run.turn(self, key) % len(turns)] if len(turns) > 1 else turns[0]
        if axes.problem:
            raise refusal(self.name, axes.problem)
        return axes

    def _look_up(self, kind: str, call: Any) -> tuple[Any, tuple[Axes, ...] | None]:
        widths = _widths_of(call)
        key: Any = _general_key(kind, widths)
        if (turns := self.known.get(key)) is None:
            turns = self.known.get(key := _exact_key(kind, widths, call))
        return key, turns

    def _sides(self, axes: Axes, x: torch.Tensor) -> list[SidePair]:
        """The new modes of each axis of a call's input."""
        return [
            self._moved(self.sides_at(axis, axis in axes.causal), x, axes.spatial)
            for axis in axes.spatial
        ]

    def _moved(self, pair: SidePair, x: torch.Tensor, spatial: tuple[Any, ...] = ()) -> SidePair:
        """Modes with their fills on the device of `x`, and the axes that they name in its order."""

        def find(axis: Any, _: str) -> Any:
            if axis in spatial:
                return spatial.index(axis) - len(spatial)
            if spatial and -axis <= max(self.model.rank, 2):
                raise refusal(self.name, f"its mode reads along axis {axis}, which this call lacks")
            return axis

        def moved(side: Any) -> Any:
            if not isinstance(side, Mode):
                return side
            fills = {field: each.to(x.device) for field, each in tensor_operands(side).items()}
            return (side.with_operands(fills) if fills else side).with_axis_numbers(find)

        return moved(pair[0]), moved(pair[1])


def _is_sharded(call: Any) -> bool:
    kind = getattr(getattr(call, "what", None), "kind", None)
    return kind in ("convolution", "transposed", "max", "average") and is_dtensor(call.input)


def _changes(call: Call, new: list[SidePair]) -> bool:
    what = call.what
    if isinstance(what, Resizing) or (isinstance(what, Sliding) and what.spreads):
        rank = what.rank if isinstance(what, Sliding) else len(new) - 2
        return any(closing(pair)[1] is not None for pair in new[-rank:])
    return any(side is not None for pair in new[-what.rank :] for side in pair)


def _kind_of(call: Any, is_layer: bool) -> str:
    x, what = call.input, getattr(call, "what", None)
    function = "norm" if what is None else what.function
    traits = x.ndim, getattr(what, "rank", 0), int(x.dtype.is_floating_point), int(is_layer)
    return "_".join([function, *[str(trait) for trait in traits]])


def _widths_of(call: Any) -> tuple[Any, ...]:
    what = getattr(call, "what", None)
    if isinstance(what, Extending):
        return tuple([example_size(width) for pair in what.pairs for width in pair])
    pairs = [window.padding for window in getattr(what, "windows", ())]
    return tuple(example_size(n) for pair in pairs if not isinstance(pair, str) for n in pair)


def _general_key(kind: str, widths: tuple[int, ...]) -> Any:
    return kind, *[width > 0 for width in widths]


def _exact_key(kind: str, widths: tuple[int, ...], call: Any) -> Any:
    return kind, widths, tuple(map(example_size, call.input.shape))


def refusal(name: str, reason: str) -> ValueError:
    return ValueError(
        f"convert cannot give {name} its boundary: {reason}. Pass convert an example of the whole "
        "model's input, or name that module in skip"
    )


class _Site(NamedTuple):
    """One call in a trace that may get a boundary."""

    boundary: Boundary
    node: Node | None
    kind: str
    general: Any
    exact: Any
    is_layer: bool


class _Lesson(Trace):
    """A trace of a converted model, in which each call that may change is noted and left."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.sites: list[_Site] = []
        THREAD.run = Run(model, record=self._note)

    def _note(self, boundary: Boundary, call: Any, own: Callable[[], Any], is_layer: bool) -> Any:
        kind, widths, start = _kind_of(call, is_layer), _widths_of(call), len(self.graph.nodes)
        keys = _general_key(kind, widths), _exact_key(kind, widths, call)
        result = own()
        made = [node for node in self.graph.nodes[start:] if node.key or node.what]
        self.sites.append(_Site(boundary, made[0] if made else None, kind, *keys, is_layer))
        return result


def learn(asking: Boundary, entry: Any, is_known: Callable[[], bool] | None) -> None:
    """Traces the outermost call that is running, so that all the calls within it become known."""
    module, method, args, kwargs = entry

    def is_enough(lesson: _Lesson) -> bool:
        _keep(lesson, asking, getattr(module, "_anypad_boundary", None), signature_of(*entry[1:]))
        return is_known is None or is_known()

    like = first_weight(module)
    if like is not None and torch.is_autocast_enabled("cpu" if like.is_meta else like.device.type):
        cast = lambda x: x.to(like.dtype) if x.is_floating_point() else x  # noqa: E731
        args, kwargs = private.map_tensors(cast, (args, kwargs))
    if torch.compiler.is_compiling() or not private.is_untraced():  # Then only shapes are real.
        args, kwargs = private.map_tensors(_shape_of, (args, kwargs))
    trace = partial(first_trace, module, args, kwargs, _Lesson, is_enough=is_enough, method=method)
    # A new thread is under none of the tracers, transforms and modes that this one may be under.
    with _LEARNING, ThreadPoolExecutor(1) as thread:
        try:
            if is_known is None or not is_known():
                thread.submit(trace).result()
        except Exception as error:
            if hasattr(error, "subject") and not isinstance(error, NeedsValuesError):
                raise  # It is the model's own.
            raise refusal(asking.name, f"the model cannot be traced ({error})") from error
    if is_known is not None and not is_known():
        raise refusal(asking.name, "a trace of the model does not make this call")


def _shape_of(x: torch.Tensor) -> torch.Tensor:
    shape, dtype = [*map(example_size, x.shape)], x.dtype
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.empty, shape, dtype=dtype, device="meta").result()


def _learn_while_compiling(context: Any) -> None:
    boundary, kind, entry = private.compile_time_argument(context)
    entry = THREAD.run.entry if THREAD.run is not None else entry
    signature = signature_of(*entry[1:])

    def is_known() -> bool:
        return bool(boundary.traced_for == signature and hasattr(boundary, kind))

    learn(boundary, entry, is_known if kind else None)


def _keep(lesson: _Lesson, asking: Boundary, outermost: Boundary | None, signature: Any) -> None:
    """Gives each module what a trace has shown of its calls."""
    graph, rank = lesson.graph, asking.model.rank
    places = spatial_places(graph, rank=rank)
    dims = sorted(places.axes(graph.inputs[0])) if graph.inputs else []
    if len(dims) > places.rank:  # As when a 1-D convolution runs along rows, and then columns.
        places = spatial_places(graph, rank=rank, dims=dims)
    decisions = Decisions(graph, places, {site.node for site in lesson.sites})
    found = [_decided(site, decisions, places.rank, outermost) for site in lesson.sites]

    turns: dict[tuple[Boundary, Any], list[Axes]] = collections.defaultdict(list)
    exact: set[tuple[Boundary, Any]] = set()
    for site, (axes, is_exact) in zip(lesson.sites, found, strict=True):
        if site.node in decisions.makers and site.node.is_padding and axes.spatial:
            axes, is_exact = axes._replace(fixes_widths=True), True
        for key in (site.kind, site.general, site.exact):
            turns[site.boundary, key].append(axes)
        if is_exact:
            exact.add((site.boundary, site.general))
    shortest = {key: tuple(each if len({*each}) > 1 else each[:1]) for key, each in turns.items()}
    is_stale = any(
        b.known.get(key, each) not in (each, None) for (b, key), each in shortest.items()
    )
    for boundary in {site.boundary for site in lesson.sites}:
        if is_stale or len(boundary.known) > _MAX_KNOWN:
            boundary.known = {
                k: v for k, v in boundary.known.items() if not isinstance(k[-1], tuple)
            }
    for boundary, _, kind, general, key, is_layer in lesson.sites:
        usual = shortest[boundary, general]
        is_usual = len(usual) == 1 and boundary.known.get(general, usual) == usual
        if is_usual and (boundary, general) not in exact:
            boundary.known[general] = usual
        else:
            boundary.known |= {key: shortest[boundary, key], general: None}
        is_special = boundary.known[general] is None
        boundary.needs_trace |= is_layer and (is_special or bool(usual[0].spatial))
        boundary.has_norms |= kind.startswith("norm") and is_special
        vars(boundary).update({kind: shortest[boundary, kind], "traced_for": signature})


def _decided(
    site: _Site, decisions: Decisions, rank: int, outermost: Boundary | None
) -> tuple[Axes, bool]:
    """One call's axes, and whether they hold only at this size. They are empty to leave a layer."""
    boundary, node, as_it_is = site.boundary, site.node, Axes((), ())
    if node is None:
        return as_it_is, False
    axes, is_exact = decisions.of(node, boundary.sides_at)
    if not rank:  # Only a part of the model has run, with nothing in it that shows the axes.
        is_left = site.is_layer or node.source.is_constant or getattr(outermost, "is_root", False)
        problem = "" if is_left else "it was called apart from the convolutions that show its axes"
        return as_it_is if boundary.rank else axes._replace(problem=problem), True
    longest = max(len(mode) if isinstance(mode, (list, tuple)) else 0 for mode in boundary.modes)
    if longest > rank and (boundary.model.rank or not node.is_padding):
        return axes._replace(problem=f"the model has {rank} spatial axes, and not {longest}"), False
    if boundary.rank == rank and site.is_layer:
        last = (*[None] * (len(axes.spatial) - rank), *range(-rank, 0))
        if not node.is_padding:
            axes = axes._replace(spatial=last)
        is_plain = axes.spatial[-rank:] == last[-rank:] and not any(map(any, axes.margins))
        if is_plain and axes.causal == boundary.model.causal and not node.is_padding:
            return as_it_is, is_exact
    return axes, is_exact
