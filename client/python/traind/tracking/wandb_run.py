import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import wandb

from ..messages import Job, JobState
from .run import DEFAULT_PROJECT, Row, key_of, name_of


class WandbRun:
    """W&B's server says at which step a run goes on. Offline, a run cannot be resumed, so it is written again."""

    def __init__(self, job: Job, project: str | None) -> None:
        # The tracker's own machine, code and output say nothing of the job.
        settings = wandb.Settings(
            console="off",
            disable_code=True,
            disable_git=True,
            x_disable_meta=True,
            x_disable_stats=True,
            x_save_requirements=False,
        )
        self._run = wandb.init(
            project=project or os.environ.get("WANDB_PROJECT") or DEFAULT_PROJECT,
            id=key_of(job),
            name=name_of(job),
            resume="allow",
            reinit="create_new",
            settings=settings,
        )
        self._folder = Path(self._run.dir).parent
        self._is_offline = self._run.offline
        self.location = str(self._folder if self._is_offline else self._run.url)
        self.last_step = self._run.step - 1

    def configure(self, job: Job) -> None:
        self._run.config.update(job.spec, allow_val_change=True)

    def add(self, rows: Iterable[Row]) -> None:
        for row in rows:
            if row.step > self.last_step:
                points = row.training | row.validation | {"_timestamp": row.unix_seconds}
                self._run.log(points, step=row.step, commit=True)
                self.last_step = row.step

    def close(self, ended: Job | None) -> None:
        run_id = self._run.id
        self._run.finish(exit_code=0 if ended and ended.state == JobState.SUCCEEDED else 1)
        if ended and self._is_offline:
            # `wandb sync` would let an earlier, shorter copy replace this one.
            for folder in set(self._folder.parent.glob(f"offline-run-*-{run_id}*")) - {self._folder}:
                shutil.rmtree(folder)
