"""The client's calls about grids and comparisons."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from .job_uploads import with_paths_uploaded
from .messages import Comparison, Grid, Job, JobState
from .replies import decode
from .transport import Transport
from .uploads import Sender

if TYPE_CHECKING:
    from .client import Own, Spec


# The fields that are paths, or that hold some.
PATH_FIELD = re.compile(
    r"model(\.weights|\.onnx)?|phases(\.\d+)?|(phases\.\d+\.)?data(\.train|\.validation(_list)?|\.root)?"
)


def axes_of(grid: Mapping[str, Iterable[Any]]) -> list[str]:
    """SubmitGridRequest.grid."""
    return [
        f"{field}={json.dumps(values, ensure_ascii=False, separators=(',', ':'))[1:-1]}"
        for field, values in _plain(grid).items()
    ]


def _plain(grid: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    from .client import _to_json

    for field, values in grid.items():
        if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
            raise TypeError(f"the grid's {field} is {values!r}; give a list of values")
    return dict(json.loads(_to_json({field: list(values) for field, values in grid.items()})))


def _exchange(job: Any, field: str, value: Any) -> Any:
    """Sets a field such as "phases.0.data.train", and returns what it was."""
    *parents, last = field.split(".")
    try:
        for key in parents:
            job = job[int(key)] if isinstance(job, list) else job.setdefault(key, {})
        place: Any = int(last) if isinstance(job, list) else last
        old = job[place] if isinstance(job, list) else job.get(place)
    except (AttributeError, IndexError, ValueError) as error:
        raise ValueError(f"the job has no place for the grid's {field}") from error
    job[place] = value
    return old


def _upload_grid(spec: Spec, grid: dict[str, list[Any]], transport: Transport) -> Any:
    """Uploads what the grid's jobs read. Puts URIs among the values of `grid`, and returns the spec with its own."""
    from .client import _to_json

    file = None if isinstance(spec, Mapping) else Path(spec).resolve()
    body = file.read_bytes() if file else _to_json(cast(Mapping[str, Any], spec))
    first = {field: values[0] for field, values in grid.items() if values and PATH_FIELD.fullmatch(field)}

    def upload(values: Mapping[str, Any]) -> Any:
        job = json.loads(body)
        for field, value in values.items():
            _exchange(job, field, deepcopy(value))
        return with_paths_uploaded(_to_json(job), file.parent if file else Path.cwd(), Sender(transport))

    common = upload(first)
    for field in first:
        for index, value in enumerate(grid[field]):
            job = upload(first | {field: value}) if index else deepcopy(common)
            grid[field][index] = _exchange(job, field, _exchange(deepcopy(common), field, None))
            if job != common:
                raise ValueError(f"the grid's {field} shares its upload with another field; call upload() first")
    return common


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
        values = _plain(grid or {})
        if own.get("upload") and any(map(PATH_FIELD.fullmatch, values)):
            spec = _upload_grid(spec, values, self._transport)
            own["upload"] = False
        body, query = self._job_request(spec, own)
        options = {"grid": axes_of(values), "folds": folds, "request_id": request_id}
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
