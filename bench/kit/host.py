"""The machine that the kit was unpacked on: its libraries, its GPU, and programs run against a deadline."""

import importlib.util
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

KIT = Path(__file__).resolve().parent
CUDA_HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))

Command = list[str | Path]
Environment = dict[str, str] | None
Json = dict[str, Any]


class StageError(Exception):
    """Fails one row of the report."""


def traind_environment() -> dict[str, str]:
    """The kit's libraries come first, then those in PyTorch's wheels, then a CUDA toolkit's."""
    nvidia = importlib.util.find_spec("nvidia")
    wheels = (nvidia and nvidia.submodule_search_locations) or []
    folders = [KIT / "lib", *(lib for root in wheels for lib in sorted(Path(root).glob("*/lib"))), CUDA_HOME / "lib64"]
    paths = [*map(str, folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TRAIND_")}
    return kept | {"LD_LIBRARY_PATH": ":".join(paths)}


def find_cuda_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=CUDA_HOME / "bin")


def first_gpu_or_cpu() -> str:
    smi = find_cuda_tool("nvidia-smi")
    return "cuda:0" if smi and subprocess.run([smi, "-L"], capture_output=True, timeout=30).returncode == 0 else "cpu"


@dataclass
class Stage:
    """Runs programs, adding what they print to `log`. None of them outlives its block or the deadline."""

    log: Path
    deadline: float  # Of time.monotonic().

    def within(self, seconds: float) -> "Stage":
        return Stage(self.log, min(self.deadline, time.monotonic() + seconds))

    def seconds_left(self) -> float:
        if (seconds := self.deadline - time.monotonic()) <= 0:
            raise StageError("out of time")
        return seconds

    def note(self, text: str) -> None:
        with self.log.open("a") as log:
            print(text, file=log)

    @contextmanager
    def start(
        self, command: Command, env: Environment = None, stdout: IO[str] | int | None = None
    ) -> Iterator[subprocess.Popen[str]]:
        self.seconds_left()
        self.note("$ " + shlex.join(map(str, command)))
        with self.log.open("a") as log:
            process = subprocess.Popen(
                command, env=env, stdout=stdout or log, stderr=log, text=True, start_new_session=True
            )
        with process:
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)

    def run(self, command: Command, env: Environment = None, capture: bool = False) -> str:
        """Returns its standard output if that is captured, else the last line that it printed."""
        with self.start(command, env, subprocess.PIPE if capture else None) as process:
            try:
                output, _ = process.communicate(timeout=self.seconds_left())
            except subprocess.TimeoutExpired:
                raise StageError(f"out of time after: {self.last_line()}") from None
        if process.returncode != 0:
            raise StageError(f"exit status {process.returncode}: {self.last_line()}")
        return output if capture else self.last_line()

    def run_apart(self, command: Command, env: dict[str, str]) -> str:
        """Like run(), for programs that run at the same time: the output joins the log in one piece at the end."""
        with tempfile.TemporaryDirectory() as folder:
            part = Stage(Path(folder, "log"), self.deadline)
            part.log.touch()
            try:
                return part.run(command, env | {"TMPDIR": folder})
            finally:
                self.note(part.log.read_text(errors="replace"))

    def last_line(self) -> str:
        return self.log.read_text(errors="replace").rstrip().rpartition("\n")[2]


class MemoryWatch:
    """Samples nvidia-smi. The GPU must have no other user."""

    def __init__(self, readings: Path) -> None:
        self._readings = readings

    def peak_bytes(self) -> int:
        """The most that was used, beyond the first reading."""
        mib = [int(word) for word in self._readings.read_text().split()]
        return (max(mib) - mib[0]) << 20


@contextmanager
def watch_memory(stage: Stage, device: str, folder: Path) -> Iterator[MemoryWatch | None]:
    """Gives None unless the device is NVIDIA's. Of several, it watches the first."""
    kind, _, index = device.split(",")[0].partition(":")
    if kind != "cuda" or not (smi := find_cuda_tool("nvidia-smi")):
        yield None
        return
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu = visible.split(",")[int(index)] if visible else index
    query: Command = [smi, f"--id={gpu}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    readings = folder / "memory-used"
    readings.write_text(stage.run(query, capture=True))
    with readings.open("a") as file, stage.start([*query, "--loop-ms=50"], stdout=file):
        yield MemoryWatch(readings)


@dataclass
class Trained:
    job: Json
    steps: list[Json]
    smi_peak_bytes: int | None


def train(stage: Stage, device: str, job: Json) -> Trained:
    """Runs the job in a daemon of its own. Raises unless it succeeds."""
    env = traind_environment()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        state, job_file = Path(name, "state"), Path(name, "job.json")
        job_file.write_text(json.dumps(job))
        daemon: Command = [KIT / "bin/traind", "--state-dir", state, "--data-root", KIT / "data", "--devices", device]
        daemon += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        trainctl: Command = [KIT / "bin/trainctl", "--state-dir", state]

        with watch_memory(stage, device, Path(name)) as memory, stage.start(daemon, env) as process:
            while not (state / "daemon.json").exists():
                if process.poll() is not None:
                    raise StageError(f"the daemon did not start: {stage.last_line()}")
                time.sleep(min(0.05, stage.seconds_left()))
            job_id = stage.run([*trainctl, "submit", job_file], env, capture=True).strip()
            try:
                ended = stage.run([*trainctl, "wait", job_id, "--json"], env, capture=True)
            finally:
                for log in state.glob("jobs/*/log"):
                    stage.note(log.read_text(errors="replace"))
            stage.note(ended)
            history = stage.run([*trainctl, "history", job_id, "--json"], env, capture=True)
            return Trained(json.loads(ended), json.loads(history)["steps"], memory.peak_bytes() if memory else None)
