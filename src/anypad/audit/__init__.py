"""What padding does to a PyTorch network."""

from anypad.audit._audit import audit, find_seam
from anypad.audit._layers import Layer as Layer
from anypad.audit._report import Report as Report

__all__ = ["audit", "find_seam"]
