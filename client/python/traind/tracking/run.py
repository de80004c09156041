"""What all trackers get: a job's history as one row for each step."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from ..messages import Job, JobState, StepRecord, Validation
from ..replies import History

DEFAULT_PROJECT = "traind"


@dataclass
class Row:
    """One step's points, under the names of TensorBoard's tags. Its time leaves out the job's pauses."""

    step: int
    unix_seconds: float
    training: dict[str, float]
    validation: dict[str, float]


class Run(Protocol):
    """A job's run in a tracker."""

    location: str
    last_step: int  # The latest step that it holds, or -1.

    def configure(self, job: Job) -> None: ...

    def add(self, rows: Iterable[Row]) -> None:
        """Leaves out the points that the run already has."""

    def close(self, ended: Job | None) -> None:
        """`ended` is None if the run does not have all of the job."""


def key_of(job: Job) -> str:
    """Tells a job from one of the same id on another daemon."""
    assert job.create_time
    return f"traind-{job.id}-{job.create_time.timestamp():.0f}"


def name_of(job: Job) -> str:
    return str(job.spec.get("name") or job.id)


def rows_of(job: Job, history: History) -> Iterator[Row]:
    """Leaves out a running job's latest step, whose validation may be yet to come."""
    start = job.start_time or job.create_time
    assert start
    unsettled = history.steps[-1].step if history.steps and job.state == JobState.RUNNING else None
    records: Iterable[StepRecord | Validation] = heapq.merge(history.steps, history.validations, key=attrgetter("step"))
    elapsed = 0.0
    for step, group in groupby(records, attrgetter("step")):
        if step == unsettled:
            return
        training, validation = {}, {}
        for record in group:
            if isinstance(record, StepRecord):
                elapsed = record.elapsed_seconds
                training = _training_points(record)
            else:
                validation = {f"validation/{name}": value for name, value in record.scores.items()}
                validation["validation/loss"] = record.loss
        if training or job.state != JobState.RUNNING:  # A validation can be read a moment before its step.
            yield Row(step, start.timestamp() + elapsed, training, validation)


def _training_points(record: StepRecord) -> dict[str, float]:
    points = {"train/loss": record.loss, "train/lr": record.lr}
    if record.cached_bytes:  # Early releases recorded no memory.
        points |= {"memory/allocated_bytes": record.allocated_bytes, "memory/cached_bytes": record.cached_bytes}
    return points
