"""Validation is on samples that the weights never saw, and a job's data stays what it was."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from graphs import classifier, save
from harness import Daemon, state_of, until
from sample_data import write_idx, write_image_folder


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("held out")
    save(classifier(), folder / "net.onnx")
    with Daemon(folder) as daemon:
        yield daemon.ctl


@pytest.fixture
def photos(ctl, request):
    """60 photos in three classes."""
    return Path(write_image_folder(ctl.folder / request.node.name, 60))


def job_on(train, data=None, weights=None, **fields):
    model = {"onnx": "net.onnx"} | ({"weights": f"job://{weights['id']}"} if weights else {})
    return {"model": model, "data": {"train": str(train)} | (data or {}), "size": 8, "batch": 6, "epochs": 1} | fields


def scored(validation):
    return validation["samples"], pytest.approx(validation["loss"], rel=1e-5)


def test_what_the_weights_were_trained_on_is_never_held_out(ctl, photos):
    """Half is asked for, so only the first job's six can be given: then the same weights have the same loss."""
    first = ctl.train(job_on(photos))
    half = {"validation_fraction": 0.5, "split_seed": 1}
    assert scored(first["validation"]) == (6, ctl.json("evaluate", first["id"])["loss"])

    def scored_from_first(folder):
        validation = ctl.train(job_on(folder, half, first, max_steps=0))["validation"]
        return validation["samples"], validation["loss"]

    assert scored_from_first(photos) == scored(first["validation"])
    moved = Path(shutil.copytree(photos, f"{photos} moved"))
    assert scored_from_first(moved) == scored(first["validation"])
    for path in list(moved.glob("*/*")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    assert scored_from_first(moved) == scored(first["validation"])

    Image.new("RGB", (8, 8), "red").save(photos / "red/0.png")
    resumed = job_on(photos, half, epochs=2, resume_from=f"job://{first['id']}")
    assert ctl.json("plan", resumed)["phases"][0]["validation_samples"] == 7
    assert scored(ctl.json("evaluate", first["id"])) == (6, first["validation"]["loss"])


def test_weights_that_saw_every_sample_are_not_scored_on_any(ctl, photos):
    first = ctl.train(job_on(photos, {"validation_fraction": 0}))
    plan = ctl.json("plan", job_on(photos, weights=first))
    assert plan["phases"][0]["validation_samples"] == 0
    assert any("nothing is validated" in warning for warning in plan["warnings"])
    patient = job_on(photos, weights=first, validation={"patience": 2})
    assert "trained on all that could be held out" in ctl.refusal("plan", patient)
    others = write_image_folder(ctl.folder / "same names", 60, seed=1)
    assert ctl.json("plan", job_on(others, weights=first))["phases"][0]["validation_samples"] == 6


def test_a_job_says_how_many_of_its_own_validation_set_it_trains_on(ctl, photos):
    held_out = Path(write_image_folder(ctl.folder / "leaky", 6, seed=1))
    for name in ("2.jpg", "5.png"):
        shutil.copy(photos / "red" / name, held_out / f"red/copy of {name}")
    warnings = ctl.json("plan", job_on(photos, {"validation": str(held_out)}))["warnings"]
    assert any("2 of the 8 validation samples are in the training set too" in warning for warning in warnings)


def test_a_photo_that_is_deleted_is_skipped_after_a_resume_too(ctl):
    photos = Path(write_image_folder(ctl.folder / "200", 200))
    job_id = ctl.submit(job_on(photos, batch=20, epochs=10**6))
    ctl.await_step(job_id)
    (photos / "red/2.jpg").unlink()
    until(lambda: ctl.await_step(job_id)["skipped_samples"] == 1)
    before = ctl.json("pause", job_id)
    (photos / "red/5.png").unlink()
    ctl("resume", job_id)
    after = ctl.pause_after(job_id, 20)
    assert (after["total_steps"], after["skipped_samples"]) == (before["total_steps"], 2)
    assert 'red/5.png": it is gone' in ctl("logs", job_id).stdout


@pytest.mark.parametrize(("count", "empty"), [(12, 0), (120, 1)])
def test_a_small_set_may_lose_one_photo_but_not_two(ctl, count, empty):
    photos = Path(write_image_folder(ctl.folder / f"small {count}", count))
    if empty:
        (photos / "red/empty.png").touch()
    job_id = ctl.submit(job_on(photos, {"validation_fraction": 0}, epochs=10**6))
    ctl.await_step(job_id)
    (photos / "red/2.jpg").unlink()
    until(lambda: ctl.await_step(job_id)["skipped_samples"] == empty + 1)
    ctl("pause", job_id)
    ctl("resume", job_id)
    assert ctl.pause_after(job_id, 5)["skipped_samples"] == empty + 1

    second = (photos / "red/5.png").rename(ctl.folder / "second.png")
    ctl("resume", job_id)
    assert "over 1%" in ctl.await_state(job_id, "FAILED")["reason"]
    second.rename(photos / "red/5.png")
    ctl("resume", job_id)
    assert ctl.pause_after(job_id, 5)["skipped_samples"] == empty + 1
    ctl("resume", job_id)
    ctl.await_step(job_id, ctl.json("status", job_id)["step"] + 2)
    (photos / "red/5.png").unlink()
    assert f"{empty + 2} of {count + empty} files" in ctl.await_state(job_id, "FAILED")["reason"]


def test_a_deleted_photo_does_not_take_a_job_over_its_budget(ctl, photos):
    job = job_on(photos, epochs=10**6)
    job_id = ctl.submit(job | {"memory": {"budget": str(ctl.json("plan", job)["peak_bytes"])}})
    ctl.pause_after(job_id, 1)
    min((photos / "blue").iterdir()).unlink()
    ctl("resume", job_id)
    after = ctl.pause_after(job_id, 5)
    assert (after["skipped_samples"], after["warnings"]) == (1, [])


def test_a_set_that_is_out_of_reach_for_a_while_loses_no_photo_and_no_step(ctl, photos):
    job_id = ctl.submit(job_on(photos, {"validation_fraction": 0}, epochs=10**6))
    ctl.await_step(job_id)
    away = photos.rename(f"{photos} away")
    failed = ctl.await_state(job_id, "FAILED")
    assert str(photos) in failed["reason"]
    assert ctl.checkpoint_steps(job_id) == [failed["step"]]
    away.rename(photos)
    ctl("resume", job_id)
    assert ctl.pause_after(job_id, 20)["skipped_samples"] == 0


def edit_in_place(path):
    """Keeps its size and its modification time. Gives what it held."""
    before, status = path.read_bytes(), path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(bytes([before[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return before


def test_an_edited_photo_is_noticed_and_a_touched_one_is_not(ctl, photos):
    edited = photos / "red/0.bmp"
    Image.new("RGB", (8, 8), "red").save(edited)
    job_id = ctl.submit(job_on(photos, {"validation_fraction": 0}, batch=61, epochs=10**6))
    ctl.pause_after(job_id, 1)
    original = edit_in_place(edited)
    ctl("resume", job_id)
    assert (
        'the data has changed since the checkpoint: data.train has another "red/0.bmp"'
        in (ctl.await_state(job_id, "FAILED")["reason"])
    )

    edited.write_bytes(original)
    shutil.copytree(photos.rename(f"{photos} old"), photos)
    ctl("resume", job_id)
    ctl.await_step(job_id, ctl.json("status", job_id)["step"] + 2)
    edit_in_place(edited)
    assert '"red/0.bmp" was edited' in ctl.await_state(job_id, "FAILED")["reason"]


def test_an_edit_to_a_photo_that_was_not_read_yet_is_noticed(ctl, photos):
    held_out = Path(write_image_folder(ctl.folder / "unread", 30))
    Image.new("RGB", (8, 8), "red").save(edited := held_out / "red/z.bmp")
    job = job_on(photos, {"validation": str(held_out)}, epochs=10**6, validation={"skip_until_epoch": 10**5})
    ctl.pause_after(job_id := ctl.submit(job), 1)
    edit_in_place(edited)
    ctl("resume", job_id)
    assert 'data.validation has another "red/z.bmp"' in ctl.await_state(job_id, "FAILED")["reason"]


def test_a_damaged_photo_may_be_repaired_under_its_job(ctl):
    photos = Path(write_image_folder(ctl.folder / "repaired", 200))
    whole = (damaged := photos / "red/5.png").read_bytes()
    damaged.write_bytes(whole[:200])
    job_id = ctl.submit(job_on(photos, batch=20, epochs=10**6))
    until(lambda: ctl.await_step(job_id)["skipped_samples"] == 1)
    ctl("pause", job_id)
    damaged.write_bytes(whole)
    ctl("resume", job_id)
    assert state_of(ctl.pause_after(job_id, 20)) == "PAUSED"


def test_an_edit_to_what_another_rank_has_read_is_noticed(tmp_path):
    save(classifier(), tmp_path / "net.onnx")
    photos = Path(write_image_folder(tmp_path / "photos", 6))
    last = photos / "red/9.bmp"
    for path in (photos / "red/8.bmp", last):
        Image.new("RGB", (8, 8), "red").save(path)
    os.truncate(photos / "red/8.bmp", 256 * 2**20)  # Nothing after so large a file is hashed ahead.
    job = job_on(photos, {"validation_fraction": 0, "shuffle": False}, batch=8, epochs=10**6, devices=2)
    with Daemon(tmp_path, "--devices", "cpu:0,cpu:1") as daemon:
        job_id = daemon.ctl.submit(job)
        daemon.ctl.pause_after(job_id, 1)
        edit_in_place(last)
        daemon.ctl("resume", job_id)
        assert 'has another "red/9.bmp"' in daemon.ctl.await_state(job_id, "FAILED")["reason"]


def test_an_edited_idx_file_is_noticed(ctl):
    images = write_idx(ctl.folder / "idx", 12)
    job_id = ctl.submit(job_on(images, {"format": "idx"}, epochs=10**6))
    ctl.pause_after(job_id, 1)
    shutil.copy(write_idx(ctl.folder / "other idx", 12, seed=1), images)
    ctl("resume", job_id)
    assert "data.train was edited" in ctl.await_state(job_id, "FAILED")["reason"]


def test_a_long_list_stays_in_its_file_until_there_is_a_checkpoint(ctl):
    folder = ctl.folder / "rows"
    folder.mkdir()
    np.save(folder / "x.npy", np.random.default_rng(0).random((6012, 3, 2, 2), np.float32))
    np.save(folder / "y.npy", np.arange(6012) % 3)
    listed = ctl.folder / "held.txt"
    listed.write_text("".join(f"{index}\r\n" for index in range(12, 6012)))
    job = ctl.train(job_on(folder, {"format": "npy", "validation_list": ["held.txt"]}, size=2))
    assert (state_of(job), job["spec"]["data"]["validation_list"]) == ("SUCCEEDED", [str(listed)])
    listed.unlink()
    assert ctl.json("evaluate", job["id"])["samples"] == job["validation"]["samples"] == 6000

    with listed.open("wb") as file:
        file.truncate(64 * 2**20 + 1)
    assert "over 64.0 MiB, which is the limit" in ctl.refusal("submit", job["spec"])


def test_a_list_is_read_as_other_programs_write_it(ctl, photos):
    listed = ctl.folder / "names.txt"
    job = job_on(photos, {"validation_list": ["names.txt"]})
    listed.write_bytes(b"\xef\xbb\xbf./red/2.jpg \r\n\r\nblue/3.png")
    assert ctl.json("plan", job)["spec"]["data"]["validation_list"] == ["red/2.jpg", "blue/3.png"]
    listed.write_text("red/2.jpg\n", "utf-16")
    assert "save it as UTF-8" in ctl.refusal("plan", job)
