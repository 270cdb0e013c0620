"""Prepares one call of a family on recorded sizes: its program, and the code around that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from anypad._api import requests
from anypad._api.requests import Arguments, Reader, Request, Subject
from anypad._api.splitting import Slot
from anypad._backends.base import Backend
from anypad._backends.mutable import MutableBackend
from anypad._engines.native.engine import Native
from anypad._engines.native.whole import program_of
from anypad._layout import Layout, dense_strides, overlaps_itself
from anypad._spec.arguments import Dimensions
from anypad._spec.fills import distinct_fills, factors_of, read_fill, read_fills, shape_of
from anypad._spec.modes.copying import ZEROS
from anypad._spec.modes.names import Sides
from anypad._toolkit import HostToolkit, Toolkit
from anypad._types import Array, Shape

Run: TypeAlias = Callable[[Reader, Array, Arguments], Array]
# What a tape gives: its template's call, a program, and the template's outputs.
Replay: TypeAlias = Sequence[Any]
ReplayedCall: TypeAlias = Callable[..., Any]  # Takes a replay, x, out, and the buffer of each fill.


class Context(NamedTuple):
    """What all the calls of a family share."""

    run: Run  # It makes the calls that are their gradients.
    backend: Backend
    memory: MutableBackend
    engine: Native
    is_tracked: bool  # True if autograd follows x.


class Template(NamedTuple):
    call: ReplayedCall | None
    code: Sequence[int] = ()
    constants: bytes = b""
    outputs: Sequence[Sequence[int]] = ()


class _RecordingToolkit(HostToolkit):
    def is_static(self, size: int) -> bool:
        return True  # A branch on a recorded size leaves a guard.


def make_template(
    read: Reader,
    context: Context,
    arguments: Arguments,
    x: Layout,
    slots: Sequence[Slot],
    out: Layout | None = None,
) -> Template:
    engine, rank = context.engine, len(x.shape)
    kit = _RecordingToolkit(None, engine.dtype, rank)
    request = read(Subject(x.shape, Dimensions(rank), kit), arguments)
    action, is_in_place = request.action, out is not None or request.action == "fill_halo"
    if request.prelude or (is_in_place and (context.is_tracked or overlaps_itself(out or x))):
        return Template(None)
    plan = requests.plan_of(request, kit, keeps_empty=_is_one_copy(request))
    if action == "unpad":
        return Template(_unpad, outputs=[(a.before, a.before + a.size) for a in plan.axes])
    if (out is not None and out.shape != plan.padded_shape) or (
        context.is_tracked and not plan.is_linear
    ):
        return Template(None)

    fills = read_fills(plan, request.modes, lambda fill: _read_fill(fill, kit))
    factors = factors_of(plan, fills)
    if context.is_tracked and factors:  # The backward pass would need their values.
        return Template(None)
    if action == "pad_adjoint":
        fills, slots = factors, slots if factors else []
    literals = [fill for fill in distinct_fills(fills) if not isinstance(fill, Slot)]
    operands = [*slots, *literals]
    if action == "pad_adjoint":
        result = x.like(plan.shape)
    else:
        result = x if action == "fill_halo" else out or x.like(plan.padded_shape)
    layouts = [result, x] if action == "pad_adjoint" else [x, result]
    layouts += [Layout(shape_of(f), getattr(f, "strides", ()), x.itemsize) for f in operands]
    program = program_of(action, plan, fills, operands, kit, layouts)
    if program is None:
        return Template(None)
    code, constants = program

    fixed = [engine.fill_bytes(fill) for fill in literals]
    if is_in_place:
        return Template(_in_place_call(context, fixed, out is not None), code, constants)
    order = result.order
    call = _allocating_call(context, fixed, order, action == "pad_adjoint", bool(factors))
    outputs: list[Sequence[int]] = [result.shape, dense_strides(result.shape, order, 1)]
    if context.is_tracked or request.reported is not None:
        call = _with_widths(context, request, call)
        outputs += [(axis.before, axis.after) for axis in plan.axes]
    if context.is_tracked and action == "pad" and request.reported is None:
        own = context.backend.tracked_constant(x, engine.dtype, plan, fills)
        if own is not None:
            places = [
                i for i, fill in enumerate(operands) if any(fill is f for f in fills.values())
            ]
            call = _by_library(own[0], places, fixed, call)
            outputs.append(own[1])
    return Template(call, code, constants, outputs)


def _read_fill(fill: Any, kit: Toolkit) -> Any:
    """Passes a slot on, and checks a literal fill, which a reader may make from the options."""

    def refuse(_: Any) -> Array:
        raise TypeError("a template holds no array")

    return fill if isinstance(fill, Slot) else read_fill(fill, kit, refuse)


def _is_one_copy(request: Request) -> bool:
    """True if the call is one fused copy, whichever of its sides turn out to be padded."""
    modes = [mode for sides in request.modes.values() for mode in sides]
    fills = [mode.fill for mode in modes if mode.fill_field]
    return (
        request.action in ("pad", "pad_adjoint")
        and all(mode.only_copies and not mode.other_axes for mode in modes)
        and all(fill is fills[0] and not getattr(fill, "shape", ()) for fill in fills)
    )


def _unpad(replay: Replay, y: Array, _: None) -> Array:
    return y[(*[slice(*span) for span in replay[2:]], ...)]


def _in_place_call(context: Context, fixed: list[bytes], has_out: bool) -> ReplayedCall:
    memory, (export, team) = context.memory, context.engine.exporter

    def pad_into(replay: Replay, x: Array, out: Array, *fills: object) -> Array:
        memory.start_writing_out(x, out)
        replay[1].run(team, export(x), export(out), *fills, *fixed)
        return out

    def fill_halo(replay: Replay, y: Array, _: None, *fills: object) -> Array:
        memory.start_writing(y, "the array")
        replay[1].run(team, None, export(y), *fills, *fixed)
        return y

    return pad_into if has_out else fill_halo


def _allocating_call(
    context: Context, fixed: list[bytes], order: Shape, is_adjoint: bool, has_factors: bool
) -> ReplayedCall:
    """A call that allocates its result. The tape's first outputs are its shape and strides."""
    allocate, (export, team) = context.memory.allocator(order), context.engine.exporter

    def pad(replay: Replay, x: Array, _: None, *fills: object) -> Array:
        y = allocate(x, replay[2], replay[3])
        replay[1].run(team, export(x), export(y), *fills, *fixed)
        return y

    def pad_adjoint(replay: Replay, y: Array, _: None, *fills: object) -> Array:
        x = allocate(y, replay[2], replay[3])
        replay[1].run(team, export(x), export(y), *((*fills, *fixed) if has_factors else ()))
        return x

    return pad_adjoint if is_adjoint else pad


def _by_library(
    pad: Callable[..., Array], places: list[int], fixed: list[bytes], otherwise: ReplayedCall
) -> ReplayedCall:
    """A call of the library's own constant pad, whose widths are the tape's last output.

    `places` holds the operand index of the fill, and is empty if the fill is zero.
    """

    def call(replay: Replay, x: Array, _: None, *fills: object) -> Array:
        fill = (*fills, *fixed)[places[0]] if places else b""
        if type(fill) is not bytes:  # It is an array.
            return otherwise(replay, x, None, *fills)
        return pad(x, replay[-1], fill)

    return call


def _with_widths(context: Context, request: Request, plain: ReplayedCall) -> ReplayedCall:
    """Adds the gradient, and the widths that `pad_to` returns. Those are the next outputs."""
    run, backend, _, _, is_tracked = context
    rank = len(request.shape)
    reported = None if request.reported is None else [*request.reported.items()]
    read = requests.read_pad if request.action == "pad_adjoint" else requests.read_adjoint
    sides = [request.modes.get(axis, (ZEROS, ZEROS)) for axis in range(rank)]
    modes = [Sides(before.without_fills(), after.without_fills()) for before, after in sides]

    def call(replay: Replay, x: Array, _: None, *fills: object) -> Any:
        widths = replay[4 : 4 + rank]
        if is_tracked:
            y = backend.track(
                x,
                lambda x, _: plain(replay, x, None, *fills),
                lambda gradient: run(read, gradient, (widths, modes, None, None)),
            )
        else:
            y = plain(replay, x, None, *fills)
        return y if reported is None else (y, {name: widths[axis] for name, axis in reported})

    return call
