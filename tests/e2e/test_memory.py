"""Memory as /metrics and the kernel see it."""

import shutil
import statistics
import subprocess
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import ROOT, Daemon, endless_job, phased_job, process_status, state_of, tiny_job, until


def job_metrics(daemon, job_id):
    families = text_string_to_metric_families(daemon.get("/metrics"))
    return {s.name: s.value for family in families for s in family.samples if s.labels.get("job_id") == job_id}


def observe_phases(daemon, job, steps_per_phase, measure):
    """Runs the job, and returns what measure(metrics) gave in each phase, away from its edges."""
    job_id = daemon.ctl.submit(job)
    seen = defaultdict(list)

    def has_ended():
        metrics = job_metrics(daemon, job_id)
        phase, step = divmod(int(metrics.get("traind_step", 0)), steps_per_phase)
        if step > 0:
            seen[phase].append(measure(metrics))
        return waiter.poll() is not None

    with daemon.ctl.start("wait", job_id) as waiter:
        until(has_ended, interval=steps_per_phase * 0.003)  # Several looks at each phase, without crowding the worker.
    assert state_of(daemon.ctl.json("status", job_id)) == "SUCCEEDED"
    assert sorted(seen) == list(range(len(job["phases"])))
    return list(seen.values())


def test_metrics_are_clean_and_within_the_plan(daemon):
    job = daemon.ctl.await_step(daemon.ctl.submit(endless_job()))
    promtool = shutil.which("promtool") or ROOT / "build/tools/promtool"
    check = subprocess.run([promtool, "check", "metrics"], input=daemon.get("/metrics"), capture_output=True, text=True)
    assert (check.returncode, check.stdout + check.stderr) == (0, "")

    metrics = job_metrics(daemon, job["id"])
    allocated, max_allocated, cached, max_cached, planned = (
        metrics[f"traind_memory_{name}_bytes"]
        for name in ("allocated", "max_allocated", "cached", "max_cached", "planned")
    )
    assert 0 < allocated <= max_allocated <= max_cached <= planned == int(job["planned_bytes"])
    assert allocated <= cached <= max_cached
    assert 0 < metrics["traind_worker_resident_bytes"] <= planned


def cached_bytes_after(daemon, sizes, empties_cache):
    """Takes two steps at each size, and stays at the last, so that no look can come too late."""
    phases = [{"epochs": 1, "size": size} for size in sizes]
    phases[-1]["epochs"] = 100_000
    job = phased_job(
        phases,
        data={"format": "synthetic", "samples": 2 * 32},
        batch=32,
        memory={"empty_cache_on_set_data": empties_cache},
    )
    job_id = daemon.ctl.submit(job)
    step = daemon.ctl.await_step(job_id, 2 * len(sizes))["step"]
    cached = job_metrics(daemon, job_id)["traind_memory_cached_bytes"]
    daemon.ctl.await_step(job_id, step + 3)
    assert job_metrics(daemon, job_id)["traind_memory_cached_bytes"] == cached, "a step allocated"
    daemon.ctl("cancel", job_id)
    return cached


@pytest.mark.parametrize("empties_cache", [True, False])
def test_cached_bytes_fall_with_the_size_unless_told_not_to(daemon, empties_cache):
    large, medium, small = (cached_bytes_after(daemon, (32, 20, 8)[:count], empties_cache) for count in (1, 2, 3))
    if empties_cache:
        assert large > medium > small
    else:
        assert large <= medium <= small


@pytest.mark.slow
def test_resident_memory_stays_flat_over_2000_steps_and_20_resizes(daemon):
    job = phased_job(
        [{"epochs": 1, "size": (32, 16, 24, 8)[phase % 4]} for phase in range(21)],
        data={"format": "synthetic", "samples": 4 * 96},
        checkpoint={"every_steps": 500},
    )

    def resident_kib(_):
        return max((int(process_status(pid).get("VmRSS", "0").split()[0]) for pid in daemon.worker_pids()), default=0)

    first, *_, last = (statistics.median(kib) for kib in observe_phases(daemon, job, 96, resident_kib))
    print(f"resident memory grew from {first:.0f} to {last:.0f} KiB")
    assert first > 0
    assert last - first < 4 * 1024


def test_a_job_that_cannot_fit_is_refused(tmp_path):
    with Daemon(tmp_path, "--device-memory", "32MiB") as daemon:
        assert "32.0 MiB" in daemon.ctl.refusal("submit", tiny_job())
