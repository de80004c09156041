"""The dashboards and alert rules, against a real Prometheus that scrapes a real job."""

import json
import math
import re
import runpy
import subprocess
import urllib.parse
import urllib.request

import pytest

from harness import ROOT, TIMEOUT, TOOLS, phased_job, tiny_job, until
from sample_data import write_image_folder, write_npy

DASHBOARDS = ROOT / "dashboards"


def test_the_dashboards_are_what_grafanas_sdk_builds():
    built = runpy.run_path(DASHBOARDS / "build_dashboards.py")["files"]()
    assert {path: path.read_text() for path in DASHBOARDS.glob("grafana/*")} == built


@pytest.mark.parametrize("command", ["test rules alerts_test.yml", "check config prometheus.yml"])
def test_promtool_passes(command):
    subprocess.run([TOOLS / "promtool", *command.split()], cwd=DASHBOARDS / "prometheus", check=True, timeout=TIMEOUT)


@pytest.fixture
def query(daemon, tmp_path):
    """Asks a Prometheus that has the shipped configuration, but for its target and its pace."""
    text = (DASHBOARDS / "prometheus/prometheus.yml").read_text()
    text = text.replace("traind:7071", daemon.http).replace("alerts.yml", str(DASHBOARDS / "prometheus/alerts.yml"))
    (tmp_path / "prometheus.yml").write_text(text.replace("scrape_interval: 5s", "scrape_interval: 250ms"))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", "--web.listen-address=127.0.0.1:0"]
    log = tmp_path / "prometheus.log"
    with log.open("w") as file, subprocess.Popen([TOOLS / "prometheus", *flags], cwd=tmp_path, stderr=file) as process:

        def ask(expression):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=TIMEOUT) as response:
                return [float(series["value"][1]) for series in json.load(response)["data"]["result"]]

        try:
            until(lambda: "Server is ready" in log.read_text() or process.poll() is not None)
            address = re.search(r'"Listening on" address=(\S+)', log.read_text())[1]
            yield ask
        finally:
            process.kill()


def test_every_query_has_data_from_a_real_job(daemon, query):
    ctl = daemon.ctl
    data = {"format": "npy", "train": write_npy(ctl.folder / "a", 16), "validation": write_npy(ctl.folder / "b", 4)}
    until(lambda: query("up == 1"))
    ctl.train(tiny_job(data={"train": write_image_folder(ctl.folder / "photos", 8)}))  # For the cache's hit rate.
    job_id = ctl.submit(phased_job([{"epochs": 1}, {"epochs": 100_000, "batch": 2}], data=data))

    def is_under_way():
        ctl("status", job_id)  # Calls, for the panels that count them.
        return query("traind_phase == 2 and traind_validation_loss and on () rate(traind_rpc_requests_total[10m]) > 0")

    until(is_under_way, interval=0.1)

    values = {"$instance": re.escape(daemon.http).replace("\\", "\\\\"), "$job_id": job_id}
    values |= {"$__rate_interval": "10m", "$__range": "1h"}
    expressions = []
    for path in DASHBOARDS.glob("grafana/*.json"):
        board = json.loads(path.read_text())
        expressions += [target["expr"] for panel in board["panels"] for target in panel["targets"]]
        expressions += [annotation["expr"] for annotation in board["annotations"]["list"]]
        for variable in board["templating"]["list"]:
            if variable["type"] == "query":
                series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
                expressions.append(f"count by ({label}) ({series}) unless vector(0)")  # Unless it lacks the label.
    assert len(expressions) > 30
    for expression in expressions:
        result = query(re.sub(r"\$[a-z_]+", lambda name: values[name[0]], expression))
        assert result, expression
        assert all(map(math.isfinite, result)), expression

    served = set(re.findall(r"^# TYPE (\w+)", daemon.get("/metrics"), re.M))
    served.add("traind_device_library_up")  # Only a GPU has it; tests/server/gpu_faults_test.cpp checks it.
    assert set(re.findall(r"traind_\w+", (DASHBOARDS / "prometheus/alerts.yml").read_text())) <= served
    assert served <= set(re.findall(r"traind_\w+", (ROOT / "docs/metrics.md").read_text()))
