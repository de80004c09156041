"""Compares traind's loader with torchvision's DataLoader: same photos, cores and transforms.

Needs a Python with torch, torchvision and timm, and the loader_bench target built.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import timm.data
import torch
from torch.utils.data import DataLoader, RandomSampler, default_collate
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

BENCH = Path(__file__).resolve().parents[2] / "build/bench/loader_bench"
BATCH = 32
SIZE = 224
WARM_UP_BATCHES = 4
CORES = len(os.sched_getaffinity(0))


def peer_sets(folder: Path, recipe: str) -> dict[str, ImageFolder]:
    """Without mixing, both sides deliver bytes and leave normalising to the device."""
    if recipe == "mae":
        transform = timm.data.create_transform(
            SIZE,
            is_training=True,
            auto_augment="rand-m9-mstd0.5-inc1",
            interpolation="bicubic",
            re_prob=0.25,
            re_mode="pixel",
        )
        return {"timm": ImageFolder(folder, transform)}
    if recipe == "train":
        steps = [v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()]
    else:
        steps = [v2.Resize(256), v2.CenterCrop(SIZE)]
    decode = partial(decode_image, mode=ImageReadMode.RGB)
    return {
        "torchvision, Pillow": ImageFolder(folder, v2.Compose([*steps, v2.PILToTensor()])),
        "torchvision, decode_image": ImageFolder(folder, v2.Compose(steps), loader=decode),
    }


def peer_rate(photos: ImageFolder, recipe: str, batches: int) -> float:
    """Leaves out the start of the worker processes."""
    mix = timm.data.Mixup(0.8, 1.0, label_smoothing=0, num_classes=len(photos.classes))
    loader = DataLoader(
        photos,
        BATCH,
        sampler=RandomSampler(photos, num_samples=(WARM_UP_BATCHES + batches) * BATCH),
        num_workers=CORES,
        multiprocessing_context="fork",
        collate_fn=(lambda samples: mix(*default_collate(samples))) if recipe == "mae" else None,
    )
    arrivals = [time.perf_counter() for _ in loader]
    return batches * BATCH / (arrivals[-1] - arrivals[WARM_UP_BATCHES - 1])


def own_rate(folder: Path, recipe: str, batches: int) -> float:
    output = subprocess.check_output([BENCH, folder, recipe, str(CORES), str(batches)])
    return float(json.loads(output)["images_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of photos for each class")
    parser.add_argument("--recipe", nargs="+", choices=["train", "validate", "mae"], default=["train"])
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=5, help="the loaders take turns, and the median counts")
    args = parser.parse_args()
    torch.set_num_threads(1)

    for recipe in args.recipe:
        loaders: dict[str, Callable[[], float]] = {"traind": partial(own_rate, args.folder, recipe, args.batches)}
        for name, photos in peer_sets(args.folder, recipe).items():
            loaders[name] = partial(peer_rate, photos, recipe, args.batches)
        rounds = [{name: measure() for name, measure in loaders.items()} for _ in range(args.rounds)]
        rates = {name: statistics.median(rates[name] for rates in rounds) for name in loaders}
        print(f"{recipe}, {SIZE} px, {CORES} cores")
        for name, rate in rates.items():
            print(f"  {name:<28}{rate:7.0f} images/s")
        print(f"  ratio to the fastest other  {rates.pop('traind') / max(rates.values()):7.2f}")


if __name__ == "__main__":
    main()
