"""The real programs beside PyTorch, from the same weights and batches."""

import copy
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load, save_file
from timm.optim import param_groups_weight_decay
from torch import nn

from harness import Trainctl

BATCH, SIZE, CLASSES, STEPS, SEEDS = 8, 64, 10, 2, 6

SGD = {"name": "sgd", "lr": 0.01, "momentum": 0.9, "weight_decay": 1e-2}
NESTEROV = SGD | {"nesterov": True, "decay_norm_and_bias": True}
ADAMW = {"name": "adamw", "lr": 1e-4, "weight_decay": 0.1, "betas": [0.8, 0.95]}


def make_optimizer(model, spec):
    decay = spec["weight_decay"]
    groups = model.parameters() if spec.get("decay_norm_and_bias") else param_groups_weight_decay(model, decay)
    if spec["name"] == "adamw":
        return torch.optim.AdamW(groups, spec["lr"], spec["betas"], weight_decay=decay)
    return torch.optim.SGD(
        groups, spec["lr"], spec["momentum"], weight_decay=decay, nesterov=spec.get("nesterov", False)
    )


def train_peer(model, x, y, optimizer_spec, smoothing, dtype):
    model = copy.deepcopy(model).to(dtype)
    optimizer = make_optimizer(model, optimizer_spec)
    losses = []
    for images, labels in zip(x.to(dtype).split(BATCH), y.split(BATCH), strict=True):
        loss = nn.functional.cross_entropy(model(images), labels, label_smoothing=smoothing)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return model, losses


def write_set(folder, count):
    x, y = torch.randn(count, 3, SIZE, SIZE), torch.randint(CLASSES, (count,))
    folder.mkdir()
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "y.npy", y.numpy())
    return x, y


def flat(model, statistics):
    tensors = [b for b in model.buffers() if b.is_floating_point()] if statistics else model.parameters()
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def assert_validates_like(model, validation, x, y):
    with torch.no_grad():
        logits = copy.deepcopy(model).double().eval()(x.double())
    assert validation["samples"] == len(y)
    assert validation["loss"] == pytest.approx(nn.functional.cross_entropy(logits, y).item(), rel=1e-4)
    for k in (1, 5):
        hits = (logits.topk(k).indices == y[:, None]).any(1)
        assert validation[f"top{k}"] == pytest.approx(hits.double().mean().item())


def errors_after_two_steps(folder, name, optimizer, smoothing, zero_init_last):
    """Distances from float64 over the length of its update, as [weights, statistics][ours, fp32 PyTorch's]."""
    start = timm.create_model(name, num_classes=CLASSES, zero_init_last=zero_init_last)
    save_file(start.state_dict(), folder / "start.safetensors")
    x, y = write_set(folder / "train", BATCH * STEPS)
    held_out = write_set(folder / "val", BATCH + 3)

    ctl = Trainctl(folder)
    job = ctl.train(
        {
            "model": {"name": name, "num_classes": CLASSES, "weights": "start.safetensors"},
            "data": {"format": "npy", "train": "train", "validation": "val", "shuffle": False},
            "epochs": 1,
            "batch": BATCH,
            "optimizer": optimizer,
            "schedule": {"name": "constant", "warmup_epochs": 0},
            "loss": {"label_smoothing": smoothing},
            "precision": "fp32",
        }
    )
    ours = copy.deepcopy(start)
    ours.load_state_dict(load(ctl.weights(job["id"])))
    exact, exact_losses = train_peer(start, x, y, optimizer, smoothing, torch.float64)
    single, _ = train_peer(start, x, y, optimizer, smoothing, torch.float32)

    first_loss_error = abs(ctl.losses(job["id"])[0][1] - exact_losses[0])
    print(f"first loss: {first_loss_error:.0e}", end=", ")
    assert first_loss_error < 1e-4
    assert ours.bn1.num_batches_tracked == STEPS
    assert_validates_like(ours, job["validation"], *held_out)

    def distance(model, statistics):
        return (flat(model, statistics) - flat(exact, statistics)).norm().item()

    return [[distance(model, kind) / distance(start, kind) for model in (ours, single)] for kind in (False, True)]


@pytest.mark.parametrize(
    ("name", "optimizer", "smoothing", "zero_init_last"),
    [
        pytest.param("resnet18", SGD, 0, False, id="resnet18-sgd"),
        pytest.param("resnet18", NESTEROV, 0.1, False, id="resnet18-nesterov"),
        pytest.param("resnet18", ADAMW, 0, False, id="resnet18-adamw"),
        pytest.param("resnet50", SGD, 0, False, id="resnet50-sgd"),
        pytest.param("resnet50", SGD, 0, True, id="resnet50-sgd-zero-init"),
    ],
)
def test_two_steps_match_float64_as_closely_as_pytorch(name, optimizer, smoothing, zero_init_last):
    errors = []
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        with TemporaryDirectory() as folder:
            errors.append(errors_after_two_steps(Path(folder), name, optimizer, smoothing, zero_init_last))
    # One value that rounds to the other side of a ReLU makes any fp32 run's error a thousand times larger, PyTorch's
    # too. Which seeds that hits is chance, so each side is judged by its best seed; a wrong formula spoils them all.
    for kind, (ours, theirs) in zip(("weights", "statistics"), np.moveaxis(errors, 0, -1), strict=True):
        print(f"\n{kind}: ours", *(f"{e:.1e}" for e in sorted(ours)), "PyTorch", *(f"{e:.1e}" for e in sorted(theirs)))
        assert ours.min() <= 2 * theirs.min()


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50", "resnet101", "resnet152"])
def test_initial_weights_are_distributed_as_timms(tmp_path, name):
    ctl = Trainctl(tmp_path)
    job = {"model": {"name": name}, "data": {"format": "synthetic", "samples": 4}, "size": 32, "batch": 4, "epochs": 1}
    ours = timm.create_model(name)
    theirs = copy.deepcopy(ours)
    ours.load_state_dict(load(ctl.weights(ctl.train(job | {"optimizer": {"name": "sgd", "lr": 1e-12}})["id"])))
    for (key, own), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        assert own.norm().item() == pytest.approx(other.norm().item(), rel=0.1, abs=1e-6), key
