"""A real MLflow server on loopback, and W&B's offline mode. Both SDKs are in a Python of their own."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from urllib.parse import urlencode

from harness import ROOT, TIMEOUT, TOOLS, environment, until

PROGRAMS = TOOLS / "trackers/bin"
NOTHING_LEAVES = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "no_proxy": "*",
}


def tracker_environment(home, **variables):
    inherited = {name: value for name, value in environment().items() if not name.startswith(("MLFLOW_", "WANDB_"))}
    return inherited | NOTHING_LEAVES | {"HOME": str(home), "PYTHONPATH": str(ROOT / "client/python")} | variables


@contextmanager
def process_group(command, **options):
    """Kills the process and its children in the end."""
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Mlflow:
    name = "mlflow"

    def __init__(self, url):
        self.url = url
        self.variables = {"MLFLOW_TRACKING_URI": url}

    def call(self, route, body=None, **query):
        request = urllib.request.Request(
            f"{self.url}/api/2.0/mlflow/{route}?{urlencode(query)}",
            body and json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT) as reply:
            return json.load(reply)

    def runs(self, job_id):
        experiments = self.call("experiments/search", {"max_results": 100})["experiments"]
        ids = [experiment["experiment_id"] for experiment in experiments]
        found = self.call("runs/search", {"experiment_ids": ids, "filter": f"tags.`traind.job` LIKE '%{job_id}%'"})
        return found.get("runs", [])

    def points(self, job_id):
        return sorted(
            (point["key"], int(point["step"]), point["value"])
            for run in self.runs(job_id)
            for latest in run["data"].get("metrics", [])
            for point in self.call(
                "metrics/get-history", run_id=run["info"]["run_id"], metric_key=latest["key"], max_results=25_000
            )["metrics"]
        )

    def has_succeeded(self, job_id):
        (run,) = self.runs(job_id)
        return {"FINISHED": True, "FAILED": False, "KILLED": False}[run["info"]["status"]]

    def learning_rate(self, job_id):
        (run,) = self.runs(job_id)
        return next(float(param["value"]) for param in run["data"]["params"] if param["key"] == "optimizer.lr")


@contextmanager
def mlflow_server(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [PROGRAMS / "mlflow", "server", "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    variables = tracker_environment(folder, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    mlflow = Mlflow(f"http://127.0.0.1:{port}")
    with process_group(command, cwd=folder, env=variables) as server:

        def answers():
            assert server.poll() is None
            with suppress(OSError):
                return mlflow.call("experiments/search", {"max_results": 1})

        until(answers, interval=0.5)
        yield mlflow


class Wandb:
    """Reads the run files with W&B's own reader."""

    name = "wandb"

    def __init__(self, folder):
        self.folder = folder
        self.variables = {"WANDB_DIR": str(folder)}

    def records(self, job_id, kind):
        for file in self.folder.glob(f"wandb/offline-run-*{job_id}*/*.wandb"):
            command = [PROGRAMS / "wandb", "leet", "inspect", "--json", file]
            variables = tracker_environment(self.folder)  # The reader fails at the end of a file that is unfinished.
            printed = subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=False).stdout
            yield from (record[kind] for record in map(json.loads, printed.splitlines()) if record["type"] == kind)

    def points(self, job_id):
        rows = (record["item"] for record in self.records(job_id, "history"))
        return sorted((name, row["_step"], value) for row in rows for name, value in row.items() if name[0] != "_")

    def has_succeeded(self, job_id):
        (end,) = self.records(job_id, "exit")
        return end.get("exit_code", 0) == 0

    def learning_rate(self, job_id):
        (config,) = self.records(job_id, "config")
        return config["update"]["optimizer"]["lr"]
