import json
import os
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param, RunTag

from ..messages import Job, JobState
from .run import DEFAULT_PROJECT, Row, key_of, name_of

JOB_TAG = "traind.job"
STEP_TAG = "traind.step"
VALIDATED_TAG = "traind.validated_step"
STATUSES = {JobState.SUCCEEDED: "FINISHED", JobState.FAILED: "FAILED", JobState.CANCELLED: "KILLED"}

# The SDK splits a batch of over 1,000 entries, which would part the points from their tags.
BATCH_POINTS = 800
MAX_NAME_LENGTH = 250
MAX_VALUE_LENGTH = 6000


class MlflowRun:
    """Each batch of points carries tags that say how far the run has come, so nothing is kept on this machine."""

    def __init__(self, job: Job, project: str | None) -> None:
        self._client = MlflowClient()
        experiment = self._find_experiment(project)
        found = self._client.search_runs([experiment], f"tags.`{JOB_TAG}` = '{key_of(job)}'", max_results=1)
        if found:
            run = found[0]
        else:
            start = _milliseconds(job.start_time or job.create_time)
            run = self._client.create_run(experiment, start, {JOB_TAG: key_of(job)}, name_of(job))
        self._id: str = run.info.run_id
        self._known_params = set(run.data.params)
        self._validated_step = int(run.data.tags.get(VALIDATED_TAG, -1))
        self.last_step = int(run.data.tags.get(STEP_TAG, -1))
        self.location = f"runs:/{self._id}"
        self._client.update_run(self._id, status="RUNNING")

    def configure(self, job: Job) -> None:
        params = {_name(path): text[:MAX_VALUE_LENGTH] for path, text in _flatten(job.spec)}
        # MLflow refuses to change a parameter.
        new = [Param(name, text) for name, text in params.items() if name not in self._known_params]
        self._client.log_batch(self._id, params=new, synchronous=True)

    def add(self, rows: Iterable[Row]) -> None:
        batch: list[Metric] = []
        for row in rows:
            points: dict[str, float] = {}
            if row.step > self.last_step:
                points |= row.training
                self.last_step = row.step
            if row.validation and row.step > self._validated_step:
                points |= row.validation
                self._validated_step = row.step
            time = round(row.unix_seconds * 1000)
            batch += [Metric(_name(name), value, time, row.step) for name, value in points.items()]
            if len(batch) >= BATCH_POINTS:
                self._send(batch)
                batch = []
        if batch:
            self._send(batch)

    def close(self, ended: Job | None) -> None:
        if ended:
            self._client.set_terminated(self._id, STATUSES[ended.state], _milliseconds(ended.end_time))

    def _find_experiment(self, name: str | None) -> str:
        if not name and (chosen := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return chosen
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        while not (experiment := self._client.get_experiment_by_name(name)):
            try:
                return str(self._client.create_experiment(name))
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":  # The jobs of a sweep are tracked at once.
                    raise
        return str(experiment.experiment_id)

    def _send(self, batch: list[Metric]) -> None:
        tags = [RunTag(STEP_TAG, str(self.last_step)), RunTag(VALIDATED_TAG, str(self._validated_step))]
        self._client.log_batch(self._id, metrics=batch, tags=tags, synchronous=True)


def _milliseconds(time: datetime | None) -> int | None:
    return round(time.timestamp() * 1000) if time else None


def _name(text: str) -> str:
    """MLflow takes only some characters, and only names that are their own normal form as paths."""
    return re.sub(r"[^\w./: -]|/(?=[./]|$)", "_", text[:MAX_NAME_LENGTH])


def _flatten(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Gives paths such as optimizer.lr and phases.0.size."""
    if isinstance(value, list) and any(isinstance(element, dict) for element in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, element in value.items():
            yield from _flatten(element, f"{path}.{key}" if path else key)
    else:
        yield path, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
