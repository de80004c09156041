"""The cache and its limit, and what a job says when it waits for its data."""

import io
import os
import re
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

import traind
from harness import Daemon, Trainctl, endless_job, finish, mount_tmpfs, tiny_job, until, with_own_mounts
from object_store import MockStore
from sample_data import write_image_folder
from test_masks import job_for, write_set


def entries(ctl, kind="photos"):
    return sorted((ctl.state / "cache" / kind).glob("[0-9a-f]*"))


def photo_job(folder, **fields):
    data = {"train": write_image_folder(folder / "photos", 30), "validation_fraction": 0.2, "augment": {"flip": 0.5}}
    return tiny_job(data=data, epochs=3, **fields)


def test_a_job_has_the_same_bits_without_the_cache_with_it_and_across_a_resume(tmp_path):
    spec = photo_job(tmp_path)
    with Daemon(tmp_path) as daemon:
        ctl = daemon.ctl
        filling = ctl.train(spec)
        assert len(entries(ctl)) == 2
        resumed = ctl.submit(spec)
        ctl.pause_after(resumed, 2)
        shutil.rmtree(ctl.state / "cache/photos")
        ctl("resume", resumed)
        ctl("wait", resumed)
        cached = ctl.train(spec)

        daemon.stop()
        daemon.start("--cache-limit", "0")
        assert entries(ctl) == []
        plain = ctl.train(spec)
        assert entries(ctl) == []
        for job_id in (filling["id"], resumed, cached["id"]):
            assert ctl.json("status", job_id)["validation"] == plain["validation"]
            assert ctl.weights(job_id) == ctl.weights(plain["id"])
        assert '--cache-limit: "lots"' in daemon.refusal("--cache-limit", "lots", status=2)


def test_the_cache_is_shown_and_cleared_but_for_what_a_running_job_holds(tmp_path):
    data = {"train": write_image_folder(tmp_path / "photos", 30), "validation_fraction": 0}
    with Daemon(tmp_path, "--cache-limit", "64MiB") as daemon:
        ctl, client = daemon.ctl, traind.Client(state_dir=daemon.ctl.state)
        assert [(part.entries, part.hit_rate) for part in client.cache().kinds] == [(0, None)] * 4
        ctl.train(tiny_job(data=data, batch=15, epochs=4))
        (ended,) = entries(ctl)
        cache = client.cache()
        photos = cache.kinds[3]
        assert (cache.limit_bytes, cache.in_use_bytes, photos.kind, photos.entries) == (64 << 20, 0, "photos", 1)
        assert cache.bytes == photos.bytes == ended.stat().st_blocks * 512 + 256
        assert photos.misses >= 30
        assert photos.hit_rate == photos.hits / (photos.hits + photos.misses) > 0.5
        metrics = daemon.get("/metrics").splitlines()
        assert f'traind_cache_bytes{{kind="photos"}} {photos.bytes}' in metrics
        assert f'traind_cache_hits_total{{kind="photos"}} {photos.hits}' in metrics
        assert f"traind_cache_limit_bytes {64 << 20}" in metrics
        assert re.search(rf"^photos +1 .* {photos.hit_rate:.1%}$", ctl("cache").stdout, re.M)

        job_id = ctl.submit(endless_job(data=data | {"train": write_image_folder(tmp_path / "others", 9)}))
        ctl.await_step(job_id)
        (stranger := ended.with_name("0123456789abcdef.txt")).write_text("not traind's")
        assert client.clear_cache("objects", "volumes").removed_entries == 0
        assert 'no kind "photo"' in ctl("cache", "clear", "photo", status=2).stderr
        assert re.fullmatch(r"removed 1 entry, .*; running jobs hold .*\n", ctl("cache", "clear").stdout)
        assert not ended.exists()
        assert client.cache().in_use_bytes == client.cache().bytes > 0
        ctl("pause", job_id)
        assert client.clear_cache().cache.bytes == 0
        assert entries(ctl) == [stranger]


def test_objects_are_fetched_once_come_before_decoded_photos_and_need_their_data_root(tmp_path):
    spec = tiny_job(data={"train": "s3://sets/photos", "validation_fraction": 0}, batch=15, epochs=3)
    with MockStore() as store:
        store.put_folder("sets/photos", Path(write_image_folder(tmp_path / "photos", 30)))
        size = sum(path.stat().st_size for path in (tmp_path / "photos").glob("*/*"))
        weights = set()

        def train(daemon):
            """Gives the bytes that the job fetched, and the cache's entries."""
            before = daemon.ctl.json("cache").get("fetched_bytes", 0)
            weights.add(daemon.ctl.weights(daemon.ctl.train(spec)["id"]))
            fetched = int(daemon.ctl.json("cache")["fetched_bytes"]) - int(before)
            return fetched, len(entries(daemon.ctl, "objects")), len(entries(daemon.ctl, "photos"))

        def daemon_with(limit, root="s3://sets"):
            return Daemon(tmp_path, "--data-root", root, "--cache-limit", limit, env=store.environment())

        # The objects take 30 blocks, and so do the decoded photos.
        with daemon_with("200KiB") as daemon:
            assert train(daemon) == (size, 30, 0)
        with daemon_with("300KiB") as daemon:
            assert train(daemon) == (0, 30, 1)
        with daemon_with("300KiB", "s3://sets/other") as daemon:
            assert "data root" in daemon.ctl.refusal("submit", spec)
        with daemon_with("50KiB") as daemon:
            assert train(daemon)[0] > size
            assert sum(path.stat().st_blocks for path in daemon.ctl.state.glob("cache/*/[0-9a-f]*")) * 512 <= 50 << 10
    assert len(weights) == 1


def test_volumes_over_the_limit_get_a_warning_and_stay_only_while_their_job_runs(tmp_path):
    spec = job_for(write_set(tmp_path / "masks"))
    for limit, warnings in (("1GiB", 0), ("0", 1)):
        with Daemon(tmp_path, "--cache-limit", limit) as daemon:
            job = daemon.ctl.train(spec)
            assert sum("--cache-limit is 0 B" in warning for warning in job["warnings"]) == warnings
            assert bool(entries(daemon.ctl, "volumes")) == (warnings == 0)


def test_the_oldest_gpu_kernels_go_once_they_pass_their_bound(tmp_path):
    gpu = Trainctl(tmp_path).state / "cache/gpu"
    files = [gpu / "exclusions" / ("0" * 32), gpu / "kernels/notes", *(gpu / "kernels" / (n * 32) for n in "123")]
    for age, path in enumerate(files):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.truncate(path, 400 << 20)  # Sparse.
        os.utime(path, (age, age))
    with Daemon(tmp_path):
        assert [path.exists() for path in files] == [True, True, False, True, True]


def damaged_photo(index):
    """A TIFF with a bad last strip, or a progressive JPEG that ends within its second scan."""
    noise = np.random.default_rng(index).integers(0, 256, (25, 33, 3), np.uint8)
    image, file = Image.fromarray(noise).resize((301, 227), Image.BICUBIC), io.BytesIO()
    if index % 4 == 0:
        image.save(file, "TIFF", compression="tiff_adobe_deflate", strip_size=1000)
        last = Image.open(file).tag_v2[273][-1]
        return "tif", file.getvalue()[:last] + bytes(20) + file.getvalue()[last + 20 :]
    image.save(file, "JPEG", progressive=True, quality=90)
    whole = file.getvalue()
    return "jpg", whole[: whole.index(b"\xff\xda", whole.index(b"\xff\xda") + 2) + 200] + b"\xff\xd9"


def test_photos_that_are_damaged_in_part_give_the_same_bits_with_the_cache(tmp_path):
    for index in range(12):
        suffix, content = damaged_photo(index)
        path = tmp_path / f"photos/{index % 2}/{index}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    data = {"train": str(tmp_path / "photos"), "validation_fraction": 0, "augment": {"crop_scale": [0.08, 0.3]}}
    weights = []
    for limit in ("0", "1GiB"):
        with Daemon(tmp_path, "--cache-limit", limit) as daemon:
            weights.append(daemon.ctl.weights(daemon.ctl.train(tiny_job(data=data, size=64, epochs=2))["id"]))
    assert entries(daemon.ctl) != []
    assert weights[0] == weights[1]


def test_a_limit_on_file_size_below_the_copy_fails_no_job(tmp_path):
    for index in range(20):
        (tmp_path / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2000, 2000), (index, 0, 0)).save(tmp_path / f"photos/{index % 2}/{index}.png")
    data = {"train": str(tmp_path / "photos"), "validation_fraction": 0, "augment": {"crop_scale": [0.08, 1]}}
    with Trainctl(tmp_path).start("run", tiny_job(data=data), under=["prlimit", f"--fsize={160 << 20}"]) as process:
        finish(process)


@with_own_mounts
def test_the_cache_leaves_a_small_disk_to_the_checkpoints(tmp_path):
    mount_tmpfs(tmp_path / "state", "512M")
    with Daemon(tmp_path) as daemon:
        assert daemon.ctl.train(photo_job(tmp_path))["warnings"] == []
        assert entries(daemon.ctl) == []


def test_status_says_that_a_job_waits_for_data_and_what_would_help(tmp_path):
    """A batch takes many times longer to decode than to train on."""
    pixels = np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8)
    Image.fromarray(pixels).save(original := tmp_path / "large.jpg", quality=95, progressive=True)
    for index in range(4):
        (path := tmp_path / f"photos/{index % 2}/{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.hardlink_to(original)
    with Daemon(tmp_path, "--cache-limit", "1KiB") as daemon:
        ctl = daemon.ctl
        job_id = ctl.submit(endless_job(data={"train": str(tmp_path / "photos"), "validation_fraction": 0}))
        wait = until(lambda: ctl.await_step(job_id).get("data_wait"))
        assert 0.1 <= wait["share"] <= 1
        assert "raise --cache-limit from 1.0 KiB" in wait["advice"]
        until(lambda: "waits for data" in ctl("status", job_id).stdout)
        assert "data_wait" not in ctl.json("pause", job_id)
