"""Functions for `map_overlap` that read every cell of their halo, in any library."""

from typing import NamedTuple


class Smear(NamedTuple):
    """A weighted sum of each whole window. It drops the halo."""

    widths: list

    def __call__(self, block):
        for axis, (before, after) in enumerate(self.widths):
            size = block.shape[axis] - before - after
            parts = [
                block[(*[slice(None)] * axis, slice(start, start + size), ...)] * (start + axis + 1)
                for start in range(before + after + 1)
            ]
            block = sum(parts[1:], parts[0])
        return block


def laplacian(u):
    return u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
