"""The public functions, and the caches that make their calls quick."""
