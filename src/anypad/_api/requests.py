"""What a call asks for, and how that becomes a prepared call.

Each public function has a *reader*, which turns its arguments into a `Request`. The arguments are
always four: the integers that are sizes, the mode, the value, and all other options. A reader
passes the operands on as they are, so that what is prepared from it serves other values of them.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

from anypad._backends import recognise
from anypad._backends.base import Backend, PreparedOpen
from anypad._backends.once import check_coefficients, fills_of
from anypad._spec.arguments import Dimensions, SideModes, read_modes, read_widths
from anypad._spec.fills import (
    Fills,
    Job,
    coefficients_of,
    distinct_fills,
    factors_of,
    operand_index,
)
from anypad._spec.filters import Filter
from anypad._spec.modes.base import Mode
from anypad._spec.plan import Border, Plan
from anypad._spec.planning import check_size, make_plan, unpadded_shape
from anypad._symbolic import holds_now
from anypad._toolkit import DType, Toolkit, is_number
from anypad._types import Array, AxisName, Pair, Shape

Arguments: TypeAlias = tuple[Any, Any, Any, Any]


@dataclass(frozen=True)
class Subject:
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


Reader: TypeAlias = Callable[[Subject, Arguments], Request]
Dispatch: TypeAlias = Callable[..., Any]  # It is `calls.run`, for the modules that `calls` imports.


def _read(subject: Subject, arguments: Arguments) -> tuple[dict[int, Pair], dict[int, SideModes]]:
    widths, mode, value, axes = arguments
    pairs = read_widths(subject.dimensions, widths, axes)
    by_dict = isinstance(widths, Mapping)
    return pairs, read_modes(subject.dimensions, pairs, mode, value, by_dict=by_dict)


def refuse_crops(pairs: Mapping[int, Pair], function: str) -> None:
    for axis, (before, after) in pairs.items():
        if holds_now(before < 0) or holds_now(after < 0):
            raise ValueError(
                f"{function} needs widths of 0 or more, but axis {axis} has ({before}, {after}): "
                "cells that were cropped are gone. Only pad and pad_adjoint take negative widths"
            )


def read_pad(subject: Subject, arguments: Arguments) -> Request:
    return Request("pad", subject.shape, *_read(subject, arguments))


def read_layer_pad(subject: Subject, arguments: Arguments) -> Request:
    return Request("pad", subject.shape, *_read(subject, arguments), moves_affine=False)


def read_adjoint(subject: Subject, arguments: Arguments) -> Request:
    pairs, modes = _read(subject, arguments)
    linear = {axis: (_linear(before), _linear(after)) for axis, (before, after) in modes.items()}
    return Request("pad_adjoint", unpadded_shape(subject.shape, pairs), pairs, linear)


def read_layer_adjoint(subject: Subject, arguments: Arguments) -> Request:
    return replace(read_adjoint(subject, arguments), moves_affine=False)


def _linear(mode: Mode) -> Mode:
    return mode.without_fills().simplified()


def read_halo(subject: Subject, arguments: Arguments) -> Request:
    pairs, modes = _read(subject, arguments)
    refuse_crops(pairs, "fill_halo")
    return Request("fill_halo", unpadded_shape(subject.shape, pairs), pairs, modes)


def read_overlap(subject: Subject, arguments: Arguments) -> Request:
    pairs, modes = _read(subject, arguments)
    refuse_crops(pairs, "map_overlap")
    return Request("pad", subject.shape, pairs, modes)


def read_field(subject: Subject, arguments: Arguments) -> Request:
    """The call returns the plan and fills of an array's halo, for blocks to share."""
    return replace(read_overlap(subject, arguments), action="plan")


def read_unpad(subject: Subject, arguments: Arguments) -> Request:
    pairs, modes = _read(subject, arguments)
    refuse_crops(pairs, "unpad")
    return Request("unpad", unpadded_shape(subject.shape, pairs), pairs, modes)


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
    request = read(Subject(backend.shape(x), dimensions, kit), arguments)
    if not dimensions.names or request.action == "unpad":
        return request
    return replace(request, modes=backend.decided(x, request.shape, request.pairs, request.modes))


def plan_call(x: Array, read: Reader, arguments: Arguments) -> tuple[str, Plan, Fills] | None:
    """The action, plan and fills of a call that is one pad or one adjoint, and else None."""
    backend, x = recognise(x)
    kit = backend.toolkit(x)
    request = request_of(read, backend, x, kit, arguments)
    does_more = request.prelude or request.filter or request.reported is not None
    if does_more or request.action in ("unpad", "fill_halo"):
        return None
    plan = plan_of(request, kit)
    fills = fills_of(backend, x, plan, request.modes, kit)
    return request.action, plan, fills if request.action == "pad" else factors_of(plan, fills)


def prepare(
    read: Reader,
    backend: Backend,
    x: Array,
    arguments: Arguments,
    out: Array,
    operands: Sequence[Any] = (),
) -> PreparedOpen:
    """Checks everything, and returns a call for arrays with the signatures of `x` and `out`.

    `operands` are those of the arguments that the call will take anew. They are checked already.
    """
    kit = backend.toolkit(x)
    request = request_of(read, backend, x, kit, arguments)
    plan, action, prelude = plan_of(request, kit), request.action, request.prelude
    backend = backend if request.moves_affine else backend.without_affine()
    if action == "unpad":
        return lambda y, _: backend.unpad(y, plan)
    fills = fills_of(backend, x, plan, request.modes, kit, operands)
    fills = factors_of(plan, fills) if action == "pad_adjoint" else fills
    if action == "plan":
        return _with_operands(_planned, Job(plan, fills, operands), kit.info)
    x = x if prelude is None else prelude(x)
    if (filter := request.filter) is not None:
        check_size(filter.result_shape(plan), kit)
        return _with_operands(
            lambda job: _awaiting_kernels(backend.prepare_filter(x, job, filter, out)),
            Job(plan, fills, operands),
            kit.info,
        )
    if operands:
        pad = _with_operands(
            lambda job: backend.prepare_open(action, x, job, out),
            Job(plan, fills, operands),
            kit.info,
        )
    else:
        pad = backend.prepare(action, x, plan, fills, out)
    if prelude is None and request.reported is None:
        return pad
    widths = {name: request.pairs[axis] for name, axis in (request.reported or {}).items()}

    def call(x: Array, out: Array, *values: Any) -> Any:
        y = pad(x if prelude is None else prelude(x), out, *values)
        return y if request.reported is None else (y, dict(widths))

    return call


def _planned(job: Job) -> PreparedOpen:
    plan, filled = job.plan, job.filler()
    return lambda _, out, *operands: (plan, filled(operands))


def _awaiting_kernels(call: PreparedOpen) -> PreparedOpen:
    return lambda x, out, *operands: lambda weights: call(x, out, weights, *operands)


def _with_operands(
    prepare_open: Callable[[Job], PreparedOpen], job: Job, dtype: DType
) -> PreparedOpen:
    """The job may not use all of its operands, and a reader may have made others from options."""
    used = distinct_fills(job.fills)
    fixed = [fill for fill in used if not any(fill is operand for operand in job.operands)]
    places = [operand_index(fill, [*job.operands, *fixed]) for fill in used]
    own = job._replace(operands=used)
    call = _checking_walls(own, prepare_open(own), dtype) if job.operands else prepare_open(own)
    if places == [*range(len(job.operands))] and not fixed:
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

    def checked(x: Array, out: Array, *values: Any) -> Any:
        for border, places in walls.values():
            check_coefficients(border, {field: values[i] for field, i in places.items()}, dtype)
        return call(x, out, *values)

    return checked if walls else call
