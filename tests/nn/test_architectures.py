"""Other people's models become seamless, and still train, compile and export."""

import copy
import pickle
from functools import partial

import pytest
import torch
from architectures import ALL, ARCHITECTURES, Part, PatchedByHand, build, vae
from effort import only
from networks import in_the_middle, noise, seam
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from anypad.audit import audit, find_seam
from anypad.nn import convert, revert, run_tiled

pytestmark = pytest.mark.slow
ROUNDING = 1e-6  # Some of them compute their attention in float32.


def converted(name):
    model, x, stride = build(name)
    return convert(model, "circular"), x, stride


@pytest.mark.parametrize("name", ALL)
@torch.no_grad()
def test_the_law(name):
    """It gives what the original gives in the middle of a repeated input."""
    (model, x, stride), (*_, is_local, axes) = build(name), ALL[name]
    plain, keys = model(x), list(model.state_dict())
    if is_local:
        expected = in_the_middle(model, x, axes, repeats=11 if x.shape[-1] > 9 * stride else 9)
    else:
        with PatchedByHand(len(axes)):
            expected = model(x)
    assert (plain - expected).abs().max() > 1e-3 * expected.abs().max()
    convert(model, "circular")
    for _ in range(2):  # The second call runs most modules with no function mode.
        assert (model(x) - expected).abs().max() < ROUNDING * expected.abs().max()
    assert max(seam(model, x, stride, axis) for axis in axes) < ROUNDING
    assert list(model.state_dict()) == keys
    assert torch.equal(copy.deepcopy(model)(x), model(x))
    assert torch.equal(revert(model)(x), plain)


@pytest.mark.parametrize("name", only([*ALL][1::3], of=ALL))
def test_an_example_finds_no_seam(name):
    model, x, _ = build(name)
    convert(model, "circular", example=x)
    # Pickle refuses these ones' local functions or parametrizations, as it does others' once run.
    if name.split()[0] not in ("BiT", "UperNet", "HiFi-GAN", "Encodec"):
        assert torch.equal(pickle.loads(pickle.dumps(converted(name)[0]))(x), model(x))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gradients_under_checkpointing(name):
    model, x, _ = converted(name)
    inputs = [x.requires_grad_(), next(model.parameters())]

    def gradients():
        y = model(x)
        (y * noise(*y.shape)).sum().backward()
        found = [each.grad for each in inputs]
        x.grad = None
        model.zero_grad()
        return found

    expected = gradients()
    blocks = [block for block in model.model.modules() if next(block.children(), None)]
    for block in blocks[1::2]:
        if not isinstance(block, (nn.ModuleList, nn.ModuleDict)):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert_close(gradients(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_librarys_own_checkpointing(reentrant):
    model, x, _ = converted("AutoencoderKL encoder")
    (expected,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)
    model.model.enable_gradient_checkpointing(partial(checkpoint, use_reentrant=reentrant))
    model(x).square().sum().backward()
    assert_close(x.grad, expected)


@pytest.mark.parametrize("name", only([*ARCHITECTURES][::2], of=ARCHITECTURES))
def test_it_exports(name):
    model, x, _ = converted(name)
    with torch.no_grad():
        expected = model(x)
        assert_close(torch.export.export(model, (x,)).module()(x), expected)


# Dynamo takes up to a second for each layer. These have a convolution of their own, pads that
# depend on the size, pools, interpolation, attention, and the classes of both libraries.
@pytest.mark.parametrize(
    "name", only(["BiT", "SegFormer", "AutoencoderKL encoder"], of=ARCHITECTURES)
)
def test_it_compiles(name):
    model, x, _ = converted(name)
    with torch.no_grad():
        expected = model(x)
        assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)


def test_a_saved_model_has_its_own_class(tmp_path):
    model = convert(vae(), "circular")
    model.save_pretrained(tmp_path)
    assert type(vae()).from_pretrained(tmp_path).config["_class_name"] == "AutoencoderKL"


@pytest.mark.parametrize(
    "name", ["ResNet", "RegNet", "BiT", "ConvNeXt V2", "MobileNet V2", "EfficientNet"]
)
def test_tiles(name):
    model, _, stride = build(name)
    x = noise(1, 3, 2 * stride + 3, 9 * stride + 5)
    assert_close(run_tiled(model, x, 5 * stride), model(x).detach())


def test_a_vae_is_tiled_past_its_attention():
    model, z = vae().double().eval(), noise(1, 4, 20, 26)
    with pytest.raises(ValueError, match="mid_block.attentions.0"):
        run_tiled(model.decoder, z, 16)
    for whole in ("mid_block", "mid_block.attentions.0"):
        assert_close(run_tiled(model.decoder, z, 16, whole=whole), model.decoder(z).detach())


@pytest.mark.parametrize("name", ["Encodec encoder", "Encodec decoder", "Mimi encoder"])
def test_sound_is_tiled(name):
    model, x, _ = build(name)
    x = noise(*x.shape[:2], 5 * x.shape[2] + 3)
    assert_close(run_tiled(model, x, x.shape[2] // 3), model(x).detach())


def test_the_audit_keeps_a_vaes_size():
    report = audit(Part(vae(), "sample"), (1, 3, 32, 32))
    assert (report.even_sizes, report.stride, report.reach) == ((None, None), (2, 2), (None, None))
    assert "Use inputs of 34x34" in " ".join(
        str(audit(Part(vae(), "sample"), (1, 3, 33, 33))).split()
    )


def test_the_audit_of_upernet():
    import transformers

    model = transformers.UperNetForSemanticSegmentation(transformers.UperNetConfig())
    model.eval()(torch.ones(1, 3, 64, 64))  # From now on, it gathers its features by hooks.
    report = audit(model, (1, 3, 128, 128))
    assert report.stride == (32, 32) and len(report.layers) > 50


def test_further_arguments():
    model, x, _ = build("UNet2DCondition")
    further = {"args": (3,), "kwargs": {"encoder_hidden_states": noise(1, 2, 4)}}
    assert audit(model.model, x.shape, **further).stride == (2, 2)
    assert find_seam(model.model, x, **further) == "conv_in"
