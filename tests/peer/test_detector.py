"""One step of `detector` against its twin in float64, from a set's files to each tensor's update."""

import copy
import math
import sys

import numpy as np
import pytest
import timm
import torch
from kinks import clear_of_kinks
from safetensors.torch import load, save_file
from torch import nn
from twin import enlarge_layer_scales, floats_of, full_except

from harness import ROOT, Trainctl
from sample_data import write_coco

sys.path.append(str(ROOT / "bench"))
from peer_detector import BACKGROUND, IGNORED, USUAL_SIDE, Detector, ResNet18, detection_loss

HEIGHT, WIDTH, CLASSES, LR = 96, 160, 3, 0.1
CROWD = None
# Each is x, y, width, height and a class. Training keeps eighths of a pixel. No two are equally far from a location.
PHOTOS = [
    [(10.25, 8.5, 40.125, 30.75, 0), (30.5, 20.25, 37.25, 45.5, 1), (101.125, 50.5, 11.25, 7.375, 2)],
    [],
    [(4.5, 3.25, 150.25, 88.5, 2), (90.25, 10.5, 60.125, 71.25, CROWD), (100.5, 30.25, 25.25, 21.125, 0)],
    # So many in one place that some must take their locations from others.
    [(60.125 + 1.625 * i, 40.25 + 0.875 * (i % 4), 6.5 + i, 9.25, i % CLASSES) for i in range(12)],
]


def grid(strides):
    """The x, y and stride of each location."""
    cells = [(stride, *cell) for stride in strides for cell in np.ndindex(-(-HEIGHT // stride), -(-WIDTH // stride))]
    stride, row, column = np.array(cells, float).T
    return (column + 0.5) * stride, (row + 0.5) * stride, stride


def assign(photo, strides):
    """The targets [locations, 5], by the rule of engine/data/boxes/assignment.cpp, for all pairs at once."""
    x, y, stride = grid(strides)
    targets = np.zeros((len(x), 5))
    targets[:, 4] = BACKGROUND
    for left, top, width, height, label in photo:
        if label is CROWD:
            targets[(x >= left) & (x <= left + width) & (y >= top) & (y <= top + height), 4] = IGNORED
    if not (objects := sorted(box for box in photo if box[4] is not CROWD)):
        return targets

    left, top, width, height, label = np.array(objects).T[..., None]
    dx, dy, side = left + width / 2 - x, top + height / 2 - y, np.sqrt(width * height) / stride
    suits = ((side >= 2.8) | (stride == strides[0])) & ((side < 8) | (stride == strides[-1]))
    distance = np.hypot(dx / np.clip(width / 3, stride, 2 * stride), dy / np.clip(height / 3, stride, 2 * stride))
    distance[~suits] = np.inf
    owner = np.where(distance.min(0) < 1, distance.argmin(0), -1)
    for box in np.setdiff1d(range(len(objects)), owner):
        is_spare = (owner < 0) | ((owner == owner[:, None]).sum(1) > 1)
        reach, radius = np.maximum(abs(dx[box]), abs(dy[box])), strides[0]
        while not (near := is_spare & (reach <= radius)).any():
            radius *= 2
        owner[np.where(near, np.hypot(dx[box], dy[box]), np.inf).argmin()] = box
    assert set(owner) >= set(range(len(objects)))

    sides = (np.log(length / stride / USUAL_SIDE) for length in (width, height))
    numbers = np.stack(np.broadcast_arrays(dx / stride, dy / stride, *sides, label), 2)
    targets[owner >= 0] = numbers[owner, np.arange(len(x))][owner >= 0]
    return targets


def create_twin(model):
    if model["backbone"] == "resnet18":
        backbone = ResNet18()
        backbone.load_state_dict(timm.create_model("resnet18", num_classes=0, zero_init_last=False).state_dict())
    else:
        backbone = timm.create_model(model["backbone"], num_classes=0)
    if model["backbone"].startswith("convnext"):
        backbone.head = nn.Identity()
        enlarge_layer_scales(backbone)
    last, stages = backbone.forward_intermediates(torch.randn(2, 3, 64, 64))
    widths = [stage.shape[1] for stage in (*stages[-4:-1], last)]
    twin = Detector(CLASSES, backbone, widths, model["filters"], model["pyramid"])
    # Scores are then spread from 0 to 1, as are the IoUs that they are to match.
    nn.init.normal_(twin.head.weight, std=2 / math.sqrt(model["filters"][-1]))
    nn.init.constant_(twin.head.bias, 3)
    return twin


def move_clear_of_kinks(twin, images):
    """A photo's pixels are whole numbers, so it is the first convolution that moves."""
    name, stem = next(twin.named_parameters())

    def forward(model, weight):
        return torch.func.functional_call(model, {name: weight}, images.to(weight.dtype))

    stem.data = clear_of_kinks(stem.detach(), copy.deepcopy(twin).double(), twin, forward)


def after_a_step(start, images, targets, gamma, dtype):
    twin = copy.deepcopy(start).to(dtype)
    loss = detection_loss(*twin(images.to(dtype)), targets.to(dtype), gamma)
    loss.backward()
    torch.optim.SGD(twin.parameters(), LR).step()
    return twin, loss.item()


# Each is the job's `model`, and its loss's gamma.
CASES = {
    "resnet18": ({"backbone": "resnet18", "filters": [32, 32, 24], "pyramid": [8, 16, 32]}, 1),
    "efficientnet_b0": ({"backbone": "efficientnet_b0", "filters": [16, 24], "pyramid": [4, 8, 16, 32, 64]}, 2),
    "convnext_tiny": ({"backbone": "convnext_tiny", "filters": [16, 16], "pyramid": [4, 8, 16, 32]}, 1),
    "no-tower-and-fine-levels": ({"backbone": "resnet18", "filters": [16], "pyramid": [4, 8]}, 0),
}


@pytest.mark.parametrize("name", full_except(CASES, "resnet18"))
def test_the_loss_and_each_gradient_match_float64(tmp_path, name):
    model, gamma = CASES[name]
    torch.manual_seed(0)
    pixels = torch.randint(256, (len(PHOTOS), HEIGHT, WIDTH, 3), dtype=torch.uint8)
    images = (pixels.permute(0, 3, 1, 2).double() / 255 - 0.5) / 0.25
    targets = torch.from_numpy(np.stack([assign(photo, model["pyramid"]) for photo in PHOTOS]))
    assert {IGNORED, BACKGROUND, *range(CLASSES)} == set(targets[..., 4].flatten().tolist())
    start = create_twin(model)
    move_clear_of_kinks(start, images)
    save_file(start.state_dict(), tmp_path / "start.safetensors")

    ctl = Trainctl(tmp_path)
    train = write_coco(tmp_path / "set", zip(pixels.numpy(), PHOTOS, strict=True))
    data = {"train": train, "validation": train, "mean": 0.5, "std": 0.25, "augment": {"enabled": False}}
    job = ctl.train(
        {
            "model": {"name": "detector", "weights": "start.safetensors"} | model,
            "data": data,
            "shape": [HEIGHT, WIDTH],
            "batch": len(PHOTOS),
            "steps": 1,
            "loss": {"gamma": gamma},
            "optimizer": {"name": "sgd", "lr": LR, "weight_decay": 0},
            "schedule": {"name": "constant", "warmup_epochs": 0},
        }
    )
    ours = copy.deepcopy(start)
    ours.load_state_dict(load(ctl.weights(job["id"])))

    exact, loss = after_a_step(start, images, targets, gamma, torch.float64)
    single, _ = after_a_step(start, images, targets, gamma, torch.float32)
    assert ctl.losses(job["id"])[0][1] == pytest.approx(loss, rel=1e-5)
    others = [floats_of(other) for other in (ours, start, single)]
    for key, tensor in floats_of(exact).items():
        error, update, rounding = ((other[key] - tensor).norm().item() for other in others)
        assert error <= 1e-3 * update + 4 * rounding, f"{key}: {error=:.1e}, {update=:.1e}, {rounding=:.1e}"

    with torch.no_grad():
        held_out = detection_loss(*ours.double().eval()(images), targets, gamma).item()
    assert job["validation"]["loss"] == pytest.approx(held_out, rel=1e-4)
