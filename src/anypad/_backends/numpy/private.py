"""The one private name of NumPy's that anypad uses. Every extension module loads it so."""

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

C_API: object = _multiarray_umath._ARRAY_API
