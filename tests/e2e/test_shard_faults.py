"""A shard that is damaged, cut, edited or removed under its job is named, and a shard is indexed once."""

import shutil

import pytest

from graphs import classifier, save
from harness import Daemon, until
from shard_files import photo, photos, tar_bytes, tfrecord_files, usual_members, webdataset_files, write_files

SAMPLES = photos(120)
TARS = webdataset_files(SAMPLES)
RECORDS = tfrecord_files([{"image": content, "label": label} for content, label in SAMPLES])


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shard faults")
    save(classifier(), folder / "net.onnx")
    with Daemon(folder) as daemon:
        yield daemon.ctl


def endless_job_on(folder):
    data = {"train": str(folder), "validation_fraction": 0}
    return {"model": {"onnx": "net.onnx"}, "data": data, "size": 8, "batch": 30, "epochs": 10**6}


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def failure_of(ctl, job_id):
    return ctl.await_state(job_id, "FAILED")["reason"]


def test_a_record_with_a_bad_checksum_is_named_and_skipped_also_after_a_resume(ctl):
    shard = write_files(ctl.folder / "record", RECORDS) / "train-00001-of-00002"
    job_id = ctl.submit(endless_job_on(shard.parent))
    ctl.await_step(job_id)
    flip(shard, 100)
    until(lambda: ctl.await_step(job_id)["skipped_samples"] == 1)
    assert 'train-00001-of-00002/0": its record at byte 0 has a bad checksum' in ctl("logs", job_id).stdout
    before = ctl.json("pause", job_id)
    ctl("resume", job_id)
    after = ctl.pause_after(job_id, 8)
    assert (after["total_steps"], after["skipped_samples"]) == (before["total_steps"], 1)
    flip(shard, 100)
    ctl("resume", job_id)
    assert ctl.pause_after(job_id, 8)["skipped_samples"] == 1


@pytest.mark.parametrize(
    ("files", "offset", "skipped", "refusal"),
    [
        (RECORDS, 9, "the length of its record at byte 0 has a bad checksum", "the length of record 0 at byte 0"),
        (TARS, 101, "its tar header at byte 0 has a bad checksum", "the tar header at byte 0 has a bad checksum"),
    ],
    ids=["tfrecord", "tar"],
)
def test_a_bad_header_is_skipped_by_a_job_that_has_the_index_and_stops_its_resume(ctl, files, offset, skipped, refusal):
    shard = write_files(ctl.folder / f"header {offset}", files) / min(files)
    job_id = ctl.submit(endless_job_on(shard.parent))
    ctl.await_step(job_id)
    flip(shard, offset)
    until(lambda: ctl.await_step(job_id)["skipped_samples"] == 1)
    assert skipped in ctl("logs", job_id).stdout
    ctl("pause", job_id)
    ctl("resume", job_id)
    assert f"{shard}: {refusal}" in failure_of(ctl, job_id)


def test_a_shard_that_is_cut_removed_or_edited_stops_its_job_until_it_is_back(ctl):
    shard = write_files(ctl.folder / "cut", TARS) / "data-001.tar"
    job_id = ctl.submit(endless_job_on(shard.parent))

    def put_back():
        shard.write_bytes(TARS[shard.name])
        ctl("resume", job_id)
        ctl.await_step(job_id, ctl.json("status", job_id)["step"] + 2)

    ctl.await_step(job_id)
    shard.with_name("new").write_bytes(TARS[shard.name][:4096])
    shard.with_name("new").replace(shard)
    assert f"the shard {shard} was truncated" in failure_of(ctl, job_id)
    put_back()
    shard.unlink()
    assert f"the shard {shard} is gone" in failure_of(ctl, job_id)
    ctl("resume", job_id)
    assert f"the shard of {shard}/0000 is gone" in failure_of(ctl, job_id)
    shard.write_bytes(tar_bytes(usual_members(SAMPLES[1:10:2])))
    ctl("resume", job_id)
    assert f"the shard {shard} had 60 samples, and is truncated to 5" in failure_of(ctl, job_id)
    put_back()
    flip(shard, 600)
    assert f"the sample {shard}/0000 was edited" in failure_of(ctl, job_id)

    for first, message in (((SAMPLES[1][0], 0), "other labels"), ((photo(1, 999), 1), "has another")):
        shard.write_bytes(tar_bytes(usual_members([first, *SAMPLES[3::2]])))
        ctl("resume", job_id)
        assert message in failure_of(ctl, job_id)
    put_back()
    assert ctl.json("cancel", job_id)["skipped_samples"] == 0


def test_an_index_is_shared_by_jobs_and_a_damaged_one_is_built_again(ctl):
    def indexes():
        return {path: path.stat().st_ino for path in (ctl.state / "cache/indexes").glob("*.index")}

    shutil.rmtree(ctl.state / "cache/indexes", ignore_errors=True)
    job = endless_job_on(write_files(ctl.folder / "indexed", TARS)) | {"epochs": 1}
    first = ctl.train(job)
    built = indexes()
    assert len(built) == len(TARS)
    damaged, sound = built
    flip(damaged, 60)
    damaged.with_name(".old").hardlink_to(damaged)  # So that its inode is not used again.
    second = ctl.train(job)
    assert (indexes()[damaged] != built[damaged], indexes()[sound]) == (True, built[sound])
    assert ctl.weights(second["id"]) == ctl.weights(first["id"])
    until(lambda: not (ctl.state / "sources" / second["id"]).exists())
