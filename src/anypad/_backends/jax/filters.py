"""A correlation as a JAX primitive, so that a jitted program can call the native engine."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anypad import _native
from anypad._backends.jax import composed, primitives, private
from anypad._backends.jax.toolkit import toolkit_of
from anypad._engines.native import filters as native
from anypad._engines.portable import filters as portable
from anypad._layout import Layout
from anypad._spec import fills
from anypad._spec.filters import Filter, Weights
from anypad._spec.planning import make_plan
from anypad._types import Array

# Compiled programs may be stored, so change this name whenever the format of the code changes.
_TARGET = "anypad_correlation_1"
MIN_PRODUCTS = 1 << 13  # XLA fuses a job of fewer cells times taps, which saves more than we do.

_CORRELATE = Primitive("anypad_correlate")
_instantiated: Any = ad.instantiate_zeros


@dataclass(frozen=True)
class Filtering:
    """The static argument. The arrays are x, the kernels, and the operands of the padding."""

    padding: composed.StaticPad
    filter: Filter
    nonzero: tuple[tuple[bool, ...] | None, ...]  # For each kernel.

    def split(self, arrays: Sequence[Array]) -> tuple[Sequence[Array], Sequence[Array]]:
        return arrays[: len(self.nonzero)], arrays[len(self.nonzero) :]


def is_tabulated(padding: composed.StaticPad, operands: Sequence[Array]) -> bool:
    """True if the engine makes every ghost cell by itself. XLA leaves it no room for slabs."""
    job = fills.Job(padding.plan, padding.fills(operands), operands)
    plan = job.plan
    return (
        0 not in plan.shape
        and all(isinstance(n, int) for n in plan.padded_shape)
        and all(native.is_tabulated(job, border) for border in plan.borders)
    )


def correlate(job: Filtering, x: Array, *arrays: Array) -> Array:
    """The padding must be tabulated. Half precision must have none."""
    kit, (kernels, operands) = toolkit_of(x), job.split(arrays)
    wide, plan = kit.for_sums(x), job.padding.plan
    if (
        native.takes(toolkit_of(wide).info)
        and is_tabulated(job.padding, operands)
        and not (job.filter.widens(plan) or job.filter.needs_passes)
        and not any(jnp.iscomplexobj(kernel) for kernel in kernels)
        and primitives.may_call_engine(wide, arrays)
        and primitives.has_target(_TARGET, _native.xla_correlation_handler)
    ):
        return kit.cast(_CORRELATE.bind(wide, *arrays, job=job), x.dtype)
    return kit.cast(_composed(job, wide, *arrays), x.dtype)


def _composed(job: Filtering, x: Array, *arrays: Array) -> Array:
    kernels, operands = job.split(arrays)
    y = composed.differentiable_pad(job.padding, x, *operands) if job.padding.plan.borders else x
    for filter, kernel, nonzero in zip(job.filter.passes(), kernels, job.nonzero, strict=True):
        y = portable.correlate(toolkit_of(y), y, filter, Weights(kernel, nonzero))
    return y


def _describe(x: Any, *_: Any, job: Filtering) -> Any:
    return x.update(shape=job.filter.result_shape(job.padding.plan), weak_type=False)


def _lower(context: Any, *values: Any, job: Filtering) -> Any:
    (x, *others), (result,) = context.avals_in, context.avals_out
    products = math.prod(result.shape) * math.prod(job.filter.taps)
    if products < MIN_PRODUCTS or not private.runs_whole_on_cpu(context):
        return mlir.lower_fun(functools.partial(_composed, job), False)(context, *values)
    # Operands are told apart by identity, but JAX shares one abstract value among equal types.
    operands = [SimpleNamespace(shape=each.shape) for each in job.split(others)[1]]
    padding = fills.Job(job.padding.plan, job.padding.fills(operands), operands)
    layouts = [Layout.dense(each.shape, range(x.ndim), x.dtype.itemsize) for each in (x, result)]
    (section,) = native.sections_of(padding, job.filter, toolkit_of(x).info, *layouts)
    goal = native.Goal.RESULT_WITH_ZERO_TAPS if None in job.nonzero else native.Goal.RESULT
    program = np.array([goal, len(section.code), *section.code], np.int64).tobytes()

    def call(x: Array, *arrays: Array) -> Array:
        kernels, operands = job.split(arrays)
        weights = jnp.concatenate([kernel.ravel() for kernel in kernels])
        run: Any = jax.ffi.ffi_call(_TARGET, result)
        return run(x, weights, *operands, program=program)

    return mlir.lower_fun(call, False)(context, *values)


def _batch(arrays: Sequence[Array], axes: Sequence[Any], *, job: Filtering) -> tuple[Array, int]:
    if any(axis is not None for axis in axes[1:]):
        return jax.vmap(functools.partial(_composed, job), tuple(axes))(*arrays), 0
    x = jnp.moveaxis(arrays[0], axes[0], 0)
    return correlate(
        Filtering(job.padding.batched(x.shape[0]), job.filter.batched(), job.nonzero),
        x,
        *arrays[1:],
    ), 0


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, job: Filtering
) -> tuple[Array, Array]:
    """The engine gives the part of x, and JAX's own operations that of kernels and fills."""
    (x, *arrays), parts = primals, []
    if not isinstance(tangents[0], ad.Zero):
        linear = replace(job, padding=composed.StaticPad(job.padding.plan))
        parts.append(_CORRELATE.bind(tangents[0], *job.split(arrays)[0], job=linear))
    moved = {i: each for i, each in enumerate(tangents[1:]) if not isinstance(each, ad.Zero)}

    def of_moved(changed: dict[int, Array]) -> Array:
        return _composed(job, x, *[changed.get(i, each) for i, each in enumerate(arrays)])

    if moved:
        parts.append(jax.jvp(of_moved, [{i: arrays[i] for i in moved}], [moved])[1])
    return _CORRELATE.bind(*primals, job=job), sum(parts[1:], parts[0])


def _transpose(gradient: Array, x: Any, *arrays: Array, job: Filtering) -> list[Array | None]:
    if not ad.is_undefined_primal(x):
        raise NotImplementedError("correlate is transposed only in x. For the kernel, use jax.vjp")
    gradient, plan, filter = _instantiated(gradient), job.padding.plan, job.filter
    pairs, modes, is_padded = filter.transposed(plan)
    back = composed.StaticPad(make_plan(gradient.shape, pairs, modes, toolkit_of(gradient)))
    passes = [*zip(filter.passes(), job.split(arrays)[0], job.nonzero, strict=True)]
    kernels = [jnp.flip(kernel, range(-len(own.axes), 0)) for own, kernel, _ in passes]
    nonzero = tuple(own.flipped(nonzero) for own, _, nonzero in passes)
    sums = correlate(Filtering(back, filter, nonzero), gradient, *kernels)
    return [
        primitives.adjoint(composed.StaticPad(plan), sums) if is_padded else sums,
        *[None] * len(arrays),
    ]


_CORRELATE.def_impl(primitives.jitted(_CORRELATE))
_CORRELATE.def_abstract_eval(_describe)
mlir.register_lowering(_CORRELATE, _lower)
batching.primitive_batchers[_CORRELATE] = _batch
ad.primitive_jvps[_CORRELATE] = _jvp
ad.primitive_transposes[_CORRELATE] = _transpose
compiled = jax.jit(correlate, static_argnums=0)
