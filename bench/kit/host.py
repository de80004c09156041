"""The machine that the kit was unpacked on: its libraries and tools, and programs run against a deadline."""

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

KIT = Path(__file__).resolve().parent
CUDA_HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
POLL_SECONDS = 0.05
MOST_LOG_CHARACTERS = 200_000  # Of one entry, so that a log stays small enough to send.

Command = list[str | Path]
Environment = dict[str, str]
Json = dict[str, Any]


class KitError(Exception):
    """Fails one row of the report."""


class NotRunError(Exception):
    """Leaves one row of the report without a verdict."""


def traind_environment() -> Environment:
    """The kit's libraries come first, then those on LD_LIBRARY_PATH, in PyTorch's wheels and in the vendors' SDKs."""
    nvidia = importlib.util.find_spec("nvidia")
    wheels = [lib for root in (nvidia and nvidia.submodule_search_locations) or [] for lib in Path(root).glob("*/lib")]
    if not any((lib / "libcudart.so.13").exists() for lib in wheels):
        wheels = []  # CUDA 12's cuDNN and NCCL have the names of the right ones.
    rocm = Path(os.environ.get("ROCM_PATH", "/opt/rocm"))
    folders = [KIT / "lib", os.environ.get("LD_LIBRARY_PATH"), *sorted(wheels), CUDA_HOME / "lib64", rocm / "lib"]
    kept = {name: value for name, value in os.environ.items() if not name.startswith("TRAIND_")}
    return kept | {"LD_LIBRARY_PATH": ":".join(str(folder) for folder in folders if folder)}


def find_cuda_tool(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=CUDA_HOME / "bin")


def last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


class Log:
    """Threads may share it: each entry is written in one piece."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()
        path.write_text("")

    def add(self, text: str) -> None:
        if len(text) > MOST_LOG_CHARACTERS:
            half = MOST_LOG_CHARACTERS // 2
            text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
        with self._lock, self._path.open("a") as file:
            print(text.rstrip(), file=file)


@dataclass
class Program:
    process: subprocess.Popen[bytes]
    folder: Path

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    @property
    def errors(self) -> str:
        return (self.folder / "errors").read_text(errors="replace")

    def output_tail(self) -> str:
        return last_line(self.errors or self.output)


@dataclass(frozen=True)
class Runner:
    """Runs programs, and logs what they print. None of them outlives its block, the deadline, or `stopped`."""

    log: Log
    deadline: float  # Of time.monotonic().
    stopped: threading.Event = field(default_factory=threading.Event)

    def until(self, deadline: float) -> "Runner":
        return replace(self, deadline=min(self.deadline, deadline))

    def seconds_left(self) -> float:
        return 0 if self.stopped.is_set() else max(self.deadline - time.monotonic(), 0)

    @contextmanager
    def start(self, command: Command, env: Environment | None = None, quiet: bool = False) -> Iterator[Program]:
        """`quiet` keeps its standard output out of the log. Its temporary files go when it does."""
        if not self.seconds_left():
            raise KitError("out of time")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
            folder = Path(name)
            env = dict(env or os.environ, TMPDIR=name)
            with (folder / "output").open("w") as output, (folder / "errors").open("w") as errors:
                process = subprocess.Popen(
                    command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, process_group=0
                )
            program, start = Program(process, folder), time.monotonic()
            try:
                yield program
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                heading = f"$ {shlex.join(map(str, command))}  # {time.monotonic() - start:.1f} s\n"
                self.log.add(heading + ("" if quiet else program.output) + program.errors)

    def wait(self, program: Program) -> int:
        while (status := program.process.poll()) is None:
            if not self.seconds_left():
                raise KitError(f"out of time after: {program.output_tail()}")
            time.sleep(POLL_SECONDS)
        return status

    def run(self, command: Command, env: Environment | None = None, quiet: bool = False) -> str:
        """Returns its standard output. Raises unless it succeeds."""
        with self.start(command, env, quiet) as program:
            if (status := self.wait(program)) != 0:
                raise KitError(f"exit status {status}: {program.output_tail()}")
            return program.output
