"""TLS, the token, and the data roots."""

import os
import re
import socket
import ssl
import subprocess
from http.client import HTTPSConnection
from pathlib import Path

import pytest

from harness import Daemon, Trainctl, endless_job, state_of, tiny_job, until
from sample_data import write_idx, write_image_folder


def make_identity(folder, name):
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command += ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key


def test_both_ports_speak_tls_and_nothing_else(tmp_path):
    certificate, key = make_identity(tmp_path, "own")
    other, _ = make_identity(tmp_path, "other")
    with Daemon(tmp_path, "--tls-cert", certificate, "--tls-key", key) as daemon:
        assert daemon.ctl.jobs() == []
        assert daemon.ctl.json("list", "--address", daemon.grpc)["jobs"] == []

        remote = Trainctl(tmp_path, state=tmp_path / "elsewhere")
        env = {"TRAIND_ADDRESS": daemon.grpc, "TRAIND_TOKEN": (daemon.ctl.state / "token").read_text()}
        assert remote.json("list", "--tls-ca", certificate, env=env)["jobs"] == []
        assert "--tls-ca" in remote("list", env=env, status=3).stderr
        remote("list", "--tls-ca", other, env=env, status=3)
        remote("list", "--tls", env=env, status=3)
        assert "token" in remote.refusal("list", env=env | {"TRAIND_TOKEN": "wrong", "TRAIND_TLS_CA": str(certificate)})

        announcement = daemon.ctl.state / "daemon.json"
        pem = [path.read_text().replace("\n", "\\n") for path in (certificate, other)]
        announcement.write_text(announcement.read_text().replace(*pem))
        daemon.ctl("list", status=3)

        connection = HTTPSConnection(daemon.http, context=ssl.create_default_context(cafile=certificate))
        for path, text in (("/healthz", b"ok"), ("/metrics", b"traind_build_info")):
            connection.request("GET", path, headers={"Origin": "https://elsewhere.example"})
            response = connection.getresponse()
            assert text in response.read()
            assert not [name for name in response.headers if name.lower().startswith(("access-control", "set-cookie"))]
        connection.close()
        with pytest.raises(OSError, match=r"closed|reset"):
            daemon.get("/healthz")


def test_a_bad_certificate_or_key_is_named(tmp_path):
    certificate, key = make_identity(tmp_path, "own")
    _, other_key = make_identity(tmp_path, "other")
    for arguments, cause in (
        (["--tls-cert", certificate], "--tls-key"),
        (["--tls-cert", key, "--tls-key", key], "no certificate"),
        (["--tls-cert", certificate, "--tls-key", certificate], "no private key"),
        (["--tls-cert", certificate, "--tls-key", other_key], "is not the key of"),
    ):
        assert cause in Daemon(tmp_path).refusal(*arguments, status=2)


def test_workers_get_the_hubs_settings_and_nothing_gets_the_token(tmp_path):
    secret = {"TRAIND_TOKEN": "chosen-by-the-operator"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        settings = {"HF_TOKEN": "hub", "HF_ENDPOINT": url, "https_proxy": url, "SSL_CERT_FILE": "issuers.pem"}
        with Daemon(tmp_path, env=secret | settings | {"SPDLOG_LEVEL": "debug"}) as daemon:
            daemon.ctl.refusal("list", env={"TRAIND_TOKEN": "chosen-by-a-typist"})
            job_id = daemon.ctl("submit", endless_job(), env=secret).stdout.strip()
            until(lambda: daemon.ctl.json("status", job_id, env=secret)["step"])
            (worker,) = daemon.worker_pids()
            inherited = Path(f"/proc/{worker}/environ").read_text()
            assert {f"{name}={value}" for name, value in settings.items()} <= set(inherited.split("\0"))
            for text in (inherited, Path(f"/proc/{worker}/cmdline").read_text(), daemon.log(), daemon.get("/metrics")):
                assert "chosen-by" not in text


def test_paths_out_of_the_data_roots_and_fifos_are_refused(tmp_path):
    root = tmp_path / "root"
    root.mkdir()
    write_image_folder(tmp_path / "outside", 9)
    (root / "link").symlink_to(tmp_path / "outside")
    os.mkfifo(root / "pipe.safetensors")
    with Daemon(root) as daemon:
        ctl = daemon.ctl
        write_image_folder(root / "inside", 9)
        job_id = ctl.train(tiny_job(data={"train": "inside", "validation_fraction": 0}))["id"]
        for path in ("../outside", "link", str(tmp_path / "outside")):
            assert "data root" in ctl.refusal("submit", tiny_job(data={"train": path}))
            assert "data root" in ctl.refusal("evaluate", job_id, path)
        assert "pipe.safetensors" in ctl.refusal("submit", tiny_job(), "--set", "model.weights=pipe.safetensors")
        assert "neither a file nor a folder" in ctl.refusal("predict", job_id, "pipe.safetensors")


@pytest.mark.parametrize("start", ["/", "homes", "homes/ada", "link"])
def test_a_daemon_in_or_above_a_home_has_no_data_root_unasked(tmp_path, start):
    home = tmp_path / "homes/ada"
    job = tiny_job(data={"train": write_image_folder(home / "project/photos", 9)})
    (tmp_path / "link").symlink_to(home)
    with Daemon(tmp_path, env={"HOME": f"{tmp_path}/link/"}, started_in=tmp_path / start) as daemon:
        assert "name your data's folder with --data-root" in daemon.log()
        assert "outside the data roots (there are none)" in daemon.ctl.refusal("plan", job)
        daemon.ctl("plan", tiny_job())


def test_a_home_that_is_named_and_a_folder_in_it_are_data_roots(tmp_path):
    job = tiny_job(data={"train": write_image_folder(tmp_path / "project/photos", 9)})
    for start in (None, tmp_path / "project"):
        with Daemon(tmp_path, env={"HOME": str(tmp_path)}, started_in=start) as daemon:
            daemon.ctl("plan", job)


def test_a_private_daemon_in_a_home_reads_only_what_the_job_names(alone, tmp_path):
    write_idx(tmp_path / "made", 8)
    for file in (tmp_path / "made").iterdir():
        file.rename(tmp_path / file.name)
    (tmp_path / "diary.txt").touch()
    job = tiny_job(data={"format": "idx", "train": "set-images-idx3-ubyte.gz"})
    assert state_of(alone.json("run", job, env={"HOME": str(tmp_path)})) == "SUCCEEDED"
    roots = re.findall("jobs may read (.*)", (alone.state / "daemon.log").read_text())
    assert sorted(Path(root).name for root in roots if not root.endswith(".json")) == [
        "set-images-idx3-ubyte.gz",
        "set-labels-idx1-ubyte.gz",
    ]
