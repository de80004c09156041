"""A state directory that several machines mount, which tests/server/other_host.cpp stands in for."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import BUILD, ROOT, TIMEOUT, Daemon, environment, light_job, state_of
from traind import Client

LOCKS = pytest.mark.parametrize("locks", [{}, {"STAND_IN_LOCAL_LOCKS": "1"}], ids=["shared locks", "local locks"])


def on_nfs(host, **variables):
    return {"LD_PRELOAD": str(BUILD / "tests/lib/libother_host.so"), "STAND_IN_HOST": host} | variables


def python(state, variables, url=None):
    script = f"import traind; print(traind.Client({url!r}, state_dir={str(state)!r}).jobs())"
    variables = environment(PYTHONPATH=str(ROOT / "client/python"), **variables)
    return subprocess.run(
        [sys.executable, "-c", script], env=variables, capture_output=True, text=True, timeout=TIMEOUT
    )


def uses_wal(daemon):
    """By the file's header, by its neighbours, and by the daemon's mappings, which all must agree."""
    database = daemon.ctl.state / "traind.db"
    signs = {database.read_bytes()[18] == 2, "-shm" in Path(f"/proc/{daemon.process.pid}/maps").read_text()}
    (sign,) = signs | {Path(f"{database}{suffix}").exists() for suffix in ("-wal", "-shm")}
    return sign


def test_a_database_moves_to_nfs_and_back_with_all_that_its_wal_held(tmp_path):
    with Daemon(tmp_path) as daemon:
        first = daemon.ctl.train(light_job())["id"]
        losses = daemon.ctl.losses(first)
        assert uses_wal(daemon)
    assert first.encode() not in (daemon.ctl.state / "traind.db").read_bytes(), "the killed daemon left it in the WAL"

    with Daemon(tmp_path, env=on_nfs(socket.gethostname())) as daemon:
        assert not uses_wal(daemon)
        assert daemon.ctl.losses(first) == losses
        client = Client(state_dir=daemon.ctl.state)
        second = client.submit(light_job(epochs=5, checkpoint={"every_steps": 1}))

        def read_while_it_writes(_):
            while client.job(second).state in ("queued", "running"):
                client.history(second)
                client.jobs()

        with ThreadPoolExecutor() as pool:
            list(pool.map(read_while_it_writes, range(2)))

    with Daemon(tmp_path) as daemon:
        assert uses_wal(daemon)
        assert [state_of(job) for job in daemon.ctl.jobs()] == ["SUCCEEDED"] * 2
        assert len(daemon.ctl.losses(second.id)) == 20


@LOCKS
def test_a_second_machine_leaves_the_daemon_alone_and_says_what_to_do(tmp_path, locks):
    second = on_nfs("login2", **locks)
    with Daemon(tmp_path, env=on_nfs("gpu1")) as daemon:
        ctl = daemon.ctl
        announcement = (ctl.state / "daemon.json").read_text()
        for command in (["list"], ["run", light_job()]):
            said = ctl(*command, env=second, status=3).stderr
            assert "a daemon on gpu1, and this is login2. Run trainctl there" in said
        assert "a daemon on gpu1, and this is login2. Run this there" in python(ctl.state, second).stderr
        assert " on gpu1 is using" in Daemon(tmp_path, env=second).refusal()

        assert (ctl.state / "daemon.json").read_text() == announcement
        assert ctl.json("list", env=on_nfs("gpu1"))["jobs"] == []
        assert ctl.json("list", "--address", daemon.grpc, env=second)["jobs"] == []
        assert python(ctl.state, second, daemon.http).stdout == "[]\n"


def test_a_daemon_that_listens_for_others_is_offered_by_its_hosts_name(daemon):
    path = daemon.ctl.state / "daemon.json"
    listening = {name: getattr(daemon, name).replace("127.0.0.1", "0.0.0.0") for name in ("grpc", "http")}
    path.write_text(json.dumps(json.loads(path.read_text()) | listening | {"host": "localhost"}))
    second = on_nfs("login2")
    grpc, http = (address.replace("127.0.0.1", "localhost") for address in (daemon.grpc, daemon.http))
    assert f"Reach it with --address {grpc}," in daemon.ctl("list", env=second, status=3).stderr
    assert f"Reach it with the URL http://{http}. " in python(daemon.ctl.state, second).stderr
    assert daemon.ctl.json("list", "--address", grpc, env=second)["jobs"] == []
    assert python(daemon.ctl.state, second, f"http://{http}").stdout == "[]\n"


def test_another_machine_takes_over_after_a_shutdown_but_after_a_kill_only_when_told(tmp_path):
    with Daemon(tmp_path, env=on_nfs("gpu1")) as daemon:
        daemon.stop()
        assert daemon.ctl.json("list", env=on_nfs("gpu2"))["jobs"] == []
        daemon.start()
        daemon.stop(signal.SIGKILL)
        daemon.start()
    ctl = daemon.ctl
    assert f"If none runs there, remove {ctl.state / 'host'}" in ctl("list", env=on_nfs("gpu2"), status=3).stderr
    os.remove(ctl.state / "host")
    assert ctl.json("list", env=on_nfs("gpu2"))["jobs"] == []


def test_on_a_local_disk_a_killed_daemon_of_another_container_blocks_nothing(tmp_path):
    with Daemon(tmp_path, env=on_nfs("old-container")) as daemon:
        pass
    assert daemon.ctl.jobs() == []


def test_an_announcement_without_a_host_is_of_this_machine(daemon):
    path = daemon.ctl.state / "daemon.json"
    path.write_text(json.dumps({key: value for key, value in json.loads(path.read_text()).items() if key != "host"}))
    (daemon.ctl.state / "host").unlink(missing_ok=True)
    job_id = daemon.ctl.submit(light_job())
    assert [job.id for job in Client(state_dir=daemon.ctl.state).jobs()] == [job_id]
