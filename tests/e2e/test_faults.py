"""Disks that fail or fill, and damage to what is stored."""

import errno
import json
import mmap
import os
import re
import shutil
import signal
import sqlite3
import struct
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import traind
from harness import BIN, BUILD, Daemon, finish, light_job, mount_tmpfs, process_status, state_of, until, with_own_mounts

JOB = light_job(epochs=25)  # 100 steps
KILL = 0


def end_of(ctl, job_id):
    return ctl.losses(job_id), ctl.weights(job_id, "--checkpoint", "latest")


def folder_of(ctl, job_id):
    return Path(ctl.json("checkpoints", job_id)["checkpoints"][-1]["path"])


def flip_a_bit(path):
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as contents:
        contents[-100] ^= 1


class GatedDaemon(Daemon):
    """Can hold a worker back as it starts, so that a short job cannot end before the test is ready for it."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self._gate = folder / "gate"
        self._command[0] = shutil.copy(BIN / "traind", folder)
        wrapper = folder / "traind-worker"
        wrapper.write_text(f'#!/bin/sh\n[ -e "{self._gate}" ] && kill -STOP $$\nexec "{BIN}/traind-worker" "$@"\n')
        wrapper.chmod(0o700)

    def _await_held(self):
        return until(
            lambda: [pid for pid in self.worker_pids() if process_status(pid).get("State", "").startswith("T")]
        )[0]

    @contextmanager
    def holding(self, *command):
        """Runs trainctl, and holds the job's worker while the block runs. Gives the job's id."""
        self._gate.touch()
        with self.ctl.start(*command) as process:
            if command[0] == "submit":
                os.kill(self._await_held(), signal.SIGCONT)  # The one that plans.
            job_id = finish(process).stdout.split()[0]
        worker = self._await_held()
        self._gate.unlink()
        yield job_id
        os.kill(worker, signal.SIGCONT)

    def submit_and_pause(self, job):
        """Returns the job's id, and the early step at which it paused."""
        with ExitStack() as commands:
            with self.holding("submit", job) as job_id:
                pausing = commands.enter_context(self.ctl.start("pause", job_id, "--json"))
                until(lambda: self.ctl.json("status", job_id)["reason"])
            return job_id, json.loads(finish(pausing).stdout)["step"]


@pytest.fixture
def daemon(tmp_path):
    with GatedDaemon(tmp_path) as daemon:
        yield daemon


class FaultyDaemon(GatedDaemon):
    """Runs under tests/server/fault_injector.cpp."""

    PLAN = struct.Struct("4i64s")

    def __init__(self, folder):
        self._plan = folder / "fault-plan"
        self._plan.write_bytes(bytes(self.PLAN.size))
        injector = BUILD / "tests/lib/libfault_injector.so"
        super().__init__(folder, env={"LD_PRELOAD": str(injector), "FAULT_PLAN": str(self._plan)})

    def arm(self, victim, error=0, writes_per_file=0, trigger=b"/step-100"):
        with self._plan.open("r+b") as file:
            file.write(self.PLAN.pack(victim, error, writes_per_file, 0, trigger))

    def calls_seen(self):
        return self.PLAN.unpack(self._plan.read_bytes())[3]

    def settle(self, job_id):
        """Restarts the daemon if it was the one killed, and returns the job once it is neither queued nor running."""

        def stopped():
            if self.process.poll() is not None:
                self.start()
            with self.ctl.start("status", job_id, "--json", "--address", self.grpc) as status:
                reply = status.stdout.read()
            return reply and state_of(job := json.loads(reply)) not in ("QUEUED", "RUNNING") and job

        return until(stopped, interval=0.1)

    def survives(self, expected, *fault):
        """Fails one call of the second checkpoint. False if there was no such call."""
        job_id, first = self.submit_and_pause(JOB)
        self.arm(*fault)
        self.ctl("resume", job_id)
        job = self.settle(job_id)
        struck = self.calls_seen() >= fault[0]
        self.arm(0)
        assert self.ctl.checkpoint_steps(job["id"]) in ([first], [first, 100]), fault
        if state_of(job) != "SUCCEEDED":
            assert state_of(job) == ("PAUSED" if fault[1] == errno.ENOSPC else "FAILED") or "traind.db" in job["reason"]
            self.ctl("resume", job["id"])
            job = self.ctl.json("wait", job["id"])
        assert not [warning for warning in job["warnings"] if "damaged" in warning], fault
        assert end_of(self.ctl, job["id"]) == expected, fault
        assert sorted(os.listdir(folder_of(self.ctl, job["id"]).parent)) == [f"step-{first:08}", "step-00000100"]
        assert not list(self.ctl.state.glob("staging/*/*"))
        self.ctl("delete", job["id"])
        return struck


@pytest.fixture
def faulty(tmp_path):
    """The daemon, and what the job ends with when nothing fails."""
    with FaultyDaemon(tmp_path) as daemon:
        yield daemon, end_of(daemon.ctl, daemon.ctl.train(JOB)["id"])


def test_a_failed_write_of_a_checkpoint_loses_nothing(faulty):
    daemon, expected = faulty
    assert daemon.survives(expected, 2, errno.EIO, 2)


@pytest.mark.slow
@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC, KILL], ids=["EIO", "ENOSPC", "SIGKILL"])
def test_a_fault_at_each_write_sync_and_rename_of_a_checkpoint_loses_nothing(faulty, error):
    daemon, expected = faulty
    calls = next(victim for victim in count(1) if not daemon.survives(expected, victim, error, 2)) - 1
    print(f"{calls} calls failed in turn")
    assert calls >= 15  # Three files, two folders, a rename and two commits.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "undone", "done"),
    [
        ("submit", [], ["QUEUED"]),
        ("pause", ["QUEUED"], ["PAUSED"]),
        ("cancel", ["QUEUED"], ["CANCELLED"]),
        ("delete", ["PAUSED"], []),
    ],
)
def test_a_kill_at_each_write_of_a_command_leaves_it_undone_or_done(tmp_path, command, undone, done):
    for victim in count(1):
        (folder := tmp_path / str(victim)).mkdir()
        with FaultyDaemon(folder) as daemon:
            ctl, subject = daemon.ctl, light_job(epochs=10_000_000)
            if command != "submit":
                subject = ctl.await_step(ctl.submit(subject))["id"]
            if command == "delete":
                ctl("pause", subject)
            daemon.arm(victim, KILL, 2, b"/traind.db")
            with ctl.start(command, subject, "--address", daemon.grpc) as process:
                acknowledged = process.wait() == 0
        states = [state_of(job) for job in ctl.jobs()]  # From a private daemon, which recovers and trains nothing.
        assert states == done or (states == undone and not acknowledged), victim
        assert states or not list(ctl.state.glob("jobs/*/checkpoints/*"))
        if acknowledged:
            break
    assert victim > 2


def fill(path):
    with suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(1 << 20))
    assert shutil.disk_usage(path).free == 0


@with_own_mounts
def test_a_full_disk_pauses_the_job_until_there_is_room(tmp_path):
    state = tmp_path / "state"
    mount_tmpfs(state, "64m")
    with GatedDaemon(tmp_path) as daemon:
        ctl = daemon.ctl
        reference = ctl.train(JOB)["id"]
        expected = end_of(ctl, reference)
        spare = ctl.train(light_job(max_steps=1))["id"]
        job_id, saved = daemon.submit_and_pause(JOB)
        with daemon.holding("resume", job_id):
            fill(state / "filler")

        assert "the disk is full" in ctl.await_state(job_id, "PAUSED")["reason"]
        assert ctl.checkpoint_steps(job_id) == [saved]
        fill(state / "filler")
        assert end_of(ctl, reference) == expected
        assert len(ctl.jobs()) == 3
        ctl("delete", spare)
        (state / "filler").unlink()
        ctl("wait", job_id)
        assert end_of(ctl, job_id) == expected

        until((state / "reserve").exists)
        daemon.stop()
    fill(state / "filler")
    assert ctl("delete", job_id).stdout == f"{job_id} deleted\n"


@with_own_mounts
def test_a_daemon_starts_on_a_full_disk_again_and_again_and_can_delete(tmp_path):
    state = tmp_path / "state"
    mount_tmpfs(state, "48m")
    with Daemon(tmp_path) as daemon:
        job_ids = [daemon.ctl.train(light_job(max_steps=1))["id"] for _ in range(2)]
        for how in (signal.SIGTERM, signal.SIGTERM, signal.SIGKILL, signal.SIGTERM):
            fill(state / "filler")
            daemon.stop(how)
            fill(state / "filler")
            daemon.start()
            assert len(daemon.ctl.jobs()) == 2
        fill(state / "filler")
        daemon.ctl("delete", job_ids[0])
        daemon.stop()
    for command in (["list"], ["delete", job_ids[1]]):  # Each starts a daemon of its own.
        fill(state / "filler")
        daemon.ctl(*command)
    assert daemon.ctl.jobs() == []
    assert not list(state.glob("jobs/*"))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(daemon):
    ctl = daemon.ctl
    job = JOB | {"checkpoint": {"every_steps": 60}}
    expected = end_of(ctl, reference := ctl.train(job)["id"])
    before = ctl.weights(reference, "--checkpoint", 60)
    flip_a_bit(folder_of(ctl, reference) / "model.safetensors")
    assert "damaged checkpoint of step 100" in ctl("export", reference, "-o", "model.safetensors").stderr
    assert (ctl.folder / "model.safetensors").read_bytes() == before

    job_id, step = daemon.submit_and_pause(job)
    flip_a_bit(damaged := folder_of(ctl, job_id) / "optimizer.safetensors")
    ctl("resume", job_id)
    assert f"step {step} of job {job_id} is damaged" in ctl("wait", job_id, status=1).stderr, "it has no other"
    flip_a_bit(damaged)
    ctl("resume", job_id)
    ctl("wait", job_id)
    assert f"from the checkpoint of step {step}" in ctl("logs", job_id).stdout
    assert end_of(ctl, job_id) == expected


def test_python_tells_of_a_damaged_checkpoint(daemon):
    ctl, client = daemon.ctl, traind.Client(state_dir=daemon.ctl.state)
    job_id = ctl.submit(light_job(epochs=10_000_000, checkpoint={"every_steps": 5, "keep_last": 3}))
    ctl.await_step(job_id, 16)
    ctl("pause", job_id)
    flip_a_bit(folder_of(ctl, job_id) / "model.safetensors")
    with pytest.warns(UserWarning, match="damaged checkpoint"):
        client.export(job_id, ctl.folder / "model.safetensors")

    flip_a_bit(folder_of(ctl, job_id) / "optimizer.safetensors")
    paused = client.job(job_id)
    ctl.await_step(client.resume(job_id).id, paused.step + 1)
    client.cancel(job_id)
    with pytest.warns(UserWarning, match="optimizer.safetensors does not match"), pytest.raises(traind.JobFailed):
        client.wait(paused, progress=False)


@pytest.mark.parametrize("moved", ["checkpoints", "."])
def test_a_folder_that_is_away_for_a_while_costs_nothing(daemon, tmp_path, moved):
    ctl = daemon.ctl
    job_id, step = daemon.submit_and_pause(JOB)
    folder = ctl.state / "jobs" / job_id / moved
    folder.rename(tmp_path / "away")
    assert "out of reach" in ctl.refusal("export", job_id, "-o", "model.safetensors")
    ctl("resume", job_id)
    assert "out of reach" in ctl.await_state(job_id, "PAUSED")["reason"]
    daemon.stop()
    daemon.start()
    assert not folder.exists()

    (tmp_path / "away").rename(folder)
    assert ctl.json("wait", job_id)["warnings"] == []
    assert re.findall("starts on cpu(.*)", ctl("logs", job_id).stdout) == ["", f" from the checkpoint of step {step}"]
    assert ctl.checkpoint_steps(job_id) == [step, 100]


def test_a_running_job_waits_for_its_folder_and_ends_as_if_undisturbed(daemon, tmp_path):
    ctl = daemon.ctl
    job = JOB | {"checkpoint": {"every_steps": 20, "keep_last": 9}}
    expected = end_of(ctl, ctl.train(job)["id"])
    with daemon.holding("submit", job) as job_id:
        folder = ctl.state / "jobs" / job_id
        folder.rename(tmp_path / "away")
    until(lambda: "waiting to publish a checkpoint" in ctl.json("status", job_id)["reason"])
    (tmp_path / "away").rename(folder)
    assert ctl.json("wait", job_id)["warnings"] == []
    assert {20, 40, 60, 80, 100} <= set(ctl.checkpoint_steps(job_id))
    assert end_of(ctl, job_id) == expected


def test_a_job_goes_back_past_a_deleted_checkpoint_only_when_asked(daemon):
    ctl = daemon.ctl
    job_id = ctl.submit(light_job(epochs=10_000_000, checkpoint={"every_steps": 5, "keep_last": 2}))
    ctl.await_step(job_id, 11)
    ctl("pause", job_id)
    earlier, _ = steps = ctl.checkpoint_steps(job_id)
    shutil.rmtree(deleted := folder_of(ctl, job_id))
    ctl("resume", job_id)
    assert "make an empty folder in its place" in ctl.await_state(job_id, "PAUSED")["reason"]
    assert ctl.checkpoint_steps(job_id) == steps
    deleted.mkdir()
    ctl("resume", job_id)
    until(lambda: f"from the checkpoint of step {earlier}\n" in ctl("logs", job_id).stdout)


def test_a_stopped_worker_does_not_outlive_its_daemon(daemon):
    daemon.ctl.await_step(daemon.ctl.submit(light_job(epochs=10_000_000)))
    (worker,) = daemon.worker_pids()
    os.kill(worker, signal.SIGSTOP)
    daemon.stop(signal.SIGKILL)
    until(lambda: not process_status(worker))


def test_a_job_that_diverges_keeps_only_finite_checkpoints(ctl):
    job = JOB | {"optimizer": {"name": "sgd", "lr": 1e30}, "checkpoint": {"every_steps": 1, "keep_last": 100}}
    failed = ctl.json("run", job, status=1)
    step = int(re.search(r"not finite.* step (\d+)", failed["reason"])[1])
    assert ctl.checkpoint_steps(failed["id"]) == list(range(1, step)) != []
    for path in ctl.state.rglob("*.safetensors"):
        assert all(np.isfinite(tensor).all() for tensor in load_file(path).values())


def test_the_index_is_rebuilt_from_the_manifests(daemon):
    ctl = daemon.ctl
    job = JOB | {"labels": {"team": "a"}}
    finished = ctl.train(job)["id"]
    weights = ctl.weights(finished)
    unfinished, step = daemon.submit_and_pause(job)
    daemon.stop()
    database = ctl.state / "traind.db"

    database.unlink()
    daemon.start()
    assert "lacks 2 of the jobs" in daemon.log()
    daemon.stop()
    database.write_bytes(b"not a database" * 1000)
    assert "--rebuild-index" in daemon.refusal()

    daemon.start("--rebuild-index")
    found = ctl.json("list", "--label", "team=a")["jobs"]
    assert [(job["id"], state_of(job), job["step"], job["total_steps"]) for job in found] == [
        (unfinished, "PAUSED", step, 100),
        (finished, "SUCCEEDED", 100, 100),
    ]
    ctl("resume", unfinished)
    ctl("wait", unfinished)
    assert ctl.weights(unfinished) == ctl.weights(finished) == weights


def test_a_newer_database_is_refused_untouched(daemon):
    daemon.stop()
    database = daemon.ctl.state / "traind.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version = 99")
    before = database.read_bytes()
    for arguments in ([], ["--rebuild-index"]):
        assert "schema version 99" in daemon.refusal(*arguments)
    assert database.read_bytes() == before


def test_a_second_daemon_names_the_first(daemon):
    assert f"pid {daemon.process.pid}, at {daemon.grpc}" in daemon.refusal()
    assert daemon.ctl.jobs() == []
