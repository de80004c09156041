"""Job files as people really save them, and those past the limits."""

import json
import re

import pytest

from harness import Daemon, light_job, tiny_job
from sample_data import write_image_folder

PHOTOS = "données d'été/mes photos"
CLEAN = json.dumps(tiny_job(name="été", data={"train": PHOTOS, "validation_fraction": 0}), indent=2, ensure_ascii=False)


@pytest.fixture(scope="module")
def ctl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad input")
    write_image_folder(folder / PHOTOS, 9)
    with Daemon(folder) as daemon:
        yield daemon.ctl


def saved(ctl, contents, name="job.json"):
    (ctl.folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return name


def test_a_job_file_means_the_same_however_it_was_saved(ctl):
    expected = ctl.json("plan", saved(ctl, CLEAN))
    assert expected["spec"]["data"]["train"] == str(ctl.folder / PHOTOS)
    from_notepad = CLEAN.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n"
    escaped = json.dumps({"$schema": "job.schema.json"} | json.loads(CLEAN), indent="\t")
    assert ctl.json("plan", saved(ctl, from_notepad, "mon modèle (1).JSON")) == expected
    assert ctl.json("plan", saved(ctl, escaped)) == expected


NEAR_MISSES = {
    "trailing comma": (CLEAN.replace("0.001", "0.001,"), "line 16"),
    "missing comma": (CLEAN.replace('"size": 8,', '"size": 8'), "line 11"),
    "comment": (CLEAN.replace('"size": 8,', '"size": 8, // small'), "line 10"),
    "curly quotes": (CLEAN.replace('"sgd"', "\u201csgd\u201d"), "line 14"),
    "decimal comma": (CLEAN.replace("0.001", '"0,001"'), "optimizer.lr"),
    "backslashes": (CLEAN.replace("/", "\\"), "line 7"),
    "Latin-1": (CLEAN.encode("latin-1"), "line 7.*UTF-8"),
    "UTF-16": (CLEAN.encode("utf-16"), "line 1.*UTF-8"),
    "text after a NUL": (CLEAN + '\0{"epochs": 5}', "line 18"),
    "duplicate": (CLEAN.replace('"size": 8,', '"size": 8, "size": 9,'), 'duplicate key "size"'),
    "misspelt": (CLEAN.replace("epochs", "epoch"), 'did you mean "epochs"'),
    "wrong type": (CLEAN.replace('"batch": 4', '"batch": [4]'), "batch must be a number"),
    "out of range": (CLEAN.replace("0.001", "-1"), "optimizer.lr"),
    "too large": (CLEAN + " " * 2**20, "1 MiB"),
    "too deep": ("[" * 33, "32 levels"),
    "too many phases": (json.dumps({**json.loads(CLEAN), "phases": [{"epochs": 1}] * 257}), "limit is 256"),
    "too long a name": (CLEAN.replace('"été"', f'"{"é" * 65}"'), "130 bytes, and the limit is 128"),
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_is_refused_with_its_line_or_field(ctl, miss):
    contents, place = NEAR_MISSES[miss]
    assert re.search(place, ctl.refusal("submit", saved(ctl, contents)))


def test_hostile_names_stay_text(ctl):
    text = "'; DROP TABLE jobs; --\"},\n\x1b[2J<b>$(false)"
    job_id = ctl.train(light_job(name=text, labels={"note": text}, max_steps=1))["id"]
    (found,) = ctl.json("list", "--label", f"note={text}")["jobs"]
    assert (found["id"], found["spec"]["name"]) == (job_id, text)
    assert "\x1b" not in ctl("status", job_id).stdout + ctl("list").stdout
