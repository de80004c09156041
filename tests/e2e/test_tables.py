"""Tables of photos and their labels, groups and folds, and the jobs that are drafted for them."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import traind
from harness import ROOT, SHARED, Trainctl, state_of, tiny_job
from sample_data import COLOURS, coloured_images, write_idx, write_image_folder, write_npy

NAMES = list(COLOURS)
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def write_photos(folder, count, seed=0):
    """Gives each photo's stem and colour."""
    folder.mkdir(parents=True, exist_ok=True)
    pixels, labels = coloured_images(count, seed)
    for index, photo in enumerate(pixels):
        Image.fromarray(photo).save(folder / f"p{index:02}.png")
    return [(f"p{index:02}", NAMES[label]) for index, label in enumerate(labels)]


def write_table(path, header, rows, separator=",", encoding="utf-8"):
    lines = [header.split(","), *rows]
    path.write_text("".join(separator.join(map(str, line)) + "\r\n" for line in lines), encoding)
    return str(path)


def job_on(data, **fields):
    return tiny_job(model={"name": "resnet18"}, data=data) | fields


def without_empty(spec):
    return {
        key: without_empty(one) if isinstance(one, dict) else one for key, one in spec.items() if one not in ([], {})
    }


def samples_by_class(validation):
    return {one["name"]: int(one["samples"]) for one in validation["classes"] if int(one["samples"])}


def labels_scored(ctl, job, *path):
    """For a regression, in which every sample is a mistake: each one's targets by its name."""
    result = ctl.json("evaluate", job["id"], *path, "--mistakes", "100")
    return {one["path"].rpartition("/")[2]: one["label"] for one in result["mistakes"]}


def test_a_table_trains_as_its_folders_do_and_either_scores_the_other(ctl):
    folder = ctl.folder / "photos"
    write_image_folder(folder, 12)
    rows = [(path.parent.name, f"{path.parent.name}\\{path.stem}") for path in folder.glob("*/*")]
    table = write_table(ctl.folder / "labels.csv", "Colour,Photo", rows, ";", "utf-16")
    from_table, from_folder = (ctl.train(job_on({"train": train})) for train in (table, str(folder)))
    found = {"format": "table", "image_column": "Photo", "target_columns": ["Colour"], "root": str(folder)}
    assert found.items() <= from_table["spec"]["data"].items()
    assert ctl.losses(from_table["id"]) == ctl.losses(from_folder["id"])
    assert (
        ctl.json("evaluate", from_table["id"], folder)["loss"] == ctl.json("evaluate", from_folder["id"], table)["loss"]
    )
    assert ctl.json("plan", from_table["spec"])["spec"] == from_table["spec"]


def test_values_are_matched_by_name_and_each_table_has_its_own_photos(ctl):
    write_photos(ctl.folder / "train", 8)
    write_photos(ctl.folder / "val", 2, seed=1)
    train = write_table(ctl.folder / "train.csv", "id,x,y", [(f"p0{n}", n / 4, -n * 1.5) for n in range(8)])
    val = write_table(ctl.folder / "val.csv", "Y,id,X", [("2,5", "p00", "0,125"), (4, "p01", "1e2")], ";")
    job = ctl.train(job_on({"train": train, "validation": val}))
    assert (job["spec"]["task"], job["spec"]["data"]["root"]) == ("regress", str(ctl.folder / "train"))
    assert not any("training set too" in warning for warning in job["warnings"])
    assert labels_scored(ctl, job) == {"p00.png": "0.125, 2.5", "p01.png": "100, 4"}


def test_tags_come_from_columns_from_lists_and_from_rows_alike(ctl):
    tags = {name: [colour, *(["odd"] if int(name[1:]) % 2 else [])] for name, colour in write_photos(ctl.folder, 12)}
    columns = sorted([*NAMES, "odd"])
    flags = [(name, *(tag in own for tag in columns)) for name, own in tags.items()]
    tables = [
        ({"train": write_table(ctl.folder / "wide.csv", ",".join(["image", *columns]), flags)}, {}),
        (
            {
                "train": write_table(
                    ctl.folder / "lists.csv", "image,tags", [(n, " ".join(t)) for n, t in tags.items()]
                ),
                "label_separator": " ",
            },
            {},
        ),
        (
            {"train": write_table(ctl.folder / "long.csv", "image,tag", [(n, one) for n in tags for one in tags[n]])},
            {"task": "multilabel"},
        ),
    ]
    jobs = [ctl.train(job_on(data, **fields)) for data, fields in tables]
    assert [job["spec"]["task"] for job in jobs] == ["multilabel"] * 3
    assert ctl.losses(jobs[0]["id"]) == ctl.losses(jobs[1]["id"]) == ctl.losses(jobs[2]["id"])
    assert set(samples_by_class(jobs[0]["validation"])) == set(columns)


def test_folds_cover_the_set_and_keep_groups_together(ctl):
    rows = [(name, index // 3, index + 0.5) for index, (name, _) in enumerate(write_photos(ctl.folder, 12))]
    data = {"train": write_table(ctl.folder / "t.csv", "image,ward,x", rows), "group_column": "ward", "folds": 2}
    jobs = [ctl.train(job_on(data | {"fold": fold})) for fold in range(2)]
    first, second = (labels_scored(ctl, job) for job in jobs)
    assert (len(first), len(second)) == (6, 6)
    assert first | second == {f"{name}.png": str(x) for name, _, x in rows}
    assert len({int(name[1:3]) // 3 for name in first}) == 2

    tuned = job_on(data | {"fold": 1}, model={"name": "resnet18", "weights": f"job://{jobs[0]['id']}"})
    assert "the weights were trained on all" in "".join(ctl.json("plan", tuned)["warnings"])
    assert "numbered from 0 to 1" in ctl.refusal("plan", job_on(data | {"fold": 2}))
    assert "folds is given" in ctl.refusal("plan", job_on(data | {"validation_fraction": 0.5}))
    del data["folds"]
    assert "fold needs data.folds" in ctl.refusal("plan", job_on(data | {"fold": 1}))
    assert "puts them in one group" in ctl.refusal("plan", job_on(data | {"validation_list": ["p00"]}))


@pytest.mark.parametrize("write", [write_image_folder, write_npy, write_idx])
def test_every_format_has_folds_and_a_phase_may_choose_another_split(ctl, write):
    job = job_on({"train": write(ctl.folder / "data", 12), "folds": 4, "fold": 3})
    del job["epochs"]
    job["phases"] = [{"epochs": 1}, {"epochs": 1, "data": {"validation_fraction": 0}}]
    phases = ctl.json("plan", job)["phases"]
    assert [(one["train_samples"], one["validation_samples"]) for one in phases] == [(9, 3), (12, 0)]


def test_a_paused_job_minds_its_labels_and_not_how_they_are_saved(ctl):
    rows = write_photos(ctl.folder / "photos", 12)
    table = ctl.folder / "t.csv"
    data = {"train": write_table(table, "image,colour", rows), "folds": 3}
    job_id = ctl.submit(job_on(data, epochs=100_000, optimizer={"name": "sgd", "lr": 1e-6}))
    step = ctl.pause_after(job_id, 1)["step"]
    write_table(table, "IMAGE,Colour", [(f"{name}.png", colour.title()) for name, colour in rows[::-1]], "\t")
    ctl("resume", job_id)
    assert ctl.pause_after(job_id, 1)["step"] > step
    write_table(table, "image,colour", [("p00", "red"), *rows[1:]])
    ctl("resume", job_id)
    assert 'gives "p00.png" other labels' in json.dumps(ctl.await_state(job_id, "FAILED")).replace("\\", "")


def test_a_bad_row_is_refused_at_submission(ctl):
    rows = [(name, index % 2) for index, (name, _) in enumerate(write_photos(ctl.folder, 6))]
    table = write_table(ctl.folder / "t.csv", "image,n", [*rows, ("p99", 1)])
    assert "set task" in ctl.refusal("submit", job_on({"train": table}))
    assert 'row 8, column "image": there is no photo' in ctl.refusal("submit", job_on({"train": table}, task="regress"))
    arrays = {"train": write_npy(ctl.folder / "arrays", 8), "group_column": "n"}
    assert "it is for table data" in ctl.refusal("submit", job_on(arrays))


def test_init_knows_a_table_and_a_private_daemon_reads_its_photos(alone, tmp_path):
    data = tmp_path / "cells"
    rows = [(name, index % 4) for index, (name, _) in enumerate(write_photos(data / "images", 12))]
    write_table(data / "train.csv", "image,count", rows[:9])
    write_table(data / "val.csv", "image,count", rows[9:])
    (elsewhere := tmp_path / "elsewhere").mkdir()
    ctl = Trainctl(elsewhere, alone.state)
    env = OFFLINE | {"HF_HOME": str(tmp_path / "hub")}
    assert "set task" in ctl.refusal("init", data, env=env)
    assert "random weights" in ctl("init", data, "--set", "task=regress", "--set", "size=8", env=env).stderr
    job = ctl.train("job.json", "--set", "max_steps=1")
    assert (state_of(job), job["spec"]["task"], job["validation"]["samples"]) == ("SUCCEEDED", "regress", 3)

    photos = shutil.move(data / "images", tmp_path / "far away")
    assert ctl.json("plan", "job.json", "--set", f"data.root={photos}")["phases"][0]["validation_samples"] == 3


def test_init_finds_a_table_in_a_folder_beside_its_photos(alone, tmp_path):
    data = tmp_path / "pets"
    rows = write_photos(data / "images", 12)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    ctl = Trainctl(elsewhere, alone.state)
    assert "if the labels are in a table" in ctl.refusal("plan", job_on({"train": str(data)}))
    (data / "annotations").mkdir()
    table = write_table(data / "annotations/labels.csv", "image,colour", rows)
    ctl("init", data, "--set", "size=8", "--set", "model.weights=null")
    found = ctl.json("plan", "job.json")["spec"]["data"]
    assert (found["train"], found["root"]) == (table, str(data / "images"))


def test_python_gets_a_draft_that_keeps_what_it_sets(daemon):
    table = write_table(daemon.ctl.folder / "t.csv", "image,colour", write_photos(daemon.ctl.folder, 12))
    spec = {"data": {"train": table, "folds": 3}, "model": {"weights": ""}, "size": 8}
    plan = traind.Client(state_dir=daemon.ctl.state).plan(spec, draft=True)
    assert without_empty(plan.draft) == {
        "name": "t.csv",
        "task": "classify",
        "model": {"name": "resnet18"},
        "data": {"format": "table", "train": table, "folds": 3, "target_columns": ["colour"]},
        "epochs": 5,
        "size": 8,
        "batch": 2,
    }


@pytest.mark.skipif(not (SHARED / "data/blood").exists(), reason="needs ../shared/data/blood")
def test_the_example_reads_the_blood_cells_counts(alone):
    table = SHARED / "data/blood/counts.csv"
    settings = [
        f"data.train={table}",
        "model.weights=null",
        "data.folds=null",
        "data.fold=null",
        "data.validation_fraction=0",
    ]
    plan = alone.json("plan", ROOT / "examples/table.json", *(part for one in settings for part in ("--set", one)))
    counts = np.loadtxt(table, delimiter=",", skiprows=1, usecols=(1, 2, 3))
    assert plan["spec"]["data"]["target_columns"] == ["RBC", "WBC", "Platelets"]
    assert plan["spec"]["data"]["target_mean"] == pytest.approx(counts.mean(axis=0), rel=1e-5)


@pytest.mark.parametrize(
    ("column", "cells"),
    [("Split", ["train", "Train", "val", "test"]), ("is_valid", ["False", "False", "True", "False"])],
)
def test_a_tables_own_split_is_followed_unless_the_job_chooses_one(ctl, tmp_path, column, cells):
    photos = write_photos(tmp_path / "photos", 12)
    parts = [cells[index % 4] for index in range(12)]
    rows = [
        (stem, "" if part == "test" else index + 0.5, part)
        for index, ((stem, _), part) in enumerate(zip(photos, parts, strict=True))
    ]
    table = write_table(tmp_path / "split.csv", f"image,size,{column}", rows)
    job = ctl.train(job_on({"train": table}))
    assert (job["spec"]["data"]["split_by"], job["train_samples"]) == ("column", 9 - parts.count("test"))
    assert sorted(labels_scored(ctl, job)) == [f"p{index:02}.png" for index in range(2, 12, 4)]
    assert ctl.weights(ctl.train(job["spec"])["id"]) == ctl.weights(job["id"])

    labelled = write_table(
        tmp_path / "all.csv", f"image,size,{column}", [(row[0], 1.5 + index, row[2]) for index, row in enumerate(rows)]
    )
    (phase,) = ctl.json("plan", job_on({"train": labelled, "validation_fraction": 0.5}))["phases"]
    assert (phase["train_samples"], phase["validation_samples"]) == (6, 6)
