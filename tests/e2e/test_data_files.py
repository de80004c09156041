"""Photos, arrays and volumes as other programs save them, damaged ones, and headers that claim too much."""

import json
import math
import re
import struct
import zlib
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image, ImageOps

from harness import Daemon, light_job, tiny_job
from sample_data import write_idx, write_image_folder, write_npy

WITHOUT_MOMENTUM = {"name": "sgd", "lr": 0.001, "momentum": 0}


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data files")
    write_image_folder(folder / "photos", 9)
    with Daemon(folder) as daemon:
        yield daemon.ctl


def save_in_every_form(picture, folder):
    turned = Image.Exif()
    turned[0x0112] = 6
    folder.mkdir()
    picture.convert("CMYK").save(folder / "cmyk.jpg")
    picture.convert("L").save(folder / "grey.jpg")
    picture.save(folder / "progressive.jpg", progressive=True)
    picture.save(folder / "turned.jpg", exif=turned)
    picture.convert("P").save(folder / "palette.png")
    picture.convert("RGBA").save(folder / "alpha.png")
    picture.save(folder / "misnamed.JPEG", "PNG")
    Image.fromarray(np.asarray(picture.convert("L"), np.uint16) * 257).save(folder / "16-bit.png")
    for suffix in ("webp", "bmp", "gif", "tiff"):
        picture.save(folder / f"plain.{suffix}")


def test_a_photo_in_any_form_is_what_pillow_sees(ctl):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 3, 3), np.uint8)).resize((24, 24))
    save_in_every_form(picture, forms := ctl.folder / "forms")
    (twins := ctl.folder / "twins").mkdir()
    for path in forms.iterdir():
        seen = picture.convert("L") if path.stem == "16-bit" else ImageOps.exif_transpose(Image.open(path))
        seen.convert("RGB").save(twins / f"{path.name}.png")
    ImageOps.mirror(picture).save(twins / "mirrored.png")

    job_id = ctl.train(tiny_job(data={"train": "photos"}, size=24, max_steps=1, optimizer=WITHOUT_MOMENTUM))["id"]
    predictions = ctl.json("predict", job_id, forms, twins)["predictions"]
    scores = {Path(one["path"]).name: np.log(one["probabilities"]) for one in predictions}
    assert len(scores) == 25
    another_photo = np.abs(scores["mirrored.png"] - scores["plain.bmp"]).max()
    for path in forms.iterdir():
        assert np.abs(scores[path.name] - scores[f"{path.name}.png"]).max() < another_photo / 20, path.name


def png_that_claims(side):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(b"\0")) + chunk(b"IEND", b"")


def test_clutter_is_ignored_and_damage_is_counted_once_up_to_a_hundredth(ctl):
    photos = Path(write_image_folder(ctl.folder / "cluttered", 300))
    for name in (".hidden/a.jpg", "__MACOSX/red/._2.jpg", "red/Thumbs.db", "red/notes.txt", "red/.DS_Store"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_text("not a photo")
    (photos / "blue/0.jpg").write_bytes(b"")
    (photos / "blue/3.png").write_bytes((photos / "blue/3.png").read_bytes()[:200])
    (photos / "blue/9.png").write_bytes(png_that_claims(15_000))
    data = {"train": "cluttered", "validation_fraction": 0, "augment": {"mixup": 1}}
    job = tiny_job(data=data, batch=297, epochs=2, optimizer=WITHOUT_MOMENTUM)  # An odd batch, mixed.

    trained = ctl.train(job)
    assert trained["skipped_samples"] == 3
    log = ctl("logs", trained["id"]).stdout
    assert [log.count(name) for name in ("blue/0.jpg", "blue/3.png", "blue/9.png", "200 megapixels")] == [1, 1, 1, 1]

    (photos / "blue/15.png").write_bytes((photos / "blue/15.png").read_bytes()[:200])
    assert "4 of 300 files" in ctl("run", job, status=1).stderr


def test_validation_may_lack_a_class_but_not_add_one(ctl):
    held_out = Path(write_image_folder(ctl.folder / "held out", 6))
    (held_out / "blue").rename(held_out / "cyan")
    job = tiny_job(data={"train": "photos", "validation": "held out"})
    assert "cyan" in ctl.refusal("submit", job)
    (held_out / "cyan").rename(ctl.folder / "cyan")
    assert ctl.json("plan", job)["phases"][0]["validation_samples"] == 4


def test_a_label_out_of_range_is_refused_with_its_file(ctl):
    folder = Path(write_npy(ctl.folder / "arrays", 8))
    job = tiny_job(data={"format": "npy", "train": "arrays"})
    for labels, cause in ((np.arange(8) - 1, "arrays/y.npy.*-1"), (np.zeros(7, int), "8.*arrays/y.npy.*7")):
        np.save(folder / "y.npy", labels)
        assert re.search(cause, ctl.refusal("submit", job))
    np.save(folder / "y.npy", np.arange(8))
    assert re.search("arrays has the label 7.*num_classes to 8", ctl.refusal("submit", job))


def write_volumes(folder, images, labels):
    for kind, volumes in (("imagesTr", images), ("labelsTr", labels)):
        (folder / kind).mkdir(parents=True)
        for index, volume in enumerate(volumes):
            nibabel.save(volume, folder / kind / f"{index}.nii")
    return light_job(data={"format": "volumes", "train": str(folder), "validation_list": ["2"]}, batch=2, epochs=2)


def volume(array, slope=None, intercept=None):
    header = nibabel.Nifti1Header(endianness=">" if array.dtype.byteorder == ">" else "<")
    image = nibabel.Nifti1Image(array, np.eye(4), header, dtype=array.dtype)
    image.header.set_slope_inter(slope, intercept)
    return image


def test_volumes_train_the_same_however_they_are_stored(ctl):
    """The first is smaller than the patch, and the second has no foreground."""
    random = np.random.default_rng(0)
    images = [random.integers(0, 100, shape, np.int16) for shape in ((5, 6, 7), (9, 9, 9), (10, 9, 8))]
    labels = [(image > least).astype(np.uint8) for image, least in zip(images, (50, 100, 50), strict=True)]
    values = [image.astype(np.float32) * 2 - 30 for image in images]
    plain = write_volumes(ctl.folder / "plain", map(volume, values), map(volume, labels))
    odd_images = [volume(image.astype(">i2"), 2, -30) for image in images]
    odd = write_volumes(ctl.folder / "odd", odd_images, [volume(each.astype(">f8")) for each in labels])
    expected, found = ctl.train(plain), ctl.train(odd)
    assert (ctl.losses(found["id"]), found["validation"]) == (ctl.losses(expected["id"]), expected["validation"])

    for each in values:
        each[2:4] = np.nan
    holed = ctl.train(write_volumes(ctl.folder / "holed", map(volume, values), map(volume, labels)))
    assert (holed["step"], holed["skipped_samples"]) == (2, 0)
    assert math.isfinite(holed["validation"]["loss"])


def test_a_header_that_claims_a_huge_size_is_refused(ctl):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}}).encode()
    for length in (len(header), 2**62):
        (ctl.folder / "huge.safetensors").write_bytes(struct.pack("<Q", length) + header)
        refusal = ctl.refusal("submit", tiny_job(), "--set", "model.weights=huge.safetensors")
        assert re.search("huge.safetensors.*truncated", refusal)

    with Path(write_npy(ctl.folder / "huge npy", 8), "x.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**15,) * 4})
    assert "x.npy is truncated" in ctl.refusal("submit", tiny_job(data={"format": "npy", "train": "huge npy"}))

    images = write_idx(ctl.folder / "huge idx", 8)
    Path(images).write_bytes(struct.pack(">4I", 0x803, *[2**31] * 3))
    assert "ubyte.gz is truncated" in ctl.refusal("submit", tiny_job(data={"format": "idx", "train": images}))

    small = [volume(np.ones((8, 8, 8), np.uint8))] * 3
    job = write_volumes(ctl.folder / "huge volume", small, small)
    with (ctl.folder / "huge volume/imagesTr/1.nii").open("r+b") as file:
        file.seek(42)  # dim[1]
        file.write(struct.pack("<3h", 2048, 1024, 1025))
    assert re.search(r"1\.nii.*the limit is 2\^31", ctl.refusal("submit", job))
