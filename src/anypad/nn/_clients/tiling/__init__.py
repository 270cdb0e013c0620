"""Runs a model tile by tile, with the result that it gives on the whole input.

The model itself runs on each tile with its halo. A tile starts on a multiple of the total stride,
and its length leaves the same remainder as the input's. So every layer, however it pads or rounds,
has the same windows in the tile as in the whole. Three kinds of call need more than a halo, and are
replaced: statistics over space, resizes whose samples drift, and modules that run whole.
"""
