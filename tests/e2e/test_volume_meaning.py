"""Volumes mean the same however they are stored: in any orientation, with any mask values, in any number of files."""

import json
import os
import sqlite3
from contextlib import closing

import nibabel
import numpy as np
import pytest
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

import traind
from harness import Daemon, until

AFFINE = np.array([[2, 0, 0, -9], [0, 2, 0, 4], [0, 0, 3, 11], [0, 0, 0, 1]])
SHAPE = (12, 10, 8)


def twins(seed, left=1, right=2, contrast=4):
    """An image and its labels, of two blocks that only their sides tell apart."""
    labels = np.zeros(SHAPE, np.uint16)
    labels[1:5, 1:6, 2:7], labels[7:11, 1:6, 2:7] = left, right
    return np.random.default_rng(seed).normal(contrast * (labels > 0)).astype(np.float32), labels


def save(array, path, axes="RAS"):
    volume = nibabel.Nifti1Image(array, AFFINE)
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(volume.as_reoriented(ornt_transform(io_orientation(AFFINE), axcodes2ornt(axes))), path)
    return path


def in_space(path):
    return np.asarray(nibabel.as_closest_canonical(nibabel.load(path)).dataobj)


def write_set(folder, images=("RAS",) * 4, labels=None, **options):
    for index, axes in enumerate(zip(images, labels or images, strict=True)):
        for kind, array, stored in zip(("imagesTr", "labelsTr"), twins(index, **options), axes, strict=True):
            save(array, folder / kind / f"case{index}.nii", stored)
    return folder


def job_for(folder, epochs=2, **data):
    return {
        "model": {"name": "unet3d", "filters": [4, 8]},
        "data": {"format": "volumes", "train": str(folder), "validation": str(folder)} | data,
        "size": 12,
        "epochs": epochs,
        "optimizer": {"lr": 0.03},
        "validation": {"every_epochs": epochs},
    }


def dice_of_masks(ctl, job, folder, values):
    """Also returns the values that the masks hold."""
    ctl("predict", job["id"], folder / "imagesTr", "-o", folder / "masks")
    pairs = [(in_space(folder / "masks" / path.name), in_space(path)) for path in (folder / "labelsTr").iterdir()]
    scores = [2 * ((p == v) & (t == v)).sum() / ((p == v).sum() + (t == v).sum()) for p, t in pairs for v in values]
    return np.mean(scores), set(np.unique([mask for mask, _ in pairs]))


@pytest.fixture(scope="module")
def sided(tmp_path_factory):
    """A daemon's client, and its job that tells left from right with the default augmentation."""
    folder = tmp_path_factory.mktemp("sided")
    with Daemon(folder) as daemon:
        yield daemon.ctl, daemon.ctl.train(job_for(write_set(folder / "set"), epochs=40))


def test_the_defaults_keep_left_and_right_apart(sided):
    _, job = sided
    assert (job["spec"]["data"]["augment"]["flip"], job["spec"]["data"]["orientation"]) == (0, "RAS")
    assert job["validation"]["dice"] > 0.9


def test_a_scan_has_one_mask_in_space_however_it_is_stored(sided):
    ctl, job = sided
    image, labels = twins(9)
    scans = [save(image, ctl.folder / f"scans/{axes}.nii.gz", axes) for axes in ("RAS", "LPS", "SAR", "PIL")]
    ctl("predict", job["id"], "scans", "-o", "masks")
    assert (in_space(ctl.folder / "masks/RAS.nii.gz") == labels).mean() > 0.95
    for scan in scans:
        mask = ctl.folder / "masks" / scan.name
        assert np.array_equal(nibabel.load(mask).affine, nibabel.load(scan).affine)
        assert np.array_equal(in_space(mask), in_space(ctl.folder / "masks/RAS.nii.gz"))


def test_other_data_is_scored_in_the_jobs_orientation(sided):
    ctl, job = sided
    turned = write_set(ctl.folder / "turned", ["LAS"] * 4, ["ILP"] * 4)
    assert ctl.json("evaluate", job["id"], turned)["dice"] == pytest.approx(job["validation"]["dice"])


def test_an_array_is_no_input_for_a_job_that_trained_on_nifti(sided):
    ctl, job = sided
    np.save(ctl.folder / "scan.npy", twins(0)[0])
    assert "save it as NIfTI" in ctl("predict", job["id"], "scan.npy", "-o", "arrays", status=2).stderr


def test_arrays_and_nifti_files_do_not_score_each_others_jobs(sided):
    ctl, job = sided
    (arrays := ctl.folder / "as arrays").mkdir()
    for index in range(2):
        for ending, array in zip("xy", twins(index), strict=True):
            np.save(arrays / f"case_{index}_{ending}.npy", array)
    assert "give a set of scans" in ctl.refusal("evaluate", job["id"], arrays)
    assert "give a set of arrays" in ctl.refusal("plan", job_for(arrays, validation=str(ctl.folder / "set")))
    assert "give a set of arrays" in ctl.refusal("evaluate", ctl.train(job_for(arrays))["id"], "set")


def test_training_gives_the_same_bits_in_any_mix_of_orientations(ctl, tmp_path):
    spacing = [3, 2.5, 2]
    alike = ctl.train(job_for(write_set(tmp_path / "alike", ["SLA"] * 4), spacing=spacing))
    mixed = write_set(tmp_path / "mixed", ["RAS", "SLA", "LPI", "SLA"], ["LPS", "SLA", "RAS", "ARI"])
    job = ctl.train(job_for(mixed, spacing=spacing))
    assert (job["spec"]["data"]["orientation"], job["warnings"]) == ("SLA", alike["warnings"])
    assert ctl.losses(job["id"]) == ctl.losses(alike["id"])
    tuned = job_for(write_set(tmp_path / "other"))
    tuned["model"]["weights"] = f"job://{job['id']}"
    assert ctl.json("plan", tuned)["spec"]["data"]["orientation"] == "SLA"


@pytest.mark.parametrize(("left", "right"), [(255, 255), (1, 4), (205, 850)])
def test_dice_is_that_of_the_masks_which_hold_the_datas_values(ctl, tmp_path, left, right):
    values = sorted({left, right})
    job = ctl.train(job_for(folder := write_set(tmp_path / "set", left=left, right=right, contrast=1), epochs=8))
    assert job["spec"]["data"]["label_values"] == [0, *values]
    assert job["spec"]["model"]["num_classes"] == len(values) + 1
    dice, held = dice_of_masks(ctl, job, folder, values)
    assert 0 < job["validation"]["dice"] == pytest.approx(dice)
    assert held <= {0, *values}


def test_a_models_spare_classes_do_not_score(ctl, tmp_path):
    spec = job_for(folder := write_set(tmp_path / "set", left=1, right=4), epochs=8)
    spec["model"]["num_classes"] = 6
    job = ctl.train(spec)
    assert 0 < job["validation"]["dice"] == pytest.approx(dice_of_masks(ctl, job, folder, [1, 4])[0])


def test_a_set_without_foreground_has_no_dice(ctl, tmp_path):
    empty = write_set(tmp_path / "empty", left=0, right=0)
    job = ctl.train(job_for(write_set(tmp_path / "set")))
    assert "dice" not in ctl.json("evaluate", job["id"], empty)
    assert "empty has no foreground" in ctl.refusal("submit", job_for(empty))


def test_a_class_of_two_values_comes_back_as_its_first(ctl, tmp_path):
    folder = write_set(tmp_path / "set", left=3, right=300)
    job = ctl.train(job_for(folder, epochs=10, labels={"block": [300, 3]}))
    assert job["spec"]["data"]["labels"] == {"background": 0, "block": [300, 3]}
    assert dice_of_masks(ctl, job, folder, [300])[1] == {0, 300}


def overwrite(path, content):
    """Keeps the file's inode and its modification time."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def endless(folder):
    job = job_for(folder, epochs=10**6) | {"size": 4}
    del job["data"]["validation"]
    return job


def test_a_case_that_is_deleted_is_skipped_after_a_resume_too(ctl, tmp_path):
    folder = write_set(tmp_path / "set", ["RAS"] * 200)
    job_id = ctl.submit(endless(folder) | {"batch": 20, "validation": {"every_epochs": 1}})
    ctl.await_step(job_id)
    (folder / "imagesTr/case7.nii").unlink()
    until(lambda: ctl.await_step(job_id)["skipped_samples"] == 1)
    before = ctl.json("pause", job_id)
    (folder / "labelsTr/case8.nii").unlink()
    ctl("resume", job_id)
    after = ctl.pause_after(job_id, 20)
    assert (after["total_steps"], after["skipped_samples"]) == (before["total_steps"], 2)
    assert ctl.json("evaluate", job_id)["samples"] == after["validation"]["samples"]


def test_a_small_set_may_lose_one_case_but_not_two(ctl, tmp_path):
    folder = write_set(tmp_path / "set", ["RAS"] * 4)
    job = endless(folder)
    job["data"]["validation_fraction"] = 0
    job_id = ctl.submit(job)
    ctl.await_step(job_id)
    (folder / "labelsTr/case1.nii").unlink()
    until(lambda: ctl.await_step(job_id)["skipped_samples"] == 1)
    ctl("pause", job_id)
    ctl("resume", job_id)
    assert ctl.pause_after(job_id, 5)["skipped_samples"] == 1
    (folder / "imagesTr/case2.nii").unlink()
    ctl("resume", job_id)
    assert "had 4 samples, and now has 2" in ctl.await_state(job_id, "FAILED")["reason"]


def test_a_paused_job_goes_on_only_with_the_labels_that_it_had(ctl, tmp_path):
    job_id = ctl.submit(endless(write_set(tmp_path / "set")))
    step = ctl.pause_after(job_id, 1)["step"]
    labels = tmp_path / "set/labelsTr/case1.nii"
    original = labels.read_bytes()
    overwrite(labels, save(twins(0, 2, 1)[1], tmp_path / "new.nii").read_bytes())
    ctl("resume", job_id)
    assert 'another "case1"' in ctl.await_state(job_id, "FAILED")["reason"]
    labels.write_bytes(original)
    ctl("resume", job_id)
    job = ctl.pause_after(job_id, 1)
    assert (job["step"] > step, job["skipped_samples"]) == (True, 0)


@pytest.mark.parametrize(("classes", "stays_best"), [(3, True), (6, False)])
def test_a_stored_dice_stays_the_best_unless_it_counted_absent_classes(daemon, tmp_path, classes, stays_best):
    ctl = daemon.ctl
    spec = endless(write_set(tmp_path / "set", contrast=0)) | {"validation": {"every_epochs": 1}}
    spec["model"]["num_classes"] = classes
    job_id = ctl.submit(spec)
    before = ctl.pause_after(job_id, 3)
    daemon.stop()
    # As a job was stored while every score was written, and absent classes scored 1.
    for path in ctl.state.glob("jobs/*/checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        manifest["cursor"]["best"] |= {"top1": 0, "top5": 0, "dice": 0.997}
        path.write_text(json.dumps(manifest))
    with closing(sqlite3.connect(ctl.state / "traind.db")) as database, database:
        database.execute("UPDATE checkpoints SET manifest_xxh3 = NULL, merit = 0.9 + merit / 100")
        database.execute("UPDATE checkpoints SET merit = 0.997 WHERE step = ?", [before["best_validation"]["step"]])
    daemon.start()
    ctl("resume", job_id)
    best = ctl.pause_after(job_id, 3)["best_validation"]
    assert best == before["best_validation"] if stays_best else best["step"] > before["step"]


def test_labels_that_are_replaced_with_their_time_are_read_anew(ctl, tmp_path):
    first = ctl.train(job_for(folder := write_set(tmp_path / "set")))
    for path in (folder / "labelsTr").iterdir():
        overwrite(path, save(twins(0, 2, 1)[1], tmp_path / "new.nii").read_bytes())
    fresh = write_set(tmp_path / "fresh", left=2, right=1)
    second, expected = ctl.train(job_for(folder)), ctl.train(job_for(fresh))
    assert ctl.losses(first["id"]) != ctl.losses(second["id"]) == ctl.losses(expected["id"])
    assert ctl.json("evaluate", first["id"]) == ctl.json("evaluate", first["id"], fresh)


def test_no_call_parts_the_channels_of_a_scan(daemon, tmp_path):
    for index in range(4):
        save(twins(index)[1], tmp_path / f"set/labelsTr/{index}.nii")
        save(np.stack([twins(index)[0]] * 3, -1), tmp_path / f"set/imagesTr/{index}.nii")
    job = daemon.ctl.train(job_for(tmp_path / "set", epochs=1) | {"size": 4})
    channel = save(np.ones((2, 2, 2), np.float32), tmp_path / "scans/000_0000.nii").read_bytes()
    for number in range(1002):  # A call takes 1,000 files.
        (tmp_path / f"scans/{number // 3:03}_{number % 3:04}.nii").write_bytes(channel)
    daemon.ctl("predict", job["id"], "scans", "-o", "masks")
    traind.Client(state_dir=daemon.ctl.state).predict(job["id"], tmp_path / "scans", output=tmp_path / "python")
    for folder in ("masks", "python"):
        assert sorted(os.listdir(tmp_path / folder)) == [f"{number:03}.nii" for number in range(334)]


def test_a_file_for_each_channel_is_one_case_with_one_mask(daemon, tmp_path):
    ctl = daemon.ctl
    for index, part in enumerate(["Tr"] * 4 + ["Ts"]):
        channels = [twins(index)[0], twins(index + 10)[0]]
        for folder in ("apart", "whole"):
            save(twins(index)[1], tmp_path / folder / f"labels{part}/kidney_{index:03}.nii.gz")
        save(np.stack(channels, -1), tmp_path / f"whole/images{part}/kidney_{index:03}.nii.gz")
        for channel, array in enumerate(channels):
            save(array, tmp_path / f"apart/images{part}/kidney_{index:03}_{channel:04}.nii.gz")
    (tmp_path / "apart/dataset.json").write_text(json.dumps({"labels": {"background": 0, "left": 1, "right": 2}}))
    job, whole = ctl.train(job_for(tmp_path / "apart")), ctl.train(job_for(tmp_path / "whole"))
    assert (job["train_samples"], job["spec"]["model"]["in_channels"]) == (4, 2)
    assert ctl.losses(job["id"]) == ctl.losses(whole["id"])

    ctl("predict", job["id"], "whole/imagesTs", "-o", "expected")
    ctl("predict", job["id"], "apart/imagesTs", "-o", "masks")
    client = traind.Client(state_dir=ctl.state)
    assert len(client.predict(job["id"], tmp_path / "apart/imagesTs", output=tmp_path / "python").predictions) == 1
    for folder in ("masks", "python"):
        assert os.listdir(tmp_path / folder) == ["kidney_004.nii.gz"]
        assert np.array_equal(*(in_space(tmp_path / name / "kidney_004.nii.gz") for name in (folder, "expected")))
    lone = ctl("predict", job["id"], "apart/imagesTs/kidney_004_0001.nii.gz", "-o", "lone", status=2)
    assert "has 1 channels, and the model takes 2" in lone.stderr
