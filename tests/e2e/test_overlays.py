"""Pictures of masks: `predict --overlay`, and an evaluation's examples. Pillow reads them."""

import io

import numpy as np
import pytest
from PIL import Image, ImageColor

import pointwise
import traind
from harness import Daemon

NAMES = {"background": 0, "<b>left": 100, "right": 200}
IGNORED = 250


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("overlays")) as daemon:
        yield daemon


def blocks(height, width):
    """Class 1 at the top left, and class 2 at the bottom right."""
    classes = np.zeros((height, width), np.uint8)
    classes[height // 8 : height // 2, width // 8 : width // 2] = 1
    classes[height * 5 // 8 : height * 7 // 8, width * 5 // 8 : width * 7 // 8] = 2
    return classes


def train_on_images(ctl):
    """Eight cases, of which the later lack more of class 1 in their images. The top right corner is ignored."""
    cases = {}
    for index in range(8):
        mask = blocks(64, 96) * 100
        image = mask.copy()
        image[: 8 + 3 * index] = 0
        mask[:16, 72:] = IGNORED
        cases[f"case-{index}"] = image, mask
    data = pointwise.write_images(ctl.folder / "set", cases)
    model = pointwise.nearest_number(ctl.folder / "flat.onnx", 3, 2)
    return ctl.train(pointwise.job(model, data, size=32, std=[100 / 255], labels=NAMES, ignore_label=IGNORED))


@pytest.fixture(scope="module")
def on_images(daemon):
    return train_on_images(daemon.ctl)["id"]


def box_of(pixels, colour):
    """Top, bottom, left and right of the pixels that have just this colour."""
    rows, columns = np.nonzero((np.asarray(pixels) == ImageColor.getrgb(colour)).all(-1))
    return rows.min(), rows.max() + 1, columns.min(), columns.max() + 1


def test_an_images_overlay_outlines_each_class_and_a_large_one_is_scaled_down(ctl, on_images):
    (ctl.folder / "new").mkdir()
    Image.fromarray(blocks(40, 56) * 100).save(ctl.folder / "new/small.bmp")
    Image.fromarray(blocks(64, 4096) * 100).save(ctl.folder / "new/wide.png")
    answer = ctl.json("predict", on_images, "new", "-o", "out", "--overlay")
    assert [(one["mask"], one["overlay"]) for one in answer["predictions"]] == [
        (f"out/{name}.png", f"out/{name}.overlay.png") for name in ("small", "wide")
    ]
    np.testing.assert_array_equal(Image.open(ctl.folder / "out/small.png"), blocks(40, 56) * 100)
    colours = {entry["name"]: entry["color"] for entry in answer["legend"]}
    small, wide = (Image.open(ctl.folder / one["overlay"]) for one in answer["predictions"])
    assert (small.size, wide.size) == ((56, 40), (2048, 32))
    assert (box_of(small, colours["<b>left"]), box_of(small, colours["right"])) == ((5, 20, 7, 28), (25, 35, 35, 49))
    assert box_of(wide, colours["right"]) == (20, 28, 1280, 1792)
    assert small.getpixel((0, 0)) == (0, 0, 0)

    client = traind.Client(state_dir=ctl.state)
    again = client.predict(on_images, ctl.folder / "new", output=ctl.folder / "again", overlay=True)
    assert [entry.name for entry in again.legend] == list(colours)
    for path in (ctl.folder / "out").iterdir():
        assert (ctl.folder / "again" / path.name).read_bytes() == path.read_bytes()
    assert len(ctl.json("predict", on_images, "set", "-o", "whole")["predictions"]) == 8


@pytest.mark.parametrize(
    ("inputs", "output", "message"),
    [
        (["a.png"], "clash", "would replace it"),
        (["a.jpg", "a.png"], "clash", "a.jpg would replace"),
        (["b.jpg", "b.overlay.png"], "clash", "the overlay of"),
        (["a.jpg", "a.png"], "apart", "would both be written to"),
        (["b.jpg", "b.overlay.png"], "apart", "would both be written to"),
    ],
)
def test_nothing_is_written_over_an_input_or_a_mask(ctl, on_images, inputs, output, message):
    paths = [ctl.folder / "clash" / name for name in inputs]
    paths[0].parent.mkdir(exist_ok=True)
    for path in paths:
        path.write_text("mine")
    assert message in ctl.refusal("predict", on_images, *paths, "-o", output, "--overlay")
    with pytest.raises(ValueError, match=message):
        traind.Client(state_dir=ctl.state).predict(on_images, paths, output=ctl.folder / output, overlay=True)
    assert {path.read_text() for path in paths} == {"mine"}


def test_an_images_channels_may_come_as_files(ctl):
    labels = blocks(16, 24)
    data = ctl.folder / "stains"
    files = {"labelsTr/a": labels, "imagesTr/a_0000": labels == 1, "imagesTr/a_0001": labels == 2}
    for name, pixels in files.items():
        (data / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels)).save(data / f"{name}.png")
    model = pointwise.model(ctl.folder / "stains.onnx", [[0, 0], [2, 0], [0, 2]], [1, 0, 0], 2)
    job = ctl.train(pointwise.job(model, data, std=[1 / 255]))["id"]
    ctl("predict", job, data / "imagesTr", "-o", "stained", "--overlay")
    traind.Client(state_dir=ctl.state).predict(job, data, output=ctl.folder / "stained-too", overlay=True)
    for folder in (ctl.folder / "stained", ctl.folder / "stained-too"):
        assert sorted(path.name for path in folder.iterdir()) == ["a.overlay.png", "a.png"]
        np.testing.assert_array_equal(Image.open(folder / "a.png"), labels)


def test_a_scan_is_shown_upright_and_to_scale_however_it_is_stored(ctl):
    labels = pointwise.bands((8, 8, 8), 2)
    data = pointwise.write_scans(ctl.folder / "scans", {"a": (labels, labels)})
    model = pointwise.nearest_number(ctl.folder / "solid.onnx", 2, 3)
    job = ctl.train(pointwise.job(model, data, orientation="SPL"))["id"]
    # It is 32 x 16 x 16 mm, with a block at the patient's right, front and head.
    scan = np.zeros((32, 16, 8), np.uint8)
    scan[26:30, 10:14, 5:7] = 1
    pointwise.save_scan(scan, ctl.folder / "ras.nii.gz")
    turned = np.array([[0, -1, 0, 31], [0, 0, 1, 0], [2, 0, 0, 0], [0, 0, 0, 1]])
    pointwise.save_scan(scan[::-1].transpose(2, 0, 1), ctl.folder / "sla.nii", turned)
    answer = ctl.json("predict", job, "ras.nii.gz", "sla.nii", "-o", "slices", "--overlay")
    picture, other = (np.asarray(Image.open(ctl.folder / f"slices/{name}.overlay.png")) for name in ("ras", "sla"))
    np.testing.assert_array_equal(picture, other)
    assert picture.shape == (256, 256 + 8 + 512 + 8 + 512, 3)
    for left, right in ((0, 256), (264, 776), (784, 1296)):
        assert box_of(picture[:, left:right], answer["legend"][0]["color"]) == (32, 96, 32, 96)
    (example,) = traind.Client(state_dir=ctl.state).evaluate(job, thumbnails=True).examples
    assert (example.dice, example.truth) == (1, example.predicted)


def test_an_array_of_images_shows_its_first_four(ctl):
    masks = np.stack([blocks(16, 16)] * 6)
    (ctl.folder / "arrays").mkdir()
    np.save(ctl.folder / "arrays/x.npy", np.float32(masks[:, None]))
    np.save(ctl.folder / "arrays/y.npy", masks)
    jobs = []
    for slope in (1, 2):
        model = pointwise.model(ctl.folder / "rows.onnx", [[0], [2 * slope], [4 * slope]], [0, -slope, -4 * slope], 2)
        job = {"model": model, "data": {"train": "arrays"}, "batch": 2, "max_steps": 1, "optimizer": {"lr": 0}}
        jobs.append(ctl.train(job)["id"])
    answer = ctl.json("predict", *jobs, "arrays", "-o", "rows", "--overlay")
    np.testing.assert_array_equal(np.load(ctl.folder / "rows/x.npy"), masks)
    assert box_of(Image.open(ctl.folder / "rows/x.overlay.png"), answer["legend"][1]["color"]) == (10, 14, 10, 86)


def test_examples_are_the_worst_cases_and_some_from_across_the_set(ctl, on_images):
    client = traind.Client(state_dir=ctl.state)
    assert client.evaluate(on_images).examples == []
    result = client.evaluate(on_images, thumbnails=True)
    assert [example.path[:6] for example in result.examples] == [f"case-{index}" for index in (7, 6, 5, 4, 3, 1)]
    assert [entry.name for entry in result.legend] == ["<b>left", "right", "ignored"]
    worst = result.examples[0]
    assert worst.dice == pytest.approx((2 * 3 / (3 + 24) + 1) / 2)
    truth, predicted = (np.asarray(Image.open(io.BytesIO(one)), float) for one in (worst.truth, worst.predicted))
    assert truth.shape == predicted.shape == (213, 320, 3)
    missed, ignored = np.s_[40:80, 60:140], np.s_[5:45, 250:310]
    tint = 0.35 * np.array(ImageColor.getrgb(result.legend[0].color))
    assert truth[missed].mean((0, 1)) == pytest.approx(tint, abs=3)
    assert predicted[missed].max() < 10
    assert truth[ignored].std() > 50

    ctl("evaluate", on_images, "-o", "report.html")
    report = (ctl.folder / "report.html").read_text()
    assert (report.count("data:image/jpeg"), "<b>left" in report, "&lt;b&gt;left" in report) == (12, False, True)
