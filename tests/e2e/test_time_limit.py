"""`steps` and `max_seconds`. How close a job ends to its limit is a timing, so no test asserts it."""

import math

import pytest

from harness import Daemon, light_job, state_of


def job_with(**fields):
    job = light_job(data={"format": "synthetic", "samples": 20, "validation_fraction": 0.2})
    del job["epochs"]
    return job | fields


def rates(ctl, job):
    return [step["lr"] for step in ctl.json("history", job["id"])["steps"]]


def test_steps_are_the_length_of_the_schedule_and_may_end_inside_an_epoch(ctl):
    job = ctl.train(job_with(steps=10, schedule={"warmup_epochs": 0}))
    assert (job["step"], job["total_steps"], job["validation"]["step"]) == (10, 10, 10)
    assert "epochs" not in job["spec"]
    assert rates(ctl, job) == pytest.approx([0.001 * (1 + math.cos(math.pi * i / 10)) / 2 for i in range(10)], rel=1e-4)
    assert ctl.weights(ctl.train(job_with(steps=8))["id"]) == ctl.weights(ctl.train(job_with(epochs=2))["id"])


@pytest.mark.parametrize("devices", [1, 2])
def test_a_timed_job_records_its_steps_and_its_spec_gives_the_same_bits(tmp_path, devices):
    with Daemon(tmp_path, *(["--devices", "cpu:0,cpu:1"] if devices == 2 else [])) as daemon:
        ctl = daemon.ctl
        timed = ctl.train(job_with(max_seconds=1.5, devices=devices))
        steps = timed["spec"]["steps"]
        assert (state_of(timed), timed["step"], timed["total_steps"]) == ("SUCCEEDED", steps, steps)
        assert timed["spec"]["schedule"]["warmup_epochs"] == pytest.approx(steps / 4 / 20)
        again = ctl.train(timed["spec"])
        for key in ("input_extensions", "predicts_masks", "min_bytes"):
            assert timed[key] == again[key]
            assert timed[key]
        assert (again["spec"], again["attempt"]) == (timed["spec"], 1)
        assert timed["input_extensions"] == again["input_extensions"] != []
        assert timed["predicts_masks"]
        assert ctl.weights(again["id"], "--checkpoint", "latest") == ctl.weights(timed["id"], "--checkpoint", "latest")


def test_epochs_cap_a_timed_job_and_one_step_is_the_least(ctl):
    assert ctl.train(job_with(max_seconds=600, epochs=2))["spec"]["steps"] == 8
    job = ctl.train(job_with(max_seconds=1e-6))
    assert job["step"] == 1
    assert any("too short for a single step" in warning for warning in job["warnings"])


def test_a_job_goes_on_from_another_for_the_time_that_it_is_given(ctl):
    first = ctl.train(job_with(epochs=2))
    assert ctl.train(job_with(max_seconds=1e-6, resume_from=f"job://{first['id']}"))["step"] == 9


def test_steps_that_are_all_warm_up_can_be_profiled(ctl):
    job = ctl.train(job_with(steps=8, schedule={"warmup_epochs": 2}))
    assert ctl.json("profile", job["id"])["kernels"]


def test_two_lengths_are_refused(ctl):
    assert "give only one" in ctl.refusal("plan", job_with(steps=3, epochs=1))
    assert "max_seconds cannot be given beside phases" in ctl.refusal(
        "plan", job_with(max_seconds=5, phases=[{"epochs": 1}])
    )
