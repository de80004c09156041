"""Idle streams and long calls keep sending, so that no proxy takes them for dead."""

import base64
import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

import pytest

from harness import TIMEOUT, Daemon, light_job, until
from team import Team
from transports import Grpc, ending_of


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("keepalive"), "--keepalive", "0.1") as daemon:
        yield Team(daemon)


@contextmanager
def recording_relay(address):
    """Relays one connection. Gives its own address, and the bytes that the server has sent."""
    host, port = address.split(":")
    sent = bytearray()

    def relay():
        with listener.accept()[0] as client, socket.create_connection((host, int(port))) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (client if source is server else server).sendall(data)
                sent.extend(data if source is server else b"")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", sent


def count_pings(frames):
    """HTTP/2's PING frames, without those that answer one."""
    count = 0
    while len(frames) >= 9:
        count += frames[3:5] == b"\x06\x00"
        frames = frames[9 + int.from_bytes(frames[:3]) :]
    return count


def test_an_idle_watch_repeats_the_job_and_our_client_shows_it_once(team):
    admin, token = team["admin"], team.token("admin")
    job = {"id": team.paused_job("admin", light_job())}
    seen = admin.watch(job["id"])
    assert next(seen).state == "paused"
    lines = list(islice(team.rest.open(token, "WatchJob", job), 4))
    assert [json.loads(line) for line in lines] == [json.load(team.rest.open(token, "GetJob", job))] * 4
    first, *repeats = islice(team.grpc.open(token, "WatchJob", [job]), 3)
    assert repeats == [first, first]
    admin.cancel(job["id"])
    assert [one.state for one in seen] == ["cancelled"]


def test_a_followed_log_is_kept_alive_and_gains_no_bytes(team):
    admin, token = team["admin"], team.token("admin")
    request = {"id": team.paused_job("admin", light_job()), "follow": True}
    text = team.rest.open(token, "StreamLogs", request)
    lines = team.rest.open(token, "StreamLogs", request, Accept="application/x-ndjson")
    chunks = team.grpc.open(token, "StreamLogs", [request])
    with ThreadPoolExecutor() as pool:
        ours = pool.submit(lambda: team.trainctl("admin", "logs", request["id"], "-f").stdout)
        by_grpc = list(islice(chunks, 4))
        by_rest = [json.loads(line) for line in islice(lines, 4)]
        admin.cancel(request["id"])
    assert [(chunk.data, chunk.next_offset) for chunk in by_grpc[2:]] == [(b"", by_grpc[1].next_offset)] * 2
    assert [chunk["data"] for chunk in by_rest[2:]] == ["", ""]
    log = (team.daemon.ctl.state / "jobs" / request["id"] / "log").read_bytes()
    assert text.read() == ours.result().encode() == log
    assert b"".join(chunk.data for chunk in (*by_grpc, *chunks)) == log
    assert b"".join(base64.b64decode(chunk["data"]) for chunk in (*by_rest, *map(json.loads, lines))) == log


def test_a_silent_grpc_call_is_pinged_for_as_long_as_it_lasts(team):
    finished = threading.Event()

    def silence():
        finished.wait(TIMEOUT)
        yield from ()

    with recording_relay(team.daemon.grpc) as (address, sent):
        client = Grpc(address)
        call = client.open(team.token("admin"), "Predict", silence())
        until(lambda: count_pings(bytes(sent)) >= 5)  # By default, gRPC stops at two without data.
        finished.set()
        assert ending_of(call) == "INVALID_ARGUMENT"
        client.channel.close()
