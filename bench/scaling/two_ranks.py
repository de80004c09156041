"""Times a job on two ranks of one core each, beside the same share of a batch on one such rank alone."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

TRAINCTL = Path(__file__).resolve().parents[2] / "build/bin/trainctl"


def samples_per_second(options: argparse.Namespace, ranks: int) -> float:
    """From the median step, the first aside."""
    batch = options.share * ranks
    job = {
        "model": {"name": options.model},
        "data": {"format": "synthetic", "samples": batch * (options.steps + 1)},
        "size": options.size,
        "batch": batch,
        "devices": ranks,
        "epochs": 1,
        "optimizer": {"name": "sgd", "lr": 1e-4},
    }
    with tempfile.TemporaryDirectory() as folder:

        def trainctl(*arguments: str) -> Any:
            command: list[str | Path] = [TRAINCTL, "--state-dir", "state", *arguments, "--json"]
            env = os.environ | {"TRAIND_DEVICES": "cpu:0,cpu:1", "TRAIND_ADDRESS": ""}
            return json.loads(subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=True).stdout)

        Path(folder, "job.json").write_text(json.dumps(job))
        steps = trainctl("history", trainctl("run", "job.json")["id"])["steps"]
    seconds: float = statistics.median(b["elapsed_seconds"] - a["elapsed_seconds"] for a, b in pairwise(steps))
    return float(batch / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--share", type=int, default=16, help="samples on each rank; default: %(default)s")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes; they give the spread")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    shares = []
    for _ in range(options.rounds):
        one, two = (samples_per_second(options, ranks) for ranks in (1, 2))
        print(f"one rank: {one:.2f} samples/s; two ranks: {two:.2f}", flush=True)
        shares.append(two / (2 * one))
    print(f"{statistics.median(shares):.0%} of twice one rank's speed ({min(shares):.0%} to {max(shares):.0%})")


if __name__ == "__main__":
    main()
