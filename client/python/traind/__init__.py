"""Submits jobs to a traind daemon, follows them and fetches their results."""

from .client import Client
from .errors import Error, JobFailed
from .messages import (
    Checkpoint,
    Device,
    History,
    Job,
    JobState,
    Plan,
    Prediction,
    Predictions,
    Profile,
    StepRecord,
    Validation,
)

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "Client",
    "Device",
    "Error",
    "History",
    "Job",
    "JobFailed",
    "JobState",
    "Plan",
    "Prediction",
    "Predictions",
    "Profile",
    "StepRecord",
    "Validation",
]
