"""Whole models in a batch of mixed sizes: their results, their state, and what is refused."""

import copy
import dataclasses
import functools
import gc
import itertools
import pickle
import random
import warnings

import architectures
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from architectures import transformer
from batches import assert_close, assert_like_the_loop, items_of, operations_of
from effort import only
from networks import Net, UNet
from torch import nn
from torch.utils.checkpoint import checkpoint

import anypad
from anypad.nn import convert, run_batch

CLIPS = (2, 9), (2, 14), (2, 5)
IMAGES = (2, 13, 18), (2, 20, 14), (2, 16, 16)


def conv():
    return nn.Conv1d(2, 2, 3, padding=1).double()


@pytest.mark.parametrize("layer", [nn.Conv1d, anypad.nn.Conv1d])
def test_each_item_reflects_at_its_own_end(layer):
    model = layer(1, 1, 3, padding=1, padding_mode="reflect", bias=False)
    nn.init.ones_(model.weight)
    found = run_batch(model, [torch.tensor([[1.0, 2, 4]]), torch.tensor([[1.0, 2, 4, 8, 16]])])
    assert [y.tolist() for y in found] == [[[5, 7, 8]], [[5, 7, 14, 28, 32]]]


USUAL = [
    *(
        "BiT",
        "ConvNeXt V2",
        "EfficientNet",
        "PoolFormer",
        "SegFormer",
        "UperNet",
        "UNet2DCondition",
    ),
    *("Mimi encoder", "DAC decoder", "HiFi-GAN", "BigVGAN", "Vocos", "STFT and inverse", "MixNet"),
    *("MONAI SegResNet", "EfficientViT", "blurred ResNet with ECA"),
]
IN_SINGLE_PRECISION = "SANA encoder", "SANA decoder", "Wan decoder"  # Their own code casts.


@pytest.mark.slow
@pytest.mark.parametrize("name", only(USUAL, of=architectures.ALL))
def test_an_architecture_gives_each_item_its_own_answer(name):
    model, x, stride = architectures.build(name)
    needs_its_stride = any(word in name for word in ("UNet", "Unet", "SegRes", "SANA", "GLPN"))
    shapes = [[*x.shape[1:]] for _ in range(3)]
    for item, shape in enumerate(shapes):
        for place, axis in enumerate(architectures.ALL[name].axes):
            shape[axis] += (item + place) % 3 * stride + (0 if needs_its_stride else item)
    assert_like_the_loop(model, items_of(*shapes), 1e-5 if name in IN_SINGLE_PRECISION else 1e-9)


SPEECH = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
SPEECH |= {"conv_dim": [4, 4], "conv_kernel": [10, 3], "conv_stride": [5, 2]}
SPEECH |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
TOKENS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def encodec():
    model = transformer(
        "Encodec", **architectures.CODEC, codebook_size=8, use_causal_conv=False
    ).model
    for layer in model.quantizer.layers:
        nn.init.normal_(layer.codebook.embed, std=0.1)
    return Net(lambda x, model: (model(x).audio_values, model.encoder(x)), model)


OTHERS = {
    "wav2vec2": (
        lambda: transformer("Wav2Vec2", "ForCTC", "logits", **SPEECH),
        [(300,), (171,), (233,)],
    ),
    "WavLM": (lambda: transformer("WavLM", **SPEECH), [(300,), (171,), (233,)]),
    "Conformer": (lambda: transformer("Wav2Vec2Conformer", **SPEECH), [(300,), (171,), (233,)]),
    "Encodec with its LSTMs": (encodec, [(1, 96), (1, 5), (1, 61)]),
    "DINOv2": (
        lambda: transformer("Dinov2", **TOKENS, patch_size=4, image_size=16),
        [(3, 13, 24), (3, 21, 9)],
    ),
    "Swin": (
        lambda: transformer(
            "Swin", embed_dim=4, depths=[2, 1], num_heads=[1, 2], window_size=2, patch_size=2
        ),
        [(3, 13, 24), (3, 16, 16), (3, 21, 9)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_speech_and_attention_over_images(name):
    make, shapes = OTHERS[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = make().double().eval()
    assert_like_the_loop(model, items_of(*shapes), 1e-6)


@pytest.mark.slow
@pytest.mark.network
def test_pretrained_resnet(resnet):
    items = items_of((3, 70, 45), (3, 33, 64), dtype=torch.float32)
    with torch.no_grad():
        found, expected = run_batch(resnet, items), [resnet(x[None]) for x in items]
    assert [type(each) for each in found] == [type(each) for each in expected]
    assert_close([y.pooler_output for y in found], [y.pooler_output[0] for y in expected], 1e-5)


@pytest.mark.slow
@pytest.mark.network
def test_pretrained_wav2vec2():
    import transformers

    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    items = items_of((4000,), (1700,), dtype=torch.float32)
    with torch.no_grad():
        found = [y.logits for y in run_batch(model, items)]
        assert_close(found, [model(x[None]).logits[0] for x in items], 1e-4)


@pytest.mark.slow
def test_wav2vec2_trains_with_its_masks_and_dropped_layers():
    settings = SPEECH | {"num_hidden_layers": 3, "layerdrop": 0.5, "mask_time_length": 2}
    model = transformer("Wav2Vec2", **settings).train()
    found = run_batch(model, items_of((300,), (171,), (233,), dtype=torch.float32))
    sum(y.square().sum() for y in found).backward()
    assert [len(y) for y in found] == [29, 16, 22]
    assert model.model.masked_spec_embed.grad.abs().sum() > 0
    assert all(each.grad is None or each.grad.isfinite().all() for each in model.parameters())


@pytest.mark.parametrize("up", ["transposed", "to size", "nearest to size", "corners"])
def test_a_unet_matches_each_items_skips(up):
    model = UNet(2, up, functools.partial(nn.GroupNorm, 2), padding_mode="reflect").double()
    assert_like_the_loop(model, items_of(*IMAGES))


@pytest.mark.parametrize("mode", ["circular", "symmetric"])
def test_a_converted_model_learns_its_axes_at_this_call(mode):
    model = convert(UNet(2, "to size").double(), mode)
    items = items_of((2, 16, 24), (2, 20, 12))
    found = run_batch(model, items)
    assert_close(found, [model(x[None])[0] for x in items], 1e-10)
    assert_like_the_loop(model, items)


def test_a_model_that_reads_no_size_runs_once():
    layers = conv(), nn.GroupNorm(1, 2), nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 4)
    runs = []

    def forward(x, conv, norm, lstm, linear):
        runs.append((x.shape[1], len(x.shape), x.size(0), x.dim()))
        return linear(lstm(norm(conv(x)).transpose(1, 2))[0]).flatten(1)

    run_batch(Net(forward, *layers).double(), items_of(*CLIPS))
    assert runs == [(2, 3, 1, 3)]


def test_a_model_that_reads_sizes_runs_once_for_each():
    lengths = []
    run_batch(Net(lambda x: lengths.append(x.shape[-1]) or x), items_of(*CLIPS, *CLIPS))
    assert lengths == [9, 14, 5]


def pairs_or_none(x):
    try:
        return x.view(1, 2, -1, 2).ndim
    except RuntimeError:
        return 0


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.size()[2],
        lambda x: x.size(dim=-1),
        lambda x: len(x[0, 0]),
        lambda x: x.numel(),
        lambda x: x.nbytes,
        lambda x: x.stride(1),
        lambda x: x.shape.numel(),
        lambda x: np.prod(x.shape),
        lambda x: np.zeros(x.shape).size,
        lambda x: sum((1,) + x.shape),  # noqa: RUF005
        lambda x: sum(torch.Size([1]) + x.shape),
        lambda x: torch.Size([1, 2, 9]) == x.shape,
        lambda x: (1, 2, 9) == x.shape,
        lambda x: 14 in x.shape,
        lambda x: x.shape.count(5),
        lambda x: max(x.shape),
        lambda x: len(f"{x.shape}"),
        lambda x: sum(copy.deepcopy(x.shape)),
        lambda x: len([*x[0].T]),
        lambda x: x[..., 4:].squeeze().ndim,
        lambda x: torch.zeros(x.shape).add(1).sum(),
        lambda x: x[..., 4:].mT.is_contiguous(),
        lambda x: torch.FloatTensor(x.size()).fill_(1).sum(),
        pairs_or_none,
        lambda x: torch.arange(torch.tensor(x.shape[-1])).sum(),
        lambda x: torch.ones(2, torch.tensor(x.shape[-1]) + 1).sum(),
        lambda x: x.view(2, torch.tensor(x.shape[-1])).sum(),
        lambda x: torch.ones(1).expand_as(x).sum().item(),
        lambda x: x.is_same_size(torch.zeros(1, 2, 9)),
    ],
)
def test_every_way_to_read_a_size_gets_the_items_own(read):
    model = Net(lambda x: x * (1 + read(x)))
    for shapes in (CLIPS, CLIPS[1:]):
        assert_like_the_loop(model, items_of(*shapes))


def test_a_size_that_is_returned_is_the_items_own():
    found = run_batch(Net(lambda x: (x, x.shape)), items_of(*CLIPS))
    assert [(type(size), size) for _, size in found] == [(torch.Size, (1, *s)) for s in CLIPS]


def test_whether_a_call_copies_does_not_depend_on_earlier_ones():
    def forward(x):
        x.mT.contiguous()
        y = x.clone()
        y.contiguous().add_(1)
        return y

    assert_like_the_loop(Net(forward), items_of(*CLIPS))


def test_the_gradient_of_a_norm_on_one_item():
    """PyTorch's own may be wrong here, so the loop is no truth."""
    layers = nn.BatchNorm2d(2).eval(), nn.Linear(2, 2)
    model = Net(lambda x, norm, linear: linear(norm(x).flatten(2).mT), *layers).double()
    assert torch.autograd.gradcheck(lambda x: run_batch(model, [x])[0], items_of((2, 3, 2)))


def test_a_spectral_norm_takes_one_step_for_the_batch():
    model, items = nn.utils.parametrizations.spectral_norm(conv()), items_of(*CLIPS)
    twins = [copy.deepcopy(model) for _ in items]
    expected = [twin(x[None])[0] for twin, x in zip(twins, items, strict=True)]
    assert_close(run_batch(model, items), expected, 1e-10)
    torch.testing.assert_close(model.state_dict(), twins[0].state_dict())


def test_a_transformer_with_a_mask_of_its_own():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 4, batch_first=True), 1)
    model = Net(
        lambda x, m: m(x.mT, src_key_padding_mask=torch.arange(x.shape[-1])[None] > 3)[:, :4],
        encoder,
    )
    with warnings.catch_warnings(action="ignore"):
        assert_like_the_loop(model.double().eval(), items_of(*CLIPS))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def hooked():
    layer = conv()
    layer.register_full_backward_hook(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    "layer",
    [
        Net(Reversed.apply),
        Net(lambda x: x.register_hook(torch.neg) and x if x.requires_grad else x),
        Net(lambda x: torch.autograd.grad(x.sum(), x)[0] if x.grad_fn else x),
        hooked(),
    ],
)
def test_code_that_changes_gradients_is_refused_only_where_there_are_any(layer):
    model, items = nn.Sequential(conv(), layer), items_of(*CLIPS)
    with pytest.raises(ValueError, match=r"cannot be exact: 1 \("):
        run_batch(model, items)
    with torch.no_grad():
        assert_close(run_batch(model, items), [model(x[None])[0] for x in items], 1e-10)


def test_the_work_of_a_model_does_not_grow_with_the_items():
    model, sizes = UNet(2).double(), [(2, 12 + n, 30 - n) for n in range(16)]
    assert operations_of(model, items_of(*sizes)) <= operations_of(model, items_of(*sizes[::5])) + 8


def test_a_batch_norm_in_training_sees_the_real_cells_of_all_items():
    model = nn.Sequential(conv(), nn.BatchNorm1d(2, momentum=None), nn.Tanh()).double()
    twin, items = copy.deepcopy(model), items_of(*CLIPS)
    found = run_batch(model, items)
    joined = twin[1:](torch.cat([twin[0](x[None]) for x in items], -1))[0]
    expected = [*joined.split([9, 14, 5], -1)]
    assert_close(found, expected, 1e-10)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    gradients = [
        torch.autograd.grad(sum(y.exp().sum() for y in outputs), [*items, *each.parameters()])
        for outputs, each in ((found, model), (expected, twin))
    ]
    assert_close(*gradients, 1e-10)


def test_a_batch_norm_after_a_global_pool_sees_all_items():
    norm, items = nn.BatchNorm1d(2).double(), items_of(*CLIPS)
    found = run_batch(Net(lambda x, norm: norm(x.mean(-1)), norm), items)
    assert_close(found, [*norm(torch.stack([x.mean(-1) for x in items]))], 1e-10)


def test_a_batch_norm_that_some_items_skip_is_refused():
    model = Net(lambda x, norm: norm(x) if x.shape[-1] > 6 else x, nn.BatchNorm1d(2).double())
    with pytest.raises(ValueError, match=r"layers.0 \(BatchNorm1d\).* only some of the items"):
        run_batch(model, items_of(*CLIPS))


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: F.dropout(x + 1),
        lambda x: F.dropout1d(x.mT + 1),
        lambda x: torch.randn_like(x),
        lambda x: torch.rand(1, 30),
        lambda x: torch.randn(x.shape),
        lambda x: torch.empty(1, 30).normal_(),
        lambda x: x.new_empty(1, 30).bernoulli_(0.5),
        lambda x: torch.bernoulli(x + 0.5),
        lambda x: torch.randint(9, x.shape),
        lambda x: torch.randperm(x.shape[-1])[None],
    ],
)
def test_each_item_draws_its_own_noise(noise):
    torch.manual_seed(0)
    first, second, _ = run_batch(Net(noise), [torch.zeros(2, n) for n in (30, 30, 40)])
    assert first.shape == second.shape == noise(torch.zeros(1, 2, 30)).shape[1:]
    assert not torch.equal(first, second)


def test_a_single_random_number_is_the_same_wherever_it_is_used():
    def forward(x):
        draw = torch.rand([])
        return (
            x[:, 0, 0] * 0
            + draw
            - draw.item()
            + random.random()
            + np.random.rand()
            + 0 * x.shape[-1]
        )

    first, second = (run_batch(Net(forward), items_of(*CLIPS)) for _ in range(2))
    assert first[0] == first[1] == first[2] != second[0]


def test_gradients_of_gradients():
    model = nn.Sequential(conv(), nn.GroupNorm(1, 2), nn.Tanh(), conv()).double()
    items = items_of((2, 3), (2, 4))
    assert torch.autograd.gradgradcheck(lambda *items: tuple(run_batch(model, items)), items)


def test_nan_in_one_item_stays_there():
    model, items = (
        UNet(2, "to size", functools.partial(nn.GroupNorm, 2)).double(),
        items_of(*IMAGES),
    )
    found = run_batch(model, [items[0], items[1] * torch.nan, items[2]])
    assert_close(found[::2], [model(x[None])[0] for x in items[::2]], 1e-10)


def test_further_arguments_are_those_of_one_item():
    def forward(x, attention, context, steps, *, scale):
        return attention(x.mT, context, context)[0] * scale * steps.pop() * x.shape[-1]

    model = Net(forward, nn.MultiheadAttention(2, 1, batch_first=True)).double()
    (context,), items = items_of((1, 4, 2)), items_of(*CLIPS)
    found = run_batch(model, items, args=(context, [3]), kwargs={"scale": 2})
    assert_close(found, [model(x[None], context, [3], scale=2)[0] for x in items], 1e-10)


@dataclasses.dataclass
class Found:
    features: torch.Tensor
    weight: torch.Tensor


def test_results_have_the_models_own_structure():
    def forward(x, lstm):
        _, (state, _) = lstm(x.permute(2, 0, 1))
        return {
            "all": Found(x, lstm.weight_hh_l0),
            "loss": x.sum(),
            "more": [None, 3, state, lstm.bias_ih_l0, x[0, :, :1]],
        }

    model, items = Net(forward, nn.LSTM(2, 3, 2)).double(), items_of(*CLIPS)
    for x, found in zip(items, run_batch(model, items), strict=True):
        nothing, number, state, bias, unbatched = found["more"]
        assert (nothing, number, unbatched.shape) == (None, 3, (2, 1))
        assert found["all"].weight is model.layers[0].weight_hh_l0
        assert bias is model.layers[0].bias_ih_l0
        expected = [x, x.sum(), model(x[None])["more"][2][:, 0]]
        assert_close([found["all"].features, found["loss"], state], expected, 1e-10)


def test_a_batch_axis_that_cannot_be_found_is_refused():
    with pytest.raises(ValueError, match="whose batch axis cannot be found"):
        run_batch(Net(lambda x: x.view(2, 1, x.shape[-1])), items_of(*CLIPS))


def test_results_can_be_changed_and_items_are_not():
    items = [torch.ones(2, 3), torch.ones(2, 5)]
    found = run_batch(Net(lambda x, bias: (x.mul_(2), torch.ones(1, 2)), conv()), items)
    found[0][0].add_(1), found[0][1].add_(1)
    assert [x.sum() for x in (*items, *found[0], *found[1])] == [6, 10, 18, 4, 20, 2]


@pytest.mark.parametrize("shapes", [[], [(2, 5)], [(2, 5)] * 3, [(2, 0), (2, 3)]])
def test_few_equal_and_empty_items(shapes):
    items = items_of(*shapes)
    found = run_batch(Net(lambda x: F.pad(x.cos(), (1, 2)).cumsum(-1).flatten(1)), iter(items))
    torch.testing.assert_close(found, [F.pad(x.cos(), (1, 2)).cumsum(-1).flatten() for x in items])


def test_items_of_whole_numbers():
    model = nn.Sequential(nn.Embedding(9, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    assert_like_the_loop(
        model.double().eval(), [torch.tensor([3, 1, 8]), torch.tensor([5])], spoil=False
    )


def test_autocast():
    model, items = UNet(2, "to size"), items_of(*IMAGES, dtype=torch.float32)
    with torch.autocast("cpu"):
        assert_close(run_batch(model, items), [model(x[None])[0] for x in items], 0.03)

    def forward(x, linear):
        with torch.autocast("cpu"):
            y = linear(x.mT)
        return y, y.float().cumsum(1)

    model = Net(forward, nn.Linear(2, 3))
    assert_like_the_loop(model, items_of(*CLIPS, dtype=torch.float32), 0.03)


class Cached(nn.Module):
    """It keeps a table for the last length, counts its calls, and limits its own weight."""

    def __init__(self):
        super().__init__()
        self.calls, self.weight = 0, nn.Parameter(torch.tensor(3.0))
        self.register_buffer("table", torch.zeros(0))

    def forward(self, x):
        self.calls += 1
        self.weight.data = self.weight.data.clamp(max=2)
        if len(self.table) != x.shape[-1]:
            self.table = torch.arange(x.shape[-1]).to(x) * 2 + self.table[:0].sum()
        return x * self.table * self.weight * self.calls


def test_each_item_starts_from_the_models_state_which_stays_usable():
    model, items = Cached(), items_of(*CLIPS)
    expected = [copy.deepcopy(model)(x[None])[0] for x in items]
    assert_close(run_batch(model, items), expected, 1e-10)
    assert (model.calls, model.weight, type(model.table)) == (1, 2, torch.Tensor)
    assert pickle.loads(pickle.dumps(model)).table.tolist() == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("fails", [False, True])
def test_a_cache_outside_the_model_gets_real_tensors(fails):
    ramp = functools.cache(lambda n: torch.arange(n) + 1.0)
    model = Net(lambda x: (x * ramp(1)).sin() * ramp(x.shape[-1]))
    if fails:
        with pytest.raises(ValueError, match="cannot be exact"):
            run_batch(nn.Sequential(model, Net(torch.fft.fft)), items_of(*CLIPS))
    items = items_of(*CLIPS)
    assert_close(
        run_batch(model, items), [x.sin() * (torch.arange(len(x[0])) + 1) for x in items], 1e-10
    )
    assert type(ramp(5)) is torch.Tensor


def test_hooks_apply():
    model, kept = nn.Sequential(conv(), nn.utils.parametrizations.weight_norm(conv())), {}
    model[0].register_forward_hook(lambda module, args, y: y * 2)
    model[1].register_forward_hook(lambda module, args, y: kept.update(y=y))
    assert_like_the_loop(model, items := items_of(*CLIPS))
    (found,) = run_batch(model, items[:1])
    assert torch.equal(kept["y"][0], found)


USES = torch.sum, np.asarray, pickle.dumps, lambda y: y.tolist(), lambda y: torch.cat([y, y])


@pytest.mark.parametrize(
    "last", [torch.sin, lambda x: x / x.shape[-1], lambda x: x * x.sum().item()]
)
def test_a_tensor_that_a_hook_keeps_does_not_pass_for_the_batchs(last):
    model, features = nn.Sequential(conv(), Net(last)), []
    model[0].register_forward_hook(lambda module, args, y: features.append(y.detach()))
    run_batch(model, items_of(*CLIPS, *CLIPS))
    assert "no values" in repr(features)
    for y, use in itertools.product(features, USES):
        with pytest.raises(RuntimeError, match="no values.*Have the model return it"):
            use(y)


def test_a_module_can_return_what_a_hook_keeps():
    inner, features = nn.Sequential(conv(), conv()), []
    inner[0].register_forward_hook(lambda module, args, y: features.append(y))
    assert_like_the_loop(Net(lambda x, inner: (inner(x), features.pop()), inner), items_of(*CLIPS))


class Penalised(nn.Module):
    """It keeps a loss, and a cache that follows from the input's shape alone."""

    def forward(self, x):
        self.loss, self.ones = x.square().mean(), torch.ones_like(x)
        return x + self.ones


def test_an_attribute_from_the_items_has_no_values_but_the_model_stays_usable():
    model, items = Penalised(), items_of(*CLIPS)
    run_batch(model, items)
    with pytest.raises(RuntimeError, match="no values"):
        model.loss.backward()
    assert model.ones.eq(1).all()
    assert pickle.loads(pickle.dumps(model)).loss is None
    assert_like_the_loop(copy.deepcopy(model).double(), items)
    assert_close([anypad.nn.stream(model).push(items[0])], [items[0].detach() + 1], 1e-10)


def test_a_buffer_that_is_only_set_from_the_items_is_refused():
    model = Penalised()
    model.register_buffer("loss", torch.zeros(()))
    with pytest.raises(ValueError, match="updates loss from the item"):
        run_batch(model, items_of(*CLIPS))
    assert model.state_dict()["loss"] == 0


class Stateful(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        self.update(self, x.mean())
        return x - self.average


@pytest.mark.parametrize(
    "update",
    [
        lambda self, x: self.average.add_(x),
        lambda self, x: setattr(self, "average", self.average + x),
    ],
)
def test_a_buffer_that_follows_the_items_is_refused(update):
    model = nn.Sequential(Stateful(update))
    with pytest.raises(ValueError, match=r"0 \(Stateful\) .* each item would change the next"):
        run_batch(model, items_of(*CLIPS))
    assert model[0].average == 0


def test_code_that_does_not_repeat_itself_is_refused():
    generator = np.random.default_rng(0)
    model = Net(lambda x: x.add_(generator.random()) / x.shape[-1])
    with pytest.raises(ValueError, match="does something else when its code runs again"):
        run_batch(model, items_of(*CLIPS))


def test_code_that_counts_its_runs_gives_each_item_the_answer_of_one_run():
    runs = itertools.count(1)

    def forward(x):
        length, run = x.shape[-1], next(runs)
        return (x * run).narrow(-1, 0, length) - run

    assert not torch.cat(run_batch(Net(forward), [torch.ones(n) for n in (2, 3, 2)])).any()


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


def test_a_backward_pass_of_its_own_is_refused_only_where_it_would_run():
    model, items = nn.Sequential(conv(), Net(Halved.apply)), items_of(*CLIPS)
    with pytest.raises(ValueError, match=r"1 \(Net\) calls Halved, whose own backward pass"):
        run_batch(model, items)
    assert_like_the_loop(Net(lambda x: x * torch.no_grad()(Halved.apply)(x)), items)
    with torch.no_grad():
        assert_close(run_batch(model, items), [model(x[None])[0] for x in items], 1e-10)


def test_a_checkpoint_has_the_usual_gradients():
    model = Net(lambda x, conv: checkpoint(conv, x, use_reentrant=False), conv())
    assert_like_the_loop(model, items_of(*CLIPS))


def snake(x, alpha):
    shape = x.shape
    return (x.reshape(shape[0], shape[1], -1) * alpha).sin().reshape(shape) / shape[2]


def test_torchscript():
    scripted = torch.jit.script(snake)
    model = Net(lambda x, conv: scripted(conv(x), torch.ones(2, 1)), torch.jit.script(conv()))
    with torch.jit.optimized_execution(False):
        assert_like_the_loop(model, items_of(*CLIPS))


def test_torchscript_with_a_backward_pass_of_its_own_is_refused():
    model, items = (
        torch.jit.script(nn.Sequential(conv(), nn.Tanh(), nn.Sigmoid())),
        items_of(*CLIPS),
    )
    expected = [model(x[None])[0] for x in items]  # It is optimised after two calls.
    with pytest.raises(ValueError, match="as optimised TorchScript does"):
        run_batch(model, items)
    with torch.no_grad():
        assert_close(run_batch(model, items), expected, 1e-10)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Conv1d(2, 2, 7), "Conv1d"),
        (nn.MaxPool1d(6), "MaxPool1d"),
        (nn.AvgPool1d(6), "AvgPool1d"),
        (nn.ReflectionPad1d(5), "ReflectionPad1d"),
        (nn.CircularPad1d(6), "CircularPad1d"),
        (anypad.nn.Conv1d(2, 2, 7), "Conv1d"),
        (Net(lambda x: x[..., 5]), "Net"),
    ],
)
@pytest.mark.parametrize("place", [0, 2])
def test_an_item_that_is_too_short_is_named(layer, name, place):
    shapes = [(2, 9), (2, 14)]
    shapes.insert(place, (2, 5))
    with pytest.raises(
        ValueError, match=rf"item {place}, of shape \(2, 5\), fails in 1 \({name}\)"
    ):
        run_batch(nn.Sequential(conv(), layer).double(), items_of(*shapes))
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("item", "error", "message"),
    [
        (torch.ones(2, 3, 4), ValueError, "item 1 has 3 axes, but item 0 has 2"),
        (torch.ones(2, 3).double(), TypeError, "item 1 has dtype torch.float64"),
        (torch.ones(2, 3, device="meta"), ValueError, "item 1 is on meta"),
        (np.ones((2, 3)), TypeError, "item 1 is a ndarray"),
        (torch.ones(3, 5), ValueError, r"item 1, of shape \(3, 5\), fails in Conv1d"),
    ],
)
def test_an_item_unlike_the_others_is_named(item, error, message):
    with pytest.raises(error, match=message):
        run_batch(nn.Conv1d(2, 2, 1), [torch.ones(2, 4), item])


def test_an_item_that_a_weight_does_not_fit_is_named():
    weight = torch.ones(1, 2, 9)
    with pytest.raises(ValueError, match=r"item 1, of shape \(2, 5\)"):
        run_batch(Net(lambda x: x + weight), items_of((2, 9), (2, 5)))


def test_other_bad_arguments():
    items = [torch.ones(2, 4)]
    with pytest.raises(TypeError, match="must be a torch.nn.Module"):
        run_batch(torch.sin, items)
    with pytest.raises(TypeError, match="args must be a tuple"):
        run_batch(conv(), items, args=torch.ones(3))
    with pytest.raises(ValueError, match="lazy layers"):
        run_batch(nn.LazyConv1d(2, 1), items)
