"""A job shows the scores that apply to it, and those of the checkpoint that export gives."""

import csv
import json
import re

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors import safe_open

import traind
from harness import light_job, tiny_job
from sample_data import write_npy
from test_memory import job_metrics
from test_tensorboard import scalars

# These also have a field, a column and a series of their own.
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
        pytest.param(lambda _: noise(5), {"top1", "macro_f1"}, id="five classes"),
        pytest.param(lambda _: noise(6), {"top1", "top5", "macro_f1"}, id="six classes"),
        pytest.param(
            lambda folder: tiny_job(data=arrays(folder, float_targets=True)), {"mae", "rmse", "r2"}, id="regression"
        ),
        pytest.param(lambda _: light_job(data=noise(2)["data"]), {"dice", "iou"}, id="segmentation"),
    ],
)
def test_a_score_that_does_not_apply_is_absent_everywhere(daemon, tmp_path, make_job, expected):
    ctl = daemon.ctl
    job = ctl.train(make_job(tmp_path))
    job_id = job["id"]
    scores, named = job["validation"]["scores"], SCORES & expected
    assert {name for name in SCORES if f"traind_validation_{name}_ratio" in job_metrics(daemon, job_id)} == named
    samples = [sample for family in text_string_to_metric_families(daemon.get("/metrics")) for sample in family.samples]
    series = {sample.labels["score"]: sample.value for sample in samples if sample.name == "traind_validation_score"}
    assert series == pytest.approx(scores)
    (checkpoint,) = ctl.json("checkpoints", job_id)["checkpoints"]
    (recorded,) = ctl.json("history", job_id)["validations"]
    for validation in (job["validation"], job["best_validation"], checkpoint["validation"], recorded):
        assert (SCORES & set(validation), set(validation["scores"])) == (named, expected)
    over_rest = traind.Client(state_dir=ctl.state).evaluate(job_id)
    assert {name for name in SCORES if getattr(over_rest, name) is not None} == named
    assert set(over_rest.scores) == expected
    header, *_, last_row = csv.reader(ctl("history", job_id, "--csv").stdout.splitlines())
    assert header[7:] == ["validation_loss", "top1", "top5", "dice", *sorted(expected - SCORES)]
    assert {name: float(cell) for name, cell in zip(header[8:], last_row[8:], strict=True) if cell} == scores
    ctl("history", job_id, "--tensorboard", tmp_path / "events")
    tags = {tag for tag in scalars(tmp_path / "events") if tag.startswith("validation/")}
    assert tags == {f"validation/{name}" for name in (*expected, "loss")}
    for command in ("status", "history", "logs"):
        shown = re.findall(r"\b(top1|top5|macro_f1|dice|iou|mae|rmse|r2) -?\d", ctl(command, job_id).stdout)
        assert set(shown) == expected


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
