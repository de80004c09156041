"""What helps a user in and out: init, the schema, completion and CSV."""

import csv
import json
import subprocess

import jsonschema
import pytest

from harness import BIN, ROOT, environment, state_of, tiny_job
from sample_data import write_idx, write_image_folder, write_npy
from test_volumes import write_kits

OFFLINE = {"HF_HUB_OFFLINE": "1"}


def split_photos(folder, count):
    write_image_folder(folder / "Train", count)
    write_image_folder(folder / "val", 5)


@pytest.mark.parametrize(
    ("write", "data_format"),
    [
        (write_image_folder, "image_folder"),
        (split_photos, "image_folder"),
        (write_npy, "npy"),
        (write_idx, "idx"),
        (write_kits, "volumes"),
    ],
)
def test_init_writes_a_job_that_trains(alone, tmp_path, write, data_format):
    write(tmp_path / "my data", 12)
    alone("init", "my data", env=OFFLINE | {"HF_HOME": str(tmp_path / "hub")})
    job = alone.train("job.json", "--set", "max_steps=1")
    assert (state_of(job), job["spec"]["data"]["format"]) == ("SUCCEEDED", data_format)
    assert job["validation"]["samples"] == {split_photos: 5, write_kits: 1}.get(write, 3)  # One of each class.


def test_init_replaces_no_file_and_says_what_it_looks_for(alone, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "x.npy and y.npy" in alone.refusal("init", "empty")
    (tmp_path / "job.json").write_text("mine")
    assert "is there already" in alone.refusal("init", write_npy(tmp_path / "arrays", 8))
    assert (tmp_path / "job.json").read_text() == "mine"


def test_the_schema_takes_the_examples_and_resolved_jobs_and_no_near_miss(trained):
    ctl, job = trained
    schema = json.loads(ctl("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for spec in (job["spec"], *(json.loads(path.read_text()) for path in ROOT.glob("examples/*.json"))):
        validator.validate(spec)
    for weights in ("balanced", [1, 2], {"cat": 2}):
        validator.validate(tiny_job(loss={"class_weights": weights}))
    for miss in (tiny_job(epoch=1), tiny_job(batch="4"), tiny_job(optimizer={"name": "adam"}), {"model": {}}):
        assert not validator.is_valid(miss), miss


def test_the_csv_has_the_history(trained):
    ctl, job = trained
    rows, history = (
        list(csv.DictReader(ctl("history", job["id"], "--csv").stdout.splitlines())),
        ctl.json("history", job["id"]),
    )
    assert [(int(row["step"]), float(row["loss"])) for row in rows] == ctl.losses(job["id"])
    assert [float(row["top1"]) for row in rows if row["top1"]] == [one["top1"] for one in history["validations"]]
    assert all(0 < int(row["allocated_bytes"]) <= int(row["cached_bytes"]) for row in rows)


def test_bash_completes_commands_flags_fields_and_ids(trained):
    ctl, job = trained

    def complete(line):
        script = 'source <("$0" completion bash); COMP_LINE="$0 $1"; COMP_POINT=${#COMP_LINE}'
        script += '; _trainctl; echo "${COMPREPLY[@]}"'
        return subprocess.check_output(
            ["bash", "-c", script, BIN / "trainctl", line], env=environment(), text=True
        ).split()

    assert complete("pre") == ["predict"]
    assert complete("history x --c") == ["--csv"]
    assert complete("run job.json --set optimizer.mo") == ["optimizer.momentum="]
    assert complete("run job.json --set loss.cl") == ["loss.class_weights="]
    assert complete("run job.json --set loss.class_weights.") == []
    assert complete("export x --checkpoint ") == ["best", "latest"]
    assert job["id"] in complete(f"--state-dir {ctl.state} status ")
