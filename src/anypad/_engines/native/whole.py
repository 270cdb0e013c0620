"""Jobs that the native engine does alone, as one program, made from the arrays' layouts."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from anypad._engines.base import actions_of, memory_of
from anypad._engines.native.engine import NativeSteps
from anypad._engines.native.programs import encode
from anypad._layout import Layout
from anypad._spec.fills import Fills
from anypad._spec.plan import Plan
from anypad._steps.kinds import X, Y
from anypad._steps.spheres import spheres_of
from anypad._toolkit import Toolkit
from anypad._types import Shape


def program_of(
    action: str,
    plan: Plan,
    fills: Fills,
    operands: Sequence[Any],
    kit: Toolkit,
    layouts: Sequence[Layout],
) -> tuple[list[int], bytes] | None:
    """A whole job as a native program, or None if the engine does not take every step.

    `layouts` has the layouts of x, y and each operand.
    """
    spheres = spheres_of(plan)
    if spheres is not None:
        plan, layouts = spheres.plan, [*map(spheres.layout, layouts)]
        views = [SimpleNamespace(shape=layout.shape) for layout in layouts[2:]]
        fills, operands = spheres.fills(fills, operands, views), views
    itemsize = layouts[X].itemsize
    engine = NativeSteps(kit.info, itemsize)
    actions = actions_of(action, plan, fills, operands, kit, engine, layouts[Y].strides)
    if actions is None or not all(map(engine.takes, actions)):
        return None
    result = layouts[X if action == "pad_adjoint" else Y]
    memory = memory_of(actions, [layout.strides for layout in layouts], result)
    code, constants, walls = encode(actions, memory, kit.info, itemsize, len(layouts))
    return None if walls else (code, constants)


def dense_program(
    action: str, plan: Plan, fills: Fills, operands: Sequence[Any], kit: Toolkit, itemsize: int
) -> bytes | None:
    """`program_of` for dense arrays in C order, as the bytes that csrc/xla.h describes."""
    shapes: list[Shape] = [plan.shape, plan.padded_shape, *[fill.shape for fill in operands]]
    layouts = [Layout.dense(shape, range(len(shape)), itemsize) for shape in shapes]
    found = program_of(action, plan, fills, operands, kit, layouts)
    if found is None:
        return None
    code, constants = found
    result = X if action == "pad_adjoint" else Y
    return np.array([result, len(code), *code], np.int64).tobytes() + constants
