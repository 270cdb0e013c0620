"""Pad arrays with any boundary on any side of any axis, with exact gradients.

`pad` adds cells by width, `pad_to` up to a size, and `pad_batch` to a common shape. `fill_halo`
refreshes a solver's ghost cells in place, `window` reads a box that may cross the edge, `correlate`
filters with no padded copy, and `map_overlap` runs a stencil on chunks or shards. `anypad.nn` has
PyTorch layers, converts a model, and runs one in tiles, in a batch or in a stream. `anypad.audit`
reports what padding does to a network.
"""

import importlib as _importlib
import typing as _typing

from anypad import _migrations
from anypad._api.convolution_sizes import conv_output_size, conv_padding
from anypad._api.correlate import correlate
from anypad._api.matrices import correlate_matrix, pad_matrix
from anypad._api.overlap import map_overlap
from anypad._api.pad_batch import pad_batch
from anypad._api.pad_to import pad_to
from anypad._api.padding import (
    fill_halo,
    pad,
    pad_adjoint,
    pad_with_circular,
    pad_with_constant,
    pad_with_reflection,
    pad_with_replication,
    unpad,
)
from anypad._api.windows import window
from anypad._settings import get_num_threads, set_num_threads
from anypad._spec.modes.copying import Constant
from anypad._spec.modes.faces import CubedSphere, Faces
from anypad._spec.modes.healpix import HEALPix
from anypad._spec.modes.names import Sides
from anypad._spec.modes.pole import NorthFold, Pole
from anypad._spec.modes.pytrees import register as _register_pytrees
from anypad._spec.modes.reductions import LinearRamp, Statistic
from anypad._spec.modes.scaled import Circular, Reflect, Symmetric
from anypad._spec.modes.walls import Dirichlet, Neumann, Robin
from anypad._spec.modes.weighted import Extrapolate, Linear
from anypad._version import __version__ as __version__

__all__ = [
    "Circular",
    "Constant",
    "CubedSphere",
    "Dirichlet",
    "Extrapolate",
    "Faces",
    "HEALPix",
    "Linear",
    "LinearRamp",
    "Neumann",
    "NorthFold",
    "Pole",
    "Reflect",
    "Robin",
    "Sides",
    "Statistic",
    "Symmetric",
    "conv_output_size",
    "conv_padding",
    "correlate",
    "correlate_matrix",
    "fill_halo",
    "get_num_threads",
    "map_overlap",
    "pad",
    "pad_adjoint",
    "pad_batch",
    "pad_matrix",
    "pad_to",
    "pad_with_circular",
    "pad_with_constant",
    "pad_with_reflection",
    "pad_with_replication",
    "set_num_threads",
    "unpad",
    "window",
]

# These load on first use, since two of them import PyTorch.
_SUBMODULES = "audit", "compat", "nn"

if _typing.TYPE_CHECKING:
    from anypad import audit as audit
    from anypad import compat as compat
    from anypad import nn as nn
else:

    def __getattr__(name: str) -> object:
        if name not in _SUBMODULES:
            raise AttributeError(f"module 'anypad' has no attribute {name!r}")
        try:
            return _importlib.import_module(f"anypad.{name}")
        except ModuleNotFoundError as error:  # `help` and `hasattr` expect only AttributeError.
            extra = "audit" if name == "audit" else "torch"
            raise AttributeError(
                f'anypad.{name} needs {error.name}: pip install "anypad[{extra}]"'
            ) from error

    def __dir__() -> list[str]:
        return sorted({*globals(), *_SUBMODULES})


_migrations.keep_old_names(__name__)
_register_pytrees()
