"""One job on several devices of one machine. test_slurm.py has those on several nodes."""

import os
import signal

import numpy as np
import pytest
from safetensors.numpy import load

from harness import BIN, Daemon, figures_of, light_job, process_status, state_of, tiny_job, until
from sample_data import write_image_folder, write_npy
from test_volumes import volume_job, write_kits

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two CPU devices take two cores")

SGD = {"name": "sgd", "lr": 0.05}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("pair"), "--devices", "cpu:0,cpu:1", "--hang-timeout", "600") as daemon:
        yield daemon


def weights_of(ctl, job):
    return load(ctl.weights(job["id"], "--checkpoint", "latest"))


def assert_same_update(ctl, start, alone, together):
    """The two jobs' weights differ by a thousandth of the way that they have come, at most."""
    first, one, other = (weights_of(ctl, job) for job in (start, alone, together))
    update = np.sqrt(sum(np.sum((one[name] - first[name]) ** 2) for name in one))
    assert np.sqrt(sum(np.sum((one[name] - other[name]) ** 2) for name in one)) < update / 1000
    np.testing.assert_allclose(ctl.losses(together["id"]), ctl.losses(alone["id"]), rtol=1e-4)
    assert figures_of(together["validation"]) == pytest.approx(figures_of(alone["validation"]), rel=1e-3)
    assert "the weights of all 2 ranks are identical" in ctl("logs", together["id"]).stdout


def unet(folder):
    job = volume_job(write_kits(folder / "kits", 11), validation_fraction=0.27)
    return job | {"batch": 4, "optimizer": SGD}, 3


def vit(folder):
    """With every kind of chance, and a validation set that is shared unevenly."""
    data = {
        "train": write_image_folder(folder / "photos", 16),
        "validation": write_image_folder(folder / "held out", 7, 1),
        "augment": {"mixup": 0.8, "cutmix": 1, "erase": 0.25, "rand_augment": 5},
    }
    model = {"name": "vit_tiny_patch16_224", "drop_path_rate": 0.3, "drop_rate": 0.1}
    optimizer = SGD | {"clip_norm": 1, "ema": 0.5}
    return {"model": model, "data": data, "size": 16, "batch": 8, "epochs": 1, "optimizer": optimizer}, 7


@pytest.mark.parametrize("make_job", [unet, vit])
def test_two_ranks_make_the_update_of_one_device(pair, make_job):
    ctl = pair.ctl
    job, held_out = make_job(ctl.folder)
    start, alone = ctl.train(job | {"max_steps": 0}), ctl.train(job)
    for slices in ({}, {"micro_batch": job["batch"] // 2 - 1}):
        together = ctl.train(job | slices | {"devices": 2})
        assert together["validation"]["samples"] == held_out
        assert [rank["device"] for rank in together["ranks"]] == ["cpu:0", "cpu:1"]
        assert_same_update(ctl, start, alone, together)


def test_batch_norm_sees_each_ranks_share_and_its_statistics_are_averaged(pair):
    ctl = pair.ctl
    train, validation = write_npy(ctl.folder / "eight", 8), write_npy(ctl.folder / "one", 1, 1)
    job = tiny_job(data={"format": "npy", "train": train, "validation": validation, "shuffle": False}, max_steps=1)
    together = ctl.train(job | {"batch": 8, "devices": 2})
    assert together["validation"]["samples"] == 1  # The second rank had none.

    weights = weights_of(ctl, together)
    stem = weights_of(ctl, ctl.train(job | {"max_steps": 0}))["conv1.weight"]
    padded = np.pad(np.load(f"{train}/x.npy"), [(0, 0), (0, 0), (3, 3), (3, 3)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (7, 7), axis=(2, 3))[:, :, ::2, ::2]
    shares = np.einsum("nchwij,ocij->nhwo", windows, stem).reshape(2, -1, len(stem))
    np.testing.assert_allclose(weights["bn1.running_mean"], 0.1 * shares.mean(axis=(0, 1)), atol=1e-6)
    np.testing.assert_allclose(weights["bn1.running_var"], 0.9 + 0.1 * shares.var(axis=1, ddof=1).mean(0), rtol=1e-5)


def test_a_checkpoint_resumes_on_another_number_of_devices(pair):
    ctl = pair.ctl
    job = light_job(epochs=3, optimizer=SGD)
    start, alone = ctl.train(job | {"max_steps": 0}), ctl.train(job)
    first = ctl.train(job | {"devices": 2, "max_steps": 3})
    second = ctl.train(job | {"max_steps": 7, "resume_from": f"job://{first['id']}"})
    third = ctl.train(job | {"devices": 2, "resume_from": f"job://{second['id']}"})
    begun, expected, found = (weights_of(ctl, each) for each in (start, alone, third))
    for name in expected:
        np.testing.assert_allclose(found[name] - begun[name], expected[name] - begun[name], rtol=1e-3, atol=1e-5)


def test_a_file_that_either_rank_cannot_read_is_counted_once(pair):
    folder = pair.ctl.folder / "damaged"
    write_image_folder(folder, 240)
    for photo in (folder / "blue/3.png", folder / "red/5.png"):  # One in each half. The scan sees only the ends.
        photo.write_bytes(photo.read_bytes()[:100] + bytes(50) + photo.read_bytes()[150:])
    data = {"train": str(folder), "validation_fraction": 0, "shuffle": False}
    job = pair.ctl.train(tiny_job(data=data, batch=240, epochs=2, devices=2))
    assert job["skipped_samples"] == 2


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"devices": 2, "batch": 5}, "batch is 5, which 2 devices cannot share equally"),
        ({"devices": 4}, "needs 4 devices of one model, and this daemon has 2"),
        ({"nodes": 2}, "--launcher slurm"),
        ({"devices": 0}, "devices"),
        ({"devices": 2**16, "nodes": 2**16}, "the limit is 256"),
    ],
)
def test_ranks_that_cannot_run_are_refused(pair, fields, cause):
    assert cause in pair.ctl.refusal("submit", light_job(**fields))


def test_a_failure_of_all_ranks_is_told_once(pair):
    job = pair.ctl.json("run", light_job(devices=2, epochs=50, optimizer={"name": "sgd", "lr": 1e30}), status=1)
    assert job["reason"].startswith("the loss is not finite")
    assert job["attempt"] == 1


def long_job(**fields):
    data = {"format": "synthetic", "samples": 1200}
    return light_job(data=data, optimizer=SGD, checkpoint={"every_steps": 20}, size=16, **fields)


def test_whatever_befalls_a_rank_the_job_ends_as_if_undisturbed(tmp_path):
    with Daemon(tmp_path, "--devices", "cpu:0,cpu:1", "--hang-timeout", "3") as daemon:
        ctl = daemon.ctl
        undisturbed = ctl.train(long_job(devices=2))
        job_id = ctl.submit(long_job(devices=2))

        def ranks_after_more_steps():
            reached = max(ctl.checkpoint_steps(job_id), default=0)
            until(lambda: max(ctl.checkpoint_steps(job_id), default=0) > reached)
            return sorted(daemon.worker_pids())

        for rank, how in ((1, signal.SIGKILL), (0, signal.SIGSTOP)):
            pids = ranks_after_more_steps()
            os.kill(pids[rank], how)
            until(lambda pids=pids: not any(map(process_status, pids)))
        ranks_after_more_steps()
        ctl("pause", job_id)
        paused = ctl.await_state(job_id, "PAUSED")
        assert ctl.checkpoint_steps(job_id)[-1] == paused["step"]
        assert daemon.worker_pids() == []
        assert [device["reserved_bytes"] for device in ctl.json("devices")["devices"]] == ["0", "0"]

        ctl("resume", job_id)
        assert state_of(ctl.json("wait", job_id)) == "SUCCEEDED"
        assert ctl.weights(job_id) == ctl.weights(undisturbed["id"])
        assert ctl.losses(job_id) == ctl.losses(undisturbed["id"])
        log = ctl("logs", job_id).stdout
        assert "the worker of rank 1 was killed by SIGKILL" in log
        assert "the worker of rank 0 hung" in log


def test_each_rank_keeps_to_the_smallest_budget_and_has_its_own_metrics(pair):
    ctl = pair.ctl
    job_id = ctl.submit(tiny_job(devices=2, size=64, batch=16, epochs=10_000, memory={"budget": "min"}))
    planned = int(ctl.await_step(job_id, 2)["planned_bytes"])
    peaks = [int(process_status(pid)["VmHWM"].split()[0]) << 10 for pid in pair.worker_pids()]
    metrics = [line for line in pair.get("/metrics").splitlines() if line.startswith("traind_memory_cached_bytes{")]
    ctl("cancel", job_id)
    assert len(peaks) == 2
    assert max(peaks) <= planned
    assert [device in line for device, line in zip(("cpu:0", "cpu:1"), sorted(metrics), strict=True)] == [True, True]
    until(lambda: not pair.worker_pids())


@pytest.mark.parametrize("lanes", [pytest.param("32", id="with a library"), pytest.param("64", id="through the host")])
@pytest.mark.slow
def test_two_emulated_gpus_track_two_cpus(pair, tmp_path, lanes):
    job = light_job(devices=2, optimizer=SGD, precision="fp32", data={"format": "synthetic", "samples": 16})
    variables = {
        "TRAIND_GPU_MODULES": str(BIN.parent / "tests" / "lib"),
        "EMULATED_LANES": lanes,
    }
    with Daemon(tmp_path, "--devices", "emulated:0,emulated:1", env=variables) as gpus:
        found = gpus.ctl.losses(gpus.ctl.train(job)["id"])
    np.testing.assert_allclose(found, pair.ctl.losses(pair.ctl.train(job)["id"]), rtol=1e-4)


def test_a_job_fails_clearly_where_slurm_is_missing(tmp_path):
    with Daemon(tmp_path, "--launcher", "slurm", env={"PATH": str(tmp_path)}) as daemon:
        job = daemon.ctl.json("run", light_job(nodes=2), status=1)
    assert "Slurm did not take the job: cannot start sinfo" in job["reason"]
