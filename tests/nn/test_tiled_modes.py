"""run_tiled on layers whose modes act on the output, or stop short of a window."""

import pytest
import torch
from effort import examples
from hypothesis import given
from hypothesis import strategies as st
from layers import layer_of, noise
from torch.testing import assert_close

from anypad import Dirichlet, Sides, Statistic, nn

FOLDING = ["reflect", "symmetric", "replicate", "extrapolate", Dirichlet(0), Statistic("mean", 5)]
PADDINGS = st.sampled_from(["same", "centered"]) | st.lists(
    st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=1
)


@examples(1.5)
@given(
    st.tuples(st.integers(1, 4), st.integers(1, 3), PADDINGS),
    st.integers(1, 2),
    st.tuples(*[st.sampled_from([*FOLDING, "zeros"])] * 2),
    st.integers(2, 9),
)
def test_a_transposed_convolution_folds_only_at_the_true_border(window, dilation, sides, tile):
    options = {"dilation": dilation, "padding_mode": Sides(*sides)}
    layer, x = layer_of("ConvTranspose", 1, 1, 1, *window, **options).eval(), noise(1, 1, 41)
    assert_close(nn.run_tiled(layer, x, tile), layer(x))


def test_one_that_folds_onto_the_whole_axis_is_refused():
    layer = nn.ConvTranspose1d(1, 1, 3, 1, [(2, 0)], padding_mode="mean").eval()
    with pytest.raises(ValueError, match="statistic of the whole axis"):
        nn.run_tiled(layer, torch.ones(1, 1, 40), 8)


@pytest.mark.parametrize("kind", [nn.MaxPool1d, nn.AvgPool1d])
def test_the_overhang_of_ceil_mode_does_not_wrap(kind):
    x, options = torch.arange(24, 0.0, -1)[None, None], {"ceil_mode": True, "padding_mode": "wrap"}
    unpadded = kind(3, 2, 0, **options).eval()
    assert_close(nn.run_tiled(unpadded, x, 4), unpadded(x))
    with pytest.raises(ValueError, match="the last window of"):
        nn.run_tiled(kind(3, 2, 1, **options).eval(), x, 4)
