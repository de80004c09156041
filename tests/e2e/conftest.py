import pytest

pytest.register_assert_rewrite("exports", "harness")

from harness import Daemon, Trainctl, tiny_job  # noqa: E402
from sample_data import write_npy  # noqa: E402


@pytest.fixture
def daemon(tmp_path):
    with Daemon(tmp_path) as daemon:
        yield daemon


@pytest.fixture
def ctl(daemon):
    return daemon.ctl


@pytest.fixture
def alone(tmp_path):
    """trainctl with no daemon running."""
    return Trainctl(tmp_path)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A daemon's client and its one finished job, of 8 steps, for tests that only read."""
    folder = tmp_path_factory.mktemp("trained")
    data = {"format": "npy", "train": write_npy(folder / "train", 16), "validation": write_npy(folder / "val", 7, 1)}
    with Daemon(folder) as daemon:
        yield daemon.ctl, daemon.ctl.train(tiny_job(name="first", data=data, epochs=2))
