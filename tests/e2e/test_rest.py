"""The HTTP port's API, and the examples that call the daemon from other tools."""

import base64
import json
import os
import re
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pytest

import graphs
from harness import ROOT, TIMEOUT, TOOLS, Daemon, environment, light_job, state_of, tiny_job
from sample_data import write_image_folder

EXAMPLES = ROOT / "examples/clients"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("rest")) as daemon:
        daemon.token = (daemon.ctl.state / "token").read_text().strip()
        yield daemon


def request(daemon, method, path, body=None, **headers):
    connection = HTTPConnection(daemon.http, timeout=TIMEOUT)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, body, {"Authorization": f"Bearer {daemon.token}"} | headers)
    return connection.getresponse()


def call(daemon, method, path, body=None):
    response = request(daemon, method, f"/v1/{path}", body)
    assert response.status == 200, response.read()
    return json.load(response)


def refusal(daemon, method, path, body=None, **headers):
    response = request(daemon, method, f"/v1/{path}", body, **headers)
    error = json.load(response)["error"]
    assert error["code"] == response.status
    return f"{response.status} {error['status']} {error['message']}"


def run(daemon, *command):
    variables = {"TRAIND_TOKEN": daemon.token, "TRAIND_URL": f"http://{daemon.http}", "TRAIND_ADDRESS": daemon.grpc}
    env = environment(**variables, PATH=f"{TOOLS}:{os.environ['PATH']}", no_proxy="*")
    options = {"cwd": daemon.ctl.folder, "stdout": subprocess.PIPE, "text": True, "timeout": TIMEOUT}
    result = subprocess.run(command, env=env, check=False, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def test_every_reply_is_what_trainctl_prints(served):
    ctl = served.ctl
    job = tiny_job(data={"train": write_image_folder(ctl.folder / "photos", 12)}, labels={"a b": "c&d"})
    assert call(served, "POST", "jobs:plan", job) == ctl.json("plan", job)
    job_id = call(served, "POST", "jobs?request_id=once", job)["id"]
    assert call(served, "POST", "jobs?request_id=once", job)["id"] == job_id
    *_, ended = map(json.loads, request(served, "GET", f"/v1/jobs/{job_id}:watch"))
    assert state_of(ended) == "SUCCEEDED"
    assert ended == call(served, "GET", f"jobs/{job_id}") == ctl.json("status", job_id)
    without_classes = {key: ended[key] | {"classes": []} for key in ("validation", "best_validation")}
    assert call(served, "GET", "jobs?labels.a+b=c%26d")["jobs"] == [ended | without_classes]
    for command in ("history", "checkpoints"):
        assert call(served, "GET", f"jobs/{job_id}/{command}") == ctl.json(command, job_id)
    assert call(served, "GET", "devices") == ctl.json("devices")
    assert call(served, "POST", f"jobs/{job_id}:evaluate", {"path": "photos"}) == ctl.json("evaluate", job_id, "photos")
    assert request(served, "GET", f"/v1/jobs/{job_id}/weights").read() == ctl.weights(job_id)
    assert (
        request(served, "GET", f"/v1/jobs/{job_id}/logs?offset=-20").read().decode() == ctl("logs", job_id).stdout[-20:]
    )

    url, header = f"http://{served.http}/v1/jobs/{job_id}:predict", f"Authorization: Bearer {served.token}"
    (found,) = json.loads(run(served, "curl", "-sH", header, "-F", "file=@photos/red/2.jpg", url))["predictions"]
    (expected,) = ctl.json("predict", job_id, "photos/red/2.jpg")["predictions"]
    assert found == expected | {"path": "2.jpg"}
    assert call(served, "DELETE", f"jobs/{job_id}") == {}
    assert refusal(served, "GET", f"jobs/{job_id}").startswith("404 NOT_FOUND")


def test_masks_of_several_messages_come_as_one_document_or_as_lines(served):
    ctl = served.ctl
    random = np.random.default_rng(0)
    x = random.normal(size=(4, 1, 8, 8)).astype(np.float32)
    for name, array in {
        "masked/x": x,
        "masked/y": (x[:, 0] > 0).astype(np.uint8),
        "many": random.normal(size=(20_000, 1, 8, 8)).astype(np.float32),  # Its masks take over 1 MiB.
        "few": x,
    }.items():
        (ctl.folder / name).parent.mkdir(exist_ok=True)
        np.save(ctl.folder / name, array)
    model = graphs.save(graphs.segmenter(), ctl.folder / "segmenter.onnx")
    job_id = ctl.train({"model": model, "data": {"format": "npy", "train": "masked"}, "batch": 4, "epochs": 1})["id"]
    ctl("predict", job_id, "many.npy", "few.npy", "-o", "masks")
    expected = {name: (ctl.folder / "masks" / name).read_bytes() for name in ("many.npy", "few.npy")}

    curl = ["curl", "-sSH", f"Authorization: Bearer {served.token}", "-F", "file=@many.npy", "-F", "file=@few.npy"]
    curl.append(f"http://{served.http}/v1/jobs/{job_id}:predict")
    whole = json.loads(run(served, *curl))
    assert {mask["path"]: base64.b64decode(mask["data"]) for mask in whole["masks"]} == expected
    lines = [json.loads(line) for line in run(served, *curl, "-H", "Accept: application/x-ndjson").splitlines()]
    assert len(lines) > 1
    assert [one for line in lines for one in line["predictions"]] == whole["predictions"]
    assert b"".join(base64.b64decode(part["data"]) for line in lines for part in line["masks"]) == b"".join(
        expected.values()
    )


def test_a_job_is_paused_resumed_and_cancelled_while_its_log_is_followed(served):
    job_id = call(served, "POST", "jobs", light_job(epochs=10_000_000))["id"]
    log = request(served, "GET", f"/v1/jobs/{job_id}/logs?follow=true")
    assert b"attempt 1 starts" in log.readline()
    assert refusal(served, "DELETE", f"jobs/{job_id}").startswith("400 FAILED_PRECONDITION")
    assert state_of(call(served, "POST", f"jobs/{job_id}:pause")) == "PAUSED"
    call(served, "POST", f"jobs/{job_id}:resume")
    assert state_of(call(served, "POST", f"jobs/{job_id}:cancel")) == "CANCELLED"
    assert b"cancelled" in log.read()


def test_no_route_answers_without_the_token_or_to_another_site(served):
    for path, methods in json.loads(served.get("/openapi.json"))["paths"].items():
        for method in methods:
            for token in ("", f"Bearer {served.token}x"):
                route = path.removeprefix("/v1/").replace("{id}", "abc")
                assert refusal(served, method.upper(), route, Authorization=token).startswith("401 UNAUTHENTICATED")
    response = request(served, "OPTIONS", "/v1/jobs", Origin="https://elsewhere.example")
    assert (response.status, response.headers["Allow"]) == (405, "POST, GET")
    assert not [name for name in response.headers if name.lower().startswith(("access-control", "set-cookie"))]


def test_every_rpc_has_a_route():
    rpcs = re.findall(r"rpc (\w+)", (ROOT / "proto/traind/v1/job_service.proto").read_text())
    assert sorted(rpcs) == sorted(
        re.findall(r'{"(\w+)", "[A-Z]+", "/v1', (ROOT / "server/rest/routes.cpp").read_text())
    )


@pytest.mark.parametrize(
    ("method", "path", "body", "cause"),
    [
        ("POST", "jobs", b'{"model": {},\r\n}', "400 INVALID_ARGUMENT .*line 2"),
        ("POST", "jobs", b" " * (2**20 + 1), "400 INVALID_ARGUMENT .*the limit is 1.0 MiB"),
        ("POST", "jobs", tiny_job(data={"train": ".."}), "403 PERMISSION_DENIED .*data root"),
        ("GET", "jobs?page_sise=1", None, '400 .*did you mean "page_size"'),
        ("GET", "jobs?page_size=many", None, "400 .*whole number"),
        ("GET", "jobs?state=running", None, "400 .*JOB_STATE_RUNNING"),
        ("GET", "jobs/%ff", None, "400 .*UTF-8"),
        ("GET", "job", None, "404 NOT_FOUND .*openapi.json"),
        ("POST", "models", b"", "400 .*empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault(served, method, path, body, cause):
    assert re.match(cause, refusal(served, method, path, body))


@pytest.mark.parametrize(
    "command",
    [
        pytest.param([EXAMPLES / "curl.sh", "job.json", "weights.safetensors"], id="curl"),
        pytest.param([EXAMPLES / "grpcurl.sh", "job.json"], id="grpcurl", marks=pytest.mark.slow),
        pytest.param(["go", "run", EXAMPLES / "train.go", "job.json"], id="Go", marks=pytest.mark.slow),
    ],
)
def test_an_example_trains_the_job_as_trainctl_does(served, command):
    ctl = served.ctl
    (ctl.folder / "job.json").write_text(json.dumps(light_job()))
    ended, expected = json.loads(run(served, *command)), ctl.train("job.json")
    assert (ended["step"], ended["loss"]) == (4, expected["loss"])
    assert ctl.weights(ended["id"]) == ctl.weights(expected["id"])


@pytest.mark.slow
def test_grpc_has_health_for_all_and_reflection_for_the_token(served):
    grpcurl, header = [TOOLS / "grpcurl", "-plaintext"], f"authorization: Bearer {served.token}"
    assert "traind.v1.JobService" in run(served, *grpcurl, "-H", header, served.grpc, "list")
    refused = subprocess.run([*grpcurl, served.grpc, "list"], capture_output=True, text=True, check=False)
    assert "Unauthenticated" in refused.stderr
    assert "list_value" in run(served, *grpcurl, "-H", header, served.grpc, "describe", "google.protobuf.Value")
    check = ["-proto", "health.proto", "-import-path", "/usr/share/grpc-proto/grpc/health/v1"]
    assert '"SERVING"' in run(served, *grpcurl, *check, served.grpc, "grpc.health.v1.Health/Check")


@pytest.mark.slow
def test_the_proto_is_clean_under_buf(served):
    assert run(served, TOOLS / "buf", "lint", ROOT) == ""


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_or_schema_violation(served):
    """Half of its calls are about a real job."""
    job_id = served.ctl.train(tiny_job(data={"train": write_image_folder(served.ctl.folder / "fuzzed", 12)}))["id"]
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"http://{served.http}/openapi.json",
        "--seed",
        "0",
    ]
    command += ["--checks", f"{checks},ignored_auth", "--header", f"Authorization: Bearer {served.token}"]
    command += ["--max-examples", "20", "--phases", "coverage,fuzzing"]
    run(served, *command)
    (served.ctl.folder / "schemathesis.toml").write_text(f'[parameters]\n"path.id" = "{job_id}"\n')
    run(served, *command, "--include-path-regex", "{id}", "--exclude-operation-id", "DeleteJob")
