"""Jobs that train the user's own graph. ONNX Runtime judges what they predict and export."""

import os
import re
import shutil
from itertools import pairwise

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load

from graphs import classifier, model_of, node, perceptron, save, segmenter, weights_in
from harness import Daemon, phased_job, tiny_job
from sample_data import write_image_folder, write_npy


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("graphs")) as daemon:
        yield daemon.ctl


def arrays(folder, x, y):
    folder.mkdir()
    np.save(folder / "x.npy", x.astype(np.float32))
    np.save(folder / "y.npy", y)
    return {"format": "npy", "train": str(folder), "validation": str(folder)}


def in_onnx_runtime(ctl, job_id, data):
    path = ctl.folder / "trained.onnx"
    ctl("export", job_id, "-o", path)
    return onnxruntime.InferenceSession(path).run(None, {"x": np.load(f"{data['train']}/x.npy")})[0]


def test_a_classifier_learns_and_goes_back_into_its_graph(ctl):
    folder = ctl.folder / "external"
    model = save(classifier(), folder / "net.onnx", save_as_external_data=True, size_threshold=100)
    start = weights_in(model["onnx"])
    data = {"format": "npy", "train": write_npy(ctl.folder / "a", 48), "validation": write_npy(ctl.folder / "b", 7, 1)}
    job = {"model": model, "data": data, "batch": 8, "epochs": 6, "optimizer": {"lr": 0.03, "ema": 0.5}}
    job_id = ctl.submit(job)
    shutil.rmtree(folder)  # The job has its own copy.
    assert ctl.json("wait", job_id)["validation"]["top1"] == 1
    assert ctl.json("evaluate", job_id, "b")["samples"] == 7
    assert {kernel["layer"] for kernel in ctl.json("profile", job_id)["kernels"]} >= {"conv", "fc"}

    logits = np.exp(in_onnx_runtime(ctl, job_id, data))
    ours = [one["probabilities"] for one in ctl.json("predict", job_id, "a/x.npy")["predictions"]]
    np.testing.assert_allclose(ours, logits / logits.sum(1, keepdims=True), atol=1e-5)
    saved, exported = load(ctl.weights(job_id)), weights_in(ctl.folder / "trained.onnx")
    assert set(saved) == set(exported) | {"bn.num_batches_tracked"} >= set(start) - {"rate", "trains"}
    for name, tensor in exported.items():
        assert np.array_equal(tensor, saved[name]), name
        assert not np.array_equal(tensor, start[name]), name


def test_sizes_follow_the_phases_and_a_budget_changes_no_bit(ctl):
    model = save(classifier(), ctl.folder / "phases.onnx")
    phases = [{"epochs": 1, "size": 16}, {"epochs": 1, "size": 96, "batch": 6}]
    job = phased_job(phases, model=model, data={"train": write_image_folder(ctl.folder / "photos", 30)})
    free, least = ctl.train(job), ctl.train(job | {"memory": {"budget": "min"}})
    assert ctl.weights(free["id"]) == ctl.weights(least["id"])
    assert ctl.json("predict", free["id"], "photos/red/2.jpg")["classes"] == ["blue", "green", "red"]

    tuned = model | {"weights": f"job://{free['id']}", "freeze": ["conv"], "freeze_norm": True}
    before, after = (load(ctl.weights(each["id"])) for each in (free, ctl.train(job | {"model": tuned})))
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {"fc.weight", "fc.bias"}


def test_rows_of_features_are_fitted_with_mse(ctl):
    x = np.random.default_rng(0).normal(size=(64, 5))
    data = arrays(ctl.folder / "rows", x, x[:, :2].astype(np.float32) / 2)
    model = save(perceptron(), ctl.folder / "mlp.onnx")
    job = ctl.train({"model": model, "data": data, "epochs": 40, "optimizer": {"lr": 0.02}})
    assert job["validation"]["loss"] < 0.01
    ours = [one["values"] for one in ctl.json("predict", job["id"], "rows/x.npy")["predictions"]]
    np.testing.assert_allclose(ours, in_onnx_runtime(ctl, job["id"], data), atol=1e-5)


def test_each_pixel_of_an_image_is_labelled(ctl):
    x = np.random.default_rng(0).normal(size=(9, 1, 8, 12))
    data = arrays(ctl.folder / "pixels", x, (x[:, 0] > 0).astype(np.uint8))
    model = save(segmenter(), ctl.folder / "unet.onnx")
    job = ctl.train({"model": model, "data": data, "batch": 4, "epochs": 30, "optimizer": {"lr": 0.05}})
    assert job["spec"]["loss"]["name"] == "dice_ce"
    assert job["validation"]["dice"] > 0.9
    assert "-o" in ctl.refusal("predict", job["id"], "pixels/x.npy")
    ctl("predict", job["id"], "pixels/x.npy", "-o", "masks")
    assert np.array_equal(np.load(ctl.folder / "masks/x.npy"), in_onnx_runtime(ctl, job["id"], data).argmax(1))


def test_operators_that_are_newer_than_onnxs_test_data_match_onnx_runtime(ctl):
    nodes = [
        node("GroupNormalization", "x scale shift", "a", num_groups=2),
        node("Gelu", "a", "b", approximate="tanh"),
        node("Mish", "b", "c"),
        node("Gelu", "c", "d"),
        node("Flatten", "d", "y"),
    ]
    graph = model_of(nodes, {"scale": (2,), "shift": (2,)}, ("batch", 4, 3), ("batch", 12), opset=20)
    random = np.random.default_rng(0)
    data = arrays(ctl.folder / "signals", random.normal(size=(32, 4, 3)), random.normal(size=(32, 12)))
    job_id = ctl.train({"model": save(graph, ctl.folder / "newer.onnx"), "data": data, "epochs": 1})["id"]
    ours = [one["values"] for one in ctl.json("predict", job_id, "signals/x.npy")["predictions"]]
    np.testing.assert_allclose(ours, in_onnx_runtime(ctl, job_id, data), atol=1e-5)


def test_a_fixed_batch_and_size_are_the_defaults_and_must_match(ctl):
    job = {"model": save(classifier((4, 3, 12, 12)), ctl.folder / "fixed.onnx"), "epochs": 1}
    job["data"] = {"format": "synthetic", "samples": 14, "validation_fraction": 0.3}
    trained = ctl.train(job)
    assert [trained["spec"][field] for field in ("batch", "size")] == [4, 12]
    np.save(ctl.folder / "one.npy", np.zeros((3, 12, 12), np.float32))
    assert len(ctl.json("predict", trained["id"], "one.npy")["predictions"]) == 1
    assert ctl.json("plan", job | {"batch": 8, "micro_batch": 4})["total_steps"] == 1
    for field in ("batch", "size"):
        assert re.search(rf"\[4, 3, 12, 12\].*set {field}.*dynamic_axes", ctl.refusal("submit", job | {field: 2}))


def relus(count):
    names = ["x", *map(str, range(count - 1)), "y"]
    return [node("Relu", source, target) for source, target in pairwise(names)]


def rows_model(nodes, **options):
    return model_of(nodes, {"w": (5,)}, ("batch", 5), ("batch", 5), **options).SerializeToString()


BAD_FILES = {
    "truncated": (lambda: classifier().SerializeToString()[:900], "truncated"),
    "empty": (bytes, "not an ONNX model"),
    "pickled": (lambda: b"PK\3\4" + bytes(100), "not an ONNX model"),
    "cyclic": (lambda: rows_model([node("Add", "x b", "a"), node("Mul", "a w", "b"), node("Relu", "b", "y")]), "cycle"),
    "dangling": (lambda: rows_model([node("Add", "x missing", "y")]), '"missing", which nothing in it makes'),
    "huge": (lambda: rows_model(relus(100_001)), "100001 nodes, and the limit is 100000"),
    "old": (lambda: rows_model(relus(1), opset=11), "opset 11.*opset_version"),
    "untrainable": (lambda: rows_model(relus(1)), "nothing to train|no parameters"),
    "unsupported": (
        lambda: rows_model([node("Tan", "x", "a"), node("Hardmax", "a", "b"), node("Tan", "b", "y")]),
        r'Hardmax \(node "b"\); Tan \(nodes "a", "y"\)',
    ),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_a_bad_file_is_refused_with_its_cause(ctl, fault):
    contents, cause = BAD_FILES[fault]
    (ctl.folder / "bad.onnx").write_bytes(contents())
    jobs = set(ctl.state.glob("jobs/*"))
    assert re.search(cause, ctl.refusal("submit", {"model": {"onnx": "bad.onnx"}, "data": {"format": "synthetic"}}))
    assert set(ctl.state.glob("jobs/*")) == jobs


def test_files_past_the_limit_or_the_data_roots_are_refused(ctl, tmp_path):
    path = ctl.folder / "reaching/net.onnx"
    job = tiny_job(model=save(classifier(), path, save_as_external_data=True, size_threshold=100, location="data"))
    shutil.move(path.with_name("data"), tmp_path)
    path.with_name("data").symlink_to(tmp_path / "data")
    assert "data root" in ctl.refusal("submit", job)
    os.truncate(path, 3 << 30)
    assert "at most 2 GiB" in ctl.refusal("submit", job)
    path.unlink()
    assert "there is no upload://" in ctl.refusal("submit", tiny_job(model={"onnx": "upload://../../token"}))


def test_fields_that_contradict_the_graph_are_refused(ctl):
    model = save(classifier(), ctl.folder / "three.onnx")
    for fields, cause in (
        ({"name": "resnet18"}, "only one"),
        ({"num_classes": 5}, "3 outputs"),
        ({"drop_rate": 0.1}, "drop_rate"),
    ):
        assert cause in ctl.refusal("submit", tiny_job(model=model | fields))
