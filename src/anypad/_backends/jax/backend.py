"""JAX arrays: each call is compiled as one program, with its adjoint as the gradient."""

from __future__ import annotations  # So that defining an inner function evaluates none.

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from anypad._backends import split_filters
from anypad._backends.base import (
    Backend,
    Batches,
    FillAdopter,
    Filters,
    Pads,
    Prepared,
    PreparedOpen,
    Signature,
    refuse_out,
)
from anypad._backends.jax import composed, filters, overlap, primitives, private
from anypad._backends.jax.composed import StaticPad, toolkit_of
from anypad._backends.jax.overlap import shards_of
from anypad._backends.kernels import holds
from anypad._backends.slots import Slots
from anypad._backends.stencil import Field, Results, Stencil
from anypad._spec import fills as spec
from anypad._spec.fills import Fills
from anypad._spec.filters import Filter, Weights
from anypad._spec.modes import pytrees
from anypad._spec.plan import Axis, Plan
from anypad._toolkit import Toolkit, is_number
from anypad._types import Array

_MAX_CUT_RATIO = 8  # How much larger than the result a part that is cut out first may be.


class JaxBackend(Backend):
    def __init__(self) -> None:
        super().__init__()
        self.fills = JaxFills(self)
        self.pads = JaxPads(self)
        self.filters = JaxFilters(self)
        self.batches = JaxBatches(self)

    def signature(self, x: Array) -> Signature | None:
        is_static = all(isinstance(size, int) for size in x.shape)
        return (("jax", x.dtype), x.shape, ()) if is_static else None

    def device(self, x: Array) -> None:
        """Always None: a tracer has no device, and a program runs where its operands are."""
        return

    def toolkit(self, x: Array) -> Toolkit:
        return toolkit_of(x)

    def is_own(self, other: object, x: Array) -> bool:
        return isinstance(other, jax.Array)

    def is_split(self, x: Array) -> bool:
        return self.signature(x) is not None and shards_of(x) is not None

    def map_blocks(self, stencil: Stencil, fields: Sequence[Field]) -> Results:
        converted = []
        for array, plan, fills in fields:
            x = overlap.as_jax_array(array)
            converted.append(Field(x, *_as_arrays(plan, fills, x)))
        return overlap.map_shards(stencil, converted)


class JaxFills(FillAdopter):
    def check_device(self, fill: Array, x: Array) -> None:
        if _is_placed(fill) and _is_placed(x) and fill.devices() != x.devices():
            super().check_device(fill, x)

    def host_values(self, fill: Array) -> np.ndarray | None:
        if _is_traced(fill) or any(device.platform != "cpu" for device in fill.devices()):
            return None
        return np.asarray(fill)

    def from_host(self, values: np.ndarray, kit: Toolkit) -> Array:
        """Keeps the values in NumPy.

        Under jit a JAX array is a tracer, which no cached call may keep.
        """
        return values.astype(kit.dtype)


class JaxPads(Pads):
    def prepare_pad(self, x: Array, plan: Plan, fills: Fills) -> Prepared:
        if fills and toolkit_of(x).info.kind == "other":
            raise TypeError(
                f"{x.dtype} has no constants to fill with. Use a mode that copies, such as 'edge'"
            )
        plan, operands = _as_arrays(plan, fills, x)
        pad = _prepare(plan, operands)
        inside = _axes_to_cut_first(plan, operands)
        if not inside:
            return lambda x, _: pad(x)
        starts = [axis.span[0] if axis in inside else 0 for axis in plan.axes]
        rest = Plan(tuple(axis.cut_out() if axis in inside else axis for axis in plan.axes))
        pad_rest = _prepare(rest, operands)

        def cut_and_pad(x: Array, _: None) -> Array:
            if _is_traced(x) or len(x.devices()) > 1:
                return pad(x)
            return pad_rest(jax.lax.dynamic_slice(x, starts, rest.shape))

        return cut_and_pad

    def prepare_adjoint(self, y: Array, plan: Plan, factors: Fills) -> Prepared:
        static, operands = _static_pad(*_as_arrays(plan, factors, y))
        return lambda y, _: _run(_compiled_adjoint, static, y, *operands)

    def unpad(self, y: Array, plan: Plan) -> Array:
        kit = toolkit_of(y)
        for axis in plan.axes:
            if axis.before != 0 or axis.after != 0:
                y = kit.part(y, axis.number, axis.before, axis.before + axis.size)
        return y


class JaxFilters(Filters):
    def adopt_kernel(self, kernel: Array, x: Array) -> Weights:
        return super().adopt_kernel(jnp.asarray(kernel) if holds(kernel, jax.Array) else kernel, x)

    def known_weights(self, kernel: Array) -> np.ndarray | None:
        return None if _is_traced(kernel) else np.asarray(kernel)

    def prepare(
        self, x: Array, job: spec.Job, filter: Filter, out: Array | None = None
    ) -> PreparedOpen:
        refuse_out(x, out)
        if filter.needs_passes:
            return super().prepare(x, job, filter)
        backend, plan, filled = self.backend, job.plan, job.filler()
        is_half = toolkit_of(x).info.is_half

        def correlate(
            x: Array, _: None, weights: Sequence[Weights], *values: Array | complex
        ) -> Array:
            shards = shards_of(x) if backend.is_split(x) else None
            if (
                shards
                and split_filters.keeps_shape(job, filter)
                and not any(map(shards.names, filter.channels))
            ):
                on_shards = split_filters.prepare(backend, self, x, job, filter)
                return on_shards(x, None, weights, *values)
            padding, operands = _static_pad(*_as_arrays(plan, filled(values), x))
            if is_half or not filters.is_tabulated(padding, operands):
                return self.slide(backend.pads.pad(x, plan, filled(values)), filter, weights)
            return _correlate(padding, filter, x, weights, operands)

        return correlate

    def slide(self, padded: Array, filter: Filter, weights: Sequence[Weights]) -> Array:
        return _correlate(StaticPad(Plan.whole(padded.shape)), filter, padded, weights, ())


class JaxBatches(Batches):
    def mask(self, items: Sequence[Array], slots: Slots, named: list[int]) -> Array:
        if any(self.backend.signature(x) is None for x in items):
            return slots.traced_mask(toolkit_of(items[0]), named)
        devices = [*items[0].devices()] if _is_placed(items[0]) else []
        return jnp.asarray(slots.mask(named), device=devices[0] if len(devices) == 1 else None)


def _as_arrays(plan: Plan, fills: Fills, x: Array) -> tuple[Plan, Fills]:
    """Under `jit` a number is a constant, so a wall keeps it. Else it must compile nothing new."""
    has_walls = any(border.mode.coefficients for border in plan.borders)
    if has_walls and private.concrete_value(x) is None:
        plan, fills = spec.with_fixed_numbers(plan, fills)
    exact = {(*border.key, field) for border in plan.borders for field in border.mode.coefficients}
    wide = np.float32 if has_walls and toolkit_of(x).info.is_half else x.dtype
    return plan, {
        key: np.full((1,) * x.ndim, fill, wide if key in exact else x.dtype)
        if is_number(fill)
        else fill
        for key, fill in fills.items()
    }


def _static_pad(plan: Plan, fills: Fills) -> tuple[StaticPad, tuple[Array, ...]]:
    """The pad and its operands. Equal fills share an operand, so that one copy writes them all."""
    names = {
        key: (fill.shape, fill.tobytes()) if isinstance(fill, np.ndarray) else id(fill)
        for key, fill in fills.items()
    }
    distinct = {name: fills[key] for key, name in names.items()}
    static = StaticPad(plan, tuple((key, [*distinct].index(name)) for key, name in names.items()))
    return static, (*distinct.values(),)


def _prepare(plan: Plan, fills: Fills) -> Callable[[Array], Array]:
    static, operands = _static_pad(plan, fills)
    pad = _compiled_affine if plan.is_linear and plan.has_real_weights else _compiled_composed
    return lambda x: _run(pad, static, x, operands)


def _correlate(
    padding: StaticPad,
    filter: Filter,
    x: Array,
    weights: Sequence[Weights],
    operands: Sequence[Array],
) -> Array:
    static = filters.Filtering(padding, filter, tuple(each.nonzero() for each in weights))
    return _run(filters.compiled, static, x, *[each.cells for each in weights], *operands)


def _run(
    program: Callable[..., Array],
    static: StaticPad | filters.Filtering,
    x: Array,
    *operands: Array | complex,
) -> Array:
    try:
        return program(static, x, *operands)
    except Exception as error:
        if not private.is_sharding_error(error):
            raise
        raise ValueError(
            f"JAX cannot pad {jax.typeof(x)} like this along an axis with explicit sharding. "
            "anypad.map_overlap exchanges halos there in any mode. Or reshard the array first"
        ) from error


def _axes_to_cut_first(plan: Plan, fills: Fills) -> list[Axis]:
    """The axes that only crop, and are worth cutting out with `dynamic_slice` before the pad.

    Each new plan is compiled, but a slice's start is an operand. So windows at different offsets
    can share a program.
    """
    if any(axis.is_symbolic for axis in plan.axes) or any(f.size > 1 for f in fills.values()):
        return []
    crossed = [number for border in plan.borders for number in border.mode.other_axes]
    inside = [a for a in plan.axes if a.crops and not a.borders and a.number not in crossed]
    kept = math.prod(axis.padded_size if axis in inside else axis.size for axis in plan.axes)
    return inside if 0 < kept <= _MAX_CUT_RATIO * math.prod(plan.padded_shape) else []


def _is_traced(x: Array) -> bool:
    return isinstance(x, jax.core.Tracer)


def _is_placed(x: Array) -> bool:
    return not _is_traced(x) and x.committed


def _pad_composed(static: StaticPad, x: Array, operands: tuple[Array, ...]) -> Array:
    return composed.differentiable_pad(static, x, *operands)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _affine(static: StaticPad, x: Array, operands: tuple[Array, ...]) -> Array:
    return primitives.pad(static, x, *operands)


def _affine_jvp(
    static: StaticPad, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """The JVP of an affine pad, written as the transpose of our adjoint.

    So reverse mode, which transposes it, runs our adjoint. That adds each border to the edge alone,
    where JAX's own gradient would add whole arrays.
    """
    (x, _), (x_tangent, operand_tangents) = primals, tangents
    if not all(isinstance(tangent, SymbolicZero) for tangent in operand_tangents):
        real = jax.tree.map(_instantiated, primals, tangents)
        return jax.jvp(functools.partial(_pad_composed, static), primals, real)
    y = _affine(static, *primals)
    transpose = jax.linear_transpose(
        functools.partial(_compiled_adjoint, StaticPad(static.plan)), y
    )
    return y, transpose(_instantiated(x, x_tangent))[0]


def _instantiated(primal: Array, tangent: Array | SymbolicZero) -> Array:
    return jnp.zeros_like(primal) if isinstance(tangent, SymbolicZero) else tangent


_affine.defjvp(_affine_jvp, symbolic_zeros=True)
_compiled_affine = jax.jit(_affine, static_argnums=0)
_compiled_composed = jax.jit(_pad_composed, static_argnums=0)
_compiled_adjoint = jax.jit(primitives.adjoint, static_argnums=0)

JAX = JaxBackend()
pytrees.register()
