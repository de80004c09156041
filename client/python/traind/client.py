import base64
import json
import os
import secrets
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack
from urllib.parse import quote

from . import coco, files
from .accounts import AccountCalls
from .endpoint import StrPath, find_endpoint
from .errors import Error, JobFailed
from .grids import GridCalls, filter_of
from .job_uploads import with_paths_uploaded
from .messages import (
    Cache,
    Checkpoint,
    ClearedCache,
    Device,
    Job,
    JobState,
    LegendEntry,
    Plan,
    Prediction,
    Profile,
    StepRecord,
    Validation,
)
from .progress import ProgressBar
from .replies import History, Predictions, decode
from .spool import Spool
from .tables import write_box_csv, write_csv
from .transport import Transport, lines_in, messages_in
from .uploads import Sender, UploadCalls

Spec = Mapping[str, Any] | StrPath
JobOrId = Job | str
CheckpointChoice = Literal["best", "latest"] | int | None
CacheKind = Literal["objects", "indexes", "volumes", "photos"]
Module = TypeVar("Module")

RESTART_SECONDS = 30
DAMAGE_WARNING = "the damaged checkpoint of step"


class Own(TypedDict, total=False):
    """What a job can take from the caller's process."""

    model: Any
    example: Any
    loss: Callable[..., Any] | None
    data: Any
    validation_data: Any
    upload: bool


class Client(AccountCalls, GridCalls, UploadCalls):
    """Calls a daemon. Thread-safe. A call that the daemon refuses, or that cannot reach it, raises Error.

    The daemon is the one at `url` or $TRAIND_URL, else the one that trainctl would use. The token is `token`, else
    $TRAIND_TOKEN, else the one in the state directory. `tls_ca`, or $TRAIND_TLS_CA, holds the issuers to trust.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        state_dir: StrPath | None = None,
        tls_ca: StrPath | None = None,
    ) -> None:
        self._transport = Transport(partial(find_endpoint, url, token, state_dir, tls_ca))

    def submit(self, spec: Spec, *, request_id: str | None = None, **own: Unpack[Own]) -> Job:
        """Queues a job, which is a dict with a job file's fields, or such a file's path.

        `model` is a torch.nn.Module to train, `loss` its loss, and `example` a batch. `data` and `validation_data` are
        data sets or dicts of arrays to upload. With `upload`, the local data and weights that the job names are sent
        first. A second call with the same `request_id` returns the first one's job. The job's warnings are issued as
        Python's.
        """
        job = decode(Job, self._send_job("jobs", spec, own, {"request_id": request_id}))
        for warning in job.warnings:
            warnings.warn(warning, stacklevel=2)
        return job

    def run(self, spec: Spec, *, progress: bool = True, **own: Unpack[Own]) -> Job:
        """Submits a job and waits for it. Ctrl-C cancels it."""
        job = self.submit(spec, **own)
        try:
            return self.wait(job, progress=progress)
        except KeyboardInterrupt:
            self.cancel(job)
            raise

    def plan(
        self,
        spec: Spec,
        *,
        for_device: str | None = None,
        picture: bool = False,
        draft: bool = False,
        **own: Unpack[Own],
    ) -> Plan:
        """What a job would take, here or on a GPU such as "h100". With `picture`, it is also drawn, as SVG.

        With `draft`, the spec needs only `data.train`. The rest is chosen as by `trainctl init`, and is in Plan.draft.
        """
        query = {"for_device": for_device, "picture": picture, "draft": draft}
        return decode(Plan, self._send_job("jobs:plan", spec, own, query))

    def job(self, job: JobOrId) -> Job:
        """The job as it is now."""
        return decode(Job, self._transport.call("GET", _path(job)))

    def jobs(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        state: JobState | str | None = None,
        owner: str | None = None,
        search: str | None = None,
    ) -> Sequence[Job]:
        """The jobs that have all of these labels, this state and this owner, newest first.

        Each word of `search` must be somewhere in a job's id, name, owner, model or labels.
        """
        jobs = Spool[Job]()
        for page in self._transport.pages("jobs", filter_of(labels, state, owner, search)):
            for job in page["jobs"]:
                jobs.append(decode(Job, job))
        return jobs.plainest()

    def watch(self, job: JobOrId, *, timeout: float | None = None) -> Iterator[Job]:
        """The job now and as it changes, until it has ended. A daemon that goes away has 30 s to come back."""
        deadline = None if timeout is None else time.monotonic() + timeout
        patient_until = 0.0
        latest = None
        while True:
            was_reached = False
            try:
                for message in messages_in(self._transport.stream("GET", _path(job, ":watch"), deadline=deadline)):
                    was_reached = True
                    if message != latest:  # The daemon repeats an idle job, as a keepalive.
                        latest = message
                        yield decode(Job, message)
                return
            except Error as error:
                if was_reached:
                    patient_until = time.monotonic() + RESTART_SECONDS
                if error.status != "UNAVAILABLE" or time.monotonic() > patient_until:
                    raise
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError("timed out") from error
            time.sleep(0.2)

    def wait(self, job: JobOrId, *, progress: bool = True, timeout: float | None = None) -> Job:
        """The job once it has succeeded. Raises JobFailed if it ends otherwise. A TimeoutError leaves it running.

        Warnings that the job gets meanwhile are issued as Python's.
        """
        latest = self.job(job)
        known = set(job.warnings if isinstance(job, Job) else latest.warnings)
        with ProgressBar(latest, progress) as bar:
            for latest in self.watch(job, timeout=timeout):
                bar.show(latest)
                for warning in latest.warnings:
                    if warning not in known:
                        warnings.warn(warning, stacklevel=2)
                known.update(latest.warnings)
        if latest.state != JobState.SUCCEEDED:
            raise JobFailed(latest)
        return latest

    def pause(self, job: JobOrId) -> Job:
        """Has the job checkpoint and give back its memory."""
        return decode(Job, self._transport.call("POST", _path(job, ":pause")))

    def resume(self, job: JobOrId) -> Job:
        """Queues a paused or failed job again."""
        return decode(Job, self._transport.call("POST", _path(job, ":resume")))

    def cancel(self, job: JobOrId) -> Job:
        """Ends the job. Its checkpoints stay."""
        return decode(Job, self._transport.call("POST", _path(job, ":cancel")))

    def delete(self, job: JobOrId) -> None:
        """Removes a job that is not running, with its history, log and checkpoints."""
        self._transport.call("DELETE", _path(job))

    def history(self, job: JobOrId, *, max_points: int | None = None, after_step: int = 0) -> History:
        """Every step, those after `after_step`, or at most `max_points` evenly spaced ones, and their validations."""
        query = {"max_points": max_points, "page_token": after_step or None}
        steps, validations = Spool[StepRecord](), Spool[Validation]()
        for page in self._transport.pages(_path(job, "/history"), query):
            for step in page["steps"]:
                steps.append(decode(StepRecord, step))
            for validation in page["validations"]:
                validations.append(decode(Validation, validation))
        return History(steps.plainest(), validations.plainest())

    def logs(self, job: JobOrId, *, follow: bool = False) -> Iterator[str]:
        """The log's lines. With `follow`, they go on until the job has ended."""
        reply = self._transport.stream("GET", _path(job, "/logs"), {"follow": follow}, accept="application/x-ndjson")
        for line in lines_in(base64.b64decode(chunk["data"]) for chunk in messages_in(reply)):
            yield line.decode(errors="replace")

    def checkpoints(self, job: JobOrId) -> list[Checkpoint]:
        """The job's checkpoints, oldest first."""
        return decode(list[Checkpoint], self._transport.call("GET", _path(job, "/checkpoints"))["checkpoints"])

    def export(self, job: JobOrId, path: StrPath, *, checkpoint: CheckpointChoice = None) -> Path:
        """Writes the weights as safetensors or, to a path that ends in .onnx, the whole model for inference."""
        path = Path(path)
        query = {"checkpoint": checkpoint, "format": files.export_format(path)}
        with files.whole_file(path) as file:
            file.writelines(self._transport.stream("GET", _path(job, "/weights"), query))
        self._warn_of_damage(job)
        return path

    def load_into(self, job: JobOrId, module: Module, *, checkpoint: CheckpointChoice = None) -> Module:
        """Copies the job's weights into a torch.nn.Module with the same state_dict, and returns that.

        The module keeps its device, types and mode. If a name or a shape differs, it is left as it was.
        """
        from .weights import load_file_into

        with tempfile.TemporaryDirectory() as folder:
            load_file_into(self.export(job, Path(folder, "weights.safetensors"), checkpoint=checkpoint), module)
        return module

    def evaluate(
        self,
        job: JobOrId,
        path: StrPath | None = None,
        *,
        checkpoint: CheckpointChoice = None,
        mistakes: int | None = None,
        thumbnails: bool = False,
        report: StrPath | None = None,
    ) -> Validation:
        """Scores the weights on labelled data at a path of the daemon's, or on the job's validation set.

        The result lists the worst `mistakes`, 20 by default, each with a JPEG if `thumbnails` is true. `report` names
        an HTML file to write it all into.
        """
        options = {"mistakes": mistakes, "thumbnails": thumbnails, "report": report is not None}
        body = _to_json({"path": path, "working_folder": os.getcwd(), **options})
        with ExitStack() as stack:  # The file is opened first, so that a bad path costs no evaluation.
            file = None if report is None else stack.enter_context(files.whole_file(Path(report)))
            reply = self._transport.call("POST", _path(job, ":evaluate"), {"checkpoint": checkpoint}, body=body)
            if file:
                file.write(reply.pop("report").encode())
        self._warn_of_damage(job)
        return decode(Validation, reply)

    def predict(
        self,
        job: JobOrId | Iterable[JobOrId],
        paths: StrPath | Iterable[StrPath],
        *,
        output: StrPath | None = None,
        checkpoint: CheckpointChoice = None,
        csv: StrPath | None = None,
        overlay: bool = False,
        embeddings: bool = False,
        min_score: float | None = None,
        annotations: StrPath | None = None,
    ) -> Predictions:
        """Uploads files, or those in folders, and labels them. Masks are written into the folder `output`, and with
        `overlay` also drawn over their inputs.

        The answers of a list of jobs are averaged. One that is given as "ID@CHECKPOINT" does not take `checkpoint`.
        A file that the daemon cannot read has an `error` in its prediction. `csv` names a file that gets a row for
        each sample. With `embeddings`, each prediction also has its `embedding`, which is what the model's head sees.

        A detector gives the boxes that score at least `min_score`, by default 0.25. `paths` may be a COCO JSON file,
        for the photos that it lists. `output` gets predictions.json, as COCO's results, with the ids of that file, of
        `annotations`, or of one that lies near the photos.
        """
        named = [_id_of(one).partition("@") for one in ([job] if isinstance(job, JobOrId) else job)]
        if not named:
            raise ValueError("there is no job to predict with")
        ids = [one for one, _, _ in named]
        choices: Sequence[object] = [choice if at else checkpoint for _, at, choice in named]
        found = self.job(ids[0])
        channels = 1 if found.predicts_boxes else found.spec["model"].get("in_channels", 1)
        given = [Path(paths)] if isinstance(paths, str | os.PathLike) else list(map(Path, paths))
        results = None
        if found.predicts_boxes:
            inputs, results = coco.prepare(given, found.input_extensions, output, annotations)
        elif annotations is None:
            inputs = files.find_inputs(given, found.input_extensions, found.predicts_masks, found.input_names)
        else:
            raise ValueError(f"`annotations` is for a detector, and the job's task is {found.spec['task']}")
        has_masks = found.predicts_masks or (output is not None and not found.predicts_boxes)
        makes_files = has_masks or (overlay and found.predicts_boxes)
        made = files.mask_paths(inputs, output, channels, has_masks, overlay) if makes_files else {}
        most_bytes = files.BYTES_PER_CALL_OF_AVERAGED_MASKS if has_masks and ids[1:] else files.BYTES_PER_CALL
        predictions = Spool[Prediction]()
        calls = files.split_into_calls(inputs, channels, most_bytes)
        if are_named := len(found.input_names) > 1:
            calls = files.split_named_inputs(inputs, takes_photos=".jpg" in found.input_extensions)
        for some in calls:
            others = [f"{one}@{'' if choice is None else choice}" for one, choice in zip(ids, choices, strict=True)][1:]
            query = {"checkpoint": choices[0], "average_with": others, "overlay": overlay, "min_score": min_score}
            query["embeddings"] = embeddings
            first = self._predict_once(ids[0], query, some, are_named, made, predictions)
            choices = [first["step"], *first["averaged_steps"]]  # The jobs may make better checkpoints meanwhile.
        for one in ids:
            try:
                self._warn_of_damage(one)
            except Error as error:
                if error.status != "NOT_FOUND":  # It may have been deleted.
                    raise
        legend = decode(list[LegendEntry], first["legend"])
        answer = Predictions(
            first["classes"],
            first["step"],
            predictions.plainest(),
            first["averaged_steps"],
            legend,
            first.get("category_ids", []),
            results.annotations if results else None,
        )
        if results:
            results.write(answer)
        if csv is not None and found.predicts_boxes:
            write_box_csv(answer, Path(csv))
        elif csv is not None:
            write_csv(answer, Path(csv), found.spec["data"].get("label_separator") or ";")
        return answer

    def profile(self, job: JobOrId, *, phase: int | None = None) -> Profile:
        """Times each kernel of one training step."""
        return decode(Profile, self._transport.call("POST", _path(job, ":profile"), {"phase": phase}))

    def devices(self) -> list[Device]:
        """The daemon's devices, with the memory that is reserved on each."""
        return decode(list[Device], self._transport.call("GET", "devices")["devices"])

    def cache(self) -> Cache:
        """What the daemon's cache of data holds, and how often it has helped."""
        return decode(Cache, self._transport.call("GET", "cache"))

    def clear_cache(self, *kinds: CacheKind) -> ClearedCache:
        """Removes the cache's entries of these kinds, or of all, but for those that running jobs hold."""
        return decode(
            ClearedCache, self._transport.call("POST", "cache:clear", body=json.dumps({"kinds": kinds}).encode())
        )

    def _send_job(self, route: str, spec: Spec, own: Own, query: Mapping[str, object]) -> Any:
        body, job_query = self._job_request(spec, own)
        return self._transport.call("POST", route, {**query, **job_query}, body=body)

    def _job_request(self, spec: Spec, own: Own) -> tuple[bytes, dict[str, object]]:
        """Uploads what the job takes from this machine. Returns the request's body, and its part of the query."""
        if unknown := own.keys() - Own.__annotations__:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if isinstance(spec, Mapping):
            body, file = _to_json(spec), None
        else:
            body, file = Path(spec).read_bytes(), Path(spec).resolve()
        objects: dict[str, Any] = {key: value for key, value in own.items() if key != "upload" and value is not None}
        if own.get("upload"):
            body = _to_json(with_paths_uploaded(body, file.parent if file else Path.cwd(), Sender(self._transport)))
        if objects:
            from .own_job import with_uploads

            body = _to_json(with_uploads(json.loads(body), self.upload_model, self._upload_files, **objects))
        return body, {"job_file": file}

    def _warn_of_damage(self, job: JobOrId) -> None:
        """A damaged checkpoint is found when it is used, and another is used instead."""
        for warning in self.job(job).warnings:
            if warning.startswith(DAMAGE_WARNING):
                warnings.warn(warning, stacklevel=3)

    def _predict_once(
        self,
        job: str,
        query: Mapping[str, object],
        inputs: list[Path],
        are_named: bool,
        made: Mapping[Path, Mapping[str, Path]],
        predictions: Spool[Prediction],
    ) -> dict[str, Any]:
        """Adds to `predictions` and writes the masks and overlays as they come. Returns the reply's first message."""
        names = files.names_to_send(inputs, are_named)
        sent = {name: path for path, name in names.items()}
        boundary = secrets.token_hex(16)
        reply = self._transport.stream(
            "POST",
            _path(job, ":predict"),
            query,
            body=files.form_of({names[path]: files.pieces_of(path) for path in inputs}, boundary),
            content_type=f"multipart/form-data; boundary={boundary}",
            accept="application/x-ndjson",
        )
        first: dict[str, Any] = {}
        with ExitStack() as open_file:
            for answer in map(json.loads, lines_in(reply)):
                first = first or answer
                for one in answer["predictions"]:
                    path = sent[one["path"]]
                    if not one["error"] and ("mask" in made.get(path, ())) != bool(one["mask"]):
                        raise ValueError(
                            "`output` is for a job that labels each pixel or voxel, and such a job needs it"
                        )
                    targets = {kind: str(made[path][kind]) for kind in ("mask", "overlay") if one[kind]}
                    predictions.append(decode(Prediction, one | {"path": str(path)} | targets))
                for kind in ("mask", "overlay"):
                    for part in answer[f"{kind}s"]:
                        if int(part["offset"]) == 0:
                            open_file.close()
                            (path := made[sent[part["path"]]][kind]).parent.mkdir(parents=True, exist_ok=True)
                            file = open_file.enter_context(files.whole_file(path))
                        file.write(base64.b64decode(part["data"]))
        return first


def _id_of(job: JobOrId) -> str:
    return job.id if isinstance(job, Job) else job


def _path(job: JobOrId, ending: str = "") -> str:
    return f"jobs/{quote(_id_of(job), safe='')}{ending}"


def _to_json(document: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):  # NumPy's and PyTorch's numbers.
            return value.tolist()
        raise TypeError(f"a job cannot hold {value!r}")

    return json.dumps(document, default=plain, allow_nan=False).encode()
