"""Jobs whose ONNX exports are compared with their predictions."""

import json
import re
from contextlib import chdir

import numpy as np
import onnx
import onnxruntime
from PIL import Image
from safetensors.numpy import load, save_file

from harness import ROOT
from sample_data import write_coco

TOLERANCE = 1e-4
# Batch norms' statistics need this many steps to fit random weights.
FITTING_STEPS = {"steps": 40, "validation": {"every_epochs": 40}}
SETUP, CLASSIFIER, DETECTOR = re.findall(
    r"^```python no-run\n(.*?)^```", (ROOT / "docs/export.md").read_text(), re.M | re.S
)


def random_like(name, tensor, random):
    if tensor.dtype != np.float32 or "running_" in name:
        return tensor
    if name.endswith("bias"):
        return random.normal(0, 0.2, tensor.shape).astype(np.float32)
    if tensor.ndim == 1:
        return random.uniform(0.5, 1, tensor.shape).astype(np.float32)
    values = random.standard_normal(tensor.shape, np.float32)
    if not name.endswith("weight"):
        return values / 2
    # A ReLU's outputs are positive, so the row with the largest sum would win everywhere.
    return (values - values.mean(tuple(range(1, values.ndim)), keepdims=True)) / tensor[0].size ** 0.5


def train_from_random_weights(ctl, job, **given):
    """New models start with branches at zero and with equal norms, which would hide a wrong operator."""
    start = load(ctl.weights(ctl.train(job | {"max_steps": 0})["id"]))
    random = np.random.default_rng(0)
    path = ctl.folder / "random.safetensors"
    save_file({name: random_like(name, start[name], random) for name in sorted(start)} | given, path)
    optimizer = {"name": "sgd", "lr": 1e-4} | job.get("optimizer", {})
    return ctl.train(job | {"model": job["model"] | {"weights": str(path)}, "optimizer": optimizer})


class Export:
    """A job's checked export, which is model.onnx in the client's folder."""

    def __init__(self, ctl, job):
        self.path = ctl.folder / "model.onnx"
        ctl("export", job["id"], "-o", self.path)
        onnx.checker.check_model(self.path, full_check=True)
        self.session = onnxruntime.InferenceSession(self.path)
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.preprocessing = json.loads(self.metadata["preprocessing"])

    def signature(self):
        return {value.name: value.shape for value in (*self.session.get_inputs(), *self.session.get_outputs())}

    def operators(self):
        return [node.op_type for node in onnx.load(self.path).graph.node]

    def __call__(self, batch):
        """The first output, which must not depend on how the samples are batched."""
        whole, first = (self.session.run(None, {"image": x.astype(np.float32)})[0] for x in (batch, batch[:1]))
        np.testing.assert_allclose(first, whole[:1], rtol=TOLERANCE, atol=TOLERANCE)
        return whole.astype(np.float64)

    def example(self, block):
        """The variables that one of the manual's examples leaves, for photo.png."""
        variables = {}
        with chdir(self.path.parent):
            exec(SETUP + block, variables)
        return variables


def softmax(logits):
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def assert_same_answers(predicted, exported):
    assert np.ptp(predicted, axis=0).max() > 100 * TOLERANCE, "the answers hardly depend on the samples"
    print(f"largest difference: {np.abs(exported - predicted).max():.1e}")
    np.testing.assert_allclose(exported, predicted, rtol=0, atol=TOLERANCE)


def write_arrays(folder, x, y):
    folder.mkdir()
    np.save(folder / "x.npy", x.astype(np.float32))
    np.save(folder / "y.npy", y)
    return {"train": str(folder), "validation": str(folder)}


def check_segmenter(ctl, model, channels, sides):
    """`predict` gives only masks, so the probabilities are compared through the validation's cross-entropy."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(3, channels, *sides)), random.integers(3, size=(3, *sides), dtype=np.uint8)
    data = write_arrays(ctl.folder / "patches", x, y)
    job = {"model": model, "data": data, "shape": sides, "batch": 2, "loss": {"name": "cross_entropy"}}
    job = train_from_random_weights(ctl, job | FITTING_STEPS)
    export = Export(ctl, job)
    assert export.signature() == {"image": ["batch", channels, *sides], "logits": ["batch", 3, *sides]}
    probabilities = softmax(export(x))
    loss = -np.log(np.take_along_axis(probabilities, y[:, None].astype(int), 1)).mean()
    assert abs(loss - job["best_validation"]["loss"]) < TOLERANCE / 10

    names = [f"{index}.npy" for index in range(len(x))]
    for name, sample in zip(names, x, strict=True):
        np.save(ctl.folder / name, sample.astype(np.float32))
    ctl("predict", job["id"], *names, "-o", "masks")
    masks = np.stack([np.load(ctl.folder / "masks" / name) for name in names])
    assert len(np.unique(masks)) > 1
    chosen = np.take_along_axis(probabilities, masks[:, None].astype(int), 1)[:, 0]
    np.testing.assert_allclose(chosen, probabilities.max(1), rtol=0, atol=TOLERANCE)
    return export


def check_detector(ctl, model, height=64, width=96):
    """The photo is as wide as the frame and less high, so it is padded but not resized."""
    random = np.random.default_rng(0)
    photos = random.integers(256, size=(4, height - 20, width, 3), dtype=np.uint8)
    train = write_coco(ctl.folder / "boxes", [(pixels, [(8, 4, 30, 24, n % 2)]) for n, pixels in enumerate(photos)])
    job = {"model": {"name": "detector"} | model, "data": {"train": train, "validation": train}, "batch": 2}
    job |= FITTING_STEPS | {"shape": [height, width]}
    job = train_from_random_weights(ctl, job, **{"head.bias": np.full(2, 4.5, np.float32)})  # Scores start low.
    export = Export(ctl, job)
    locations = sum(-(-height // stride) * -(-width // stride) for stride in job["spec"]["model"]["pyramid"])
    assert export.signature() == {
        "image": ["batch", 3, height, width],
        "boxes": ["batch", locations, 4],
        "scores": ["batch", locations, 2],
    }
    export(random.normal(size=(3, 3, height, width)))

    Image.fromarray(photos[0]).save(ctl.folder / "photo.png")
    (prediction,) = ctl.json("predict", job["id"], "photo.png")["predictions"]
    example = export.example(DETECTOR)
    assert len(prediction["boxes"]) > 5
    kept = set()
    for box in prediction["boxes"]:
        corners = [box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]]
        scores = example["scores"][:, example["classes"].index(box["label"])]
        # `predict` rounds to hundredths of a pixel.
        (near,) = np.nonzero(abs(example["boxes"] - corners).max(1) <= 0.005 + TOLERANCE * width)
        location = near[abs(scores[near] - box["score"]).argmin()]
        assert abs(scores[location] - box["score"]) <= TOLERANCE
        kept.add((box["label"], *example["boxes"][location]))
    # It suppresses the rounded boxes, so a pair whose IoU is at the limit can go the other way.
    assert len(kept ^ {(name, *box) for name, _, box in example["found"]}) <= len(kept) // 50
    return export
