"""The benchmarked models in plain PyTorch, so that a host needs neither timm nor torchvision.

Those that timm has compute the same function, with their parameters in the same order; tests/peer checks that.
"""

from collections.abc import Callable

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


def two_convs_3d(width: int, out: int, stride: int = 1) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for conv in (nn.Conv3d(width, out, 3, stride, 1, bias=False), nn.Conv3d(out, out, 3, 1, 1, bias=False)):
        layers += [conv, nn.InstanceNorm3d(out, affine=True), nn.ReLU(inplace=True)]
    return layers


class UNetLevel(nn.Module):
    """Goes down through all of `widths` after the first, comes back up, and merges the result with its input."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        here, below = widths[:2]
        deeper = [UNetLevel(widths[1:])] if len(widths) > 2 else []
        self.detour = nn.Sequential(*two_convs_3d(here, below, 2), *deeper, nn.ConvTranspose3d(below, here, 2, 2))
        self.merge = nn.Sequential(*two_convs_3d(2 * here, here))

    def forward(self, x: Tensor) -> Tensor:
        merged: Tensor = self.merge(torch.cat((self.detour(x), x), 1))
        return merged


def unet3d(classes: int, _size: int) -> nn.Module:
    """MLPerf's 3D U-Net."""
    return nn.Sequential(*two_convs_3d(1, 32), UNetLevel((32, 64, 128, 256, 320, 320)), nn.Conv3d(32, classes, 1))


# Each takes the number of classes and the side of the input.
MODELS: dict[str, Callable[[int, int], nn.Module]] = {
    "resnet50": resnet50,
    "efficientnet_b0": efficientnet_b0,
    "densenet121": densenet121,
    "vit_base_patch16_224": VitBase,
    "unet3d": unet3d,
}
