"""traind's `detector` and its loss in plain PyTorch. It loads the weights that traind exports."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

STAGE_STRIDES = (4, 8, 16, 32)
STARTING_LOGIT = -5
# A box is its centre's offset in strides, and the logarithms of its sides in USUAL_SIDE strides.
USUAL_SIDE, MOST_LOG_SIDE = 4, 5
# A location's target is a box, and then its class or one of these.
BACKGROUND, IGNORED = -1, -2
EPSILON = 1e-7


def conv(width: int, out: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(width, out, kernel, stride, kernel // 2, bias=False)


def conv_norm(width: int, out: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(OrderedDict(conv=conv(width, out, kernel, stride), bn=nn.BatchNorm2d(out)))


def relu(x: Tensor) -> Tensor:
    return functional.relu(x, inplace=True)


class BasicBlock(nn.Module):
    def __init__(self, width: int, out: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(width, out, 3, out // width), nn.BatchNorm2d(out)
        self.conv2, self.bn2 = conv(out, out, 3), nn.BatchNorm2d(out)
        self.downsample = nn.Sequential(*(conv(width, out, 1, 2), nn.BatchNorm2d(out)) if out > width else ())

    def forward(self, x: Tensor) -> Tensor:
        return relu(self.bn2(self.conv2(relu(self.bn1(self.conv1(x))))).add_(self.downsample(x)))


class ResNet18(nn.Module):
    """timm's, without its head, for hosts that have no timm."""

    WIDTHS = (64, 128, 256, 512)

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(BasicBlock(width, out), BasicBlock(out, out)) for width, out in pairwise((64, *self.WIDTHS))
        )

    def forward_intermediates(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        stages = [relu(self.bn1(self.conv1(x)))]
        x = functional.max_pool2d(stages[0], 3, 2, 1)
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            stages.append(x := layer(x))
        return x, stages


class FeaturePyramid(nn.Module):
    def __init__(self, stage_widths: Sequence[int], width: int, strides: Sequence[int]) -> None:
        super().__init__()
        widths = dict(zip(STAGE_STRIDES, stage_widths, strict=True))
        self.lateral = nn.ModuleDict({str(s): conv_norm(widths[s], width, 1) for s in widths if s >= strides[0]})
        self.output = nn.ModuleDict({str(s): conv_norm(width, width, 3, 1 if s in widths else 2) for s in strides})

    def forward(self, stages: list[Tensor]) -> list[Tensor]:
        merged: dict[str, Tensor] = {}
        coarser = None
        for (stride, lateral), stage in zip(reversed(self.lateral.items()), reversed(stages), strict=False):
            x = lateral(stage)
            coarser = merged[stride] = x if coarser is None else x.add_(functional.interpolate(coarser, scale_factor=2))
        levels: list[Tensor] = []
        for stride, output in self.output.items():
            levels.append(relu(output(merged[stride] if stride in merged else levels[-1])))
        return levels


class TowerLayer(nn.Module):
    """The levels share its convolution, and each has its own norm."""

    def __init__(self, width: int, out: int, strides: Sequence[int]) -> None:
        super().__init__()
        self.conv = conv(width, out, 3)
        self.bn = nn.ModuleDict({str(stride): nn.BatchNorm2d(out) for stride in strides})

    def forward(self, levels: list[Tensor]) -> list[Tensor]:
        return [relu(norm(self.conv(x))) for norm, x in zip(self.bn.values(), levels, strict=True)]


def at_each_location(head: nn.Module, levels: list[Tensor]) -> Tensor:
    return torch.cat([head(x.permute(0, 2, 3, 1)).flatten(1, 2) for x in levels], 1)


class Detector(nn.Module):
    """`backbone` is a network of timm's without a head, and `stage_widths` are its channels at STAGE_STRIDES."""

    def __init__(
        self,
        classes: int,
        backbone: nn.Module | None = None,
        stage_widths: Sequence[int] = ResNet18.WIDTHS,
        filters: Sequence[int] = (128, 128, 128),
        pyramid: Sequence[int] = (8, 16, 32),
    ) -> None:
        super().__init__()
        self.strides = pyramid
        self.backbone = ResNet18() if backbone is None else backbone
        self.pyramid = FeaturePyramid(stage_widths, filters[0], pyramid)
        self.box_tower, self.class_tower = (
            nn.Sequential(*(TowerLayer(width, out, pyramid) for width, out in pairwise(filters))) for _ in range(2)
        )
        self.box_head, self.head = nn.Linear(filters[-1], 4), nn.Linear(filters[-1], classes)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each location's box, and its logits."""
        last, stages = self.backbone.forward_intermediates(images)
        levels = self.pyramid([*stages[-4:-1], last])
        boxes = at_each_location(self.box_head, self.box_tower(levels))
        return boxes, at_each_location(self.head, self.class_tower(levels)).add_(STARTING_LOGIT)


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centre, half = boxes[..., :2] / USUAL_SIDE, boxes[..., 2:].clamp(max=MOST_LOG_SIDE).exp() / 2
    return centre - half, centre + half


def area(low: Tensor, high: Tensor) -> Tensor:
    sides = (high - low).clamp(min=0)
    return sides[..., 0] * sides[..., 1]


def detection_loss(boxes: Tensor, logits: Tensor, targets: Tensor, gamma: float = 1) -> Tensor:
    """The quality focal loss and the generalized IoU loss, over the number of locations that have a box."""
    boxes, logits, label = boxes.to(targets.dtype), logits.to(targets.dtype), targets[..., 4]
    (low, high), (true_low, true_high) = corners(boxes), corners(targets[..., :4])
    shared = area(torch.maximum(low, true_low), torch.minimum(high, true_high))
    union = area(low, high) + area(true_low, true_high) - shared + EPSILON
    hull = area(torch.minimum(low, true_low), torch.maximum(high, true_high)) + EPSILON
    iou = shared / union
    has_box = label > BACKGROUND
    box_loss = ((2 - iou - union / hull) * has_box).sum()

    quality = (label[..., None] == torch.arange(logits.shape[2], device=label.device)) * iou.detach()[..., None]
    entropy = functional.binary_cross_entropy_with_logits(logits, quality, reduction="none")
    error = (logits.sigmoid() - quality).abs()
    focal = entropy * (error if gamma == 1 else error**gamma)
    class_loss = (focal.sum(2) * (label > IGNORED)).sum()
    return (class_loss + box_loss) / has_box.sum(1).clamp(min=1).sum()


def random_targets(batch: int, size: int, classes: int, strides: Sequence[int]) -> Tensor:
    """About a hundred locations of each photo have a box, as on COCO."""
    locations = sum((size // stride) ** 2 for stride in strides)
    label = torch.where(
        torch.rand(batch, locations) < 100 / locations, torch.randint(classes, (batch, locations)), BACKGROUND
    )
    return torch.cat((torch.randn(batch, locations, 4) / 2, label[..., None]), 2)
