"""Each option of a job beside PyTorch's or timm's, tensor by tensor."""

import ctypes
import ctypes.util

import numpy as np
import pytest
import torch
from timm.layers import DropPath
from twin import Twin, full_except

VIT = {"name": "vit_tiny_patch16_224", "num_classes": 10}
EFFICIENTNET = {"name": "efficientnet_b0", "num_classes": 10}
RESNET = {"name": "resnet18", "num_classes": 10, "zero_init_last": False}
DENSENET = {"name": "densenet121", "num_classes": 10}
CONVNEXT = {"name": "convnext_tiny", "num_classes": 10}
UNET = {"name": "unet3d", "num_classes": 3, "in_channels": 2, "filters": [6, 8]}

SGD = {"name": "sgd", "lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}
GENTLE_SGD = SGD | {"lr": 1e-3}  # At the full rate, an EfficientNet leaves its running statistics far behind.
ADAMW = {"name": "adamw", "lr": 1e-3, "weight_decay": 0.5, "betas": [0.9, 0.95]}
LARS = {"name": "lars", "lr": 0.05, "momentum": 0.8, "weight_decay": 0.1}


def job_for(model=VIT, optimizer=SGD, **fields):
    size = {"unet3d": 8, VIT["name"]: 32}.get(model["name"], 64)
    return {"model": model, "optimizer": optimizer, "size": size, "batch": 6} | fields


RECIPES = {
    "adamw": job_for(optimizer=ADAMW),
    "adamw-decays-all": job_for(optimizer=ADAMW | {"decay_norm_and_bias": True}),
    "lars": job_for(optimizer=LARS),
    "lars-nesterov": job_for(optimizer=LARS | {"nesterov": True, "decay_norm_and_bias": True}),
    "clipped": job_for(optimizer=SGD | {"clip_norm": 0.5}),
    "clip-not-reached": job_for(optimizer=SGD | {"clip_norm": 1000}),
    "ema": job_for(EFFICIENTNET, GENTLE_SGD | {"ema": 0.7}),
    "layer-decay-vit": job_for(optimizer=ADAMW | {"layer_decay": 0.75}),
    "layer-decay-efficientnet": job_for(EFFICIENTNET, SGD | {"layer_decay": 0.75}),
    "mae": job_for(
        VIT | {"global_pool": "avg"},
        ADAMW | {"layer_decay": 0.75, "clip_norm": 0.5, "ema": 0.5},
        micro_batch=2,
        loss={"label_smoothing": 0.1},
    ),
    "micro-batch": job_for(micro_batch=3),
    "micro-batch-with-batch-norm": job_for(EFFICIENTNET, GENTLE_SGD, batch=8, micro_batch=4),
    "freeze-vit": job_for(VIT | {"freeze": ["patch_embed", "pos_embed", "blocks.[0-5]", "*.norm2"]}, ADAMW),
    "freeze-efficientnet": job_for(EFFICIENTNET | {"freeze": ["conv_stem", "bn1", "blocks.[013]"]}, SGD | {"ema": 0.5}),
    "freeze-norm": job_for(EFFICIENTNET | {"freeze_norm": True}, SGD | {"lr": 1e-4}),
    "mse": job_for(loss={"name": "mse"}),
    "pool-vit-avgmax": job_for(VIT | {"global_pool": "avgmax"}),
    "pool-max": job_for(EFFICIENTNET | {"global_pool": "max"}, GENTLE_SGD),
    "pool-avgmax": job_for(EFFICIENTNET | {"global_pool": "avgmax"}, GENTLE_SGD),
    "pool-catavgmax": job_for(EFFICIENTNET | {"global_pool": "catavgmax"}, GENTLE_SGD),
    "layer-decay-resnet": job_for(RESNET, SGD | {"layer_decay": 0.75}),
    "layer-decay-convnext": job_for(CONVNEXT | {"global_pool": "avgmax"}, GENTLE_SGD | {"layer_decay": 0.9}),
    "positions-shrunk": job_for(VIT | {"position_grid": [5, 3]}),
    "positions-enlarged": job_for(VIT | {"position_grid": [2, 2]}, size=48),
    "layer-decay-densenet": job_for(DENSENET, SGD | {"layer_decay": 0.9}),
    "freeze-densenet": job_for(DENSENET | {"freeze": ["*.denseblock[12]", "*.denselayer3.norm1"]}),
    "unet-cross-entropy": job_for(UNET, loss={"name": "cross_entropy", "label_smoothing": 0.1}),
    "unet-micro-batch": job_for(UNET, loss={"name": "dice_ce"}, micro_batch=2),
}


@pytest.mark.parametrize("name", full_except(RECIPES, "mae", "lars", "unet-micro-batch"))
def test_two_steps(tmp_path, name):
    Twin(tmp_path, RECIPES[name]).assert_every_tensor_matches()


@pytest.mark.parametrize("name", full_except(["cosine", "linear", "constant"], "cosine"))
def test_schedules(tmp_path, name):
    schedule = {"name": name, "warmup_epochs": 0.25, "warmup_lr": 1e-4} | (
        {} if name == "constant" else {"min_lr": 2e-4}
    )
    job = job_for(
        VIT | {"freeze": ["blocks.?", "*_embed", "cls_token"]}, SGD | {"lr": 2e-3}, schedule=schedule, batch=2
    )
    Twin(tmp_path, job, steps=8).assert_every_tensor_matches()


def random_uniform(key, counter):
    """As engine/ops/scalar.h defines it."""

    def scramble(x):
        x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
        x = (x ^ x >> 15) * np.uint32(0x846CA68B)
        return x ^ x >> 16

    key, counter = (np.atleast_1d(np.float32(part)).view(np.uint32) for part in (key, counter))
    return (scramble(scramble(key + 1) ^ counter) >> 8) / 2**24


def draws(step, samples, module, positions):
    """[samples, positions] of a job with the seed 0, as in engine/nn/dropout.cpp."""
    xxh3 = ctypes.CDLL(ctypes.util.find_library("xxhash")).XXH3_64bits
    xxh3.restype = ctypes.c_uint64
    job_key = 2327157  # The upper 24 bits of Random{0}.next().
    keys = random_uniform(random_uniform(job_key, step), np.arange(samples))
    keys = random_uniform(keys, xxh3(module.encode(), ctypes.c_size_t(len(module))) >> 40)
    return torch.from_numpy(random_uniform(keys[:, None], np.arange(positions)))


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (VIT, {"micro_batch": 2}),
        (EFFICIENTNET, {"optimizer": GENTLE_SGD}),
        (RESNET, {}),
        (CONVNEXT, {"optimizer": GENTLE_SGD}),
    ],
    ids=["vit", "efficientnet", "resnet", "convnext"],
)
def test_dropout_and_stochastic_depth_are_timms_given_the_same_draws(tmp_path, monkeypatch, model, fields):
    def drop(x, draw, rate):
        return x * (draw >= rate).reshape(*draw.shape, *[1] * (x.ndim - draw.ndim)) / (1 - rate)

    def use_our_draws(peer, step):
        def dropout(x, p, training, _inplace=False):
            return drop(x, draws(step, len(x), "head_drop", x.shape[1]), p) if training and p else x

        monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
        for name in ("drop_path", "drop_path1", "drop_path2"):
            paths = [getattr(block, name) for block in peer.modules() if hasattr(block, name)]
            for path, draw in zip(paths, draws(step, job["batch"], name, len(paths)).T, strict=True):
                if isinstance(path, DropPath):
                    path.forward = lambda x, draw=draw, rate=path.drop_prob: drop(x, draw, rate)

    job = job_for(model | {"drop_rate": 0.3, "drop_path_rate": 0.4}, **fields)
    Twin(tmp_path, job, before_step=use_our_draws).assert_every_tensor_matches()
