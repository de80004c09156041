"""The daemon's replies. The files in proto/traind/v1 say what each field means."""

from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass
from datetime import datetime
from enum import StrEnum, auto
from functools import cache
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


class JobState(StrEnum):
    QUEUED = auto()
    RUNNING = auto()
    PAUSED = auto()
    SUCCEEDED = auto()
    FAILED = auto()
    CANCELLED = auto()


@dataclass(frozen=True)
class MemoryUsage:
    allocated_bytes: int
    max_allocated_bytes: int
    cached_bytes: int
    max_cached_bytes: int
    resident_bytes: int
    cache_releases: int


@dataclass(frozen=True)
class Rank:
    device: str
    node: str
    memory: MemoryUsage | None


@dataclass(frozen=True)
class Validation:
    step: int
    epoch: int
    loss: float
    top1: float | None
    top5: float | None
    dice: float | None
    samples: int


@dataclass(frozen=True)
class Job:
    id: str
    state: JobState
    reason: str
    spec: dict[str, Any] = field(repr=False)
    warnings: list[str]
    step: int
    total_steps: int
    eta_seconds: float
    skipped_samples: int
    validation: Validation | None
    loss: float
    lr: float
    samples_per_second: float
    epoch: int
    phase: int
    device: str
    planned_bytes: int
    memory: MemoryUsage | None
    attempt: int
    create_time: datetime | None
    start_time: datetime | None
    end_time: datetime | None
    planned_host_bytes: int
    gpu_model: str
    min_bytes: int
    queue_position: int
    train_samples: int
    validation_samples: int
    ranks: list[Rank]
    best_validation: Validation | None

    @property
    def has_ended(self) -> bool:
        return self.state in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


@dataclass(frozen=True)
class StepRecord:
    step: int
    loss: float
    lr: float
    elapsed_seconds: float
    phase: int
    allocated_bytes: int
    cached_bytes: int


@dataclass(frozen=True)
class History:
    steps: Sequence[StepRecord]
    validations: Sequence[Validation]


@dataclass(frozen=True)
class Checkpoint:
    step: int
    path: str
    bytes: int
    validation: Validation | None
    create_time: datetime | None


@dataclass(frozen=True)
class PlannedTensor:
    layer: str
    bytes: int
    op: str


@dataclass(frozen=True)
class Tradeoff:
    peak_bytes: int
    recompute_fraction: float


@dataclass(frozen=True)
class PhasePlan:
    peak_bytes: int
    state_bytes: int
    arena_bytes: int
    live_bytes: int
    recompute_fraction: float
    data_bytes: int
    reserve_bytes: int
    epochs: int
    steps: int
    batch: int
    shape: list[int]
    step_flops: float
    kernels: int
    train_samples: int
    validation_samples: int
    host_bytes: int
    min_bytes: int
    micro_batch: int
    largest_tensors: list[PlannedTensor]
    tradeoffs: list[Tradeoff]
    max_batch: int


@dataclass(frozen=True)
class Plan:
    peak_bytes: int
    min_bytes: int
    spec: dict[str, Any] = field(repr=False)
    warnings: list[str]
    phases: list[PhasePlan]
    total_steps: int
    parameters: int
    device: str
    capacity_bytes: int
    gpu_model: str
    host_bytes: int
    estimate: bool
    budget_bytes: int
    picture: str = field(repr=False)


@dataclass(frozen=True)
class Prediction:
    path: str
    label: str
    probabilities: list[float]
    index: int
    values: list[float]
    mask: str
    error: str


@dataclass(frozen=True)
class Predictions:
    classes: list[str]
    step: int
    predictions: Sequence[Prediction]


@dataclass(frozen=True)
class KernelProfile:
    layer: str
    op: str
    seconds: float
    flops: float
    bytes: int


@dataclass(frozen=True)
class Profile:
    device: str
    phase: int
    batch: int
    shape: list[int]
    step_seconds: float
    kernels: list[KernelProfile]
    warnings: list[str]


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    problem: str


@dataclass(frozen=True)
class Gpu:
    model: str
    architecture: str
    lanes: int
    multiprocessors: int
    memory_bytes: int
    has_bf16: bool
    driver: str
    libraries: list[Library]
    disabled: list[str]
    context_bytes: int
    reserve_bytes: int | None


@dataclass(frozen=True)
class Device:
    name: str
    description: str
    capacity_bytes: int
    reserved_bytes: int
    job_ids: list[str]
    cores: list[int]
    gpu: Gpu | None
    warnings: list[str]


_fields_of = cache(get_type_hints)


def decode(kind: type[T], value: Any) -> T:
    """Reads protobuf's JSON mapping. A newer daemon's fields are left out, and those that an older one lacks are 0."""
    return cast(T, _decode(kind, value))


def _decode(kind: Any, value: Any) -> Any:
    if isinstance(kind, UnionType):
        return None if value is None else _decode(get_args(kind)[0], value)
    if value is None:
        return kind()
    if kind == list[float]:  # There may be millions.
        return list(map(float, value))
    if get_origin(kind) is list:
        return [_decode(get_args(kind)[0], element) for element in value]
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(**{name: _decode(part, value.get(name)) for name, part in _fields_of(kind).items()})
    if kind is JobState:
        return JobState[value.removeprefix("JOB_STATE_")]
    return datetime.fromisoformat(value) if kind is datetime else kind(value)
