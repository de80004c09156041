"""Preemption with real workers. tests/server has the choice of victims, and what may happen in the middle."""

import os
import re
import signal

import pytest

from harness import Daemon, figures_of, light_job, state_of, tiny_job, until
from sample_data import write_image_folder

slow = pytest.mark.slow
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two CPU devices take two cores")


def daemon_for(folder, ranks):
    return Daemon(folder, "--devices", "cpu" if ranks == 1 else "cpu:0,cpu:1", "--hang-timeout", "600")


def paused_urgent_job(ctl):
    """Resuming it preempts, with no wait for planning."""
    job_id = ctl.submit(light_job(epochs=100_000, priority=5))
    ctl("pause", job_id)
    return job_id


def preempt(ctl, victim, urgent):
    """Returns the victim once the urgent job runs."""
    ctl("resume", urgent)
    ctl.await_state(urgent, "RUNNING")
    return ctl.json("status", victim)


def run_preempted(ctl, job, urgent, times):
    """Preempts the job so often, each time after it has gone on, unless it ends first."""
    job_id, saved = ctl.submit(job), 0
    for _ in range(times):
        running = until(lambda: ((now := ctl.json("status", job_id))["step"] > saved or "end_time" in now) and now)  # noqa: B023
        victim = preempt(ctl, job_id, urgent)
        ctl("pause", urgent)
        if "end_time" in victim:
            break
        assert victim["reason"].startswith(f"preempted by job {urgent}, of priority 5; waiting")
        assert victim["step"] >= running["step"] - 1  # A slow validation costs its step.
        saved = victim["step"]
    return ctl.json("wait", job_id)


def outcome_of(ctl, job):
    history = ctl.json("history", job["id"])
    steps = [(step["step"], step["loss"], step["lr"], step["phase"]) for step in history["steps"]]
    weights = [ctl.weights(job["id"], "--checkpoint", which) for which in ("latest", "best")]
    return steps, [figures_of(validation) for validation in history["validations"]], weights


@pytest.mark.parametrize(
    ("times", "ranks"), [(2, 1), pytest.param(20, 1, marks=slow), pytest.param(20, 2, marks=[slow, two_cores])]
)
def test_a_preempted_job_ends_with_the_bits_and_history_of_an_undisturbed_one(tmp_path, times, ranks):
    data = {"train": write_image_folder(tmp_path / "a", 24), "validation": write_image_folder(tmp_path / "b", 5, 1)}
    job = {
        "model": {"name": "resnet18", "drop_rate": 0.1},
        "data": data,
        "batch": 4,
        "devices": ranks,
        "optimizer": {"name": "sgd", "lr": 0.001, "ema": 0.9},
    }
    with daemon_for(tmp_path, ranks) as daemon:
        ctl = daemon.ctl
        urgent = paused_urgent_job(ctl)
        for epochs in (times * 2**doublings for doublings in range(8)):  # A fast machine needs a longer job.
            job["phases"] = [{"epochs": epochs, "size": 8}, {"epochs": epochs, "size": 16}]
            preempted = run_preempted(ctl, job, urgent, times)
            if preempted["preemptions"] == times:
                break
        assert (state_of(preempted), preempted["preemptions"], preempted["attempt"]) == ("SUCCEEDED", times, times + 1)
        assert re.search(rf"preemptions:? +{times}\n", ctl("status", preempted["id"]).stdout)
        assert "traind_worker_crashes_total 0" in daemon.get("/metrics")
        assert outcome_of(ctl, preempted) == outcome_of(ctl, ctl.train(job | {"preemptible": False}))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=[slow, two_cores])])
def test_a_long_validation_is_given_up_for_the_step_before(tmp_path, ranks):
    data = {"format": "synthetic", "samples": 4_000_000, "validation_fraction": 0.9}
    with daemon_for(tmp_path, ranks) as daemon:
        ctl = daemon.ctl
        urgent = paused_urgent_job(ctl)
        job_id = ctl.submit(light_job(data=data, max_steps=3, devices=ranks))
        ctl.await_step(job_id, 3)
        victim = preempt(ctl, job_id, urgent)
        assert (state_of(victim), victim["step"], ctl.checkpoint_steps(job_id)) == ("QUEUED", 2, [2])


def test_a_victim_that_is_still_starting_leaves_without_a_step(daemon):
    ctl = daemon.ctl
    urgent = paused_urgent_job(ctl)
    job_id = ctl.submit(tiny_job(model={"name": "resnet152", "num_classes": 3}, size=32, epochs=100_000))
    (worker,) = until(daemon.worker_pids, interval=0)
    os.kill(worker, signal.SIGSTOP)
    ctl("resume", urgent)
    assert ctl.json("status", urgent)["reason"] == f"waiting for {job_id} to stop and make room"
    os.kill(worker, signal.SIGCONT)
    ctl.await_state(urgent, "RUNNING")
    victim = ctl.json("status", job_id)
    assert (state_of(victim), victim["preemptions"], ctl.checkpoint_steps(job_id)) == ("QUEUED", 1, [])
    assert "found 16 samples" not in ctl("logs", job_id).stdout


def test_the_urgent_job_goes_first_after_the_daemon_was_killed_in_the_middle(daemon):
    ctl = daemon.ctl
    urgent = paused_urgent_job(ctl)
    job_id = ctl.submit(light_job(epochs=100_000, checkpoint={"every_steps": 50}))
    saved = until(lambda: ctl.checkpoint_steps(job_id))[-1]
    (worker,) = daemon.worker_pids()
    os.kill(worker, signal.SIGSTOP)
    ctl("resume", urgent)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    assert state_of(ctl.json("status", urgent)) == "RUNNING"
    victim = ctl.json("status", job_id)
    assert (victim["queue_position"], victim["attempt"]) == (1, 1)
    assert victim["step"] >= saved
