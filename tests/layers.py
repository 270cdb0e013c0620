"""Strategies and builders for the tests of convolutions and pools."""

import torch
from hypothesis import strategies as st

import anypad.nn

RULES = ["valid", "same", "same_lower", "centered", "causal", "full"]
PADDINGS = st.sampled_from(RULES) | st.integers(0, 2) | st.tuples(*[st.integers(0, 4)] * 2)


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


def layer_of(kind, rank, *arguments, library=anypad.nn, **options):
    return getattr(library, f"{kind}{rank}d")(*arguments, **options).double()


def noise(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()
