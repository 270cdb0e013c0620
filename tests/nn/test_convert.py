"""convert changes a model's boundary and nothing else."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from networks import Net, noise, seam
from torch import nn
from torch.testing import assert_close

import anypad.nn
from anypad import Constant, Pole, Sides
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


def replaced():
    layer = nn.Conv2d(1, 1, 3, padding=1)
    layer.forward = lambda x: F.conv2d(x, layer.weight, padding=1)
    return layer


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: nn.MaxPool2d(3, padding=1, return_indices=True), "no index"),
        (lambda: anypad.nn.Pad(1, value=nn.Parameter(torch.ones(()))), "learns its fill"),
        (lambda: torch.jit.trace(nn.AvgPool2d(3, 1, 1), torch.ones(1, 1, 4, 4)), "TorchScript"),
    ],
)
def test_a_layer_that_cannot_take_the_mode_is_refused_by_name(layer, reason):
    model = encoder_decoder().insert(0, layer())
    before = repr(model), [(type(each), [*vars(each)]) for each in model.modules()]
    with pytest.raises(ValueError, match=f"give 0 .*{reason}.*skip='0'"):
        convert(model, "mean")
    assert before == (repr(model), [(type(each), [*vars(each)]) for each in model.modules()])
    assert convert(model, "mean", skip="0")[1].padding_mode == "mean"


@pytest.mark.parametrize(
    "mode", ["round", (1, 2), ["wrap"] * 3, Constant(nn.Parameter(torch.ones(())))]
)
def test_a_failure_leaves_the_model_as_it_was(mode):
    model = encoder_decoder()
    with pytest.raises(ValueError):
        convert(model, mode)
    assert repr(model) == repr(encoder_decoder())


def test_zeros_leave_a_pad_of_minus_infinity():
    model = torch.nn.Sequential(torch.nn.ConstantPad1d(1, -torch.inf), torch.nn.MaxPool1d(3, 1))
    anypad.nn.convert(anypad.nn.convert(model, "circular"), "zeros")
    assert model(torch.tensor([[-3.0, -2.0, -1.0]])).tolist() == [[-2, -1, -1]]


class OwnWeights(nn.Conv2d):
    def reset_parameters(self):
        nn.init.normal_(self.weight)
        nn.init.zeros_(self.bias)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


class Negated(nn.ConvTranspose2d):
    def forward(self, x):
        return -super().forward(x)


class NamedPool(nn.MaxPool2d):
    def __init__(self, *_, padding):
        super().__init__(3, 1, padding)


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(
    "kind",
    [OwnWeights, Standardised, Negated, NamedPool, lambda _, *a, **k: nn.LazyConv2d(*a, **k)],
)
def test_subclasses_that_keep_pytorchs_padding(kind, functional):
    layer, x = kind(2, 2, 3, padding=1), torch.randn(1, 2, 6, 8)
    own = type(layer)
    convert(layer, ("reflect", "circular"), functional=functional)
    assert isinstance(layer, own) and type(layer).__name__ == own.__name__
    layer(x)
    assert seam(layer, x, 3) < 1e-6
    assert seam(convert(copy.deepcopy(layer), (None, "wrap")), x, 3) < 1e-6
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x), layer(x))
    assert seam(convert(layer, "zeros"), x, 3) > 0.01


def test_a_subclass_that_pads_nothing_takes_any_mode():
    layer, x = Standardised(2, 2, 3), torch.randn(1, 2, 6, 8)
    expected = layer(x)
    assert torch.equal(convert(layer, ("symmetric", "wrap"))(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("functional", [False, True])
def test_a_model_that_accelerate_has_offloaded(functional):
    import accelerate

    plain, x = encoder_decoder(), torch.rand(1, 1, 12, 16)
    offloaded = accelerate.cpu_offload(encoder_decoder(), torch.device("cpu"))
    found = convert(offloaded, "circular", functional=functional)(x)
    assert_close(found, convert(plain, "circular")(x))


def test_a_replaced_forward_gets_the_boundary_of_its_caller():
    assert seam(convert(nn.Sequential(replaced()), "circular"), torch.rand(1, 1, 4, 6), 1) < 1e-6
    with pytest.raises(ValueError, match="forward has been replaced"):
        convert(replaced(), "circular")


def padded_first(x, layer):
    return layer(F.pad(x, (0, 1, 0, 1)))


class Downsample(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 1, 3, 2)

    def forward(self, x):
        return padded_first(x, self.conv)


def exported():
    return torch.export.export(nn.Conv2d(1, 1, 3, padding=1), (torch.ones(1, 1, 8, 8),)).module()


@pytest.mark.parametrize(
    "last",
    [
        *(Downsample, exported, lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
        *(
            lambda: nn.UpsamplingBilinear2d(scale_factor=2),
            lambda: nn.MaxPool2d(3, 2, ceil_mode=True),
        ),
    ],
)
def test_the_default_leaves_no_seam_and_layers_alone_leave_the_rest(last):
    model, x = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), last()), noise(1, 1, 8, 8).float()
    assert seam(convert(model, "circular"), x, 2) < 1e-6
    assert seam(convert(model, "circular", functional=False), x, 2) > 1e-3


def channel_attention(x, conv, across):
    x = conv(x)
    return x * across(x.mean((2, 3))[:, None])[:, 0, :, None, None]


def test_a_convolution_over_the_channels():
    layers = nn.Conv2d(4, 4, 3, padding=1), nn.Conv1d(1, 1, 3, padding=1)
    model = Net(channel_attention, *layers)
    x = torch.rand(1, 4, 6, 6)
    expected = channel_attention(x, convert(copy.deepcopy(layers[0]), "circular"), layers[1])
    assert_close(convert(model, "circular")(x), expected)
    assert [layer.padding_mode for layer in layers] == ["circular", "zeros"]


@pytest.mark.parametrize("functional", [False, True])
def test_none_leaves_an_axis_as_the_model_has_it(functional):
    plain, x = encoder_decoder(), torch.rand(1, 1, 12, 16)
    model = convert(encoder_decoder(), (None, "circular"), functional=functional)
    assert seam(model, x, 4) < 1e-6
    # Far from the ends of the columns, only the rows' boundary shows.
    assert_close(model(x.tile(5))[..., 32:48], plain(x.tile(5))[..., 32:48])
    convert(model, ("circular", None), functional=functional)
    assert_close(model(x), convert(plain, "circular")(x))


def test_none_leaves_one_side():
    model = convert(nn.ConstantPad1d(1, 7.0), Sides(None, "replicate"))
    assert model(torch.tensor([[1.0, 2.0]])).tolist() == [[7, 1, 2, 2]]


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize("skip", ["1", ["1.*"], ("[1]", "1.0")])
def test_skip(skip, functional):
    first, rest = nn.Conv2d(1, 1, 3, padding=1), nn.Sequential(nn.Conv2d(1, 1, 3, padding=1))
    model, x = nn.Sequential(first, rest.append(Downsample())), noise(1, 1, 6, 6).float()
    expected = rest(convert(copy.deepcopy(first), "circular")(x))
    assert torch.equal(convert(model, "circular", functional=functional, skip=skip)(x), expected)


def test_a_skip_that_matches_nothing():
    model = encoder_decoder()
    with pytest.raises(ValueError, match="'head.*', which matches no submodule"):
        convert(model, "circular", skip=["0", "head*"])
    assert repr(model) == repr(encoder_decoder())


@pytest.mark.parametrize(
    ("last", "name"),
    [
        (lambda: nn.Conv2d(1, 1, 3, padding=1), r"3 \(Conv2d\)"),
        (lambda: nn.ZeroPad2d(1), r"3 \(Pad\)"),
        (Downsample, r"3 \(Downsample\)"),
    ],
)
def test_an_odd_number_of_longitudes_names_the_layer(last, name):
    model = nn.Sequential(*[nn.Conv2d(1, 1, 3, 2, 1) for _ in range(3)], last())
    convert(model, (Pole(-1), "circular"))
    with pytest.raises(ValueError, match=f"{name}.* has 45.*stays even") as caught:
        model(torch.ones(1, 1, 32, 360))
    assert "drop" not in str(caught.value)
