"""What an earlier traind stored opens and resumes. tests/stored/README.md describes those state directories."""

import json
import shutil
import sqlite3
import struct
from contextlib import closing

import numpy as np
import pytest

from harness import ROOT, Daemon, state_of

STORED = ROOT / "tests/stored"

BACK_TO_SCHEMA_1 = """
DROP TABLE sources;
DROP INDEX jobs_by_room_wanted;
ALTER TABLE jobs DROP COLUMN pausing;
ALTER TABLE jobs DROP COLUMN room_wanted;
ALTER TABLE jobs DROP COLUMN keeps_data_roots;
ALTER TABLE attempts DROP COLUMN forgiven;
ALTER TABLE checkpoints DROP COLUMN manifest_xxh3;
PRAGMA user_version = 1;
"""


def values_of(safetensors):
    (length,) = struct.unpack_from("<Q", safetensors)
    assert {entry.get("dtype", "F32") for entry in json.loads(safetensors[8 : 8 + length]).values()} == {"F32"}
    return np.frombuffer(safetensors, np.float32, offset=8 + length)


def assert_opens_and_resumes(folder):
    (stored_weights,) = (path.read_bytes() for path in folder.glob("state/jobs/*/*/step-00000008/model.safetensors"))
    with Daemon(folder) as daemon:
        ctl = daemon.ctl
        jobs = {job["spec"]["name"]: job for job in ctl.json("list", "--label", "stored=yes")["jobs"]}
        finished, paused = jobs["finished"]["id"], jobs["paused"]["id"]
        assert [state_of(jobs[name]) for name in ("finished", "paused")] == ["SUCCEEDED", "PAUSED"]
        assert {job["spec"]["optimizer"]["ema_warmup"] for job in jobs.values()} == {False}
        assert ctl.weights(finished) == stored_weights
        assert ctl.losses(paused) == ctl.losses(finished)[:1]

        ctl("resume", paused)
        for name in ("paused", "queued"):
            assert state_of(ctl.json("wait", jobs[name]["id"])) == "SUCCEEDED"
        assert "from the checkpoint of step 1" in ctl("logs", paused).stdout
        # Another build or processor rounds otherwise. Losing the optimiser's state would move weights by about 0.01.
        np.testing.assert_allclose(ctl.losses(paused), ctl.losses(finished), atol=1e-4)
        np.testing.assert_allclose(values_of(ctl.weights(paused)), values_of(stored_weights), atol=1e-4)


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("schema-*")))
def test_a_stored_state_directory_opens_and_resumes(tmp_path, name):
    shutil.copytree(STORED / name, tmp_path / "state")
    assert_opens_and_resumes(tmp_path)


def test_schema_1_is_migrated(tmp_path):
    shutil.copytree(STORED / "schema-2", tmp_path / "state")
    with closing(sqlite3.connect(tmp_path / "state/traind.db")) as database:
        database.executescript(BACK_TO_SCHEMA_1)
    assert_opens_and_resumes(tmp_path)


@pytest.mark.parametrize("rebuilds", [False, True], ids=["migrated", "rebuilt"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (
            "with-data-schema-3",
            {"finished photos": ("classify", ".jpg", {"top1"}), "finished volumes": ("segment", ".nii", {"dice"})},
        ),
        (
            "schema-4",
            {
                "classify": ("classify", ".npy", {"top1", "top5"}),
                "regress": ("regress", ".npy", set()),
                "segment": ("segment", ".jpg", {"dice"}),
            },
        ),
    ],
)
def test_stored_jobs_get_their_task_and_their_scores_by_name(tmp_path, stored, expected, rebuilds):
    state = shutil.copytree(STORED / stored, tmp_path / "state")
    if rebuilds:
        (state / "traind.db").unlink()
    with Daemon(tmp_path, *["--rebuild-index"] * rebuilds) as daemon:
        ctl = daemon.ctl
        jobs = {job["spec"]["name"]: job for job in ctl.jobs()}
        for name, (task, extension, scores) in expected.items():
            job = jobs[name]
            assert (job["spec"]["task"], job["predicts_masks"]) == (task, task == "segment")
            assert extension in job["input_extensions"]
            metric, mode = (job["spec"]["validation"][key] for key in ("metric", "mode"))
            assert mode == ("min" if metric == "loss" else "max")
            saved = [checkpoint["validation"] for checkpoint in ctl.json("checkpoints", job["id"])["checkpoints"]]
            assert job["best_validation"] == {"min": min, "max": max}[mode](saved, key=lambda one: one[metric])
            for validation in (job["validation"], *saved, *ctl.json("history", job["id"])["validations"]):
                assert validation["scores"] == {score: validation[score] for score in scores}
