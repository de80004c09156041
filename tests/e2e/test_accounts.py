"""Named tokens, owners, events, and what one member can learn of another's files."""

import json
import shutil
import socket
import sqlite3
import threading
from contextlib import closing
from http.client import HTTPResponse

import grpc
import pytest

import graphs
import traind
from harness import ROOT, TIMEOUT, Daemon, light_job, until
from sample_data import write_image_folder, write_npy
from team import Team
from test_access import make_identity
from transports import ending_of


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Each test has names of its own. The data root holds the state directory."""
    with Daemon(tmp_path_factory.mktemp("team"), "--member-max-priority", "2", env={"SPDLOG_LEVEL": "debug"}) as daemon:
        yield Team(daemon)


def refusal(call, *arguments, **options):
    with pytest.raises(traind.Error) as caught:
        call(*arguments, **options)
    return f"{caught.value.status} {caught.value.message}"


def photo_job(team, train, **fields):
    model = graphs.save(graphs.classifier(), team.folder / "net.onnx")
    return {"model": model, "data": {"train": str(train)}, "size": 8, "batch": 4, "epochs": 1} | fields


def test_a_token_is_shown_once_kept_nowhere_and_stays_revoked(daemon):
    ctl = daemon.ctl
    secret = ctl("token", "create", "ada").stdout.removesuffix("\n")
    viewer = ctl.json("token", "create", "Wall@example.org", "--role", "viewer")["token"]
    as_ada, as_viewer = {"TRAIND_TOKEN": secret}, {"TRAIND_TOKEN": viewer}
    assert ctl.json("whoami", env=as_ada) == {"name": "ada", "role": "member", "max_priority": 0}
    assert ctl.json("whoami") == {"name": "admin", "role": "admin"}
    assert "needs an admin, and ada is a member" in ctl.refusal("token", "create", "bo", env=as_ada)
    assert "no token has that name" in ctl.refusal("token", "revoke", secret)
    assert ctl("token", "revoke", "ada").stdout == ctl("token", "revoke", "ada").stdout == "ada revoked\n"

    daemon.stop()
    daemon.start()
    assert "has been revoked" in ctl.refusal("list", env=as_ada)
    assert ctl.json("whoami", env=as_viewer) == {"name": "Wall@example.org", "role": "viewer"}
    listed = ctl.json("token", "list")["tokens"]
    assert [(one["name"], "revoke_time" in one) for one in listed] == [("Wall@example.org", False), ("ada", True)]
    assert [line.split()[:2] for line in ctl("token", "list").stdout.splitlines()[2:]] == [["ada", "member"]]
    kept = [path.read_bytes().decode("latin-1") for path in ctl.state.rglob("*") if path.is_file()]
    for text in (*kept, str(listed), daemon.log(), ctl("events").stdout, daemon.get("/metrics")):
        assert secret[-20:] not in text
        assert viewer[-20:] not in text


def test_a_bad_name_or_role_is_refused(team):
    admin = team["admin"]
    team.add("taken")
    for name in ("", "-a", "a b", "a/b", "a:b", "é", "a\n", "a" * 65):
        assert "1 to 64 of" in refusal(admin.create_token, name)
    for name, cause in {"admin": "own token", "Admin": "own token", "taken": "revoke it", "Taken": "in case"}.items():
        assert cause in refusal(admin.create_token, name)
    assert '"viewer", "member" or "admin"' in refusal(admin.create_token, "root", role="root")
    assert "cannot be revoked" in refusal(admin.revoke_token, "admin")
    for arguments in (["create"], ["list", "ada"], ["revoke", "taken", "--role", "viewer"], ["delete", "taken"]):
        team.daemon.ctl.refusal("token", *arguments)
    assert team["taken"].whoami().name == "taken"


def test_a_name_that_is_created_again_keeps_its_jobs_and_only_its_new_role(team):
    job = team.paused_job("cy@lab", light_job())
    old = team["cy@lab"]
    team["admin"].revoke_token("cy@lab")
    team.add("cy@lab", "viewer")
    assert refusal(old.whoami).startswith("UNAUTHENTICATED")
    assert refusal(team["cy@lab"].cancel, job).startswith("PERMISSION_DENIED")
    team["admin"].revoke_token("cy@lab")
    made = team.daemon.ctl("token", "create", "cy@lab")
    assert "owns 1 job already" in made.stderr
    team.tokens["cy@lab"] = made.stdout.strip()
    assert team["cy@lab"].cancel(job).state == "cancelled"


def test_an_admin_who_revokes_their_own_token_is_answered(team):
    for name, transport in (("di", team.grpc), ("ed", team.rest)):
        token = team.add(name, "admin")
        assert [transport.status(token, "RevokeToken", {"name": name}) for _ in range(2)] == ["OK", "UNAUTHENTICATED"]


def test_revoking_ends_streams_and_calls_that_wait(team):
    done = team["fay"].run(light_job(), progress=False).id
    paused = {"id": team.paused_job("fay", light_job())}
    token = team.token("fay")
    streams = [
        team.grpc.open(token, "WatchJob", [paused]),
        team.grpc.open(token, "StreamLogs", [paused | {"follow": True}]),
    ]
    for stream in streams:
        next(stream)
    watch = team.rest.open(token, "WatchJob", paused)
    lines = team["fay"].logs(paused["id"], follow=True)
    next(lines)
    bystander = team.grpc.open(team.token("gus"), "WatchJob", [paused])
    next(bystander)

    def unfinished():
        yield {"id": done}
        finished.wait(TIMEOUT)

    # These wait for their callers. They also take all of the member's turns, so the plan waits for them.
    finished = threading.Event()
    streams += [team.grpc.open(token, "Predict", unfinished()) for _ in range(3)]
    until(lambda: len(list(team.daemon.ctl.state.glob("staging/call.*/job-0"))) == 3)
    streams.append(team.grpc.open(token, "PlanJob", [{"spec": light_job()}]))
    host, port = team.daemon.http.split(":")
    with socket.create_connection((host, int(port)), TIMEOUT) as upload:
        head = f"POST /v1/models HTTP/1.1\r\nAuthorization: Bearer {token}\r\nContent-Length: 9\r\nExpect: 100-continue"
        upload.sendall(f"{head}\r\n\r\n".encode())
        assert b"100 Continue" in upload.recv(100)
        team["gus"].plan(light_job())

        team["admin"].revoke_token("fay")
        assert [ending_of(stream) for stream in streams] == ["UNAUTHENTICATED"] * 6
        finished.set()
        answer = HTTPResponse(upload)
        answer.begin()
        assert answer.status == 401
    assert json.loads(watch.readlines()[-1])["error"]["status"] == "UNAUTHENTICATED"
    assert refusal(list, lines) == "UNAUTHENTICATED the token has been revoked"
    team["admin"].cancel(paused["id"])
    assert ending_of(bystander) == "OK"


def test_members_cannot_use_up_the_streams(team):
    paused = {"id": team.paused_job("hal", light_job())}
    streams = []

    def count_streams_of(name):
        for count in range(100):
            streams.append(stream := team.grpc.open(team.token(name), "WatchJob", [paused]))
            try:
                next(stream)
            except grpc.RpcError:
                assert stream.code().name == "RESOURCE_EXHAUSTED"
                return count
        return None

    try:
        assert [count_streams_of(f"crowd{i}") for i in range(16)] == [64, 64, 32, *[4] * 12, 0]
        assert team.rest.status(team.token("crowd0"), "WatchJob", paused) == "RESOURCE_EXHAUSTED"
        assert next(team["admin"].watch(paused["id"])).state == "paused"
    finally:
        team["admin"].cancel(paused["id"])
    assert [ending_of(stream) for stream in streams].count("OK") == 208


def test_jobs_show_their_owner_and_a_request_id_or_a_label_is_each_owners_own(team):
    spec = light_job(epochs=100_000, labels={"shared": "label"})
    jobs = {name: team[name].pause(team[name].submit(spec, request_id="same")) for name in ("ida", "jo")}
    assert [job.owner for job in jobs.values()] == ["ida", "jo"]
    assert team["jo"].submit(spec, request_id="same").id == jobs["jo"].id
    assert [job.id for job in team["ida"].jobs(owner="jo")] == [jobs["jo"].id]
    header, row = team.trainctl("ida", "list", "--owner", "jo").stdout.splitlines()
    assert row[header.index("OWNER") :].startswith("jo ")
    assert ["owner", "jo"] in map(str.split, team.trainctl("ida", "status", jobs["jo"].id).stdout.splitlines())

    assert team.trainctl("ida", "cancel", "--label", "shared=label").stdout == f"{jobs['ida'].id} cancelled\n"
    assert "belongs to jo" in team.trainctl("ida", "cancel", "--owner", "jo", status=2).stderr
    assert team["jo"].resume(jobs["jo"]).state in ("queued", "running")
    assert team.trainctl("admin", "cancel", "--owner", "jo").stdout == f"{jobs['jo'].id} cancelled\n"


def test_only_an_admin_raises_a_priority_past_the_limit_or_forbids_preemption(team):
    member = team["kim"]
    for fields, cause in (({"priority": 3}, "--member-max-priority (2)"), ({"preemptible": False}, "preemptible")):
        for call in (member.submit, member.plan):
            assert cause in refusal(call, light_job(**fields))
    for axis in ("priority=0,3", "preemptible=true,false"):
        request = {"spec": light_job(), "grid": [axis]}
        assert team.rest.status(team.token("kim"), "SubmitGrid", request) == "PERMISSION_DENIED"
    assert member.jobs(owner="kim") == []
    assert member.run(light_job(priority=2), progress=False).spec["priority"] == 2

    # A job that was an admin's hands on no privilege.
    team.add("lou", "admin")
    urgent = team["lou"].run(light_job(priority=9, preemptible=False), progress=False)
    team["admin"].revoke_token("lou")
    team.add("lou")
    spec = team["lou"].plan(light_job(epochs=2, resume_from=f"job://{urgent.id}")).spec
    assert (spec["priority"], spec["preemptible"]) == (0, True)


def test_events_say_who_did_what_to_those_concerned(team):
    job = team.paused_job("max", light_job(name="a\nb"))
    refusal(team["ned"].delete, job)
    team["admin"].cancel(job)
    team["max"].delete(job)
    story = [
        ("max", "SubmitJob", False),
        ("max", "PauseJob", False),
        ("ned", "DeleteJob", True),
        ("admin", "CancelJob", False),
        ("max", "DeleteJob", False),
    ]
    for reader, expected in {"admin": story, "max": story, "ned": story[2:3], "olga": []}.items():
        assert [(one.actor, one.action, one.refused) for one in team[reader].events(job)] == expected[::-1]
    assert [one.detail for one in team["admin"].events(actor="admin")][:1] == ["olga, as member"]
    _, *rows = team.trainctl("max", "events", job).stdout.splitlines()
    assert [tuple(row.split()[2:5]) for row in rows] == [(actor, action, job) for actor, action, _ in story[::-1]]
    assert "refused: DeleteJob needs the job's owner" in rows[2]
    assert f"job {job}: CancelJob by admin\n" in team.daemon.log()
    assert f"job {job}: DeleteJob refused to ned: " in team.daemon.log()

    first = json.load(team.rest.open(team.token("max"), "ListEvents", {"page_size": 3}))
    second = json.load(team.rest.open(team.token("max"), "ListEvents", {"page_token": first["next_page_token"]}))
    assert first["events"] + second["events"] == json.loads(team.trainctl("max", "events", "--json").stdout)["events"]


def test_a_flood_of_wrong_tokens_leaves_a_bounded_record(team):
    for _ in range(250):
        assert team.grpc.status("guess", "GetJob", {"id": "my-own-text"}) == "UNAUTHENTICATED"
    events = [event for event in team["admin"].events() if (event.actor, event.action) == ("", "GetJob")]
    assert {event.job for event in events} == {""}
    minutes = (events[0].time - events[-1].time).total_seconds() // 60 + 2
    assert len(events) <= 100 * minutes
    assert any("further refusals in this minute" in event.detail for event in events)


def test_a_member_reads_no_files_through_anothers_job(team, tmp_path):
    write_image_folder(tmp_path / "private", 12)
    owner, other = team["pat"], team["quinn"]
    upload = owner.upload(tmp_path / "private")
    job = owner.run(photo_job(team, upload), progress=False)
    assert other.job(job).spec["data"]["train"] == upload
    assert owner.evaluate(job, upload).samples == team["admin"].evaluate(job, upload).samples == 12

    for path in (None, upload):
        assert refusal(other.evaluate, job, path, thumbnails=True).startswith("PERMISSION_DENIED")
    write_image_folder(shared := team.folder / "shared", 12)
    for reference in (f"job://{job.id}", f"job://{job.id}@latest"):
        assert "belongs to pat" in refusal(other.plan, photo_job(team, shared, epochs=2, resume_from=reference))

    # Its weights are no more than a viewer can download.
    spec = photo_job(team, shared)
    own = other.run(spec | {"model": spec["model"] | {"weights": f"job://{job.id}"}}, progress=False)
    assert other.predict([own, job], shared / "red/2.jpg").averaged_steps == [job.step]

    (on_disk,) = (path.parent for path in team.daemon.ctl.state.glob("uploads/*/red"))
    (team.folder / "link").symlink_to(on_disk)
    rows = [f"{path},{path.parent.name}\n" for path in on_disk.glob("*/*")]
    (team.folder / "listed.csv").write_text("".join(["path,label\n", *rows]))
    team["admin"].plan(photo_job(team, "listed.csv"))
    causes = dict.fromkeys([on_disk, "link", "listed.csv"], "the daemon's own files")
    causes |= dict.fromkeys([upload, f"upload://../../{on_disk.name}"], "there is no upload")
    causes[f"{other.upload(shared / 'red')}/../../../{on_disk.name}"] = "leads outside its upload"
    for path, cause in causes.items():
        assert cause in refusal(other.plan, photo_job(team, path))
        assert cause in refusal(other.evaluate, own, path)
    beside = {"job_file": str(on_disk / "red"), "spec": photo_job(team, ".") | {"model": {"name": "resnet18"}}}
    within = {"id": own.id, "working_folder": str(on_disk), "path": "."}
    for rpc, request in {"PlanJob": beside, "EvaluateJob": within}.items():
        assert team.grpc.status(team.token("quinn"), rpc, request) == "PERMISSION_DENIED"


def test_only_the_admins_jobs_read_the_daemons_own_files(tmp_path):
    write_image_folder(tmp_path, 12)
    certificate, key = make_identity(tmp_path, "own")
    (inside := tmp_path / "state/datasets").mkdir(parents=True)
    with Daemon(tmp_path, "--tls-cert", certificate, "--tls-key", key, "--data-root", inside) as daemon:
        ctl = daemon.ctl
        job = {"model": graphs.save(graphs.classifier(), tmp_path / "net.onnx"), "size": 8, "batch": 4}
        for role, paths in {
            "member": ["state/traind.db", "state/absent", "red/../state/token", key],
            "admin": [key],
        }.items():
            env = {"TRAIND_TOKEN": ctl("token", "create", f"a-{role}", "--role", role).stdout.strip()}
            for path in paths:
                table = job | {"data": {"format": "table", "train": str(path)}}
                assert "the daemon's own files" in ctl.refusal("plan", table, env=env)
        assert "the daemon's own files" not in ctl.refusal("plan", table)
        # The folder around them stays readable, and so does a root that the operator has named inside them.
        ctl("plan", job | {"data": {"train": "."}}, env=env)
        ctl("plan", job | {"data": {"format": "npy", "train": write_npy(inside / "arrays", 16)}}, env=env)


def test_a_job_that_keeps_its_data_roots_lends_them_to_no_member(alone, tmp_path):
    write_image_folder(private := tmp_path / "private", 12)
    (served := tmp_path / "served").mkdir()
    spec = {"model": {"onnx": str(served / "net.onnx")}, "data": {"train": str(private)}, "size": 8, "batch": 4}
    graphs.save(graphs.classifier(), served / "net.onnx")
    alone.state = served / "state"
    job = alone.train(spec | {"epochs": 1})["id"]
    with Daemon(served) as daemon:
        team = Team(daemon)
        assert team["admin"].evaluate(job, private).samples == 12
        assert "belongs to admin" in refusal(team["ada"].evaluate, job, private)
        spec["model"]["weights"] = f"job://{job}"
        assert "outside the data roots" in refusal(team["ada"].submit, spec)


def test_jobs_stored_before_accounts_are_the_admins(tmp_path):
    state = shutil.copytree(ROOT / "tests/stored/with-data-schema-3", tmp_path / "state")
    with closing(sqlite3.connect(state / "traind.db")) as database, database:
        assert database.execute("PRAGMA user_version").fetchone() == (3,)
        (job,) = database.execute("UPDATE jobs SET request_id = 'old' WHERE sequence = 1 RETURNING id").fetchone()
    with Daemon(tmp_path) as daemon:
        team = Team(daemon)
        assert [one.owner for one in team["ada"].jobs(owner="admin")] == ["admin"] * 4
        assert "belongs to admin" in refusal(team["ada"].delete, job)
        assert team["admin"].submit(light_job(), request_id="old").id == job
        assert team["ada"].submit(light_job(), request_id="old").id != job


def test_a_rebuilt_index_gives_each_job_to_its_owner(tmp_path):
    state = shutil.copytree(ROOT / "tests/stored/with-data-schema-3", tmp_path / "state")
    with Daemon(tmp_path) as daemon:
        team = Team(daemon)
        first = team["ada"].run(light_job(), progress=False)
        team["admin"].run(light_job(epochs=2, resume_from=f"job://{first.id}"), progress=False)
        team["bo"].run(light_job(), progress=False)
        owners = {job.id: job.owner for job in team["admin"].jobs()}
        daemon.stop()
        (state / "traind.db").unlink()
        daemon.start("--rebuild-index")
        assert {job.id: job.owner for job in team["admin"].jobs()} == owners
        assert sorted(owners.values()) == ["ada", *["admin"] * 5, "bo"]
        assert refusal(team["ada"].whoami).startswith("UNAUTHENTICATED")
        assert team["admin"].create_token("ada").jobs == 1
