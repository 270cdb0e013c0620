"""Images, maps and stacks of planes, which are decoded whole.

`images.py` leads. It sends a map to `geotiff_files.py`. Any other image is read as a `Picture` by
`pillow_files.py` or `tiff_files.py`, padded by `picture.py`, and written by one of those two. Each
of the other modules knows one kind of metadata, and moves the places that it records.
"""
