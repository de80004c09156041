"""Several labels, class weights and standardised targets, as jobs. tests/peer/test_tasks.py checks their numbers."""

import base64
import csv
import io
import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load, load_file, save_file

import traind
from graphs import node, save
from harness import Daemon
from mock_hub import MockHub, hub_environment
from sample_data import coloured_images, write_idx, write_image_folder, write_npy
from test_budgets import expect_exact_plan
from test_onnx_meaning import linear

ROWS = 16
RANDOM = np.random.default_rng(0)
TAGS = RANDOM.random((ROWS, 3)) < 0.5
VALUES = np.stack([RANDOM.normal(5000, 300, ROWS), RANDOM.normal(0, 0.01, ROWS), np.full(ROWS, 2.5)], 1).astype("f4")
NAMES = ["price", "tilt", "same"]


def write_table(path, names, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["image", *names], *([f"{index}.png", *row] for index, row in enumerate(rows))])


@pytest.fixture(scope="module")
def hub():
    with MockHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, hub):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "photos").mkdir()
    for index, pixels in enumerate(coloured_images(ROWS, 0, 20, 28)[0]):
        Image.fromarray(pixels).save(folder / f"photos/{index}.png")
    write_table(folder / "photos/values.csv", NAMES, VALUES)
    write_table(folder / "photos/tags.csv", ["sky", "sea", "sand"], TAGS.astype(int))
    write_npy(folder / "classes", ROWS)
    with Daemon(folder, env=hub_environment(folder / "hub", hub.url)) as daemon:
        yield daemon


def arrays(ctl, name, y):
    folder = ctl.folder / name
    write_npy(folder, ROWS)
    np.save(folder / "y.npy", y)
    return {"train": name, "validation": name}


def graph_job(ctl, graph, data, **fields):
    return {"model": save(graph, ctl.folder / "net.onnx"), "data": data, "batch": ROWS, "epochs": 1} | fields


def table_job(table="values", model=None, data=None, **fields):
    data = {"train": f"photos/{table}.csv", "validation_list": ["0.png", "1.png", "2.png", "3.png"]} | (data or {})
    model = {"name": "efficientnet_b0"} | (model or {})
    return {"model": model, "data": data, "size": 16, "batch": 6, "epochs": 1} | fields


def serving(model):
    return {"model": model, "data": {"format": "synthetic", "samples": 4}, "batch": 4, "max_steps": 0}


def answers(ctl, job, key, *inputs):
    return np.array([one[key] for one in ctl.json("predict", job["id"], *inputs)["predictions"]])


HELD_OUT = [f"photos/{index}.png" for index in range(4)]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float32])
def test_columns_of_0_and_1_are_several_labels(ctl, dtype):
    spec = ctl.json("plan", graph_job(ctl, linear(), arrays(ctl, dtype.__name__, TAGS.astype(dtype))))["spec"]
    assert (spec["task"], spec["loss"]["name"], spec["validation"]["metric"]) == ("multilabel", "bce", "map")


def test_rows_that_could_be_classes_need_the_task(ctl):
    job = graph_job(ctl, linear(), arrays(ctl, "one-hot", np.eye(3, dtype=int)[np.arange(ROWS) % 3]))
    assert 'set task to "classify", "multilabel" or "regress"' in ctl.refusal("plan", job)
    assert ctl.json("plan", job | {"task": "multilabel"})["spec"]["loss"]["name"] == "bce"
    classes = graph_job(ctl, linear(outputs=1), {"train": "classes"}, task="multilabel")
    assert "row 2 of" in ctl.refusal("plan", classes)


ENDINGS = {
    "a sigmoid": ([node("Sigmoid", "z", "y")], 3),
    "averaged sigmoids": ([node("Sigmoid", "z", "a"), node("Sigmoid", "z", "b"), node("Mean", "a b", "y")], 3),
    "one sigmoid": ([node("Sigmoid", "z", "y")], 1),
    "one logit": ([], 1),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_graph_gives_each_label_its_own_probability_once(ctl, ending):
    nodes, outputs = ENDINGS[ending]
    y = TAGS[:, :outputs]
    fields = {"task": "multilabel", "optimizer": {"lr": 0}}
    job = ctl.train(graph_job(ctl, linear(nodes, outputs), arrays(ctl, ending, y), **fields))
    (own,) = onnxruntime.InferenceSession(ctl.folder / "net.onnx").run(
        None, {"x": np.load(ctl.folder / "classes/x.npy")}
    )
    own = own if nodes else 1 / (1 + np.exp(-own))
    predictions = ctl.json("predict", job["id"], "classes/x.npy")["predictions"]
    np.testing.assert_allclose([one["probabilities"] for one in predictions], own, atol=1e-6)
    assert [one["labels"] for one in predictions] == [list(map(str, np.flatnonzero(row > 0.5))) for row in own]
    assert ctl.losses(job["id"])[0][1] == pytest.approx(-np.log(np.where(y, own, 1 - own)).mean(), rel=1e-5)


def test_a_final_activation_of_the_other_task_is_refused(ctl):
    sigmoid = graph_job(ctl, linear([node("Sigmoid", "z", "y")]), {"train": "classes"})
    assert 'set task to "multilabel"' in ctl.refusal("plan", sigmoid)
    for kind in ("Softmax", "LogSoftmax"):
        job = graph_job(ctl, linear([node(kind, "z", "y")]), arrays(ctl, kind, TAGS))
        assert f'ends in a {kind} (node "y")' in ctl.refusal("plan", job)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ({"class_weights": 2}, "must be a list"),
        ({"class_weights": "even"}, '"balanced"'),
        ({"class_weights": []}, "must be a list"),
        ({"class_weights": [1, 2]}, "has 2 weights, and the model has 3 classes"),
        ({"class_weights": [1, -2, 1]}, "class_weights[1] must be at least 0"),
        ({"class_weights": [1, [2], 1]}, "class_weights[1] must be a number"),
        ({"class_weights": [0, 0, 0]}, "all 0"),
        ({"class_weights": [1] * 10_001}, "the limit is 10000"),
        ({"class_weights": {"1": "2"}}, 'class_weights["1"] must be a number'),
        ({"class_weights": {"cat": 2}}, '"cat", which is no class'),
        ({"gamma": 2}, "cross_entropy does not take it"),
        ({"name": "focal", "gamma": -1}, "loss.gamma must be at least 0"),
        ({"name": "huber", "delta": 0}, "loss.delta must be"),
    ],
)
def test_a_loss_that_cannot_be_meant_is_refused(ctl, loss, expected):
    assert expected in ctl.refusal("plan", graph_job(ctl, linear(), {"train": "classes"}, loss=loss))


def test_a_class_is_weighted_by_its_name(ctl):
    job = table_job("tags", loss={"class_weights": {"sand": 3}})
    assert ctl.json("plan", job, "--set", "loss.class_weights.sky=2")["spec"]["loss"]["class_weights"] == [2, 1, 3]


@pytest.fixture(scope="module")
def regression(daemon):
    return daemon.ctl.train(table_job(**TWO_EPOCHS))


TWO_EPOCHS = {"epochs": 2, "optimizer": {"ema": 0.5}, "checkpoint": {"every_steps": 1, "keep_last": 9}}


def test_a_table_is_regressed_standardised_and_answers_in_its_own_units(ctl, regression):
    data, trained = regression["spec"]["data"], VALUES[4:].astype(float)
    np.testing.assert_allclose(data["target_mean"], trained.mean(0), rtol=1e-9)
    np.testing.assert_allclose(data["target_std"], [*trained.std(0)[:2], 1], rtol=1e-9)
    errors = answers(ctl, regression, "values", *HELD_OUT) - VALUES[:4]
    assert np.abs(errors[:, 0]).max() < 2000
    for result in (regression["best_validation"], ctl.json("evaluate", regression["id"])):
        assert result["loss"] == pytest.approx(np.mean((errors / data["target_std"]) ** 2), rel=1e-4)
        assert [one["name"] for one in result["classes"]] == NAMES
        np.testing.assert_allclose(
            [one["scores"]["mae"] for one in result["classes"]], np.abs(errors).mean(0), rtol=1e-4
        )


def test_the_exported_head_gives_the_targets_units_and_is_served_by_name(ctl, regression):
    ctl("export", regression["id"], "-o", "values.safetensors")
    served = ctl.train(serving({"name": "efficientnet_b0", "weights": "values.safetensors"}))
    assert (served["spec"]["task"], served["spec"]["data"]["target_mean"]) == ("regress", [])
    assert ctl.json("predict", served["id"], HELD_OUT[0])["classes"] == NAMES
    own, exported = (answers(ctl, job, "values", *HELD_OUT) for job in (regression, served))
    assert np.array_equal(exported, own)


@pytest.mark.parametrize("kind", ["standardised", "weighted"])
def test_a_budget_a_resume_and_the_resolved_spec_change_no_bit(ctl, regression, kind):
    job = table_job(**TWO_EPOCHS)
    if kind == "weighted":
        data = {"train": write_image_folder(ctl.folder / "uneven", 14), "validation_fraction": 0}
        job |= {"data": data, "loss": {"class_weights": "balanced"}, "micro_batch": 4}
    first = ctl.train(job) if kind == "weighted" else regression
    expected = ctl.weights(first["id"], "--checkpoint", "latest")
    for again in (first["spec"] | {"memory": {"budget": "min"}}, job | {"resume_from": f"job://{first['id']}@1"}):
        assert ctl.weights(ctl.train(again)["id"], "--checkpoint", "latest") == expected


def test_resume_from_keeps_the_task(ctl):
    first = ctl.train(graph_job(ctl, linear(), {"train": "classes"}, batch=4))
    job = graph_job(ctl, linear(), arrays(ctl, "resumed", TAGS), epochs=2, resume_from=f"job://{first['id']}")
    assert "its task is classify, and this job's is multilabel" in ctl.refusal("plan", job)


def test_resume_from_keeps_the_scale_whatever_the_data_now_gives(ctl, regression):
    job = table_job(data={"validation_list": ["9.png"]}, epochs=3, resume_from=f"job://{regression['id']}")
    assert ctl.json("plan", job)["spec"]["data"]["target_std"] == regression["spec"]["data"]["target_std"]
    job["data"]["target_std"] = [1]
    assert "its data.target_std is" in ctl.refusal("plan", job)


def test_a_kept_head_goes_on_predicting_what_it_did(ctl, regression):
    start, before = {"weights": f"job://{regression['id']}"}, answers(ctl, regression, "values", *HELD_OUT)
    kept = ctl.train(table_job(model=start, optimizer={"lr": 0}))
    assert kept["spec"]["data"]["target_mean"] == []
    assert np.array_equal(
        load(ctl.weights(kept["id"]))["classifier.bias"], load(ctl.weights(regression["id"]))["classifier.bias"]
    )

    write_table(ctl.folder / "photos/other.csv", ["new", "price"], VALUES[:, [0, 0]] * [-2, 1])
    partly = ctl.train(table_job("other", model=start, optimizer={"lr": 0}))
    after = answers(ctl, partly, "values", *HELD_OUT)
    np.testing.assert_allclose(after[:, 1], before[:, 0], rtol=1e-5)
    np.testing.assert_allclose(after[:, 0], -2 * VALUES[4:, 0].mean(), rtol=0.01)


def test_arrays_and_graphs_are_not_standardised(ctl):
    for job in (
        table_job() | {"data": arrays(ctl, "values", VALUES), "size": 8},
        table_job() | {"size": 8, "model": save(linear(), ctl.folder / "net.onnx")},
    ):
        spec = ctl.json("plan", job)["spec"]
        assert (spec["task"], spec["data"]["target_mean"], spec["data"]["target_std"]) == ("regress", [], [])


@pytest.fixture(scope="module")
def classifier(daemon, hub):
    """Its three outputs have the names of the values, and it was trained on centre crops."""
    ctl = daemon.ctl
    write_table(ctl.folder / "photos/classes.csv", ["class"], [[NAMES[index % 3]] for index in range(ROWS)])
    job = ctl.train(table_job("classes", data={"crop_mode": "center"}))
    ctl("export", job["id"], "-o", "classifier.safetensors")
    save_file(load_file(ctl.folder / "classifier.safetensors"), ctl.folder / "plain.safetensors")
    hub.add("some/net", "model.safetensors", (ctl.folder / "plain.safetensors").read_bytes())
    hub.add("some/net", "config.json", json.dumps({"crop_pct": 0.9, "crop_mode": "center"}).encode())


@pytest.mark.usefixtures("classifier")
@pytest.mark.parametrize("weights", ["classifier.safetensors", "hf://some/net"])
@pytest.mark.parametrize("table", ["values", "tags"])
def test_a_classifiers_head_and_crops_are_not_kept(ctl, weights, table):
    plan = ctl.json("plan", table_job(table, model={"weights": weights}))
    assert any("was made for another task, so it starts afresh" in warning for warning in plan["warnings"])
    data = plan["spec"]["data"]
    assert len(data["target_mean"]) == (3 if table == "values" else 0)
    assert (data["crop_mode"], data["crop_pct"], data["augment"]["crop_scale"]) == ("squash", 1, [1, 1])


def test_a_job_may_ask_for_crops(ctl):
    asked = {"crop_mode": "center", "crop_pct": 0.9, "augment": {"crop_scale": [0.5, 1]}}
    data = ctl.json("plan", table_job("tags", data=asked))["spec"]["data"]
    assert (data["crop_mode"], data["crop_pct"], data["augment"]["crop_scale"]) == ("center", 0.9, [0.5, 1])


@pytest.mark.parametrize(("table", "key"), [("tags", "probabilities"), ("values", "values")])
def test_an_exported_graph_is_served_with_its_task_and_names(ctl, table, key):
    model = save(linear([node("Sigmoid", "z", "y")]), ctl.folder / "net.onnx")
    job = ctl.train(table_job(table) | {"model": model, "size": 8})
    expected = ctl.json("predict", job["id"], *HELD_OUT)
    assert expected["predictions"][0][key]
    for name in ("tuned.onnx", "tuned.safetensors"):
        ctl("export", job["id"], "-o", name)
    assert safe_open(ctl.folder / "tuned.safetensors", "numpy").metadata()["task"] == job["spec"]["task"]
    for exported in ({"onnx": "tuned.onnx"}, model | {"weights": "tuned.safetensors"}):
        served = ctl.train(serving(exported))
        assert served["spec"]["task"] == job["spec"]["task"]
        assert ctl.json("predict", served["id"], *HELD_OUT) == expected | {"step": 0}


def evaluate(daemon, job, **request):
    return traind.Client(state_dir=daemon.ctl.state).evaluate(job["id"], thumbnails=True, **request)


def always_wrong(ctl, data, **fields):
    """A job whose model answers with a class that no sample has."""
    graph = linear(outputs=4, weights={"fc.bias": np.float32([0, 0, 0, 50])})
    return ctl.train(graph_job(ctl, graph, {"train": data, "validation": data}, max_steps=0, batch=2, **fields))


def test_a_thumbnail_shows_the_whole_upright_photo(daemon, ctl):
    upright = np.full((300, 150, 3), 255, np.uint8)
    upright[:30], upright[-30:] = (255, 0, 0), (0, 0, 255)
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a/turned.jpg", "b/turned.jpg"):
        (ctl.folder / "tall" / name).parent.mkdir(parents=True)
        Image.fromarray(np.rot90(upright)).save(ctl.folder / "tall" / name, exif=exif)
    mistake, _ = evaluate(daemon, always_wrong(ctl, "tall")).mistakes
    thumbnail = Image.open(io.BytesIO(mistake.thumbnail))
    assert (thumbnail.format, thumbnail.size) == ("JPEG", (64, 128))
    assert np.abs(np.asarray(thumbnail, float) - np.asarray(Image.fromarray(upright).resize((64, 128)))).mean() < 4
    assert not any(one.thumbnail for one in evaluate(daemon, always_wrong(ctl, "classes")).mistakes)


def test_a_thousand_thumbnails_fit_an_answer(daemon, ctl):
    result = evaluate(daemon, always_wrong(ctl, write_idx(ctl.folder / "idx", 1000)), mistakes=1000)
    assert len(result.mistakes) == 1000
    assert {Image.open(io.BytesIO(one.thumbnail)).size for one in result.mistakes} == {(128, 128)}
    assert sum(len(base64.b64encode(one.thumbnail)) + 100 for one in result.mistakes) < 3 * 2**20


def test_the_plan_holds_every_probability_that_average_precision_sorts(alone):
    model = save(linear(outputs=1000), alone.folder / "net.onnx")
    data = {"format": "synthetic", "samples": 15_000, "validation_fraction": 0.99}
    expect_exact_plan(alone, {"task": "multilabel", "model": model, "data": data, "max_steps": 1})
