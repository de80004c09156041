"""Writes the reference tables in docs/ from the built programs. With --check, fails if they are stale.

A table lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`. The job file's schema has no defaults, so
the Default column of its tables is written by hand, and is kept.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^(<!-- generated: (\w+) -->\n)(.*?)(?=^<!-- end -->$)", re.M | re.S)
Rows = Iterator[list[str]]


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:].removesuffix(".")


def table(header: list[str], rows: Rows) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |\n" for row in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def type_of(field: dict[str, Any]) -> str:
    if "enum" in field:
        return code(field["enum"])
    if "enum" in field.get("items", {}):
        return f"list of {type_of(field['items'])}"
    if "items" in field:
        return f"list of {type_of(field['items'])}s"
    kind = field.get("type", "object")
    return (kind if isinstance(kind, str) else ", ".join(kind)).replace("array", "list")


def help_entries(text: str, section: str) -> dict[str, str]:
    """The names and meanings under one heading of a program's help. A long name has its meaning on the next line."""
    body = text.partition(f"\n{section}:\n")[2].partition("\n\n")[0]
    entries = {}
    for name, meaning in re.findall(r"^  (\S.*?)(?: {2,}|\n {3,})(\S.*)", body, re.M):
        entries[re.sub(r" (Excludes:|Needs:|REQUIRED|\.\.\.).*", "", name).replace(",-", ", -")] = meaning
    return entries


class Reference:
    def __init__(self, programs: Path) -> None:
        self.programs = programs
        self.schema = json.loads(self.run("trainctl", "schema"))
        self.records = json.loads(self.run("traind-worker", "--records"))
        self.commands = {
            name: self.run("trainctl", name, "--help")
            for name in help_entries(self.run("trainctl", "--help"), "Commands")
        }

    def run(self, program: str, *arguments: str) -> str:
        return subprocess.check_output([self.programs / program, *arguments], text=True)

    def block(self, name: str, old: str) -> str:
        if name.endswith("Spec"):
            return table(["Field", "Type", "Default", "Meaning"], self.fields(name, old))
        header, rows = {
            "tasks": (["`task`", "Learns", "Losses, and their keys", "Scores", "Default metric"], self.tasks),
            "formats": (["`format`", "`train` is", "Tasks", "Held out", "Its own keys"], self.formats),
            "commands": (["Command", "Does"], self.usages),
            "options": (["Option", "Of", "Meaning"], self.options),
            "flags": (["Flag", "Meaning"], self.flags),
            "routes": (["Route", "Does", "Body", "Query", "Reply"], self.routes),
        }[name]
        return table(header, rows())

    def fields(self, message: str, old: str) -> Rows:
        defaults = dict(re.findall(r"^\| `(\w+)` \|[^|]*\|([^|]*)\|", old, re.M))
        definition = self.schema if message == "JobSpec" else self.schema["definitions"][message]
        for name, field in definition["properties"].items():
            if name != "$schema":
                yield [f"`{name}`", type_of(field), defaults.get(name, "").strip(), sentence(field["description"])]

    def tasks(self) -> Rows:
        for task in self.records["tasks"]:
            losses = [f"`{one['name']}`" + (f" ({code(one['keys'])})" if one["keys"] else "") for one in task["losses"]]
            scores = code(task["scores"])
            yield [f"`{task['name']}`", sentence(task["learns"]), "; ".join(losses), scores, f"`{task['metric']}`"]

    def formats(self) -> Rows:
        for one in self.records["formats"]:
            held_out = f"{one['validation_fraction']:g}"
            yield [f"`{one['name']}`", sentence(one["layout"]), code(one["tasks"]), held_out, code(one["keys"])]

    def usages(self) -> Rows:
        for text in self.commands.values():
            summary, usage = text.splitlines()[:2]
            yield [f"`{usage.removeprefix('Usage: trainctl ').replace(' [OPTIONS]', '')}`", summary]

    def options(self) -> Rows:
        users: dict[tuple[str, str], list[str]] = {}
        for command, text in self.commands.items():
            for option in help_entries(text, "Options").items():
                users.setdefault(option, []).append(command)
        for (name, meaning), commands in users.items():
            yield [f"`{name}`", "All" if len(commands) == len(self.commands) else code(commands), meaning]

    def flags(self) -> Rows:
        for name, meaning in help_entries(self.run("traind", "--help"), "Options").items():
            yield [f"`{name}`", meaning]

    def openapi(self) -> Any:
        """Only a running daemon gives this document."""
        with tempfile.TemporaryDirectory() as state:
            flags = ["--state-dir", state, "--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0", "--devices", "cpu"]
            with subprocess.Popen([self.programs / "traind", *flags], stderr=subprocess.DEVNULL) as daemon:
                try:
                    announcement = Path(state, "daemon.json")
                    while not announcement.exists():
                        if daemon.poll() is not None:
                            sys.exit(f"traind {' '.join(flags)} did not start")
                        time.sleep(0.02)
                    url = f"http://{json.loads(announcement.read_text())['http']}/openapi.json"
                    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))
                finally:
                    daemon.terminate()

    def routes(self) -> Rows:
        def content(part: dict[str, Any]) -> str:
            kinds = part.get("content", {}).items()
            return code(
                body["schema"]["$ref"].rpartition("/")[2] if kind == "application/json" else kind
                for kind, body in kinds
            )

        for path, methods in self.openapi()["paths"].items():
            for method, call in methods.items():
                yield [
                    f"`{method.upper()} {path}`",
                    sentence(call["description"].partition(". ")[0]),
                    content(call.get("requestBody", {})),
                    code(one["name"] for one in call.get("parameters", []) if one["in"] == "query"),
                    content(call["responses"]["200"]),
                ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--bin", type=Path, default=ROOT / "build/bin", help="the programs' folder")
    parser.add_argument("--docs", type=Path, default=ROOT / "docs", help="the pages' folder")
    options = parser.parse_args()
    reference = Reference(options.bin)
    stale = []
    for page in sorted(options.docs.glob("*.md")):
        old = page.read_text()
        # Markdown needs empty lines between a comment and a table.
        new = BLOCK.sub(lambda found: f"{found[1]}\n{reference.block(found[2], found[3])}\n", old)
        if new != old:
            stale.append(page.name)
            if not options.check:
                page.write_text(new)
    if options.check and stale:
        sys.exit(f"stale tables in {', '.join(stale)}; run scripts/generate_docs.py")


if __name__ == "__main__":
    main()
