"""Trains a ViT's attention with LoRA in traind and in PEFT, in turn and on the CPU, and prints time and memory.

traind slices the batch by default, so each side is measured both with the whole batch and in traind's slices. traind's
memory is its worker's whole peak resident set, and PEFT's leaves out the interpreter and the libraries.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))
from compare import MIB, ROOT, Figures, run

CLASSES, RANK = 100, 8


class Comparison:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def trainctl(self, *arguments: str | Path) -> tuple[Any, int]:
        command: list[str | Path] = [ROOT / "build/bin/trainctl", "--state-dir", self.folder / "state"]
        return run([*command, *arguments, "--json"], {"TRAIND_DEVICES": "cpu"})

    def write_job(self, **fields: int) -> Path:
        options = self.options
        job = {
            "model": {"name": options.model, "num_classes": CLASSES, "lora": {"rank": RANK}},
            "data": {"format": "synthetic", "samples": (options.warmup + options.steps) * options.batch},
            "size": options.size,
            "batch": options.batch,
            "epochs": 1,
        }
        (path := self.folder / "job.json").write_text(json.dumps(job | fields))
        return path

    def time_traind(self, **fields: int) -> tuple[float, int]:
        job, resident_bytes = self.trainctl("run", self.write_job(**fields))
        history, _ = self.trainctl("history", job["id"])
        self.trainctl("delete", job["id"])
        ends = [step["elapsed_seconds"] for step in history["steps"]]
        return (ends[-1] - ends[self.options.warmup - 1]) / self.options.steps, resident_bytes

    def time_peft(self, micro_batch: int) -> tuple[float, int]:
        options = self.options
        command: list[str | Path] = [sys.executable, ROOT / "bench/lora/train_peft.py", options.model]
        command += [f"--{name}={getattr(options, name)}" for name in ("batch", "size", "warmup", "steps")]
        command += [f"--micro-batch={micro_batch}", f"--classes={CLASSES}", f"--rank={RANK}"]
        result, _ = run(command, {"LD_PRELOAD": "libtcmalloc_minimal.so.4"})
        return result["step_seconds"], result["peak_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="vit_base_patch16_224", help="a built-in ViT")
    parser.add_argument("--batch", type=int, default=16, help="samples in a step")
    parser.add_argument("--size", type=int, default=224, help="the side of an image")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes; they give the spread")
    parser.add_argument("--warmup", type=int, default=1, help="steps before those that are timed")
    parser.add_argument("--steps", type=int, default=2, help="steps that are timed in each turn")
    options = parser.parse_args()
    if min(options.rounds, options.warmup, options.steps) < 1:
        parser.error("the counts must be at least 1")

    with tempfile.TemporaryDirectory() as folder:
        comparison = Comparison(options, Path(folder))
        plan, _ = comparison.trainctl("plan", comparison.write_job())
        sliced = plan["phases"][0]["micro_batch"]
        settings: dict[str, Callable[[], tuple[float, int]]] = {
            "PEFT": lambda: comparison.time_peft(options.batch),
            f"traind, as by default in slices of {sliced}": comparison.time_traind,
            "traind, `micro_batch` 0": lambda: comparison.time_traind(micro_batch=0),
            f"PEFT, accumulating slices of {sliced}": lambda: comparison.time_peft(sliced),
        }
        figures = {name: Figures() for name in settings}
        for _ in range(options.rounds):
            for name, measure in settings.items():
                figures[name].add(*measure())

    print("| | Step | Of PEFT's time | Memory | Of PEFT's memory |\n|---|---|---|---|---|")
    peft = figures["PEFT"]
    for name, one in figures.items():
        ratios = [ours / theirs for ours, theirs in zip(one.step_seconds, peft.step_seconds, strict=True)]
        time = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        memory = f"{one.peak_bytes / MIB:.0f} MiB | {one.peak_bytes / peft.peak_bytes:.2f}"
        print(f"| {name} | {one.seconds:.2f} s | {time} | {memory} |")


if __name__ == "__main__":
    main()
