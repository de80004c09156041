"""Compares traind's loader with torchvision's DataLoader: same photos, cores and transforms.

traind starts each round with an empty cache, so its first epoch includes hashing the files and filling the cache.
Needs a Python with torch, torchvision and timm, and the loader_bench target built.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import timm.data
import torch
from PIL import Image
from timm.data.auto_augment import NAME_TO_OP, posterize
from torch.utils.data import DataLoader, RandomSampler, default_collate
from torchvision.datasets import ImageFolder
from torchvision.io import ImageReadMode, decode_image
from torchvision.transforms import v2

BENCH = Path(__file__).resolve().parents[2] / "build/bench/loader_bench"
BATCH = 32
SIZE = 224
WARM_UP_BATCHES = 4
LATER_EPOCHS = 2
CORES = len(os.sched_getaffinity(0))


class Rate(NamedTuple):
    """Images for each second of the clock, and for each second of processor time, which other programs disturb less."""

    wall: float
    processor: float


def median(rates: list[Rate]) -> Rate:
    return Rate(statistics.median(rate.wall for rate in rates), statistics.median(rate.processor for rate in rates))


def copy_photos(source: Path, folder: Path, count: int, side: int | None, quality: int | None) -> str:
    """Goes round the source's photos until it has enough, and describes them."""
    samples = ImageFolder(source).samples
    if side:
        samples = [(path, label) for path, label in samples if abs(max(Image.open(path).size) - side) <= side / 50]
    if not samples:
        raise SystemExit(f"{source} has no photos of {side} px")
    copies: list[Path] = []
    for index in range(count):
        path, label = samples[index % len(samples)]
        copy = folder / str(label) / f"{index}{'.jpg' if quality else Path(path).suffix}"
        copy.parent.mkdir(parents=True, exist_ok=True)
        if quality and index < len(samples):
            Image.open(path).convert("RGB").save(copy, quality=quality)
        else:
            shutil.copyfile(copies[index % len(samples)] if quality else path, copy)
        copies.append(copy)
    size = statistics.mean(copy.stat().st_size for copy in copies)
    return f"{count} copies of {min(count, len(samples))} photos, of {size / 1000:.0f} kB on average"


def peer_sets(folder: Path, recipe: str) -> dict[str, ImageFolder]:
    """Without mixing, both sides deliver bytes and leave normalising to the device."""
    if recipe == "mae":
        # At its greatest magnitude timm asks for 0 bits, which Pillow refuses.
        NAME_TO_OP["PosterizeIncreasing"] = lambda image, bits, **_: posterize(image, max(bits, 1))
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


def now() -> tuple[float, float]:
    """The clock, and the processor time of this process and its workers."""
    workers = [Path(f"/proc/{worker.pid}/task") for worker in multiprocessing.active_children()]
    nanoseconds = sum(int(path.read_text().split()[0]) for tasks in workers for path in tasks.glob("*/schedstat"))
    return time.perf_counter(), time.process_time() + nanoseconds * 1e-9


def peer_rate(photos: ImageFolder, recipe: str, batches: int) -> Rate:
    """Leaves out the start and the end of the worker processes. Their first epoch costs what later ones do."""
    mix = timm.data.Mixup(0.8, 1.0, label_smoothing=0, num_classes=len(photos.classes))
    loader = DataLoader(
        photos,
        BATCH,
        sampler=RandomSampler(photos, num_samples=(WARM_UP_BATCHES + batches + 2 * CORES) * BATCH),
        num_workers=CORES,
        multiprocessing_context="fork",
        collate_fn=(lambda samples: mix(*default_collate(samples))) if recipe == "mae" else None,
    )
    start, end = [now() for done, _ in enumerate(loader, 1) if done - WARM_UP_BATCHES in (0, batches)]
    return Rate(batches * BATCH / (end[0] - start[0]), batches * BATCH / (end[1] - start[1]))


def own_rates(folder: Path, recipe: str, epochs: int, *cache: Path) -> list[Rate]:
    figures = json.loads(subprocess.check_output([BENCH, folder, recipe, str(CORES), str(epochs), *cache]))
    if cache and figures["cache_hits"] == 0:
        raise SystemExit(f"the cache was not used; is there room for {figures['cache_bytes']} bytes in {cache[0]}?")
    return list(map(Rate, figures["images_per_second"], figures["images_per_processor_second"]))


def run_round(folder: Path, recipe: str, peers: dict[str, ImageFolder], batches: int) -> dict[str, Rate]:
    rates = {name: peer_rate(photos, recipe, batches) for name, photos in peers.items()}
    # Some virtual machines hand idle memory back to their host, and its next use is slow. The second run gets the
    # pages that the first one's cache has just freed.
    for name in ("traind, first epoch", "  again, in used memory"):
        with tempfile.TemporaryDirectory(dir=folder.parent) as cache:
            rates[name], *later = own_rates(folder, recipe, 1 + LATER_EPOCHS, Path(cache))
    rates["traind, later epochs"] = median(later)
    rates["traind, without a cache"] = own_rates(folder, recipe, 1)[0]
    return rates


def report(rounds: list[dict[str, Rate]], peers: list[str]) -> None:
    rates = {name: median([one[name] for one in rounds]) for name in rounds[0]}
    print(f"  {'':<26}{'images/s':>9}{'per CPU s':>10}  ratios of both to: {'; '.join(peers)}")
    for name, rate in rates.items():
        ratios = [f"{rate.wall / rates[peer].wall:7.2f}{rate.processor / rates[peer].processor:6.2f}" for peer in peers]
        print(f"  {name:<26}{rate.wall:9.0f}{rate.processor:10.0f}{'' if name in peers else ';'.join(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder of photos for each class")
    parser.add_argument("--recipe", nargs="+", choices=["train", "validate", "mae"], default=["train"])
    parser.add_argument("--side", type=int, help="take only the photos whose longer side is within 2%% of this")
    parser.add_argument("--quality", type=int, help="save the photos again as JPEGs of this quality")
    parser.add_argument("--batches", type=int, default=60, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3, help="the loaders take turns, and the median counts")
    args = parser.parse_args()
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "photos"
        print(copy_photos(args.folder, folder, args.batches * BATCH, args.side, args.quality))
        for recipe in args.recipe:
            peers = peer_sets(folder, recipe)
            print(f"{recipe}, {SIZE} px, {CORES} cores")
            report([run_round(folder, recipe, peers, args.batches) for _ in range(args.rounds)], list(peers))


if __name__ == "__main__":
    main()
