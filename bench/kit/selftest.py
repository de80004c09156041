"""traind's self-test, plain and under compute-sanitizer."""

import re
from concurrent.futures import ThreadPoolExecutor

from host import KIT, Command, KitError, find_cuda_tool, last_line, traind_environment
from report import Row
from schedule import Context
from workloads import Scale

# Without the second, every engine that cuDNN tries and turns down would count as an error.
SANITIZER_OPTIONS = ["--error-exitcode=1", "--report-api-errors=no", "--destroy-on-device-error=kernel"]
FAILED_CHECK = re.compile(r"^FAILED +(.+?) +[\d.]+ s", re.M)
CHECKS_NAMED = 3  # The most failed checks to name. A second try runs only these.


def run_checks(context: Context, name: str, command: Command) -> Row:
    with context.runner.start(command, traind_environment() | {"OMP_WAIT_POLICY": "passive"}) as program:
        try:
            passed, detail = context.runner.wait(program) == 0, last_line(program.output) or program.output_tail()
        except KitError as error:
            passed, detail = False, str(error)
        output = program.output
    if "Device not supported" in output:
        return Row(name, "skipped", "compute-sanitizer does not support this device")
    failed = FAILED_CHECK.findall(output)[:CHECKS_NAMED]
    detail = "; ".join([detail.lstrip("= "), *failed])
    return Row(name, "ok" if passed else "FAILED", detail, {"failed": failed})


def run_selftests(scale: Scale, context: Context) -> None:
    """All run side by side: nothing is timed, and each mostly waits for the kernel compiler."""
    selftest: Command = [KIT / "bin/traind-worker", "--selftest", context.device, *context.gpu_flags]
    # A check that hangs must leave time for those after it.
    tools: dict[str, Command] = {"selftest": [*selftest, f"--timeout={int(context.runner.seconds_left() / 2) + 1}"]}
    if context.device.startswith("cuda") and (sanitizer := find_cuda_tool("compute-sanitizer")):
        tools["sanitizer"] = [sanitizer, *SANITIZER_OPTIONS, *selftest, "--small", "--no-fork"]
    else:
        context.report.add("sanitizer", "skipped", "there is no compute-sanitizer for this device")

    filters = {
        Scale.FULL: {"fp32": ["fp32"], "bf16": ["bf16", "all-reduce"], "fp16": ["fp16"]},
        Scale.SMALL: {"fp32": ["fp32"]},
        Scale.TINY: {"bf16": ["bf16 op matmul", "bf16 op conv, norm", "all-reduce"]},
    }[scale]
    runs = {f"{tool}, {name}": (tools[tool], checks) for tool in tools for name, checks in filters.items()}
    if context.failed_before and (first := context.failed_before[0]).name in runs:
        command, checks = runs[first.name]
        runs = {first.name: (command, first.figures["failed"] or checks)}

    with ThreadPoolExecutor(len(runs)) as pool:
        futures = [
            pool.submit(run_checks, context, name, [*command, "--filter", *checks])
            for name, (command, checks) in runs.items()
        ]
    for row in (future.result() for future in futures):
        context.report.add(row.name, row.verdict, row.detail, row.figures)
