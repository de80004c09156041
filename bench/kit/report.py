"""What the kit found."""

import csv
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from host import Json, NotRunError

# What is "skipped" does not apply to this machine. What is "not run" does, and is still unknown.
Verdict = Literal["ok", "FAILED", "not run", "skipped"]


def as_cell(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run, such as a layer's name from an ONNX graph."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" \n").startswith(tuple("=+-@\t\r")) else value


def mib(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


@dataclass
class Row:
    name: str
    verdict: Verdict
    detail: str
    figures: Json = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name:<42} {self.verdict:<8} {self.detail}"


class Report:
    """Only keeps its rows, as for a second try."""

    def __init__(self) -> None:
        self.rows: list[Row] = []

    def add(self, name: str, verdict: Verdict | bool, detail: str, figures: Json | None = None) -> None:
        if isinstance(verdict, bool):
            verdict = "ok" if verdict else "FAILED"
        self.rows.append(Row(name, verdict, detail, figures or {}))

    def add_file(self, name: str, text: str) -> None:
        pass

    def add_to_table(self, name: str, records: list[Json]) -> None:
        pass

    @contextmanager
    def going_on(self, name: str) -> Iterator[None]:
        """Whatever goes wrong in the block becomes a row, and the run goes on."""
        try:
            yield
        except NotRunError as error:
            self.add(name, "not run", str(error))
        except Exception as error:
            self.add(name, False, str(error) or repr(error))

    def count(self, verdict: Verdict) -> int:
        return sum(row.verdict == verdict for row in self.rows)


class SavedReport(Report):
    """Prints and saves everything as it comes, so a run that is cut short leaves what it had."""

    def __init__(self, folder: Path, command: str) -> None:
        super().__init__()
        self._folder, self._command = folder, command
        self._tables: dict[str, list[Json]] = {}

    def add(self, name: str, verdict: Verdict | bool, detail: str, figures: Json | None = None) -> None:
        super().add(name, verdict, detail, figures)
        print(self.rows[-1], flush=True)
        self.add_file(f"{self._command}.txt", "".join(f"{row}\n" for row in self.rows))
        self.add_file(f"{self._command}.json", json.dumps([asdict(row) for row in self.rows], indent=2) + "\n")

    def add_file(self, name: str, text: str) -> None:
        (self._folder / name).write_text(text)

    def add_to_table(self, name: str, records: list[Json]) -> None:
        if not records:
            return
        table = self._tables.setdefault(name, [])
        table += records
        with (self._folder / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, table[0].keys())
            writer.writeheader()
            writer.writerows({key: as_cell(value) for key, value in record.items()} for record in table)
