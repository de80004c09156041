"""The 3D U-Net from folders of volumes to masks. nibabel and numpy write the inputs and read the results."""

import json

import nibabel
import numpy as np
import pytest

from harness import SHARED, Daemon, state_of

# KiTS19's orientation: the thick slices lie along the first axis.
AFFINE = np.array([[0, 0, -1, 30], [0, -1, 0, -12.5], [-2, 0, 0, 7], [0, 0, 0, 1]])
PREPROCESSING = {"spacing": [1.6, 1.2, 1.2], "clip": [-79, 304], "mean": [101], "std": [76.9]}


def phantom(seed):
    """A noisy CT of an organ with a brighter tumour, and its labels. Some are smaller than a patch."""
    random = np.random.default_rng(seed)
    shape = random.integers((6, 14, 14), (11, 22, 22))
    millimetres = (np.indices(shape).T - shape / 2 + random.uniform(-1, 1, 3)).T * np.reshape([2, 1, 1], (3, 1, 1, 1))
    labels = (np.linalg.norm(millimetres, axis=0) < 6.5) * (1 + (millimetres[1] > 0)).astype(np.uint8)
    return (np.array([-500, 100, 280])[labels] + random.normal(0, 10, shape)).astype(np.int16), labels


def save(array, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array, AFFINE), path)
    return path


def write_kits(folder, labelled, unlabelled=0):
    for index in range(labelled + unlabelled):
        image, labels = phantom(index)
        save(image, folder / f"case_{index:05}/imaging.nii.gz")
        if index < labelled:
            save(labels, folder / f"case_{index:05}/segmentation.nii.gz")
    return str(folder)


def volume_job(train, epochs=1, **data):
    return {
        "model": {"name": "unet3d", "filters": [8, 8]},
        "data": {"format": "volumes", "train": str(train)} | data,
        "size": 12,
        "epochs": epochs,
        "optimizer": {"lr": 0.03},
        "validation": {"every_epochs": epochs},
    }


def dice(predicted, labels):
    pairs = [(predicted == label, labels == label) for label in (1, 2)]
    return np.mean([2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in pairs])


def read_mask(mask_path, source_path):
    mask, source = nibabel.load(mask_path), nibabel.load(source_path)
    assert mask.shape == source.shape
    assert np.array_equal(mask.get_sform(), source.get_sform())
    assert np.array_equal(mask.get_qform(), source.get_qform())
    return np.asarray(mask.dataobj)


@pytest.fixture(scope="module")
def kits(tmp_path_factory):
    """A daemon's client, and its job that has learnt the phantoms."""
    folder = tmp_path_factory.mktemp("kits")
    train = write_kits(folder / "kits", labelled=8, unlabelled=2)
    job = volume_job(train, epochs=20, validation_list=["00006", "case_00007"], **PREPROCESSING)
    with Daemon(folder) as daemon:
        yield daemon.ctl, daemon.ctl.train(job)


def test_learns_a_kits_folder_and_counts_its_cases(kits):
    ctl, job = kits
    assert (job["step"], job["validation"]["samples"]) == (60, 2)
    assert job["validation"]["dice"] > 0.85
    assert any("left out 2 of 10 cases" in warning for warning in job["warnings"])
    assert "found 8 cases: 6 for training, 2 for validation" in ctl("logs", job["id"]).stdout


def test_masks_are_named_and_placed_like_their_sources(kits):
    ctl, job = kits
    cases = {"scan.nii.gz": phantom(100), "other scan.nii": phantom(101)}
    sources = [save(image, ctl.folder / "new" / name) for name, (image, _) in cases.items()]
    ctl("predict", job["id"], *sources, "-o", ctl.folder / "masks")
    for source, (_, labels) in zip(sources, cases.values(), strict=True):
        assert dice(read_mask(ctl.folder / "masks" / source.name, source), labels) > 0.85


def test_evaluating_the_held_out_cases_repeats_the_validation(kits):
    ctl, job = kits
    for index in (6, 7):
        for kind, array in zip(("imagesTr", "labelsTr"), phantom(index), strict=True):
            save(array.astype(">f4"), ctl.folder / "held" / kind / f"{index}.nii")
    result = ctl.json("evaluate", job["id"], ctl.folder / "held")
    assert result["samples"] == 2
    assert (result["dice"], result["loss"]) == pytest.approx((job["validation"]["dice"], job["validation"]["loss"]))


def test_dice_on_mlperf_arrays_is_that_of_their_masks(ctl, tmp_path):
    (tmp_path / "arrays").mkdir()
    for index in range(5):
        image, labels = phantom(index)
        np.save(tmp_path / f"arrays/case_{index:05}_x.npy", image[None].astype(np.float32) / 300)
        np.save(tmp_path / f"arrays/case_{index:05}_y.npy", labels[None])
    job = ctl.train(volume_job(tmp_path / "arrays", epochs=3, validation_list=["00004"]))
    ctl("predict", job["id"], tmp_path / "arrays/case_00004_x.npy", "-o", tmp_path / "masks")
    assert 0 < job["validation"]["dice"] == pytest.approx(dice(np.load(tmp_path / "masks/case_00004_x.npy"), labels))


def test_bad_folders_are_refused_at_submit(ctl, tmp_path):
    job = volume_job(write_kits(tmp_path / "kits", 4))
    (tmp_path / "kits/dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "kidney"}}))
    assert "case_00000/segmentation.nii.gz has the label 2, out of the range 0 to 1" in ctl.refusal("submit", job)
    (tmp_path / "kits/dataset.json").unlink()
    assert "00009" in ctl.refusal("submit", volume_job(tmp_path / "kits", validation_list=["00009"]))
    assert "batch" in ctl.refusal("submit", job | {"batch": 4})
    (tmp_path / "kits/case_00001/segmentation.nii.gz").unlink()
    assert "case_00001 has no labels" in ctl.refusal("submit", job)
    assert ctl.jobs() == []


def test_the_largest_validation_volume_is_in_the_plan(ctl, tmp_path):
    job = volume_job(write_kits(tmp_path / "kits", 4), validation_list=["00003"])
    small = int(ctl.json("plan", job)["peak_bytes"])
    for name in ("imaging", "segmentation"):
        save(np.zeros((300, 300, 100), np.uint8), tmp_path / f"kits/case_00003/{name}.nii.gz")
    slab = 300 * 300 * 12 * 3 * 4
    assert slab * 0.9 < int(ctl.json("plan", job)["peak_bytes"]) - small < slab * 1.5


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data/volumes").exists(), reason="needs ../shared/data/volumes")
def test_segments_the_hippocampus(alone, tmp_path):
    volumes = SHARED / "data/volumes"
    job = alone.train(
        {
            "model": {"name": "unet3d", "filters": [16, 32, 64]},
            "data": {"format": "volumes", "train": str(volumes), "validation_fraction": 0.2},
            "size": 32,
            "batch": 2,
            "epochs": 20,
            "optimizer": {"name": "adamw", "lr": 0.003},
            "validation": {"every_epochs": 20},
        }
    )
    assert (state_of(job), job["validation"]["samples"]) == ("SUCCEEDED", 12)
    assert job["validation"]["dice"] >= 0.86

    source = volumes / "imagesTr/hippocampus_006.nii.gz"
    alone("predict", job["id"], source, "-o", tmp_path / "masks")
    labels = nibabel.load(volumes / "labelsTr" / source.name).get_fdata()
    assert dice(read_mask(tmp_path / "masks" / source.name, source), labels) > 0.75
