"""The model sees what a folder of photos shows, and a folder that is no such set is refused."""

import json
import os
import shutil
import struct

import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open

from graphs import classifier, save
from harness import Daemon
from sample_data import write_idx, write_image_folder


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photo sets")
    save(classifier(), folder / "net.onnx")
    with Daemon(folder) as daemon:
        yield daemon.ctl


def job_on(train, data=None, **fields):
    data = {"train": str(train)} | (data or {})
    return {"model": {"onnx": "net.onnx"}, "data": data, "size": 8, "batch": 4, "epochs": 1} | fields


def write_set(folder, draw, suffix="png", classes=("a", "b")):
    """draw(ink, label) gives a picture of 8 x 8 random zeros and ones."""
    random = np.random.default_rng(0)
    for label in classes:
        (folder / label).mkdir(parents=True)
        for index in range(6):
            draw(random.integers(0, 2, (8, 8), np.uint8), label).save(folder / label / f"{index}.{suffix}")
    return folder


def assert_same_to_the_model(ctl, folder, twin, recorded, twin_data=None):
    """In training, validation, evaluation and prediction. `recorded` is in the spec and the exported file."""
    one, other = ctl.train(job_on(folder)), ctl.train(job_on(twin, twin_data))
    assert one["spec"]["data"] | recorded == one["spec"]["data"]
    assert ctl.losses(one["id"]) == ctl.losses(other["id"])
    assert one["validation"]["loss"] == other["validation"]["loss"]
    assert ctl.json("evaluate", one["id"], folder)["loss"] == ctl.json("evaluate", other["id"], twin)["loss"]
    answers = [
        [each["probabilities"] for each in ctl.json("predict", job["id"], photos)["predictions"]]
        for job, photos in ((one, folder), (other, twin))
    ]
    assert answers[0] == answers[1]
    ctl.weights(one["id"])
    exported = json.loads(safe_open(ctl.folder / "exported.safetensors", "np").metadata()["preprocessing"])
    assert exported | recorded == exported


def drawing(shades):
    return lambda ink, label: Image.fromarray(np.dstack([np.full((8, 8, 3), shades[label], np.uint8), ink * 255]))


@pytest.mark.parametrize(
    ("shades", "alpha"), [({"a": 0, "b": 0}, "white"), ({"a": 255, "b": 255}, "black"), ({"a": 0, "b": 255}, "gray")]
)
def test_a_drawing_in_alpha_is_shown_against_a_shade_that_it_stands_out_from(ctl, alpha, shades):
    draw = drawing(shades)
    folder = write_set(ctl.folder / f"ink on {alpha}", draw)

    def flattened(ink, label):
        return Image.alpha_composite(Image.new("RGBA", (8, 8), alpha), draw(ink, label)).convert("RGB")

    assert_same_to_the_model(ctl, folder, write_set(ctl.folder / f"flat {alpha}", flattened), {"alpha": alpha})


def test_a_band_that_would_hide_every_photo_may_be_no_alpha(ctl):
    folder = write_set(ctl.folder / "hidden", lambda ink, _: Image.fromarray(np.dstack([ink * 255] * 3 + [ink])))
    assert 'set data.alpha to "drop"' in ctl.refusal("submit", job_on(folder))
    assert ctl.json("plan", job_on(folder, {"alpha": "drop"}))["spec"]["data"]["alpha"] == "drop"


def test_photos_of_16_bits_share_the_scale_that_their_set_uses(ctl):
    levels = {"a": 200, "b": 100}
    deep = write_set(ctl.folder / "deep", lambda ink, label: Image.fromarray(ink.astype(np.uint16) * levels[label]))
    shades = {"a": 255, "b": 128}
    twin = write_set(ctl.folder / "shallow", lambda ink, label: Image.fromarray(ink * shades[label]))
    assert_same_to_the_model(ctl, deep, twin, {"pixel_range": [0, 200]})


def test_weights_keep_their_scale_while_it_suits_the_photos(ctl):
    def up_to(level):
        return write_set(ctl.folder / f"to {level}", lambda ink, _: Image.fromarray(ink.astype(np.uint16) * level))

    model = {"onnx": "net.onnx", "weights": f"job://{ctl.train(job_on(up_to(1000)))['id']}"}
    ranges = [
        ctl.json("plan", job_on(up_to(level), model=model))["spec"]["data"]["pixel_range"] for level in (900, 9000)
    ]
    assert ranges == [[0, 1000], [0, 9000]]


def test_long_photos_are_seen_whole(ctl):
    def strip(ink, _):
        pixels = ink.repeat(5, axis=1) * 255
        pixels[:, 15:25] = 0
        return Image.fromarray(pixels)

    folder = write_set(ctl.folder / "strips", strip)
    job = ctl.train(job_on(folder))
    data = job["spec"]["data"]
    assert (data["crop_mode"], data["crop_pct"], data["augment"]["crop_scale"]) == ("squash", 1, [1, 1])
    Image.open(folder / "a/0.png").resize((8, 8), Image.BILINEAR).save(ctl.folder / "squashed.png")
    predictions = ctl.json("predict", job["id"], folder / "a/0.png", "squashed.png", folder / "a/1.png")["predictions"]
    long, squashed, another = (np.array(each["probabilities"]) for each in predictions)
    assert np.abs(long - squashed).max() < np.abs(long - another).max() / 10

    as_they_are = job_on(folder, shape=[8, 40])
    del as_they_are["size"]
    assert ctl.json("plan", as_they_are)["spec"]["data"]["crop_mode"] == "center"


def test_long_idx_images_are_seen_whole_too(ctl):
    images = np.zeros((12, 8, 40), np.uint8)
    images[1::2, :, :8] = 255
    for name, array in (("images-idx3", images), ("labels-idx1", np.arange(12, dtype=np.uint8) % 2)):
        header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        (ctl.folder / f"long-{name}-ubyte").write_bytes(header + array.tobytes())
    path = "long-images-idx3-ubyte"
    job = ctl.train(job_on(path, {"format": "idx", "validation": path}, epochs=20, optimizer={"lr": 0.02}))
    assert (job["spec"]["data"]["crop_mode"], job["validation"]["top1"]) == ("squash", 1)


def test_mirror_images_are_told_apart(ctl):
    def ramp(ink, label):
        pixels = (np.arange(8) * 30 + ink * 20).astype(np.uint8)
        return Image.fromarray(pixels if label == "a" else pixels[:, ::-1])

    folder = write_set(ctl.folder / "ramps", ramp)
    job = ctl.train(job_on(folder, epochs=40, optimizer={"lr": 0.02}))
    assert job["spec"]["data"]["augment"]["flip"] == 0
    assert ctl.json("evaluate", job["id"], folder)["top1"] == 1


def plain(ink, _):
    return Image.fromarray(ink * 255)


def labels_of(ctl, job):
    ctl.weights(job["id"])
    return json.loads(safe_open(ctl.folder / "exported.safetensors", "np").metadata()["classes"])


def test_a_spare_output_never_has_the_name_of_a_class(ctl):
    job = ctl.train(job_on(write_set(ctl.folder / "numbers", plain, classes=("1", "2"))))
    assert labels_of(ctl, job) == ["1", "2", "_2"]


def test_classes_that_differ_only_in_bytes_that_are_not_utf8_stay_apart(ctl):
    folder = write_set(ctl.folder / "latin", plain, classes=[os.fsdecode(name) for name in (b"p\xe2te", b"p\xe9te")])
    job = ctl.train(job_on(folder, {"validation_list": ["p\\xe9te/0.png"]}))
    assert labels_of(ctl, job)[:2] == ["p\\xe2te", "p\\xe9te"]
    assert ctl.json("evaluate", job["id"])["loss"] == pytest.approx(job["validation"]["loss"])
    assert ctl.json("evaluate", job["id"], folder)["samples"] == 12


def test_a_folder_too_high_or_too_low_is_refused_with_the_one_to_use(ctl):
    top = ctl.folder / "splits"
    write_image_folder(top / "train", 9)
    write_image_folder(top / "val", 3)
    assert f"name {top}/train instead" in ctl.refusal("submit", job_on(top))
    assert f"name {top}/train instead" in ctl.refusal("submit", job_on(top / "train/red"))
    write_set(ctl.folder / "lone", plain, classes=["a"])
    assert "only one class" in ctl.refusal("submit", job_on(ctl.folder / "lone", model={"name": "resnet18"}))


def initial_data(ctl, folder):
    return ctl.json("init", folder, "-o", "-", "--set", "model.weights=null", "--set", "size=8", "--set", "batch=2")[
        "data"
    ]


def test_init_leaves_a_test_set_alone(ctl):
    write_image_folder(ctl.folder / "tested/train", 12)
    write_image_folder(ctl.folder / "tested/test", 3, seed=1)
    write_idx(digits := ctl.folder / "digits", 12)
    for path in list(digits.iterdir()):
        shutil.copy(path, digits / path.name.replace("set", "t10k"))
        path.rename(digits / path.name.replace("set", "train"))
    for folder in ("tested", "digits"):
        data = initial_data(ctl, folder)
        assert (data.get("validation"), data["validation_fraction"]) == (None, 0.1)


def test_init_never_takes_photos_and_their_masks_for_classes(ctl):
    write_set(ctl.folder / "named", plain, classes=("images", "masks"))
    write_set(ctl.folder / "nested/train", plain, classes=("images", "labels"))
    write_set(ctl.folder / "paired", plain, "jpg", ["raw"])
    write_set(ctl.folder / "paired", plain, "png", ["outlines"])
    write_set(ctl.folder / "mixed", plain)
    shutil.copy(ctl.folder / "mixed/a/0.png", ctl.folder / "mixed/a/0_mask.png")
    write_set(ctl.folder / "half named", plain, classes=("slices", "lung_masks"))
    for folder in ("named", "nested"):
        assert initial_data(ctl, folder)["format"] == "masks"
    for folder in ("paired", "mixed", "half named"):
        assert "look like photos and their" in ctl.refusal("init", folder, "-o", "-", "--set", "model.weights=null")
    write_set(ctl.folder / "faces", plain, classes=("mask", "no_mask"))
    assert initial_data(ctl, "faces")["train"] == str(ctl.folder / "faces")


def test_init_does_not_guess_whether_train_is_a_class(ctl):
    write_set(ctl.folder / "vehicles", plain, classes=("bus", "train/diesel", "train/steam"))
    assert "may be the training set, or a class" in ctl.refusal("init", "vehicles", "-o", "-")
    write_set(ctl.folder / "flat vehicles", plain, classes=("bus", "train"))
    assert initial_data(ctl, "flat vehicles")["train"] == str(ctl.folder / "flat vehicles")
