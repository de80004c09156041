"""A job that an earlier traind paused goes on with the validation set and the preprocessing that it had."""

import os
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image

from harness import ROOT, Daemon, state_of


def pattern(index, *shape):
    """Values from 0 to 250 that no library's version changes."""
    return ((np.arange(np.prod(shape)) + 3) ** 2 * (index + 5) % 251).reshape(shape).astype(np.uint8)


def write_data(folder):
    """All of it is read otherwise by today's defaults."""
    for label, name in enumerate((b"deep", b"long", b"voil\xe0")):
        (photos := folder / "photos" / os.fsdecode(name)).mkdir(parents=True)
        for index in range(8):
            deep, long, clear = (
                pattern(index, 8, 8).astype(np.uint16) * 40,
                pattern(index, 8, 32),
                pattern(index, 8, 8, 4),
            )
            Image.fromarray((deep, long, clear)[label]).save(photos / f"{index}.png")
    turned = np.array([[0, 0, -1, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]], float)
    for index in range(6):
        image = pattern(index, 8, 9, 10)
        for kind, voxels in (("imagesTr", image), ("labelsTr", (image > 125).astype(np.uint8) * 2)):
            (folder / "volumes" / kind).mkdir(parents=True, exist_ok=True)
            nibabel.save(
                nibabel.Nifti1Image(voxels, turned if index % 3 else np.eye(4)), folder / f"volumes/{kind}/{index}.nii"
            )


@pytest.fixture
def stored(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/with-data-schema-3", tmp_path / "state")
    write_data(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def ids_of(ctl):
    return {job["spec"]["name"]: job["id"] for job in ctl.jobs()}


def validation_losses(ctl, job_id):
    return [(each["samples"], each["loss"]) for each in ctl.json("history", job_id)["validations"]]


def test_paused_jobs_end_as_their_twins_did(stored):
    written_down = {
        "photos": {"split_by": "position", "alpha": "drop", "crop_mode": "center", "pixel_range": [0, 65535]},
        "volumes": {"split_by": "position", "orientation": "stored"},
    }
    with Daemon(stored) as daemon:
        ctl, ids = daemon.ctl, ids_of(daemon.ctl)
        for kind, keys in written_down.items():
            paused, finished = ids[f"paused {kind}"], ids[f"finished {kind}"]
            ctl("resume", paused)
            job = ctl.json("wait", paused)
            assert state_of(job) == "SUCCEEDED"
            assert job["spec"]["data"] | keys == job["spec"]["data"]
            # Another build or processor rounds otherwise. Another sample or preprocessing moves a loss by over 0.001.
            np.testing.assert_allclose(ctl.losses(paused), ctl.losses(finished), atol=1e-4)
            expected = validation_losses(ctl, finished)
            np.testing.assert_allclose(validation_losses(ctl, paused), expected, atol=1e-4)
            for job_id in (paused, finished):
                assert ctl.json("evaluate", job_id)["loss"] == pytest.approx(min(expected)[1], abs=1e-4)


def test_a_finished_job_predicts_as_it_did(stored):
    with Daemon(stored) as daemon:
        job_id = ids_of(daemon.ctl)["finished photos"]
        photos = [
            shutil.copy(path, stored / f"{index}.png")
            for index, path in enumerate(sorted(Path("photos").glob("*/0.png")))
        ]
        predictions = daemon.ctl.json("predict", job_id, *photos)["predictions"]
        as_released = [0.873589635, 0.304699123, 0.350723028]
        np.testing.assert_allclose([each["probabilities"][0] for each in predictions], as_released, atol=1e-5)


def test_a_finished_segmenter_takes_voxels_in_their_stored_order(stored):
    flipped = np.diag([-1.0, 1, -1, 1])
    for name, affine in (("plain", np.eye(4)), ("flipped", flipped)):
        nibabel.save(nibabel.Nifti1Image(pattern(0, 8, 9, 10), affine), stored / f"{name}.nii")
    with Daemon(stored) as daemon:
        daemon.ctl("predict", ids_of(daemon.ctl)["finished volumes"], "plain.nii", "flipped.nii", "-o", "masks")
    plain, other = (np.asarray(nibabel.load(f"masks/{name}.nii").dataobj) for name in ("plain", "flipped"))
    assert np.array_equal(plain, other)
    assert not np.array_equal(plain, plain[::-1, :, ::-1])


def test_a_new_job_from_stored_weights_holds_out_nothing_that_they_saw(stored):
    with Daemon(stored) as daemon:
        ctl, job_id = daemon.ctl, ids_of(daemon.ctl)["finished volumes"]
        spec = ctl.json("status", job_id)["spec"]
        spec["model"]["weights"] = f"job://{job_id}"
        spec["data"] |= {"split_by": "name", "validation_fraction": 0.9}
        spec["max_steps"] = 0
        validation = ctl.train(spec)["validation"]
        assert (validation["samples"], validation["loss"]) == pytest.approx(
            min(validation_losses(ctl, job_id)), abs=1e-4
        )
