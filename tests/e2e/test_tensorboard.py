"""Event files, as TensorBoard's own reader sees them."""

import os
import signal

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import light_job, until


def scalars(folder):
    reader = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def column(records, field):
    return [(record["step"], np.float32(record[field])) for record in records]


def test_an_export_holds_the_history_once_however_often_it_is_made(trained, tmp_path):
    ctl, job = trained
    assert not (ctl.state / "jobs" / job["id"] / "tensorboard").exists(), "it did not ask"
    for _ in range(2):
        ctl("history", job["id"], "--tensorboard", tmp_path / "runs/first")
    history = ctl.json("history", job["id"])
    assert scalars(tmp_path / "runs/first") == {
        **{f"train/{field}": column(history["steps"], field) for field in ("loss", "lr")},
        **{f"memory/{field}": column(history["steps"], field) for field in ("allocated_bytes", "cached_bytes")},
        **{f"validation/{field}": column(history["validations"], field) for field in ("loss", "top1")},
        "validation/macro_f1": column([one | one["scores"] for one in history["validations"]], "macro_f1"),
    }


def test_steps_that_a_crash_repeats_show_once(daemon):
    ctl = daemon.ctl
    job_id = ctl.submit(light_job(epochs=100_000, tensorboard=True, checkpoint={"every_steps": 100_000}))
    folder = ctl.state / "jobs" / job_id / "tensorboard"
    ctl.await_step(job_id)
    saved = ctl.json("pause", job_id)["step"]
    ctl("resume", job_id)
    ctl.await_step(job_id, saved + 1)
    assert len(scalars(folder)["train/loss"]) > saved, "they are written while it runs"
    (worker,) = daemon.worker_pids()
    os.kill(worker, signal.SIGKILL)
    until(lambda: ctl.json("status", job_id)["attempt"] == 3)
    ctl.await_step(job_id, saved + 1)
    ctl("pause", job_id)
    assert scalars(folder)["train/loss"] == column(ctl.json("history", job_id)["steps"], "loss")
