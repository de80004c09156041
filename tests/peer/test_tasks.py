"""Every task's losses and gradients beside PyTorch's, and its scores beside scikit-learn's.

The models are tiny and smooth. One step of plain SGD shows the gradient, and the validation after it the scores.
"""

import os
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.numpy import load
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

from graphs import model_of, node, save
from harness import Daemon

pytestmark = pytest.mark.filterwarnings("ignore:::sklearn")

TOLERANCE = 1e-5
BATCH, VALIDATED, OUTPUTS, LR = 12, 19, 7, 0.25
WEIGHTS = [0.5, 3, 0, 1.25, 2, 0.75, 0.75]
HAS_TWO_CORES = len(os.sched_getaffinity(0)) >= 2

# No micro-batch or share divides the validation set, and the last micro-batch of a step is shorter.
LAYOUTS = {
    "whole": {},
    "micro-batches": {"micro_batch": 5},
    "two ranks": {"devices": 2},
    "both": {"devices": 2, "micro_batch": 4},
}


def make_data():
    """By task: x and y. The first BATCH samples are trained on, and the last four repeat earlier inputs."""
    random = np.random.default_rng(0)
    count = BATCH + VALIDATED
    x = random.normal(size=(count, 5)).astype(np.float32)
    x[-4:] = x[BATCH : BATCH + 4]
    # Training has neither class 5 nor 6, and validation has no 4 and no 5.
    labels = np.r_[[0, 0, 0, 0, 0, 1, 1, 2, 3, 3, 3, 4], random.choice([0, 1, 2, 3, 6], VALIDATED)]
    tags = random.random((count, OUTPUTS)) < 0.4
    tags[BATCH:, 1], tags[BATCH:, 2], tags[:BATCH, 3] = False, True, False
    values = (random.normal(size=(count, OUTPUTS)) * 1.5).astype(np.float32)
    values[:, 1] = 0.5
    images = random.normal(size=(count, 5, 4, 6)).astype(np.float32)
    masks = random.integers(0, OUTPUTS, (count, 4, 6))
    masks[::3] //= 3  # So the samples differ in weight.
    return {"classify": (x, labels), "multilabel": (x, tags), "regress": (x, values), "segment": (images, masks)}


def make_weights():
    random = np.random.default_rng(1)
    shapes = {"hidden.weight": (6, 5), "hidden.bias": (6,), "fc.weight": (OUTPUTS, 6), "fc.bias": (OUTPUTS,)}
    weights = {name: random.normal(0, 0.7, shape).astype(np.float32) for name, shape in shapes.items()}
    # Outputs 5 and 6 are tied, and stay so in a classifier.
    weights["fc.weight"][6], weights["fc.bias"][5:] = weights["fc.weight"][5], 1
    return weights


DATA, START = make_data(), make_weights()


def graph_for(task):
    if task == "segment":
        layer, shapes = partial(node, "Conv"), (("batch", 5, 4, 6), ("batch", OUTPUTS, 4, 6))
        weights = {name: one[..., None, None] if one.ndim == 2 else one for name, one in START.items()}
    else:
        layer, shapes, weights = partial(node, "Gemm", transB=1), (("batch", 5), ("batch", OUTPUTS)), START
    nodes = [layer("x hidden.weight hidden.bias", "a"), node("Tanh", "a", "b"), layer("b fc.weight fc.bias", "y")]
    return model_of(nodes, weights, *shapes)


def forward(weights, x):
    hidden = functional.linear(
        torch.tensor(x).double().movedim(1, -1), weights["hidden.weight"], weights["hidden.bias"]
    )
    return functional.linear(hidden.tanh(), weights["fc.weight"], weights["fc.bias"]).movedim(-1, 1)


def softmax_focal(logits, labels, weight, gamma):
    each = functional.cross_entropy(logits, labels, reduction="none")
    counts = torch.ones_like(each) if weight is None else weight[labels]
    return (counts * (1 - (-each).exp()) ** gamma * each).sum() / counts.sum()


def sigmoid_focal(logits, tags, weight, gamma):
    each = sigmoid_focal_loss(logits, tags, alpha=-1, gamma=gamma)
    return (each if weight is None else each * (tags * weight + 1 - tags)).mean()


def dice_and_cross_entropy(logits, masks, weight, smoothing):
    predicted, labelled = logits.softmax(1), functional.one_hot(masks, OUTPUTS).movedim(-1, 1)
    dice = (2 * (predicted * labelled).sum((2, 3)) + 1e-6) / ((predicted + labelled).sum((2, 3)) + 1e-6)
    each = [
        functional.cross_entropy(one[None], mask[None], weight, label_smoothing=smoothing)
        for one, mask in zip(logits, masks, strict=True)
    ]
    return (1 - dice[:, 1:].mean() + torch.stack(each).mean()) / 2


def peer_loss(task, loss, outputs, y):
    """`loss` is a resolved spec's."""
    y = torch.tensor(y) if task in ("classify", "segment") else torch.tensor(y).double()
    weight = torch.tensor(loss["class_weights"]).double() if "class_weights" in loss else None
    smoothing = loss.get("label_smoothing", 0)
    focal = softmax_focal if task == "classify" else sigmoid_focal
    return {
        "cross_entropy": lambda: functional.cross_entropy(outputs, y, weight, label_smoothing=smoothing),
        "focal": lambda: focal(outputs, y, weight, loss["gamma"]),
        "bce": lambda: functional.binary_cross_entropy_with_logits(outputs, y, pos_weight=weight),
        "mse": lambda: functional.mse_loss(outputs, y),
        "l1": lambda: functional.l1_loss(outputs, y),
        "huber": lambda: functional.huber_loss(outputs, y, delta=loss["delta"]),
        "dice_ce": lambda: dice_and_cross_entropy(outputs, y, weight, smoothing),
    }[loss["name"]]()


def agreement(truth, predicted, **options):
    """A score that scikit-learn leaves undefined is NaN."""
    *scores, samples = metrics.precision_recall_fscore_support(truth, predicted, zero_division=np.nan, **options)
    return samples, dict(zip(("precision", "recall", "f1"), scores, strict=True))


def class_scores(y, probabilities):
    predicted = probabilities.argmax(1)
    assert np.array_equal(probabilities[:, 5], probabilities[:, 6])
    overall = {
        "top1": metrics.accuracy_score(y, predicted),
        "top5": metrics.top_k_accuracy_score(y, probabilities, k=5, labels=range(OUTPUTS)),
        "macro_f1": metrics.f1_score(y, predicted, average="macro"),
    }
    return overall, *agreement(y, predicted, labels=range(OUTPUTS))


def tag_scores(y, probabilities):
    assert np.array_equal(probabilities[:4], probabilities[-4:])
    overall = {
        "map": metrics.average_precision_score(y, probabilities),
        "macro_f1": metrics.f1_score(y, probabilities > 0.5, average="macro"),
    }
    samples, each = agreement(y, probabilities > 0.5)
    each["f1"] = metrics.f1_score(y, probabilities > 0.5, average=None)
    return overall, samples, each | {"ap": metrics.average_precision_score(y, probabilities, average=None)}


def value_scores(y, values):
    scorers = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    y = y.astype(float)
    each = {name: score(y, values, multioutput="raw_values") for name, score in scorers.items()}
    return {name: score(y, values) for name, score in scorers.items()}, [len(y)] * OUTPUTS, each


def mask_scores(y, predicted):
    """Each class's mean over the samples in which it is labelled or predicted. The background is left out."""
    options = {"labels": range(1, OUTPUTS), "average": None}
    pairs = [(one.ravel(), other.ravel()) for one, other in zip(y, predicted, strict=True)]
    dice = np.array([metrics.f1_score(*pair, zero_division=np.nan, **options) for pair in pairs])
    iou = np.where(np.isnan(dice), np.nan, [metrics.jaccard_score(*pair, **options) for pair in pairs])
    each = {"dice": np.nanmean(dice, 0), "iou": np.nanmean(iou, 0)}
    samples = [(y == label).any((1, 2)).sum() for label in options["labels"]]
    return {name: one.mean() for name, one in each.items()}, samples, each


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for task, arrays in DATA.items():
        save(graph_for(task), folder / task / "model.onnx")
        for part, rows in (("train", slice(BATCH)), ("validation", slice(BATCH, None))):
            (folder / task / part).mkdir()
            for name, array in zip("xy", arrays, strict=True):
                np.save(folder / task / part / f"{name}.npy", array[rows])
    with Daemon(folder, *(["--devices", "cpu:0,cpu:1"] if HAS_TWO_CORES else [])) as daemon:
        yield daemon.ctl


def job_for(task, loss, **fields):
    return {
        "task": task,
        "model": {"onnx": f"{task}/model.onnx"},
        "data": {"train": f"{task}/train", "validation": f"{task}/validation"},
        "loss": loss,
        "batch": BATCH,
        "epochs": 1,
        "optimizer": {"name": "sgd", "lr": LR, "momentum": 0},
        "schedule": {"name": "constant", "warmup_epochs": 0},
    } | fields


def predictions_of(ctl, job, task):
    if task == "segment":
        ctl("predict", job["id"], "segment/validation/x.npy", "-o", job["id"])
        return np.load(ctl.folder / job["id"] / "x.npy")
    answers = ctl.json("predict", job["id"], f"{task}/validation/x.npy")["predictions"]
    return np.array([one["values" if task == "regress" else "probabilities"] for one in answers])


def close(expected):
    return pytest.approx(expected, rel=TOLERANCE, abs=1e-7)


def assert_step(ctl, job, loss_of):
    """Returns the weights after it."""
    start = {name: torch.tensor(one, dtype=torch.float64, requires_grad=True) for name, one in START.items()}
    loss = loss_of(start)
    loss.backward()
    assert ctl.losses(job["id"]) == [(1, close(loss.item()))]
    exported = load(ctl.weights(job["id"]))
    trained = {name: torch.tensor(exported[name]).double().reshape(one.shape) for name, one in start.items()}
    for name, one in start.items():
        # The second term is the rounding of the stored weight.
        bound = TOLERANCE * one.grad.abs() + 2**-23 * one.detach().abs().max() / LR
        assert ((one.detach() - trained[name]) / LR - one.grad).abs().le(bound).all(), name
    return trained


CASES = [
    ("classify", {"name": "cross_entropy"}, ["whole", "both"]),
    ("classify", {"class_weights": WEIGHTS, "label_smoothing": 0.1}, LAYOUTS),
    ("classify", {"name": "focal"}, ["whole"]),
    ("classify", {"name": "focal", "gamma": 0.5, "class_weights": "balanced"}, ["both"]),
    ("multilabel", {"name": "bce"}, ["whole", "both"]),
    ("multilabel", {"class_weights": WEIGHTS}, ["micro-batches", "two ranks"]),
    ("multilabel", {"name": "focal"}, ["whole"]),
    ("multilabel", {"name": "focal", "gamma": 0.5, "class_weights": "balanced"}, ["both"]),
    ("regress", {"name": "mse"}, ["whole", "both"]),
    ("regress", {"name": "l1"}, ["micro-batches"]),
    ("regress", {"name": "huber"}, ["whole"]),
    ("regress", {"name": "huber", "delta": 0.3}, ["two ranks"]),
    ("segment", {"name": "dice_ce"}, ["both"]),
    ("segment", {"name": "dice_ce", "class_weights": {"0": 0.1, "3": 4}, "label_smoothing": 0.1}, ["whole", "both"]),
    ("segment", {"name": "cross_entropy", "class_weights": WEIGHTS, "label_smoothing": 0.1}, ["whole", "both"]),
]
SCORERS = {"classify": class_scores, "multilabel": tag_scores, "regress": value_scores, "segment": mask_scores}


@pytest.mark.parametrize(
    ("task", "loss", "layout"),
    [
        pytest.param(
            task, loss, layout, id=f"{task}, {loss.get('name', 'default')} {sorted(loss.keys() - {'name'})}, {layout}"
        )
        for task, loss, layouts in CASES
        for layout in layouts
    ],
)
def test_a_step_and_its_validation(ctl, task, loss, layout):
    if "devices" in LAYOUTS[layout] and not HAS_TWO_CORES:
        pytest.skip("two CPU devices take two cores")
    x, y = DATA[task]
    job = ctl.train(job_for(task, loss, **LAYOUTS[layout]))
    resolved = job["spec"]["loss"]
    assert {key: resolved[key] for key in loss.keys() - {"class_weights"}}.items() <= loss.items()
    assert ("class_weights" in resolved) == ("class_weights" in loss)
    trained = assert_step(ctl, job, lambda start: peer_loss(task, resolved, forward(start, x[:BATCH]), y[:BATCH]))

    outputs, validation = forward(trained, x[BATCH:]), job["validation"]
    assert validation["loss"] == close(peer_loss(task, resolved | {"label_smoothing": 0}, outputs, y[BATCH:]).item())
    predictions = predictions_of(ctl, job, task)
    expected = {"classify": outputs.softmax(1), "multilabel": outputs.sigmoid(), "segment": outputs.argmax(1)}
    np.testing.assert_allclose(predictions, expected.get(task, outputs), rtol=TOLERANCE, atol=1e-6)
    overall, samples, each = SCORERS[task](y[BATCH:], predictions)
    assert validation["scores"] == close(overall)
    assert [int(one["samples"]) for one in validation["classes"]] == list(samples)
    for index, one in enumerate(validation["classes"]):
        assert one["scores"] == close({name: row[index] for name, row in each.items() if not np.isnan(row[index])})


def test_balanced_and_named_weights_become_lists(ctl):
    def resolved(task, weights):
        return ctl.json("plan", job_for(task, {"class_weights": weights}))["spec"]["loss"]["class_weights"]

    labels, tags = DATA["classify"][1][:BATCH], DATA["multilabel"][1][:BATCH]
    present = compute_class_weight("balanced", classes=np.unique(labels), y=labels)
    assert resolved("classify", "balanced") == close([*present, 1, 1])
    sides = [compute_class_weight("balanced", classes=np.unique(column), y=column) for column in tags.T]
    assert resolved("multilabel", "balanced") == close([one[-1] / one[0] for one in sides])
    assert resolved("classify", {"1": 3, "6": 0.5}) == [1, 3, 1, 1, 1, 1, 0.5]


def test_mixed_labels_are_weighted_as_probabilities(ctl):
    """With one input for all samples, the loss is the same however they are mixed."""
    x, labels = DATA["classify"][0][[0] * BATCH], DATA["classify"][1][:BATCH]
    (ctl.folder / "alike").mkdir()
    np.save(ctl.folder / "alike/x.npy", x)
    np.save(ctl.folder / "alike/y.npy", labels)
    loss = {"class_weights": WEIGHTS, "label_smoothing": 0.1}
    job = ctl.train(job_for("classify", loss, data={"train": "alike", "augment": {"mixup": 1}}))
    rows, weight = torch.eye(OUTPUTS).double()[labels], torch.tensor(WEIGHTS).double()
    assert_step(ctl, job, lambda start: functional.cross_entropy(forward(start, x), rows, weight, label_smoothing=0.1))


def test_evaluate_lists_the_confusion_and_the_worst_mistakes(ctl):
    job = ctl.train(job_for("classify", {"class_weights": [*WEIGHTS[:2], 1, *WEIGHTS[3:]]}))
    y, probabilities = DATA["classify"][1][BATCH:], predictions_of(ctl, job, "classify")
    predicted = probabilities.argmax(1)
    assert 5 in predicted  # It is tied with class 6.
    result = ctl.json("evaluate", job["id"], "--mistakes", 6)
    assert (result["loss"], result["scores"]) == (job["validation"]["loss"], job["validation"]["scores"])
    matrix = np.zeros((OUTPUTS, OUTPUTS), int)
    for cell in result["confusion"]:
        matrix[int(cell["label"]), int(cell["predicted"])] = cell["count"]
    assert np.array_equal(matrix, metrics.confusion_matrix(y, predicted, labels=range(OUTPUTS)))
    losses = -np.log(probabilities[np.arange(VALIDATED), y])
    worst = [index for index in np.argsort(-losses, kind="stable") if predicted[index] != y[index]][:6]
    expected = [(str(index), str(y[index]), str(predicted[index]), close(losses[index])) for index in worst]
    assert [(one["path"], one["label"], one["predicted"], one["loss"]) for one in result["mistakes"]] == expected
