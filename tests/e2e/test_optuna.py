"""traind.sweep, against a real daemon and Optuna."""

import subprocess
import sys

import optuna
import pytest
from optuna.trial import TrialState

import traind
from harness import ROOT, SHARED, Daemon, environment, finish, press_ctrl_c, until
from test_sweeps import quick_job

ENDLESS = 1_000_000


@pytest.fixture
def client(daemon):
    return traind.Client(state_dir=daemon.ctl.state)


class EndlessPruner(optuna.pruners.BasePruner):
    def prune(self, study, trial):
        return trial.number == 1 and trial.last_step >= 3


def test_trials_complete_are_pruned_or_fail_and_the_study_goes_on(client, tmp_path):
    cases = [{"epochs": 5}, {"epochs": ENDLESS}, {"batch": 999}, {"optimizer.lr": 1e30}, {"optimizer.lr": 1e-4}]
    job = quick_job(tmp_path, name="net")
    with pytest.warns(UserWarning, match="trial . failed") as warned:
        study = traind.sweep(
            job, lambda trial: cases[trial.number], trials=5, parallel=2, pruner=EndlessPruner(), client=client
        )
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "FAIL", "FAIL", "COMPLETE"]
    assert any("trial 2 failed: its job was refused" in str(warning.message) for warning in warned)
    jobs = {int(job.spec["labels"]["trial"]): job for job in client.jobs(labels={"sweep": study.user_attrs["sweep"]})}
    assert [jobs[number].state for number in sorted(jobs)] == ["succeeded", "cancelled", "failed", "succeeded"]
    assert jobs[4].spec["name"] == "net trial 4"
    for number in (0, 1):
        reported = study.trials[number].intermediate_values
        history = {one.epoch: one.loss for one in client.history(jobs[number]).validations}
        assert reported == {epoch: history[epoch] for epoch in range(1, max(reported) + 1)}
    assert len(study.trials[0].intermediate_values) == 5
    best = min(jobs[0], jobs[4], key=lambda job: job.best_validation.loss)
    assert (study.best_value, study.best_trial.user_attrs["job"]) == (best.best_validation.loss, best.id)


def test_a_space_of_distributions_is_drawn_from_in_the_metrics_direction(client, tmp_path):
    job = quick_job(tmp_path, validation={"metric": "top1"})
    space = {
        "optimizer.lr": optuna.distributions.FloatDistribution(1e-3, 1e-1, log=True),
        "batch": optuna.distributions.IntDistribution(2, 6, step=2),
        "schedule.name": ["cosine", "linear"],
    }
    study = traind.sweep(job, space, trials=1, name="drawn", client=client, progress=False)
    (spec,) = [job.spec for job in client.jobs(labels={"sweep": "drawn"})]
    assert study.direction.name == "MAXIMIZE"
    assert list(study.best_params.values()) == [spec["optimizer"]["lr"], spec["batch"], spec["schedule"]["name"]]
    with pytest.raises(ValueError, match="direction is minimize, and top1 is best at its max"):
        traind.sweep(job | {"epochs": ENDLESS}, space, study=optuna.create_study(), client=client)
    assert all(job.has_ended for job in client.jobs())


def test_an_exception_or_a_lost_answer_leaves_no_job_running(client, tmp_path, monkeypatch):
    call = client._transport.call

    def lose_the_third_answer(method, path, *arguments, **options):
        reply = call(method, path, *arguments, **options)
        if path == "jobs:grid" and len(client.jobs()) == 3:
            monkeypatch.undo()
            raise KeyboardInterrupt
        return reply

    monkeypatch.setattr(client._transport, "call", lose_the_third_answer)
    study = optuna.create_study()
    with pytest.raises(KeyboardInterrupt):
        traind.sweep(quick_job(tmp_path, epochs=ENDLESS), {"seed": [1]}, parallel=4, study=study, client=client)
    assert [job.state for job in client.jobs()] == ["cancelled"] * 3
    assert [trial.state for trial in study.trials] == [TrialState.FAIL] * 3


def test_ctrl_c_leaves_no_job_running(client, daemon, tmp_path):
    script = f"""import signal, traind
signal.signal(signal.SIGINT, signal.default_int_handler)  # Tests that run in the background inherit an ignored one.
client = traind.Client(state_dir={str(daemon.ctl.state)!r})
traind.sweep({quick_job(tmp_path, epochs=ENDLESS)!r}, {{"seed": [1, 2]}}, parallel=2, client=client)"""
    env = environment(PYTHONPATH=str(ROOT / "client/python"))
    with subprocess.Popen([sys.executable, "-c", script], env=env, start_new_session=True) as process:
        try:
            until(lambda: len(client.jobs()) == 2 or process.poll() is not None)
            press_ctrl_c(process)
            finish(process, -2)
        finally:
            process.kill()
    assert [job.state for job in client.jobs()] == ["cancelled"] * 2


@pytest.mark.slow
@pytest.mark.skipif(not (SHARED / "data/pets").exists(), reason="needs ../shared/data/pets")
def test_the_pets_are_swept_by_a_grid_and_by_a_search(tmp_path):
    model = {"name": "resnet18", "weights": "hf://timm/resnet18.a1_in1k"}
    pets = {"name": "pets", "model": model, "data": {"train": str(SHARED / "data/pets/train")}, "size": 64}
    with Daemon(tmp_path, "--data-root", SHARED / "data/pets") as daemon:
        ctl = daemon.ctl
        grid = ["--grid", "optimizer.lr=1e-2,1e-3,1e-5", "--folds", 3]
        ctl("submit", pets | {"epochs": 2, "labels": {"sweep": "rates"}}, *grid, "--wait")
        print(table := ctl("compare", "--label", "sweep=rates").stdout)
        assert "winner: optimizer.lr=0.001, with the highest mean top1" in table

        study = traind.sweep(
            pets | {"data": pets["data"] | {"validation": str(SHARED / "data/pets/val")}, "epochs": 3},
            {"optimizer.lr": optuna.distributions.FloatDistribution(1e-5, 1e-1, log=True)},
            trials=12,
            sampler=optuna.samplers.TPESampler(seed=0),
            name="search",
            client=traind.Client(state_dir=ctl.state),
        )
        print(ctl("compare", "--label", "sweep=search").stdout)
        states = [trial.state for trial in study.trials]
        assert len(states) == 12
        assert states.count(TrialState.PRUNED) == len(ctl.json("list", "--state", "cancelled")["jobs"]) > 0
        assert ctl.json("compare", "--label", "sweep=search")["jobs"][0]["score"] == study.best_value
