"""The Python client, against a real daemon."""

import dataclasses
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import traind
from graphs import classifier, save
from harness import ROOT, Daemon, environment, light_job, tiny_job
from sample_data import write_image_folder
from test_access import make_identity
from traind import messages
from traind.replies import decode


@pytest.fixture
def client(daemon):
    return traind.Client(state_dir=daemon.ctl.state)


def test_a_dict_becomes_a_model_that_predicts(client, ctl, tmp_path, capsys):
    write_image_folder(photos := tmp_path / "my photos", 12)
    spec = tiny_job(data={"train": photos}, batch=np.int64(4), labels={"team": "a&b"})
    job = client.run(spec)
    assert "2/2" in capsys.readouterr().err
    assert (job.state, job.validation.samples) == ("succeeded", 3)  # One of each class.
    assert job.planned_bytes == client.plan(spec).peak_bytes
    brief = dataclasses.replace(job.validation, classes=[])
    listed = dataclasses.replace(job, validation=brief, best_validation=brief)
    assert client.jobs(labels={"team": "a&b"}, state="succeeded") == [listed]
    assert [(step.step, step.loss) for step in client.history(job).steps] == ctl.losses(job.id)
    assert list(client.logs(job)) == ctl("logs", job.id).stdout.splitlines()
    assert client.export(job, tmp_path / "model.safetensors").read_bytes() == ctl.weights(job.id)
    assert client.evaluate(job, photos).top1 == ctl.json("evaluate", job.id, photos)["top1"]
    (photos / 'red/"é"\n.png').write_text("no photo")
    found = client.predict(job, photos).predictions
    expected = ctl.json("predict", job.id, photos, status=2)["predictions"]
    assert [(one.path, one.label, bool(one.error)) for one in found] == [
        (one["path"], one["label"], bool(one["error"])) for one in expected
    ]
    client.delete(job)
    assert client.jobs() == []


def test_its_messages_have_every_field_of_the_api(daemon):
    schemas = json.loads(daemon.get("/openapi.json"))["components"]["schemas"]
    kinds = {name: kind for name, kind in vars(messages).items() if dataclasses.is_dataclass(kind) and name in schemas}
    assert len(kinds) > 12
    for name, kind in kinds.items():
        assert {field.name for field in dataclasses.fields(kind)} == set(schemas[name]["properties"]), name


def test_it_reads_maps_bytes_and_numbers_that_json_gives_as_text():
    validation = {"scores": {"r2": "-Infinity", "mae": 2}, "mistakes": [{"thumbnail": "/9j/4A=="}], "of_tomorrow": 1}
    reply = {"state": "JOB_STATE_FAILED", "min_bytes": "5000000000", "spec": {"epochs": 1}, "validation": validation}
    job = decode(traind.Job, reply)
    assert (job.state, job.has_ended, job.min_bytes, job.spec) == ("failed", True, 5_000_000_000, {"epochs": 1})
    assert job.validation.scores == {"r2": -np.inf, "mae": 2.0}
    assert job.validation.mistakes[0].thumbnail == b"\xff\xd8\xff\xe0"
    assert (job.best_validation, job.validation.top1, job.validation.classes) == (None, None, [])


def test_refusals_failures_and_timeouts_are_exceptions(client, tmp_path):
    with pytest.raises(traind.Error, match='did you mean "epochs"') as refusal:
        client.submit(light_job(epoch=1))
    assert refusal.value.status == "INVALID_ARGUMENT"
    with pytest.raises(traind.JobFailed, match="not finite"):
        client.run(light_job(epochs=50, optimizer={"name": "sgd", "lr": 1e30}), progress=False)
    with pytest.warns(UserWarning, match="a CPU trains in fp32"):
        job = client.submit(light_job(epochs=10_000_000, precision="bf16"))
    with pytest.raises(TimeoutError):
        client.wait(job, progress=False, timeout=0.2)
    assert client.pause(job).state == "paused"
    assert not client.resume(job).has_ended
    assert client.cancel(job).has_ended
    with pytest.raises(traind.Error, match="no daemon is running"):
        traind.Client(state_dir=tmp_path / "elsewhere").jobs()


def test_watching_outlasts_a_restart_of_a_daemon_with_tls(tmp_path):
    certificate, key = make_identity(tmp_path, "own")
    with Daemon(tmp_path, "--tls-cert", certificate, "--tls-key", key) as daemon:
        client = traind.Client(state_dir=daemon.ctl.state)
        changes = client.watch(client.submit(light_job(epochs=10_000_000)))
        next(job for job in changes if job.step)
        daemon.stop(signal.SIGKILL)
        daemon.start()
        client.cancel(next(job for job in changes if job.attempt == 2))
        assert list(changes)[-1].state == "cancelled"


def test_a_graph_from_outside_the_data_roots_is_uploaded(client, tmp_path_factory):
    path = save(classifier(), tmp_path_factory.mktemp("outside") / "net.onnx")["onnx"]
    job = client.run(tiny_job(model={"onnx": client.upload_model(path)}), progress=False)
    assert job.step == 4


def test_masks_are_written_where_they_are_asked_for(client, tmp_path):
    job = client.run(light_job(), progress=False)
    np.save(scan := tmp_path / "scan.npy", np.zeros((1, 9, 8, 10), np.float32))
    with pytest.raises(ValueError, match="output"):
        client.predict(job, scan)
    (prediction,) = client.predict(job, scan, output=tmp_path / "masks").predictions
    assert np.load(prediction.mask).shape == (9, 8, 10)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_with_pip(daemon, tmp_path, source):
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    wanted = f"git+{ROOT.as_uri()}#subdirectory=client/python"
    if source == "wheel":
        subprocess.run([python, "-m", "pip", "wheel", "--no-deps", ROOT / "client/python"], cwd=tmp_path, check=True)
        (wanted,) = tmp_path.glob("traind-*.whl")
    subprocess.run([python, "-m", "pip", "install", wanted], check=True)
    assert list(tmp_path.glob("venv/lib/*/site-packages/traind/py.typed"))
    script = f"import traind; assert traind.Client(state_dir='state').run({light_job()}).step == 4"
    subprocess.run([python, "-c", script], cwd=tmp_path, env=environment(), check=True)
