"""predict --embeddings."""

import csv
import io
import json

import numpy as np
import pytest
from safetensors.numpy import load

import graphs
import traind
from graphs import node
from harness import Daemon, light_job, tiny_job
from sample_data import write_npy
from test_rest import run


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("embeddings")) as daemon:
        daemon.token = (daemon.ctl.state / "token").read_text().strip()
        yield daemon


def embeddings_in(answer):
    return np.array([one["embedding"] for one in answer["predictions"]])


def imported_job(ctl, model):
    folder = ctl.folder / "rows"
    folder.mkdir(exist_ok=True)
    np.save(folder / "x.npy", x := np.random.default_rng(0).normal(size=(7, 5)).astype(np.float32))
    np.save(folder / "y.npy", np.arange(7) % 2)
    job = {"model": graphs.save(model, ctl.folder / "net.onnx"), "data": {"train": "rows"}, "batch": 3, "epochs": 1}
    return ctl.train(job)["id"], x


def test_a_built_in_head_turns_the_embeddings_into_the_probabilities(daemon):
    ctl, data = daemon.ctl, {"train": write_npy(daemon.ctl.folder / "images", 6)}
    job_id = ctl.train(tiny_job(data=data))["id"]
    answer, weights = ctl.json("predict", job_id, "images/x.npy", "--embeddings"), load(ctl.weights(job_id))
    scores = np.exp(embeddings_in(answer) @ weights["fc.weight"].T + weights["fc.bias"])
    probabilities = [one["probabilities"] for one in answer["predictions"]]
    np.testing.assert_allclose(probabilities, scores / scores.sum(1, keepdims=True), atol=1e-5)


def test_every_interface_gives_what_an_imported_head_sees(daemon):
    ctl = daemon.ctl
    job_id, x = imported_job(ctl, graphs.perceptron())
    weights = load(ctl.weights(job_id))
    expected = pytest.approx(np.tanh(x @ weights["0.weight"].T + weights["0.bias"]), abs=1e-5)
    assert embeddings_in(ctl.json("predict", job_id, "rows/x.npy", "--embeddings")) == expected
    assert embeddings_in(ctl.json("predict", job_id, "rows/x.npy")).size == 0
    table = ctl("predict", job_id, "rows/x.npy", "--embeddings").stdout
    assert np.float32([line.split()[3:] for line in table.splitlines()]) == expected

    url = f"http://{daemon.http}/v1/jobs/{job_id}:predict?embeddings=true"
    reply = run(daemon, "curl", "-sH", f"Authorization: Bearer {daemon.token}", "-F", "file=@rows/x.npy", url)
    assert embeddings_in(json.loads(reply)) == expected

    (ctl.folder / "empty.npy").touch()
    paths, written = [ctl.folder / "empty.npy", ctl.folder / "rows/x.npy"], ctl.folder / "found.csv"
    found = traind.Client(state_dir=ctl.state).predict(job_id, paths, embeddings=True, csv=written).predictions
    assert np.array([one.embedding for one in found if not one.error]) == expected
    for text in (written.read_text(), ctl("predict", job_id, *paths, "--embeddings", "--csv", status=2).stdout):
        header, damaged, *rows = csv.reader(io.StringIO(text))
        assert header == ["path", "index", "label", "0", "1", *(f"embedding_{at}" for at in range(16)), "error"]
        assert (damaged[2:-1], bool(damaged[-1])) == ([""] * 19, True)
        assert np.float32([row[5:-1] for row in rows]) == expected

    assert "cannot be averaged" in ctl.refusal("predict", f"{job_id},{job_id}", "rows/x.npy", "--embeddings")


def test_models_without_one_vector_for_a_sample_are_refused(daemon):
    ctl = daemon.ctl
    nameless = graphs.model_of([node("MatMul", "x w", "y")], {"w": (5, 2)}, ("batch", 5), ("batch", 2))
    job_id, _ = imported_job(ctl, nameless)
    assert "the head of net.onnx cannot be told" in ctl.refusal("predict", job_id, "rows/x.npy", "--embeddings")
    segmenter = ctl.train(light_job())["id"]
    assert "its task is segment" in ctl.refusal("predict", segmenter, "rows/x.npy", "-o", "masks", "--embeddings")
