"""What padding does to a PyTorch network."""

from anypad.audit._audit import audit

__all__ = ["audit"]
