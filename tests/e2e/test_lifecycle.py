"""Pausing, resuming and deleting; sharing a device; workers that hang."""

import os
import signal
from pathlib import Path

import pytest

from harness import (
    Daemon,
    endless_job,
    light_job,
    process_status,
    state_of,
    until,
)
from sample_data import write_image_folder


def lasting_job(**fields):
    return light_job(epochs=10_000_000, **fields)


def states(ctl):
    return [state_of(job) for job in reversed(ctl.jobs())]


def test_jobs_are_paused_resumed_and_deleted_in_bulk(daemon):
    ctl = daemon.ctl
    first, second = (ctl.submit(lasting_job(labels={"sweep": "a"})) for _ in range(2))
    ctl.await_step(first)
    assert "queued #1" in ctl("list").stdout
    assert "cancel it first" in ctl.refusal("delete", first)

    assert ctl("pause", "--label", "sweep=a").stdout == f"{second} paused\n{first} paused\n"
    assert daemon.worker_pids() == []
    assert ctl.json("devices")["devices"][0]["reserved_bytes"] == "0"
    assert ctl.checkpoint_steps(first) == [ctl.json("status", first)["step"]]
    assert ctl.json("status", second)["attempt"] == 0
    assert "no job matches" in ctl("delete", "--label", "sweep=a").stderr

    daemon.stop()
    ctl("resume", first, status=3)
    daemon.start()
    assert ctl("resume", "--state", "paused").stdout == f"{first} running\n{second} queued\n"
    ctl("cancel", "--label", "sweep=a")
    assert ctl("delete", first, "nosuchjob", second, status=2).stdout == f"{first} deleted\n{second} deleted\n"
    assert ctl.jobs() == []
    assert list((ctl.state / "jobs").iterdir()) == []


def test_a_pause_outlasts_a_kill_before_the_reply(daemon):
    ctl = daemon.ctl
    job_id = ctl.submit(lasting_job())
    ctl.await_step(job_id)
    (worker,) = daemon.worker_pids()
    os.kill(worker, signal.SIGSTOP)
    with ctl.start("pause", job_id):
        until(lambda: "pausing" in ctl.json("status", job_id)["reason"])
        daemon.stop(signal.SIGKILL)
    daemon.start()
    os.kill(worker, signal.SIGCONT)  # A worker from before the restart, with an order to checkpoint.
    until(lambda: not process_status(worker))
    assert states(ctl) == ["PAUSED"]
    assert ctl.checkpoint_steps(job_id) == []
    assert not list(ctl.state.glob("staging/*/*"))


def test_what_was_acknowledged_outlasts_a_kill(daemon):
    ctl = daemon.ctl
    _, paused, cancelled, deleted, queued = (ctl.submit(lasting_job()) for _ in range(5))
    for command, job_id in (("pause", paused), ("cancel", cancelled), ("delete", deleted)):
        ctl(command, job_id)
    daemon.stop(signal.SIGKILL)
    assert states(ctl) == ["QUEUED", "PAUSED", "CANCELLED", "QUEUED"]
    assert ctl.json("status", queued)["queue_position"] == 2


def test_a_job_whose_data_changed_fails_and_can_be_resumed_once_it_is_back(ctl, tmp_path):
    photos = Path(write_image_folder(tmp_path / "photos", 9))
    job_id = ctl.submit(endless_job(data={"train": "photos", "validation_fraction": 0}))
    ctl.await_step(job_id)
    step = ctl.json("pause", job_id)["step"]
    (photos / "red").rename(photos / "rose")
    ctl("resume", job_id)
    assert "rose" in ctl.await_state(job_id, "FAILED")["reason"]
    (photos / "rose").rename(photos / "red")
    (photos / "red/2.jpg").rename(tmp_path / "2.jpg")
    (photos / "red/5.png").rename(tmp_path / "5.png")
    ctl("resume", job_id)
    assert "data.train had 9 samples, and now has 7" in ctl.await_state(job_id, "FAILED")["reason"]
    (tmp_path / "2.jpg").rename(photos / "red/2.jpg")
    (tmp_path / "5.png").rename(photos / "red/5.png")
    ctl("resume", job_id)
    ctl.await_step(job_id, step + 1)


@pytest.mark.slow
def test_a_worker_that_hangs_three_times_fails_the_job(tmp_path):
    with Daemon(tmp_path, "--hang-timeout", "3") as daemon:
        job_id = daemon.ctl.submit(lasting_job())
        for attempt in (1, 2, 3):
            assert daemon.ctl.await_step(job_id)["attempt"] == attempt
            (worker,) = daemon.worker_pids()
            os.kill(worker, signal.SIGSTOP)
            until(lambda worker=worker: not Path(f"/proc/{worker}").exists())
            until(lambda attempt=attempt: daemon.ctl("logs", job_id).stdout.count("worker hung") == attempt)
        reason = daemon.ctl.await_state(job_id, "FAILED")["reason"]
        assert "hung (it sent nothing for 3 s); its last words: " in reason


def test_jobs_share_a_device_by_their_planned_bytes(alone, tmp_path):
    planned = int(alone.json("plan", lasting_job())["peak_bytes"])
    with Daemon(tmp_path, "--jobs-per-device", "4", "--device-memory", str(planned * 5 // 2)) as daemon:
        first, _, third = (daemon.ctl.submit(lasting_job()) for _ in range(3))
        assert states(daemon.ctl) == ["RUNNING", "RUNNING", "QUEUED"]
        assert daemon.ctl.json("status", third)["reason"].startswith("waiting for memory on cpu: it needs ")
        daemon.ctl("cancel", first)
        assert states(daemon.ctl) == ["CANCELLED", "RUNNING", "RUNNING"]


def test_the_head_of_the_queue_keeps_freed_bytes_from_smaller_jobs(alone, tmp_path):
    large = lasting_job(batch=16, size=64)
    with Daemon(
        tmp_path, "--jobs-per-device", "4", "--device-memory", alone.json("plan", large)["peak_bytes"]
    ) as daemon:
        first, _, _ = map(daemon.ctl.submit, (lasting_job(), large, lasting_job()))
        assert int(daemon.ctl.json("status", first)["planned_bytes"]) * 2 < int(daemon.ctl.jobs()[1]["planned_bytes"])
        assert states(daemon.ctl) == ["RUNNING", "QUEUED", "QUEUED"]
        daemon.ctl("cancel", first)
        assert states(daemon.ctl) == ["CANCELLED", "RUNNING", "QUEUED"]


def test_a_job_that_a_queued_one_starts_from_cannot_be_deleted(ctl):
    source = ctl.train(light_job())["id"]
    ctl.submit(lasting_job())
    queued = ctl.submit(lasting_job(resume_from=f"job://{source}"))
    assert queued in ctl.refusal("delete", source)
    ctl("cancel", queued)
    ctl("delete", source)


def test_three_kills_without_a_checkpoint_fail_the_job_with_the_workers_last_words(daemon):
    job_id = daemon.ctl.submit(lasting_job())
    for attempt in (1, 2, 3):
        until(lambda attempt=attempt: daemon.ctl("logs", job_id).stdout.count("\nphase 1 of 1") == attempt)
        os.kill(daemon.worker_pids()[0], signal.SIGKILL)
    reason = daemon.ctl.await_state(job_id, "FAILED")["reason"]
    assert "3 attempts made no new checkpoint" in reason
    assert "phase 1 of 1" in reason


def test_clients_that_stop_reading_hold_nothing_up(ctl):
    job_id = ctl.submit(lasting_job())
    with ctl.start("wait", job_id) as watcher, ctl.start("logs", job_id, "-f") as reader:
        assert watcher.stderr.readline()
        assert reader.stdout.readline()
        for client in (watcher, reader):
            client.send_signal(signal.SIGSTOP)
        ctl.await_step(job_id, ctl.json("status", job_id)["step"] + 100)
        ctl("pause", job_id)
        ctl("delete", job_id)


@pytest.mark.slow
def test_a_shutdown_in_a_long_validation_loses_one_step(daemon):
    data = {"format": "synthetic", "samples": 20_000_000, "validation_fraction": 0.5}
    job_id = daemon.ctl.submit(light_job(data=data, max_steps=3))
    daemon.ctl.await_step(job_id, 3)
    assert daemon.stop() == 0
    assert (states(daemon.ctl), daemon.ctl.checkpoint_steps(job_id)) == (["QUEUED"], [2])
