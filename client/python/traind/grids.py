"""The client's calls about grids and comparisons."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Unpack

from .messages import Comparison, Grid, Job, JobState
from .replies import decode
from .transport import Transport

if TYPE_CHECKING:
    from .client import Own, Spec


def axes_of(grid: Mapping[str, Iterable[Any]]) -> list[str]:
    """SubmitGridRequest.grid."""
    from .client import _to_json

    axes = []
    for field, values in grid.items():
        if isinstance(values, str | bytes | Mapping | os.PathLike) or not isinstance(values, Iterable):
            raise TypeError(f"the grid's {field} is {values!r}; give a list of values")
        plain = json.loads(_to_json({field: list(values)}))[field]
        axes.append(f"{field}={json.dumps(plain, ensure_ascii=False, separators=(',', ':'))[1:-1]}")
    return axes


def filter_of(
    labels: Mapping[str, str] | None, state: JobState | str | None, owner: str | None, search: str | None
) -> dict[str, object]:
    """The parameters by which ListJobs and CompareJobs choose jobs."""
    query: dict[str, object] = {f"labels.{key}": value for key, value in (labels or {}).items()}
    return query | {"state": f"JOB_STATE_{state.upper()}" if state else None, "owner": owner, "search": search}


class GridCalls:
    _transport: Transport

    def _job_request(self, spec: Spec, own: Own) -> tuple[bytes, dict[str, object]]:
        raise NotImplementedError

    def submit_grid(
        self,
        spec: Spec,
        grid: Mapping[str, Iterable[Any]] | None = None,
        *,
        folds: int | None = None,
        request_id: str | None = None,
        **own: Unpack[Own],
    ) -> Grid:
        """Queues a job for each combination of `grid`, such as {"optimizer.lr": [1e-3, 1e-4]}, and for each of `folds`.

        Either all of the jobs are queued or none is. The other arguments are as in submit().
        """
        options = {"grid": axes_of(grid or {}), "folds": folds, "request_id": request_id}
        body, query = self._job_request(spec, own)
        queued = decode(Grid, self._transport.call("POST", "jobs:grid", query | options, body=body))
        for warning in queued.warnings:
            warnings.warn(warning, stacklevel=2)
        return queued

    def compare(
        self,
        jobs: Grid | Iterable[Job | str] | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        state: JobState | str | None = None,
        owner: str | None = None,
        search: str | None = None,
    ) -> Comparison:
        """Ranks these jobs, or else those that jobs() would list, by their best scores or the mean over their folds."""
        given = jobs.ids if isinstance(jobs, Grid) else [jobs] if isinstance(jobs, Job | str) else jobs
        ids = None if given is None else [job.id if isinstance(job, Job) else job for job in given]
        if ids == []:
            raise ValueError("there is no job to compare")
        query = filter_of(labels, state, owner, search) | {"ids": ids}
        return decode(Comparison, self._transport.call("GET", "jobs:compare", query))
