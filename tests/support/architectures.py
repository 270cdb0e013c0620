"""Other people's architectures, built small with random weights, and truths to hold them to."""

import warnings
from typing import Any, NamedTuple

import styles
import torch
import torch.nn.functional as F
from networks import Net
from torch import nn
from torch.overrides import TorchFunctionMode


class Architecture(NamedTuple):
    make: Any  # Gives a module from one tensor to another.
    shape: tuple
    stride: int
    is_local: bool = False  # True if no statistic or attention reaches along its axes.
    axes: tuple = (-2, -1)  # Those that wrap, in its input and its output.


class Part(nn.Module):
    """Calls a model or one of its methods, and picks an image from what that returns."""

    def __init__(self, model, path, method=None, **kwargs):
        super().__init__()
        self.model, self.path, self.method, self.kwargs = model, path, method, kwargs

    def forward(self, x):
        y = (getattr(self.model, self.method) if self.method else self.model)(x, **self.kwargs)
        for name in filter(None, self.path.split(".")):
            y = getattr(y, name)
        return y


def transformer(name, model="Model", path="last_hidden_state", **settings):
    import transformers

    config = getattr(transformers, f"{name}Config")(**settings)
    return Part(getattr(transformers, f"{name}{model}")(config), path)


def diffuser(name, **settings):
    import diffusers

    return getattr(diffusers, name)(**settings)


def vae(name="AutoencoderKL", **settings):
    return diffuser(
        name,
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        block_out_channels=[8, 8],
        norm_num_groups=2,
        **settings,
    )


def upernet():
    import transformers

    stages = ["stage1", "stage2"]
    backbone = transformers.ConvNextConfig(**CONVNEXT, out_features=stages)
    return transformer(
        *("UperNet", "ForSemanticSegmentation", "logits"),
        backbone_config=backbone,
        hidden_size=8,
        pool_scales=[1],
        use_auxiliary_head=False,
    )


def unet(name, **settings):
    blocks = {"block_out_channels": [8, 8], "layers_per_block": 1, "norm_num_groups": 2}
    return diffuser(name, in_channels=3, out_channels=3, **blocks, **settings)


def monai(name, **settings):
    from monai.networks import nets

    return getattr(nets, name)(**settings)


def codec(name, part, **settings):
    """The convolutions of a codec. An LSTM has a seam of its own."""
    model = getattr(transformer(name, **settings).model, part)
    model = getattr(model, f"{part}_seanet", model)
    layers = getattr(model, "layers", [])
    for index in [i for i, layer in enumerate(layers) if "LSTM" in type(layer).__name__]:
        layers[index] = nn.Identity()
    return model


def hifigan():
    import transformers

    config = transformers.SpeechT5HifiGanConfig(
        model_in_dim=4,
        upsample_initial_channel=8,
        upsample_rates=[4, 2],
        upsample_kernel_sizes=[8, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1, 3]],
    )
    return Net(lambda x, model: model(x.mT), transformers.SpeechT5HifiGan(config))


def bigvgan():
    from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as omni

    return nn.Sequential(nn.ConvTranspose1d(2, 2, 4, 2, 1), omni.AMPBlock(2))


def sana():
    blocks = {"block_types": ("ResBlock", "EfficientViTBlock"), "block_out_channels": (8, 8)}
    blocks |= {"layers_per_block": (1, 1), "qkv_multiscales": ((), (5,))}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in blocks.items()}
    return diffuser("AutoencoderDC", latent_channels=4, attention_head_dim=2, **halves)


def wan():
    settings = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1}
    return diffuser("AutoencoderKLWan", temperal_downsample=[True], **settings)


def video(name, **settings):
    return diffuser(name, latent_channels=4, layers_per_block=1, norm_num_groups=2, **settings)


def hunyuan():
    return video(
        "AutoencoderKLHunyuanVideo",
        down_block_types=["HunyuanVideoDownBlock3D"] * 3,
        up_block_types=["HunyuanVideoUpBlock3D"] * 3,
        block_out_channels=[4] * 3,
    )


def cogvideox():
    return video(
        "AutoencoderKLCogVideoX",
        down_block_types=["CogVideoXDownBlock3D"] * 2,
        up_block_types=["CogVideoXUpBlock3D"] * 2,
        block_out_channels=[4] * 2,
    )


def resamplers(*names):
    """diffusers' layers that filter as they resample, between convolutions."""
    from diffusers.models import downsampling, upsampling

    layers = [nn.Conv2d(3, 3, 3, padding=1)]
    for name in names:
        kind = getattr(downsampling if "Down" in name else upsampling, name)
        layers += [kind(3), kind(3, use_conv=True)] if "Fir" in name else [kind()]
    return nn.Sequential(*layers, nn.Conv2d(3, 3, 3, padding=1))


SMALL = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
CONVNEXT = {
    "num_stages": 2,
    "hidden_sizes": [8, 16],
    "depths": [1, 1],
    "layer_scale_init_value": 1.0,
}
PYRAMID = {
    "num_encoder_blocks": 2,
    "depths": [1, 1],
    "hidden_sizes": [8, 16],
    "patch_sizes": [7, 3],
    "strides": [4, 2],
}
ATTENTION = {"sr_ratios": [2, 1], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
IMAGE = 1, 3, 32, 48
LARGE = 1, 3, 64, 96

VOLUME = 1, 1, 8, 8, 12
CODEC = {"num_filters": 2, "hidden_size": 4, "upsampling_ratios": [4, 2], "codebook_dim": 4}
MIMI = CODEC | {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
MIMI |= {"vector_quantization_hidden_dimension": 4, "upsample_groups": 4, "intermediate_size": 4}
DAC = {"encoder_hidden_size": 2, "decoder_hidden_size": 8, "downsampling_ratios": [2, 4]}
ENDS = {"in_channels": 1, "out_channels": 2}
TIME, SPACE = (-1,), (-3, -2, -1)

# The models of images that also train, compile and export in the tests.
ARCHITECTURES = {
    "ResNet": (lambda: transformer("ResNet", **SMALL), IMAGE, 8, True),
    "RegNet": (lambda: transformer("RegNet", **SMALL, groups_width=8), IMAGE, 8),
    "BiT": (
        lambda: transformer(
            "Bit", **SMALL, num_groups=2, global_padding="SAME", embedding_dynamic_padding=True
        ),
        IMAGE,
        8,
    ),
    "ConvNeXt": (lambda: transformer("ConvNext", **CONVNEXT), IMAGE, 8, True),
    "ConvNeXt V2": (lambda: transformer("ConvNextV2", **CONVNEXT), IMAGE, 8),
    "MobileNet V1": (lambda: transformer("MobileNetV1", depth_multiplier=0.1), LARGE, 32, True),
    "MobileNet V2": (lambda: transformer("MobileNetV2", depth_multiplier=0.1), LARGE, 32, True),
    "EfficientNet": (
        lambda: transformer(
            "EfficientNet", width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128
        ),
        LARGE,
        32,
    ),
    "PoolFormer": (lambda: transformer("PoolFormer", **PYRAMID, padding=[2, 1]), IMAGE, 8),
    "SegFormer": (
        lambda: transformer(
            *("Segformer", "ForSemanticSegmentation", "logits"),
            **PYRAMID | ATTENTION,
            decoder_hidden_size=8,
        ),
        IMAGE,
        8,
    ),
    "GLPN": (
        lambda: transformer(
            *("GLPN", "ForDepthEstimation", "predicted_depth"),
            **PYRAMID | ATTENTION,
            decoder_hidden_size=8,
        ),
        IMAGE,
        8,
    ),
    "PVT v2": (lambda: transformer("PvtV2", **PYRAMID | ATTENTION), IMAGE, 8),
    "UperNet": (upernet, IMAGE, 8),
    "AutoencoderKL encoder": (lambda: Part(vae(), "latent_dist.mean", "encode"), IMAGE, 2),
    "AutoencoderKL decoder": (lambda: Part(vae(), "sample", "decode"), (1, 4, 8, 12), 1),
    "VQModel": (lambda: Part(vae("VQModel"), "latents", "encode"), IMAGE, 2),
    "AutoencoderTiny": (
        lambda: Part(
            diffuser(
                "AutoencoderTiny",
                **{f"{part}_block_out_channels": [8, 8] for part in ("encoder", "decoder")},
                **{f"num_{part}_blocks": [1, 1] for part in ("encoder", "decoder")},
            ),
            *("sample", "decode"),
        ),
        (1, 4, 8, 12),
        1,
        True,
    ),
    "UNet2D": (
        lambda: Part(
            unet(
                "UNet2DModel",
                down_block_types=["DownBlock2D", "AttnDownBlock2D"],
                up_block_types=["AttnUpBlock2D", "UpBlock2D"],
                downsample_padding=0,
            ),
            "sample",
            timestep=3,
        ),
        (1, 3, 16, 24),
        2,
    ),
    "UNet2DCondition": (
        lambda: Part(
            unet(
                "UNet2DConditionModel",
                down_block_types=["CrossAttnDownBlock2D", "DownBlock2D"],
                up_block_types=["UpBlock2D", "CrossAttnUpBlock2D"],
                cross_attention_dim=4,
                attention_head_dim=2,
            ),
            "sample",
            timestep=3,
            encoder_hidden_states=torch.linspace(0, 1, 8, dtype=torch.float64).view(1, 2, 4),
        ),
        (1, 3, 16, 24),
        2,
    ),
}

MORE = {
    "SANA encoder": (lambda: Part(sana(), "latent", "encode"), (1, 3, 16, 24), 2),
    "SANA decoder": (lambda: Part(sana(), "sample", "decode"), (1, 4, 8, 12), 1),
    "K resamplers": (lambda: resamplers("KDownsample2D", "KUpsample2D"), IMAGE, 2, True),
    "FIR resamplers": (lambda: resamplers("FirDownsample2D", "FirUpsample2D"), IMAGE, 4, True),
    "Wan encoder": (lambda: Part(wan(), "latent_dist.mean", "encode"), (1, 3, 5, 8, 12), 2),
    "Wan decoder": (lambda: Part(wan(), "sample", "decode"), (1, 4, 3, 4, 6), 1),
    "HunyuanVideo decoder": (lambda: Part(hunyuan(), "sample", "decode"), (1, 4, 2, 4, 6), 1),
    "CogVideoX encoder": (
        *(lambda: Part(cogvideox(), "latent_dist.mean", "encode"), (1, 3, 5, 8, 12), 2),
    ),
    "CogVideoX decoder": (lambda: Part(cogvideox(), "sample", "decode"), (1, 4, 3, 4, 6), 1),
    "Encodec encoder": (lambda: codec("Encodec", "encoder", **CODEC), (1, 1, 96), 8, True, TIME),
    "Encodec decoder": (lambda: codec("Encodec", "decoder", **CODEC), (1, 4, 12), 1, True, TIME),
    "Mimi encoder": (lambda: codec("Mimi", "encoder", **MIMI), (1, 1, 96), 8, True, TIME),
    "Mimi decoder": (lambda: codec("Mimi", "decoder", **MIMI), (1, 4, 12), 1, True, TIME),
    "DAC encoder": (lambda: codec("Dac", "encoder", **DAC), (1, 1, 96), 8, True, TIME),
    "DAC decoder": (lambda: codec("Dac", "decoder", **DAC), (1, 8, 12), 1, True, TIME),
    "HiFi-GAN": (hifigan, (2, 4, 12), 1, True, TIME),
    "BigVGAN": (bigvgan, (1, 2, 40), 1, True, TIME),
    "Vocos": (styles.Vocos, (1, 4, 12), 1, True, TIME),
    "STFT and inverse": (styles.Denoiser, (2, 96), 4, True, TIME),
    "MONAI UNet": (
        lambda: monai("UNet", spatial_dims=3, channels=(2, 2, 2), strides=(2, 2), **ENDS),
        *(VOLUME, 4, False, SPACE),
    ),
    "MONAI SegResNet": (
        lambda: monai("SegResNet", blocks_down=(1, 1), blocks_up=(1,), **ENDS),
        *(VOLUME, 2, False, SPACE),
    ),
    "MONAI AttentionUnet": (
        lambda: monai("AttentionUnet", spatial_dims=2, channels=(4, 4), strides=(2,), **ENDS),
        *((1, 1, 16, 24), 2),
    ),
    "MONAI BasicUNet": (
        lambda: monai("BasicUNet", spatial_dims=2, features=(2,) * 6, norm="batch", **ENDS),
        *((1, 1, 32, 48), 16, True),
    ),
    "RepGhost": (styles.RepGhost, IMAGE, 1, True),
    "EfficientViT": (styles.EfficientViT, IMAGE, 1),
    "blurred ResNet with ECA": (styles.blurred_resnet, IMAGE, 4),
    "MixNet": (styles.MixNet, IMAGE, 2, True),
}
ALL = {name: Architecture(*entry) for name, entry in (ARCHITECTURES | MORE).items()}


def build(name):
    """In float64, with weights that let the input reach the output."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = ALL[name].make()
    for layer in model.modules():
        if isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    x = torch.randn(ALL[name].shape, dtype=torch.float64)
    return model.double().eval(), x, ALL[name].stride


class PatchedByHand(TorchFunctionMode):
    """Makes a model circular along its last `rank` axes, with PyTorch alone.

    Each window and resize runs on its input repeated, and keeps the middle. A pad wraps, unless it
    is linear attention's row of ones. That is right for the models here, and not in general.
    """

    def __init__(self, rank):
        self.rank = rank

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name, rank = kwargs or {}, getattr(function, "__name__", ""), self.rank
        x = args[0] if args else None
        if function is F.pad and kwargs.get("value") != 1:
            widths = [*args[1], *[0] * 2 * rank]
            for axis in range(1, rank + 1):
                before, after = widths[2 * axis - 2 : 2 * axis]
                cells = torch.arange(-before, x.shape[-axis] + after) % x.shape[-axis]
                x = x.index_select(-axis, cells)
            return function(x, [0] * 2 * rank + [*args[1][2 * rank :]], **kwargs)
        is_window = name.startswith(("conv", "max_pool", "avg_pool")) and int(name[-2]) >= rank
        if not (is_window or function is F.interpolate):
            return function(*args, **kwargs)
        usual = function(*args, **kwargs)
        if is_window and not self.pads(name, args, kwargs):
            return usual
        if not is_window and kwargs["size"] is not None:
            kwargs["size"] = [*usual.shape[2:-rank], *[5 * n for n in usual.shape[-rank:]]]
        y = function(x.tile([5] * rank), *args[1:], **kwargs)
        for axis in range(-rank, 0):
            y = y.narrow(axis, 2 * usual.shape[axis], usual.shape[axis])
        return y.contiguous()

    def pads(self, name, args, kwargs):
        place = 4 if name.startswith("conv") else 3
        padding = args[place] if len(args) > place else kwargs.get("padding", 0)
        return padding not in (0, "valid") and (isinstance(padding, (int, str)) or any(padding))
