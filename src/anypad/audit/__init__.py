"""What padding does to a PyTorch network."""

from anypad import _pickles
from anypad.audit._audit import audit
from anypad.audit._layers import Layer
from anypad.audit._report import Report
from anypad.audit._seams import find_seam

__all__ = ["audit", "find_seam"]

_pickles.publish(__name__, Layer, Report)
