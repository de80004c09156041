"""traind-worker --selftest."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BIN, ROOT, environment, finish

EMULATOR = {"TRAIND_GPU_MODULES": str(ROOT / "build/tests/lib")}


def start(*arguments, **variables):
    command = [BIN / "traind-worker", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment(**variables), text=True, **pipes)


def selftest(*arguments, status=0, **variables):
    return finish(start("--selftest", *arguments, **variables), status)


def rows(output):
    """Each check's verdict and detail, by its name."""
    found = re.findall(r"^(ok|skipped|FAILED) +(.*?) +[\d.]+ s *(.*)$", output, re.MULTILINE)
    return {name: (verdict, detail) for verdict, name, detail in found}


def test_the_cpu_passes_and_leaves_no_files(tmp_path):
    output = selftest("cpu", "--small", TMPDIR=str(tmp_path)).stdout
    checks = rows(output)
    assert {"fp32 op conv 3x3", "fp32 op attention, packed", "fp32 train resnet18"} <= set(checks)
    assert f"{len(checks)} passed, 0 failed" in output
    assert not list(tmp_path.iterdir())


def test_every_models_check_is_steady_enough_for_the_cpu_to_pass():
    assert "5 passed, 0 failed" in selftest("cpu", "--filter", "train").stdout


@pytest.mark.parametrize("options", [[], ["--small", "--no-fork"]])
def test_a_gpu_is_checked_in_every_precision(options):
    output = selftest("emulated:0", "--filter", "matmul, one row", *options, **EMULATOR).stdout
    names = ["libraries", *(f"{precision} op matmul, one row" for precision in ("fp32", "bf16", "fp16"))]
    lacking = ("skipped", "traind has no kernel on this device's matrix instructions for it")
    matrix = {f"{precision} matrix matmul, one row": lacking for precision in ("bf16", "fp16")}
    assert rows(output) == dict.fromkeys(names, ("ok", "")) | matrix


@pytest.mark.slow
def test_training_on_a_gpu_replays_exactly_and_tracks_the_cpu():
    output = selftest(
        "emulated:0", "--filter", "bf16 replay", "bf16 exchange", "bf16 train resnet18", **EMULATOR
    ).stdout
    assert "4 passed, 0 failed" in output


@pytest.mark.parametrize(
    ("how", "options", "detail"),
    [(signal.SIGKILL, [], "killed by SIGKILL"), (signal.SIGSTOP, ["--timeout", "5"], "no answer in 5 s")],
)
def test_it_goes_on_after_a_crash_or_a_hang(how, options, detail):
    # The signal lands long before the last check, which is the slowest.
    with start("--selftest", "cpu", "--small", *options) as process:
        assert process.stdout.readline().startswith("traind ")
        assert process.stdout.readline().startswith("ok ")
        child = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
        os.kill(int(child), how)
        checks = list(rows(process.stdout.read()).values())
    assert process.returncode == 1
    position = next(index for index, (verdict, _) in enumerate(checks) if verdict == "FAILED")
    assert detail in checks[position][1]
    assert checks[position + 1][0] == "ok"


def test_a_missing_device_is_explained():
    result = selftest("absent:0", status=1)
    assert result.stdout == ""
    assert "cannot open absent:0: the absent back end was not built" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CUDA 0"], "is not a device's name"),
        (["cpu", "--filter", "conv", "--filter", "cnov"], 'contains "cnov"'),
        (["cpu", "--timeout", "0"], "--timeout"),
    ],
)
def test_bad_usage_is_refused(arguments, message):
    assert message in selftest(*arguments, status=2).stderr


def test_help_names_the_options():
    assert "--selftest DEVICE" in finish(start("--help")).stdout
