"""`predict` with several jobs, against NumPy's averages."""

import json

import numpy as np
import pytest

import graphs
import pointwise
import traind
from harness import Daemon, until
from sample_data import write_image_folder, write_npy
from test_onnx_meaning import linear
from test_rest import request

RANDOM = np.random.default_rng(0)
TARGETS = {
    "classify": (np.arange(8) % 3, "probabilities"),
    "multilabel": (RANDOM.random((8, 3)) < 0.5, "probabilities"),
    "regress": (RANDOM.normal(50, 10, (8, 3)).astype(np.float32), "values"),
}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("averaging")) as daemon:
        daemon.token = (daemon.ctl.state / "token").read_text().strip()
        yield daemon


def train(ctl, data, seed, **fields):
    head = {"fc.weight": np.random.default_rng(seed).normal(0, 1, (3, 3)).astype(np.float32)}
    model = graphs.save(linear(weights=head), ctl.folder / f"{seed}.onnx")
    return ctl.train({"model": model, "data": {"train": str(data)}, "batch": 4, "epochs": 1} | fields)["id"]


@pytest.fixture(scope="module")
def jobs(daemon):
    """Two for each task, on arrays in a folder of its name."""
    ctl, jobs = daemon.ctl, {}
    for task, (targets, _) in TARGETS.items():
        write_npy(ctl.folder / task, len(targets))
        np.save(ctl.folder / task / "y.npy", targets)
        jobs[task] = [train(ctl, task, seed, task=task) for seed in (1, 2)]
    return jobs


def numbers(answer, key="probabilities"):
    return np.array([one[key] for one in answer["predictions"]])


@pytest.mark.parametrize("task", TARGETS)
def test_rows_are_the_weighted_mean(ctl, jobs, task):
    (a, b), key = jobs[task], TARGETS[task][1]
    own = [numbers(ctl.json("predict", one, task), key) for one in (a, b)]
    answer = ctl.json("predict", f"{a},{b},{a}", task)
    mean = np.average(own, axis=0, weights=[2, 1])
    assert np.abs(own[0] - own[1]).max() > 0.1
    np.testing.assert_allclose(numbers(answer, key), mean, rtol=1e-6)
    assert (answer["step"], answer["averaged_steps"]) == (2, [2, 2])
    if task == "classify":
        assert list(numbers(answer, "label")) == [answer["classes"][index] for index in mean.argmax(1)]
    if task == "multilabel":
        expected = [[name for name, p in zip(answer["classes"], row, strict=True) if p > 0.5] for row in mean]
        assert [one["labels"] for one in answer["predictions"]] == expected


def test_every_way_to_name_jobs_gives_one_answer(daemon, ctl, jobs):
    a, b = jobs["classify"]
    expected = ctl.json("predict", f"{a},{b}", "classify")
    assert ctl.json("predict", a, f"{b}@2", "classify") == expected
    listed = traind.Client(state_dir=ctl.state).predict([a, f"{b}@latest"], ctl.folder / "classify")
    np.testing.assert_array_equal(
        np.float32([one.probabilities for one in listed.predictions]), np.float32(numbers(expected))
    )
    assert listed.averaged_steps == [2]
    assert ctl.json("predict", a, a, a, "classify")["predictions"] == ctl.json("predict", a, "classify")["predictions"]

    (ctl.folder / b).mkdir()
    assert "both a job and a path" in ctl.refusal("predict", a, b, "classify")
    assert "nosuchid" in ctl.refusal("predict", f"{a},nosuchid", "classify")
    assert "at most 32" in ctl.refusal("predict", ",".join([a] * 33), "classify")
    assert b"given twice" in request(daemon, "POST", f"/v1/jobs/{a}:predict?checkpoint=1&checkpoint=2").read()


def test_jobs_that_answer_other_questions_are_refused_by_name(ctl, jobs):
    a, values = jobs["classify"][0], jobs["regress"][0]
    assert f"tasks differ: classify in {a} and regress in {values}" in ctl.refusal("predict", a, values, "classify")
    assert "predicts none" in ctl.refusal("predict", a, "classify", "--overlay")
    photos = train(ctl, write_image_folder(ctl.folder / "photos", 12), 3, size=8)
    assert f'output 0 is "0" in {a} and "blue" in {photos}' in ctl.refusal("predict", a, photos, "classify")


def test_a_job_may_be_deleted_under_the_call(daemon, ctl, jobs):
    a, doomed = jobs["classify"][0], train(ctl, "classify", 4)
    expected = numbers(ctl.json("predict", a, doomed, a, "classify"))

    def form():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="x.npy"\r\n\r\n'
        until(lambda: list(ctl.state.glob("staging/call.*/job-2")))
        ctl("delete", doomed)
        yield (ctl.folder / "classify/x.npy").read_bytes() + b"\r\n--b--\r\n"

    path = f"/v1/jobs/{a}:predict?average_with={doomed}&average_with={a}"
    reply = request(daemon, "POST", path, form(), **{"Content-Type": "multipart/form-data; boundary=b"})
    np.testing.assert_array_equal(numbers(json.load(reply)), expected)


def resized(array, axis, length):
    """Linear, with both grids filling the same span."""
    old = array.shape[axis]
    places = (np.arange(length) + 0.5) * old / length - 0.5
    return np.apply_along_axis(lambda line: np.interp(places, np.arange(old), line), axis, array)


def softmax(values, weight, bias):
    powers = np.exp(values[..., None] * weight[:, 0] + bias)
    return powers / powers.sum(-1, keepdims=True)


def test_masks_are_averaged_on_the_inputs_own_grid(ctl):
    labels = pointwise.bands((8, 8, 8), 3) * 7
    data = pointwise.write_scans(ctl.folder / "scans", {"a": (labels, labels)})
    random = np.random.default_rng(1)
    heads = [(random.normal(0, 2, (3, 1)), random.normal(0, 1, 3)) for _ in range(2)]
    models = [pointwise.model(ctl.folder / f"head-{index}.onnx", *head, 3) for index, head in enumerate(heads)]
    coarse = {"orientation": "IRP", "spacing": [2, 1.5, 1], "mean": [1], "std": [2]}
    a = ctl.train(pointwise.job(models[0], data, size=4, **coarse))["id"]
    b = ctl.train(pointwise.job(models[1], data, size=6))["id"]

    scan = random.normal(0, 1, (15, 9, 11)).astype(np.float32)
    pointwise.save_scan(scan, ctl.folder / "new/scan.nii.gz")
    (ctl.folder / "new/broken.nii").write_text("no scan")
    first = resized(softmax((resized(scan, 0, 10) - 1) / 2, *heads[0]), 0, 15)
    second = softmax(scan, *heads[1])
    expected = (first + second).argmax(-1)
    assert min((expected != one.argmax(-1)).mean() for one in (first, second)) > 0.05
    for order in (f"{a},{b}", f"{b},{a}"):
        broken, _ = ctl.json("predict", order, "new", "-o", order, status=2)["predictions"]
        assert broken["error"].startswith(f"for job {order[:8]}: new/broken.nii")
        np.testing.assert_array_equal(pointwise.read_scan(ctl.folder / order / "scan.nii.gz"), expected * 7)
