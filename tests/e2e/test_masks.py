"""Images with masks, as Pillow saves and reads them.

An image's shade gives each pixel's class, and the model is wired to read it off. So a Dice of 1 means that the image
and the mask were both read rightly, and a predicted mask must equal the true one.
"""

import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import graphs
from harness import SHARED, Daemon, state_of

SHADES = np.uint8([20, 120, 220])
COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [128, 128, 128]])


def classes_of(seed, count=3):
    random = np.random.default_rng(seed)
    classes = np.zeros(random.integers(30, 50, 2), np.uint8)
    top, left = random.integers(1, 6, 2)
    classes[top : top + 12, left : left + 15], classes[20:28, 12:29] = 1, count - 1
    return classes


def grey(values):
    return lambda classes: Image.fromarray(np.asarray(values, np.uint16 if max(values) > 255 else np.uint8)[classes])


def with_palette(classes, colours=COLOURS):
    image = Image.fromarray(classes)
    image.putpalette(colours.tobytes())
    return image


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def write_set(folder, mask=None, ending="png", count=3, cases=3):
    for index in range(cases):
        classes = classes_of(index, count)
        save(Image.fromarray(SHADES[classes]), folder / f"images/{index}.png")
        save((mask or grey([0, 127, 255]))(classes), folder / f"masks/{index}_mask.{ending}")
    return folder


def job_for(folder, count=3, channels=1, **data):
    centres = SHADES[:count].astype(np.float32) / 255
    weight = np.repeat(200 * centres[:, None, None, None] / channels, channels, 1)
    model = graphs.model_of(
        [graphs.node("Conv", "x head.weight head.bias", "y")],
        {"head.weight": weight, "head.bias": -100 * centres**2},
        ("batch", channels, "height", "width"),
        None,
    )
    return {
        "model": graphs.save(model, folder.parent / f"reader-{count}-{channels}.onnx") | {"in_channels": channels},
        "data": {"train": str(folder), "validation": str(folder), "mean": [0], "std": [1]} | data,
        "size": 24,
        "batch": 1,
        "epochs": 1,
        "optimizer": {"name": "sgd", "lr": 1e-6},
    }


def line_in(message):
    return json.loads("{" + message[message.rindex('"labels": ') :] + "}")


def predicted(ctl, job, source, folder):
    ctl("predict", job["id"], source, "-o", folder / "predicted")
    return Image.open(folder / f"predicted/{source.stem}.png")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("masks")) as daemon:
        yield daemon.ctl


@pytest.fixture
def folder(shared, request):
    folder = shared.folder / request.node.name
    folder.mkdir()
    return folder


@pytest.fixture(scope="module")
def reader(shared):
    return shared.train(job_for(write_set(shared.folder / "plain/set")))


def painted_black(classes):
    return Image.fromarray(np.uint8([[0, 0, 0, 0], [0, 0, 0, 255]])[classes])


def shrunk(classes):
    """As optipng leaves a grey mask: with a palette whose order differs from file to file."""
    order = np.roll(np.uint8([0, 1, 2]), classes.shape[0])
    return with_palette(order[classes], np.uint8([0, 127, 255])[np.argsort(order)].repeat(3))


PALETTE = {"background": [0, "#000000"], "1": [1, "#800000"], "2": [2, "#808080"]}
KINDS = {
    "16-bit": (grey([7, 300, 65535]), "png", {"background": 7, "300": 300, "65535": 65535}),
    "palette": (with_palette, "png", PALETTE),
    "colour": (
        lambda classes: Image.fromarray(np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])[classes]),
        "png",
        {"background": "#000000", "#00ff00": "#00ff00", "#ff0000": "#ff0000"},
    ),
    "transparent": (painted_black, "png", {"background": "transparent", "0": 0}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_masks_come_back_in_their_own_values(shared, folder, kind):
    mask, ending, labels = KINDS[kind]
    data = write_set(folder / "set", mask, ending, len(labels))
    job = shared.train(job_for(data, len(labels)))
    assert (job["spec"]["data"]["format"], job["spec"]["data"]["labels"]) == ("masks", labels)
    assert job["validation"]["dice"] == 1
    result, truth = predicted(shared, job, data / "images/1.png", folder), Image.open(data / f"masks/1_mask.{ending}")
    assert (result.mode, result.getpalette(), result.tobytes()) == (truth.mode, truth.getpalette(), truth.tobytes())


def test_every_kind_of_mask_gives_its_labels(shared, folder):
    shades = {"background": 0, "127": 127, "255": 255}
    usual = grey([0, 127, 255])
    for name, mask, ending, labels in [
        ("alpha", lambda classes: usual(classes).convert("LA"), "png", shades),
        ("rgb", lambda classes: usual(classes).convert("RGB"), "png", shades),
        ("grey", usual, "bmp", shades),
        ("float", lambda classes: usual(classes).convert("F"), "tif", shades),
        ("int", lambda classes: usual(classes).convert("I"), "tif", shades),
        ("gif", usual, "gif", shades),
        ("tiff-palette", with_palette, "tif", PALETTE),
        ("bmp-palette", with_palette, "bmp", PALETTE),
        *[
            (f"bit-{e}", lambda c: Image.fromarray(c > 0), e, {"background": 0, "255": 255})
            for e in ("png", "tif", "bmp")
        ],
    ]:
        data = write_set(folder / name, mask, ending, len(labels), cases=1)
        assert shared.json("plan", job_for(data, len(labels)))["spec"]["data"]["labels"] == labels, name


@pytest.mark.parametrize("colours", [["#440154", "#ffffff"], ["#ffffff", "#440154"]])
def test_without_black_the_commonest_colour_is_the_background(shared, folder, colours):
    table = np.uint8([list(bytes.fromhex(colour[1:])) for colour in colours])
    write_set(folder, lambda classes: Image.fromarray(table[classes]), count=2)
    labels = shared.json("plan", job_for(folder, count=2))["spec"]["data"]["labels"]
    assert labels == {"background": colours[0], colours[1]: colours[1]}


def test_an_exif_turn_that_the_sizes_cannot_confirm_is_named(shared, folder):
    exif = Image.Exif()
    exif[0x0112] = 3
    path = write_set(folder) / "images/1.png"
    Image.open(path).save(path, exif=exif)
    assert "EXIF turns 1 images, such as " + str(path) in "".join(shared.json("plan", job_for(folder))["warnings"])


def test_one_set_may_store_its_images_and_masks_in_many_ways(shared, reader, folder):
    def turned(orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        undo = {5: 5, 6: 8, 7: 7, 8: 6}.get(orientation, orientation)

        def store(image):
            image.getexif()[0x0112] = undo
            return ImageOps.exif_transpose(image)

        return store, "png", {"exif": exif}

    ways = [
        (lambda image: Image.fromarray(np.asarray(image).astype(np.uint16) * 257), "png", {}),
        (lambda image: Image.fromarray(np.asarray(image) / np.float32(255)), "tif", {}),
        (lambda image: image.convert("RGBA"), "tif", {"compression": "tiff_lzw"}),
        (lambda image: image.convert("RGB"), "jpg", {"quality": 95}),
        (lambda image: image.convert("P"), "bmp", {}),
        *map(turned, range(2, 9)),
    ]
    for index, (store, ending, options) in enumerate(ways):
        classes = classes_of(index)
        save(store(Image.fromarray(SHADES[classes])), folder / f"Images/{index}.{ending}", **options)
        save([grey([0, 127, 255]), shrunk][index % 2](classes), folder / f"Labels/{index}.png")
    scores = shared.json("evaluate", reader["id"], folder)
    assert (scores["samples"], scores["dice"]) == (len(ways), 1)
    result = predicted(shared, reader, folder / "Images/9.png", folder)
    assert np.array_equal(result, grey([0, 127, 255])(classes_of(9)))


@pytest.mark.parametrize("damage", ["jpeg", "resized", "colour-jpeg"])
def test_the_line_in_a_refusal_settles_the_strays(shared, folder, damage):
    def resized(classes):
        mask = grey([0, 127, 255])(classes)
        return mask.resize((67, 71), Image.BILINEAR).resize(mask.size, Image.BILINEAR)

    mask = {"jpeg": None, "resized": resized, "colour-jpeg": KINDS["colour"][0]}[damage]
    data = write_set(folder / "set", mask, "png" if damage == "resized" else "jpg")
    message = shared.refusal("submit", job_for(data))
    assert "masks/0_mask." in message
    assert "look like strays" in message
    assert shared.train(job_for(data, **line_in(message)))["validation"]["dice"] > 0.9


def test_the_nerves_have_strays(shared, folder):
    if not (SHARED / "data/nerves").exists():
        pytest.skip("needs data/nerves in $TRAIND_SHARED")
    data = shutil.copytree(SHARED / "data/nerves/train", folder / "train")
    message = shared.refusal("submit", job_for(data))
    assert "rat2_data5.png" in message
    assert "128 (488611 pixels), 130 (5 pixels), 233 (4 pixels)" in message
    labels = {"background": 0, "127": [127, 128, 130], "255": [255, 233]}
    assert (
        line_in(message)["labels"]
        == labels
        == shared.json("plan", job_for(data, labels=labels))["spec"]["data"]["labels"]
    )


def test_named_classes_and_an_ignored_value_stay_with_the_weights(shared, folder):
    def with_void(classes):
        mask = np.uint8([5, 9, 200])[classes]
        mask[:, 5:8], mask[20:24, 12:29] = 255, 201
        return Image.fromarray(mask)

    data = write_set(folder / "set", with_void)
    labels = {"zone": 9, "axon": [201, 200], "air": 5}
    job = shared.train(job_for(data, labels=labels, ignore_label=255))
    assert job["validation"]["dice"] == 1
    assert [one["name"] for one in shared.json("evaluate", job["id"])["classes"]] == ["zone", "axon"]
    assert np.array_equal(predicted(shared, job, data / "images/0.png", folder), np.uint8([5, 9, 201])[classes_of(0)])
    tuned = job_for(data)
    tuned["model"]["weights"] = f"job://{job['id']}"
    inherited = shared.json("plan", tuned)["spec"]["data"]
    assert (inherited["labels"], inherited["ignore_label"]) == (labels, 255)


def test_nnunets_layout_has_a_file_for_each_channel(shared, folder):
    for index in range(3):
        classes = classes_of(index)
        for channel in range(2):
            save(Image.fromarray(SHADES[classes]), folder / f"set/imagesTr/c{index}_{channel:04}.png")
        classes[:, 6] = 3
        save(Image.fromarray(classes), folder / f"set/labelsTr/c{index}.png")
    labels = {"background": 0, "road": 1, "roof": 2}
    (folder / "set/dataset.json").write_text(json.dumps({"labels": labels | {"ignore": 3}, "file_ending": ".png"}))
    job = shared.train(job_for(folder / "set", channels=2, validation=None, folds=3, fold=1))
    assert (job["spec"]["data"]["labels"], job["spec"]["data"]["ignore_label"]) == (labels, 3)
    assert (job["validation"]["samples"], job["validation"]["dice"]) == (1, 1)


def test_refusals_name_the_file_or_the_field(shared, reader, folder):
    data = write_set(folder / "set")
    for fields, words in [
        ({"orientation": "RAS"}, "data.orientation cannot be used here"),
        ({"spacing": [1, 1, 1]}, "spacing must be two numbers"),
        ({"labels": {"a": 0, "b": [127, 0]}}, "0 is listed in both"),
        ({"labels": {"a": [0, 0, 0]}}, 'a colour is written as "#rrggbb"'),
        ({"labels": {"a": "red"}}, 'data.labels["a"] must be a whole number'),
        ({"labels": ["a", "b"]}, "must map each class's name"),
        ({"labels": {"a": 127}}, "masks/0_mask.png has labels that data.labels lacks: 255 (136 pixels)"),
        ({"ignore_label": [127, 255]}, "set has no foreground"),
    ]:
        assert words in shared.refusal("submit", job_for(data, **fields))
    save(Image.new("L", (9, 8)), data / "masks/1_mask.png")
    assert "masks/1_mask.png is 9 x 8 pixels" in shared.refusal("submit", job_for(data))
    (data / "masks/1_mask.png").unlink()
    assert "images/1.png has no mask" in shared.refusal("submit", job_for(data))
    other = write_set(folder / "other", grey([0, 128, 255]))
    message = shared.refusal("evaluate", reader["id"], other)
    assert line_in(message)["labels"] == {"background": 0, "127": [127, 128], "255": 255}


def test_a_paused_job_goes_on_only_with_the_masks_that_it_had(shared, folder):
    data = write_set(folder / "set")
    job_id = shared.submit(job_for(data, validation=None, validation_fraction=0) | {"epochs": 10**6})
    step = shared.pause_after(job_id, 3)["step"]
    mask = data / "masks/1_mask.png"
    original = mask.read_bytes()
    save(grey([0, 255, 127])(classes_of(1)), mask)
    shared("resume", job_id)
    assert 'another "1"' in shared.await_state(job_id, "FAILED")["reason"]
    mask.write_bytes(original)
    shared("resume", job_id)
    job = shared.pause_after(job_id, 1)
    assert (state_of(job), job["step"] > step) == ("PAUSED", True)
