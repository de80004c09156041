"""Real cgroups, of version 1 or 2, under the test's own."""

import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from harness import until


class Cgroup:
    def __init__(self, folder):
        self.folder = folder

    def limit_memory(self, limit):
        self._write({"memory.limit_in_bytes": limit, "memory.max": limit})

    def limit_cores(self, cores):
        quota = round(cores * 100_000)
        self._write({"cpu.cfs_quota_us": quota, "cpu.max": f"{quota} 100000"})

    def _write(self, choices):
        name = next((name for name in choices if (self.folder / name).exists()), None)
        if not name:
            pytest.skip("the controller is not delegated")
        (self.folder / name).write_text(str(choices[name]))

    def join(self):
        """For Popen's preexec_fn."""
        (self.folder / "cgroup.procs").write_text("0")


@contextmanager
def new_cgroup(controller, parent=None):
    lines = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {name: path.lstrip("/") for _, controllers, path in lines for name in controllers.split(",")}
    hierarchy = controller if controller in paths else ""
    folder = (
        parent.folder if parent else Path("/sys/fs/cgroup", hierarchy, paths[hierarchy])
    ) / f"traind-{uuid.uuid4()}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        yield Cgroup(folder)
    finally:
        until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()
