"""Workers and the daemon are killed again and again, and every job ends as an undisturbed one does."""

import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from harness import Daemon, process_status, state_of, until
from sample_data import write_image_folder

JOB = {
    "model": {"name": "efficientnet_b0", "drop_rate": 0.2, "drop_path_rate": 0.2},
    "data": {
        "train": "photos",
        "validation_fraction": 0.25,
        "augment": {"rand_augment": 9, "erase": 0.25, "mixup": 0.8, "cutmix": 1},
    },
    "phases": [{"epochs": 2, "size": 16, "batch": 3}, {"epochs": 2, "size": 24, "batch": 5}],
    "optimizer": {"name": "sgd", "lr": 0.001, "clip_norm": 1, "ema": 0.9},
    "checkpoint": {"every_steps": 4},  # Of 18: inside epochs, and at the edge of the phases.
}
TENSOR_FILES = ["model.safetensors", "optimizer.safetensors"]
CHECKPOINT_FILES = ["inventory.pb", "manifest.json", *TENSOR_FILES]


def end_of(ctl, job_id):
    """All that a job leaves, but for times."""
    history = ctl.json("history", job_id)
    latest = Path(ctl.json("checkpoints", job_id)["checkpoints"][-1]["path"])
    return {
        "steps": [(step["step"], step["loss"], step["lr"]) for step in history["steps"]],
        "validations": history["validations"],
        "checkpoints": ctl.checkpoint_steps(job_id),
        "tensors": [hash((latest / name).read_bytes()) for name in TENSOR_FILES],
    }


class Soak:
    def __init__(self, daemon, seed):
        self.daemon, self.ctl, self.random = daemon, daemon.ctl, random.Random(seed)
        self.tally = Counter()
        reference = self.ctl.train(JOB)["id"]
        self.expected = end_of(self.ctl, reference)
        # Delays follow the machine's speed, so that kills fall everywhere on any machine.
        self.seconds_a_step = self.ctl.json("history", reference)["steps"][-1]["elapsed_seconds"] / 18
        self.ctl("delete", reference)

    def staged(self, pattern):
        with suppress(FileNotFoundError):
            return any((self.ctl.state / "staging").glob(pattern))

    def is_training(self, job_id):
        with suppress(FileNotFoundError):
            return "\nphase " in (self.ctl.state / "jobs" / job_id / "log").read_text().rpartition("traind: ")[2]

    def goes_on(self, job_id):
        """Resumes a job that has used up its attempts. False once it has succeeded."""
        job = self.ctl.json("status", job_id)
        if state_of(job) == "FAILED":
            assert "3 attempts made no new checkpoint" in job["reason"]
            self.ctl("resume", job_id)
        return state_of(job) != "SUCCEEDED"

    def await_moment(self, job_id):
        """Waits for a random time after a random event, and returns the event. None if the job has succeeded."""
        event, has_come, most_steps = self.random.choice(
            [
                ("starting", lambda: self.staged("*"), 4),
                ("training", lambda: self.is_training(job_id), 8),
                ("writing", lambda: self.staged("*/*"), 2),
                ("publishing", lambda: self.staged("*/*/manifest.json"), 0.1),
            ]
        )
        until(lambda: has_come() or not (self.staged("*") or self.goes_on(job_id)), interval=0.002)
        time.sleep(self.random.uniform(0, most_steps) * self.seconds_a_step)
        return event if self.staged("*") or self.goes_on(job_id) else None

    def kill(self, event):
        workers = self.daemon.worker_pids()
        victim = self.random.choice(["worker", "daemon", "both"]) if workers else "daemon"
        if victim != "daemon":
            with suppress(ProcessLookupError):
                os.kill(workers[0], signal.SIGKILL)
        if victim != "worker":
            self.daemon.stop(signal.SIGKILL)
            self.daemon.start()
        until(lambda: not any(map(process_status, workers)))
        self.tally[event, victim] += 1

    def run_job(self, kills):
        job_id = self.ctl.submit(JOB)
        if self.random.random() < 0.5:
            self.kill("accepted")
        while self.tally.total() < kills and (event := self.await_moment(job_id)):
            self.kill(event)
        until(lambda: not self.goes_on(job_id), interval=0.2)

        assert end_of(self.ctl, job_id) == self.expected
        assert [job["warnings"] for job in self.ctl.jobs()] == [[]]
        folder = self.ctl.state / "jobs" / job_id / "checkpoints"
        assert {path.name: sorted(os.listdir(path)) for path in folder.iterdir()} == {
            f"step-{step:08}": CHECKPOINT_FILES for step in self.expected["checkpoints"]
        }
        assert not self.staged("*")
        assert self.daemon.worker_pids() == []
        self.ctl("delete", job_id)


@pytest.mark.parametrize("kills", [6, pytest.param(200, marks=pytest.mark.slow)])
def test_kills_at_random_moments_change_no_bit(tmp_path, kills):
    """Jobs follow one another until the kills are used up. SOAK_SEED chooses other moments."""
    write_image_folder(tmp_path / "photos", 24)
    with Daemon(tmp_path) as daemon:
        soak = Soak(daemon, int(os.environ.get("SOAK_SEED", "0")))
        jobs = 0
        while soak.tally.total() < kills:
            soak.run_job(kills)
            jobs += 1
    print(f"{kills} kills in {jobs} jobs: {sorted(soak.tally.items())}")
