"""--cache-limit, and what a job says when it waits for its data."""

import shutil

import numpy as np
from PIL import Image

from harness import Daemon, endless_job, mount_tmpfs, tiny_job, until, with_own_mounts
from sample_data import write_image_folder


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
