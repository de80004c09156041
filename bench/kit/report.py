"""What the kit found."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from host import Json, Trained

Verdict = Literal["ok", "FAILED", "skipped"]


def mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


@dataclass
class Row:
    name: str
    verdict: Verdict
    detail: str
    figures: Json = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name:<38} {self.verdict:<8} {self.detail}"


class Report:
    """Each row is printed and saved as it comes, so a run that is cut short leaves what it had."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows: list[Row] = []

    def add(self, name: str, verdict: Verdict | bool, detail: str, figures: Json | None = None) -> None:
        if isinstance(verdict, bool):
            verdict = "ok" if verdict else "FAILED"
        self.rows.append(row := Row(name, verdict, detail, figures or {}))
        print(row, flush=True)
        (self.folder / "summary.txt").write_text("".join(f"{row}\n" for row in self.rows))
        (self.folder / "report.json").write_text(json.dumps([asdict(row) for row in self.rows], indent=2) + "\n")

    @contextmanager
    def going_on(self, name: str) -> Iterator[None]:
        """Whatever goes wrong in the block becomes a failed row, and the run goes on."""
        try:
            yield
        except Exception as error:
            self.add(name, False, str(error) or repr(error))

    def add_memory(self, name: str, trained: Trained) -> None:
        name, peak, planned = f"{name}, memory", trained.smi_peak_bytes, int(trained.job["planned_bytes"])
        if peak is None:
            self.add(name, "skipped", f"nvidia-smi does not watch this device; {mib(planned)} planned")
        else:
            figures = {"smi_peak_bytes": peak, "planned_bytes": planned}
            self.add(name, 0 < peak <= planned, f"{mib(peak)} in nvidia-smi, {mib(planned)} planned", figures)

    def count(self, verdict: Verdict) -> int:
        return sum(row.verdict == verdict for row in self.rows)
