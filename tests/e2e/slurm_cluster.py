"""A real Slurm of two nodes on loopback, in namespaces of its own, so that it meets nothing else on the machine."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial, wraps
from pathlib import Path

import pytest

from harness import ROOT, TIMEOUT, until

CONFIGURATION = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation={folder}/controller
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=2 RealMemory=2000
PartitionName=main Nodes=ALL Default=YES
"""


def cluster_with(settings):
    """with_own_cluster, with further lines for slurm.conf."""
    return partial(with_own_cluster, settings=settings)


def with_own_cluster(test, settings=""):
    """Runs the test again beside a new cluster. All their processes end with their namespace."""

    @wraps(test)
    def run(**fixtures):
        if os.environ.get("HAS_OWN_CLUSTER"):
            start_cluster(Path(os.environ["HAS_OWN_CLUSTER"]), settings)
            return test(**fixtures)
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if not shutil.which("slurmctld") or subprocess.run([*unshare, "true"], check=False).returncode != 0:
            pytest.skip("it takes Slurm, which scripts/test --slow installs, and root")
        node = os.environ["PYTEST_CURRENT_TEST"].removesuffix(" (call)")
        command = [*unshare, sys.executable, "-m", "pytest", "-q", "-m", "", "-p", "no:cacheprovider", node]
        with tempfile.TemporaryDirectory() as folder:  # Short enough for a socket's path.
            variables = {"HAS_OWN_CLUSTER": folder, "SLURM_CONF": f"{folder}/slurm.conf"}
            subprocess.run(command, cwd=ROOT, env=os.environ | variables, check=True, timeout=TIMEOUT)
        return None

    return run


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def start_cluster(folder, settings):
    def start(*command):
        with (folder / "log").open("a") as log:
            subprocess.Popen(command, stdout=log, stderr=log, cwd=folder)

    slurm("hostname", "localhost")
    slurm("ip", "link", "set", "lo", "up")
    slurm("ip", "addr", "add", "127.0.0.2/8", "dev", "lo")  # Without a second address, getaddrinfo finds none.
    (folder / "slurm.conf").write_text(f"{CONFIGURATION}{settings}\n".format(folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    until((folder / "munge.socket").exists)
    start("slurmctld", "-D")
    for node in ("n1", "n2"):
        start("slurmd", "-D", "-N", node)
    until(lambda: slurm("sinfo", "--noheader", "--partition=main", "--format=%D %T") == "2 idle", interval=0.2)


def queued_jobs():
    return slurm("squeue", "--noheader", "--format=%i").split()


def rank_pids():
    """By rank."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, KeyError):
            if (process / "exe").readlink().name == "traind-worker":
                variables = dict(entry.partition("=")[::2] for entry in (process / "environ").read_text().split("\0"))
                found[int(variables["SLURM_PROCID"])] = int(process.name)
    return found
