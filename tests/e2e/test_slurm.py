"""Jobs on a real Slurm of two nodes."""

import os
import signal
from pathlib import Path

import pytest

from harness import Daemon, light_job, process_status, state_of, until
from sample_data import write_npy
from slurm_cluster import queued_jobs, rank_pids, slurm, with_own_cluster
from test_ranks import long_job

pytestmark = pytest.mark.slow


def slurm_daemon(folder, *arguments, **options):
    return Daemon(folder, "--launcher", "slurm", *arguments, **options)


def await_reason(ctl, job_id, words):
    def has_it():
        job = ctl.json("status", job_id)
        assert state_of(job) != "FAILED", job["reason"]
        return words in job["reason"]

    until(has_it)


@with_own_cluster
def test_a_job_trains_on_two_devices_of_each_of_two_nodes(tmp_path):
    folder = tmp_path / "a '$(odd)' %j folder"
    data = {"format": "npy", "train": write_npy(folder / "train", 16), "validation": write_npy(folder / "val", 7, 1)}
    job = light_job(name="; `x`", model={"name": "resnet18"}, data=data, batch=8, devices=2, nodes=2)
    with slurm_daemon(folder) as daemon:
        ended = daemon.ctl.train(job)
        places = [f"{rank['node']}/{rank['device']}" for rank in ended["ranks"]]
        assert places == ["n1/cpu:0", "n1/cpu:1", "n2/cpu:0", "n2/cpu:1"]
        assert ended["validation"]["samples"] == 7
        assert len(daemon.ctl.losses(ended["id"])) == 2
        assert "the weights of all 4 ranks are identical" in daemon.ctl("logs", ended["id"]).stdout
        assert 'device="n2/cpu:1"' in daemon.get("/metrics")
        assert daemon.ctl.json("evaluate", ended["id"], data["validation"])["top1"] == ended["validation"]["top1"]
        assert list((daemon.ctl.state / "slurm").iterdir()) == []
    until(lambda: not queued_jobs())


@with_own_cluster
def test_whatever_befalls_it_the_job_ends_as_if_undisturbed(tmp_path):
    job = long_job(nodes=2, epochs=3)
    variables = {"TRAIND_TOKEN": "the-daemons-secret"}
    with slurm_daemon(tmp_path, "--hang-timeout", "5", "--slurm-option=--cpus-per-task=1", env=variables) as daemon:

        def ctl(*arguments, **options):
            return daemon.ctl.json(*arguments, env=variables, **options)

        def latest_checkpoint():
            return max((each["step"] for each in ctl("checkpoints", job_id)["checkpoints"]), default=0)

        def disturb(how):
            reached = latest_checkpoint()
            until(lambda: latest_checkpoint() > reached)
            pids = rank_pids()
            assert not any("daemons-secret" in Path(f"/proc/{pid}/environ").read_text() for pid in pids.values())
            how(pids)
            until(lambda: not any(map(process_status, pids.values())))

        def restart(how):
            daemon.stop(how)
            daemon.start()

        undisturbed = ctl("run", job)["id"]
        job_id = ctl("submit", job)["id"]
        disturb(lambda pids: os.kill(pids[1], signal.SIGKILL))
        disturb(lambda pids: os.kill(pids[1], signal.SIGSTOP))
        disturb(lambda _: restart(signal.SIGTERM))
        disturb(lambda pids: (os.kill(pids[0], signal.SIGSTOP), restart(signal.SIGKILL)))
        disturb(lambda _: ctl("pause", job_id))
        until(lambda: state_of(ctl("status", job_id)) == "PAUSED")
        ctl("resume", job_id)
        disturb(lambda _: slurm("scancel", *queued_jobs()))
        assert "was cancelled outside traind" in ctl("wait", job_id, status=1)["reason"]
        ctl("resume", job_id)
        ctl("wait", job_id)

        for each in (job_id, undisturbed):
            daemon.ctl("export", each, "-o", each + ".safetensors", env=variables)
        assert len({path.read_bytes() for path in tmp_path.glob("*.safetensors")}) == 1
        log = daemon.ctl("logs", job_id, env=variables).stdout
        assert "the worker of rank 1 was lost" in log
        assert "the worker of rank 1 hung" in log


@with_own_cluster
def test_a_job_that_waits_in_slurm_says_why_and_can_be_stopped(tmp_path):
    with slurm_daemon(tmp_path, "--hang-timeout", "2", "--slurm-option=--hold") as daemon:
        ctl = daemon.ctl
        job_id = ctl.submit(light_job(nodes=2))
        await_reason(ctl, job_id, "JobHeldUser")
        ctl("pause", job_id)
        ctl.await_state(job_id, "PAUSED")
        assert queued_jobs() == []

        ctl("resume", job_id)
        await_reason(ctl, job_id, "JobHeldUser")
        (left,) = queued_jobs()
        daemon.stop(signal.SIGKILL)
        daemon.start()
        await_reason(ctl, job_id, "JobHeldUser")
        (submitted,) = queued_jobs()
        assert submitted != left

        slurm("scancel", submitted)
        assert "cancelled outside" in ctl.json("wait", job_id, status=1)["reason"]
        ctl("resume", job_id)
        await_reason(ctl, job_id, "JobHeldUser")
        ctl("cancel", job_id)
        until(lambda: not queued_jobs())

    with slurm_daemon(tmp_path, "--slurm-option=--partition=absent") as daemon:
        refused = daemon.ctl.json("run", light_job(), status=1)
        assert "Slurm did not take the job: sbatch exited with status 1" in refused["reason"]
