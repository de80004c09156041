"""Graphs of named inputs, with operators that are newer than ONNX's test data, beside ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from graphs import node, save
from harness import Daemon

SAMPLES, TOKENS, WORDS, WIDTH = 4, 5, 9, 8
RANDOM = np.random.default_rng(0)
DATA = {
    "ids": RANDOM.integers(WORDS, size=(SAMPLES, TOKENS)),
    "mask": np.arange(TOKENS) < np.array([[5], [2], [4], [1]]),
    "labels": RANDOM.integers(WORDS, size=(SAMPLES, TOKENS)),
}
DATA["labels"][~DATA["mask"]] = -100


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("operators")) as daemon:
        yield daemon.ctl


def language_model(middle, weights=None):
    """`middle` leads from the embeddings e to h, and may use `keys`, the mask as N,1,1,T. The head is tied."""
    nodes = [
        node("Gather", "words.weight ids", "e"),
        node("Unsqueeze", "mask middle_axes", "keys"),
        *middle,
        node("Einsum", "h words.weight", "logits", equation="btd,wd->bwt"),
        node("SoftmaxCrossEntropyLoss", "logits labels", "loss", ignore_index=-100),
    ]
    random = np.random.default_rng(1)
    arrays = {"words.weight": (WORDS, WIDTH), "middle_axes": np.int64([1, 2])} | (weights or {})
    arrays = {key: random.normal(size=one).astype("f") if type(one) is tuple else one for key, one in arrays.items()}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(field.dtype), ("batch", TOKENS))
        for name, field in DATA.items()
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("loss", "logits")]
    graph = helper.make_graph(nodes, "net", inputs, outputs, [numpy_helper.from_array(v, k) for k, v in arrays.items()])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=10)


def job_of(ctl, graph, **changed):
    (ctl.folder / "set").mkdir(exist_ok=True)
    for name, field in (DATA | changed).items():
        np.save(ctl.folder / f"set/{name}.npy", field)
    job = {"model": save(graph, ctl.folder / "net.onnx"), "data": {"train": "set"}, "optimizer": {"lr": 0}}
    return job | {"batch": SAMPLES, "epochs": 1}


def branch(name, *nodes):
    return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info("picked", TensorProto.FLOAT, None)])


MIDDLES = {
    "grouped, causal and rotary": (
        [
            node("RMSNormalization", "e norm.weight", "n"),
            node("RotaryEmbedding", "n cosines sines ids", "q", num_heads=4),
            node("MatMul", "n key.weight", "k"),
            node("Expand", "keys square", "pairs"),
            node("Attention", "q k k pairs", "a", q_num_heads=4, kv_num_heads=2, is_causal=1),
            node("Swish", "a", "h", alpha=0.7),
        ],
        {"norm.weight": (WIDTH,), "key.weight": (WIDTH, 4), "cosines": (WORDS, 1), "sines": (WORDS, 1)}
        | {"square": np.int64([TOKENS, TOKENS])},
    ),
    "spelled out": (
        [
            node("Reshape", "e heads", "split"),
            node("Transpose", "split", "q", perm=[0, 2, 1, 3]),
            node("Transpose", "split", "k", perm=[0, 2, 3, 1]),
            node("MatMul", "q k", "raw"),
            node("Add", "relative.bias raw", "biased"),
            node("Div", "biased two", "scaled"),
            node("Where", "keys scaled lowest", "scores"),
            node("Softmax", "scores", "p"),
            node("MatMul", "p q", "mixed"),
            node("Transpose", "mixed", "joined", perm=[0, 2, 1, 3]),
            node("Shape", "e", "shape"),
            node("Reshape", "joined shape", "h"),
        ],
        {"heads": np.int64([0, 0, 2, -1]), "relative.bias": (2, TOKENS, TOKENS)}
        | {"two": np.float32(2), "lowest": np.float32(-np.inf)},
    ),
    "capped, in a branch": (
        [
            node("Size", "e", "size"),
            node("Cast", "size", "is_filled", to=TensorProto.BOOL),
            node("LpNormalization", "e", "n"),
            node(
                "If",
                "is_filled",
                "h",
                then_branch=branch(
                    "then", node("Attention", "e n e", "picked", q_num_heads=2, kv_num_heads=2, softcap=0.5)
                ),
                else_branch=branch("else", node("Neg", "e", "picked")),
            ),
        ],
        {},
    ),
}


@pytest.mark.parametrize("name", MIDDLES)
def test_the_loss_and_the_outputs_are_onnx_runtimes(ctl, name):
    job = ctl.train(job_of(ctl, language_model(*MIDDLES[name])))
    loss, logits = onnxruntime.InferenceSession(ctl.folder / "net.onnx").run(None, DATA)
    assert job["loss"] == pytest.approx(loss.item(), rel=1e-5)
    kernels = [kernel["op"] for kernel in ctl.json("profile", job["id"])["kernels"]]
    assert kernels.count("attention") == ("capped" not in name)
    (ctl.folder / "set/labels.npy").unlink()
    found = [one["outputs"]["logits"]["values"] for one in ctl.json("predict", job["id"], "set")["predictions"]]
    np.testing.assert_allclose(found, logits.reshape(SAMPLES, -1), atol=2e-5)


@pytest.mark.parametrize("label", [WORDS, -1])
def test_a_label_that_is_no_class_fails_the_job_at_its_sample(ctl, label):
    labels = DATA["labels"].copy()
    labels[2, 1] = label
    job = ctl.submit(job_of(ctl, language_model([node("Relu", "e", "h")]), labels=labels))
    assert f'sample "2" has an index outside the {WORDS} rows' in ctl.await_state(job, "FAILED")["reason"]


def test_a_graph_whose_shapes_or_branches_depend_on_the_data_is_refused(ctl):
    picks = [node("NonZero", "mask", "places"), node("GatherND", "e places", "h")]
    assert "multiply by the mask" in ctl.refusal("submit", job_of(ctl, language_model(picks)))
    choice = [node("ReduceMin", "mask", "is_filled", keepdims=0), *MIDDLES["capped, in a branch"][0][2:]]
    assert "torch.where" in ctl.refusal("submit", job_of(ctl, language_model(choice)))


def test_noise_has_the_moments_that_the_graph_asks_for(ctl):
    middle = [
        node("RandomNormal", "", "normal", shape=[4096], mean=1.0, scale=2.0),
        node("RandomUniformLike", "normal", "uniform", low=1.0, high=3.0),
        node("Mul", "normal uniform", "both"),
        node("ReduceMean", "both", "mean", keepdims=0),
        node("ReduceSumSquare", "both", "squares", keepdims=0),
        node("Relu", "e", "h"),
    ]
    graph = language_model(middle)
    graph.graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ()) for name in ("mean", "squares")
    )
    job = job_of(ctl, graph)
    job["data"]["validation"] = "set"
    scores = ctl.train(job)["validation"]["scores"]
    # Four standard errors each.
    assert scores["mean"] == pytest.approx(2, abs=0.27)
    assert scores["squares"] / 4096 == pytest.approx(5 * 13 / 3, abs=2.3)
