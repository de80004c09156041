"""What trainctl plan --for says of a step's kernels, bytes and time, and of the job's time."""

import re

import pytest

from harness import Daemon, phased_job, tiny_job
from sample_data import write_npy
from stand_ins import StandIns


def large_job(**fields):
    return tiny_job(size=224, batch=64, data={"format": "synthetic", "samples": 6400}) | fields


def phase_for(ctl, job, card="h100"):
    return ctl.json("plan", job, "--for", card)["phases"][0]


@pytest.mark.parametrize(
    ("card", "precision", "flops", "bandwidth"),
    [("h100", "bf16", 989e12, 3350e9), ("h100", "fp32", 67e12, 3350e9), ("rtx3060", "fp16", 25.5e12, 360e9)],
)
def test_a_step_takes_the_larger_of_arithmetic_and_traffic_at_least_and_their_sum_at_most(
    ctl, card, precision, flops, bandwidth
):
    phase = phase_for(ctl, large_job(precision=precision), card)
    arithmetic = phase["step_flops"] / (0.5 * flops)
    for cost in (phase, phase["if_libraries_win"]):
        traffic = int(cost["moved_bytes"]) / (0.75 * bandwidth)
        assert max(arithmetic, traffic) < cost["estimated_step_seconds"] - 2e-6 * cost["kernels"] < arithmetic + traffic
    assert int(phase["moved_bytes"]) <= int(phase["if_libraries_win"]["moved_bytes"])


def test_a_step_counts_every_micro_batch_and_one_device(ctl):
    two, three, five = (phase_for(ctl, large_job(batch=8 * count, micro_batch=8)) for count in (2, 3, 5))
    for key in ("kernels", "moved_bytes", "estimated_step_seconds"):
        each = float(three[key]) - float(two[key])
        assert float(two[key]) / 4 < each < float(two[key]) / 2
        assert float(five[key]) == pytest.approx(float(three[key]) + 2 * each)

    alone, shared = phase_for(ctl, large_job()), phase_for(ctl, large_job(batch=256, devices=4))
    assert shared["estimated_step_seconds"] == pytest.approx(alone["estimated_step_seconds"], rel=0.1)


def test_the_jobs_time_is_that_of_the_steps_and_validations_that_it_really_has(ctl, tmp_path):
    data = {"format": "npy", "train": write_npy(tmp_path / "a", 8), "validation": write_npy(tmp_path / "b", 9, 1)}
    common = {"data": data, "validation": {"every_epochs": 2, "skip_until_epoch": 3}, "checkpoint": {"keep_best": 0}}

    def expect_same_work(spec, first_step=0):
        plan, job_id = ctl.json("plan", spec, "--for", "t4"), ctl.train(spec)["id"]
        history = ctl.json("history", job_id)
        phases = {step["step"]: plan["phases"][step["phase"] - 1] for step in history["steps"]}
        validated = [each["step"] for each in history["validations"] if each["step"] > first_step]
        steps = sum(phase["estimated_step_seconds"] for step, phase in phases.items() if step > first_step)
        validations = sum(phases[step]["estimated_validation_seconds"] for step in validated)
        assert min(steps, validations) > 0
        assert plan["estimated_seconds"] == pytest.approx(steps + validations)
        return job_id

    phases = [{"epochs": 5, "batch": 8}, {"epochs": 4, "batch": 4}, {"epochs": 2, "batch": 2}]
    expect_same_work(phased_job(phases, max_steps=10, **common))
    earlier = expect_same_work(tiny_job(epochs=4, batch=8, **common))
    expect_same_work(tiny_job(epochs=7, batch=8, resume_from=f"job://{earlier}", **common), first_step=4)


def test_a_time_limit_caps_the_estimate_and_epochs_may_end_it_sooner(ctl):
    def seconds(job):
        return ctl.json("plan", job, "--for", "h100")["estimated_seconds"]

    endless = large_job(max_seconds=600)
    del endless["epochs"]
    assert seconds(endless) == 600
    assert seconds(large_job(max_seconds=600)) == pytest.approx(seconds(large_job()))


def test_the_text_calls_the_times_estimates(ctl):
    text, phase = ctl("plan", large_job(), "--for", "rtx4060").stdout, phase_for(ctl, large_job(), "rtx4060")
    assert re.search(r"estimated time +[\d.]+ s, by a roofline .* if data keeps up", text)
    for winner, cost in (("fused", phase), ("libraries", phase["if_libraries_win"])):
        gigabytes, milliseconds = int(cost["moved_bytes"]) / 1e9, cost["estimated_step_seconds"] * 1e3
        assert re.search(f"{winner} +{cost['kernels']} +{gigabytes:.2f} +{milliseconds:.3g} ms", text)


def test_a_cpu_and_an_unknown_gpu_get_counts_but_no_time(tmp_path):
    def plan_on(daemon):
        with daemon:
            assert "estimated time" not in daemon.ctl("plan", tiny_job()).stdout
            plan = daemon.ctl.json("plan", tiny_job())
        (phase,) = plan["phases"]
        assert (plan["estimated_seconds"], phase["estimated_step_seconds"]) == (0, 0)
        assert phase["kernels"] > 20
        assert int(phase["moved_bytes"]) > int(phase["state_bytes"])
        return phase

    assert "if_libraries_win" not in plan_on(Daemon(tmp_path))
    assert plan_on(StandIns(tmp_path / "gpus").daemon("cuda:0"))["if_libraries_win"]["kernels"] > 20


def test_a_small_card_recomputes_and_its_advice_holds(ctl):
    def job(**fields):
        return large_job(data={"format": "synthetic", "samples": 65536}, **fields)

    most = phase_for(ctl, job(), "rtx4060")["max_batch"]
    small, large = (ctl.json("plan", job(batch=most), "--for", card) for card in ("rtx4060", "rtx4090"))
    assert int(small["peak_bytes"]) <= int(small["capacity_bytes"]) < 8 << 30
    assert small["phases"][0]["recompute_fraction"] > large["phases"][0]["recompute_fraction"] == 0
    assert int(small["phases"][0]["moved_bytes"]) > int(large["phases"][0]["moved_bytes"])

    refusal = ctl("plan", job(batch=4096), "--for", "rtx4060", status=2).stderr
    advice = re.search(r"memory is 7.6 GiB; batch (\d+) would fit, and so would micro_batch (\d+)", refusal)
    batch, micro_batch = map(int, advice.groups())
    ctl("plan", job(batch=batch), "--for", "rtx4060")
    ctl("plan", job(batch=4096, micro_batch=micro_batch), "--for", "rtx4060")
    ctl("plan", job(batch=int(batch * 1.05)), "--for", "rtx4060", status=2)
