"""The fields of a recipe at work, going on from another job, and the full-scale examples."""

import json
import os
import struct
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load, load_file

from harness import ROOT, Daemon, figures_of, tiny_job
from mock_hub import hub_environment
from object_store import MockStore
from sample_data import write_image_folder, write_npy
from shard_files import photo, tfds_files


def unet_job(**fields):
    """Three steps an epoch, of a model without batch norms."""
    return {
        "model": {"name": "unet3d", "filters": [4, 8]},
        "data": {"format": "synthetic", "samples": 20, "validation_fraction": 0.25},
        "size": 8,
        "batch": 5,
        "epochs": 1,
        "schedule": {"name": "constant", "warmup_epochs": 0},
    } | fields


def checkpoint_file(ctl, job, name, position=-1):
    return load_file(Path(ctl.json("checkpoints", job["id"])["checkpoints"][position]["path"]) / f"{name}.safetensors")


def test_slices_of_any_size_add_up_to_the_batch(ctl):
    optimizer = {"name": "sgd", "lr": 0.1, "clip_norm": 0.1}
    whole, sliced = (ctl.train(unet_job(optimizer=optimizer, **more)) for more in ({}, {"micro_batch": 2}))
    np.testing.assert_allclose(ctl.losses(sliced["id"]), ctl.losses(whole["id"]), rtol=1e-5)
    assert figures_of(sliced["validation"]) == pytest.approx(figures_of(whole["validation"]), rel=1e-3)
    expected = load(ctl.weights(whole["id"]))
    for name, tensor in load(ctl.weights(sliced["id"])).items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-5)
    assert "batch 5 in micro-batches of 2" in ctl("logs", sliced["id"]).stdout


def test_the_moving_average_is_what_is_validated_exported_and_evaluated(ctl):
    initial, plain, averaged = (
        ctl.train(unet_job(max_steps=steps, optimizer={"lr": 0.05, "ema": ema}))
        for steps, ema in ((0, 0), (1, 0), (1, 0.75))
    )
    before, after, average = (load(ctl.weights(job["id"])) for job in (initial, plain, averaged))
    raw = checkpoint_file(ctl, averaged, "optimizer")
    for name in before:
        np.testing.assert_allclose(average[name], (before[name] + after[name]) / 2, atol=1e-6)
        np.testing.assert_allclose(raw[f"{name}.raw"], after[name], atol=1e-6)
    constant = ctl.train(unet_job(max_steps=1, optimizer={"lr": 0.05, "ema": 0.75, "ema_warmup": False}))
    for name, tensor in load(ctl.weights(constant["id"])).items():
        np.testing.assert_allclose(tensor, 0.75 * before[name] + 0.25 * after[name], atol=1e-6)
    assert averaged["validation"]["loss"] != pytest.approx(plain["validation"]["loss"], rel=1e-3)
    assert figures_of(ctl.json("evaluate", averaged["id"])) == pytest.approx(figures_of(averaged["validation"]))


def test_resume_from_ends_as_one_longer_job_would(ctl):
    recipe = {"optimizer": {"ema": 0.5}, "micro_batch": 3, "checkpoint": {"every_steps": 2, "keep_last": 9}}
    whole = ctl.train(unet_job(epochs=2, **recipe))
    first = ctl.train(unet_job(**recipe))
    source = f"job://{first['id']}"
    for address, steps_done in ((source, 3), (f"{source}@2", 2)):
        rest = ctl.train(unet_job(epochs=2, resume_from=address, **recipe))
        assert ctl.losses(rest["id"]) == ctl.losses(whole["id"])[steps_done:]
        assert ctl.weights(rest["id"], "--checkpoint", "latest") == ctl.weights(whole["id"], "--checkpoint", "latest")

    rebatched = ctl.train(unet_job(epochs=2, batch=3, resume_from=source))
    assert [step for step, _ in ctl.losses(rebatched["id"])] == [6, 7, 8, 9, 10]
    assert "its step 3 is this job's step 5" in rebatched["warnings"][0]
    assert "raise epochs" in ctl.refusal("plan", unet_job(resume_from=source))
    other_rule = unet_job(epochs=2, resume_from=source, optimizer={"name": "sgd"})
    assert "its optimizer.name is adamw" in ctl.refusal("plan", other_rule)


def test_a_vit_trains_with_every_augmentation_and_keeps_what_is_frozen(ctl, tmp_path):
    write_image_folder(tmp_path / "photos", 18)
    augment = {"rand_augment": 9, "erase": 0.5, "mixup": 0.8, "cutmix": 1, "mix_batches": 2, "noise": 0.1}
    job = {
        "model": {"name": "vit_tiny_patch16_224", "freeze": ["blocks.?"], "drop_path_rate": 0.1, "drop_rate": 0.1},
        "data": {"train": "photos", "validation": "photos", "augment": augment},
        "size": 16,
        "batch": 5,
        "micro_batch": 2,
        "epochs": 1,
        "optimizer": {"layer_decay": 0.75},
    }
    trained = ctl.train(job)
    before, after = load(ctl.weights(ctl.train(job | {"max_steps": 0})["id"])), load(ctl.weights(trained["id"]))
    moved = {name.split(".")[1] for name in after if "blocks" in name and (before[name] != after[name]).any()}
    assert moved == {"10", "11"}

    # Predicting takes another way from the files to the model than validating does.
    paths = sorted((tmp_path / "photos").glob("*/*"))
    answer = ctl.json("predict", trained["id"], *paths)
    likelihoods = [
        prediction["probabilities"][answer["classes"].index(path.parent.name)]
        for path, prediction in zip(paths, answer["predictions"], strict=True)
    ]
    assert -np.log(likelihoods).mean() == pytest.approx(trained["validation"]["loss"], rel=1e-4)


def test_arrays_are_predicted_sample_by_sample_and_a_profile_needs_no_data(ctl, tmp_path):
    folder = Path(write_npy(tmp_path / "set", 7, float_targets=True))
    data = {"format": "npy", "train": "set", "validation": "set"}
    job = ctl.train(tiny_job(model={"name": "resnet18"}, data=data, micro_batch=2))
    targets = np.load(folder / "y.npy")
    (folder / "y.npy").unlink()
    values = [prediction["values"] for prediction in ctl.json("predict", job["id"], folder / "x.npy")["predictions"]]
    assert ((values - targets) ** 2).mean() == pytest.approx(job["validation"]["loss"], rel=1e-4)

    profile = ctl.json("profile", job["id"])
    stem = next(kernel for kernel in profile["kernels"] if kernel["layer"] == "conv1" and kernel["op"] != "fused")
    assert stem["flops"] == 2 * 4 * (4 * 4 * 64) * (7 * 7 * 3)
    assert sum(kernel["seconds"] for kernel in profile["kernels"]) == pytest.approx(profile["step_seconds"])


def write_photos(folder, classes, each):
    """Many names for one photo."""
    photo = folder.parent / f"{folder.name}.jpg"
    folder.mkdir(parents=True)
    Image.new("RGB", (500, 375)).save(photo)
    for label in range(classes):
        (folder / f"n{label:08}").mkdir()
        for index in range(each):
            os.link(photo, folder / f"n{label:08}" / f"{index}.JPEG")


def write_kits_cases(folder):
    """Cases of 30 slices of 512 x 512, at a spacing that makes them about as large as KiTS19's once resampled."""
    volume = np.zeros((30, 512, 512), np.uint8)
    volume[10:20, 200:300, 200:300], volume[15, 250, 250] = 1, 2
    folder.mkdir(parents=True)
    for case in range(3):
        volume[15, 251, case] = 2  # Copies of one case cannot be split.
        (files := folder / f"case_{case:05}").mkdir()
        nibabel.save(nibabel.Nifti1Image(volume, np.diag([15, 0.8, 0.8, 1])), files / "imaging.nii.gz")
        os.link(files / "imaging.nii.gz", files / "segmentation.nii.gz")


def write_coco_split(folder, split, count):
    """Many names for one photo, each with a box."""
    (folder / split).mkdir(parents=True)
    (folder / "annotations").mkdir(exist_ok=True)
    Image.new("RGB", (640, 480), len(split)).save(photo := folder.parent / f"{split}.jpg")
    images = [{"id": n, "file_name": f"{n:012}.jpg", "width": 640, "height": 480} for n in range(count)]
    for image in images:
        os.link(photo, folder / split / image["file_name"])
    boxes = [{"id": n, "image_id": n, "category_id": n % 80, "bbox": [9, 9, 99, 99]} for n in range(count)]
    classes = [{"id": n, "name": f"class {n}"} for n in range(80)]
    text = json.dumps({"images": images, "annotations": boxes, "categories": classes})
    (folder / f"annotations/instances_{split}.json").write_text(text)


def cached_model(home, name):
    path = home / "hub" / f"models--timm--{name}" / "snapshots/main/model.safetensors"
    path.parent.mkdir(parents=True)
    (path.parent / "config.json").write_text("{}")
    return path


def write_mae_encoder(path, width=1024, depth=24):
    """A sparse file of zeros, with no head."""
    shapes = {"cls_token": [1, 1, width], "pos_embed": [1, 197, width]}
    modules = {"patch_embed.proj": [width, 3, 16, 16], "norm": [width]}
    block = {"norm1": [width], "norm2": [width], "attn.qkv": [3 * width, width], "attn.proj": [width, width]}
    block |= {"mlp.fc1": [4 * width, width], "mlp.fc2": [width, 4 * width]}
    modules |= {f"blocks.{index}.{name}": shape for index in range(depth) for name, shape in block.items()}
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * int(np.prod(shape))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(path, 8 + len(text) + end)


def put_tfds_imagenet(store):
    tiny = photo(0, 0, side=1, kind="bmp")
    examples = [{"image": tiny, "label": label} for label in range(1000)]
    splits = {"train": examples * 2, "validation": examples}
    synsets = [f"n{label:08}" for label in range(1000)]
    for name, content in tfds_files(splits, {"label": synsets}, "imagenet2012").items():
        store.put(f"your-bucket/tensorflow_datasets/imagenet2012/5.1.0/{name}", content)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The client of a daemon that has data and weights of the shapes that the examples name."""
    folder = tmp_path_factory.mktemp("stand-ins")
    write_photos(folder / "photos", 4, 10)
    for index in range(4):  # Copies of one photo cannot be split.
        Image.new("RGB", (500, 375), (index, 99, 0)).save(folder / f"photos/n{index:08}/other.png")
    write_photos(folder / "imagenet/train", 1000, 5)
    write_photos(folder / "imagenet/val", 1000, 1)
    write_kits_cases(folder / "kits19/data")
    write_coco_split(folder / "coco", "train2017", 160)
    write_coco_split(folder / "coco", "val2017", 80)
    write_mae_encoder(cached_model(folder / "hf", "vit_large_patch16_224.mae"))
    offline = hub_environment(folder / "hf", "", HF_HUB_OFFLINE="1")
    with (
        MockStore() as store,
        Daemon(folder, "--data-root", "gs://your-bucket", env=offline | store.environment()) as daemon,
    ):
        put_tfds_imagenet(store)
        untrained = {"model": {"name": "efficientnet_b3"}, "data": {"format": "synthetic"}, "max_steps": 0}
        daemon.ctl("run", untrained, "-o", cached_model(folder / "hf", "efficientnet_b3.ra2_in1k"))
        yield daemon.ctl


@pytest.mark.parametrize(
    ("name", "parameters", "shapes"),
    [
        ("efficientnet-photos", 10_702_380, [[288, 288]]),
        ("resnet50-imagenet", 25_557_032, [[128, 128]] * 2 + [[224, 224]] * 2 + [[288, 288]]),
        ("densenet-imagenet", 7_978_856, [[224, 224]] * 3),
        ("vit-large-mae", 304_326_632, [[224, 224]]),
        ("unet3d-kits19", 31_190_243, [[128, 128, 128]]),
        ("detector-coco", 31_544_980, [[640, 640]] * 2),
    ],
)
def test_a_full_scale_example_fits_an_h100(stand_ins, name, parameters, shapes):
    plan = stand_ins.json("plan", json.loads((ROOT / "examples" / f"{name}.json").read_text()), "--for", "h100")
    assert int(plan["parameters"]) == parameters
    assert [phase["shape"] for phase in plan["phases"]] == shapes
    assert int(plan["peak_bytes"]) < int(plan["capacity_bytes"])
    assert plan["spec"]["precision"] == "bf16"
