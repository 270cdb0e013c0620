"""convert changes a model's boundary and nothing else."""

import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anypad.nn
from anypad import Constant, Pole
from anypad.nn import convert

MODES = ["zeros", "partial", "reflect", "circular", ("zeros", "circular"), [Pole(-1), "wrap"], 0.5]


def encoder_decoder():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding="same"),
        nn.MaxPool2d(3, 2, 1),
        nn.ReflectionPad2d((1, 2, 1, 1)),
        nn.Conv2d(4, 4, (3, 4)),
        anypad.nn.Pad(1, value=3.0, axes=(2, 3)),
        nn.AvgPool2d(3, 1),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1),
        nn.Tanh(),
        anypad.nn.ConvTranspose2d(4, 1, 4, 2, 1, padding_mode=("symmetric", "circular")),
    )


@pytest.mark.network
def test_a_pretrained_network_follows_a_roll(resnet):
    x = torch.randn(1, 3, 96, 128, generator=torch.Generator().manual_seed(0))

    @torch.no_grad()
    def mismatch(model):
        features = model(x).last_hidden_state
        rolled = model(x.roll(32, -1)).last_hidden_state
        return (rolled - features.roll(1, -1)).abs().max() / features.abs().max()

    assert mismatch(resnet) > 0.1
    assert mismatch(convert(copy.deepcopy(resnet), ("zeros", "circular"))) < 1e-4


def test_an_encoder_decoder_tiles_with_no_seam():
    model, x = convert(encoder_decoder(), "circular"), torch.rand(1, 1, 12, 16)
    assert_close(model(x.tile(2, 2)), model(x).tile(2, 2))


@pytest.mark.filterwarnings("ignore:.*transposed")
@pytest.mark.parametrize("last", MODES, ids=str)
def test_only_the_last_conversion_counts(last):
    x = torch.rand(1, 1, 12, 16)
    once = convert(encoder_decoder(), last)(x)
    assert once.shape == encoder_decoder()(x).shape
    for first in MODES:
        twice = convert(convert(encoder_decoder(), first), last)
        assert torch.equal(pickle.loads(pickle.dumps(twice))(x), once)


def test_parameters_hooks_and_keys_stay():
    model, calls = encoder_decoder(), []
    nn.utils.parametrizations.weight_norm(model[3])
    handle = model[0].register_forward_hook(lambda *_: calls.append("hook"))
    before = list(model), list(map(id, model.parameters())), list(model.state_dict())
    fill = Constant(torch.tensor(2.0))
    assert convert(model, (fill, "circular")) is model
    assert before == (list(model), list(map(id, model.parameters())), list(model.state_dict()))
    assert isinstance(model[3], anypad.nn.Conv2d)
    model.double()(torch.rand(1, 1, 8, 8, dtype=torch.float64))
    handle.remove()
    model(torch.rand(1, 1, 8, 8, dtype=torch.float64))
    assert calls == ["hook"]


@pytest.mark.parametrize("mode", ["zeros", "partial"])
def test_pools_keep_pytorchs_behaviour_on_zeros(mode):
    x = -torch.rand(1, 1, 5, 5)
    for pool in (nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1, count_include_pad=False)):
        assert torch.equal(convert(copy.deepcopy(pool), mode)(x), pool(x))


def test_each_layer_that_is_left_gets_a_warning():
    class Custom(nn.Conv2d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, (1, 0)))

    left = {
        "custom": Custom(1, 1, 3, padding=1),
        "signal": nn.Conv1d(1, 1, 3, padding=1),
        "transposed": nn.ConvTranspose2d(1, 1, 3, padding=1),
        "indices": nn.MaxPool2d(3, padding=1, return_indices=True),
        "unfold": nn.Unfold(3, padding=1),
        "volume": nn.ZeroPad3d(1),
        "learned": anypad.nn.Pad(1, value=nn.Parameter(torch.ones(()))),
    }
    model = nn.ModuleDict(left | {"pointwise": nn.Conv1d(1, 1, 1), "linear": nn.Linear(1, 1)})
    before = repr(model)
    with pytest.warns(UserWarning) as caught:
        convert(model, ("mean", "reflect"))
    assert [str(warning.message).split()[0] for warning in caught] == list(left)
    assert repr(model) == before


@pytest.mark.parametrize(
    "mode", ["round", (1, 2), "reflect", Constant(nn.Parameter(torch.ones(())))]
)
def test_a_failure_leaves_the_model_as_it_was(mode):
    model = encoder_decoder()
    with warnings.catch_warnings(action="error"), pytest.raises((ValueError, UserWarning)):
        convert(model, mode)
    assert repr(model) == repr(encoder_decoder())


def test_zeros_leave_a_pad_of_minus_infinity():
    model = torch.nn.Sequential(torch.nn.ConstantPad1d(1, -torch.inf), torch.nn.MaxPool1d(3, 1))
    anypad.nn.convert(anypad.nn.convert(model, "circular"), "zeros")
    assert model(torch.tensor([[-3.0, -2.0, -1.0]])).tolist() == [[-2, -1, -1]]


def test_an_overhang_gets_a_warning():
    with pytest.warns(UserWarning, match="ceil_mode"):
        anypad.nn.convert(torch.nn.MaxPool2d(3, 2, ceil_mode=True), "circular")
