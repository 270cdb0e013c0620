"""Whole jobs on dense arrays in C order, as the bytes that csrc/xla.h describes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anypad._engines.base import memory_of
from anypad._engines.native.engine import NativeSteps
from anypad._engines.native.programs import encode
from anypad._layout import Layout
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._steps.adjoint import adjoint_actions
from anypad._steps.kinds import Action, X, Y
from anypad._steps.schedule import schedule
from anypad._toolkit import Toolkit
from anypad._types import Shape


def pad_program(
    plan: Plan, fills: Fills, operands: Sequence[Any], kit: Toolkit, itemsize: int
) -> bytes | None:
    """None if the native engine does not take every step. Only the fills' shapes are read."""
    steps = schedule(plan, fills, operands, fuses=NativeSteps.fuses)
    shapes = [plan.shape, plan.padded_shape, *[fill.shape for fill in operands]]
    return _program(steps, shapes, Y, NativeSteps(kit.info, itemsize))


def adjoint_program(plan: Plan, kit: Toolkit, itemsize: int) -> bytes | None:
    engine = NativeSteps(kit.info, itemsize)
    actions = adjoint_actions(plan, kit, engine, _layout(plan.padded_shape, itemsize).strides)
    return (
        None if actions is None else _program(actions, [plan.shape, plan.padded_shape], X, engine)
    )


def _layout(shape: Shape, itemsize: int) -> Layout:
    return Layout.dense(shape, range(len(shape)), itemsize)


def _program(
    actions: Sequence[Action], shapes: Sequence[Shape], result: int, engine: NativeSteps
) -> bytes | None:
    if not all(map(engine.takes, actions)):
        return None
    layouts = [_layout(shape, engine.itemsize) for shape in shapes]
    memory = memory_of(actions, [layout.strides for layout in layouts], layouts[result])
    code, constants = encode(actions, memory, engine.dtype, engine.itemsize, len(layouts))
    return np.array([result, len(code), *code], np.int64).tobytes() + constants
