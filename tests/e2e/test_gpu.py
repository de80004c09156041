"""Jobs on the emulated GPU, which runs the real host code and kernels, and machines with no GPU at all."""

import math
import os
import signal
import subprocess

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import BIN, Daemon, Trainctl, environment, phased_job, state_of, tiny_job, until
from sample_data import write_npy

EMULATED_BYTES = 8 << 30
NO_GPUS = {"TRAIND_DEVICES": "", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}


@pytest.fixture
def foreign_bytes(tmp_path):
    """The file that says how much of the GPU other programs hold."""
    return tmp_path / "foreign"


@pytest.fixture
def gpu_daemon(tmp_path, foreign_bytes):
    variables = {
        "TRAIND_GPU_MODULES": str(BIN.parent / "tests" / "lib"),
        "EMULATED_FOREIGN_BYTES": str(foreign_bytes),
    }
    with Daemon(tmp_path, "--devices", "emulated:0", env=variables) as daemon:
        yield daemon


def await_reason(ctl, job_id, words):
    def has_it():
        job = ctl.json("status", job_id)
        assert state_of(job) in ("QUEUED", "RUNNING"), job
        return words in job["reason"] and job

    return until(has_it)


def metric(daemon, name, job_id):
    (line,) = (line for line in daemon.get("/metrics").splitlines() if line.startswith(name + "{") and job_id in line)
    assert 'device="emulated:0"' in line
    return float(line.split()[-1])


def test_a_job_waits_for_memory_trains_and_resumes_exactly(gpu_daemon, foreign_bytes, tmp_path):
    ctl = gpu_daemon.ctl
    data = {
        "format": "npy",
        "train": write_npy(tmp_path / "train", 12),
        "validation": write_npy(tmp_path / "val", 5, 1),
    }
    spec = tiny_job(data=data, checkpoint={"every_steps": 2})
    plan = ctl.json("plan", spec)
    tensors = int(plan["phases"][0]["state_bytes"]) + int(plan["phases"][0]["arena_bytes"])
    assert int(plan["peak_bytes"]) == tensors + int(plan["phases"][0]["reserve_bytes"])

    foreign_bytes.write_text(str(EMULATED_BYTES - (64 << 20)))
    whole = ctl.submit(spec)
    assert await_reason(ctl, whole, "waiting for memory on emulated:0")["step"] == 0
    foreign_bytes.write_text("0")
    job = ctl.json("wait", whole)
    assert (job["spec"]["precision"], job["reason"], job["attempt"]) == ("bf16", "", 1)
    assert job["validation"]["samples"] == 5
    assert job["planned_host_bytes"] == plan["host_bytes"] != "0"
    assert metric(gpu_daemon, "traind_memory_max_cached_bytes", whole) == tensors
    assert 0 < metric(gpu_daemon, "traind_memory_max_allocated_bytes", whole) <= tensors
    assert metric(gpu_daemon, "traind_wrong_kernels_total", whole) == 0
    assert [step for step, loss in ctl.losses(whole) if math.isfinite(loss)] == [1, 2, 3]

    killed = ctl.submit(spec)
    (worker,) = until(gpu_daemon.worker_pids)
    until(lambda: any((ctl.state / "jobs" / killed / "checkpoints").glob("step-*")))
    os.kill(worker, signal.SIGKILL)
    resumed = ctl.json("wait", killed)
    assert resumed["attempt"] == 2
    assert resumed["validation"] == job["validation"]
    assert ctl.losses(killed) == ctl.losses(whole)
    assert ctl.weights(killed) == ctl.weights(whole)


@pytest.mark.slow
def test_phases_in_fp16_follow_the_cpu_though_steps_overflow_and_memory_goes_missing(
    gpu_daemon, foreign_bytes, tmp_path
):
    ctl = gpu_daemon.ctl
    phases = [{"epochs": 1, "size": 8, "batch": 8}, {"epochs": 1, "size": 8, "batch": 16}]
    data = {"format": "npy", "train": write_npy(tmp_path / "train", 16, float_targets=True)}
    np.save(tmp_path / "train/y.npy", np.load(tmp_path / "train/y.npy") * 100)  # Gradients too large to scale.
    spec = phased_job(
        phases, model={"name": "resnet18"}, data=data, precision="fp16", optimizer={"name": "sgd", "lr": 1e-9}
    )
    job_id = ctl.submit(spec)
    until(lambda: ctl.json("status", job_id).get("memory", {}).get("cached_bytes", "0") != "0")
    foreign_bytes.write_text(str(2 << 30))  # The first worker is compiling, and takes this for its own overhead.
    job = ctl.json("wait", job_id)
    assert (job["attempt"], job["memory"]["cache_releases"]) == (2, 1)
    assert "emulated:0 lost 2.0 GiB" in ctl("logs", job_id).stdout
    last = ctl.json("checkpoints", job_id)["checkpoints"][-1]["path"]
    assert load_file(f"{last}/optimizer.safetensors")["loss_scale"] < 65536

    (tmp_path / "cpu").mkdir()
    cpu = Trainctl(tmp_path / "cpu")
    expected = cpu.json("history", cpu.train(spec)["id"])["steps"]
    steps = ctl.json("history", job_id)["steps"]
    assert [step["lr"] for step in steps] == pytest.approx([step["lr"] for step in expected])
    assert [step["loss"] for step in steps] == pytest.approx([step["loss"] for step in expected], rel=1e-3)


def test_a_waiting_job_outlasts_a_daemon_with_other_devices(gpu_daemon, foreign_bytes, tmp_path):
    (device,) = gpu_daemon.ctl.json("devices")["devices"]
    assert (device["gpu"]["model"], int(device["capacity_bytes"])) == ("Emulator", EMULATED_BYTES)
    foreign_bytes.write_text(str(EMULATED_BYTES))
    job_id = gpu_daemon.ctl.submit(tiny_job(precision="fp16"))
    assert await_reason(gpu_daemon.ctl, job_id, "other programs")["spec"]["precision"] == "fp16"
    with gpu_daemon.ctl.start("wait", job_id) as follower:
        assert any("waiting for memory" in line for line in follower.stderr)
    assert gpu_daemon.stop() == 0
    assert "did not stop in time" not in gpu_daemon.log()
    with Daemon(tmp_path) as on_the_cpu:
        job = await_reason(on_the_cpu.ctl, job_id, "planned for, Emulator")
        assert state_of(job) == "QUEUED"
        assert state_of(on_the_cpu.ctl.train(tiny_job())) == "SUCCEEDED"


def test_without_a_gpu_the_daemon_says_why_and_uses_the_cpu(tmp_path):
    with Daemon(tmp_path, env=NO_GPUS) as daemon:
        assert [device["name"] for device in daemon.ctl.json("devices")["devices"]] == ["cpu"]
        for words in ("no cuda device: ", "no hip device: ", "using the CPU"):
            assert words in daemon.log()


def test_only_commands_that_need_a_device_look_for_one(alone):
    absent = NO_GPUS | {"TRAIND_DEVICES": "cuda:0"}
    assert alone.json("list", env=absent)["jobs"] == []
    assert "--devices cuda:0" in alone("devices", env=absent, status=3).stderr


def test_a_named_gpu_that_is_absent_stops_the_daemon(tmp_path):
    command = [BIN / "traind", "--state-dir", tmp_path, "--private", "idle", "--devices", "cuda:0"]
    result = subprocess.run(command, env=environment(**NO_GPUS), input="", capture_output=True, text=True, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith("traind: --devices cuda:0: ")


def test_plan_for_a_gpu_that_is_not_here(ctl):
    job = tiny_job(size=224, batch=256, data={"format": "synthetic", "samples": 65536})
    plan = ctl.json("plan", job, "--for", "h100")
    assert (plan["device"], plan["estimate"], plan["spec"]["precision"]) == ("h100", True, "bf16")
    assert "estimate" in plan["warnings"][0]
    assert int(plan["peak_bytes"]) < int(
        ctl.json("plan", job, "--for", "h100", "--set", "precision=fp32")["peak_bytes"]
    )
    too_large = ctl("plan", job, "--for", "h100", "--set", "batch=65536", status=2)
    assert "resnet18" in too_large.stdout
    assert "the device's memory is 79.0 GiB" in too_large.stderr
    assert "a100, h100" in ctl.refusal("plan", job, "--for", "h1000")


def test_plan_for_a_gpu_needs_no_module(alone, tmp_path):
    plan = alone.json("plan", tiny_job(), "--for", "h100", env={"TRAIND_GPU_MODULES": str(tmp_path)})
    assert plan["estimate"]
    assert "was not built" in plan["warnings"][1]
