"""What a job file asks for is what is trained."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load, save_file

from harness import ROOT, SHARED, phased_job, state_of, tiny_job
from sample_data import write_idx, write_image_folder, write_npy


@pytest.fixture
def validated_data(tmp_path):
    """Four steps an epoch."""
    return {
        "format": "npy",
        "train": write_npy(tmp_path / "train", 16),
        "validation": write_npy(tmp_path / "val", 6, 1),
    }


@pytest.mark.parametrize(
    ("name", "write"), [("image_folder", write_image_folder), ("npy", write_npy), ("idx", write_idx)]
)
def test_each_format_is_learned(ctl, tmp_path, name, write):
    data = {"format": name, "train": write(tmp_path / "train", 100), "validation": write(tmp_path / "val", 30, seed=1)}
    job = ctl.train(
        tiny_job(
            model={"name": "resnet18"},
            data=data,
            batch=24,
            epochs=10,
            optimizer={"name": "sgd", "lr": 0.01},
            validation={"skip_until_epoch": 10},
        )
    )
    assert job["spec"]["model"]["num_classes"] == 3
    assert job["total_steps"] == 40  # The short last batch is dropped in training,
    assert job["validation"]["samples"] == 30  # but not in validation.
    assert job["validation"]["top1"] >= 0.9


def test_float_targets_are_fitted_with_mse_and_adamw(ctl, tmp_path):
    data = {"format": "npy", "train": write_npy(tmp_path / "train", 24, float_targets=True)}
    job = ctl.train({"model": {"name": "resnet18"}, "data": data, "batch": 24, "epochs": 15})
    assert (job["spec"]["loss"]["name"], job["spec"]["optimizer"]["name"]) == ("mse", "adamw")
    losses = ctl.losses(job["id"])
    assert losses[-1][1] < losses[0][1] / 2


def test_real_photos_train(alone):
    pets = SHARED / "data/pets"
    if not pets.is_dir():
        pytest.skip("needs ../shared/data/pets")
    data = {"train": str(pets / "train"), "validation": str(pets / "val")}
    job = alone.train({"model": {"name": "resnet18"}, "data": data, "size": 32, "epochs": 1})
    assert (job["step"], job["skipped_samples"], job["validation"]["samples"]) == (600 // 32, 0, 200)
    assert math.isfinite(job["validation"]["loss"])


@pytest.mark.parametrize("name", ["fashion-mnist", "photos", "synthetic"])
def test_the_small_examples_are_accepted(alone, tmp_path, name):
    """test_recipes.py plans the full-scale ones."""
    example = ROOT / "examples" / f"{name}.json"
    data = json.loads(example.read_text())["data"]
    write = {"image_folder": write_image_folder, "idx": write_idx}.get(data["format"])
    paths = [f"--set=data.{key}={write(tmp_path / key, 129)}" for key in ("train", "validation") if key in data]
    assert alone.json("plan", example, *paths)["total_steps"] > 0


def test_phases_have_their_own_size_batch_and_rate(ctl, tmp_path):
    phases = [
        {"epochs": 1, "size": 16, "batch": 4, "lr": 0.001, "lr_end": 0.002},
        {"epochs": 2, "size": 32, "batch": 6, "lr": 0.0005, "lr_end": 0.0005},
    ]
    data = {"train": write_image_folder(tmp_path / "photos", 12), "validation_fraction": 0}
    job = ctl.train(phased_job(phases, data=data, optimizer={"name": "sgd"}))
    rates = [step["lr"] for step in ctl.json("history", job["id"])["steps"]]
    assert rates == pytest.approx([0.001, 0.001 + 0.001 / 3, 0.001 + 0.002 / 3] + [0.0005] * 4)


def test_max_steps_does_not_shorten_the_schedule(ctl):
    job = ctl.train(tiny_job(epochs=2, max_steps=3, schedule={"name": "cosine", "warmup_epochs": 0}))
    rates = [step["lr"] for step in ctl.json("history", job["id"])["steps"]]
    assert rates == pytest.approx([0.001 * (1 + math.cos(math.pi * step / 8)) / 2 for step in range(3)])


def test_validation_is_skipped_until_its_epoch(ctl, validated_data):
    job = ctl.train(tiny_job(data=validated_data, epochs=4, validation={"skip_until_epoch": 3}))
    assert [validation["epoch"] for validation in ctl.json("history", job["id"])["validations"]] == [3, 4]


def test_the_seed_decides_every_byte(ctl, tmp_path):
    data = {"train": write_image_folder(tmp_path / "photos", 12)}
    first, again, other = (ctl.weights(ctl.train(tiny_job(data=data, seed=seed))["id"]) for seed in (7, 7, 8))
    assert first == again
    assert not np.array_equal(load(first)["conv1.weight"], load(other)["conv1.weight"])


def test_weights_go_in_and_come_out(ctl, trained, tmp_path):
    given = load(trained[0].weights(trained[1]["id"]))
    save_file(given, tmp_path / "given.safetensors")
    model = {"name": "resnet18", "weights": "given.safetensors", "num_classes": 3}
    job = ctl.train(tiny_job(model=model, optimizer={"name": "sgd", "lr": 0}, seed=5, max_steps=1))
    assert job["warnings"] == []
    exported = load(ctl.weights(job["id"]))
    assert exported.keys() == given.keys()
    for name in given:
        if name.endswith((".weight", ".bias")):
            np.testing.assert_array_equal(exported[name], given[name], name)

    assert re.search("warning: .*(head|fc)", ctl("submit", tiny_job(model=model | {"num_classes": 5})).stderr)
    assert "layer1" in ctl.refusal("submit", tiny_job(model=model | {"name": "resnet50"}))


def test_retention_keeps_the_last_and_the_best(ctl, validated_data):
    checkpoint = {"every_steps": 2, "keep_last": 2, "keep_best": 1}
    job = ctl.train(tiny_job(data=validated_data, epochs=3, validation={"metric": "loss"}, checkpoint=checkpoint))
    best = min(ctl.json("history", job["id"])["validations"], key=lambda validation: validation["loss"])["step"]
    kept = ctl.json("checkpoints", job["id"])["checkpoints"]
    assert [checkpoint["step"] for checkpoint in kept] == sorted({best, 10, 12})
    assert {path.parent for path in ctl.state.rglob("model.safetensors")} == {Path(each["path"]) for each in kept}
    assert ctl.weights(job["id"]) == ctl.weights(job["id"], "--checkpoint", best)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": {"name": "resnet19"}}, "resnet19"),
        ({"data": {"train": "absent"}}, "absent"),
        ({"data": {"train": "empty"}}, "empty"),
        ({"data": {"train": "../outside"}}, "data root"),
        ({"data": None}, "data"),
        ({"batch": 17}, "16"),
        ({"batch": 0}, "batch"),
        ({"name": "n" * 129}, "128"),
        ({"phases": [{"epochs": 1}]}, "phases"),
    ],
)
def test_a_bad_job_is_refused_at_submit(trained, fields, cause):
    ctl, job = trained
    for name in ("empty", "../outside"):
        (ctl.folder / name).mkdir(exist_ok=True)
    assert cause in ctl.refusal("submit", tiny_job(**fields))
    assert [(each["id"], state_of(each)) for each in ctl.jobs()] == [(job["id"], "SUCCEEDED")]


def test_a_cpu_says_that_it_trains_in_fp32(trained):
    plan = trained[0].json("plan", tiny_job(precision="bf16"))
    assert plan["spec"]["precision"] == "fp32"
    assert any("bf16" in warning for warning in plan["warnings"])
