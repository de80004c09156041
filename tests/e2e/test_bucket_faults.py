"""A store that fails for a moment, stays away, or no longer has what the job began with."""

import base64
import hashlib
import itertools
import os
import threading
import zlib
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import Daemon, state_of, until
from object_store import KEY_ID, SECRET, MockStore, s3_error
from sample_data import write_image_folder, write_npy
from test_buckets import ROOTS, photo_job, tensors_of

TOKEN = "SessionToken0123456789"


@contextmanager
def serving(folder, *arguments, timeout="1"):
    """Nothing is kept on disk, so every epoch reads from the store."""
    with MockStore() as store:
        store.token = TOKEN
        store.put_folder("sets/open/train", Path(write_image_folder(folder / "train", 12)))
        store.put_folder("sets/open/val", Path(write_image_folder(folder / "val", 6, 1)))
        env = store.environment(AWS_SESSION_TOKEN=TOKEN, TRAIND_STORE_TIMEOUT=timeout)
        with Daemon(folder, *ROOTS, "--cache-limit", "0", *arguments, env=env) as daemon:
            yield store, daemon


def job_in(folder, top, epochs=2):
    return photo_job(folder, f"{top}/train", validation=f"{top}/val") | {"epochs": epochs}


def after(count, fault, part=""):
    """A fault of the paths that hold `part`, which begins after so many reads of them."""
    reads = itertools.count()

    def choose(request):
        if part in request.path and request.kind == "read" and next(reads) >= count:
            choose.has_begun = True
        return fault if choose.has_begun and part in request.path else None

    choose.has_begun = False
    return choose


def faulty_at_first(faults):
    """The requests for each path fail once in one of these ways, and then succeed once."""
    choices, tries = itertools.cycle(faults), defaultdict(itertools.count)
    return lambda request: None if next(tries[request.kind, request.path]) % 2 else next(choices)


@pytest.mark.parametrize("scheme", ["s3", pytest.param("gs", marks=pytest.mark.slow)])
def test_passing_faults_change_no_weight(tmp_path, scheme):
    with serving(tmp_path, timeout="4") as (store, daemon):
        faults = [503, "reset", "cut", (429, {"Retry-After": "0"}, b""), "short", 500, 408]
        passing, stalls = faulty_at_first(faults), iter(["stall"])
        store.fault = lambda request: (request.kind == "read" and next(stalls, None)) or passing(request)
        job = daemon.ctl.train(job_in(tmp_path, f"{scheme}://sets/open"))
        assert job["attempt"] == 1
        assert tensors_of(daemon.ctl, job) == tensors_of(daemon.ctl, daemon.ctl.train(job_in(tmp_path, tmp_path)))
        assert store.connections > 10


@pytest.mark.slow
def test_a_job_scans_its_photos_once_even_with_no_cache(tmp_path):
    with serving(tmp_path) as (store, daemon):
        daemon.ctl.train(job_in(tmp_path, "s3://sets/open", 1))
        assert sum(request.kind == "read" for request in store.requests) == 2 * len(store.objects)


def assert_no_keys(daemon, *texts):
    files = [file for file in daemon.ctl.state.rglob("*") if file.is_file()]
    for text in [*(file.read_bytes() for file in files), daemon.log().encode(), *map(str.encode, texts)]:
        assert not any(secret.encode() in text for secret in (KEY_ID, SECRET, TOKEN))


@pytest.mark.parametrize(
    ("fault", "part", "devices", "message"),
    [
        (503, "train/", 1, "is out of reach: HTTP 503"),
        pytest.param("reset", "val/", 1, "is out of reach", marks=pytest.mark.slow),
        pytest.param(s3_error(400, "ExpiredToken", TOKEN), "train/", 1, "have expired", marks=pytest.mark.slow),
        pytest.param(503, "train/blue/0.jpg", 2, "0.jpg is out of reach", marks=pytest.mark.slow),
        pytest.param(503, "val/green/1.png", 2, "1.png is out of reach", marks=pytest.mark.slow),
    ],
)
def test_a_job_saves_and_pauses_while_its_store_is_away_and_then_goes_on(tmp_path, fault, part, devices, message):
    if len(os.sched_getaffinity(0)) < devices:
        pytest.skip("two CPU devices take two cores")
    with serving(tmp_path, *["--devices", "cpu:0,cpu:1"] * (devices - 1)) as (store, daemon):
        # Only the outage leads to a checkpoint.
        ctl, fields = (
            daemon.ctl,
            {"devices": devices, "validation": {"every_epochs": 1}, "checkpoint": {"keep_best": 0}},
        )
        waits = fault != 503 or devices > 1  # The daemon takes some seconds to notice that the store is back.
        # The scan reads each photo, and then each epoch does.
        epochs, photos = 6, sum(part in path for path in store.objects)
        store.fault = after(photos * 3, fault, part)
        job_id = ctl.submit(job_in(tmp_path, "s3://sets/open", epochs) | fields)
        paused = ctl.await_state(job_id, "PAUSED")
        assert message in paused["reason"]
        assert "goes on by itself" in paused["reason"]
        assert ctl.checkpoint_steps(job_id)[-1] == paused["step"] > 0
        if part.startswith("val"):
            assert paused["step"] % 3 == 2  # The step whose validation failed is taken again.
        store.fault = lambda request: None
        if not waits:
            ctl("resume", job_id)
        until(lambda: state_of(ctl.json("status", job_id)) != "PAUSED")
        job = ctl.await_state(job_id, "SUCCEEDED")
        assert (job["attempt"], job["skipped_samples"]) == (2, 0)
        assert tensors_of(ctl, job) == tensors_of(ctl, ctl.train(job_in(tmp_path, tmp_path, epochs) | fields))
        assert_no_keys(daemon, paused["reason"])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, "stall"])
def test_a_retrying_worker_still_pauses_and_cancels(tmp_path, fault):
    with serving(tmp_path, timeout="3600") as (store, daemon):
        ctl = daemon.ctl
        store.fault = after(1000, fault)
        job_id = ctl.submit(job_in(tmp_path, "s3://sets/open", 100_000))
        until(lambda: store.fault.has_begun)
        paused = ctl.json("pause", job_id)
        assert (state_of(paused), paused["attempt"]) == ("PAUSED", 1)
        assert "by itself" not in paused["reason"]
        assert ctl.checkpoint_steps(job_id)[-1] >= paused["step"] - 1 > 0
        store.requests.clear()
        ctl("resume", job_id)
        until(lambda: store.requests)
        assert state_of(ctl.json("pause", job_id)) == "PAUSED"  # Before its first step.
        ctl("resume", job_id)
        assert state_of(ctl.json("cancel", job_id)) == "CANCELLED"


@pytest.mark.parametrize(
    ("scheme", "how"),
    [
        ("gs", "changed"),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("s3", "changed"), ("s3", "deleted")]),
    ],
)
def test_an_object_that_changes_is_named_in_the_run_and_at_a_resume(tmp_path, scheme, how):
    with serving(tmp_path) as (store, daemon):
        ctl, path = daemon.ctl, "sets/open/train/blue/0.jpg"
        original = store.objects[path].data
        job_id = ctl.submit(job_in(tmp_path, f"{scheme}://sets/open", 100_000))
        ctl.await_step(job_id, 4)
        store.put(path, original[:-3] + b"\1" + original[-2:]) if how == "changed" else store.delete(path)
        assert f"{scheme}://{path} was {how} while the job read it" in ctl.await_state(job_id, "FAILED")["reason"]
        if how == "changed":
            ctl("resume", job_id)
            assert 'has another "blue/0.jpg"' in ctl.await_state(job_id, "FAILED")["reason"]
        store.put(path, original)
        step = ctl.json("resume", job_id)["step"]
        assert ctl.await_step(job_id, step + 6)["skipped_samples"] == 0


def crc(data, polynomial, size):
    mask = value = (1 << 8 * size) - 1
    for byte in data:
        value ^= byte
        for _ in range(8):
            value = value >> 1 ^ (polynomial if value & 1 else 0)
    return (value ^ mask).to_bytes(size, "big")


CHECKSUMS = {
    "crc32": lambda data: zlib.crc32(data).to_bytes(4, "big"),
    "crc32c": lambda data: crc(data, 0x82F63B78, 4),
    "crc64nvme": lambda data: crc(data, 0x9A6C9329AC4BC9B5, 8),
    "sha1": lambda data: hashlib.sha1(data).digest(),
    "sha256": lambda data: hashlib.sha256(data).digest(),
}


def test_wrong_bytes_are_fetched_again_and_named_if_they_stay_wrong(tmp_path):
    assert (CHECKSUMS["crc32c"](b"123456789").hex(), CHECKSUMS["crc64nvme"](b"123456789").hex()) == (
        "e3069283",
        "ae8b14860a799888",
    )
    with serving(tmp_path) as (store, daemon):
        paths = [path for path in sorted(store.objects) if "/train/" in path]
        for path, (name, checksum) in zip(paths, CHECKSUMS.items(), strict=False):
            blob = store.objects[path]
            blob.md5 = os.urandom(16)  # As under KMS.
            blob.headers[f"x-amz-checksum-{name}"] = base64.b64encode(checksum(blob.data)).decode()
        encrypted = store.objects[paths[-1]]
        encrypted.md5, encrypted.headers = os.urandom(16), {"x-amz-server-side-encryption": "aws:kms"}
        flipped, lock = set(), threading.Lock()

        def flip_once(request):
            with lock:
                is_first = request.kind == "read" and request.path in paths[:-1] and request.path not in flipped
                flipped.update([request.path] * is_first)
            return "flip" if is_first else None

        store.fault = flip_once
        job = photo_job(tmp_path, "s3://sets/open/train", validation_fraction=0)
        assert daemon.ctl.json("plan", job)["phases"][0]["train_samples"] == 12
        reads = [request.path for request in store.requests if request.kind == "read"]
        assert sorted(reads) == sorted(paths + paths[:-1])

        store.put_folder("sets/open/arrays", Path(write_npy(tmp_path / "arrays", 16)))
        store.objects["sets/open/arrays/x.npy"].fields["crc32c"] = "AAAAAA=="
        job = {"model": job["model"], "data": {"train": "gs://sets/open/arrays"}}
        assert "x.npy does not match the checksum" in daemon.ctl("plan", job, status=1).stderr


@pytest.mark.slow
def test_the_cache_keeps_no_part_of_an_object_that_was_read_in_parts_and_came_wrong(tmp_path):
    with MockStore() as store, Daemon(tmp_path, *ROOTS, env=store.environment()) as daemon:
        store.put_folder("sets/open/t", Path(write_image_folder(tmp_path / "t", 6)))
        rows = [f"{path[12:]},{path.split('/')[3]}{' ' * 30_000}\n" for path in store.objects]
        store.put("sets/open/t/all.csv", ("image,label\n" + "".join(rows)).encode())
        flips = iter(["flip"])
        store.fault = lambda request: next(flips, None) if request.kind == "read" else None
        job = photo_job(tmp_path, "s3://sets/open/t/all.csv", validation_fraction=0)
        assert "all.csv does not match the checksum" in daemon.ctl.refusal("plan", job)
        store.requests.clear()
        daemon.ctl("plan", job)
        assert store.bytes_sent >= len(store.objects["sets/open/t/all.csv"].data)


@pytest.mark.slow
def test_a_submit_says_that_the_store_is_away_and_follows_no_redirect(tmp_path):
    with serving(tmp_path) as (store, daemon), MockStore() as other:
        store.fault = lambda request: 503
        assert "train is out of reach: HTTP 503" in daemon.ctl.refusal("submit", job_in(tmp_path, "s3://sets/open"))
        store.fault = lambda request: (307, {"Location": f"{other.url}/sets/open/train"}, b"")
        assert "no redirect is followed" in daemon.ctl.refusal("plan", job_in(tmp_path, "s3://sets/open"))
        assert other.connections == 0
