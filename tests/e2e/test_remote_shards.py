"""Shards train to the same weights wherever they lie, and a set far larger than the cache is fetched once an epoch."""

import os
import shutil
import signal
import threading
from contextlib import contextmanager, nullcontext, suppress
from functools import partial

import pytest

from graphs import classifier, save
from harness import TIMEOUT, Daemon, state_of, until
from object_store import MockStore
from real_stores import SeaweedFS, StorageEmulator
from shard_files import photos, webdataset_files, write_files, write_with_outside_tools
from test_memory_bounds import watching_workers

ROOTS = ["--data-root", "s3://sets", "--data-root", "gs://sets"]


def job_on(train, epochs, **data):
    augment = {"flip": 0.5, "mixup": 0.2}
    data = {"train": str(train), "augment": augment} | data
    return {"model": {"onnx": "net.onnx"}, "data": data, "size": 8, "batch": 8, "epochs": epochs}


def outcome(ctl, job):
    """The exported file's header has the spec, and so the path."""
    exported = ctl.weights(job["id"])
    tensors = exported[8 + int.from_bytes(exported[:8], "little") :]
    return tensors, ctl.losses(job["id"]), job["validation"]["loss"]


def assert_same_from_everywhere(folder, name, environment, epochs, held_up=nullcontext):
    """`name` is a set or a pattern, in `folder` and in the bucket "sets". Within held_up(), a job cannot finish."""
    save(classifier(), folder / "net.onnx")
    with Daemon(folder, *ROOTS, env=environment) as daemon:
        ctl = daemon.ctl
        expected = outcome(ctl, ctl.train(job_on(folder / name, epochs)))
        for scheme in ("s3", "gs"):
            assert outcome(ctl, ctl.train(job_on(f"{scheme}://sets/{name}", epochs))) == expected
    for scheme, limit in (("s3", "0"), ("gs", "8KiB")):
        shutil.rmtree(ctl.state)
        with Daemon(folder, *ROOTS, "--cache-limit", limit, env=environment) as daemon:
            with held_up():
                job_id = ctl.submit(job_on(f"{scheme}://sets/{name}", epochs) | {"checkpoint": {"every_steps": 7}})
                until(partial(ctl.checkpoint_steps, job_id))
                daemon.stop(signal.SIGKILL)
            daemon.start()
            assert outcome(ctl, ctl.json("wait", job_id)) == expected
            assert "from the checkpoint of step" in ctl("logs", job_id).stdout


def test_the_same_shards_give_the_same_weights_from_a_folder_s3_and_cloud_storage(tmp_path):
    files = webdataset_files(photos(96), 4)
    size = sum(map(len, files.values()))
    with MockStore() as store:
        store.put_folder("sets/tars", write_files(tmp_path / "tars", files))

        @contextmanager
        def held_up():
            """The store stalls once it has sent enough for the indexes and for an epoch."""
            released = threading.Event()

            def stall(_):
                if store.bytes_sent > 2.2 * size:
                    released.wait(TIMEOUT)

            store.requests.clear()
            store.fault = stall
            try:
                yield
            finally:
                released.set()

        assert_same_from_everywhere(tmp_path, "tars/data-{000..003}.ta?", store.environment(), 4, held_up)
        # Only indexing reads a whole shard, and the last job's start and resume did not.
        assert sum(request.sent == size / len(files) for request in store.requests) == len(files)


@pytest.mark.slow
def test_so_do_the_makers_own_shards_from_seaweedfs_and_the_emulator(tmp_path):
    out = write_with_outside_tools(
        tmp_path, {"train": photos(90), "validation": photos(9, 100), "test": photos(3, 200)}
    )
    with SeaweedFS(tmp_path / "weed") as s3, StorageEmulator(tmp_path / "emulator") as gs:
        for name in ("webdataset", "tensorflow", "tfds/photos"):
            for store in (s3, gs):
                store.put_folder(f"sets/{name}", out / name)
            assert_same_from_everywhere(out, name, s3.environment() | gs.environment(), epochs=20)


def bytes_in(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(f"{parent}/{name}").st_size
    return total


@pytest.mark.parametrize(
    ("share", "epochs"), [(0.1, 1), *(pytest.param(share, 4, marks=pytest.mark.slow) for share in (0, 0.1))]
)
def test_a_set_far_larger_than_the_cache_is_fetched_once_for_its_index_and_once_an_epoch(tmp_path, share, epochs):
    files = webdataset_files(photos(800, side=100, kind="bmp"), 32)
    size = sum(map(len, files.values()))
    limit = int(share * size)
    save(classifier(), tmp_path / "net.onnx")
    with MockStore() as store, Daemon(tmp_path, *ROOTS, "--cache-limit", str(limit), env=store.environment()) as daemon:
        for name, content in files.items():
            store.put(f"sets/large/{name}", content)
        job_id = daemon.ctl.submit(job_on("s3://sets/large", epochs))
        cached = []

        def finished():
            cached.append(sum(bytes_in(daemon.ctl.state / "cache" / kind) for kind in ("objects", "indexes", "photos")))
            job = daemon.ctl.json("status", job_id)
            return state_of(job) not in ("QUEUED", "RUNNING") and job

        with watching_workers(daemon) as peaks:
            job = until(finished)
    assert (state_of(job), job["validation"]["samples"]) == ("SUCCEEDED", 81)
    assert limit / 2 <= max(cached) <= limit
    assert 0 < max(peaks.values()) <= int(job["planned_bytes"])
    assert store.bytes_sent <= size * (1 + 1.2 * epochs)
