"""A pad and its adjoint as JAX primitives, so that a jitted program can call the native engine.

Only when a program is lowered is it known whether it is for export, or for several devices. So a
primitive chooses then: a call of the native engine, or else the operations of `composed`.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anypad import _native, _settings
from anypad._backends.jax import composed, private
from anypad._backends.jax.composed import StaticPad, toolkit_of
from anypad._engines.native.engine import dense_program
from anypad._types import Array, Shape

# Compiled programs may be stored, so change this name whenever the native program format changes.
_TARGET = "anypad_program_1"
# XLA fuses a smaller job into what follows it, which saves more than our kernels do.
MIN_CELLS = 1 << 15

_PAD, _ADJOINT = Primitive("anypad_pad"), Primitive("anypad_pad_adjoint")


@dataclass(frozen=True, eq=False)
class AbstractOperand:
    """Stands for an operand while a primitive is lowered.

    Operands are told apart by identity, but JAX shares one abstract value among equal types.
    """

    shape: Shape


def pad(static: StaticPad, x: Array, *operands: Array) -> Array:
    """Pads, through the primitive where the native engine might run.

    The primitive is linear in all its arrays, but can be differentiated only if it has no fills.
    """
    if not _may_be_native(static, x, operands):
        return composed.pad(static, x, *operands)
    return _PAD.bind(x, *map(toolkit_of(x).as_array, operands), static=static)


def adjoint(static: StaticPad, y: Array, *factors: Array) -> Array:
    if not _may_be_native(static, y, ()):
        return composed.adjoint(static, y, *factors)
    return _ADJOINT.bind(y, static=static)


def _may_be_native(static: StaticPad, x: Array, operands: Sequence[Array]) -> bool:
    dtype = toolkit_of(x).info
    return (
        static.plan.has_real_weights  # Only then are the pad and the adjoint transposes.
        and not (static.plan.only_fills and len(operands) <= 1)  # XLA's own pad is as fast.
        and not any(axis.is_symbolic for axis in static.plan.axes)
        and not 0 < dtype.bits < 8  # XLA packs types of less than a byte.
        and dtype.kind != "other"
        and may_call_engine(x, operands)
        and has_target(_TARGET, _native.xla_handler)
    )


def may_call_engine(x: Array, operands: Sequence[Array]) -> bool:
    """False where it is known already, while tracing, that the native engine cannot be called."""
    varying = private.varying_axes(x)
    return (
        _settings.engine != "portable"
        and jax.default_backend() == "cpu"
        and not any(any(jax.typeof(array).sharding.spec) for array in (x, *operands))
        and all(private.varying_axes(each) <= varying for each in operands)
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

    @functools.partial(jax.jit, static_argnames="static")
    def compiled(*arrays: Array, static: Hashable) -> Array:
        return primitive.bind(*arrays, static=static)

    def run(*arrays: Array, static: Hashable) -> Array:
        with jax.disable_jit(False):
            return compiled(*arrays, static=static)

    return run


def shaped(values: Sequence[object]) -> list[ShapedArray]:
    """The abstract values of a lowering, which for our primitives are all of arrays."""
    return [value for value in values if isinstance(value, ShapedArray)]


def _define(primitive: Primitive, portable: Callable[..., Array], *, is_adjoint: bool) -> None:
    """Registers a primitive's rules: evaluation, shapes, lowering, batching and gradients."""
    own, transpose = (adjoint, pad) if is_adjoint else (pad, adjoint)

    def describe(x: ShapedArray, *operands: ShapedArray, static: StaticPad) -> ShapedArray:
        shape = static.plan.shape if is_adjoint else static.plan.padded_shape
        return x.update(shape=shape, weak_type=x.weak_type and not operands)  # type: ignore[no-any-return]

    def batch(
        arrays: Sequence[Array], axes: Sequence[int | None], *, static: StaticPad
    ) -> tuple[Array, int]:
        (x, *operands), (axis, *operand_axes) = arrays, axes
        if axis is None or any(each is not None for each in operand_axes):
            return jax.vmap(functools.partial(portable, static), tuple(axes))(*arrays), 0
        x = jnp.moveaxis(x, axis, 0)
        return own(static.batched(x.shape[0]), x, *operands), 0

    def lower(context: mlir.LoweringRuleContext, *values: object, static: StaticPad) -> Any:
        x, *operands = shaped(context.avals_in)
        program = None
        if math.prod(static.plan.padded_shape) >= MIN_CELLS and private.runs_whole_on_cpu(context):
            fills = [AbstractOperand(operand.shape) for operand in operands]
            action, given = ("pad_adjoint", {}) if is_adjoint else ("pad", static.fills(fills))
            program = dense_program(
                action, static.plan, given, fills, toolkit_of(x), x.dtype.itemsize
            )
        if program is None:
            return mlir.lower_fun(functools.partial(portable, static), multiple_results=False)(
                context, *values
            )
        return jax.ffi.ffi_lowering(_TARGET)(context, *values, program=program)

    primitive.def_impl(jitted(primitive))
    primitive.def_abstract_eval(describe)
    mlir.register_lowering(primitive, lower)
    batching.primitive_batchers[primitive] = batch
    ad.deflinear2(primitive, lambda cotangent, _, *, static: [transpose(static, cotangent)])
    jet.deflinear(primitive)


_define(_PAD, composed.pad, is_adjoint=False)
_define(_ADJOINT, composed.adjoint, is_adjoint=True)
