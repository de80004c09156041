"""CPU quotas and memory limits. tests/base/cgroup_test.cpp has the layouts that this machine does not."""

import json
import os
import re
from pathlib import Path

import pytest

from cgroups import new_cgroup
from harness import Daemon, endless_job, finish, mount_tmpfs, tiny_job, until, with_own_mounts
from test_budgets import MIB, roomy_job

CORES = sorted(os.sched_getaffinity(0))
TWO_CORES = pytest.mark.skipif(len(CORES) < 2, reason="a quota of one core binds only on two")
# OpenMP then tells the job's log of each team of several threads.
SHOWS_TEAMS = {"OMP_DISPLAY_AFFINITY": "true", "OMP_AFFINITY_FORMAT": "a team of %N"}


def run_in(group, ctl, *arguments, status=0, **options):
    with ctl.start(*arguments, "--json", preexec_fn=group.join, **options) as process:
        return json.loads(finish(process, status).stdout)


def largest_team(ctl, job):
    return max(map(int, re.findall(r"a team of (\d+)", ctl("logs", job["id"]).stdout)), default=1)


@TWO_CORES
def test_a_parent_groups_quota_bounds_the_threads(alone):
    job = tiny_job(max_steps=1)
    free = alone.json("run", job, env=SHOWS_TEAMS)
    assert largest_team(alone, free) > 1
    with alone.start("plan", job, "--json", preexec_fn=lambda: os.sched_setaffinity(0, CORES[:1])) as process:
        on_one_core = json.loads(finish(process).stdout)
    with new_cgroup("cpu") as parent, new_cgroup("cpu", parent) as group:
        parent.limit_cores(1)
        bounded = run_in(group, alone, "run", job, env=SHOWS_TEAMS)
        assert run_in(group, alone, "devices")["devices"][0]["description"] == "1 CPU core"
    assert largest_team(alone, bounded) == 1
    assert bounded["planned_bytes"] == on_one_core["peak_bytes"] != free["planned_bytes"]


@TWO_CORES
@with_own_mounts
def test_a_quota_pins_no_worker_and_a_memory_limit_leaves_room(tmp_path):
    groups = Path("/sys/fs/cgroup")
    mount_tmpfs(groups, "1m")  # Hides the real ones from this test alone.
    files = {"cpu.max": "50000 100000", "cpu/cpu.cfs_quota_us": 50_000, "cpu/cpu.cfs_period_us": 100_000}
    for name, text in (files | dict.fromkeys(["memory.max", "memory/memory.limit_in_bytes"], 1024 * MIB)).items():
        (groups / name).parent.mkdir(exist_ok=True)
        (groups / name).write_text(f"{text}\n")
    with Daemon(tmp_path) as daemon:
        (device,) = daemon.ctl.json("devices")["devices"]
        assert (len(device["cores"]), int(device["capacity_bytes"])) == (1, 896 * MIB)
        large = tiny_job(data={"format": "synthetic", "samples": 1024}, size=224, batch=1024, micro_batch=1024)
        assert "896.0 MiB" in daemon.ctl.refusal("run", large)
        daemon.ctl.submit(endless_job())
        (worker,) = until(daemon.worker_pids)
        until(lambda: Path(f"/proc/{worker}/exe").readlink().name == "traind-worker")
        assert sorted(os.sched_getaffinity(worker)) == CORES


def test_a_memory_limit_is_not_all_handed_to_jobs(alone):
    with new_cgroup("memory") as group:
        group.limit_memory(4096 * MIB)
        assert run_in(group, alone, "devices")["devices"][0]["capacity_bytes"] == str(3840 * MIB)


@pytest.mark.slow
def test_a_job_that_takes_the_whole_capacity_completes_beside_its_daemon(alone):
    job = roomy_job(size=224, checkpoint={"every_steps": 1})
    planned = int(alone.json("plan", job)["peak_bytes"])
    with new_cgroup("memory") as group:
        group.limit_memory(planned + min(planned // 3, 128 * MIB) + MIB)
        assert int(run_in(group, alone, "devices")["devices"][0]["capacity_bytes"]) < planned + 2 * MIB
        ended = run_in(group, alone, "run", job)
    assert (int(ended["planned_bytes"]), ended["attempt"]) == (planned, 1)
