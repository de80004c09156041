"""What x.npy and y.npy mean, and what a job that trained on them can be asked."""

import numpy as np
import pytest
from PIL import Image

import graphs
from sample_data import write_image_folder

X = np.random.default_rng(0).normal(size=(24, 3, 8, 8)).astype(np.float32)
CLASSES = np.arange(24) % 3
AGES = np.arange(18, 90, 3)


def job_for(folder, y, x=X, model=None, **fields):
    folder.mkdir()
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    data = {"format": "npy", "train": str(folder), "validation": str(folder)}
    return {"model": model or {"name": "resnet18"}, "data": data, "batch": 8, "epochs": 1} | fields


def loss_and_outputs(ctl, job):
    spec = ctl.json("plan", job)["spec"]
    return spec["loss"]["name"], spec["model"]["num_classes"]


def test_classes_are_the_same_as_integers_floats_or_one_hot_rows(ctl, tmp_path):
    model = graphs.save(graphs.classifier(), tmp_path / "model.onnx")
    jobs = [
        job_for(tmp_path / "integers", CLASSES, model=model),
        job_for(tmp_path / "floats", CLASSES.astype(float), model=model),
        job_for(tmp_path / "rows", np.eye(3)[CLASSES], model=model, loss={"name": "cross_entropy"}),
    ]
    expected, *others = [ctl.losses(ctl.train(job)["id"]) for job in jobs]
    assert others == [expected, expected]


@pytest.mark.parametrize("y", [CLASSES.astype(float), np.eye(3, dtype=np.float32)[CLASSES]])
def test_whole_floats_could_be_classes_or_values(ctl, tmp_path, y):
    job = job_for(tmp_path / "set", y)
    assert all(word in ctl.refusal("plan", job) for word in ("loss.name", "cross_entropy", "mse"))
    assert loss_and_outputs(ctl, job | {"loss": {"name": "cross_entropy"}}) == ("cross_entropy", 3)
    assert loss_and_outputs(ctl, job | {"loss": {"name": "mse"}}) == ("mse", y[0].size)


def test_a_few_whole_floats_could_be_classes_however_far_apart(ctl, tmp_path):
    job = job_for(tmp_path / "set", np.float32([3, 8] * 12))
    assert "loss.name" in ctl.refusal("plan", job)
    assert loss_and_outputs(ctl, job | {"loss": {"name": "cross_entropy"}}) == ("cross_entropy", 9)


def test_sparse_integers_could_be_values_or_classes(ctl, tmp_path):
    job = job_for(tmp_path / "set", AGES)
    assert all(word in ctl.refusal("plan", job) for word in ("mse", "model.num_classes to 88"))
    assert loss_and_outputs(ctl, job | {"model": {"name": "resnet18", "num_classes": 88}}) == ("cross_entropy", 88)


def test_integers_that_start_far_from_zero_could_be_values_however_few_are_missing(ctl, tmp_path):
    ages = np.tile(np.arange(6, 90), 2)
    assert "model.num_classes to 90" in ctl.refusal("plan", job_for(tmp_path / "set", ages, X[ages % 24]))


def test_any_integers_are_targets_for_mse(ctl, tmp_path):
    model = graphs.save(graphs.perceptron(), tmp_path / "model.onnx")
    y = np.stack([AGES, -AGES], 1)
    integers = job_for(tmp_path / "integers", y, X[:, 0, 0, :5].copy(), model, loss={"name": "mse"})
    floats = job_for(tmp_path / "floats", y.astype(float), X[:, 0, 0, :5].copy(), model)
    assert ctl.losses(ctl.train(integers)["id"]) == ctl.losses(ctl.train(floats)["id"])


@pytest.mark.parametrize(
    ("y", "expected"),
    [(CLASSES + 1, ("cross_entropy", 4)), (AGES.astype(float), ("mse", 1)), (CLASSES + 0.5, ("mse", 1))],
)
def test_what_has_one_reading_needs_no_field(ctl, tmp_path, y, expected):
    assert loss_and_outputs(ctl, job_for(tmp_path / "set", y)) == expected


def test_channels_may_be_last_once_the_job_says_so(ctl, tmp_path):
    last = np.ascontiguousarray(np.moveaxis(X, 1, -1))
    assert "model.in_channels to 3 or to 8" in ctl.refusal("plan", job_for(tmp_path / "open", CLASSES, last))
    model = graphs.save(graphs.classifier(), tmp_path / "model.onnx")
    jobs = [ctl.train(job_for(tmp_path / name, CLASSES, x, model)) for name, x in (("first", X), ("last", last))]
    assert ctl.losses(jobs[0]["id"]) == ctl.losses(jobs[1]["id"])
    answers = [ctl.json("predict", jobs[1]["id"], f"{name}/x.npy")["predictions"] for name in ("first", "last")]
    assert [one["probabilities"] for one in answers[0]] == [one["probabilities"] for one in answers[1]]


@pytest.mark.parametrize(("value", "dtype"), [(255, np.uint8), (1000, np.float32)])
def test_image_masks_keep_their_values_and_empty_ones_do_not_score(ctl, tmp_path, value, dtype):
    x = X[:, :1].copy()
    x[::2] = -3
    labels = (x[:, 0] > 0).astype(dtype) * dtype(value)
    model = graphs.save(graphs.segmenter(), tmp_path / "model.onnx")
    fields = {"epochs": 5, "optimizer": {"lr": 0.05}, "validation": {"every_epochs": 5}}
    job = ctl.train(job_for(tmp_path / "set", labels, x, model, **fields))
    ctl("predict", job["id"], "set/x.npy", "-o", "masks")
    masks = np.load(tmp_path / "masks/x.npy")
    assert set(np.unique(masks)) == {0, value}
    both, sizes = ((masks > 0) & (labels > 0)).sum((1, 2)), (masks > 0).sum((1, 2)) + (labels > 0).sum((1, 2))
    assert (sizes == 0).any()
    assert job["validation"]["dice"] == pytest.approx(np.mean(2 * both[sizes > 0] / sizes[sizes > 0]))


def test_a_job_takes_only_inputs_that_it_can_prepare_as_in_training(ctl, tmp_path):
    model = graphs.save(graphs.classifier(), tmp_path / "model.onnx")
    data = {"train": write_image_folder(tmp_path / "photos", 12)}
    photos = ctl.train({"model": model, "data": data, "size": 8, "batch": 4, "epochs": 1})
    np.save(tmp_path / "pixels.npy", np.zeros((3, 8, 8), np.uint8))
    assert "normalised" in ctl("predict", photos["id"], "pixels.npy", status=2).stderr

    tuned = job_for(tmp_path / "set", CLASSES, model=model | {"weights": f"job://{photos['id']}"})
    Image.new("RGB", (8, 8)).save(tmp_path / "photo.jpg")
    job_id = ctl.train(tuned)["id"]
    ctl("export", job_id, "-o", "tuned.safetensors")
    served = {"model": model | {"weights": "tuned.safetensors"}, "data": {"format": "synthetic"}, "max_steps": 0}
    for each in (job_id, ctl.train(served)["id"]):
        assert "trained on arrays" in ctl("predict", each, "photo.jpg", status=2).stderr
        assert len(ctl.json("predict", each, "set/x.npy")["predictions"]) == 24
    untouched = ctl.train(tuned | {"max_steps": 0})
    answers = [ctl.json("predict", job["id"], "photo.jpg")["predictions"][0] for job in (photos, untouched)]
    assert answers[0]["probabilities"] == answers[1]["probabilities"]
