from typing import Self

from tqdm.auto import tqdm

from .messages import Job, JobState

# The speed and the time left are the daemon's: they hold from the first update, and across pauses.
LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}"


class ProgressBar:
    """A job's steps, on standard error or in a notebook."""

    def __init__(self, job: Job, is_shown: bool) -> None:
        self._bar = tqdm(desc=job.id, total=job.total_steps, bar_format=LAYOUT, miniters=0, disable=not is_shown)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def show(self, job: Job) -> None:
        notes = [f"loss {job.loss:.4g}"] if job.step else []
        metric = job.spec.get("validation", {}).get("metric")
        scores = {"loss": job.validation.loss} | job.validation.scores if job.validation else {}
        if metric in scores:
            notes.append(f"validation {metric} {scores[metric]:.4g}")
        if job.state != JobState.RUNNING:
            notes.append(job.state)
        elif job.samples_per_second:
            notes.append(f"{job.samples_per_second:.1f} samples/s, {tqdm.format_interval(job.eta_seconds)} left")
        self._bar.total = job.total_steps  # With max_seconds, it is known only once the job has timed itself.
        self._bar.set_postfix_str(", ".join(notes), refresh=job.state != JobState.RUNNING)
        self._bar.update(job.step - self._bar.n)
