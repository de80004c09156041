"""Sets and weights in S3 and Cloud Storage: they read as they do from a folder, with few requests, within the roots."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import graphs
import named_graphs
import test_boxes
import test_masks
from harness import Daemon, Trainctl, state_of, tiny_job
from object_store import MockStore
from real_stores import SeaweedFS, StorageEmulator
from sample_data import write_idx, write_image_folder, write_npy
from test_memory_bounds import watching_workers
from test_volumes import volume_job, write_kits

ROOTS = ["--data-root", "s3://sets/open", "--data-root", "gs://sets/open/"]
ODD_NAMES = ["a b+c", "100%20", "#1?x=y&z", "\u732b (1)", "q'*[{~", "a,b=c;d@e"]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with MockStore() as store, Daemon(tmp_path_factory.mktemp("served"), *ROOTS, env=store.environment()) as daemon:
        yield store, daemon.ctl


def photo_job(folder, train, **data):
    model = graphs.save(graphs.classifier(), folder / "model.onnx")
    return {"model": model, "data": {"train": str(train)} | data, "size": 8, "batch": 4, "epochs": 2}


def photos(folder):
    """With copies, which the split must keep together, names that need encoding, and a TIFF."""
    top = Path(write_image_folder(folder / "photos", 21))
    files = sorted(top.glob("*/*"))
    for file, name in zip(files[::3], ODD_NAMES, strict=False):
        shutil.copy(file, file.with_stem(name))
    noise = np.random.default_rng(0).integers(0, 256, (90, 80, 3), np.uint8)
    Image.fromarray(noise).save(files[0].with_name("large.tif"))
    return photo_job(folder, top, validation_fraction=0.3)


def table(folder):
    top = Path(write_image_folder(folder / "images", 12))
    rows = [f"../images/{file.relative_to(top)},{file.parent.name}\n" for file in sorted(top.glob("*/*"))]
    (folder / "lists").mkdir()
    (folder / "lists/all.csv").write_text("image,label\n" + "".join(rows))
    (folder / "lists/held.txt").write_text("".join(row.partition(",")[0] + "\n" for row in rows[:3]))
    return photo_job(folder, folder / "lists/all.csv", validation_list=[str(folder / "lists/held.txt")])


def npy(folder):
    model = graphs.save(graphs.classifier(), folder / "model.onnx", save_as_external_data=True, size_threshold=100)
    return {"model": model, "data": {"train": write_npy(folder / "arrays", 16)}, "batch": 4, "epochs": 2}


def named_arrays(folder):
    model = graphs.save(named_graphs.bag_of_words(), folder / "model.onnx")
    data = {"train": named_graphs.write_arrays(folder / "arrays", named_graphs.sentences(16))}
    return {"model": model, "data": data, "batch": 4, "epochs": 1}


def numbers(folder):
    model = graphs.save(named_graphs.clinic(False, True), folder / "model.onnx")
    return {
        "model": model,
        "data": {"train": str(named_graphs.write_patients(folder, False)[0])},
        "batch": 4,
        "epochs": 1,
    }


def idx(folder):
    return photo_job(folder, write_idx(folder / "idx", 16))


def masks(folder):
    return test_masks.job_for(test_masks.write_set(folder / "set")) | {"optimizer": {"name": "sgd", "lr": 0.01}}


def volumes(folder):
    return volume_job(write_kits(folder / "kits", 4), validation_fraction=0.25)


def coco(folder):
    return test_boxes.job_on(test_boxes.write_coco(folder / "coco") / "annotations/instances_train2017.json")


def yolo(folder):
    return test_boxes.job_on(test_boxes.write_yolo(folder / "yolo") / "data.yaml") | {"steps": 2}


def voc(folder):
    return test_boxes.job_on(test_boxes.write_voc(folder / "voc"))


FORMATS = [photos, table, npy, named_arrays, numbers, idx, masks, volumes, coco, yolo, voc]


def moved(job, folder, uri):
    return json.loads(json.dumps(job).replace(str(folder), uri))


def tensors_of(ctl, job):
    assert state_of(job) == "SUCCEEDED", job
    file = ctl.weights(job["id"], "--checkpoint", "latest")
    return file[8 + int.from_bytes(file[:8], "little") :]


def assert_same_everywhere(ctl, write, stores, schemes):
    folder = ctl.folder / write.__name__
    folder.mkdir()
    job = write(folder)
    for store in stores:
        store.put_folder(f"sets/open/{folder.name}", folder)
    local = ctl.train(job)
    for scheme in schemes:
        uri = f"{scheme}://sets/open/{folder.name}"
        remote = ctl.train(moved(job, folder, uri))
        assert remote["spec"]["data"] == moved(local["spec"]["data"], folder, uri)
        assert remote.get("validation") == local.get("validation")
        assert tensors_of(ctl, remote) == tensors_of(ctl, local)


@pytest.mark.parametrize(("write", "scheme"), [(photos, "s3"), (table, "gs"), (npy, "s3"), (masks, "gs"), (yolo, "s3")])
def test_a_bucket_gives_the_weights_that_a_folder_gives(served, write, scheme):
    store, ctl = served
    store.page = 5
    assert_same_everywhere(ctl, write, [store], [scheme])
    store.page = 1000


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    with (
        SeaweedFS(folder / "s3") as s3,
        StorageEmulator(folder / "gs") as gs,
        Daemon(folder, *ROOTS, env=s3.environment() | gs.environment()) as daemon,
    ):
        yield [s3, gs], daemon.ctl


@pytest.mark.slow
@pytest.mark.parametrize("write", FORMATS)
def test_every_format_gives_the_same_weights_from_real_servers(real, write):
    stores, ctl = real
    assert_same_everywhere(ctl, write, stores, ["s3", "gs"])


@pytest.mark.slow
def test_weights_init_and_evaluate_take_buckets_without_a_daemon(real, tmp_path):
    (s3, gs), _ = real
    ctl, env = Trainctl(tmp_path), s3.environment() | gs.environment()
    train = write_image_folder(tmp_path / "set/train", 12)
    first = ctl.train(tiny_job(data={"train": train}))
    weights = ctl.weights(first["id"])
    (tmp_path / "first.safetensors").write_bytes(weights)
    for store in (s3, gs):
        store.put_folder("sets/mine", tmp_path / "set")
        store.put("models/tuned/model.safetensors", weights)

    def tuned(weights):
        job = tiny_job(model={"name": "resnet18", "weights": weights}, data={"train": train})
        return tensors_of(ctl, ctl.json("run", job, env=env))

    assert tuned("s3://models/tuned/") == tuned("gs://models/tuned/model.safetensors") == tuned("first.safetensors")
    scores = [ctl.json("evaluate", first["id"], path, env=env) for path in (train, "gs://sets/mine/train")]
    assert scores[0]["loss"] == scores[1]["loss"]
    draft = ctl.json("init", "s3://sets/mine/", "--set", "model.weights=", "-o", "-", env=env)
    assert (draft["data"]["train"], draft["data"]["format"]) == ("s3://sets/mine/train", "image_folder")


@pytest.mark.slow
def test_a_real_server_refuses_wrong_keys(real, tmp_path):
    (s3, _), _ = real
    for wrong in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        error = Trainctl(tmp_path).refusal(
            "plan", photo_job(tmp_path, "s3://first"), env=s3.environment() | {wrong: "x9"}
        )
        assert "its store refuses the keys from AWS_ACCESS_KEY_ID" in error


def samples_in(plan):
    return plan["phases"][0]["train_samples"] + plan["phases"][0]["validation_samples"]


def test_markers_and_doubled_slashes_read_as_a_file_system_has_them(served, tmp_path):
    store, ctl = served
    files = sorted(Path(write_image_folder(tmp_path, 6)).glob("*/*"))
    for file, key in zip(files, ["a/1", "a//2", "/a/3", "/b/4", "b///5", "b/6"], strict=True):
        store.put(f"sets/open/odd/{key}{file.suffix}", file.read_bytes())
    for marker in ["", "a/", "b", "b_$folder$", "a/.hidden.png", "../up.png", "a/./x.png"]:
        store.put(f"sets/open/odd/{marker}", b"")
    for scheme in ("s3", "gs"):
        plan = ctl.json("plan", photo_job(ctl.folder, f"{scheme}://sets//open/./odd/"))
        assert (samples_in(plan), plan["spec"]["data"]["train"]) == (6, f"{scheme}://sets/open/odd")
    store.put(f"sets/open/odd/a//1{files[0].suffix}", b"another")
    assert "which are one path" in ctl.refusal("plan", photo_job(ctl.folder, "s3://sets/open/odd"))


def test_a_scan_takes_headers_once_and_an_epoch_each_photo_whole(served):
    store, ctl = served
    random, size = np.random.default_rng(0), 0
    for index in range(40):
        Image.fromarray(random.integers(0, 256, (200, 200, 3), np.uint8)).save(ctl.folder / "noise.png")
        size += len(
            store.put(
                f"sets/open/large/{index % 3}/{index % 30}/{index}.png", (ctl.folder / "noise.png").read_bytes()
            ).data
        )
    job = photo_job(ctl.folder, "s3://sets/open/large") | {"epochs": 1}
    store.requests.clear()
    ctl("plan", job)
    assert store.bytes_sent < size / 5
    assert Counter(request.kind for request in store.requests)["describe"] <= 2
    store.requests.clear()
    ctl.train(job)
    reads = [request for request in store.requests if request.kind == "read"]
    assert len(reads) == len({request.path for request in reads}) > 36  # The last batch may be dropped.
    assert not any("Range" in request.headers for request in reads)


def test_a_job_reaches_nothing_outside_the_roots(served, tmp_path):
    store, ctl = served
    photo = next(Path(write_image_folder(tmp_path, 1)).glob("*/*")).read_bytes()
    for key in ["open/t/1.jpg", "open/t/2.jpg", "opener/a/1.jpg", "secret/1.jpg"]:
        store.put(f"sets/{key}", photo)
    store.requests.clear()
    for path, message in [
        ("s3://sets/opener", "outside the data roots"),
        ("s3://sets", "outside the data roots"),
        ("gs://sets.open/open", "outside the data roots"),
        ("s3://sets/open/../secret", 'has ".."'),
        ("s3://sets/open%2F..%2Fsecret", "outside the data roots"),
        ("s3://id:hunter2@sets/open", "a bucket's name"),
        ("gs://sets:1/open", "a bucket's name"),
        ("s3://sets#/open", "a bucket's name"),
    ]:
        error = ctl.refusal("plan", photo_job(ctl.folder, path))
        assert message in error
        assert "hunter2" not in error
    assert store.requests == []

    job = photo_job(ctl.folder, "s3://sets/open/t/list.csv", validation_fraction=0)
    for cell in ["../../secret/1.jpg", "gs://sets/secret/1.jpg"]:
        store.put("sets/open/t/list.csv", f"image,label\n1.jpg,a\n2.jpg,b\n{cell},b\n".encode())
        assert "sets/secret/1.jpg lies outside the data roots" in ctl.refusal("plan", job)
    store.put("sets/open/t/data.yaml", b"path: s3://sets/secret\ntrain: ../../opener/a\nnames: [a]\n")
    assert "opener/a" in ctl.refusal("plan", test_boxes.job_on("s3://sets/open/t/data.yaml"))
    assert all(request.path.startswith("sets/open/") or request.path == "sets/open" for request in store.requests)

    (ctl.folder / "uris.csv").write_text("image,label\ngs://sets/open/t/1.jpg,a\ns3://sets/open/t/2.jpg,b\n")
    job = photo_job(ctl.folder, "uris.csv", validation_fraction=0) | {"batch": 2}
    assert ctl.train(job)["train_samples"] == 2


@pytest.mark.slow
def test_a_root_that_is_no_plain_prefix_is_refused(tmp_path):
    for root in ["s3://sets/a/../b", "s3://", "gs://host:443/sets"]:
        assert "--data-root" in Daemon(tmp_path).refusal("--data-root", root, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_a_hundred_thousand_objects_are_listed_by_pages_within_the_plan(tmp_path, scheme):
    with MockStore() as store, Daemon(tmp_path, *ROOTS, env=store.environment()) as daemon:
        store.put_folder("sets/open/many", Path(write_image_folder(tmp_path / "photos", 12)))
        for index in range(100_000):
            store.put(f"sets/open/many/zz {index:06} +.txt", b"")
        rows = [f"{file.parent.name}/{file.name},{file.parent.name}\n" for file in (tmp_path / "photos").glob("*/*")]
        store.put("sets/open/many/zzz.jpg", next((tmp_path / "photos").glob("*/*.jpg")).read_bytes())
        store.put("sets/open/many/all.csv", ("image,label\nzzz,red\n" + "".join(rows)).encode())
        with watching_workers(daemon) as peaks:
            job = daemon.ctl.train(photo_job(tmp_path, f"{scheme}://sets/open/many/all.csv", validation_fraction=0))
        assert job["train_samples"] == 13
        assert 200 <= sum(request.kind == "list" for request in store.requests) < 220  # By two workers.
        assert max(peaks.values()) <= int(job["planned_bytes"])


@pytest.mark.slow
def test_an_array_too_large_to_hold_is_fetched_by_rows(tmp_path):
    x = np.random.default_rng(0).normal(size=(1500, 3, 64, 64)).astype(np.float32)
    train = named_graphs.write_arrays(tmp_path / "arrays", {"x": x, "y": np.arange(len(x)) % 3})
    job = {"model": graphs.save(graphs.classifier(), tmp_path / "model.onnx"), "batch": 50, "epochs": 1}
    with MockStore() as store, Daemon(tmp_path, *ROOTS, "--cache-limit", "0", env=store.environment()) as daemon:
        store.put_folder("sets/open/arrays", tmp_path / "arrays")
        remote = daemon.ctl.train(job | {"data": {"train": "s3://sets/open/arrays"}})
        assert store.bytes_sent < 1.05 * os.path.getsize(tmp_path / "arrays/x.npy")
        assert tensors_of(daemon.ctl, remote) == tensors_of(
            daemon.ctl, daemon.ctl.train(job | {"data": {"train": train}})
        )
