"""`stream` on whole models: their answers, their work, and the life of a stream."""

import copy
import dataclasses
import gc
import itertools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import architectures
import pytest
import torch
import torch.nn.functional as F
from effort import slow
from networks import Net
from streams import assert_like_the_whole, chunks_of, clip, fed, multiplications
from torch import nn
from torch.overrides import TorchFunctionMode

import anypad
from anypad.nn import stream


def assert_close(chunks, expected, axis=-1):
    torch.testing.assert_close(torch.cat(chunks, axis), expected.detach())


@pytest.mark.parametrize("kind", [nn.Conv1d, anypad.nn.Conv1d])
def test_a_reflecting_layer_waits_for_one_cell(kind):
    layer = kind(1, 1, 3, padding=1, padding_mode="reflect", bias=False)
    nn.init.ones_(layer.weight)
    s = stream(layer)
    assert s.push(torch.tensor([[1.0, 2]])).tolist() == [[5]]
    assert s.latency == 1
    assert s.push(torch.tensor([[4.0]])).tolist() == [[7]]
    assert s.flush().tolist() == [[8]]


def tcn(channels=4, layers=4):
    """It pads both sides and cuts the end off, as the first TCN did."""

    def block(x, first, second):
        y = first(x)[..., : -first.padding[0]].relu()
        return F.relu(x + second(y)[..., : -second.padding[0]].contiguous())

    convs = [
        [nn.Conv1d(channels, channels, 3, 1, 2 << i, 1 << i) for _ in "ab"] for i in range(layers)
    ]
    return nn.Sequential(*[Net(block, *pair) for pair in convs])


def unet():
    def level(x, before, inner, up, after):
        skip = before(x).tanh()
        y = up(inner(F.max_pool1d(skip, 2, ceil_mode=True)))[..., : skip.shape[-1]]
        return after(torch.cat([skip, y], 1))

    model = nn.Conv1d(4, 4, 3, padding=1)
    for up in nn.ConvTranspose1d(4, 4, 4, 2, 1), nn.Upsample(scale_factor=2, mode="linear"):
        model = Net(level, nn.Conv1d(4, 4, 5, padding=2), model, up, nn.Conv1d(8, 4, 3, padding=1))
    return model


def spectrogram_network():
    def forward(x, convs, gru):
        window = torch.hann_window(16, dtype=x.dtype)
        y = convs(torch.stft(x, 16, 4, window=window, return_complex=True).abs()[:, None])
        return gru(y.flatten(1, 2).mT)[0]

    convs = nn.Sequential(nn.Conv2d(1, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.ELU())
    return Net(forward, convs, nn.GRU(10, 3, batch_first=True))


def video_stack():
    def causal(x, conv):
        return F.silu(conv(F.pad(torch.cat([x[:, :, :1]] * 2 + [x], 2), (1, 1, 1, 1))))

    def doubled(x):
        """The first frame is a picture of its own."""
        return torch.cat([x[:, :, :1], x[:, :, 1:].repeat_interleave(2, 2)], 2)

    first, down, last = (Net(causal, nn.Conv3d(2, 2, 3, stride)) for stride in (1, 2, 1))
    return nn.Sequential(first, down, Net(doubled), last)


def encodec(part):
    return getattr(architectures.transformer("Encodec", **architectures.CODEC).model, part)


OWN = {
    "TCN": (tcn, (2, 4, 70), -1),
    "U-Net": (unet, (2, 4, 70), -1),
    "spectrogram network": (spectrogram_network, (2, 100), 1),
    "causal video stack": (video_stack, (1, 2, 13, 4, 6), 2),
    "Encodec encoder with its LSTM": (lambda: encodec("encoder"), (2, 1, 100), -1),
    "Encodec decoder with its LSTM": (lambda: encodec("decoder"), (2, 4, 13), -1),
}
OTHERS = "Mimi encoder", "Mimi decoder", "DAC encoder", "DAC decoder", "HiFi-GAN", "BigVGAN"
OTHERS += "Vocos", "STFT and inverse", "ResNet", "ConvNeXt", "AutoencoderTiny"


@pytest.mark.parametrize("name", [*[*OWN][:4], *map(slow, [*OWN][4:]), *map(slow, OTHERS)])
def test_an_architecture_gives_the_answer_of_the_whole_clip_for_the_same_work(name):
    torch.manual_seed(0)
    if name in OWN:
        make, shape, axis = OWN[name]
        model, x = make().double().eval(), torch.randn(shape, dtype=torch.float64)
    else:
        (model, x, _), axis = architectures.build(name), -1
    s, whole = stream(model, axis=axis), multiplications(lambda: model(x))
    both = multiplications(lambda: assert_like_the_whole(model, x, axis=axis, s=s))
    assert whole < both <= whole + 1.02 * whole
    assert_like_the_whole(model, x.narrow(axis, 0, x.shape[axis] // 5 | 1), [2], axis, s)


LATENCIES = {
    "causal": (tcn, 0),
    "centred": (lambda: nn.Sequential(*[nn.Conv1d(4, 4, 5, 1, 2 * d, d) for d in (1, 3)]), 8),
    "a stride's own cells": (lambda: nn.Conv1d(4, 4, 4, 4), 0),
    "one more than those": (lambda: nn.Conv1d(4, 4, 6, 4, 1), 1),
    "a causal reflection": (
        lambda: anypad.nn.Conv1d(4, 4, 4, 1, "causal", padding_mode="reflect"),
        3,
    ),
    "transposed": (lambda: nn.ConvTranspose1d(4, 4, 8, 4, 2), 1),
}


@pytest.mark.parametrize("name", LATENCIES)
def test_the_latency_is_known_from_the_first_push(name):
    make, latency = LATENCIES[name]
    s = stream(make())
    assert s.latency is None
    s.push(torch.ones(4, 0))
    assert s.latency == latency


@pytest.fixture
def model():
    """It has each kind of state: kept cells, an overlap, a recurrence and a delayed skip."""

    def forward(x, down, lstm, up):
        return x + up(lstm(down(x).mT)[0].mT)[..., : x.shape[-1]]

    torch.manual_seed(0)
    down, up = nn.Conv1d(2, 3, 5, 2, 2, padding_mode="reflect"), nn.ConvTranspose1d(3, 2, 4, 2, 1)
    return Net(forward, down, nn.LSTM(3, 3, batch_first=True), up).double()


@pytest.fixture
def x():
    return clip((1, 2, 0), 30)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x.repeat(2, 1, 1), ValueError, r"shape \(2, 2, 20\).* have \(1, 2, n\)"),
        (lambda x: x[0], ValueError, r"shape \(2, 20\)"),
        (lambda x: x[0, 0, 0], ValueError, r"axis is -1, but the chunk has shape \(\)"),
        (lambda x: x.float(), TypeError, "float32, but the clip has torch.float64"),
        (lambda x: x.to("meta"), ValueError, "on meta, but the clip is on cpu"),
        (lambda x: x.numpy(), TypeError, "must be a tensor"),
    ],
)
def test_a_chunk_of_another_kind_leaves_the_stream_as_it_was(model, x, spoil, error, message):
    s = stream(model)
    first = s.push(x[..., :10])
    with pytest.raises(error, match=message):
        s.push(spoil(x[..., 10:]))
    assert_close([first, *fed(s, x[..., 10:])], model(x))


class Interrupting(TorchFunctionMode):
    def __init__(self, calls):
        self.calls = calls

    def __torch_function__(self, function, _, args=(), kwargs=None):
        self.calls -= (
            has_tensor := any(map(torch.is_tensor, args))
        )  # Calls with no tensor restore PyTorch's settings.
        if self.calls == -1 and has_tensor:
            raise KeyboardInterrupt
        return function(*args, **kwargs or {})


def test_an_interrupt_at_any_call_leaves_the_stream_as_it_was(model, x):
    s, results, interrupts = stream(model), [], 0
    for step in [*[lambda c=chunk: s.push(c) for chunk in x.split(10, -1)], s.flush]:
        # A plan takes thousands of calls, so only some of those are tried.
        for calls in itertools.chain(range(60), (4**n for n in itertools.count(3))):
            try:
                with Interrupting(calls):
                    results.append(step())
                break
            except KeyboardInterrupt:
                interrupts += 1
    assert interrupts > 100
    assert_close(results, model(x))
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("copier", [copy.copy, copy.deepcopy])
def test_a_copy_goes_on_from_the_same_place(model, x, copier):
    s, other = stream(model), torch.cat([x[..., :11], clip(x.shape, 8)], -1)
    first, twin = s.push(x[..., :11]), copier(s)
    assert_close([first, *fed(s, x[..., 11:])], model(x))
    assert_close([first, *fed(twin, other[..., 11:])], model(other))


def test_threads_share_a_model_that_stays_as_it_was(model, x):
    before = repr([vars(each) for each in model.modules()])
    clips, start, planned = (
        [clip(x.shape, 25 + n) for n in range(4)],
        threading.Barrier(4),
        stream(model),
    )
    planned.push(x[..., :0])

    def run(s, x):
        start.wait()
        return fed(s, x), model(x)

    with ThreadPoolExecutor(4) as pool:
        streams = stream(model), stream(model), planned, copy.copy(planned)
        for results, expected in pool.map(run, streams, clips):
            assert_close(results, expected)
    assert repr([vars(each) for each in model.modules()]) == before


def test_chunks_and_results_are_the_callers_to_change(model, x):
    model, buffer, results = nn.Sequential(nn.ReLU(inplace=True), model), clip(x.shape, 5), []
    s = stream(model)
    for chunk in x.split(5, -1):
        y = s.push(buffer.copy_(chunk))
        assert torch.equal(buffer, chunk)
        results.append(y.clone())
        y.fill_(9)
    assert_close([*results, s.flush()], model(x))


def test_there_are_no_gradients_but_a_result_can_enter_a_graph(model, x):
    results = fed(stream(model), x.requires_grad_())
    assert not any(y.requires_grad or y.is_inference() for y in results)


def test_a_new_clip_may_have_another_kind_and_other_weights(model, x):
    s = assert_like_the_whole(model, x)
    s.push(x)
    s.reset()
    assert_like_the_whole(model, x.repeat(3, 1, 1), s=s)
    negate(model)
    assert_like_the_whole(model, x.repeat(3, 1, 1), s=s)
    assert_like_the_whole(model.float(), x.float(), s=s)


def test_a_new_clip_sees_a_change_to_anything_that_the_code_reads(x):
    config, gain = types.SimpleNamespace(shift=1), torch.ones(())
    model = Net(lambda x: F.pad(x, (config.shift, 0)) * gain.item())
    s = assert_like_the_whole(model, x)
    config.shift = 3
    assert_like_the_whole(model, x, s=s)
    gain.data.fill_(2)
    assert_like_the_whole(model, x, s=s)


def negate(model):
    model.load_state_dict({name: -value for name, value in model.state_dict().items()})


def test_a_weight_that_changes_during_a_clip_is_refused(model, x):
    s = assert_like_the_whole(model, x)
    s.push(x)
    negate(model)
    for go_on in (lambda: s.push(x), s.flush):
        with pytest.raises(ValueError, match="changed in place during the clip"):
            go_on()
    s.reset()
    assert_like_the_whole(model, x, s=s)


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_that_pytorch_does_not_count_is_refused_at_the_flush(mode, which, x):
    with mode():
        gain, shift, conv = torch.ones(()), torch.ones(2, 1), nn.Conv1d(2, 2, 3).double()
        s = stream(Net(lambda x, conv, gain: conv(x) * gain + shift, conv), args=[gain])
        s.push(x)
        (gain, shift, conv.weight)[which].data.mul_(2)
        with pytest.raises(ValueError, match="changed in place during the clip"):
            s.flush()


def test_weights_may_change_after_empty_chunks_and_unread_ones_at_any_time(x):
    used = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 2, 3))
    model = Net(lambda x, used, _: used(x), used, nn.Linear(2, 2)).double()
    s = stream(model)
    s.push(x[..., :0])
    negate(model)
    first = s.push(x[..., :9])
    negate(model.layers[1])
    assert_close([first, *fed(s, x[..., 9:])], model(x))


def test_a_tensor_that_a_hook_keeps_says_that_it_has_no_values(model, x):
    features = []
    model.layers[0].register_forward_hook(lambda module, args, y: features.append(y))
    fed(stream(model), x)
    with pytest.raises(RuntimeError, match="no values.*Have the model return it"):
        features[-1].mean()


def test_code_that_does_not_repeat_itself_is_refused(x):
    runs = itertools.count()
    with pytest.raises(ValueError, match="does something else each time"):
        stream(Net(lambda x: x * next(runs))).push(x)


def test_a_later_clip_runs_the_code_only_at_its_start_and_its_end(model, x):
    s, runs = stream(model), []
    model.register_forward_hook(lambda *_: runs.append(1))
    fed(s, x)
    runs.clear()
    fed(s, x)
    assert len(runs) == 2


def test_a_result_may_be_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Result:
        sound: list
        rate: int

    result = stream(Net(lambda x: Result([2 * x], 16_000))).push(torch.ones(2))
    assert (type(result), result.sound[0].tolist(), result.rate) == (Result, [2, 2], 16_000)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.utils.parametrizations.weight_norm])
def test_a_model_that_is_in_training_keeps_its_gradients(wrap, x):
    model = wrap(nn.Conv1d(2, 2, 3).double())
    assert_close(fed(stream(model), x), model(x))
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_reach_of_seconds():
    model = nn.Conv1d(1, 1, 3, padding=50_000, dilation=50_000).double()
    assert assert_like_the_whole(model, clip((1, 0), 70_000), [30_000]).latency == 50_000


def test_a_part_of_the_model_may_turn_autocast_off():
    def forward(x, first, second):
        y = first(x).float()
        with torch.autocast("cpu", enabled=False):
            return second(y)

    model = Net(forward, *[nn.Conv1d(2, 2, 3, padding=1) for _ in range(2)])
    with torch.autocast("cpu"):
        assert_like_the_whole(model, torch.randn(1, 2, 20), atol=0.02, rtol=0)


def test_further_arguments_hold_for_the_whole_clip(x):
    class Conditioned(nn.Conv1d):
        def forward(self, x, speaker, *, gain=1):
            return super().forward(x + speaker[..., None]) * gain

    model, speaker = Conditioned(2, 2, 3, padding=1).double(), clip((1, 0), 2)
    s = stream(model, args=[speaker], kwargs={"gain": 3})
    assert_close(fed(s, x), model(x, speaker, gain=3))


def test_a_clip_keeps_the_autocast_of_its_first_push():
    model, x = tcn(layers=1), torch.randn(1, 4, 30)
    s = stream(model)
    with torch.autocast("cpu"):
        first, expected = s.push(x[..., :20]), model(x).detach()
    found = torch.cat([first, s.push(x[..., 20:]), s.flush()], -1)
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    assert (found - model(x)).abs().max() > 1e-4


def test_a_clip_that_is_too_short_for_the_model_can_go_on(model, x):
    s = stream(model)
    assert s.flush().shape == (0,)
    first = s.push(x[..., :2])
    with pytest.raises(ValueError, match="the model fails on a clip of 2 cells"):
        s.flush()
    assert_close([first, *fed(s, x[..., 2:])], model(x))
    assert s.flush().shape == (1, 2, 0)


def test_a_table_of_positions_ends_the_clip_with_an_error():
    table = torch.randn(100)
    s = stream(Net(lambda x: x + table[: x.shape[-1]]))
    assert_close([s.push(torch.zeros(99))], table[:99])
    with pytest.raises(ValueError, match="table that is too short for 101 cells"):
        s.push(torch.zeros(2))


def test_another_path_at_the_true_length_is_an_error():
    model = Net(lambda x, conv: conv(x) if x.shape[-1] != 77 else -conv(x), nn.Conv1d(1, 1, 3))
    s = stream(model)
    s.push(torch.ones(1, 77))
    with pytest.raises(ValueError, match="treats a clip of 77 cells unlike"):
        s.flush()


def test_bad_arguments(model):
    with pytest.raises(TypeError, match="Module"):
        stream(torch.relu)
    with pytest.raises(TypeError, match="axis"):
        stream(model, axis=1.0)
    with pytest.raises(ValueError, match=r"fails on a clip of 60 cells.*layers.0"):
        stream(model).push(clip((1, 3, 0), 5))


def held_by(s):
    """The objects that a stream leads to, and the bytes of their tensors."""
    found, waiting = {}, [s]
    while waiting:
        x = waiting.pop()
        is_shared = isinstance(x, (type, types.ModuleType)) or (type(x) is dict and "__name__" in x)
        if not (is_shared or id(x) in found):
            found[id(x)] = x
            waiting += gc.get_referents(x)
    tensors = [x for x in found.values() if type(x) is torch.Tensor and x.is_cpu]
    return len(found), sum(x.untyped_storage().nbytes() for x in tensors)


@pytest.mark.slow
def test_memory_is_flat_over_a_hundred_thousand_pushes():
    s, chunks = stream(nn.AvgPool1d(5, 2, 2)), chunks_of(torch.ones(1, 1000), [1, 2, 0, 1])
    held = []
    for count in (1, 99):
        for chunk in chunks * count:
            s.push(chunk)
        held.append(held_by(s))
    assert len(chunks) == 1000 and held[0] == held[1]


def test_a_long_chunk_is_not_kept(model, x):
    s = stream(model)
    s.push(x), s.push(x)
    before = held_by(s)[1]
    s.push(clip(x.shape, 3000))
    assert held_by(s)[1] <= before + 1000
