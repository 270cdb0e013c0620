"""convert finds the spatial axes from a trace, gives each its mode once, and can be undone."""

import copy
import enum
import pickle
import random
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import styles
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from networks import Net, in_the_middle, noise, seam
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import anypad
from anypad import Constant, Pole
from anypad._backends.torch import private
from anypad.nn import convert, revert

X, WEIGHT = noise(1, 2, 8, 8), noise(2, 2, 3, 3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def conv(*arguments, **options):
    return nn.Conv2d(2, 2, *arguments, **options).double()


def holds_the_law(model, x=X, mode="circular", axes=None):
    expected = in_the_middle(model, x, axes, repeats=5)
    convert(model, mode)
    assert_close([model(x), model(x)], [expected] * 2)


@pytest.mark.parametrize(
    "pad", [Net(lambda v: F.pad(v, (0, 1), value=1.0)), nn.ConstantPad2d((0, 1, 0, 0), 1.0)]
)
def test_a_row_of_ones_stays(pad):
    first = nn.Conv2d(2, 2, 3, padding=1, bias=False)
    first.weight.data = torch.eye(2)[..., None, None] * F.pad(torch.ones(1, 1), [1] * 4)
    model = Net(lambda x, a, b: b(a(x).flatten(2).mT[:, None]), first, pad)
    assert convert(model, "circular")(torch.tensor([5.0, 7]).view(1, 2, 1, 1)).tolist() == [
        [[[5, 7, 1]]]
    ]


@pytest.mark.slow
def test_the_filters_of_diffusers_keep_ones():
    from diffusers.models.downsampling import FirDownsample2D
    from diffusers.models.upsampling import KUpsample2D

    for layer in (KUpsample2D(), FirDownsample2D(1)):
        y = convert(layer, "circular")(torch.ones(1, 1, 8, 8))
        assert_close(y, torch.ones_like(y))


@pytest.mark.slow
def test_causal_time_does_not_wrap():
    from diffusers.models.autoencoders.autoencoder_kl_hunyuan_video import HunyuanVideoCausalConv3d

    layer, x = HunyuanVideoCausalConv3d(1, 1, 3, bias=False), torch.zeros(1, 1, 4, 3, 3)
    nn.init.constant_(layer.conv.weight, 1 / 27)
    x[:, :, 3] = 9
    for mode, frames in [("circular", [0.0, 0, 0, 3]), (["circular"] * 3, [3.0, 3, 0, 3])]:
        assert_close(convert(layer, mode)(x)[0, 0, :, 0, 0], torch.tensor(frames))


@pytest.mark.parametrize("functional", [False, True])
def test_a_layers_causal_axis_keeps_its_mode(functional):
    layer = anypad.nn.Conv3d(1, 1, 3, padding=[(2, 0), 1, 1])
    assert convert(layer, "wrap", functional=functional).padding_mode == ("zeros", "wrap", "wrap")
    assert convert(anypad.nn.Conv1d(1, 1, 3, padding="causal"), "wrap").padding_mode == "wrap"


@pytest.mark.slow
def test_wan_with_two_circular_axes():
    from architectures import build

    model, x, _ = build("Wan decoder")
    expected = convert(copy.deepcopy(model), "circular")(x)
    assert torch.equal(convert(model, ("circular", "circular"))(x), expected)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_model_that_merges_its_kernels_afterwards(has_run):
    model, x = convert(styles.RepGhost().double(), "circular"), noise(1, 3, 8, 8)
    expected = (model if has_run else copy.deepcopy(model))(x)
    model.reparameterize()
    assert_close([model(x), model(x)], [expected] * 2)


def rows_then_columns(x, blur):
    y = blur(x.reshape(-1, 1, x.shape[-1])).view(x.shape).mT
    return blur(y.reshape(-1, 1, y.shape[-1])).view(y.shape).mT


@pytest.mark.parametrize(("mode", "axes"), [("circular", (2, 3)), ((None, "circular"), (3,))])
@pytest.mark.parametrize("has_images", [False, True])
def test_one_layer_of_lower_rank_along_each_axis(mode, axes, has_images):
    model = nn.Sequential(Net(rows_then_columns, nn.Conv1d(1, 1, 3, padding=1).double()))
    model = model.append(conv(3, 1, 1)) if has_images else model
    for x in (X, X[:, :1] if not has_images else X[..., :6]):
        holds_the_law(copy.deepcopy(model), x, mode, axes)


def turned(x, layer, _):
    return layer(x) + layer(x.rot90(1, (2, 3))).rot90(-1, (2, 3))


@pytest.mark.parametrize("forward", [turned, lambda x, a, b: b(a(x).transpose(2, 3)).mT])
def test_a_layer_gets_the_modes_of_the_axes_that_it_meets(forward):
    holds_the_law(Net(forward, conv(3, 1, 1), conv(3, 1, 1)), X, (None, "circular"), (3,))


@pytest.mark.slow
def test_so_does_a_compiled_one_at_its_first_call():
    model = Net(turned, conv(3, 1, 1), None)
    expected = in_the_middle(model, X, (3,))
    convert(model, (None, "circular"))
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(X), expected)


def test_a_layer_of_the_models_rank_leaves_the_channels():
    def forward(x, first, across):
        y = first(x)
        return y * across(y.transpose(1, 2).mean(1, True).tile(2, 1, 1))[:, 0, :, None]

    layers = conv(3, 1, 1), conv(3, 1, 1)
    first, across = copy.deepcopy(layers)
    expected = forward(X, convert(first, "circular"), convert(across, (None, "circular")))
    assert_close(convert(Net(forward, *layers), "circular")(X), expected)


@pytest.mark.parametrize(
    "layer",
    [
        *(conv(3, 1, 1), nn.MaxPool2d(3, 1, 1), nn.ZeroPad2d(1), Net(lambda x: F.pad(x, [1] * 4))),
        *(nn.Upsample(None, 2, "bilinear"), nn.ConvTranspose2d(2, 2, 3).double()),
    ],
)
def test_a_result_has_the_strides_that_pytorch_gives(layer):
    converted = convert(copy.deepcopy(layer), "circular")
    photo, last = noise(8, 12, 2).permute(2, 0, 1)[None], noise(2, 8, 12, 2).permute(0, 3, 1, 2)
    for x in (photo, last, last.contiguous().mT, X[..., 1:, 1:]):
        assert converted(x).stride() == layer(x).stride()


def test_an_empty_part():
    holds_the_law(Net(lambda x, a: a(F.pad(torch.cat([x[..., :0], x], -1), [1] * 4)), conv(3)))


def test_methods_that_yield_or_were_bound_before():
    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.stored = self.once

        def once(self, x):
            return pooled(x)

        def steps(self, x):
            yield x
            yield pooled(x)

    model, expected = convert(Streaming(), "circular"), in_the_middle(pooled, X)
    for _ in range(2):
        steps = model.steps(X)
        assert next(steps) is X and not torch.overrides.has_torch_function((X,))
        assert_close([*steps, model.stored(X)], [expected] * 2)
    assert torch.equal(revert(model).stored(X), pooled(X))


def test_a_constant_that_the_trace_caches_is_real():
    cache = {}

    def forward(x):
        x = F.pad(x, [1] * 4)
        if not cache:
            cache["k"] = x.new_ones(2, 2, 3, 3) * torch.tensor(2, device=x.device) + WEIGHT.to(x)
        return F.conv2d(x, cache["k"])

    assert_close(convert(Net(forward), "circular")(X), in_the_middle(forward, X))


def test_a_trace_takes_no_lock_and_draws_from_no_generator():
    class Locked(nn.Module):
        def forward(self, x, generator, items=()):
            with self.lock:
                x = pooled(x.unsqueeze_(0)) + torch.rand((), generator=generator) + random.random()
            return [x, *[pooled(each) for each in items]]

    def run(model, *items):
        random.seed(0)
        return model(X[0].clone(), torch.Generator().manual_seed(0), (x for x in items))

    model = convert(Locked(), "circular")
    model.lock = threading.Lock()
    assert_close(run(model, X, X), run(model, X, X))
    assert len(run(convert(model, "circular"), X, X)) == 3


def test_turns_are_kept_under_a_checkpoint():
    def forward(x, blur, last, *, run):
        return last(run(lambda x: rows_then_columns(x, blur).sin(), rows_then_columns(x, blur)))

    layers = nn.Conv1d(1, 1, 3, padding=1).double(), conv(3, 1, 1)
    model, x = convert(Net(forward, *layers), (None, "circular")), X.clone().requires_grad_()
    runs = lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)
    assert_close(*[torch.autograd.grad(model(x, run=run).square().sum(), x) for run in runs])


def test_a_generator_has_no_spatial_input():
    def forward(z, linear, last):
        image = F.interpolate(linear(z).view(1, 2, 4, 4), scale_factor=2, mode="bilinear")
        return last(F.pad(image, [1] * 4))

    model, z = Net(forward, nn.Linear(3, 32).double(), conv(3)), noise(1, 3)
    image = model.layers[0](z).view(1, 2, 4, 4)
    last = copy.deepcopy(model.layers[1])
    rest = lambda x: last(F.pad(F.interpolate(x, scale_factor=2, mode="bilinear"), [1] * 4))  # noqa: E731
    assert_close(convert(model, "circular", example=z)(z), in_the_middle(rest, image))


def test_an_axis_is_followed_past_a_class_token():
    def forward(x, first):
        tokens = first(x).flatten(2).mT
        tokens = torch.cat([tokens[:, :1] * 0, tokens], 1).sin()[:, 1:]
        return F.interpolate(tokens.mT.reshape(x.shape), scale_factor=2, mode="bilinear")

    holds_the_law(Net(forward, conv(3, 1, 1)))


@pytest.mark.parametrize(
    "between",
    [
        lambda x: torch.stack([x, x.sin()]).mean(0),
        lambda x: x / x.var(1, unbiased=False)[:, None],
        lambda x: torch.vmap(lambda row: F.normalize(row, dim=0))(x),
        lambda x: torch.vmap(lambda image: F.conv2d(F.pad(image, [1] * 4), WEIGHT))(x),
    ],
)
def test_an_axis_is_followed_through_statistics_of_others(between):
    holds_the_law(Net(lambda x, a: F.max_pool2d(between(a(x)), 3, 1, 1), conv(3, 1, 1)))


def test_whole_numbers_that_a_window_reads_get_the_mode():
    holds_the_law(Net(lambda x, a: a(F.pad((9 * x).long(), [1] * 4).double()), conv(3)))


def test_a_pole_finds_its_longitudes_with_the_channels_last():
    def forward(x, layer):
        return layer(F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1)).permute(0, 3, 1, 2))

    layer, mode = conv(3), [Pole(-1), "circular"]
    expected = layer(anypad.pad(X, 1, mode, axes=(2, 3)))
    assert_close(convert(Net(forward, layer), mode)(X), expected)


STEPS = st.one_of(
    st.builds(nn.ZeroPad1d, st.tuples(st.integers(0, 3), st.integers(0, 3))),
    st.builds(lambda k, p: nn.Conv1d(1, 1, k, 1, k // 2 + p), st.integers(1, 4), st.integers(0, 1)),
    st.builds(
        lambda k, s: nn.ConvTranspose1d(1, 1, s + k, s), st.integers(0, 3), st.integers(1, 3)
    ),
    st.builds(nn.Upsample, st.none(), st.just(2), st.just("linear")),
    st.builds(nn.MaxPool1d, st.just(3), st.just(1), st.just(1), ceil_mode=st.booleans()),
    st.builds(nn.AvgPool1d, st.just(3), st.just(1), st.just(1)),
)


@given(st.lists(STEPS, min_size=1, max_size=4), st.integers(3, 9))
def test_any_stack_that_lengthens_its_axis_gets_the_mode_once(steps, size):
    model = nn.Sequential(nn.Conv1d(1, 1, 1), *steps).double()
    converted = convert(copy.deepcopy(model), "circular")
    for x in (noise(1, 1, size), noise(1, 1, size + 1)):
        y, length = model(x.tile(21)), model(x).shape[-1]
        assume(length)
        assert_close(converted(x), y.narrow(-1, (y.shape[-1] - length) // 2, length))


@pytest.mark.parametrize("size", [6, 7, 8])
def test_a_margin_leaves_a_pool_its_windows(size):
    model = nn.Sequential(nn.ZeroPad2d((3, 3, 1, 2)), nn.MaxPool2d(3, 2, ceil_mode=True))
    x = noise(1, 1, size, size)
    padded = anypad.pad(x, [(1, 3), (3, 4)], "circular", axes=(2, 3))
    rows, columns = model(x).shape[2:]
    expected = F.max_pool2d(padded, 3, 2)[..., :rows, :columns]
    found = convert(model, "circular")(x)
    assert found.shape == expected.shape and (size % 2 or torch.equal(found, expected))


def test_a_mode_that_does_not_wrap_applies_once_too():
    layer = conv(3, 1, 1)
    expected = F.conv2d(F.pad(X, [2] * 4, "reflect"), layer.weight, layer.bias)
    assert_close(convert(nn.Sequential(nn.ZeroPad2d(1), layer), "reflect")(X), expected)


def test_a_norm_before_the_crop_sees_one_period():
    layers = nn.ConvTranspose1d(2, 2, 6, 2), nn.GroupNorm(1, 2)
    model = convert(Net(lambda x, a, b: b(a(x))[..., 2:-2], *layers).double(), "circular")
    assert seam(model, noise(1, 2, 9), 1) < 1e-12


def to_a_multiple(x, layer):
    return layer(F.pad(x, (0, -x.shape[-1] % 16)))[..., : x.shape[-1]]


def test_margins_follow_the_size_whatever_came_before():
    plain = Net(to_a_multiple, nn.Conv1d(1, 1, 3, padding=1).double())
    model = convert(copy.deepcopy(plain), "circular")
    for x in [noise(1, 1, size) for size in (16, 12, 10, 12, 16, 10)]:
        assert_close(model(x), in_the_middle(plain, x))


def pooled(x):
    return F.avg_pool2d(x, 3, 1, 1)


SWITCHED = set()
BRANCHES = {
    "a size": (lambda x, model: x.shape[0] > 1, lambda model: X.tile(2, 1, 1, 1)),
    "a value": (lambda x, model: bool(x.sum() > 99), lambda model: X + 9),
    "a setting": (lambda x, model: model.pools, lambda model: vars(model).update(pools=True) or X),
    "a list": (lambda x, model: any(model.widths), lambda model: model.widths.append(1) or X),
    "a new attribute": (
        lambda x, m: hasattr(m, "new"),
        lambda model: vars(model).update(new=1) or X,
    ),
    "a configuration": (
        lambda x, model: model.config.pools,
        lambda model: vars(model.config).update(pools=True) or X,
    ),
    "a global": (
        lambda x, model: id(model.is_taken) in SWITCHED,
        lambda model: SWITCHED.add(id(model.is_taken)) or X,
    ),
    "training": (lambda x, model: not model.training, lambda model: model.eval() and X),
}


class Branching(nn.Module):
    def __init__(self, is_taken):
        super().__init__()
        self.is_taken, self.pools, self.widths = is_taken, False, [0]
        self.config = Namespace(pools=False)

    def forward(self, x):
        return pooled(x) if self.is_taken(x, self) else x


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_that_is_first_taken_later_gets_the_boundary(name):
    is_taken, change = BRANCHES[name]
    SWITCHED.clear()
    model = convert(nn.Sequential(Branching(is_taken)), "circular")
    assert all(torch.equal(model(X), X) for _ in range(3))
    x = change(model[0])
    assert_close(model(x), in_the_middle(pooled, x))


@pytest.mark.parametrize(
    "kind", [enum.Enum("Flag", {"ON": 1, "OFF": 0}), lambda v: Namespace(value=v)]
)
def test_a_branch_on_an_argument_gets_the_boundary(kind):
    model = convert(Net(lambda x, flag: pooled(x) if flag.value else x), "circular")
    assert all(model(X, kind(0)) is X for _ in range(3))
    assert_close(model(X, kind(1)), in_the_middle(pooled, X))


def test_one_trace_serves_every_size():
    traces = []
    model = Net(lambda x, a: traces.append(x.is_meta) or a(F.pad(x, [1] * 4)), conv(3))
    convert(model, "circular")
    with ThreadPoolExecutor(4) as pool:
        found = [*pool.map(model, [noise(1, 2, n, n + 1) for n in range(4, 12)])]
    assert sum(traces) == 1 and len(found) == 8


def test_a_trace_leaves_the_model_and_its_arguments_alone():
    class Cache:
        def __init__(self):
            self.items = []

    def forward(x, layer, norm, cache, listed):
        listed.append(x)
        y = norm(layer(F.pad(x, [1] * 4)))
        cache.items.append(y)
        return y + torch.rand(())

    plain = Net(forward, conv(3), nn.BatchNorm2d(2).double())
    model, cache, listed, states = convert(copy.deepcopy(plain), "circular"), Cache(), [], []
    for each in (plain, model):
        torch.manual_seed(0)
        each(X, cache, listed)
        states.append(torch.get_rng_state())
    assert (len(cache.items), len(listed), model.layers[1].num_batches_tracked) == (2, 2, 1)
    assert torch.equal(*states)


@pytest.mark.parametrize("calls_itself", [False, True])
def test_a_method_that_trains_is_not_repeated_by_the_trace(calls_itself):
    steps = []

    class Trainer(Net):
        def fit(self, x):
            for _ in range(3):
                (self if calls_itself else self.layers[0])(x).sum().backward()
                steps.append(x.device.type)

        def sample(self, x):
            for _ in range(50):
                x = (self if calls_itself else self.layers[0])(x)
                steps.append(x.device.type)
            return x

    plain = Trainer(lambda x, a: a(x), Net(lambda x, a: a(F.pad(x, [1] * 4)), conv(3)))
    convert(copy.deepcopy(plain), "circular").fit(X)
    assert steps == ["cpu"] * 3
    assert seam(convert(plain, "circular").sample, X, 1) < 1e-12
    assert steps.count("meta") < 5


def test_the_first_call_may_be_under_a_transform_or_autocast():
    def fresh():
        return convert(Net(lambda x: F.conv2d(F.pad(x, [1] * 4), WEIGHT.float())), "circular")

    x, expected = X.float(), fresh()(X.float())
    assert_close(torch.vmap(fresh())(x[None])[0], expected)
    assert_close(torch.jit.trace(fresh(), x)(x), expected)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(fresh()(x.bfloat16()).float(), expected, rtol=0.1, atol=0.1)


def test_what_cannot_be_worked_out_is_refused_by_name():
    hidden = Net(lambda x: F.pad(x.as_strided((2, 8, 8), (64, 8, 1)), (1, 1)))
    with pytest.raises(ValueError, match=r"1 \(Net\).*cannot follow.*example.*skip"):
        convert(nn.Sequential(conv(3, 1, 1), hidden), "circular")(X)
    model = convert(nn.Sequential(Net(lambda x: F.pad(x, [1] * 4)), conv(3)), "circular")
    with pytest.raises(ValueError, match=r"0 \(Net\).*apart from the convolutions"):
        model[0](X)
    assert_close(model(X), model[1](model[0](X)))


@pytest.mark.parametrize(
    ("last", "size"),
    [
        (Net(lambda x: x + torch.arange(x.shape[-1])), 8),
        (nn.Conv2d(2, 2, 3), 8),
        (nn.Conv2d(2, 2, 3, 2, 1), 9),
        (Net(lambda x: torch.cat([0 * x[..., :1], x], -1)[..., :-1]), 8),
    ],
)
def test_an_example_names_a_seam_and_leaves_the_model_as_it_was(last, size):
    model = nn.Sequential(nn.ZeroPad2d(1), conv(3), last).double()
    x, before = torch.zeros(1, 2, 8, size).double(), pickle.dumps(model[:2])
    with pytest.raises(ValueError, match=r"a seam stays along axis \d of the example, at 2 "):
        convert(model, "circular", example=x)
    assert pickle.dumps(model[:2]) == before and type(model) is nn.Sequential


def test_an_example_finds_a_change_far_from_the_border():
    """A Python number escapes the trace, and brings the border's cells to the middle."""
    leak = Net(lambda x: x + x[..., 0, 0].sum().item())
    with pytest.raises(ValueError, match=r"cells of 1 \(Net\) that are out of the border's reach"):
        convert(nn.Sequential(conv(3, 1, 1), leak), "reflect", example=X)


def test_an_example_rolls_a_mask_with_the_image():
    model = Net(lambda x, a, mask, *, gain: a(x * mask) * gain, conv(3, 1, 1))
    convert(model, "circular", example=X, args=[X[0, 0] > 0], kwargs={"gain": 2})
    with pytest.raises(ValueError, match="go with an example"):
        convert(model, "circular", args=[X])
    with pytest.raises(TypeError, match="example must be a tensor"):
        convert(model, "circular", example=X.shape)


def test_revert_gives_back_a_pads_own_value():
    model, x = Net(lambda x: F.pad(x, (1, 1), value=1.0)), torch.tensor([[[5.0, 7]]])
    assert convert(model, "circular")(x).tolist() == [[[7, 5, 7, 5]]]
    assert convert(model, "zeros")(x).tolist() == [[[0, 5, 7, 0]]]
    assert revert(model)(x).tolist() == [[[1, 5, 7, 1]]]


def everything():
    torch.manual_seed(0)
    fill = torch.tensor(3.0)
    return nn.Sequential(
        *(nn.ConstantPad2d(1, 2.0), nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect")),
        *(anypad.nn.Pad(1, value=fill, axes=(2, 3)), anypad.nn.ReflectionPad2d(1)),
        anypad.nn.Conv2d(2, 2, 3, padding=1, padding_mode=Constant(fill)),
        *(nn.MaxPool2d(3, 2, ceil_mode=True), nn.ConvTranspose2d(2, 2, 4, 2, 1)),
        *(styles.SameConv(2, 2, 3), nn.Upsample(scale_factor=2, mode="bilinear")),
    ).double()


@pytest.mark.parametrize("functional", [False, True])
def test_revert_gives_back_classes_attributes_and_results(functional):
    def state(model):
        return [(type(m), sorted(vars(m)), [*dict(m.named_buffers())]) for m in model.modules()]

    plain, model = everything(), convert(everything(), "circular", skip="8")
    convert(model, (Constant(torch.tensor(1.0)), None), functional=functional)(X)
    model = pickle.loads(pickle.dumps(model))
    for each in (plain, model):
        each[1].weight.data += 1
    assert revert(revert(model)) is model
    assert (state(model), repr(model)) == (state(plain), repr(plain))
    assert torch.equal(model(X), plain(X))


def test_a_reverted_part_is_shielded_from_the_rest():
    plain = Net(lambda x, a, b: b(a(x)), conv(3, 1, 1), nn.Sequential(conv(3, 1, 1), Net(pooled)))
    model = convert(copy.deepcopy(plain), "circular")
    model(X)
    revert(model.layers[1])
    assert torch.equal(model(X), plain.layers[1](model.layers[0](X)))
    assert type(revert(model).layers[1][0]) is nn.Conv2d


def turning(x, first, second, is_turned):
    y = first(x)
    return second(y.mT).mT if is_turned() else second(y)


def padding_again(x, first, second, is_taken):
    y = first(x)
    return F.conv2d(second(F.pad(y, [1] * 4)), WEIGHT) if is_taken() else second(y)


def padding_a_kernel(x, first, _, is_taken):
    if is_taken():
        return first(F.conv2d(x, F.pad(WEIGHT[..., :1, :1], [1] * 4), padding=1))
    return first(F.conv2d(F.pad(x, [1] * 4), WEIGHT))


def calling_again(x, first, _, is_taken):
    y = first(x.mT.mT)
    return first(y.mT).mT if is_taken() else y


@pytest.mark.parametrize("forward", [turning, padding_again, padding_a_kernel, calling_again])
@pytest.mark.parametrize("is_layer", [False, True])
@pytest.mark.parametrize("start", [False, True])
def test_answers_for_one_branch_do_not_serve_another(forward, is_layer, start):
    def step():
        return conv(3, 1, 1) if is_layer else Net(lambda x: F.conv2d(F.pad(x, [1] * 4), WEIGHT))

    plain, flags = Net(forward, step(), step()), [start]
    model = convert(copy.deepcopy(plain), (None, "circular"))
    for flags[0], x in [
        (start, X),
        (not start, X),
        (start, X[..., :6]),
        (start, X),
        (not start, X),
    ]:
        expected = in_the_middle(lambda x: plain(x, lambda: flags[0]), x, (3,))
        assert_close(model(x, lambda: flags[0]), expected)


@pytest.mark.slow
def test_nor_do_they_when_it_is_compiled():
    plain = Net(lambda x, a, b, flag: turning(x, a, b, lambda: flag), conv(3, 1, 1), conv(3, 1, 1))
    model = convert(copy.deepcopy(plain), (None, "circular"))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for flag in (False, True, False):
        assert_close(compiled(X, flag), in_the_middle(partial(plain, flag=flag), X, (3,)))


def test_a_model_may_turn_its_axes_only_in_training():
    class Augmenting(Net):
        def forward(self, x):
            return turning(x, *self.layers, lambda: self.training)

    plain = Augmenting(None, conv(3, 1, 1), conv(3, 1, 1))
    model = convert(copy.deepcopy(plain), (None, "circular"))
    for is_training in (True, False, True):
        expected = in_the_middle(plain.train(is_training), X, (3,))
        assert_close(model.train(is_training)(X), expected)


@pytest.mark.parametrize("skip", [(), ("1", "3")])
@pytest.mark.parametrize(
    "turn",
    [
        *(lambda x: x.transpose(2, 3), lambda x: x.adjoint(), lambda x: x.mH),
        *(lambda x: torch.ops.aten.transpose.int(x, 2, 3), lambda x: x.clone().swapaxes_(2, 3)),
        lambda x: torch.stack(x.unbind(2), 3),
    ],
)
def test_any_spelling_of_a_transpose_between_layers(turn, skip):
    model = nn.Sequential(conv(3, 1, 1), Net(turn), conv(3, 1, 1), Net(turn))
    expected = in_the_middle(model, X, (3,))
    assert_close(convert(model, (None, "circular"), skip=skip)(X), expected)


def test_a_reshape_may_give_a_layer_the_channels():
    def forward(x, first, across, last):
        y = first(x)
        return last(y * across(y.mean((2, 3)).view(1, 1, 2, 1)).view(1, 2, 1, 1))

    across = nn.Conv2d(1, 1, (3, 1), padding=(1, 0)).double()
    holds_the_law(Net(forward, conv(1), across, conv(3, 1, 1)))


@pytest.mark.parametrize("is_traceable", [False, True])
def test_a_transpose_that_no_trace_shows_is_refused_if_the_axes_differ(is_traceable, monkeypatch):
    def is_real():
        is_real = threading.current_thread() is threading.main_thread()
        assert is_real or is_traceable
        return is_real

    monkeypatch.setattr(private, "has_compiled", lambda: False)
    plain = Net(partial(turning, is_turned=is_real), conv(3, 1, 1), conv(3, 1, 1))
    model = convert(copy.deepcopy(plain), (None, "circular"))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"layers\.1 .*reorders.*functional=False"):
            model(X)
    holds_the_law(plain)


def test_branches_that_agree_are_traced_once_each():
    traces = []

    def forward(x, layer, is_taken):
        traces.append(x.is_meta)
        return layer(pooled(x) if is_taken else x.mT.mT)

    model = convert(Net(forward, conv(3, 1, 1)), (None, "circular"))
    for size in range(4, 10):
        model(noise(1, 2, 8, size), size % 2)
    assert sum(traces) == 2


def test_a_branch_that_no_trace_takes_is_sought_once_and_without_values():
    traces = []

    def forward(x, layer):
        is_real = threading.current_thread() is threading.main_thread()
        traces.extend([] if is_real else [x.device.type])
        x = layer(x.mT.mT.mT if is_real else x.mT)
        return layer(layer(x).mT).mT

    model = convert(Net(forward, conv(3, 1, 1)).eval(), "circular")
    assert_close(model(X), model(X))
    assert traces == ["meta"]


def test_the_line_that_calls_a_model_is_no_part_of_its_route():
    traces = []
    model = nn.Sequential(conv(3, 1, 1), nn.Upsample(scale_factor=2, mode="bilinear"))
    model[0].register_forward_pre_hook(lambda _, inputs: traces.append(inputs[0].is_meta))
    first = convert(model, (None, "circular"))(X)
    assert torch.equal(model(X), first) and sum(traces) == 1


class InTwoParts(Net):
    def second(self, x):
        return self.layers[1](F.pad(x.mT, [1] * 4)).mT

    def forward(self, x, call=lambda method, x: method(x)):
        return call(self.second, self.layers[0](x))


def test_a_method_keeps_the_axes_that_it_has_in_the_whole_model():
    plain = InTwoParts(None, conv(3, 1, 1), conv(3))
    model, expected = (
        convert(copy.deepcopy(plain), (None, "circular")),
        in_the_middle(plain, X, (3,)),
    )
    assert_close(model(X), expected)
    assert_close(model.second(model.layers[0](X)), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_so_does_a_method_that_a_checkpoint_repeats(use_reentrant):
    plain = InTwoParts(None, conv(3, 1, 1), conv(3))
    model = convert(copy.deepcopy(plain), (None, "circular"))
    for length in (8, 8, 6):
        x, twin = (X[..., :length].clone().requires_grad_() for _ in range(2))
        model(x, partial(checkpoint, use_reentrant=use_reentrant)).square().sum().backward()
        plain(twin.repeat(1, 1, 1, 3))[..., length : 2 * length].square().sum().backward()
        assert_close(x.grad, twin.grad)


@pytest.mark.parametrize("start", [False, True])
def test_branches_may_not_number_the_axes_of_the_input_differently(start):
    def forward(x, layer, is_turned):
        return pooled(layer(x.mT)).mT if is_turned else pooled(layer(x))

    model = convert(Net(forward, conv(3, 1, 1)), (None, "circular"))
    first = model(X, start)
    with pytest.raises(ValueError, match="in another order than an earlier one"):
        model(X, not start)
    assert_close(model(X, start), first)


def test_blocks_that_undo_their_reordering_may_be_dropped_at_random():
    def forward(x, *layers, kept):
        is_real = threading.current_thread() is threading.main_thread()
        for index in kept if is_real else (0, 1):
            x = layers[index](x).permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2)
        return x

    layers = [conv(3, 1, 1) for _ in range(4)]
    model = convert(
        Net(lambda x, *rest: forward(x, *rest[:4], kept=rest[4]), *copy.deepcopy(layers)),
        (None, "circular"),
    )
    for kept in [(0, 1), (0, 2, 3), (3, 1, 2)]:
        expected = in_the_middle(lambda x, kept=kept: forward(x, *layers, kept=kept), X, (3,))
        assert_close(model(X, kept), expected)


def test_branches_are_traced_once_each_where_answers_depend_on_the_size():
    traces = []

    def forward(x, layer, is_taken):
        traces.append(x.is_meta)
        y = layer(F.pad(x, [1] * 4))[..., 1:-1, 1:-1]
        return pooled(y) if is_taken else F.max_pool2d(y, 3, 1, 1)

    model = convert(Net(forward, conv(3, 1, 1)), "circular")
    for step in range(6):
        model(X, step % 2)
    assert sum(traces) == 2
