"""Pad arrays with any boundary on any side of any axis, with exact gradients."""

from anypad._functional import (
    fill_halo,
    pad,
    pad_adjoint,
    pad_with_circular,
    pad_with_constant,
    pad_with_reflection,
    pad_with_replication,
    unpad,
)
from anypad._modes.copying import Constant
from anypad._modes.names import Sides
from anypad._modes.pole import Pole
from anypad._modes.reductions import LinearRamp, Statistic
from anypad._modes.weighted import Dirichlet, Neumann
from anypad._rules import conv_output_size, conv_padding
from anypad._settings import get_num_threads, set_num_threads
from anypad._sizes import pad_batch, pad_to

__all__ = [
    "Constant",
    "Dirichlet",
    "LinearRamp",
    "Neumann",
    "Pole",
    "Sides",
    "Statistic",
    "conv_output_size",
    "conv_padding",
    "fill_halo",
    "get_num_threads",
    "pad",
    "pad_adjoint",
    "pad_batch",
    "pad_to",
    "pad_with_circular",
    "pad_with_constant",
    "pad_with_reflection",
    "pad_with_replication",
    "set_num_threads",
    "unpad",
]

# Pickles name a class by its module. The public one lets the private ones move.
for _public in (Constant, Dirichlet, LinearRamp, Neumann, Pole, Sides, Statistic):
    _public.__module__ = __name__
