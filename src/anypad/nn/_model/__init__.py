"""One account of what a model does to its axes.

The table has a rule for each of PyTorch's operations, which returns an item for each axis of each
operand. A trace runs a copy of a model, and keeps those items in a graph. Everything else reads the
graph, and names no operation: `places` finds the spatial axes, and `footprints` their reach.
"""

from anypad.nn._model import borders, operations, statistics

__all__ = ["borders", "operations", "statistics"]  # They fill the table.
