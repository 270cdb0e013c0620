"""Runs a copy of a model, and follows each axis of its input. The audit and tiling build on it."""
