"""Webhooks, against receivers on this machine."""

import json
import queue
import re
import signal
import ssl
import subprocess
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import TIMEOUT, Daemon, light_job, until

SECRET = "T0/B0/hunter2"
DIRECT = {"no_proxy": "*"}


@dataclass
class Post:
    path: str
    headers: dict
    body: dict
    time: float


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.replies.pop(0) if self.server.replies else (200, {})
        self.server.posts.put(Post(self.path, dict(self.headers), body, time.time()))
        if reply == "never":
            self.server.closing.wait()
            return
        self.send_response(reply[0])
        for name, value in reply[1].items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(self.path.encode())  # As error pages do.

    def log_message(self, *_):
        pass


class Receiver(ThreadingHTTPServer):
    """It gives `replies` in turn, and then 200. Its port refuses connections until it is opened."""

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), Handler, bind_and_activate=False)
        self.socket.bind(self.server_address)
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}/{SECRET}"
        self.replies, self.posts, self.closing = list(replies), queue.Queue(), threading.Event()
        self.thread = threading.Thread(target=self.serve_forever, args=(0.01,))

    def open(self):
        self.server_activate()
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        if self.thread.is_alive():
            self.shutdown()
        self.server_close()

    def next(self):
        return self.posts.get(timeout=TIMEOUT)


def daemon_with(folder, env=DIRECT, **receivers):
    return Daemon(folder, *(f"--webhook={name}={one.url}" for name, one in receivers.items()), env=env)


def await_count(daemon, webhook, result, count=1):
    pattern = rf'traind_webhook_deliveries_total{{result="{result}",webhook="{webhook}"}} (\d+)'
    until(lambda: int(re.search(pattern, daemon.get("/metrics"))[1]) >= count)


def assert_url_is_nowhere(daemon):
    files = [path for path in daemon.ctl.state.rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert SECRET not in daemon.log() + daemon.get("/metrics")


def test_an_ended_job_is_posted_with_a_text_that_can_neither_ping_nor_link(tmp_path):
    name = '<!channel> @here <https://a.example|b> & www.c.example "\\\né'
    with Receiver().open() as team:
        listed = tmp_path / "webhooks"
        listed.write_bytes(f'\ufeff# Chat\r\n\r\nteam = "{team.url}"  # Ours\r\n'.encode())
        with Daemon(tmp_path, "--webhook-file", listed, env=DIRECT) as daemon:
            ctl = daemon.ctl
            assert 'no webhook "tema"; this daemon has team' in ctl.refusal("submit", light_job(notify=["tema"]))
            assert SECRET not in ctl.refusal("submit", light_job(notify=[team.url]))
            job_id = ctl.submit(light_job(name=name, epochs=100_000, notify=["team"]))
            ctl.await_step(job_id)
            for pid in [daemon.process.pid, *daemon.worker_pids()]:
                assert all(SECRET.encode() not in Path(f"/proc/{pid}/{f}").read_bytes() for f in ("cmdline", "environ"))
            ctl("cancel", job_id)
            post = team.next()
            assert (post.path, post.headers["Content-Type"]) == (f"/{SECRET}", "application/json")
            assert (post.body["id"], post.body["state"]) == (job_id, "JOB_STATE_CANCELLED")
            assert post.body["spec"]["name"] == name
            text = post.body["text"]
            assert not re.search(r"[<>\n]|@\w|://|\w\.[a-z]", text)
            shown = '&lt;!channel&gt; @here &lt;https://a.example|b&gt; &amp; www.c.example "\\ é'
            assert text.replace("\u200b", "").startswith(f"Job {job_id} ({shown}) of admin was cancelled at step ")

            data = {"format": "synthetic", "samples": 16, "validation_fraction": 0.25}
            job = ctl.train(light_job(data=data, notify=["team"]))
            post = team.next()
            assert re.fullmatch(
                r"Job \w+ of admin succeeded at step 3 of 3, with a best dice of [\d.e-]+", post.body["text"]
            )
            assert post.body["best_validation"]["scores"] == job["best_validation"]["scores"]
            await_count(daemon, "team", "delivered", 2)
            assert team.posts.empty()
            assert_url_is_nowhere(daemon)


@pytest.mark.parametrize("outage", [0, pytest.param(60, marks=pytest.mark.slow)])
def test_a_receiver_that_is_down_across_a_restart_gets_its_message(tmp_path, outage):
    with Receiver() as team, daemon_with(tmp_path, team=team) as daemon:
        job_id = daemon.ctl.train(light_job(notify=["team"]))["id"]
        await_count(daemon, "team", "failed")
        daemon.ctl("delete", job_id)
        time.sleep(outage / 2)
        daemon.stop(signal.SIGKILL)
        daemon.ctl.jobs()  # A private daemon has no webhooks, and must keep the message.
        daemon.start()
        await_count(daemon, "team", "failed")
        assert 'traind_webhook_pending{webhook="team"} 1' in daemon.get("/metrics")
        time.sleep(outage / 2)
        assert team.open().next().body["id"] == job_id
        until(lambda: 'traind_webhook_pending{webhook="team"} 0' in daemon.get("/metrics"))
        assert team.posts.empty()
        assert_url_is_nowhere(daemon)


def test_retries_keep_their_id_and_respect_retry_after_across_a_restart(tmp_path):
    with Receiver((500, {}), (429, {"Retry-After": "2"})).open() as team, daemon_with(tmp_path, team=team) as daemon:
        daemon.ctl.train(light_job(notify=["team"]))
        await_count(daemon, "team", "failed", 2)
        assert daemon.stop() == 0
        daemon.start()
        first, second, third = (team.next() for _ in range(3))
        assert second.time - first.time >= 0.5
        assert third.time - second.time >= 2
        assert first.body == second.body == third.body
        assert first.body["delivery_id"] == first.headers["Idempotency-Key"] == third.headers["Idempotency-Key"]


def test_a_refusal_or_a_redirect_ends_in_a_warning(tmp_path):
    with (
        Receiver().open() as elsewhere,
        Receiver((307, {"Location": elsewhere.url})).open() as moved,
        Receiver((404, {})).open() as gone,
        daemon_with(tmp_path, moved=moved, gone=gone) as daemon,
    ):
        job_id = daemon.ctl.train(light_job(notify=["moved", "gone"]))["id"]

        def warnings():
            found = [one for one in daemon.ctl.json("status", job_id)["warnings"] if "webhook" in one]
            return len(found) == 2 and sorted(found)

        assert until(warnings) == [
            "gave up telling the webhook gone of its end: HTTP status 404",
            "gave up telling the webhook moved of its end: HTTP status 307, and redirects are not followed",
        ]
        assert moved.next().body["delivery_id"] != gone.next().body["delivery_id"]
        assert all(receiver.posts.empty() for receiver in (elsewhere, moved, gone))
        assert_url_is_nowhere(daemon)


def test_a_slow_receiver_delays_no_job_no_other_webhook_and_no_shutdown(tmp_path):
    with Receiver("never").open() as slow, Receiver().open() as quick:  # noqa: SIM117
        with daemon_with(tmp_path, quick=quick, slow=slow) as daemon:
            ids = [daemon.ctl.train(light_job(notify=["slow", "quick"]))["id"] for _ in range(2)]
            assert [quick.next().body["id"] for _ in ids] == ids
            held = slow.next()
            assert daemon.stop() == 0
            assert "webhook slow:" not in daemon.log(), "something waited for the request to time out"
            assert slow.posts.empty()
            daemon.start()
            assert slow.next().body == held.body
            assert slow.next().body["id"] == ids[1]


def test_https_needs_a_certificate_that_the_daemon_trusts(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=receiver -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Receiver() as team:
        team.socket, team.url = context.wrap_socket(team.socket, server_side=True), team.url.replace("http", "https")
        with daemon_with(tmp_path, team=team.open()) as daemon:
            job_id = daemon.ctl.train(light_job(notify=["team"]))["id"]
            until(lambda: re.search("webhook team: .*certificate", daemon.log()))
            assert team.posts.empty()
        with daemon_with(tmp_path, DIRECT | {"SSL_CERT_FILE": str(certificate)}, team=team):
            assert team.next().body["id"] == job_id


def test_a_bad_definition_is_refused_without_showing_its_url(tmp_path):
    url = f"http://127.0.0.1:1/{SECRET}"
    (tmp_path / "bad").write_text(f"team={url}\n{url}?a=b\n")
    (tmp_path / "wide").write_text(f"team={url}\n", encoding="utf-16")
    for arguments, words in [
        (["--webhook", f"{url}?token=x"], "write NAME=URL"),
        (["--webhook", "team", url], "write NAME=URL"),
        (["--webhook", f"team=file:///{SECRET}"], "must start with https://"),
        (["--webhook", f"team={url} x"], "is not valid"),
        (["--webhook", f"team={url}", "--webhook", f"team={url}"], "two webhooks called team"),
        ([f"--webook=team={url}"], "--webook"),
        (["--webhook-file", f"team={url}"], "give a file's path"),
        (["--webhook-file", tmp_path / "bad"], "line 2 of"),
        (["--webhook-file", tmp_path / "wide"], "UTF-16"),
        (["--webhook-file", tmp_path / "absent"], "No such file"),
    ]:
        message = Daemon(tmp_path).refusal(*arguments, status=2)
        assert words in message
        assert SECRET not in message
