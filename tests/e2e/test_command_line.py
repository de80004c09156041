"""What trainctl does before it reaches a daemon, and how it finds one."""

import json
import re
import socket

import pytest

from harness import Daemon, Trainctl, tiny_job

COMMANDS = ["submit", "run", "plan", "list", "status", "wait", "logs", "history", "cancel", "checkpoints", "export"]
COMMANDS += ["devices", "pause", "resume", "delete", "evaluate", "predict", "profile"]


@pytest.fixture
def closed_address():
    """A port of our own that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


def test_every_command_has_help_with_an_example(alone):
    overview = alone("--help").stdout
    for command in COMMANDS:
        assert re.search(rf"^  {command} ", overview, re.MULTILINE)
        assert f"Examples:\n  trainctl {command}" in alone(command, "--help").stdout


def test_version(alone):
    assert re.fullmatch(r"trainctl \d+\.\d+\.\d+\n", alone("--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "a command is required"),
        (["stauts", "x"], 'did you mean "status"'),
        (["status"], "ID is required"),
        (["list", "--frobnicate"], "--frobnicate"),
        (["list", "--label", "team"], "KEY=VALUE"),
        (["list", "--address", "nowhere"], "HOST:PORT"),
        (["export", "x"], "--output is required"),
        (["run", "absent.json"], "absent.json: cannot read it: No such file"),
        (["run", "."], "Is a directory"),
        (["run", "/dev/zero"], "1 MiB"),
        (["run", tiny_job(optimiser={})], 'unknown field "optimiser"; did you mean "optimizer"'),
        (["run", tiny_job(), "--set", "lr=1"], '--set lr=1: unknown field "lr"; did you mean "optimizer.lr"'),
        (["run", tiny_job(), "-o", "absent/model.safetensors"], "there is no folder"),
        (["run", tiny_job(), "-o", "."], "not a regular file"),
        (["delete"], "give jobs' ids, or else"),
        (["delete", "x", "--label", "a=b"], "give jobs' ids, or else"),
        (["delete", "--state", "done"], "give queued, running"),
        (["predict", "x"], "PATH is required"),
        (["profile", "x", "--trace", "absent/trace.json"], "there is no folder"),
    ],
)
def test_bad_usage_is_refused_before_a_daemon_starts(alone, arguments, cause):
    assert cause in alone.refusal(*arguments)
    assert not alone.state.exists()


def test_submit_needs_a_daemon(alone):
    message = alone("submit", tiny_job(), status=3).stderr
    assert f"traind --state-dir {alone.state}" in message
    assert "trainctl run" in message


def test_a_named_address_is_not_replaced_by_a_private_daemon(alone, closed_address):
    assert closed_address in alone("list", "--address", closed_address, status=3).stderr
    assert closed_address in alone("wait", "x", env={"TRAIND_ADDRESS": closed_address}, status=3).stderr
    assert not alone.state.exists()


def test_the_flag_beats_the_variable_and_no_proxy_is_used(daemon, closed_address):
    proxies = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], f"http://{closed_address}")
    env = proxies | {"no_proxy": "", "no_grpc_proxy": "", "TRAIND_ADDRESS": closed_address}
    assert daemon.ctl.json("--address", daemon.grpc, "list", env=env)["jobs"] == []


def test_json_may_stand_anywhere(ctl):
    for arguments in (["--json", "list"], ["list", "--json"], ["--json", "list", "--json"]):
        assert json.loads(ctl(*arguments).stdout) == {"jobs": [], "next_page_token": ""}


def test_calls_need_the_token(daemon, tmp_path):
    token_file = daemon.ctl.state / "token"
    assert token_file.stat().st_mode & 0o777 == 0o600
    stranger = Trainctl(tmp_path, state=tmp_path / "elsewhere")
    assert "needs a token" in stranger.refusal("--address", daemon.grpc, "list")
    assert "refused the token" in daemon.ctl.refusal("submit", tiny_job(), env={"TRAIND_TOKEN": "wrong"})
    assert stranger.json("--address", daemon.grpc, "list", env={"TRAIND_TOKEN": token_file.read_text()})["jobs"] == []


def test_a_token_from_the_environment(tmp_path):
    env = {"TRAIND_TOKEN": "chosen-by-the-operator"}
    with Daemon(tmp_path, env=env) as daemon:
        assert daemon.ctl.json("list", env=env)["jobs"] == []
        assert "token" in daemon.ctl.refusal("list")
