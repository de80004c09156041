"""Checks traind on this machine: its self-test, compute-sanitizer, a real job, and a benchmark beside PyTorch.

Run it with the Python that has PyTorch. It goes on past failures, and exits with 0 only if there were none.
"""

import argparse
import json
import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmark import WORKLOADS, benchmark
from host import KIT, Command, Stage, find_cuda_tool, first_gpu_or_cpu, train, traind_environment
from ranks import check_ranks
from report import Report

STAGES = ["selftest", "sanitizer", "job", "ranks", "benchmark"]
MODES = ["eager", "compiled"]
TOTAL_SECONDS = 525
CHECKS_SHARE, JOB_SHARE, RANKS_SHARE = 0.4, 0.13, 0.2  # Of the total. The benchmark has whatever is left.
ACCURACY_SLACK = 0.015  # Four standard errors of a score on 10,000 images.


def check_ops(report: Report, stages: dict[str, Stage], device: str) -> None:
    """Both, and all precisions, run side by side: nothing is timed, and each mostly waits for the kernel compiler."""
    selftest: Command = [KIT / "bin/traind-worker", "--selftest", device]
    commands = {"selftest": selftest} if "selftest" in stages else {}
    if "sanitizer" in stages:
        if device.startswith("cuda") and (sanitizer := find_cuda_tool("compute-sanitizer")):
            # Without the second option, every engine that cuDNN tries and turns down would count as an error.
            options = ["--error-exitcode=1", "--report-api-errors=no", "--destroy-on-device-error=kernel"]
            commands["sanitizer"] = [sanitizer, *options, *selftest, "--small", "--no-fork"]
        else:
            report.add("sanitizer", "skipped", "there is no compute-sanitizer for this device")

    precisions = ["fp32"] if device == "cpu" else ["fp32", "bf16", "fp16"]
    env = traind_environment() | {"OMP_WAIT_POLICY": "passive"}
    with ThreadPoolExecutor(2 * len(precisions)) as pool:
        runs = {
            f"{name}, {precision}": pool.submit(stages[name].run_apart, [*command, "--filter", precision], env)
            for name, command in commands.items()
            for precision in precisions
        }
    for name, run in runs.items():
        with report.going_on(name):
            report.add(name, True, run.result().lstrip("= "))


def check_job(report: Report, stage: Stage, seconds_each: float, device: str) -> None:
    """A GPU must reach in bf16 what this machine's CPU reaches in fp32. The CPU alone must learn in a few steps."""
    job = json.loads((KIT / "fashion-mnist.json").read_text())
    job["data"] |= {"train": "train-images-idx3-ubyte", "validation": "t10k-images-idx3-ubyte"}
    if device == "cpu":
        trained = train(stage.within(seconds_each), device, job | {"batch": 64, "max_steps": 50})
        least = 0.3  # Three times chance.
    else:
        trained = train(stage.within(seconds_each), device, job | {"precision": "bf16"})
        least = 0.8
        with report.going_on("job, on the CPU"):
            top1 = train(stage.within(seconds_each), "cpu", job).job["validation"]["top1"]
            report.add("job, on the CPU", top1 >= least, f"top-1 {top1:.4f} in fp32", {"top1": top1})
            least = max(least, top1 - ACCURACY_SLACK)
    top1 = trained.job["validation"]["top1"]
    detail = f"top-1 {top1:.4f} on Fashion-MNIST after {trained.job['step']} steps; it needs {least:.4f}"
    report.add("job", top1 >= least, detail, {"top1": top1})
    report.add_memory("job", trained)


def device_name(text: str) -> str:
    if not re.fullmatch(r"cpu|(cuda|hip):\d+", text):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda:N or hip:N, not {text!r}")
    return text


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=device_name, help="default: cuda:0 if there is one, else cpu with small sizes")
    parser.add_argument("--out", type=Path, default=Path("traind-report"), help="a folder; default: %(default)s")
    parser.add_argument("--seconds", type=int, default=TOTAL_SECONDS, help="for everything; default: %(default)s")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="default: all")
    parser.add_argument("--pytorch", nargs="+", choices=MODES, default=MODES, help="default: both")
    options = parser.parse_args()
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        for name in options.stages:
            (options.out / f"{name}.log").write_text("")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    return options


def main() -> int:
    start = time.monotonic()
    options = parse_options()
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # So that CUDA numbers the GPUs as nvidia-smi does.
    device = options.device or first_gpu_or_cpu()
    report = Report(options.out)
    stages = {name: Stage(options.out / f"{name}.log", start + options.seconds) for name in options.stages}
    print(f"Checking {device} for up to {options.seconds} s. Logs go to {options.out}.\n", flush=True)

    check_ops(report, {name: stage.within(options.seconds * CHECKS_SHARE) for name, stage in stages.items()}, device)
    if "job" in stages:
        with report.going_on("job"):
            check_job(report, stages["job"], options.seconds * JOB_SHARE, device)
    if "ranks" in stages:
        with report.going_on("ranks"):
            check_ranks(report, stages["ranks"].within(options.seconds * RANKS_SHARE), device)
    if "benchmark" in stages:
        benchmark(report, stages["benchmark"], device, options.models, options.pytorch)

    print(
        f"\n{report.count('ok')} ok, {report.count('FAILED')} failed and {report.count('skipped')} skipped "
        f"on {device} in {time.monotonic() - start:.0f} s"
    )
    return 1 if report.count("FAILED") else 0


if __name__ == "__main__":
    sys.exit(main())
