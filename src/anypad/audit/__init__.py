"""What padding does to a PyTorch network."""

from anypad.audit._audit import audit
from anypad.audit._layers import Layer as Layer
from anypad.audit._report import Report as Report
from anypad.audit._seams import find_seam

__all__ = ["audit", "find_seam"]
