"""Built-in models as ONNX files. tests/peer/test_onnx_export.py has every family and task."""

import json

import numpy as np
import pytest
from PIL import Image

import traind
from exports import CLASSIFIER, TOLERANCE, Export, check_detector, check_segmenter
from harness import light_job, tiny_job
from sample_data import write_image_folder


def test_the_manuals_example_and_our_own_importer_predict_as_the_job(ctl):
    data = {"train": write_image_folder(ctl.folder / "photos", 12), "mean": 0.4, "std": 0.3, "crop_pct": 0.8}
    job = ctl.train(tiny_job(data=data, size=16, optimizer={"name": "sgd", "lr": 0.001, "ema": 0.5}))
    export = Export(ctl, job)
    assert export.signature() == {"image": ["batch", 3, 16, 16], "logits": ["batch", 3]}
    assert set(export.operators()) == {"Conv", "BatchNormalization", "Relu", "MaxPool", "Add", "Reshape", "Gemm"}
    assert json.loads(export.metadata["classes"]) == ["blue", "green", "red"]

    pixels = np.random.default_rng(0).integers(256, size=(30, 45, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(ctl.folder / "photo.png")
    synthetic = {"format": "synthetic", "samples": 4}
    imported = ctl.train({"model": {"onnx": "model.onnx"}, "data": synthetic, "batch": 2, "max_steps": 0})
    answers = export.example(CLASSIFIER)["probabilities"]
    for each in (job, imported):
        (prediction,) = ctl.json("predict", each["id"], "photo.png")["predictions"]
        assert prediction["probabilities"] == pytest.approx(answers, abs=TOLERANCE)


def test_a_segmenter_gives_its_finest_logits(ctl):
    export = check_segmenter(ctl, {"name": "unet", "filters": [4, 6, 8, 8]}, 2, [16, 24])
    assert not {"Transpose", "Reshape"} & set(export.operators())


@pytest.mark.slow
def test_the_manuals_example_finds_a_detectors_boxes(ctl):
    check_detector(ctl, {"filters": [16, 16]})


def test_every_client_gets_the_same_file(ctl):
    job = ctl.train(light_job(), "-o", "run.onnx")
    assert Export(ctl, job).preprocessing["overlap"] == 0.5
    traind.Client(state_dir=ctl.state).export(job["id"], ctl.folder / "python.onnx")
    assert len({(ctl.folder / f"{name}.onnx").read_bytes() for name in ("run", "model", "python")}) == 1
