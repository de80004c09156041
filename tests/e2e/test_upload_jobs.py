"""--upload sends what a job names and what that points at, and nothing else. The job then trains as it would here."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

import traind
from graphs import classifier, save
from harness import Daemon
from sample_data import coloured_images, write_coco, write_idx, write_image_folder
from shard_files import photos as labelled_photos
from shard_files import webdataset_files, write_files
from uploading import files_in, place_of

SMALL = {"size": 8, "batch": 4, "steps": 2}
DETECTOR = {"model": {"name": "detector", "filters": [8], "freeze": ["backbone"]}, "size": 64, "batch": 2, "steps": 2}
PRIVATE = b"not to be sent"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("jobs")) as running:
        yield running


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def on_photos(home, **data):
    return SMALL | {"model": save(classifier(), home / "net.onnx") | {"onnx": "net.onnx"}, "data": data}


def write_table(path, photos, name, separator=",", encoding="utf-8"):
    rows = [f"{name(photo)}{separator}{photo.parent.name}\r\n" for photo in sorted(Path(photos).glob("*/*"))]
    write(path, f"image{separator}kind\r\n{''.join(rows)}".encode(encoding))


def flatten(photos):
    for photo in list(photos.glob("*/*")):
        photo.rename(photos / photo.name)


def write_yolo(top, part, count):
    write_image_folder(top / "images" / part, count, seed=count)
    flatten(top / "images" / part)
    for index in range(count):
        write(top / f"labels/{part}/{index}.txt", f"{index % 2} 0.5 0.5 0.6 0.6\n")


def folders_and_phases(home):
    for seed, name in enumerate(("train", "more")):
        write_image_folder(home / name, 12, seed)
    write(home / "lists/held.txt", "blue/0.jpg\ngreen/1.png\n")
    job = on_photos(home, train="train/", validation_list=["lists/held.txt"])
    job["model"] = save(
        classifier(), home / "net.onnx", save_as_external_data=True, size_threshold=0, location="w" * 200
    )
    phases = [{"epochs": 1, "size": 8}, {"epochs": 1, "size": 8, "data": {"train": "../home/more"}}]
    return {"model": job["model"], "data": job["data"], "batch": 4, "phases": phases}


def table_of_ids(home):
    write_table(
        home / "train.tsv", write_image_folder(home / "train_images", 30), lambda photo: photo.stem, "\t", "utf-16"
    )
    flatten(home / "train_images")
    write(home / "train_images/unlisted.jpg", PRIVATE)
    return on_photos(home, train="train.tsv")


def table_of_whole_paths(home):
    write_table(home / "lists/train.csv", write_image_folder(home / "photos", 30), str)
    return on_photos(home, train="lists/train.csv")


def tables_with_a_root(home):
    for seed, part in enumerate(("train", "val")):
        photos = write_image_folder(home / "disk/images" / part, 12, seed)
        write_table(
            home / f"{part}.csv", photos, lambda photo: f'"{photo.parent.name}\\{photo.name}"', ";", "utf-8-sig"
        )
    return on_photos(home, train="train.csv", validation="val.csv", root="disk/images/train")


def coco_beside_its_photos(home):
    for seed, part in enumerate(("train", "val")):
        photos = [
            (pixels, [(2, 2, 20, 20, int(label))])
            for pixels, label in zip(*coloured_images(6, seed, 32, 32), strict=True)
        ]
        listed = Path(write_coco(home / f"coco/{part}2017", photos))
        write(home / f"coco/annotations/instances_{part}2017.json", listed.read_text())
        listed.unlink()
    files = {
        "train": "coco/annotations/instances_train2017.json",
        "validation": "coco/annotations/instances_val2017.json",
    }
    return DETECTOR | {"data": files}


def coco_in_a_folder_of_its_own(home):
    photos = [(pixels, [(2, 2, 20, 20, 0)]) for pixels in coloured_images(6, 0, 32, 32)[0]]
    listed = Path(write_coco(home / "images", photos))
    write(home / "export/boxes.json", listed.read_text())
    listed.unlink()
    for index in range(6):
        write(home / f"holiday/{index:03}.png", PRIVATE)
    return DETECTOR | {"data": {"train": "export/boxes.json"}}


def yolo_with_a_whole_path(home):
    write_yolo(home / "sets/pets", "train", 6)
    write_yolo(home / "sets/pets", "val", 3)
    write(home / "sets/pets/images/train/keys.pem", PRIVATE)
    write(home / "sets/pets/val.txt", "./images/val/0.jpg\n./images/val/1.png\n")
    text = (
        f"path: {home}/sets/pets  # here\ntrain:\n  - 'images/train'\nval: [val.txt]\ntest:\nnames:\n  0: a\n  1: b\n"
    )
    write(home / "config/pets.yaml", text)
    return DETECTOR | {"data": {"train": "config/pets.yaml"}}


def yolo_part(home):
    write_yolo(home / "pets", "train", 12)
    write(home / "pets/classes.txt", "a\nb\n")
    return DETECTOR | {"data": {"train": "pets/images/train"}}


def idx_file(home):
    path = write_idx(home / "digits", 12)
    write(home / "digits/notes.txt", PRIVATE)
    return SMALL | {"model": {"name": "resnet18"}, "data": {"train": path}}


def shards_below_their_classes(home):
    """Without the list, the labels would count from 0, and be one too many for the model."""
    for seed, stem in enumerate(("train/a", "val/a")):
        samples = [(photo, label + 1) for photo, label in labelled_photos(6, 10 * seed)]
        write_files(home / "set", webdataset_files(samples, stem=stem))
    write(home / "set/classes.txt", "1 blue\n2 green\n3 red\n")
    write(home / "set/notes.txt", PRIVATE)
    return on_photos(home, train="set/train", validation="set/val/*.tar")


LAYOUTS = [folders_and_phases, table_of_ids, table_of_whole_paths, tables_with_a_root, coco_beside_its_photos]
LAYOUTS += [coco_in_a_folder_of_its_own, yolo_with_a_whole_path, yolo_part, idx_file, shards_below_their_classes]


def job_file(home, layout):
    for name in ("notes.txt", ".env", "holiday/beach.jpg"):
        write(home / name, PRIVATE)
    write(home / "job.json", json.dumps(layout(home)))
    return home / "job.json"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_both_clients_send_what_the_job_needs_and_no_more(daemon, tmp_path, layout):
    file = job_file(tmp_path / "home", layout)
    client = traind.Client(state_dir=daemon.ctl.state)
    body, _ = client._job_request(file, {"upload": True})
    by_python = {upload.uri for upload in client.uploads()}
    planned = daemon.ctl.json("plan", file, "--upload")["spec"]
    assert {upload.uri for upload in client.uploads()} == by_python
    assert planned["data"]["train"] == json.loads(body)["data"]["train"]
    assert not any(PRIVATE in files_in(place_of(daemon, uri)).values() for uri in by_python)


@pytest.mark.parametrize(
    "layout", [one if one is table_of_whole_paths else pytest.param(one, marks=pytest.mark.slow) for one in LAYOUTS]
)
def test_an_uploaded_job_gives_the_weights_of_the_local_one(daemon, layout):
    file = job_file(daemon.ctl.folder / layout.__name__ / "home", layout)
    local = daemon.ctl.train(file)
    body, _ = traind.Client(state_dir=daemon.ctl.state)._job_request(file, {"upload": True})
    shutil.rmtree(file.parent)
    uploaded = daemon.ctl.train(json.loads(body))
    assert daemon.ctl.losses(uploaded["id"]) == daemon.ctl.losses(local["id"])
    assert uploaded.get("validation", {}).get("loss") == local.get("validation", {}).get("loss")
    assert tensors_of(daemon, uploaded) == tensors_of(daemon, local)


@pytest.mark.slow
def test_weights_are_uploaded_as_a_file_or_a_folder(daemon, tmp_path):
    job = SMALL | {"model": {"name": "resnet18"}, "data": {"train": write_image_folder(tmp_path / "photos", 12)}}
    first = daemon.ctl.train(job, "--upload")
    write(tmp_path / "saved/model.safetensors", daemon.ctl.weights(first["id"]))
    expected = daemon.ctl.losses(
        daemon.ctl.train(job | {"model": {"weights": f"job://{first['id']}"}}, "--upload")["id"]
    )
    for path in (tmp_path / "saved", tmp_path / "saved/model.safetensors"):
        tuned = daemon.ctl.train(job | {"model": {"weights": str(path)}}, "--upload")
        assert daemon.ctl.losses(tuned["id"]) == expected
        assert f"job {tuned['id']} names" in daemon.ctl.refusal("uploads", "delete", tuned["spec"]["model"]["weights"])


@pytest.mark.slow
def test_a_listed_photo_that_is_missing_is_skipped_as_it_is_here(daemon):
    home = daemon.ctl.folder / "missing"
    file = Path(write_coco(home, [(pixels, [(2, 2, 20, 20, 0)]) for pixels in coloured_images(120, 0, 32, 32)[0]]))
    (home / "007.png").unlink()
    job = DETECTOR | {"data": {"train": str(file)}}
    local, uploaded = (daemon.ctl.json("plan", job, *flags)["phases"][0] for flags in ([], ["--upload"]))
    assert uploaded["train_samples"] + uploaded["validation_samples"] == 119
    assert uploaded["train_samples"] == local["train_samples"]


def tensors_of(daemon, job):
    """Without the header, which has the job's id and paths."""
    weights = daemon.ctl.weights(job["id"])
    return weights[8 + int.from_bytes(weights[:8], "little") :]


def test_paths_may_be_archives_patterns_uris_or_the_daemons_own(daemon, tmp_path):
    client = traind.Client(state_dir=daemon.ctl.state)
    home = tmp_path / "home"
    write_image_folder(home / "pets/train", 12)
    with tarfile.open(home / "pets.tgz", "w:gz") as archive:
        archive.add(home / "pets", "pets")
    job = on_photos(home, train="absent", validation=write_image_folder(daemon.ctl.folder / "there", 3, 1))
    write(home / "job.json", json.dumps(job))
    assert f"there is no {home}/absent" in daemon.ctl.refusal("plan", home / "job.json", "--upload")
    with pytest.raises(ValueError, match=f"there is no {home}/absent"):
        client.plan(home / "job.json", upload=True)
    uri = client.upload(home / "pets")
    for train in ("pets.tgz/train", "pets.tgz/pets/train", f"{uri}/train"):
        plan = daemon.ctl.json("plan", home / "job.json", "--upload", "--set", f"data.train={train}")
        assert plan["spec"]["data"]["train"] == f"{uri}/train"
    write(home / "job.json", json.dumps({"data": {"train": "pets.tgz/pets/train", "validation": "pets.tgz/pets"}}))
    data = json.loads(client._job_request(home / "job.json", {"upload": True})[0])["data"]
    assert data == {"train": f"{uri}/train", "validation": uri}

    for index, name in enumerate(["a-08.tar", "a-09.tar", "a-10.tar", "a-11.tar", "b-09.tar", "classes.txt", "a.md"]):
        write(home / "shards" / name, np.random.default_rng(index).bytes(100))
    write(home / "job.json", json.dumps({"data": {"train": "shards/a-{08..10}.tar", "validation": "shards/b-*"}}))
    data = json.loads(client._job_request(home / "job.json", {"upload": True})[0])["data"]
    uri = data["train"].removesuffix("/a-{08..10}.tar")
    assert data["validation"] == f"{uri}/b-*"
    assert files_in(place_of(daemon, uri)).keys() == {"a-08.tar", "a-09.tar", "a-10.tar", "b-09.tar", "classes.txt"}
    client.delete_upload(uri)
    daemon.ctl.refusal("plan", home / "job.json", "--upload")  # They are no real shards.
    assert place_of(daemon, uri).exists()
