"""python -m traind track, into a real MLflow server and W&B's offline mode."""

import os
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from harness import Daemon, finish, tiny_job, until
from sample_data import write_npy
from trackers import PROGRAMS, Wandb, mlflow_server, process_group, tracker_environment
from traind import Client, History, Job, StepRecord, Validation
from traind.replies import decode
from traind.tracking.run import rows_of


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.slow) for name in ("mlflow", "wandb")])
def tracker(request, tmp_path):
    return request.getfixturevalue("mlflow") if request.param == "mlflow" else Wandb(tmp_path)


def python(ctl, tracker, *arguments, program=PROGRAMS / "python"):
    variables = tracker_environment(ctl.folder, **tracker.variables)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return process_group([program, *arguments], cwd=ctl.folder, env=variables, **pipes)


def track(ctl, tracker, job_id, **options):
    arguments = ["track", job_id, "--to", tracker.name, "--state-dir", ctl.state]
    return python(ctl, tracker, "-m", "traind", *arguments, **options)


def points_of(ctl, job_id):
    history = ctl.json("history", job_id)
    points = [
        (f"{group}/{name}", step["step"], float(step[name]))
        for step in history["steps"]
        for group, names in {"train": ["loss", "lr"], "memory": ["allocated_bytes", "cached_bytes"]}.items()
        for name in names
    ]
    for validation in history["validations"]:
        scores = validation["scores"] | {"loss": validation["loss"]}
        points += [(f"validation/{name}", validation["step"], value) for name, value in scores.items()]
    return sorted(points)


def validated_job(folder, **fields):
    data = {"format": "npy", "train": write_npy(folder / "train", 16), "validation": write_npy(folder / "val", 7, 1)}
    return tiny_job(data=data, **fields)


def test_an_ended_job_is_replayed_once_however_often_it_is_tracked(ctl, tracker):
    labels = {"odd: '$(key)'//..": "ü"}
    job_id = ctl.train(validated_job(ctl.folder, epochs=3, name="it's `mine`", labels=labels))["id"]
    with track(ctl, tracker, job_id) as process:
        assert len(finish(process).stdout.splitlines()) == 1
    expected = points_of(ctl, job_id)
    assert [step for name, step, _ in expected if name == "validation/top1"] == [4, 8, 12]
    assert tracker.points(job_id) == expected

    call = f"import traind; traind.track({job_id!r}, {tracker.name!r}, client=traind.Client(state_dir='state'))"
    with python(ctl, tracker, "-c", call) as process:
        finish(process)
    assert tracker.points(job_id) == expected
    assert tracker.has_succeeded(job_id)
    assert tracker.learning_rate(job_id) == 0.001


def test_every_point_arrives_once_whatever_befalls_the_job_the_daemon_and_the_tracker(tmp_path, tracker):
    job = validated_job(tmp_path, epochs=100_000, checkpoint={"every_steps": 1_000_000, "keep_best": 0})
    with Daemon(tmp_path, "--hang-timeout", "600") as daemon:
        ctl = daemon.ctl
        job_id = ctl.submit(job)

        def tracked_step():
            return max((step for _, step, _ in tracker.points(job_id)), default=0)

        def train_and_halt():
            """Returns the worker, once the tracker has new steps that no checkpoint has."""
            reached = ctl.await_step(job_id, tracked_step() + 10)["step"]
            (worker,) = daemon.worker_pids()
            os.kill(worker, signal.SIGSTOP)
            until(lambda: tracked_step() >= reached - 1, interval=1)
            assert tracked_step() > max(ctl.checkpoint_steps(job_id))
            return worker

        paused = ctl.pause_after(job_id, 5)
        with track(ctl, tracker, job_id):
            until(lambda: tracked_step() >= paused["step"], interval=1)
            ctl("resume", job_id)
            os.kill(train_and_halt(), signal.SIGKILL)
            until(lambda: ctl.json("status", job_id)["attempt"] == 3)
            worker = train_and_halt()
        with track(ctl, tracker, job_id) as process:
            os.kill(worker, signal.SIGCONT)
            train_and_halt()
            daemon.stop(signal.SIGKILL)
            assert any("waiting for it" in line for line in process.stderr)
            daemon.start()
            ctl.await_step(job_id, tracked_step() + 10)
            ctl("pause", job_id)
            ctl.await_state(job_id, "PAUSED")
            ctl("cancel", job_id)
            finish(process)
        assert tracker.points(job_id) == points_of(ctl, job_id)
        assert not tracker.has_succeeded(job_id)


def test_a_running_jobs_latest_step_waits_for_its_validation():
    steps = [decode(StepRecord, {"step": step, "loss": 1 / step}) for step in (1, 2, 3)]
    validations = [decode(Validation, {"step": step, "loss": 7}) for step in (2, 3, 4)]

    def rows(state, history):
        job = decode(Job, {"state": f"JOB_STATE_{state}", "create_time": datetime.now(UTC).isoformat()})
        return [(row.step, bool(row.training), bool(row.validation)) for row in rows_of(job, history)]

    assert rows("RUNNING", History(steps, validations)) == [(1, True, False), (2, True, True)]
    assert rows("RUNNING", History([], validations)) == []
    assert rows("PAUSED", History(steps, validations[:2])) == [(1, True, False), (2, True, True), (3, True, True)]
    assert rows("SUCCEEDED", History([], [decode(Validation, {"step": 0})])) == [(0, False, True)]


def test_a_history_can_start_after_a_step(trained):
    ctl, job = trained
    history = Client(state_dir=ctl.state).history(job["id"], after_step=4)
    assert [step.step for step in history.steps] == [5, 6, 7, 8]
    assert [validation.step for validation in history.validations] == [8]


def test_a_missing_job_or_sdk_is_named(trained, tmp_path):
    ctl, job = trained
    with track(ctl, Wandb(tmp_path), "absent", program=sys.executable) as process:
        assert "absent" in finish(process, 1).stderr
    with track(ctl, Wandb(tmp_path), job["id"], program=sys.executable) as process:
        assert "wandb is not installed; install traind's client with the extra [wandb]" in finish(process, 1).stderr
