"""The engine for CUDA tensors."""
