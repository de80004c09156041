"""`unet` configures itself from the data, the budget and the time, and records what it chose."""

import json
import signal

import nibabel
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load

from harness import state_of
from test_volumes import dice


def discs(seed, side=48, radius=6, sided=False):
    """An image with two discs, and its mask. If they are `sided` they look alike, and are told apart by their side."""
    random = np.random.default_rng(seed)
    rows, columns = np.indices((side, side))
    mask = np.zeros((side, side), np.uint8)
    for label in (1, 2):
        row, column = random.uniform(radius, side - radius, 2)
        if sided:
            column = side * (label - 0.5) / 2
        mask[np.hypot(rows - row, columns - column) < radius] = label
    shades = np.array([40, 200, 200] if sided else [40, 130, 220])
    return (shades[mask] + random.normal(0, 8, mask.shape)).clip(0, 255).astype(np.uint8), mask


def write_discs(folder, count, **options):
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        image, mask = discs(index, **options)
        Image.fromarray(image).save(folder / f"images/{index}.png")
        Image.fromarray(mask).save(folder / f"masks/{index}_mask.png")
    return str(folder)


def write_scans(folder, shape, spacing, modality="MRI", count=3):
    """An organ from 20 to 180, in air."""
    for index in range(count):
        labels = np.zeros(shape, np.uint8)
        labels[tuple(slice(side // 4, side // 2) for side in shape)] = 1
        image = np.where(labels, np.random.default_rng(index).integers(20, 181, shape), -1000).astype(np.int16)
        for name, array in ((f"imagesTr/{index}_0000.nii", image), (f"labelsTr/{index}.nii", labels)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            nibabel.save(nibabel.Nifti1Image(array, np.diag([*spacing, 1])), folder / name)
    description = {"channel_names": {"0": modality}, "labels": {"background": 0, "organ": 1}}
    (folder / "dataset.json").write_text(json.dumps(description))
    return str(folder)


def unet_job(train, model=None, data=None, **fields):
    return {"model": {"name": "unet"} | (model or {}), "data": {"train": train} | (data or {})} | fields


def choices_in(plan):
    return {choice["field"]: json.loads(choice["value"]) for choice in plan["choices"]}


def test_three_commands_lead_from_a_folder_to_masks(alone, tmp_path):
    write_discs(tmp_path / "cells", 12)
    alone("init", "cells")
    job = alone.train("job.json", "--set", "steps=300", "--set", "model.filters=[8,16,16]")
    assert (state_of(job), job["spec"]["model"]["name"]) == ("SUCCEEDED", "unet")
    image, mask = discs(100, side=70)
    Image.fromarray(image).save(tmp_path / "new.png")
    alone("predict", job["id"], "new.png", "-o", "predicted")
    assert dice(np.asarray(Image.open(tmp_path / "predicted/new.png")), mask) > 0.85


def test_thick_slices_of_ct_get_their_own_strides_and_a_window(ctl, tmp_path):
    job = unet_job(write_scans(tmp_path / "ct", (64, 64, 16), (1, 1, 4), "CT"))
    plan = ctl.json("plan", job)
    model, data, chosen = plan["spec"]["model"], plan["spec"]["data"], choices_in(plan)
    assert model["strides"] == chosen["model.strides"] == [[1, 1, 1], [2, 2, 1], [2, 2, 1], [2, 2, 2], [2, 2, 2]]
    assert model["kernels"] == [[3, 3, 1], [3, 3, 1], [3, 3, 3], [3, 3, 3], [3, 3, 3]]
    assert (plan["spec"]["shape"], data["spacing"], data["normalization"]) == ([64, 64, 16], [1, 1, 4], ["fixed"])
    assert data["clip"] + data["mean"] == pytest.approx([20, 180, 100], abs=3)
    assert "percentiles of the foreground" in ctl("plan", job).stdout


def test_the_recorded_spec_leaves_nothing_to_choose(ctl, tmp_path):
    for train in (write_discs(tmp_path / "cells", 4), write_scans(tmp_path / "ct", (32, 32, 8), (1, 1, 3), "CT")):
        spec = ctl.json("plan", unet_job(train))["spec"]
        again = ctl.json("plan", spec | {"memory": spec["memory"] | {"budget": "min"}})
        assert again["choices"] == []
        assert again["spec"] | {"memory": spec["memory"]} == spec


def test_the_patch_grows_with_the_budget(ctl, tmp_path):
    train = write_scans(tmp_path / "mri", (128, 112, 64), (1, 1, 2))
    plans = [ctl.json("plan", unet_job(train, memory={"budget": f"{size}MiB"})) for size in (300, 700, 1500, 6000)]
    assert all(int(plan["peak_bytes"]) <= int(plan["budget_bytes"]) for plan in plans)
    shapes = np.array([plan["spec"]["shape"] for plan in plans])
    assert (np.diff(shapes, axis=0) >= 0).all()
    assert (np.diff(shapes.prod(axis=1)) > 0).all()
    assert list(shapes[-1]) == [128, 112, 64]
    assert "at the least" in ctl.refusal("submit", unet_job(train, memory={"budget": "10MiB"}))


def test_a_time_limit_shrinks_the_network_and_thick_objects(ctl, tmp_path):
    thick = write_discs(tmp_path / "thick", 3, side=1024, radius=150)
    thin = write_discs(tmp_path / "thin", 3, side=1024, radius=5)
    unlimited, on_thick, on_thin = (
        ctl.json("plan", job)
        for job in (unet_job(thick), unet_job(thick, max_seconds=60), unet_job(thin, max_seconds=60))
    )
    assert on_thin["phases"][0]["step_flops"] < unlimited["phases"][0]["step_flops"] / 4
    assert unlimited["spec"]["data"]["spacing"] == on_thin["spec"]["data"]["spacing"] == [1, 1]
    assert min(on_thick["spec"]["data"]["spacing"]) > 1

    cells = np.where((np.indices((1024, 1024)) % 128 < 3).any(axis=0), 0, 1).astype(np.uint8)
    for odd_mask in (cells, discs(0, side=1024, radius=4)[1]):  # Thin background; small objects in a single image.
        Image.fromarray(odd_mask).save(f"{thick}/masks/0_mask.png")
        assert ctl.json("plan", unet_job(thick, max_seconds=60))["spec"]["data"]["spacing"] == [1, 1]


def test_each_choice_can_be_overridden(ctl, tmp_path):
    train = write_scans(tmp_path / "ct", (40, 40, 20), (1, 1, 2), "CT")

    def planned(*parts, **fields):
        plan = ctl.json("plan", unet_job(train, *parts, **fields))
        return plan["spec"], choices_in(plan)

    spec, chosen = planned(shape=[24, 20, 6], batch=3)
    assert (spec["shape"], spec["batch"], {"shape", "batch"} & set(chosen)) == ([24, 20, 6], 3, set())
    assert spec["model"]["strides"] == [[1, 1, 1], [2, 2, 1], [2, 2, 1]]
    assert len(planned({"filters": [4, 8]})[0]["model"]["strides"]) == 2
    spec, _ = planned({"strides": [[1, 1, 1], [3, 3, 1]]})
    assert (spec["shape"], len(spec["model"]["filters"])) == ([42, 42, 20], 2)
    spec, _ = planned(None, {"spacing": 2, "normalization": ["case"]})
    assert (spec["shape"], spec["data"]["clip"]) == ([20, 20, 20], [])
    assert planned({"backbone": "resnet18"})[0]["shape"] == [64, 64, 1]

    assert "has 2 levels" in ctl.refusal("submit", unet_job(train, {"filters": [4], "strides": [[1, 1, 1], [2, 2, 2]]}))
    assert "a list for each level" in ctl.refusal("submit", unet_job(train, {"strides": [1, 2]}))
    assert "is for 2D" in ctl.refusal("submit", unet_job(train, {"backbone": "resnet18"}, size=32))
    assert "The backbones are" in ctl.refusal("submit", unet_job(train, {"backbone": "vit_tiny_patch16_224"}))


def test_classes_that_differ_by_side_are_not_mirrored(ctl, tmp_path):
    sided = ctl.json("plan", unet_job(write_discs(tmp_path / "sided", 24, sided=True)))["spec"]["data"]["augment"]
    assert sided["flip"] == 0 or sided["flip_axes"] == [0]
    assert sided["rotate"] <= 45
    for axes, turns in (([0], False), ([0, 1], True)):
        job = unet_job(str(tmp_path / "sided"), data={"augment": {"flip_axes": axes}})
        assert (ctl.json("plan", job)["spec"]["data"]["augment"]["rotate"] == 180) == turns


def test_tiles_get_batch_norms_unless_one_passes_at_a_time(ctl, tmp_path):
    job = unet_job(write_discs(tmp_path / "cells", 4))
    specs = [ctl.json("plan", job | more)["spec"] for more in ({}, {"micro_batch": 1})]
    assert [(spec["model"]["norm"], spec["batch"]) for spec in specs] == [("batch", 4), ("instance", 2)]
    assert "such as [56, 56]" in "".join(ctl.json("plan", job | {"size": 50})["warnings"])


def test_new_data_goes_on_from_a_unets_network(ctl, tmp_path):
    first = ctl.train(unet_job(write_discs(tmp_path / "small", 4), {"filters": [4, 8, 8, 8]}, steps=1))
    larger = write_discs(tmp_path / "large", 4, side=96)
    second = ctl.train(unet_job(larger, {"weights": f"job://{first['id']}"}, max_steps=0))
    for key in ("filters", "strides", "kernels"):
        assert second["spec"]["model"][key] == first["spec"]["model"][key]
    assert second["spec"]["shape"] == first["spec"]["shape"]
    before, after = (load(ctl.weights(job["id"])) for job in (first, second))
    assert before.keys() == after.keys()
    assert all(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_kill_and_a_budget_change_no_bit(daemon, tmp_path, devices):
    daemon.stop()
    daemon.start("--devices", "cpu:0,cpu:1" if devices == 2 else "cpu")
    ctl = daemon.ctl
    train = write_discs(tmp_path / "cells", 5, side=80)
    job = unet_job(train, {"filters": [8, 8, 8, 8]}, size=48, steps=60, devices=devices, checkpoint={"every_steps": 7})
    whole = ctl.train(job)
    expected = ctl.weights(whole["id"], "--checkpoint", "latest")

    spec = whole["spec"]
    job_id = ctl.submit(spec | {"memory": spec["memory"] | {"budget": "min"}})
    ctl.await_step(job_id, 10)
    daemon.stop(signal.SIGKILL)
    daemon.start("--devices", "cpu:0,cpu:1" if devices == 2 else "cpu")
    assert state_of(ctl.json("wait", job_id)) == "SUCCEEDED"
    assert ctl.weights(job_id, "--checkpoint", "latest") == expected
