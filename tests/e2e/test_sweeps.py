"""Grids, comparisons and the search of jobs, through trainctl, REST and Python."""

import csv
import io
import json
import signal
import statistics

import pytest

import graphs
import traind
from harness import Daemon, finish, state_of, until
from sample_data import write_npy

RATES = [0.3, 0.03, 0.003]


def quick_job(folder, **fields):
    """Trains in a few milliseconds, and is validated on a quarter of its samples."""
    if not (folder / "set").exists():
        write_npy(folder / "set", 24)
        graphs.save(graphs.classifier(), folder / "model.onnx")
    data = {"train": str(folder / "set"), "validation_fraction": 0.25}
    job = {"model": {"onnx": str(folder / "model.onnx")}, "data": data, "batch": 4, "epochs": 2}
    return job | {"optimizer": {"name": "sgd", "lr": 0.03}, "validation": {"metric": "loss"}} | fields


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Its tests keep to labels of their own."""
    with Daemon(tmp_path_factory.mktemp("sweeps")) as daemon:
        yield daemon.ctl


@pytest.fixture(scope="module")
def folded(served):
    """The ids of a finished grid of RATES by 3 folds."""
    job = quick_job(served.folder, name="pets", labels={"sweep": "folded"})
    ids = served("submit", job, "--grid", "optimizer.lr=0.3,3e-2, 0.003", "--folds", 3).stdout.split()
    assert "9 of 9 jobs succeeded" in served("wait", "--label", "sweep=folded").stderr
    return ids


def client_of(ctl):
    return traind.Client(state_dir=ctl.state)


def notes_of(comparison):
    return {setting.job_ids[0]: (setting.rank, setting.note) for setting in comparison.settings}


def test_a_grid_by_folds_is_ranked_by_the_mean_of_each_jobs_best_score(served, folded):
    jobs = [client_of(served).job(one) for one in folded]
    assert [(job.spec["optimizer"]["lr"], job.spec["data"]["fold"]) for job in jobs] == [
        (rate, fold) for rate in RATES for fold in range(3)
    ]
    assert jobs[4].spec["name"] == "pets lr=3e-2 fold=1"
    losses = {rate: [job.best_validation.loss for job in jobs[3 * at : 3 * at + 3]] for at, rate in enumerate(RATES)}
    order = sorted(RATES, key=lambda rate: statistics.mean(losses[rate]))

    result = served.json("compare", "--label", "sweep=folded")
    assert (result["fields"], result["metric"], result["mode"]) == (["optimizer.lr", "data.fold"], "loss", "min")
    assert [(one["rank"], one["fields"]) for one in result["settings"]] == [
        (rank, {"optimizer.lr": rate}) for rank, rate in enumerate(order, 1)
    ]
    for setting, rate in zip(result["settings"], order, strict=True):
        expected = {"mean": statistics.mean(losses[rate]), "std": statistics.stdev(losses[rate]), "count": 3}
        assert setting["scores"]["loss"] == pytest.approx(expected, rel=1e-12)
    assert [job["score"] for job in result["jobs"]] == [loss for rate in order for loss in sorted(losses[rate])]
    assert served.json("compare", *folded, folded[0]) == result

    text = served("compare", *folded).stdout.splitlines()
    assert text[0].split() == ["RANK", "JOBS", "optimizer.lr", "loss"]
    mean = statistics.mean(losses[order[0]])
    assert text[-1] == f"winner: optimizer.lr={order[0]}, with the lowest mean loss of {mean:.4f} over 3 folds"
    rows = list(csv.DictReader(io.StringIO(served("compare", *folded, "--csv").stdout)))
    assert [(row["id"], float(row["score"]), float(row["std"])) for row in rows] == [
        (job["id"], job["score"], job["std"]) for job in result["jobs"]
    ]
    assert "sweep=folded" in served("list", "--search", "PETS fold=2").stdout


def test_missing_failed_and_repeated_folds_are_not_ranked_silently(served, folded):
    client, job = client_of(served), quick_job(served.folder)
    assert notes_of(client.compare(folded[:-1]))[folded[6]] == (0, "has folds 0, 1, not 0, 1, 2")
    assert "the ranks go by 1 of 3 folds" in client.compare(folded[::3]).warnings

    job["data"] = {"train": job["data"]["train"], "folds": 3, "fold": 1}
    again = client.run(job | {"priority": -1}, progress=False).id
    comparison = client.compare([*folded, again])
    assert [folded[3], again, folded[5]] in [setting.job_ids for setting in comparison.settings]
    assert any(folded[4] in warning for warning in comparison.warnings)

    diverged = served("submit", job, "--set", "optimizer.lr=1e30", "--folds", 3, "--wait", "--json", status=1)
    failed = [json.loads(line)["id"] for line in diverged.stdout.splitlines()]
    assert notes_of(client.compare([*failed, *folded]))[failed[0]] == (0, "folds 0, 1, 2 failed")
    assert served("compare", *failed).stdout.endswith("no winner: no setting has a final score\n")


def test_only_jobs_that_are_scored_alike_are_ranked_and_defaults_are_no_differences(served):
    client, job = client_of(served), quick_job(served.folder, validation={})
    del job["optimizer"]
    axes = {"optimizer.name": ["sgd", "adamw"], "epochs": [1, 6]}
    grid = client.submit_grid(job, axes, request_id="once")
    assert client.submit_grid(job, axes, request_id="once") == grid
    others = {
        "goes by loss, not top1": {"validation": {"metric": "loss"}},
        "other validation data: data.split_seed differs": {"data": job["data"] | {"split_seed": 1}},
        "has no validation set": {"data": job["data"] | {"validation_fraction": 0}},
    }
    others = {client.submit(job | fields).id: (0, note) for note, fields in others.items()}
    ended = [client.wait(one, progress=False) for one in [*grid.ids, *others]]
    assert ended[0].spec["optimizer"]["weight_decay"] != ended[2].spec["optimizer"]["weight_decay"]

    comparison = client.compare(labels={"sweep": grid.sweep})
    assert (comparison.fields, comparison.mode) == (["epochs", "optimizer.name"], "max")
    scores = sorted((job.best_validation.top1 for job in ended[:4]), reverse=True)
    assert [(job.rank, job.score) for job in comparison.jobs] == [(scores.index(one) + 1, one) for one in scores]
    mixed = client.compare([*others, *grid.ids])
    assert [job.rank > 0 for job in mixed.jobs] == [True] * 4 + [False] * 3
    assert others.items() <= notes_of(mixed).items()
    assert "3 of 7 settings have no rank" in served("compare", *others, *grid.ids).stderr


def test_losses_of_targets_in_other_units_are_not_ranked_together(served):
    client = client_of(served)
    data = {"train": write_npy(served.folder / "values", 16, float_targets=True), "validation_fraction": 0.25}
    job = {"task": "regress", "model": {"name": "resnet18"}, "data": data, "batch": 4, "max_steps": 0}
    for metric, notes in {"loss": ["", "scored another way: data.target_std differs"], "mae": ["", ""]}.items():
        grid = client.submit_grid(job | {"validation": {"metric": metric}}, {"data.target_std": [[1], [100]]})
        for one in grid.ids:
            client.wait(one, progress=False)
        assert [setting.note for setting in client.compare(grid).settings] == notes


def test_lists_objects_and_texts_are_values_and_stay_text_in_a_spreadsheet(served):
    grid = ["--grid", 'name=@SUM(A1),"=1,\\"2"', "--grid", "loss.class_weights=[1, 2,3],balanced"]
    submitted = served("submit", quick_job(served.folder), *grid, "--wait", "--json").stdout.splitlines()
    specs = [json.loads(line)["spec"] for line in submitted]
    assert [spec["name"] for spec in specs[::3]] == ["@SUM(A1) class_weights=[1, 2,3]", '=1,"2 class_weights=balanced']
    assert specs[0]["loss"]["class_weights"] == [1, 2, 3]
    (sweep,) = {spec["labels"]["sweep"] for spec in specs}
    rows = list(csv.DictReader(io.StringIO(served("compare", "--label", f"sweep={sweep}", "--csv").stdout)))
    assert sorted(row["name"] for row in rows) == sorted("'" + spec["name"] for spec in specs)
    assert [(row["loss.class_weights"], row["note"]) for row in rows[1:3]] == [
        ("balanced", ""),
        ("[1,2,3]", "scored another way: loss.class_weights differs"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--grid", "batch=4,8,999"], "With batch=999: "),
        (["--grid", "devices=1,2"], "devices=2"),
        (["--grid", "optimizer.rl=1,2"], 'did you mean "optimizer.lr"'),
        (["--grid", "batch=4,x"], "batch=x: batch must be a number"),
        (["--grid", "batch"], "is not FIELD=VALUE"),
        (["--grid", "batch=4,"], "empty value for batch"),
        (["--grid", "optimizer.betas=[0.9,0.99"], "lacks its closing bracket"),
        (["--grid", "optimizer.lr=1e-3,0.001"], "same job twice"),
        (["--grid", "batch=4", "--grid", "batch=8"], "has batch twice"),
        (["--grid", "labels.sweep=a,b"], "must share"),
        (["--grid", "data.fold=0,1", "--folds", 2], "its folds replace"),
        (["--folds", 1], "at least 2"),
        (["--folds", 2, "--set", "data.validation=set"], "With fold 0: "),
        ([f"--grid=labels.{key}=0,1,2,3,4,5,6,7,8,9" for key in range(30)], "1e+30 jobs, and the limit is 1000"),
    ],
)
def test_a_grid_with_a_fault_queues_nothing(served, arguments, message):
    assert message in served.refusal("submit", quick_job(served.folder, labels={"kind": "refused"}), *arguments)
    assert not client_of(served).jobs(labels={"kind": "refused"})


def test_a_choice_of_no_jobs_is_an_error(served, folded):
    for command in ("wait", "compare"):
        assert "no job matches" in served.refusal(command, "--label", "sweep=none")
        assert "none" in served.refusal(command, folded[0], "none")
        assert "give jobs' ids" in served.refusal(command, folded[0], "--label", "sweep=folded")
    assert "give jobs' ids" in served.refusal("wait")


def test_a_search_pages_through_all_jobs(served, folded):
    client = client_of(served)
    pages = list(client._transport.pages("jobs", {"search": "Sweep=fold  FOLD=1", "page_size": 1}))
    assert [[job["id"] for job in page["jobs"]] for page in pages] == [[one] for one in folded[-2::-3]]
    assert [job.id for job in client.jobs(search=folded[3])] == [folded[3]]
    assert not client.jobs(search="%")


def test_the_paths_that_a_grid_varies_are_uploaded(served, tmp_path):
    job = quick_job(tmp_path, max_steps=0, data={"train": "absent", "validation": "set"})
    for name, samples in (("a,b", 8), ("c", 12)):
        write_npy(tmp_path / name, samples, seed=1)
    (file := tmp_path / "job.json").write_text(json.dumps(job))
    client = client_of(served)
    by_trainctl = served("submit", file, "--upload", "--grid", 'data.train="a,b",c', "--grid", "seed=1,2").stdout
    by_python = client.submit_grid(file, {"data.train": ["a,b", tmp_path / "c"], "seed": [1, 2]}, upload=True).ids
    jobs = [client.wait(one, progress=False) for one in [*by_trainctl.split(), *by_python]]
    assert [(job.train_samples, job.validation_samples) for job in jobs] == [(8, 24), (8, 24), (12, 24), (12, 24)] * 2
    assert [job.spec["data"] for job in jobs[:4]] == [job.spec["data"] for job in jobs[4:]]
    inside = 'data={"train":"c"},{"train":"set"}'
    assert "run `trainctl upload` first" in served.refusal("submit", file, "--upload", "--grid", inside)


def test_a_grid_starts_from_one_checkpoint_of_another_job(served, folded):
    client, job = client_of(served), quick_job(served.folder, max_steps=0)
    job["model"]["weights"] = f"job://{folded[0]}"
    jobs = [client.wait(one, progress=False) for one in client.submit_grid(job, {"seed": [1, 2]}).ids]
    step = client.job(folded[0]).best_validation.step
    assert [job.spec["model"]["weights"] for job in jobs] == [f"job://{folded[0]}@{step}"] * 2
    assert jobs[0].validation.loss == jobs[1].validation.loss


def test_a_members_grid_is_theirs_and_keeps_to_their_rights(served):
    member = {"TRAIND_TOKEN": served.json("token", "create", "ann")["token"]}
    job = quick_job(served.folder, max_steps=0)
    assert "With priority=1: " in served.refusal("submit", job, "--grid", "priority=0,1", env=member)
    ids = served("submit", job, "--grid", "priority=0,-1", env=member).stdout.split()
    assert [one["id"] for one in served.json("list", "--owner", "ann")["jobs"]] == ids[::-1]


def test_a_grid_that_a_crash_interrupts_is_queued_once(daemon):
    ctl = daemon.ctl
    job = quick_job(ctl.folder, max_steps=0)
    with ctl.start("submit", job, "--grid", "seed=1,2,3,4,5,6") as process:
        until(lambda: daemon.worker_pids() or process.poll() is not None, interval=0.001)
        daemon.stop(signal.SIGKILL)
        daemon.start()
        ids = finish(process).stdout.split()
    assert [job["id"] for job in ctl.jobs()] == ids[::-1]
    assert [state_of(json.loads(line)) for line in ctl("wait", *ids, "--json").stdout.splitlines()] == ["SUCCEEDED"] * 6
