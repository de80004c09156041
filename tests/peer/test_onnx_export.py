"""ONNX Runtime runs the export of each family and task, at other batches than the job's, as `predict` does."""

import json

import numpy as np
import pytest
from PIL import Image

from exports import (
    CLASSIFIER,
    FITTING_STEPS,
    TOLERANCE,
    Export,
    assert_same_answers,
    check_detector,
    check_segmenter,
    softmax,
    train_from_random_weights,
    write_arrays,
)
from harness import Daemon, phased_job, tiny_job
from sample_data import write_image_folder

pytestmark = pytest.mark.full


@pytest.fixture
def ctl(tmp_path):
    with Daemon(tmp_path) as daemon:
        yield daemon.ctl


# Each is the job's `model`, its samples' shape and its task.
ROWS = {
    "resnet18": ({"name": "resnet18"}, (3, 40, 56), "classify"),
    "resnet50-grey": ({"name": "resnet50", "global_pool": "catavgmax"}, (1, 64, 64), "multilabel"),
    "efficientnet_b0": ({"name": "efficientnet_b0", "drop_path_rate": 0.1}, (3, 64, 64), "regress"),
    "densenet121": ({"name": "densenet121", "global_pool": "avgmax"}, (3, 64, 64), "classify"),
    "vit": ({"name": "vit_tiny_patch16_224", "drop_rate": 0.1}, (3, 32, 48), "classify"),
    "vit-avg": ({"name": "vit_tiny_patch16_224", "global_pool": "avg"}, (3, 48, 32), "regress"),
    "vit-max": ({"name": "vit_tiny_patch16_224", "global_pool": "max"}, (3, 32, 32), "multilabel"),
    "vit-lora": ({"name": "vit_tiny_patch16_224", "lora": {"rank": 4, "alpha": 400}}, (3, 32, 32), "classify"),
    "convnext": ({"name": "convnext_tiny"}, (3, 70, 96), "classify"),
    "convnext-one-pixel": ({"name": "convnext_tiny"}, (3, 32, 32), "regress"),
    "dinov2-as-trained": ({"name": "vit_small_patch14_dinov2", "global_pool": "cattokenavg"}, (3, 28, 28), "regress"),
    "dinov2": ({"name": "vit_small_patch14_dinov2", "position_grid": [5, 5]}, (3, 28, 42), "classify"),
}


@pytest.mark.parametrize("name", ROWS)
def test_a_row_of_outputs(ctl, name):
    model, shape, task = ROWS[name]
    random = np.random.default_rng(0)
    x = random.normal(size=(7, *shape)) + random.normal(size=(7, shape[0], 1, 1))
    targets = {
        "classify": np.arange(7) % 3,
        "multilabel": (np.arange(21).reshape(7, 3) % 2).astype(np.float32),
        "regress": random.normal([20, -3, 0], [5, 1, 0.5], (7, 3)).astype(np.float32),
    }
    data = write_arrays(ctl.folder / "set", x, targets[task])
    if task == "regress":
        data |= {"target_mean": [20, -3, 0], "target_std": [5, 1, 0.5]}
    job = {"task": task, "model": model, "data": data, "batch": 6, "optimizer": {"ema": 0.5}}
    job = train_from_random_weights(ctl, job | FITTING_STEPS)
    export = Export(ctl, job)
    assert export.signature() == {"image": ["batch", *shape], "values" if task == "regress" else "logits": ["batch", 3]}
    assert export.metadata["task"] == task
    operators = export.operators()
    assert "Conv" in operators
    assert "Transpose" not in operators or "LayerNormalization" in operators

    outputs = export(x)
    answers = {"classify": softmax(outputs), "multilabel": 1 / (1 + np.exp(-outputs)), "regress": outputs}
    predictions = ctl.json("predict", job["id"], "set/x.npy")["predictions"]
    predicted = [one["values" if task == "regress" else "probabilities"] for one in predictions]
    assert_same_answers(np.array(predicted), answers[task])


SEGMENTERS = {
    "unet-2d": ({"name": "unet", "filters": [8, 12, 16, 16], "norm": "batch"}, 3, [32, 48]),
    "unet-3d": ({"name": "unet", "filters": [4, 8, 8], "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]]}, 2, [8, 16, 24]),
    "unet-on-slices": ({"name": "unet", "filters": [4, 8, 8]}, 2, [16, 1, 24]),
    "unet-on-resnet-grey": ({"name": "unet", "backbone": "resnet18"}, 1, [64, 96]),
    "unet-on-densenet": ({"name": "unet", "backbone": "densenet121"}, 3, [64, 64]),
    "unet-on-convnext": ({"name": "unet", "backbone": "convnext_tiny"}, 3, [64, 64]),
    "unet3d": ({"name": "unet3d", "filters": [4, 8, 12]}, 1, [8, 16, 24]),
}


@pytest.mark.parametrize("name", SEGMENTERS)
def test_a_segmenter(ctl, name):
    check_segmenter(ctl, *SEGMENTERS[name])


@pytest.mark.parametrize("keys", [{}, {"normalization": ["case"]}])
def test_a_segmenters_metadata_prepares_an_image(ctl, keys):
    random = np.random.default_rng(0)
    photos = random.integers([256, 128, 200], size=(4, 32, 48, 3)).astype(np.uint8)
    for index, pixels in enumerate(photos):
        for folder, array in (("images", pixels), ("masks", np.uint8(200) * (pixels[..., 0] > 128))):
            (ctl.folder / "set" / folder).mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(ctl.folder / f"set/{folder}/{index}.png")
    job = {"model": {"name": "unet", "filters": [8, 8]}, "data": {"train": "set"} | keys, "shape": [32, 48], "batch": 2}
    job = ctl.train(job | {"steps": 60, "optimizer": {"name": "adamw", "lr": 0.02}, "validation": {"every_epochs": 60}})
    export = Export(ctl, job)
    steps = export.preprocessing
    assert (steps["normalization"], steps["clip"], steps["overlap"]) == (["case" if keys else "fixed"], [], 0.5)
    image = photos[0] / 255
    mean, std = (image.mean((0, 1)), image.std((0, 1))) if keys else (steps["mean"], steps["std"])
    (logits,) = export(((image - mean) / std).transpose(2, 0, 1)[None])

    ctl("predict", job["id"], "set/images/0.png", "-o", "masks")
    mask = np.asarray(Image.open(ctl.folder / "masks/0.png"))
    is_clear = abs(logits[0] - logits[1]) > TOLERANCE
    assert set(mask[is_clear]) == {0, 200}
    values = [steps["labels"][name] for name in json.loads(export.metadata["classes"])]
    assert np.array_equal(mask[is_clear], np.take(values, logits.argmax(0))[is_clear])


DETECTORS = {
    "resnet18": {"filters": [32, 32, 24]},
    "efficientnet_b0": {"backbone": "efficientnet_b0", "filters": [16, 24], "pyramid": [4, 8, 16, 32, 64]},
    "convnext-without-a-tower": {"backbone": "convnext_tiny", "filters": [16], "pyramid": [8, 16]},
}


@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector(ctl, name):
    assert "Resize" in check_detector(ctl, DETECTORS[name]).operators()


def test_a_vit_that_changed_its_size_takes_that_of_its_checkpoint(ctl):
    data = {"train": write_image_folder(ctl.folder / "photos", 12), "crop_pct": 1}
    phases = [{"epochs": 1, "size": 28}, {"epochs": 1, "size": 56}]
    job = phased_job(phases, model={"name": "vit_small_patch14_dinov2"}, data=data | {"validation_fraction": 0})
    job = train_from_random_weights(ctl, job)
    export = Export(ctl, job)
    assert export.preprocessing["input_size"] == [3, 56, 56]
    Image.fromarray(np.random.default_rng(0).integers(256, size=(56, 56, 3), dtype=np.uint8)).save(
        ctl.folder / "photo.png"
    )
    (prediction,) = ctl.json("predict", job["id"], "photo.png")["predictions"]
    assert prediction["probabilities"] == pytest.approx(export.example(CLASSIFIER)["probabilities"], abs=TOLERANCE)


@pytest.mark.parametrize("crop_mode", ["center", "center_floor", "squash"])
def test_the_manuals_example_resizes_and_crops_as_predict_does(ctl, crop_mode):
    data = {"train": write_image_folder(ctl.folder / "photos", 12), "crop_mode": crop_mode, "crop_pct": 0.9}
    job = tiny_job(model={"name": "vit_tiny_patch16_224"}, data=data | {"interpolation": "bicubic"}, size=32)
    job = train_from_random_weights(ctl, job)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 73, 3), dtype=np.uint8)).save(
        ctl.folder / "photo.png"
    )
    (prediction,) = ctl.json("predict", job["id"], "photo.png")["predictions"]
    answers = Export(ctl, job).example(CLASSIFIER)["probabilities"]
    assert prediction["probabilities"] == pytest.approx(answers, abs=TOLERANCE)
