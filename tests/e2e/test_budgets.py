"""Plans, budgets and admission, against the memory that the kernel sees."""

import re
import sys

import pytest

from harness import SHARED, Daemon, endless_job, finish, phased_job, state_of, tiny_job, until
from sample_data import write_image_folder

MIB = 2**20


def roomy_job(**fields):
    """Two steps, in which activations take a good share of the memory."""
    model = {"name": "efficientnet_b0", "num_classes": 3, "drop_rate": 0.2, "drop_path_rate": 0.2}
    return tiny_job(model=model, size=96, batch=8) | fields


def with_budget(job, budget):
    return job | {"memory": job.get("memory", {}) | {"budget": str(budget)}}


def peak_resident_bytes(ctl, job):
    """The worker's, which is the largest of the processes under trainctl.

    A process starts with the peak of its parent, so that is a small one, and not pytest.
    """
    script = "import os, sys; _, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)"
    with ctl.start("run", job, under=[sys.executable, "-Sc", f"{script}; print(status, usage.ru_maxrss)"]) as process:
        status, kibibytes = finish(process).stdout.split()[-2:]
    assert status == "0"
    return int(kibibytes) * 1024


def expect_exact_plan(ctl, job):
    planned = int(ctl.json("plan", job)["peak_bytes"])
    measured = peak_resident_bytes(ctl, job)
    print(f"{measured / MIB:.1f} MiB of {planned / MIB:.1f} planned")
    assert planned - max(planned * 0.05, 32 * MIB) <= measured <= planned


def test_a_budget_changes_the_plan_and_no_bit_of_the_weights(ctl):
    plan = ctl.json("plan", roomy_job())
    most, least = int(plan["peak_bytes"]), int(plan["min_bytes"])
    assert least < most
    assert plan["phases"][0]["recompute_fraction"] == 0
    expected = ctl.weights(ctl.train(roomy_job())["id"])
    for budget, limit in (((most + least) // 2,) * 2, ("min", least)):
        job = ctl.train(with_budget(roomy_job(), budget))
        assert least <= int(job["planned_bytes"]) <= limit
        assert ctl.weights(job["id"]) == expected


def test_min_bytes_is_the_smallest_budget_that_is_accepted(ctl):
    least = int(ctl.json("plan", roomy_job())["min_bytes"])
    assert int(ctl.json("plan", with_budget(roomy_job(), least))["peak_bytes"]) <= least
    assert f"{least} bytes" in ctl.refusal("submit", with_budget(roomy_job(), least - 1))


def test_a_refusal_names_the_phase_and_batches_that_fit(ctl):
    def job(**last_phase):
        phases = [{"epochs": 1, "size": 32}, {"epochs": 1, "size": 224} | last_phase]
        return with_budget(phased_job(phases, data={"format": "synthetic", "samples": 64}, batch=32), "256MiB")

    message = ctl.refusal("submit", job())
    assert re.search(r"phase 2 \(size 224, batch 32\) needs [\d.]+ MiB at the least.* 256.0 MiB", message)
    batch, micro_batch = map(int, re.search(r"batch (\d+) would fit.*micro_batch (\d+)", message).groups())
    for change in ({"batch": batch}, {"micro_batch": micro_batch}):
        ctl("cancel", ctl.submit(job(**change)))
    ctl.refusal("submit", job(batch=batch + 2))
    assert "no batch would fit" in ctl.refusal("submit", with_budget(tiny_job(), "1MiB"))
    assert "memory.budget" in ctl.refusal("submit", with_budget(tiny_job(), "plenty"))


def test_a_plan_says_where_the_bytes_go_and_what_less_would_cost(ctl):
    plan = ctl.json("plan", with_budget(roomy_job(), "1GiB"))
    phase = plan["phases"][0]
    assert int(phase["peak_bytes"]) == sum(
        int(phase[f"{part}_bytes"]) for part in ("state", "arena", "data", "reserve")
    )
    assert int(phase["live_bytes"]) <= int(phase["arena_bytes"]) <= int(phase["live_bytes"]) * 1.02
    assert phase["largest_tensors"][0]["layer"].startswith("blocks.1.0")
    assert int(phase["largest_tensors"][0]["bytes"]) == 8 * 48 * 48 * 96 * 4

    peaks = [int(point["peak_bytes"]) for point in phase["tradeoffs"]]
    costs = [point["recompute_fraction"] for point in phase["tradeoffs"]]
    assert (peaks[0], peaks[-1]) == (int(plan["peak_bytes"]), int(plan["min_bytes"]))
    assert (peaks, costs) == (sorted(set(peaks), reverse=True), sorted(set(costs)))

    def least(batch):
        return int(
            ctl.json("plan", roomy_job(batch=batch, data={"format": "synthetic", "samples": batch}))["min_bytes"]
        )

    assert least(phase["max_batch"]) <= 2**30 < least(int(phase["max_batch"] * 1.05))


@pytest.mark.parametrize("empties_cache", [True, False])
def test_every_phase_fits_the_budget(ctl, empties_cache):
    phases = [{"epochs": 1, "size": 96}, {"epochs": 1, "size": 32, "batch": 16}, {"epochs": 1, "size": 128}]
    job = phased_job(phases, model=roomy_job()["model"], batch=8, memory={"empty_cache_on_set_data": empties_cache})
    plan = ctl.json("plan", with_budget(job, "min"))
    assert max(int(phase["peak_bytes"]) for phase in plan["phases"]) <= int(plan["min_bytes"])
    assert plan["phases"][1]["recompute_fraction"] == 0 < plan["phases"][2]["recompute_fraction"]


def test_a_small_device_is_a_budget_and_is_shared_by_planned_bytes(tmp_path, alone):
    plan = alone.json("plan", roomy_job())
    capacity = (int(plan["peak_bytes"]) + int(plan["min_bytes"])) // 2
    with Daemon(tmp_path, "--device-memory", str(capacity), "--jobs-per-device", "2") as daemon:
        ctl = daemon.ctl
        first = ctl.await_step(ctl.submit(endless_job(model=roomy_job()["model"], size=8)))["id"]
        second = ctl.submit(roomy_job())
        waiting = until(lambda: (job := ctl.json("status", second))["reason"] and job)
        assert state_of(waiting) == "QUEUED"
        assert "MiB" in waiting["reason"]
        ctl("cancel", first)
        assert int(ctl.json("wait", second)["planned_bytes"]) <= capacity


@pytest.mark.parametrize("budget", [None, "min"])
def test_the_measured_peak_is_just_under_the_plan(alone, tmp_path, budget):
    job = phased_job(
        [{"epochs": 1, "size": 128}, {"epochs": 1, "size": 64}],
        model=roomy_job()["model"],
        data={"train": write_image_folder(tmp_path / "photos", 12), "validation_fraction": 0.3},
        batch=8,
    )
    expect_exact_plan(alone, with_budget(job, budget) if budget else job)


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data/pets").is_dir(), reason="needs ../shared/data/pets")
@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("model", ["resnet50", "efficientnet_b0", "densenet201", "vit_small_patch16_224"])
def test_the_plan_is_exact_with_real_photos_and_validation(alone, model, budget):
    data = {"train": str(SHARED / "data/pets/train"), "validation_fraction": 0.03}
    job = {"model": {"name": model}, "data": data, "batch": 8, "max_steps": 2}
    expect_exact_plan(alone, with_budget(job, budget) if budget else job)
