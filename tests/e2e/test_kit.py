"""scripts/gpu-kit's archive, unpacked in an empty folder and run with a bare environment."""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from harness import ROOT, TIMEOUT, until

pytestmark = pytest.mark.slow

PEER_PYTHON = os.environ.get("TRAIND_PEER_PYTHON")
HOST_LIBRARIES = r"(ld-linux.*|libc|libm|libdl|librt|libpthread|libresolv|libstdc\+\+|libgcc_s)\.so.*"


@pytest.fixture(scope="module")
def kit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a host")
    subprocess.run([ROOT / "scripts/gpu-kit", "-o", "kit.tar.xz"], cwd=folder, check=True)
    assert (folder / "kit.tar.xz").stat().st_size < 40 << 20
    subprocess.run(["tar", "-xf", "kit.tar.xz"], cwd=folder, check=True)
    return folder / "traind-kit"


def run_kit(kit, out, *arguments, status=0, python=sys.executable, **variables):
    """The report's rows, by name."""
    command = [python, kit / "run.py", "--out", out, "--seconds", str(4 * TIMEOUT), *arguments]
    result = subprocess.run(command, env={"PATH": "/usr/bin:/bin"} | variables, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    assert (out / "summary.txt").read_text() in result.stdout
    return {row["name"]: row for row in json.loads((out / "report.json").read_text())}


def verdicts(rows):
    return {name: row["verdict"] for name, row in rows.items()}


def test_it_runs_on_the_cpu_with_its_own_libraries(kit, tmp_path):
    trace = {"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")}
    rows = run_kit(kit, tmp_path / "report", "--device", "cpu", "--stages", "selftest", "sanitizer", "job", **trace)
    assert verdicts(rows) == {"selftest, fp32": "ok", "sanitizer": "skipped", "job": "ok", "job, memory": "skipped"}

    programs = set()
    for text in (path.read_text() for path in tmp_path.glob("loader.*")):
        program = re.search(r"initialize program: (.*)", text)
        if program and "traind" in program[1] and Path(program[1]).name.startswith("train"):
            programs.add(Path(program[1]))
            for library in map(Path, re.findall(r"calling init: (.*)", text)):
                assert library.parent == kit / "lib" or re.fullmatch(HOST_LIBRARIES, library.name)
    assert programs == set((kit / "bin").iterdir())


@pytest.mark.skipif(not PEER_PYTHON, reason="needs a Python with PyTorch in $TRAIND_PEER_PYTHON")
def test_the_benchmark_gives_ratios(kit, tmp_path):
    rows = run_kit(kit, tmp_path, "--device", "cpu", "--stages", "benchmark", "--pytorch", "eager", python=PEER_PYTHON)
    ours, theirs, ratios = (rows[f"resnet50, {name}"]["figures"] for name in ("traind", "PyTorch eager", "ratios"))
    assert ratios["speed_ratio"] == ours["samples_per_second"] / theirs["samples_per_second"]
    assert ratios["memory_ratio"] == ours["peak_bytes"] / theirs["peak_bytes"]


def test_it_goes_on_past_failures(kit, tmp_path):
    rows = run_kit(kit, tmp_path, "--device", "hip:999", "--models", "resnet50", status=1)
    assert verdicts(rows) == {
        **{f"selftest, {precision}": "FAILED" for precision in ("fp32", "bf16", "fp16")},
        "sanitizer": "skipped",
        "job": "FAILED",
        "ranks": "skipped",
        "resnet50, traind": "FAILED",
    }
    assert "cannot open hip:999" in rows["selftest, bf16"]["detail"]


def test_it_keeps_to_its_time(kit, tmp_path):
    rows = run_kit(kit, tmp_path, "--device", "cpu", "--seconds", "0", "--stages", "selftest", "job", status=1)
    assert [row["detail"] for row in rows.values()] == ["out of time"] * 2


def test_a_cuda_host_uses_the_wheels_and_its_tools(kit, tmp_path):
    """Stand-ins for NVIDIA's tools, and a wheel whose library is broken so that the loader names it."""
    library = tmp_path / "site/nvidia/cudnn/lib/libcudnn.so.9"
    library.parent.mkdir(parents=True)
    library.touch()
    (tmp_path / "bin").mkdir()
    for name, line in (("nvidia-smi", "GPU 0"), ("compute-sanitizer", "========= ERROR SUMMARY: 0 errors")):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\necho '{line}'\n")
        (tmp_path / "bin" / name).chmod(0o755)
    variables = {"CUDA_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path / "site")}
    rows = run_kit(kit, tmp_path / "report", "--stages", "selftest", "sanitizer", status=1, **variables)
    assert f"cannot open cuda:0: the cuda back end cannot be loaded: {library}" in rows["selftest, fp32"]["detail"]
    assert rows["sanitizer, bf16"]["detail"] == "ERROR SUMMARY: 0 errors"


def test_the_memory_watch_finds_the_peak_above_idle(kit, tmp_path, monkeypatch):
    smi = tmp_path / "nvidia-smi"
    smi.write_text('#!/bin/sh\ncase "$*" in --id=5*loop*) printf "900\\n2500\\n700\\n";; --id=5*) echo 500;; esac\n')
    smi.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    monkeypatch.syspath_prepend(kit)
    host = importlib.import_module("host")
    with host.watch_memory(host.Stage(tmp_path / "log", time.monotonic() + TIMEOUT), "cuda:1", tmp_path) as watch:
        assert until(watch.peak_bytes) == 2000 << 20
