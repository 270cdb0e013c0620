"""Each kind of operation in a batch of mixed sizes, against the loop over items."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from batches import assert_like_the_loop, items_of, operations_of
from effort import only
from networks import Net
from torch import nn

import anypad
from anypad.nn import run_batch

CLIPS = (4, 9), (4, 14), (4, 5), (4, 12)
IMAGES = (4, 6, 11), (4, 9, 5), (4, 7, 8), (4, 9, 5)
VOLUMES = (2, 4, 6, 5), (2, 6, 3, 7)


def layer(module):
    return Net(lambda x, module: module(x), module)


def on_tokens(module):
    return Net(lambda x, module: module(x.flatten(2).mT), module)


def weighted(function, *shapes):
    weights = nn.ParameterList(torch.randn(shape) for shape in shapes)
    return Net(lambda x, weights: function(x, *weights), weights)


def hann(x):
    return torch.hann_window(6).to(x)


def spectrum(x, **options):
    return torch.stft(x[0], 6, 2, window=hann(x), return_complex=True, **options)


def attend(x, keys=slice(None), **options):
    tokens = x.flatten(2).mT.unflatten(-1, (2, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(
        tokens, tokens[:, :, keys].cos(), tokens[:, :, keys], **options
    )


def distances(x):
    places = torch.arange(x[0, 0].numel())
    return places[:, None] - places


def positions(x):
    table = torch.zeros(x.shape[-1], 4, dtype=x.dtype)
    angles = torch.arange(x.shape[-1])[:, None] / torch.tensor([3.0, 7.0])
    table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
    return x + table.T


def padded_to_even(x):
    if x.shape[-1] % 2:
        x = F.pad(x, (0, 1, 0, 0), "replicate")
    if x.shape[-2] % 3:
        x = F.pad(x, (0, 0, 3 - x.shape[-2] % 3, 0))
    return F.avg_pool2d(x.relu_(), (3, 2))


def step_by_step(x):
    state, outputs = x.new_zeros(1, 4), torch.zeros(x.shape, dtype=x.dtype)
    for time in range(x.shape[-1]):
        state = torch.tanh(state + x[..., time])
        outputs[..., time] = state
    return outputs, state


def written(change):
    def run(x):
        x = x * 2
        before = x.flatten(2)
        change(x)
        return x, before

    return run


def accumulated(x):
    total = torch.zeros(1, 6, dtype=x.dtype)
    part = total[:, 1:5]
    part += x.mean(-1)
    return total, total * 2


def into_a_constant(x, w):
    """The slice covers all of one item, and nothing needs a gradient before the write."""
    y = x.detach().clone()
    y[..., :5] += w
    return y


def into_a_detached(x, w):
    y = x * w
    z = y.detach()
    z += w
    z[..., -1:] += x[..., :1]
    return z, y + 0


def masks(x):
    mask = torch.zeros(x.shape[1:])
    mask[:, :-2], mask[0, 0] = 1, torch.div(x.shape[-1], 2, rounding_mode="trunc")
    mask[1, 1] = x.shape[-1]
    return x * mask


def packed(x, lstm):
    steps = nn.utils.rnn.pack_padded_sequence(x.mT, [x.shape[-1] - 1], batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(lstm(steps)[0], True, 7.0, x.shape[-1])[0]


def overlap_and_add(x):
    places = torch.arange(x.shape[-1]) // 2
    return x.new_zeros(1, 4, x.shape[-1] // 2 + 1).index_add_(2, places, x)


def set_item(index, value):
    return written(lambda x: x.__setitem__(index, value(x) if callable(value) else value))


ON_CLIPS = {
    "valid convolution": layer(nn.Conv1d(4, 3, 3, 2)),
    "same convolution": layer(nn.Conv1d(4, 4, 3, padding="same", dilation=2, groups=2)),
    "pointwise convolution with padding": layer(nn.Conv1d(4, 3, 1, padding=2)),
    "convolution with no batch axis": weighted(
        lambda x, w: F.conv1d(x[0], w, padding=1)[None], (3, 4, 3)
    ),
    "weights from the item": lambda x: F.conv1d(x, x[0, :, :3].expand(2, 4, 3), padding=1),
    "transposed": layer(nn.ConvTranspose1d(4, 3, 5, 3, 1, 2)),
    "transposed to a size": Net(
        lambda x, up: up(x[..., ::2], output_size=x.shape), nn.ConvTranspose1d(4, 3, 3, 2, 1)
    ),
    "pad to a multiple": lambda x: F.pad(x, (0, -x.shape[-1] % 4), value=3.0),
    "pad by a tensor": lambda x: F.pad(x, (1, torch.tensor(x.shape[-1]) % 3), "reflect"),
    "pad before": lambda x: F.pad(x, (x.shape[-1] % 3 - 1, 1), value=-2.0),
    "crop": lambda x: (x[..., 1:-2], x[..., -3:], x[..., 1::3], x[..., :10], x[..., 7:]),
    "crop by a tensor": lambda x: x[:, torch.tensor([3]), : torch.tensor(x.shape[-1]) // 2],
    "first and last": lambda x: (x[..., 0], x[..., -1], x[:, 1], x[..., x.shape[-1] // 2]),
    "halves": lambda x: (*x.chunk(2, -1), *x.chunk(2, 1), *x.unbind(1)),
    "pieces of a fixed length": lambda x: torch.stack([p.sum(-1) for p in x.split(4, -1)], -1),
    "join": lambda x: (torch.cat([x, x.cos(), x[..., :2]], -1), torch.cat([x, x], 1)),
    "class token": weighted(lambda x, token: torch.cat([token, x], -1), (1, 4, 1)),
    "stack": lambda x: torch.stack([x, x.sin()], -1).flatten(2),
    "flip and roll": lambda x: (x.flip(-1), x.roll((1, -7), (1, 2)), x.roll(x.shape[-1] // 2, 2)),
    "repeat": lambda x: (x.repeat(1, 2, 3), x.repeat_interleave(2, -1), x[..., :1].expand_as(x)),
    "frames": lambda x: x.unfold(-1, 3, 2),
    "flatten all": lambda x: x.flatten(1).softmax(-1),
    "squeeze": lambda x: x[..., 4:].squeeze() * 2,
    "squeeze in place": lambda x: (x * 2).unsqueeze_(1).transpose_(2, 3),
    "one cell for some items": lambda x: x + x[..., : 1 if x.shape[-1] < 10 else None],
    "sums": lambda x: (x.sum(-1), x.sum(), x.sum(1), (x > 0).sum(-1), x.mean(), x.mean((1, 2))),
    "extremes": lambda x: (
        x.amax(-1),
        x.min(),
        *x.max(-1),
        x.argmin(-1),
        (x > 1).any(-1),
        (x < 2).all(),
    ),
    "spreads": lambda x: (x.var(-1), *torch.std_mean(x, -1), x.std(), x.var(-1, correction=0)),
    "spread of a constant": lambda x: (x * 0).std(-1),
    "norms": lambda x: (x.norm(dim=-1), x.norm(1), F.normalize(x, dim=-1), x.norm(math.inf, -1)),
    "products": lambda x: (
        x.prod(-1),
        x.logsumexp(-1),
        x.cumsum(-1),
        x.cumprod(-1),
        x.cummax(-1)[0],
    ),
    "a norm in parts": lambda x: torch.linalg.vector_norm(x[..., 4:], -3.5, -1),
    "cosine": lambda x: F.cosine_similarity(x, x.cos(), -1),
    "softmax": lambda x: (x.softmax(-1), x.log_softmax(-1), x.softmax(1)),
    "sort": lambda x: (
        *x.sort(-1),
        *x.topk(3),
        x.sort(descending=True)[0],
        x.topk(2, largest=False)[0],
    ),
    "gram matrix": lambda x: (x @ x.mT / x.shape[-1], x.mT @ x, torch.einsum("bct,bdt->bcd", x, x)),
    "vectors": weighted(lambda x, w: (x[0].T @ w, x[0, 0] @ x[0, 1]), (4,)),
    "group norm": layer(nn.GroupNorm(2, 4)),
    "instance norm": layer(nn.InstanceNorm1d(4, affine=True)),
    "batch norm": layer(nn.BatchNorm1d(4).eval()),
    "layer norm": on_tokens(nn.LayerNorm(4)),
    "layer norm over time": lambda x: F.layer_norm(x, x.shape[1:]),
    "RMS norm": on_tokens(nn.RMSNorm(4)),
    "response norm": layer(nn.LocalResponseNorm(2)),
    "gates": lambda x: F.glu(x, 1),
    "PReLU": layer(nn.PReLU(4)),
    "weights under NaN": weighted(lambda x, w: (w / x + x.abs() ** w, x.abs().log() * w), (4, 1)),
    "numbers from the length": lambda x: (
        x / math.sqrt(x.shape[-1]),
        x.shape[-1] - x,
        x ** len(x[0, 0]),
    ),
    "whole numbers": lambda x: (x * 9).long() // (x.abs() + 1).long() % x.shape[-1],
    "constants": lambda x: (
        x * torch.linspace(0, 1, x.shape[-1]).double().round(decimals=3),
        torch.full(x.shape, x.numel()),
    ),
    "like": lambda x: (torch.ones_like(x), x.new_full((1, x.size(2)), 2), x.new_zeros(1, 3)),
    "positions": positions,
    "learned positions": weighted(lambda x, table: x + table[:, : x.shape[-1]], (4, 20)),
    "embedding": Net(lambda x, table: table((x[:, 0].abs() * 2).long()), nn.Embedding(20, 3)),
    "indices": lambda x: (
        x[..., [0, -2, 1]],
        x[:, [2, 0]],
        x.gather(-1, x.argmax(-1, keepdim=True)),
    ),
    "indices from the length": lambda x: x.index_select(-1, torch.arange(0, x.shape[-1], 2)),
    "nearest code": weighted(
        lambda x, codes: codes[torch.cdist(x.mT, codes[None]).argmin(-1)], (30, 4)
    ),
    "one hot": lambda x: (
        torch.zeros_like(x).scatter_(1, x.argmax(1, True), 1),
        F.one_hot(x.argmax(1), 4),
    ),
    "Fourier across channels": lambda x: torch.view_as_real(torch.fft.rfft(x, dim=1)),
    "STFT": lambda x: (spectrum(x).abs()[None], spectrum(x, pad_mode="constant").real[None]),
    "inverse STFT": lambda x: torch.istft(spectrum(x).sin(), 6, 2, window=hann(x))[None],
    "inverse STFT to a length": lambda x: torch.istft(
        spectrum(x).sin(), 6, 2, window=hann(x), length=x.shape[-1]
    )[None],
    "a loop over time": step_by_step,
    "a sum into a constant": accumulated,
    "a write to the end": set_item((..., slice(-2, None)), 7),
    "a write to the start": set_item((..., slice(0, -3)), lambda x: x[..., 3:] * 3),
    "a write to a channel": set_item((slice(None), 1), lambda x: x[:, 0] * 3),
    "a masked write": written(lambda x: x.__setitem__(x > 1, 5)),
    "a write past autograd": written(lambda x: x.data.clamp_(-1, 1)),
    "a write with out": written(lambda x: torch.mul(x.detach(), 2, out=x.detach())),
    "a copy is no view": lambda x: (x.mT.contiguous().add_(1), x),
    "a write into a constant": weighted(into_a_constant, (1,)),
    "a write into a detached tensor": weighted(into_a_detached, (1,)),
    "a write of numbers": masks,
    "a write at indices": set_item((..., [0, -1]), lambda x: x[..., 1:3] * 2),
    "a running sum in place": written(lambda x: x.mT.cumsum_(1)),
    "overlap and add": overlap_and_add,
    "a scatter over time": lambda x: x.scatter(2, x.argsort(-1), x.sin()),
    "indices apart": lambda x: x[torch.arange(1), :, torch.tensor([x.shape[-1] - 1])],
    "the place of the largest": lambda x: (x.argmax(), x.argmin(keepdim=True), *x.aminmax()),
    "ties": lambda x: x.gather(-1, (x > 9).byte().topk(5)[1]).isfinite(),
    "a term with one cell": lambda x: torch.baddbmm(x[..., 4:], x[..., :3], x[:, :3, 4:].cos()),
    "a term that is broadcast": lambda x: torch.baddbmm(
        x[..., : 1 if x.shape[-1] < 10 else None], x[..., :3], x[:, :3]
    ),
    "losses": lambda x: [
        *[
            loss(x.sigmoid(), x.cos().abs().detach())
            for loss in (F.mse_loss, F.huber_loss, F.binary_cross_entropy)
        ],
        *(F.cross_entropy(x, x.argmin(1)), F.cross_entropy(x[0].T, x[0].argmin(0), ignore_index=1)),
    ],
    "packed sequences": Net(packed, nn.LSTM(4, 3, bidirectional=True)),
    "an instance norm by batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "a batch norm with no averages": layer(nn.BatchNorm1d(4, track_running_stats=False).eval()),
    "a window from the length": lambda x: x * torch.hann_window(x.shape[-1]),
    "a test for gradients": lambda x: (
        x * (x.detach().requires_grad + torch.ones_like(x).requires_grad + 1)
    ),
    "numbers from tensors": lambda x: (
        x + torch.tensor([x.detach().mean()]) + float(f"{x.sum():.1f}")
    ),
    "no gradient": lambda x: x * torch.no_grad()(torch.sin)(x),
    "values": lambda x: x * 2 if x.mean() > 0 else x[..., : int(x.abs().max() * 2)],
    "NumPy": lambda x: x + torch.from_numpy(x.detach().numpy().cumsum(-1)),
}

ON_IMAGES = {
    **{
        f"{mode} convolution": layer(nn.Conv2d(4, 3, (3, 4), (2, 1), (1, 3), padding_mode=mode))
        for mode in ("zeros", "reflect", "replicate", "circular")
    },
    "crop and pad": lambda x: [
        F.pad(x, (-1, 2, 3, -2), m) for m in ("constant", "reflect", "circular")
    ],
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "dilated max pool": lambda x: F.max_pool2d(x - 9, 2, 1, 1, 2),
    **{
        f"average pool {ceil} {counts} {divisor}": layer(
            nn.AvgPool2d((3, 2), 2, 1, ceil, counts, divisor)
        )
        for ceil, counts, divisor in itertools.product((False, True), (False, True), (None, 5))
    },
    "norm pool": lambda x: (F.lp_pool2d(x, 2, 2), F.lp_pool2d(x, 2, 2, ceil_mode=True)),
    "global pools": lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, x.shape[2:])),
    "adaptive pools": lambda x: [
        pool(x, n)
        for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d)
        for n in (1, (3, 7), (None, 2))
    ],
    "shuffles": lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)),
    "turns": lambda x: (x.rot90(1, (2, 3)), x.permute(0, 3, 1, 2), x.mT.reshape(x.shape)),
    "tokens and back": lambda x: x.flatten(2).cumsum(-1).view(x.shape),
    "rows as a batch": weighted(
        lambda x, w: F.conv1d(x[0].transpose(0, 1), w, padding=1)[None], (2, 4, 3)
    ),
    "blocks": lambda x: F.fold(F.unfold(x, 3, 1, 1, 2).cos(), x.shape[2:], 3, 1, 1, 2),
    "unpooling": lambda x: F.max_unpool2d(
        *F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape
    ),
    "warping": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).sin(), align_corners=False),
    "branches": padded_to_even,
    "a write to the tokens": written(lambda x: x.flatten(2)[..., 5:].mul_(3)),
    "a write to a turned view": written(lambda x: x.mT.relu_()),
    "channels last": Net(
        lambda x, conv: (
            conv(x.contiguous(memory_format=torch.channels_last)).permute(0, 2, 3, 1).view(1, -1, 3)
        ),
        nn.Conv2d(4, 3, 3),
    ),
    "resized positions": weighted(
        lambda x, table: x + F.interpolate(table, x.shape[2:], mode="bicubic"), (1, 4, 5, 5)
    ),
    "attention": attend,
    "causal attention": lambda x: (
        attend(x, is_causal=True),
        attend(x, slice(7, None), is_causal=True),
    ),
    "masked attention": lambda x: attend(x, attn_mask=distances(x).abs() < 3),
    "biased attention": weighted(
        lambda x, table: attend(x, attn_mask=table[distances(x).abs()]), (99,)
    ),
    "attention on three axes": lambda x: F.scaled_dot_product_attention(
        *[x.flatten(2).mT] * 3, is_causal=True
    ),
    "multi-head attention": Net(
        lambda x, m: m(*[x.flatten(2).mT] * 3), nn.MultiheadAttention(4, 2, batch_first=True)
    ),
    "transformer": on_tokens(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)),
    "sampling a fixed image": weighted(
        lambda x, image: F.grid_sample(
            image, x[:, :2].permute(0, 2, 3, 1).nan_to_num(), align_corners=True
        ),
        (1, 2, 5, 5),
    ),
}

ON_VOLUMES = {
    "3D": layer(
        nn.Sequential(
            nn.Conv3d(2, 2, 3, 1, 1), nn.AvgPool3d(2, ceil_mode=True), nn.InstanceNorm3d(2)
        )
    ),
    "trilinear": lambda x: F.interpolate(x, scale_factor=1.5, mode="trilinear"),
}
CASES = {
    name: (case, shapes)
    for cases, shapes in [(ON_CLIPS, CLIPS), (ON_IMAGES, IMAGES), (ON_VOLUMES, VOLUMES)]
    for name, case in cases.items()
}
# These have a longest length, or loop over it.
LIMITED_LENGTH = {"learned positions", "biased attention", "packed sequences"}
# These do other things at each size.
GROW = {
    "pieces of a fixed length",
    "a loop over time",
    "values",
    "NumPy",
    "squeeze",
    "numbers from tensors",
    "a window from the length",
    "a write of numbers",
}


def model_of(case):
    model = (case if isinstance(case, nn.Module) else Net(case)).double()
    torch.manual_seed(0)
    for weight in model.parameters():
        nn.init.normal_(weight)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_an_operation_is_exact_and_its_work_does_not_grow_with_the_items(name):
    case, shapes = CASES[name]
    model, step = model_of(case), -1 if name in LIMITED_LENGTH else 12
    assert_like_the_loop(model, items_of(*shapes))
    if name not in GROW:
        more = [(shape[0], *[n + step for n in shape[1:]]) for shape in dict.fromkeys(shapes)]
        few, many = (operations_of(model, items_of(*each)) for each in (shapes, [*shapes, *more]))
        assert many - few < len(more)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", only([torch.float32], of=[torch.float32, torch.float64]))
@pytest.mark.parametrize(
    "options",
    [
        *[{"mode": mode} for mode in ("nearest", "nearest-exact", "area")],
        {"mode": "lanczos", "antialias": True},
        *[
            {"mode": mode, "align_corners": corners, "antialias": antialias}
            for mode, corners, antialias in itertools.product(
                ("bilinear", "bicubic"), *[(False, True)] * 2
            )
        ],
    ],
    ids=str,
)
def test_a_resize_samples_where_pytorch_does(options, dtype):
    def resizes(x):
        # With antialias, PyTorch's gradient is not that of its result if a length stays the same.
        least = 1.6 if options.get("antialias") else 1.1
        ways = [{"scale_factor": factor} for factor in (2, 0.7, (least, 3.3), 1)]
        ways += [{"scale_factor": 1.7, "recompute_scale_factor": True}, {"size": (1, 82)}]
        ways += [{"size": [2 * n - 1 for n in x.shape[2:]]}]
        return [F.interpolate(x, **way, **options) for way in ways]

    items = items_of((1, 2, 26), (1, 9, 5), (1, 21, 14), (1, 6, 3), dtype=dtype)
    assert_like_the_loop(Net(resizes), items, 1e-10 if dtype == torch.float64 else 1e-5)


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: nn.LSTM(4, 3, 2, **options),
        lambda **options: nn.LSTM(4, 3, proj_size=2, bias=False, **options),
        lambda **options: nn.GRU(4, 3, 2, **options),
        lambda **options: nn.RNN(4, 3, nonlinearity="relu", **options),
    ],
)
@pytest.mark.parametrize(
    ("bidirectional", "batch_first"), [(True, True), (True, False), (False, True)]
)
def test_a_recurrence_starts_and_stops_at_the_items_ends(make, bidirectional, batch_first):
    def run(x, rnn):
        y, states = rnn(x.mT if batch_first else x.permute(2, 0, 1))
        return y.view(1, len(x.mT[0]), -1), [each.view(1, -1) for each in states]

    rnn = make(bidirectional=bidirectional, batch_first=batch_first)
    assert_like_the_loop(model_of(Net(run, rnn)), items_of(*CLIPS))


@pytest.mark.parametrize(
    "function",
    [
        torch.fft.rfft,
        lambda x: x.median(-1),
        lambda x: x.mode(-1),
        lambda x: F.embedding((x > 0).long(), torch.ones(2, 2), scale_grad_by_freq=True),
        lambda x: F.ctc_loss(x.permute(2, 0, 1), torch.ones(1, 2).long(), [4], [2]),
        lambda x: x[x > 0],
        lambda x: F.adaptive_max_pool1d(x, 2, return_indices=True),
        lambda x: torch.linalg.matrix_norm(x, "nuc"),
        nn.InstanceNorm1d(4, track_running_stats=True).double(),
    ],
)
def test_what_cannot_be_exact_is_refused(function):
    model = nn.Sequential(
        nn.Identity(), function if isinstance(function, nn.Module) else Net(function)
    )
    with pytest.raises(ValueError, match=r"cannot be exact: 1 \((Net|InstanceNorm1d)\) "):
        run_batch(model, items_of(*CLIPS))


def test_an_axis_that_all_items_share_takes_any_operation():
    model = Net(
        lambda x: (torch.fft.fft(x.mean(-1)).abs(), x.mean(-1).median(), x.mean(-1).diag_embed())
    )
    assert_like_the_loop(model, items_of(*CLIPS))


def test_an_index_past_an_items_end_fails():
    with pytest.raises(IndexError):
        run_batch(Net(lambda x: x[..., [6]]), items_of(*CLIPS))


MODES = [
    *("zeros", "reflect", "symmetric", "replicate", "circular", "extrapolate"),
    *("mean", "median", "maximum", "minimum", "linear_ramp", 2.5),
    *("antireflect", "antisymmetric"),
    anypad.Statistic("mean", 2),
    anypad.Circular(-1, 3),
    anypad.Circular(on_grid=True),
    anypad.Dirichlet(2),
    anypad.Sides(anypad.Neumann(1), anypad.Robin(1, 2, 3)),
    [anypad.Circular(-1), anypad.Dirichlet(2)],
    [anypad.Pole(-1), "circular"],
    [anypad.Sides("zeros", anypad.NorthFold(-1, "T")), "circular"],
]
GLOBES = (2, 6, 12), (2, 9, 4), (2, 7, 8)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_each_item_meets_any_boundary_at_its_own_end(mode):
    layers = [
        anypad.nn.Pad([(3, 2), (2, 4)], mode, axes=(-2, -1)),
        anypad.nn.Conv2d(2, 2, 3, padding="same", padding_mode=mode),
        anypad.nn.MaxPool2d(3, (2, 1), "same", padding_mode=mode),
    ]
    assert_like_the_loop(model_of(nn.Sequential(*layers)), items_of(*GLOBES))


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_the_work_of_a_boundary_does_not_grow_with_the_items(mode):
    model = model_of(anypad.nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode))
    more = [(2, rows + 4, columns + 8) for _, rows, columns in GLOBES]
    few, many = (operations_of(model, items_of(*each)) for each in (GLOBES, [*GLOBES, *more]))
    assert many - few < len(more)


@pytest.mark.parametrize(
    "case",
    [
        anypad.nn.Conv2d(2, 2, 3, 2, "same", padding_mode="partial"),
        anypad.nn.Conv2d(2, 2, 3, 1, "causal", groups=2, padding_mode="reflect"),
        anypad.nn.ConvTranspose2d(2, 2, 3, 2, "same", padding_mode=("reflect", "circular")),
        anypad.nn.AvgPool2d(3, 2, "same", count_include_pad=False),
        anypad.nn.Pad(9, "reflect", axes=-1),
        anypad.nn.Pad(1, value=nn.Parameter(torch.ones(2, 1, 1)), axes=(-2, -1)),
        Net(lambda x: anypad.pad_to(x, multiple_of=4, mode="symmetric", axes=(-2, -1))[0]),
        Net(lambda x: anypad.correlate(x, [[1.0, 2, 3], [4, 5, 6]], "circular")),
    ],
    ids=lambda case: type(case).__name__,
)
def test_anypads_own_functions_and_layers(case):
    assert_like_the_loop(model_of(case), items_of(*GLOBES))


@pytest.mark.parametrize(
    ("grid", "faces"), [(anypad.HEALPix(1), 12), (anypad.CubedSphere(1, "fv3"), 6)]
)
def test_a_grid_of_faces(grid, faces):
    model = Net(lambda x: anypad.pad(x, {-2: 1, -1: 1}, grid))
    assert_like_the_loop(model, items_of(*[(faces, n, n) for n in (4, 2, 3)]))
