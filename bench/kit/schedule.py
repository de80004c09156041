"""Runs a command's steps within its time, and looks for the cause of the first that fails."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from host import NotRunError, Runner
from report import Report, Row

FEATURES = {"cuda": ["graphs", "cudnn-attention", "cudnn", "cublaslt", "matrix"], "hip": ["graphs", "matrix"]}


@dataclass(frozen=True)
class Context:
    """What a step works with."""

    runner: Runner
    report: Report
    device: str
    disabled: str | None = None  # Set only on a second try, which shares the GPU with the others.
    failed_before: Sequence[Row] = ()  # On a second try, the first one's failures.

    @property
    def on_gpu(self) -> bool:
        return not self.device.startswith("cpu")

    @property
    def gpu_flags(self) -> list[str]:
        return ["--gpu-disable", self.disabled] if self.disabled else []


@dataclass(frozen=True)
class Step:
    name: str
    seconds: int  # Its share of the time.
    run: Callable[[Context], None]
    retried: bool = True  # Whether a feature of traind's could be why it fails.


def run_step(step: Step, context: Context) -> list[Row]:
    """Returns its failures."""
    before = len(context.report.rows)
    context.runner.log.add(f"\n===== {step.name}" + (f", without {context.disabled}" if context.disabled else ""))
    with context.report.going_on(step.name):
        if not context.runner.seconds_left():
            raise NotRunError("no time was left")
        step.run(context)
    return [row for row in context.report.rows[before:] if row.verdict == "FAILED"]


def run_steps(steps: list[Step], context: Context, spare: float) -> tuple[Step, list[Row]] | None:
    """Returns the first failure that is worth another try, for which it keeps `spare` seconds.

    The time is shared out beforehand, so no step can take a later one's. What a step leaves goes to the next.
    Steps that are never retried come last, and get the spare time if nothing has failed.
    """
    end = time.monotonic()
    stretch = (context.runner.seconds_left() - spare) / max(sum(step.seconds for step in steps), 1)
    first_failure = None
    for step in steps:
        end += step.seconds * stretch
        runner = context.runner.until(end if step.retried or first_failure else end + spare)
        failures = run_step(step, replace(context, runner=runner))
        if failures and step.retried and not first_failure:
            first_failure = step, failures
    return first_failure


def name_culprit(step: Step, failures: list[Row], context: Context) -> None:
    """Tries the step again once for each feature, all at the same time, with that feature off."""
    name = f"culprit of {step.name}"
    if not (features := FEATURES.get(context.device.partition(":")[0])):
        return context.report.add(name, "skipped", "a CPU has no feature to turn off")

    def outcome(feature: str) -> str:
        report = Report()
        run_step(step, replace(context, report=report, disabled=feature, failed_before=failures))
        problems = [row for row in report.rows if row.verdict in ("FAILED", "not run")]
        return f"{problems[0].name}: {problems[0].detail}" if problems else "passes"

    with ThreadPoolExecutor(len(features)) as pool:
        outcomes = dict(zip(features, pool.map(outcome, features), strict=True))
    cures = [feature for feature in features if outcomes[feature] == "passes"]
    if cures == features:
        detail = "it passes whichever feature is off, so the failure may not repeat"
    elif cures:
        detail = "it passes with " + " or ".join(f"--gpu-disable {feature}" for feature in cures)
    elif not context.runner.seconds_left():
        return context.report.add(name, "not run", "the second tries ran out of time", outcomes)
    else:
        detail = f"it also fails with each of these off: {', '.join(features)}"
    context.report.add(name, "ok", detail, outcomes)
