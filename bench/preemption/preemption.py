"""Measures how long an urgent job waits for its victim, beside what it is allowed: a step, a checkpoint and 5 s.

The wait runs from the start of `trainctl submit` to the end of the urgent job's first step, so it includes that job's
planning and start. `idle` is the same on an idle daemon. The victim's step is its median, and its checkpoint is what a
pause takes, less half a step. A victim that has not begun to train is allowed only the 5 s.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

BIN = Path(__file__).resolve().parents[2] / "build/bin"
SLACK_SECONDS = 5
URGENT = {
    "model": {"name": "resnet18", "num_classes": 3},
    "data": {"format": "synthetic", "samples": 16},
    "size": 8,
    "batch": 4,
    "epochs": 100_000,
    "optimizer": {"name": "sgd", "lr": 1e-6},
    "priority": 1,
}
Job = dict[str, Any]


class Bench:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def trainctl(self, *arguments: str | Path) -> Any:
        command = [BIN / "trainctl", "--state-dir", self.folder / "state", *arguments, "--json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    def submit(self, job: Job) -> str:
        (self.folder / "job.json").write_text(json.dumps(job))
        return str(self.trainctl("submit", self.folder / "job.json")["id"])

    def wait_until(self, job_id: str, is_there: Callable[[Job], bool]) -> None:
        while not is_there(job := self.trainctl("status", job_id)):
            if "end_time" in job:
                raise SystemExit(f"job {job_id} ended too soon: {job['reason']}")
            time.sleep(0.05)

    def urgent_wait(self, victim: str | None = None) -> float:
        start = time.monotonic()
        job_id = self.submit(URGENT)
        self.wait_until(job_id, lambda job: job["step"] > 0)
        seconds = time.monotonic() - start
        if victim:
            if self.trainctl("status", victim)["preemptions"] != 1:
                raise SystemExit(f"job {victim} was not preempted")
            self.trainctl("cancel", victim)
        self.trainctl("cancel", job_id)
        return seconds

    def step_and_checkpoint(self, job: Job) -> tuple[float, float]:
        job_id = self.submit(job)
        self.wait_until(job_id, lambda job: job["step"] >= 5)
        start = time.monotonic()
        self.trainctl("pause", job_id)
        pause = time.monotonic() - start
        times = [step["elapsed_seconds"] for step in self.trainctl("history", job_id)["steps"]]
        step = statistics.median(after - before for before, after in pairwise(times))
        self.trainctl("cancel", job_id)
        return step, max(pause - step / 2, 0)

    def run(self, victim: Job, rounds: int) -> None:
        step, checkpoint = self.step_and_checkpoint(victim)
        idle = max(self.urgent_wait() for _ in range(rounds))
        print(f"a step takes {step:.2f} s and a checkpoint {checkpoint:.2f} s; idle, the wait is {idle:.2f} s")
        allowed = step + checkpoint + SLACK_SECONDS
        large = {"format": "synthetic", "samples": 20_000_000, "validation_fraction": 0.5}
        cases: list[tuple[str, Job, Callable[[Job], bool], float]] = [
            ("training", victim, lambda job: job["step"] >= 2, allowed),
            ("starting", victim | {"data": large, "epochs": 1}, lambda job: job["attempt"] > 0, SLACK_SECONDS),
            ("timing itself", victim | {"max_seconds": 3600}, lambda job: "timing" in job["reason"], SLACK_SECONDS),
            (
                "validating",
                victim | {"data": large, "epochs": 1, "max_steps": 3},
                lambda job: job["step"] == 3,
                allowed,
            ),
        ]
        print(f"{'the victim is':<16}{'longest wait':>14}{'allowed':>10}{'ratio':>8}")
        for name, job, is_there, limit in cases:
            waits = []
            for _ in range(rounds):
                job_id = self.submit(job)
                self.wait_until(job_id, is_there)
                waits.append(self.urgent_wait(job_id))
            print(f"{name:<16}{max(waits):12.2f} s{limit:8.2f} s{max(waits) / limit:8.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50", help="the victim's")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    victim = {
        "model": {"name": arguments.model, "num_classes": 10},
        "data": {"format": "synthetic", "samples": 1000 * arguments.batch},
        "size": arguments.size,
        "batch": arguments.batch,
        "epochs": 1000,
        "optimizer": {"lr": 1e-5},
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command: list[str | Path] = [BIN / "traind", "--state-dir", folder / "state", "--data-root", folder]
        command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", "--devices", "cpu"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as daemon:
            try:
                while daemon.poll() is None and not (folder / "state/daemon.json").exists():
                    time.sleep(0.02)
                Bench(folder).run(victim, arguments.rounds)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    main()
