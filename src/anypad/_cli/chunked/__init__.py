"""Zarr and NetCDF, which are padded block by block and may be larger than memory."""
