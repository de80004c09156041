"""One step of `unet` against a float64 twin in PyTorch, with timm's networks as its backbones."""

import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load, save_file
from torch import nn
from torch.nn import functional
from twin import full_except, write_set

from harness import Trainctl

CLASSES, IGNORED, LR = 3, 9, 0.1


class Twin:
    """Runs on the weights that traind exports, by their names."""

    def __init__(self, weights, model):
        self.weights = {name: tensor.double().requires_grad_() for name, tensor in weights.items()}
        self.model = model

    def conv(self, name, x, stride=1):
        weight = self.weights[f"{name}.weight"]
        convolve = functional.conv3d if x.dim() == 5 else functional.conv2d
        return convolve(x, weight, self.weights.get(f"{name}.bias"), stride, [side // 2 for side in weight.shape[2:]])

    def unit(self, name, number, x, stride=1):
        norm = {key: self.weights[f"{name}.norm{number}.{key}"] for key in ("weight", "bias")}
        x = self.conv(f"{name}.conv{number}", x, stride)
        if self.model["norm"] == "batch":
            return functional.batch_norm(x, None, None, **norm, training=True).relu()
        return functional.instance_norm(x, **norm).relu()

    def pair(self, name, x, stride=1):
        return self.unit(name, 2, self.unit(name, 1, x, stride))

    def encode(self, x):
        if "backbone" in self.model:
            return [self.unit("down.0", 1, x), *self.stages_of_backbone(x.expand(-1, 3, -1, -1))]
        return [x := self.pair(f"down.{level}", x, stride) for level, stride in enumerate(self.model["strides"])]

    def stages_of_backbone(self, x):
        name = self.model["backbone"]
        own = {key.removeprefix("backbone."): value for key, value in self.weights.items() if "backbone." in key}
        network = timm.create_model(name, num_classes=0, global_pool="").double()
        stages = []
        if name.startswith("convnext"):  # Its last norm is the head's, and it has no stage at stride 2.
            network.head, stages = nn.Identity(), [None]
        for stage in timm.create_model(name, features_only=True).feature_info.module_name()[:-1]:
            # A DenseNet's features are taken once they are normalised.
            module = re.sub(r"denseblock(\d)", r"transition\1.norm", stage)
            network.get_submodule(module).register_forward_hook(lambda _module, _x, y: stages.append(y.clone()))
        trained = {key: own[key] for key, _ in network.named_parameters()}
        last = torch.func.functional_call(network, trained, x)
        return [*stages, last]

    def logits(self, x):
        """From the finest."""
        *skips, x = self.encode(x)
        outputs = []
        for index, skip in enumerate(reversed(skips)):
            weight, bias = (self.weights[f"upsample.{index}.{key}"] for key in ("weight", "bias"))
            upsample = functional.conv_transpose3d if x.dim() == 5 else functional.conv_transpose2d
            x = upsample(x, weight, bias, weight.shape[2:])
            x = self.pair(f"up.{index}", x if skip is None else torch.cat([x, skip], 1))
            if index > 0 and (level := len(skips) - 1 - index) > 0:
                outputs.insert(0, self.conv(f"head.coarser.{level}", x))
        return [self.conv("head", x), *outputs]


def loss_at(logits, labels, name):
    labels = functional.interpolate(labels[:, None].double(), logits.shape[2:])[:, 0].long()
    counted = (labels != IGNORED).flatten(1)
    entropy = nn.CrossEntropyLoss(ignore_index=IGNORED, reduction="none")(logits, labels).flatten(1)
    if name == "cross_entropy":
        return entropy.mean()
    scores = logits.softmax(1).flatten(2) * counted[:, None]
    truth = labels.flatten(1)[:, None] == torch.arange(CLASSES)[:, None]
    dice = (2 * (scores * truth).sum(2) + 1e-6) / ((scores + truth).sum(2) + 1e-6)
    return ((entropy.sum(1) / counted.sum(1)).mean() + 1 - dice[:, 1:].mean()) / 2


def check_step(ctl, job, x, y):
    job |= {"batch": len(x), "steps": 1, "optimizer": {"name": "sgd", "lr": LR}, "schedule": {"warmup_epochs": 0}}
    start = load(ctl.weights(ctl.train(job | {"max_steps": 0})["id"]))
    trained = ctl.train(job)
    loss_name = trained["spec"]["loss"]["name"]
    model = {key: value for key, value in trained["spec"]["model"].items() if key != "strides"}
    model["strides"] = [[int(one) for one in row] for row in trained["spec"]["model"].get("strides", [])]

    twin = Twin({name: tensor for name, tensor in start.items() if tensor.is_floating_point()}, model)
    outputs = twin.logits(x.double())
    assert len(outputs) > 1
    shares = 0.5 ** np.arange(len(outputs))
    loss = sum(share * loss_at(logits, y, loss_name) for share, logits in zip(shares, outputs, strict=True))
    loss = loss / shares.sum() / ((y != IGNORED).double().mean() if loss_name == "cross_entropy" else 1)
    loss.backward()

    assert ctl.losses(trained["id"])[0][1] == pytest.approx(loss.item(), rel=1e-5)
    after = load(ctl.weights(trained["id"]))
    names = [name for name, weight in twin.weights.items() if weight.grad is not None]
    ours = torch.cat([(start[name].double() - after[name]).flatten() for name in names]) / LR
    theirs = torch.cat([twin.weights[name].grad.flatten() for name in names])
    assert (ours - theirs).norm() < 1e-2 * theirs.norm()  # A ReLU at its kink may go either way.
    return start


def write_masks(folder, side, ignores):
    """Two grey images with their masks, and the keys of `data` that train on them as they are."""
    random = np.random.default_rng(0)
    x = random.integers(0, 256, (2, side, side), np.uint8)
    y = random.choice([*range(CLASSES), *[IGNORED] * ignores], x.shape).astype(np.uint8)
    for name, arrays in (("images", x), ("masks", y)):
        (folder / name).mkdir(parents=True)
        for index, array in enumerate(arrays):
            Image.fromarray(array).save(folder / name / f"{index}.png")
    data = {"train": str(folder), "validation_fraction": 0, "mean": 0.5, "std": 0.25, "augment": {"enabled": False}}
    data |= {"ignore_label": IGNORED} if ignores else {}
    return data, (torch.from_numpy(x)[:, None] / 255 - 0.5) / 0.25, torch.from_numpy(y)


def test_anisotropic_levels_with_deep_supervision(tmp_path):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 2, 4, 24, 16, generator=generator)
    y = torch.randint(CLASSES, (2, 4, 24, 16), generator=generator)
    write_set(tmp_path / "train", x, y)
    model = {
        "name": "unet",
        "filters": [4, 6, 8, 8],
        "strides": [[1, 1, 1], [1, 2, 2], [2, 3, 2], [1, 2, 1]],
        "kernels": [[1, 3, 3], [1, 3, 5], [3, 3, 3], [3, 3, 3]],
    }
    check_step(Trainctl(tmp_path), {"model": model, "data": {"train": "train"}}, x, y)


@pytest.mark.parametrize("loss", full_except(["dice_ce", "cross_entropy"], "dice_ce"))
def test_ignored_pixels_count_at_no_level(tmp_path, loss):
    data, x, y = write_masks(tmp_path / "train", 32, ignores=True)
    job = {"model": {"name": "unet", "filters": [4, 6, 8, 8]}, "data": data, "loss": {"name": loss}}
    check_step(Trainctl(tmp_path), job, x, y)


@pytest.mark.parametrize(
    "backbone", full_except(["resnet18", "efficientnet_b0", "densenet121", "convnext_tiny"], "resnet18")
)
def test_a_backbone_starts_from_its_classifiers_weights(tmp_path, backbone):
    torch.manual_seed(0)
    pretrained = timm.create_model(backbone).state_dict()
    save_file(pretrained, tmp_path / "backbone.safetensors")
    data, x, y = write_masks(tmp_path / "train", 64, ignores=False)
    model = {"name": "unet", "backbone": backbone, "weights": "backbone.safetensors"}
    start = check_step(Trainctl(tmp_path), {"model": model, "data": data}, x, y)
    loaded = {name.removeprefix("backbone."): tensor for name, tensor in start.items() if name.startswith("backbone.")}
    assert len(loaded) == len(pretrained) - (4 if backbone.startswith("convnext") else 2)
    assert all(torch.equal(tensor, pretrained[name]) for name, tensor in loaded.items())
