"""PyTorch's layers with any boundary.

The classes are in `pads`, `conv` and `pools`, over `base`. Each states its work as a `Call`
(`sliding`), which `convolving`, `folding`, `pooling` or `resizing` carries out. A converted model's
functions come down to the same calls.
"""
