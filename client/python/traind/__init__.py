"""Submits jobs to a traind daemon, follows them and fetches their results."""

from .client import Client
from .errors import Error, JobFailed
from .messages import (
    Box,
    Cache,
    CachePart,
    Checkpoint,
    ClassScores,
    ClearedCache,
    ConfusionCell,
    Device,
    Event,
    Example,
    Identity,
    Job,
    JobState,
    LegendEntry,
    Mistake,
    Output,
    Plan,
    Prediction,
    Profile,
    StepRecord,
    Token,
    Validation,
)
from .replies import History, Predictions
from .tracking import track

__version__ = "0.1.0"

__all__ = [
    "Box",
    "Cache",
    "CachePart",
    "Checkpoint",
    "ClassScores",
    "ClearedCache",
    "Client",
    "ConfusionCell",
    "Device",
    "Error",
    "Event",
    "Example",
    "History",
    "Identity",
    "Job",
    "JobFailed",
    "JobState",
    "LegendEntry",
    "Mistake",
    "Output",
    "Plan",
    "Prediction",
    "Predictions",
    "Profile",
    "StepRecord",
    "Token",
    "Validation",
    "track",
]
