"""The benchmarked models in plain PyTorch, so that a host needs neither timm nor torchvision.

Those that timm has compute the same function, with their parameters in the same order; tests/peer checks that.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def conv_norm(width: int, out: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(width, out, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(out)]


def stem() -> list[nn.Module]:
    return [*conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]


def head(width: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)]


class Residual(nn.Module):
    def __init__(self, body: list[nn.Module], shortcut: list[nn.Module]) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*body), nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.body(x)
        return y.add_(self.shortcut(x))


def resnet50(classes: int, _size: int) -> nn.Module:
    layers, width = stem(), 64
    for stage, depth in enumerate((3, 4, 6, 3)):
        inner = 64 << stage
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            body = [*conv_norm(width, inner, 1), nn.ReLU(inplace=True)]
            body += [*conv_norm(inner, inner, 3, stride), nn.ReLU(inplace=True), *conv_norm(inner, 4 * inner, 1)]
            shortcut = conv_norm(width, 4 * inner, 1, stride) if index == 0 else []
            layers += [Residual(body, shortcut), nn.ReLU(inplace=True)]
            width = 4 * inner
    return nn.Sequential(*layers, *head(width, classes))


class SqueezeExcite(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate = nn.Sequential(nn.Conv2d(width, inner, 1), nn.SiLU(inplace=True), nn.Conv2d(inner, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.gate(x.mean((2, 3), keepdim=True)))


def efficientnet_b0(classes: int, _size: int) -> nn.Module:
    layers, width = [*conv_norm(3, 32, 3, 2), nn.SiLU(inplace=True)], 32
    stages = (
        (16, 3, 1, 1),
        (24, 3, 2, 2),
        (40, 5, 2, 2),
        (80, 3, 2, 3),
        (112, 5, 1, 3),
        (192, 5, 2, 4),
        (320, 3, 1, 1),
    )
    for stage, (out, kernel, stride, depth) in enumerate(stages):
        for index in range(depth):
            inner = 6 * width if stage > 0 else width
            body = [*conv_norm(width, inner, 1), nn.SiLU(inplace=True)] if stage > 0 else []
            body += [*conv_norm(inner, inner, kernel, stride if index == 0 else 1, inner), nn.SiLU(inplace=True)]
            body += [SqueezeExcite(inner, width // 4), *conv_norm(inner, out, 1)]
            layers += body if index == 0 else [Residual(body, [])]
            width = out
    return nn.Sequential(*layers, *conv_norm(width, 1280, 1), nn.SiLU(inplace=True), *head(1280, classes))


def norm_relu_conv(width: int, out: int, kernel: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(width), nn.ReLU(inplace=True), nn.Conv2d(width, out, kernel, 1, kernel // 2, bias=False)]


class DenseBlock(nn.Module):
    GROWTH = 32

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.out = width + depth * self.GROWTH
        self.layers = nn.ModuleList(
            nn.Sequential(*norm_relu_conv(seen, 4 * self.GROWTH, 1), *norm_relu_conv(4 * self.GROWTH, self.GROWTH, 3))
            for seen in range(width, self.out, self.GROWTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121(classes: int, _size: int) -> nn.Module:
    layers, width = stem(), 64
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage > 0:
            layers += [*norm_relu_conv(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
        layers.append(block := DenseBlock(width, depth))
        width = block.out
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(inplace=True), *head(width, classes))


class TransformerBlock(nn.Module):
    HEAD_WIDTH = 64

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, 1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, -1, self.HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.projection(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class VitBase(nn.Module):
    WIDTH, DEPTH, PATCH = 768, 12, 16

    def __init__(self, classes: int, size: int) -> None:
        super().__init__()
        self.class_token = nn.Parameter(torch.zeros(1, 1, self.WIDTH))
        self.positions = nn.Parameter(torch.randn(1, 1 + (size // self.PATCH) ** 2, self.WIDTH) * 0.02)
        self.patches = nn.Conv2d(3, self.WIDTH, self.PATCH, self.PATCH)
        blocks = [TransformerBlock(self.WIDTH) for _ in range(self.DEPTH)]
        self.encoder = nn.Sequential(*blocks, nn.LayerNorm(self.WIDTH, 1e-6))
        self.head = nn.Linear(self.WIDTH, classes)

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat((self.class_token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)), 1)
        logits: Tensor = self.head(self.encoder(tokens + self.positions)[:, 0])
        return logits


def two_convs_3d(width: int, out: int, stride: int = 1) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (seen, step) in enumerate(((width, stride), (out, 1)), 1):
        layers[f"conv{number}"] = nn.Conv3d(seen, out, 3, step, 1, bias=False)
        layers[f"norm{number}"] = nn.InstanceNorm3d(out, affine=True)
        layers[f"act{number}"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


class UNet3d(nn.Module):
    """MLPerf's 3D U-Net. It loads the weights that traind exports for unet3d."""

    def __init__(self, classes: int, filters: Sequence[int] = (32, 64, 128, 256, 320, 320), channels: int = 1) -> None:
        super().__init__()
        self.down = nn.ModuleList([two_convs_3d(channels, filters[0])])
        self.upsample, self.up = nn.ModuleList(), nn.ModuleList()
        for here, below in pairwise(filters):
            self.down.append(two_convs_3d(here, below, 2))
            self.upsample.insert(0, nn.ConvTranspose3d(below, here, 2, 2))
            self.up.insert(0, two_convs_3d(2 * here, here))
        self.head = nn.Conv3d(filters[0], classes, 1)

    def level(self, depth: int, x: Tensor) -> Tensor:
        """Goes down from here, comes back up, and merges the result with this level's own."""
        x = self.down[depth](x)
        if depth < len(self.up):
            x = self.up[-1 - depth](torch.cat((self.upsample[-1 - depth](self.level(depth + 1, x)), x), 1))
        return x

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.level(0, x))
        return logits


# Each takes the number of classes and the side of the input.
MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet50": resnet50,
    "efficientnet_b0": efficientnet_b0,
    "densenet121": densenet121,
    "vit_base_patch16_224": VitBase,
    "unet3d": lambda classes, _size: UNet3d(classes),
}
