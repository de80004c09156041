"""Scans in NIfTI, NRRD and MetaImage files, which nibabel, pynrrd and SimpleITK write and whose masks they read."""

import json
import os

import nibabel
import nrrd
import numpy as np
import pytest
import safetensors.numpy

import traind

# Tilted, with the axes out of order and steps that no float holds exactly. NRRD and MetaImage count in LPS.
DIRECTIONS = np.array([[0, -0.96, 0.28], [1, 0, 0], [0, 0.28, 0.96]])
SPACING, ORIGIN = np.array([0.7, 1.1, 2.3]), np.array([-9.5, 4.1, 11])
TO_RAS = np.diag([-1, -1, 1])
SHAPE = (12, 10, 8)


def case(seed):
    """A CT and a PET scan, as one array whose last axis is the channel, and their labels."""
    labels = np.zeros(SHAPE, np.uint8)
    labels[1:5, 1:6, 2:7], labels[7:11, 3:8, 1:5] = 1, 2
    noise = np.random.default_rng(seed).normal(0, 20, (*SHAPE, 2))
    return (noise + np.array([[-300, 50], [100, 900], [250, 500]])[labels]).astype(np.int16), labels


def save_nifti(array, path):
    affine = nibabel.affines.from_matvec(TO_RAS @ DIRECTIONS * SPACING, TO_RAS @ ORIGIN)
    nibabel.save(nibabel.Nifti1Image(array, affine), path)


def save_nrrd(array, path, space="LPS", **fields):
    signs = TO_RAS if space == "RAS" else np.eye(3)
    steps = (signs @ DIRECTIONS * SPACING).T
    if array.ndim == 4:
        array, steps = np.moveaxis(array, -1, 0), np.vstack([np.full(3, np.nan), steps])
    nrrd.write(str(path), array, {"space": space, "space directions": steps, "space origin": signs @ ORIGIN} | fields)


def write_set(folder, save, ending, save_labels=None, labels_ending=None):
    for kind in ("imagesTr", "labelsTr"):
        (folder / kind).mkdir(parents=True)
    for index in range(3):
        image, labels = case(index)
        save(image, folder / f"imagesTr/{index}{ending}")
        (save_labels or save)(labels, folder / f"labelsTr/{index}{labels_ending or ending}")
    return folder


def job_for(folder, epochs=2, **data):
    return {
        "model": {"name": "unet3d", "filters": [4, 8]},
        "data": {"train": str(folder), "validation": str(folder), "spacing": [1, 1, 2]} | data,
        "size": 8,
        "epochs": epochs,
        "optimizer": {"lr": 0.03},
        "validation": {"every_epochs": epochs},
    }


def weights_of(ctl, job):
    return tuple(
        (name, tensor.tobytes()) for name, tensor in sorted(safetensors.numpy.load(ctl.weights(job["id"])).items())
    )


def test_nrrd_gives_the_weights_and_the_masks_that_nifti_gives(daemon, tmp_path):
    ctl = daemon.ctl
    names = {"Segment0_Name": "liver", "Segment0_LabelValue": 1, "Segment1_Name": "cyst", "Segment1_LabelValue": 2}
    sets = [
        write_set(tmp_path / "nifti", save_nifti, ".nii.gz"),
        write_set(tmp_path / "slicer", save_nrrd, ".nrrd", lambda *file: save_nrrd(*file, **names), ".seg.nrrd"),
        write_set(tmp_path / "detached", lambda array, path: save_nrrd(array.astype(">f4"), path, "RAS"), ".nhdr"),
    ]
    jobs = [ctl.train(job_for(folder, epochs=6)) for folder in sets]
    assert len({weights_of(ctl, job) for job in jobs}) == 1
    assert len({job["validation"]["loss"] for job in jobs}) == 1

    (scans := tmp_path / "scans").mkdir()
    image, labels = case(9)
    save_nifti(image, scans / "a.nii")
    save_nrrd(image, scans / "a.nrrd", PatientName="Doe")
    save_nrrd(labels, scans / "a.seg.nrrd")
    for channel in range(2):
        save_nrrd(image[..., channel], scans / f"b_{channel:04}.nrrd", "RAS", encoding="raw")
    ctl("predict", jobs[0]["id"], scans, "-o", "masks")
    traind.Client(state_dir=ctl.state).predict(jobs[0]["id"], scans, output=tmp_path / "python")
    expected = np.asarray(nibabel.load(tmp_path / "masks/a.nii").dataobj)
    assert len(np.unique(expected)) > 1
    for folder in ("masks", "python"):
        assert sorted(os.listdir(tmp_path / folder)) == ["a.nii", "a.nrrd", "b.nrrd"]
        for name, source in (("a.nrrd", "a.nrrd"), ("b.nrrd", "b_0000.nrrd")):
            (mask, header), scan = nrrd.read(str(tmp_path / folder / name)), nrrd.read_header(str(scans / source))
            assert np.array_equal(mask, expected)
            assert np.array_equal(header["space directions"], scan["space directions"][-3:])
            assert np.array_equal(header["space origin"], scan["space origin"])
            assert (header["encoding"], "PatientName" in header) == (scan["encoding"], False)
    refused = ctl("predict", jobs[0]["id"], "detached/imagesTr/0.nhdr", "-o", "refused", status=2)
    assert "keeps its voxels in another file; save it as one .nrrd file" in refused.stderr


def test_each_channel_keeps_its_normalisation_in_prediction_and_in_fine_tuning(daemon, tmp_path):
    ctl = daemon.ctl
    folder = write_set(tmp_path / "set", save_nifti, ".nii")
    keys = {"normalization": ["fixed", "case"], "clip": [-200, 200, 0, 1], "mean": [10, 0], "std": [150, 1]}
    job = ctl.train(job_for(folder, epochs=6, **keys))

    def mask_of(factors):
        save_nifti(case(9)[0] * np.array(factors, np.int16), tmp_path / "scan.nii")
        ctl("predict", job["id"], "scan.nii", "-o", name := f"masks{factors[0]}{factors[1]}")
        return np.asarray(nibabel.load(tmp_path / name / "scan.nii").dataobj)

    plain = mask_of([1, 1])
    assert np.array_equal(mask_of([1, 8]), plain)
    assert not np.array_equal(mask_of([8, 1]), plain)

    def inherited(**data):
        tuned = job_for(folder, **data)
        tuned["model"]["weights"] = f"job://{job['id']}"
        found = ctl.json("plan", tuned)["spec"]["data"]
        return {key: found[key] for key in keys if found.get(key)}

    assert inherited() == keys
    assert inherited(normalization=["case"]) == {"normalization": ["case"]}
    assert "needs data.mean and data.std" in ctl.refusal("plan", job_for(folder, normalization=["fixed"]))


def test_regions_are_trained_once_the_job_names_its_classes(ctl, tmp_path):
    folder = write_set(tmp_path / "set", save_nifti, ".nii")
    (folder / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "whole": [1, 2], "core": 2}}))
    assert 'regions, such as "whole"' in ctl.refusal("plan", job_for(folder))
    plan = ctl.json("plan", job_for(folder, labels={"background": 0, "whole": [1, 2]}))
    assert plan["spec"]["model"]["num_classes"] == 2


@pytest.mark.slow
def test_every_format_that_simpleitk_writes_gives_the_same_weights_and_masks(daemon, tmp_path):
    import SimpleITK as sitk

    def save(array, path, compressed=True):
        image = sitk.GetImageFromArray(np.swapaxes(array, 0, 2), isVector=array.ndim == 4)
        image.SetSpacing(SPACING)
        image.SetOrigin(ORIGIN)
        image.SetDirection(DIRECTIONS.flatten())
        sitk.WriteImage(image, path, compressed)

    ctl = daemon.ctl
    endings = (".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd")
    jobs = [ctl.train(job_for(write_set(tmp_path / ending[1:], save, ending), epochs=6)) for ending in endings]
    jobs.append(ctl.train(job_for(write_set(tmp_path / "nibabel", save_nifti, ".nii"), epochs=6)))
    assert len({weights_of(ctl, job) for job in jobs}) == 1

    (scans := tmp_path / "scans").mkdir()
    for ending in (".nii", ".nrrd", ".mha"):
        for compressed in (False, True):
            save(case(9)[0], scans / f"{compressed}{ending}", compressed)
    ctl("predict", jobs[0]["id"], scans, "-o", "masks")
    expected = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "masks/False.nii"))
    assert len(np.unique(expected)) > 1
    for path in scans.iterdir():
        mask, scan = sitk.ReadImage(tmp_path / "masks" / path.name), sitk.ReadImage(path)
        assert np.array_equal(sitk.GetArrayFromImage(mask), expected)
        for place in (sitk.Image.GetSpacing, sitk.Image.GetOrigin, sitk.Image.GetDirection):
            assert place(mask) == pytest.approx(place(scan), abs=1e-12)
