"""The commands in docs/ work as they are written.

A page's ```sh blocks run in order, as one script, beside a daemon unless they start one. The folder holds job.json,
small data under the names that the pages use, and quick stand-ins for the job files in examples/, which test_recipes.py
checks at full size. The word ID stands for a finished job. A block that needs more than that is fenced ```sh no-run,
and only its flags are checked.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import cache

import pytest

from harness import BIN, ROOT, TIMEOUT, Daemon, Trainctl, environment, tiny_job
from sample_data import write_image_folder

PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in sorted((ROOT / "docs").rglob("*.md"))}
STARTS_DAEMON = re.compile(r"^(traind [^&#\n]*)&.*", re.M)
# A person would wait for it, and stop it in the end.
START_AND_WAIT = r"""\1 --grpc 127.0.0.1:0 --http 127.0.0.1:0 & trap "kill $!; wait" EXIT
until test -e state/daemon.json; do kill -0 $!; sleep 0.02; done"""


def pages_with(fence):
    blocks = {page: re.findall(rf"^```{fence}\n(.*?)^```", text, re.M | re.S) for page, text in PAGES.items()}
    return [pytest.param("".join(found), id=page) for page, found in blocks.items() if found]


@pytest.fixture
def folder(tmp_path):
    """A user's working folder, in their home."""
    folder = tmp_path / "project"
    for name in ("photos", "train", "val"):
        write_image_folder(folder / name, 12)
    for name in ("photo.jpg", "new-photo.jpg"):
        shutil.copy(folder / "photos/blue/0.jpg", folder / name)
    shutil.copytree(ROOT / "examples", folder / "examples")
    job = tiny_job(data={"train": str(folder / "photos")}, batch=8)
    for path in [folder / "job.json", *folder.glob("examples/*.json")]:
        path.write_text(json.dumps(job))
    (folder / "state").mkdir()
    for link, target in {folder / "build/bin": BIN, tmp_path / ".local/state/traind": folder / "state"}.items():
        link.parent.mkdir(parents=True)
        link.symlink_to(target)
    return folder


@pytest.mark.parametrize("script", pages_with("sh"))
def test_a_pages_commands_run(script, folder):
    variables = environment(
        HOME=str(folder.parent),
        XDG_STATE_HOME=str(folder.parent / ".local/state"),
        PATH=f"{BIN}:{ROOT / 'build/venv/bin'}:{ROOT / 'build/tools'}:{os.environ['PATH']}",
        no_proxy="*",
    )
    script = re.sub(r"(?<=[ =])(/data|/usr/share/datasets)\b", str(folder), script)
    script, starts = STARTS_DAEMON.subn(START_AND_WAIT, script)
    with ExitStack() as stack:
        if not starts:
            daemon = stack.enter_context(Daemon(folder))
            script = re.sub(r"(127\.0\.0\.1|localhost):7070", daemon.grpc, script)
            script = re.sub(r"(127\.0\.0\.1|localhost):7071", daemon.http, script)
            variables["TRAIND_TOKEN"] = (daemon.ctl.state / "token").read_text().strip()
        if re.search(r"\bID\b", script):
            script = re.sub(r"\bID\b", Trainctl(folder).train("job.json")["id"], script)
        command = ["bash", "-euxo", "pipefail", "-c", script]
        subprocess.run(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, check=True, timeout=TIMEOUT)


@pytest.mark.parametrize("script", pages_with("python"))
def test_a_pages_python_runs(script, folder):
    variables = environment(XDG_STATE_HOME=str(folder.parent / ".local/state"), PYTHONPATH=str(ROOT / "client/python"))
    with Daemon(folder):
        subprocess.run([sys.executable, "-c", script], cwd=folder, env=variables, check=True, timeout=TIMEOUT)


@cache
def help_of(program, *command):
    result = subprocess.run([BIN / program, *command, "--help"], capture_output=True, text=True)
    return result.stdout + result.stderr


@pytest.mark.parametrize("script", pages_with("sh no-run"))
def test_the_other_commands_have_known_flags(script):
    commands = re.findall(r"^  (\w+) ", help_of("trainctl"), re.M)
    invocation = r"(?:^|\$\(|&& |build/bin/|^sudo |^\w+=\S+ )(trainctl|traind-worker|traind) ([^#|&;)\n]*)"
    for program, arguments in re.findall(invocation, script.replace("\\\n", ""), re.M):
        words = arguments.split()
        known = help_of(program)
        if program == "trainctl":
            known += help_of(program, next(word for word in words if word in commands))
        flags = {word.partition("=")[0] for word in words if re.match("--?[a-z]", word)}
        assert flags <= set(re.findall(r"--?[a-z][a-z-]*", known)), arguments


def test_links_lead_to_files_and_headings():
    broken = []
    for page, text in (PAGES | {"README.md": (ROOT / "README.md").read_text()}).items():
        prose = re.sub(r"```.*?```", "", text, flags=re.S)
        for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = (ROOT / page).parent / file if file else ROOT / page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page}: {file}#{anchor}")
    assert broken == []
