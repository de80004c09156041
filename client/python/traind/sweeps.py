"""Searches for a job's best settings with Optuna."""

from __future__ import annotations

import json
import math
import secrets
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from tqdm.auto import tqdm

from .client import RESTART_SECONDS, Client, Own, Spec
from .errors import Error
from .grids import axes_of
from .messages import Job, JobState, Plan, Validation
from .replies import decode

if TYPE_CHECKING:
    import optuna

T = TypeVar("T")

POLL_SECONDS = 0.25
HISTORY_PAGE = 1000
# How the daemon refuses one job. Any other error would meet the next trial too.
REFUSALS = ("INVALID_ARGUMENT", "FAILED_PRECONDITION", "RESOURCE_EXHAUSTED", "NOT_FOUND")
Direction = Literal["minimize", "maximize"]
DIRECTIONS: dict[str, Direction] = {"min": "minimize", "max": "maximize"}


def sweep(
    spec: Spec,
    space: Callable[[optuna.Trial], Mapping[str, Any]] | Mapping[str, Any],
    *,
    trials: int = 20,
    parallel: int | None = None,
    study: optuna.Study | None = None,
    sampler: optuna.samplers.BaseSampler | None = None,
    pruner: optuna.pruners.BasePruner | None = None,
    direction: Direction | None = None,
    name: str | None = None,
    client: Client | None = None,
    progress: bool = True,
    **own: Unpack[Own],
) -> optuna.Study:
    """Runs a job for each of `trials` trials, `parallel` at a time or else one for each device. Returns the study.

    `space` maps fields, such as "optimizer.lr", to Optuna's distributions or to lists of choices. Or it is a function
    that takes a trial, and returns the fields' values. A trial's value is its job's best `validation.metric`, and its
    user attribute "job" is that job's id. Each validation is reported under its epoch, and a pruned trial's job is
    cancelled. A trial whose job is refused or fails is marked as failed, with a warning, and the search goes on.

    `sampler`, `pruner` and `direction` are for a new study, whose direction follows from the metric by default. The
    jobs have the labels sweep=`name` and trial=NUMBER. However this function ends, it cancels those that are left.
    """
    try:
        import optuna
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("traind.sweep needs Optuna; install the client with its extra [optuna]") from error
    if trials < 1 or (parallel is not None and parallel < 1):
        raise ValueError("`trials` and `parallel` must be at least 1")
    if study and (sampler or pruner or direction):
        raise TypeError("`sampler`, `pruner` and `direction` are for a new study, and `study` has its own")
    client = client or Client()
    body, query = client._job_request(spec, own)  # A module or data set is sent once, for all trials.
    if study is None:
        direction = direction or DIRECTIONS[_plan(client, body, query).spec["validation"]["mode"]]
        study = optuna.create_study(sampler=sampler, pruner=pruner, direction=direction, study_name=name)
    search = _Search(client, study, body, query, name)
    choose = space if callable(space) else lambda trial: _draw(trial, space)
    with tqdm(total=trials, unit="trial", disable=not progress) as bar:
        try:
            search.run(choose, trials, parallel or max(len(client.devices()), 1), bar)
        finally:
            search.abandon()
    return study


def _plan(client: Client, body: bytes, query: Mapping[str, object]) -> Plan:
    try:
        return decode(Plan, client._transport.call("POST", "jobs:plan", query, body=body))
    except Error as error:
        if error.status in REFUSALS:
            error.add_note("If the job is complete only with a trial's values, give sweep() a `direction`.")
        raise


def _draw(trial: optuna.Trial, space: Mapping[str, Any]) -> dict[str, Any]:
    from optuna import distributions

    values: dict[str, Any] = {}
    for key, choices in space.items():
        match choices:
            case distributions.FloatDistribution(low=low, high=high, step=step, log=log):
                values[key] = trial.suggest_float(key, low, high, step=step, log=log)
            case distributions.IntDistribution():
                values[key] = trial.suggest_int(key, choices.low, choices.high, step=choices.step, log=choices.log)
            case distributions.CategoricalDistribution():
                values[key] = trial.suggest_categorical(key, choices.choices)
            case list():
                values[key] = trial.suggest_categorical(key, choices)
            case _:
                raise TypeError(f"space[{key!r}] is {choices!r}; give one of Optuna's distributions, or a list")
    return values


def _patiently(call: Callable[[], T]) -> T:
    """Tries again while the daemon restarts."""
    deadline = None
    while True:
        try:
            return call()
        except Error as error:
            deadline = deadline or time.monotonic() + RESTART_SECONDS
            if error.status != "UNAVAILABLE" or time.monotonic() > deadline:
                raise
        time.sleep(POLL_SECONDS)


def _score(validation: Validation, metric: str) -> float:
    return validation.loss if metric == "loss" else validation.scores.get(metric, math.nan)


@dataclass
class _Run:
    """A trial that has not been told its end."""

    trial: optuna.Trial
    # SubmitGrid's parameters, from when they may have been sent.
    request: Mapping[str, object] | None = None
    job_id: str | None = None
    # The step of the latest validation that has been read, and the page of the history that it was on.
    validated_step: int = -1
    page_token: str | None = None
    reported_epochs: set[int] = field(default_factory=set)


class _Search:
    """Asks for trials, and follows their jobs. One thread does it all, so Ctrl-C finds nothing half done elsewhere."""

    def __init__(
        self, client: Client, study: optuna.Study, body: bytes, query: Mapping[str, object], name: str | None
    ) -> None:
        self._client, self._study, self._body, self._query = client, study, body, query
        self._label = name or study.user_attrs.get("sweep")
        self._metric: str = study.user_attrs.get("metric", "")
        self._name = ""
        with suppress(ValueError, AttributeError):  # The daemon says what is wrong with such a file.
            self._name = json.loads(body).get("name") or ""
        self._runs: list[_Run] = []
        self._warnings: set[str] = set()

    def run(self, choose: Callable[[optuna.Trial], Mapping[str, Any]], trials: int, parallel: int, bar: Any) -> None:
        asked = counted = 0
        while asked < trials or self._runs:
            if asked < trials and len(self._runs) < parallel:
                asked += 1
                self._runs.append(run := _Run(self._study.ask()))
                self._start(run, choose)
            else:
                time.sleep(POLL_SECONDS)
            for run in list(self._runs):
                self._follow(run)
            if ended := asked - len(self._runs) - counted:
                bar.update(ended)
                counted += ended

    def abandon(self) -> None:
        """Cancels the jobs that are left. The newest go first, or each would start as the one before it stopped."""
        for run in reversed([run for run in self._runs if run.job_id]):
            self._give_up(run)
        for run in list(self._runs):
            self._give_up(run)

    def _give_up(self, run: _Run) -> None:
        try:
            if run.request and not run.job_id:  # Only the answer to the same request tells whether it made a job.
                self._submit(run)
            if run.job_id:
                _patiently(lambda: self._cancel(run))
        except Error as error:
            if error.status not in REFUSALS:
                warnings.warn(f"trial {run.trial.number} may still have a job, as {error}", stacklevel=4)
        self._end(run, "FAIL")

    def _start(self, run: _Run, choose: Callable[[optuna.Trial], Mapping[str, Any]]) -> None:
        from optuna import TrialPruned

        try:
            values = choose(run.trial)
        except TrialPruned:
            self._end(run, "PRUNED")
            return
        fields = {
            "name": f"{self._name} trial {run.trial.number}".lstrip(),
            **values,
            "labels.trial": str(run.trial.number),
        }
        if self._label:
            fields["labels.sweep"] = self._label
        grid = axes_of({key: [value] for key, value in fields.items()})
        run.request = {**self._query, "grid": grid, "request_id": secrets.token_hex(16)}
        try:
            _patiently(lambda: self._submit(run))
        except Error as error:
            if error.status not in REFUSALS:
                run.request = run.request if error.status == "UNAVAILABLE" else None
                raise
            self._fail(run, f"its job was refused: {error}")

    def _submit(self, run: _Run) -> None:
        grid = self._client._transport.call("POST", "jobs:grid", run.request, body=self._body)
        (run.job_id,) = grid["ids"]
        self._label = grid["sweep"]
        self._study.set_user_attr("sweep", self._label)
        run.trial.set_user_attr("job", run.job_id)

    def _follow(self, run: _Run) -> None:
        try:
            job = _patiently(lambda: self._client.job(str(run.job_id)))
            self._check(job)
            is_pruned = self._report(run, job)
        except Error as error:
            if error.status != "NOT_FOUND":
                raise
            self._fail(run, f"job {run.job_id} was deleted")
            return
        if job.state == JobState.SUCCEEDED:
            value = _score(job.best_validation, self._metric) if job.best_validation else math.nan
            if math.isfinite(value):
                self._end(run, "COMPLETE", value)
            else:
                self._fail(run, f"job {job.id} ended without a score")
        elif job.has_ended:
            self._fail(run, f"job {job.id} {job.state}" + (f": {job.reason}" if job.reason else ""))
        elif is_pruned:
            _patiently(lambda: self._cancel(run))
            self._end(run, "PRUNED")

    def _check(self, job: Job) -> None:
        if job.validation_samples == 0 and not job.spec["phases"]:
            raise ValueError("the job has no validation set, so its trials would have no value")
        metric, mode = job.spec["validation"]["metric"], job.spec["validation"]["mode"]
        if not self._metric:
            self._metric = metric
            self._study.set_user_attr("metric", metric)
        if metric != self._metric:
            raise ValueError(f"job {job.id} goes by {metric}, and the study's other trials by {self._metric}")
        if DIRECTIONS[mode] != (direction := self._study.direction.name.lower()):
            raise ValueError(f"the study's direction is {direction}, and {metric} is best at its {mode}")
        for warning in job.warnings:
            if warning not in self._warnings:
                self._warnings.add(warning)
                warnings.warn(warning, stacklevel=5)

    def _report(self, run: _Run, job: Job) -> bool:
        """Reports the new validations, and returns whether to prune. A job's last validation prunes nothing."""
        if job.validation is None or job.validation.step <= run.validated_step:
            return False
        is_pruned = False
        for validation in self._validations(run):
            if validation.epoch not in run.reported_epochs:
                run.reported_epochs.add(validation.epoch)
                run.trial.report(_score(validation, self._metric), validation.epoch)
                is_pruned = is_pruned or (not job.has_ended and run.trial.should_prune())
            run.validated_step = validation.step
        return is_pruned and run.validated_step < job.total_steps

    def _validations(self, run: _Run) -> Iterator[Validation]:
        """Reads on from the last page. A job shows only its latest validation, and polling misses some."""

        def read() -> Any:
            query = {"page_token": run.page_token, "page_size": HISTORY_PAGE}
            return self._client._transport.call("GET", f"jobs/{run.job_id}/history", query)

        while True:
            page = _patiently(read)
            yield from decode(list[Validation], page["validations"])
            if not page["next_page_token"]:
                return
            run.page_token = page["next_page_token"]

    def _cancel(self, run: _Run) -> None:
        try:
            self._client.cancel(str(run.job_id))
        except Error as error:
            if error.status not in ("FAILED_PRECONDITION", "NOT_FOUND"):  # It has ended by itself, or is gone.
                raise

    def _fail(self, run: _Run, reason: str) -> None:
        run.trial.set_user_attr("reason", reason)
        self._end(run, "FAIL")
        warnings.warn(f"trial {run.trial.number} failed: {reason}", stacklevel=5)

    def _end(self, run: _Run, state: str, value: float | None = None) -> None:
        from optuna.trial import TrialState

        self._study.tell(run.trial, value, TrialState[state], skip_if_finished=True)
        self._runs.remove(run)
