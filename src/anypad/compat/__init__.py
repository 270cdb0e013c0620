"""Drop-ins for `numpy.pad` and `torch.nn.functional.pad`. Their quirks live here alone."""

from anypad.compat._numpy import numpy_pad
from anypad.compat._torch import torch_pad

__all__ = ["numpy_pad", "torch_pad"]
