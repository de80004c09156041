"""Whole jobs through the shipped CUDA and HIP modules, on the stand-ins for their vendors' libraries."""

import os
import signal
import subprocess

import numpy as np
import pytest

from harness import BIN, Daemon, environment, until
from stand_ins import REFUSAL, StandIns, assert_tracks, fashion_job, require_vendor


@pytest.fixture
def gpus(tmp_path):
    return StandIns(tmp_path / "gpus")


def scores_of(ctl, job_id, samples):
    return [answer["probabilities"] for answer in ctl.json("predict", job_id, samples)["predictions"]]


@pytest.mark.parametrize(
    ("devices", "used"),
    [
        ("cuda:0", {"cudnnBackendExecute", "cublasLtMatmul", "cudaGraphLaunch"}),
        ("hip:0", {"hipModuleLaunchKernel", "hipGraphLaunch"}),
        ("cuda:0,cuda:1", {"ncclAllReduce", "cudnnBackendExecute", "cudaGraphLaunch"}),
    ],
)
def test_a_resnet_tracks_the_cpu_resumes_to_the_same_bits_and_predicts(gpus, tmp_path, devices, used):
    ranks = len(devices.split(","))
    spec = fashion_job(gpus.folder, 128, epochs=3, devices=ranks, checkpoint={"every_steps": 4})
    samples = f"{spec['data']['validation']}/x.npy"
    with Daemon(tmp_path, "--devices", "cpu:0,cpu:1" if ranks == 2 else "cpu") as cpu:
        trusted = cpu.ctl.train(spec)["id"]
        expected_losses, expected_scores = cpu.ctl.losses(trusted), scores_of(cpu.ctl, trusted, samples)

    with gpus.daemon(devices) as daemon:
        ctl = daemon.ctl
        gpus.take_calls()
        whole = ctl.train(spec)
        assert (whole["spec"]["precision"], whole["attempt"], whole["warnings"]) == ("bf16", 1, [])
        assert used <= set(gpus.take_calls())
        assert_tracks(ctl.losses(whole["id"]), expected_losses)
        np.testing.assert_allclose(scores_of(ctl, whole["id"], samples), expected_scores, atol=0.03)

        killed = ctl.submit(spec)
        until(lambda: any((ctl.state / "jobs" / killed / "checkpoints").glob("step-*")), interval=0.005)
        os.kill(daemon.worker_pids()[-1], signal.SIGKILL)
        assert ctl.json("wait", killed)["attempt"] == 2
        assert ctl.losses(killed) == ctl.losses(whole["id"])
        assert ctl.weights(killed) == ctl.weights(whole["id"])
        assert REFUSAL not in ctl("logs", whole["id"]).stdout + ctl("logs", killed).stdout + daemon.log()


def test_devices_shows_the_libraries_and_their_versions(gpus):
    with gpus.daemon("cuda:0") as daemon:
        (device,) = daemon.ctl.json("devices")["devices"]
        text = daemon.ctl("devices").stdout
    assert (device["gpu"]["model"], device["warnings"]) == ("NVIDIA stand-in", [])
    libraries = {library["name"]: library["version"] for library in device["gpu"]["libraries"]}
    assert list(libraries) == ["CUDA", "NVRTC", "cuBLASLt", "cuDNN", "NCCL"]
    for name, version in libraries.items():
        assert [name, version] in map(str.split, text.splitlines())


@pytest.mark.parametrize(("variables", "bus"), [({}, 1), ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, 2)])
def test_gpus_are_numbered_by_bus_unless_the_user_says_otherwise(gpus, variables, bus):
    require_vendor("cuda:0")
    command = [BIN / "traind-worker", "--describe", "cuda:0"]
    assert f'"pciBusID": {bus}' in subprocess.check_output(
        command, env=environment(**gpus.variables | variables), text=True
    )


@pytest.mark.parametrize(
    ("features", "unused"),
    [
        ("graphs,cudnn", {"cudaGraphLaunch", "cudnnBackendExecute"}),
        ("cublaslt", {"cublasLtMatmul"}),
        ("matrix", {"cudnn:3", "cublasLt:1"}),
    ],
)
def test_what_is_disabled_is_not_used(gpus, features, unused):
    with gpus.daemon("cuda:0", "--gpu-disable", features) as daemon:
        gpus.take_calls()
        assert daemon.ctl.train(fashion_job(gpus.folder, 32))["warnings"] == []
    calls = set(gpus.take_calls())
    assert {"cudaGraphLaunch", "cudnnBackendExecute", "cublasLtMatmul"} - unused <= calls
    assert not unused & calls


def test_later_jobs_tune_nothing_and_compile_less(gpus):
    """The second one compiles only those of our layers that it still needs, as a batch of their own."""
    spec = fashion_job(gpus.folder, 32)
    slow = ("cudaEventElapsedTime", "cudnn:compile", "nvrtcCompileProgram")
    counts = []
    with gpus.daemon("cuda:0") as daemon:
        for _ in range(3):
            gpus.take_calls()
            daemon.ctl.train(spec)
            calls = gpus.take_calls()
            counts.append([calls.get(name, 0) for name in slow])
    assert min(counts[0]) > 1
    assert counts[1:] == [[0, 0, 1], [0, 0, 0]]


def test_micro_batches_are_uploaded_before_the_loader_refills_them(gpus, tmp_path):
    """The stand-ins refuse a copy whose source has changed since it was queued."""
    spec = fashion_job(gpus.folder, 96, epochs=2, micro_batch=6)
    with Daemon(tmp_path) as cpu:
        expected = cpu.ctl.losses(cpu.ctl.train(spec)["id"])
    with gpus.daemon("cuda:0") as daemon:
        job = daemon.ctl.train(spec)
        assert (job["attempt"], job["warnings"]) == (1, [])
        assert_tracks(daemon.ctl.losses(job["id"]), expected)
