"""Twelve architectures that people run on CPUs, with random weights. Each takes one tensor and returns one."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[0]


def _from_transformers(class_name: str, **settings: Any) -> nn.Module:
    model_class = getattr(transformers, class_name)
    return FirstOutput(model_class(model_class.config_class(**settings)))


def _efficientnet_b0() -> nn.Module:
    sizes = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}
    wrapped = _from_transformers("EfficientNetForImageClassification", **sizes)
    wrapped.model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)  # its own window is too large for the other tools
    return wrapped


def _deberta_v3() -> nn.Module:
    return _from_transformers(
        "DebertaV2ForSequenceClassification",
        vocab_size=30000,
        hidden_size=384,
        pooler_hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=6,
        relative_attention=True,
        position_buckets=256,
        position_biased_input=False,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
    )


class ConvUnit(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class CrossStage(nn.Module):
    """Half of the channels pass through residual blocks, and every block's result is joined with both halves."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1) -> None:
        super().__init__()
        half = outputs // 2
        self.enter = ConvUnit(inputs, outputs, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(ConvUnit(half, half, 3), ConvUnit(half, half, 3)) for _ in range(depth)
        )
        self.leave = ConvUnit(outputs + depth * half, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        bypass, x = self.enter(x).chunk(2, dim=1)
        results = [bypass, x]
        for block in self.blocks:
            x = x + block(x)
            results.append(x)
        return self.leave(torch.cat(results, dim=1))


class PoolPyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter = ConvUnit(channels, channels // 2, 1)
        self.leave = ConvUnit(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.enter(x)]
        for _ in range(3):
            levels.append(F.max_pool2d(levels[-1], 5, stride=1, padding=2))
        return self.leave(torch.cat(levels, dim=1))


class Detector(nn.Module):
    """A small one-stage detector, with heads at strides of 8, 16 and 32."""

    def __init__(self) -> None:
        super().__init__()

        def stage(inputs: int, depth: int) -> nn.Module:
            return nn.Sequential(ConvUnit(inputs, 2 * inputs, 3, stride=2), CrossStage(2 * inputs, 2 * inputs, depth))

        def head(inputs: int) -> nn.Module:
            return nn.Sequential(ConvUnit(inputs, 80, 3), ConvUnit(80, 80, 3), nn.Conv2d(80, 84, 1))

        self.to_fine = nn.Sequential(ConvUnit(3, 16, 3, stride=2), stage(16, 1), stage(32, 2))
        self.to_middle = stage(64, 2)
        self.to_coarse = nn.Sequential(stage(128, 1), PoolPyramid(256))
        self.merge_middle = CrossStage(256 + 128, 128)
        self.merge_fine = CrossStage(128 + 64, 64)
        self.heads = nn.ModuleList([head(64), head(128), head(256)])

    def forward(self, image: Tensor) -> Tensor:
        fine = self.to_fine(image)
        middle = self.to_middle(fine)
        coarse = self.to_coarse(middle)
        middle = self.merge_middle(torch.cat([F.interpolate(coarse, scale_factor=2), middle], dim=1))
        fine = self.merge_fine(torch.cat([F.interpolate(middle, scale_factor=2), fine], dim=1))
        scores = [head(level).flatten(2) for head, level in zip(self.heads, [fine, middle, coarse], strict=True)]
        return torch.cat(scores, dim=2).sigmoid()


class DoubleConv(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        for channels in inputs, outputs:
            self.extend([nn.Conv2d(channels, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.LeakyReLU(0.1)])


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = DoubleConv(3, 16)
        self.encoder = nn.ModuleList(DoubleConv(width, 2 * width) for width in (16, 32, 64))
        self.decoder = nn.ModuleList(DoubleConv(3 * width, width) for width in (64, 32, 16))
        self.classifier = nn.Conv2d(16, 4, 1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        skips = []
        for block in self.encoder:
            skips.append(x)
            x = block(F.max_pool2d(x, 2))
        for block in self.decoder:
            x = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = block(torch.cat([x, skips.pop()], dim=1))
        return self.classifier(x)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.LSTM(64, 256, num_layers=2, batch_first=True, bidirectional=True)
        self.classifier = nn.Linear(512, 32)

    def forward(self, frames: Tensor) -> Tensor:
        states, _ = self.encoder(frames)
        return self.classifier(states)


class Architecture(NamedTuple):
    make: Callable[[], nn.Module]
    draw: Callable[[], Tensor]  # an input, with a batch of one
    is_convolutional: bool


def _floats(*shape: int) -> Callable[[], Tensor]:
    return partial(torch.randn, 1, *shape)


def _named(class_name: str, **settings: Any) -> Callable[[], nn.Module]:
    return partial(_from_transformers, class_name, **settings)


_IMAGE = _floats(3, 224, 224)
_TOKENS = partial(torch.randint, 1000, 20000, (1, 128))

ZOO = {
    "resnet50": Architecture(_named("ResNetForImageClassification"), _IMAGE, True),
    "mobilenet_v2": Architecture(_named("MobileNetV2ForImageClassification"), _IMAGE, True),
    "efficientnet_b0": Architecture(_efficientnet_b0, _IMAGE, True),
    "convnext_tiny": Architecture(_named("ConvNextForImageClassification"), _IMAGE, True),
    "detector": Architecture(Detector, _floats(3, 416, 416), True),
    "unet": Architecture(UNet, _floats(3, 192, 192), True),
    "swin_tiny": Architecture(_named("SwinForImageClassification"), _IMAGE, False),
    "segformer_b0": Architecture(_named("SegformerForSemanticSegmentation"), _floats(3, 256, 256), False),
    "deberta_v3": Architecture(_deberta_v3, _TOKENS, False),
    "modernbert": Architecture(_named("ModernBertForSequenceClassification", num_hidden_layers=6), _TOKENS, False),
    "wav2vec2": Architecture(_named("Wav2Vec2ForCTC", num_hidden_layers=4), _floats(32000), False),
    "lstm": Architecture(Tagger, _floats(100, 64), False),
}


@torch.no_grad()
def _as_if_trained(model: nn.Module, batch: Tensor) -> None:
    """Gives convolutions weights with long tails, on which the AVX2 tile's speed depends, and fits the batch norms."""
    for part in model.modules():
        if isinstance(part, nn.Conv2d):
            spread = part.weight[0].numel() ** -0.5
            part.weight.copy_(torch.distributions.Laplace(0, spread).sample(part.weight.shape))
    norms = [part for part in model.modules() if isinstance(part, nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_parameters()
        norm.momentum = 1.0
        norm.train()
    if norms:
        model(batch)
        model.eval()


def build(name: str) -> tuple[nn.Module, list[Tensor]]:
    """The model and three inputs, which are the same each time."""
    architecture = ZOO[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = architecture.make().eval()
        inputs = [architecture.draw() for _ in range(3)]
        _as_if_trained(model, torch.cat(inputs))
    return model, inputs
