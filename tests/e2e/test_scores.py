"""A job shows the scores that apply to it, and those of the checkpoint that export gives."""

import csv
import json
import re

import numpy as np
import pytest
from safetensors import safe_open

import traind
from harness import light_job, tiny_job
from sample_data import write_npy
from test_memory import job_metrics
from test_tensorboard import scalars

SCORES = {"top1", "top5", "dice"}


def arrays(folder, **options):
    return {
        "format": "npy",
        "train": write_npy(folder / "train", 8, **options),
        "validation": write_npy(folder / "val", 6, 1, **options),
    }


def noise(classes):
    data = {"format": "synthetic", "samples": 8, "validation_fraction": 0.5}
    return tiny_job(model={"name": "resnet18", "num_classes": classes}, data=data)


@pytest.mark.parametrize(
    ("make_job", "expected"),
    [
        pytest.param(lambda _: noise(5), {"top1"}, id="five classes"),
        pytest.param(lambda _: noise(6), {"top1", "top5"}, id="six classes"),
        pytest.param(lambda folder: tiny_job(data=arrays(folder, float_targets=True)), set(), id="regression"),
        pytest.param(lambda _: light_job(data=noise(2)["data"]), {"dice"}, id="segmentation"),
    ],
)
def test_a_score_that_does_not_apply_is_absent_everywhere(daemon, tmp_path, make_job, expected):
    ctl = daemon.ctl
    job = ctl.train(make_job(tmp_path))
    job_id = job["id"]
    assert {name for name in SCORES if f"traind_validation_{name}_ratio" in job_metrics(daemon, job_id)} == expected
    (checkpoint,) = ctl.json("checkpoints", job_id)["checkpoints"]
    (recorded,) = ctl.json("history", job_id)["validations"]
    for validation in (job["validation"], job["best_validation"], checkpoint["validation"], recorded):
        assert SCORES & set(validation) == expected
    over_rest = traind.Client(state_dir=ctl.state).evaluate(job_id)
    assert {name for name in SCORES if getattr(over_rest, name) is not None} == expected
    *_, last_row = csv.DictReader(ctl("history", job_id, "--csv").stdout.splitlines())
    assert {name for name in SCORES if last_row[name]} == expected
    ctl("history", job_id, "--tensorboard", tmp_path / "events")
    assert {name for name in SCORES if f"validation/{name}" in scalars(tmp_path / "events")} == expected
    for command in ("status", "history", "logs"):
        assert set(re.findall(r"\b(top1|top5|dice) \d", ctl(command, job_id).stdout)) == expected


def test_the_best_validation_is_that_of_the_exported_file_and_a_true_zero_stays(ctl, tmp_path):
    data = arrays(tmp_path)
    # Every label is wrong, so the score is 0 once the colours have been learnt.
    np.save(tmp_path / "val/y.npy", (np.load(tmp_path / "val/y.npy") + 1) % 3)
    job = tiny_job(data=data, batch=8, epochs=16, optimizer={"name": "adamw", "lr": 0.001})
    shown = ctl("run", job, "-o", "model.safetensors").stdout
    (job,) = ctl.jobs()
    best = max(ctl.json("history", job["id"])["validations"], key=lambda one: one["top1"])
    assert job["validation"]["top1"] == 0
    assert job["best_validation"] == best != job["validation"]
    assert ctl.json("evaluate", job["id"])["top1"] == best["top1"]
    for text in (shown, ctl("status", job["id"]).stdout, ctl("list").stdout):
        assert f"top1 {best['top1']:.4f} at step {best['step']}" in text
    about = safe_open(tmp_path / "model.safetensors", "numpy").metadata()
    assert (int(about["step"]), about["metric"], json.loads(about["validation"])) == (best["step"], "top1", best)


def test_top5_cannot_choose_among_the_checkpoints_of_five_classes(ctl):
    assert "always 1 with 5 classes" in ctl.refusal("submit", noise(5) | {"validation": {"metric": "top5"}})
