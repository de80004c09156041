"""Shards give the photos and the labels that a folder would, and what could be read in two ways is refused."""

import gzip
import json
import os
import subprocess
import tarfile
from itertools import count

import pytest

from graphs import classifier, save
from harness import Daemon, Trainctl
from shard_files import (
    CLASSES,
    as_folders,
    photo,
    photos,
    record,
    tar_bytes,
    tfds_files,
    tfrecord_files,
    usual_members,
    webdataset_files,
    write_files,
    write_with_outside_tools,
)

# Classes of different sizes, so that the counts show which label went to which.
SAMPLES = [(photo(label, seed), label) for label, size in enumerate((2, 3, 4)) for seed in range(size)]
NAMES = {"classnames.txt": "\n".join(CLASSES)}
FOLDERS = count()


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    save(classifier(), folder / "net.onnx")
    with Daemon(folder) as daemon:
        yield daemon.ctl


def place(ctl, files):
    return write_files(ctl.folder / f"set {next(FOLDERS)}", files)


def job_on(train, **data):
    return {"model": {"onnx": "net.onnx"}, "data": {"train": str(train)} | data, "size": 8, "batch": 4, "epochs": 1}


@pytest.fixture(scope="module")
def reference(ctl):
    """A job that was trained on folders, and its evaluation of SAMPLES in folders."""
    folder = place(ctl, as_folders(SAMPLES))
    job = ctl.train(job_on(folder, validation_fraction=0) | {"epochs": 8, "optimizer": {"name": "adamw", "lr": 0.05}})
    return job["id"], ctl.json("evaluate", job["id"], folder)


def assert_reads_as_the_folder(ctl, reference, path):
    job_id, expected = reference
    result = ctl.json("evaluate", job_id, path)
    assert result["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert (result["confusion"], result["samples"]) == (expected["confusion"], len(SAMPLES))


def tar_with(label_members, key="{:04}".format, layout=tarfile.PAX_FORMAT):
    """label_members(label) gives each sample's other members by their extensions."""
    members = [
        (f"{key(index)}.{extension}", value)
        for index, (content, label) in enumerate(SAMPLES)
        for extension, value in ({"png": content} | label_members(label)).items()
    ]
    return {"0.tar": tar_bytes(members, layout)}


def records_with(features, photo_feature="image/encoded"):
    return tfrecord_files([{photo_feature: content} | features(label) for content, label in SAMPLES])


def cls(label):
    return {"cls": label}


def tfds_examples(samples, names=CLASSES):
    return [
        {"image": content, "label": names.index(CLASSES[label]), "coarse_label": label // 2}
        for content, label in samples
    ]


def tfds_set(splits, names=CLASSES):
    return tfds_files(splits, {"label": names, "coarse_label": ["cold", "warm"]})


OTHER_ORDER = ["red", "blue", "green"]
LAYOUTS = {
    "keys that repeat across shards": webdataset_files(SAMPLES, 3),
    "tar files that were concatenated": {"0.tar": b"".join(webdataset_files(SAMPLES, 3).values())},
    "long pax names": tar_with(cls, lambda index: f"./{'é.v' * 50}/{index}"),
    "long GNU names": tar_with(cls, lambda index: f"{'x' * 200}{index}", tarfile.GNU_FORMAT),
    "ustar prefixes": tar_with(cls, lambda index: f"{index}/{'x' * 90}/{'y' * 90}", tarfile.USTAR_FORMAT),
    "keys with dots": tar_with(lambda label: {"cls.txt": f"\ufeff{label}\r\n"}, "photo.{}".format),
    "a mask and a caption": tar_with(lambda label: {"seg.png": photo(0, 0), "txt": "a", "cls": label, "json": "{"}),
    "img2dataset": tar_with(lambda label: {"json": {"label": CLASSES[label], "exif": float("nan"), "error": None}}),
    "a number and its name": tar_with(lambda label: {"json": {"label": 2 - label, "label_name": CLASSES[label]}}),
    "a numbered list": tar_with(lambda label: cls(3 - label)) | {"classes.txt": "1 red\r\n2 green\r\n3 blue\r\n"},
    "the ImageNet tools": records_with(
        lambda label: {"image/class/label": 3 - label, "image/class/synset": CLASSES[label], "image/class/text": "a"}
    ),
    "the ImageNet tools without names": records_with(lambda label: {"image/class/label": label + 1}),
    "TF-Slim": records_with(lambda label: {"image/class/label": 2 - label}) | {"labels.txt": "0:red\n1:green\n2:blue"},
    "a folder for each split": webdataset_files(photos(3), 1, "train/a")
    | webdataset_files([(content, 2 - label) for content, label in SAMPLES], 2, "val/a")
    | {"classnames.txt": "red\ngreen\nblue"},
    "features of other names": records_with(lambda label: {"target": float(label), "id": "a"}, "jpg"),
    "TFDS with its classes in another order": {
        f"1.0.0/{name}": content
        for name, content in tfds_set(
            {"train": tfds_examples(photos(2)), "validation": tfds_examples(SAMPLES, OTHER_ORDER)}, OTHER_ORDER
        ).items()
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_give_the_photos_and_labels_of_a_folder(ctl, reference, layout):
    assert_reads_as_the_folder(ctl, reference, place(ctl, LAYOUTS[layout]))


@pytest.mark.parametrize("layout", ["gnu", "posix", "v7"])
def test_gnu_tar_may_store_the_members_in_any_order(ctl, reference, layout):
    members = {name: value if isinstance(value, bytes) else str(value) for name, value in usual_members(SAMPLES)}
    loose = place(ctl, members | {"._0000.png": "a resource fork", "README.md": "notes"})
    names = sorted((f"./{name}" for name in os.listdir(loose)), key=lambda name: name[::-1])
    subprocess.run(["tar", "-cf", f"{loose}.tar", f"--format={layout}", "-C", loose, *names], check=True)
    assert_reads_as_the_folder(ctl, reference, f"{loose}.tar")


def test_a_photo_that_is_read_in_pieces_is_the_same(ctl, reference):
    padded = [(SAMPLES[0][0] + bytes(range(256)) * 9000, 0), *SAMPLES[1:]]
    assert_reads_as_the_folder(ctl, reference, place(ctl, webdataset_files(padded)))


@pytest.mark.parametrize(
    ("files", "data", "expected"),
    [
        (tar_with(cls), {}, {"0": 2, "1": 3, "2": 4}),
        (tar_with(lambda label: cls(label + 1)), {"first_label": 1}, {"1": 2, "2": 3, "3": 4}),
        (tar_with(lambda label: cls(label + 1)) | NAMES, {"first_label": 1}, {"blue": 2, "green": 3, "red": 4}),
        (tar_with(lambda label: cls(label - 1)), {"first_label": -1}, {"-1": 2, "0": 3, "1": 4}),
        (tar_with(lambda label: cls(label - 1)), {"first_label": 0}, {"0": 3, "1": 4}),
        (LAYOUTS["the ImageNet tools"], {}, {"red": 4, "green": 3, "blue": 2}),
        (tfds_set({"train": tfds_examples(SAMPLES)}), {"target_columns": ["coarse_label"]}, {"cold": 5, "warm": 4}),
        (
            tar_with(lambda label: {"cls": label, "json": {"about": {"coarse": label // 2}}}) | NAMES,
            {"target_columns": ["about.coarse"]},
            {"0": 5, "1": 4},
        ),
    ],
)
def test_a_training_set_names_and_orders_its_classes(ctl, files, data, expected):
    folder = place(ctl, files)
    classes = ctl.train(job_on(folder, validation=str(folder), **data))["validation"]["classes"]
    assert [(one["name"], one["samples"]) for one in classes if one["samples"]] == list(expected.items())


def flipped(content, offset):
    return content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]


def without(files, name):
    return {other: content for other, content in files.items() if other != name}


TAR = tar_with(cls)["0.tar"]
RECORD = record({"image": SAMPLES[0][0], "label": 0})
TFDS = tfds_set({"train": tfds_examples(SAMPLES)})
TFDS_SHARD = "colours-train.tfrecord-00001-of-00002"
INFO = {"_info.json": json.dumps({"splits": {"train": {"filenames": ["0.tar", "1.tar"], "shard_lengths": [9, 9]}}})}
REFUSALS = [
    ({"0.tar": flipped(TAR, 2050)}, "", "0.tar: the tar header at byte 2048 has a bad checksum"),
    ({"0.tar": TAR[:2600]}, "", '0.tar: it is truncated: it ends at byte 2600, within "0001.png"'),
    ({"0.tar": TAR[:4096]}, "", "0.tar: it is truncated: it ends at byte 4096, without the marker"),
    ({"0.tar": TAR[:4096] + bytes(2 << 20)}, "", "0.tar: it has only zeros from byte 4096 on"),
    ({"a.tfrecord": RECORD + flipped(RECORD, 1)}, "", f"length of record 1 at byte {len(RECORD)} has a bad checksum"),
    ({"a.tfrecord": RECORD + RECORD[:-1]}, "", "a.tfrecord: it is truncated: it ends at byte"),
    (TFDS | {TFDS_SHARD: RECORD * 3 + flipped(RECORD, 40)}, "", f"{TFDS_SHARD}/3 (its record at byte"),
    (TFDS | {TFDS_SHARD: RECORD}, "", f"{TFDS_SHARD} has 1 samples, and dataset_info.json says that it has 4"),
    (without(TFDS, TFDS_SHARD), "", f"{TFDS_SHARD} is missing"),
    (without(records_with(cls), "train-00000-of-00002"), "train-*", "train-00000-of-00002 is missing"),
    ({"0.tar": TAR} | INFO, "", "1.tar is missing, though"),
    (webdataset_files(SAMPLES), "data-{000..003}.tar", "data-002.tar is missing, and so are 1 more"),
    (webdataset_files(SAMPLES), "other-*.tar", "no file matches"),
    (webdataset_files(SAMPLES), "{0..99999999}.tar", "too long a range"),
    (as_folders(SAMPLES), "*/*.png", "it is a photo, and no shard"),
    ({"0.tar.gz": gzip.compress(TAR)}, "", "0.tar.gz: it is compressed with gzip"),
    ({"train-00000-of-00001": gzip.compress(RECORD)}, "", "it is compressed with gzip"),
    ({"a-val-0.tar": TAR, "a-test-0.tar": TAR}, "", "and none is called train"),
    ({"a-trainval-0.tar": TAR, "a-test-0.tar": TAR}, "", "/a-trainval-0.tar"),
    ({"0.tar": tar_bytes(as_folders(SAMPLES).items())}, "", "if this is an archive of class folders"),
    ({"0.tar": tar_bytes(usual_members(SAMPLES)[:-1])}, "", '"0008.png" has no label "cls"'),
    (tar_with(lambda label: {"cls": label, "jpg": photo(0, 0)}), "", "choose one with data.image_column"),
    (tar_with(lambda label: {"json": {"fine_label": label, "coarse_label": 0}}), "", "has several labels"),
    (tar_with(lambda label: {"json": {"breed": label}}), "", 'unless it is one of "breed"'),
    (tar_with(lambda label: {"json": {"label": [label, 0]}}), "", "has a list"),
    (tar_with(lambda label: cls(f"{label} 4")), "", "one whole number or one name"),
    (tar_with(lambda label: cls(label / 2)), "", "one whole number or one name"),
    (tar_with(lambda label: cls(label - 1)), "", "the label -1, which may be a class"),
    (tar_with(lambda _: cls(-1)), "", "has no labels: all are -1"),
    (tar_with(lambda label: cls(label + 1)), "", "if the labels are counted from 1, set data.first_label to 1"),
    (tar_with(lambda label: cls(label // 2 + 1)) | NAMES, "", "has the label 0, so the first name in"),
    (tar_with(cls) | {"classnames.txt": "blue\n\ngreen\nred"}, "", "line 2 is empty"),
    (tar_with(lambda label: {"json": {"label": 0, "label_name": CLASSES[label]}}), "", "do not number their classes"),
    ({"a/0.tar": TAR, "b/0.tar": TAR, "a/classnames.txt": "x\ny\nz"}, "*/*.tar", "different lists of classes"),
]


@pytest.mark.parametrize(("files", "pattern", "message"), REFUSALS, ids=range(len(REFUSALS)))
def test_what_is_damaged_or_ambiguous_is_named(ctl, files, pattern, message):
    assert message in ctl.refusal("submit", job_on(place(ctl, files) / pattern))


def sizes_of(plan):
    return plan["phases"][0]["train_samples"], plan["phases"][0]["validation_samples"]


def test_only_the_training_split_of_a_folder_is_trained_on(ctl):
    unlabelled = [example | {"label": -1} for example in tfds_examples(photos(7, 20))]
    train = tfds_examples(SAMPLES) + unlabelled[:1]
    folder = place(ctl, tfds_set({"train": train, "validation": tfds_examples(photos(5, 10)), "test": unlabelled}))
    plan = ctl.json("plan", job_on(folder))
    assert plan["spec"]["data"]["validation"] == f"{folder}/colours-validation.tfrecord-*"
    assert sizes_of(plan) == (9, 5)
    assert any("1 samples of" in warning and "are left out" in warning for warning in plan["warnings"])
    assert sizes_of(ctl.json("plan", job_on(folder / "*", validation=f"{folder}/*"))) == (9, 5)
    assert sizes_of(ctl.json("plan", job_on(folder, validation_fraction=0.3))) == (6, 3)
    assert sizes_of(ctl.json("plan", job_on(folder / "colours-{train,validation}*", validation_fraction=0))) == (14, 0)


def test_a_pattern_names_its_shards_in_a_folder_whose_name_looks_like_one(ctl):
    files = webdataset_files(photos(24), 4, "set [1]/a-train") | webdataset_files(photos(3, 30), 1, "set [1]/a-testset")
    folder = place(ctl, files) / "set [1]"
    for pattern, samples in (("", 24), ("*.tar", 24), ("a-train-{001..002}.tar", 12), ("a-train-00[013].tar", 18)):
        assert sizes_of(ctl.json("plan", job_on(folder / pattern, validation_fraction=0))) == (samples, 0)


def test_a_folder_of_classes_may_hold_an_archive(ctl):
    folder = place(ctl, as_folders(SAMPLES) | {"backup.tar": TAR})
    assert ctl.json("plan", job_on(folder))["spec"]["data"]["format"] == "image_folder"


def test_a_job_on_shards_is_scored_used_exported_and_fine_tuned(ctl):
    # Each photo comes twice, and no copy may be validated on while the other is trained on.
    folder = place(ctl, webdataset_files(photos(12), 1, "a") | webdataset_files(photos(12), 1, "b") | NAMES)
    job = ctl.train(job_on(folder, folds=2) | {"epochs": 10, "optimizer": {"name": "adamw", "lr": 0.05}})
    assert (job["validation"]["samples"], job["validation"]["top1"]) == (12, 1)
    wrong = place(ctl, {"0.tar": tar_bytes([("x/red.png", photo(2, 50)), ("x/red.cls", 0)])})
    (mistake,) = ctl.json("evaluate", job["id"], wrong, "-o", ctl.folder / "report.html")["mistakes"]
    assert (mistake["path"], mistake["label"], mistake["predicted"]) == ("0.tar/x/red", "blue", "red")
    assert "data:image/jpeg;base64," in (ctl.folder / "report.html").read_text()
    loose = place(ctl, as_folders(photos(3, 60)))
    assert [one["label"] for one in ctl.json("predict", job["id"], loose)["predictions"]] == CLASSES
    assert ctl.json("evaluate", job["id"], loose)["top1"] == 1
    ctl("export", job["id"], "-o", ctl.folder / "model.onnx")
    assert b'["blue","green","red"]' in (ctl.folder / "model.onnx").read_bytes()
    tuned = job_on(place(ctl, TFDS), validation=str(loose)) | {"optimizer": {"name": "sgd", "lr": 1e-6}}
    tuned["model"]["weights"] = f"job://{job['id']}"
    assert ctl.train(tuned)["validation"]["top1"] == 1


@pytest.mark.parametrize("pattern", ["", "colours-*"])
def test_init_drafts_a_job_for_shards_without_a_daemon(tmp_path, pattern):
    splits = {"train": tfds_examples(SAMPLES), "validation": tfds_examples(photos(5, 10))}
    folder = write_files(tmp_path / "data", tfds_set(splits))
    (tmp_path / "work").mkdir()
    save(classifier(), tmp_path / "work/net.onnx")
    alone = Trainctl(tmp_path / "work")
    result = alone("init", folder / pattern, "--set", "model.onnx=net.onnx", "--set", "size=8")
    assert "warning" not in result.stderr
    assert json.loads((tmp_path / "work/job.json").read_text())["data"] == {
        "format": "shards",
        "train": str(folder / pattern),
        "validation": f"{folder}/colours-validation.tfrecord-*",
    }


@pytest.mark.slow
def test_the_shards_of_webdataset_tensorflow_and_tfds_are_read(ctl, reference):
    splits = {"train": photos(24, 10), "validation": SAMPLES, "test": photos(6, 50)}
    out = write_with_outside_tools(ctl.folder / "outside", splits)
    for name in ("webdataset", "tensorflow", "tfds/photos"):
        assert_reads_as_the_folder(ctl, reference, out / name)
        job = ctl.train(job_on(out / name))
        assert job["step"] == 6
        assert [(one["name"], one["samples"]) for one in job["validation"]["classes"]] == [
            ("blue", 2),
            ("green", 3),
            ("red", 4),
        ]
    assert "all are -1" in ctl.refusal("submit", job_on(out / "tfds/photos/1.0.0/photos-test*"))
    for name in ("gzip", "zlib"):
        assert f"compressed with {name}" in ctl.refusal("submit", job_on(out / name))
