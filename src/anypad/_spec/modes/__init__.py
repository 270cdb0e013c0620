"""The boundaries, each defined once."""
