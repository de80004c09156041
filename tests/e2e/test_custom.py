"""Graphs with named inputs, and with their own loss."""

import os

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load

import graphs
import named_graphs as named
from exports import Export
from harness import Daemon, figures_of
from named_graphs import sentences, write_arrays
from stand_ins import StandIns

SGD = {"optimizer": {"name": "sgd", "lr": 0.1, "momentum": 0}, "schedule": {"name": "constant", "warmup_epochs": 0}}
TWO_CORES = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two CPU devices take two cores")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("custom")


@pytest.fixture(scope="module")
def ctl(home):
    with Daemon(home, "--devices", "cpu:0,cpu:1" if len(os.sched_getaffinity(0)) > 1 else "cpu") as daemon:
        yield daemon.ctl


@pytest.fixture
def folder(home, tmp_path):
    (home / tmp_path.name).mkdir()
    return home / tmp_path.name


def job_of(folder, model, train, held_out=None, **fields):
    data = {"train": write_arrays(folder / "train", train), "shuffle": False}
    if held_out:
        data["validation"] = write_arrays(folder / "validation", held_out)
    return {"model": graphs.save(model, folder / "model.onnx"), "data": data, "batch": 8, "epochs": 1} | SGD | fields


def trained_weights(ctl, job):
    return {name: array.astype(float) for name, array in load(ctl.weights(job["id"], "--checkpoint", "latest")).items()}


def outputs_of(answer, name):
    return [one["outputs"][name]["values"] for one in answer["predictions"]]


def slope(function, weights, name):
    """The gradient for one weight, by central differences."""
    gradient = np.zeros_like(weights[name])
    for place in np.ndindex(gradient.shape):
        nudge = np.zeros_like(gradient)
        nudge[place] = 1e-5
        above, below = (function(weights | {name: weights[name] + sign * nudge}) for sign in (1, -1))
        gradient[place] = (above - below) / 2e-5
    return gradient


def test_a_graph_with_a_loss_trains_scores_and_predicts_as_numpy_does(ctl, folder):
    model, train, held_out = named.bag_of_words(), sentences(8), sentences(11, tokens=7, seed=1)
    job = ctl.train(job_of(folder, model, train, held_out, validation={"metric": "soft_accuracy"}))
    spec = job["spec"]
    assert (spec["task"], spec["loss"]["name"], spec["validation"]["mode"]) == ("custom", "model", "max")
    assert not {"size", "num_classes", "in_channels"} & {*spec, *spec["model"]}

    start, weights = named.weights_of(model), trained_weights(ctl, job)
    assert job["loss"] == pytest.approx(named.bag_losses(start, train).mean(), rel=1e-5)
    for name, trained in weights.items():
        gradient = slope(lambda nudged: named.bag_losses(nudged, train).mean(), start, name)
        np.testing.assert_allclose(trained, start[name] - 0.1 * gradient, atol=1e-6)

    losses = named.bag_losses(weights, held_out)
    scores = {"loss": losses.mean(), "likelihood": -losses.mean(), "soft_accuracy": np.exp(-losses).mean()}
    assert job["validation"]["scores"] == pytest.approx(scores, rel=1e-5)
    assert figures_of(ctl.json("evaluate", job["id"])) == figures_of(job["validation"])
    assert ctl.json("profile", job["id"])["kernels"]

    del held_out["label"]
    held_out["ids"][4, 2] = named.WORDS
    answer = ctl.json("predict", job["id"], write_arrays(folder / "new", held_out), status=2)
    assert 'the sample "4" has an index outside the 11 rows' in answer["predictions"].pop(4)["error"]
    others = {name: np.delete(array, 4, 0) for name, array in held_out.items()}
    np.testing.assert_allclose(outputs_of(answer, "logits"), named.bag_logits(weights, others), atol=1e-5)
    table = ctl("predict", job["id"], folder / "validation", "--csv").stdout
    assert table.splitlines()[0] == "path,index,logits_0,logits_1,logits_2,error"
    assert 'nothing for the input "mask"' in ctl("predict", job["id"], folder / "new" / "ids.npy", status=2).stderr


@pytest.mark.parametrize("fields", [{}, pytest.param({"devices": 2, "batch": 8}, marks=TWO_CORES)])
def test_no_padding_enters_a_loss_that_couples_the_samples(ctl, folder, fields):
    left, right = np.random.default_rng(0).normal(size=(2, 15, 3))
    model, data = named.two_towers(), {"left": left, "right": right}
    job = ctl.train(job_of(folder, model, data, data, **{"batch": 4, "max_steps": 0} | fields))
    parts = [slice(start, start + 4) for start in range(0, 15, 4)]
    sums = [
        named.contrastive_loss(named.weights_of(model), left[part], right[part]) * len(left[part]) for part in parts
    ]
    assert (job["validation"]["samples"], job["validation"]["loss"]) == (15, pytest.approx(sum(sums) / 15, rel=1e-5))
    assert any("sees only 4 of the 8" in warning for warning in job["warnings"]) == bool(fields)


def changed(**arrays):
    return {name: array for name, array in (sentences(8) | arrays).items() if array is not None}


REFUSALS = [
    (changed(mask=None), {}, 'no mask.npy for the input "mask"'),
    (changed(step=np.zeros((8, 3))), {}, 'has the shape [8,3], and the input "step" takes [N,2]'),
    (changed(mask=np.ones((8, 1), bool)), {}, 'the input "mask" has 1 along the axis "tokens"'),
    (changed(label=np.zeros(9, int)), {}, "label.npy has 9"),
    (changed(ids=np.zeros((8, 5))), {}, 'holds floats, and the input "ids" takes integers'),
    (changed(ids=np.eye(8, 5, -3, int) * (2**32 + 1)), {}, 'the sample "3" has 4294967297'),
    (changed(mask=np.full((8, 5), 2)), {}, 'the input "mask" takes only 0 and 1'),
    (changed(), {"size": 32}, "size cannot be used here"),
    (changed(), {"task": "classify"}, "no y.npy for the labels"),
    (changed(), {"validation": {"metric": "likelihood"}}, "set validation.mode"),
    (changed(), {"validation": {"metric": "accuracy"}}, 'did you mean "soft_accuracy"'),
]


def test_what_does_not_fit_is_refused_at_submit_by_name(ctl, folder):
    for number, (data, fields, words) in enumerate(REFUSALS):
        (own := folder / str(number)).mkdir()
        assert words in ctl.refusal("submit", job_of(own, named.bag_of_words(), data, sentences(8), **fields))
    job = job_of(folder, named.bag_of_words(batch=8), sentences(8), sentences(11))
    assert "export it with a dynamic batch" in ctl.refusal("submit", job)
    job = job_of(folder, named.bag_of_words(), sentences(8))
    assert "augment.noise" in ctl.refusal("submit", job, "--set", "data.augment.noise=0.1")
    job = job_of(folder, named.bag_of_words(has_loss=False), sentences(8), task="custom")
    assert 'an output called "loss"' in ctl.refusal("submit", job)


def assert_fails_for_its_sample(ctl, folder, **fields):
    data = sentences(32)
    data["ids"][21, 3] = data["ids"][23, 0] = 2**31 - 1
    job = job_of(folder, named.bag_of_words(), data, checkpoint={"every_steps": 1}, **fields)
    failed = ctl.await_state(ctl.submit(job), "FAILED")
    assert 'the training sample "21" has an index outside the 11 rows' in failed["reason"]
    assert (failed["attempt"], failed["step"]) == (1, 2)
    assert max(ctl.checkpoint_steps(failed["id"]), default=0) <= 2


@pytest.mark.parametrize("fields", [{}, {"micro_batch": 3}, pytest.param({"devices": 2}, marks=TWO_CORES)])
def test_an_index_out_of_range_fails_the_job_with_the_samples_name(ctl, folder, fields):
    assert_fails_for_its_sample(ctl, folder, **fields)


@pytest.mark.slow
@pytest.mark.parametrize("devices", ["cuda:0", "hip:0", "cuda:0,cuda:1"])
def test_so_it_does_on_gpus(tmp_path, devices):
    gpus = StandIns(tmp_path / "gpus")
    with gpus.daemon(devices) as daemon:
        assert_fails_for_its_sample(daemon.ctl, gpus.folder, devices=len(devices.split(",")))


def test_so_does_one_in_the_validation_set(ctl, folder):
    held_out = sentences(11)
    held_out["label"][9] = named.CLASSES
    failed = ctl.await_state(ctl.submit(job_of(folder, named.bag_of_words(), sentences(8), held_out)), "FAILED")
    assert 'the validation sample "9" has an index outside the 3 rows' in failed["reason"]


def test_a_segmenter_that_looks_its_pixels_up_refuses_one_out_of_range(ctl, folder):
    nodes = [
        graphs.node("ReduceSum", "x axes", "shades", keepdims=0),
        graphs.node("Cast", "shades", "rows", to=named.INTEGER),
        graphs.node("Gather", "shades.weight rows", "logits"),
        graphs.node("Transpose", "logits", "y", perm=[0, 3, 1, 2]),
    ]
    model = graphs.model_of(nodes, {"shades.weight": (4, 2), "axes": np.int64([1])}, ("n", 1, 4, 4), ("n", 2, 4, 4))
    x = np.arange(128.0).reshape(8, 1, 4, 4) % 4
    job = ctl.train(job_of(folder, model, {"x": x, "y": x[:, 0] > 1}))
    np.save(folder / "bright.npy", x + 1)
    refusal = ctl("predict", job["id"], folder / "bright.npy", "-o", folder / "masks", status=2).stderr
    assert "bright.npy: it has an index outside the 4 rows" in refusal


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=TWO_CORES)])
def test_a_budget_and_a_resume_keep_the_bits(ctl, folder, devices):
    job = job_of(folder, named.bag_of_words(), sentences(32), sentences(11), epochs=2, devices=devices)
    job |= {"optimizer": {"name": "adamw", "lr": 0.01}, "data": job["data"] | {"shuffle": True}}
    whole = ctl.train(job)
    begun = ctl.train(job | {"max_steps": 3, "memory": {"budget": "min"}})
    resumed = ctl.train(job | {"resume_from": f"job://{begun['id']}@3"})
    assert ctl.losses(begun["id"]) + ctl.losses(resumed["id"]) == ctl.losses(whole["id"])
    assert figures_of(resumed["validation"]) == figures_of(whole["validation"])
    np.testing.assert_equal(trained_weights(ctl, resumed), trained_weights(ctl, whole))
    if devices == 2:
        assert "the weights of all 2 ranks are identical" in ctl("logs", whole["id"]).stdout
        alone = ctl.train(job | {"devices": 1, "micro_batch": 3})
        np.testing.assert_allclose(ctl.losses(whole["id"]), ctl.losses(alone["id"]), rtol=1e-5)


def test_a_built_in_task_takes_several_inputs(ctl, folder):
    data = sentences(11)
    data["y"] = data.pop("label")
    job = ctl.train(job_of(folder, named.bag_of_words(has_loss=False), data, data))
    logs = named.log_softmax(named.bag_logits(trained_weights(ctl, job), data))
    assert job["spec"]["task"] == "classify"
    assert job["validation"]["loss"] == pytest.approx(-logs[np.arange(11), data["y"]].mean(), rel=1e-5)
    assert job["validation"]["top1"] == pytest.approx(np.mean(logs.argmax(1) == data["y"]))
    answer = ctl.json("predict", f"{job['id']},{job['id']}", folder / "train")
    np.testing.assert_allclose([one["probabilities"] for one in answer["predictions"]], np.exp(logs), atol=1e-5)


def test_so_it_takes_one_input_of_integers_from_x(ctl, folder):
    nodes = [
        graphs.node("Gather", "words.weight ids", "vectors"),
        graphs.node("ReduceSum", "vectors second", "sums", keepdims=0),
    ]
    model = named.named_model(
        nodes, {"words.weight": (named.WORDS, 2)}, {"ids": (named.INTEGER, ("n", "t"))}, {"sums": ("n", "k")}
    )
    data = {"x": sentences(8)["ids"].astype(">u2"), "y": np.linspace(0, 1, 16).reshape(8, 2)}
    job = ctl.train(job_of(folder, model, data, data))
    errors = trained_weights(ctl, job)["words.weight"][data["x"]].sum(1) - data["y"]
    assert job["validation"]["scores"]["mae"] == pytest.approx(np.abs(errors).mean(), rel=1e-5)


def test_class_folders_feed_a_photo_and_its_class_and_a_damaged_one_leaves_no_zeros(ctl, folder):
    nodes = [
        graphs.node("GlobalAveragePool", "photo", "means"),
        graphs.node("Flatten", "means", "colours"),
        graphs.node("Gemm", "colours head.weight", "logits", transB=1),
        graphs.node("SoftmaxCrossEntropyLoss", "logits kind", "loss"),
    ]
    inputs = {"photo": (named.FLOAT, ("n", 3, 8, 8)), "kind": (named.INTEGER, ("n",))}
    model = named.named_model(nodes, {"head.weight": (2, 3)}, inputs, {"loss": ()})
    for index in range(104):
        (path := folder / f"photos/{index // 52}/{index:03}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), "red" if index < 52 else "blue").save(path)
    path.write_bytes(path.read_bytes()[:-24])
    data = {"train": str(folder / "photos"), "validation": str(folder / "photos"), "mean": [0], "std": [1]}
    job = ctl.train({"model": graphs.save(model, folder / "model.onnx"), "data": data, "batch": 16, "max_steps": 0})
    red, blue = -np.diag(named.log_softmax(named.weights_of(model)["head.weight"].T[[0, 2]]))
    assert (job["validation"]["samples"], job["skipped_samples"]) == (103, 1)
    assert job["validation"]["loss"] == pytest.approx((52 * red + 51 * blue) / 103, rel=1e-5)


@pytest.mark.parametrize(("has_photo", "has_loss"), [(True, False), (True, True), (False, True)])
def test_a_tables_columns_feed_the_inputs(ctl, folder, has_photo, has_loss):
    table, inputs = named.write_patients(folder, has_photo)
    data = {"train": str(table), "validation": str(table)} | ({"mean": [0.5], "std": [0.25]} if has_photo else {})
    spec = {"model": graphs.save(named.clinic(has_photo, has_loss), folder / "model.onnx"), "batch": 8, "epochs": 1}
    if not has_loss:
        assert 'no column for the input "vitals"' in ctl.refusal("submit", spec | {"data": data})
        data["target_columns"], spec["task"] = ["outcome"], "classify"
    job = ctl.train(spec | {"data": data})
    assert job["spec"]["data"]["input_columns"]["vitals"] == ["pulse", "weight"]

    risk, outcome = named.clinic_risk(trained_weights(ctl, job), *inputs), np.arange(12) % 2
    losses = (risk - outcome[:, None]) ** 2 if has_loss else -named.log_softmax(risk)[np.arange(12), outcome]
    assert job["validation"]["loss"] == pytest.approx(losses.mean(), rel=1e-4)
    answer = ctl.json("predict", job["id"], table, *[folder] * has_photo)
    found = outputs_of(answer, "risk") if has_loss else np.log([one["probabilities"] for one in answer["predictions"]])
    np.testing.assert_allclose(found, risk if has_loss else named.log_softmax(risk), atol=1e-4)
    steps = Export(ctl, job).preprocessing
    assert (steps["input_columns"], steps["std"]) == (job["spec"]["data"]["input_columns"], [0.25] * 3 * has_photo)

    table.write_text(table.read_text().replace(";2;", ";2,5;", 1))
    assert 'row 5, column "Site": "2,5" is no integer' in ctl.refusal("submit", spec | {"data": data})
