"""The daemon's replies. scripts/generate_messages.py writes this file from proto/traind/v1/job.proto."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum, auto
from typing import Any


class JobState(StrEnum):
    """Where a job is in its life."""

    QUEUED = auto()
    """The job waits for a device."""
    RUNNING = auto()
    """A worker is training the job."""
    PAUSED = auto()
    """The job holds no memory, and waits to be resumed."""
    SUCCEEDED = auto()
    """The job has run to its end, or stopped early as its spec asked."""
    FAILED = auto()
    """The job cannot go on by itself, but can be resumed."""
    CANCELLED = auto()
    """A caller has cancelled the job."""


@dataclass(frozen=True)
class Job:
    """An accepted job and how far it has come."""

    id: str
    """The job's id, which the daemon chooses."""
    state: JobState
    """The job's state. Succeeded, failed and cancelled jobs have ended."""
    reason: str
    """Why the job waits, failed or stopped."""
    spec: dict[str, Any] = field(repr=False)
    """The job's spec, with every default filled in and every path absolute."""
    warnings: list[str]
    """What the caller should know, though the job was accepted."""
    step: int
    """Optimiser steps done."""
    total_steps: int
    """The optimiser steps in the whole job."""
    eta_seconds: float
    """The training time that is left, at the job's recent speed."""
    skipped_samples: int
    """Files that could not be read, each counted once."""
    validation: Validation | None
    """The latest validation."""
    loss: float
    """The training loss of the latest step."""
    lr: float
    """The learning rate of the latest step."""
    samples_per_second: float
    """The recent training speed."""
    epoch: int
    """The current epoch, from 1."""
    phase: int
    """The current phase, from 1."""
    device: str
    """The device on which the job runs, or last ran."""
    planned_bytes: int
    """The most of its device's memory that the job's plan takes."""
    memory: MemoryUsage | None
    """The memory use that the job's worker last reported."""
    attempt: int
    """How many times the job has been started."""
    create_time: datetime | None
    """When the job was accepted."""
    start_time: datetime | None
    """When the job first ran."""
    end_time: datetime | None
    """When the job ended. Unset until then."""
    planned_host_bytes: int
    """The most host memory that the job's plan takes on a GPU. 0 on a CPU, where `planned_bytes` covers it."""
    gpu_model: str
    """The model of GPU that the job was planned for, and the only one that it runs on. Empty for a CPU."""
    min_bytes: int
    """The smallest memory budget that the job fits."""
    queue_position: int
    """The job's place in the queue, where 1 is the next to start. 0 if it is not queued, or cannot run on this daemon.
    """
    train_samples: int
    """The number of training photos, samples or cases in the job's first phase."""
    validation_samples: int
    """The number of validation photos, samples or cases in the job's first phase."""
    ranks: list[Rank]
    """Where each of the job's workers runs, or last ran. `device` and `memory` are those of rank 0."""
    best_validation: Validation | None
    """The validation of the best checkpoint by `validation.metric`, which ExportWeights sends by default. Unset until a
    validated step has been saved.
    """
    input_extensions: list[str]
    """The extensions of the files that Predict takes for this job, in lower case."""
    predicts_masks: bool
    """Whether Predict answers with a mask for each file."""
    data_wait: DataWait | None
    """Set while a running job waits for data for a tenth of its time or more."""
    predicts_boxes: bool
    """Whether Predict answers with boxes."""
    input_names: list[str]
    """The graph's inputs, if they are fed by name. Predict takes a folder's NAME.npy for each in one call."""
    owner: str
    """The name of the token that submitted the job. The daemon's own token is "admin"."""
    preemptions: int
    """How many times the job was stopped and queued again for a job of higher priority."""

    @property
    def has_ended(self) -> bool:
        return self.state in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


@dataclass(frozen=True)
class Identity:
    """Who a caller is."""

    name: str
    """The token's name, which owns the jobs that it submits."""
    role: str
    """The token's role: "viewer", "member" or "admin"."""
    max_priority: int | None
    """The highest `priority` that a member may give a job. Unset for the other roles."""


@dataclass(frozen=True)
class Token:
    """A named token."""

    name: str
    """The token's name."""
    role: str
    """The token's role: "viewer", "member" or "admin"."""
    token: str | None
    """The secret, only in CreateToken's reply."""
    create_time: datetime | None
    """When the token was made."""
    revoke_time: datetime | None
    """When the token was revoked. Unset while it is valid."""
    jobs: int
    """The number of stored jobs that the name owns."""


@dataclass(frozen=True)
class Event:
    """A call that changed something or used a job's model, or that was refused."""

    time: datetime | None
    """When the daemon recorded the event."""
    actor: str
    """The name of the caller's token. Empty if the daemon does not know the token."""
    action: str
    """The RPC, such as "CancelJob"."""
    job: str
    """The id of the job, if the call was about one."""
    detail: str
    """What else the call was about, or why it was refused."""
    refused: bool
    """Whether the call was refused for its token, its role or a job's owner."""


@dataclass(frozen=True)
class Grid:
    """The jobs that SubmitGrid has queued."""

    sweep: str
    """The value of the label "sweep" that the jobs share. The daemon chooses one unless the spec has that label."""
    ids: list[str]
    """The jobs' ids. The folds vary fastest, and then the last axis."""
    warnings: list[str]
    """The jobs' warnings, each once, and 100 at most."""


@dataclass(frozen=True)
class Comparison:
    """Jobs side by side."""

    jobs: list[ComparedJob]
    """The jobs, best first: in the order of `settings`, and by their own score within each."""
    settings: list[ComparedSetting]
    """The jobs' settings, best first. Those without a rank come last."""
    fields: list[str]
    """The fields, such as "optimizer.lr", that some job was submitted with and in which the jobs differ."""
    metric: str
    """The `validation.metric` that the ranks are by. Empty if no job validates."""
    mode: str
    """Whether `metric` is best at its "min" or its "max"."""
    warnings: list[str]
    """What the caller should know about the ranks."""


@dataclass(frozen=True)
class ComparedJob:
    """A job in a comparison."""

    id: str
    """The job's id."""
    name: str
    """The job's name."""
    owner: str
    """The job's owner."""
    state: JobState
    """The job's state."""
    fields: dict[str, Any]
    """The job's value of each of Comparison.fields that it has. A long value is shortened to a text."""
    fold: int | None
    """The fold that the job validates on. Unset if it has no folds."""
    metric: str
    """The job's own `validation.metric`."""
    score: float | None
    """The value of `metric` at the job's best checkpoint. Unset if it has none yet."""
    scores: dict[str, float]
    """The scores of that checkpoint by name, and its "loss"."""
    step: int
    """The step of that checkpoint."""
    setting: int
    """The place of the job's setting in Comparison.settings, from 0."""
    rank: int
    """The rank of the job's setting. 0 if it has none."""
    mean: float | None
    """The mean of `metric` over the folds of the job's setting."""
    std: float | None
    """The standard deviation that goes with `mean`."""


@dataclass(frozen=True)
class ComparedSetting:
    """One job, or the jobs that differ only in their fold."""

    rank: int
    """The setting's rank by the mean of Comparison.metric, from 1. Equal means share a rank. 0 if `note` says why not.
    """
    fields: dict[str, Any]
    """The setting's value of each of Comparison.fields that its jobs agree on."""
    job_ids: list[str]
    """The jobs that stand for the setting, in the order of their folds. A fold that was run twice has one of its jobs
    here: the latest that succeeded.
    """
    folds: int
    """The setting's `data.folds`. 0 if it has no folds."""
    metric: str
    """The setting's own `validation.metric`."""
    scores: dict[str, Spread]
    """Each score and the "loss" of the jobs' best checkpoints, over those of `job_ids` that have one."""
    note: str
    """Why the setting has no rank."""


@dataclass(frozen=True)
class Spread:
    """A score over folds."""

    mean: float
    """The mean."""
    std: float | None
    """The sample standard deviation, which divides by `count` - 1. Unset for one value."""
    count: int
    """The number of values."""


@dataclass(frozen=True)
class DataWait:
    """How much a job is held up by its data."""

    share: float
    """The share of its recent training time that the job spent waiting for data, from 0 to 1."""
    advice: str
    """Where the time went, and what would help."""


@dataclass(frozen=True)
class Rank:
    """One of a job's workers."""

    device: str
    """The device's name on the worker's node, such as "cuda:0"."""
    node: str
    """The machine that Slurm chose. Empty for the daemon's own."""
    memory: MemoryUsage | None
    """The memory use that this worker last reported."""


@dataclass(frozen=True)
class MemoryUsage:
    """A worker's memory, as its allocator counts it."""

    allocated_bytes: int
    """The memory that live tensors hold."""
    max_allocated_bytes: int
    """The peak of `allocated_bytes`."""
    cached_bytes: int
    """The memory taken from the device, including `allocated_bytes`."""
    max_cached_bytes: int
    """The peak of `cached_bytes`."""
    resident_bytes: int
    """The worker's host memory."""
    cache_releases: int
    """How often memory was handed back between phases."""


@dataclass(frozen=True)
class StepRecord:
    """One optimiser step."""

    step: int
    """The step's number, from 1."""
    loss: float
    """The mean training loss over the step's batch."""
    lr: float
    """The learning rate."""
    elapsed_seconds: float
    """Time that the job had run when the step ended."""
    phase: int
    """The phase that the step belongs to, from 1."""
    allocated_bytes: int
    """The most memory that live tensors held during the step."""
    cached_bytes: int
    """The memory taken from the device when the step ended, including what live tensors held."""


@dataclass(frozen=True)
class Validation:
    """One pass over the validation set."""

    step: int
    """The step whose weights were validated."""
    epoch: int
    """The epoch that this step belongs to."""
    loss: float
    """The mean loss over the samples, weighted as in training."""
    top1: float | None
    """Top-1 accuracy, copied from `scores`. Unset if it does not apply to the job."""
    top5: float | None
    """Top-5 accuracy, copied from `scores`. Unset if it does not apply to the job."""
    dice: float | None
    """The mean Dice score, copied from `scores`. Unset if it does not apply to the job."""
    samples: int
    """The number of samples that were scored."""
    scores: dict[str, float]
    """The scores that apply to the job's task, by name."""
    classes: list[ClassScores]
    """The scores of each class, label or target, in the model's order. Lists of jobs and of checkpoints, histories, and
    all but the last message of WatchJob leave them out.
    """
    omitted_classes: int
    """How many of the last classes did not fit into `classes`, which lists 4,096 at most."""
    confusion: list[ConfusionCell]
    """The cells of the confusion matrix that are not 0, largest first. Only from EvaluateJob, where each sample has one
    class.
    """
    omitted_cells: int
    """How many cells did not fit into `confusion`."""
    mistakes: list[Mistake]
    """The samples that the model got wrong, worst first. Only from EvaluateJob."""
    report: str = field(repr=False)
    """The whole validation as one self-contained HTML document, if EvaluateJobRequest.report asked for it."""
    examples: list[Example]
    """A few cases of a segmenting job, lowest Dice first, or a detector's first mistakes. Only from EvaluateJob, if it
    was asked for thumbnails.
    """
    legend: list[LegendEntry]
    """What the examples' colours mean."""


@dataclass(frozen=True)
class ClassScores:
    """How a model does on one class, label or target."""

    name: str
    """The name that the data gives the class, label or target."""
    samples: int
    """The number of validation samples that have this class, label or target."""
    scores: dict[str, float]
    """The scores that are defined for this class, label or target, by name."""


@dataclass(frozen=True)
class ConfusionCell:
    """The samples of one class that were taken for one class, which may be the same."""

    label: str
    """The true class."""
    predicted: str
    """The likeliest class."""
    count: int
    """The number of samples."""


@dataclass(frozen=True)
class Mistake:
    """A sample that a model got wrong."""

    path: str
    """The sample's name within its set."""
    label: str
    """The sample's true class, labels or values, as text."""
    predicted: str
    """The model's predicted class, labels or values, as text."""
    loss: float
    """The loss on this sample."""
    thumbnail: bytes = field(repr=False)
    """A small JPEG of the sample, if it is an image and EvaluateJobRequest.thumbnails asked for it."""
    missed_boxes: int | None
    """For a detector: the photo's objects that it did not find."""
    false_boxes: int | None
    """For a detector: the boxes that it found where the photo has no such object."""


@dataclass(frozen=True)
class Example:
    """A validation case, drawn twice. Of a volume, one slice is drawn."""

    path: str
    """The case's name within its set."""
    dice: float | None
    """The mean Dice score of the classes that the whole case's labels or prediction have. Unset if they have none."""
    truth: bytes = field(repr=False)
    """A JPEG of the image with its true mask or boxes."""
    predicted: bytes = field(repr=False)
    """A JPEG of the image with its predicted mask or boxes."""
    missed_boxes: int | None
    """For a detector: as in Mistake."""
    false_boxes: int | None
    """For a detector: as in Mistake."""


@dataclass(frozen=True)
class LegendEntry:
    """A colour in which masks or boxes are drawn."""

    name: str
    """The class's name, or "ignored" for the pixels that are left out of the scores."""
    color: str
    """As "#rrggbb"."""


@dataclass(frozen=True)
class Checkpoint:
    """A complete checkpoint."""

    step: int
    """The steps that were done when the checkpoint was saved."""
    path: str
    """The checkpoint's folder on the daemon's machine."""
    bytes: int
    """The total size of the checkpoint's files."""
    validation: Validation | None
    """The validation of this step, if it was validated."""
    create_time: datetime | None
    """When the checkpoint was saved."""


@dataclass(frozen=True)
class Plan:
    """The memory and work of a job, known before it starts."""

    peak_bytes: int
    """The device's memory that the largest phase takes."""
    min_bytes: int
    """The smallest memory budget that the job fits."""
    spec: dict[str, Any] = field(repr=False)
    """The job's spec, with every default filled in and every path absolute."""
    warnings: list[str]
    """What the caller should know, such as why the job would be refused."""
    phases: list[PhasePlan]
    """The plan of each phase, in order. A job without `phases` has one."""
    total_steps: int
    """The optimiser steps of all phases together."""
    parameters: int
    """The number of trained weights."""
    device: str
    """The device that the plan is for."""
    capacity_bytes: int
    """The memory that the daemon may hand out on the plan's device."""
    gpu_model: str
    """The only model of GPU that the plan holds for; empty for a CPU."""
    host_bytes: int
    """The most host memory that any phase takes on a GPU. 0 on a CPU, where `peak_bytes` covers it."""
    estimate: bool
    """True if the plan was made from a description of a GPU, for PlanJobRequest.for_device."""
    budget_bytes: int
    """What the plan had to fit into: memory.budget or, without one, the device's capacity."""
    picture: str = field(repr=False)
    """The plan as an SVG document, if PlanJobRequest.picture asked for it."""
    draft: dict[str, Any] = field(repr=False)
    """The short job file that was planned, if PlanJobRequest.draft asked for one."""
    input_extensions: list[str]
    """The extensions of the files that Predict takes for this job, in lower case. Clients search folders by them."""
    predicts_masks: bool
    """Whether Predict answers with a mask for each file."""
    estimated_seconds: float
    """An estimate of the job's running time: every phase's steps and validations, if data keeps up. 0 where the phases
    have no `estimated_step_seconds`.
    """
    choices: list[Choice]
    """What a model that configures itself chose for the fields that the job left open."""
    predicts_boxes: bool
    """Whether Predict answers with boxes."""
    input_names: list[str]
    """The graph's inputs, if they are fed by name."""


@dataclass(frozen=True)
class Choice:
    """A field of the spec that was chosen from the data, the memory or the time."""

    field: str
    """Its path in a job file, such as "data.spacing"."""
    value: str
    """As a job file would give it."""
    reason: str
    """Why it has that value."""


@dataclass(frozen=True)
class PhasePlan:
    """One phase of a plan."""

    peak_bytes: int
    """The device's memory that the phase takes: state, arena and reserve together, and on a CPU the data too."""
    state_bytes: int
    """Weights, running statistics and the optimiser's state."""
    arena_bytes: int
    """Activations, gradients and workspaces, for training and validation alike."""
    live_bytes: int
    """The most of the arena that is in use at one time: no placement could take less."""
    recompute_fraction: float
    """Work that activation checkpointing repeats to save memory, over the work of a step."""
    data_bytes: int
    """The data set's index, the prefetch ring, the decoders and the staging buffers. Always host memory."""
    reserve_bytes: int
    """On a CPU, the worker's code, stacks and libraries. On a GPU, its context, libraries and kernels."""
    epochs: int
    """Passes over the training set."""
    steps: int
    """Optimiser steps."""
    batch: int
    """Samples per optimiser step."""
    shape: list[int]
    """A sample's spatial extents."""
    step_flops: float
    """Floating-point operations of one step's convolutions and matrix products."""
    kernels: int
    """The kernels that one step launches on each device, over all its micro-batches. On a GPU, this is for the case
    that traind's kernel wins wherever the tuner races it against a library's product plus separate passes.
    """
    train_samples: int
    """The size of the training set."""
    validation_samples: int
    """The size of the validation set."""
    host_bytes: int
    """The host memory that a GPU's worker takes, data included. 0 on a CPU, where peak_bytes covers it."""
    min_bytes: int
    """The smallest budget that this phase fits."""
    micro_batch: int
    """The samples that pass through the model at a time. It equals `batch` unless gradients are accumulated."""
    largest_tensors: list[PlannedTensor]
    """The largest tensors that are live at the peak, largest first."""
    tradeoffs: list[Tradeoff]
    """What other budgets would give, from the most memory to the least."""
    max_batch: int
    """The largest batch that fits the budget, or 0 if none does."""
    moved_bytes: int
    """The bytes that those `kernels` read and write."""
    estimated_step_seconds: float
    """An estimate of a step's time, from a roofline. 0 on a CPU, and on a GPU whose peaks are not known."""
    estimated_validation_seconds: float
    """The same for one pass over the validation set."""
    if_libraries_win: StepCost | None
    """A step if the libraries win every race. Unset on a CPU."""


@dataclass(frozen=True)
class StepCost:
    """What one training step takes of a GPU."""

    kernels: int
    """The kernels that the step launches."""
    moved_bytes: int
    """The bytes that they read and write."""
    estimated_step_seconds: float
    """An estimate of their time, from a roofline. 0 on a GPU whose peaks are not known."""


@dataclass(frozen=True)
class PlannedTensor:
    """A tensor in a phase's arena."""

    layer: str
    """The module that the tensor belongs to, such as "layer1.0.conv1"."""
    bytes: int
    """The tensor's size."""
    op: str
    """The op that produces the tensor."""


@dataclass(frozen=True)
class Tradeoff:
    """The memory and the extra work of a phase under another budget."""

    peak_bytes: int
    """The device's memory that the phase would take."""
    recompute_fraction: float
    """The work that activation checkpointing would repeat, over the work of a step."""


@dataclass(frozen=True)
class Prediction:
    """What a model makes of one sample."""

    path: str
    """The file, as the caller named it."""
    label: str
    """The name of the likeliest class."""
    probabilities: list[float]
    """The probability of each class or label, in the order of PredictResponse.classes."""
    index: int
    """The sample's position, from 0, in a file that holds several."""
    values: list[float]
    """A regression's outputs, in the targets' own units."""
    mask: str
    """For a segmenting job: the file that holds its labels."""
    error: str
    """Why the file could not be read, if it could not."""
    labels: list[str]
    """For multi-label jobs: the labels whose probability is over a half."""
    overlay: str
    """The PNG file that shows the mask or the boxes over the input, if PredictRequest.overlay asked for it."""
    boxes: list[Box]
    """For a detector: the objects that it found, best first."""
    embedding: list[float]
    """What the model's head sees, if PredictRequest.embeddings asked for it."""
    outputs: dict[str, Output]
    """For the task "custom": the sample's part of each of the graph's outputs, by name."""


@dataclass(frozen=True)
class Output:
    """One sample's part of a graph's output."""

    shape: list[int]
    """Its extents, without that of the batch."""
    values: list[float]
    """Its numbers, with the last axis varying fastest."""


@dataclass(frozen=True)
class Box:
    """An object that a detector found, in the pixels of the upright photo."""

    label: str
    """The name of its class."""
    score: float
    """From 0 to 1: how sure the model is of the class and of the box's fit."""
    x: float
    """The distance of its left edge from the photo's."""
    y: float
    """The distance of its top edge from the photo's."""
    width: float
    """Its extent from left to right."""
    height: float
    """Its extent from top to bottom."""


@dataclass(frozen=True)
class Profile:
    """The kernels of one training step, as they were timed."""

    device: str
    """Where the step ran."""
    phase: int
    """The phase that was profiled, from 1."""
    batch: int
    """The samples in the step."""
    shape: list[int]
    """A sample's spatial extents."""
    step_seconds: float
    """The time of the whole step."""
    kernels: list[KernelProfile]
    """The kernel launches, in the order in which they ran."""
    warnings: list[str]
    """Why the times may mislead."""


@dataclass(frozen=True)
class KernelProfile:
    """One launch of a kernel."""

    layer: str
    """The module that the kernel belongs to, such as "layer1.0.conv1"."""
    op: str
    """What the kernel computes."""
    seconds: float
    """The time that the launch took."""
    flops: float
    """Floating-point operations."""
    bytes: int
    """The bytes that the launch reads and writes."""


@dataclass(frozen=True)
class Cache:
    """The cache of what the daemon can make or fetch again."""

    limit_bytes: int
    """The daemon's --cache-limit."""
    bytes: int
    """The disk space that its entries take."""
    in_use_bytes: int
    """The part of `bytes` that running jobs hold."""
    kinds: list[CachePart]
    """One for each kind of entry."""
    fetched_bytes: int
    """The bytes that workers have read from buckets since the daemon started."""


@dataclass(frozen=True)
class CachePart:
    """The cache's entries of one kind."""

    kind: str
    """"objects" from buckets, "indexes" of shards, preprocessed "volumes" or decoded "photos"."""
    entries: int
    """Their number."""
    bytes: int
    """The disk space that they take."""
    in_use_bytes: int
    """The part of `bytes` that running jobs hold."""
    hits: int
    """The reads that the cache has answered since the daemon started."""
    misses: int
    """The reads that had to be fetched or made since the daemon started."""
    hit_rate: float | None
    """The share of those reads that were hits, from 0 to 1. Absent if there were none."""


@dataclass(frozen=True)
class ClearedCache:
    """What has been cleared."""

    removed_entries: int
    """The number of entries that were removed."""
    removed_bytes: int
    """The disk space that they took."""
    cache: Cache | None
    """What is left."""


@dataclass(frozen=True)
class Device:
    """Something that jobs run on."""

    name: str
    """The name that --devices takes, such as "cpu", "cpu:1" or "cuda:0"."""
    description: str
    """The device's model, for people to read."""
    capacity_bytes: int
    """The memory that the daemon may hand out."""
    reserved_bytes: int
    """The memory that is reserved for running jobs, and for the evaluations, predictions and profiles beside them."""
    job_ids: list[str]
    """The jobs that are running on the device."""
    cores: list[int]
    """The CPU cores that the device's workers run on."""
    gpu: Gpu | None
    """The GPU's properties. Unset for a CPU."""
    warnings: list[str]
    """Why jobs may run slower than they should on this device. Each job that is planned for it gets these warnings."""


@dataclass(frozen=True)
class Gpu:
    """What a plan for a GPU depends on."""

    model: str
    """The GPU's model, such as "NVIDIA H100 80GB HBM3"."""
    architecture: str
    """The GPU's architecture, such as "sm_90" or "gfx90a"."""
    lanes: int
    """The threads of a warp."""
    multiprocessors: int
    """Streaming multiprocessors, or compute units."""
    memory_bytes: int
    """The GPU's total memory."""
    has_bf16: bool
    """Whether the GPU computes in bf16."""
    driver: str
    """The version of the vendor's driver."""
    libraries: list[Library]
    """The vendor's libraries that traind uses on this GPU."""
    disabled: list[str]
    """The features that --gpu-disable has turned off."""
    context_bytes: int
    """The GPU memory that its context and libraries take, as measured when the daemon started."""
    reserve_bytes: int | None
    """What --gpu-reserve gives every plan in place of the measured reserve."""


@dataclass(frozen=True)
class Library:
    """A GPU vendor's library."""

    name: str
    """The library's name, such as "cuDNN" or "NCCL"."""
    version: str
    """The library's version. Empty if it cannot be loaded."""
    problem: str
    """Why the library cannot be used, and the remedy. Empty if it works."""


@dataclass(frozen=True)
class Upload:
    """Files that a client has sent. They never change."""

    uri: str
    """"upload://NAME". The same files get the same name, and "upload://NAME/PATH" names something inside."""
    files: int
    """The number of files."""
    bytes: int
    """The files' size in all."""
    owner: str
    """Who sent it. Only that owner's jobs, and an admin's, can read it."""
    source: str
    """What it was made from, such as a folder's name."""
    finished: bool
    """False while some of its files are missing."""
    create_time: datetime | None
    """When it was first sent."""
    expire_time: datetime | None
    """When it will be removed. Unset while a stored job names it."""
    jobs: list[str]
    """The owner's stored jobs that name it, newest first, up to 10."""
