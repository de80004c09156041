"""Runs one job twice, from the same weights and batches: with the real programs, and in PyTorch and timm."""

import copy
import math
import sys
from fnmatch import fnmatchcase

import numpy as np
import pytest
import timm
import torch
from kinks import clear_of_kinks
from safetensors.torch import load, save_file
from timm.optim import create_optimizer_v2
from timm.utils import ModelEmaV3
from torch import nn
from torch.nn import functional

from harness import ROOT, Trainctl

sys.path.append(str(ROOT / "bench"))
from peer_models import UNet3d

TIMM_OPTIONS = ("num_classes", "drop_rate", "drop_path_rate", "global_pool", "zero_init_last")


def full_except(names, *by_default):
    """Parameters of a test, of which only those in `by_default` run without scripts/test --peer."""
    assert set(by_default) <= set(names)
    return [pytest.param(name, marks=[] if name in by_default else [pytest.mark.full]) for name in names]


def create_model(spec, size):
    if spec["name"] == "unet3d":
        return UNet3d(spec["num_classes"], spec["filters"], spec.get("in_channels", 1))
    options = {key: spec[key] for key in TIMM_OPTIONS if key in spec}
    if "position_grid" in spec:
        patch = 14 if "patch14" in spec["name"] else 16
        options |= {"img_size": [patch * side for side in spec["position_grid"]], "dynamic_img_size": True}
    elif "vit" in spec["name"]:
        options["img_size"] = size
    return timm.create_model(spec["name"], **options)


def enlarge_layer_scales(model):
    """As they start, they hide all that the branches do."""
    for name, parameter in model.named_parameters():
        if name.endswith(".gamma"):
            nn.init.uniform_(parameter, 0.1, 1)


def freeze(model, spec):
    def is_named(name):
        return any(fnmatchcase(name, glob) for glob in spec.get("freeze", []))

    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not is_named(name))
    for name, module in model.named_modules():
        if is_named(name) or (spec.get("freeze_norm") and isinstance(module, nn.BatchNorm2d)):
            module.requires_grad_(False).eval()


def create_optimizer(model, spec):
    nesterov = spec.get("nesterov", False)
    name = {"adamw": "adamw", "sgd": "nesterov" if nesterov else "momentum", "lars": "nlars" if nesterov else "lars"}
    options = {key: spec[key] for key in ("lr", "weight_decay", "momentum", "betas", "layer_decay") if key in spec}
    return create_optimizer_v2(
        model, name[spec["name"]], filter_bias_and_bn=not spec.get("decay_norm_and_bias"), **options
    )


def rates(job, steps):
    """Of one epoch, from PyTorch's schedulers."""
    schedulers, spec, lr = torch.optim.lr_scheduler, job["schedule"], job["optimizer"]["lr"]
    optimizer = torch.optim.SGD([torch.zeros(1)], lr)
    warmup, least = math.floor(spec["warmup_epochs"] * steps), spec.get("min_lr", 0)
    if spec["name"] == "cosine":
        scheduler = schedulers.CosineAnnealingLR(optimizer, steps - warmup, least)
    else:
        scheduler = schedulers.LinearLR(optimizer, 1, least / lr if spec["name"] == "linear" else 1, steps - warmup)
    if warmup:
        rising = schedulers.LinearLR(optimizer, spec["warmup_lr"] / lr, 1, warmup)
        scheduler = schedulers.SequentialLR(optimizer, [rising, scheduler], [warmup])
    for _ in range(steps):
        yield optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()


def loss_of(outputs, targets, name="cross_entropy", label_smoothing=0):
    if name == "mse":
        return functional.mse_loss(outputs, targets.to(outputs.dtype))
    entropy = functional.cross_entropy(outputs, targets, label_smoothing=label_smoothing)
    if name == "cross_entropy":
        return entropy
    scores = outputs.softmax(1).flatten(2)
    truth = functional.one_hot(targets.flatten(1), outputs.shape[1]).transpose(1, 2)
    dice = (2 * (scores * truth).sum(2) + 1e-6) / ((scores + truth).sum(2) + 1e-6)
    return (entropy + 1 - dice[:, 1:].mean()) / 2


def floats_of(model):
    return {name: tensor.double() for name, tensor in model.state_dict().items() if tensor.is_floating_point()}


def write_set(folder, x, y):
    folder.mkdir()
    np.save(folder / "x.npy", x.numpy())
    np.save(folder / "y.npy", y.numpy())


class Peer:
    """The job's training in PyTorch, in one type."""

    def __init__(self, job, start, dtype):
        self.job, self.dtype, self.history = job, dtype, []
        self.model = copy.deepcopy(start).to(dtype)
        freeze(self.model, job["model"])
        self.optimizer = create_optimizer(self.model, job["optimizer"])
        self.average = ModelEmaV3(self.model, decay) if (decay := job["optimizer"].get("ema")) else None

    def forward(self, model, samples):
        # Only a batch norm can tell slices from the whole batch.
        has_norms = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
        parts = samples.split(self.job.get("micro_batch", len(samples))) if has_norms else [samples]
        return torch.cat([model(part) for part in parts])

    def step(self, samples, targets, lr):
        step, spec = len(self.history), self.job["optimizer"]
        loss = loss_of(self.forward(self.model, samples.to(self.dtype)), targets, **self.job["loss"])
        loss.backward()
        if limit := spec.get("clip_norm"):
            assert nn.utils.clip_grad_norm_(self.model.parameters(), limit) > limit or limit > 100
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group.get("lr_scale", 1)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.decay = min(spec["ema"], (9 + step) / (18 + step))
            self.average.update(self.model)
        self.history.append({"loss": loss.item(), "lr": lr})

    def exported(self):
        return self.average.module if self.average else self.model


class Twin:
    """`job` needs model, size, batch and optimizer. It is trained for one epoch of `steps` random batches.

    `ours`, `exact` and `single` are the results of traind, and of PyTorch in float64 and in fp32.
    `prepare(model)` may change the initial weights. `before_step(model, step)` is called for each of PyTorch's models.
    """

    def __init__(self, folder, job, steps=2, prepare=lambda model: None, before_step=lambda model, step: None):
        torch.manual_seed(0)
        self.job = {"schedule": {"name": "constant", "warmup_epochs": 0}, "loss": {}} | job
        self.start = create_model(job["model"], job["size"])
        enlarge_layer_scales(self.start)
        prepare(self.start)
        # Fresh running statistics would hide a mix-up of them. They also let an EfficientNet's signal die out.
        self._settle_statistics()
        save_file(self.start.state_dict(), folder / "start.safetensors")
        self.train_set, self.held_out = self._random_set(job["batch"] * steps), self._random_set(job["batch"] + 3)
        self._train_peers(steps, before_step)
        write_set(folder / "train", *self.train_set)
        write_set(folder / "val", *self.held_out)

        ctl = Trainctl(folder)
        self.result = ctl.train(
            self.job
            | {
                "model": job["model"] | {"weights": "start.safetensors"},
                "data": {"format": "npy", "train": "train", "validation": "val", "shuffle": False},
                "epochs": 1,
                "precision": "fp32",
            }
        )
        self.history = ctl.json("history", self.result["id"])["steps"]
        self.ours = copy.deepcopy(self.start)
        self.ours.load_state_dict(load(ctl.weights(self.result["id"])))

    def _samples(self, count):
        model = self.job["model"]
        is_volume = model["name"] == "unet3d"
        return torch.randn(
            count, model.get("in_channels", 1 if is_volume else 3), *[self.job["size"]] * (2 + is_volume)
        )

    def _settle_statistics(self):
        norms = [module for module in self.start.modules() if isinstance(module, nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1
        with torch.no_grad():
            self.start(self._samples(16 if norms else 1))
        for norm in norms:
            norm.momentum = 0.1

    def _random_set(self, count):
        x, classes = self._samples(count), self.job["model"]["num_classes"]
        if self.job["loss"].get("name") == "mse":
            return x, torch.randn(count, classes)
        return x, torch.randint(classes, (count, *x.shape[2:]) if x.ndim == 5 else (count,))

    def _train_peers(self, steps, before_step):
        """Moves each batch of the training set clear of the kinks of the model that meets it."""
        exact, single = peers = [Peer(self.job, self.start, dtype) for dtype in (torch.float64, torch.float32)]
        x, y = (tensor.split(self.job["batch"]) for tensor in self.train_set)
        for step, (samples, targets, lr) in enumerate(zip(x, y, rates(self.job, steps), strict=True)):
            for peer in peers:
                before_step(peer.model, step)
            samples.copy_(clear_of_kinks(samples, exact.model, single.model, exact.forward))
            for peer in peers:
                peer.step(samples, targets, lr)
        self.exact, self.single, self.exact_history = exact.exported(), single.exported(), exact.history

    def assert_history_matches(self):
        history = self.exact_history
        assert self.history[0]["loss"] == pytest.approx(history[0]["loss"], abs=1e-4)
        assert [step["loss"] for step in self.history] == pytest.approx([step["loss"] for step in history], rel=1e-4)
        assert [step["lr"] for step in self.history] == pytest.approx([step["lr"] for step in history], rel=1e-5)

    def assert_validates_like_its_export(self):
        (x, y), validation = self.held_out, self.result["validation"]
        with torch.no_grad():
            outputs, single = (copy.deepcopy(self.ours).to(t).eval()(x.to(t)) for t in (torch.float64, torch.float32))
        name = self.job["loss"].get("name", "cross_entropy")
        assert validation["samples"] == len(y)
        # An untrained EfficientNet whose running statistics lag behind its weights amplifies any rounding.
        loss = loss_of(outputs, y, name).item()
        amplifies = self.job["model"]["name"].startswith("efficientnet")
        rounding = abs(loss_of(single, y, name).item() - loss) if amplifies else 0
        assert validation["loss"] == pytest.approx(loss, rel=1e-4, abs=4 * rounding)
        if x.ndim == 5:
            pairs = [(outputs.argmax(1).flatten(1) == c, y.flatten(1) == c) for c in range(1, outputs.shape[1])]
            dice = torch.cat([2 * (a & b).sum(1) / (a.sum(1) + b.sum(1)) for a, b in pairs])
            assert validation["dice"] == pytest.approx(dice.mean().item(), abs=1e-3)
        elif name != "mse":
            for k in (1, 5):
                hits = (outputs.topk(k).indices == y[:, None]).any(1)
                assert validation[f"top{k}"] == pytest.approx(hits.double().mean().item())

    def assert_every_tensor_matches(self):
        """Each may be off by a thousandth of its own update, and a few times what fp32 costs PyTorch."""
        self.assert_history_matches()
        self.assert_validates_like_its_export()
        start, ours, single = map(floats_of, (self.start, self.ours, self.single))
        for name, tensor in floats_of(self.exact).items():
            error, update, rounding = ((other[name] - tensor).norm().item() for other in (ours, start, single))
            assert error <= 1e-3 * update + 4 * rounding, f"{name}: {error=:.1e}, {update=:.1e}, {rounding=:.1e}"
        for name, counter in self.exact.named_buffers():
            assert counter.is_floating_point() or self.ours.get_buffer(name) == counter, name
