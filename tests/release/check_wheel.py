"""Checks an installed package with NumPy alone, and prints where it is."""

import importlib.metadata
from pathlib import Path

import numpy as np

import anypad
from anypad.compat import numpy_pad

x = np.random.default_rng(0).random((64, 33, 35), "float32")
for mode in ("constant", "reflect", "wrap"):
    y = anypad.pad(x, (2, 1), mode)
    assert np.array_equal(y, np.pad(x, (2, 1), mode))
    assert np.array_equal(y, numpy_pad(x, (2, 1), mode))
    assert np.isclose(np.vdot(y, y), np.vdot(x, anypad.pad_adjoint(y, (2, 1), mode)), rtol=1e-3)
assert anypad.__version__ == importlib.metadata.version("anypad")
assert Path(anypad.__file__).with_name("py.typed").exists()
print(Path(anypad.__file__).parent)
