"""Runs the built programs as a user would."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("TRAIND_BUILD", "build")
BIN = BUILD / "bin"
TOOLS = ROOT / "build/tools"
SHARED = ROOT.parent / "shared"
TIMEOUT = 600  # Only ends a hang: no test depends on speed.


def keep_off_real_stores():
    """A daemon of a test reaches only the store that the test gives it, and has only its keys."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_", "CLOUDSDK_"))]:
        del os.environ[name]
    # These endpoints are refused before any request.
    endpoints = ["AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE"]
    os.environ.update(dict.fromkeys(endpoints, "none://"))
    os.environ.update(dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG"], os.devnull))


keep_off_real_stores()


def environment(**variables):
    """Daemons use the CPU unless a test asks otherwise, whatever the machine has."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TRAIND_")}
    return inherited | {"TRAIND_DEVICES": "cpu"} | variables


def until(probe, interval=0.02):
    """Returns the first true value of probe()."""
    deadline = time.monotonic() + TIMEOUT
    while not (value := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(interval)
    return value


def tiny_job(**fields):
    """Four quick steps."""
    return {
        "model": {"name": "resnet18", "num_classes": 3},
        "data": {"format": "synthetic", "samples": 16},
        "size": 8,
        "batch": 4,
        "epochs": 1,
        "optimizer": {"name": "sgd", "lr": 0.001},
    } | fields


def light_job(**fields):
    """Like tiny_job, with a checkpoint of a few kilobytes: for tests in which the model does not matter."""
    return tiny_job(model={"name": "unet3d", "filters": [2, 4], "num_classes": 2, "in_channels": 1}) | fields


def phased_job(phases, **fields):
    job = tiny_job(phases=phases, **fields)
    del job["epochs"], job["size"]
    return job


def endless_job(**fields):
    return tiny_job(epochs=100_000, optimizer={"name": "sgd", "lr": 1e-6}, **fields)


def state_of(job):
    return job["state"].removeprefix("JOB_STATE_")


def figures_of(validation):
    """A validation's numbers in one flat dict, which pytest.approx can compare."""
    return {key: validation[key] for key in ("step", "epoch", "samples", "loss")} | validation["scores"]


class Trainctl:
    """trainctl with a state directory of its own, run in `folder`. A dict among its arguments becomes a job file."""

    def __init__(self, folder, state=None):
        self.folder = folder
        self.state = state or folder / "state"

    def _argument(self, argument):
        if not isinstance(argument, dict):
            return str(argument)
        with tempfile.NamedTemporaryFile("w", dir=self.folder, suffix=".json", delete=False) as file:
            json.dump(argument, file)
        return file.name

    @contextmanager
    def start(self, *arguments, env=None, under=(), **options):
        command = [*under, BIN / "trainctl", "--state-dir", self.state, *map(self._argument, arguments)]
        options = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE) | options
        with subprocess.Popen(
            command, cwd=self.folder, env=environment(**env or {}), text=True, start_new_session=True, **options
        ) as process:
            try:
                yield process
            finally:
                process.kill()

    def __call__(self, *arguments, status=0, env=None, stdin=None):
        with self.start(*arguments, env=env) as process:
            return finish(process, status, stdin)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def refusal(self, *arguments, **options):
        result = self(*arguments, status=2, **options)
        assert result.stdout == ""
        return result.stderr

    def submit(self, job):
        return self("submit", job).stdout.strip()

    def train(self, job, *arguments):
        return self.json("run", job, *arguments)

    def jobs(self):
        return self.json("list")["jobs"]

    def await_step(self, job_id, step=1):
        def reached():
            job = self.json("status", job_id)
            assert state_of(job) in ("QUEUED", "RUNNING"), job
            return job["step"] >= step and job

        return until(reached)

    def pause_after(self, job_id, steps):
        """Lets it take at least so many more steps."""
        self.await_step(job_id, self.json("status", job_id)["step"] + steps)
        return self.json("pause", job_id)

    def await_state(self, job_id, state):
        def reached():
            job = self.json("status", job_id)
            assert state_of(job) in (state, "QUEUED", "RUNNING"), job
            return state_of(job) == state and job

        return until(reached)

    def checkpoint_steps(self, job_id):
        return [checkpoint["step"] for checkpoint in self.json("checkpoints", job_id)["checkpoints"]]

    def losses(self, job_id):
        return [(step["step"], step["loss"]) for step in self.json("history", job_id)["steps"]]

    def weights(self, job_id, *arguments):
        """The exported file's bytes."""
        path = self.folder / "exported.safetensors"
        self("export", job_id, "-o", path, *arguments)
        return path.read_bytes()


def finish(process, status=0, stdin=None):
    stdout, stderr = process.communicate(stdin, timeout=TIMEOUT)
    assert process.returncode == status, f"{process.args}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def with_own_mounts(test):
    """Runs the test again in a mount namespace, where it may mount what it likes and leaves nothing behind."""

    @wraps(test)
    def run(**fixtures):
        if os.environ.get("HAS_OWN_MOUNTS"):
            return test(**fixtures)
        unshare = ["unshare", "--map-root-user", "--mount"]
        if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode != 0:
            pytest.skip("this user may not make a mount namespace")
        node = f"{test.__code__.co_filename}::{test.__name__}"
        command = [*unshare, sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", node]
        subprocess.run(command, env=os.environ | {"HAS_OWN_MOUNTS": "1"}, check=True, timeout=TIMEOUT)
        return None

    return run


def mount_tmpfs(folder, size):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


class Daemon:
    """traind on ports that the system chooses, with `folder` as its data root. `ctl` is its client.

    With `started_in`, it runs in that folder and is given no data root.
    """

    def __init__(self, folder, *arguments, env=None, started_in=None):
        self.ctl = Trainctl(folder)
        self._started_in = started_in
        roots = [] if started_in else ["--data-root", folder]
        self._command = [BIN / "traind", "--state-dir", self.ctl.state, *roots, *arguments]
        self._command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        self._env = environment(**env or {})
        self._log = folder / "daemon.stderr"

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)

    def refusal(self, *arguments, status=1):
        """What another daemon with these further arguments says as it refuses to start."""
        command = [*self._command, *arguments]
        with subprocess.Popen(command, env=self._env, stderr=subprocess.PIPE, text=True) as process:
            try:
                return finish(process, status).stderr
            finally:
                process.kill()

    def start(self, *arguments):
        with self._log.open("a") as log:
            self.process = subprocess.Popen(
                [*self._command, *arguments], cwd=self._started_in, env=self._env, stderr=log
            )
        announcement = until(self._announcement)
        self.grpc, self.http = announcement["grpc"], announcement["http"]

    def _announcement(self):
        assert self.process.poll() is None, self.log()
        with suppress(FileNotFoundError):
            announcement = json.loads((self.ctl.state / "daemon.json").read_text())
            return announcement["pid"] == self.process.pid and announcement

    def log(self):
        return self._log.read_text()

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(TIMEOUT)

    def get(self, path):
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with without_proxy.open(f"http://{self.http}{path}", timeout=TIMEOUT) as response:
            return response.read().decode()

    def worker_pids(self):
        statuses = {int(path.name): process_status(path.name) for path in Path("/proc").glob("[0-9]*")}
        return [pid for pid, status in statuses.items() if status.get("PPid") == str(self.process.pid)]


def process_status(pid):
    """/proc/PID/status; empty once the process has ended."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    status = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return {} if status["State"].startswith("Z") else status
