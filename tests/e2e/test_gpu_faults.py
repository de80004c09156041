"""What a job makes of a GPU, a driver or a library that misbehaves. The stand-ins play them."""

import re
import shutil
import signal
from contextlib import suppress

import pytest

from harness import state_of, until
from stand_ins import MIB, REFUSAL, StandIns, assert_tracks, fashion_job, forget

REMEDY = "; (check|install|update|see|raise|with NCCL_DEBUG|it needs)"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    """Compiled kernels, which the tests hand on to each other."""
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def gpus(tmp_path, kernels):
    gpus = StandIns(tmp_path)
    shutil.copytree(kernels, own := tmp_path / "state/cache/gpu/kernels")
    yield gpus
    shutil.copytree(own, kernels, dirs_exist_ok=True)


@pytest.fixture
def spec(gpus):
    """Three steps on one batch, as in the self-test."""
    return fashion_job(gpus.folder, 16, epochs=3, optimizer={"name": "sgd", "lr": 0.02})


def outcome_of(ctl, spec):
    job_id = ctl.submit(spec)
    with ctl.start("wait", job_id) as waiting:
        waiting.communicate()
    assert REFUSAL not in ctl("logs", job_id).stdout
    return ctl.json("status", job_id)


def words_of(job):
    return "\n".join([job["reason"], *job["warnings"]])


@pytest.mark.parametrize(
    ("share", "stride"), [(None, 4), *(pytest.param(share, 1, marks=pytest.mark.slow) for share in (None, 0, 0.5, 1))]
)
@pytest.mark.parametrize(
    ("devices", "calls", "least"),
    [("cuda:0", "(cuda|cudnn|cublasLt|nvrtc)[A-Z]", 60), ("hip:0", "hip", 31), ("cuda:0,cuda:1", "nccl", 6)],
    ids=["cuda", "hip", "nccl"],
)
def test_each_call_that_fails_leads_to_a_warning_or_a_remedy(gpus, spec, devices, calls, least, share, stride):
    """Every `stride`th call fails in each worker at that `share` of the way through its uses, or else every time."""
    spec["devices"] = len(devices.split(","))
    with gpus.daemon(devices) as daemon:
        ctl = daemon.ctl
        forget(ctl.state, "kernels")
        gpus.take_calls()
        expected = ctl.losses(ctl.train(spec)["id"])
        uses = {name: count for name, count in gpus.take_calls().items() if re.match(calls, name)}
        assert len(uses) >= least
        shutil.copytree(kernels := ctl.state / "cache/gpu/kernels", compiled := gpus.folder / "compiled")

        for name, count in sorted(uses.items())[::stride]:
            forget(ctl.state, "choices", "exclusions", *(["kernels"] if "rtc" in name else []))
            use = 0 if share is None else max(1, round(share * count))
            gpus.fail(f"{name} error {use}")
            job = outcome_of(ctl, spec)
            words = job["reason"] if state_of(job) == "FAILED" else "\n".join(job["warnings"])
            # Polls vary in number, and hipRTC's cache does without the runtime's version.
            is_due = gpus.take_calls()[name] >= use and not (name == "hipRuntimeGetVersion" and use > 1)
            assert re.search(f"{name}.*{REMEDY}", words) or not is_due, (name, job)
            if state_of(job) != "FAILED":
                assert_tracks(ctl.losses(job["id"]), expected)
            shutil.copytree(compiled, kernels, dirs_exist_ok=True)


@pytest.mark.parametrize("device", ["cuda:0", "hip:0"])
def test_each_call_that_fails_as_the_daemon_starts_is_named(gpus, device):
    gpus.take_calls()
    with gpus.daemon(device) as daemon:
        names = [name for name in gpus.take_calls() if not re.search("Destroy|Free", name)]
    earlier = daemon.log()
    assert len(names) >= 7
    for name in names:
        gpus.fail(f"{name} error")
        daemon = gpus.daemon(device)
        with suppress(AssertionError), daemon:  # It may refuse to start.
            pass
        assert daemon.process.returncode in (2, -signal.SIGKILL)
        assert re.search(f"{name}.*{REMEDY}", daemon.log().removeprefix(earlier)), name
        earlier = daemon.log()


@pytest.mark.parametrize(("file", "library"), [("libcudnn.so.9", "cuDNN"), ("libcublasLt.so.13", "cuBLASLt")])
def test_a_library_that_does_not_load_is_no_secret(gpus, spec, file, library):
    gpus.break_library(file)
    warning = f"{library} cannot be used, so its layers run on plain kernels, many times slower"
    with gpus.daemon("cuda:0") as daemon:
        job = daemon.ctl.train(spec)
        (own,) = job["warnings"]
        assert own.startswith(warning)
        assert f"install {file}" in own
        for text in (daemon.log(), daemon.ctl("logs", job["id"]).stdout, daemon.ctl("devices").stdout):
            assert warning in text
        states = re.findall(r'traind_device_library_up{.*library="(\w+)".*} (\d)', daemon.get("/metrics"))
    assert {name for name, state in states if state == "0"} == {library}
    assert warning in gpus.selftest("cuda:0", "--filter", "libraries", status=1)


def test_a_cudnn_that_is_too_old_for_attention_fails_the_self_test(gpus):
    gpus.set(cudnn=91300)
    check = ("--filter", "bf16 op attention, packed")
    assert "its attention needs release 9.15.1" in gpus.selftest("cuda:0", *check, status=1)
    assert "0 failed" in gpus.selftest("cuda:0", *check, "--gpu-disable", "cudnn-attention")


def test_a_library_that_fails_on_a_full_gpu_gets_another_chance(gpus, spec):
    with gpus.daemon("cuda:0", "--gpu-reserve", "200MiB") as daemon:
        gpus.set(foreign=(8192 - 400) * MIB)
        gpus.fail("cudnn:3 error")
        assert "cudnn:3:tc is excluded" in words_of(daemon.ctl.train(spec))
        gpus.set(foreign=0)
        gpus.fail()
        assert daemon.ctl.train(spec)["warnings"] == []


def test_without_nccl_the_ranks_exchange_through_the_host(gpus, spec):
    gpus.break_library("libnccl.so.2")
    with gpus.daemon("cuda:0,cuda:1") as daemon:
        job = daemon.ctl.train(spec | {"devices": 2})
    assert re.search("through host memory.*install libnccl.so.2", words_of(job))


@pytest.mark.parametrize(
    ("fault", "attempts", "words"),
    [
        ("cudnn:3 nan", 1, "cudnn:3:tc is excluded: it disagrees with traind's kernel: on large inputs, .* has nan"),
        ("cudnn:3 large", 1, "cudnn:3:tc is excluded: it disagrees with traind's kernel: on large inputs, .* has nan"),
        ("cublasLt:1 poison", 2, "cublasLt:1[:0]* is excluded from matmul: it spoilt the context"),
        ("cublasLt:1 hang", 2, "cublasLt:1[:0]* is excluded from matmul: it hung for 5 s"),
        ("cublasLt:1 crash", 2, "cublasLt:1[:0]* is excluded from matmul: it crashed the worker"),
        ("cudnn:3 crash", 4, "cudnn:3:tc is excluded from conv: it crashed the worker"),
        ("cudnn:compile crash", 4, "cuDNN is excluded from conv: it crashed the worker"),
    ],
)
def test_a_faulty_candidate_is_excluded_and_remembered(gpus, spec, fault, attempts, words):
    """A fault that ends the worker costs one attempt for each op that the candidate is tried on."""
    gpus.variables["TRAIND_GPU_TIMEOUT"] = "5" if "hang" in fault else ""
    with gpus.daemon("cuda:0") as daemon:
        ctl = daemon.ctl
        expected = ctl.losses(ctl.train(spec)["id"])
        forget(ctl.state, "choices")
        gpus.fail(fault)
        job = outcome_of(ctl, spec)
        assert (state_of(job), job["attempt"]) == ("SUCCEEDED", attempts), words_of(job)
        assert re.search(words, words_of(job))
        assert_tracks(ctl.losses(job["id"]), expected)

        forget(ctl.state, "choices")
        gpus.take_calls()
        later = ctl.train(spec)
    assert later["attempt"] == 1
    assert "is excluded" in words_of(later)
    assert fault.split()[0] not in gpus.take_calls()


@pytest.mark.parametrize(("device", "off"), [("cuda:0", "cudnn,cublaslt"), ("hip:0", "graphs")])
def test_a_job_ends_right_and_warns_where_matrix_instructions_have_another_layout(gpus, spec, device, off):
    """With no library, our kernels on those instructions win, so the job would train on them but for the check."""
    with gpus.daemon(device, "--gpu-disable", f"{off},matrix") as daemon:
        plain = daemon.ctl.train(spec)["id"]
        losses, weights = daemon.ctl.losses(plain), daemon.ctl.weights(plain)

    with gpus.daemon(device, "--gpu-disable", off) as daemon:
        ctl = daemon.ctl
        sound = ctl.train(spec)
        assert sound["warnings"] == []
        assert re.search("tuned conv .*}: traind-matrix:", ctl("logs", sound["id"]).stdout)
        assert_tracks(ctl.losses(sound["id"]), losses)

        forget(ctl.state, "choices")
        gpus.set(layout=1)
        job = outcome_of(ctl, spec)
        assert (state_of(job), job["attempt"]) == ("SUCCEEDED", 1)
        assert re.search(r"traind-matrix:\w+ is excluded: it disagrees with traind's kernel", words_of(job))
        assert (ctl.losses(job["id"]), ctl.weights(job["id"])) == (losses, weights)


def test_a_step_that_fails_halfway_ends_its_attempt(gpus, spec):
    """Running it again would apply some updates twice."""
    with gpus.daemon("hip:0", "--gpu-disable", "graphs") as daemon:
        daemon.ctl.train(spec)  # The next jobs tune nothing.
        gpus.take_calls()
        daemon.ctl.train(spec)
        gpus.fail(f"hipModuleLaunchKernel error {gpus.take_calls()['hipModuleLaunchKernel'] // 2}")
        job = outcome_of(daemon.ctl, spec)
    assert job["attempt"] > 1
    assert "hipModuleLaunchKernel failed" in words_of(job)


@pytest.mark.parametrize("vendor", ["cuda", "hip"])
def test_plain_launches_after_a_failed_capture_give_the_same_bits(gpus, spec, vendor):
    """The last capture fails, which is that of a program and not of a trial."""
    with gpus.daemon(f"{vendor}:0") as daemon:
        ctl = daemon.ctl
        ctl.train(spec)  # The next jobs tune nothing.
        gpus.take_calls()
        captured = ctl.train(spec)
        call = f"{vendor}StreamEndCapture"
        gpus.fail(f"{call} error {gpus.take_calls()[call]}")
        launched = ctl.train(spec)
        assert "its kernels are launched one by one" in words_of(launched)
        assert ctl.weights(launched["id"]) == ctl.weights(captured["id"])


def test_hip_graphs_that_cannot_be_trusted_are_not_used(gpus, spec):
    sound = {"hip": 60342134, "eager": 0, "shared": 0}
    unsound = [
        ({"hip": 50221153, "eager": 1}, "HIP 5.2.21153 runs a module's kernels instead of capturing them"),
        ({"hip": 70226015}, "HIP 7.2.26015 is reported to give wrong results"),
        ({"eager": 1}, "in a trial, kernels ran while they were being captured"),
        ({"shared": 1}, "in a trial, a graph gave another result"),
    ]
    with gpus.daemon("hip:0") as daemon:
        ctl = daemon.ctl
        captured = ctl.train(spec)
        assert captured["warnings"] == []
        for settings, reason in unsound:
            gpus.set(**sound | settings)
            job = outcome_of(ctl, spec)
            (warning,) = job["warnings"]
            assert re.search(f"launched one by one.*{reason}.*{REMEDY}", warning)
            assert ctl.weights(job["id"]) == ctl.weights(captured["id"])


@pytest.mark.parametrize("device", ["cuda:0", "hip:0"])
def test_a_context_of_three_times_the_usual_size_is_in_the_plan(gpus, spec, device):
    gpus.set(context=3 * 640 * MIB)
    with gpus.daemon(device) as daemon:
        job = daemon.ctl.await_step(daemon.ctl.submit(spec | {"epochs": 100_000}), 2)
        assert 3 * 640 * MIB < max(gpus.shares()) <= int(job["planned_bytes"])
    assert (job["attempt"], job["warnings"]) == (1, [])


@pytest.mark.parametrize("settings", [{"foreign": 3000 * MIB}, {"exclusive": 1}], ids=str)
def test_the_context_is_measured_beside_other_programs_and_in_exclusive_mode(gpus, settings):
    gpus.set(context=900 * MIB, **settings)
    with gpus.daemon("cuda:0") as daemon:
        assert int(daemon.ctl.json("devices")["devices"][0]["gpu"]["context_bytes"]) == 900 * MIB


def test_libraries_that_take_more_than_planned_are_planned_for_before_the_first_step(gpus, spec):
    gpus.set(kernels=600 * MIB)
    with gpus.daemon("cuda:0") as daemon:
        ctl = daemon.ctl
        hopeful = int(ctl.json("plan", spec)["peak_bytes"])
        job = ctl.await_step(ctl.submit(spec | {"epochs": 100_000}), 2)
        assert hopeful < max(gpus.shares()) <= int(job["planned_bytes"])
        ctl("cancel", job["id"])
        assert ctl.train(spec)["attempt"] == 1


def test_a_reserve_that_the_operator_sets_is_used_and_checked(gpus, spec):
    with gpus.daemon("cuda:0", "--gpu-reserve", "64MiB") as daemon:
        assert int(daemon.ctl.json("plan", spec)["phases"][0]["reserve_bytes"]) == 64 * MIB
        assert "its plan allows 64.0 MiB; raise --gpu-reserve" in words_of(daemon.ctl.train(spec))


def test_a_job_waits_while_not_even_its_context_fits(gpus, spec):
    with gpus.daemon("cuda:0") as daemon:
        ctl = daemon.ctl
        gpus.set(foreign=8190 * MIB)
        job_id = ctl.submit(spec)
        until(lambda: "waiting for memory on cuda:0" in ctl.json("status", job_id)["reason"])
        gpus.set(foreign=0)
        assert ctl.json("wait", job_id)["attempt"] == 1
