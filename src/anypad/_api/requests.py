"""What a call asks for, and how that becomes a prepared call.

Each public function has a *reader*, which turns its arguments into a `Request`. The arguments are
always four: the integers that are sizes, the mode, the value, and all other options. A reader
passes the operands on as they are, so that what is prepared from it serves other values of them.
"""

from __future__ import annotations  # So that defining an inner function evaluates none.

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from anypad._backends import recognise
from anypad._backends.base import Backend, PlannedCall, PreparedOpen
from anypad._backends.operands import check_coefficients, fills_of
from anypad._spec.arguments import Dimensions, SideModes, read_modes, read_widths
from anypad._spec.fills import Job, coefficients_of, factors_of, operand_index
from anypad._spec.filters import Filter
from anypad._spec.modes.base import Mode
from anypad._spec.plan import Border, Plan
from anypad._spec.planning import check_size, make_plan, unpadded_shape
from anypad._symbolic import holds_now
from anypad._toolkit import DType, Toolkit, is_number
from anypad._types import Array, AxisName, Pair, Shape

# (sizes, mode, value, options). It is a plain tuple, since making a named one would add a quarter
# to the time of a small pad. Each reader unpacks it into the names of its function's arguments.
Arguments: TypeAlias = tuple[Any, Any, Any, Any]


@dataclass(frozen=True)
class ArrayInfo:
    """What a reader knows of the array."""

    shape: Shape
    dimensions: Dimensions
    kit: Toolkit


@dataclass(frozen=True)
class Request:
    action: Literal["pad", "fill_halo", "pad_adjoint", "unpad", "plan"]
    shape: Shape  # Before padding.
    pairs: Mapping[int, Pair]
    modes: Mapping[int, SideModes]
    reported: Mapping[AxisName, int] | None = None  # The axes whose widths are returned too.
    prelude: Callable[[Array], Array] | None = None  # It is applied to the array first.
    moves_affine: bool = True  # False where PyTorch's own operation would leave a MetaTensor's.
    # What slides over the padded array. The call then returns a function of the kernels.
    filter: Filter | None = None


Reader: TypeAlias = Callable[[ArrayInfo, Arguments], Request]
Dispatch: TypeAlias = Callable[..., Any]  # A way into `calls`, for the modules that it imports.


def _read(array: ArrayInfo, arguments: Arguments) -> tuple[dict[int, Pair], dict[int, SideModes]]:
    widths, mode, value, axes = arguments
    pairs = read_widths(array.dimensions, widths, axes)
    by_dict = isinstance(widths, Mapping)
    return pairs, read_modes(array.dimensions, pairs, mode, value, by_dict=by_dict)


def refuse_crops(pairs: Mapping[int, Pair], function: str) -> None:
    for axis, (before, after) in pairs.items():
        if holds_now(before < 0) or holds_now(after < 0):
            raise ValueError(
                f"{function} needs widths of 0 or more, but axis {axis} has ({before}, {after}): "
                "cells that were cropped are gone. Only pad and pad_adjoint take negative widths"
            )


def read_pad(array: ArrayInfo, arguments: Arguments) -> Request:
    return Request("pad", array.shape, *_read(array, arguments))


def read_layer_pad(array: ArrayInfo, arguments: Arguments) -> Request:
    return Request("pad", array.shape, *_read(array, arguments), moves_affine=False)


def read_adjoint(array: ArrayInfo, arguments: Arguments) -> Request:
    pairs, modes = _read(array, arguments)
    linear = {axis: (_linear(before), _linear(after)) for axis, (before, after) in modes.items()}
    return Request("pad_adjoint", unpadded_shape(array.shape, pairs), pairs, linear)


def read_layer_adjoint(array: ArrayInfo, arguments: Arguments) -> Request:
    return replace(read_adjoint(array, arguments), moves_affine=False)


def _linear(mode: Mode) -> Mode:
    return mode.without_fills().simplified()


def read_halo(array: ArrayInfo, arguments: Arguments) -> Request:
    pairs, modes = _read(array, arguments)
    refuse_crops(pairs, "fill_halo")
    return Request("fill_halo", unpadded_shape(array.shape, pairs), pairs, modes)


def read_overlap(array: ArrayInfo, arguments: Arguments) -> Request:
    pairs, modes = _read(array, arguments)
    refuse_crops(pairs, "map_overlap")
    return Request("pad", array.shape, pairs, modes)


def read_field(array: ArrayInfo, arguments: Arguments) -> Request:
    """The call returns the plan and fills of an array's halo, for blocks to share."""
    return replace(read_overlap(array, arguments), action="plan")


def read_unpad(array: ArrayInfo, arguments: Arguments) -> Request:
    pairs, modes = _read(array, arguments)
    refuse_crops(pairs, "unpad")
    return Request("unpad", unpadded_shape(array.shape, pairs), pairs, modes)


def plan_of(request: Request, kit: Toolkit) -> Plan:
    plan = make_plan(request.shape, request.pairs, request.modes, kit)
    if request.action != "pad_adjoint":
        return plan
    for border in plan.borders:
        if not border.mode.is_linear:
            raise ValueError(
                f"mode {border.mode.name!r} is not linear, so it has no adjoint. "
                "Differentiate pad with PyTorch or JAX instead"
            )
    if not (kit.info.is_inexact or (kit.info.kind == "integer" and plan.only_copies)):
        raise TypeError(
            f"pad_adjoint sums cells, which it cannot do in {kit.info.name} with these modes. "
            "Convert the array to a float dtype first"
        )
    return plan


def request_of(
    read: Reader, backend: Backend, x: Array, kit: Toolkit, arguments: Arguments
) -> Request:
    dimensions = backend.dimensions(x)
    request = read(ArrayInfo(backend.shape(x), dimensions, kit), arguments)
    if not dimensions.names or request.action == "unpad":
        return request
    return replace(
        request, modes=backend.labels.decided(x, request.shape, request.pairs, request.modes)
    )


def plan_call(x: Array, read: Reader, arguments: Arguments) -> PlannedCall | None:
    """The action, plan and fills of a call that is one pad or one adjoint, and else None."""
    backend, x = recognise(x)
    kit = backend.toolkit(x)
    request = request_of(read, backend, x, kit, arguments)
    does_more = request.prelude or request.filter or request.reported is not None
    if does_more or request.action in ("unpad", "fill_halo"):
        return None
    plan = plan_of(request, kit)
    fills = fills_of(backend, x, plan, request.modes, kit)
    if request.action != "pad":
        fills = factors_of(plan, fills)
    return PlannedCall(request.action, plan, fills)


def prepare(
    read: Reader,
    backend: Backend,
    x: Array,
    arguments: Arguments,
    out: Array,
    operands: Sequence[Array | complex] = (),
) -> PreparedOpen:
    """Checks everything, and returns a call for arrays with the signatures of `x` and `out`.

    `operands` are those of the arguments that the call will take anew. They are checked already.
    """
    kit = backend.toolkit(x)
    request = request_of(read, backend, x, kit, arguments)
    plan, action, prelude = plan_of(request, kit), request.action, request.prelude
    if not request.moves_affine:
        backend = backend.labels.without_affine()
    if action == "unpad":
        return lambda y, _: backend.pads.unpad(y, plan)
    fills = fills_of(backend, x, plan, request.modes, kit, operands)
    if action == "pad_adjoint":
        fills = factors_of(plan, fills)
    if prelude is not None:
        x = prelude(x)
    if request.filter is not None:
        check_size(request.filter.result_shape(plan), kit)
    if operands or request.filter is not None or action == "plan":
        job = Job.of(plan, fills)
        call = _prepare_open(request, backend, x, job, out)
        if operands:
            call = _checking_walls(job, call, kit.info)
        call = _taking(operands, job, call)
    else:
        call = backend.pads.prepare(action, x, plan, fills, out)
    return call if prelude is None and request.reported is None else _with_extras(request, call)


def _prepare_open(
    request: Request, backend: Backend, x: Array, job: Job, out: Array | None
) -> PreparedOpen:
    """A call that takes the job's own operands."""
    if request.action == "plan":
        plan, filled = job.plan, job.filler()
        return lambda _, out, *operands: (plan, filled(operands))
    if request.filter is None:
        return backend.pads.prepare_open(request.action, x, job, out)
    correlate = backend.filters.prepare(x, job, request.filter, out)
    return lambda x, out, *operands: lambda weights: correlate(x, out, weights, *operands)


def _with_extras(request: Request, call: PreparedOpen) -> PreparedOpen:
    """Adds the request's prelude before a call, and its reported widths after."""
    prelude, reported = request.prelude, request.reported
    widths = {name: request.pairs[axis] for name, axis in (reported or {}).items()}

    def extended(x: Array, out: Array | None, *operands: Array | complex) -> object:
        y = call(x if prelude is None else prelude(x), out, *operands)
        return y if reported is None else (y, dict(widths))

    return extended


def _taking(given: Sequence[Array | complex], job: Job, call: PreparedOpen) -> PreparedOpen:
    """Turns a call that takes the job's operands into one that takes those of the arguments.

    The job may not use all of those, and a reader may have made others from options.
    """
    fixed = [fill for fill in job.operands if not any(fill is operand for operand in given)]
    places = [operand_index(fill, [*given, *fixed]) for fill in job.operands]
    if places == [*range(len(given))] and not fixed:
        return call
    return lambda x, out, *values: call(x, out, *[[*values, *fixed][i] for i in places])


def _checking_walls(job: Job, call: PreparedOpen, dtype: DType) -> PreparedOpen:
    """Checks new coefficients. For a width of 1, numbers were checked when their wall was made."""
    walls: dict[Hashable, tuple[Border, dict[str, int]]] = {}
    for border in job.plan.borders:
        given = coefficients_of(border, job.fills)
        if given and (holds_now(border.width > 1) or not all(map(is_number, given.values()))):
            places = {field: operand_index(each, job.operands) for field, each in given.items()}
            walls[border.mode, border.width, *places.values()] = border, places

    def checked(x: Array, out: Array | None, *values: Array | complex) -> object:
        for border, places in walls.values():
            check_coefficients(border, {field: values[i] for field, i in places.items()}, dtype)
        return call(x, out, *values)

    return checked if walls else call
