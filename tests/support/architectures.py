"""Architectures of transformers and diffusers, built small with random weights.

Each entry gives a module from an image to an image, the shape of its input, and its total stride.
"""

import warnings

import torch
from torch import nn


class Part(nn.Module):
    """Calls a model or one of its methods, and picks an image from what that returns."""

    def __init__(self, model, path, method=None, **kwargs):
        super().__init__()
        self.model, self.path, self.method, self.kwargs = model, path, method, kwargs

    def forward(self, x):
        y = (getattr(self.model, self.method) if self.method else self.model)(x, **self.kwargs)
        for name in self.path.split("."):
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

ARCHITECTURES = {
    "ResNet": (lambda: transformer("ResNet", **SMALL), IMAGE, 8),
    "RegNet": (lambda: transformer("RegNet", **SMALL, groups_width=8), IMAGE, 8),
    "BiT": (
        lambda: transformer(
            "Bit", **SMALL, num_groups=2, global_padding="SAME", embedding_dynamic_padding=True
        ),
        IMAGE,
        8,
    ),
    "ConvNeXt": (lambda: transformer("ConvNext", **CONVNEXT), IMAGE, 8),
    "ConvNeXt V2": (lambda: transformer("ConvNextV2", **CONVNEXT), IMAGE, 8),
    "MobileNet V1": (lambda: transformer("MobileNetV1", depth_multiplier=0.1), LARGE, 32),
    "MobileNet V2": (lambda: transformer("MobileNetV2", depth_multiplier=0.1), LARGE, 32),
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


def build(name):
    """In float64, with weights that let the input reach the output."""
    make, shape, stride = ARCHITECTURES[name]
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model = make()
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        elif isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    return model.double().eval(), torch.randn(shape, dtype=torch.float64), stride
