"""Every family of models beside timm's, or PyTorch's U-Net."""

import math

import pytest
import torch
from safetensors.torch import load
from twin import Twin, create_model, floats_of, full_except

from harness import Trainctl

SGD = {"name": "sgd", "lr": 0.01, "momentum": 0.9, "weight_decay": 1e-2}
NESTEROV = SGD | {"nesterov": True, "decay_norm_and_bias": True}
# Adam's first step is the sign of each gradient, which jumps at 0. Clipping brings the gradients down to where its
# epsilon smooths that jump.
ADAMW = {"name": "adamw", "lr": 1e-4, "weight_decay": 0.1, "betas": [0.8, 0.95], "clip_norm": 1e-3}


def job_for(name, optimizer=SGD, loss=None, size=64, batch=8, **model):
    model = {"name": name, "num_classes": 10} | model
    return {"model": model, "size": size, "batch": batch, "optimizer": optimizer, "loss": loss or {}}


def errors_of(twin, statistics):
    """Ours and fp32 PyTorch's distance from float64 over the length of its update: of the weights or the statistics."""

    def flat(model):
        parts = [tensor.flatten() for name, tensor in floats_of(model).items() if ("running" in name) == statistics]
        return torch.cat(parts)

    exact = flat(twin.exact)
    ours, theirs, update = ((flat(model) - exact).norm().item() for model in (twin.ours, twin.single, twin.start))
    return ours / update, theirs / update


def damp_branches(model):
    """With its last norms at 1, a resnet50 amplifies one step's rounding too much for a second to tell anything."""
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            torch.nn.init.constant_(parameter, 0.2)


# Each is a job, and the options of its Twin.
CASES = {
    "resnet18-sgd": (job_for("resnet18", zero_init_last=False), {}),
    "resnet18-nesterov": (job_for("resnet18", NESTEROV, {"label_smoothing": 0.1}, zero_init_last=False), {}),
    "resnet18-adamw": (job_for("resnet18", ADAMW, zero_init_last=False), {}),
    "resnet50": (job_for("resnet50"), {"prepare": damp_branches}),
    "resnet50-last-norms-at-0": (job_for("resnet50"), {"steps": 1}),
    "resnet50-last-norms-at-1": (job_for("resnet50", zero_init_last=False), {"steps": 1}),
    "efficientnet_b0": (job_for("efficientnet_b0", SGD | {"lr": 1e-3}), {}),
    "efficientnet_b2": (job_for("efficientnet_b2", SGD | {"lr": 1e-3}), {}),
    "densenet121": (job_for("densenet121", batch=4), {}),
    "vit_tiny": (job_for("vit_tiny_patch16_224", batch=4), {}),
    "dinov2": (job_for("vit_small_patch14_dinov2", size=56, batch=4), {}),
    "convnext_tiny": (job_for("convnext_tiny", SGD | {"lr": 1e-3}, batch=4), {}),
    "convnext_tiny-odd-size": (job_for("convnext_tiny", SGD | {"lr": 1e-3}, size=75, batch=2), {}),
    "unet3d": (job_for("unet3d", loss={"name": "dice_ce"}, size=16, batch=2, num_classes=3, filters=[8, 12, 16]), {}),
}


@pytest.mark.parametrize("name", full_except(CASES, "resnet18-sgd", "efficientnet_b0", "vit_tiny", "unet3d"))
def test_steps_match_float64_as_closely_as_pytorch(tmp_path, name):
    job, options = CASES[name]
    twin = Twin(tmp_path, job, **options)
    for statistics in (False, True) if list(twin.start.buffers()) else (False,):
        ours, theirs = errors_of(twin, statistics)
        print(f"\n{'statistics' if statistics else 'weights'}: ours {ours:.1e}, PyTorch's {theirs:.1e} of the update")
        assert ours <= 2 * theirs
    twin.assert_every_tensor_matches()


@pytest.mark.full
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "efficientnet_b0", "densenet121", "vit_tiny_patch16_224"])
def test_outputs_round_about_as_little_as_pytorchs(tmp_path, name):
    options = {"zero_init_last": False} if name.startswith("resnet") else {}
    twin = Twin(tmp_path, job_for(name, SGD | {"lr": 1e-7}, {"name": "mse"}, num_classes=200, **options), steps=1)
    predictions = Trainctl(tmp_path).json("predict", twin.result["id"], tmp_path / "train/x.npy")["predictions"]
    ours, x = torch.tensor([one["values"] for one in predictions]), twin.train_set[0]
    with torch.no_grad():
        single = twin.ours.eval()(x)
        exact = twin.ours.double()(x.double())
    error, rounding = (((outputs - exact).norm() / exact.norm()).item() for outputs in (ours, single))
    print(f"\n{name}: ours {error:.1e}, PyTorch's {rounding:.1e} of the outputs")
    assert error <= 2 * rounding


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *(f"resnet{depth}" for depth in (18, 34, 50, 101, 152)),
        *(f"efficientnet_b{number}" for number in range(5)),
        *(f"densenet{depth}" for depth in (121, 169, 201)),
        "vit_tiny_patch16_224",
        "vit_small_patch16_224",
        *(pytest.param(f"vit_{size}_patch16_224", marks=pytest.mark.slow) for size in ("base", "large")),
        "vit_small_patch14_dinov2",
        *(pytest.param(f"vit_{size}_patch14_dinov2", marks=pytest.mark.slow) for size in ("base", "large")),
        "convnext_tiny",
        *(pytest.param(f"convnext_{size}", marks=pytest.mark.slow) for size in ("small", "base")),
        "unet3d",
    ],
)
def test_initial_weights_load_strictly_and_are_distributed_as_timms(tmp_path, name):
    model = {"name": name, "num_classes": 100} | ({"filters": [16, 32, 64]} if name == "unet3d" else {})
    size = 28 if "patch14" in name else 32
    job = {"model": model, "data": {"format": "synthetic", "samples": 2}, "size": size, "batch": 2, "max_steps": 0}
    ctl = Trainctl(tmp_path)
    ours = load(ctl.weights(ctl.train(job | {"optimizer": {"name": "sgd", "momentum": 0}})["id"]))
    torch.manual_seed(0)
    peer = create_model(model, size)
    theirs = floats_of(peer)
    peer.load_state_dict(ours)
    for key, drawn in theirs.items():
        # One draw in 16 million of timm's truncated normal lands on its bound, a hundred deviations out.
        own, other = ours[key].double(), drawn[drawn.abs() != 2]
        # Five standard deviations of the difference between two samples' norms.
        assert own.norm().item() == pytest.approx(other.norm().item(), rel=5 / math.sqrt(own.numel())), key
        if own.numel() > 2000 and other.std() > 0:
            # A uniform distribution ends at 1.73 deviations, which a normal one of this size far exceeds.
            assert (own.max() < 2 * own.std()) == (other.max() < 2 * other.std()), key
