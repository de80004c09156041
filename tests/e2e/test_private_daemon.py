"""trainctl with no daemon running."""

import json
import signal
from contextlib import ExitStack

from safetensors.numpy import load_file

from harness import Trainctl, endless_job, finish, press_ctrl_c, process_status, state_of, tiny_job, until
from sample_data import write_idx


def await_progress(process):
    assert any(line.startswith("step ") for line in process.stderr)


def test_run_reads_the_paths_that_the_job_names_and_leaves_no_daemon(tmp_path):
    for name in ("work", "jobs"):
        (tmp_path / name).mkdir()
    write_idx(tmp_path / "data", 8)
    data = {"format": "idx", "train": "../data/set-images-idx3-ubyte.gz", "validation": write_idx(tmp_path / "val", 4)}
    (tmp_path / "jobs/job.json").write_text(json.dumps(tiny_job(data=data)))
    ctl = Trainctl(tmp_path / "work")

    result = ctl("run", "../jobs/job.json", "-o", "model.safetensors", "--json")
    job = json.loads(result.stdout)
    assert state_of(job) == "SUCCEEDED"
    assert "validation: top1" in result.stderr
    assert "\r" not in result.stderr
    assert not (ctl.state / "daemon.json").exists()
    assert load_file(ctl.folder / "model.safetensors")["conv1.weight"].shape == (64, 1, 7, 7)
    assert ctl.weights(job["id"]) == (ctl.folder / "model.safetensors").read_bytes()


def test_a_missing_path_is_reported_as_missing(alone, tmp_path):
    message = alone.refusal("plan", tiny_job(data={"train": str(tmp_path.parent / "absent/photos")}))
    assert "absent/photos" in message
    assert "data root" not in message


def test_a_killed_daemons_files_do_not_mislead(daemon):
    daemon.stop(signal.SIGKILL)
    assert (daemon.ctl.state / "daemon.json").exists()
    daemon.ctl("submit", tiny_job(), status=3)
    assert daemon.ctl.jobs() == []


def test_queries_train_nothing_and_wait_finishes_the_queue(daemon):
    ctl = daemon.ctl
    blocker, job_id = ctl.submit(endless_job()), ctl.submit(tiny_job())
    daemon.stop()
    ctl("cancel", blocker)
    ctl("logs", job_id, "-f")
    job = ctl.json("status", job_id)
    assert (state_of(job), job["attempt"]) == ("QUEUED", 0)
    assert state_of(ctl.json("wait", job_id)) == "SUCCEEDED"


def test_many_commands_at_once(alone):
    commands = [["list"], ["run", tiny_job()], ["devices"], ["plan", tiny_job()], ["run", tiny_job()], ["list"]]
    with ExitStack() as stack:
        for process in [stack.enter_context(alone.start(*command)) for command in commands]:
            finish(process)
    assert [state_of(job) for job in alone.jobs()] == ["SUCCEEDED"] * 2


def test_other_commands_work_beside_a_run_and_ctrl_c_cancels_it(alone):
    with alone.start("run", endless_job(), "-o", "model.safetensors", "--json") as runner:
        await_progress(runner)
        assert [state_of(job) for job in alone.jobs()] == ["RUNNING"]
        assert alone.json("plan", tiny_job())["total_steps"] == 4
        assert "private" in alone("submit", tiny_job(), status=3).stderr
        press_ctrl_c(runner)
        assert state_of(json.loads(finish(runner, 1).stdout)) == "CANCELLED"
    assert [state_of(job) for job in alone.jobs()] == ["CANCELLED"]
    assert not (alone.folder / "model.safetensors").exists()


def test_the_daemon_ends_with_a_killed_trainctl(alone):
    with alone.start("run", endless_job()) as runner:
        await_progress(runner)
        pid = json.loads((alone.state / "daemon.json").read_text())["pid"]
        runner.kill()
    until(lambda: not process_status(pid))
    (job,) = alone.jobs()
    assert state_of(job) == "QUEUED"
    assert alone.checkpoint_steps(job["id"]) == [job["step"]]
