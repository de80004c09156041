"""Sends a job's config, curves, scores and memory to Weights & Biases or MLflow."""

import logging
import time
from importlib.util import find_spec
from typing import Literal

from ..client import Client, JobOrId
from ..errors import Error
from ..messages import Job, JobState
from .run import Run, rows_of

Tracker = Literal["wandb", "mlflow"]

POLL_SECONDS = 1
ENDS = (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)

log = logging.getLogger(__name__)


def track(job: JobOrId, to: Tracker, *, project: str | None = None, client: Client | None = None) -> str:
    """Follows a job until it has ended, or replays one that has. Returns where the tracker keeps its run.

    A job has one run in a `project`, which MLflow calls an experiment, and a later call adds only what that run lacks.
    Once the daemon has answered, it is waited for however long it stays away.
    """
    client = client or Client()
    first = client.job(job)
    run = _open_run(first, to, project)
    ended = None
    try:
        ended = _follow(client, first.id, run)
    finally:
        run.close(ended)
    return run.location


def _open_run(job: Job, to: Tracker, project: str | None) -> Run:
    if to not in ("wandb", "mlflow"):
        raise ValueError(f'`to` is {to!r}, and must be "wandb" or "mlflow"')
    if not (found := find_spec(to)) or not found.origin:  # W&B leaves a folder of its own name, which is no package.
        raise ModuleNotFoundError(f"{to} is not installed; install traind's client with the extra [{to}]", name=to)
    if to == "wandb":
        from .wandb_run import WandbRun

        return WandbRun(job, project)
    from .mlflow_run import MlflowRun

    return MlflowRun(job, project)


def _follow(client: Client, job_id: str, run: Run) -> Job:
    is_configured = is_away = False
    while True:
        try:
            before = client.job(job_id)
            # The run's last step is read again, as a job that failed there may have validated it since.
            history = client.history(job_id, after_step=max(run.last_step - 1, 0))
            job = client.job(job_id)
        except Error as error:
            if error.status != "UNAVAILABLE":
                raise
            if not is_away:
                log.warning("%s; waiting for it", error)
            is_away = True
            time.sleep(POLL_SECONDS)
            continue
        is_away = False
        # The end of an attempt cuts the history back to a checkpoint, maybe between its steps and its validations.
        if (job.attempt, job.state) != (before.attempt, before.state):
            continue
        # A job with max_seconds changes its spec until it takes its first step.
        if not is_configured and (history.steps or job.state in ENDS):
            run.configure(job)
            is_configured = True
        run.add(rows_of(job, history))
        if job.state in ENDS:
            return job
        time.sleep(POLL_SECONDS)
