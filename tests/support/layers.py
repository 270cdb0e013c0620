"""Strategies and builders for the tests of convolutions and pools."""

import torch
from hypothesis import strategies as st

import anypad
from anypad import Circular, Dirichlet, Neumann, Pole, Robin, Sides, Symmetric, nn

RULES = ["valid", "same", "same_lower", "centered", "causal", "full"]
PADDINGS = st.sampled_from(RULES) | st.integers(0, 2) | st.tuples(*[st.integers(0, 4)] * 2)


class Functions(torch.nn.Module):
    def forward(self, x):
        x = anypad.pad(x, {-1: (9, 2), -2: (-1, 1)}, {-1: "reflect", -2: "linear_ramp"})
        return anypad.pad_adjoint(x, 1, "symmetric", axes=(2, 3))


LAYERS = {
    "functions": Functions,
    "flat pads": lambda: torch.nn.Sequential(nn.CircularPad2d((1, 2, 0, 1)), nn.ZeroPad1d(1)),
    "walls": lambda: nn.Pad(
        2, [Sides(Dirichlet(torch.ones(1, 2, 1, 1)), Neumann(0.5)), "antireflect"], axes=(-2, -1)
    ),
    "slip and Bloch": lambda: nn.Pad(
        2,
        {
            -2: Symmetric(torch.tensor([[[1.0]], [[-1.0]]])),
            -1: Sides(Circular(-1, 2), Robin(1, 2, 3)),
        },
        axes=(-2, -1),
    ),
    "globe": lambda: nn.Conv2d(2, 2, 3, padding=1, padding_mode=[Pole(-1), "circular"]),
    "strided same": lambda: nn.Conv2d(2, 2, 4, 2, "same", padding_mode=("zeros", "circular")),
    "strided zeros": lambda: nn.Conv2d(2, 2, 3, 2, "same"),
    "partial": lambda: nn.Conv2d(2, 2, 3, 1, "causal", padding_mode="partial"),
    "transposed": lambda: nn.ConvTranspose2d(2, 2, 3, 2, "same", padding_mode=("reflect", "wrap")),
    "max": lambda: nn.MaxPool2d(3, 2, "same", padding_mode=(None, "circular")),
    "average": lambda: nn.AvgPool2d(3, 1, "causal", False, False, padding_mode=(None, "edge")),
}


@st.composite
def geometries(draw, paddings=PADDINGS):
    """Spatial sizes that hold a whole kernel, and a layer's options."""
    rank = draw(st.integers(1, 3))
    limits = {"kernel_size": 4, "stride": 3, "dilation": 2}
    options = {
        name: [draw(st.integers(1, top)) for _ in range(rank)] for name, top in limits.items()
    }
    options["padding"] = [draw(paddings) for _ in range(rank)]
    spans = [d * (k - 1) for k, d in zip(options["kernel_size"], options["dilation"], strict=True)]
    return [max(span + 1, 5) + draw(st.integers(0, 3)) for span in spans], options


def layer_of(kind, rank, *arguments, library=nn, **options):
    return getattr(library, f"{kind}{rank}d")(*arguments, **options).double()


def noise(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()
