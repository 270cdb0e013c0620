"""The engines, which carry out plans."""
