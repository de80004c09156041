"""The kernels that a plan counts in a step, against those that the stand-ins see launched."""

import pytest

from harness import tiny_job
from stand_ins import StandIns, fashion_job, forget

# What the tuner is to measure for each kind of kernel. Passes are plain kernels, and only a negative time wins whatever
# passes follow it.
LIBRARIES_WIN = {"library_us": -100_000, "matrix_us": -1000, "plain_us": 100}
FUSED_WIN = {"library_us": 1, "matrix_us": 2, "plain_us": 100}  # A bare product still goes to a library.
OURS_WIN = {"library_us": 100_000, "matrix_us": -1000, "plain_us": 100}


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    """The tests share its compiled kernels."""
    return StandIns(tmp_path_factory.mktemp("gpus"))


def resnet(folder):
    return fashion_job(folder, 48)


def accumulating_resnet(folder):
    return fashion_job(folder, 48, micro_batch=6, memory={"budget": "min"})


def vit(_folder):
    return tiny_job(model={"name": "vit_tiny_patch16_224", "num_classes": 3}, size=16, batch=2)


@pytest.fixture(
    scope="module", params=[resnet, *(pytest.param(job, marks=pytest.mark.slow) for job in (accumulating_resnet, vit))]
)
def spec(request, gpus):
    return request.param(gpus.folder / request.param.__name__)


def count_step(gpus, device, times, spec):
    """The job's plan for its phase, and the kernels that each further step launches."""
    gpus.set(**times)
    with gpus.daemon(device) as daemon:
        ctl = daemon.ctl
        forget(ctl.state, "choices")

        def launches_in(steps):
            gpus.take_launches()
            assert ctl.train(spec | {"max_steps": steps})["warnings"] == []
            return gpus.take_launches()

        launches_in(1)  # The next jobs tune nothing.
        return ctl.json("plan", spec)["phases"][0], (launches_in(3) - launches_in(1)) / 2


def test_a_step_launches_what_its_plan_counts_if_the_fused_kernels_win(gpus, spec):
    phase, launched = count_step(gpus, "cuda:0", FUSED_WIN, spec)
    assert launched == phase["kernels"]


def test_a_step_launches_what_its_plan_counts_if_the_libraries_win(gpus, spec):
    phase, launched = count_step(gpus, "cuda:0", LIBRARIES_WIN, spec)
    assert launched == phase["if_libraries_win"]["kernels"] > phase["kernels"]


def test_a_step_launches_what_its_plan_counts_on_hip(gpus, spec):
    phase, launched = count_step(gpus, "hip:0", OURS_WIN, spec)
    assert launched == phase["kernels"] == phase["if_libraries_win"]["kernels"]


@pytest.mark.slow
def test_our_bare_products_launch_as_many_kernels_as_the_libraries_unless_they_split_their_depth(gpus):
    """A weight's gradient sums over the batch, and the plan does not count the merge that a long sum needs."""
    spec = resnet(gpus.folder / "bare")
    phase, launched = count_step(gpus, "cuda:0", OURS_WIN, spec | {"batch": 1})
    assert launched == phase["kernels"]
    phase, launched = count_step(gpus, "cuda:0", OURS_WIN, spec)
    assert 0 <= launched - phase["kernels"] <= 4  # The ResNet's convolutions.
