"""The steps of a call on a NumPy array as text, for people who read or change the core."""

import numpy as np

from anypad._api import requests
from anypad._backends.numpy.backend import NUMPY
from anypad._backends.once import fills_of
from anypad._engines.base import actions_of
from anypad._spec.fills import distinct_fills
from anypad._spec.modes.names import Modes
from anypad._steps.printing import format_steps
from anypad._types import Widths


def steps_of(x: np.ndarray, widths: Widths, mode: Modes, *, adjoint: bool = False) -> str:
    """What `pad`, or `pad_adjoint`, hands to the engine."""
    kit, engine = NUMPY.toolkit(x), NUMPY.engine(x)
    read = requests.read_adjoint if adjoint else requests.read_pad
    request = read(requests.Subject(x.shape, NUMPY.dimensions(x), kit), (widths, mode, None, None))
    plan = requests.plan_of(request, kit)
    fills = fills_of(NUMPY, x, plan, request.modes, kit)
    operands = distinct_fills(fills)
    actions = actions_of(request.action, plan, fills, operands, kit, engine, x.strides)
    if actions is None:
        return steps_of(kit.for_sums(x), widths, mode, adjoint=True)
    return format_steps(actions)
