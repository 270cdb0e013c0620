"""A pad and its adjoint as JAX primitives, so that a jitted program can call the native engine.

Only when a program is lowered is it known whether it is for export, or for several devices. So a
primitive chooses then: a call of the native engine, or else the operations of `composed`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anypad import _native, _settings
from anypad._backends.jax import composed, private
from anypad._backends.jax.composed import StaticPad
from anypad._backends.jax.toolkit import toolkit_of
from anypad._engines.native.whole import dense_program
from anypad._types import Array

# Compiled programs may be stored, so change this name whenever the native program format changes.
_TARGET = "anypad_program_1"
# XLA fuses a smaller job into what follows it, which saves more than our kernels do.
MIN_CELLS = 1 << 15

_PAD, _ADJOINT = Primitive("anypad_pad"), Primitive("anypad_pad_adjoint")


def pad(job: StaticPad, x: Array, *operands: Array) -> Array:
    """Pads, through the primitive where the native engine might run.

    The primitive is linear in all its arrays, but can be differentiated only if it has no fills.
    """
    if not _may_be_native(job, x, operands):
        return composed.pad(job, x, *operands)
    return _PAD.bind(x, *map(toolkit_of(x).as_array, operands), job=job)


def adjoint(job: StaticPad, y: Array, *factors: Array) -> Array:
    if not _may_be_native(job, y, ()):
        return composed.adjoint(job, y, *factors)
    return _ADJOINT.bind(y, job=job)


def _may_be_native(job: StaticPad, x: Array, operands: Sequence[Array]) -> bool:
    return (
        job.plan.has_real_weights  # Only then are the pad and the adjoint transposes.
        and not (job.plan.only_fills and len(operands) <= 1)  # XLA's own pad is as fast.
        and not any(axis.is_symbolic for axis in job.plan.axes)
        and toolkit_of(x).info.bits not in range(1, 8)  # XLA packs types of less than a byte.
        and toolkit_of(x).info.kind != "other"
        and may_call_engine(x, operands)
        and has_target(_TARGET, _native.xla_handler)
    )


def may_call_engine(x: Array, operands: Sequence[Array]) -> bool:
    varying = private.varying_axes(jax.typeof(x))
    return (
        _settings.engine != "portable"
        and jax.default_backend() == "cpu"
        and not any(any(jax.typeof(array).sharding.spec) for array in (x, *operands))
        and all(private.varying_axes(jax.typeof(each)) <= varying for each in operands)
    )


@functools.cache
def has_target(name: str, handler: Callable[[], object]) -> bool:
    """Registers a native handler. False if XLA no longer supports its interface version."""
    try:
        jax.ffi.register_ffi_target(name, handler(), platform="cpu")
    except jax.errors.JaxRuntimeError:
        return False
    return True


def jitted(primitive: Primitive) -> Callable[..., Array]:
    """How a primitive is evaluated outside `jit`: as a program of its own."""

    @functools.partial(jax.jit, static_argnames="job")
    def compiled(*arrays: Array, job: Any) -> Array:
        return primitive.bind(*arrays, job=job)

    def run(*arrays: Array, job: Any) -> Array:
        with jax.disable_jit(False):
            return compiled(*arrays, job=job)

    return run


def _define(primitive: Primitive, portable: Callable[..., Array], *, is_adjoint: bool) -> None:
    """Registers a primitive's rules: evaluation, shapes, lowering, batching and gradients."""
    own, transpose = (adjoint, pad) if is_adjoint else (pad, adjoint)

    def describe(x: Any, *operands: Any, job: StaticPad) -> Any:
        shape = job.plan.shape if is_adjoint else job.plan.padded_shape
        return x.update(shape=shape, weak_type=x.weak_type and not operands)

    def batch(arrays: Sequence[Array], axes: Sequence[Any], *, job: StaticPad) -> tuple[Array, int]:
        if any(axis is not None for axis in axes[1:]):
            return jax.vmap(functools.partial(portable, job), tuple(axes))(*arrays), 0
        x = jnp.moveaxis(arrays[0], axes[0], 0)
        return own(job.batched(x.shape[0]), x, *arrays[1:]), 0

    def lower(context: Any, *values: Any, job: StaticPad) -> Any:
        x, *operands = context.avals_in
        program = None
        if math.prod(job.plan.padded_shape) >= MIN_CELLS and private.runs_whole_on_cpu(context):
            kit, size = toolkit_of(x), x.dtype.itemsize
            # Fills are told apart by identity, but JAX shares one abstract value among equal types.
            # So make a stand-in for each.
            fills = [SimpleNamespace(shape=operand.shape) for operand in operands]
            action, given = ("pad_adjoint", {}) if is_adjoint else ("pad", job.fills(fills))
            program = dense_program(action, job.plan, given, fills, kit, size)
        if program is None:
            return mlir.lower_fun(functools.partial(portable, job), False)(context, *values)
        return jax.ffi.ffi_lowering(_TARGET)(context, *values, program=program)

    primitive.def_impl(jitted(primitive))
    primitive.def_abstract_eval(describe)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    ad.deflinear2(primitive, lambda cotangent, _, *, job: [transpose(job, cotangent)])
    jet.deflinear(primitive)


_define(_PAD, composed.pad, is_adjoint=False)
_define(_ADJOINT, composed.adjoint, is_adjoint=True)
