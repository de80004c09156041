"""A graph trains as its author meant: its final activation, its buffers, its modes and its own weights."""

import json
import os

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from safetensors.numpy import load, save_file

from graphs import classifier, model_of, node, save, weights_in
from harness import Daemon, state_of
from sample_data import write_image_folder, write_npy

IMAGES = ("batch", 3, 8, 8)
FROZEN_RATE = {"optimizer": {"lr": 0}, "batch": 12, "epochs": 1}


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meaning")
    write_npy(folder / "three", 12)
    x = np.load(folder / "three/x.npy")
    for name, y in (("two", np.arange(12) % 3 // 2), ("pixels", (x[:, 0] > 0).astype(np.uint8))):
        (folder / name).mkdir()
        np.save(folder / name / "x.npy", x)
        np.save(folder / name / "y.npy", y)
    with Daemon(folder) as daemon:
        yield daemon.ctl


def job_of(ctl, graph, data="three", **fields):
    model = save(graph, ctl.folder / "net.onnx") | fields.pop("model", {})
    return {
        "model": model,
        "data": {"format": "npy", "train": data, "validation": data},
        "batch": 4,
        "epochs": 1,
    } | fields


def linear(ending=(), outputs=3, start=(), weights=None, **options):
    """`start` leads from x to p, and `ending` from the logits z to y."""
    nodes = [
        *(start or [node("Identity", "x", "p")]),
        node("GlobalAveragePool", "p", "pooled"),
        node("Flatten", "pooled", "row"),
        node("Gemm", "row fc.weight fc.bias", "z", transB=1),
        *(ending or [node("Identity", "z", "y")]),
    ]
    head = {"fc.weight": (outputs, 3), "fc.bias": (outputs,)}
    return model_of(nodes, head | (weights or {}), IMAGES, ("batch", outputs), **options)


def in_onnx_runtime(ctl, path="net.onnx"):
    session = onnxruntime.InferenceSession(ctl.folder / path)
    return session.run(None, {"x": np.load(ctl.folder / "three/x.npy")})[0]


def predicted(ctl, job, key="probabilities"):
    return np.array([one[key] for one in ctl.json("predict", job["id"], "three/x.npy")["predictions"]])


def warnings_of(ctl, job):
    """But for that about validating on the training set."""
    return [warning for warning in ctl.json("plan", job)["warnings"] if "flatters" not in warning]


def changed_by(ctl, job):
    before, after = weights_in(job["model"]["onnx"]), load(ctl.weights(ctl.train(job)["id"]))
    return {name for name in before.keys() & after.keys() if not np.array_equal(before[name], after[name])}, after


ENDINGS = {
    "softmax": [node("Softmax", "z", "y", axis=1)],
    "rearranged": [
        node("Transpose", "z", "a"),
        node("Transpose", "a", "b"),
        node("Softmax", "b", "c"),
        node("Flatten", "c", "y"),
    ],
    "averaged": [
        node("Softmax", "z", "a"),
        node("Neg", "z", "b"),
        node("Softmax", "b", "c"),
        node("Mean", "a a c", "y"),
    ],
    "spelled out": [node("LogSoftmax", "z", "a"), node("Exp", "a", "y")],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_final_softmax_is_applied_once(ctl, ending):
    job = ctl.train(job_of(ctl, linear(ENDINGS[ending]), **FROZEN_RATE))
    own = in_onnx_runtime(ctl)
    np.testing.assert_allclose(predicted(ctl, job), own, atol=1e-6)
    assert ctl.losses(job["id"])[0][1] == pytest.approx(-np.log(own[np.arange(12), np.arange(12) % 3]).mean(), rel=1e-5)


def test_a_final_activation_that_is_not_over_the_classes_is_refused_unless_it_is_regressed(ctl):
    assert 'Softmax (node "y") over axis 0' in ctl.refusal(
        "submit", job_of(ctl, linear([node("Softmax", "z", "y", axis=0)]))
    )
    graph = linear([node("Sigmoid", "z", "last"), node("Identity", "last", "y")])
    assert 'ends in a Sigmoid (node "last")' in ctl.refusal("submit", job_of(ctl, graph))
    job = ctl.train(job_of(ctl, graph, write_npy(ctl.folder / "floats", 12, float_targets=True), **FROZEN_RATE))
    np.testing.assert_allclose(predicted(ctl, job, "values"), in_onnx_runtime(ctl), atol=1e-6)


@pytest.mark.parametrize("has_sigmoid", [False, True])
def test_one_output_is_the_second_of_two_classes(ctl, has_sigmoid):
    job = ctl.train(job_of(ctl, linear([node("Sigmoid", "z", "y")] * has_sigmoid, outputs=1), "two", **FROZEN_RATE))
    own = in_onnx_runtime(ctl) if has_sigmoid else 1 / (1 + np.exp(-in_onnx_runtime(ctl)))
    np.testing.assert_allclose(predicted(ctl, job), np.hstack([1 - own, own]), atol=1e-6)
    again = job_of(ctl, linear(outputs=1), "two", model={"weights": f"job://{job['id']}"})
    assert warnings_of(ctl, again) == []


def test_a_mask_of_one_channel_is_foreground_where_it_is_over_a_half(ctl):
    nodes = [node("Conv", "x head.weight head.bias", "z"), node("Sigmoid", "z", "y")]
    graph = model_of(nodes, {"head.weight": (1, 3, 1, 1), "head.bias": (1,)}, IMAGES, ("batch", 1, 8, 8))
    job = ctl.train(job_of(ctl, graph, "pixels", epochs=10, optimizer={"lr": 0.2}))
    ctl("export", job["id"], "-o", "mask.onnx")
    ctl("predict", job["id"], "pixels/x.npy", "-o", "masks")
    masks = np.load(ctl.folder / "masks/x.npy")
    assert np.array_equal(masks, in_onnx_runtime(ctl, "mask.onnx")[:, 0] > 0.5)
    assert np.array_equal(masks, np.load(ctl.folder / "pixels/y.npy"))


@pytest.mark.parametrize("drops", [False, True])
def test_a_norm_in_eval_mode_keeps_its_statistics_if_the_graph_is_for_training(ctl, drops):
    norm = node("BatchNormalization", "x bn.weight bn.bias bn.running_mean bn.running_var", "a")
    weights = {f"bn.{name}": np.ones(3, np.float32) for name in ("weight", "bias", "running_mean", "running_var")}
    weights |= {"rate": np.float32(0.1), "mode": np.bool_(drops)}
    changed, after = changed_by(
        ctl, job_of(ctl, linear(start=[norm, node("Dropout", "a rate mode", "p")], weights=weights))
    )
    statistics = set() if drops else {"bn.running_mean", "bn.running_var"}
    assert changed == {"fc.weight", "fc.bias", "bn.weight", "bn.bias"} | statistics
    assert after["bn.num_batches_tracked"] == (0 if drops else 3)


def test_buffers_keep_their_values_and_the_whole_state_dict_comes_back(ctl):
    start = [
        node("Gather", "x order", "a", axis=1),
        node("Reshape", "mean /shape", "centre"),
        node("Sub", "a centre", "b"),
        node("Div", "b std", "c"),
        node("Conv", "c blur", "d", group=3),
        node("Conv", "d conv.weight", "e"),
        node("Mul", "e gain", "p"),
        node("Conv", "e side.weight", "side"),
    ]
    weights = {"order": np.int64([2, 0, 1]), "mean": (3,), "/shape": np.int64([3, 1, 1]), "std": np.float32(2)}
    weights |= {"blur": (3, 1, 2, 2), "conv.weight": (3, 3, 1, 1), "gain": (3, 1, 1), "side.weight": (1, 3, 1, 1)}
    weights |= {"flags": np.bool_([True, False]), "halves": np.float16([0.1]), "count": np.int64(2**60 + 1)}
    graph = linear(start=start, weights=weights, producer="pytorch")
    graph.graph.output.append(helper.make_tensor_value_info("side", TensorProto.FLOAT, None))
    job = job_of(ctl, graph)
    changed, after = changed_by(ctl, job)
    assert changed == {"fc.weight", "fc.bias", "conv.weight", "gain"}
    types = {name: tensor.dtype for name, tensor in weights_in(job["model"]["onnx"]).items() if name != "/shape"}
    assert {name: tensor.dtype for name, tensor in after.items()} == types
    kept, trained, _ = warnings_of(ctl, job)
    assert "are not trained: blur;" in kept
    assert "are trained: gain;" in trained


def test_the_clients_notes_freeze_detach_and_tie(ctl):
    start = [node("Conv", "x first.weight", "a"), node("Identity", "a", "cut"), node("Conv", "cut second.weight", "p")]
    graph = linear(start=start, weights={"first.weight": (3, 3, 1, 1), "second.weight": (3, 3, 1, 1)})
    names = [tensor.name for tensor in graph.graph.initializer]
    notes = {"state_dict": names, "frozen": ["fc.bias"], "detached": ["cut"], "tied": {"twin.weight": "second.weight"}}
    helper.set_model_props(graph, {"traind.notes": json.dumps(notes)})
    changed, after = changed_by(ctl, job_of(ctl, graph, optimizer={"weight_decay": 0.5}))
    assert changed == {"fc.weight", "second.weight"}
    assert np.array_equal(after["twin.weight"], after["second.weight"])


def test_a_dropout_with_a_ratio_and_no_mode_drops_in_training_only(ctl):
    graph = linear(start=[node("Dropout", "x rate", "p")], weights={"rate": np.float32(0.5)})
    job = ctl.train(job_of(ctl, graph, **FROZEN_RATE | {"epochs": 3}))
    history = ctl.json("history", job["id"])
    assert len({round(step["loss"], 5) for step in history["steps"]}) == 3
    assert len({validation["loss"] for validation in history["validations"]}) == 1


def test_a_folded_export_is_refused_unless_the_job_allows_it(ctl):
    graph = linear(
        start=[node("Conv", "x onnx::Conv_9", "p")], weights={"onnx::Conv_9": (3, 3, 1, 1)}, producer="pytorch"
    )
    message = ctl.refusal("submit", job_of(ctl, graph))
    assert all(part in message for part in ("batch norms folded", "do_constant_folding=False", "model.allow_folded"))
    assert "onnx::Conv_9" in changed_by(ctl, job_of(ctl, graph, model={"allow_folded": True}))[0]


def test_newer_opsets_are_read_and_their_new_operators_refused_by_name(ctl):
    start = [node("GroupNormalization", "x gn.weight gn.bias", "p", num_groups=1)]
    job = ctl.train(
        job_of(ctl, linear(ENDINGS["softmax"], 3, start, {"gn.weight": (3,), "gn.bias": (3,)}, opset=21), **FROZEN_RATE)
    )
    np.testing.assert_allclose(predicted(ctl, job), in_onnx_runtime(ctl), atol=1e-5)
    newer = linear(start=[node("CumProd", "x", "p")], opset=26)
    assert 'CumProd (node "p")' in ctl.refusal("submit", job_of(ctl, newer))


def test_a_rate_of_zero_changes_nothing(ctl):
    for fields in ({}, {"micro_batch": 2}):
        changed, after = changed_by(ctl, job_of(ctl, classifier(), optimizer={"lr": 0, "ema": 0.9}, **fields))
        assert (changed, after["bn.num_batches_tracked"]) == (set(), 0)


def test_a_slow_average_scores_as_the_weights_do(ctl):
    plain, averaged = (
        ctl.train(job_of(ctl, classifier(), epochs=16, optimizer={"lr": 0.03, "ema": ema})) for ema in (0, 0.9999)
    )
    assert averaged["validation"]["top1"] == 1
    assert averaged["validation"]["loss"] == pytest.approx(plain["validation"]["loss"], abs=0.02)


def test_trained_weights_get_a_rate_that_suits_their_size(ctl):
    photos, random = write_image_folder(ctl.folder / "photos", 30), np.random.default_rng(0)

    def spec_for(draw, **model):
        start = [node("Conv", "x a.weight", "a"), node("Conv", "a b.weight", "p")]
        weights = {"a.weight": draw((256, 3, 3, 3)), "b.weight": draw((3, 256, 3, 3))}
        graph = linear(
            start=start, weights={name: np.float32(value * 0.02 / value.std()) for name, value in weights.items()}
        )
        helper.set_model_props(graph, {"preprocessing": json.dumps({"mean": [0.5] * 3, "std": [0.25] * 3})})
        spec = ctl.json("plan", job_of(ctl, graph, model=model) | {"data": {"train": photos}})["spec"]
        return spec["model"].get("pretrained"), spec["optimizer"]["lr"], spec["data"]["mean"][0]

    def heavy_tailed(shape):
        return random.laplace(size=shape)

    assert spec_for(random.standard_normal) == (False, 1e-3, 0.485)
    assert spec_for(random.standard_normal, pretrained=True) == (True, 2e-5, 0.5)
    assert spec_for(heavy_tailed) == (True, 2e-5, 0.5)
    assert spec_for(heavy_tailed, pretrained=False) == (False, 1e-3, 0.485)
    assert spec_for(heavy_tailed, freeze=["a", "b"]) == (True, 1e-3, 0.5)
    save_file(weights_in(ctl.folder / "net.onnx"), ctl.folder / "trained.safetensors")
    assert spec_for(random.standard_normal, weights="trained.safetensors")[1:] == (2e-5, 0.5)


@pytest.mark.parametrize("name", ["graph.onnx", "graph.data"])
def test_a_stored_graph_that_was_edited_is_noticed(ctl, name):
    job_id = ctl.submit(job_of(ctl, classifier(), epochs=1_000_000, validation={"every_epochs": 1_000_000}))
    ctl.await_step(job_id)
    ctl("pause", job_id)
    ctl.await_state(job_id, "PAUSED")
    path = ctl.state / "jobs" / job_id / "model" / name
    before, times = path.read_bytes(), path.stat()
    path.write_bytes(before.replace(b"Relu", b"Tanh") if name == "graph.onnx" else bytes(4) + before[4:])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert f"{name}, has changed" in ctl.refusal("predict", job_id, "three/x.npy")
    ctl("resume", job_id)
    failed = ctl.await_state(job_id, "FAILED")
    assert "has changed" in failed["reason"]

    path.write_bytes(before)
    ctl("resume", job_id)
    assert state_of(ctl.await_step(job_id, failed["step"] + 1)) == "RUNNING"
    ctl("cancel", job_id)


def test_features_that_come_before_the_logits_are_not_trained_as_classes(ctl):
    graph = linear(
        [node("Relu", "z", "y"), node("Gemm", "y last.weight", "logits", transB=1)], 8, weights={"last.weight": (3, 8)}
    )
    graph.graph.output.append(helper.make_tensor_value_info("logits", TensorProto.FLOAT, ("batch", 3)))
    assert 'so has the output "logits"' in ctl.refusal("plan", job_of(ctl, graph))
    graph.graph.output.reverse()
    assert ctl.json("plan", job_of(ctl, graph))["spec"]["model"]["num_classes"] == 3


def serving(ctl, job, name):
    """A job of no steps on the export of this one."""
    ctl("export", job["id"], "-o", name)
    model = {"onnx": name} if name.endswith(".onnx") else {"onnx": "net.onnx", "weights": name}
    return ctl.train({"model": model, "data": {"format": "synthetic"}, "max_steps": 0})


def test_an_exported_graph_is_served_with_its_classes_and_its_preprocessing(ctl):
    photos = write_image_folder(ctl.folder / "served", 12)
    data = {"train": photos, "mean": [0.1], "std": [0.9], "crop_pct": 0.6}
    job = ctl.train(job_of(ctl, classifier(), size=12) | {"data": data})
    own, served = (ctl.json("predict", each["id"], photos) for each in (job, serving(ctl, job, "photos.onnx")))
    assert served["classes"] == ["blue", "green", "red"]
    np.testing.assert_allclose(
        *([one["probabilities"] for one in each["predictions"]] for each in (own, served)), atol=1e-6
    )


@pytest.mark.parametrize("name", ["values.onnx", "values.safetensors"])
def test_an_export_that_gives_values_is_served_as_it_is(ctl, name):
    data = ctl.folder / f"for {name}"
    data.mkdir()
    np.save(data / "x.npy", x := np.load(ctl.folder / "three/x.npy"))
    np.save(data / "y.npy", x[:, :2, 0, 0])
    job = ctl.train(job_of(ctl, linear(outputs=2), str(data)))
    served = serving(ctl, job, name)
    own, found = (
        [one["values"] for one in ctl.json("predict", each["id"], data / "x.npy")["predictions"]]
        for each in (job, served)
    )
    assert np.shape(found) == (12, 2)
    np.testing.assert_allclose(found, own, atol=1e-6)
    photos = write_image_folder(data / "photos", 3)
    assert "trained on arrays" in ctl("predict", served["id"], photos, status=2).stderr
