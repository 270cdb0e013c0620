"""Small networks that do what real ones do, and the measure of a seam."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves


class Net(nn.Module):
    """A function of the input and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x, *args, **kwargs):
        return self.function(x, *self.layers, *args, **kwargs)


class UNet(nn.Module):
    """Two levels. `up` says how a level comes back, and a skip is matched by padding."""

    def __init__(self, rank, up="transposed", norm=None, **options):
        super().__init__()
        conv, transposed = (getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose"))

        def block(given, made, dilation=1):
            first = conv(given, made, 3, padding=dilation, dilation=dilation, **options)
            return nn.Sequential(first, nn.Identity() if norm is None else norm(made), nn.Tanh())

        self.rank, self.up = rank, up
        self.down = nn.ModuleList([block(2, 4), block(4, 4), block(4, 4, dilation=2)])
        self.pools = nn.ModuleList(
            [getattr(nn, f"MaxPool{rank}d")(2), conv(4, 4, 3, 2, 1, **options)]
        )
        self.rises = nn.ModuleList([transposed(4, 4, 4, 2, 1), transposed(4, 4, 2, 2)])
        self.joins = nn.ModuleList([block(8, 4), block(8, 4)])
        self.head = conv(4, 3, 1)

    def rise(self, x, level, size):
        linear = ("linear", "bilinear", "trilinear")[self.rank - 1]
        if self.up == "transposed":
            return self.rises[level](x)
        if self.up == "to size":
            return F.interpolate(x, size, mode=linear)
        if self.up == "nearest to size":
            return F.interpolate(x, size)
        if self.up == "corners":
            return F.interpolate(x, scale_factor=2, mode=linear, align_corners=True)
        return F.interpolate(x, scale_factor=2, mode=linear if self.up == "linear" else self.up)

    def forward(self, x):
        skips = [self.down[0](x)]
        for pool, block in zip(self.pools, self.down[1:], strict=True):
            skips.append(block(pool(skips[-1])))
        x = skips.pop()
        for level, join in enumerate(self.joins):
            skip = skips.pop()
            x = self.rise(x, level, skip.shape[2:])
            lacking = [a - b for a, b in zip(skip.shape[2:], x.shape[2:], strict=True)]
            if any(lacking):
                x = F.pad(x, [width for n in lacking[::-1] for width in (n // 2, n - n // 2)])
            x = join(torch.cat([skip, x], 1))
        return self.head(x)


def noise(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def in_the_middle(function, x, axes=None, repeats=3):
    """What a function gives far from any border, on an input that repeats."""
    axes = range(2, x.ndim) if axes is None else axes
    y = function(x.tile([repeats if a in axes or a - x.ndim in axes else 1 for a in range(x.ndim)]))
    for axis, length in [(axis, function(x).shape[axis]) for axis in axes]:
        y = y.narrow(axis, repeats // 2 * (y.shape[axis] - length) // (repeats - 1), length)
    return y


@torch.no_grad()
def seam(run, x, shift, axis=-1):
    """Between rolling the output and rolling the input, over the largest output."""
    y, moved = (tree_leaves(run(each))[0] for each in (x, x.roll(shift, axis)))
    cells = shift * y.shape[axis] // x.shape[axis]
    return ((y.roll(cells, axis) - moved).abs().max() / y.abs().max()).item()
