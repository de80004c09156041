"""Full queues, long histories, logs and answers. What is stored is written straight into a stopped daemon's files."""

import json
import os
import sqlite3
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest

import graphs
import traind
from harness import BIN, light_job
from test_memory_bounds import (
    DAEMON_BYTES,
    PYTHON_CLIENT_BYTES,
    TRAINCTL_BYTES,
    peak_of,
    peak_of_command,
    pooling_classifier,
    write_arrays,
)
from test_rest import run

pytestmark = pytest.mark.slow

READ_HISTORY = """
import sys, traind
steps = traind.Client(state_dir=sys.argv[1]).history(sys.argv[2]).steps
assert sum(one.step for one in steps) == 500_000_500_000 and steps[654_320].loss == 1 / 654_321
"""


@contextmanager
def database_of(daemon):
    daemon.stop()
    with closing(sqlite3.connect(daemon.ctl.state / "traind.db")) as database, database:
        yield database
    daemon.start()


def test_ten_thousand_queued_jobs_are_listed_and_one_more_is_refused(daemon):
    ctl = daemon.ctl
    running, queued = (ctl.submit(light_job(epochs=10_000_000)) for _ in range(2))
    copies = [f"{number:08}" for number in range(9_999)]
    with database_of(daemon) as database:
        state, job = database.execute("SELECT state, job FROM jobs WHERE id = ?", [queued]).fetchone()
        rows = [(copy, state, job.replace(queued.encode(), copy.encode())) for copy in copies]
        database.executemany("INSERT INTO jobs (id, state, job) VALUES (?, ?, ?)", rows)
    ctl.await_step(running)
    assert "10000 jobs are queued, which is the limit" in ctl.refusal("submit", light_job())
    listed = [line.split()[0] for line in ctl("list").stdout.splitlines()[1:]]
    assert listed == [*reversed(copies), queued, running]
    ctl("cancel", queued)
    assert ctl.json("status", ctl.submit(light_job()))["queue_position"] == 10_000


def test_a_million_steps_are_streamed_and_deleted(daemon):
    ctl = daemon.ctl
    job_id = ctl.train(light_job())["id"]
    with database_of(daemon) as database:
        rows = ((job_id, step, 1 / step) for step in range(5, 1_000_001))
        database.executemany("INSERT INTO steps (job_id, step, loss) VALUES (?, ?, ?)", rows)
    assert [step for step, _ in ctl.losses(job_id)] == list(range(1, 1_000_001))
    trainctl = [BIN / "trainctl", "--state-dir", ctl.state, "history", job_id]
    for form in ([], ["--json"], ["--csv"], ["--tensorboard", "events"]):
        assert peak_of_command(ctl.folder, *trainctl, *form) <= TRAINCTL_BYTES, form
    assert peak_of_command(ctl.folder, sys.executable, "-c", READ_HISTORY, ctl.state, job_id) <= PYTHON_CLIENT_BYTES
    assert peak_of(daemon.process.pid) <= DAEMON_BYTES
    ctl("delete", job_id)
    with database_of(daemon) as database:
        assert database.execute("SELECT count(*) FROM steps").fetchone() == (0,)


def test_a_log_loses_its_middle_at_64_mib_and_its_job_goes_on(ctl):
    job_id = ctl.await_step(ctl.submit(light_job(epochs=10_000_000)))["id"]
    step = ctl.json("pause", job_id)["step"]
    log = ctl.state / "jobs" / job_id / "log"
    os.truncate(log, (64 << 20) - 100)
    ctl("resume", job_id)
    ctl.await_step(job_id, step + 1)
    last = ctl.json("pause", job_id)["step"]
    text = log.read_bytes()
    assert len(text) < 33 << 20
    assert text.startswith(b"traind: attempt 1 starts")
    assert text.endswith(f"traind: paused at step {last}: paused on request\n".encode())


def test_five_million_probabilities_stream_through_rest(daemon, tmp_path):
    x = np.random.default_rng(0).normal(size=(5000, 1, 2, 2))
    job = {"model": pooling_classifier(tmp_path, 1, 1000), "data": write_arrays(tmp_path, x, np.arange(5000) % 1000)}
    job_id = daemon.ctl.train(job | {"max_steps": 1})["id"]
    daemon.token = (daemon.ctl.state / "token").read_text().strip()
    url, header = f"http://{daemon.http}/v1/jobs/{job_id}:predict", f"Authorization: Bearer {daemon.token}"
    predictions = json.loads(run(daemon, "curl", "-sSH", header, "-F", "file=@set/x.npy", url))["predictions"]
    assert [one["index"] for one in predictions] == list(range(5000))
    np.testing.assert_allclose([sum(one["probabilities"]) for one in predictions], 1, rtol=1e-4)
    assert peak_of(daemon.process.pid) <= DAEMON_BYTES


def test_the_most_outputs_that_a_sample_may_have_are_predicted(daemon, tmp_path):
    outputs = 1_000_000
    row = np.random.default_rng(0).normal(size=(1, outputs)).astype(np.float32)
    model = graphs.model_of([graphs.node("MatMul", "x row", "y")], {"row": row}, ("batch", 1), ("batch", outputs))
    data = write_arrays(tmp_path, np.full((4, 1), 2), np.tile(row, (4, 1)))
    job = daemon.ctl.train(
        {"model": graphs.save(model, tmp_path / "model.onnx"), "data": data, "batch": 1, "max_steps": 0}
    )
    predictions = traind.Client(state_dir=daemon.ctl.state).predict(job["id"], tmp_path / "set/x.npy").predictions
    np.testing.assert_array_equal(np.float32([one.values for one in predictions]), np.tile(2 * row, (4, 1)))
    assert peak_of(daemon.process.pid) <= DAEMON_BYTES


def test_the_names_of_the_classes_may_exceed_grpcs_usual_limit_of_4_mib(ctl, tmp_path):
    data = write_arrays(tmp_path, np.zeros((4, 1, 2, 2)), np.arange(4) % 2)
    job = ctl.train({"model": pooling_classifier(tmp_path, 1, 600_000), "data": data, "batch": 1, "max_steps": 1})
    assert ctl.json("predict", job["id"], "set/x.npy")["classes"] == [str(index) for index in range(600_000)]
