"""xarray's labelled arrays."""
