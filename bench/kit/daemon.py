"""A daemon of the kit's own, with an empty cache, and the jobs that it trains."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from host import KIT, POLL_SECONDS, Command, Json, KitError, Runner, find_cuda_tool, traind_environment
from report import mib
from schedule import Context


@dataclass
class Trained:
    job: Json
    steps: list[Json]
    log: str
    new_warnings: list[str]  # The warnings that the job got while it ran.

    @property
    def losses(self) -> list[float]:
        return [step["loss"] for step in self.steps]


@dataclass
class Daemon:
    runner: Runner
    folder: Path  # Jobs may read it.

    def trainctl(self, *arguments: str | Path) -> Json:
        command: Command = [KIT / "bin/trainctl", "--state-dir", self.folder / "state", "--json", *arguments]
        with self.runner.start(command, traind_environment(), quiet=True) as program:
            # A job that has failed is a result, which says why.
            if (status := self.runner.wait(program)) != 0 and not program.output:
                raise KitError(f"trainctl {arguments[0]} ended with status {status}: {program.output_tail()}")
            result: Json = json.loads(program.output)
            return result

    def train(self, spec: Json) -> Trained:
        """Raises unless the job succeeds."""
        (path := self.folder / "job.json").write_text(json.dumps(spec))
        accepted = self.trainctl("submit", path)
        log_file = self.folder / "state/jobs" / accepted["id"] / "log"
        try:
            job = self.trainctl("wait", accepted["id"])
        finally:
            log = log_file.read_text(errors="replace") if log_file.exists() else ""
            self.runner.log.add(f"{json.dumps(spec)}\n{log}")
        if job["state"] != "JOB_STATE_SUCCEEDED":
            raise KitError(f"the job failed: {job['reason']}")
        new_warnings = [warning for warning in job["warnings"] if warning not in accepted["warnings"]]
        return Trained(job, self.trainctl("history", job["id"])["steps"], log, new_warnings)

    def weights_digest(self, trained: Trained) -> str:
        self.trainctl("export", trained.job["id"], "-o", path := self.folder / "weights.safetensors")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def start_daemon(context: Context, devices: str | None = None, in_background: bool = False) -> Iterator[Daemon]:
    """A daemon that is `in_background` takes only the CPU time that the others leave."""
    runner, env = context.runner, traind_environment()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        state = Path(name, "state")
        command: Command = [KIT / "bin/traind", "--state-dir", state, "--devices", devices or context.device]
        command += ["--data-root", KIT / "data", "--data-root", name, *context.gpu_flags]
        command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        if in_background:
            command, env = ["nice", *command], env | {"OMP_WAIT_POLICY": "passive"}
        with runner.start(command, env) as program:
            while not (state / "daemon.json").exists():
                if program.process.poll() is not None or not runner.seconds_left():
                    raise KitError(f"the daemon did not start: {program.output_tail() or 'out of time'}")
                time.sleep(POLL_SECONDS)
            yield Daemon(runner, Path(name))


def add_warnings(context: Context, name: str, trained: Trained) -> None:
    """A job that has fallen back on a slower way, or had to start again, succeeds and still shows a fault."""
    if context.on_gpu and (trained.new_warnings or trained.job["attempt"] > 1):
        detail = f"it ended in attempt {trained.job['attempt']}: {'; '.join(trained.new_warnings)}"
        context.report.add(f"{name}, warnings", False, detail)


@contextmanager
def watch_memory(context: Context) -> Iterator[list[int]]:
    """Fills the list, in the end, with what nvidia-smi saw in use beyond what was before. The GPU must be idle."""
    kind, _, index = context.device.partition(":")
    readings: list[int] = []
    if kind != "cuda" or context.disabled or not (smi := find_cuda_tool("nvidia-smi")):
        yield readings
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = visible.split(",")[int(index)] if visible else index
    query: Command = [smi, f"--id={gpu}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    idle = int(context.runner.run(query))
    with context.runner.start([*query, "--loop-ms=50"], quiet=True) as program:
        yield readings
        readings += [(int(word) - idle) << 20 for word in program.output.split()]


def train_alone(context: Context, name: str, spec: Json) -> Trained:
    """Trains in a new daemon, and reports the job's warnings and whether it kept to its plan."""
    with watch_memory(context) as readings, start_daemon(context) as daemon:
        trained = daemon.train(spec)
    add_warnings(context, name, trained)
    planned = int(trained.job["planned_bytes"])
    if readings:
        figures = {"smi_peak_bytes": (peak := max(readings)), "planned_bytes": planned}
        detail = f"{mib(peak)} in nvidia-smi, {mib(planned)} planned"
        context.report.add(f"{name}, memory", 0 < peak <= planned, detail, figures)
    else:
        context.report.add(f"{name}, memory", "skipped", f"nvidia-smi does not watch it; {mib(planned)} planned")
    return trained
