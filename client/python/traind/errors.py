from .messages import Job


class Error(Exception):
    """A call was refused, or failed. `status` is gRPC's name for how, such as "NOT_FOUND" or "UNAVAILABLE"."""

    def __init__(self, status: str, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message


class JobFailed(Exception):
    """A job that was waited for has failed, or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"job {self.job.id} {self.job.state}" + (f": {self.job.reason}" if self.job.reason else "")
