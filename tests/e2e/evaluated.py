"""Quick jobs on photos of COLOURS, for the tests of what evaluate, predict and the page show."""

import csv

import numpy as np
from PIL import Image

from harness import tiny_job
from sample_data import COLOURS, coloured_images, write_image_folder
from test_memory_bounds import pooling_classifier

FORMULA = '=HYPERLINK("x",1)'
MARKUP = "<img src=x onerror=alert(2)>"
# In the order of COLOURS.
NAMES = [MARKUP, FORMULA, "path"]


def quick_job(folder, outputs, data, **fields):
    optimizer = {"name": "adamw", "lr": 0.1}
    model = pooling_classifier(folder, 3, outputs)
    return tiny_job(model=model, data=data, batch=12, epochs=12, optimizer=optimizer) | fields


def classifier(folder):
    """Its classes are NAMES. Of its 10 validation photos, a blue one lies among the red."""
    write_image_folder(folder / "train", 24)
    write_image_folder(folder / "val", 9, 1)
    Image.new("RGB", (28, 20), COLOURS["blue"]).save(folder / "val/red/@stray.png")
    for part in ("train", "val"):
        for colour, name in zip(COLOURS, NAMES, strict=True):
            (folder / part / colour).rename(folder / part / name)
    return quick_job(folder, 3, {"train": str(folder / "train"), "validation": str(folder / "val")})


def table_job(folder, task, columns, row_of, **fields):
    """`row_of` gives the targets of a photo of this position in COLOURS."""
    with (folder / "table.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", *columns])
        for index, (pixels, colour) in enumerate(zip(*coloured_images(36, 0), strict=True)):
            Image.fromarray(pixels).save(folder / f"{index}.png")
            writer.writerow([f"{index}.png", *row_of(colour)])
    data = {"train": str(folder / "table.csv"), "validation_fraction": 0.33}
    return quick_job(folder, len(columns), data, task=task, **fields)


def tagger(folder):
    """Blue photos are cold, red ones are warm and loud, and green ones have no label."""
    return table_job(folder, "multilabel", ["cold", "warm", "+loud"], [(1, 0, 0), (0, 0, 0), (0, 1, 1)].__getitem__)


def regressor(folder, **fields):
    """Blue photos are at -3 degrees, green ones at 0 and red ones at 3."""
    return table_job(folder, "regress", ["degrees", "-level"], lambda colour: (3.0 * colour - 3, colour / 2), **fields)


def many_classes(folder, classes):
    """One step, on one photo of each class. Another photo of each validates it."""
    random = np.random.default_rng(0)
    for index in range(classes):
        colour = random.integers(30, 225, 3)
        for part in ("train", "val"):
            (folder / part / f"class {index:04}").mkdir(parents=True)
            pixels = (colour + random.integers(-30, 30, (8, 8, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(folder / part / f"class {index:04}/0.png")
    return quick_job(folder, classes, {"train": str(folder / "train"), "validation": str(folder / "val")}, max_steps=1)
