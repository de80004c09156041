"""Who may make each call: every RPC, as each kind of caller, over gRPC and over REST."""

import base64
import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pytest

import graphs
from harness import Daemon, light_job
from sample_data import write_npy
from team import Team
from transports import file_part, job_service

# In order of rights. "other" is a member, "owner" the member whose job or upload it is, and "boss" a named admin.
CALLERS = ["viewer", "other", "owner", "boss", "admin"]
VIEWER, MEMBER, OWNER, ADMIN = CALLERS[:4]
NUMBERS = itertools.count()


@dataclass
class Call:
    least: str
    # Makes the request's fields.
    request: Callable = lambda _: {}
    # What an allowed call ends with. Any other call must be refused before it gets that far.
    outcome: str = "OK"
    # Whether an allowed call uses up what its request names.
    consumes: bool = False


def spec(_):
    return {"spec": light_job(max_steps=0)}


def job(team):
    return {"id": team.job}


def spare_job(team):
    return {"id": team.paused_job("owner", light_job())}


def spare_token(team):
    team.add(name := f"spare{next(NUMBERS)}")
    return {"name": name}


def spare_upload(team):
    (folder := team.folder / f"spare{next(NUMBERS)}").mkdir()
    (folder / "name.txt").write_text(folder.name)
    return {"id": team["owner"].upload(folder).removeprefix("upload://"), "owner": "owner"}


def inputs(team):
    return job(team) | {"files": [file_part("x.npy", (team.folder / "train/x.npy").read_bytes())]}


CALLS = {
    "SubmitJob": Call(MEMBER, spec),
    "SubmitGrid": Call(MEMBER, lambda team: spec(team) | {"grid": ["seed=1"]}),
    "PlanJob": Call(MEMBER, spec),
    "GetJob": Call(VIEWER, job),
    "ListJobs": Call(VIEWER),
    "CompareJobs": Call(VIEWER, lambda team: {"ids": [team.job]}),
    "WatchJob": Call(VIEWER, job),
    "PauseJob": Call(OWNER, lambda team: {"id": team.paused}),
    "ResumeJob": Call(OWNER, job, "FAILED_PRECONDITION"),
    "CancelJob": Call(OWNER, lambda team: {"id": team.cancelled}),
    "DeleteJob": Call(OWNER, spare_job, consumes=True),
    "GetHistory": Call(VIEWER, job),
    "StreamLogs": Call(VIEWER, job),
    "ListCheckpoints": Call(VIEWER, job),
    "ExportWeights": Call(VIEWER, job),
    "ExportWeights as ONNX": Call(MEMBER, lambda team: {"id": team.built_in, "format": "onnx"}),
    "ExportWeights of an imported graph": Call(OWNER, lambda team: job(team) | {"format": "onnx"}),
    "EvaluateJob": Call(OWNER, job),
    "Predict": Call(MEMBER, inputs),
    "ProfileJob": Call(OWNER, job),
    "WhoAmI": Call(VIEWER),
    "CreateToken": Call(ADMIN, lambda _: {"name": f"new{next(NUMBERS)}", "role": "viewer"}, consumes=True),
    "ListTokens": Call(ADMIN),
    "RevokeToken": Call(ADMIN, spare_token, consumes=True),
    "ListEvents": Call(VIEWER),
    "ListDevices": Call(VIEWER),
    "GetCache": Call(VIEWER),
    "ClearCache": Call(ADMIN),
    "UploadModel": Call(MEMBER, lambda team: {"data": base64.b64encode(team.graph).decode()}),
    "UploadData": Call(MEMBER, lambda _: {"files": [file_part("a.txt", b"a")]}),
    "CreateUpload": Call(MEMBER, lambda _: {"pages": ["0" * 64]}),
    "UploadBlobs": Call(MEMBER, lambda _: {"blobs": [file_part(f"{hashlib.sha256(b'a').hexdigest()}-1", b"a")]}),
    "ListUploads": Call(VIEWER),
    "DeleteUpload": Call(OWNER, spare_upload, consumes=True),
}


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("roles")) as daemon:
        team = Team(daemon)
        team.add("viewer", "viewer")
        team.add("boss", "admin")
        team.add("revoked", "admin")
        team["admin"].revoke_token("revoked")
        owner = team["owner"]
        model = graphs.save(graphs.classifier(), team.folder / "net.onnx")
        team.graph = (team.folder / "net.onnx").read_bytes()
        data = {"format": "npy", "train": write_npy(team.folder / "train", 16), "validation_fraction": 0.25}
        team.job = owner.run({"model": model, "data": data, "batch": 4, "epochs": 1}, progress=False).id
        team.built_in = owner.run(light_job(), progress=False).id
        team.paused = team.paused_job("owner", light_job())
        team.cancelled = owner.cancel(team.paused_job("owner", light_job())).id
        yield team


def test_the_table_has_every_rpc_and_every_route(team):
    rpcs = sorted(job_service().methods_by_name)
    assert sorted({name.split()[0] for name in CALLS}) == rpcs
    assert sorted(rpc for rpc, _, _ in team.rest.routes) == rpcs


@pytest.mark.parametrize("transport", ["grpc", "rest"])
@pytest.mark.parametrize("name", CALLS)
def test_each_caller_gets_what_their_role_allows(team, name, transport):
    call = CALLS[name]
    tokens = {"nobody": None, "stranger": "traind_guess", "revoked": team.tokens["revoked"]}
    expected = dict.fromkeys(tokens, "UNAUTHENTICATED")
    for caller in CALLERS:
        tokens[caller] = team.token(caller)
        expected[caller] = call.outcome if CALLERS.index(caller) >= CALLERS.index(call.least) else "PERMISSION_DENIED"

    found, request = {}, None
    for caller, token in tokens.items():
        request = request or call.request(team)
        found[caller] = getattr(team, transport).status(token, name.split()[0], request)
        if call.consumes and found[caller] == "OK":
            request = None
    assert found == expected
