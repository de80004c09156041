"""What a real Slurm does to its jobs, and how sites set it up."""

import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

from harness import light_job, state_of, until
from mock_hub import MockHub, hub_environment
from slurm_cluster import cluster_with, queued_jobs, rank_pids, slurm, with_own_cluster
from test_ranks import SGD
from test_slurm import await_reason, slurm_daemon
from test_weights import SPECK, speck_job

pytestmark = pytest.mark.slow

PREEMPTION = """\
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=300
PartitionName=abrupt Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def unsaved_job(**fields):
    """It makes no checkpoint unasked, and goes on until the test ends it."""
    checkpoint = {"every_steps": 1_000_000, "keep_best": 0}
    data = {"format": "synthetic", "samples": 1200}
    return light_job(data=data, optimizer=SGD | {"lr": 1e-4}, checkpoint=checkpoint, size=16, epochs=1000) | fields


def await_new_steps(ctl, job_id, attempt):
    until(lambda: (job := ctl.json("status", job_id))["attempt"] == attempt or state_of(job) == "FAILED", 0.1)
    return ctl.await_step(job_id, max(ctl.checkpoint_steps(job_id), default=0) + 5)["step"]


def assert_as_if_undisturbed(ctl, job_id, job):
    """Ends the job, and compares it with a second one at the same step."""
    ctl("pause", job_id)
    steps = ctl.await_state(job_id, "PAUSED")["step"]
    again = ctl.submit(job | {"checkpoint": {"every_steps": steps, "keep_last": 100, "keep_best": 0}})
    until(lambda: steps in ctl.checkpoint_steps(again), 0.2)
    ctl("cancel", again)
    assert ctl.weights(job_id, "--checkpoint", steps) == ctl.weights(again, "--checkpoint", steps)
    assert ctl.losses(job_id) == ctl.losses(again)[:steps]


def crashes(daemon):
    return float(re.search(r"^traind_worker_crashes_total (\S+)", daemon.get("/metrics"), re.M)[1])


def slurm_field(name):
    (job,) = queued_jobs()
    return dict(re.findall(r"(\S+?)=(\S*)", slurm("scontrol", "show", "job", job))).get(name)


def preempt():
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")


@with_own_cluster
def test_before_its_time_limit_a_job_checkpoints_and_goes_on_in_another(tmp_path):
    job = unsaved_job(nodes=2)
    with slurm_daemon(tmp_path, "--slurm-option=--time=60", "--slurm-option=--cpus-per-task=1") as daemon:
        ctl = daemon.ctl
        job_id = ctl.submit(job)
        reached = await_new_steps(ctl, job_id, attempt=1)
        slurm("scontrol", "update", f"job={queued_jobs()[0]}", "TimeLimit=1")
        await_new_steps(ctl, job_id, attempt=2)
        assert max(ctl.checkpoint_steps(job_id), default=0) >= reached
        assert slurm("squeue", "--noheader", "--states=all", "--jobs=1", "--format=%T") == "COMPLETED"
        assert crashes(daemon) == 0
        assert_as_if_undisturbed(ctl, job_id, job)


@pytest.mark.parametrize("partition", ["graceful", "abrupt"])
@cluster_with(PREEMPTION)
def test_a_preempted_job_checkpoints_and_goes_on_in_another(tmp_path, partition):
    job = unsaved_job(nodes=2)
    options = [f"--slurm-option=--partition={partition}", "--slurm-option=--cpus-per-task=1"]
    with slurm_daemon(tmp_path, *options) as daemon:
        ctl = daemon.ctl
        job_id = ctl.submit(job)
        reached = await_new_steps(ctl, job_id, attempt=1)
        preempt()
        await_new_steps(ctl, job_id, attempt=2)
        assert max(ctl.checkpoint_steps(job_id), default=0) >= reached
        assert crashes(daemon) == 0
        assert_as_if_undisturbed(ctl, job_id, job)


@cluster_with(PREEMPTION + "KillWait=1")
def test_a_preemption_that_leaves_no_time_to_checkpoint_is_no_crash(tmp_path):
    with slurm_daemon(tmp_path, "--slurm-option=--partition=abrupt", "--slurm-option=--cpus-per-task=1") as daemon:
        job_id = daemon.ctl.submit(unsaved_job())
        await_new_steps(daemon.ctl, job_id, attempt=1)
        rank = rank_pids()[0]
        preempt()
        with suppress(ProcessLookupError):  # Slurm wakes it as it ends the job.
            until(lambda: os.kill(rank, signal.SIGSTOP), interval=0.001)
        await_new_steps(daemon.ctl, job_id, attempt=2)
        assert crashes(daemon) == 0


@with_own_cluster
def test_a_job_that_slurm_suspends_has_not_hung(tmp_path):
    with slurm_daemon(tmp_path, "--hang-timeout", "10", "--slurm-option=--cpus-per-task=1") as daemon:
        ctl = daemon.ctl
        job_id = ctl.submit(unsaved_job())
        await_new_steps(ctl, job_id, attempt=1)
        slurm("scontrol", "suspend", *queued_jobs())
        job = until(lambda: (job := ctl.json("status", job_id))["reason"] or job["attempt"] > 1, 0.2)
        assert job == "Slurm has suspended it for another job"
        time.sleep(12)
        slurm("scontrol", "resume", *queued_jobs())
        assert ctl.await_step(job_id, ctl.json("status", job_id)["step"] + 20)["attempt"] == 1


@cluster_with("Epilog={folder}/epilog")
def test_a_job_that_is_cancelled_stays_so_through_a_long_epilog(tmp_path):
    epilog = Path(os.environ["HAS_OWN_CLUSTER"], "epilog")
    epilog.write_text("#!/bin/sh\nexec /bin/sleep 10\n")
    epilog.chmod(0o755)
    with slurm_daemon(tmp_path, "--slurm-option=--cpus-per-task=1") as daemon:
        ctl = daemon.ctl
        job_id = ctl.submit(unsaved_job())
        reached = await_new_steps(ctl, job_id, attempt=1)
        slurm("scancel", *queued_jobs())
        job = until(lambda: ((job := ctl.json("status", job_id))["attempt"] > 1 or state_of(job) == "FAILED") and job)
        assert (state_of(job), job["attempt"]) == ("FAILED", 1)
        assert "was cancelled outside traind" in job["reason"]
        assert max(ctl.checkpoint_steps(job_id)) >= reached


@with_own_cluster
def test_the_operators_choice_of_memory_counts(tmp_path):
    with slurm_daemon(tmp_path, "--slurm-option=--mem-per-cpu=500") as daemon:
        assert daemon.ctl.train(light_job())["warnings"] == []
    with slurm_daemon(tmp_path, env={"SBATCH_MEM_PER_CPU": "5"}) as daemon:
        (warning,) = daemon.ctl.train(light_job())["warnings"]
        assert re.match(r"Slurm's --mem-per-cpu gives each rank (5|10)\.0 MiB, and its plan takes", warning)
    with slurm_daemon(tmp_path, "--slurm-option=--mem-per-gpu=500") as daemon:  # This cluster has no GPU.
        job_id = daemon.ctl.submit(light_job())
        assert "mutually exclusive" not in daemon.ctl("wait", job_id, status=1).stderr


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="a job asks for no more CPUs than the daemon has")
@cluster_with("PartitionName=small Nodes=n2 MaxCPUsPerNode=1\nPartitionName=hidden Nodes=n1 Hidden=YES")
def test_cpus_are_counted_in_the_jobs_partition(tmp_path):
    choices = [
        ([], {}, "2"),
        (["--partition=small"], {}, "1"),
        (["-p", "small"], {}, "1"),
        (["-psmall", "--part=hidden"], {"SINFO_PARTITION": "small"}, "2"),
        (["--partition=main,small"], {}, "1"),
        ([], {"SBATCH_PARTITION": "small"}, "1"),
    ]
    for options, variables, cpus in choices:
        with slurm_daemon(
            tmp_path, *(f"--slurm-option={one}" for one in ["--hold", *options]), env=variables
        ) as daemon:
            job_id = daemon.ctl.submit(light_job())
            await_reason(daemon.ctl, job_id, "waiting for Slurm to start")
            assert slurm_field("CPUs/Task") == cpus, options
            daemon.ctl("cancel", job_id)
            until(lambda: not queued_jobs())


@with_own_cluster
def test_slurm_stores_no_secret_and_a_rank_still_gets_its_keys(tmp_path):
    secrets = {
        "AWS_ACCESS_KEY_ID": "hush-id",
        "AWS_SECRET_ACCESS_KEY": "hush-key",
        "GOOGLE_OAUTH_ACCESS_TOKEN": "hush-google",
        "WANDB_API_KEY": "hush-wandb",
        "TRAIND_OPTIONS": "--webhook chat=http://127.0.0.1:1/hush",
        "CHAT": "http://127.0.0.1:1/hush",
    }
    with MockHub() as hub:
        hub.add("lab/speck", "model.safetensors", SPECK)
        variables = hub_environment(tmp_path / "hf", hub.url, HF_TOKEN="hush=hub") | secrets | {"NCCL_IB_PKEY": "plain"}
        with slurm_daemon(tmp_path, "--slurm-option=--hold", env=variables) as daemon:
            job_id = daemon.ctl.submit(unsaved_job() | speck_job())
            await_reason(daemon.ctl, job_id, "JobHeldUser")
            (weights,) = (tmp_path / "hf").rglob("model.safetensors")
            weights.unlink()  # The rank must ask for it again, with the token.
            hub.requests.clear()
            slurm("scontrol", "release", *queued_jobs())
            daemon.ctl.await_step(job_id)
            assert {authorization for _, authorization in hub.requests} == {"Bearer hush=hub"}

            (stored,) = Path(os.environ["HAS_OWN_CLUSTER"]).glob("controller/hash.*/job.*/environment")
            for seen in (stored.read_bytes(), Path(f"/proc/{rank_pids()[0]}/environ").read_bytes()):
                assert re.findall(rb"NCCL_IB_PKEY=plain|hush[^\0]*", seen) == [b"NCCL_IB_PKEY=plain"]
            (handed,) = (daemon.ctl.state / "slurm").glob("*/secrets")
            assert handed.stat().st_mode & 0o777 == 0o600
            assert sorted(re.findall(r"hush[^\0]*", handed.read_text())) == [
                "hush-google",
                "hush-id",
                "hush-key",
                "hush=hub",
            ]
