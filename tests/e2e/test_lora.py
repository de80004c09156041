"""model.lora as a user meets it. tests/peer compares its steps with PEFT's."""

import numpy as np
import onnxruntime
import pytest
from onnx import numpy_helper
from safetensors.numpy import load

import graphs
from graphs import node
from harness import Daemon, tiny_job
from sample_data import write_npy

VIT = "vit_tiny_patch16_224"
ADAPTED = {"attn.packed", "attn.proj.weight"}


def network():
    """Its attention module has a weight that is split in two, and one with a row for each input."""
    nodes = [
        node("Conv", "x stem.weight", "a", strides=[2, 2]),
        node("Flatten", "a", "b"),
        node("Split", "attn.packed", "upper lower", num_outputs=2),
        node("Gemm", "b upper", "c", transB=1),
        node("Gemm", "b lower", "d", transB=1),
        node("Tanh", "c", "e"),
        node("Add", "d e", "f"),
        node("MatMul", "f attn.proj.weight", "g"),
        node("Gemm", "g fc.weight fc.bias", "y", transB=1),
    ]
    weights = {"stem.weight": (2, 3, 3, 3), "attn.packed": (12, 18), "attn.proj.weight": (6, 5)}
    return graphs.model_of(nodes, weights | {"fc.weight": (3, 5), "fc.bias": (3,)}, ("batch", 3, 8, 8), ("batch", 3))


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("lora")) as daemon:
        graphs.save(network(), daemon.ctl.folder / "net.onnx")
        write_npy(daemon.ctl.folder / "train", 12)
        write_npy(daemon.ctl.folder / "val", 5, 1)
        yield daemon.ctl


def job_with(lora, model=None, **fields):
    return {
        "model": {"onnx": "net.onnx", "lora": lora} | (model or {}),
        "data": {"train": "train", "validation": "val"},
        "batch": 4,
        "epochs": 2,
        "optimizer": {"lr": 0.05, "ema": 0.5},
    } | fields


def changed(before, after):
    assert before.keys() == after.keys()
    return {name for name in before if not np.array_equal(before[name], after[name])}


@pytest.fixture(scope="module")
def adapted(ctl):
    return ctl.train(job_with({"rank": 2, "alpha": 6}, checkpoint={"every_steps": 2, "keep_last": 4}))


def test_exports_have_the_factors_merged_in_and_score_as_training_did(ctl, adapted):
    assert adapted["spec"]["model"]["lora"] == {
        "rank": 2,
        "alpha": 6,
        "targets": ["attn.packed", "attn.proj"],
        "unfreeze": ["fc"],
    }
    start = graphs.weights_in(ctl.folder / "net.onnx")
    merged = load(ctl.weights(adapted["id"], "--checkpoint", "latest"))
    assert changed(start, merged) == ADAPTED | {"fc.weight", "fc.bias"}
    assert [np.linalg.matrix_rank(merged[name] - start[name], 1e-5) for name in ADAPTED] == [2, 2]

    ctl("export", adapted["id"], "-o", "merged.onnx", "--checkpoint", "latest")
    (logits,) = onnxruntime.InferenceSession(ctl.folder / "merged.onnx").run(
        None, {"x": np.load(ctl.folder / "val/x.npy")}
    )
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    # Training validates with the factors beside the frozen weights.
    loss = -np.log(probabilities[np.arange(5), np.load(ctl.folder / "val/y.npy")]).mean()
    assert adapted["validation"]["loss"] == pytest.approx(loss, rel=1e-4, abs=1e-6)
    found = ctl.json("predict", adapted["id"], "val/x.npy", "--checkpoint", "latest")["predictions"]
    np.testing.assert_allclose([one["probabilities"] for one in found], probabilities, atol=1e-5)


def test_a_job_that_goes_on_from_a_checkpoint_ends_with_the_same_bits(ctl, adapted):
    source = f"job://{adapted['id']}@2"
    resumed = ctl.train(job_with({}, resume_from=source, memory={"budget": "min"}))
    assert resumed["spec"]["model"] == adapted["spec"]["model"]
    assert not changed(*(load(ctl.weights(job["id"], "--checkpoint", "latest")) for job in (adapted, resumed)))
    refusal = ctl.refusal("plan", job_with({"alpha": 2}, resume_from=source))
    assert (
        "its model.lora is rank 2 and alpha 6 on attn.packed, attn.proj, and this job's is rank 2 and alpha 2"
        in refusal
    )


def test_a_later_job_starts_from_the_merged_weights_and_keeps_their_head(ctl, adapted):
    later = ctl.train(job_with({"targets": ["stem"]}, {"weights": f"job://{adapted['id']}"}))
    assert changed(load(ctl.weights(adapted["id"])), load(ctl.weights(later["id"]))) == {"stem.weight"}


def test_a_target_that_names_a_graphs_last_layer_adapts_it(ctl):
    job = ctl.train(job_with({"targets": ["stem", "fc"]}))
    start = {one.name: numpy_helper.to_array(one) for one in network().graph.initializer}
    assert changed(start, load(ctl.weights(job["id"]))) == {"stem.weight", "fc.weight"}


def test_a_graphs_new_head_may_have_several_layers(ctl):
    model = network()
    model.graph.node[-1].input[0] = "z"
    model.graph.node.append(node("Gemm", "g pre_classifier.weight", "z", transB=1))
    model.graph.initializer.append(numpy_helper.from_array(np.eye(5, dtype=np.float32), "pre_classifier.weight"))
    plan = ctl.json("plan", job_with({}, graphs.save(model, ctl.folder / "deep.onnx")))
    assert plan["spec"]["model"]["lora"]["unfreeze"] == ["fc", "pre_classifier"]


def test_dropout_without_a_mode_does_not_change_which_layer_is_the_last(ctl):
    """The importer adds a node for the mode. The head's transpose does not depend on that, and must not overtake."""
    nodes = [
        node("Flatten", "x", "a"),
        node("Constant", "", "rate", value_float=0.1),
        node("Dropout", "a rate", "b"),
        node("Gemm", "b attn.weight", "c", transB=1),
        node("Transpose", "fc.weight", "columns"),
        node("MatMul", "c columns", "y"),
    ]
    model = graphs.model_of(nodes, {"attn.weight": (5, 192), "fc.weight": (3, 5)}, ("batch", 3, 8, 8), ("batch", 3))
    plan = ctl.json("plan", job_with({}, graphs.save(model, ctl.folder / "dropout.onnx")))
    assert plan["spec"]["model"]["lora"]["unfreeze"] == ["fc"]


def test_the_defaults_of_a_built_in_model(ctl):
    job = {"model": {"name": VIT, "num_classes": 3, "lora": {}}, "data": {"format": "synthetic"}, "batch": 16}
    plan = ctl.json("plan", job)
    targets = ["blocks.*.attn.qkv", "blocks.*.attn.proj"]
    assert plan["spec"]["model"]["lora"] == {"rank": 8, "alpha": 8, "targets": targets, "unfreeze": ["head"]}
    assert (plan["spec"]["optimizer"]["lr"], plan["spec"]["micro_batch"]) == (1e-3, 4)
    assert any("its weights are not pretrained" in warning for warning in plan["warnings"])


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"lora": {"targets": ["*.qkv", "*.query"]}}, f'"*.query" matches no linear layer or convolution of {VIT}. '),
        ({"lora": {"targets": ["qkv"]}}, 'did you mean "*.qkv"?'),
        ({"lora": {"targets": ["*.norm1"]}}, 'Its layers are "patch_embed.proj", "blocks.*.attn.qkv", '),
        ({"lora": {"targets": ["head"]}}, '"head" matches only layers that model.freeze names, or that are trained'),
        ({"lora": {"unfreeze": ["nrom"]}}, 'model.lora.unfreeze: "nrom" matches no module that has weights'),
        ({"lora": {"rank": 0}}, "model.lora.rank must be at least 1"),
        ({"name": "resnet18", "lora": {}}, "attention's projections by default, and resnet18 has none"),
    ],
)
def test_what_cannot_be_adapted_is_refused_by_name(ctl, model, message):
    assert message in ctl.refusal("plan", tiny_job(model={"name": VIT, "num_classes": 3} | model, size=32))


def test_a_weight_that_is_also_read_otherwise_is_refused(ctl):
    model = network()
    model.graph.node[-1].input[0] = "z"
    model.graph.node.extend([node("ReduceMean", "attn.proj.weight", "mean"), node("Add", "g mean", "z")])
    job = job_with({"targets": ["attn"]}, graphs.save(model, ctl.folder / "tied.onnx"))
    assert "attn.proj.weight is not only a layer's weight" in ctl.refusal("plan", job)


def test_two_ranks_train_as_one_does(ctl, adapted, tmp_path):
    with Daemon(tmp_path, "--devices", "cpu:0,cpu:1", "--data-root", ctl.folder) as pair:
        data = {"train": str(ctl.folder / "train"), "validation": str(ctl.folder / "val")}
        job = job_with({"rank": 2, "alpha": 6}, {"onnx": str(ctl.folder / "net.onnx")}, data=data, devices=2)
        shared = load(pair.ctl.weights(pair.ctl.train(job)["id"], "--checkpoint", "latest"))
    for name, tensor in load(ctl.weights(adapted["id"], "--checkpoint", "latest")).items():
        np.testing.assert_allclose(shared[name], tensor, atol=1e-4)
