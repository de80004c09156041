"""What evaluate shows of a model's mistakes, and predictions as a table, in trainctl and in Python."""

import base64
import csv
import io
import json
import re
import shutil
import sqlite3
from contextlib import closing
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

import evaluated
import traind
from evaluated import FORMULA, MARKUP, NAMES
from graphs import save
from harness import Daemon, light_job
from sample_data import COLOURS, write_npy
from test_memory_bounds import write_arrays
from test_onnx_meaning import linear


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    with Daemon(folder) as daemon:
        yield daemon.ctl, daemon.ctl.train(evaluated.classifier(folder) | {"name": "</title><script>"})


class Report(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.urls, self.texts = set(), [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text.strip())

    def images(self):
        jpegs = (base64.b64decode(url.removeprefix("data:image/jpeg;base64,"), validate=True) for url in self.urls)
        return [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]


def rows_of(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_the_terminal_has_the_classes_the_matrix_and_the_mistakes(classifier):
    ctl, job = classifier
    scores, classes, matrix, mistakes = (
        [re.split(r"  +", line) for line in part.splitlines()]
        for part in ctl("evaluate", job["id"]).stdout.split("\n\n")
    )
    assert scores[0][0].endswith("top1 0.9000")
    assert classes == [
        ["NAME", "SAMPLES", "f1", "precision", "recall"],
        [MARKUP, "3", "0.8571", "0.7500", "1.0000"],
        [FORMULA, "3", "1.0000", "1.0000", "1.0000"],
        ["path", "4", "0.8571", "1.0000", "0.7500"],
    ]
    assert matrix[2:] == [[MARKUP, "3", "0", "0"], [FORMULA, "0", "3", "0"], ["path", "1", "0", "3"]]
    assert [row[1:] for row in mistakes[2:]] == [["path", MARKUP, "path/@stray.png"]]
    assert ctl.json("evaluate", job["id"], "--mistakes", 0)["mistakes"] == []
    for wrong in (-1, 1001):
        assert "from 0 to 1000" in ctl.refusal("evaluate", job["id"], "--mistakes", wrong)
    assert ".html" in ctl.refusal("evaluate", job["id"], "-o", "scores.json")


def test_the_report_loads_nothing_and_keeps_names_as_text(classifier, tmp_path):
    ctl, job = classifier
    shown = ctl.json("evaluate", job["id"], "-o", tmp_path / "report.html")
    assert (shown["report"], shown["mistakes"][0]["thumbnail"]) == ("", "")
    report = Report(tmp_path / "report.html")
    assert not report.tags & {"script", "link"}
    assert {*NAMES, "</title><script>", "path/@stray.png", "0.9000", "Confusion matrix"} <= set(report.texts)
    assert not re.search(r"url\(|@import", (tmp_path / "report.html").read_text())
    (image,) = report.images()
    assert image.getpixel((image.width // 2, image.height // 2)) == pytest.approx(COLOURS["blue"], abs=8)

    client = traind.Client(state_dir=ctl.state)
    result = client.evaluate(job["id"], mistakes=5, thumbnails=True, report=tmp_path / "python.html")
    assert (tmp_path / "python.html").read_bytes() == (tmp_path / "report.html").read_bytes()
    assert Image.open(io.BytesIO(result.mistakes[0].thumbnail)).tobytes() == image.tobytes()
    assert client.evaluate(job["id"], mistakes=0).mistakes == []


def test_a_csv_has_a_row_for_each_photo_and_no_formula(classifier, tmp_path, monkeypatch):
    ctl, job = classifier
    monkeypatch.chdir(ctl.folder)
    names = ["@empty.png", "=1+1.png", "+a,b.png", "\ttab.png", "\rreturn.png", "plain.png"]
    (ctl.folder / names[0]).touch()
    for name in names[1:]:
        Image.new("RGB", (8, 8), COLOURS["green"]).save(name)
    arguments = ["predict", job["id"], *names, "--csv"]
    answer = json.loads(ctl(*arguments, "-o", tmp_path, "--json", status=2).stdout)
    assert [path.name for path in tmp_path.iterdir()] == ["predictions.csv"]
    written = (tmp_path / "predictions.csv").read_bytes().decode()
    assert ctl(*arguments, status=2).stdout == written.replace("\r", "\n")  # As Python reads a pipe.
    header, bad, *good = rows_of(written)
    assert header == ["path", "index", "label", MARKUP, f"'{FORMULA}", "path_", "error"]
    assert [row[0] for row in (bad, *good)] == [*(f"'{name}" for name in names[:-1]), "plain.png"]
    assert bad[1:-1] == ["0", "", "", "", ""]
    assert bad[-1].lstrip("'") == answer["predictions"][0]["error"] != ""
    for row, prediction in zip(good, answer["predictions"][1:], strict=True):
        assert (row[2], row[6]) == (f"'{FORMULA}", "")
        assert np.array_equal(np.float32(row[3:6]), np.float32(prediction["probabilities"]))
    assert "not both" in ctl.refusal(*arguments, "--json")

    traind.Client(state_dir=ctl.state).predict(job["id"], names, csv=tmp_path / "python.csv")
    from_python = rows_of((tmp_path / "python.csv").read_bytes().decode())
    assert [row[:3] for row in from_python] == [row[:3] for row in (header, bad, *good)]
    assert from_python[0] == header
    assert np.array_equal(np.float32([row[3:6] for row in from_python[2:]]), np.float32([row[3:6] for row in good]))


def test_labels_are_printed_and_tabled(ctl, tmp_path):
    job = ctl.train(evaluated.tagger(tmp_path))
    photos = ["0.png", "1.png", "2.png"]
    shown = ctl("predict", job["id"], *photos).stdout.splitlines()
    assert [line.split("  ")[1] for line in shown] == ["cold", "(none)", "warm, +loud"]
    header, *rows = rows_of(ctl("predict", job["id"], *photos, "--csv").stdout)
    assert header == ["path", "index", "labels", "cold", "warm", "'+loud", "error"]
    assert [row[2] for row in rows] == ["cold", "", "warm;+loud"]
    client = traind.Client(state_dir=ctl.state)
    answer = client.predict(job["id"], tmp_path / "2.png", csv=tmp_path / "python.csv")
    assert answer.predictions[0].labels == ["warm", "+loud"]
    assert [row[2] for row in rows_of((tmp_path / "python.csv").read_text())] == ["labels", "warm;+loud"]


def test_a_regression_is_ranked_by_its_least_error_and_its_values_stay_numbers(ctl, tmp_path, capsys):
    client = traind.Client(state_dir=ctl.state)
    job_id = client.run(evaluated.regressor(tmp_path, validation={"metric": "mae"})).id
    best = min(client.history(job_id).validations, key=lambda one: one.scores["mae"])
    assert client.job(job_id).best_validation.step == best.step
    assert "validation mae" in capsys.readouterr().err
    assert f"mae {best.scores['mae']:.4f} (best)" in ctl("checkpoints", job_id).stdout

    (tmp_path / "new").mkdir()
    shutil.copy(tmp_path / "0.png", tmp_path / "new")
    header, row = rows_of(ctl("predict", job_id, "new", "--csv").stdout)
    assert header == ["path", "index", "degrees", "'-level", "error"]
    assert float(row[2]) == pytest.approx(-3, abs=1)
    ctl("evaluate", job_id, "--mistakes", 3, "-o", "report.html")
    report = Report(tmp_path / "report.html")
    assert {"degrees", "mae", "r2"} <= set(report.texts)
    assert "Confusion matrix" not in report.texts
    assert len(report.images()) == 3


def test_targets_without_names_have_numbered_columns(ctl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_npy(tmp_path / "set", 8)
    np.save("set/y.npy", np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32))
    job = ctl.train({"model": save(linear(), tmp_path / "net.onnx"), "data": {"train": "set"}, "batch": 4, "epochs": 1})
    names = ["empty.npy", "a;=b.npy"]
    (tmp_path / names[0]).touch()
    np.save(names[1], np.load("set/x.npy")[:1])
    values = ctl.json("predict", job["id"], names[1])["predictions"][0]["values"]
    traind.Client(state_dir=ctl.state).predict(job["id"], names, csv="python.csv")
    for text in (ctl("predict", job["id"], *names, "--csv", status=2).stdout, (tmp_path / "python.csv").read_text()):
        header, bad, good = rows_of(text)
        assert header == ["path", "index", "0", "1", "2", "error"]
        assert (bad[2:5], len(bad), good[5]) == (["", "", ""], 6, "")
        assert np.array_equal(np.float32(good[2:5]), np.float32(values))
        assert '\n"a;=b.npy",' in text


def test_a_thousand_classes_are_in_one_job_and_in_no_list(daemon, tmp_path):
    ctl = daemon.ctl
    job = ctl.train(evaluated.many_classes(tmp_path, 1000))
    assert job == ctl.json("status", job["id"])
    assert len(job["validation"]["classes"]) == len(job["best_validation"]["classes"]) == 1000
    for command in (["list"], ["checkpoints", job["id"]], ["history", job["id"]]):
        assert "class 0" not in ctl(*command, "--json").stdout
    shown = ctl("evaluate", job["id"]).stdout
    assert "Most confused pairs" in shown
    assert len(shown.splitlines()) < 80
    result = ctl.json("evaluate", job["id"], "--mistakes", 1000, "-o", "report.html")
    assert len(Report(tmp_path / "report.html").images()) == len(result["mistakes"]) > 900

    daemon.stop()
    with closing(sqlite3.connect(ctl.state / "traind.db")) as database:
        for table, column in (("jobs", "job"), ("validations", "validation"), ("checkpoints", "checkpoint")):
            assert database.execute(f"SELECT max(length({column})) FROM {table}").fetchone()[0] < 2000
        database.executescript("PRAGMA foreign_keys = ON; DELETE FROM jobs")
    daemon.start("--rebuild-index")
    assert ctl.json("status", job["id"])["best_validation"] == job["best_validation"]
    assert "class 0" not in ctl("list", "--json").stdout


def test_a_segmenter_has_a_report_and_a_table_of_its_masks(ctl, tmp_path):
    x = np.random.default_rng(0).normal(size=(8, 1, 8, 8, 8)).astype(np.float32)
    job = ctl.train(light_job(data=write_arrays(tmp_path, x, (x[:, 0] > 0).astype(np.uint8))))
    assert (job["predicts_masks"], job["input_extensions"]) == (True, [".npy"])
    ctl("evaluate", job["id"], "-o", "report.html")
    assert {"dice", "iou", "Scores in detail", "Worst mistakes"} <= set(Report(tmp_path / "report.html").texts)
    np.save(tmp_path / "scan.npy", x[0])
    assert "name a folder" in ctl.refusal("predict", job["id"], "scan.npy", "--csv")
    ctl("predict", job["id"], "scan.npy", "--csv", "-o", "out")
    rows = rows_of((tmp_path / "out/predictions.csv").read_text())
    assert rows == [["path", "index", "mask", "error"], ["scan.npy", "0", "out/scan.npy", ""]]
