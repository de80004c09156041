"""Graphs whose inputs are fed by name, each beside the same function in float64 NumPy."""

import csv
import io

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from graphs import node

FLOAT, INTEGER, BOOLEAN = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
WORDS, CLASSES = 11, 3


def named_model(nodes, weights, inputs, outputs):
    """`inputs` gives each name its type and shape, and `outputs` its shape. A weight that is a tuple is random."""
    random = np.random.default_rng(0)
    arrays = {
        name: random.normal(0, 0.5, value).astype(np.float32) if isinstance(value, tuple) else value
        for name, value in (weights | {"second": np.int64([1]), "third": np.int64([2])}).items()
        if any(name in one.input for one in nodes)
    }
    graph = helper.make_graph(
        nodes,
        "net",
        [helper.make_tensor_value_info(name, kind, shape) for name, (kind, shape) in inputs.items()],
        [helper.make_tensor_value_info(name, FLOAT, shape) for name, shape in outputs.items()],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def weights_of(model):
    return {one.name: numpy_helper.to_array(one).astype(float) for one in model.graph.initializer}


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def bag_of_words(has_loss=True, batch="batch"):
    """Its inputs are of every type, and two have names that a step also uses."""
    nodes = [
        node("Gather", "words.weight ids", "vectors"),
        node("Cast", "mask", "kept", to=FLOAT),
        node("Unsqueeze", "kept third", "shares"),
        node("Mul", "vectors shares", "masked"),
        node("ReduceSum", "masked second", "pooled", keepdims=0),
        node("Concat", "pooled step", "features", axis=1),
        node("Gemm", "features head.weight head.bias", "logits", transB=1),
    ]
    inputs = {"ids": (INTEGER, (batch, "tokens")), "mask": (BOOLEAN, (batch, "tokens")), "step": (FLOAT, (batch, 2))}
    outputs = {"logits": (batch, CLASSES)}
    if has_loss:
        nodes += [
            node("LogSoftmax", "logits", "logs", axis=1),
            node("Unsqueeze", "label second", "places"),
            node("GatherElements", "logs places", "own", axis=1),
            node("ReduceMean", "own", "likelihood", keepdims=0),
            node("Neg", "likelihood", "loss"),
            node("Exp", "own", "chances"),
            node("ReduceMean", "chances", "soft_accuracy", keepdims=0),
        ]
        inputs["label"] = (INTEGER, (batch,))
        outputs |= {"loss": (), "likelihood": (), "soft_accuracy": ()}
    weights = {"words.weight": (WORDS, 4), "head.weight": (CLASSES, 6), "head.bias": (CLASSES,)}
    return named_model(nodes, weights, inputs, outputs)


def sentences(count, tokens=5, seed=0):
    random = np.random.default_rng(seed)
    return {
        "ids": random.integers(0, WORDS, (count, tokens)),
        "mask": random.random((count, tokens)) < 0.7,
        "step": random.normal(size=(count, 2)),
        "label": np.arange(count) % CLASSES,
    }


def bag_logits(weights, data):
    pooled = (weights["words.weight"][data["ids"]] * data["mask"][..., None]).sum(1)
    return np.concatenate([pooled, data["step"]], 1) @ weights["head.weight"].T + weights["head.bias"]


def bag_losses(weights, data):
    return -log_softmax(bag_logits(weights, data))[np.arange(len(data["label"])), data["label"]]


def two_towers():
    """Each sample's loss depends on the others in its batch. It has no output for a single sample."""
    nodes = [
        node("Gemm", "left left.weight", "a", transB=1),
        node("Gemm", "right right.weight", "b", transB=1),
        node("Gemm", "a b", "pairs", transB=1),
        node("ReduceLogSumExp", "pairs second", "totals"),
        node("Mul", "a b", "products"),
        node("ReduceSum", "products second", "matches"),
        node("Sub", "totals matches", "losses"),
        node("ReduceMean", "losses", "loss", keepdims=0),
    ]
    inputs = dict.fromkeys(["left", "right"], (FLOAT, ("batch", 3)))
    return named_model(nodes, {"left.weight": (4, 3), "right.weight": (4, 3)}, inputs, {"loss": ()})


def contrastive_loss(weights, left, right):
    return -np.diag(log_softmax(left @ weights["left.weight"].T @ weights["right.weight"] @ right.T)).mean()


def clinic(has_photo=True, has_loss=False):
    """It takes a photo's mean colours, two measurements, a site and a flag."""
    inputs = {"vitals": (FLOAT, ("batch", 2)), "site": (INTEGER, ("batch",)), "smokes": (BOOLEAN, ("batch", 1))}
    nodes = [node("Gather", "sites.weight site", "place"), node("Cast", "smokes", "habit", to=FLOAT)]
    if has_photo:
        inputs["photo"] = (FLOAT, ("batch", 3, 8, 8))
        nodes += [node("GlobalAveragePool", "photo", "means"), node("Flatten", "means", "colours")]
    nodes += [
        node("Concat", "vitals place habit" + " colours" * has_photo, "features", axis=1),
        node("Gemm", "features head.weight", "risk", transB=1),
    ]
    outputs = {"risk": ("batch", 2)}
    if has_loss:
        inputs["outcome"] = (FLOAT, ("batch", 1))
        nodes += [
            node("Sub", "risk outcome", "errors"),
            node("Mul", "errors errors", "squares"),
            node("ReduceMean", "squares", "loss", keepdims=0),
        ]
        outputs["loss"] = ()
    return named_model(nodes, {"sites.weight": (3, 2), "head.weight": (2, 5 + 3 * has_photo)}, inputs, outputs)


def clinic_risk(weights, vitals, site, smokes, *colours):
    features = np.column_stack([vitals, weights["sites.weight"][site], smokes, *colours])
    return features @ weights["head.weight"].T


def write_arrays(folder, arrays):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return str(folder)


def write_patients(folder, has_photo):
    """Returns the table, and the arguments of clinic_risk()."""
    random = np.random.default_rng(0)
    vitals, site, smokes = random.normal(size=(12, 2)).round(3), np.arange(12) % 3, np.arange(12) % 4 == 0
    colours = random.integers(0, 256, (12, 3), np.uint8)
    text = io.StringIO()
    rows = csv.writer(text, delimiter=";")
    rows.writerow(["photo"] * has_photo + ["pulse", "Site", "weight", "smokes", "outcome"])
    rows.writerow([""] * has_photo + ["1/min", "-", "kg", "", ""])
    for index in range(12):
        Image.new("RGB", (8, 8), tuple(colours[index])).save(folder / f"{index:02}.png")
        pulse, weight = (f"{number:.4f}".replace(".", ",") for number in vitals[index])
        cells = [pulse, site[index], weight, "yes" if smokes[index] else "no", index % 2]
        rows.writerow([f"{index:02}.png"] * has_photo + cells)
    (folder / "patients.csv").write_text(text.getvalue())
    return folder / "patients.csv", (vitals, site, smokes, *[(colours / 255 - 0.5) / 0.25] * has_photo)
