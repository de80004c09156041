"""Each command against a running daemon."""

import json
import os
import pty
import re
import signal
import socket
import termios
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import pytest
from safetensors.numpy import load

import traind
from harness import endless_job, finish, phased_job, press_ctrl_c, state_of, tiny_job, until


def test_submit_prints_only_the_id_and_wait_one_document_for_each_job(ctl):
    printed = ctl("submit", "--set", "optimizer.lr=0.002", tiny_job(), "--set", "labels.try=1").stdout
    assert re.fullmatch(r"\S+\n", printed)
    ids = [printed.strip(), ctl.json("submit", tiny_job())["id"]]
    jobs = [json.loads(line) for line in ctl("wait", *ids, "--json").stdout.splitlines()]
    assert [(job["id"], state_of(job), job["step"]) for job in jobs] == [(id_, "SUCCEEDED", 4) for id_ in ids]
    assert jobs[0]["spec"]["optimizer"]["lr"] == 0.002
    assert jobs[0]["spec"]["labels"] == {"try": "1"}


def test_a_failed_job_exits_1_with_the_reason(ctl):
    result = ctl("submit", tiny_job(optimizer={"name": "sgd", "lr": 1e30}), "--wait", "--json", status=1)
    job = json.loads(result.stdout)
    assert state_of(job) == "FAILED"
    assert re.search(r"step \d", job["reason"])
    assert job["reason"] in result.stderr


def test_status(trained):
    ctl, job = trained
    assert ctl.json("status", job["id"]) == job
    assert (job["step"], job["total_steps"], job["skipped_samples"], job["validation"]["samples"]) == (8, 8, 0, 7)
    assert job["spec"]["schedule"]["name"] == "cosine"
    text = ctl("status", job["id"]).stdout
    assert re.search(r"^state +succeeded$", text, re.MULTILINE)
    assert re.search(rf"^validation +top1 {job['validation']['top1']:.4f} ", text, re.MULTILINE)


def test_history(trained):
    ctl, job = trained
    history = ctl.json("history", job["id"])
    assert [step["step"] for step in history["steps"]] == list(range(1, 9))
    assert [validation["step"] for validation in history["validations"]] == [4, 8]
    rows = ctl("history", job["id"]).stdout.splitlines()[1:]
    assert [row.split()[1] for row in rows] == [f"{step['loss']:.4f}" for step in history["steps"]]
    assert "top1" in rows[3]


def test_logs(trained):
    ctl, job = trained
    text = ctl("logs", job["id"]).stdout
    assert text.endswith("\n")
    assert ctl("logs", job["id"], "-f").stdout == text
    assert ctl.json("logs", job["id"]) == {"id": job["id"], "text": text}


def test_checkpoints_and_export(trained):
    ctl, job = trained
    latest = ctl.json("checkpoints", job["id"])["checkpoints"][-1]
    assert latest["step"] == 8
    assert latest["path"] in ctl("checkpoints", job["id"]).stdout
    exported = ctl.weights(job["id"], "--checkpoint", "latest")
    assert exported == (Path(latest["path"]) / "model.safetensors").read_bytes()
    assert load(exported)["fc.weight"].shape == (3, 512)
    assert ctl.json("export", job["id"], "-o", "a.safetensors", "--checkpoint", 8)["bytes"] == str(len(exported))


def test_a_failed_export_leaves_the_old_file(trained, tmp_path):
    ctl, job = trained
    target = tmp_path / "model.safetensors"
    target.write_text("old")
    assert "7" in ctl.refusal("export", job["id"], "-o", target, "--checkpoint", 7)
    assert target.read_text() == "old"
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("name", ["x.pt", "x.PTH", "pytorch_model.bin", "x.ckpt", "x.npz", "x.h5", "x.safetensors.gz"])
def test_weights_never_get_the_name_of_another_format(trained, tmp_path, name):
    ctl, job = trained
    assert "name a .safetensors or .onnx file" in ctl.refusal("export", job["id"], "-o", tmp_path / name)
    assert "name a .safetensors or .onnx file" in ctl.refusal("run", tiny_job(), "-o", tmp_path / name)
    with pytest.raises(ValueError, match="safetensors or ONNX"):
        traind.Client(state_dir=ctl.state).export(job["id"], tmp_path / name)
    assert list(tmp_path.iterdir()) == []
    assert len(ctl.jobs()) == 1


@pytest.mark.parametrize("name", ["weights", "resnet18.a1_in1k"])
def test_a_name_that_promises_no_format_gets_safetensors(trained, tmp_path, name):
    ctl, job = trained
    ctl("export", job["id"], "-o", tmp_path / name)
    assert (tmp_path / name).read_bytes() == ctl.weights(job["id"])
    assert traind.Client(state_dir=ctl.state).export(job["id"], tmp_path / name).read_bytes() == ctl.weights(job["id"])


@pytest.mark.parametrize("command", ["status", "wait", "logs", "history", "cancel", "checkpoints"])
def test_an_unknown_id_is_refused(trained, command):
    assert "nosuchjob" in trained[0].refusal(command, "nosuchjob")


def test_a_job_comes_from_a_standard_input_that_has_no_name(ctl):
    ours, theirs = socket.socketpair()  # As Node.js gives one to its children.
    with ours:
        ours.sendall(json.dumps(tiny_job(name="piped")).encode())
    with theirs, ctl.start("plan", "-", "--json", stdin=theirs) as process:
        assert json.loads(finish(process).stdout)["spec"]["name"] == "piped"


def test_plan_trains_nothing(ctl):
    job = phased_job([{"epochs": 1, "size": 16}, {"epochs": 2, "size": 64, "batch": 16}])
    plan = ctl.json("plan", "-", stdin=json.dumps(job))
    small, large = (int(phase["peak_bytes"]) for phase in plan["phases"])
    assert small < large == int(plan["peak_bytes"])
    assert plan["total_steps"] == 6
    assert re.search(r"^2 .* 64x64 +16 ", ctl("plan", job).stdout, re.MULTILINE)
    assert ctl.jobs() == []


def test_the_queue_runs_by_priority_then_age(ctl):
    blocker = ctl.submit(endless_job(preemptible=False))
    running = ctl.await_step(blocker)
    (device,) = ctl.json("devices")["devices"]
    assert (device["job_ids"], device["reserved_bytes"]) == ([blocker], running["planned_bytes"])
    assert blocker in ctl("devices").stdout

    low, first, dropped, second = (ctl.submit(tiny_job(priority=priority, max_steps=1)) for priority in (0, 5, 9, 5))
    assert ctl.json("status", low)["reason"]
    assert (
        ctl("cancel", dropped, "nosuchjob", blocker, status=2).stdout == f"{dropped} cancelled\n{blocker} cancelled\n"
    )
    ctl("wait", low, blocker, first, second, status=1)
    starts = {job["id"]: datetime.fromisoformat(job["start_time"]) for job in ctl.jobs() if "start_time" in job}
    assert sorted(starts, key=starts.get) == [blocker, first, second, low]
    assert ctl.json("devices")["devices"][0]["reserved_bytes"] == "0"


def test_list_filters_by_label_and_keeps_control_codes_off_the_terminal(ctl):
    name = "a\x1b[2J\x9b'; --<b>"
    odd = ctl.submit(endless_job(name=name, labels={"team": "a", "note": "x=\x07"}))
    plain = ctl.submit(tiny_job(labels={"team": "b"}))
    assert [job["id"] for job in ctl.jobs()] == [plain, odd]
    (found,) = ctl.json("list", "--label", "team=a", "--label", "note=x=\x07")["jobs"]
    assert found["spec"]["name"] == name
    assert r"a\x1b[2J" in ctl("list").stdout
    for arguments in (["list"], ["list", "--json"], ["status", odd], ["logs", odd]):
        assert ctl(*arguments).stdout.replace("\n", "").isprintable()
    assert "\x1b" not in ctl.refusal("status", name)


def test_logs_follow_until_the_job_ends(ctl):
    job_id = ctl.submit(endless_job())
    with ctl.start("logs", job_id, "-f", bufsize=1) as follower:
        text = follower.stdout.readline()
        ctl.await_step(job_id)
        assert follower.poll() is None
        ctl("cancel", job_id)
        assert text + follower.stdout.read() == ctl("logs", job_id).stdout
        finish(follower)


def test_ctrl_c_in_wait_only_detaches(ctl):
    job_id = ctl.submit(endless_job())
    with ctl.start("wait", job_id) as waiter:
        assert any(line.startswith("step ") for line in waiter.stderr)
        press_ctrl_c(waiter)
        assert "detached" in finish(waiter, -signal.SIGINT).stderr
    assert state_of(ctl.json("status", job_id)) == "RUNNING"


def test_the_progress_bar_fits_the_terminal(ctl):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 90))
    shown = bytearray()

    def read_screen():
        shown.extend(os.read(screen, 4096))
        return shown

    with ctl.start("run", endless_job(), stderr=terminal, env={"TERM": "xterm"}) as runner:
        os.close(terminal)
        until(lambda: re.search(rb"\[\.+\] \d+/400000  loss \S+  \S+ left  \S+ samples/s  \S+ MiB", read_screen()))
        press_ctrl_c(runner)
        with suppress(OSError):  # Reading fails once the program has closed the terminal.
            while read_screen():
                pass
        assert "cancelled" in finish(runner, 1).stdout
    os.close(screen)
    assert max(len(bar) for bar in re.findall(rb"\x1b\[K(\[[^\r]*)", shown)) < 90
