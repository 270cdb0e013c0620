"""A correlation as a JAX primitive, so that a jitted program can call the native engine."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anypad import _native
from anypad._backends.jax import composed, primitives, private
from anypad._backends.jax.composed import StaticPad, toolkit_of
from anypad._backends.jax.primitives import AbstractOperand, shaped
from anypad._engines.native import filters as native
from anypad._engines.portable import filters as portable
from anypad._layout import Layout
from anypad._spec.fills import Job
from anypad._spec.filters import Filter, Weights
from anypad._spec.planning import make_plan
from anypad._types import Array

# Compiled programs may be stored, so change this name whenever the format of the code changes.
_TARGET = "anypad_correlation_1"
MIN_PRODUCTS = 1 << 13  # XLA fuses a job of fewer cells times taps, which saves more than we do.

_CORRELATE = Primitive("anypad_correlate")


class _KernelsAndOperands(NamedTuple):
    """The arrays that follow x."""

    kernels: Sequence[Array]
    operands: Sequence[Array]  # Of the padding.


@dataclass(frozen=True)
class Filtering:
    """The static argument. The arrays are x, the kernels, and the operands of the padding."""

    padding: StaticPad
    filter: Filter
    nonzero: tuple[tuple[bool, ...] | None, ...]  # For each kernel, its `Weights.nonzero`.

    def split(self, arrays: Sequence[Array]) -> _KernelsAndOperands:
        count = len(self.nonzero)
        return _KernelsAndOperands(kernels=arrays[:count], operands=arrays[count:])


def is_tabulated(padding: StaticPad, operands: Sequence[Array]) -> bool:
    """True if the engine makes every ghost cell by itself. XLA leaves it no room for slabs."""
    job = Job(padding.plan, padding.fills(operands), operands)
    plan = job.plan
    return (
        0 not in plan.shape
        and all(isinstance(n, int) for n in plan.padded_shape)
        and all(native.is_tabulated(job, border) for border in plan.borders)
    )


def correlate(static: Filtering, x: Array, *arrays: Array) -> Array:
    """The padding must be tabulated. Half precision must have none."""
    kit, (kernels, operands) = toolkit_of(x), static.split(arrays)
    wide, plan = kit.for_sums(x), static.padding.plan
    if (
        native.takes(toolkit_of(wide).info)
        and is_tabulated(static.padding, operands)
        and not (static.filter.widens(plan) or static.filter.needs_passes)
        and not any(jnp.iscomplexobj(kernel) for kernel in kernels)
        and primitives.may_call_engine(wide, arrays)
        and primitives.has_target(_TARGET, _native.xla_correlation_handler)
    ):
        return kit.cast(_CORRELATE.bind(wide, *arrays, static=static), x.dtype)
    return kit.cast(_composed(static, wide, *arrays), x.dtype)


def _composed(static: Filtering, x: Array, *arrays: Array) -> Array:
    kernels, operands = static.split(arrays)
    y = (
        composed.differentiable_pad(static.padding, x, *operands)
        if static.padding.plan.borders
        else x
    )
    for filter, kernel, nonzero in zip(
        static.filter.passes(), kernels, static.nonzero, strict=True
    ):
        y = portable.correlate(toolkit_of(y), y, filter, Weights(kernel, nonzero))
    return y


def _describe(x: ShapedArray, *_: ShapedArray, static: Filtering) -> ShapedArray:
    return x.update(shape=static.filter.result_shape(static.padding.plan), weak_type=False)  # type: ignore[no-any-return]


def _lower(context: mlir.LoweringRuleContext, *values: object, static: Filtering) -> Any:
    (x, *others), (result,) = shaped(context.avals_in), shaped(context.avals_out)
    products = math.prod(result.shape) * math.prod(static.filter.taps)
    if products < MIN_PRODUCTS or not private.runs_whole_on_cpu(context):
        return mlir.lower_fun(functools.partial(_composed, static), multiple_results=False)(
            context, *values
        )
    operands = [AbstractOperand(each.shape) for each in static.split(others).operands]
    padding = Job(static.padding.plan, static.padding.fills(operands), operands)
    layouts = [Layout.dense(each.shape, range(x.ndim), x.dtype.itemsize) for each in (x, result)]
    (section,) = native.sections_of(padding, static.filter, toolkit_of(x).info, *layouts)
    goal = native.Goal.RESULT_WITH_ZERO_TAPS if None in static.nonzero else native.Goal.RESULT
    program = np.array([goal, len(section.code), *section.code], np.int64).tobytes()

    def call(x: Array, *arrays: Array) -> Array:
        kernels, operands = static.split(arrays)
        weights = jnp.concatenate([kernel.ravel() for kernel in kernels])
        return jax.ffi.ffi_call(_TARGET, result)(x, weights, *operands, program=program)

    return mlir.lower_fun(call, multiple_results=False)(context, *values)


def _batch(
    arrays: Sequence[Array], axes: Sequence[int | None], *, static: Filtering
) -> tuple[Array, int]:
    (x, *others), (axis, *other_axes) = arrays, axes
    if axis is None or any(each is not None for each in other_axes):
        return jax.vmap(functools.partial(_composed, static), tuple(axes))(*arrays), 0
    x = jnp.moveaxis(x, axis, 0)
    batched = Filtering(static.padding.batched(x.shape[0]), static.filter.batched(), static.nonzero)
    return correlate(batched, x, *others), 0


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, static: Filtering
) -> tuple[Array, Array]:
    """The engine gives the part of x, and JAX's own operations that of kernels and fills."""
    (x, *arrays), (x_tangent, *other_tangents) = primals, tangents
    varied = {i: each for i, each in enumerate(other_tangents) if not isinstance(each, ad.Zero)}

    def of_varied(changed: dict[int, Array]) -> Array:
        return _composed(static, x, *[changed.get(i, each) for i, each in enumerate(arrays)])

    parts = []
    if not isinstance(x_tangent, ad.Zero):
        without_fills = replace(static, padding=StaticPad(static.padding.plan))
        parts.append(
            _CORRELATE.bind(x_tangent, *static.split(arrays).kernels, static=without_fills)
        )
    if varied:
        _, tangent = jax.jvp(of_varied, [{i: arrays[i] for i in varied}], [varied])
        parts.append(tangent)
    return _CORRELATE.bind(*primals, static=static), functools.reduce(jnp.add, parts)


def _transpose(gradient: Array, x: object, *arrays: Array, static: Filtering) -> list[Array | None]:
    """A correlation with the flipped kernels, and then the pad's adjoint if the mode needs it."""
    if not ad.is_undefined_primal(x):
        raise NotImplementedError("correlate is transposed only in x. For the kernel, use jax.vjp")
    gradient, plan, filter = ad.instantiate_zeros(gradient), static.padding.plan, static.filter
    pairs, modes, is_padded = filter.transposed(plan)
    padding = StaticPad(make_plan(gradient.shape, pairs, modes, toolkit_of(gradient)))
    passes = [*zip(filter.passes(), static.split(arrays).kernels, static.nonzero, strict=True)]
    kernels = [jnp.flip(kernel, range(-len(own.axes), 0)) for own, kernel, _ in passes]
    nonzero = tuple(own.flipped(nonzero) for own, _, nonzero in passes)
    sums = correlate(Filtering(padding, filter, nonzero), gradient, *kernels)
    if is_padded:
        sums = primitives.adjoint(StaticPad(plan), sums)
    return [sums, *[None for _ in arrays]]


_CORRELATE.def_impl(primitives.jitted(_CORRELATE))
_CORRELATE.def_abstract_eval(_describe)
mlir.register_lowering(_CORRELATE, _lower)
batching.primitive_batchers[_CORRELATE] = _batch
ad.primitive_jvps[_CORRELATE] = _jvp
ad.primitive_transposes[_CORRELATE] = _transpose
compiled = jax.jit(correlate, static_argnums=0)
