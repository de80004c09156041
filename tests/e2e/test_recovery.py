"""A job that is disturbed ends as if it had not been."""

import json
import os
import signal

import pytest

from harness import Daemon, endless_job, finish, phased_job, process_status, state_of, tiny_job, until
from sample_data import write_image_folder


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """A two-phase job with augmentation, its losses and its weights."""
    folder = tmp_path_factory.mktemp("undisturbed")
    data = {"train": write_image_folder(folder / "photos", 18), "validation_fraction": 0}
    job = phased_job([{"epochs": 8, "size": 8}, {"epochs": 8, "size": 16}], data=data, checkpoint={"every_steps": 7})
    with Daemon(folder) as daemon:
        job_id = daemon.ctl.train(job)["id"]
        return job, (daemon.ctl.losses(job_id), daemon.ctl.weights(job_id))


@pytest.fixture
def daemon(tmp_path, undisturbed):
    with Daemon(tmp_path, "--data-root", undisturbed[0]["data"]["train"]) as daemon:
        yield daemon


def assert_same_end(ctl, job, undisturbed):
    losses, weights = undisturbed[1]
    assert (state_of(job), job["attempt"]) == ("SUCCEEDED", 2)
    assert ctl.losses(job["id"]) == losses
    assert ctl.weights(job["id"]) == weights


def test_a_killed_worker_is_replaced(daemon, undisturbed):
    job_id = daemon.ctl.submit(undisturbed[0])
    until(lambda: daemon.ctl.checkpoint_steps(job_id))
    (worker,) = daemon.worker_pids()
    os.kill(worker, signal.SIGKILL)
    assert_same_end(daemon.ctl, daemon.ctl.json("wait", job_id), undisturbed)
    assert daemon.process.poll() is None
    assert "traind_worker_crashes_total 1" in daemon.get("/metrics")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_wait_and_the_job_outlast_a_restart(daemon, undisturbed, how):
    job_id = daemon.ctl.submit(undisturbed[0])
    with daemon.ctl.start("wait", job_id, "--json") as waiter:
        assert job_id in waiter.stderr.readline()
        until(lambda: daemon.ctl.checkpoint_steps(job_id))
        (worker,) = daemon.worker_pids()
        assert daemon.stop(how) == (0 if how == signal.SIGTERM else -how)
        until(lambda: not process_status(worker))
        daemon.start()
        assert_same_end(daemon.ctl, json.loads(finish(waiter).stdout), undisturbed)


def test_a_job_whose_data_grew_in_the_queue_is_planned_again(ctl, tmp_path):
    data = {"train": write_image_folder(tmp_path / "growing", 9), "validation_fraction": 0}
    blocker = ctl.submit(endless_job())
    job_id = ctl.submit(tiny_job(data=data))
    write_image_folder(tmp_path / "growing", 18)
    ctl("cancel", blocker)
    job = ctl.json("wait", job_id)
    assert (job["step"], job["total_steps"]) == (4, 4)
    assert ".png" in job["input_extensions"]
    assert any("planned again" in warning for warning in job["warnings"])
