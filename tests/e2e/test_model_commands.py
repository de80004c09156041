"""evaluate, predict, profile and job://, with no daemon started by hand."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load

from harness import Daemon, Trainctl, endless_job, state_of, tiny_job
from sample_data import COLOURS, write_image_folder


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A client, and a job that has learnt to tell COLOURS apart. Its data is not under the working directory."""
    data, folder = tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("work")
    sets = {"train": write_image_folder(data / "train", 24), "validation": write_image_folder(data / "val", 7, 1)}
    ctl = Trainctl(folder)
    write_image_folder(folder / "new", 6, 2)
    return ctl, ctl.train(tiny_job(data=sets, batch=12, epochs=15, validation={"every_epochs": 15}))


def test_evaluate_repeats_the_last_validation_and_takes_other_data(colours, tmp_path):
    ctl, job = colours
    again = ctl.json("evaluate", job["id"])
    assert (again["step"], again["samples"], again["top1"]) == (30, 7, job["validation"]["top1"])
    assert again["loss"] == pytest.approx(job["validation"]["loss"], rel=1e-4)
    assert ctl.json("evaluate", job["id"], write_image_folder(tmp_path / "far", 5, 3))["samples"] == 5
    assert "(6 samples)" in ctl("evaluate", job["id"], "new", "--checkpoint", "latest").stdout
    assert "it has 30" in ctl.refusal("evaluate", job["id"], "new", "--checkpoint", 7)


def test_predict_searches_folders_and_goes_on_past_a_bad_file(colours, tmp_path):
    ctl, job = colours
    photos = shutil.copytree(ctl.folder / "new", tmp_path / "my photos")
    for stray in ("notes.txt", ".hidden.jpg", "red/empty.JPG"):
        (photos / stray).touch()
    result = ctl("predict", job["id"], "new/red/2.jpg", photos, "-o", tmp_path / "out", "--json", status=2)
    answer = json.loads(result.stdout)
    assert answer == json.loads((tmp_path / "out/predictions.json").read_text())
    assert answer["classes"] == list(COLOURS)
    *good, bad = answer["predictions"]
    assert bad["path"] == str(photos / "red/empty.JPG")
    assert bad["path"] in result.stderr
    assert [one["label"] for one in good] == [Path(one["path"]).parent.name for one in good]
    assert len(good) == 7
    assert sum(good[0]["probabilities"]) == pytest.approx(1, abs=1e-5)
    assert ctl("predict", job["id"], "new/red/2.jpg").stdout.split()[:2] == ["new/red/2.jpg", "red"]
    assert not list(ctl.state.glob("staging/*/*"))


def test_an_upload_past_the_limit_is_refused(colours, tmp_path):
    ctl, job = colours
    with (tmp_path / "huge.png").open("wb") as sparse:
        sparse.truncate((8 << 30) + 1)
    assert "the limit for an upload is 8.0 GiB" in ctl.refusal("predict", job["id"], tmp_path / "huge.png")


def test_profile_times_each_kernel_and_writes_a_trace(colours):
    ctl, job = colours
    profile = ctl.json("profile", job["id"], "--trace", "trace.json")
    kernels = profile["kernels"]
    (phase,) = ctl.json("plan", job["spec"])["phases"]
    assert sum(kernel["flops"] for kernel in kernels) == pytest.approx(phase["step_flops"], rel=0.1)
    assert "layer1.0.conv1" in {kernel["layer"] for kernel in kernels}
    events = json.loads((ctl.folder / "trace.json").read_text())["traceEvents"]
    assert [event["dur"] for event in events] == pytest.approx([kernel["seconds"] * 1e6 for kernel in kernels])
    assert "GFLOP/S" in ctl("profile", job["id"]).stdout
    assert "no phase 2" in ctl.refusal("profile", job["id"], "--phase", 2)


def test_a_job_starts_from_another_and_errands_run_beside_it(tmp_path):
    with Daemon(tmp_path) as daemon:
        ctl = daemon.ctl
        data = {"train": write_image_folder(tmp_path / "photos", 9), "validation_fraction": 0}
        source = ctl.train(tiny_job(data=data))["id"]
        blocker = ctl.submit(endless_job())
        copy = ctl.submit(tiny_job(data=data, max_steps=0, model={"name": "resnet18", "weights": f"job://{source}"}))
        longer = ctl.submit(tiny_job(data=data, epochs=3, resume_from=f"job://{source}"))

        assert len(ctl.json("predict", source, "photos")["predictions"]) == 9
        assert state_of(ctl.json("status", blocker)) == "RUNNING"
        assert "starts from" in ctl.refusal("delete", source)
        ctl("cancel", blocker)
        ctl("wait", copy, longer)
        np.testing.assert_equal(load(ctl.weights(copy)), load(ctl.weights(source)))
        assert [step for step, _ in ctl.losses(longer)] == [3, 4, 5, 6]
        ctl("delete", source)
        assert ctl.json("evaluate", longer, "photos")["samples"] == 9
